"""Probe points as further observations of an estimate's unknowns.

They are independent of the camera, so its posterior is their prior. A landmark gives three residuals, and a point on a
surface gives one. Each point is tested against what the camera and all the others predict for it.
"""

from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from liver_completion_ros.geometry.clouds import spread_evenly
from liver_completion_ros.geometry.transforms import apply, fit_rigid, unit
from liver_completion_ros.patient.probe import Probe
from liver_completion_ros.registration.estimate import Estimate
from liver_completion_ros.registration.local_error import LocalError
from liver_completion_ros.registration.settings import Probing

_MOST_SEEDS = 3


class Probed(NamedTuple):
    estimate: Estimate
    residuals_mm: np.ndarray  # from each point to its landmark or its surface, as the estimate places them
    is_used: np.ndarray  # If not, it disagrees with the rest and has been left out.
    log_evidence: float


class ProbeRow(NamedTuple):
    """What the user is told of one point."""

    name: str
    residual_mm: float | None = None  # until it has been fitted
    used: bool | None = None


def probe_rows(probe: Probe, probed: Probed | None) -> list[ProbeRow]:
    fitted = zip(probe.names, probed.residuals_mm.tolist(), probed.is_used.tolist(), strict=False) if probed else ()
    rows = [ProbeRow(*each) for each in fitted]
    return rows + [ProbeRow(name) for name in probe.names[len(rows) :]]


class _Rows(NamedTuple):
    points: np.ndarray  # the one that each row belongs to
    ways: np.ndarray
    residuals: np.ndarray
    jacobian: np.ndarray
    left_out: np.ndarray  # the variance of the local error that the unknowns do not hold


