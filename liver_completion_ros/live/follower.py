"""The live state machine: searching, tracking or lost.

It reads no clock and starts no thread, so the same calls give the same poses in a node and in a replay.
"""

from collections import deque
from dataclasses import replace

import numpy as np

from liver_completion_ros.errors import InputError
from liver_completion_ros.geometry.clouds import Completion
from liver_completion_ros.geometry.threads import one_blas_thread
from liver_completion_ros.geometry.transforms import apply, invert, mean_distance
from liver_completion_ros.live.attached import AttachedProbe
from liver_completion_ros.live.blend import Pose
from liver_completion_ros.live.frame_ids import FrameIds
from liver_completion_ros.live.frames import Frame, Tick, tick
from liver_completion_ros.live.search import Search
from liver_completion_ros.live.settings import TrackingSettings
from liver_completion_ros.live.status import State, Status
from liver_completion_ros.live.surface_map import Survey
from liver_completion_ros.live.tally import Tally
from liver_completion_ros.live.targets import with_target
from liver_completion_ros.live.tracker import Tracker
from liver_completion_ros.patient.anatomy import Landmarks
from liver_completion_ros.patient.probe import Probe
from liver_completion_ros.registration.estimate import Estimate
from liver_completion_ros.registration.registrar import Registrar, Registration
from liver_completion_ros.registration.verdict import SHOW_MORE, Reason, Verdict

KEPT_FRAMES = 90  # for completions to pair with: three seconds of a fast camera
LONGEST_TIMEOUT_S = 5.0
OLDEST_CLOUD_S = 10.0  # a lone cloud still gets its pose, under its own stamp, if the search ends by then
_DISPUTED = Verdict(Reason.MOVED, "a search has found the liver elsewhere, and the next will decide")


