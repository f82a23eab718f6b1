"""The live state machine and the tracker, against known motion.

The global search here is a gullible one that accepts whatever pose the test names, so every refusal is the live core's.
test_replay.py runs the real one.
"""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from liver_completion_ros.geometry.clouds import Completion
from liver_completion_ros.geometry.isosurface import even_surface
from liver_completion_ros.geometry.transforms import apply, invert, mean_distance, random_rigid, rigid
from liver_completion_ros.live.follower import KEPT_FRAMES, Follower
from liver_completion_ros.live.frames import Frame, crop_frame
from liver_completion_ros.live.settings import CropSettings, TrackingSettings
from liver_completion_ros.registration.calibration import is_wrong
from liver_completion_ros.registration.estimate import BOUND_PER_RMS, Estimate
from liver_completion_ros.registration.registrar import Registrar, Registration
from liver_completion_ros.registration.settings import RegistrationOptions
from liver_completion_ros.registration.verdict import Reason, Verdict
from liver_completion_ros.simulation.deformations import PAPER_LOADS, deform
from liver_completion_ros.simulation.negatives import covered, fat_mm
from liver_completion_ros.simulation.scenes import SyntheticScene
from liver_completion_ros.simulation.views import paper_view, smooth_noise

NOTHING = Completion(np.empty((0, 3)), np.empty((0, 3)))
BOUND_MM = 8.0
VARIANCES = np.array([9.0, 4.0, 1.0]) / 14 * (BOUND_MM / BOUND_PER_RMS) ** 2
ACCEPTED = Verdict(Reason.OK, leads={Reason.ANOTHER_LIVER: 20.0, Reason.COVERED: 15.0})


@pytest.fixture(autouse=True)
def gullible_search(monkeypatch):
    def accept(registrar, segments, completion, targets, probe):
        T, verdict = registrar.claim
        count, points = registrar.prior.modes.shape[2], segments.points
        covariance = np.diag([0, 0, 0, *VARIANCES, *[0] * count])
        estimate = Estimate(registrar.prior, T, np.zeros(count), covariance, registrar.prior.interior.mean(axis=0))
        on_liver = points[np.abs(registrar.bundle.field(apply(invert(T), points))) < 6]
        on_liver = on_liver[: round(registrar.share_found * len(on_liver))]
        return Registration(verdict, estimate, None, on_liver, registrar.has_camera)

    monkeypatch.setattr("liver_completion_ros.live.search.register_frame", accept)


class Rig:
    """A follower, its gullible search and a clock."""

    def __init__(self, bundle, rate_hz=20.0, has_camera=True):
        self.registrar = Registrar(bundle, RegistrationOptions(max_error_bound_mm=20.0))
        self.follower, self.registrar.has_camera = Follower(self.registrar, TrackingSettings()), has_camera
        self.registrar.share_found = 1.0
        self.now_s, self.period_s, self.landmarks = 100.0, 1 / rate_hz, bundle.anatomy.landmarks.points

    def show(self, xyz_m, T_fixed_camera=None, stamp_ns=None):
        self.now_s += self.period_s
        crop = crop_frame(xyz_m, CropSettings(), None, T_fixed_camera)
        self.frame = Frame(round(self.now_s * 1e9) if stamp_ns is None else stamp_ns, crop.points, crop.viewpoint)
        return self.follower.step(self.frame, self.now_s)

    def start_search(self, T, verdict=ACCEPTED):
        self.registrar.claim = T, verdict
        self.follower.offer(self.frame.stamp_ns, NOTHING)
        return self.follower.next_search().run()

    def search(self, T, verdict=ACCEPTED):
        return self.follower.finish(self.start_search(T, verdict), self.now_s)

    def lock_on(self, scene, cloud=lambda shot: shot.xyz_m):
        shot = scene.frame()
        assert self.show(cloud(shot)) is None
        assert self.search(shot.T_camera_preop) is not None
        assert self.show(cloud(scene.frame())) is not None
        return shot.T_camera_preop

    def check(self, shot, T, verdict=ACCEPTED):
        """The periodic global check; returns the pose of the frame after it."""
        self.now_s += self.follower.settings.check_period_s
        assert self.show(shot.xyz_m) is not None
        assert self.search(T, verdict) is None
        return self.show(shot.xyz_m)

    def error_mm(self, pose, T):
        return mean_distance(pose.targets_mm, apply(T, self.landmarks))

    @property
    def status(self):
        return self.follower.status


