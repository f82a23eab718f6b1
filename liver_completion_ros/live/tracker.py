"""Follows one global registration from frame to frame, and judges each pose against its own frame."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit

from liver_completion_ros.geometry.transforms import mean_distance
from liver_completion_ros.live.frames import Frame
from liver_completion_ros.live.reference_surface import Change, ReferenceSurface
from liver_completion_ros.live.settings import TrackingSettings
from liver_completion_ros.registration.estimate import Estimate
from liver_completion_ros.registration.registrar import Registrar
from liver_completion_ros.registration.verdict import Reason, Verdict, refusal, too_wide

_PROBES = 32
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

    def __init__(self, registrar: Registrar, estimate: Estimate, liver: np.ndarray, has_camera: bool, frame: Frame):
        self._registrar, self._own, self._registered = registrar, registrar.settings.tracking, estimate
        self.reference = ReferenceSurface(registrar, estimate, liver, has_camera, frame)
        self.pose = self._pose(frame, estimate, visible_share=1.0, see_through_share=0.0, misfit_mm=0.0, noise_mm=0.0)
        self._last, self._lag, self._is_unbroken = self.reference.registered, np.zeros(len(estimate.covariance)), True
        self.may_be_covered = False  # when the surface was last seen
        self._misfits_mm: list[float] = []  # in the first frame after its own, and of late

    def follow(self, frame: Frame, settings: TrackingSettings) -> Verdict | None:
        """Moves on to this frame, or says why that is not safe."""
        doubt = None
        self._lag *= self._own.blend
        for wide in (False, True):
            change = self.reference.follow(frame, self._last, wide)
            found = (self._doubt(change, settings) or self._trust(change, frame)) if change else _UNSEEN
            if not found:
                self._is_unbroken = True
                return None
            doubt = doubt or found
            if found.code is Reason.COVERED:
                break
        self._is_unbroken = False
        return doubt

    def take_over_from(self, other: "Tracker") -> None:
        """Starts where that one is, and moves to its own estimate over the next frames."""
        self._lag, self.pose = self.pose.estimate.step_to(other.pose.estimate), other.pose

    def agrees_with(self, other: "Tracker", times: float = 1.0) -> bool:
        """Within so many times their bounds: a poorer view of the liver cannot speak against a better one."""
        allowed_mm = np.hypot(self.pose.figures["mean_bound_mm"], other.pose.figures["mean_bound_mm"])
        return bool(mean_distance(self.pose.probes, other.pose.probes) <= times * allowed_mm)

    @property
    def shape_has_changed(self) -> bool:
        first_mm, usual_mm = self._misfits_mm or (0.0, 0.0)
        fits_worse = usual_mm > np.hypot(1.3 * first_mm, self._own.least_misfit_mm)
        change = self._last.coefficients - self.reference.registered.coefficients
        moves = self._registrar.prior.probe_modes[..., : len(change)] @ change
        return bool(fits_worse or mean_distance(moves, np.zeros(3)) > self._own.stale_mm)

    def _doubt(self, change: Change, settings: TrackingSettings) -> Verdict | None:
        """A fit that does not carry on from the last frame is a fresh claim, and needs more evidence."""
        own, sight = self._own, change.sight
        if sight.see_through_share > settings.max_see_through_share:
            through = f"the camera sees through {sight.see_through_share:.0%} of the model"
            return Verdict(Reason.MOVED, f"{through}: the liver has moved or left")
        if sight.visible_share < max(settings.min_visible_share, 0 if self._is_unbroken else own.least_visible_afresh):
            return Verdict(Reason.OUT_OF_VIEW, f"only {sight.visible_share:.0%} of the registered surface is in view")
        # Offsets that came from the camera, not the tissue, may differ as much again in the next frame.
        most_mm = np.hypot(settings.max_misfit_mm, self.reference.offset_rms_mm)
        if self._misfits_mm and not self._is_unbroken:
            most_mm = min(most_mm, np.hypot(1.4 * self._misfits_mm[1], own.least_misfit_mm))
        if not change.misfit_mm <= most_mm:
            off = f"the surface is {change.misfit_mm:.1f} mm off its last shape"
            return Verdict(Reason.MOVED, f"{off}: it has moved, deformed or is covered")
        return None

    def _trust(self, change: Change, frame: Frame) -> Verdict | None:
        """Unless a cover explains it better than a deformation, or its bounds are too wide."""
        own, sight, estimate = self._own, change.sight, self.reference.estimate(change.fit)
        covariance = own.uncertainty**2 * estimate.covariance + np.outer(self._lag, self._lag)
        self.may_be_covered = False
        if cover := self.reference.as_cover(change):
            margin = cover.log_evidence - change.fit.log_evidence
            self.may_be_covered = margin > -own.temper
            if margin > 0 and (cover.cover_mm or 0) > own.least_cover_mm:
                return refusal(Reason.COVERED)
            step = estimate.step_to(self.reference.estimate(cover))
            covariance += own.per_cover * expit(margin / own.temper) * np.outer(step, step)
        # What is hidden may have deformed unseen, so the bounds grow as if fewer points had been registered.
        covariance += self._registered.covariance * max(own.visible_without_penalty / sight.visible_share, 1)
        covariance[3:6, 3:6] += (own.per_misfit * change.misfit_mm) ** 2 * np.eye(3)
        figures = {key: float(getattr(sight, key)) for key in ("visible_share", "see_through_share", "noise_mm")}
        estimate = replace(estimate.stepped(self._lag), covariance=covariance)
        pose = self._pose(frame, estimate, misfit_mm=change.misfit_mm, **figures)
        bounds_mm = pose.figures["mean_bound_mm"], pose.bounds_mm.max(initial=0)
        if doubt := too_wide(self._registrar.calibration, bounds_mm, self._registrar.options.max_error_bound_mm):
            return doubt
        first_mm, usual_mm = self._misfits_mm or (change.misfit_mm, change.misfit_mm)
        self._last, self.pose = change.fit, pose
        self._misfits_mm = [first_mm, usual_mm + 0.3 * (change.misfit_mm - usual_mm)]
        return None

    def _pose(self, frame: Frame, estimate: Estimate, **figures: float) -> Pose:
        points = np.vstack([self._registrar.prior.probes[:_PROBES], self._registrar.bundle.anatomy.landmarks.points])
        probes, targets = np.split(estimate.move(points), [_PROBES])
        bounds = np.split(estimate.error_bound_mm(points), [_PROBES])
        T, figures["mean_bound_mm"] = estimate.T_scan_preop, float(bounds[0].mean())
        return Pose(frame.stamp_ns, T, estimate.pose_covariance, targets, bounds[1], estimate, probes, figures)
