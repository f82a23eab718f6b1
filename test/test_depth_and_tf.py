"""Depth images against OpenCV's forward equations, and the tf tree against products of matrices."""

import lab_messages as lab
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from liver_completion_ros.errors import InputError, NotYet
from liver_completion_ros.geometry.transforms import random_rigid, rigid
from liver_completion_ros.live.settings import CropSettings
from liver_completion_ros.live.targets import MOST_FRAMES, target_frames
from liver_completion_ros.messages.bags import CLOUD_TYPE, deserialize
from liver_completion_ros.messages.cdr import Header
from liver_completion_ros.messages.handover import patch_bytes, read_patch
from liver_completion_ros.messages.joiner import Exposure, Joiner
from liver_completion_ros.messages.transform_tree import TransformTree

SIZE, S = (160, 120), 10**9
K = np.array([[112.0, 0, 81.5], [0, 109, 57], [0, 0, 1]])
DEPTHS_M = np.random.default_rng(0).integers(60, 900, SIZE[::-1]) / 1000
LENSES = [
    ("plumb_bob", [0, 0, 0, 0, 0]),
    ("plumb_bob", [-0.35, 0.12, 0.002, -0.003, -0.01]),  # barrel, as a laparoscope's
    ("plumb_bob", [0.4, 0.9, -0.004, 0.002, 0.3]),  # pincushion
    ("rational_polynomial", [5.2, 3.4, 1e-4, -1e-4, 0.17, 5.5, 5.1, 0.9]),  # as a time-of-flight camera's
    ("equidistant", [-0.04, 0.03, -0.02, 0.004]),
    ("equidistant", [0, 0, 0, 0]),
]


def projected(xyz, model, D, K=K):
    x, y = xyz[..., 0] / xyz[..., 2].astype(float), xyz[..., 1] / xyz[..., 2].astype(float)
    r = np.hypot(x, y)
    if model == "equidistant":
        t = np.arctan(r)
        x, y = np.array([x, y]) * t * (1 + D[0] * t**2 + D[1] * t**4 + D[2] * t**6 + D[3] * t**8) / r
    else:
        k1, k2, p1, p2, k3, k4, k5, k6 = [*D, 0, 0, 0][:8]
        radial = (1 + k1 * r**2 + k2 * r**4 + k3 * r**6) / (1 + k4 * r**2 + k5 * r**4 + k6 * r**6)
        x, y = (
            x * radial + 2 * p1 * x * y + p2 * (r**2 + 2 * x**2),
            y * radial + p1 * (r**2 + 2 * y**2) + 2 * p2 * x * y,
        )
    return np.array([K[1, 1] * y + K[1, 2], K[0, 0] * x + K[0, 2]])


def cloud_of(image, info, topic="/camera/depth/image_raw"):
    joiner = Joiner("", False, topic)
    joiner.add_info(info)
    return joiner.join(Exposure.of(image), 0.0).xyz_m


@pytest.mark.parametrize(("model", "D"), LENSES)
def test_each_point_projects_to_its_own_pixel(model, D):
    xyz = cloud_of(lab.depth_image(1, "camera", DEPTHS_M), lab.camera_info(SIZE, K, model, D))
    np.testing.assert_allclose(projected(xyz, model, D), np.indices(DEPTHS_M.shape), atol=0.01)
    np.testing.assert_allclose(xyz[..., 2], DEPTHS_M, rtol=1e-6)


def test_pixels_beyond_where_a_lens_model_folds_back_get_no_point():
    D = [-0.6, 0.1, 0, 0, 0]  # r (1 - 0.6 r^2 + 0.1 r^4) peaks at 0.526, for r = 0.83, and rises again from 1.7
    xyz = cloud_of(lab.depth_image(1, "camera", DEPTHS_M), lab.camera_info(SIZE, K, D=D))
    rows, columns = np.indices(DEPTHS_M.shape)
    radii = np.hypot((columns - K[0, 2]) / K[0, 0], (rows - K[1, 2]) / K[1, 1])
    assert np.isfinite(xyz[radii < 0.52]).all() and np.isnan(xyz[radii > 0.53, 0]).all()


@pytest.mark.parametrize("dtype", ["<u2", ">u2", "<f4", ">f4"])
@pytest.mark.parametrize("padding", [0, 3])
def test_every_layout_gives_the_same_points_and_a_missing_depth_gives_none(dtype, padding):
    depths = np.where(np.eye(*DEPTHS_M.shape), np.nan, DEPTHS_M)
    xyz = cloud_of(lab.depth_image(1, "camera", depths, dtype, padding), lab.camera_info(SIZE, K))
    truth = np.dstack([*np.indices(depths.shape)[::-1], np.ones(depths.shape)]) @ np.linalg.inv(K).T * depths[..., None]
    np.testing.assert_allclose(np.nan_to_num(xyz), np.nan_to_num(truth), atol=1e-6)


