import json
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.spatial import ConvexHull

from liver_completion_ros.evaluation.accuracy import score, summarise, trials_of
from liver_completion_ros.evaluation.baselines import BASELINES
from liver_completion_ros.evaluation.benchmarks.peers import PEERS
from liver_completion_ros.evaluation.measured_rows import point_areas_mm2
from liver_completion_ros.evaluation.outcomes import Outcome, our_method, rigid_method
from liver_completion_ros.evaluation.shape_metrics import compare_shapes
from liver_completion_ros.evaluation.simulated_rows import SimulatedRows
from liver_completion_ros.evaluation.tetrahedra import POISSON_RATIO, TetrahedralLiver
from liver_completion_ros.evaluation.trials import Row, Trial, Truth
from liver_completion_ros.geometry.raycasting import Scene
from liver_completion_ros.geometry.solids import contains
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.transforms import apply, fit_rigid, mean_distance, random_rigid, rigid, unit
from liver_completion_ros.registration.registrar import Registration
from liver_completion_ros.registration.verdict import Reason, Verdict
from liver_completion_ros.reports.accuracy import as_json, as_text
from liver_completion_ros.reports.tables import Table


def convex(points):
    hull = ConvexHull(points)
    inward = np.sum(Surface(points, hull.simplices).area_vectors * hull.equations[:, :3], axis=1) < 0
    return Surface(points, np.where(inward[:, None], hull.simplices[:, ::-1], hull.simplices))


def sphere(radius):
    return convex(radius * unit(np.random.default_rng(0).normal(size=(3000, 3))))


def box(x_from, x_to):
    return convex(np.array(list(product((x_from, x_to), (0.0, 100.0), (0.0, 100.0)))))


@pytest.mark.parametrize(("gap", "f_score"), [(0.0, 1), (0.8, 1), (1.2, 0), (10.0, 0)])
def test_shape_scores_of_concentric_spheres(gap, f_score):
    scores = compare_shapes(sphere(50 + gap), sphere(50), np.random.default_rng(0))
    assert scores.iou == pytest.approx((50 / (50 + gap)) ** 3, abs=0.01)
    assert scores.chamfer_mm2 == pytest.approx(2 * gap**2, rel=0.01, abs=1e-6)
    assert scores.f_score == f_score


def test_shape_scores_of_a_cube_and_its_half():
    scores = compare_shapes(box(0.0, 50.0), box(0.0, 100.0), np.random.default_rng(0), samples=40_000)
    # Of the half, all but the middle of the cut face matches; of the cube, one end and 51 mm of the sides.
    precision, recall = (40_000 - 98**2) / 40_000, (10_000 + 400 * 51) / 60_000
    to_cube, to_half = 10_000 * 50**2 / 6 / 40_000, (10_000 * 50**2 + 20_000 * 50**2 / 3) / 60_000
    assert scores.iou == pytest.approx(0.5, abs=0.01)
    assert scores.f_score == pytest.approx(2 * precision * recall / (precision + recall), abs=0.01)
    assert scores.chamfer_mm2 == pytest.approx(to_cube + to_half, rel=0.02)


def test_an_empty_completion_scores_nothing():
    scores = compare_shapes(Surface(np.empty((0, 3)), np.empty((0, 3), int)), sphere(50), np.random.default_rng(0))
    assert scores.iou == scores.f_score == 0


@pytest.mark.parametrize(("count", "noise_mm"), [(300, 1.0), (6000, 0.0), (6000, 0.5)])
def test_a_clouds_area_is_estimated_whatever_its_density(count, noise_mm):
    rng = np.random.default_rng(0)
    points = 60 * unit(rng.normal(size=(count, 3))) + rng.normal(0, noise_mm, (count, 3))
    assert point_areas_mm2(points).sum() == pytest.approx(4 * np.pi * 60**2, rel=0.08)


