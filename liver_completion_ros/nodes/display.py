"""What registration_node shows in RViz: the anatomy while the liver is tracked, and the status in words."""

import textwrap
import time

import numpy as np
from rclpy.node import Node
from visualization_msgs.msg import Marker, MarkerArray

from liver_completion_ros.live.blend import Pose
from liver_completion_ros.live.status import State, Status
from liver_completion_ros.messages import markers
from liver_completion_ros.messages.cdr import Header
from liver_completion_ros.patient.anatomy import Anatomy

# The anatomy is drawn in the liver's frame, so tf moves it. Only its deformation waits for the next message.
_REFRESH_S = 0.5
_COLOURS = {State.TRACKING: (0.3, 1, 0.3, 1), State.SEARCHING: (1, 0.8, 0.2, 1), State.LOST: (1, 0.25, 0.25, 1)}


class Display:
    def __init__(self, node: Node) -> None:
        self._anatomy = node.create_publisher(MarkerArray, "liver/anatomy", 1)
        self._text = node.create_publisher(Marker, "liver/status_text", 1)
        self._shown_s: float | None = None
        self._camera: tuple[Header, np.ndarray] | None = None

    def load(self, anatomy: Anatomy, liver_frame: str) -> None:
        self._surfaces, self._liver_frame = markers.coarse_anatomy(anatomy), liver_frame

    def show_anatomy(self, pose: Pose, timeout_s: float) -> None:
        is_due = self._shown_s is None or time.monotonic() - self._shown_s >= _REFRESH_S
        if is_due and self._anatomy.get_subscription_count():
            self._shown_s, header = time.monotonic(), Header(pose.stamp_ns, self._liver_frame)
            shown = markers.anatomy_markers(self._surfaces, pose.estimate.deform)
            self._anatomy.publish(markers.marker_array_bytes(header, shown, _REFRESH_S + timeout_s))

    def place_status(self, header: Header, viewpoint: np.ndarray) -> None:
        self._camera = header, viewpoint

    def show_status(self, status: Status) -> None:
        if status.state is not State.TRACKING and self._shown_s is not None:
            self._shown_s = None
            header = Header(status.stamp_ns, self._liver_frame)
            self._anatomy.publish(markers.marker_array_bytes(header, markers.NO_ANATOMY))
        if self._camera is not None and self._text.get_subscription_count() > 0:
            header, viewpoint = self._camera
            is_frozen = status.frozen and status.state is State.TRACKING
            colour = _COLOURS[State.SEARCHING if is_frozen else status.state]
            words = f"{'FROZEN' if is_frozen else status.state.upper()}\n{textwrap.fill(status.reason, 50)}"
            marker = markers.Marker("status", colour, text=words, position_mm=viewpoint)
            self._text.publish(markers.marker_bytes(header, marker, _REFRESH_S))
