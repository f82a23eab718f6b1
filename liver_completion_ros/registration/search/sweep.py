"""Other places on the liver that a patch could have come from: what a verdict on ambiguity must know."""

import numpy as np
from scipy.spatial.transform import Rotation

from liver_completion_ros.geometry.clouds import distinct
from liver_completion_ros.geometry.distance_field import DistanceField
from liver_completion_ros.geometry.transforms import frame_along, invert, own_frame, rigid
from liver_completion_ros.registration.correspondences import Model
from liver_completion_ros.registration.search.icp import icp_many

_ANCHORS = 160  # some 25 mm apart
_SPINS = 10


class Sweep:
    """Lays the patch on the liver everywhere, in every heading and either side up, and lets ICP settle it."""

    def __init__(self, model: Model, field: DistanceField, anterior: np.ndarray) -> None:
        self._field, hubs = field, model.hubs[:_ANCHORS]
        hubs = hubs[np.argsort(-model.normals[hubs] @ anterior)]
        self._T_preop_anchor = anchors(model.vertices[hubs], model.normals[hubs], _SPINS)

    def __call__(self, points: np.ndarray, count: int, share: float = 1.0) -> np.ndarray:
        """The best distinct poses `T_preop_scan` of evenly ordered points, on the foremost `share` of the liver."""
        middle = points[np.argmin(np.linalg.norm(points - points.mean(axis=0), axis=1))]
        around = points[np.argsort(np.linalg.norm(points - middle, axis=1))[: max(len(points) // 4, 8)]]
        poses = self._T_preop_anchor[: round(share * len(self._T_preop_anchor))]
        poses = poses @ invert(rigid(own_frame(around)[:3, :3], middle))
        for used, iterations, kept in (16, 4, len(poses) // 3), (32, 4, 8 * count), (64, 10, 8 * count):
            poses, rms = icp_many(points[:used], self._field, poses, iterations, trim=0.15)
            poses = poses[np.argsort(rms)[:kept]]
        placed = np.einsum("kij,nj->kni", poses[:, :3, :3], points[:8]) + poses[:, None, :3, 3]
        return poses[distinct(placed, 10.0, count)]


def anchors(points: np.ndarray, normals: np.ndarray, count: int) -> np.ndarray:
    """Poses that lay the xy plane on a surface at each of its points, in so many headings and with either side up."""
    spins = Rotation.from_rotvec(np.outer(np.arange(count) * 2 * np.pi / count, [0, 0, 1])).as_matrix()
    turns = np.array([rigid(spin * side, np.zeros(3)) for spin in spins for side in ([1, 1, 1], [1, -1, -1])])
    return np.vstack([rigid(frame_along(normal), point) @ turns for point, normal in zip(points, normals, strict=True)])