def test_a_binned_region_has_the_pixels_that_image_geometry_gives_it():
    info = lab.camera_info(SIZE, K, *LENSES[1], binning=(2, 4), roi=(30, 8, 80, 100))
    xyz = cloud_of(lab.depth_image(1, "camera", DEPTHS_M[:20, :50]), info)
    np.testing.assert_allclose(projected(xyz, *LENSES[1]), np.mgrid[8:88:4, 30:130:2], atol=0.01)


def test_a_rectified_image_has_the_projection_and_no_distortion():
    P = np.array([[90.0, 0, 70], [0, 90, 66], [0, 0, 1]])
    info = lab.camera_info(SIZE, K, *LENSES[1], P)
    xyz = cloud_of(lab.depth_image(1, "camera", DEPTHS_M), info, "/camera/depth/image_rect_raw")
    np.testing.assert_allclose(projected(xyz, *LENSES[0], P), np.indices(DEPTHS_M.shape), atol=0.01)


@pytest.mark.parametrize(
    ("encoding", "info", "cause"),
    [
        ("rgb8", lab.camera_info(SIZE, K), "encoding is 'rgb8'"),
        ("32FC1", lab.camera_info(SIZE, K), "does not fit 160x120"),
        ("16UC1", None, "no camera_info"),
        ("16UC1", lab.camera_info((640, 480), K), "160x120, but its camera_info is for 640x480"),
        ("16UC1", lab.camera_info(SIZE, 0 * K), "calibrate"),
        ("16UC1", lab.camera_info(SIZE, K, "double_sphere", [0.1, 0.5]), "'double_sphere'"),
    ],
)
def test_a_depth_image_that_cannot_be_used_says_why(encoding, info, cause):
    with pytest.raises(InputError, match=cause):
        cloud_of(lab.image(1, "camera", np.ones(SIZE[::-1], np.uint16), encoding), info)


def test_the_tree_goes_up_and_down_and_interpolates_but_never_extrapolates():
    def arm(share):
        return rigid(Rotation.from_rotvec([0.3, 0, 0]).as_matrix(), [0, 5, 0]) @ rigid(
            Rotation.from_rotvec([0, 0, 2 * share]).as_matrix(), [100 * share, 0, 40]
        )

    tree, (mount, tracker) = TransformTree(), (random_rigid(np.random.default_rng(seed)) for seed in (0, 1))
    tree.add(lab.tf(0, "wrist", "/camera", mount), is_static=True)
    tree.add(lab.tf(0, "/base", "tracker", tracker), is_static=True)
    for second in 101, 100:
        tree.add(lab.tf(second * S, "base", "wrist", arm(second - 100)))
    truth, stamp_ns = np.linalg.inv(tracker) @ arm(0.25) @ mount, 100 * S + S // 4
    np.testing.assert_allclose(tree.lookup("tracker", Header(stamp_ns, "camera")), truth, atol=1e-6)
    np.testing.assert_allclose(tree.lookup("camera", Header(stamp_ns, "tracker")), np.linalg.inv(truth), atol=1e-6)
    for source in Header(101 * S + 1, "camera"), Header(0, "camera"), Header(stamp_ns, "stylus"):
        with pytest.raises(NotYet, match="no tf from"):
            tree.lookup("base", source)

    tree.add(lab.tf(S, "base", "wrist", arm(0.5)))  # A bag loops.
    np.testing.assert_allclose(tree.lookup("base", Header(S, "wrist")), arm(0.5), atol=1e-6)
    tree.add(lab.tf(S, "base", "wrist", rigid(np.eye(3), [np.nan, 0, 0])))
    with pytest.raises(InputError, match="wrist is no transform"):
        tree.lookup("base", Header(S, "wrist"))


def test_target_frames_are_plain_distinct_and_limited():
    frames = target_frames("left", ("right lobe, deep", "right lobe deep", "肝", *"a" * 40))
    assert frames[:3] == ("left/right_lobe_deep", "left/right_lobe_deep_1", "left/target")
    assert len(set(frames)) == len(frames) == MOST_FRAMES


def test_the_cameras_turn_reaches_the_overlay_only_when_one_is_drawn():
    joiner, T = Joiner("base", False, "depth"), random_rigid(np.random.default_rng(0))
    joiner.add_info(lab.camera_info(SIZE, K))
    joiner.tree.add(lab.tf(S, "base", "camera", T))
    capture = joiner.join(Exposure.of(lab.depth_image(S, "camera", np.full(SIZE[::-1], 0.3))), 0.0)
    plain, drawn = (
        read_patch(deserialize(patch_bytes(capture.cropped(CropSettings(), each)[0], ""), CLOUD_TYPE))
        for each in (False, True)
    )
    assert plain.rotation is None
    np.testing.assert_allclose(drawn.rotation, T[:3, :3], atol=1e-6)
