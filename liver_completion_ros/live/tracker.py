"""Follows one global registration from frame to frame, and judges each pose against its own frame."""

from dataclasses import dataclass

import numpy as np

from liver_completion_ros.geometry.transforms import apply, invert, mean_distance, turned_covariance
from liver_completion_ros.live.frames import Frame
from liver_completion_ros.live.settings import TrackingSettings
from liver_completion_ros.registration.estimate import Estimate
from liver_completion_ros.registration.template import FrameFit, Template

COVERED = (
    "something lies just above where the liver was last seen: lift the drape,"
    " or ask to register again if the liver or the camera has really moved"
)
# A registration's own frame must bear it out. The model's rim can be a centimetre off, so some rays do pass through.
MOST_SEE_THROUGH_AT_REGISTRATION = 0.2
LEAST_MATCHED_AT_REGISTRATION = 0.2
LEAST_VISIBLE_AFTER_A_BREAK = 0.6
VISIBLE_WITHOUT_PENALTY = 0.8
BOUND_PER_MISFIT = 8.0  # a rigid fit hides most of a change of shape: inside, tissue moves several times the misfit
# A local fit cannot tell whether a smooth patch has a second place. After a leap, only a firmly held one is believed.
LEAP_MM, MOST_PLAY_AFTER_A_LEAP_MM, MOST_PLAY_MM = 8.0, 2.0, 9.0
LEAST_CHANGE_MM = 0.35
RADIUS_90 = 2.5  # of a three-dimensional normal error, in standard deviations along one axis
# Breathing is slower than this. A surface that comes nearer faster, by about a drape's gap, may be that drape.
FASTEST_RISE_MM_S, RISE_MARGIN_MM, HIGHEST_DRAPE_MM = 20.0, 2.5, 16.0


@dataclass(frozen=True, eq=False)
class Pose:
    """Where the liver is in one frame, in mm."""

    stamp_ns: int
    T_scan_preop: np.ndarray
    covariance: np.ndarray  # of liver_preop's origin and axes: x, y, z in mm, then rotations in rad
    targets_mm: np.ndarray  # the bundle's landmarks, deformed
    bounds_mm: np.ndarray
    estimate: Estimate  # the registration whose deformation is followed; at its own pose, not this one


class _Carried:
    """Pre-operative points, deformed once so that each frame only moves them rigidly."""

    def __init__(self, estimate: Estimate, points: np.ndarray) -> None:
        self.points = apply(invert(estimate.T_scan_preop), estimate.move(points)) if len(points) else points
        self.bounds_mm = estimate.error_bound_mm(points) if len(points) else np.empty(0)

    def play_mm(self, fit: FrameFit) -> np.ndarray:
        """The radius within which the frame holds each point, nine times in ten."""
        covariances = fit.covariance_at(apply(fit.T_scan_preop, self.points))
        return RADIUS_90 * np.sqrt(np.einsum("nii->n", covariances[:, :3, :3]) / 3)

    def widened_bounds(self, fit: FrameFit, factor: float) -> np.ndarray:
        return np.sqrt(
            (factor * self.bounds_mm) ** 2 + self.play_mm(fit) ** 2 + (BOUND_PER_MISFIT * fit.misfit_mm) ** 2
        )


