"""What the overlay shows of the live core, in a node and in a replay."""

from dataclasses import replace

from liver_completion_ros.live.follower import Follower
from liver_completion_ros.live.frames import Frame
from liver_completion_ros.live.status import State
from liver_completion_ros.registration.verdict import Reason
from liver_completion_ros.reports.overlay import Sight

_FRESH_NS, _RECENT_NS = 1_500_000_000, 6_000_000_000


def live_sight(follower: Follower, frame: Frame, reason: str = "") -> Sight:
    """The newest frame with its pose; or else the last searched frame with its refused fit, if that is recent."""
    status, pose, search = follower.status, follower.pose(), follower.last_search
    state = "frozen" if status.code is Reason.FROZEN else str(status.state)
    sight = Sight(state, reason or status.reason, frame.points, frame.colours, frame.viewpoint, frame.rotation)
    if pose and status.state is State.TRACKING:
        sight = replace(sight, target_names=pose.target_names, targets=pose.targets_mm, bounds_mm=pose.bounds_mm)
        return replace(sight, estimate=pose.estimate, is_pose=True)
    if not (search and search.found and len(frame.points)) or search.found.accepted:
        return sight
    searched, found = search.tick.frame, search.found
    if 0 <= (age_ns := frame.stamp_ns - searched.stamp_ns) < _FRESH_NS:
        view = searched.points, searched.colours, searched.viewpoint, searched.rotation
        return Sight(state, sight.reason, *view, None if search.survey else found.liver_points, found.unchecked)
    # A slow search ends after its frame has gone stale. In a fixed frame, its fit still lies where it did.
    is_in_place = frame.rotation is not None and 0 <= age_ns < _RECENT_NS
    return replace(sight, estimate=found.unchecked) if is_in_place else sight