def whole(shot):
    return shot.xyz_m


def segmented(shot):
    return shot.segmented()


def shifted(T, *shift_mm):
    return rigid(np.eye(3), shift_mm) @ T


@pytest.fixture(scope="module")
def shape(demo_bundle):
    return even_surface(demo_bundle.field, 3.5)


@pytest.fixture(scope="module")
def tissue(shape):
    """The true liver departs from the registered model, as a real one does."""
    bumps_mm = 1.5 * smooth_noise(shape.vertices, 30.0, np.random.default_rng(0))
    return shape.with_vertices(shape.vertices + bumps_mm[:, None] * shape.vertex_normals)


@pytest.fixture
def scene(demo_bundle, tissue):
    """Anew for each test, so that its noise does not depend on which tests ran before."""
    return SyntheticScene(replace(demo_bundle.anatomy, liver=tissue), 160, 120, distance_mm=300.0)


@pytest.fixture
def rig(demo_bundle):
    return Rig(demo_bundle)


def test_a_search_that_agrees_only_roughly_counts_in_the_bounds_until_the_next(rig, scene):
    T, shot = rig.lock_on(scene), scene.frame()
    usual, doubted, again = (rig.check(shot, each).figures["mean_bound_mm"] for each in (T, shifted(T, 4, 0, 0), T))
    # Two estimates that are as sure as each other share the square of the step between them.
    assert doubted**2 - usual**2 == pytest.approx((BOUND_PER_RMS * 4) ** 2 / 2, rel=0.35)
    assert again == pytest.approx(usual, rel=0.05)


def test_surface_that_no_search_finds_hastens_one_check_and_no_more(rig, scene):
    rig.registrar.share_found, due = 0.6, []
    T, shot = rig.lock_on(scene), scene.frame()
    for number in range(100):
        assert rig.show(shot.xyz_m) is not None
        if rig.follower.wants_completion:
            due.append(number * rig.period_s)
            rig.search(T)
    period_s = rig.follower.settings.check_period_s
    assert due[0] < period_s / 2 and np.diff(due[-2:]) == pytest.approx(period_s, abs=0.1) and len(due) <= 4


@pytest.mark.parametrize(("rate_hz", "cloud"), [(10, whole), (10, segmented), (1.3, whole)])
def test_the_pose_follows_breathing(demo_bundle, scene, rate_hz, cloud):
    rig = Rig(demo_bundle, rate_hz)
    rig.lock_on(scene, cloud)
    for k in range(max(round(4 * rate_hz), 12)):
        shot = scene.frame(k / rate_hz, breathing_mm=10.0)
        pose = rig.show(cloud(shot))
        assert pose.stamp_ns == rig.frame.stamp_ns
        assert rig.error_mm(pose, shot.T_camera_preop) < 0.8


def test_a_still_liver_does_not_jitter_and_an_instrument_does_not_move_it(rig, scene):
    T = rig.lock_on(scene)
    targets = np.array([rig.show(scene.frame().xyz_m).targets_mm for _ in range(20)])
    assert np.sqrt(targets.var(axis=0).sum(axis=1)).max() < 0.2
    for x_mm in np.linspace(-110, 110, 23):
        assert rig.error_mm(rig.show(scene.frame(instrument_x_mm=x_mm).xyz_m), T) < 0.5


