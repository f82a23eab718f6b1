"""Triangles and points into pixels, the nearest in front. Open3D could, but would cost each node hundreds of MB.

A place is a column, a row and a nearness. That is above zero, and linear across the picture, as 1 / depth is in
perspective. A pixel that shows nothing has a nearness of zero.
"""

import numpy as np
from scipy import ndimage

from liver_completion_ros.geometry.compiled import compiled


def rasterise(
    places: np.ndarray, faces: np.ndarray, values: np.ndarray, size: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Each pixel's nearness, and the vertices' (n, k) `values` there. `size` is the width and the height."""
    nearness, image = _blank(size, values)
    _triangles(_plain(places, np.float64), _plain(faces, np.int64), _plain(values, np.float32), nearness, image)
    return nearness, image


def splat(
    places: np.ndarray, values: np.ndarray, size: tuple[int, int], radius: float, tolerance: float
) -> tuple[np.ndarray, np.ndarray]:
    """The same for points, blended over `radius` pixels where their nearness differs by under that share."""
    nearness, image = _blank(size, values)
    weights = _discs(_plain(places, np.float32), _plain(values, np.float32), radius, tolerance, nearness, image)
    # Thin cover lies beyond the last points, unless it is only a gap among them.
    covered = ndimage.grey_closing(weights > 0.4, 2 * round(radius) + 1) & (weights > 0)
    shares = covered / np.maximum(weights, np.float32(1e-30))
    return nearness * shares, image * shares[..., None]


def _blank(size: tuple[int, int], values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.zeros(size[::-1], np.float32), np.zeros((*size[::-1], values.shape[1]), np.float32)


def _plain(array: np.ndarray, dtype: type) -> np.ndarray:
    """numba compiles anew for each type and layout, and for an array that cannot be written."""
    return np.require(array, dtype, ["C", "W"])


@compiled
def _span(low: float, high: float, count: int) -> tuple[int, int]:
    """The range of the pixels whose centres lie between two coordinates."""
    return int(np.ceil(min(max(low, 0.0), count))), int(np.floor(max(min(high, count - 1.0), -1.0))) + 1


@compiled
def _triangles(
    places: np.ndarray, faces: np.ndarray, values: np.ndarray, nearness: np.ndarray, image: np.ndarray
) -> None:
    for face in range(len(faces)):
        a, b, c = faces[face, 0], faces[face, 1], faces[face, 2]
        x, y = places[a, 0], places[a, 1]
        bx, by, cx, cy = places[b, 0] - x, places[b, 1] - y, places[c, 0] - x, places[c, 1] - y
        area = bx * cy - by * cx
        if abs(area) < 1e-12 or min(places[a, 2], places[b, 2], places[c, 2]) <= 0:
            continue
        left, right = _span(x + min(0.0, bx, cx), x + max(0.0, bx, cx), nearness.shape[1])
        top, bottom = _span(y + min(0.0, by, cy), y + max(0.0, by, cy), nearness.shape[0])
        for row in range(top, bottom):
            for column in range(left, right):
                v = ((column - x) * cy - (row - y) * cx) / area
                w = ((row - y) * bx - (column - x) * by) / area
                u = 1 - v - w
                near = u * places[a, 2] + v * places[b, 2] + w * places[c, 2]
                if min(u, v, w) > -1e-9 and near > nearness[row, column]:
                    nearness[row, column] = near
                    for k in range(values.shape[1]):
                        image[row, column, k] = u * values[a, k] + v * values[b, k] + w * values[c, k]


@compiled
def _discs(
    places: np.ndarray, values: np.ndarray, radius: float, tolerance: float, nearness: np.ndarray, image: np.ndarray
) -> np.ndarray:
    """The first pass picks each pixel's surface, and the second sums its points. Returns the sums' weights."""
    front, claims, weights = np.zeros_like(nearness), np.zeros_like(nearness), np.zeros_like(nearness)
    for blends in (False, True):
        for point in range(len(places)):
            x, y, near = places[point, 0], places[point, 1], places[point, 2]
            left, right = _span(x - radius, x + radius, nearness.shape[1])
            top, bottom = _span(y - radius, y + radius, nearness.shape[0])
            for row in range(top, bottom if near > 0 else top):
                for column in range(left, right):
                    weight = 1 - ((column - x) ** 2 + (row - y) ** 2) / radius**2
                    if not blends:
                        # Only a disc's core hides what is behind it, or near things would grow by a whole radius.
                        claim = 1 + near if weight > 0.8 else weight
                        if claim > claims[row, column]:
                            claims[row, column], front[row, column] = claim, near
                    elif weight > 0 and abs(near - front[row, column]) < tolerance * near:
                        weights[row, column] += weight**2
                        nearness[row, column] += weight**2 * near
                        for k in range(values.shape[1]):
                            image[row, column, k] += weight**2 * values[point, k]
    return weights
