"""registration_node's probe points and new targets: their topics and services, and the targets' names."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from geometry_msgs.msg import PointStamped
from std_msgs.msg import String
from std_srvs.srv import Trigger
from visualization_msgs.msg import Marker

from liver_completion_ros.live.follower import Follower
from liver_completion_ros.live.settings import ProbeSettings
from liver_completion_ros.messages.pointers import POINTER_TOPICS, Pointers
from liver_completion_ros.messages.transform_tree import TransformTree
from liver_completion_ros.nodes.base import LATCHED, LiverNode
from liver_completion_ros.nodes.intake import Intake

_TYPES = {kind.__name__: kind for kind in (Marker, PointStamped)}
_QUEUED = 200


class PointerInputs:
    def __init__(self, node: LiverNode) -> None:
        self._node, self._names = node, node.create_publisher(String, "liver/target_names", LATCHED)
        for request in "list_probe", "clear_probe":
            node.create_service(Trigger, f"liver/{request}", partial(self._serve, request))

    def start(self, follower: Follower, liver_frame: str) -> None:
        node, self._follower = self._node, follower
        self._tree, self._has_tf = TransformTree(), False
        self._intake = Intake[Callable[[], None], None](node, lambda take: take(), self._announce, newest_only=False)
        self._pointers = Pointers(follower, self._tree, liver_frame)
        for topic, kind in POINTER_TOPICS.items():
            node.listen(_TYPES[kind.rpartition("/")[2]], topic, partial(self._on_message, topic), _QUEUED)
        self._announced: tuple[str, ...] | None = None
        self._announce()

    def stop(self) -> None:
        self._intake.close()

    def beat(self) -> None:
        """A robot's /tf is a load on every frame, so it is read only once someone may send a point."""
        if not self._has_tf and any(
            self._node.count_publishers(self._node.resolve_topic_name(each)) for each in POINTER_TOPICS
        ):
            self._intake.listen_to_tf(self._tree)
            self._has_tf = True

    def _on_message(self, topic: str, message: Any) -> None:
        self.beat()
        self._intake.add(partial(self._pointers.take, topic, message, self._node.settings[ProbeSettings]))

    def _announce(self, _: None = None) -> None:
        if self._announced != (names := self._follower.targets.names):
            self._announced = names
            self._names.publish(String(data=json.dumps(names)))

    def _serve(self, request: str, _: Trigger.Request, reply: Trigger.Response) -> Trigger.Response:
        if not self._node.active:
            return Trigger.Response(message="registration_node is not active")
        if request == "clear_probe":
            self._follower.probe.clear()
        return Trigger.Response(success=True, message=json.dumps([row._asdict() for row in self._follower.probe.rows]))