@pytest.fixture(scope="module")
def tetrahedra(demo_bundle):
    return TetrahedralLiver(demo_bundle.field, demo_bundle.anatomy.anterior)


def test_tetrahedra_store_the_energy_of_uniaxial_stress_and_of_shear_and_none_of_rigid_motion(tetrahedra):
    stiffness, volume = tetrahedra.stiffness(np.full(len(tetrahedra.tetrahedra), 3.0)), tetrahedra.volumes_mm3.sum()

    def energy(gradient, shift=0.0):
        displacements = (tetrahedra.nodes @ np.transpose(gradient) + shift).ravel()
        return displacements @ stiffness @ displacements / 2 / volume

    assert energy(0.1 * np.diag([1, -POISSON_RATIO, -POISSON_RATIO])) == pytest.approx(3 * 0.1**2 / 2)
    assert energy([[0, 0.1, 0], [0, 0, 0], [0, 0, 0]]) == pytest.approx(3 / (2 * (1 + POISSON_RATIO)) * 0.1**2 / 2)
    assert energy([[0, 0.1, 0], [-0.1, 0, 0.2], [0, -0.2, 0]], shift=5.0) == pytest.approx(0, abs=1e-9)


def test_tetrahedra_deform_by_millimetres_and_keep_the_volume(tetrahedra, demo_bundle):
    liver, targets = demo_bundle.anatomy.liver, demo_bundle.field.interior(300)
    for seed in range(3):
        warp = tetrahedra.deform(np.random.default_rng(seed))
        moved = warp.move(targets)
        assert 1 < mean_distance(apply(fit_rigid(targets, moved), targets), moved) < 10
        assert liver.with_vertices(warp.move(liver.vertices)).volume_ml == pytest.approx(liver.volume_ml, rel=0.1)


@pytest.mark.parametrize("name", ["paper", "harder-dense", "other"])
def test_a_simulated_trial_repeats_and_its_truth_is_in_the_scans_frame(demo_bundle, name):
    row = SimulatedRows(demo_bundle, seed=3).row(name, cases=1)
    trial, again = next(trials_of(row, 3)), next(trials_of(row, 3))
    np.testing.assert_array_equal(trial.points, again.points)
    scene = Scene(trial.truth.surface)
    assert np.median(scene.distance(trial.points)) < 4
    assert contains(trial.truth.surface, trial.truth.targets).mean() > 0.95
    assert (trial.viewpoint is not None) == name.endswith("dense")
    assert score(trial, {}).best_rigid_tre_mm > 1.5


@pytest.mark.parametrize("name", BASELINES)
def test_a_baseline_registers_an_undeformed_front(demo_bundle, name):
    rng, anatomy = np.random.default_rng(0), demo_bundle.anatomy
    points, _ = anatomy.liver.sample(4000, rng, among=anatomy.liver.area_vectors @ anatomy.anterior > 0)
    targets, T = demo_bundle.field.interior(50), random_rigid(rng)
    trial = Trial(apply(T, points), None, 0.5, Truth(targets, apply(T, targets)))
    assert rigid_method(BASELINES[name](demo_bundle))(trial).tre_mm < 2


@pytest.mark.parametrize("name", PEERS)
def test_a_peer_from_pypi_registers_an_undeformed_front(demo_bundle, name):
    module, make = PEERS[name]
    pytest.importorskip(module)
    rng, anatomy = np.random.default_rng(0), demo_bundle.anatomy
    points, _ = anatomy.liver.sample(12_000, rng, among=unit(anatomy.liver.area_vectors) @ anatomy.anterior > -0.3)
    targets, T, eye = demo_bundle.field.interior(50), random_rigid(rng), anatomy.liver.centroid + 900 * anatomy.anterior
    assert make(demo_bundle)(Trial(apply(T, points), apply(T, eye), 0.5, Truth(targets, apply(T, targets)))).tre_mm < 2


