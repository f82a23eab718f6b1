"""Probe points that stay with the tissue in which they were taken."""

from dataclasses import replace

import numpy as np

from liver_completion_ros.errors import InputError
from liver_completion_ros.live.tracker import Tracker
from liver_completion_ros.patient.probe import MOST_POINTS, Probe
from liver_completion_ros.registration.estimate import Estimate
from liver_completion_ros.registration.probe_verdict import disagreement
from liver_completion_ros.registration.probing import Probed, ProbeRow, probe_rows
from liver_completion_ros.registration.settings import Probing
from liver_completion_ros.registration.verdict import Verdict


class AttachedProbe:
    """Each point is kept as the pre-operative place that the camera's own fit put there. That fit then carries it."""

    def __init__(self, own: Probing) -> None:
        self._own = own
        self.clear()
        self.is_new = False  # No earlier points are left to take out of the pose.

    def clear(self) -> None:
        self._probe: Probe | None = None
        self._is_loose = True  # Before there is a fit, the points stay where they were measured.
        self._probed: Probed | None = None
        self.is_new = True

    def add(self, probe: Probe, fitted: Estimate | None) -> None:
        """`fitted` is of the frame in which they were taken."""
        if len(probe) + len(self._probe or ()) > MOST_POINTS:
            raise InputError(f"there are {MOST_POINTS:,} probe points already: clear them first")
        if fitted is not None:
            probe, self._is_loose = replace(probe, points=fitted.origins(probe.points)), False
        self._probe, self.is_new = self._probe + probe if self._probe else probe, True

    def at(self, fitted: Estimate | None) -> Probe | None:
        if self._probe is None or self._is_loose:
            return self._probe
        return replace(self._probe, points=fitted.move(self._probe.points)) if fitted else None

    def let_go(self, fitted: Estimate) -> None:
        """Of a fit that has turned out wrong. The points stay where it last had them."""
        self._probe, self._is_loose = self.at(fitted), True

    def hand_over(self, old: Tracker | None, new: Tracker) -> None:
        """With no `old` one that still follows the liver, the new fit is taken to err as the last did."""
        if (probe := self.at((old or new).fitted)) is not None:
            drift_mm = self._own.per_deformation * old.bent_mm if old else self._own.untracked_mm
            self._probe = replace(
                probe, points=new.fitted.origins(probe.points), noise_mm=np.hypot(probe.noise_mm, drift_mm)
            )
            self._is_loose = False
            self.apply(new)

    def apply(self, tracker: Tracker) -> None:
        self._probed, self.is_new = tracker.correct(self.at(tracker.fitted)), False

    @property
    def rejection(self) -> Verdict | None:
        return None if self.is_new or not (self._probe and self._probed) else disagreement(self._probe, self._probed)

    @property
    def rows(self) -> list[ProbeRow]:
        return probe_rows(self._probe, self._probed) if self._probe else []
