"""The null model: that a scan shows no liver, only some smooth surface.

A liver is smooth, so it fits a sphere or a drape closely too. What counts is whether it predicts the scan better than
a quadric (any plane, sphere, cylinder or saddle) with random undulations does.
"""

import numpy as np
from scipy.linalg import eigh

from liver_completion_ros.geometry.clouds import local_planes
from liver_completion_ros.geometry.compiled import compiled, f32
from liver_completion_ros.geometry.transforms import unit
from liver_completion_ros.registration.error_model import Fields
from liver_completion_ros.registration.gauss_newton import weigh
from liver_completion_ros.registration.least_squares import inverse_root, normal_matrix, scaled, variances_of
from liver_completion_ros.registration.observations import Observations, Rays
from liver_completion_ros.registration.settings import Noise, Settings

_NEIGHBOURS, _LEAST_COSINE = 12, 0.5


def null_log_evidence(observations: Observations, settings: Settings) -> float:
    """On the scale of a `Fit`'s."""
    points, own = observations.points, settings.null_model
    fields, centre = Fields(points, len(points)), points.mean(axis=0)
    shapes = fields.smooth(own.spectrum, 80)
    if observations.dent:
        shapes = np.hstack([shapes, 2 * observations.dent.shapes(points)], dtype=np.float32)
    normals, best = local_planes(points, _NEIGHBOURS)[0], -np.inf
    for distances, ways in _quadrics((points - centre) / 100, (fields.blurred - centre) / 100):
        # Where the scan slopes against the quadric, only this share of its noise shows in the distances.
        shown = np.maximum(np.abs((normals * ways).sum(axis=1)), _LEAST_COSINE)
        spread_mm = 200 * float(np.median(np.abs(distances))) + 1
        log_evidence = _explain((100 * distances).astype(f32), spread_mm, shapes, Rays(), settings.noise)
        best = max(best, log_evidence + np.log(shown).sum())
    return best - own.quadric_cost - own.outline_cost * int(observations.rays.grazes.sum())


def _quadrics(points: np.ndarray, blurred: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Signed distances, to first order, and normals: of the best height field of second degree, and the best quadric.

    Slopes are taken at the blurred points. At the raw ones, a plane taken twice would halve every distance.
    """
    axes = np.linalg.eigh(points.T @ points)[1][:, ::-1]
    x, y, z = (points @ axes).T
    terms = np.column_stack([x, y, x * x, x * y, y * y, z, x * z, y * z, z * z])
    (x, y, z), o, one = (blurred @ axes).T, np.zeros_like(x), np.ones_like(x)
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
        found.append((distances, unit(slopes[..., :used] @ quadric) @ axes.T))
    return found


@compiled
def _explain(distances: np.ndarray, spread_mm: float, shapes: np.ndarray, no_rays: Rays, noise: Noise) -> float:
    """The evidence for distances = undulation + noise or outlier, found as the estimator finds its own."""
    noise_mm = undulation_mm = spread_mm
    residuals, count = distances, shapes.shape[1]
    for _ in range(9):
        factors, inliers, _ = weigh(residuals, noise_mm, no_rays, noise)
        rows = scaled(shapes, factors)
        root, log_determinant = inverse_root(normal_matrix(rows, np.full(count, undulation_mm**-2)))
        sizes = root.T @ (root @ (rows.T @ (factors * distances)))
        residuals = distances - shapes @ sizes
        occam = log_determinant / 2 + count * np.log(undulation_mm) + sizes @ sizes / (2 * undulation_mm**2)
        log_evidence = weigh(residuals, noise_mm, no_rays, noise)[2] - occam
        fixed, misfits = count - variances_of(root).sum() / undulation_mm**2, factors * residuals
        freedom = max(inliers.sum() - fixed - 9, 0.0)
        noise_mm = max(np.sqrt((noise_mm**2 * (misfits @ misfits) + 4) / (freedom + 4)), noise.least_mm)
        undulation_mm = np.sqrt((sizes @ sizes + 0.3) / (fixed + 1))
    return log_evidence
