"""From every pose that a scan may have to the few that are worth a full fit."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, compress
from typing import NamedTuple

import numpy as np
from scipy.special import log_expit

from liver_completion_ros.geometry.clouds import condense, distinct
from liver_completion_ros.geometry.distance_field import DistanceField
from liver_completion_ros.geometry.range_image import View
from liver_completion_ros.geometry.threads import one_blas_thread, together
from liver_completion_ros.geometry.transforms import apply, invert, rigid, unit
from liver_completion_ros.registration.correspondences import Model
from liver_completion_ros.registration.dents import Dent, pressed
from liver_completion_ros.registration.estimator import Estimator, Fit, Hypothesis
from liver_completion_ros.registration.observations import Observations
from liver_completion_ros.registration.prior import Prior
from liver_completion_ros.registration.probing import landmark_support
from liver_completion_ros.registration.search.sweep import Sweep
from liver_completion_ros.registration.settings import Level, Settings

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

    def is_beaten(self, kind: list[Fit], level: Level) -> bool:
        return kind is not self.near and self.margin(kind) > level.plain


class Swept(NamedTuple):
    """Coarse fits, and the estimator that made them."""

    estimator: Estimator
    fits: list[Fit]


class Hypotheses:
    def __init__(
        self, prior: Prior, model: Model, field: DistanceField, anterior: np.ndarray, settings: Settings
    ) -> None:
        self._prior, self._model, self._anterior, self._settings = prior, model, anterior, settings
        self._sweep, self._hub_modes = Sweep(model, field, anterior), model.vertex_modes[model.hubs]

    def estimator(self, observations: Observations, level: Level) -> Estimator:
        return Estimator(self._model, self._settings, observations, level)

    def sweep(self, observations: Observations) -> Swept:
        """From every place, scale and hand."""
        search, liver = self._settings.search, self._settings.explanations.liver
        points, middle = observations.points, self._prior.interior.mean(axis=0)

        def as_it_is() -> list[Hypothesis]:
            return [Hypothesis(liver, T) for T in self._sweep(points, search.starts)]

        def mirrored() -> list[Hypothesis]:
            poses = self._sweep(apply(_MIRROR, points), search.other_starts, _FRONT_SHARE)
            return [Hypothesis(liver, T @ _MIRROR) for T in poses]

        def scaled(scale: float) -> list[Hypothesis]:
            poses, size = self._sweep(points / scale, search.other_starts, _FRONT_SHARE), np.array([scale - 1])
            return [Hypothesis(liver, rigid(T[:3, :3], middle + scale * (T[:3, 3] - middle)), size) for T in poses]

        starts = together(as_it_is, mirrored, *(partial(scaled, scale) for scale in search.other_scales))
        coarse = self.estimator(observations, self._settings.levels.coarse)
        return Swept(coarse, self._fitted(coarse, list(chain(*starts))))

    def search(self, swept: Swept, proposals: Sequence[np.ndarray]) -> list[Fit]:
        """Rough fits, the best first: from each `T_preop_scan` proposed, and from the best of the sweep."""
        level, liver = self._settings.levels.middle, self._settings.explanations.liver
        proposed = self._fitted(swept.estimator, [Hypothesis(liver, T) for T in proposals]) if proposals else []
        contenders = self._contenders(self.kinds(_ranked(proposed + swept.fits)), level)
        return _ranked(self._fitted(self.estimator(swept.estimator.observations, level), contenders))

    def decide(self, estimator: Estimator, rough: list[Fit]) -> Kinds:
        """The contenders' fits at this estimator's level. A kind that is plainly behind only keeps its distance."""
        before, level = self.kinds(rough), estimator.level
        beaten = [kind if before.is_beaten(kind, level) else [] for kind in before]
        open_kinds = Kinds(*([] if out else kind for kind, out in zip(before, beaten, strict=True)))
        after = self.kinds(_ranked(self._fitted(estimator, self._contenders(open_kinds, level))))
        for kind, out in zip(after, beaten, strict=True):
            if out:
                behind = self._settings.search.lead_growth * before.margin(out)
                kind[:] = _ranked([*kind, replace(out[0], log_evidence=after.near[0].log_evidence - behind)])
        return after

    def kinds(self, fits: list[Fit]) -> Kinds:
        same_hand = np.array([fit.is_mirrored == fits[0].is_mirrored for fit in fits])
        placements = self._placements(fits)
        is_near = np.linalg.norm(placements - placements[0], axis=2).mean(axis=1) <= self._settings.search.distant_mm
        near, distant = (list(compress(fits, same_hand & each)) for each in (is_near, ~is_near))
        return Kinds(near, distant, list(compress(fits, ~same_hand)))

    def _contenders(self, kinds: Kinds, level: Level) -> list[Fit]:
        """The best of each kind stays in however far behind it is, since the verdict needs to know how far."""
        kept, counts = [], (level.near, level.distant, max(level.distant // 3, 1))
        for kind, count, apart_mm in zip(kinds, counts, (4, 10, 10), strict=True):
            if close := [fit for fit in kind if not fit.log_evidence < kind[0].log_evidence - level.behind]:
                count = -(-count // 3) if kinds.is_beaten(kind, level) else count
                kept += [close[index] for index in distinct(self._placements(close), apart_mm, count)]
        return kept

    def weigh(self, points: np.ndarray, poses: np.ndarray) -> np.ndarray:
        """The log evidence of a rough fit to the points from each `T_preop_scan`."""
        settings, level = self._settings, self._settings.levels.middle
        estimator = self.estimator(Observations(condense(points, level.points)), level)
        starts = [Hypothesis(settings.explanations.liver, T) for T in poses]
        with one_blas_thread(), suppress(np.linalg.LinAlgError):
            return np.array([fit.log_evidence for fit in self._fitted(estimator, starts)])
        return np.zeros(len(poses))

    def _fitted(self, estimator: Estimator, starts: Sequence[Hypothesis]) -> list[Fit]:
        fits = estimator.fit_all(starts)
        pairs = zip(fits, self._log_priors(fits, estimator), strict=True)
        return [replace(fit, log_evidence=fit.log_evidence + float(log_prior)) for fit, log_prior in pairs]

    def see_through_shares(
        self, view: View | None, fits: list[Fit], places: int | None, dents: Sequence[Dent] = ()
    ) -> np.ndarray:
        """Judged at so many `places` of the surface, or at all of the model's hubs."""
        if view is None:
            return np.zeros(len(fits))
        hubs = self._model.hubs[:places]
        poses, moved = _bent(fits, self._model.vertices[hubs], self._hub_modes[:places])
        moved = pressed(moved.reshape(-1, 3), dents).reshape(moved.shape) - poses[:, None, :3, 3]
        return view.see_through_share(moved @ poses[:, :3, :3], self._model.normals[hubs] @ poses[:, :3, :3])

    def _log_priors(self, fits: list[Fit], estimator: Estimator) -> np.ndarray:
        """Cameras see the front of a liver, from outside it, and not through it. Other fits are only unlikely."""
        seen, inliers = estimator.observations, np.array([fit.inliers for fit in fits])
        facing = np.einsum("kn,kni->ki", inliers, self._model.normals[np.array([fit.vertices for fit in fits])])
        facing /= inliers.sum(axis=1, keepdims=True) + 1e-9
        cosines = [facing @ self._anterior]
        if seen.view:
            ways = np.array([fit.T_preop_scan[:3, :3] for fit in fits]) @ unit(seen.view.viewpoint - estimator.centre)
            cosines.append((ways * facing).sum(axis=1))
        allowed, cost = self._settings.search.see_through
        through = np.maximum(self.see_through_shares(seen.view, fits, 200) - allowed, 0)
        upright = np.maximum(log_expit(12 * (np.array(cosines) + 0.15)), -8.0).sum(axis=0)
        return upright - cost * through + [self.support(fit, seen, self._settings.probing.fit_error_mm) for fit in fits]

    def support(self, fit: Fit, observations: Observations, deviation_mm: float) -> float:
        """What measured landmarks add to the log evidence of a fit that places them this well."""
        if (probe := observations.probe) is None:
            return 0.0
        placed = apply(invert(fit.T_preop_scan), self._prior.warp(fit.coefficients).move(probe.landmarks))
        return landmark_support(placed, probe, deviation_mm, self._settings.probing)

    def _placements(self, fits: list[Fit]) -> np.ndarray:
        """Where each fit puts the probes, in the scan: (fits, probes, 3)."""
        poses, moved = _bent(fits, self._prior.probes, self._prior.probe_modes)
        return (moved - poses[:, None, :3, 3]) @ poses[:, :3, :3]


def _ranked(fits: list[Fit]) -> list[Fit]:
    return sorted(fits, key=lambda fit: -fit.log_evidence)


def _bent(fits: list[Fit], points: np.ndarray, modes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each fit's `T_preop_scan`, and the points as it deforms them."""
    poses, coefficients = np.array([f.T_preop_scan for f in fits]), np.array([f.coefficients for f in fits], "f4")
    return poses, points + np.tensordot(coefficients, modes[..., : coefficients.shape[1]], (1, 2))
