"""Fits pose and deformation to the measured points, and says how probable the result makes them.

A point's distance from the deformed liver is explained as

    smooth error + ripple + white noise,   or it is an outlier.

Modelling the scan's own errors keeps the liver from bending to follow them. The unknowns are Gaussian, in four groups
that each have a scale: the broad modes, the fine modes, the smooth error and the ripple. So a dent does not pass for a
large bend, nor a ripple for a large error. Gauss-Newton finds the unknowns; between its steps the scales move to where
the evidence is greatest (MacKay, 1992). Laplace's approximation then gives the evidence and the covariance.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from liver_completion_ros.geometry.compiled import compiled, f32, helper
from liver_completion_ros.geometry.transforms import rigid
from liver_completion_ros.registration.icp import advance
from liver_completion_ros.registration.matching import Model, match
from liver_completion_ros.registration.noise import LEAST_WHITE_MM, OUTLIER_DENSITY, RIPPLE, SMOOTH_ERROR, smooth_shapes
from liver_completion_ros.registration.threads import in_parallel

_POSE_PRECISION = np.array([4.0, 4.0, 4.0, 1 / 50**2, 1 / 50**2, 1 / 50**2])  # all but flat: 0.5 rad and 50 mm
_BROAD_MODES = 20
_ROUNDING = 4e-6  # outweighs float32's error in the normal equations, so that they stay positive definite


class Scales(NamedTuple):
    deformation: float  # of the broad modes; 1 is the simulations' usual size
    detail: float  # of the fine modes
    smooth_mm: float
    ripple_mm: float
    white_mm: float


# For each group's scale: its usual value, as how many observations that counts, and its ceiling.
# Left free, the smooth error would swallow any misfit; on simulations a firm prior does better even for poor scans.
_SCALE_PRIORS = np.array([[1.0, 3.0, 3.0], [1.0, 3.0, 4.0], [1.0, 12.0, 3.0], [0.3, 1.0, 3.0]])


class Effort(NamedTuple):
    """How many points and unknowns a fit uses, and for how long."""

    points: int
    modes: int
    smooth_shapes: int
    ripple_shapes: int
    least_iterations: int
    most_iterations: int
    wary_mm: float  # the first steps allow this much noise, for a point that seems an outlier may only be misplaced


GLANCE = Effort(72, 12, 6, 0, 4, 4, 4.0)
ROUGH = Effort(110, _BROAD_MODES, 10, 0, 4, 8, 2.0)
FULL = Effort(360, 80, 24, 56, 4, 12, 2.0)


@dataclass(frozen=True, eq=False)
class Guess:
    T_preop_scan: np.ndarray
    coefficients: np.ndarray
    scales: Scales


@dataclass(frozen=True, eq=False)
class Fit(Guess):
    log_evidence: float
    # Of a turn of the patch about its centroid and a shift, both in the pre-operative frame, then of the coefficients.
    covariance: np.ndarray
    feet: np.ndarray  # the vertex under each point
    inliers: np.ndarray  # the probability that each point is on the liver
    distances_mm: np.ndarray

    @property
    def residual_mm(self) -> float:
        """The RMS distance of the points from the liver, outliers apart."""
        return float(np.sqrt(self.inliers @ self.distances_mm**2 / (self.inliers.sum() + 1e-9)))


def unfitted(T_preop_scan: np.ndarray) -> Guess:
    return Guess(T_preop_scan, np.zeros(0), Scales(1.0, 1.0, 1.0, 0.5, 4.0))


def refine(model: Model, points: np.ndarray, starts: Sequence[Guess], effort: Effort) -> list[Fit]:
    """A fit from each start, to evenly ordered points."""
    points, modes = points[: effort.points], min(effort.modes, model.vertex_modes.shape[2])
    smooth = smooth_shapes(points, SMOOTH_ERROR, effort.smooth_shapes)
    ripple = smooth_shapes(points, RIPPLE, effort.ripple_shapes) if effort.ripple_shapes else np.empty((len(points), 0))
    broad = min(modes, _BROAD_MODES)
    groups = np.repeat([-1, 0, 1, 2, 3], [6, broad, modes - broad, smooth.shape[1], ripple.shape[1]])
    centre = points.mean(axis=0)
    centred, smooth, ripple = points - centre, smooth.astype(f32), ripple.astype(f32)
    T_scan_centred, T_centred_scan = rigid(np.eye(3), centre), rigid(np.eye(3), -centre)

    def fit(start: Guess) -> Fit:
        T, a, scales = start.T_preop_scan @ T_scan_centred, np.zeros(modes), np.array(start.scales)
        a[: len(start.coefficients)] = start.coefficients[:modes]
        details = _fit(model, centred, smooth, ripple, groups, T, a, scales, effort)
        return Fit(T @ T_centred_scan, a, Scales(*scales.tolist()), *details)

    return in_parallel(fit, starts)


@compiled
def _fit(
    model: Model,
    points: np.ndarray,
    smooth: np.ndarray,
    ripple: np.ndarray,
    groups: np.ndarray,
    T: np.ndarray,
    a: np.ndarray,
    scales: np.ndarray,
    effort: Effort,
) -> tuple[float, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """For centred points. Updates T, a and scales. The unknowns are: turn, shift, a, smooth error, ripple."""
    count, size = len(points), len(groups)
    state, precision = np.zeros(size), np.empty(size)
    shape_end, smooth_end = 6 + len(a), 6 + len(a) + smooth.shape[1]
    feet, facing = np.full(count, -1), np.zeros(3)
    placed, rows = np.empty((count, 3)), np.empty((count, size), f32)
    for k in range(len(a)):
        state[6 + k] = a[k]
    _place(points, T, np.zeros(count, f32), facing, placed)
    _update_facing(match(model, placed, a, facing, feet, True)[1], facing)
    settled = False
    for iteration in range(effort.most_iterations + 1):
        # The smooth error lies along the line of sight. Along the normals it would round off the liver's creases
        # and ridges, and so let any patch fit anywhere.
        errors, sight = smooth @ state[shape_end:smooth_end].astype(f32), facing.copy()
        _place(points, T, errors, sight, placed)
        distances, normals = match(model, placed, a, facing, feet, iteration % 4 == 0)
        _update_facing(normals, facing)
        residuals = distances.astype(f32)
        if ripple.size:
            residuals -= ripple @ state[smooth_end:].astype(f32)
        white = max(scales[4], effort.wary_mm * 0.7**iteration)
        densities = np.exp(-0.5 * (residuals / white) ** 2) / (2.5066 * white)
        weights, log_evidence = densities / (densities + OUTLIER_DENSITY), np.log(densities + OUTLIER_DENSITY).sum()
        factors, slants = (np.sqrt(weights) / white).astype(f32), (normals @ sight).astype(f32)
        residuals *= factors
        distances += slants * errors
        _shape_rows(model, placed, T, normals, feet, factors, len(a), rows)
        _scale_rows(smooth, -factors * slants, rows, shape_end)
        _scale_rows(ripple, -factors, rows, smooth_end)

        hessian, gradient = (rows.T @ rows).astype(np.float64), rows.T @ residuals
        for k in range(size):
            precision[k] = _POSE_PRECISION[k] if k < 6 else scales[groups[k]] ** -2
            hessian[k, k] += precision[k] + _ROUNDING * hessian[k, k]
            gradient[k] += precision[k] * state[k]
            log_evidence += (np.log(precision[k]) - precision[k] * state[k] ** 2) / 2
        root, log_determinant = _inverse_root(hessian)
        if settled or iteration == effort.most_iterations:
            break
        step = -(root.T @ (root @ gradient))
        settled = iteration + 1 >= effort.least_iterations and -(step @ gradient) < 0.3
        advance(T, step[3:6].astype(np.float64), step[:3].astype(np.float64), T)
        for k in range(6, size):
            state[k] += step[k]
        for k in range(len(a)):
            a[k] = state[6 + k]
        _update_scales(scales, groups, state, root, white * (residuals + rows @ step), weights.sum())

    log_evidence -= log_determinant / 2
    for group in range(4):
        ratio = _SCALE_PRIORS[group, 0] / scales[group]
        log_evidence += _SCALE_PRIORS[group, 1] * (np.log(ratio) + (1 - ratio**2) / 2)
    return log_evidence, (root.T @ root)[:shape_end, :shape_end].astype(np.float64), feet, weights, distances


@compiled
def _update_scales(
    scales: np.ndarray,
    groups: np.ndarray,
    state: np.ndarray,
    root: np.ndarray,
    misfits: np.ndarray,
    inliers: float,
) -> None:
    """A variance is its group's sum of squares, over how many of its unknowns the points have fixed."""
    fixed, squares, variances = np.zeros(4), np.zeros(4), np.zeros(len(state), f32)
    for j in range(len(state)):
        for k in range(j + 1):
            variances[k] += root[j, k] * root[j, k]
    for k in range(6, len(state)):
        fixed[groups[k]] += 1 - variances[k] / scales[groups[k]] ** 2
        squares[groups[k]] += state[k] ** 2
    for group in range(4):
        usual, weight, most = _SCALE_PRIORS[group]
        scales[group] = min(np.sqrt((squares[group] + weight * usual**2) / (fixed[group] + weight)), most)
    freedom = max(inliers - 6 - fixed.sum(), 0.0)
    scales[4] = max(np.sqrt((misfits @ misfits + 4) / (freedom + 4)), LEAST_WHITE_MM)


