"""One global search of one frame. It shares nothing with tracking, so it can run on another thread."""

from dataclasses import dataclass

from liver_completion_ros.geometry.clouds import Completion
from liver_completion_ros.live.frames import Frame
from liver_completion_ros.live.tracker import Tracker
from liver_completion_ros.pipeline import register_frame
from liver_completion_ros.registration.registrar import Registrar
from liver_completion_ros.registration.verdict import Verdict


@dataclass(eq=False)
class Search:
    registrar: Registrar
    frame: Frame
    completion: Completion
    verdict: Verdict | None = None  # once it has run
    tracker: Tracker | None = None  # if it was accepted

    def run(self) -> "Search":
        found = register_frame(self.registrar, self.frame.segments, self.completion)
        if found.estimate is not None:
            self.tracker = Tracker(self.registrar, found.estimate, found.liver_points, found.has_camera, self.frame)
        self.verdict = found.verdict
        return self
