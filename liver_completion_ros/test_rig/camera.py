"""A simulated depth camera that remembers the truth of each cloud that it sends."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from rclpy.qos import QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import PointCloud2

from liver_completion_ros.messages.cdr import Header, Writer
from liver_completion_ros.messages.clouds import cloud_bytes
from liver_completion_ros.simulation.scenes import Shot
from liver_completion_ros.test_rig.rig import Rig, wait_for

CAMERA_FRAME = "camera_depth_optical_frame"
_LIVER_RED = np.array(0xFFA03C32, np.uint32).view(np.float32)  # opaque, so as a float it is a NaN


class Cloud(NamedTuple):
    data: bytes  # a serialized PointCloud2, or Image
    T_camera_preop: np.ndarray | None  # None if no liver is in it

    @classmethod
    def of(cls, shot: Shot, points: int | None = None, stamp_ns: int = 0) -> Cloud:
        """The whole frame, or that many points of the liver alone."""
        xyz_m = shot.xyz_m if points is None else shot.segmented(points)
        data = cloud_bytes(Header(stamp_ns, CAMERA_FRAME), xyz_m, rgb=_LIVER_RED)
        return cls(data, shot.T_camera_preop if shot.liver_mask.any() else None)


class Sent(NamedTuple):
    at_s: float
    T_camera_preop: np.ndarray | None


class Camera:
    def __init__(self, rig: Rig, topic: str = "/points", reliable: bool = True, kind: type = PointCloud2) -> None:
        reliability = ReliabilityPolicy.RELIABLE if reliable else ReliabilityPolicy.BEST_EFFORT
        self.publisher = rig.node.create_publisher(kind, topic, QoSProfile(depth=2, reliability=reliability))
        self.sent: dict[int, Sent] = {}  # by stamp
        self.stopping = threading.Event()  # ends `play`

    def connected(self) -> Camera:
        wait_for(self.publisher.get_subscription_count)
        return self

    def send(self, view: Cloud, stamp_ns: int | None = None) -> int:
        """Returns the stamp, which is now unless one is given."""
        stamp_ns = time.time_ns() if stamp_ns is None else stamp_ns
        self.sent[stamp_ns] = Sent(time.monotonic(), view.T_camera_preop)
        writer = Writer()
        writer.time(stamp_ns)
        self.publisher.publish(bytes(writer) + memoryview(view.data)[len(writer) :])
        return stamp_ns

    def play(self, views: Sequence[Cloud], rate_hz: float, seconds: float) -> list[int]:
        """Send the views in a loop, and return the stamps. Like a camera, it skips frames rather than fall behind."""
        started_s, stamps = time.monotonic(), []
        while (frame := int((time.monotonic() - started_s) * rate_hz)) < seconds * rate_hz:
            stamps.append(self.send(views[frame % len(views)]))
            if self.stopping.wait(started_s + (frame + 1.001) / rate_hz - time.monotonic()):
                break
        return stamps
