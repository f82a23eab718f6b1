"""Solids as boolean voxel grids."""

import numpy as np
from scipy import ndimage
from skimage.measure import marching_cubes

from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.transforms import apply


def surface_of(mask: np.ndarray, T_world_index: np.ndarray) -> Surface:
    """The closed, outward surface of a mask whose grid may be oblique, sheared or mirrored."""
    mask = np.pad(mask, 3)
    # Smoothing takes out the voxels' steps. Adding back what a second pass removes keeps it from shrinking the
    # solid, and no voxel changes sides, so thin edges and vessels survive.
    smooth = ndimage.gaussian_filter(mask.astype(np.float32), 1.0)
    smooth = 2 * smooth - ndimage.gaussian_filter(smooth, 1.0)
    smooth = np.where(mask, np.maximum(smooth, 0.55), np.minimum(smooth, 0.45))
    vertices, faces, _, _ = marching_cubes(smooth, 0.5)
    surface = Surface(vertices.astype(float) - 3, faces.astype(np.int64)).outward()
    # Flat triangles cut the corners off: give back that volume.
    offset = (mask.sum() - 1000 * surface.volume_ml) / surface.area_mm2
    return surface.with_vertices(apply(T_world_index, surface.vertices + offset * surface.vertex_normals)).outward()


def closed(mask: np.ndarray, radius: float, spacing: np.ndarray) -> np.ndarray:
    """The mask, and every gap in it that a ball of this radius cannot enter."""
    margins = np.ceil(radius / spacing).astype(int) + 1
    padded = np.pad(mask, np.column_stack([margins, margins]))
    grown = ndimage.distance_transform_edt(~padded, sampling=spacing) <= radius
    shrunk = ndimage.distance_transform_edt(grown, sampling=spacing) > radius
    return mask | shrunk[tuple(slice(margin, -margin) for margin in margins)]


def without_cavities(mask: np.ndarray) -> np.ndarray:
    """As scipy's `binary_fill_holes`, in one pass instead of one for each voxel of depth."""
    background, _ = ndimage.label(~np.pad(mask, 1))
    return (background != background[0, 0, 0])[1:-1, 1:-1, 1:-1]


def bounding_box(mask: np.ndarray) -> tuple[slice, ...]:
    """Of a mask that is not empty."""
    filled = (np.flatnonzero(mask.any(axis=others)) for others in ((1, 2), (0, 2), (0, 1)))
    return tuple(slice(int(along[0]), int(along[-1]) + 1) for along in filled)