@pytest.mark.parametrize("cloud", [whole, segmented])
@pytest.mark.parametrize("slide_mm", [(6, 0, 0), (0, 12, 0), (-20, 0, 0), (30, 10, 0), (0, -45, 0), (80, 0, 0)])
def test_a_sudden_slide_gives_the_right_pose_or_none(rig, scene, cloud, slide_mm):
    rig.lock_on(scene, cloud)
    for _ in range(4):
        shot = scene.frame(shift_mm=slide_mm)
        pose = rig.show(cloud(shot))
        assert rig.status.state == "lost" if pose is None else rig.error_mm(pose, shot.T_camera_preop) < 1.5
    assert rig.error_mm(pose or rig.search(shot.T_camera_preop), shot.T_camera_preop) < 1.5


@pytest.mark.parametrize("rate_hz", [20, 1])
@pytest.mark.parametrize("share", [0.3, 0.5, 0.7, 0.9, 1.0])
def test_a_drape_10_mm_above_gives_no_wrong_pose(demo_bundle, scene, share, rate_hz):
    rig = Rig(demo_bundle, rate_hz)
    T = rig.lock_on(scene)
    poses = [rig.show(scene.frame(drape_mm=10.0, drape_share=share).xyz_m) for _ in range(4)]
    assert all(pose is None or rig.error_mm(pose, T) < 1.5 for pose in poses)
    if share == 0.5:  # The longer a part is hidden, the more it may have changed.
        later = [rig.show(scene.frame(drape_mm=10.0, drape_share=share).xyz_m) for _ in range(2 * rate_hz)][-1]
        assert later.bounds_mm.mean() > 1.1 * BOUND_MM and (later.bounds_mm > poses[0].bounds_mm).all()
    if share >= 0.9:
        assert poses == [None] * 4
    assert rig.error_mm(rig.show(scene.frame().xyz_m), T) < 1.0


@pytest.mark.parametrize("stamp_ns", [None, 0])
@pytest.mark.parametrize(("frames", "hidden"), [(1, 0), (1, 20), (6, 0), (40, 0)])
@pytest.mark.parametrize("kind", ["drape", "fat"])
def test_a_cover_gives_no_wrong_pose_however_it_came(demo_bundle, rig, scene, tissue, kind, frames, hidden, stamp_ns):
    T, rng = rig.lock_on(scene), np.random.default_rng(frames)
    thickness_mm = 9.0 if kind == "drape" else fat_mm(tissue, demo_bundle.anatomy.anterior, rng)
    for _ in range(hidden):
        assert rig.show(np.empty((0, 3))) is None
    for share in [*np.arange(1, frames) / frames, 1, 1, 1]:
        pose = rig.show(scene.frame(surface=covered(tissue, share * thickness_mm)).xyz_m, stamp_ns=stamp_ns)
        if pose is not None:
            errors_mm = np.linalg.norm(pose.targets_mm - apply(T, rig.landmarks), axis=1)
            assert not is_wrong(errors_mm, pose.bounds_mm) and errors_mm.mean() < BOUND_MM
    assert kind == "fat" or pose is None


def test_a_search_must_rule_a_cover_out_to_overrule_a_tracker_that_sees_one(rig, scene, tissue):
    T = rig.lock_on(scene)
    for thickness_mm in np.linspace(0.5, 4, 8):
        pose = rig.show(scene.frame(surface=covered(tissue, thickness_mm)).xyz_m)
    assert pose is None and rig.status.code == "covered"
    assert rig.search(shifted(T, 0, 0, -4), replace(ACCEPTED, leads=ACCEPTED.leads | {Reason.COVERED: 5.0})) is None
    assert rig.status.code == "covered" and rig.search(shifted(T, 0, 0, -4)) is not None


def test_a_first_search_that_only_just_passes_needs_another(rig, scene):
    shot, barely = scene.frame(), Verdict(Reason.OK, leads={Reason.ANOTHER_LIVER: 0.7})
    rig.show(shot.xyz_m)
    assert rig.search(shot.T_camera_preop, barely) is None and rig.status.code == "unconfirmed"
    assert rig.search(shot.T_camera_preop, barely) is not None


def test_a_camera_that_approaches_fast_loses_no_frame(rig, scene):
    rig.lock_on(scene)
    for step in range(1, 9):
        shot = scene.frame(shift_mm=(0, 0, -10 * step))
        assert rig.error_mm(rig.show(shot.xyz_m), shot.T_camera_preop) < 1.0


