"""What one would use without this package. Each returns `T_scan_preop` and, having no verdict, always answers."""

from collections.abc import Callable
from typing import Any

import numpy as np
import open3d as o3d

from liver_completion_ros.geometry.clouds import condense, spread_evenly
from liver_completion_ros.geometry.transforms import frame_along, invert, rigid
from liver_completion_ros.patient.bundle import Bundle
from liver_completion_ros.registration.search.icp import icp_many
from liver_completion_ros.registration.search.sweep import anchors

_registration: Any = o3d.pipelines.registration
_FORWARD = -0.3  # the least cosine between anterior and a normal that a surgeon may get to see


class ManyStartIcp:
    """Trimmed ICP from starts that lay the patch on the liver's front, at every place, turn and side up."""

    PLACES, TURNS, POINTS = 50, 6, 200

    def __init__(self, bundle: Bundle) -> None:
        points, normals = bundle.anatomy.liver.sample(5000, np.random.default_rng(0))
        forward = np.flatnonzero(normals @ bundle.anatomy.anterior > _FORWARD)
        chosen = forward[spread_evenly(points[forward], self.PLACES)]
        self._field, self._T_preop_patch = bundle.field, anchors(points[chosen], normals[chosen], self.TURNS)

    def __call__(self, points: np.ndarray, viewpoint: np.ndarray | None) -> np.ndarray:
        patch = condense(points, self.POINTS)
        normal = np.linalg.svd(patch - patch.mean(axis=0))[2][2]
        starts = self._T_preop_patch @ invert(rigid(frame_along(normal), patch.mean(axis=0)))
        poses, rms_mm = icp_many(patch, self._field, starts, 40, 0.1)
        return invert(poses[np.argmin(rms_mm)])


class FpfhRansacIcp:
    """Open3D's global registration, with the proportions of its tutorial, and then its point-to-plane ICP."""

    VOXEL_MM = 8.0  # the spacing of the paper's views, so that the model and the scan have like neighbourhoods
    REACH_MM = 1.5 * VOXEL_MM

    def __init__(self, bundle: Bundle) -> None:
        points, normals = bundle.anatomy.liver.sample(20_000, np.random.default_rng(0))
        self._model = open3d_cloud(points, normals)
        # Matching against the front alone, with normals estimated as the scan's are, fails far less often.
        forward = normals @ bundle.anatomy.anterior > _FORWARD
        self.front = points[forward]
        self._coarse_model = self._coarse(open3d_cloud(self.front, normals[forward]))
        self._model_features = self._features(self._coarse_model)

    def __call__(self, points: np.ndarray, viewpoint: np.ndarray | None) -> np.ndarray:
        scan, to_plane = open3d_cloud(points), _registration.TransformationEstimationPointToPlane()
        with o3d.utility.VerbosityContextManager(o3d.utility.VerbosityLevel.Error):  # it warns on standard output
            start, fine = self._roughly(scan, viewpoint), scan.voxel_down_sample(3.0)
            return invert(
                _registration.registration_icp(fine, self._model, self.REACH_MM, start, to_plane).transformation
            )

    def _roughly(self, scan: Any, viewpoint: np.ndarray | None) -> np.ndarray:
        """`T_preop_scan`"""
        coarse = self._coarse(scan)
        coarse.orient_normals_towards_camera_location(camera_of(coarse) if viewpoint is None else viewpoint)
        o3d.utility.random.seed(0)
        clouds, features = (coarse, self._coarse_model), (self._features(coarse), self._model_features)
        lengths = _registration.CorrespondenceCheckerBasedOnEdgeLength(0.9)
        checkers = [lengths, _registration.CorrespondenceCheckerBasedOnDistance(self.REACH_MM)]
        criteria = _registration.RANSACConvergenceCriteria(100_000, 0.999)
        return _registration.registration_ransac_based_on_feature_matching(
            *clouds, *features, False, self.REACH_MM, ransac_n=3, checkers=checkers, criteria=criteria
        ).transformation

    def _features(self, cloud: Any) -> Any:
        return _registration.compute_fpfh_feature(cloud, o3d.geometry.KDTreeSearchParamHybrid(5 * self.VOXEL_MM, 100))

    def _coarse(self, cloud: Any) -> Any:
        coarse = cloud.voxel_down_sample(self.VOXEL_MM)
        coarse.estimate_normals(o3d.geometry.KDTreeSearchParamHybrid(2 * self.VOXEL_MM, 30))  # keeps any known side
        return coarse


BASELINES: dict[str, Callable[[Bundle], Callable]] = {
    "many-start ICP": ManyStartIcp,
    "FPFH + RANSAC + ICP": FpfhRansacIcp,
}


def open3d_cloud(points: np.ndarray, normals: np.ndarray | None = None) -> Any:
    cloud = o3d.geometry.PointCloud(o3d.utility.Vector3dVector(points))
    if normals is not None:
        cloud.normals = o3d.utility.Vector3dVector(normals)
    return cloud


def camera_of(cloud: Any) -> np.ndarray:
    """Features depend on the normals' sign. With no camera known, it is on the side to which the patch bulges."""
    offsets, normals = np.asarray(cloud.points) - cloud.get_center(), np.asarray(cloud.normals)
    axis = np.linalg.eigh(normals.T @ normals)[1][:, 2]
    bulge = np.sum(np.sign(normals @ axis) * np.sum(normals * offsets, axis=1))
    return cloud.get_center() + 1000 * np.copysign(1, bulge) * axis
