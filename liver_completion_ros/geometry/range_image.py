"""A cloud as its camera saw it, whether or not it came in rows and columns."""

from functools import cached_property

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from liver_completion_ros.geometry.cropping import thin
from liver_completion_ros.geometry.transforms import frame_along, unit

_POINTS_IN_A_CELL, _MOST_CELLS_ACROSS = 2.5, 400
_STEEPEST_SLOPE, _LEAST_JUMP_MM = 3.5, 6.0
JUMP_MM = 14.0  # in depth: more than a camera's errors, or a fit's


class View:
    """The space that a camera saw to be empty."""

    def __init__(self, points: np.ndarray, viewpoint: np.ndarray) -> None:
        self._points, self.viewpoint = points, viewpoint

    @cached_property
    def _rays(self) -> tuple[KDTree, np.ndarray]:
        ways, ranges = polar(thin(self._points, 16_000) - self.viewpoint)
        return KDTree(ways, balanced_tree=False), ranges

    def see_through_share(self, places: np.ndarray, normals: np.ndarray) -> float:
        """Of a surface's places that face the camera and are not hidden, those that it sees far behind."""
        (seen_ways, seen_ranges), (ways, ranges) = self._rays, polar(places - self.viewpoint)
        facing = (ways * normals).sum(axis=1) < -0.3
        gaps, nearest = seen_ways.query(ways[facing], distance_upper_bound=3.0 / np.median(ranges))
        drops_mm = seen_ranges[nearest[np.isfinite(gaps)]] - ranges[facing][np.isfinite(gaps)]
        return float((drops_mm > JUMP_MM).sum() / max((drops_mm > -JUMP_MM).sum(), 1))


def polar(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return unit(vectors), np.linalg.norm(vectors, axis=1)


def at_depth_edges(points: np.ndarray, viewpoint: np.ndarray) -> np.ndarray:
    """Which points lie at a jump in depth, or on a slope that the camera only grazes. Cameras are worst there."""
    local = (points - viewpoint) @ frame_along(np.mean(points[::10] - viewpoint, axis=0))
    ranges = np.linalg.norm(local, axis=1)
    places = 2 * local[:, :2] / np.maximum(ranges + local[:, 2], 1e-9)[:, None]  # stereographic, so in radians
    places -= places.min(axis=0)
    cell = places.max() / 20 + 1e-9
    for _ in range(2):  # from the area that the points fill
        cells = (places / cell).astype(int)
        filled = np.count_nonzero(np.bincount(cells[:, 0] * (cells[:, 1].max() + 1) + cells[:, 1]))
        cell = max(cell * np.sqrt(_POINTS_IN_A_CELL * filled / len(points)), places.max() / _MOST_CELLS_ACROSS + 1e-9)
    cells = (places / cell).astype(int)
    shape = tuple(cells.max(axis=0) + 1)
    flat = np.ravel_multi_index(tuple(cells.T), shape)
    counts = np.bincount(flat, minlength=shape[0] * shape[1]).reshape(shape)
    means = np.bincount(flat, ranges, counts.size).reshape(shape) / np.maximum(counts, 1)
    nearest = ndimage.minimum_filter(np.where(counts > 0, means, np.inf), 3).ravel()[flat]
    spans = ndimage.maximum_filter(means, 3).ravel()[flat] - nearest
    return spans > _LEAST_JUMP_MM + _STEEPEST_SLOPE * 2 * cell * ranges