def test_no_frame_without_the_liver_gets_a_pose(demo_bundle, rig):
    scene = SyntheticScene(demo_bundle.anatomy, 160, 120, distance_mm=300.0, organs=True)
    T, rng = rig.lock_on(scene), np.random.default_rng(0)
    plane = np.column_stack([rng.uniform(-0.15, 0.15, (5000, 2)), np.full(5000, 0.31)])
    for cloud in (scene.frame(liver=False).xyz_m, plane, rng.uniform(0.2, 0.4, (5000, 3)), plane[:0], plane[:5]):
        assert rig.show(cloud) is None
        assert rig.status.state == "lost"
        assert rig.error_mm(rig.show(scene.frame().xyz_m), T) < 1.0


def test_a_search_is_judged_on_the_newest_frame(rig, scene):
    first, later = scene.frame(), scene.frame(shift_mm=(3, 6, 0))
    rig.show(first.xyz_m)
    search = rig.start_search(first.T_camera_preop)
    rig.show(scene.frame(liver=False).xyz_m)
    assert rig.follower.finish(search, rig.now_s) is None
    assert rig.status.state == "searching"

    rig.show(first.xyz_m)
    search = rig.start_search(first.T_camera_preop)
    rig.show(later.xyz_m)
    pose = rig.follower.finish(search, rig.now_s)
    assert pose.stamp_ns == rig.frame.stamp_ns
    assert rig.error_mm(pose, later.T_camera_preop) < 1.0


def test_checks_do_not_shake_the_pose_and_one_that_disagrees_stops_it_until_the_next_decides(rig, scene):
    T, shot = rig.lock_on(scene), scene.frame()
    rig.follower.offer(rig.frame.stamp_ns, NOTHING)
    assert rig.follower.next_search() is None  # not due yet
    for shift_mm in [(3, 0, 0), (0, -3, 1)]:
        assert rig.error_mm(rig.check(shot, shifted(T, *shift_mm)), T) < 0.5
    assert rig.check(shot, shifted(T, 0, 16, 0)) is None and (rig.status.state, rig.status.code) == ("lost", "moved")
    assert rig.search(shifted(T, 16, 0, 0)) is None and rig.show(shot.xyz_m) is None
    rig.search(shifted(T, 2, 0, 0))
    assert rig.error_mm(rig.show(shot.xyz_m), T) < 0.5
    assert rig.check(shot, shifted(T, 0, 16, 0)) is None
    assert rig.search(shifted(T, 0, 15, 0)) is None and (rig.status.state, rig.status.code) == ("lost", "moved")
    assert rig.error_mm(rig.show(shot.xyz_m), shifted(T, 0, 15, 0)) < 0.5


def test_a_pose_that_searches_keep_refusing_is_dropped_and_one_lucky_search_does_not_bring_it_back(rig, scene):
    T, shot, refused = rig.lock_on(scene), scene.frame(), Verdict(Reason.ANOTHER_LIVER, "no")
    assert rig.check(shot, T, refused) is not None
    assert rig.check(shot, T, refused) is None
    assert (rig.status.state, rig.status.code) == ("lost", "another_liver")
    assert rig.search(T, refused) is None
    assert rig.search(T, Verdict(Reason.OK, leads={Reason.ANOTHER_LIVER: 3.0})) is None
    assert rig.status.code == "unconfirmed" and rig.search(T) is not None


def test_a_cover_that_searches_have_found_is_not_waved_through_by_one_that_is_sure_of_the_liver(rig, scene):
    shot, identity, cover = scene.frame(), Reason.ANOTHER_LIVER, Reason.COVERED
    rig.show(shot.xyz_m)
    assert rig.search(shot.T_camera_preop, Verdict(cover, "no", {identity: -5.0, cover: -5.0})) is None
    assert rig.search(shot.T_camera_preop, Verdict(Reason.OK, leads={identity: 20.0, cover: 1.0})) is None
    assert rig.search(shot.T_camera_preop) is not None


