"""Holds each message until what belongs to it has come."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

from rclpy.qos import DurabilityPolicy, QoSProfile
from tf2_msgs.msg import TFMessage

from liver_completion_ros.errors import InputError, NotYet
from liver_completion_ros.live.settings import IntakeSettings
from liver_completion_ros.messages.transform_tree import TransformTree
from liver_completion_ros.nodes.base import LiverNode

Item = TypeVar("Item")
Joined = TypeVar("Joined")
_MOST_WAITING = 16
_RETRY_S = 0.005


class Intake(Generic[Item, Joined]):
    """Delivers an item once `join` has all that it needs for it. With `newest_only`, that overtakes the older ones."""

    def __init__(
        self,
        node: LiverNode,
        join: Callable[[Item], Joined],
        deliver: Callable[[Joined], None],
        newest_only: bool = True,
    ) -> None:
        self._node, self._join, self._deliver, self._newest_only = node, join, deliver, newest_only
        self._waiting: list[tuple[float, Item]] = []  # since when
        self._retry = node.create_timer(_RETRY_S, self._poll, clock=node.steady_clock)
        self._retry.cancel()
        self._subscriptions: list[Any] = []

    def listen_to_tf(self, tree: TransformTree) -> None:
        latched = QoSProfile(depth=100, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        for topic, qos in ("/tf", 100), ("/tf_static", latched):
            add = partial(tree.add, is_static=qos is latched)
            self._subscriptions.append(self._node.create_subscription(TFMessage, topic, add, qos))

    def add(self, item: Item) -> None:
        self._waiting.append((time.monotonic(), item))
        self._poll()

    def close(self) -> None:
        self._node.destroy_timer(self._retry)
        for subscription in self._subscriptions:
            self._node.destroy_subscription(subscription)

    def _poll(self) -> None:
        oldest_s, ready = time.monotonic() - self._node.settings[IntakeSettings].max_wait_s, list[Joined]()
        waiting, self._waiting = self._waiting, []
        while waiting and not (ready and self._newest_only):
            since_s, item = waiting.pop(-1 if self._newest_only else 0)
            try:
                ready.append(self._join(item))
            except InputError as error:
                has_room = len(self._waiting) < _MOST_WAITING or not self._newest_only
                if isinstance(error, NotYet) and since_s > oldest_s and has_room:
                    self._waiting.insert(0 if self._newest_only else len(self._waiting), (since_s, item))
                else:
                    self._node.health.note_drop(str(error))
        if self._waiting:
            self._retry.reset()
        else:
            self._retry.cancel()
        for joined in ready:
            self._deliver(joined)
