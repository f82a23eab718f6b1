from concurrent.futures import ThreadPoolExecutor
from itertools import count
from unittest.mock import patch

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from liver_completion_ros.errors import InputError
from liver_completion_ros.geometry import threads
from liver_completion_ros.geometry.distance_field import DistanceField
from liver_completion_ros.geometry.transforms import apply, invert, mean_distance, random_rigid, rigid, unit
from liver_completion_ros.registration.search import goicp, pygoicp
from liver_completion_ros.registration.search.goicp import go_icp
from liver_completion_ros.registration.search.goicp_bounds import Bounder, _bound_box
from liver_completion_ros.registration.search.icp import icp_many
from liver_completion_ros.registration.search.kernels import Cost, cell_buffers, trimmed_sum

# Four overlapping balls: a shape with no symmetry whose surface is known exactly.
CENTRES = np.array([[0.0, 0, 0], [55, 5, 0], [-10, 45, 10], [20, -15, 42]]) + np.array([100, -200, 50])
RADII = np.array([50.0, 32, 24, 16])


def distance(points):
    return (np.linalg.norm(points[..., None, :] - CENTRES, axis=-1) - RADII).min(axis=-1)


def make_field(spacing_mm):
    origin = CENTRES[0] - 66
    nodes = origin + spacing_mm * np.moveaxis(np.indices((np.array([170, 150, 140]) // spacing_mm).astype(int)), 0, -1)
    return DistanceField(origin, spacing_mm, distance(nodes).astype(np.float32))


def surface_points(wanted, rng):
    ball = rng.choice(4, 3 * wanted, p=RADII**2 / (RADII**2).sum())
    points = CENTRES[ball] + RADII[ball, None] * unit(rng.normal(size=(len(ball), 3)))
    return points[distance(points) > -1e-6][:wanted]


def trimmed_rms(field, points, trim):
    return np.sqrt(np.sort(field(points) ** 2)[: len(points) - int(trim * len(points))].mean())


@pytest.fixture(scope="module")
def field():
    return make_field(2.0)


@pytest.mark.parametrize("seed", range(4))
def test_trimmed_sum_equals_sorting_even_with_ties_and_zeros(seed):
    rng = np.random.default_rng(seed)
    for size in (1, 2, 7, 48, 300):
        for values in (rng.lognormal(0, 4, size), rng.integers(0, 3, size), np.ones(size), np.zeros(size)):
            dropped = rng.integers(size)
            total, _ = trimmed_sum(values.astype(np.float32), dropped)
            assert total == pytest.approx(np.sort(values)[: size - dropped].sum(), rel=1e-4)


def test_icp_scores_as_the_field_does_and_never_worsens_a_start(field):
    rng = np.random.default_rng(0)
    points = surface_points(50, rng)
    about = rigid(np.eye(3), CENTRES[0])
    starts = np.array([about @ random_rigid(rng, reach) @ invert(about) for reach in np.geomspace(1, 2000, 40)])
    unmoved, before = icp_many(points, field, starts, 0, 0.2)
    poses, after = icp_many(points, field, starts, 40, 0.2)
    np.testing.assert_allclose(unmoved, starts, atol=1e-9)
    np.testing.assert_allclose(before, [trimmed_rms(field, apply(T, points), 0.2) for T in starts], rtol=1e-4)
    np.testing.assert_allclose(after, [trimmed_rms(field, apply(T, points), 0.2) for T in poses], atol=1e-3)
    np.testing.assert_allclose(np.linalg.det(poses), 1)
    assert (after <= before).all()
    assert after.max() < 15  # even from metres outside the grid


def test_icp_finds_a_nearby_pose_in_spite_of_outliers(field):
    rng = np.random.default_rng(1)
    points = surface_points(200, rng)
    scan = np.vstack([points, CENTRES[0] + rng.normal(0, 60, (15, 3))])
    about = rigid(np.eye(3), CENTRES[0])
    start = about @ rigid(Rotation.from_rotvec([0.1, -0.15, 0.1]).as_matrix(), [6, -4, 5]) @ invert(about)
    assert mean_distance(apply(icp_many(scan, field, start[None], 50, 0.1)[0][0], points), points) < 0.1


def flip_some_signs(field):
    signs = np.where(np.random.default_rng(0).random(field.values.shape) < 0.02, -1, 1)
    return DistanceField(field.origin, field.spacing_mm, (field.values * signs).astype(np.float32))


@pytest.mark.parametrize("kind", ["fine", "coarse", "wrong signs"])
@pytest.mark.parametrize(("size", "trim"), [(12, 0.0), (60, 0.2)])
def test_no_pose_in_a_cube_beats_its_lower_bound(field, kind, size, trim):
    """The poses tried are the hardest there are: optima that ICP found, put at a corner of the cube."""
    field = {"fine": field, "coarse": make_field(9.0), "wrong signs": flip_some_signs(field)}[kind]
    rng = np.random.default_rng(size)
    points = surface_points(size, rng) * [1.5, 1.0, 0.8]  # so that no pose fits, and some points leave the grid
    points -= points.mean(axis=0)
    starts = np.array([rigid(random_rigid(rng)[:3, :3], CENTRES[0] + rng.normal(0, 25, 3)) for _ in range(120)])
    poses, _ = icp_many(points, field, starts, 60, trim)
    reached = np.array([trimmed_rms(field, apply(T, points), trim) for T in poses])
    half_sides = np.pi / 2.0 ** rng.integers(3, 11, len(poses))
    corners = rng.choice([-1, 1], (len(poses), 3)) * half_sides[:, None]
    centres = Rotation.from_rotvec(Rotation.from_matrix(poses[:, :3, :3]).as_rotvec() + corners).as_matrix()
    bounds = Bounder(points, field, trim).bound(centres, half_sides, np.zeros(len(poses)), 1.01 * reached.max())
    assert (bounds.lower_mm <= reached).all()
    if kind == "fine":
        assert (bounds.lower_mm / reached).max() > 0.4  # a bound of zero would hold too


def test_a_box_bound_allows_for_interpolation_being_steeper_than_a_distance():
    """Next to a point-like surface a trilinear field rises by up to sqrt(3) a mm, so a bound for slope 1 would fail."""
    values = np.linalg.norm(10.0 * np.moveaxis(np.indices((5, 5, 5)), 0, -1) - 20, axis=-1).astype(np.float32)
    field, rng = DistanceField(np.zeros(3), 10.0, values), np.random.default_rng(0)
    point, blur = np.zeros((3, 1), np.float32), np.zeros(1, np.float32)
    ratios = []
    for centre, half in zip(20 + rng.normal(0, 12, (500, 3)), rng.uniform(0.1, 9, 500), strict=True):
        box = np.array([*centre, half, half, half, 0.0, 0.0])
        _bound_box(point, blur, Cost.of(field, 1, 0.0), np.float32(1), cell_buffers(1), box)
        least = field(np.clip([[20.0, 20, 20]], centre - half, centre + half))[0]
        ratios.append(np.sqrt(box[6]) / max(least, 1e-9))
    assert 0.95 < max(ratios) <= 1 + 1e-5


@pytest.mark.parametrize("scattered_rounds", [24, 0], ids=["as shipped", "branch and bound alone"])
@pytest.mark.parametrize("partial", [False, True])
def test_finds_a_known_pose_from_no_seed_where_icp_fails(field, partial, scattered_rounds, monkeypatch):
    monkeypatch.setattr(goicp, "_SCATTERED_ROUNDS", scattered_rounds)
    rng = np.random.default_rng(2)
    points = surface_points(150, rng)
    points = points[points[:, 0] > CENTRES[0, 0]] if partial else points
    T_scan_preop = rigid(Rotation.from_rotvec([0.3, 2.8, -0.5]).as_matrix(), [900, -40, 300])
    scan = apply(T_scan_preop, np.vstack([points, CENTRES[0] + rng.normal(0, 40, (3, 3))]))

    icp_alone = go_icp(scan, field, trim=0.05, tolerance_mm=0.2, budget=0)
    result = go_icp(scan, field, trim=0.05, tolerance_mm=0.2)
    assert mean_distance(apply(icp_alone.T_preop_scan @ T_scan_preop, points), points) > 20
    assert not icp_alone.proven and icp_alone.lower_bound_mm == 0 and icp_alone.gap_mm == icp_alone.rms_mm
    assert mean_distance(apply(result.T_preop_scan @ T_scan_preop, points), points) < 0.3
    assert result.proven and result.gap_mm <= 0.2


def test_proves_a_positive_lower_bound_that_many_icp_runs_cannot_beat(field):
    rng = np.random.default_rng(3)
    points = surface_points(24, rng) * 1.35
    starts = np.array([rigid(random_rigid(rng)[:3, :3], CENTRES[0] + rng.normal(0, 20, 3)) for _ in range(3000)])
    best_mm = icp_many(points - points.mean(axis=0), field, starts, 60, 0.0)[1].min()
    result = go_icp(points, field, trim=0.0, tolerance_mm=0.97 * best_mm)
    assert result.proven
    assert 2 < result.lower_bound_mm <= best_mm
    assert result.rms_mm == pytest.approx(trimmed_rms(field, apply(result.T_preop_scan, points), 0.0), rel=1e-4)
    assert result.rms_mm**2 - result.lower_bound_mm**2 == pytest.approx(result.gap_mm**2)


def test_a_good_seed_is_kept(field):
    rng = np.random.default_rng(4)
    points, T_scan_preop = surface_points(100, rng), random_rigid(rng)
    scan = apply(T_scan_preop, points + rng.normal(0, 1, points.shape))
    result = go_icp(scan, field, invert(T_scan_preop), tolerance_mm=0.0, budget=5_000_000)
    assert not result.proven
    assert 5_000_000 <= result.work < 10_000_000
    assert mean_distance(apply(result.T_preop_scan @ T_scan_preop, points), points) < 1.5


def test_a_budget_repeats_whatever_the_threads_and_callers(field):
    rng = np.random.default_rng(5)
    scan = apply(random_rigid(rng), surface_points(60, rng) + rng.normal(0, 3, (60, 3)))
    results = []
    for thread_count in (1, 5):
        with patch.object(threads, "THREADS", thread_count), ThreadPoolExecutor(2) as callers:
            results += callers.map(lambda _: go_icp(scan, field, budget=8_000_000), range(2))
    assert len({(result.T_preop_scan.tobytes(), result.lower_bound_mm, result.work) for result in results}) == 1


def test_a_deadline_ends_the_search_unproven(field, monkeypatch):
    class Clock:  # a second passes at each look
        monotonic = staticmethod(count().__next__)

    monkeypatch.setattr(goicp, "time", Clock)
    rng = np.random.default_rng(6)
    scan = surface_points(60, rng) + rng.normal(0, 3, (60, 3))
    brief, longer = (go_icp(scan, field, deadline_s=seconds) for seconds in (0.5, 6.5))
    assert not longer.proven and longer.gap_mm > 1
    assert brief.work < longer.work < 20_000_000


@pytest.mark.parametrize("points", [np.zeros((1, 3)), np.ones((40, 3)), np.outer(np.arange(50), [1e4, 0, 0])])
def test_degenerate_points_give_a_finite_result(field, points):
    result = go_icp(points, field, budget=5_000_000)
    assert np.isfinite(result.T_preop_scan).all() and result.lower_bound_mm <= result.rms_mm


@pytest.mark.parametrize("points", [np.empty((0, 3)), np.full((5, 3), np.nan)])
def test_unusable_points_are_an_error(field, points):
    with pytest.raises(ValueError, match="finite"):
        go_icp(points, field)


@pytest.mark.parametrize("items", [0, 1, 3, 1000])
def test_ranges_cover_every_item_once(items):
    def visit(start, stop, visits):
        visits[start:stop] += 1

    visits = np.zeros(items)
    threads.run_ranges(visit, items, visits)
    assert (visits == 1).all()


@pytest.mark.skipif(not pygoicp.is_installed(), reason="py-goicp is not installed")
def test_py_goicp_reaches_our_optimum_silently_and_survives_a_deadline(field, capfd):
    rng = np.random.default_rng(7)
    solver = pygoicp.PyGoIcp(surface_points(8000, rng), cell_mm=3.0)
    scan = apply(random_rigid(rng), surface_points(100, rng))
    cut_off = solver.register(scan * 1.3, tolerance_mm=0.01, deadline_s=0.05)
    theirs, ours = (
        solver.register(scan, trim=0.0, tolerance_mm=2.5),
        go_icp(scan, field, trim=0.0, tolerance_mm=0.5),
    )
    solver.close()
    assert not cut_off.proven and cut_off.lower_bound_mm == 0
    assert theirs.proven and theirs.rms_mm < 2.5
    # It stops at the first fit within the tolerance, so it is in our basin but not at the bottom.
    assert mean_distance(apply(theirs.T_preop_scan, scan), apply(ours.T_preop_scan, scan)) < 8
    assert capfd.readouterr() == ("", "")


def test_a_missing_py_goicp_is_named(monkeypatch):
    monkeypatch.setattr(pygoicp, "find_spec", lambda name: None)
    with pytest.raises(InputError, match="py-goicp is not installed"):
        pygoicp.PyGoIcp(np.eye(3))