@pytest.mark.parametrize("seed", range(3))
def test_a_deformation_is_followed_in_every_frame(demo_bundle, demo_body, rig, scene, tissue, seed):
    rig.registrar.options = RegistrationOptions()  # a swelling may be a cover, which widens the bounds
    T, warp, errors = rig.lock_on(scene), deform(demo_body, PAPER_LOADS, 0, "test", seed, 3.0), []
    for share in np.linspace(0, 1, 30):
        vertices, targets = (each + share * (warp.move(each) - each) for each in (tissue.vertices, rig.landmarks))
        pose = rig.show(scene.frame(surface=tissue.with_vertices(vertices)).xyz_m)
        assert pose, rig.status.reason
        errors.append(pose.targets_mm - apply(T, targets))
    seen = tissue.vertex_normals @ demo_bundle.anatomy.anterior > 0.6
    found, best_rigid = apply(invert(T), pose.estimate.move(tissue.vertices)), tissue.vertices  # a warp has no turn
    off_mm = [np.abs(((each - vertices) * tissue.vertex_normals).sum(1))[seen].mean() for each in (found, best_rigid)]
    assert off_mm[0] < 0.6 * off_mm[1] and np.linalg.norm(errors, axis=2).mean() < 2.5
    assert np.linalg.norm(np.diff(errors, axis=0), axis=2).max() < 3


def test_a_new_registration_is_blended_in(rig, scene):
    T, shot = rig.lock_on(scene, lambda shot: shot.xyz_m[:, :80]), scene.frame()
    poses = [rig.show(shot.xyz_m), rig.check(shot, shifted(T, 3, 4, 0)), *(rig.show(shot.xyz_m) for _ in range(25))]
    assert np.linalg.norm(np.diff([pose.targets_mm for pose in poses], axis=0), axis=2).max() < 1.5
    assert rig.error_mm(poses[-1], shifted(T, 3, 4, 0)) < 1.0


def test_a_moving_camera_in_a_fixed_frame(rig, scene, tissue):
    T, rng = rig.lock_on(scene), np.random.default_rng(0)
    centre = apply(T, tissue.centroid)
    for degrees in range(0, 36, 5):
        turn = Rotation.from_euler("y", degrees, degrees=True).as_matrix()
        T_fixed_camera = rigid(turn, centre - turn @ centre)
        points, normals = tissue.transformed(invert(T_fixed_camera) @ T).sample(8000, rng)
        pose = rig.show(points[np.einsum("ij,ij->i", points, normals) < -100] / 1000, T_fixed_camera)
        assert rig.error_mm(pose, T) < 1.0


def test_sparse_scans_in_any_frame_are_tracked_within_what_tracking_adds_to_the_bounds(demo_bundle, tissue):
    held = []
    for rng in map(np.random.default_rng, range(8)):
        rig, T = Rig(demo_bundle, has_camera=False), random_rigid(rng)
        view = paper_view(tissue, demo_bundle.anatomy.anterior, rng, noise_mm=0).points
        first = apply(T, view + rng.normal(0, 1, view.shape)) / 1000
        rig.show(first)
        assert rig.search(T) is not None
        assert rig.error_mm(rig.show(first), T) < 0.3
        for k in range(1, 12):
            moved = shifted(T, 0.3 * k, 0.4 * k, 0.2 * k)
            pose = rig.show(apply(moved, view + rng.normal(0, 1, view.shape)) / 1000)
            if pose is None:  # some of these patches are nearly flat
                continue
            errors_mm = np.linalg.norm(pose.targets_mm - apply(moved, rig.landmarks), axis=1)
            held.append(errors_mm**2 < pose.bounds_mm**2 - BOUND_MM**2)
            assert errors_mm.mean() < BOUND_MM
    assert len(held) > 0.85 * 8 * 11
    assert np.mean(held) > 0.8


