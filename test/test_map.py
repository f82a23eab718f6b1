"""The map, against analytic surfaces and known camera poses."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from liver_completion_ros.geometry.transforms import apply, invert, moved_about, rigid, step_about
from liver_completion_ros.live.frames import Frame
from liver_completion_ros.live.surface_map import SurfaceMap
from liver_completion_ros.registration.settings import Mapping

RAYS = np.dstack([*np.meshgrid(np.linspace(-0.7, 0.7, 120), np.linspace(-0.4, 0.4, 70)), np.ones((70, 120))]).reshape(
    -1, 3
)
PERIOD_NS = 66_000_000


def hills(x, y):
    return 75 + 5 * np.sin(x / 17) * np.cos(y / 13) + 4 * np.sin((x + 2 * y) / 29)


def trough(x, y):
    return 75 + y**2 / 200


def seen(surface, x_mm, rng, lift_mm=0.0):
    """From above (x_mm, 0, 0), in the camera's frame."""
    depths = np.full(len(RAYS), 75.0)
    for _ in range(25):
        depths = surface(x_mm + depths * RAYS[:, 0], depths * RAYS[:, 1]) - lift_mm
    return RAYS * (depths + rng.normal(0, 0.5, len(RAYS)))[:, None]


def sweep(surface, places_mm, has_tf, settings=None, change=lambda number, points: points, lift=lambda number: 0.0):
    surface_map, rng = SurfaceMap(settings or Mapping()), np.random.default_rng(0)
    for number, x_mm in enumerate(places_mm):
        eye = np.array([x_mm, 0, 0]) * has_tf
        surface_map.add(Frame(number * PERIOD_NS, change(number, seen(surface, x_mm, rng, lift(number))) + eye, eye))
    return surface_map


def heights(surface, points):
    return surface(points[:, 0], points[:, 1]) - points[:, 2]


@pytest.mark.parametrize("has_tf", [True, False])
def test_a_sweep_gives_the_whole_surface_with_less_noise_than_a_frame(has_tf):
    points = sweep(hills, np.arange(0, 121, 3.0), has_tf).survey().points + np.array([120, 0, 0]) * (not has_tf)
    assert points[:, 0].min() < -40 and points[:, 0].max() > 160
    assert heights(hills, points).std() < 0.35


def test_the_map_goes_with_the_breath_and_corrects_tf():
    points = sweep(hills, np.arange(0, 121, 3.0), True, lift=lambda number: 0.2 * number).survey().points
    assert np.abs(heights(hills, points) - 8.0).mean() < 0.6


def test_where_a_hand_held_view_can_slide_the_map_starts_anew():
    assert sweep(trough, np.arange(0, 60, 3.0), False).survey() is None
    assert np.ptp(sweep(trough, np.arange(0, 60, 3.0), True).survey().points[:, 0]) > 150


def test_a_still_camera_leaves_the_search_to_its_frame():
    assert sweep(hills, np.zeros(10), False).survey() is None


def test_an_instrument_and_what_has_moved_leave_the_map():
    def with_things(number, points):
        x_mm = points[:, 0] + 3 * number
        shaft, lump = np.abs(x_mm - 30) < 5, np.hypot(x_mm - 60, points[:, 1]) < 10
        return points * np.where(shaft, 0.6, np.where(lump, 0.9, 1.0))[:, None] if number < 15 else points

    assert heights(hills, sweep(hills, np.arange(0, 43, 3.0), True, change=with_things).survey().points).max() > 20
    points = sweep(hills, np.arange(0, 121, 3.0), True, change=with_things).survey().points
    assert np.abs(heights(hills, points)).max() < 4


def test_the_map_is_bounded_in_size_and_age():
    places_mm = np.arange(0, 240, 6.0)
    assert len(sweep(hills, places_mm, True).survey().points) > 2500
    points = sweep(hills, places_mm, True, Mapping(most_points=2000)).survey().points
    assert len(points) <= 2000 and points[:, 0].max() > 270
    assert sweep(hills, places_mm, True, Mapping(oldest_s=1.0)).survey().ages_s.max() < 1.0


def test_a_blind_moment_ends_only_a_map_that_has_no_tf():
    def blind(number, points):
        return points[:0] if number == 20 else points

    assert sweep(hills, np.arange(0, 66, 3.0), False, change=blind).survey() is None
    assert np.ptp(sweep(hills, np.arange(0, 66, 3.0), True, change=blind).survey().points[:, 0]) > 150


@pytest.mark.parametrize("angle", [0, 1e-9, 0.3, 2.0, np.pi - 1e-7])
def test_a_step_about_a_pivot_is_scipys_rotation_and_has_an_inverse(angle):
    rng = np.random.default_rng(0)
    axis, shift, pivot = Rotation.random(random_state=0).apply([1, 0, 0]), *rng.normal(0, 50, (2, 3))
    T, to_pivot = moved_about(step := np.r_[angle * axis, shift], pivot), rigid(np.eye(3), pivot)
    expected = to_pivot @ rigid(Rotation.from_rotvec(angle * axis).as_matrix(), shift) @ invert(to_pivot)
    np.testing.assert_allclose(T, expected, atol=1e-8)
    np.testing.assert_allclose(apply(T, pivot), pivot + shift)
    np.testing.assert_allclose(step_about(T, pivot), step, atol=1e-6)
