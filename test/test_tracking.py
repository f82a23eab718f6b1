"""The live state machine and the tracker, against known motion.

The global search here is a gullible one that accepts whatever pose the test names, so every refusal is the live core's.
test_replay.py runs the real one.
"""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from liver_completion_ros.geometry.clouds import Completion
from liver_completion_ros.geometry.isosurface import even_surface
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.transforms import apply, invert, mean_distance, random_rigid, rigid
from liver_completion_ros.live.follower import KEPT_FRAMES, Follower
from liver_completion_ros.live.frames import Frame, crop_frame
from liver_completion_ros.live.settings import CropSettings, TrackingSettings
from liver_completion_ros.simulation.theatre import Theatre
from liver_completion_ros.simulation.views import paper_view, smooth_noise

NOTHING = Completion(np.empty((0, 3)), np.empty((0, 3)))
BOUND_MM = 8.0


@dataclass(eq=False)
class RigidEstimate:
    T_scan_preop: np.ndarray
    shape: Surface
    pose_covariance = np.diag([9.0, 4.0, 1.0, 1e-3, 1e-3, 1e-3])

    def move(self, points):
        return apply(self.T_scan_preop, points)

    def error_bound_mm(self, points):
        return np.full(len(points), BOUND_MM)


@pytest.fixture(autouse=True)
def gullible_search(monkeypatch):
    def accept(rig, patch, completion):
        return SimpleNamespace(accepted=True, reason="", estimate=rig.claim)

    monkeypatch.setattr("liver_completion_ros.live.search.register_patch", accept)


class Rig:
    """A follower, its gullible search and a clock."""

    def __init__(self, bundle, shape, rate_hz=20.0):
        self.bundle, self.shape, self.options = bundle, shape, SimpleNamespace(max_error_bound_mm=15.0, method="best")
        self.follower = Follower(self, TrackingSettings())
        self.now_s, self.period_s, self.landmarks = 100.0, 1 / rate_hz, bundle.anatomy.landmarks.points

    def show(self, xyz_m, T_fixed_camera=None, stamp_ns=None):
        self.now_s += self.period_s
        crop = crop_frame(xyz_m, CropSettings(), None, T_fixed_camera)
        self.frame = Frame(round(self.now_s * 1e9) if stamp_ns is None else stamp_ns, crop.points, crop.viewpoint)
        return self.follower.step(self.frame, self.now_s)

    def start_search(self, T, shape=None):
        self.claim = RigidEstimate(T, shape or self.shape)
        self.follower.offer(self.frame.stamp_ns, NOTHING)
        return self.follower.next_search().run()

    def search(self, T, shape=None):
        return self.follower.finish(self.start_search(T, shape), self.now_s)

    def lock_on(self, theatre, cloud=lambda shot: shot.xyz_m):
        shot = theatre.frame()
        assert self.show(cloud(shot)) is None
        assert self.search(shot.T_camera_preop) is not None
        assert self.show(cloud(theatre.frame())) is not None
        return shot.T_camera_preop

    def check(self, shot, T, shape=None):
        """The periodic global check; returns the pose of the frame after it."""
        self.now_s += self.follower.settings.check_period_s
        assert self.show(shot.xyz_m) is not None
        assert self.search(T, shape) is None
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


@pytest.fixture(scope="module")
def theatre(demo_bundle, tissue):
    return Theatre(demo_bundle.anatomy, 160, 120, distance_mm=300.0, liver=tissue)


@pytest.fixture
def rig(demo_bundle, shape):
    return Rig(demo_bundle, shape)


@pytest.mark.parametrize(("rate_hz", "cloud"), [(10, whole), (10, segmented), (1.3, whole)])
def test_the_pose_follows_breathing(demo_bundle, shape, theatre, rate_hz, cloud):
    rig = Rig(demo_bundle, shape, rate_hz)
    rig.lock_on(theatre, cloud)
    for k in range(max(round(4 * rate_hz), 12)):
        shot = theatre.frame(k / rate_hz, breathing_mm=10.0)
        pose = rig.show(cloud(shot))
        assert pose.stamp_ns == rig.frame.stamp_ns
        assert rig.error_mm(pose, shot.T_camera_preop) < 0.8


