"""A subscription that connects to any publisher, and can say why nothing comes."""

from collections.abc import Callable
from typing import Any

from rclpy.node import Node
from rclpy.qos import QoSProfile, ReliabilityPolicy


class Input:
    """Keeps only the newest `depth` messages. It is reliable while every publisher is, and best-effort otherwise.

    Best-effort alone would connect to both kinds, but loses a large cloud whenever it loses one fragment of it.
    """

    def __init__(self, node: Node, message_type: type, topic: str, callback: Callable[[Any], None], depth: int) -> None:
        self._depth = depth
        self._node, self._type, self._topic, self._callback = node, message_type, topic, callback
        self._subscription = self._subscribe(self._fitting_reliability())

    def follow_publishers(self) -> None:
        reliability = self._fitting_reliability()
        if reliability != self._subscription.qos_profile.reliability:
            self.close()
            self._subscription = self._subscribe(reliability)

    @property
    def is_named(self) -> bool:
        """Whether it has a publisher, or has been remapped."""
        return (
            bool(self._publishers())
            or self._subscription.topic_name.rpartition("/")[2] != self._topic.rpartition("/")[2]
        )

    def why_silent(self) -> str:
        name, kind = self._subscription.topic_name, self._type.__name__
        sent = {publisher.topic_type.rpartition("/")[2] for publisher in self._publishers()}
        if kind in sent:
            return (
                f"{name} has a publisher, but no cloud arrives: its source has stopped, or large clouds are lost"
                " on the way (set the Fast DDS profile on the publisher)"
            )
        if sent:
            return f"{name} carries {', '.join(sorted(sent))}, not {kind}"
        graph = self._node.get_topic_names_and_types()
        topics = [topic for topic, types in graph if any(each.endswith(f"/{kind}") for each in types)]
        others = [topic for topic in topics if "/liver/" not in topic and self._node.count_publishers(topic)]
        hint = f" (clouds are published on {', '.join(others)})" if others else ""
        return f"no publisher on {name}: check the topic's name, the namespace and ROS_DOMAIN_ID{hint}"

    def close(self) -> None:
        self._node.destroy_subscription(self._subscription)

    def _publishers(self) -> list[Any]:
        return self._node.get_publishers_info_by_topic(self._topic)

    def _fitting_reliability(self) -> ReliabilityPolicy:
        offered = {publisher.qos_profile.reliability for publisher in self._publishers()}
        return ReliabilityPolicy.BEST_EFFORT if ReliabilityPolicy.BEST_EFFORT in offered else ReliabilityPolicy.RELIABLE

    def _subscribe(self, reliability: ReliabilityPolicy) -> Any:
        qos = QoSProfile(depth=self._depth, reliability=reliability)
        return self._node.create_subscription(self._type, self._topic, self._callback, qos)
