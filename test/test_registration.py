from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.stats import multivariate_normal

from liver_completion_ros.geometry.clouds import Completion, condense, spread_evenly
from liver_completion_ros.geometry.transforms import apply, fit_rigid, invert, mean_distance, random_rigid, rigid
from liver_completion_ros.pipeline import register_patch
from liver_completion_ros.registration import swelling
from liver_completion_ros.registration.calibration import COVERAGE, HeldOutFit, calibrate, conformal_scale
from liver_completion_ros.registration.estimate import Estimate
from liver_completion_ros.registration.patch import Patch
from liver_completion_ros.registration.registrar import Registrar, RegistrationOptions
from liver_completion_ros.registration.verdict import doubtful_fit, limits_for, too_uncertain
from liver_completion_ros.simulation.cases import VIEWS, simulated_case
from liver_completion_ros.simulation.deformations import SURGERY_LOADS, deform
from liver_completion_ros.simulation.impostors import IMPOSTORS, impostor_view, stranger_view
from liver_completion_ros.simulation.views import smooth_noise


def uncropped(registrar, points, completion):
    return register_patch(registrar, Patch(points), completion)


@pytest.fixture(scope="module")
def held_out(pipeline, demo_body):
    """Unseen deformations and views, each with its registration."""
    rng = np.random.default_rng(0)
    warps = [deform(demo_body, SURGERY_LOADS, 0, "test", index, 2.0) for index in range(20)]
    cases = [simulated_case(demo_body, warp, VIEWS[index // 3 % 2], rng) for index, warp in enumerate(warps)]
    return [(case, pipeline.register(case.points)) for case in cases]


@pytest.fixture(scope="module")
def front(demo_body):
    """A wide, clean view of the undeformed liver."""
    points, normals = demo_body.surface.sample(12_000, np.random.default_rng(0))
    return points[normals @ demo_body.anterior > 0.2]


@pytest.fixture(scope="module")
def registered(pipeline, front):
    return pipeline.register(front)


def test_an_undeformed_liver_is_found_exactly(registered, demo_body):
    assert mean_distance(registered.estimate.move(demo_body.interior), demo_body.interior) < 1.0


def test_unseen_deformations_are_followed_within_their_bounds(held_out, demo_body):
    targets = demo_body.interior
    accepted = [(case.move(targets), result.estimate) for case, result in held_out if result.accepted]
    errors = np.array([np.linalg.norm(estimate.move(targets) - truth, axis=1) for truth, estimate in accepted])
    rigid_errors = [mean_distance(apply(estimate.T_scan_preop, targets), truth) for truth, estimate in accepted]
    bounds = np.array([estimate.error_bound_mm(targets) for _, estimate in accepted])

    assert len(accepted) >= 14
    assert errors.mean() < min(6.0, np.mean(rigid_errors)) and errors.mean(axis=1).max() < 20
    assert np.mean(errors <= bounds) > 0.8 and bounds.mean() < 14


def test_the_pose_is_the_best_rigid_fit_to_a_volume_that_never_folds(held_out, demo_bundle):
    volume = demo_bundle.field.interior(20_000)  # finer than the points that the fit itself checks
    for estimate in (result.estimate for _, result in held_out if result.accepted):
        best_rigid = fit_rigid(volume, estimate.move(volume))
        assert mean_distance(apply(best_rigid, volume), apply(estimate.T_scan_preop, volume)) < 0.3
        assert estimate.warp.volume_ratios(volume).min() > 0


def test_a_folding_deformation_is_eased_and_its_bounds_grow(pipeline, registered, demo_body):
    wild = replace(registered.estimate, coefficients=np.random.default_rng(0).normal(0, 12, 80))
    eased, inside = pipeline.registrar.inference._unfolded(wild), demo_body.interior
    assert wild.warp.volume_ratios(inside).min() < 0 < eased.warp.volume_ratios(inside).min()
    assert (eased.error_bound_mm(inside) >= np.linalg.norm(eased.move(inside) - wild.move(inside), axis=1)).all()


def test_results_repeat_and_do_not_depend_on_the_frame_or_the_targets(pipeline, held_out, demo_body):
    case, first = next((case, result) for case, result in held_out if result.accepted)
    targets, T = demo_body.interior, random_rigid(np.random.default_rng(1), reach_mm=5000)
    again = pipeline.register(case.points, targets=targets[500:503])
    np.testing.assert_array_equal(again.estimate.T_scan_preop, first.estimate.T_scan_preop)
    moved = pipeline.register(apply(T, case.points))
    assert mean_distance(moved.estimate.move(targets), apply(T, first.estimate.move(targets))) < 0.2


def test_bounds_grow_with_depth_and_for_a_poor_scan(pipeline, registered, front, demo_body):
    rng, inside = np.random.default_rng(0), demo_body.interior
    bounds, depth = registered.estimate.error_bound_mm(inside), -inside @ demo_body.anterior
    assert bounds[depth > np.quantile(depth, 0.8)].mean() > 1.05 * bounds[depth < np.quantile(depth, 0.2)].mean()
    poor = front + np.outer(3 * smooth_noise(front, 30, rng) + rng.normal(0, 1.5, len(front)), demo_body.anterior)
    assert pipeline.register(poor).estimate.error_bound_mm(inside).mean() > 1.2 * bounds.mean()


def test_the_covariance_and_the_bounds_agree_with_sampling(pipeline):
    rng, prior = np.random.default_rng(0), pipeline.registrar.prior
    root = np.r_[[0.01] * 3, [1.0] * 3, [0.3] * 4][:, None] * rng.normal(size=(10, 10)) / 3
    estimate = Estimate(prior, random_rigid(rng), np.zeros(4), root @ root.T, np.array([40.0, -60, 10]), 1.0)
    draws = [estimate.stepped(root @ rng.normal(size=10)) for _ in range(1500)]

    turns = [(draw.T_scan_preop @ invert(estimate.T_scan_preop))[[2, 0, 1], [1, 2, 0]] for draw in draws]
    sampled = np.cov(np.hstack([[draw.T_scan_preop[:3, 3] for draw in draws], turns]).T)
    deviations = np.sqrt(np.diag(sampled))
    assert np.abs((estimate.pose_covariance - sampled) / np.outer(deviations, deviations)).max() < 0.12

    targets = prior.probes[:5]
    errors = np.array([np.linalg.norm(draw.move(targets) - estimate.move(targets), axis=1) for draw in draws])
    assert np.mean(errors <= estimate.error_bound_mm(targets)) == pytest.approx(0.88, abs=0.04)


def test_the_conformal_scale_covers_new_scans_as_often_as_it_should():
    rng = np.random.default_rng(0)
    # Ratios are exponential, and a scan's targets err together: a scale s covers 1 - exp(-s).
    scales = [conformal_scale([np.full(8, ratio) for ratio in rng.exponential(size=30)]) for _ in range(400)]
    assert COVERAGE - 0.005 <= np.mean(1 - np.exp(-np.array(scales))) < COVERAGE + 0.04


@pytest.mark.parametrize("kind", IMPOSTORS)
def test_smooth_things_that_are_no_liver_are_refused(pipeline, kind):
    rng = np.random.default_rng(1)
    for _ in range(3):
        result = pipeline.register(apply(random_rigid(rng), impostor_view(kind, rng).points))
        assert result.reason and result.estimate is None and result.T_unchecked is None


def test_other_livers_are_refused_but_for_a_few_that_match_by_chance(pipeline, demo_body):
    rng = np.random.default_rng(1)
    views = [stranger_view(demo_body, index, rng) for index in range(16) if index % 4]
    completions = [pipeline.completer.complete(view.points, mesh=False) for view in views]
    assert (
        sum(uncropped(pipeline.registrar, v.points, c).accepted for v, c in zip(views, completions, strict=True)) <= 2
    )


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda p: p[:0], "too few"),
        (lambda p: p[:50], "too few"),
        (lambda p: p * np.nan, "too few"),
        (lambda p: p[:1].repeat(500, axis=0), "too few"),
        (lambda p: p * [1, 0, 0], "too small"),
        (lambda p: p / 1000, "units"),
        (lambda p: p * 1000, "units"),
        (lambda p: p[np.linalg.norm(p - p[0], axis=1) < 25], "too"),
        (lambda p: p * 0.7, "not this liver"),
    ],
)
def test_a_spoilt_scan_is_refused_with_its_cause(pipeline, front, spoil, words):
    result = pipeline.register(spoil(front))
    assert not result.accepted and words in result.reason


