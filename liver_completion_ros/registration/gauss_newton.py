"""The estimator's compiled loop.

The unknowns come in groups that each have a scale. Gauss-Newton finds the unknowns; between its steps the scales move
to where the evidence is greatest (MacKay, 1992), under the grade of camera that suits them best. Laplace's
approximation then gives the evidence and the covariance.
"""

from typing import NamedTuple

import numpy as np

from liver_completion_ros.geometry.compiled import compiled, f32, inlined
from liver_completion_ros.registration.correspondences import Model, match
from liver_completion_ros.registration.least_squares import inverse_root, normal_matrix, scaled, variances_of
from liver_completion_ros.registration.observations import RAY_SAMPLES_MM, Rays
from liver_completion_ros.registration.search.icp import advance
from liver_completion_ros.registration.settings import Level, Noise

SMOOTH, NOISE = 5, 12  # the smooth error's group; and the number of groups, whose scales the noise's follows
_POSE_PRECISION = np.array([4.0, 4.0, 4.0, 1 / 50**2, 1 / 50**2, 1 / 50**2])  # all but flat: 0.5 rad and 50 mm
_SCOUTS = 32  # the points that tell at first which side the scan faces


class Anchor(NamedTuple):
    """An earlier or outside opinion that draws the fit to it. It counts neither as evidence nor for the covariance."""

    T_preop_scan: np.ndarray
    precision: np.ndarray  # of the pose, and maybe of the first coefficients; empty for no anchor
    slope: np.ndarray = np.zeros(6)  # of its cost, at that pose with no deformation


class Data(NamedTuple):
    """About the points' centroid. The rows of the fields are the points, and then the rays."""

    samples: np.ndarray  # the points, and then each ray's samples
    sights: np.ndarray  # from each point to the camera; none if that is unknown
    rays: Rays
    fields: np.ndarray


class Priors(NamedTuple):
    groups: np.ndarray  # of each unknown
    means: np.ndarray
    usual: np.ndarray  # (grades, groups): each group's scale
    weights: np.ndarray  # (groups,): as how many observations that counts
    tails: np.ndarray  # (groups,): Student's degrees of freedom
    log_odds: np.ndarray  # (grades,)
    most: np.ndarray  # (groups,): the largest scale, as a multiple of the usual


class Unknowns(NamedTuple):
    T: np.ndarray  # from the data's frame into the pre-operative one
    state: np.ndarray
    scales: np.ndarray


class Linearised(NamedTuple):
    """A fit's least-squares problem. The Jacobian's rows and the residuals are multiplied by the factors."""

    root: np.ndarray  # W, with W'W the covariance
    rows: np.ndarray
    factors: np.ndarray
    residuals: np.ndarray
    gradient: np.ndarray
    precision: np.ndarray  # of each unknown's prior
    vertices: np.ndarray  # the one under each row
    inliers: np.ndarray  # the probability that each point is on the liver
    distances_mm: np.ndarray  # of each point from it

    def gains(self, shapes: np.ndarray, mean: float, deviation: float) -> np.ndarray:
        """What each column would add to the log evidence, as one more field whose size has this Gaussian prior."""
        shapes = shapes * self.factors[:, None]
        absorbed = self.root @ (self.rows.T @ shapes)
        precision = (shapes**2).sum(axis=0) - (absorbed**2).sum(axis=0) + deviation**-2
        pull = self.residuals @ shapes - (self.root @ self.gradient) @ absorbed + mean / deviation**2
        return (pull**2 / precision - (mean / deviation) ** 2 - np.log(precision * deviation**2)) / 2


