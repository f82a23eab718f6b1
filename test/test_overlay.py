"""The overlay, against scenes whose every pixel is known from another ray caster."""

from dataclasses import replace

import numpy as np
import pytest
from patient_files import ellipsoid
from scipy import ndimage

from liver_completion_ros.geometry.cropping import thin
from liver_completion_ros.geometry.rasterising import rasterise
from liver_completion_ros.geometry.raycasting import Scene
from liver_completion_ros.geometry.transforms import apply, invert, random_rigid, rigid
from liver_completion_ros.patient.anatomy import Anatomy
from liver_completion_ros.registration.estimate import Estimate
from liver_completion_ros.registration.prior import Prior
from liver_completion_ros.reports.layers import rgb
from liver_completion_ros.reports.lens import Lens
from liver_completion_ros.reports.overlay import (
    HEIGHT,
    INSET,
    INSET_CORNER,
    POSE,
    REFUSED,
    VIEW,
    VIEW_TOP,
    WIDTH,
    Sight,
    draw_overlay,
)
from liver_completion_ros.simulation.scenes import SyntheticScene

FOCAL = VIEW[0] / 2 / np.tan(np.radians(65.0 / 2))
YELLOW, PINK = rgb("#f0e442"), rgb("#cc79a7")  # the first two structures


@pytest.fixture(scope="module")
def anatomy(demo_bundle):
    return demo_bundle.anatomy


@pytest.fixture(scope="module")
def at(demo_bundle):
    prior = Prior.from_arrays(demo_bundle.prior)
    return lambda T: Estimate(prior, T, np.zeros(4), np.eye(10), np.zeros(3))


@pytest.fixture(scope="module", params=[300, 75], ids=["whole", "close-up"])
def shot(request, anatomy):
    return SyntheticScene(anatomy, *VIEW, distance_mm=request.param, noise_mm=0.3).frame()


@pytest.fixture(scope="module")
def sight(shot, at):
    pixels = np.random.default_rng(0).permutation(thin(np.arange(shot.liver_mask.size), 16_000))
    points = 1000 * shot.xyz_m.reshape(-1, 3)[pixels].astype(float)
    liver = points[shot.liver_mask.ravel()[pixels]]
    return Sight("tracking", "", points, None, np.zeros(3), None, liver, at(shot.T_camera_preop), is_pose=True)


def view_of(anatomy, sight, **changes):
    return draw_overlay(anatomy, replace(sight, **changes))[VIEW_TOP:, : VIEW[0]].astype(int)


def pixel_of(point):
    """Row and column."""
    return tuple(np.round(FOCAL * point[1::-1] / point[2] + (np.array(VIEW[::-1]) - 1) / 2).astype(int))


def is_colour(picture, colour):
    return (picture == rgb(colour)).all(axis=-1)


def has_hue(colour, wanted):
    return colour @ wanted / np.linalg.norm(colour) / np.linalg.norm(wanted) > 0.99


def test_triangles_land_where_rays_hit_them(anatomy):
    liver = anatomy.liver.with_vertices(anatomy.liver.vertices - anatomy.liver.centroid + [20, 0, 250])
    places = Lens(np.zeros(3), np.eye(3), 0.4, (160, 120)).project(liver.vertices)
    nearness, depths = rasterise(places, liver.faces, liver.vertices[:, 2:], (160, 120))
    rows, columns = np.indices((120, 160))
    truth = Scene(liver).cast(np.zeros(3), np.dstack([(columns - 79.5) / 200, (rows - 59.5) / 200, 1 + 0 * rows]))[0]
    assert np.mean(np.abs(nearness - 1 / truth) < 1e-6) > 0.999
    assert np.quantile(np.abs(depths[..., 0] - truth)[np.isfinite(truth)], 0.99) < 0.1


@pytest.mark.parametrize("is_given", [True, False])
def test_the_liver_and_the_outline_lie_where_the_camera_saw_them(anatomy, shot, sight, is_given):
    view = view_of(replace(anatomy, structures={}), sight, liver=sight.liver if is_given else None)
    from_edge = sum(map(ndimage.distance_transform_edt, (shot.liver_mask, ~shot.liver_mask)))
    is_tinted, outline = view[..., 0] > 1.2 * view[..., 2], is_colour(view, POSE)
    assert np.mean((is_tinted == shot.liver_mask)[from_edge > 6]) > 0.99
    assert np.median(from_edge[outline]) <= 3
    assert np.quantile(ndimage.distance_transform_edt(~outline)[from_edge == 1], 0.9) <= 4


def test_the_cameras_colours_are_kept_and_stay_with_their_points(anatomy, sight):
    points = np.vstack([np.full((500, 3), np.nan), sight.points])
    colours = np.where(points[:, :1] < 0, [200, 30, 30], [30, 30, 200]).astype(np.uint8)
    view = view_of(anatomy, sight, points=points, colours=colours, liver=None, estimate=None)
    assert np.abs(view[100, 300] - [200, 30, 30]).max() <= 1 and np.abs(view[100, 340] - [30, 30, 200]).max() <= 1


def test_the_picture_is_the_same_in_any_frame(anatomy, sight, at):
    T = random_rigid(np.random.default_rng(1))
    moved = {"points": apply(T, sight.points), "liver": apply(T, sight.liver), "viewpoint": T[:3, 3]}
    view = view_of(anatomy, sight, **moved, rotation=T[:3, :3], estimate=at(T @ sight.estimate.T_scan_preop))
    assert np.abs(view - view_of(anatomy, sight)).mean() < 0.5


