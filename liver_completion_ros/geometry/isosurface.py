"""Surfaces from sampled fields, by marching cubes."""

import numpy as np
from skimage.measure import marching_cubes

from liver_completion_ros.geometry.distance_field import DistanceField
from liver_completion_ros.geometry.masks import bounding_box
from liver_completion_ros.geometry.surface import Surface


def isosurface(values: np.ndarray, origin: np.ndarray, spacing: float) -> Surface:
    """The closed, outward surface around the negative values; empty where there are none."""
    inside = values < 0
    if not inside.any():
        return Surface(np.empty((0, 3)), np.empty((0, 3), int))
    # Marching cubes visits every cell, so it gets only the solid's box. The padding closes a solid at the border.
    box = tuple(slice(max(side.start - 1, 0), side.stop + 1) for side in bounding_box(inside))
    vertices, faces, _, _ = marching_cubes(np.pad(values[box], 1, constant_values=np.abs(values[box]).max()), 0.0)
    return Surface(origin + spacing * (vertices.astype(float) + [side.start - 1 for side in box]), faces.astype(int))


def even_surface(field: DistanceField, spacing_mm: float = 4.0) -> Surface:
    """The field's zero level with vertices of even density, however the original was meshed."""
    lattice = field.lattice(spacing_mm)
    surface = isosurface(field(lattice.reshape(-1, 3)).reshape(lattice.shape[:3]), field.origin, spacing_mm)
    return surface.moved(field.nearest)
