"""Moves the network's completion onto the measured points, for `liver/mesh` and the paper's pipeline.

The network reads a hundred points and answers in one pass. The estimator fits what that leaves, to more of them.
"""

import numpy as np
from scipy.spatial import KDTree

from liver_completion_ros.geometry.clouds import Completion, condense
from liver_completion_ros.geometry.distance_field import DistanceField
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.transforms import apply, fit_rigid
from liver_completion_ros.registration.correspondences import Model
from liver_completion_ros.registration.estimator import Estimator, Hypothesis
from liver_completion_ros.registration.hypotheses import network_anchor
from liver_completion_ros.registration.observations import Observations
from liver_completion_ros.registration.prior import Prior
from liver_completion_ros.registration.settings import Settings

_AGREEING_SHARE, _AGREEING_MM = 0.8, 5.0


def fit_completion(
    completion: Completion, measured: np.ndarray, field: DistanceField, prior: Prior, model: Model, settings: Settings
) -> Completion:
    """The completion must have points."""
    T_preop_scan, completed = fit_rigid(completion.points, completion.preop_points), KDTree(completion.points)
    bends = completion.preop_points - apply(T_preop_scan, completion.points)

    def unbent(points: np.ndarray) -> np.ndarray:
        gaps_mm, nearest = completed.query(points, range(1, min(len(bends), 4) + 1))
        weights = 1 / (gaps_mm + 1)
        return apply(T_preop_scan, points) + np.einsum("nk,nki->ni", weights, bends[nearest]) / weights.sum(1)[:, None]

    measured, levels = condense(measured, settings.levels.fine.points), settings.levels
    seen = Observations(unbent(measured))
    fit = Estimator(model, settings, seen, levels.middle).fit(Hypothesis(settings.explanations.liver, np.eye(4)))
    fit = Estimator(model, settings, seen, levels.fine).fit(fit, network_anchor(fit, np.eye(4), prior, settings))
    estimate = fit.as_estimate(prior)

    def moved(points: np.ndarray) -> np.ndarray:
        origins = unbent(points)  # The occupancy's threshold puts them a little outside the liver.
        on_surface = origins - field(origins)[:, None] * field.gradient(origins)
        return points + (estimate.move(on_surface) - origins) @ T_preop_scan[:3, :3]

    mesh = completion.mesh and completion.mesh.with_vertices(moved(completion.mesh.vertices))
    return Completion(moved(completion.points), completion.preop_points, mesh)


def agrees(mesh: Surface, measured: np.ndarray) -> bool:
    """Whether a fine mesh lies on the measured points."""
    return bool(np.mean(KDTree(mesh.vertices).query(condense(measured, 300))[0] < _AGREEING_MM) >= _AGREEING_SHARE)