def test_the_covariance_turns_with_the_liver(rig, scene):
    rig.lock_on(scene, segmented)
    before = rig.follower.pose().covariance[:3, :3]
    assert np.abs(before[0, 0] - before[1, 1]) > 3
    for degrees in range(3, 91, 3):
        turn = Rotation.from_euler("z", degrees, degrees=True).as_matrix()
        pose = rig.show(scene.frame().segmented() @ turn.T)
    np.testing.assert_allclose(pose.covariance[:3, :3], turn @ before @ turn.T, atol=0.1 * before.max())


def test_a_pose_whose_bound_outgrows_the_limit_is_withheld(rig, scene):
    rig.lock_on(scene)
    rig.registrar.options = RegistrationOptions(max_error_bound_mm=1.05 * BOUND_MM)
    assert rig.show(scene.frame().xyz_m) is not None
    rig.now_s += 2
    assert rig.show(scene.frame(drape_mm=10.0, drape_share=0.4).xyz_m) is None
    assert "max_error_bound_mm" in rig.status.reason


@pytest.mark.parametrize(("rate_hz", "patience_s"), [(20, 0.5), (1, 2.5)])
def test_tracking_is_lost_when_clouds_stop(demo_bundle, scene, rate_hz, patience_s):
    rig = Rig(demo_bundle, rate_hz)
    rig.lock_on(scene)
    rig.follower.tick(rig.now_s + 0.9 * patience_s)
    assert rig.status.state == "tracking"
    rig.follower.tick(rig.now_s + 1.1 * patience_s)
    assert (rig.status.state, rig.status.reason) == ("lost", "no clouds are arriving")
    rig.now_s += 60
    assert rig.show(scene.frame().xyz_m) is not None


@pytest.mark.parametrize(("late_s", "posed"), [(4, True), (30, False)])
def test_a_lone_cloud_gets_its_pose_unless_it_is_long_past(rig, scene, late_s, posed):
    shot = scene.frame()
    rig.show(shot.xyz_m)
    rig.follower.tick(rig.now_s + 2)
    assert (rig.follower.finish(rig.start_search(shot.T_camera_preop), rig.now_s + late_s) is not None) == posed


def test_stamps_may_jump_back_or_stand_still_and_memory_stays_bounded(rig, scene):
    T, xyz_m = rig.lock_on(scene, segmented), scene.frame().segmented()
    for stamp_ns in [5, 6, *[0] * (KEPT_FRAMES + 5)]:
        pose = rig.show(xyz_m, stamp_ns=stamp_ns)
        assert pose.stamp_ns == stamp_ns
        assert rig.error_mm(pose, T) < 0.5
    assert len(rig.follower._ticks) == KEPT_FRAMES


def test_a_completion_waits_for_its_patch(rig, scene):
    rig.show(scene.frame().xyz_m, stamp_ns=1)
    rig.follower.offer(2, NOTHING)
    assert rig.follower.next_search() is None
    rig.show(scene.frame().xyz_m, stamp_ns=2)
    rig.show(scene.frame().xyz_m, stamp_ns=3)
    assert rig.follower.next_search().tick.frame.stamp_ns == 2


def test_freeze_release_register_again_and_reset(rig, scene):
    assert not rig.follower.freeze()
    T = rig.lock_on(scene)
    assert rig.follower.freeze()
    moved = scene.frame(shift_mm=(4, 0, 0))
    for shot in (scene.frame(liver=False), moved):
        pose = rig.show(shot.xyz_m)
        assert (pose.stamp_ns, rig.status.state, rig.status.frozen) == (rig.frame.stamp_ns, "tracking", True)
        assert rig.error_mm(pose, T) < 0.5
    rig.follower.release()
    assert rig.error_mm(rig.show(moved.xyz_m), moved.T_camera_preop) < 0.5

    rig.follower.register_again()
    rig.search(shifted(T, 4, 2, 0))
    assert rig.error_mm(rig.show(moved.xyz_m), shifted(T, 4, 2, 0)) < 0.5

    rig.follower.register_again()
    search = rig.start_search(moved.T_camera_preop)
    rig.follower.reset()
    assert rig.show(moved.xyz_m) is None
    assert rig.follower.finish(search, rig.now_s) is None
    assert (rig.status.state, rig.status.frozen) == ("searching", False)
