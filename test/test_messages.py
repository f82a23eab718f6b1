"""The codecs against rosbags' own, and every layout that drivers send against a clean cloud."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rosbags.typesys import Stores, get_typestore

from liver_completion_ros.errors import InputError
from liver_completion_ros.geometry.transforms import random_rigid, rigid
from liver_completion_ros.live.frames import Frame
from liver_completion_ros.messages import handover, markers, poses
from liver_completion_ros.messages.cdr import Header
from liver_completion_ros.messages.clouds import cloud_bytes, read_field, read_xyz
from liver_completion_ros.messages.images import read_mask
from liver_completion_ros.simulation.phantom import synthetic_anatomy

JAZZY, HUMBLE = get_typestore(Stores.ROS2_JAZZY), get_typestore(Stores.ROS2_HUMBLE)
PointField = JAZZY.types["sensor_msgs/msg/PointField"]
CLOUD = "sensor_msgs/msg/PointCloud2"
HEADER = Header(1_700_000_000_123_456_789, "camera")
GRID = np.random.default_rng(0).uniform(-1, 1, (4, 5, 3)).astype(np.float32)
GRID[0, :4] = [[np.nan] * 3, [np.inf] * 3, [-np.inf] * 3, [0] * 3]


def decoded(data, kind=CLOUD, store=JAZZY):
    """The message as rosbags reads it, which must write the very same bytes back."""
    message = store.deserialize_cdr(data, kind)
    assert bytes(store.serialize_cdr(message, kind)) == data
    return message


def driver_cloud(point_step=16, offsets=(0, 4, 8), dtype="<f4", colour=None, padding=0, **changes):
    """GRID as a driver lays it out. Every other byte is 0xFF, so that colours read as floats are NaN."""
    dtype = np.dtype(dtype)
    data = np.full((4, 5 * point_step + padding), 0xFF, np.uint8)
    for row, column, axis in np.ndindex(GRID.shape):
        start = column * point_step + offsets[axis]
        data[row, start : start + dtype.itemsize] = list(np.array(GRID[row, column, axis], dtype).tobytes())
    datatype = PointField.FLOAT32 if dtype.itemsize == 4 else PointField.FLOAT64
    fields = [PointField(name, offset, datatype, 1) for name, offset in zip("xyz", offsets, strict=True)]
    cloud = replace(
        decoded(cloud_bytes(HEADER, GRID)),
        fields=fields + ([PointField(*colour, 1)] if colour else []),
        is_bigendian=dtype.byteorder == ">",
        point_step=point_step,
        row_step=data.shape[1],
        data=data.ravel(),
        is_dense=True,
    )
    return replace(cloud, **changes)


@pytest.mark.parametrize(
    "layout",
    [
        {"point_step": 12},
        {"colour": ("rgb", 12, 7)},
        {"point_step": 20, "colour": ("rgb", 16, 7)},
        {"point_step": 26},
        {"point_step": 32, "colour": ("rgba", 16, 6)},
        {"point_step": 32, "offsets": (0, 8, 16), "dtype": "<f8"},
        {"point_step": 28, "offsets": (4, 12, 20), "dtype": "<f8"},
        {"offsets": (8, 0, 4)},
        {"dtype": ">f4"},
        {"padding": 16},
        {"padding": 3},
        {"row_step": 0},
        {"row_step": 5},
        {"row_step": 320},
    ],
    ids=str,
)
def test_every_layout_gives_the_same_points(layout):
    xyz = read_xyz(driver_cloud(**layout))
    np.testing.assert_array_equal(xyz, GRID)
    assert xyz.dtype.isnative and xyz.flags.aligned


def test_a_usual_frame_is_not_copied():
    cloud = driver_cloud(point_step=32)
    assert np.shares_memory(read_xyz(cloud), cloud.data)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"data": np.zeros(100, np.uint8)}, "100 bytes"),
        ({"padding": 16, "row_step": 0}, "row_step 0"),
        ({"fields": [PointField("intensity", 0, 7, 1)]}, "no field x, only: intensity"),
        ({"fields": [PointField(name, 0, 3, 1) for name in "xyz"]}, "integers"),
        ({"fields": [PointField("x", 0, 99, 1)]}, "datatype 99"),
        ({"fields": [PointField("x", 14, 7, 1)]}, "past point_step"),
    ],
)
def test_a_malformed_cloud_names_the_cause(changes, cause):
    with pytest.raises(InputError, match=cause):
        read_xyz(driver_cloud(**changes))


SIZES = st.integers(0, 100) | st.just(2**32 - 1)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.fixed_dictionaries({}, optional=dict.fromkeys(["height", "width", "point_step", "row_step"], SIZES)))
def test_no_sizes_read_past_the_data(sizes):
    cloud = replace(driver_cloud(), **sizes)
    try:
        xyz = read_xyz(cloud)
    except InputError:
        return
    assert xyz.size == 3 * cloud.height * cloud.width
    assert xyz.nbytes <= len(cloud.data)


def test_a_real_drivers_message(outside_data):
    cloud = JAZZY.deserialize_cdr((outside_data / "wire/dds_message.bin").read_bytes(), CLOUD)
    expected = cloud.data.reshape(64_000, 26)[:, :12].copy().view("<f4")
    np.testing.assert_array_equal(read_xyz(cloud).reshape(-1, 3), expected)


def test_an_empty_cloud_has_no_points():
    assert read_xyz(driver_cloud(width=0, fields=[], data=np.empty(0, np.uint8))).size == 0
    assert read_xyz(decoded(cloud_bytes(HEADER, np.empty((0, 3))))).size == 0


def test_a_leading_slash_is_not_part_of_the_frame():
    assert Header.of(decoded(cloud_bytes(HEADER._replace(frame_id="/camera"), GRID))) == HEADER


@pytest.mark.parametrize("frame_id", ["c" * length for length in range(1, 9)] + ["kaméra"])
def test_poses_are_in_metres_at_any_alignment(frame_id):
    header = HEADER._replace(frame_id=frame_id)
    T = rigid(np.array([[0, -1, 0], [1, 0, 0], [0, 0, 1]]), np.array([10, 20, 300]))
    (tf,) = decoded(poses.tf_bytes(header, T), "tf2_msgs/msg/TFMessage").transforms
    pose = decoded(poses.pose_bytes(header, T, np.full((6, 6), 4.0)), "geometry_msgs/msg/PoseWithCovarianceStamped")

    assert Header.of(tf) == Header.of(pose) == header
    assert tf.child_frame_id == "liver_preop"
    for p, q in (
        (tf.transform.translation, tf.transform.rotation),
        (pose.pose.pose.position, pose.pose.pose.orientation),
    ):
        assert [p.x, p.y, p.z, q.x, q.y, q.z * q.w] == pytest.approx([0.01, 0.02, 0.3, 0, 0, 0.5])
        np.testing.assert_allclose(poses.read_transform(p, q), T, atol=1e-9)
    assert pose.pose.covariance[[0, 3, 35]] == pytest.approx([4e-6, 4e-3, 4])


def test_targets_have_bounds_and_ids():
    cloud = decoded(poses.targets_bytes(HEADER, np.array([[1.0, 2, 3], [4, 5, 6]]), np.array([7.0, 8])))
    assert [field.name for field in cloud.fields] == ["x", "y", "z", "bound", "id"]
    assert read_xyz(cloud)[0, 1] == pytest.approx([0.004, 0.005, 0.006])
    assert read_field(cloud, "bound")[0] == pytest.approx([0.007, 0.008])
    assert read_field(cloud, "id").tolist() == [[0, 1]]


@pytest.mark.parametrize("store", [JAZZY, HUMBLE], ids=["jazzy", "humble"])
def test_anatomy_markers_hold_the_moved_triangles(store):
    anatomy = synthetic_anatomy()
    tumour = anatomy.structures["tumour"]
    shown = markers.anatomy_markers(
        {"liver": markers.coarse_anatomy(anatomy)["liver"], "structures/tumour": tumour}, lambda p: p + 5
    )
    data = markers.marker_array_bytes(HEADER, shown, lifetime_s=1.5)
    liver, moved = decoded(data, "visualization_msgs/msg/MarkerArray", store).markers

    assert (liver.ns, moved.ns, moved.type, moved.action) == ("liver", "structures/tumour", moved.TRIANGLE_LIST, 0)
    assert (moved.lifetime.sec, moved.lifetime.nanosec) == (1, 500_000_000)
    corners = [[p.x, p.y, p.z] for p in moved.points]
    np.testing.assert_allclose(corners, (tumour.vertices[tumour.faces.ravel()] + 5) / 1000)


def test_a_coarse_surface_keeps_the_solid():
    liver = synthetic_anatomy().liver.transformed(random_rigid(np.random.default_rng(0)))
    small = markers.coarse_anatomy(replace(synthetic_anatomy(), liver=liver))["liver"]
    assert markers.MAX_TRIANGLES / 2 < len(small.faces) <= markers.MAX_TRIANGLES < len(liver.faces)
    assert small.volume_ml == pytest.approx(liver.volume_ml, rel=0.02)
    assert np.linalg.norm(small.centroid - liver.centroid) < 0.5


@pytest.mark.parametrize("viewpoint", [np.zeros(3), np.array([10.0, 0, -400])])
def test_the_handover_keeps_points_viewpoint_and_bundle(viewpoint):
    points, preop = np.random.default_rng(0).uniform(-500, 500, (2, 50, 3))
    patch = decoded(handover.patch_bytes(Frame(HEADER.stamp_ns, points, viewpoint, HEADER.frame_id), "ours"))
    completed = decoded(handover.completion_bytes(HEADER, points, preop, "ours"))

    frame = handover.read_patch(patch)
    read = (frame.points, frame.viewpoint, *handover.read_completion(completed))
    for got, sent in zip(read, (points, viewpoint, points, preop), strict=True):
        np.testing.assert_allclose(got, sent, atol=1e-3)
    for cloud in patch, completed:
        assert handover.is_from_another_bundle(cloud, "theirs") and not handover.is_from_another_bundle(cloud, "ours")


def test_a_mask_with_padded_rows():
    image = SimpleNamespace(
        encoding="mono8", height=2, width=2, step=3, is_bigendian=0, data=bytes([0, 255, 9, 1, 0, 9])
    )
    assert read_mask(image).tolist() == [[False, True], [True, False]]
    for changes, cause in ({"encoding": "rgb8"}, "rgb8"), ({"height": 3}, "6 bytes"):
        with pytest.raises(InputError, match=cause):
            read_mask(SimpleNamespace(**vars(image) | changes))
