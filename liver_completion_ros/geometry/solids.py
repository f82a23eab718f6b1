"""What a surface encloses, by its generalised winding number (Jacobson et al., 2013).

That number is near 1 inside and near 0 outside, even where the surface has holes, folds or inner walls.
"""

import igl
import numpy as np
from scipy import ndimage

from liver_completion_ros.geometry.isosurface import isosurface
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.warp import Grid


def contains(surface: Surface, points: np.ndarray) -> np.ndarray:
    """For a surface that is wound outward, and points along the last axis."""
    return igl.fast_winding_number(*_arrays(surface), _rows(points)).reshape(points.shape[:-1]) > 0.5


def distance(surface: Surface, points: np.ndarray) -> np.ndarray:
    return np.sqrt(igl.point_mesh_squared_distance(_rows(points), *_arrays(surface))[0])


def voxels_inside(surface: Surface, cells_across: int) -> tuple[Grid, np.ndarray]:
    """A grid around the surface, and which of its nodes are inside."""
    extent = np.ptp(surface.vertices, axis=0)
    pitch = extent.max() / cells_across
    # The odd margin keeps the nodes off the surface's own planes, where inside is undecided.
    grid = Grid(surface.vertices.min(axis=0) - 2.37 * pitch, pitch, tuple(2 * (extent / pitch // 2).astype(int) + 8))
    inside = contains(surface, grid.origin + 2 * pitch * np.moveaxis(np.indices(np.array(grid.shape) // 2), 0, -1))
    unsure = _rim(inside)
    inside, unsure = (each.repeat(2, 0).repeat(2, 1).repeat(2, 2) for each in (inside, unsure))
    inside[unsure] = contains(surface, grid.origin + pitch * np.argwhere(unsure))
    return grid, inside


def boundary(grid: Grid, inside: np.ndarray, surface: Surface) -> Surface:
    """The closed surface around these nodes. Wherever `surface` passes between two of them, it lies on that."""
    rim = _rim(inside)
    distances = np.ones(inside.shape, np.float32)
    rim_mm = distance(surface, grid.origin + grid.spacing_mm * np.argwhere(rim))
    distances[rim] = np.clip(rim_mm / grid.spacing_mm, 0.01, 1)
    return isosurface(np.where(inside, -distances, distances), grid.origin, grid.spacing_mm)


def _rim(inside: np.ndarray) -> np.ndarray:
    """The nodes that have a neighbour on the other side."""
    return ndimage.maximum_filter(inside, 3) != ndimage.minimum_filter(inside, 3)


def _arrays(surface: Surface) -> tuple[np.ndarray, np.ndarray]:
    return _rows(surface.vertices), np.ascontiguousarray(surface.faces, np.int64)


def _rows(points: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(points, float).reshape(-1, 3)