def test_a_still_liver_does_not_jitter_and_an_instrument_does_not_move_it(rig, theatre):
    T = rig.lock_on(theatre)
    targets = np.array([rig.show(theatre.frame().xyz_m).targets_mm for _ in range(20)])
    assert np.sqrt(targets.var(axis=0).sum(axis=1)).max() < 0.2
    for x_mm in np.linspace(-110, 110, 23):
        assert rig.error_mm(rig.show(theatre.frame(instrument_x_mm=x_mm).xyz_m), T) < 0.5


@pytest.mark.parametrize("cloud", [whole, segmented])
@pytest.mark.parametrize("slide_mm", [(6, 0, 0), (0, 12, 0), (-20, 0, 0), (30, 10, 0), (0, -45, 0), (80, 0, 0)])
def test_a_sudden_slide_gives_the_right_pose_or_none(rig, theatre, cloud, slide_mm):
    rig.lock_on(theatre, cloud)
    for _ in range(4):
        shot = theatre.frame(shift_mm=slide_mm)
        pose = rig.show(cloud(shot))
        assert rig.status.state == "lost" if pose is None else rig.error_mm(pose, shot.T_camera_preop) < 1.5
    assert rig.error_mm(pose or rig.search(shot.T_camera_preop), shot.T_camera_preop) < 1.5


@pytest.mark.parametrize("rate_hz", [20, 1])
@pytest.mark.parametrize("share", [0.3, 0.5, 0.7, 0.9, 1.0])
def test_a_drape_10_mm_above_gives_no_wrong_pose(demo_bundle, shape, theatre, share, rate_hz):
    rig = Rig(demo_bundle, shape, rate_hz)
    T = rig.lock_on(theatre)
    poses = [rig.show(theatre.frame(drape_mm=10.0, drape_share=share).xyz_m) for _ in range(4)]
    assert all(pose is None or rig.error_mm(pose, T) < 1.5 for pose in poses)
    if share == 0.5:
        assert (poses[-1].bounds_mm > 1.05 * BOUND_MM).all()
    if share >= 0.9:
        assert poses == [None] * 4
        assert rig.search(shifted(T, 0, 0, -10)) is None
        assert "drape" in rig.status.reason
    assert rig.error_mm(rig.show(theatre.frame().xyz_m), T) < 1.0


@pytest.mark.parametrize("kind", ["along the normals", "along the rays", "straight up"])
def test_a_drape_with_the_livers_own_shape_is_refused_though_the_search_accepts_it(rig, theatre, shape, tissue, kind):
    T, drape_shape = rig.lock_on(theatre, segmented), shape
    drape = theatre.frame().segmented()
    if kind == "along the normals":
        drape_shape = tissue.with_vertices(tissue.vertices + 10 * tissue.vertex_normals)
        facing = drape_shape.vertex_normals @ T[2, :3] < -0.3
        drape = drape_shape.transformed(T).vertices[facing] / 1000
    else:
        drape = drape - 0.01 * (drape / drape[:, 2:] if kind == "along the rays" else np.array([0, 0, 1]))
    for _ in range(30):
        assert rig.show(drape) is None
    assert rig.search(T if kind == "along the normals" else shifted(T, 0, 0, -10), drape_shape) is None
    assert rig.status.state == "lost"
    assert "drape" in rig.status.reason


def test_a_liver_that_really_came_nearer_is_taken_up(rig, theatre):
    rig.lock_on(theatre)
    far = theatre.frame(shift_mm=(0, 0, -26))
    assert rig.error_mm(rig.show(far.xyz_m) or rig.search(far.T_camera_preop), far.T_camera_preop) < 1.0
    # One drape's gap in one frame could be a drape, so that takes the user's word.
    near = theatre.frame(shift_mm=(0, 0, -36))
    assert rig.show(near.xyz_m) is None
    rig.follower.register_again()
    assert rig.error_mm(rig.search(near.T_camera_preop), near.T_camera_preop) < 1.0


