"""The live state machine: searching, tracking or lost.

It reads no clock and starts no thread, so the same calls give the same poses in a node and in a replay.
"""

from collections import deque
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from liver_completion_ros.geometry.clouds import Completion
from liver_completion_ros.geometry.transforms import apply, invert, mean_distance
from liver_completion_ros.live.frame_ids import FrameIds
from liver_completion_ros.live.frames import Frame
from liver_completion_ros.live.search import Outcome, Search
from liver_completion_ros.live.settings import TrackingSettings
from liver_completion_ros.live.tracker import COVERED, Pose, Tracker
from liver_completion_ros.registration.registrar import Registrar

KEPT_FRAMES = 90  # for completions to pair with: three seconds of a fast camera
LONGEST_TIMEOUT_S = 5.0
OLDEST_CLOUD_S = 10.0  # a lone cloud still gets its pose, under its own stamp, if the search ends by then
NEAR_THE_LAST_POSE_MM = 40.0
PROBES = 60


@dataclass(frozen=True)
class Status:
    state: Literal["searching", "tracking", "lost"]
    reason: str
    stamp_ns: int  # of the newest cloud; 0 before the first
    frozen: bool
    figures: dict[str, float]  # of the newest pose, while tracking


class Follower:
    """Not thread-safe: only `Search.run` may be called beside it. `now_s` is any clock that never goes back."""

    def __init__(self, registrar: Registrar, settings: TrackingSettings) -> None:
        self.registrar, self.settings = registrar, settings
        self._probes = registrar.bundle.field.interior(PROBES)
        self._searches, self.frame_ids = 0, FrameIds()
        self.reset()

    def reset(self) -> None:
        """Forget the pose, the frames and any search that is under way."""
        self._frames: deque[Frame] = deque(maxlen=KEPT_FRAMES)
        self._arrivals_s: deque[float] = deque(maxlen=6)
        self._offered: tuple[int, Completion] | None = None
        self._search: Search | None = None
        self._tracker: Tracker | None = None
        self._trusted: Frame | None = None  # the frame of the tracker's last pose; None once time has jumped back
        self._dissent: np.ndarray | None = None  # where the last search put the probes, in the tracked liver's frame
        self._frozen: Pose | None = None
        self._alive_s = self._searched_s = -np.inf
        self._doubt, self._refusal = "waiting for the first cloud", ""
        self._thawed = ""  # why a freeze ended that nobody released; said until the next request
        self._silent = self._replace = False

    def step(self, frame: Frame, now_s: float) -> Pose | None:
        """The liver's pose in this frame, if it can be trusted."""
        if self.frame_ids.note(frame.frame_id, now_s):
            thawed = f"the freeze has ended, because {self.frame_ids.remark}" if self._frozen else self._thawed
            self.reset()
            self._thawed = thawed
        if self._frames and frame.stamp_ns < self._frames[-1].stamp_ns:
            self._frames.clear()
            self._offered = self._trusted = None
        self._frames.append(frame)
        self._arrivals_s.append(now_s)
        self._alive_s, self._silent = now_s, False
        if self._tracker is None:
            self._doubt = "searching for the liver"
        else:
            self._follow(self._tracker)
        if len(frame.points) == 0:
            self._doubt = "no point is left after cropping"
        return self.pose()

    def offer(self, stamp_ns: int, completion: Completion) -> None:
        self._offered = stamp_ns, completion

    def next_search(self) -> Search | None:
        """The search that is due, if any. Its outcome goes to `finish`."""
        if self._offered is None or not self._frames or self._offered[0] > self._frames[-1].stamp_ns:
            return None
        (stamp_ns, completion), self._offered = self._offered, None
        checking = not self._doubt and not self._replace
        if checking and not self._check_is_due():
            return None
        # A completion only proposes, so a neighbour will do if its own patch was skipped.
        frame = min(reversed(self._frames), key=lambda each: abs(each.stamp_ns - stamp_ns))
        self._searched_s = self._arrivals_s[-1]
        self._search = Search(self.registrar, self._probes, frame, completion, None if checking else self._searches)
        self._searches += 1
        return self._search

    def finish(self, outcome: Outcome, now_s: float) -> Pose | None:
        """Take in a search's outcome. Returns a pose for the newest frame if that has had none and now can."""
        if outcome.search is not self._search or now_s - self._arrivals_s[-1] > OLDEST_CLOUD_S:
            return None
        had_pose, self._refusal = self._frozen is not None or not self._doubt, outcome.reason
        if outcome.tracker is not None:
            self._consider(outcome.tracker, outcome.search.frame)
        if had_pose or self._doubt:
            return None
        self._alive_s, self._silent = now_s, False
        return self.pose()

    def tick(self, now_s: float) -> None:
        self._silent = bool(self._frames) and now_s - self._alive_s > self.timeout_s

    def freeze(self) -> bool:
        """Hold the present pose whatever later frames show. False if there is none."""
        if self.status.state != "tracking":
            return False
        self._frozen, self._thawed = self.pose(), ""
        return True

    def release(self) -> None:
        self._frozen, self._thawed = None, ""

    def register_again(self) -> None:
        """Let the next accepted search replace the pose, whatever is remembered."""
        self._replace, self._search = True, None

    @property
    def wants_completion(self) -> bool:
        """Whether a completion of the newest frame would be searched."""
        return bool(self._doubt) or self._replace or self._check_is_due()

    @property
    def timeout_s(self) -> float:
        interval_s = float(np.median(np.diff(self._arrivals_s))) if len(self._arrivals_s) > 1 else 0.0
        return max(self.settings.cloud_timeout_s, min(2.5 * interval_s, LONGEST_TIMEOUT_S))

    @property
    def status(self) -> Status:
        status, remark = self._plain_status(), self.frame_ids.remark
        remarks = [status.reason, self._thawed, remark if remark not in self._thawed else ""]
        return replace(status, reason="; ".join(filter(None, remarks)))

    def _plain_status(self) -> Status:
        stamp_ns, frozen = self._frames[-1].stamp_ns if self._frames else 0, self._frozen is not None
        doubt = self._doubt
        if doubt and self._refusal and self._refusal != doubt:
            doubt += f"; the last search was refused: {self._refusal}"
        if self._tracker is None or self._silent or (doubt and not frozen):
            reason = "; ".join(filter(None, ["no clouds are arriving" * self._silent, doubt]))
            return Status("searching" if self._tracker is None else "lost", reason, stamp_ns, frozen, {})
        if frozen:
            reason = "the pose is frozen and is not checked against the camera"
            return Status(
                "tracking", f"{reason}; unfrozen it would be lost: {doubt}" if doubt else reason, stamp_ns, True, {}
            )
        return Status("tracking", "following the liver", stamp_ns, False, self._tracker.figures())

    def pose(self) -> Pose | None:
        """For the newest frame."""
        stamp_ns = self._frames[-1].stamp_ns
        if self._frozen is not None:
            return replace(self._frozen, stamp_ns=stamp_ns)
        return None if self._tracker is None or self._doubt else self._tracker.pose(stamp_ns)

    def _follow(self, tracker: Tracker, T_start: np.ndarray | None = None) -> None:
        was_tracking = not self._doubt
        self._doubt = self._catch_up(tracker, self._trusted, T_start)
        if not self._doubt:
            self._trusted = self._frames[-1]
        elif was_tracking:  # what earlier searches and completions said was about another scene
            self._refusal, self._offered, self._dissent = "", None, None

    def _catch_up(self, tracker: Tracker, since: Frame | None, T_start: np.ndarray | None = None) -> str:
        """Bring a tracker from the frame `since` to the newest."""
        newest = self._frames[-1]
        elapsed_s = (
            np.inf if since is None or since.stamp_ns >= newest.stamp_ns else (newest.stamp_ns - since.stamp_ns) / 1e9
        )
        return tracker.follow(newest, elapsed_s, self.settings, self.registrar.options.max_error_bound_mm, T_start)

    def _consider(self, found: Tracker, frame: Frame) -> None:
        """Adopt a search's result unless the newest frame, or what is known of the liver, speaks against it."""
        newest, known = self._frames[-1], None if self._replace else self._tracker
        if frame is not newest and (doubt := self._catch_up(found, frame)):
            self._refusal = f"the scene changed during the search: {doubt}"
        elif known is not None and self._may_lie_on(known, found):
            # A deformable model can be bent to fit a drape, so only the shape that is already known may claim it.
            self._refusal = COVERED
            if self._doubt:
                self._follow(known, found.last.T_scan_preop)
        elif known is None or self._doubt or self._overrules(known, found):
            found.is_a_refit = known is not None and not self._doubt
            self._tracker, self._trusted, self._dissent = found, newest, None
            self._doubt, self._replace = "", False

    def _may_lie_on(self, known: Tracker, found: Tracker) -> bool:
        return mean_distance(known.probes, found.probes) < NEAR_THE_LAST_POSE_MM and known.is_covered(self._frames[-1])

    def _overrules(self, known: Tracker, found: Tracker) -> bool:
        """Searches of one scene differ by a few mm, so a tracked pose gives way only for a reason."""
        earlier, self._dissent = self._dissent, None
        if known.agrees_with(found):
            return known.shape_has_changed or found.last.sight.seen_mm2 > 1.25 * known.last.sight.seen_mm2
        # Over thousands of searches some are wrong. It takes two in a row that agree with each other.
        self._dissent = apply(invert(known.last.T_scan_preop), found.probes)
        return (
            earlier is not None
            and mean_distance(earlier, self._dissent) < mean_distance(known.probes, found.probes) / 2
        )

    def _check_is_due(self) -> bool:
        urgent = self._dissent is not None or (self._tracker is not None and self._tracker.shape_has_changed)
        return self._arrivals_s[-1] - self._searched_s >= self.settings.check_period_s / (4 if urgent else 1)