@compiled
def gauss_newton(
    model: Model, data: Data, prior: Priors, anchor: Anchor, noise: Noise, level: Level, linear: bool, start: Unknowns
) -> tuple[float, Unknowns, Linearised]:
    """The greatest evidence that it meets, and all that goes with it. It changes `start`."""
    T, state, scales = start
    size, (count, field_count) = len(state), data.fields.shape
    shape_end, points = size - field_count, count - len(data.rays.places)
    smooth = 1 + (prior.groups == SMOOTH).sum()  # with the bias
    vertices, facing, grade = np.full(len(data.samples), -1), np.zeros(3), len(prior.usual) // 2
    jacobian, precision, variances = np.empty((count, size), f32), np.empty(size), np.zeros(size)
    placed = _placed(data.samples[: min(points, _SCOUTS)], T, np.zeros(0, f32), np.zeros((0, 3)))
    facing = _facing(match(model, placed, state[6:shape_end], facing, np.full(len(placed), -1), True)[1])
    settled, is_warm, most, stride = False, (state[shape_end:][:smooth] != 0).any(), 0.0, 1.0
    for iteration in range(level.most_iterations + 1):
        if iteration == 0 or not linear:
            # The smooth error lies along the line of sight. Along the normals it would round off the liver's creases
            # and ridges, and so let any patch fit anywhere.
            sizes = state[shape_end:].astype(f32)
            sizes[smooth:] = 0
            errors = data.fields @ sizes
            # With no camera known, it is taken to face the scan.
            sights = _turned(data.sights, T) if len(data.sights) else np.zeros((points, 3)) + facing
            placed = _placed(data.samples, T, errors, sights)
            distances, normals = match(model, placed, state[6:shape_end], facing, vertices, iteration % 4 == 0)
            facing = _facing(normals[:points])
            chosen = _nearest_samples(data.rays, T, points, distances, normals)
            plain = distances[chosen].astype(f32) + errors - data.fields @ state[shape_end:].astype(f32)
            _fill_jacobian(model, chosen, placed, normals, vertices, sights, T, data.fields, smooth, jacobian)
        noise_mm = scales[NOISE] if is_warm else max(scales[NOISE], level.wary_mm * 0.7**iteration)
        factors, inliers, log_evidence = weigh(plain, noise_mm, data.rays, noise)
        rows, residuals = scaled(jacobian, factors), plain * factors

        log_evidence += _log_prior(prior, state, scales, variances, precision)
        hessian, gradient = normal_matrix(rows, precision), rows.T @ residuals + precision * (state - prior.means)
        is_last = settled or iteration == level.most_iterations
        if len(anchor.precision) and not is_last:
            _add_anchor(anchor, T, state, hessian, gradient)
        root, log_determinant = inverse_root(hessian)
        log_evidence += prior.log_odds[grade] - log_determinant / 2
        for group in range(NOISE):
            log_evidence += _log_scale_prior(scales[group], prior.usual[grade, group], prior.weights[group])
        if iteration <= 1 or log_evidence > most or len(anchor.precision):
            measured = distances[:points] + errors[:points] * (normals[:points] * sights).sum(axis=1)
            under, known = vertices[chosen], precision.copy()
            at = Linearised(root, rows, factors, residuals, gradient, known, under, inliers[:points], measured)
            most, best = log_evidence, Unknowns(T.copy(), state.copy(), scales.copy())
        if is_last:
            break
        # Points swap their vertices at each step, so that full steps may circle or overshoot.
        stride = stride * 0.5 if log_evidence < most else min(1.2 * stride, 1.0)
        step = -(root.T @ (root @ gradient.astype(f32)))
        settled = iteration + 1 >= level.least_iterations and -(step * gradient).sum() * stride < 0.3
        reach = np.sqrt((step[:3] ** 2).sum() + (step[3:6] ** 2).sum() / 80**2)  # in radians
        step *= f32(min(stride, 0.25 / (reach + 1e-9)))
        advance(T, step[3:6].astype(np.float64), step[:3].astype(np.float64), T)
        for k in range(6, size):
            state[k] += step[k]
        variances = variances_of(root)
        grade, fixed = _update_scales(prior, state, variances, precision, scales)
        plain = plain + jacobian @ step
        misfits = noise_mm * (factors * plain)[:points]
        freedom = max(inliers[:points].sum() - (6 + fixed) * points / (points + data.rays.grazes.sum()), 0.0)
        scales[NOISE] = max(np.sqrt((misfits @ misfits + 4) / (freedom + 4)), noise.least_mm)
    return most, best, at


