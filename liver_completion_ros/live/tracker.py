"""Follows one global registration from frame to frame, and judges each pose against its own frame."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial import KDTree
from scipy.special import expit

from liver_completion_ros.geometry.transforms import cross_matrices, invert, mean_distance, moved_about
from liver_completion_ros.live.change import Change, ChangeFitter
from liver_completion_ros.live.frames import Tick
from liver_completion_ros.live.recall import Recall
from liver_completion_ros.live.reference_surface import Liver, ReferenceSurface, Sight
from liver_completion_ros.live.settings import TrackingSettings
from liver_completion_ros.live.surface_map import Survey
from liver_completion_ros.registration.dents import Dent
from liver_completion_ros.registration.estimate import Estimate
from liver_completion_ros.registration.estimator import Fit, Hypothesis
from liver_completion_ros.registration.registrar import Registrar, Registration
from liver_completion_ros.registration.verdict import Reason, Verdict, refusal, too_wide

_PROBES, _AGE_GROUPS = 32, 4
_UNSEEN = Verdict(Reason.OUT_OF_VIEW, "the registered surface is not in view")


@dataclass(frozen=True, eq=False)
class Pose:
    """Where the liver is in one frame, in mm."""

    stamp_ns: int
    T_scan_preop: np.ndarray
    covariance: np.ndarray  # of liver_preop's origin and axes: x, y, z in mm, then rotations in rad
    targets_mm: np.ndarray  # the bundle's landmarks, deformed
    bounds_mm: np.ndarray
    estimate: Estimate
    probes: np.ndarray  # points that fill the liver, deformed
    figures: dict[str, float]


class Tracker:
    """`pose` is that of the last frame that was trusted."""

    def __init__(self, registrar: Registrar, found: Registration, tick: Tick, survey: Survey | None) -> None:
        """`found` is the registration of the `survey`, or else of the tick's frame."""
        assert found.estimate is not None
        self._registrar, self._own, self._registered = registrar, registrar.settings.tracking, found.estimate
        estimate, frame, self._has_camera = found.estimate, tick.frame, found.has_camera or survey is not None
        about = estimate.coefficients[: 3 + self._own.level.modes]
        self._last = Liver(Hypothesis(self._own.change, invert(estimate.T_scan_preop), about), estimate.dents)
        self._reference = ReferenceSurface(registrar.model, self._own, len(about))
        viewpoint = frame.viewpoint if found.has_camera else None
        sight = self._reference.start(self._last, found.liver_points, (survey or frame).points, viewpoint)
        self._fitter = ChangeFitter(registrar, self._reference, self._last, estimate.pivot, viewpoint)
        self.searched_share = float(self._reference.known.mean())
        self._offset_rms_mm = np.sqrt(np.sum(self._reference.offsets_mm[sight.seen] ** 2) / max(len(sight.seen), 1))
        self._recall, self._velocity = Recall.certain(6 + len(about)), np.zeros(6 + len(about))
        self._time_s, self._is_unbroken, self._misfits_mm = tick.time_s, True, list[float]()  # the first, and of late
        self._lag, self._fading, self._faded = np.zeros(len(estimate.covariance)), tuple[Dent, ...](), 0.0
        self._points = np.vstack([registrar.prior.probes[:_PROBES], registrar.bundle.anatomy.landmarks.points])
        self._modes = registrar.prior.modes_at(self._points)
        self.may_be_covered = False  # when the surface was last seen
        if survey:
            self._recall = self._recalled(survey, sight)
            estimate = replace(estimate, covariance=estimate.covariance + self._unseen(self._recall, 0 * about))
        self.pose = self._pose(frame.stamp_ns, estimate, sight, 0.0)

    def follow(self, tick: Tick, settings: TrackingSettings) -> Verdict | None:
        """Moves on to this frame, or says why that is not safe."""
        frame, drift, seconds, doubt = tick.frame, self._own.drift, tick.time_s - self._time_s, None
        blend = max(self._own.blend, 1 - self._own.most_blend_mm / (self._moves_mm(self._lag).max() + 1e-9))
        self._lag, self._faded = blend * self._lag, blend * self._faded
        recall = self._recall.loosened(self._drift(drift.fixed if tick.has_tf else drift.hand_held, seconds))
        viewpoint, last = frame.viewpoint if self._has_camera else None, self._last
        for wide in (False, True):
            step = self._own.momentum * self._velocity * min(seconds, 0.2) * (self._is_unbroken and not wide)
            T = moved_about(step, self._registered.pivot) @ last.fit.T_preop_scan
            expected = last._replace(
                fit=replace(last.fit, T_preop_scan=T, coefficients=last.fit.coefficients + step[6:])
            )
            change = self._fitter.follow(frame.points, viewpoint, expected, last, recall, wide)
            found = (
                (self._doubt(change, settings, tick, wide) or self._trust(change, tick, wide)) if change else _UNSEEN
            )
            if not found:
                return None
            doubt = doubt or found
            if found.code in (Reason.COVERED, Reason.WIDE_BOUND):
                break
        self._is_unbroken = self._time_s == tick.time_s
        return doubt

    def take_over_from(self, other: "Tracker") -> None:
        """Starts where that one is, and moves to its own estimate over the next frames."""
        self._lag, self.pose = self.pose.estimate.step_to(other.pose.estimate), other.pose
        self._velocity = other._velocity
        self._fading, self._faded = other.pose.estimate.dents, 1.0

    def agrees_with(self, other: "Tracker", times: float = 1.0) -> bool:
        """Within so many times their bounds: a poorer view of the liver cannot speak against a better one."""
        allowed_mm = np.hypot(self.pose.figures["mean_bound_mm"], other.pose.figures["mean_bound_mm"])
        return bool(mean_distance(self.pose.probes, other.pose.probes) <= times * allowed_mm)

    def is_bettered_by(self, other: "Tracker") -> bool:
        """Searches of one scene differ by a few mm, so a tracked pose gives way only for a reason."""
        gain, more = self._own.least_gain, other.searched_share / self.searched_share
        narrower = self.pose.figures["mean_bound_mm"] / other.pose.figures["mean_bound_mm"]
        return more > gain or narrower > 1.2 or (self._shape_has_changed and max(more, narrower) > 1 / 1.2)

    @property
    def is_stale(self) -> bool:
        return self._shape_has_changed or self._reference.known.mean() > self._own.least_gain * self.searched_share

    @property
    def _shape_has_changed(self) -> bool:
        first_mm, usual_mm = self._misfits_mm or (0.0, 0.0)
        fits_worse = usual_mm > np.hypot(1.3 * first_mm, self._own.least_misfit_mm)
        return bool(fits_worse or self._bent_mm(self._last.fit) > self._own.stale_mm)

    def _bent_mm(self, fit: Hypothesis) -> float:
        """The mean deformation since the registration."""
        return self._moves_mm(np.r_[np.zeros(6), fit.coefficients - self._fitter.registered.fit.coefficients]).mean()

    def _moves_mm(self, step: np.ndarray) -> np.ndarray:
        """How far a small step moves each probe."""
        turned = (self._points[:_PROBES] - self._registered.pivot) @ cross_matrices(step[:3]).T
        return np.linalg.norm(turned + step[3:6] + self._modes[:_PROBES, :, : len(step) - 6] @ step[6:], axis=1)

    def _doubt(self, change: Change, settings: TrackingSettings, tick: Tick, wide: bool) -> Verdict | None:
        """A fit that does not carry on from the last frame is a fresh claim, and needs more evidence."""
        own, sight = self._own, change.sight
        if sight.see_through_share > settings.max_see_through_share:
            through = f"the camera sees through {sight.see_through_share:.0%} of the model"
            return Verdict(Reason.MOVED, f"{through}: the liver has moved or left")
        if sight.unhidden_share < max(settings.min_visible_share, 0 if self._is_unbroken else own.least_visible_afresh):
            return Verdict(Reason.OUT_OF_VIEW, f"{1 - sight.unhidden_share:.0%} of the liver in view is hidden")
        # Offsets that came from the camera, not the tissue, may differ as much again in the next frame.
        most_mm, misfit_mm = np.hypot(settings.max_misfit_mm, self._offset_rms_mm), change.misfit_mm
        if (
            is_close_up := self._is_close_up(sight)
        ) and not tick.has_tf:  # Any part of a liver can be bent into a small view.
            if tick.time_s - self._time_s > own.longest_blind_s:
                return Verdict(
                    Reason.OUT_OF_VIEW, "too little of the liver is in view to find it again; back off, or sweep"
                )
            misfit_mm = max(misfit_mm, change.bent_mm)
        if self._misfits_mm and (not self._is_unbroken or (wide and is_close_up)):
            most_mm = min(most_mm, np.hypot(1.4 * self._misfits_mm[1], own.least_misfit_mm))
        if not misfit_mm <= most_mm:
            off = f"the surface is {misfit_mm:.1f} mm off its last shape"
            return Verdict(Reason.MOVED, f"{off}: it has moved, deformed or is covered")
        return None

    def _is_close_up(self, sight: Sight) -> bool:
        own, known = self._own, self._reference.known
        return len(sight.seen) < min(own.least_visible_afresh * known.sum(), own.wide_view_share * len(known))

    def _trust(self, change: Change, tick: Tick, wide: bool) -> Verdict | None:
        """Unless a cover explains it better than a deformation, or its bounds are too wide."""
        own, fit, measured, estimate = self._own, change.fit, Recall.of(change.fit), self._estimate(change.fit)
        covariance = self._unseen(
            change.recall.plus(measured), fit.linearised.precision[6 : len(measured.slope)] ** -0.5
        )
        covariance += self._registered.covariance + np.outer(self._lag, self._lag)
        self.may_be_covered = False
        # A surface that is exactly the registered one, moved, is the liver.
        if max(self._bent_mm(fit), change.misfit_mm) > own.rigid_mm and (rival := self._fitter.cover_margin(change)):
            cover, margin = rival
            step = estimate.step_to(self._estimate(cover))
            self.may_be_covered = margin > -own.temper and self._moves_mm(step).mean() > own.least_cover_mm
            if margin > own.close_odds * self._is_close_up(change.sight) and (cover.cover_mm or 0) > own.least_cover_mm:
                return refusal(Reason.COVERED)
            covariance += own.per_cover * expit(margin / own.temper) * np.outer(step, step)
        covariance[3:6, 3:6] += (own.per_misfit * change.misfit_mm) ** 2 * np.eye(3)

        seconds = max(tick.time_s - self._time_s, 1e-3)
        self._recall = change.recall.plus(measured, min(seconds / own.drift.shared_s, 1))
        self._velocity = self._fitter._step(self._last.fit, fit) / seconds * (self._is_unbroken or not wide)
        first_mm, usual_mm = self._misfits_mm or (change.misfit_mm, change.misfit_mm)
        self._misfits_mm = [first_mm, usual_mm + 0.3 * (change.misfit_mm - usual_mm)]
        self._last, self._time_s, self._is_unbroken = change.liver, tick.time_s, True

        shares = [(dent, self._faded) for dent in self._fading] + [(dent, 1 - self._faded) for dent in change.dents]
        dents = (dent._replace(depths_mm=share * dent.depths_mm) for dent, share in shares)
        dents = tuple(dent for dent in dents if np.abs(dent.depths_mm).sum() > 0.2)
        estimate = replace(estimate.stepped(self._lag), covariance=covariance, dents=dents)
        pose = self._pose(tick.frame.stamp_ns, estimate, change.sight, change.misfit_mm)
        bounds_mm = pose.figures["mean_bound_mm"], pose.bounds_mm.max(initial=0)
        if doubt := too_wide(self._registrar.calibration, bounds_mm, self._registrar.options.max_error_bound_mm):
            return doubt
        self.pose = pose
        if self._has_camera and not self.may_be_covered:
            self._reference.extend(tick.frame.points, tick.frame.viewpoint, change.liver)
        return None

    def _recalled(self, survey: Survey, sight: Sight) -> Recall:
        """As if the map's parts had been seen when they were, the oldest first."""
        ages_s, about = survey.ages_s[KDTree(survey.points).query(sight.points)[1]], self._last.fit.coefficients
        groups = np.array_split(np.argsort(-ages_s), _AGE_GROUPS)
        recall, times_s = self._recall, [*(float(np.median(ages_s[group])) for group in groups), 0.0]
        for group, seconds in zip(groups, -np.diff(times_s), strict=True):
            if len(group) >= self._own.least_sites:
                part = self._reference.look(
                    survey.points, None, self._last, self._own.gate_mm, np.sort(sight.seen[group])
                )
                recall = recall.plus(Recall.of(self._fitter.fit(part, self._last, about)))
            recall = recall.loosened(self._drift(self._own.drift.fixed, seconds))
        return recall._replace(slope=0 * recall.slope)

    def _drift(self, pose: tuple[float, float], seconds: float) -> np.ndarray:
        shape = np.full(len(self._last.fit.coefficients), self._own.drift.shape)
        return np.concatenate([np.repeat(pose, 3), shape]) * np.sqrt(max(seconds, 0))

    def _unseen(self, recall: Recall, sizes: np.ndarray) -> np.ndarray:
        """The covariance of a change that the frames would have missed, given the `sizes` of those that they found."""
        sizes = np.maximum(sizes, self._own.drift.most_shape * (np.arange(len(sizes)) >= 3) + 1e-4)
        precision = np.diag(np.concatenate([np.repeat([1.0, 100.0], 3), sizes]) ** -2.0)
        signs, covariance = np.where(np.arange(len(precision)) < 6, -1, 1), np.zeros_like(self._registered.covariance)
        own = np.linalg.inv(recall.information / self._own.uncertainty**2 + precision)
        covariance[: len(own), : len(own)] = own * np.outer(signs, signs)  # The liver moves against the scan.
        return covariance

    def _estimate(self, fit: Fit) -> Estimate:
        whole = self._registered
        coefficients = np.concatenate([fit.coefficients, whole.coefficients[len(fit.coefficients) :]])
        return replace(whole, T_scan_preop=invert(fit.T_preop_scan), coefficients=coefficients)

    def _pose(self, stamp_ns: int, estimate: Estimate, sight: Sight, misfit_mm: float) -> Pose:
        registrar, known = self._registrar, self._reference.known
        estimate = replace(estimate, covariance=registrar.calibration.tracking_scale**2 * estimate.covariance)
        (probes, targets), bounds = (np.split(each, [_PROBES]) for each in estimate.place(self._points, self._modes))
        figures = {"mean_bound_mm": float(bounds[0].mean()), "seen_share": float(known.mean())}
        figures |= {
            "visible_share": len(sight.seen) / max(int(known.sum()), 1),
            "see_through_share": sight.see_through_share,
        }
        figures |= {"misfit_mm": misfit_mm, "noise_mm": float(sight.noise_mm)}
        return Pose(
            stamp_ns, estimate.T_scan_preop, estimate.pose_covariance, targets, bounds[1], estimate, probes, figures
        )
