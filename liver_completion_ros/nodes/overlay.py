"""`liver/overlay`. It is drawn on a thread of its own, and only while someone subscribes."""

import time
from collections.abc import Callable
from functools import partial

import rclpy
from rclpy.node import Node
from rclpy.signals import SignalHandlerOptions
from sensor_msgs.msg import Image

from liver_completion_ros.messages.cdr import Header
from liver_completion_ros.messages.images import image_bytes
from liver_completion_ros.nodes.worker import Worker
from liver_completion_ros.patient.anatomy import Anatomy
from liver_completion_ros.reports.overlay import Sight, draw_overlay

_PERIOD_S = 0.2


class Overlay:
    def __init__(self, node: Node) -> None:
        # An image is three times the shared memory that Fast DDS gives a participant by default. Sent by the node
        # itself, it would overwrite poses, which then come seconds late. A context has a participant of its own.
        self._context, self._worker = rclpy.Context(), Worker(node)
        rclpy.init(args=[], context=self._context, signal_handler_options=SignalHandlerOptions.NO)
        self._sender = Node(
            f"_{node.get_name()}_overlay",
            namespace=node.get_namespace(),
            context=self._context,
            enable_rosout=False,
            start_parameter_services=False,
        )
        self._images = self._sender.create_publisher(Image, node.resolve_topic_name("liver/overlay"), 1)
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
            self._worker.start(partial(self._send, anatomy, header, sight()), lambda _: None)

    def end(self, reason: str) -> None:
        """A viewer keeps the last picture, which must not be one with a pose."""
        last, self._last = self._last, None
        if last and self.is_wanted:
            self._worker.run(partial(self._send, *last, Sight("lost", reason)))  # after any that is under way

    def close(self) -> None:
        self._worker.finishes_within(1.0)
        self._sender.destroy_node()
        self._context.shutdown()

    def _send(self, anatomy: Anatomy, header: Header, sight: Sight) -> None:
        self._images.publish(image_bytes(header, draw_overlay(anatomy, sight)))