@compiled
def weigh(residuals: np.ndarray, noise_mm: float, rays: Rays, noise: Noise) -> tuple[np.ndarray, np.ndarray, float]:
    """Each residual's factor in least squares and its chance of being an inlier, and the log density of all.

    The noise has Student's distribution. The last residuals are the rays'.
    """
    factors, inliers, log_density = np.empty(len(residuals), f32), np.empty(len(residuals)), 0.0
    for i in range(len(residuals)):
        ray = i - len(residuals) + len(rays.places)
        sigma = noise_mm if ray < 0 else np.hypot(rays.noise_mm[ray], noise_mm)
        is_free = ray >= 0 and not rays.grazes[ray]
        is_clear, excess = is_free and residuals[i] > 0, 1 + (residuals[i] / sigma) ** 2 / noise.tails
        peak = (1 - 0.25 / noise.tails) / (2.5066 * sigma)
        density = peak if is_clear else peak * np.exp(-(noise.tails + 1) / 2 * np.log(excess))
        inliers[i] = density / (density + noise.outlier_density)
        factors[i] = 0.0 if is_clear else np.sqrt(inliers[i] * (1 + 1 / noise.tails) / excess) / sigma
        log_density += np.log((density + noise.outlier_density) / (peak + noise.outlier_density if is_free else 1.0))
    return factors, inliers, log_density


@inlined
def _log_prior(
    prior: Priors, state: np.ndarray, scales: np.ndarray, variances: np.ndarray, precision: np.ndarray
) -> float:
    """Student's distribution is a Gaussian of uncertain precision. This sets that, and gives the variational bound."""
    log_density = 0.0
    for k in range(len(state)):
        away = state[k] - prior.means[k]
        if k < 6:
            precision[k] = _POSE_PRECISION[k]
        else:
            tails, variance = prior.tails[prior.groups[k]], scales[prior.groups[k]] ** 2
            spread = (away**2 + variances[k]) / variance if variances[k] else max(away**2 / variance, 1.0)
            share = (tails + 1) / (tails + spread)
            precision[k] = share / variance
            log_density += tails / 2 * (np.log(share) + 1 - share)
        log_density += (np.log(precision[k]) - precision[k] * away**2) / 2
    return log_density


@compiled
def _add_anchor(anchor: Anchor, T: np.ndarray, state: np.ndarray, hessian: np.ndarray, gradient: np.ndarray) -> None:
    turn, away = _turned(np.ascontiguousarray(anchor.T_preop_scan[:3, :3]), T), state[: len(anchor.slope)].copy()
    for axis in range(3):
        j, k = (axis + 1) % 3, (axis + 2) % 3
        away[axis], away[3 + axis] = (turn[j, k] - turn[k, j]) / 2, T[axis, 3] - anchor.T_preop_scan[axis, 3]
    hessian[: len(away), : len(away)] += anchor.precision
    gradient[: len(away)] += anchor.precision @ away + anchor.slope


@compiled
def _update_scales(
    prior: Priors, state: np.ndarray, variances: np.ndarray, precision: np.ndarray, scales: np.ndarray
) -> tuple[int, float]:
    """A variance is its group's sum of squares, over how many of its unknowns the observations have fixed."""
    fixed, squares = np.zeros(NOISE), np.zeros(NOISE)
    for k in range(6, len(state)):
        group = prior.groups[k]
        fixed[group] += max(1 - variances[k] * precision[k], 0.0)
        squares[group] += (state[k] - prior.means[k]) ** 2 * precision[k] * scales[group] ** 2
    best, most, chosen = 0, -1e30, scales[:NOISE].copy()
    for grade in range(len(prior.usual)):
        own = np.sqrt((squares + prior.weights * prior.usual[grade] ** 2) / (fixed + prior.weights))
        own = np.minimum(own, prior.most * prior.usual[grade])
        log_evidence = prior.log_odds[grade]
        for k in range(6, len(state)):  # each unknown's evidence under another prior, as if it alone changed
            other = precision[k] * (scales[prior.groups[k]] / own[prior.groups[k]]) ** 2
            total = other + max(1 / variances[k] - precision[k], 0.0)
            log_evidence += (np.log(other / total) + ((state[k] - prior.means[k]) / variances[k]) ** 2 / total) / 2
        for group in range(NOISE):
            log_evidence += _log_scale_prior(own[group], prior.usual[grade, group], prior.weights[group])
        if log_evidence > most:
            best, most, chosen = grade, log_evidence, own
    for group in range(NOISE):
        scales[group] = chosen[group]
    return best, fixed.sum()


