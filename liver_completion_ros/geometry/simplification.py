"""Fewer triangles. Open3D decimates better, but slowly, and would cost each node hundreds of MB to import."""

import numpy as np

from liver_completion_ros.geometry.surface import Surface, sum_by
from liver_completion_ros.geometry.topology import compact, group_rows, proper


def simplify(surface: Surface, max_triangles: int) -> Surface:
    """Merge the vertices in each cell of a grid. It takes linear time, and a closed surface stays closed."""
    cell = np.sqrt(4 * surface.rough_area_mm2 / max_triangles)
    while len(surface.faces) > max_triangles:
        groups = group_rows(((surface.vertices - surface.vertices.min(axis=0)) / cell).astype(np.int64))
        centres = sum_by(groups, surface.vertices) / np.bincount(groups)[:, None]
        faces = proper(groups[surface.faces])
        twins = group_rows(np.sort(faces, axis=1))
        # Triangles that fell back to back enclose nothing: keep only those that outnumber their opposites.
        signs = np.sign((faces - np.roll(faces, 1, axis=1)).astype(float).prod(axis=1))
        faces = faces[np.bincount(twins, signs)[twins] != 0]
        surface, cell = compact(centres, faces), 1.3 * cell
    return surface
