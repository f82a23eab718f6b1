import json
from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.special import expit
from scipy.stats import multivariate_normal

from liver_completion_ros.errors import InputError
from liver_completion_ros.geometry.clouds import Completion, condense, local_planes, spread_evenly
from liver_completion_ros.geometry.range_image import View
from liver_completion_ros.geometry.transforms import apply, fit_rigid, invert, mean_distance, random_rigid, rigid, unit
from liver_completion_ros.pipeline import register_frame
from liver_completion_ros.registration.calibration import COVERAGE, bound_scale, calibrate_verdict, is_wrong
from liver_completion_ros.registration.correspondences import match
from liver_completion_ros.registration.dents import Dent
from liver_completion_ros.registration.error_model import Fields
from liver_completion_ros.registration.estimate import Estimate
from liver_completion_ros.registration.estimator import Estimator, Hypothesis
from liver_completion_ros.registration.gauss_newton import Linearised, weigh
from liver_completion_ros.registration.least_squares import inverse_root
from liver_completion_ros.registration.null_model import null_log_evidence
from liver_completion_ros.registration.observations import Observations, Rays, passing_rays
from liver_completion_ros.registration.registrar import Registrar
from liver_completion_ros.registration.rivals import likeliest_cover
from liver_completion_ros.registration.settings import (
    Calibration,
    Noise,
    RegistrationOptions,
    Settings,
    from_json,
    to_json,
)
from liver_completion_ros.registration.verdict import Evidence, judge
from liver_completion_ros.segmentation.candidates import Segments
from liver_completion_ros.simulation.cameras import CAMERAS
from liver_completion_ros.simulation.cases import frame_cases, patch_case
from liver_completion_ros.simulation.deformations import SURGERY_LOADS, deform
from liver_completion_ros.simulation.negatives import OBJECTS, covered, object_view, reshaping
from liver_completion_ros.simulation.scenes import SyntheticScene
from liver_completion_ros.simulation.views import smooth_noise


def uncropped(registrar, points, completion):
    return register_frame(registrar, Segments(points), completion)


@pytest.fixture(scope="module")
def warps(demo_body):
    return [deform(demo_body, SURGERY_LOADS, 0, "test", index, 2.0) for index in range(20)]


