"""Triangles from polygons, which may be concave."""

import mapbox_earcut
import numpy as np

from liver_completion_ros.geometry.surface import Surface, sum_by
from liver_completion_ros.geometry.transforms import frame_along


def triangulate(vertices: np.ndarray, corners: np.ndarray, sizes: np.ndarray) -> Surface:
    """`corners` lists the vertices of one polygon after another, and `sizes` how many each has."""
    if (sizes == 3).all():
        return Surface(vertices, corners.reshape(-1, 3))
    starts, counts = np.cumsum(sizes) - sizes, np.maximum(sizes - 2, 0)
    polygon = np.repeat(np.arange(len(sizes)), counts)
    second = starts[polygon] + 1 + np.arange(len(polygon)) - (np.cumsum(counts) - counts)[polygon]
    fans = Surface(vertices, corners[np.column_stack([starts[polygon], second, second + 1])])

    # The fan of a concave polygon may fold back over itself. Only those need their ears clipped.
    normals = sum_by(polygon, fans.area_vectors, len(sizes))
    folded = np.unique(polygon[np.einsum("ij,ij->i", fans.area_vectors, normals[polygon]) < 0])
    faces = [fans.faces[~np.isin(polygon, folded)]]
    for number in folded:
        ring = corners[starts[number] : starts[number] + sizes[number]]
        flat = vertices[ring] @ frame_along(normals[number])[:, :2]
        faces.append(ring[mapbox_earcut.triangulate_float64(flat, np.array([len(ring)], np.uint32))].reshape(-1, 3))
    return Surface(vertices, np.vstack(faces))
