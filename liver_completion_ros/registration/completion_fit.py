"""Moves the network's completion onto the measured points, for `liver/mesh` and the paper's pipeline.

The network reads a few dozen points and answers in one pass. The estimator fits what that leaves, to more of them.
"""

from collections.abc import Callable

import numpy as np
from scipy.spatial import KDTree

from liver_completion_ros.geometry.clouds import Completion
from liver_completion_ros.geometry.distance_field import DistanceField
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.transforms import apply, fit_rigid
from liver_completion_ros.registration.estimate import Estimate

_AGREEING_SHARE, _AGREEING_MM = 0.8, 5.0


def fit_completion(
    completion: Completion, measured: np.ndarray, field: DistanceField, fit: Callable[[np.ndarray], Estimate]
) -> Completion:
    """The completion must have points. `fit` is given the measured ones where the network puts them on the CT."""
    T_preop_scan, completed = fit_rigid(completion.points, completion.preop_points), KDTree(completion.points)
    bends = completion.preop_points - apply(T_preop_scan, completion.points)

    def unbent(points: np.ndarray) -> np.ndarray:
        gaps_mm, nearest = completed.query(points, range(1, min(len(bends), 4) + 1))
        weights = 1 / (gaps_mm + 1)
        return apply(T_preop_scan, points) + np.einsum("nk,nki->ni", weights, bends[nearest]) / weights.sum(1)[:, None]

    estimate = fit(unbent(measured))

    def moved(points: np.ndarray) -> np.ndarray:
        origins = unbent(points)  # The occupancy's threshold puts them a little outside the liver.
        return points + (estimate.move(field.nearest(origins)) - origins) @ T_preop_scan[:3, :3]

    mesh = completion.mesh and completion.mesh.moved(moved)
    return Completion(moved(completion.points), completion.preop_points, mesh)


def agrees(mesh: Surface, measured: np.ndarray) -> bool:
    """Whether a fine mesh lies on the measured points."""
    return bool(np.mean(KDTree(mesh.vertices).query(measured)[0] < _AGREEING_MM) >= _AGREEING_SHARE)