@pytest.fixture(scope="module")
def held_out(pipeline, demo_body, warps):
    """Unseen deformations and views, each with its registration."""
    rng, liver = np.random.default_rng(0), (demo_body.surface, demo_body.anterior)
    cases = [
        patch_case(*liver, warp.move, k // 3 % 2, rng).transformed(random_rigid(rng)) for k, warp in enumerate(warps)
    ]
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

    assert len(accepted) >= 12  # So smooth a liver has some 70% accepted, and 20 views scatter by two.
    assert errors.mean() < min(6.0, np.mean(rigid_errors)) and errors.mean(axis=1).max() < 20
    assert np.mean(errors <= bounds) > 0.8 and bounds.mean() < 14


def test_the_pose_is_the_best_rigid_fit_to_a_volume_that_never_folds(held_out, demo_bundle):
    volume = demo_bundle.field.interior(20_000)  # finer than the points that the fit itself checks
    for estimate in (result.estimate for _, result in held_out if result.accepted):
        best_rigid = fit_rigid(volume, replace(estimate, dents=()).move(volume))
        assert mean_distance(apply(best_rigid, volume), apply(estimate.T_scan_preop, volume)) < 0.3
        assert estimate.warp.volume_ratios(volume).min() > 0


@pytest.mark.parametrize("camera", CAMERAS)
def test_whole_frames_of_each_camera_are_accepted_within_their_bounds(pipeline, demo_body, warps, camera):
    rng, targets, held = np.random.default_rng(1), demo_body.interior[::10], []
    cases = [next(frame_cases(demo_body.surface, demo_body.anterior, warp.move, rng, camera)) for warp in warps[:12]]
    cases = [case for case in cases if case.visible_share >= 0.2][:6]
    for case in cases:
        if estimate := pipeline.register(case.points, case.viewpoint).estimate:
            errors = np.linalg.norm(estimate.move(targets) - case.move(targets), axis=1)
            held.append(np.mean(errors <= estimate.error_bound_mm(targets)))
    assert len(held) >= len(cases) - 1 >= 3 and np.mean(held) > 0.8


@pytest.mark.parametrize(
    ("factors", "code"), [([-1, 1, 1], "mirrored"), (0.8, "scale"), (0.87, "scale"), (1.13, "scale"), (1.29, "scale")]
)
def test_a_mirrored_or_rescaled_scan_is_refused_for_that(pipeline, demo_body, warps, factors, code):
    scene = SyntheticScene(replace(pipeline.registrar.bundle.anatomy, liver=demo_body.surface), 200, 150, 300.0)
    shots = [scene.frame(surface=demo_body.surface.moved(warp.move)) for warp in warps[:3]]
    results = [pipeline.register(1000.0 * shot.xyz_m.reshape(-1, 3) * factors) for shot in shots]
    assert all(result.verdict.code == code and result.estimate is None for result in results)
    # A deformation can itself shrink the front by 5%.
    assert code == "mirrored" or np.mean([each.evidence.scale for each in results]) == pytest.approx(factors, rel=0.05)


@pytest.mark.parametrize("fault", ["covered", "fat", "slightly-rescaled"])
def test_a_fault_is_refused_or_inside_the_bounds(pipeline, demo_body, warps, fault):
    rng, targets, codes = np.random.default_rng(2), demo_body.interior[::10], []
    for warp in warps[:5]:
        case = next(frame_cases(demo_body.surface, demo_body.anterior, warp.move, rng, fault=fault))
        codes.append((result := pipeline.register(case.points, case.viewpoint)).verdict.code)
        if estimate := result.estimate:
            errors = np.linalg.norm(estimate.move(targets) - case.move(targets), axis=1)
            assert not is_wrong(errors, estimate.error_bound_mm(targets))
    assert ("ok" if fault == "slightly-rescaled" else "covered") in codes


@pytest.mark.parametrize("side", range(8))
def test_6_mm_of_fat_on_any_half_of_the_liver_is_named(pipeline, demo_bundle, demo_body, side):
    liver, way = demo_body.surface, [np.cos(side * np.pi / 4), 0, np.sin(side * np.pi / 4)]
    fatty = covered(liver, 6 * expit((liver.vertices - liver.centroid) @ way / 5))
    shot = SyntheticScene(demo_bundle.anatomy, 200, 150, 300.0, seed=side, camera="stereo").frame(surface=fatty)
    assert pipeline.register(1000.0 * shot.segmented()).verdict.code == "covered"


@pytest.mark.parametrize("seed", range(4))
def test_a_covers_edge_is_found_where_it_is_and_not_in_noise(pipeline, front, demo_body, seed):
    rng, registrar, points = np.random.default_rng(seed), pipeline.registrar, condense(front, 300)
    settings, normals = registrar.settings, unit(demo_body.field.gradient(points))
    under = expit((points - points.mean(axis=0)) @ unit(rng.normal(size=3) * [1, 0, 1]) / 8)

    def likeliest(heights_mm):
        seen = Observations(points + heights_mm[:, None] * normals)
        estimator = Estimator(registrar.model, settings, seen, settings.levels.fine)
        bare = estimator.fit(Hypothesis(settings.explanations.liver, np.eye(4)))
        shape = likeliest_cover(registrar.model, bare, settings.cover_edge, (12.0, 3.0))
        return shape, bare.linearised.gains(shape[:, None], 12.0, 3.0)[0]

    assert np.corrcoef(likeliest(8 * under + rng.normal(0, 0.5, 300))[0], under)[0, 1] > 0.85
    assert likeliest(rng.normal(0, 2, 300))[1] < settings.cover_edge.cost


def test_a_clinging_drape_is_named(pipeline, demo_bundle, demo_body):
    shot = SyntheticScene(demo_bundle.anatomy, 200, 150, 300.0).frame(surface=covered(demo_body.surface, 8.0))
    assert pipeline.register(1000.0 * shot.xyz_m.reshape(-1, 3)).verdict.code == "covered"


def test_a_target_under_a_dent_follows_it(pipeline, front, demo_body):
    middle = front[np.argmin(np.linalg.norm(front - front.mean(axis=0) - 30 * demo_body.anterior, axis=1))]

    def pressed(points):
        return points - 20 * np.exp(-((points - middle) ** 2).sum(axis=1, keepdims=True) / 800) * demo_body.anterior

    target, estimate = middle[None] - 8 * demo_body.anterior, pipeline.register(pressed(front)).estimate
    assert mean_distance(estimate.move(target), pressed(target)) < min(6, estimate.error_bound_mm(target)[0])


def test_a_deep_dent_keeps_the_volume():
    dent, points = (
        Dent(np.zeros(3), np.array([0, 0, 1.0]), np.array([18.0, 4, 8])),
        np.random.default_rng(0).normal(0, 15, (500, 3)),
    )
    ratios = np.linalg.det(
        np.stack([dent.move(points + 1e-4 * step) - dent.move(points) for step in np.eye(3)], 1) / 1e-4
    )
    assert ratios.min() > 0.5 and ratios.mean() == pytest.approx(1, abs=0.1)
    np.testing.assert_allclose(dent.move(np.zeros((1, 3))), [[0, 0, 30]])


def test_outline_rays_graze_the_true_liver_and_free_ones_clear_it(demo_bundle):
    shot = SyntheticScene(demo_bundle.anatomy, 320, 240, 300.0, noise_mm=0.3).frame()
    rays = passing_rays(1000.0 * shot.segmented(), 1000.0 * shot.xyz_m[~shot.liver_mask], np.zeros(3), 32, 40)
    along = rays.places[:, None] + np.arange(-30, 60)[:, None] * rays.directions[:, None]
    clear_mm = (
        demo_bundle.field(apply(invert(shot.T_camera_preop), along.reshape(-1, 3))).reshape(len(along), -1).min(1)
    )
    assert rays.grazes.sum() > 15 and np.abs(clear_mm[rays.grazes]).max() < 1.5 and clear_mm[~rays.grazes].min() > 0


def test_the_camera_sees_through_a_liver_that_is_not_where_it_is_said_to_be(demo_bundle, demo_body):
    shot, liver = SyntheticScene(demo_bundle.anatomy, 200, 150, 300.0).frame(), demo_body.surface
    seen = View(1000.0 * shot.xyz_m.reshape(-1, 3), np.zeros(3))
    placed = [liver.transformed(rigid(np.eye(3), [x, 0, 0]) @ shot.T_camera_preop) for x in (0, 30)]
    there, aside = (seen.see_through_share(each.vertices, each.vertex_normals) for each in placed)
    assert there < 0.01 and 0.1 < aside < 0.5


def test_a_points_own_noise_does_not_show_in_how_near_the_border_it_seems():
    rng = np.random.default_rng(0)
    ways, noise = condense(unit(rng.normal(size=(2000, 3))), 300), rng.normal(0, 1, 300)
    at_border = Fields((30 + noise[:, None]) * ways, 300).at_border[:, 0]  # A tight curve is one-sided all over.
    assert at_border.std() > 0 and abs(np.corrcoef(at_border, noise)[0, 1]) < 0.3


@pytest.mark.parametrize("fold", [0.0, 0.02, 0.05])
def test_no_smooth_surface_explains_a_scan_better_than_its_own_noise_does(fold):
    rng, noise = np.random.default_rng(0), Noise()
    x, y = rng.uniform(-45, 45, (2, 3000))
    points = condense(np.column_stack([x, y, 30 * np.sin(fold * x) + 20 * np.cos(1.5 * fold * y)]), 300)
    errors = rng.normal(0, 1, points.shape)
    exact = weigh(errors[:, 2].astype("f4"), 1.0, Rays(), noise)[2]
    assert exact - 250 < null_log_evidence(Observations(points + errors), Settings()) < exact


def test_the_error_model_has_no_tails_whose_products_are_subnormal(front):
    fields = Fields(condense(front, 300), 300)
    assert fields.blotches(72).min() ** 4 > np.finfo(np.float32).tiny


@pytest.mark.parametrize("origin", [(0, 400, 0), (400, 0, 0), (0, -60, -400)])
def test_a_viewpoint_that_cannot_have_seen_a_segmented_scan_is_ignored(pipeline, front, registered, origin):
    result = pipeline.register(front, np.array(origin, float))
    assert result.accepted and len(result.liver_points) == len(registered.liver_points)
    assert result.evidence.see_through_share == registered.evidence.see_through_share


def test_results_repeat_and_do_not_depend_on_the_targets(pipeline, held_out, demo_body):
    case, first = next((case, result) for case, result in held_out if result.accepted)
    again = pipeline.register(case.points, targets=demo_body.interior[500:503])
    np.testing.assert_array_equal(again.estimate.T_scan_preop, first.estimate.T_scan_preop)


def test_results_do_not_depend_on_the_frame(pipeline, held_out, demo_body):
    targets, rng, gaps_mm = demo_body.interior, np.random.default_rng(1), []
    for case, first in [each for each in held_out if each[1].accepted][:9]:
        moved = pipeline.register(apply(T := random_rigid(rng, reach_mm=5000), case.points))
        np.testing.assert_allclose(moved.liver_points, apply(T, first.liver_points), atol=1e-6)
        gaps_mm.append(mean_distance(moved.unchecked.move(targets), apply(T, first.estimate.move(targets))))
    assert np.median(gaps_mm) < 0.2 and max(gaps_mm) < 3  # Rounding can tip a fit into the next local optimum.


def test_bounds_grow_with_depth_and_for_a_poor_scan(pipeline, registered, front, demo_body):
    rng, inside = np.random.default_rng(0), demo_body.interior
    bounds, depth = registered.estimate.error_bound_mm(inside), -inside @ demo_body.anterior
    assert bounds[depth > np.quantile(depth, 0.8)].mean() > 1.05 * bounds[depth < np.quantile(depth, 0.2)].mean()
    poor = front + np.outer(3 * smooth_noise(front, 30, rng) + rng.normal(0, 1.5, len(front)), demo_body.anterior)
    assert pipeline.register(poor).estimate.error_bound_mm(inside).mean() > 1.2 * bounds.mean()


def test_the_covariance_and_the_bounds_agree_with_sampling(pipeline):
    rng, prior = np.random.default_rng(0), pipeline.registrar.prior
    root = np.r_[[0.01] * 3, [1.0] * 3, [0.3] * 4][:, None] * rng.normal(size=(10, 10)) / 3
    estimate = Estimate(prior, random_rigid(rng), np.zeros(4), root @ root.T, np.array([40.0, -60, 10]))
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
    scales = [bound_scale(rng.exponential(size=(60, 1)).repeat(8, axis=1)) for _ in range(400)]
    assert np.mean(1 - np.exp(-np.array(scales))) == pytest.approx(COVERAGE, abs=0.01)
    few = [bound_scale(rng.exponential(size=(9, 1)).repeat(8, axis=1)) for _ in range(400)]
    assert np.mean(1 - np.exp(-np.array(few))) > 0.89


@pytest.mark.parametrize("kind", OBJECTS)
def test_smooth_things_that_are_no_liver_are_refused(pipeline, kind):
    rng = np.random.default_rng(1)
    for _ in range(3):
        result = pipeline.register(apply(random_rigid(rng), object_view(kind, rng)))
        assert result.verdict.reason and result.estimate is None


def test_other_livers_are_refused_but_for_a_few_that_match_by_chance(pipeline, demo_body):
    rng = np.random.default_rng(1)
    livers = [
        demo_body.surface.with_vertices(reshaping(demo_body, rng).move(demo_body.surface.vertices)) for _ in range(12)
    ]
    cases = [patch_case(liver, demo_body.anterior, None, k % 2, rng) for k, liver in enumerate(livers)]
    assert sum(pipeline.register(case.points).accepted for case in cases) <= 1


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda p: p[:0], "too few"),
        (lambda p: p[:50], "too few"),
        (lambda p: p * np.nan, "too few"),
        (lambda p: p[:1].repeat(500, axis=0), "too few"),
        (lambda p: p * [1, 0, 0], "are needed"),
        (lambda p: p / 1000, "units"),
        (lambda p: p * 1000, "units"),
        (lambda p: p[np.linalg.norm(p - p[0], axis=1) < 25], "are needed"),
    ],
)
def test_a_spoilt_scan_is_refused_with_its_cause(pipeline, front, spoil, words):
    result = pipeline.register(spoil(front))
    assert not result.accepted and words in result.verdict.reason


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
    ("change", "code"),
    [
        ({}, "ok"),
        ({"visible_share": 0.03}, "too_small"),
        ({"over_any_surface": -90.0, "over_another_liver": -20.0}, "not_a_liver"),
        ({"over_any_surface": -5.0}, "not_a_liver"),
        ({"over_another_liver": -90.0}, "another_liver"),
        ({"over_another_liver": -90.0, "is_mirrored": 1.0, "over_rescaled": -50.0}, "another_liver"),
        ({"over_another_liver": -10.0, "deformation": 2.7, "see_through_share": 0.2}, "another_liver"),
        ({"over_another_liver": -10.0}, "ok"),
        ({"over_elsewhere": 2.0}, "ambiguous"),
        ({"over_other_hand": 2.0, "is_mirrored": 1.0}, "ambiguous"),
        ({"is_mirrored": 1.0}, "mirrored"),
        ({"over_rescaled": -20.0}, "scale"),
        ({"over_covered": -30.0}, "covered"),
    ],
)
def test_the_best_rival_names_the_reason(pipeline, registered, change, code):
    assert judge(registered.evidence._replace(**change), pipeline.registrar.calibration, (5, 5), 40).code == code