class Follower:
    """Not thread-safe: only `Search.run` may be called beside it. `now_s` is any clock that never goes back."""

    def __init__(self, registrar: Registrar, settings: TrackingSettings, targets: Landmarks | None = None) -> None:
        """The `targets` are the bundle's landmarks by default."""
        self.registrar, self.settings, self.targets = registrar, settings, targets or registrar.bundle.anatomy.landmarks
        self.frame_ids = FrameIds()
        self.reset()

    def reset(self) -> None:
        """Forget the pose, the frames, the probe points and any search that is under way."""
        self._ticks: deque[Tick] = deque(maxlen=KEPT_FRAMES)
        self._arrivals_s: deque[float] = deque(maxlen=6)
        self._offered: tuple[int, Completion, Survey | None] | None = None
        self._search: Search | None = None
        self._tracker: Tracker | None = None
        self._dissent: np.ndarray | None = None  # where the last search put the probes, in the tracked liver's frame
        self._frozen: Pose | None = None
        self._alive_s = self._searched_s = -np.inf
        self._rejection: Verdict | None = Verdict(Reason.NO_DATA, "waiting for the first cloud")
        self._refusal: Verdict | None = None  # of the last search
        self._tally, self._has_tracked = Tally(self.registrar.settings), False
        self._thawed = ""  # why a freeze ended that nobody released; said until the next request
        self._silent = self._wants_replacement = False
        self._fits: deque[tuple[int, Estimate]] = deque(maxlen=KEPT_FRAMES)  # the tracker's, by their stamps
        self.last_search: Search | None = None
        self.probe = AttachedProbe(self.registrar.settings.probing)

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
            self._rejection = Verdict(Reason.SEARCHING, "searching for the liver")
        else:
            with one_blas_thread():
                self._follow(self._tracker)
        if len(frame.points) == 0:
            self._rejection = Verdict(Reason.NO_DATA, "no point is left after cropping")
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
        probe = self.probe.at(None if self._tracker is None or self._rejection else self._fit_at(stamp_ns))
        self._search = Search(self.registrar, self.settings, own, survey, completion, later, self.targets, probe)
        return self._search

    def finish(self, search: Search, now_s: float) -> Pose | None:
        """Take in a search that has run. Returns a pose for the newest frame if that has had none and now can."""
        if search is not self._search or search.found is None or now_s - self._arrivals_s[-1] > OLDEST_CLOUD_S:
            return None
        had_pose, self._search, self.last_search = self._frozen is not None or not self._rejection, None, search
        self._weigh(search.found, search.survey is not None)
        if search.tracker is not None and not self._refusal:
            self._consider(search.tracker, search)
        if had_pose or self._rejection:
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
        self._wants_replacement, self._search = True, None

    def add_target(self, name: str, point: np.ndarray, stamp_ns: int | None = None) -> None:
        """A pre-operative point; or, with a stamp, one in the clouds' frame at that time."""
        if stamp_ns is not None:
            if (pose := self.pose()) is None:
                raise InputError("a target cannot be pointed at while there is no pose")
            fitted, now = self._fit_at(stamp_ns), self._fits[-1][1]
            point = pose.estimate.origins(point[None] if self._frozen else now.move(fitted.origins(point[None])))[0]
        self.targets = with_target(self.targets, name, point, self.registrar.bundle)
        if self._tracker:
            self._tracker.blend.aim_at(self.targets)

    def add_probe(self, probe: Probe, stamp_ns: int) -> None:
        """Points in the clouds' frame at that time. They count from the next frame."""
        if self._has_tracked and (self._tracker is None or not self._tracker.is_following):
            raise InputError("a probe point cannot be attached to the liver while that is lost")
        self.probe.add(probe, self._fit_at(stamp_ns) if self._has_tracked else None)

    @property
    def wants_completion(self) -> bool:
        """Whether a completion of the newest frame would be searched."""
        return bool(self._rejection) or self._wants_replacement or self._check_is_due()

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
        rejection, search = self._rejection, self.last_search
        if rejection and self._refusal:
            is_own = rejection.code in (Reason.NO_DATA, Reason.WIDE_BOUND, Reason.PROBE)
            why = self._refusal.reason
            if search and search.guidance:  # With any refusal, for a small view can pass for any fault.
                why = why.replace(SHOW_MORE, "show more") + f" ({search.guidance})"
            reason = f"{rejection.reason}; the last search was refused: {why}"
            rejection = Verdict(rejection.code if is_own else self._refusal.code, reason)
        if self._silent:
            before = f"; {rejection.reason}" if rejection else ""
            rejection = Verdict(Reason.NO_DATA, f"no clouds are arriving{before}")
        if frozen and not self._silent:
            reason = "the pose is frozen and is not checked against the camera"
            reason += f"; unfrozen it would be lost: {rejection.reason}" if rejection else ""
            return Status(State.TRACKING, reason, stamp_ns, True, {}, Reason.FROZEN)
        if rejection:
            state = State.LOST if self._has_tracked else State.SEARCHING
            figures = {"seen_share": search.seen_share} if search else {}
            return Status(state, rejection.reason, stamp_ns, frozen, figures, rejection.code)
        assert self._tracker is not None
        left_out = ", ".join(dict.fromkeys(name for name, _, is_used in self.probe.rows if is_used is False))
        reason = "following the liver" + (f"; probe points are left out: {left_out}" if left_out else "")
        return Status(State.TRACKING, reason, stamp_ns, False, self._tracker.pose.figures, Reason.OK)

    def pose(self) -> Pose | None:
        """For the newest frame."""
        pose = self._frozen or (None if self._tracker is None or self._rejection else self._tracker.pose)
        return pose and replace(pose, stamp_ns=self._stamp_ns)

    @property
    def _stamp_ns(self) -> int:
        return self._ticks[-1].frame.stamp_ns if self._ticks else 0

    def _follow(self, tracker: Tracker) -> None:
        if self.probe.is_new:
            self.probe.apply(tracker)
            tracker.blend.start_from(tracker.pose.estimate, tracker.fitted)
        was_tracking = not self._rejection
        self._rejection = tracker.follow(self._ticks[-1], self.settings) or self.probe.rejection
        if tracker.is_following:
            self._fits.append((self._stamp_ns, tracker.fitted))
        if self._rejection and was_tracking:  # what earlier searches and completions said was about another scene
            self._refusal = self._offered = None
        elif not self._rejection and self._dissent is not None:
            self._rejection = _DISPUTED

    def _fit_at(self, stamp_ns: int) -> Estimate:
        """No stamp stands for now."""
        return min(reversed(self._fits), key=lambda each: abs(each[0] - stamp_ns) * bool(stamp_ns))[1]

    def _weigh(self, found: Registration, is_of_the_map: bool) -> None:
        """Adds a search to what the earlier ones said, and drops a pose that they keep refusing."""
        verdict, is_accepted, tracked = found.verdict, found.accepted, None if self._rejection else self._tracker
        share = found.evidence.visible_share if found.evidence else None
        # A view that has shrunk since the registration cannot speak against it.
        in_view = 1.0 if is_of_the_map or not tracked else tracked.pose.figures["visible_share"]
        has_shrunk = tracked and min(in_view, (share or 1) / tracked.searched_share) <= 0.8
        if is_accepted or not (verdict.code in (Reason.WIDE_BOUND, Reason.TOO_SMALL) or has_shrunk):
            self._tally.add(verdict, share or 0.0)
        self._tally.weigh_suspicion(verdict, bool(self._tracker and self._tracker.may_be_covered))
        self._refusal = None if is_accepted else verdict
        if not self._tally.is_confirmed:
            self._refusal = self._refusal or Verdict(Reason.UNCONFIRMED, "it only just passes, and needs another")
            if tracked:
                self.probe.let_go(tracked.fitted)
                self._tracker, self._rejection = None, Verdict(Reason.SEARCHING, "the tracked pose was dropped")

    def _consider(self, found: Tracker, search: Search) -> None:
        """Adopt a search's result unless the newest frame, or what is known of the liver, speaks against it."""
        known = None if self._wants_replacement else self._tracker
        found.blend.aim_at(self.targets)
        # A map may hold a liver that is no longer in view, so even its own frame has yet to bear the pose out.
        needs_a_frame = search.later or search.survey
        if rejection := found.follow(self._ticks[-1], self.settings) if needs_a_frame else found.refresh():
            self._refusal = Verdict(rejection.code, f"the newest frame does not bear it out: {rejection.reason}")
        elif known and known.may_be_covered and known.agrees_with(found, 2) and not self._tally.rules_out_cover:
            self._refusal = Verdict(Reason.COVERED, "the surface has risen; if nothing covers it, call liver/register")
        elif known is None or (self._rejection and self._rejection is not _DISPUTED):
            if known and known.is_following:
                found.heed(known)
            self._adopt(found, None)
        elif known.agrees_with(found):
            self._dissent = None
            known.heed(found)
            found.heed(known)
            if known.is_bettered_by(found):
                self._adopt(found, None)
                found.take_over_from(known)
            elif search.survey is None:
                known.note_checked()
        else:
            # Either may be wrong, so there is no pose until the next search agrees with one of them.
            earlier, self._dissent = self._dissent, apply(invert(known.pose.T_scan_preop), found.placements())
            apart_mm = mean_distance(known.placements(), found.placements())
            self._rejection = _DISPUTED
            if earlier is not None and mean_distance(earlier, self._dissent) < apart_mm / 2:
                self._adopt(found, Verdict(Reason.MOVED, f"two searches found the liver {apart_mm:.0f} mm away"))

    def _adopt(self, found: Tracker, rejection: Verdict | None) -> None:
        """A `rejection` takes the state through `lost` until the next frame, so that no jump is silent."""
        old = self._tracker
        self.probe.hand_over(old if old and old.is_following else None, found)
        self._fits = deque([(self._stamp_ns, found.fitted)], KEPT_FRAMES)
        self._tracker, self._rejection = found, found.refresh() or rejection or self.probe.rejection
        self._dissent, self._wants_replacement, self._has_tracked = None, False, True

    def _check_is_due(self) -> bool:
        urgent = self._refusal or (self._tracker and self._tracker.is_stale)
        return self._arrivals_s[-1] - self._searched_s >= self.settings.check_period_s / (4 if urgent else 1)
