"""Probe points as observations, against a known deformation."""

from dataclasses import replace

import numpy as np
import pytest

from liver_completion_ros.evaluation import probe_rows
from liver_completion_ros.evaluation.trials import Truth
from liver_completion_ros.geometry.transforms import apply, mean_distance, random_rigid
from liver_completion_ros.live.player import Player
from liver_completion_ros.live.settings import LiveSettings
from liver_completion_ros.patient.anatomy import Landmarks
from liver_completion_ros.patient.probe import ProbeAccuracy, named_probe
from liver_completion_ros.registration.calibration import is_wrong
from liver_completion_ros.registration.probing import observe
from liver_completion_ros.registration.settings import Probing
from liver_completion_ros.simulation.cases import patch_case
from liver_completion_ros.simulation.deformations import PAPER_LOADS, deform
from liver_completion_ros.simulation.scenes import SyntheticScene


@pytest.fixture(scope="module")
def move(demo_body):
    return deform(demo_body, PAPER_LOADS, 0, "test", 1, 4.0).move


@pytest.fixture(scope="module")
def case(demo_body, move):
    rng = np.random.default_rng(1)
    front = demo_body.surface.with_vertices(move(demo_body.surface.vertices))
    points = front.sample(4000, rng, front.area_vectors @ demo_body.anterior > 0.4 * front.face_areas)[0]
    return replace(patch_case(demo_body.surface, demo_body.anterior, move, False, rng), points=points).transformed(
        random_rigid(rng)
    )


@pytest.fixture(scope="module")
def before(pipeline, case):
    return pipeline.register(case.points).estimate


def probe_of(bundle, names, points, **accuracy):
    return named_probe(list(names), np.array(points), bundle.anatomy, Landmarks(), ProbeAccuracy(**accuracy))


def test_one_landmark_gives_the_product_of_two_gaussians(demo_bundle, before):
    mark, miss = demo_bundle.anatomy.landmarks.points[3:4], np.array([2.0, -3.0, 1.0])
    jacobian = before.T_scan_preop[:3, :3] @ before.jacobian(mark, before.prior.modes_at(mark))[0][0]
    prior = jacobian @ before.covariance @ jacobian.T
    gain = prior @ np.linalg.inv(prior + 1.5**2 * np.eye(3))
    after = observe(
        before, probe_of(demo_bundle, ["HILUM"], before.move(mark) + miss, landmark_mm=1.5), Probing()
    ).estimate
    np.testing.assert_allclose((after.move(mark) - before.move(mark))[0], gain @ miss, atol=0.1)
    assert after.error_bound_mm(mark)[0] == pytest.approx(1.4435 * np.sqrt(np.trace(prior - gain @ prior)), rel=0.05)
    far = demo_bundle.anatomy.landmarks.points[4:5]
    assert 0.7 < after.error_bound_mm(far)[0] / before.error_bound_mm(far)[0] <= 1


def test_a_wrong_landmark_is_named_and_drags_nothing(pipeline, demo_bundle, case, before):
    marks, inside = demo_bundle.anatomy.landmarks, demo_bundle.field.interior(100)
    measured = case.move(marks.points[1:5]) + np.outer([0, 0, 1, 0], [20.0, -20.0, 10.0])
    found = pipeline.register(case.points, probe=probe_of(demo_bundle, marks.names[1:5], measured))
    assert found.probed.is_used.tolist() == [True, True, False, True]
    assert found.probed.residuals_mm[2] == pytest.approx(30, abs=6)
    right = observe(before, probe_of(demo_bundle, np.array(marks.names)[[1, 2, 4]], measured[[0, 1, 3]]), Probing())
    assert mean_distance(found.estimate.move(inside), right.estimate.move(inside)) < 0.7
    assert mean_distance(found.estimate.move(inside), case.move(inside)) < mean_distance(
        before.move(inside), case.move(inside)
    )


def test_landmarks_that_mostly_disagree_refuse_the_scan(pipeline, demo_bundle, case):
    marks = demo_bundle.anatomy.landmarks
    found = pipeline.register(
        case.points, probe=probe_of(demo_bundle, marks.names[1:4], case.move(marks.points[[2, 3, 1]]))
    )
    assert (found.estimate, found.verdict.code) == (None, "probe")