def test_no_frame_without_the_liver_gets_a_pose(demo_bundle, rig):
    theatre = Theatre(demo_bundle.anatomy, 160, 120, distance_mm=300.0, organs=True)
    T, rng = rig.lock_on(theatre), np.random.default_rng(0)
    plane = np.column_stack([rng.uniform(-0.15, 0.15, (5000, 2)), np.full(5000, 0.31)])
    for scene in (theatre.frame(liver=False).xyz_m, plane, rng.uniform(0.2, 0.4, (5000, 3)), plane[:0], plane[:5]):
        assert rig.show(scene) is None
        assert rig.status.state == "lost"
        if scene is not plane:  # the others have rays through the model, or none that end on it
            assert rig.search(T) is None
        assert rig.error_mm(rig.show(theatre.frame().xyz_m), T) < 1.0


def test_a_search_is_judged_on_the_newest_frame(rig, theatre):
    first, later = theatre.frame(), theatre.frame(shift_mm=(3, 6, 0))
    rig.show(first.xyz_m)
    outcome = rig.start_search(first.T_camera_preop)
    rig.show(theatre.frame(liver=False).xyz_m)
    assert rig.follower.finish(outcome, rig.now_s) is None
    assert rig.status.state == "searching"

    rig.show(first.xyz_m)
    outcome = rig.start_search(first.T_camera_preop)
    rig.show(later.xyz_m)
    pose = rig.follower.finish(outcome, rig.now_s)
    assert pose.stamp_ns == rig.frame.stamp_ns
    assert rig.error_mm(pose, later.T_camera_preop) < 1.0


def test_checks_do_not_shake_the_pose_but_two_that_agree_overrule_it(rig, theatre, shape):
    T, shot = rig.lock_on(theatre), theatre.frame()
    rig.follower.offer(rig.frame.stamp_ns, NOTHING)
    assert rig.follower.next_search() is None  # not due yet

    def same_surface(*shift_mm):  # a rival that fits the scan as well, with its inside elsewhere
        rival = shifted(T, *shift_mm)
        return rival, shape.transformed(invert(rival) @ T)

    for shift_mm in [(3, 0, 0), (0, 25, 0), (0, -3, 1), (25, 0, 0), (0, 25, 0)]:
        assert rig.error_mm(rig.check(shot, *same_surface(*shift_mm)), T) < 0.5
    assert rig.error_mm(rig.check(shot, *same_surface(0, 24, 0)), shifted(T, 0, 24, 0)) < 0.5


def test_a_gradual_change_of_shape_widens_the_bounds_and_is_then_adopted(demo_bundle, rig, shape):
    T = rig.lock_on(Theatre(demo_bundle.anatomy, 160, 120, distance_mm=300.0, liver=shape))
    waves = smooth_noise(shape.vertices, 25.0, np.random.default_rng(3))[:, None] * shape.vertex_normals
    for size_mm in (0.4, 0.8, 1.1, 1.4, 1.7, 1.7):
        changed = shape.with_vertices(shape.vertices + size_mm * waves)
        shot = Theatre(demo_bundle.anatomy, 160, 120, distance_mm=300.0, liver=changed).frame()
        poses = [rig.show(shot.xyz_m) for _ in range(4)]
    assert (poses[-1].bounds_mm > 1.05 * BOUND_MM).all()
    assert rig.check(shot, shot.T_camera_preop, changed).estimate.shape is changed
    assert rig.error_mm(poses[-1], T) < BOUND_MM


def test_a_moving_camera_in_a_fixed_frame(rig, theatre, tissue):
    T, rng = rig.lock_on(theatre), np.random.default_rng(0)
    centre = apply(T, tissue.centroid)
    for degrees in range(0, 36, 5):
        turn = Rotation.from_euler("y", degrees, degrees=True).as_matrix()
        T_fixed_camera = rigid(turn, centre - turn @ centre)
        points, normals = tissue.transformed(invert(T_fixed_camera) @ T).sample(8000, rng)
        pose = rig.show(points[np.einsum("ij,ij->i", points, normals) < -100] / 1000, T_fixed_camera)
        assert rig.error_mm(pose, T) < 1.0


def test_sparse_scans_in_any_frame_are_tracked_within_what_tracking_adds_to_the_bounds(demo_bundle, shape, tissue):
    held = []
    for rng in map(np.random.default_rng, range(8)):
        rig, T = Rig(demo_bundle, shape), random_rigid(rng)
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


