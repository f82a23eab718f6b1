"""`liver/overlay`. It is drawn on a thread of its own, and only while someone subscribes."""

import time
from collections.abc import Callable
from functools import partial

from rclpy.node import Node
from sensor_msgs.msg import Image

from liver_completion_ros.messages.cdr import Header
from liver_completion_ros.messages.images import image_bytes
from liver_completion_ros.nodes.worker import Worker
from liver_completion_ros.patient.anatomy import Anatomy
from liver_completion_ros.reports.overlay import Sight, draw_overlay

_PERIOD_S = 0.2


class Overlay:
    def __init__(self, node: Node) -> None:
        self._images, self._worker = node.create_publisher(Image, "liver/overlay", 1), Worker(node)
        self._drawn_s, self.count = float("-inf"), 0
        self._last: tuple[Anatomy, Header] | None = None

    @property
    def is_wanted(self) -> bool:
        return self._images.get_subscription_count() > 0

    def show(self, anatomy: Anatomy, header: Header, sight: Callable[[], Sight]) -> None:
        """Does nothing while the last one is being drawn, or is recent."""
        if self._worker.idle and time.monotonic() - self._drawn_s >= _PERIOD_S and self.is_wanted:
            self._drawn_s, self._last = time.monotonic(), (anatomy, header)
            self.count += 1
            self._worker.start(partial(_drawn, anatomy, header, sight()), self._images.publish)

    def end(self, reason: str) -> None:
        """A viewer keeps the last picture, which must not be one with a pose."""
        self._worker.discard()
        last, self._last = self._last, None
        if last and self.is_wanted:
            self._images.publish(_drawn(*last, Sight("lost", reason)))


def _drawn(anatomy: Anatomy, header: Header, sight: Sight) -> bytes:
    return image_bytes(header, draw_overlay(anatomy, sight))
