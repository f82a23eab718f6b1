"""From what a tracker has fitted to the pose that is published: corrected by probe points, and with no jump."""

from dataclasses import dataclass, replace

import numpy as np

from liver_completion_ros.geometry.transforms import cross_matrices
from liver_completion_ros.patient.anatomy import Landmarks
from liver_completion_ros.patient.probe import Probe
from liver_completion_ros.registration.estimate import Estimate
from liver_completion_ros.registration.probing import Probed, observe
from liver_completion_ros.registration.registrar import Registrar

_PROBES = 32
_FADED = 0.02


@dataclass(frozen=True, eq=False)
class Pose:
    """Where the liver is in one frame, in mm."""

    stamp_ns: int
    T_scan_preop: np.ndarray
    covariance: np.ndarray  # of liver_preop's origin and axes: x, y, z in mm, then rotations in rad
    target_names: tuple[str, ...]
    targets_mm: np.ndarray  # deformed
    bounds_mm: np.ndarray
    estimate: Estimate
    figures: dict[str, float]


class Blend:
    """A step in the estimate is published as a lag, which fades from frame to frame and counts in the bounds."""

    def __init__(self, registrar: Registrar, registered: Estimate, targets: Landmarks) -> None:
        self._registrar, self._registered = registrar, registered
        self._corrected = registered  # for its covariance and its bumps
        self._correction, self._lag, self.second_opinion = np.zeros((3, len(registered.covariance)))
        self._old, self._old_share = registered, 0.0  # for its dents and bumps, which no step leads to
        self.probes, self._probe_modes = registrar.prior.probes[:_PROBES], registrar.prior.probe_modes[:_PROBES]
        self.aim_at(targets)

    def aim_at(self, targets: Landmarks) -> None:
        self._names, self._points = targets.names, np.vstack([self.probes, targets.points])
        self._modes = self._registrar.prior.modes_at(self._points)

    def correct(self, fitted: Estimate, probe: Probe | None) -> Probed | None:
        """The points are where their tissue is in the frame that was `fitted`."""
        probed = observe(fitted, probe, self._registrar.settings.probing) if probe else None
        self._corrected = probed.estimate if probed else fitted
        self._correction = fitted.step_to(self._corrected)
        return probed

    def start_from(self, old: Estimate, fitted: Estimate) -> None:
        self._lag, self._old, self._old_share = fitted.step_to(old) - self._correction, old, 1.0

    def fade(self) -> None:
        own = self._registrar.settings.tracking
        left = max(own.blend, 1 - own.most_blend_mm / (self.moves_mm(self._lag).max() + 1e-9))
        self._lag, self._old_share = left * self._lag, left * self._old_share * (self._old_share > _FADED)

    def moves_mm(self, step: np.ndarray) -> np.ndarray:
        """How far a small step moves points that fill the liver."""
        turned = (self.probes - self._registered.pivot) @ cross_matrices(step[:3]).T
        return np.linalg.norm(turned + step[3:6] + self._probe_modes[..., : len(step) - 6] @ step[6:], axis=1)

    def pose(self, stamp_ns: int, fitted: Estimate, change: np.ndarray, figures: dict[str, float]) -> Pose:
        """`change` is the covariance of what has happened since the registration."""
        covariance, size, old = self._corrected.covariance.copy(), len(change), self._old_share
        covariance[:size, :size] += change + sum(np.outer(each, each) for each in (self._lag, self.second_opinion))
        dents = [
            each._replace(depths_mm=share * each.depths_mm)
            for share, at in ((old, self._old), (1 - old, fitted))
            for each in at.dents
        ]
        bumps = [
            each._replace(sizes_mm=share * each.sizes_mm)
            for share, at in ((old, self._old), (1 - old, self._corrected))
            for each in at.bumps
        ]
        estimate = replace(
            fitted.stepped(self._correction + self._lag),
            covariance=self._registrar.calibration.tracking_scale**2 * covariance,
            dents=tuple(each for each in dents if np.abs(each.depths_mm).sum() > 0.2),
            bumps=tuple(each for each in bumps if np.abs(each.sizes_mm).max() > 0.05),
            local=self._corrected.local,
        )
        places, bounds_mm = estimate.place(self._points, self._modes)
        figures = {"mean_bound_mm": float(bounds_mm[:_PROBES].mean())} | figures
        targets = self._names, places[_PROBES:], bounds_mm[_PROBES:]
        return Pose(stamp_ns, estimate.T_scan_preop, estimate.pose_covariance, *targets, estimate, figures)