def test_the_covariance_turns_with_the_liver(rig, theatre):
    rig.lock_on(theatre, segmented)
    for degrees in range(3, 91, 3):
        turn = Rotation.from_euler("z", degrees, degrees=True).as_matrix()
        pose = rig.show(theatre.frame().segmented() @ turn.T)
    np.testing.assert_allclose(pose.covariance[:3, :3], np.diag([4.0, 9.0, 1.0]), atol=0.3)


def test_a_pose_whose_bound_outgrows_the_limit_is_withheld(rig, theatre):
    rig.lock_on(theatre)
    rig.options.max_error_bound_mm = 1.05 * BOUND_MM
    assert rig.show(theatre.frame(drape_mm=10.0, drape_share=0.4).xyz_m) is None
    assert "max_error_bound_mm" in rig.status.reason


@pytest.mark.parametrize(("rate_hz", "patience_s"), [(20, 0.5), (1, 2.5)])
def test_tracking_is_lost_when_clouds_stop(demo_bundle, shape, theatre, rate_hz, patience_s):
    rig = Rig(demo_bundle, shape, rate_hz)
    rig.lock_on(theatre)
    rig.follower.tick(rig.now_s + 0.9 * patience_s)
    assert rig.status.state == "tracking"
    rig.follower.tick(rig.now_s + 1.1 * patience_s)
    assert (rig.status.state, rig.status.reason) == ("lost", "no clouds are arriving")
    rig.now_s += 60
    assert rig.show(theatre.frame().xyz_m) is not None


@pytest.mark.parametrize(("late_s", "posed"), [(4, True), (30, False)])
def test_a_lone_cloud_gets_its_pose_unless_it_is_long_past(rig, theatre, late_s, posed):
    shot = theatre.frame()
    rig.show(shot.xyz_m)
    rig.follower.tick(rig.now_s + 2)
    assert (rig.follower.finish(rig.start_search(shot.T_camera_preop), rig.now_s + late_s) is not None) == posed


def test_stamps_may_jump_back_or_stand_still_and_memory_stays_bounded(rig, theatre):
    T, xyz_m = rig.lock_on(theatre, segmented), theatre.frame().segmented()
    for stamp_ns in [5, 6, *[0] * (KEPT_FRAMES + 5)]:
        pose = rig.show(xyz_m, stamp_ns=stamp_ns)
        assert pose.stamp_ns == stamp_ns
        assert rig.error_mm(pose, T) < 0.5
    assert len(rig.follower._frames) == KEPT_FRAMES


def test_a_completion_waits_for_its_patch(rig, theatre):
    rig.show(theatre.frame().xyz_m, stamp_ns=1)
    rig.follower.offer(2, NOTHING)
    assert rig.follower.next_search() is None
    rig.show(theatre.frame().xyz_m, stamp_ns=2)
    rig.show(theatre.frame().xyz_m, stamp_ns=3)
    assert rig.follower.next_search().frame.stamp_ns == 2


def test_freeze_release_register_again_and_reset(rig, theatre):
    assert not rig.follower.freeze()
    T = rig.lock_on(theatre)
    assert rig.follower.freeze()
    moved = theatre.frame(shift_mm=(4, 0, 0))
    for shot in (theatre.frame(liver=False), moved):
        pose = rig.show(shot.xyz_m)
        assert (pose.stamp_ns, rig.status.state, rig.status.frozen) == (rig.frame.stamp_ns, "tracking", True)
        assert rig.error_mm(pose, T) < 0.5
    rig.follower.release()
    assert rig.error_mm(rig.show(moved.xyz_m), moved.T_camera_preop) < 0.5

    rig.follower.register_again()
    rig.search(shifted(T, 4, 2, 0))
    assert rig.error_mm(rig.show(moved.xyz_m), shifted(T, 4, 2, 0)) < 0.5

    rig.follower.register_again()
    outcome = rig.start_search(moved.T_camera_preop)
    rig.follower.reset()
    assert rig.show(moved.xyz_m) is None
    assert rig.follower.finish(outcome, rig.now_s) is None
    assert rig.status == replace(rig.status, state="searching", frozen=False)
