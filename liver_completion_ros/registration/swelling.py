"""Tells a liver from a drape that clings to it.

Tissue keeps its volume when it deforms. A drape shows the liver's shape swollen by the gap between them, which the fit
can only mimic by moving and bending the liver. Near the fit, the points' heights above the undeformed liver are

    h = gap + pose + modes + smooth error + white noise,

all but the gap Gaussian, so the odds of a gap against none have a closed form for each choice of their scales.
"""

from itertools import product

import numpy as np
from scipy.linalg import cholesky
from scipy.special import logsumexp

from liver_completion_ros.geometry.transforms import apply, unit
from liver_completion_ros.registration.matching import Model
from liver_completion_ros.registration.noise import SMOOTH_ERROR, smooth_shapes
from liver_completion_ros.registration.refinement import Fit

_POINTS = 250
_GAPS_MM = np.array([0.0, 6.0, 8.0, 10.0, 13.0])
_DEFORMATIONS, _SMOOTH_MM, _WHITE_MM = (0.3, 1.0, 2.5), (0.3, 1.0, 2.5, 5.0), (0.4, 0.6, 0.9, 1.4)
# Smooth error as large as the simulated cameras' worst can mimic a gap, so a gap counts only if it does without that.
_MOST_SMOOTH_WITH_A_GAP_MM = 1.0
_POSE_SPREAD = np.repeat([50.0, 0.5], 3)  # mm and rad: all but flat
_OUTLIER_MM = 6.0


def log_odds_of_a_gap(model: Model, fit: Fit, patch: np.ndarray) -> float:
    """For the evenly ordered points that were fitted. Zero, even odds, for a scan that is too rough to tell."""
    near = np.flatnonzero(np.abs(fit.distances_mm[:_POINTS]) < _OUTLIER_MM)
    # With such a residual the cut takes off the error's own tails, and what is left would seem to be a precise scan.
    if len(near) < _POINTS / 4 or fit.residual_mm > _OUTLIER_MM / 2:
        return 0.0
    points, feet = apply(fit.T_preop_scan, patch[near]), fit.feet[near]
    normals = unit(model.normals[feet] + model.normal_modes[feet] @ fit.coefficients)
    heights = np.einsum("ij,ij->i", points - model.vertices[feet], normals)
    pose = np.hstack([normals, np.cross(points - points.mean(axis=0), normals)]) * _POSE_SPREAD
    modes = np.einsum("ij,ijk->ik", normals, model.vertex_modes[feet])
    shapes = [pose, modes, smooth_shapes(points, SMOOTH_ERROR, 30)]
    choices = np.array(list(product(_DEFORMATIONS, _SMOOTH_MM, _WHITE_MM)))
    log_evidences = _log_evidences(heights, shapes, np.insert(choices[:, :2], 0, 1, axis=1), choices[:, 2])
    log_evidences[choices[:, 1] > _MOST_SMOOTH_WITH_A_GAP_MM, 1:] = -np.inf
    without, *with_gaps = logsumexp(log_evidences, axis=0)
    return float(logsumexp(with_gaps) - np.log(len(with_gaps)) - without)


def _log_evidences(heights: np.ndarray, shapes: list[np.ndarray], scales: np.ndarray, whites: np.ndarray) -> np.ndarray:
    """For each row of the shapes' scales with its white noise, and each gap; up to a constant.

    With B the scaled shapes over the noise, the covariance is white^2 (I + BB'). Factorising the Gram matrix of
    [B, 1, heights], with I added to B's part, gives its determinant, and in the last corner what B leaves unexplained.
    """
    columns = np.column_stack([*shapes, np.ones(len(heights)), heights])
    factors = np.repeat(np.insert(scales, len(shapes), 1, axis=1), [*(each.shape[1] for each in shapes), 2], axis=1)
    gram, log_evidences = columns.T @ columns, []
    prior = np.diag(np.append(np.ones(len(gram) - 2), [1e-9, 1e-9]))
    for factor, white in zip(factors / whites[:, None], whites, strict=True):
        root = cholesky(gram * np.outer(factor, factor) + prior, lower=True, check_finite=False)
        misfits = (root[-1, -2] - _GAPS_MM * root[-2, -2]) ** 2 + root[-1, -1] ** 2
        log_evidences.append(-misfits / 2 - np.log(root.diagonal()[:-2]).sum() - len(heights) * np.log(white))
    return np.array(log_evidences)