def test_nothing_that_is_not_a_number_lets_a_scan_through(pipeline, registered):
    calibration, good = pipeline.registrar.calibration, registered.evidence
    verdicts = [judge(good._replace(**{name: np.nan}), calibration, (5, 5), 40) for name in Evidence._fields]
    verdicts += [
        judge(good, calibration._replace(least_score=np.nan), (5, 5), 40),
        judge(good, calibration, (5, np.nan), 40),
    ]
    assert {verdict.code for verdict in verdicts} == {"failed"}


def test_the_threshold_is_passed_by_one_negative_in_a_hundred(pipeline, registered):
    settings, margins = pipeline.registrar.settings, [*np.random.default_rng(0).normal(0, 10, 1000), np.nan]
    negatives = [registered.evidence._replace(over_another_liver=each) for each in margins]
    calibration = calibrate_verdict([registered.evidence], negatives, settings)
    passed = [each.score(calibration) > calibration.least_score for each in negatives]
    assert np.mean(passed) == pytest.approx(0.01, abs=0.002)
    refused_anyway = [each._replace(over_any_surface=-1.0) for each in negatives]
    assert calibrate_verdict(negatives, refused_anyway, settings).least_score == settings.verdict.lowest_threshold


def test_a_network_that_is_usually_far_off_costs_a_scan_nothing(pipeline, registered):
    settings = pipeline.registrar.settings
    usual, far = (registered.evidence._replace(off_network_mm=mm) for mm in (settings.verdict.usual_off_network_mm, 90))
    good, poor = (calibrate_verdict([each], [], settings) for each in (usual, far))
    assert far.score(poor) == pytest.approx(usual.score(good)) and far.score(good) < usual.score(good) - 1


