"""The clouds that completion_node hands to registration_node: `liver/patch`, `liver/scene` and `liver/completed`.

Each point carries the sender's bundle, so that no message can be used before that has been checked.
"""

import zlib
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from liver_completion_ros.errors import InputError
from liver_completion_ros.io.colours import as_rgb
from liver_completion_ros.live.frames import Frame
from liver_completion_ros.live.surface_map import Survey
from liver_completion_ros.messages.cdr import MM_PER_M, Header
from liver_completion_ros.messages.clouds import XYZ, cloud_bytes, field_names, read_colours, read_field, read_xyz

_VIEWPOINT = ("vp_x", "vp_y", "vp_z")  # PCL's names
_TURN = ("vp_rx", "vp_ry", "vp_rz")  # the camera's, as a rotation vector
_PREOP = ("preop_x", "preop_y", "preop_z")


def patch_bytes(frame: Frame, bundle_id: str) -> bytes:
    more = _fields(_VIEWPOINT, frame.viewpoint) if frame.viewpoint.any() else {}
    if frame.rotation is not None:
        more |= dict(zip(_TURN, Rotation.from_matrix(frame.rotation).as_rotvec().astype(np.float32), strict=True))
    if frame.colours is not None:
        more["rgb"] = (frame.colours @ np.array([1 << 16, 1 << 8, 1], np.uint32)).view(np.float32)
    return cloud_bytes(Header(frame.stamp_ns, frame.frame_id), frame.points / MM_PER_M, bundle=_tag(bundle_id), **more)


def read_patch(cloud: Any) -> Frame:
    header, points, packed = Header.of(cloud), _read_mm(cloud, XYZ), read_colours(cloud)
    viewpoint = _read_mm(cloud, _VIEWPOINT)[0] if len(points) and _VIEWPOINT[0] in field_names(cloud) else np.zeros(3)
    colours, rotation = None if packed is None else as_rgb(packed.ravel()), None
    if len(points) and _TURN[0] in field_names(cloud):
        rotation = Rotation.from_rotvec(read_xyz(cloud, _TURN)[0, 0].astype(float)).as_matrix()
    return Frame(header.stamp_ns, points, viewpoint, header.frame_id, colours, rotation)


def survey_bytes(header: Header, survey: Survey, bundle_id: str) -> bytes:
    return cloud_bytes(header, survey.points / MM_PER_M, bundle=_tag(bundle_id), age=survey.ages_s.astype(np.float32))


def read_survey(cloud: Any) -> Survey:
    return Survey(_read_mm(cloud, XYZ), read_field(cloud, "age").ravel().astype(float))


def completion_bytes(header: Header, points: np.ndarray, preop_points: np.ndarray, bundle_id: str) -> bytes:
    return cloud_bytes(header, points / MM_PER_M, bundle=_tag(bundle_id), **_fields(_PREOP, preop_points))


def read_completion(cloud: Any) -> tuple[np.ndarray, np.ndarray]:
    """The completed surface's points, and where each lies in the pre-operative liver, in mm."""
    return _read_mm(cloud, XYZ), _read_mm(cloud, _PREOP)


def is_from_another_bundle(cloud: Any, bundle_id: str) -> bool:
    return "bundle" in field_names(cloud) and bool((read_field(cloud, "bundle") != _tag(bundle_id)).any())


def _tag(bundle_id: str) -> np.ndarray:
    return np.array(zlib.crc32(bundle_id.encode()), np.uint32)


def _fields(names: tuple[str, str, str], points_mm: np.ndarray) -> dict[str, np.ndarray]:
    return dict(zip(names, (points_mm / MM_PER_M).astype(np.float32).T, strict=True))


def _read_mm(cloud: Any, names: tuple[str, str, str]) -> np.ndarray:
    points = read_xyz(cloud, names).reshape(-1, 3).astype(np.float64) * MM_PER_M
    if not np.isfinite(points).all():
        raise InputError(f"the cloud's {', '.join(names)} are not all finite, so it is not from completion_node")
    return points
