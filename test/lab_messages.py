"""What a lab's drivers send, serialized by rosbags and so not by our own writer. For bags and for publishers."""

import numpy as np
from scipy.spatial.transform import Rotation

from liver_completion_ros.messages.storage import message_types

TYPES = {name.rpartition("/")[2]: name for name in message_types().types}
ADD, DELETE_ALL = 0, 3


def make(kind, *values):
    return message_types().types[TYPES[kind]](*values)


def serialized(message):
    return bytes(message_types().serialize_cdr(message, message.__msgtype__))


def header(stamp_ns, frame):
    return make("Header", make("Time", *divmod(stamp_ns, 10**9)), frame)


def image(stamp_ns, frame, pixels, encoding, padding=0):
    rows = np.pad(np.ascontiguousarray(pixels).view(np.uint8), [(0, 0), (0, padding)], constant_values=255)
    is_big = pixels.dtype.byteorder == ">"
    return make("Image", header(stamp_ns, frame), *pixels.shape, encoding, is_big, rows.shape[1], rows.ravel())


def depth_image(stamp_ns, frame, z_m, dtype="<u2", padding=0):
    if "f" in dtype:
        return image(stamp_ns, frame, z_m.astype(dtype), "32FC1", padding)
    return image(stamp_ns, frame, np.nan_to_num(1000 * z_m).round().astype(dtype), "16UC1", padding)


def camera_info(size, K, model="plumb_bob", D=(0.0,) * 5, P=None, binning=(0, 0), roi=(0, 0, 0, 0)):
    """`size` and `binning` have x first, and `roi` is x, y, height and width."""
    matrices = (np.ravel(each).astype(float) for each in (D, K, np.eye(3), np.c_[K if P is None else P, np.zeros(3)]))
    region = make("RegionOfInterest", *roi, False)
    return make("CameraInfo", header(0, "camera"), *size[::-1], model, *matrices, *binning, region)


def pinhole_of(xyz_m, field_of_view_deg):
    """The CameraInfo of a simulated frame."""
    height, width = xyz_m.shape[:2]
    focal = width / 2 / np.tan(np.radians(field_of_view_deg / 2))
    return camera_info((width, height), [[focal, 0, (width - 1) / 2], [0, focal, (height - 1) / 2], [0, 0, 1]])


def _parts(T_mm, place):
    return make(place, *T_mm[:3, 3] / 1000), make("Quaternion", *Rotation.from_matrix(T_mm[:3, :3]).as_quat())


def tf(stamp_ns, parent, child, T_mm):
    transform = make("Transform", *_parts(T_mm, "Vector3"))
    return make("TFMessage", [make("TransformStamped", header(stamp_ns, parent), child, transform)])


def clicked(stamp_ns, frame, point_mm):
    return make("PointStamped", header(stamp_ns, frame), make("Point", *np.divide(point_mm, 1000)))


def marker(stamp_ns, frame, name, points_mm, action=ADD):
    """One point goes into its pose, and rows of them into its `points`."""
    T, points = np.eye(4), [make("Point", *each / 1000) for each in points_mm] if np.ndim(points_mm) == 2 else []
    T[:3, 3] = 0 if points else points_mm
    nothing, top = np.empty(0, np.uint8), header(stamp_ns, frame)
    looks = make("Vector3", 1.0, 1.0, 1.0), make("ColorRGBA", 1.0, 1.0, 1.0, 1.0), make("Duration", 0, 0), False
    unused = [], "", make("CompressedImage", top, "", nothing), [], "", "", make("MeshFile", "", nothing), False
    return make("Marker", top, name, 0, 8, action, make("Pose", *_parts(T, "Point")), *looks, points, *unused)