def test_the_settings_come_back_from_a_bundle_as_they_were(pipeline):
    calibration = Calibration(3.5, 1.2)
    assert repr(from_json(json.loads(json.dumps(to_json(calibration))), Calibration())) == repr(calibration)
    assert pipeline.registrar.settings == calibration.settings, "the demo bundle was calibrated with other settings"


def test_a_bundle_that_lacks_one_of_todays_settings_asks_for_an_upgrade(demo_bundle):
    calibration = to_json(Calibration())
    del calibration["settings"]["bounds"]["temper"]
    with pytest.raises(InputError, match="upgrade"):
        Registrar(replace(demo_bundle, calibration=calibration))


def test_the_evidence_of_a_linear_gaussian_problem_is_its_density():
    rng, noise = np.random.default_rng(0), Noise(tails=1e5, outlier_density=0.0)
    shapes, heights = rng.normal(size=(50, 7)), rng.normal(0, 2, 50)
    root, log_determinant = inverse_root(shapes.T @ shapes / 1.5**2 + np.eye(7))
    sizes = root.T @ root @ shapes.T @ heights / 1.5**2
    found = (
        weigh((heights - shapes @ sizes).astype("f4"), 1.5, Rays(), noise)[2] - (sizes @ sizes + log_determinant) / 2
    )
    assert found == pytest.approx(
        multivariate_normal(cov=shapes @ shapes.T + 1.5**2 * np.eye(50)).logpdf(heights), abs=0.02
    )


