"""The null model: that a scan shows no liver, only some smooth surface.

A liver is smooth, so it fits a sphere or a drape closely too. What counts is whether it predicts the scan better than
a quadric (any plane, sphere, cylinder or saddle) with random undulations does.
"""

import numpy as np
from scipy.linalg import eigh

from liver_completion_ros.registration.error_model import Fields
from liver_completion_ros.registration.gauss_newton import inverse_root, weigh
from liver_completion_ros.registration.observations import Observations, Rays
from liver_completion_ros.registration.settings import Noise, Settings


def null_log_evidence(observations: Observations, settings: Settings) -> float:
    """On the scale of a `Fit`'s."""
    points, own = observations.points, settings.null_model
    shapes = Fields(points, len(points)).smooth(own.spectrum, 80)
    if observations.dent:
        shapes = np.hstack([shapes, 2 * observations.dent.shapes(points)], dtype=np.float32)
    quadrics = 100 * np.array(_quadric_distances((points - points.mean(axis=0)) / 100), np.float32)
    best = max(_explain(distances, shapes, settings.noise) for distances in quadrics)
    return best - own.quadric_cost - own.outline_cost * int(observations.rays.grazes.sum())


def _quadric_distances(points: np.ndarray) -> list[np.ndarray]:
    """Signed distances, to first order, from the best height field of second degree and from the best quadric."""
    x, y, z = (points @ np.linalg.eigh(points.T @ points)[1][:, ::-1]).T
    o, one = np.zeros_like(x), np.ones_like(x)
    terms = np.column_stack([x, y, x * x, x * y, y * y, z, x * z, y * z, z * z])
    slopes = np.array(
        [[one, o, 2 * x, y, o, o, z, o, o], [o, one, o, x, 2 * y, o, o, z, o], [o, o, o, o, o, one, x, y, 2 * z]]
    ).transpose(2, 0, 1)
    found = []
    for used in (6, 9):
        weights = one
        for _ in range(4):  # Taubin's fit, with outliers weighted down
            centred = terms[:, :used] - np.average(terms[:, :used], axis=0, weights=weights)
            flat = (slopes[..., :used] * np.sqrt(weights)[:, None, None]).reshape(-1, used)
            quadric = eigh(centred.T * weights @ centred, flat.T @ flat + 1e-9 * np.eye(used))[1][:, 0]
            distances = centred @ quadric / (np.linalg.norm(slopes[..., :used] @ quadric, axis=1) + 1e-9)
            weights = 1 / (1 + (distances / (3 * np.median(np.abs(distances)) + 1e-4)) ** 2)
        found.append(distances)
    return found


def _explain(distances: np.ndarray, shapes: np.ndarray, noise: Noise) -> float:
    """The evidence for distances = undulation + noise or outlier, found as the estimator finds its own."""
    noise_mm = undulation_mm = 2 * float(np.median(np.abs(distances))) + 1
    residuals, identity = distances, np.eye(shapes.shape[1])
    for _ in range(9):
        factors, inliers, _ = weigh(residuals, noise_mm, Rays(), noise)
        rows = shapes * factors[:, None]
        root, log_determinant = inverse_root(rows.T @ rows * (1 + 4e-6 * identity) + identity / undulation_mm**2)
        sizes = root.T @ (root @ (rows.T @ (factors * distances)))
        residuals = distances - shapes @ sizes
        occam = log_determinant / 2 + len(sizes) * np.log(undulation_mm) + sizes @ sizes / (2 * undulation_mm**2)
        log_evidence = weigh(residuals, noise_mm, Rays(), noise)[2] - occam
        fixed, misfits = len(sizes) - (root**2).sum() / undulation_mm**2, noise_mm * factors * residuals
        freedom = max(inliers.sum() - fixed - 9, 0)
        noise_mm = max(float(np.sqrt((misfits @ misfits + 4) / (freedom + 4))), noise.least_mm)
        undulation_mm = float(np.sqrt((sizes @ sizes + 0.3) / (fixed + 1)))
    return float(log_evidence)