@inlined
def _log_scale_prior(scale: float, usual: float, weight: float) -> float:
    return weight * (np.log(usual / scale) + (1 - (usual / scale) ** 2) / 2)


@compiled
def _turned(vectors: np.ndarray, T: np.ndarray) -> np.ndarray:
    return vectors @ np.ascontiguousarray(T[:3, :3].T)


@compiled
def _placed(samples: np.ndarray, T: np.ndarray, errors: np.ndarray, sights: np.ndarray) -> np.ndarray:
    """Moved by `T`, and the first ones back along their sights."""
    placed = _turned(samples, T)
    for i in range(len(placed)):
        for axis in range(3):
            placed[i, axis] += T[axis, 3] - (errors[i] * sights[i, axis] if i < len(sights) else 0.0)
    return placed


@compiled
def _facing(normals: np.ndarray) -> np.ndarray:
    """The side from which the scan was seen: of length one, but short for a scan from all around."""
    mean = np.full(len(normals), 1 / len(normals)) @ normals
    return mean / max(np.sqrt(mean @ mean), 0.6)


@compiled
def _nearest_samples(rays: Rays, T: np.ndarray, points: int, distances: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """The sample that gives each residual. A ray's is its least clear one, which only a move across the ray changes."""
    chosen, each = np.arange(points + len(rays.places)), len(RAY_SAMPLES_MM)
    for ray in range(len(rays.places)):
        first = points + ray * each
        i = chosen[points + ray] = first + np.argmin(distances[first : first + each])
        way = (T[:3, :3] * rays.directions[ray]).sum(axis=1)
        normals[i] -= way * (normals[i] * way).sum()
    return chosen


@inlined
def _fill_jacobian(
    model: Model,
    chosen: np.ndarray,
    placed: np.ndarray,
    normals: np.ndarray,
    vertices: np.ndarray,
    sights: np.ndarray,
    T: np.ndarray,
    fields: np.ndarray,
    smooth: int,
    rows: np.ndarray,
) -> None:
    """How each residual changes with each unknown. The first `smooth` fields lie along the sights."""
    shape_end = rows.shape[1] - fields.shape[1]
    for at in range(len(chosen)):
        i, row = chosen[at], rows[at]
        x, y, z = placed[i, 0] - T[0, 3], placed[i, 1] - T[1, 3], placed[i, 2] - T[2, 3]
        nx, ny, nz = f32(normals[i, 0]), f32(normals[i, 1]), f32(normals[i, 2])
        modes = model.vertex_modes[vertices[i]]
        row[0], row[1], row[2], row[3], row[4], row[5] = y * nz - z * ny, z * nx - x * nz, x * ny - y * nx, nx, ny, nz
        for k in range(shape_end - 6):
            row[np.uint64(6 + k)] = -(nx * modes[0, k] + ny * modes[1, k] + nz * modes[2, k])
        slant = f32(nx * sights[at, 0] + ny * sights[at, 1] + nz * sights[at, 2] if at < len(sights) else 0)
        part = row[shape_end:]
        for k in range(fields.shape[1]):
            part[k] = -(slant if k < smooth else f32(1)) * fields[at, k]