@helper
def _place(points: np.ndarray, T: np.ndarray, errors: np.ndarray, sight: np.ndarray, placed: np.ndarray) -> None:
    """Fills `placed` with the points in the pre-operative frame, less their errors."""
    for i in range(len(points)):
        for axis in range(3):
            x = T[axis, 0] * points[i, 0] + T[axis, 1] * points[i, 1] + T[axis, 2] * points[i, 2] + T[axis, 3]
            placed[i, axis] = x - errors[i] * sight[axis]


@compiled
def _update_facing(normals: np.ndarray, facing: np.ndarray) -> None:
    """The side from which the patch was seen: of length one, but short for a scan from all around."""
    facing[:] = 0.0
    for i in range(len(normals)):
        for axis in range(3):
            facing[axis] += normals[i, axis] / len(normals)
    facing /= max(np.sqrt(facing @ facing), 0.6)


@helper
def _shape_rows(
    model: Model,
    placed: np.ndarray,
    T: np.ndarray,
    normals: np.ndarray,
    feet: np.ndarray,
    factors: np.ndarray,
    mode_count: int,
    rows: np.ndarray,
) -> None:
    """How each point's distance, times its factor, changes with the turn, the shift and the modes."""
    for i in range(len(placed)):
        x, y, z = placed[i, 0] - T[0, 3], placed[i, 1] - T[1, 3], placed[i, 2] - T[2, 3]
        nx, ny, nz = f32(factors[i] * normals[i, 0]), f32(factors[i] * normals[i, 1]), f32(factors[i] * normals[i, 2])
        row, modes = rows[i], model.vertex_modes[feet[i]]
        row[0], row[1], row[2], row[3], row[4], row[5] = y * nz - z * ny, z * nx - x * nz, x * ny - y * nx, nx, ny, nz
        for k in range(mode_count):
            row[6 + k] = -(nx * modes[0, k] + ny * modes[1, k] + nz * modes[2, k])


@helper
def _scale_rows(shapes: np.ndarray, factors: np.ndarray, rows: np.ndarray, first_column: int) -> None:
    for i in range(len(shapes)):
        part = rows[i, first_column:]
        for k in range(shapes.shape[1]):
            part[k] = factors[i] * shapes[i, k]


@compiled
def _inverse_root(hessian: np.ndarray) -> tuple[np.ndarray, float]:
    """The lower-triangular W with W'W = inverse(hessian), and ln det hessian."""
    lower = np.linalg.cholesky(hessian).astype(f32)
    root = np.eye(len(lower), dtype=f32)
    _substitute(lower, root)
    return root, 2 * np.log(np.diag(lower).astype(np.float64)).sum()


@helper
def _substitute(lower: np.ndarray, root: np.ndarray) -> None:
    """Turns the identity in `root` into the inverse of `lower`."""
    for i in range(len(lower)):
        row = root[i]
        for k in range(i):
            factor, earlier = lower[i, k], root[k]
            for j in range(min((k | 15) + 1, len(row))):  # on into the zeros, to fill the last SIMD register
                row[j] -= factor * earlier[j]
        for j in range(i + 1):
            row[j] /= lower[i, i]
