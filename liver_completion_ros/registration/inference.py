"""From guesses at the pose to one estimate, and the figures by which it is judged."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from statistics import median_low

import numpy as np
from scipy.spatial import KDTree
from scipy.special import log_expit, softmax

from liver_completion_ros.geometry.distance_field import DistanceField
from liver_completion_ros.geometry.transforms import apply, invert, mean_distance, unit
from liver_completion_ros.geometry.warp import volume_ratios
from liver_completion_ros.registration.anything import fit_any_surface
from liver_completion_ros.registration.estimate import Estimate
from liver_completion_ros.registration.matching import build_model
from liver_completion_ros.registration.prior import Prior
from liver_completion_ros.registration.refinement import (
    FULL,
    GLANCE,
    ROUGH,
    Effort,
    Fit,
    Guess,
    Scales,
    refine,
    unfitted,
)
from liver_completion_ros.registration.rivals import Sweep, distinct
from liver_completion_ros.registration.swelling import log_odds_of_a_gap

FIT_POINTS = FULL.points
DISTANT_MM = 20.0  # two answers this far apart, on average over the volume, are rivals
_TEMPER = 3.0  # the evidence counts points as independent, and so overstates its case
_LEAST_VOLUME_RATIO = 0.2
_MODEL_ERROR_MM = 0.8  # along each axis: what no number of points can average away


@dataclass(frozen=True)
class Evidence:
    """What the measured points say of the best fit. Logarithms are natural."""

    visible_share: float  # of the liver's surface
    inlier_share: float
    over_any_surface: float  # the log odds against a smooth surface that is no liver
    over_rival: float  # the log odds against the best distant pose
    noise_mm: float  # of all three kinds together
    deformation: float  # in units of the simulations' usual size
    raw_bound_mm: float  # the mean over the volume, before calibration
    relief_mm: float  # how far the scan is from a plane, sphere, cylinder or saddle
    disagreement_mm: float  # with the network's pose, over the volume; `DISTANT_MM` if it gave none
    over_bare_liver: float  # the log odds of a drape that clings to the liver


class Inference:
    effort = FULL
    network_covariance = np.diag(np.repeat([0.05, 2.5], 3) ** 2)  # of its pose at the patch: rad and mm

    def __init__(self, prior: Prior, field: DistanceField, anterior: np.ndarray) -> None:
        self._prior, self._anterior = prior, anterior
        self._model = build_model(prior, field)
        self._sweep = Sweep(self._model, field)
        self._in_tissue = prior.grid.differentiation(np.vstack([prior.interior, prior.surface.vertices[::2]]))

    def rival_guesses(self, points: np.ndarray) -> list[Guess]:
        return [unfitted(T) for T in self._sweep(points, 40)]

    def fit(self, patches: list[np.ndarray], guesses: list[Guess], viewpoint: np.ndarray | None) -> list[list[Fit]]:
        """For each of a scan's draws, its fits, the best first.

        On the first draw every guess gets a glance, and ever fewer get ever more effort. Which points were drawn
        moves the fit to a rough scan by millimetres, so the best and its rival are fitted to the other draws too.
        """

        def ranked_fits(points: np.ndarray, starts: Sequence[Guess], effort: Effort) -> list[Fit]:
            return self._ranked(refine(self._model, points, starts, effort), points, viewpoint)

        points, *redraws = patches
        fits = ranked_fits(points, guesses, GLANCE)
        fits = ranked_fits(points, self._contenders(fits, near=4, distant=14, margin=60.0), ROUGH)
        fits = ranked_fits(points, self._contenders(fits, near=3, distant=3, margin=12.0), self.effort)
        # Only their poses carry over, so that one draw's accident of shape does not.
        finalists = [unfitted(fit.T_preop_scan) for fit in (fits[0], *self._near_and_distant(fits, fits[0])[1][:1])]
        afresh = self.effort._replace(least_iterations=8, most_iterations=16, wary_mm=GLANCE.wary_mm)
        return [fits, *(ranked_fits(each, finalists, afresh) for each in redraws)]

    def conclude(
        self, patches: list[np.ndarray], draws: list[list[Fit]], T_preop_scan_network: np.ndarray | None
    ) -> tuple[Estimate, Evidence]:
        """The mean of the fits near the best, and the figures that judge it, as medians over the draws."""
        best, any_surface = draws[0][0], fit_any_surface(patches[0])
        groups = [self._near_and_distant(fits, best) for fits in draws]
        estimate = self._mean([(patch, near) for patch, (near, _) in zip(patches, groups, strict=True) if near])
        disagreement_mm = DISTANT_MM
        if T_preop_scan_network is not None:
            T_preop_preop = T_preop_scan_network @ estimate.T_scan_preop
            disagreement_mm = mean_distance(apply(T_preop_preop, self._prior.probes), self._prior.probes)
            estimate = _nudged(estimate, invert(T_preop_scan_network), self.network_covariance)
        estimate = self._unfolded(estimate)

        scales = Scales(*np.median([near[0].scales for near, _ in groups if near], axis=0).tolist())
        margins = [_log_odds(near, distant) for near, distant in groups]
        inliers, hubs = best.inliers > 0.5, self._model.vertices[self._model.hubs]
        reach_mm = 0.6 * np.sqrt(self._prior.surface.area_mm2 / len(hubs))
        gaps_mm = KDTree(self._model.vertices[best.feet[inliers]]).query(hubs, distance_upper_bound=reach_mm)[0]
        return estimate, Evidence(
            visible_share=float(np.mean(gaps_mm < reach_mm)),
            inlier_share=float(inliers.mean()),
            over_any_surface=best.log_evidence - any_surface.log_evidence,
            over_rival=median_low(margins),
            noise_mm=float(np.linalg.norm([scales.smooth_mm, scales.ripple_mm, scales.white_mm])),
            deformation=scales.deformation,
            raw_bound_mm=float(estimate.error_bound_mm(self._prior.probes).mean()),
            relief_mm=any_surface.relief_mm,
            disagreement_mm=disagreement_mm,
            over_bare_liver=log_odds_of_a_gap(self._model, best, patches[0]),
        )

    def _contenders(self, fits: list[Fit], near: int, distant: int, margin: float) -> list[Fit]:
        """So many distinct fits near the best, and so many far from it; none over `margin` behind its kind's best."""
        kept = []
        for kind, count, apart_mm in zip(self._near_and_distant(fits, fits[0]), (near, distant), (4, 10), strict=True):
            if close := [fit for fit in kind if not fit.log_evidence < kind[0].log_evidence - margin]:
                kept += [close[index] for index in distinct(self._placements(close), apart_mm, count)]
        return kept

    def _near_and_distant(self, fits: list[Fit], best: Fit) -> tuple[list[Fit], list[Fit]]:
        is_near = np.linalg.norm(self._placements(fits) - self._placements([best]), axis=2).mean(axis=1) <= DISTANT_MM
        return list(compress(fits, is_near)), list(compress(fits, ~is_near))

    def _mean(self, draws: list[tuple[np.ndarray, list[Fit]]]) -> Estimate:
        """Draws count alike, and a draw's fits by their probability. The covariance spans the first draw's."""
        best, means, spreads = self._estimate(draws[0][1][0], draws[0][0]), [], []
        for points, fits in draws:
            weights = softmax([fit.log_evidence / _TEMPER for fit in fits])
            steps = np.array([best.step_to(self._estimate(fit, points)) for fit in fits])
            means.append(weights @ steps)
            spreads.append((steps - means[-1]).T * weights @ (steps - means[-1]))
        covariance = best.covariance + spreads[0]
        covariance[3:6, 3:6] += _MODEL_ERROR_MM**2 * np.eye(3)
        return replace(best.stepped(np.mean(means, axis=0)), covariance=covariance)

    def _unfolded(self, estimate: Estimate) -> Estimate:
        """With its deformation eased until it nowhere crushes or folds tissue; the bounds grow to match."""
        eased, easing = estimate, np.linspace(0.97, 0.7, len(estimate.coefficients))  # fine modes fold first
        while volume_ratios(self._in_tissue @ eased.warp.displacements).min() < _LEAST_VOLUME_RATIO:
            eased = replace(eased, coefficients=eased.coefficients * easing)
        return estimate.exchanged_for(eased)

    def _ranked(self, fits: list[Fit], points: np.ndarray, viewpoint: np.ndarray | None) -> list[Fit]:
        weighed = [replace(f, log_evidence=f.log_evidence + self._log_prior(f, points, viewpoint)) for f in fits]
        return sorted(weighed, key=lambda fit: -fit.log_evidence)

    def _log_prior(self, fit: Fit, points: np.ndarray, viewpoint: np.ndarray | None) -> float:
        """Cameras see the front of a liver, and from outside it. Other fits are unlikely, but not ruled out."""
        facing = fit.inliers @ self._model.normals[fit.feet] / (fit.inliers.sum() + 1e-9)
        log_prior = max(float(log_expit(12 * (facing @ self._anterior + 0.15))), -8.0)
        if viewpoint is not None:
            towards_camera = fit.T_preop_scan[:3, :3] @ unit(viewpoint - points.mean(axis=0))
            log_prior += max(float(log_expit(12 * (facing @ towards_camera + 0.15))), -8.0)
        return log_prior

    def _placements(self, fits: list[Fit]) -> np.ndarray:
        """Where each fit puts the probes, in the scan: (fits, probes, 3)."""
        poses, coefficients = np.array([f.T_preop_scan for f in fits]), np.array([f.coefficients for f in fits], "f4")
        moves = np.tensordot(coefficients, self._prior.probe_modes[..., : coefficients.shape[1]], (1, 2))
        return (self._prior.probes + moves - poses[:, None, :3, 3]) @ poses[:, :3, :3]

    def _estimate(self, fit: Fit, points: np.ndarray) -> Estimate:
        sign = np.where(np.arange(len(fit.covariance)) < 6, -1.0, 1.0)  # the liver moves against the patch
        return Estimate(
            self._prior,
            invert(fit.T_preop_scan),
            fit.coefficients,
            fit.covariance * np.outer(sign, sign),
            apply(fit.T_preop_scan, points.mean(axis=0)),
            fit.residual_mm,
        )


def _log_odds(near: list[Fit], distant: list[Fit]) -> float:
    """Of the best near fit against the best distant one. With none of a kind, the odds are overwhelming."""
    if near and distant:
        return near[0].log_evidence - distant[0].log_evidence
    return 1000.0 if near else -1000.0


def _nudged(estimate: Estimate, T_scan_preop_network: np.ndarray, covariance: np.ndarray) -> Estimate:
    """A Kalman step towards the network's pose, which knows from a patch's outline what its shape leaves open.

    The points hold the estimate wherever they can, a network that disagrees counts for less, and no bound narrows.
    """
    surprise, own = estimate.step_to(estimate.at(T_scan_preop_network))[:6], estimate.covariance[:6, :6]
    disagreement = surprise @ np.linalg.solve(2 * own + covariance, surprise) / 12  # chi2(6) is under 12 at 94%
    trusted = own + covariance * max(disagreement, 1) ** 2
    return estimate.stepped(estimate.covariance[:, :6] @ np.linalg.solve(trusted, surprise))
