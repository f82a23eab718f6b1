"""Trimmed ICP on a signed distance field, compiled.

The field's value is a point's residual and its gradient is the normal, so no neighbours are searched for. The kernels
work on points less their centroid, as a (3, n) float32 array, and on poses that take those into the grid's own frame.
"""

import numpy as np

from liver_completion_ros.geometry.compiled import compiled, f32, inlined
from liver_completion_ros.geometry.distance_field import DistanceField
from liver_completion_ros.geometry.threads import run_ranges
from liver_completion_ros.geometry.transforms import rigid
from liver_completion_ros.registration.search import kernels

# A point at distance d from a surface of this radius is held along it with the weight d / radius (Pottmann et al.,
# 2006). That damps the steps from a far start, and fades as the fit closes.
_CURVATURE_RADIUS_MM = 100.0
_SETTLED_MM = 0.01


def icp_many(
    points: np.ndarray, field: DistanceField, starts: np.ndarray, iterations: int = 30, trim: float = 0.1
) -> tuple[np.ndarray, np.ndarray]:
    """Fit `points` to the field from each `T_preop_scan` in `starts`: the (k, 4, 4) poses and their RMS in mm.

    The RMS leaves out the worst `int(trim * n)` points, and is never above the start's. Zero iterations only score.
    """
    centre = points.mean(axis=0)
    poses = np.ascontiguousarray(rigid(np.eye(3), -field.origin) @ starts @ rigid(np.eye(3), centre))
    xyz = np.ascontiguousarray((points - centre).T, dtype=f32)
    rms_mm = np.empty(len(poses))
    run_ranges(
        _fit_range, len(poses), xyz, kernels.Cost.of(field, len(points), trim), iterations, poses, rms_mm, least=16
    )
    return rigid(np.eye(3), field.origin) @ poses @ rigid(np.eye(3), -centre), rms_mm


@compiled
def _fit_range(
    start: int, stop: int, xyz: np.ndarray, cost: kernels.Cost, iterations: int, poses: np.ndarray, rms_mm: np.ndarray
) -> None:
    """Levenberg-Marquardt: a step that raises the cost is taken back, and tried again with more damping."""
    count, lever2 = xyz.shape[1], max(2 * np.mean(xyz * xyz), 1e-6)  # a point's mean squared distance from an axis
    turned, rows, buffers = np.empty_like(xyz), np.empty((7, count), f32), kernels.cell_buffers(count)
    normal, factor, step, trial = np.empty((6, 7)), np.empty((6, 7)), np.empty(6), np.empty((4, 4))
    for k in range(start, stop):
        pose, best, caution = poses[k], 1e30, 1.0
        _copy(pose, trial)
        for iteration in range(iterations + 1):
            for i in range(3):
                a, b, c = f32(trial[i, 0]), f32(trial[i, 1]), f32(trial[i, 2])
                for n in range(count):
                    turned[i, n] = a * xyz[0, n] + b * xyz[1, n] + c * xyz[2, n]
            kernels.read_cells(cost, turned, (trial[0, 3], trial[1, 3], trial[2, 3]), buffers)
            _linearise(turned, cost.spacing_mm, buffers, rows)
            total, cut = kernels.trimmed_sum(buffers.squares, cost.dropped)
            if total < best:
                best, caution = total, max(caution / 2, 0.1)
                _copy(trial, pose)
                _normal_equations(rows, buffers.squares, f32(cut), normal)
            else:
                caution *= 10
            rms_mm[k] = np.sqrt(best / (count - cost.dropped))
            if iteration == iterations:
                break
            damping = caution * count * (rms_mm[k] / _CURVATURE_RADIUS_MM + 1e-6)
            if _solve_step(normal, damping, lever2, factor, step) < _SETTLED_MM:
                break
            advance(pose, step[:3], step[3:], trial)


@inlined
def _linearise(turned: np.ndarray, spacing_mm: float, buffers: kernels.Buffers, rows: np.ndarray) -> None:
    """Each point's derivatives (by translation, then by rotation about the centroid) and its residual."""
    places, corners, squares = buffers.places, buffers.corners, buffers.squares
    for n in range(len(squares)):
        squares[n] = kernels.squared_distance(places, corners, n)
        rows[6, n] = np.sqrt(squares[n])
    # The residual is taken unsigned, so inside the liver the gradient turns round with it.
    per_mm, least = f32(1) / spacing_mm, f32(1e-12)
    for n in range(len(squares)):
        within, gx, gy, gz = kernels.interpolate(places, corners, n)
        rows[0, n], rows[1, n], rows[2, n] = gx * within, gy * within, gz * within
    for axis in range(3):
        for n in range(len(squares)):
            beyond = places[3 + axis, n]
            rows[axis, n] = (beyond if beyond != 0 else rows[axis, n] * per_mm) / max(rows[6, n], least)
    for axis in range(3):
        j, k = (axis + 1) % 3, (axis + 2) % 3
        for n in range(len(squares)):
            rows[3 + axis, n] = turned[j, n] * rows[k, n] - turned[k, n] * rows[j, n]


@inlined
def _normal_equations(rows: np.ndarray, squares: np.ndarray, cut: float, normal: np.ndarray) -> None:
    """The upper triangle of [J'J | J'r] over the points that are kept."""
    for i in range(6):
        for j in range(i, 7):
            total = f32(0)
            for n in range(len(squares)):
                total += rows[i, n] * rows[j, n] * f32(squares[n] <= cut)
            normal[i, j] = total


@inlined
def _solve_step(normal: np.ndarray, damping: float, lever2: float, factor: np.ndarray, step: np.ndarray) -> float:
    """The damped Gauss-Newton step, by elimination. Returns how far it moves a typical point."""
    for i in range(6):
        for j in range(i, 7):
            factor[i, j] = normal[i, j]
        factor[i, i] += damping * (1.0 if i < 3 else lever2)
    for i in range(6):
        for row in range(i + 1, 6):
            ratio = factor[i, row] / factor[i, i]
            for j in range(row, 7):
                factor[row, j] -= ratio * factor[i, j]
    moved2 = 0.0
    for i in range(5, -1, -1):
        total = -factor[i, 6]
        for j in range(i + 1, 6):
            total -= factor[i, j] * step[j]
        step[i] = total / factor[i, i]
        moved2 += step[i] ** 2 * (1.0 if i < 3 else lever2)
    return np.sqrt(moved2)


@inlined
def advance(pose: np.ndarray, shift: np.ndarray, turn: np.ndarray, moved: np.ndarray) -> None:
    """Turn `pose` about its own origin, and shift it. Cayley's map is an exact rotation with no trigonometry."""
    x, y, z = turn[0] / 2, turn[1] / 2, turn[2] / 2
    scale = 2 / (1 + x * x + y * y + z * z)
    for j in range(3):
        a, b, c = pose[0, j], pose[1, j], pose[2, j]
        p, q, r = y * c - z * b, z * a - x * c, x * b - y * a
        moved[0, j] = a + scale * (p + y * r - z * q)
        moved[1, j] = b + scale * (q + z * p - x * r)
        moved[2, j] = c + scale * (r + x * q - y * p)
        moved[j, 3] = pose[j, 3] + shift[j]


@inlined
def _copy(pose: np.ndarray, target: np.ndarray) -> None:
    """`target[:] = pose` takes numba seconds to compile."""
    for i in range(3):
        for j in range(4):
            target[i, j] = pose[i, j]
