"""The live state machine: searching, tracking or lost.

It reads no clock and starts no thread, so the same calls give the same poses in a node and in a replay.
"""

from collections import deque
from dataclasses import dataclass, replace
from enum import Enum

import numpy as np

from liver_completion_ros.geometry.clouds import Completion
from liver_completion_ros.geometry.transforms import apply, invert, mean_distance
from liver_completion_ros.live.frame_ids import FrameIds
from liver_completion_ros.live.frames import Frame, Tick, tick
from liver_completion_ros.live.search import Search
from liver_completion_ros.live.settings import TrackingSettings
from liver_completion_ros.live.surface_map import Survey
from liver_completion_ros.live.tally import Tally
from liver_completion_ros.live.tracker import Pose, Tracker
from liver_completion_ros.registration.registrar import Registrar, Registration
from liver_completion_ros.registration.verdict import Reason, Verdict

KEPT_FRAMES = 90  # for completions to pair with: three seconds of a fast camera
LONGEST_TIMEOUT_S = 5.0
OLDEST_CLOUD_S = 10.0  # a lone cloud still gets its pose, under its own stamp, if the search ends by then


class State(str, Enum):
    SEARCHING = "searching"
    TRACKING = "tracking"
    LOST = "lost"

    __str__ = str.__str__


@dataclass(frozen=True)
class Status:
    state: State
    reason: str
    stamp_ns: int  # of the newest cloud; 0 before the first
    frozen: bool
    figures: dict[str, float]  # of the newest pose, while tracking
    code: Reason