def fitted_points(probe: Probe, own: Probing) -> np.ndarray:
    on_surfaces, landmarks = np.flatnonzero(~probe.is_landmark), np.flatnonzero(probe.is_landmark)
    spread = on_surfaces[spread_evenly(probe.points[on_surfaces], own.most_points)]
    return np.append(landmarks[: own.most_points // 3], spread)


def observe(before: Estimate, probe: Probe, own: Probing) -> Probed:
    """`before`, which has seen no probe point, given these. Of many points on surfaces, only some are fitted."""
    chosen = fitted_points(probe, own)
    some, start = probe[chosen], _with_local_error(before, probe[chosen], own)
    estimate, step, used = start, np.zeros(len(start.covariance)), np.ones(len(some), bool)
    for wary_mm in own.wary_mm:  # A point on a surface may at first be nearest to the wrong part of it.
        rows, noise_mm = _rows(estimate, some), np.hypot(some.noise_mm, wary_mm * ~some.is_landmark)
        spread, misses = rows.jacobian @ start.covariance, rows.residuals + rows.jacobian @ step
        shared = (own.shared * some.noise_mm[rows.points] * ~some.is_landmark[rows.points])[:, None] * rows.ways
        predicted = spread @ rows.jacobian.T + shared @ shared.T + np.diag(noise_mm[rows.points] ** 2 + rows.left_out)
        precision, used, log_evidence = _without_outliers(predicted, misses, rows.points, own)
        step = spread.T @ (precision @ misses)
        estimate = _stepped(start, step)
    estimate = replace(estimate, covariance=start.covariance - spread.T @ precision @ spread)

    rows = _rows(estimate, probe)
    residuals_mm = np.sqrt(np.bincount(rows.points, rows.residuals**2))
    is_used = residuals_mm < np.sqrt(own.outlier_chi2[0]) * np.hypot(probe.noise_mm, 1.0)
    is_used[chosen] = used
    return Probed(estimate, residuals_mm, is_used, log_evidence)


def landmark_seeds(probe: Probe) -> list[np.ndarray]:
    """Each `T_preop_scan` that three landmarks give, the one that most agree with first. Any of them may be wrong."""
    preop, measured = probe.landmarks, probe.points[probe.is_landmark]
    if len(preop) < 3:
        return []
    triples = map(np.array, combinations(spread_evenly(preop, 8), 3))
    seeds = [fit_rigid(measured[each], preop[each]) for each in (np.arange(len(preop)), *triples)]
    return sorted(seeds, key=lambda T: np.minimum(((apply(T, measured) - preop) ** 2).sum(axis=1), 400).sum())[
        :_MOST_SEEDS
    ]


def landmark_support(placed: np.ndarray, probe: Probe, deviation_mm: float, own: Probing) -> float:
    """The log density of the measured landmarks, given where a fit places them, over that of points anywhere."""
    variances = probe.noise_mm[probe.is_landmark] ** 2 + deviation_mm**2
    squared = ((placed - probe.points[probe.is_landmark]) ** 2).sum(axis=1)
    near = np.exp(-squared / (2 * variances)) / (2 * np.pi * variances) ** 1.5
    return float(np.log(own.wrong_share + (1 - own.wrong_share) * near * own.anywhere_mm**3).sum())


def _with_local_error(estimate: Estimate, probe: Probe, own: Probing) -> Estimate:
    """Most of the model's error, which the bounds carry as a shift, becomes a field that the points can measure."""
    places = probe.nearest(estimate.origins(probe.points))[0]
    deviation_mm, size = np.sqrt(own.local_share) * estimate.model_error_mm, len(estimate.covariance)
    local = LocalError.around(places[spread_evenly(places, own.centres)], deviation_mm, own.local_length_mm)
    covariance = np.eye(size + local.centres.size)
    covariance[:size, :size] = estimate.covariance
    covariance[3:6, 3:6] -= deviation_mm**2 * np.eye(3)
    return replace(estimate, covariance=covariance, local=local)


def _stepped(start: Estimate, step: np.ndarray) -> Estimate:
    assert start.local is not None
    own, local = np.split(step, [6 + len(start.coefficients)])
    return replace(start.stepped(own), bumps=(start.local.bump(local),))


def _rows(estimate: Estimate, probe: Probe) -> _Rows:
    """In the liver's own frame, as the unknowns are."""
    places, normals = probe.nearest(estimate.origins(probe.points))
    misses = (probe.points - estimate.move(places)) @ estimate.T_scan_preop[:3, :3]
    # Beyond a surface's edge, such as a vessel's end, its tangent plane is no longer the surface.
    is_beside = np.linalg.norm(np.cross(misses, normals), axis=1) > 2 + np.abs((misses * normals).sum(axis=1))
    normals[is_beside] = unit(misses[is_beside])
    points = np.repeat(np.arange(len(probe)), np.where(probe.is_landmark, 3, 1))
    ways = normals[points]
    ways[probe.is_landmark[points]] = np.tile(np.eye(3), (len(probe.landmarks), 1))
    jacobian, left_out = estimate.jacobian(places, estimate.prior.modes_at(places))
    along = np.einsum("ri,rik->rk", ways, jacobian[points])
    return _Rows(points, ways, (ways * misses[points]).sum(axis=1), along, left_out[points])


def _without_outliers(
    predicted: np.ndarray, misses: np.ndarray, points: np.ndarray, own: Probing
) -> tuple[np.ndarray, np.ndarray, float]:
    """The misses' precision, which is zero for each point that is left out; which are not; and the log evidence."""
    precision, blocks = np.linalg.inv(predicted), np.split(np.arange(len(points)), np.flatnonzero(np.diff(points)) + 1)
    is_landmark, used = np.array([len(block) == 3 for block in blocks]), np.ones(len(blocks), bool)
    firsts, limits = np.array([block[0] for block in blocks]), np.array(own.outlier_chi2)[is_landmark.astype(int)]
    log_evidence = 0.0
    while used.any():
        pulls = precision @ misses  # Over its own block of the precision, a point's is its miss given all the others.
        chi2 = used * pulls[firsts] ** 2 / np.maximum(precision[firsts, firsts], 1e-12)
        for point in np.flatnonzero(used & is_landmark):
            block = blocks[point]
            chi2[point] = pulls[block] @ np.linalg.solve(precision[np.ix_(block, block)], pulls[block])
        if chi2[worst := np.argmax(chi2 / limits)] <= limits[worst]:
            break
        block, used[worst] = blocks[worst], False
        precision = precision - precision[:, block] @ np.linalg.solve(precision[np.ix_(block, block)], precision[block])
        log_evidence += np.log(own.wrong_share) - len(block) * np.log(own.anywhere_mm / np.sqrt(2 * np.pi))
    kept = used[points]
    log_evidence -= (misses @ precision @ misses + np.linalg.slogdet(predicted[np.ix_(kept, kept)])[1]) / 2
    return precision * np.outer(kept, kept), used, float(log_evidence)
