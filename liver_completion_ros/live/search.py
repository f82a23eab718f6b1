"""One global search, of the map or of one frame. It shares nothing with tracking, so it can run on another thread."""

from collections import deque
from dataclasses import dataclass

from liver_completion_ros.geometry.clouds import Completion
from liver_completion_ros.live.frames import Tick
from liver_completion_ros.live.guidance import guidance
from liver_completion_ros.live.settings import TrackingSettings
from liver_completion_ros.live.surface_map import Survey
from liver_completion_ros.live.tracker import Tracker
from liver_completion_ros.patient.anatomy import Landmarks
from liver_completion_ros.patient.probe import Probe
from liver_completion_ros.pipeline import register_frame
from liver_completion_ros.registration.registrar import Registrar, Registration

_STRIDE_S = 0.06


@dataclass(eq=False)
class Search:
    registrar: Registrar
    settings: TrackingSettings
    tick: Tick  # that is searched; then, that the tracker has come to
    survey: Survey | None
    completion: Completion
    later: deque[Tick]  # The follower adds each new frame.
    targets: Landmarks
    probe: Probe | None
    found: Registration | None = None  # once it has run
    tracker: Tracker | None = None  # if it was accepted
    seen_share: float = 0.0
    guidance: str = ""

    def run(self) -> "Search":
        found = register_frame(
            self.registrar, (self.survey or self.tick.frame).segments, self.completion, self.targets.points, self.probe
        )
        self.seen_share, self.guidance = guidance(self.registrar, found, self.tick.frame)
        if found.accepted:
            self.tracker = Tracker(self.registrar, found, self.tick, self.survey, self.targets)
            while self.survey and len(self.later) > 1:  # A close-up has moved on too far to be found in one step.
                if (tick := self.later.popleft()).time_s - self.tick.time_s >= _STRIDE_S:
                    self.tracker.follow(tick, self.settings)
                    self.tick = tick
        self.found = found
        return self
