"""Point clouds: thinning them, and what a completed one holds."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from liver_completion_ros.geometry.compiled import compiled, f32
from liver_completion_ros.geometry.cropping import has_neighbours, thin
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.threads import run_ranges

_MOST_POINTS_READ, _SPACING_PROBES = 6000, 500
_NEIGHBOURS = 6


@dataclass(frozen=True, eq=False)
class Completion:
    """The whole liver as the network sees it, in the scan's frame. It may be empty."""

    points: np.ndarray  # (n, 3) on the completed surface
    preop_points: np.ndarray  # (n, 3): where in the pre-operative liver each came from
    mesh: Surface | None = None


def quick_tree(points: np.ndarray, leaf_points: int = 10) -> KDTree:
    """For few queries: it is built in half the time of a balanced one."""
    return KDTree(points, leaf_points, compact_nodes=False, balanced_tree=False)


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
    tree = quick_tree(points)
    reach = tree.query(thin(points, _SPACING_PROBES), [_NEIGHBOURS + 1])[0][:, 0]
    radius, own = 2 * float(np.quantile(reach, 0.8)), np.ascontiguousarray(points, float)
    kept = np.flatnonzero(has_neighbours(own, np.zeros(3), radius, np.inf, _NEIGHBOURS))
    chosen = kept[spread_evenly(points[kept], count)]
    averaged = int(np.clip(len(points) // (2 * count), 1, _NEIGHBOURS))
    return points[tree.query(points[chosen], range(1, averaged + 1))[1]].mean(axis=1)


def local_planes(points: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each point: a normal of either sign, its nearest `count` neighbours, and their RMS distance from a plane."""
    points, count = np.ascontiguousarray(points, float), min(count, len(points))
    tree, neighbours = quick_tree(points, 2 * count), np.empty((len(points), count), int)
    normals, roughness_mm = np.empty_like(points), np.empty(len(points))

    def fit(start: int, stop: int) -> None:
        neighbours[start:stop] = tree.query(points[start:stop], range(1, count + 1))[1]
        _fit_planes(points, neighbours[start:stop], normals[start:stop], roughness_mm[start:stop])

    run_ranges(fit, len(points), least=500)
    return normals, neighbours, roughness_mm


@compiled
def _fit_planes(points: np.ndarray, neighbours: np.ndarray, normals: np.ndarray, roughness_mm: np.ndarray) -> None:
    """The scatter's least eigenvalue in closed form, and its eigenvector from the adjugate of what that leaves."""
    for n in range(len(neighbours)):
        mx = my = mz = xx = yy = zz = xy = xz = yz = 0.0
        first, share = neighbours[n, 0], 1 / neighbours.shape[1]
        for k in range(neighbours.shape[1]):
            i = neighbours[n, k]
            x, y, z = points[i, 0] - points[first, 0], points[i, 1] - points[first, 1], points[i, 2] - points[first, 2]
            mx, my, mz = mx + share * x, my + share * y, mz + share * z
            xx, yy, zz, xy, xz, yz = xx + x * x, yy + y * y, zz + z * z, xy + x * y, xz + x * z, yz + y * z
        xx, yy, zz = share * xx - mx * mx, share * yy - my * my, share * zz - mz * mz
        xy, xz, yz, mean = share * xy - mx * my, share * xz - mx * mz, share * yz - my * mz, (xx + yy + zz) / 3
        xx, yy, zz = xx - mean, yy - mean, zz - mean
        spread = np.sqrt((xx * xx + yy * yy + zz * zz + 2 * (xy * xy + xz * xz + yz * yz)) / 6) + 1e-12
        determinant = xx * (yy * zz - yz * yz) - xy * (xy * zz - yz * xz) + xz * (xy * yz - yy * xz)
        least = 2 * spread * np.cos((np.arccos(min(max(determinant / (2 * spread**3), -1.0), 1.0)) + 2 * np.pi) / 3)
        xx, yy, zz = xx - least, yy - least, zz - least
        a, b, c = yy * zz - yz * yz, xx * zz - xz * xz, xx * yy - xy * xy
        ab, ac, bc = xz * yz - xy * zz, xy * yz - xz * yy, xy * xz - xx * yz
        x, y, z = (a, ab, ac) if a >= max(b, c) else (ab, b, bc) if b >= c else (ac, bc, c)
        length = np.sqrt(x * x + y * y + z * z) + 1e-30
        normals[n, 0], normals[n, 1], normals[n, 2] = x / length, y / length, z / length
        roughness_mm[n] = np.sqrt(abs(mean + least))


def spread_evenly(points: np.ndarray, count: int) -> np.ndarray:
    """Indices of up to `count` points, each the farthest from those before it, so any prefix is even too.

    The choice does not depend on the frame that the points are given in.
    """
    return _farthest_points(np.ascontiguousarray(points.T, dtype=np.float64), min(count, len(points)))


def distinct(placements: np.ndarray, apart_mm: float, count: int) -> list[int]:
    """Of point sets (k, n, 3) in order of merit, the first `count` that lie an RMS of `apart_mm` from all better."""
    flat = placements.reshape(len(placements), -1) / np.sqrt(placements.shape[1])
    free, chosen = np.ones(len(flat), bool), list[int]()
    while free.any() and len(chosen) < count:
        chosen.append(int(np.argmax(free)))
        free &= cdist(flat[chosen[-1:]], flat)[0] > apart_mm
    return chosen


@compiled
def _farthest_points(xyz: np.ndarray, count: int) -> np.ndarray:
    chosen = np.zeros(count, np.int64)
    gap = np.full(xyz.shape[1], 1e30, f32)
    for k in range(1, count):
        x, y, z, most = xyz[0, chosen[k - 1]], xyz[1, chosen[k - 1]], xyz[2, chosen[k - 1]], 0
        for i in range(len(gap)):
            gap[i] = min(gap[i], f32((xyz[0, i] - x) ** 2 + (xyz[1, i] - y) ** 2 + (xyz[2, i] - z) ** 2))
            # Such floats order as their bits do. With the index below them, this is a maximum, and vectorises.
            most = max(most, int(np.int64(f32(gap[i]).view(np.int32))) << 32 | len(gap) - i)
        chosen[k] = len(gap) - (most & 0xFFFFFFFF)
    return chosen