class Tracker:
    """`last` is the last pose that was trusted. `probes` are pre-operative points spread through the liver."""

    def __init__(
        self, estimate: Estimate, patch: np.ndarray, frame: Frame, landmarks: np.ndarray, probes: np.ndarray
    ) -> None:
        self.estimate = estimate
        self._template = Template(estimate.shape, estimate.T_scan_preop, patch)
        if is_segmented(patch, frame.points) and not self._template.faces(
            apply(invert(estimate.T_scan_preop), frame.viewpoint)
        ):
            self._template.stand_in_for_camera()
        self._landmarks, self._probes = _Carried(estimate, landmarks), _Carried(estimate, probes)
        self._covariance = estimate.pose_covariance
        self._registered = self.last = self._template.judge(frame.points, frame.viewpoint, estimate.T_scan_preop)
        self._nearest_mm = self._range_mm(self.last, frame)
        self._first_misfit_mm: float | None = None  # its own frame has none, so the next frame sets the standard
        self._usual_misfit_mm = 0.0
        self.is_a_refit = False  # if a new shape did not cure a misfit, that misfit is the camera's
        self._unbroken, self._suddenly_covered = True, False

    def doubt_at_registration(self) -> str:
        """Why the whole frame does not bear out the registration, which saw only a part of it; or ""."""
        sight = self._registered.sight
        if sight.through_share > MOST_SEE_THROUGH_AT_REGISTRATION:
            return f"the best fit is not the liver: the camera sees through {sight.through_share:.0%} of it"
        if sight.matched < LEAST_MATCHED_AT_REGISTRATION * sight.rays:
            return f"the best fit would be {1 - sight.matched / sight.rays:.0%} hidden: uncover more of the liver"
        return ""

    def follow(
        self,
        frame: Frame,
        elapsed_s: float,
        settings: TrackingSettings,
        max_bound_mm: float,
        T_start: np.ndarray | None = None,
    ) -> str:
        """Move `last` to this frame, taken `elapsed_s` after its own (inf if unknown), or say why that is not safe."""
        T_start = self.last.T_scan_preop if T_start is None else T_start
        fit = self._template.fit(frame.points, frame.viewpoint, T_start)
        doubt = self._doubt(fit, settings, max_bound_mm)
        if doubt or fit.sight.seen_mm2 < 0.9 * self.last.sight.seen_mm2 or not self._fits_as_usual(fit, 1.0):
            wide = self._template.fit(frame.points, frame.viewpoint, T_start, wide=True)
            if (doubt or wide.sight.matched > 1.1 * fit.sight.matched) and not self._doubt(
                wide, settings, max_bound_mm
            ):
                fit, doubt = wide, ""
        if doubt or self._suddenly_covered or self._rise_mm(fit, frame) > RISE_MARGIN_MM:
            covered = self.is_covered(frame)
            self._suddenly_covered &= covered and elapsed_s < np.inf
            if covered and (doubt or self._may_be_a_drape(fit, frame, elapsed_s)):
                doubt = COVERED
        self._unbroken = not doubt
        if not doubt:
            self._trust(fit, frame)
        return doubt

    def is_covered(self, frame: Frame) -> bool:
        return self._template.judge(frame.points, frame.viewpoint, self.last.T_scan_preop).sight.covered

    def pose(self, stamp_ns: int) -> Pose:
        T, factor = self.last.T_scan_preop, self._widening(self.last)
        registered = turned_covariance(self._covariance, T[:3, :3] @ self.estimate.T_scan_preop[:3, :3].T)
        covariance = factor**2 * registered + self.last.covariance_at(T[None, :3, 3])[0]
        bounds_mm = self._landmarks.widened_bounds(self.last, factor)
        return Pose(stamp_ns, T, covariance, apply(T, self._landmarks.points), bounds_mm, self.estimate)

    def figures(self) -> dict[str, float]:
        return {
            "visible_share": self._visible_share(self.last),
            "see_through_share": self.last.sight.through_share,
            "misfit_mm": self.last.misfit_mm,
            "noise_mm": self.last.noise_mm,
            "mean_bound_mm": self._mean_bound_mm(self.last),
        }

    @property
    def probes(self) -> np.ndarray:
        """Where the probes are at the last trusted pose."""
        return apply(self.last.T_scan_preop, self._probes.points)

    def agrees_with(self, other: "Tracker") -> bool:
        """Within the two registrations' bounds: a poorer view of the liver cannot speak against a better one."""
        allowed_mm = np.hypot(self._probes.bounds_mm, other._probes.bounds_mm).mean()
        return bool(mean_distance(self.probes, other.probes) <= allowed_mm)

    @property
    def shape_has_changed(self) -> bool:
        cameras_mm = 1.3 * (self._first_misfit_mm or 0.0) * self.is_a_refit
        chance_mm = self.last.noise_mm * np.sqrt(80 / max(self.last.sight.matched, 1))
        return self._usual_misfit_mm**2 > cameras_mm**2 + chance_mm**2 + LEAST_CHANGE_MM**2

    def _doubt(self, fit: FrameFit, settings: TrackingSettings, max_bound_mm: float) -> str:
        visible, sight = self._visible_share(fit), fit.sight
        if (
            sight.through > 3
            and sight.through_share > self._registered.sight.through_share + settings.max_see_through_share
        ):
            return f"the camera sees through {sight.through_share:.0%} of the model: the liver has moved or left"
        # After a break the fit is a fresh claim, which needs more evidence than one that carries on.
        carries_on = self._unbroken and (self._first_misfit_mm is not None or self._fits_as_usual(fit))
        if visible < max(settings.min_visible_share, 0.0 if carries_on else LEAST_VISIBLE_AFTER_A_BREAK):
            return f"only {visible:.0%} of the liver's registered surface is in view"
        # Offsets that came from the camera, not the tissue, may differ as much again in the next frame.
        too_far = fit.misfit_mm > np.hypot(settings.max_misfit_mm, self._template.offset_rms_mm)
        if too_far or (self._first_misfit_mm is not None and not self._fits_as_usual(fit)):
            return (
                f"the surface is {fit.misfit_mm:.1f} mm off its registered shape: it has moved, deformed or is covered"
            )
        leapt = mean_distance(self.probes, apply(fit.T_scan_preop, self._probes.points)) > LEAP_MM
        if self._probes.play_mm(fit).mean() > (MOST_PLAY_AFTER_A_LEAP_MM if leapt else MOST_PLAY_MM):
            return "the surface in view lets the pose slide: show more of the liver, and its edges"
        bound_mm = self._landmarks.widened_bounds(fit, self._widening(fit)).max(initial=self._mean_bound_mm(fit))
        if bound_mm > max_bound_mm:
            return f"an error bound has grown to {bound_mm:.1f} mm, above max_error_bound_mm: show more of the liver"
        return ""

    def _fits_as_usual(self, fit: FrameFit, growth: float = 1.4) -> bool:
        """Tissue deforms gradually. A misfit that jumps is a wrong minimum or another surface, however small it is."""
        return fit.misfit_mm**2 <= (growth * self._usual_misfit_mm) ** 2 + 0.5**2 + (0.5 * fit.noise_mm) ** 2

    def _may_be_a_drape(self, fit: FrameFit, frame: Frame, elapsed_s: float) -> bool:
        """For a good fit to a surface that lies in front of the last pose."""
        rise_mm = self._rise_mm(fit, frame)
        if rise_mm <= HIGHEST_DRAPE_MM and self._range_mm(fit, frame) < self._nearest_mm - RISE_MARGIN_MM:
            self._suddenly_covered |= rise_mm > RISE_MARGIN_MM + FASTEST_RISE_MM_S * elapsed_s
            if self._suddenly_covered:
                return True
        return self._first_misfit_mm is None and not self._fits_as_usual(fit)

    def _trust(self, fit: FrameFit, frame: Frame) -> None:
        if self._first_misfit_mm is None:
            self._first_misfit_mm = self._usual_misfit_mm = fit.misfit_mm
        self._usual_misfit_mm += 0.3 * (fit.misfit_mm - self._usual_misfit_mm)
        self._nearest_mm = min(self._nearest_mm, self._range_mm(fit, frame))
        self.last, self._suddenly_covered = fit, False

    def _range_mm(self, fit: FrameFit, frame: Frame) -> float:
        return float(np.linalg.norm(fit.pivot - self._template.camera(self.estimate.T_scan_preop, frame.viewpoint)))

    def _rise_mm(self, fit: FrameFit, frame: Frame) -> float:
        return self._range_mm(self.last, frame) - self._range_mm(fit, frame)

    def _visible_share(self, fit: FrameFit) -> float:
        return fit.sight.seen_mm2 / max(self._registered.sight.seen_mm2, 1.0)

    def _widening(self, fit: FrameFit) -> float:
        """What is hidden may have deformed unseen, so the bounds grow as if fewer points had been registered."""
        return float(
            np.sqrt(VISIBLE_WITHOUT_PENALTY / np.clip(self._visible_share(fit), 0.01, VISIBLE_WITHOUT_PENALTY))
        )

    def _mean_bound_mm(self, fit: FrameFit) -> float:
        return float(self._probes.widened_bounds(fit, self._widening(fit)).mean())


def is_segmented(candidate: np.ndarray, points: np.ndarray) -> bool:
    """A cloud with little but the liver in it may have been made anywhere, so its origin need not be a camera."""
    return len(candidate) > 0.7 * len(points)
