"""A pose as tf, as PoseWithCovarianceStamped and as targets. Millimetres here, metres on the wire."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from liver_completion_ros.errors import InputError
from liver_completion_ros.geometry.transforms import rigid
from liver_completion_ros.live.targets import target_frames
from liver_completion_ros.messages.cdr import MM_PER_M, Header, Writer
from liver_completion_ros.messages.clouds import cloud_bytes

LIVER_FRAME = "liver_preop"


def tf_bytes(
    header: Header,
    T_scan_preop: np.ndarray,
    liver_frame: str = LIVER_FRAME,
    names: tuple[str, ...] = (),
    targets_mm: Iterable[np.ndarray] = (),
) -> bytes:
    """A serialized TFMessage: the liver's frame, and then each named target's, which is turned as the liver is."""
    frames = liver_frame, *target_frames(liver_frame, names)
    turn = Rotation.from_matrix(T_scan_preop[:3, :3]).as_quat()
    writer = Writer()
    writer.numbers("I", len(frames))
    for frame, place in zip(frames, chain([T_scan_preop[:3, 3]], targets_mm), strict=False):
        writer.header(header)
        writer.string(frame)
        writer.numbers("d", *place / MM_PER_M, *turn)
    return bytes(writer)


def pose_bytes(header: Header, T_scan_preop: np.ndarray, covariance: np.ndarray) -> bytes:
    """A serialized PoseWithCovarianceStamped. The covariance is given in mm and radians."""
    to_si = np.repeat([1 / MM_PER_M, 1.0], 3)
    writer = Writer()
    writer.header(header)
    write_pose(writer, T_scan_preop)
    writer.numbers("d", *(covariance * np.outer(to_si, to_si)).ravel())
    return bytes(writer)


def targets_bytes(header: Header, targets_mm: np.ndarray, bounds_mm: np.ndarray) -> bytes:
    """A serialized PointCloud2 of `x y z bound id`, where `id` counts the targets from 0."""
    bound, ids = (bounds_mm / MM_PER_M).astype(np.float32), np.arange(len(targets_mm), dtype=np.uint32)
    return cloud_bytes(header, targets_mm / MM_PER_M, bound=bound, id=ids)


def write_pose(writer: Writer, T: np.ndarray) -> None:
    """A Pose or a Transform, which are the same on the wire."""
    writer.numbers("d", *T[:3, 3] / MM_PER_M, *Rotation.from_matrix(T[:3, :3]).as_quat())


def read_transform(position: Any, q: Any, what: str = "the pose") -> np.ndarray:
    """The two parts of a Pose or a Transform message as a 4x4 matrix in mm."""
    translation_m, quaternion = np.array([position.x, position.y, position.z]), [q.x, q.y, q.z, q.w]
    if not (np.isfinite(translation_m).all() and 0 < np.linalg.norm(quaternion) < np.inf):
        raise InputError(f"{what} is no transform: its quaternion is zero, or a number is not finite")
    return rigid(Rotation.from_quat(quaternion).as_matrix(), translation_m * MM_PER_M)