def test_points_on_a_tumours_rim_bring_it_home(demo_bundle, case, before):
    tumour, rng = demo_bundle.anatomy.structures["tumour"], np.random.default_rng(0)
    shift, centre = np.array([2.0, 3.0, -2.0]), tumour.centroid[None]
    rim = before.move(tumour.sample(400, rng)[0]) + shift + rng.normal(0, 1, (400, 3))
    probed = observe(before, probe_of(demo_bundle, ["tumour"] * 400, rim), Probing())
    assert mean_distance(probed.estimate.move(centre), before.move(centre) + shift) < 1.2
    assert probed.is_used.mean() > 0.95
    # Many points do not average their tool's calibration away.
    assert 1.5 < probed.estimate.error_bound_mm(centre)[0] < 0.6 * before.error_bound_mm(centre)[0]


def test_two_landmarks_choose_between_poses_that_a_view_leaves_open(pipeline, demo_bundle, demo_body):
    marks, settled = demo_bundle.anatomy.landmarks, 0
    probe = probe_of(demo_bundle, marks.names[1:3], marks.points[1:3])
    for seed in range(30):
        view = patch_case(demo_body.surface, demo_body.anterior, None, False, np.random.default_rng(seed))
        if settled < 2 and not pipeline.register(view.points).accepted:
            found = pipeline.register(view.points, probe=probe)
            settled += found.accepted
            assert not found.accepted or mean_distance(found.estimate.move(marks.points), marks.points) < 9
    assert settled >= 2


def test_a_stylus_registers_with_no_camera(pipeline, demo_bundle, demo_body, move):
    inside, held = demo_bundle.field.interior(100), []
    for rng in map(np.random.default_rng, range(4)):
        trial = probe_rows.stylus(Truth(inside, move(inside)), demo_bundle.anatomy, demo_body.surface, move, rng)
        trial = trial.in_random_pose(rng)
        if estimate := pipeline.register(trial.points, probe=trial.probe).estimate:
            misses, probe = np.linalg.norm(estimate.move(inside) - trial.truth.targets, axis=1), trial.probe
            assert not is_wrong(misses, estimate.error_bound_mm(inside))
            held.append(misses < estimate.error_bound_mm(inside))
    assert len(held) >= 3 and np.mean(held) > 0.7
    assert pipeline.register(probe.points[4:], probe=probe[np.arange(4)]).accepted  # the strokes as the scan
    assert pipeline.register(trial.points, probe=probe[np.arange(2, len(probe))]).verdict.code == "no_data"
    for factors, code in ([-1, 1, 1], "mirrored"), (1.25, "scale"):
        assert pipeline.register(trial.points, probe=replace(probe, points=probe.points * factors)).verdict.code == code


def test_a_live_point_stays_with_its_tissue_until_it_is_cleared(pipeline, demo_bundle):
    scene, player = SyntheticScene(demo_bundle.anatomy, 160, 120, 300.0), Player(pipeline, LiveSettings())
    mark, miss, follower = demo_bundle.anatomy.landmarks.points[3], np.array([4.0, 0.0, 0.0]), player.follower

    def offsets(numbers, shift_mm):
        for number in numbers:
            shot = scene.frame(shift_mm=shift_mm(number))
            pose = player.play_cloud(number * 10**8, shot.xyz_m, number / 10)
        return pose.targets_mm[3] - apply(shot.T_camera_preop, mark), pose

    bare, pose = offsets(range(1, 4), lambda _: (0, 0, 0))
    follower.add_probe(probe_of(demo_bundle, ["hilum"], [pose.targets_mm[3] + miss], landmark_mm=0.5), pose.stamp_ns)
    carried, later = offsets(range(4, 30), lambda number: (0, 1.5 * (number - 3), 0))
    assert np.linalg.norm(carried - bare - miss) < 1.2 and later.bounds_mm[3] < 0.7 * pose.bounds_mm[3]
    assert follower.probe.rows == [("hilum", pytest.approx(0, abs=0.8), True)]
    follower.register_again()  # The point goes over to the new registration.
    assert np.linalg.norm(offsets(range(30, 36), lambda _: (0, 39, 0))[0] - carried) < 1.2
    assert not follower.wants_completion
    follower.probe.clear()
    assert np.linalg.norm(offsets(range(36, 56), lambda _: (0, 39, 0))[0] - bare) < 2
