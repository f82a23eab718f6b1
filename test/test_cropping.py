"""Cropping a frame, and finding the liver in it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial import KDTree

from liver_completion_ros.errors import InputError
from liver_completion_ros.geometry.cropping import thin
from liver_completion_ros.geometry.range_image import RangeImage
from liver_completion_ros.geometry.transforms import apply, random_rigid
from liver_completion_ros.io.scans import open_scan
from liver_completion_ros.live.frames import crop_frame
from liver_completion_ros.live.settings import CropSettings, LiveSettings, TrackingSettings, parse_settings
from liver_completion_ros.segmentation.candidates import Segments
from liver_completion_ros.simulation.patch_camera import PatchCamera
from liver_completion_ros.simulation.phantom import synthetic_anatomy
from liver_completion_ros.simulation.scenes import SyntheticScene
from liver_completion_ros.simulation.views import paper_view


@pytest.fixture(scope="module")
def anatomy():
    return synthetic_anatomy()


@pytest.fixture(scope="module")
def shot(anatomy):
    return SyntheticScene(anatomy).frame()


def find_candidates(points, viewpoint=None):
    segments = Segments(points, viewpoint)
    return [segments.points_of(group) for group in segments.candidates]


def among(points_mm, measured_m):
    return KDTree(1000 * measured_m.astype(float)).query(points_mm, distance_upper_bound=1)[0] < 1e-3


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 10_000), st.integers(1, 9), st.integers(0, 40))
def test_the_crop_keeps_exactly_the_points_that_numpy_would(seed, height, width):
    rng = np.random.default_rng(seed)
    xyz = rng.uniform(-0.6, 0.6, (height, width, 3)).astype(np.float32)
    for missing in (np.nan, np.inf, -np.inf, 0.0):
        xyz[rng.random((height, width)) < 0.05, slice(None) if missing == 0 else rng.integers(3)] = missing
    mask, T, camera = rng.random((height, width)) < 0.8, random_rigid(rng, 100), rng.uniform(-0.1, 0.1, 3)
    chosen = CropSettings(0.3, 0.8, (-0.5, -0.4, -0.3), (0.3, 0.5, 0.4), tuple(camera), outlier_neighbours=0)

    points = xyz[mask & np.isfinite(xyz).all(axis=2) & xyz.any(axis=2)].astype(float)
    ranges, fixed = np.linalg.norm(points - camera, axis=1), apply(T, 1000 * points)
    kept = (ranges > 0.3) & (ranges < 0.8) & ((fixed > (-500, -400, -300)) & (fixed < (300, 500, 400))).all(axis=1)
    crop = crop_frame(xyz, chosen, mask, T)
    np.testing.assert_allclose(crop.points, fixed[kept], atol=1e-6)
    np.testing.assert_allclose(crop.viewpoint, apply(T, 1000 * camera))


def test_the_layout_of_a_cloud_does_not_change_its_patch(shot):
    clean = crop_frame(shot.xyz_m, CropSettings()).points
    assert 15_000 < len(clean) <= 16_000
    assert among(clean, shot.xyz_m.reshape(-1, 3)).all()
    padded = np.zeros((480, 650, 8), np.float32)
    padded[:, 5:645, :3] = shot.xyz_m
    padded.flags.writeable = False
    for variant in (padded[..., :3], shot.xyz_m.reshape(-1, 3), shot.xyz_m.astype(float), shot.xyz_m.astype(">f4")):
        np.testing.assert_array_equal(crop_frame(variant, CropSettings()).points, clean)


@pytest.mark.parametrize("count", [300, 2000, 15_000])
def test_stray_points_go_and_the_surface_stays_at_any_density(shot, count):
    rng, liver = np.random.default_rng(0), shot.segmented(count)
    strays = liver.mean(axis=0) + rng.uniform(-0.15, 0.15, (count // 30, 3))
    strays = strays[KDTree(liver).query(strays)[0] > 0.03].astype(np.float32)
    points = crop_frame(rng.permutation(np.vstack([liver, strays])), CropSettings()).points
    assert len(strays) > 3
    assert not among(points, strays).any()
    assert len(points) > 0.96 * count


def test_a_far_background_is_not_taken_for_strays(shot):
    xyz = shot.xyz_m.copy()
    xyz[:, :150] *= 2.5
    far = (crop_frame(xyz, CropSettings(max_range_m=3.0)).points[:, 2] > 1000).mean()
    assert far == pytest.approx(150 / 640, abs=0.01)


def test_thinning_does_not_fall_into_step_with_the_rows():
    columns = thin(np.arange(640 * 480), 640 * 480 // 20) % 640
    assert np.bincount(columns, minlength=640).min() > 5


@pytest.mark.parametrize(
    ("change", "chosen", "cause"),
    [
        (lambda xyz: xyz[:0], {}, "empty"),
        (lambda xyz: xyz * np.nan, {}, "no valid point"),
        (lambda xyz: xyz * 1000, {}, "in mm"),
        (lambda xyz: xyz, {"max_range_m": 0.2}, "max_range_m"),
        (lambda xyz: xyz, {"box_max_m": (1.0, 1.0, 0.1)}, "box_max_m"),
    ],
)
def test_an_empty_patch_names_its_cause(shot, change, chosen, cause):
    crop = crop_frame(change(shot.xyz_m), CropSettings(**chosen))
    assert crop.points.shape == (0, 3)
    assert cause in crop.problem


def test_a_mask_must_match_the_cloud(shot):
    assert among(crop_frame(shot.xyz_m, CropSettings(), shot.liver_mask).points, shot.segmented()).all()
    assert "mask" in crop_frame(shot.xyz_m, CropSettings(), np.zeros((480, 640))).problem
    with pytest.raises(InputError, match="mask is 480x640 but the cloud is 640x480"):
        crop_frame(shot.xyz_m, CropSettings(), shot.liver_mask.T)


def test_settings_are_checked_and_parsed():
    parsed = parse_settings(["max_range_m=0.8", "box_min_m:=[-1, -2, 0.1]", "max_points = 500", "check_period_s=5"])
    crop = CropSettings(max_range_m=0.8, box_min_m=(-1, -2, 0.1), max_points=500)
    assert parsed == LiveSettings(crop=crop, tracking=TrackingSettings(check_period_s=5))
    for wrong in ("max_range_m=nan", "max_range_m=800", "min_range_m=2", "box_min_m=1,2", "max_points=a", "range=1"):
        with pytest.raises(InputError, match=wrong.split("=")[0]):
            parse_settings([wrong])


@pytest.mark.parametrize(
    ("room", "scene"),
    [
        ({}, {}),
        ({}, {"instrument_x_mm": 10.0}),
        ({"organs": True}, {}),
        ({"organs": True, "noise_mm": 2.0}, {"instrument_x_mm": -30.0}),
        ({"distance_mm": 700.0, "noise_mm": 2.0}, {}),
        ({"distance_mm": 250.0, "noise_mm": 0.0}, {"drape_mm": 10.0, "drape_share": 0.3}),
    ],
)
def test_the_liver_is_among_the_candidates_of_a_whole_frame(anatomy, room, scene):
    shot = SyntheticScene(anatomy, 320, 240, **room).frame(**scene)
    points = crop_frame(shot.xyz_m, CropSettings()).points
    on_liver = among(points[~RangeImage(points, np.zeros(3)).at_depth_edges()], shot.segmented()).sum()
    assert on_liver > 0.6 * among(points, shot.segmented()).sum()
    T = random_rigid(np.random.default_rng(1))  # with no viewpoint, nothing may hang on the frame
    for candidates in (
        find_candidates(points, np.zeros(3)),
        [apply(np.linalg.inv(T), each) for each in find_candidates(apply(T, points))],
    ):
        found = [among(each, shot.segmented()) for each in candidates]
        assert any(each.mean() > 0.95 and each.sum() > 0.85 * on_liver for each in found)


def test_a_segmented_scan_is_its_own_first_candidate(anatomy):
    rng, camera = np.random.default_rng(0), PatchCamera(anatomy.liver, anatomy.anterior)
    views = [paper_view(anatomy.liver, anatomy.anterior, rng).points for _ in range(4)]
    views += [camera.view(rng).points for _ in range(4)]
    flat = np.column_stack([rng.uniform(-70, 70, (2000, 2)), rng.normal(0, 1, 2000)])
    for points in [*views, flat, flat[:50], flat[:3], flat[:0], np.ones((100, 3))]:
        points = apply(random_rigid(rng), points)
        np.testing.assert_array_equal(find_candidates(points)[0], points)


def test_the_real_scan_passes_through_in_any_pose(outside_data):
    scan, rng = open_scan(outside_data / "phantom" / "partial-intra-auto2.stl", None).points, np.random.default_rng(0)
    for _ in range(3):
        crop = crop_frame(apply(random_rigid(rng), scan - scan.mean(axis=0)) / 1000, CropSettings())
        assert len(crop.points) > 0.97 * min(len(scan), 16_000)
        assert Segments(crop.points, crop.viewpoint).candidates[0].all()


@pytest.mark.parametrize("half_side_m", [0.3, 0.9, 1.6, 100.0])
def test_a_box_of_any_size_keeps_what_lies_in_it_and_in_range(half_side_m):
    rng = np.random.default_rng(0)
    xyz_m, T = rng.uniform(-1.2, 1.2, (5000, 3)).astype(np.float32), random_rigid(rng)
    crop = CropSettings(box_min_m=(-half_side_m,) * 3, box_max_m=(half_side_m,) * 3, outlier_neighbours=0)
    placed = apply(T, 1000.0 * xyz_m)
    kept = (np.abs(placed).max(axis=1) <= 1000 * half_side_m) & (np.linalg.norm(xyz_m, axis=1) <= crop.max_range_m)
    np.testing.assert_allclose(crop_frame(xyz_m, crop, None, T).points, placed[kept], atol=1e-3)