@pytest.mark.parametrize(("ranges", "colour"), [((1.05, 1.25), YELLOW), ((1.25, 1.05), PINK)])
def test_the_nearer_structure_hides_the_further_and_an_instrument_both(anatomy, shot, sight, ranges, colour):
    spot, T_preop_camera = 1000 * shot.xyz_m[240, 300].astype(float), invert(shot.T_camera_preop)
    balls = {str(k): ellipsoid(apply(T_preop_camera, each * spot), 3, 12) for k, each in enumerate(ranges)}
    anatomy = replace(anatomy, structures=balls)
    assert has_hue(view_of(anatomy, sight)[240, 300], colour)
    grey = np.full(sight.points.shape, 128, np.uint8)
    assert np.ptp(view_of(anatomy, sight, points=0.7 * sight.points, colours=grey)[240, 300]) < 0.25 * np.ptp(colour)


def test_a_bound_is_drawn_to_scale_and_a_target_out_of_view_at_its_side(anatomy, shot, sight):
    target = 1000 * shot.xyz_m[240, 300].astype(float) + [0, 0, 20]
    places = np.array([target, [900, 0, 100]])
    view = view_of(anatomy, sight, target_names=("a", "b"), targets=places, bounds_mm=np.array([15.0, 4]))
    white, (row, column) = is_colour(view, "white"), pixel_of(target)
    radii = np.hypot(*(np.argwhere(white) - (row, column)).T)
    assert white[row - 2 : row + 3, column - 2 : column + 3].any()
    assert np.bincount(radii.round().astype(int)).argmax() == pytest.approx(FOCAL * 15 / target[2], abs=2)
    assert white[239, 630]


@pytest.mark.parametrize("nearer_mm", [-8, 0, 8])
def test_the_misfit_says_on_which_side_of_the_model_the_scan_lies(anatomy, shot, sight, at, nearer_mm):
    estimate = at(rigid(np.eye(3), [0, 0, nearer_mm]) @ shot.T_camera_preop)
    (left, top), (width, height) = INSET_CORNER, INSET
    inset = draw_overlay(anatomy, replace(sight, estimate=estimate))[top : top + height, left : left + width]
    red, _, blue = np.median(inset[inset.max(axis=-1) > 200], axis=0)
    assert round((red - blue) / 170) == np.sign(nearer_mm)


def test_a_refused_fit_shows_nothing_to_navigate_by(anatomy, shot, sight):
    places = apply(shot.T_camera_preop, anatomy.landmarks.points)
    refused = replace(sight, is_pose=False)  # whatever its state says
    full = replace(refused, target_names=anatomy.landmarks.names, targets=places, bounds_mm=np.full(len(places), 5.0))
    picture = draw_overlay(anatomy, full)
    assert np.array_equal(picture, draw_overlay(replace(anatomy, structures={}), refused))
    assert not is_colour(picture, POSE).any() and picture[4, -4, 0] > 2 * int(picture[4, -4, 1])
    assert is_colour(picture[VIEW_TOP + 10 : -10, 10 : VIEW[0] - 10], REFUSED).sum() > 500


def test_a_made_up_view_shows_the_scanned_side_with_the_head_up(anatomy, at):
    points, normals = anatomy.liver.sample(900, np.random.default_rng(0))
    T, centre = random_rigid(np.random.default_rng(2)), anatomy.liver.centroid
    balls = {
        "head": ellipsoid(centre + np.array([0, 0, 30]), 9, 12),
        "left": ellipsoid(centre + np.array([50, 0, 0]), 9, 12),
    }
    scan = apply(T, points[normals @ anatomy.anterior > 0.3])
    view = view_of(replace(anatomy, structures=balls), Sight("accepted", "", scan, estimate=at(T), is_pose=True))
    red, green, blue = np.moveaxis(view, -1, 0)
    head, left = (
        np.argwhere(each).mean(axis=0)
        for each in ((green > blue + 70) & (red > green), (blue > green + 10) & (red > blue + 15))
    )
    assert head[0] < left[0] - 30 and head[1] < left[1] - 60


def test_the_far_side_of_a_scan_does_not_show_through():
    points, normals = ellipsoid().sample(20_000, np.random.default_rng(0))
    colours = np.where(normals[:, 2:] > 0, [250, 0, 0], [0, 0, 250]).astype(np.uint8)  # z is its flattest axis
    middle = view_of(Anatomy(ellipsoid()), Sight("refused", "", points, colours))[140:340, 220:420]
    _, far_side, near_side = sorted(middle.max(axis=(0, 1)))
    assert far_side < 40 and near_side == 250


ODD_POINTS = [
    np.empty((0, 3)),
    np.zeros((1, 3)),
    np.full((50, 3), 7.0),
    np.full((50, 3), np.nan),
    np.outer(np.arange(50), [0, 0, -1.0]),
    np.random.default_rng(0).normal(0, 1e12, (50, 3)),
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("points", ODD_POINTS)
@pytest.mark.parametrize("viewpoint", [None, np.zeros(3)])
def test_any_input_gets_its_state_drawn(anatomy, at, points, viewpoint):
    names, places = ("肝\n$x$" * 200, ""), np.array([[0.0, 0, -50], [0, 0, 0]])
    for estimate in (None, at(np.full((4, 4), np.nan)), at(rigid(np.eye(3), -anatomy.liver.centroid))):
        odd = Sight("lost", "long " * 300 + "w" * 900, points, None, viewpoint, None, None, estimate, True)
        picture = draw_overlay(anatomy, replace(odd, target_names=names, targets=places, bounds_mm=np.array([0, 1e9])))
        assert (picture.shape, picture.dtype) == ((HEIGHT, WIDTH, 3), np.uint8)
        assert is_colour(picture[:VIEW_TOP], "white").sum() > 200
