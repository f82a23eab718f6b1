"""Probe points and new targets, from Markers and PointStamped in any frame that tf knows, into the live core."""

from typing import Any

import numpy as np

from liver_completion_ros.errors import InputError, NotYet
from liver_completion_ros.geometry.transforms import apply
from liver_completion_ros.live.follower import Follower
from liver_completion_ros.live.settings import ProbeSettings
from liver_completion_ros.messages.cdr import MM_PER_M, Header
from liver_completion_ros.messages.markers import ADD, DELETE_ALL
from liver_completion_ros.messages.poses import read_transform
from liver_completion_ros.messages.transform_tree import TransformTree
from liver_completion_ros.patient.probe import named_probe

_MARKER, _POINT = "visualization_msgs/msg/Marker", "geometry_msgs/msg/PointStamped"
_ADD_TARGET, _CLICKED, _PROBE = "liver/add_target", "liver/clicked_point", "liver/probe"
# Each topic's type. Probe points come last, for one may be named after a new target.
POINTER_TOPICS = {_ADD_TARGET: _MARKER, _CLICKED: _POINT, _PROBE: _MARKER}


class Pointers:
    """A call that raises `NotYet` has changed nothing."""

    def __init__(self, follower: Follower, tree: TransformTree, liver_frame: str) -> None:
        self._follower, self._tree, self._liver_frame = follower, tree, liver_frame

    def take(self, topic: str, message: Any, settings: ProbeSettings) -> None:
        """A message of one of the `POINTER_TOPICS`."""
        if topic == _PROBE:
            self._probe(message, settings)
        elif topic == _ADD_TARGET:
            self._target(message)
        else:
            self._click(message)

    def _probe(self, marker: Any, settings: ProbeSettings) -> None:
        """Its `ns` is the name of its `points`, or of its position if it has none. DELETEALL clears every point."""
        follower, header = self._follower, Header.of(marker)
        if marker.action == DELETE_ALL:
            return follower.probe.clear()
        if header.frame_id == self._liver_frame:
            raise InputError(
                f"a probe point measures where {self._liver_frame} is, so it cannot be given in that frame"
            )
        points, anatomy = _points_mm(marker), follower.registrar.bundle.anatomy
        points = self._in_the_clouds_frame(header, points)
        probe = named_probe([marker.ns] * len(points), points, anatomy, follower.targets, settings.accuracy)
        return follower.add_probe(probe, header.stamp_ns)

    def _target(self, marker: Any) -> None:
        """In the liver's frame it is a point of the CT. In any other it points at the tissue that is there now."""
        if len(points := _points_mm(marker)) > 1:
            raise InputError("a new target is one point")
        if (header := Header.of(marker)).frame_id == self._liver_frame:
            self._follower.add_target(marker.ns, points[0])
        else:
            self._follower.add_target(marker.ns, self._in_the_clouds_frame(header, points)[0], header.stamp_ns)

    def _click(self, clicked: Any) -> None:
        """RViz shows the deformed anatomy, even in the liver's frame."""
        header, point = Header.of(clicked), _mm([clicked.point])
        if header.frame_id == self._liver_frame and (pose := self._follower.pose()):
            self._follower.add_target("", apply(pose.T_scan_preop, point[0]), 0)
        else:
            self._follower.add_target("", self._in_the_clouds_frame(header, point)[0], header.stamp_ns)

    def _in_the_clouds_frame(self, header: Header, points: np.ndarray) -> np.ndarray:
        """A stamp of zero stands for the newest cloud's."""
        if not (frame := self._follower.frame_ids.current):
            raise NotYet("a point has come before the first cloud")
        stamp_ns = header.stamp_ns or self._follower.status.stamp_ns
        return apply(self._tree.lookup(frame, header._replace(stamp_ns=stamp_ns)), points)


def _points_mm(marker: Any) -> np.ndarray:
    if marker.action != ADD:
        raise InputError("a Marker's action must be ADD, or DELETEALL for probe points")
    position, turn = marker.pose.position, marker.pose.orientation
    if not len(marker.points):
        return _mm([position])
    if not any((turn.x, turn.y, turn.z)):  # RViz too takes an orientation of zeros for none.
        return _mm(marker.points) + _mm([position])
    return apply(read_transform(position, turn, "the Marker's pose"), _mm(marker.points))


def _mm(points: Any) -> np.ndarray:
    return MM_PER_M * np.array([(point.x, point.y, point.z) for point in points])
