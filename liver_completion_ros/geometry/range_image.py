"""A cloud as its camera saw it, whether or not it came in rows and columns."""

from functools import cached_property

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from liver_completion_ros.geometry.clouds import quick_tree
from liver_completion_ros.geometry.cropping import thin
from liver_completion_ros.geometry.transforms import frame_along, polar, unit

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
        return quick_tree(ways), np.append(ranges, -np.inf)  # The last is for a query that finds none.

    def see_through_share(self, places: np.ndarray, normals: np.ndarray) -> np.ndarray:
        """Of each row of places that face the camera and are not hidden, the share that it sees far behind."""
        (seen_ways, seen_ranges), (ways, ranges) = self._rays, polar(places - self.viewpoint)
        facing, drops_mm = np.einsum("...i,...i->...", ways, normals) < -0.3, np.full(ranges.shape, -np.inf)
        nearest = seen_ways.query(ways[facing], distance_upper_bound=3.0 / np.median(ranges))[1]
        drops_mm[facing] = seen_ranges[nearest] - ranges[facing]
        return (drops_mm > JUMP_MM).sum(axis=-1) / np.maximum((drops_mm > -JUMP_MM).sum(axis=-1), 1)


class RangeImage:
    """A cloud in square cells of direction, numbered flat. Each has a few points, and is at least `least_mm` wide."""

    def __init__(self, points: np.ndarray, viewpoint: np.ndarray, least_mm: float = 0.0) -> None:
        self._points, self.viewpoint = points, viewpoint
        self._axes = frame_along(np.mean(points[::10] - viewpoint, axis=0))
        places, self._ranges = self._project(points)
        self._corner = np.array([places[0].min(), places[1].min()])[:, None]
        places -= self._corner
        cell, least = places.max() / 20 + 1e-9, places.max() / _MOST_CELLS_ACROSS + 1e-9
        for _ in range(2):  # from the area that the points fill
            rows, columns = (places / cell).astype(int)
            filled = np.count_nonzero(np.bincount(rows * (columns.max() + 1) + columns))
            cell = max(cell * np.sqrt(_POINTS_IN_A_CELL * filled / len(points)), least)
        self._cell = max(cell, least_mm / (np.median(self._ranges[::10]) + 1e-9))
        rows, columns = (places / self._cell).astype(int)
        self.shape = rows.max() + 1, columns.max() + 1
        self._cells = rows * self.shape[1] + columns
        self.counts = np.bincount(self._cells, minlength=self.shape[0] * self.shape[1])
        self.ranges = self._means(self._ranges)

    def locate(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The indices of the points in whose direction something was measured, and their cells."""
        rows, columns = np.floor((self._project(points)[0] - self._corner) / self._cell)
        inside = np.flatnonzero((rows >= 0) & (rows < self.shape[0]) & (columns >= 0) & (columns < self.shape[1]))
        cells = (rows[inside] * self.shape[1] + columns[inside]).astype(int)
        measured = self.counts[cells] > 0
        return inside[measured], cells[measured]

    @cached_property
    def points(self) -> np.ndarray:
        """The mean of each cell."""
        return np.column_stack([self._means(axis) for axis in self._points.T])

    @cached_property
    def normals(self) -> np.ndarray:
        """Towards the camera, over five cells; zero where the cells around are too few, or span a jump in depth."""
        filled = (self.counts > 0).reshape(self.shape)
        shares = ndimage.uniform_filter(filled.astype(float), 3, mode="constant")
        sums = ndimage.uniform_filter(self.points.reshape(*self.shape, 3), (3, 3, 1), mode="constant")
        smooth = np.pad(sums / np.maximum(shares, 1e-3)[..., None], [(1, 1), (1, 1), (0, 0)], "edge")
        normals = unit(np.cross(smooth[1:-1, 2:] - smooth[1:-1, :-2], smooth[2:, 1:-1] - smooth[:-2, 1:-1]))
        is_smooth = ~ndimage.maximum_filter(self.is_edge.reshape(self.shape), 3)
        return (normals * (filled & is_smooth & (ndimage.minimum_filter(shares, 3) > 0.2))[..., None]).reshape(-1, 3)

    @cached_property
    def near_mm(self) -> float:
        """The range of the view's near quarter."""
        return float(np.quantile(self.ranges[self.counts > 0], 0.25))

    @property
    def area_mm2(self) -> float:
        """Of the view, at that range."""
        return float(np.count_nonzero(self.counts) * (self._cell * self.near_mm) ** 2)

    @cached_property
    def coarseness(self) -> np.ndarray:
        """Each cell's error, which grows with the range squared, over that at `near_mm`."""
        return np.maximum(self.ranges / self.near_mm, 1) ** 2

    @cached_property
    def is_edge(self) -> np.ndarray:
        return (self.counts > 0) & self._is_jump(slice(None), self.ranges)

    def at_depth_edges(self) -> np.ndarray:
        """Which points lie at a jump in depth, or on a slope that the camera only grazes. Cameras are worst there."""
        return self._is_jump(self._cells, self._ranges)

    def _is_jump(self, cells: np.ndarray | slice, ranges: np.ndarray) -> np.ndarray:
        nearest = ndimage.minimum_filter(np.where(self.counts > 0, self.ranges, np.inf).reshape(self.shape), 3)
        spans = ndimage.maximum_filter(self.ranges.reshape(self.shape), 3) - nearest
        return spans.ravel()[cells] > _LEAST_JUMP_MM + _STEEPEST_SLOPE * 2 * self._cell * ranges

    def _means(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._cells, values, len(self.counts)) / np.maximum(self.counts, 1)

    def _project(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Stereographic places, so in radians, as two rows; and ranges."""
        local = self._axes.T @ points.T - (self.viewpoint @ self._axes)[:, None]
        ranges = np.sqrt(np.einsum("in,in->n", local, local))
        return 2 * local[:2] / np.maximum(ranges + local[2], 1e-9), ranges