def test_a_clump_of_far_points_changes_nothing(pipeline, front, demo_body):
    clump = np.random.default_rng(0).normal(1e7, 2, (40, 3))
    estimate = uncropped(pipeline.registrar, np.vstack([front, clump]), None).estimate
    assert mean_distance(estimate.move(demo_body.interior), demo_body.interior) < 1.5


def test_a_wrong_completion_cannot_move_the_pose(pipeline, front, demo_body):
    preop = condense(demo_body.surface.vertices, 500)
    for shift_mm in (25.0, 100.0):
        wrong = Completion(apply(rigid(np.eye(3), [shift_mm, 0, 0]), preop), preop)
        estimate = uncropped(pipeline.registrar, front, wrong).estimate
        assert mean_distance(estimate.move(demo_body.interior), demo_body.interior) < 1.0


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"inlier_share": 0.5}, "misses"),
        ({"visible_share": 0.03}, "too small"),
        ({"over_any_surface": -5.0, "relief_mm": 0.3}, "any smooth surface"),
        ({"over_rival": 2.0}, "two poses"),
        ({"over_bare_liver": 0.5}, "drape"),
        ({"noise_mm": 6.0, "deformation": 4.0, "raw_bound_mm": 15.0, "over_rival": 20.0}, "another liver"),
    ],
)
def test_each_doubt_has_its_own_reason(pipeline, registered, change, words):
    limits = pipeline.registrar.calibration
    assert doubtful_fit(registered.evidence, limits) == ""
    assert words in doubtful_fit(replace(registered.evidence, **change), limits)


