"""One global search of one frame. It shares nothing with tracking, so it can run on another thread."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from liver_completion_ros.geometry.clouds import Completion
from liver_completion_ros.geometry.cropping import thin
from liver_completion_ros.live.frames import Frame
from liver_completion_ros.live.tracker import Tracker, is_segmented
from liver_completion_ros.pipeline import register_patch
from liver_completion_ros.registration.candidates import explained_points, find_candidates
from liver_completion_ros.registration.patch import Patch
from liver_completion_ros.registration.registrar import Registrar


@dataclass(frozen=True, eq=False)
class Search:
    registrar: Registrar
    probes: np.ndarray
    frame: Frame
    completion: Completion
    second_choice: int | None  # counts through the other candidates, one of which is tried if the first is refused

    def run(self) -> "Outcome":
        first, *others = self._candidates()
        outcome = self._register(first, self.completion)
        if (
            outcome.tracker is None
            and others
            and self.second_choice is not None
            and self.registrar.options.method != "paper"
        ):
            second = self._register(others[self.second_choice % len(others)], None)
            return outcome if second.tracker is None else second
        return outcome

    def _candidates(self) -> list[np.ndarray]:
        """The one that was completed comes first."""
        candidates = find_candidates(self.frame.points, self.frame.viewpoint)
        if len(candidates) == 1 or len(self.completion.points) == 0:
            return candidates
        completed = KDTree(self.completion.points)
        return sorted(candidates, key=lambda c: -explained_points(len(c), completed.query(thin(c, 300))[0], 15.0))

    def _register(self, candidate: np.ndarray, completion: Completion | None) -> "Outcome":
        viewpoint = None if is_segmented(candidate, self.frame.points) else self.frame.viewpoint
        result = register_patch(self.registrar, Patch(candidate, viewpoint), completion)
        if not result.accepted or result.estimate is None:
            return Outcome(self, None, result.reason)
        landmarks = self.registrar.bundle.anatomy.landmarks.points
        tracker = Tracker(result.estimate, candidate, self.frame, landmarks, self.probes)
        doubt = tracker.doubt_at_registration()
        return Outcome(self, None if doubt else tracker, doubt)


@dataclass(frozen=True, eq=False)
class Outcome:
    search: Search
    tracker: Tracker | None  # None if refused
    reason: str
