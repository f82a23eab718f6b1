"""From a camera's frame to a small cloud of measured points. Compiled, because it runs on every frame."""

from functools import lru_cache

import numba
import numpy as np

from liver_completion_ros.geometry.compiled import compiled, f32, kernel

SPACING_PROBES = 31
SPACING_NEIGHBOUR = 4
# On an evenly sampled surface about 23 points lie this close, so borders and slopes keep enough neighbours.
OUTLIER_RADIUS_IN_SPACINGS = 2.5
MIN_OUTLIER_RADIUS_MM = 4.0
MAX_RADIUS_GROWTH = 4.0

# One signature for every memory layout: a new driver must not set off a compilation in mid-stream.
_IMAGE = numba.types.Array(numba.float32, 3, "A", readonly=True)
_VECTOR, _MATRIX = numba.float64[::1], numba.float64[:, ::1]


@kernel((_IMAGE, numba.bool_[:, ::1], _VECTOR, _VECTOR, _MATRIX, _MATRIX))
def select_pixels(
    xyz: np.ndarray, mask: np.ndarray, eye: np.ndarray, ranges: np.ndarray, T_box_cloud: np.ndarray, box: np.ndarray
) -> tuple[np.ndarray, int, int, int]:
    """The flat indices of the pixels to keep, and how many were valid, then also in range, then also in the box.

    Lengths are in the unit of `xyz`, which has the shape (height, width, 3).
    """
    (height, width), (near, far), low, high = mask.shape, ranges, box[0], box[1]
    kept = np.empty(height * width, np.int32)
    valid = in_range = in_box = count = 0
    ex, ey, ez, near2, far2 = f32(eye[0]), f32(eye[1]), f32(eye[2]), f32(near**2), f32(far**2)
    is_boxed = False  # The default box holds all that is in range.
    for axis in range(3):
        along = T_box_cloud[axis, 0] * ex + T_box_cloud[axis, 1] * ey + T_box_cloud[axis, 2] * ez + T_box_cloud[axis, 3]
        is_boxed |= not low[axis] + far < along < high[axis] - far
    for row in range(height):
        for column in range(width):
            x, y, z = xyz[row, column, 0], xyz[row, column, 1], xyz[row, column, 2]
            if not f32(0) < abs(x) + abs(y) + abs(z) < f32(np.inf):  # drivers mark a miss with NaN, inf or (0, 0, 0)
                continue
            valid += 1
            if not near2 <= (x - ex) * (x - ex) + (y - ey) * (y - ey) + (z - ez) * (z - ez) <= far2:
                continue
            in_range += 1
            inside = True
            for axis in range(3 if is_boxed else 0):
                along = T_box_cloud[axis, 0] * x + T_box_cloud[axis, 1] * y + T_box_cloud[axis, 2] * z
                inside &= low[axis] <= along + T_box_cloud[axis, 3] <= high[axis]
            in_box += inside
            if inside and mask[row, column]:
                kept[count] = row * width + column
                count += 1
    return kept[:count], valid, in_range, in_box


@kernel((_IMAGE, numba.int32[::1], numba.int32[::1]))
def points_at(xyz: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """`xyz[rows, columns]` in doubles. On a view of a message, numpy takes several times as long."""
    points = np.empty((len(rows), 3))
    for i in range(len(rows)):
        for axis in range(3):
            points[i, axis] = xyz[rows[i], columns[i], axis]
    return points


def thin(values: np.ndarray, count: int) -> np.ndarray:
    """At most `count` rows: one from each of `count` equal runs, the same ones each time.

    Unlike a voxel filter this does not favour noisy points, and unlike a fixed stride it cannot fall into step
    with an image's rows.
    """
    if len(values) <= count:
        return values
    starts = np.arange(count + 1) * len(values) // max(count, 1)
    return values.take(starts[:-1] + (_jitter(count) * np.diff(starts)).astype(int), axis=0)


@lru_cache
def _jitter(count: int) -> np.ndarray:
    return np.random.default_rng(0).random(count)


def not_stray(points: np.ndarray, viewpoint: np.ndarray, neighbours: int) -> np.ndarray:
    """Which points have enough neighbours. The radius follows the cloud's spacing, and grows with range."""
    if neighbours == 0 or len(points) <= SPACING_PROBES:
        return np.ones(len(points), bool)
    probes = thin(points, SPACING_PROBES)
    spacing = float(np.median(_neighbour_distances(np.ascontiguousarray(points.T), probes)))
    radius = max(OUTLIER_RADIUS_IN_SPACINGS * spacing, MIN_OUTLIER_RADIUS_MM)
    usual_range = max(float(np.median(np.linalg.norm(probes - viewpoint, axis=1))), radius)
    return has_neighbours(points, viewpoint, radius, usual_range, neighbours)


@compiled
def _neighbour_distances(xyz: np.ndarray, probes: np.ndarray) -> np.ndarray:
    """From each probe to its SPACING_NEIGHBOUR-th neighbour. Repeated points are no neighbours."""
    distances = np.empty(len(probes))
    for k in range(len(probes)):
        x, y, z = probes[k]
        nearest = np.full(SPACING_NEIGHBOUR, 1e6)
        for i in range(xyz.shape[1]):
            squared = (xyz[0, i] - x) ** 2 + (xyz[1, i] - y) ** 2 + (xyz[2, i] - z) ** 2
            if squared < nearest[0] and squared > 0:
                for slot in range(SPACING_NEIGHBOUR):  # kept in falling order
                    following = nearest[slot + 1] if slot + 1 < SPACING_NEIGHBOUR else 0.0
                    nearest[slot] = max(following, min(squared, nearest[slot]))
        distances[k] = np.sqrt(nearest[0])
    return distances


@kernel()
def has_neighbours(
    points: np.ndarray, viewpoint: np.ndarray, radius: float, usual_range: float, wanted: int
) -> np.ndarray:
    """Which points have `wanted` others within the radius, which grows with the range beyond the usual."""
    cells = np.floor(points / radius).astype(np.int64)
    first, following = np.full(1 << 16, -1, np.int32), np.empty(len(points), np.int32)
    for i in range(len(points)):
        bucket = _bucket(cells[i, 0], cells[i, 1], cells[i, 2])
        following[i], first[bucket] = first[bucket], i

    enough = np.zeros(len(points), np.bool_)
    for i in range(len(points)):
        x, y, z = points[i, 0], points[i, 1], points[i, 2]
        distance = np.sqrt((x - viewpoint[0]) ** 2 + (y - viewpoint[1]) ** 2 + (z - viewpoint[2]) ** 2)
        growth = min(max(distance / usual_range, 1.0), MAX_RADIUS_GROWTH)
        reach = int(np.ceil(growth))
        side, found = 2 * reach + 1, 0
        for step in range(side**3):  # starts in the point's own cell, which nearly always settles it
            a, b, c = (step // side**2 + reach) % side, (step // side + reach) % side, (step + reach) % side
            j = first[_bucket(cells[i, 0] + a - reach, cells[i, 1] + b - reach, cells[i, 2] + c - reach)]
            while j >= 0 and found <= wanted:
                squared = (points[j, 0] - x) ** 2 + (points[j, 1] - y) ** 2 + (points[j, 2] - z) ** 2
                found += squared <= (growth * radius) ** 2
                j = following[j]
            if found > wanted:  # the point counts itself
                enough[i] = True
                break
    return enough


@kernel()
def _bucket(i: int, j: int, k: int) -> int:
    return (i * 73856093 + j * 19349663 + k * 83492791) & 0xFFFF