def test_a_further_fields_gain_is_the_ratio_of_the_two_densities_wherever_the_fit_stands():
    rng = np.random.default_rng(0)
    shapes, further, heights = rng.normal(size=(50, 7)), rng.normal(size=(50, 4)), rng.normal(0, 2, 50)
    rows, sizes, covariance = shapes / 1.5, rng.normal(size=7), shapes @ shapes.T + 1.5**2 * np.eye(50)
    residuals, root = (heights + shapes @ sizes) / 1.5, inverse_root(rows.T @ rows + np.eye(7))[0]
    fit = Linearised(root, rows, np.full(50, 1 / 1.5), residuals, rows.T @ residuals + sizes, *[None] * 4)
    exact = [multivariate_normal(1.2 * f, covariance + 0.3**2 * np.outer(f, f)).logpdf(heights) for f in further.T]
    without = multivariate_normal(cov=covariance).logpdf(heights)
    np.testing.assert_allclose(fit.gains(further, 1.2, 0.3), np.subtract(exact, without), atol=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_points_are_spread_as_a_plain_farthest_point_search_spreads_them(seed):
    points, chosen = np.random.default_rng(seed).normal(size=(301, 3)), [0]
    for _ in range(40):
        chosen.append(cdist(points, points[chosen]).min(axis=1).argmax())
    assert spread_evenly(points, 41).tolist() == chosen


@pytest.mark.parametrize("flatness", [[30, 20, 0.0], [30, 20, 1.0], [1.0, 30, 30], [30, 2.0, 20]])
def test_local_planes_are_those_of_a_general_eigensolver(flatness):
    points = np.random.default_rng(0).normal(size=(1200, 3)) * flatness + 500
    normals, neighbours, roughness_mm = local_planes(points, 12)
    np.testing.assert_array_equal(neighbours, cdist(points, points).argsort(axis=1)[:, :12])
    spreads, axes = np.linalg.eigh([np.cov(points[each].T, bias=True) for each in neighbours])
    np.testing.assert_allclose(np.abs((normals * axes[..., 0]).sum(axis=1)), 1, atol=1e-6)
    np.testing.assert_allclose(roughness_mm, np.sqrt(np.abs(spreads[:, 0])), atol=1e-4)


def test_condensing_drops_lone_points_from_a_dense_scan(front):
    strays = front[:30] + np.random.default_rng(0).normal(0, 30, (30, 3)) - [0, 150, 0]
    assert cdist(condense(np.vstack([front, strays]), 300), front).min(axis=1).max() < 3


@pytest.mark.parametrize("seed", range(3))
def test_correspondences_give_the_distance_to_the_deformed_mesh(pipeline, demo_body, seed):
    rng, registrar = np.random.default_rng(seed), pipeline.registrar
    sizes = np.r_[0, 0, 0, rng.normal(0, 0.7, 20)]
    liver = registrar.prior.surface.moved(registrar.prior.warp(sizes).move)
    points, normals = liver.sample(300, rng, among=unit(liver.area_vectors) @ demo_body.anterior > 0.5)
    heights_mm = rng.uniform(-2, 4, 300)
    points = points + heights_mm[:, None] * normals
    found_mm, ways = match(registrar.model, points, sizes, demo_body.anterior, np.full(300, -1), True)
    assert np.quantile(np.abs(found_mm - heights_mm), 0.95) < 0.4 and np.median((ways * normals).sum(axis=1)) > 0.99


def test_stopping_early_on_a_plain_lead_changes_no_verdict_and_no_pose(pipeline, demo_bundle, front, warps, demo_body):
    def registrar(plain):
        levels = (usual := Settings()).levels
        levels = levels._replace(middle=levels.middle._replace(plain=plain), fine=levels.fine._replace(plain=plain))
        return Registrar(demo_bundle, None, Calibration(1.1, settings=usual._replace(levels=levels)))

    registrars = registrar(20.0), registrar(np.inf)  # The usual limits are beyond this smooth liver's leads.
    for warp in warps[:3]:
        scan = warp.move(front)
        quick, full = (uncropped(each, scan, pipeline.complete(scan)) for each in registrars)
        assert quick.evidence != full.evidence and quick.verdict.code == full.verdict.code
        assert mean_distance(*(each.unchecked.move(demo_body.interior) for each in (quick, full))) < 0.5


def test_loose_bounds_are_refused(pipeline, demo_bundle, front, registered):
    assert judge(registered.evidence, pipeline.registrar.calibration, (25, 0), 99).code == "wide_bound"
    widest = registered.estimate.error_bound_mm(demo_bundle.anatomy.landmarks.points).max()
    result = uncropped(Registrar(demo_bundle, RegistrationOptions(max_error_bound_mm=0.8 * widest)), front, None)
    assert not result.accepted and "max_error_bound_mm" in result.verdict.reason


@pytest.mark.parametrize("method", ["paper", "no-completion"])
def test_the_published_methods_give_go_icps_rigid_pose(pipeline, demo_bundle, front, demo_body, method):
    T, inside = random_rigid(np.random.default_rng(2)), demo_body.interior
    registrar, scan = Registrar(demo_bundle, RegistrationOptions(method)), apply(T, front)
    result = uncropped(registrar, scan, pipeline.completer.complete(scan))

    np.testing.assert_allclose(result.unchecked.T_scan_preop, invert(result.search.T_preop_scan))
    errors = np.linalg.norm(apply(result.unchecked.T_scan_preop, inside) - apply(T, inside), axis=1)
    assert errors.mean() < (10 if method == "paper" else 1)
    np.testing.assert_allclose(result.estimate.move(inside), apply(result.unchecked.T_scan_preop, inside), atol=1e-6)
    assert (errors <= result.estimate.error_bound_mm(inside)).all()


def test_a_wrong_pose_from_the_papers_method_is_refused_but_kept_for_scoring(demo_bundle, front, demo_body):
    """The completion is upside down, which no fit to the scan can mend."""
    preop, T = condense(demo_body.surface.vertices, 500), rigid(np.diag([1.0, -1, -1]), np.zeros(3))
    result = uncropped(Registrar(demo_bundle, RegistrationOptions("paper")), front, Completion(apply(T, preop), preop))
    assert not result.accepted
    assert np.trace(result.unchecked.T_scan_preop[:3, :3].T @ T[:3, :3]) > 2