class Follower:
    """Not thread-safe: only `Search.run` may be called beside it. `now_s` is any clock that never goes back."""

    def __init__(self, registrar: Registrar, settings: TrackingSettings) -> None:
        self.registrar, self.settings = registrar, settings
        self.frame_ids = FrameIds()
        self.reset()

    def reset(self) -> None:
        """Forget the pose, the frames and any search that is under way."""
        self._ticks: deque[Tick] = deque(maxlen=KEPT_FRAMES)
        self._arrivals_s: deque[float] = deque(maxlen=6)
        self._offered: tuple[int, Completion, Survey | None] | None = None
        self._search: Search | None = None
        self._tracker: Tracker | None = None
        self._dissent: np.ndarray | None = None  # where the last search put the probes, in the tracked liver's frame
        self._frozen: Pose | None = None
        self._alive_s = self._searched_s = -np.inf
        self._doubt: Verdict | None = Verdict(Reason.NO_DATA, "waiting for the first cloud")
        self._refusal: Verdict | None = None  # of the last search
        self._tally, self._has_tracked = Tally(self.registrar.settings), False
        self._thawed = ""  # why a freeze ended that nobody released; said until the next request
        self._silent = self._replace = False

    def step(self, frame: Frame, now_s: float) -> Pose | None:
        """The liver's pose in this frame, if it can be trusted."""
        if self.frame_ids.note(frame.frame_id, now_s):
            thawed = f"the freeze has ended, because {self.frame_ids.remark}" if self._frozen else self._thawed
            self.reset()
            self._thawed = thawed
        now = tick(frame, self._ticks[-1] if self._ticks else None)
        if frame.stamp_ns < self._stamp_ns:
            self._ticks.clear()
            self._offered = None
        self._ticks.append(now)
        if self._search is not None:
            self._search.later.append(now)
        self._arrivals_s.append(now_s)
        self._alive_s, self._silent = now_s, False
        if self._tracker is None:
            self._doubt = Verdict(Reason.SEARCHING, "searching for the liver")
        else:
            self._follow(self._tracker)
        if len(frame.points) == 0:
            self._doubt = Verdict(Reason.NO_DATA, "no point is left after cropping")
        return self.pose()

    def offer(self, stamp_ns: int, completion: Completion, survey: Survey | None = None) -> None:
        """The completion of the `survey` that was taken at that stamp, or else of that frame."""
        self._offered = stamp_ns, completion, survey

    def next_search(self) -> Search | None:
        """The search that is due, if any. Once it has run, it goes to `finish`."""
        if self._offered is None or not self._ticks or self._offered[0] > self._stamp_ns:
            return None
        (stamp_ns, completion, survey), self._offered = self._offered, None
        if not self.wants_completion:
            return None
        # A neighbour will do if its own patch was skipped: the tracker starts with a fit to the next frame.
        own = min(reversed(self._ticks), key=lambda each: abs(each.frame.stamp_ns - stamp_ns))
        later = deque((each for each in self._ticks if each.time_s > own.time_s), KEPT_FRAMES)
        self._searched_s = self._arrivals_s[-1]
        self._search = Search(self.registrar, self.settings, own, survey, completion, later)
        return self._search

    def finish(self, search: Search, now_s: float) -> Pose | None:
        """Take in a search that has run. Returns a pose for the newest frame if that has had none and now can."""
        if search is not self._search or search.found is None or now_s - self._arrivals_s[-1] > OLDEST_CLOUD_S:
            return None
        had_pose, self._search = self._frozen is not None or not self._doubt, None
        self._weigh(search.found)
        if search.tracker is not None and not self._refusal:
            self._consider(search.tracker, search)
        if had_pose or self._doubt:
            return None
        self._alive_s, self._silent = now_s, False
        return self.pose()

    def tick(self, now_s: float) -> None:
        self._silent = bool(self._ticks) and now_s - self._alive_s > self.timeout_s

    def freeze(self) -> bool:
        """Hold the present pose whatever later frames show. False if there is none."""
        if self.status.state is not State.TRACKING:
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
        stamp_ns, frozen = self._stamp_ns, self._frozen is not None
        doubt = self._doubt
        if doubt and self._refusal:
            code = doubt.code if doubt.code is Reason.NO_DATA else self._refusal.code
            doubt = Verdict(code, f"{doubt.reason}; the last search was refused: {self._refusal.reason}")
        if self._silent:
            doubt = Verdict(Reason.NO_DATA, "no clouds are arriving" + (f"; {doubt.reason}" if doubt else ""))
        if frozen and not self._silent:
            reason = "the pose is frozen and is not checked against the camera"
            reason += f"; unfrozen it would be lost: {doubt.reason}" if doubt else ""
            return Status(State.TRACKING, reason, stamp_ns, True, {}, Reason.FROZEN)
        if doubt:
            state = State.LOST if self._has_tracked else State.SEARCHING
            return Status(state, doubt.reason, stamp_ns, frozen, {}, doubt.code)
        assert self._tracker is not None
        return Status(State.TRACKING, "following the liver", stamp_ns, False, self._tracker.pose.figures, Reason.OK)

    def pose(self) -> Pose | None:
        """For the newest frame."""
        pose = self._frozen or (None if self._tracker is None or self._doubt else self._tracker.pose)
        return pose and replace(pose, stamp_ns=self._stamp_ns)

    @property
    def _stamp_ns(self) -> int:
        return self._ticks[-1].frame.stamp_ns if self._ticks else 0

    def _follow(self, tracker: Tracker) -> None:
        was_tracking, self._doubt = not self._doubt, tracker.follow(self._ticks[-1], self.settings)
        if self._doubt and was_tracking:  # what earlier searches and completions said was about another scene
            self._refusal = self._offered = self._dissent = None

    def _weigh(self, found: Registration) -> None:
        """Adds a search to what the earlier ones said, and drops a pose that they keep refusing."""
        verdict, is_accepted, tracked = found.verdict, found.accepted, None if self._doubt else self._tracker
        share = found.evidence.visible_share if found.evidence else None
        # A view that has shrunk since the registration cannot speak against it.
        has_shrunk = (
            tracked and min(tracked.pose.figures["visible_share"], (share or 1) / tracked.searched_share) <= 0.8
        )
        if is_accepted or not (verdict.code in (Reason.WIDE_BOUND, Reason.TOO_SMALL) or has_shrunk):
            self._tally.add(verdict, share or 0.0)
        self._tally.weigh_suspicion(verdict, bool(self._tracker and self._tracker.may_be_covered))
        self._refusal = None if is_accepted else verdict
        if not self._tally.is_confirmed:
            self._refusal = self._refusal or Verdict(Reason.UNCONFIRMED, "it only just passes, and needs another")
            if tracked:
                self._tracker, self._doubt = None, Verdict(Reason.SEARCHING, "the tracked pose was dropped")

    def _consider(self, found: Tracker, search: Search) -> None:
        """Adopt a search's result unless the newest frame, or what is known of the liver, speaks against it."""
        known = None if self._replace else self._tracker
        may_be_covered = known and known.may_be_covered and known.agrees_with(found, 2)
        if search.later and (doubt := found.follow(self._ticks[-1], self.settings)):
            self._refusal = Verdict(doubt.code, f"the scene changed during the search: {doubt.reason}")
        elif may_be_covered and not self._tally.rules_out_cover:
            self._refusal = Verdict(Reason.COVERED, "the surface has risen; if nothing covers it, call liver/register")
        elif known is None or self._doubt:
            self._adopt(found, None)
        elif known.agrees_with(found):
            self._dissent = None
            if known.is_bettered_by(found):
                found.take_over_from(known)
                self._adopt(found, None)
        else:
            # Over thousands of searches some are wrong. It takes two in a row that agree with each other.
            earlier, self._dissent = self._dissent, apply(invert(known.pose.T_scan_preop), found.pose.probes)
            apart_mm = mean_distance(known.pose.probes, found.pose.probes)
            if earlier is not None and mean_distance(earlier, self._dissent) < apart_mm / 2:
                self._adopt(found, Verdict(Reason.MOVED, f"two searches found the liver {apart_mm:.0f} mm away"))

    def _adopt(self, found: Tracker, doubt: Verdict | None) -> None:
        """A `doubt` takes the state through `lost` until the next frame, so that no jump is silent."""
        self._tracker, self._dissent, self._doubt, self._replace, self._has_tracked = found, None, doubt, False, True

    def _check_is_due(self) -> bool:
        urgent = self._refusal or self._dissent is not None or (self._tracker and self._tracker.is_stale)
        return self._arrivals_s[-1] - self._searched_s >= self.settings.check_period_s / (4 if urgent else 1)
