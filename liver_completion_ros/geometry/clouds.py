"""Point clouds: thinning them, and what a completed one holds."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from liver_completion_ros.geometry.compiled import arg_least, compiled, f32
from liver_completion_ros.geometry.surface import Surface

_MOST_POINTS_READ = 6000
_NEIGHBOURS = 6


@dataclass(frozen=True, eq=False)
class Completion:
    """The whole liver as the network sees it, in the scan's frame. It may be empty."""

    points: np.ndarray  # (n, 3) on the completed surface
    preop_points: np.ndarray  # (n, 3): where in the pre-operative liver each came from
    mesh: Surface | None = None


def condense(points: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` evenly spread points that stand for a scan, whatever its density; any prefix is even too.

    Lone points are dropped, and in a dense scan each point that is left is the mean of its closest neighbours.
    """
    if len(points) > _MOST_POINTS_READ:
        points = points[np.random.default_rng(0).choice(len(points), _MOST_POINTS_READ, replace=False)]
    keys = points[:, 0] + np.e * points[:, 1] + np.pi * points[:, 2]  # equal only for repeated points
    points = points[np.sort(np.unique(keys, return_index=True)[1])]
    if len(points) <= 2 * _NEIGHBOURS:
        return points
    tree = KDTree(points, balanced_tree=False)
    reach = tree.query(points, [_NEIGHBOURS + 1])[0][:, 0]
    kept = np.flatnonzero(reach <= 2 * np.quantile(reach, 0.8))
    chosen = kept[spread_evenly(points[kept], count)]
    averaged = int(np.clip(len(points) // (2 * count), 1, _NEIGHBOURS))
    return points[tree.query(points[chosen], range(1, averaged + 1))[1]].mean(axis=1)


def local_planes(points: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each point: a normal of either sign, its nearest `count` neighbours, and their RMS distance from a plane."""
    neighbours = KDTree(points).query(points, range(1, min(count, len(points)) + 1))[1]
    around = points[neighbours] - points[neighbours].mean(axis=1, keepdims=True)
    spreads, axes = np.linalg.eigh(around.transpose(0, 2, 1) @ around / count)
    return axes[:, :, 0], neighbours, np.sqrt(np.abs(spreads[:, 0]))


def spread_evenly(points: np.ndarray, count: int) -> np.ndarray:
    """Indices of up to `count` points, each the farthest from those before it, so any prefix is even too.

    The choice does not depend on the frame that the points are given in.
    """
    return _farthest_points(np.ascontiguousarray(points.T, dtype=np.float64), min(count, len(points)))


@compiled
def _farthest_points(xyz: np.ndarray, count: int) -> np.ndarray:
    chosen = np.zeros(count, np.int64)
    gap = np.full(xyz.shape[1], 1e30, f32)
    for k in range(1, count):
        x, y, z = xyz[:, chosen[k - 1]]
        for i in range(len(gap)):
            gap[i] = min(gap[i], f32((xyz[0, i] - x) ** 2 + (xyz[1, i] - y) ** 2 + (xyz[2, i] - z) ** 2))
        chosen[k] = arg_least(gap, -1)
    return chosen