def test_the_summary_of_answers_whose_errors_are_known():
    """Targets lie 10, 30 and 50 mm below a flat scan. Four answers: near, far, refused, and wrong."""
    targets = np.array([[0.0, 0, 10], [0, 0, 30], [5, 0, 50]])
    plane = np.array(list(product(np.arange(-10.0, 11), np.arange(-10.0, 11), [0.0])))

    def answer(errors_mm, rigid_mm):
        estimate = SimpleNamespace(
            T_scan_preop=rigid(np.eye(3), [rigid_mm, 0, 0]),
            move=lambda points: points + np.outer(errors_mm, [0, 1, 0]),
            error_bound_mm=lambda points: np.array([2.0, 4.0, 6.0]),
        )
        return Registration(Verdict(Reason.OK), estimate)

    refusal = Registration(Verdict(Reason.TOO_SMALL, "too small"))
    answers = iter([answer([1, 2, 3], 4), answer([1, 5, 9], 7), refusal, answer([20, 23, 26], 25)])
    offsets = iter([1, 2, 60, 3])
    methods = {
        "ours": our_method(SimpleNamespace(register=lambda points, viewpoint, targets, probe: next(answers))),
        "rigid": rigid_method(lambda points, viewpoint: rigid(np.eye(3), [0, 0, next(offsets)])),
    }
    cases = [score(Trial(plane, None, share, Truth(targets, targets)), methods) for share in (0.12, 0.13, 0.02, 0.6)]
    summary = summarise(Row("row", "made up", None, 4), cases)

    ours, other = summary["methods"].values()
    expected = {"accepted_share": 0.75, "tre_mm": 10, "median_tre_mm": 5, "rigid_tre_mm": 12, "best_rigid_tre_mm": 0}
    expected |= {
        "over_20_mm_share": 0.25,
        "coverage": 4 / 9,
        "mean_bound_mm": 4,
        "unchecked_tre_mm": 10,
        "wrong_share": 0.25,
    }
    assert {key: ours[key] for key in expected} == pytest.approx(expected, abs=1e-9)
    assert [(band["from"], band["cases"], band["tre_mm"]) for band in ours["by_visible_share"]] == [
        (0.0, 1, None),
        (0.1, 2, 3.5),
        (0.4, 1, 23),
    ]
    assert [band["tre_mm"] for band in ours["by_depth_mm"]] == pytest.approx([22 / 3, 10, 38 / 3])
    assert [band["coverage"] for band in ours["by_depth_mm"]] == pytest.approx([2 / 3, 1 / 3, 1 / 3])
    assert (other["tre_mm"], other["tre_where_first_accepts_mm"], other["coverage"]) == (16.5, 2, None)
    assert (
        json.loads(as_json({"rows": [summary]}))["rows"][0]["methods"]["ours"]["each_case"][2]["reason"] == "too small"
    )
    assert "| 75%      | 10.0 | 12.0 " in as_text({"rows": [summary]})


@pytest.mark.parametrize(
    ("errors_mm", "bounds_mm", "wrong"),
    [
        ([4, 4, 4], [1, 1, 1], False),
        ([6, 6, 6], [5, 5, 7], True),
        ([6, 6, 6], [5, 7, 7], False),
        ([21] * 3, [30] * 3, True),
    ],
)
def test_what_counts_as_a_wrong_pose(errors_mm, bounds_mm, wrong):
    outcome = Outcome(Verdict(Reason.OK), 0.0, errors_mm=np.array(errors_mm), bounds_mm=np.array(bounds_mm))
    assert outcome.is_wrong == wrong and Outcome(Verdict(Reason.OK), 0.0).is_wrong


def test_a_table_shows_what_is_missing_and_keeps_its_json_valid():
    table = Table("Times", [{"what": "a", "ms": 1234.5, "same": True}, {"what": "b", "ms": float("nan")}])
    assert table.as_text().splitlines()[-2:] == ["| a    | 1234 | yes  |", "| b    | -    | -    |"]
    assert table.as_data()["rows"][1] == {"what": "b"}
