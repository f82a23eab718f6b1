"""From every pose that a scan may have to the few that are worth a full fit."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np
from scipy.special import log_expit

from liver_completion_ros.geometry.clouds import condense
from liver_completion_ros.geometry.distance_field import DistanceField
from liver_completion_ros.geometry.range_image import View
from liver_completion_ros.geometry.transforms import apply, invert, rigid, unit
from liver_completion_ros.registration.correspondences import Model
from liver_completion_ros.registration.dents import Dent, pressed
from liver_completion_ros.registration.estimator import Estimator, Fit, Hypothesis
from liver_completion_ros.registration.observations import Observations
from liver_completion_ros.registration.prior import Prior
from liver_completion_ros.registration.probing import landmark_support
from liver_completion_ros.registration.search.sweep import Sweep, distinct
from liver_completion_ros.registration.settings import Level, Settings
from liver_completion_ros.registration.threads import one_blas_thread

_MIRROR = np.diag([-1.0, 1.0, 1.0, 1.0])
_FRONT_SHARE = 0.4
_UNRIVALLED = 80.0  # the margin over a kind of pose of which no fit is left


class Kinds(NamedTuple):
    """Ranked fits, by how they lie to the best."""

    near: list[Fit]
    distant: list[Fit]
    other_hand: list[Fit]

    def margin(self, over: list[Fit]) -> float:
        return self.near[0].log_evidence - over[0].log_evidence if over else _UNRIVALLED


class Hypotheses:
    def __init__(
        self, prior: Prior, model: Model, field: DistanceField, anterior: np.ndarray, settings: Settings
    ) -> None:
        self._prior, self._model, self._anterior, self._settings = prior, model, anterior, settings
        self._sweep = Sweep(model, field, anterior)

    def search(self, observations: Observations, proposals: Sequence[np.ndarray]) -> list[Fit]:
        """Rough fits, the best first: from each `T_preop_scan` proposed, and from every other place, scale and hand."""
        search, liver, points = self._settings.search, self._settings.explanations.liver, observations.points
        mirrored = self._sweep(apply(_MIRROR, points), search.other_starts, _FRONT_SHARE) @ _MIRROR
        starts = [Hypothesis(liver, T) for T in (*proposals, *self._sweep(points, search.starts), *mirrored)]
        middle = self._prior.interior.mean(axis=0)
        for scale in search.other_scales:
            for T in self._sweep(points / scale, search.other_starts, _FRONT_SHARE):
                T_scaled = rigid(T[:3, :3], middle + scale * (T[:3, 3] - middle))
                starts.append(Hypothesis(liver, T_scaled, np.array([scale - 1])))
        coarse, finer = (Estimator(self._model, self._settings, observations, at) for at in self._settings.levels[:2])
        return self.refit(finer, self._ranked(coarse, starts))

    def refit(self, estimator: Estimator, fits: list[Fit]) -> list[Fit]:
        """The contenders among `fits`, at this estimator's level."""
        return self._ranked(estimator, self._contenders(fits, estimator.level))

    def kinds(self, fits: list[Fit]) -> Kinds:
        same_hand = np.array([fit.is_mirrored == fits[0].is_mirrored for fit in fits])
        placements = self._placements(fits)
        is_near = np.linalg.norm(placements - placements[0], axis=2).mean(axis=1) <= self._settings.search.distant_mm
        near, distant = (list(compress(fits, same_hand & each)) for each in (is_near, ~is_near))
        return Kinds(near, distant, list(compress(fits, ~same_hand)))

    def _contenders(self, fits: list[Fit], level: Level) -> list[Fit]:
        """The best of each kind stays in however far behind it is, since the verdict needs to know how far."""
        kept, counts = [], (level.near, level.distant, max(level.distant // 3, 1))
        for kind, count, apart_mm in zip(self.kinds(fits), counts, (4, 10, 10), strict=True):
            if close := [fit for fit in kind if not fit.log_evidence < kind[0].log_evidence - level.behind]:
                kept += [close[index] for index in distinct(self._placements(close), apart_mm, count)]
        return kept

    def weigh(self, points: np.ndarray, poses: np.ndarray) -> np.ndarray:
        """The log evidence of a rough fit to the points from each `T_preop_scan`."""
        settings, level = self._settings, self._settings.levels.middle
        estimator = Estimator(self._model, settings, Observations(condense(points, level.points)), level)
        starts = [Hypothesis(settings.explanations.liver, T) for T in poses]
        with one_blas_thread(), suppress(np.linalg.LinAlgError):
            return np.array([fit.log_evidence for fit in self._fitted(estimator, starts)])
        return np.zeros(len(poses))

    def _ranked(self, estimator: Estimator, starts: Sequence[Hypothesis]) -> list[Fit]:
        return sorted(self._fitted(estimator, starts), key=lambda fit: -fit.log_evidence)

    def _fitted(self, estimator: Estimator, starts: Sequence[Hypothesis]) -> list[Fit]:
        fits = estimator.fit_all(starts)
        return [replace(fit, log_evidence=fit.log_evidence + self._log_prior(fit, estimator)) for fit in fits]

    def see_through_share(self, view: View | None, fit: Fit, places: int, dents: Sequence[Dent] = ()) -> float:
        if view is None:
            return 0.0
        hubs, T, count = self._model.hubs[:places], fit.T_preop_scan, len(fit.coefficients)
        moved = self._model.vertices[hubs] + self._model.vertex_modes[hubs, :, :count] @ fit.coefficients
        moved = pressed(moved, dents)
        return view.see_through_share((moved - T[:3, 3]) @ T[:3, :3], self._model.normals[hubs] @ T[:3, :3])

    def _log_prior(self, fit: Fit, estimator: Estimator) -> float:
        """Cameras see the front of a liver, from outside it, and not through it. Other fits are only unlikely."""
        facing, ways = fit.inliers @ self._model.normals[fit.vertices] / (fit.inliers.sum() + 1e-9), [self._anterior]
        if view := estimator.observations.view:
            ways.append(fit.T_preop_scan[:3, :3] @ unit(view.viewpoint - estimator.centre))
        allowed, cost = self._settings.search.see_through
        through = max(self.see_through_share(view, fit, 200) - allowed, 0)
        upright = float(np.maximum(log_expit(12 * (np.array(ways) @ facing + 0.15)), -8.0).sum())
        return upright - cost * through + self.support(fit, estimator.observations, self._settings.probing.fit_error_mm)

    def support(self, fit: Fit, observations: Observations, deviation_mm: float) -> float:
        """What measured landmarks add to the log evidence of a fit that places them this well."""
        if (probe := observations.probe) is None:
            return 0.0
        placed = apply(invert(fit.T_preop_scan), self._prior.warp(fit.coefficients).move(probe.landmarks))
        return landmark_support(placed, probe, deviation_mm, self._settings.probing)

    def _placements(self, fits: list[Fit]) -> np.ndarray:
        """Where each fit puts the probes, in the scan: (fits, probes, 3)."""
        poses, coefficients = np.array([f.T_preop_scan for f in fits]), np.array([f.coefficients for f in fits], "f4")
        moves = np.tensordot(coefficients, self._prior.probe_modes[..., : coefficients.shape[1]], (1, 2))
        return (self._prior.probes + moves - poses[:, None, :3, 3]) @ poses[:, :3, :3]
