"""Go-ICP's inner search: the least cost that any translation can give a cube of rotations.

The cost is the trimmed sum of squares of the field as it is interpolated, and the bounds hold for exactly that. A
trilinear look-up is the mean over u in [0, 1)^3 of the node at floor(x / h + u). Two places d apart thus read nodes
that are at most sqrt(d^2 + 3 h^2 / 4) apart on average, and nodes of a distance field differ by no more than they are
apart. The slope is also at most 1 along each axis, which gives sqrt(3) d. Both limits carry over outside the grid,
where the field is the length of (its value at the nearest place in the grid, the way there).
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from liver_completion_ros.geometry.compiled import compiled, f32, inlined
from liver_completion_ros.geometry.distance_field import DistanceField
from liver_completion_ros.geometry.threads import run_ranges
from liver_completion_ros.registration.search import kernels

_ROUNDING_MM = 1e-3  # covers float32
_LEAF_SHARE = 0.3  # translations are split until they blur a point by this share of what the rotations do
_SETTLE_FOR = 0.5
_MOST_BOXES = 4096  # for one cube, so that none holds up a deadline
_DEEPEST = 96


class CubeBounds(NamedTuple):
    lower_mm: np.ndarray  # no pose of the cube has a lower RMS; at most the cut-off
    translation: np.ndarray  # the most promising one found
    misfit_mm: np.ndarray  # the mean distance there, at the cube's centre
    look_ups: int


class _Cubes(NamedTuple):
    turned: np.ndarray  # (cubes, 3, n): the points, under the rotation at each cube's centre
    blur: np.ndarray  # (cubes, n): how far the cube's other rotations may move each point
    boxes: np.ndarray  # (cubes, 2, 3): the translations to search


class Bounder:
    """Lower bounds for poses `R @ point + t` of `points`, which are best centred on the origin."""

    def __init__(self, points: np.ndarray, field: DistanceField, trim: float) -> None:
        self._xyz = np.ascontiguousarray(points.T, dtype=f32)
        self._radii = np.linalg.norm(self._xyz, axis=0)
        self._field, self._cost = field, kernels.Cost.of(field, len(points), trim)
        self._kept = len(points) - self._cost.dropped
        self._steepness, self._slab_minima = _survey(field)

    def bound(
        self, rotations: np.ndarray, half_sides: np.ndarray, known_mm: np.ndarray, cutoff_mm: float
    ) -> CubeBounds:
        """Bound cubes of rotation vectors, given their centres as matrices and the bounds known from their parents."""
        turned = rotations.astype(f32) @ self._xyz
        chords = 2 * np.sin(np.minimum(np.sqrt(3) * half_sides, np.pi) / 2)
        blur = chords.astype(f32)[:, None] * self._radii + f32(_ROUNDING_MM)
        cutoff = cutoff_mm**2 * self._kept
        cubes = _Cubes(turned, blur, self._translation_boxes(turned, blur, cutoff))
        found = np.zeros((len(rotations), 6))
        found[:, 0] = known_mm**2 * self._kept
        run_ranges(_bound_range, len(found), cubes, self._cost, f32(self._steepness), cutoff, found)
        lower_mm = np.where(found[:, 0] < cutoff, np.sqrt(found[:, 0] / self._kept), cutoff_mm)
        look_ups = int(found[:, 5].sum()) * len(self._radii)
        return CubeBounds(lower_mm, found[:, 1:4] + self._field.origin, found[:, 4], look_ups)

    def random_translations(self, rotations: np.ndarray, cutoff_mm: float, rng: np.random.Generator) -> np.ndarray:
        """For each rotation, a translation from the box that holds all those with an RMS below the cut-off."""
        turned = rotations.astype(f32) @ self._xyz
        boxes = self._translation_boxes(turned, np.zeros_like(turned[:, 0]), cutoff_mm**2 * self._kept)
        return self._field.origin + boxes[:, 0] + rng.random((len(boxes), 3)) * (boxes[:, 1] - boxes[:, 0])

    def _translation_boxes(self, turned: np.ndarray, blur: np.ndarray, cutoff: float) -> np.ndarray:
        """For each cube, the low and high corner of a box that holds every translation cheaper than `cutoff`.

        Beyond the box, the dropped points and `strays` more lie where the field exceeds `far_mm`, which costs more.
        """
        strays = max(self._kept // 8, 1)
        far_mm, spacing = np.sqrt(cutoff / strays) + _ROUNDING_MM, self._field.spacing_mm
        low, high = np.empty(3), np.empty(3)
        for axis, minima in enumerate(self._slab_minima):
            near = np.flatnonzero(minima <= max(far_mm, minima.min()))
            low[axis] = (near[0] - 1) * spacing if near[0] > 0 else -far_mm
            high[axis] = near[-1] * spacing + (spacing if near[-1] < len(minima) - 1 else far_mm)
        rank = self._cost.dropped + strays - 1
        lowest = np.partition(turned + blur[:, None], rank, axis=2)[:, :, rank]
        highest = -np.partition(blur[:, None] - turned, rank, axis=2)[:, :, rank]
        return np.stack([low - lowest, high - highest], axis=1)


@lru_cache(maxsize=2)
def _survey(field: DistanceField) -> tuple[float, list[np.ndarray]]:
    """How much faster than a distance the field can change, and its least value in each slab along each axis."""
    slope = max(float(np.abs(np.diff(field.values, axis=axis)).max()) for axis in range(3)) / field.spacing_mm
    # Steeper than 1 is no distance (a sign is wrong somewhere), and then only the slope itself can be relied on.
    steepness = max(slope, 1.0) if slope < 1.001 else np.sqrt(3) * slope
    return steepness, [field.values.min(axis=others) for others in ((1, 2), (0, 2), (0, 1))]


@compiled
def _bound_range(
    start: int, stop: int, cubes: _Cubes, cost: kernels.Cost, steepness: float, cutoff: float, found: np.ndarray
) -> None:
    """Depth-first branch and bound over boxes of translations, halving the longest side, the better half first.

    A row of `found` is the lower bound (on entry, the one known), a translation, its misfit and the boxes visited.
    """
    stack = np.empty((_DEEPEST, 8))  # centre, half sides, lower bound, misfit
    buffers = kernels.cell_buffers(cubes.turned.shape[2])
    for cube in range(start, stop):
        xyz, blur, corners = cubes.turned[cube], cubes.blur[cube], cubes.boxes[cube]
        known, best, visited, top = found[cube, 0], cutoff, 0, 0
        leaf2 = (_LEAF_SHARE * blur.mean()) ** 2
        for axis in range(3):
            stack[0, axis] = (corners[1, axis] + corners[0, axis]) / 2
            stack[0, 3 + axis] = (corners[1, axis] - corners[0, axis]) / 2
        stack[0, 6] = known if min(stack[0, 3], stack[0, 4], stack[0, 5]) >= 0 else cutoff
        stack[0, 7] = found[cube, 4] = 1e30
        while top >= 0:
            box = stack[top]
            if box[6] >= best:
                top -= 1
            elif box[3] ** 2 + box[4] ** 2 + box[5] ** 2 <= leaf2 or visited >= _MOST_BOXES or top == _DEEPEST - 1:
                # The cube stays open now, and its bound only orders the search: settle for one that is quick to show.
                best = max(box[6] * _SETTLE_FOR, known)
                found[cube, 1], found[cube, 2], found[cube, 3], found[cube, 4] = box[0], box[1], box[2], box[7]
            else:
                other = stack[top + 1]
                _halve(box, other)
                _bound_box(xyz, blur, cost, steepness, buffers, box)
                _bound_box(xyz, blur, cost, steepness, buffers, other)
                if (box[6], box[7]) < (other[6], other[7]):
                    for i in range(8):
                        box[i], other[i] = other[i], box[i]
                top, visited = top + 1, visited + 2
        found[cube, 0], found[cube, 5] = best, visited


@inlined
def _halve(box: np.ndarray, other: np.ndarray) -> None:
    axis = 0 if box[3] >= max(box[4], box[5]) else 1 if box[4] >= box[5] else 2
    box[3 + axis] /= 2
    for i in range(8):
        other[i] = box[i]
    box[axis] -= box[3 + axis]
    other[axis] += box[3 + axis]


@inlined
def _bound_box(
    xyz: np.ndarray, blur: np.ndarray, cost: kernels.Cost, steepness: float, buffers: kernels.Buffers, box: np.ndarray
) -> None:
    """Raise the box's lower bound, and set its misfit."""
    squares, spacing_mm = buffers.squares, cost.spacing_mm
    kernels.read_cells(cost, xyz, (box[0], box[1], box[2]), buffers)
    half_diagonal, total = f32(np.sqrt(box[3] ** 2 + box[4] ** 2 + box[5] ** 2)), f32(0)
    for n in range(len(squares)):
        distance = np.sqrt(kernels.squared_distance(buffers.places, buffers.corners, n))
        total += distance
        moved2 = (blur[n] + half_diagonal) * (blur[n] + half_diagonal)
        change = steepness * np.sqrt(moved2 + min(f32(2) * moved2, f32(0.75) * spacing_mm * spacing_mm))
        least = max(distance - change, f32(0))
        squares[n] = least * least
    box[6], box[7] = max(box[6], kernels.trimmed_sum(squares, cost.dropped)[0]), total / len(squares)
