"""The compiled parts that ICP and Go-ICP share: reading the distance field, and trimming.

The loops are many and short so that each vectorises; only the one that fetches from the grid cannot.
"""

from typing import NamedTuple

import numpy as np

from liver_completion_ros.geometry.compiled import compiled, f32, inlined
from liver_completion_ros.geometry.distance_field import DistanceField


class Cost(NamedTuple):
    """The sum of the field's squares at some points, less the largest few."""

    values: np.ndarray
    spacing_mm: float
    dropped: int

    @staticmethod
    def of(field: DistanceField, count: int, trim: float) -> "Cost":
        return Cost(np.ascontiguousarray(field.values, dtype=f32), f32(field.spacing_mm), trimmed_count(count, trim))


class Buffers(NamedTuple):
    """Room for what is read at each of n points."""

    cells: np.ndarray  # (n,)
    places: np.ndarray  # (6, n): its place in its cell, and its way out of the grid in mm
    corners: np.ndarray  # (4, 2 n): the field at both ends of its cell's edges along z
    squares: np.ndarray  # (n,)


@compiled
def cell_buffers(n: int) -> Buffers:
    return Buffers(np.empty(n, np.uint32), np.empty((6, n), f32), np.empty((4, 2 * n), f32), np.empty(n, f32))


@inlined
def read_cells(cost: Cost, xyz: np.ndarray, shift: tuple[float, float, float], buffers: Buffers) -> None:
    """Find the cell nearest to each of `xyz + shift`, in the grid's frame, and fetch the values at its corners."""
    values, spacing_mm = cost.values, cost.spacing_mm
    cells, places, corners = buffers.cells, buffers.places, buffers.corners
    for n in range(len(cells)):
        cells[n] = 0
    for axis in range(3):
        nodes, offset, per_mm = values.shape[axis], f32(shift[axis]), f32(1) / spacing_mm
        for n in range(len(cells)):
            position = (xyz[axis, n] + offset) * per_mm
            nearest = min(max(position, f32(0)), f32(nodes - 1))
            index = np.uint32(min(np.uint32(np.int32(nearest)), np.uint32(nodes - 2)))  # in the grid even for NaN
            cells[n] = cells[n] * np.uint32(nodes) + index
            places[axis, n] = nearest - f32(np.int32(index))
            places[3 + axis, n] = (position - nearest) * spacing_mm
    flat, one = values.flat, np.uint64(1)  # unsigned indices skip the test for wrapping round
    for edge in range(4):
        first = np.uint64((edge // 2 * values.shape[1] + edge % 2) * values.shape[2])
        for n in range(len(cells)):
            corners[edge, 2 * n], corners[edge, 2 * n + 1] = flat[cells[n] + first], flat[cells[n] + first + one]


@inlined
def interpolate(places: np.ndarray, corners: np.ndarray, n: int) -> tuple[float, float, float, float]:
    """The trilinear value at point n, and its rise across the cell along each axis."""
    u, v, w, low, high = places[0, n], places[1, n], places[2, n], 2 * n, 2 * n + 1
    da, db = corners[0, high] - corners[0, low], corners[1, high] - corners[1, low]
    dc, dd = corners[2, high] - corners[2, low], corners[3, high] - corners[3, low]
    a, b, c, d = corners[0, low] + w * da, corners[1, low] + w * db, corners[2, low] + w * dc, corners[3, low] + w * dd
    near, far = a + v * (b - a), c + v * (d - c)
    rise_near, rise_far = da + v * (db - da), dc + v * (dd - dc)
    return near + u * (far - near), far - near, b - a + u * (d - c - b + a), rise_near + u * (rise_far - rise_near)


@inlined
def squared_distance(places: np.ndarray, corners: np.ndarray, n: int) -> float:
    within = interpolate(places, corners, n)[0]
    return within * within + places[3, n] ** 2 + places[4, n] ** 2 + places[5, n] ** 2


def trimmed_count(count: int, trim: float) -> int:
    if not 0 <= trim < 1:
        raise ValueError(f"trim is the share of points to leave out, from 0 to below 1, not {trim}")
    return int(trim * count)


@inlined
def trimmed_sum(squares: np.ndarray, dropped: int) -> tuple[float, float]:
    """The sum of all but the `dropped` largest values, and a cut that only those exceed.

    For any cut, sum(min(value, cut)) - dropped * cut is at most that sum, with equality at the right cut. So the cut is
    found by counting, which vectorises where a sort does not, and ties need no care.
    """
    low, high, above = f32(0), f32(0), np.int32(0)
    for i in range(len(squares)):
        high += squares[i]
        above = np.int32(above + (squares[i] > 0))
    if above <= dropped:
        return 0.0, f32(0)
    cut = high = high / f32(dropped + 1) if dropped else high * f32(2)
    for _ in range(32):
        above = np.int32(0)
        for i in range(len(squares)):
            above = np.int32(above + (squares[i] > cut))
        if above == dropped:
            break
        low, high = (cut, high) if above > dropped else (low, cut)
        cut = (low + high) / f32(2) if low else high / f32(4)
    total, above = f32(0), np.int32(0)
    for i in range(len(squares)):
        total += squares[i] if squares[i] <= cut else f32(0)
        above = np.int32(above + (squares[i] > cut))
    return max(total + (int(above) - dropped) * cut, 0.0), cut