@pytest.mark.parametrize(
    "flaw",
    [{"visible_share": 0.15}, {"relief_mm": 2.0}, {"noise_mm": 4.2}, {"deformation": 3.0}, {"disagreement_mm": 18.0}],
)
def test_a_poor_scan_is_accepted_only_if_everything_else_bears_it_out(pipeline, registered, flaw):
    limits = pipeline.registrar.calibration
    poor = replace(registered.evidence, over_any_surface=-40.0, noise_mm=2.0, relief_mm=7.0, disagreement_mm=5.0)
    assert doubtful_fit(poor, limits) == "" and doubtful_fit(replace(poor, **flaw), limits)
    assert limits_for(poor, limits).bound_scale > 1.3 * limits_for(registered.evidence, limits).bound_scale


def test_a_stranger_whose_rival_wins_leaves_the_calibration_whole(registered):
    good = registered.evidence
    trials = [HeldOutFit(replace(good, over_rival=100.0 + k), np.ones(5), np.ones(5)) for k in range(20)]
    strangers = [replace(good, over_rival=odds, noise_mm=5.0) for odds in (-1000.0, -11.0, 5.0, 20.0)]
    limits = calibrate(trials, strangers, trials)
    assert doubtful_fit(trials[-1].evidence, limits) == ""
    assert "another liver" in doubtful_fit(replace(good, over_rival=16.0, noise_mm=6.0), limits)


def test_no_figure_and_no_threshold_that_is_nan_lets_a_scan_through(pipeline, registered):
    limits, good = pipeline.registrar.calibration, registered.evidence
    assert all(doubtful_fit(replace(good, **{name: np.nan}), limits) for name in vars(good))
    assert all(doubtful_fit(good, replace(limits, **{name: np.nan})) for name in vars(limits))


def test_the_odds_of_a_drape_rest_on_the_gaussian_density():
    rng = np.random.default_rng(0)
    shapes, heights = [rng.normal(size=(50, count)) for count in (3, 7)], rng.normal(5, 3, 50)
    scales, whites = rng.uniform(0.3, 3, (4, 2)), rng.uniform(0.4, 2, 4)
    expected = []
    for (a, b), white in zip(scales, whites, strict=True):
        covariance = a**2 * shapes[0] @ shapes[0].T + b**2 * shapes[1] @ shapes[1].T + white**2 * np.eye(50)
        expected.append(multivariate_normal(cov=covariance).logpdf(heights - swelling._GAPS_MM[:, None]))
    found = swelling._log_evidences(heights, shapes, scales, whites)
    np.testing.assert_allclose(found - 25 * np.log(2 * np.pi), expected, atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_points_are_spread_as_a_plain_farthest_point_search_spreads_them(seed):
    points, chosen = np.random.default_rng(seed).normal(size=(301, 3)), [0]
    for _ in range(40):
        chosen.append(cdist(points, points[chosen]).min(axis=1).argmax())
    assert spread_evenly(points, 41).tolist() == chosen


def test_loose_bounds_are_refused(pipeline, demo_bundle, front, registered):
    limits = pipeline.registrar.calibration
    assert "slide" in too_uncertain(np.array([25.0]), np.empty(0), limits, 99.0)
    assert too_uncertain(np.array([np.nan]), np.empty(0), limits, 99.0)
    widest = registered.estimate.error_bound_mm(demo_bundle.anatomy.landmarks.points).max()
    result = uncropped(Registrar(demo_bundle, RegistrationOptions(max_error_bound_mm=0.8 * widest)), front, None)
    assert not result.accepted and "max_error_bound_mm" in result.reason


@pytest.mark.parametrize("method", ["paper", "no-completion"])
def test_the_published_methods_give_go_icps_rigid_pose(pipeline, demo_bundle, front, demo_body, method):
    T, inside = random_rigid(np.random.default_rng(2)), demo_body.interior
    registrar, scan = Registrar(demo_bundle, RegistrationOptions(method)), apply(T, front)
    result = uncropped(registrar, scan, pipeline.completer.complete(scan))

    np.testing.assert_allclose(result.T_unchecked, invert(result.search.T_preop_scan))
    errors = np.linalg.norm(apply(result.T_unchecked, inside) - apply(T, inside), axis=1)
    assert errors.mean() < (10 if method == "paper" else 1)
    np.testing.assert_allclose(result.estimate.move(inside), apply(result.T_unchecked, inside), atol=1e-6)
    assert (errors <= result.estimate.error_bound_mm(inside)).all()


def test_a_wrong_pose_from_the_papers_method_is_refused_but_kept_for_scoring(demo_bundle, front, demo_body):
    preop = condense(demo_body.surface.vertices, 500)
    result = uncropped(
        Registrar(demo_bundle, RegistrationOptions("paper")), front, Completion(np.add(preop, [40, 0, 0]), preop)
    )
    assert not result.accepted
    np.testing.assert_allclose(result.T_unchecked[:3, 3], [40, 0, 0], atol=2)
