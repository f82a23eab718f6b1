"""Shows registration_node's outputs in 3D Slicer, over OpenIGTLink, for as long as they can be trusted."""

import time
from collections.abc import Callable
from dataclasses import replace

from diagnostic_msgs.msg import DiagnosticStatus
from geometry_msgs.msg import PoseWithCovarianceStamped
from sensor_msgs.msg import PointCloud2
from std_msgs.msg import String
from visualization_msgs.msg import MarkerArray

from liver_completion_ros.messages.igtl import Encoder, View
from liver_completion_ros.nodes.base import HEARTBEAT_S, LATCHED, LiverNode
from liver_completion_ros.nodes.health import Health, read_values
from liver_completion_ros.nodes.igtl_mirror import Mirror
from liver_completion_ros.nodes.igtl_server import Server
from liver_completion_ros.nodes.settings import IgtlSetup
from liver_completion_ros.patient.bundle import Bundle

_FAREWELLS = 4


class _Health(Health):
    def trouble(self, why_silent: Callable[[], str]) -> str:
        """The usual advice is about cameras."""
        return super().trouble(lambda: "registration_node is silent: check it, the namespace and ROS_DOMAIN_ID")


class IgtlNode(LiverNode):
    def __init__(self) -> None:
        super().__init__("igtl_node", IgtlSetup)
        self.health = _Health(self)
        self._server: Server | None = None

    def load(self, bundle: Bundle) -> None:
        setup = self.settings[IgtlSetup]
        self._encoder, self._names = Encoder(bundle.anatomy, setup.liver_frame), bundle.anatomy.landmarks.names
        self._server = Server(setup.host, setup.port)
        if not self._server.is_loopback:
            self.get_logger().warning(f"Whoever reaches {setup.host}:{setup.port} gets the anatomy, unencrypted")

    def unload(self) -> None:
        if self._server is not None:
            for _ in range(_FAREWELLS if self._server.clients else 0):
                self._show(View("lost: igtl_node has stopped"))
                time.sleep(HEARTBEAT_S)
            self._server.close()
            self._server = None

    def close(self) -> bool:
        self.unload()
        return super().close()

    def start(self) -> None:
        self._mirror = Mirror(self.bundle_id, self._names)
        self._sent_ns: int | None = None
        self.listen(DiagnosticStatus, "liver/status", self._on_status)
        self.listen(PoseWithCovarianceStamped, "liver/pose", self._on_pose)
        self.listen(PointCloud2, "liver/targets", self._on_targets)
        self._others = [
            self.create_subscription(String, "liver/target_names", self._on_names, LATCHED),
            self.create_subscription(MarkerArray, "liver/anatomy", self._on_anatomy, 1, raw=True),
        ]

    def stop(self) -> None:
        while self._others:
            self.destroy_subscription(self._others.pop())

    def beat(self) -> None:
        """Says everything again: for a client that is new, and because Slicer can overlook a single message."""
        self._show(self._view())

    def describe(self) -> tuple[bytes, str, dict[str, object]]:
        view, clients = self._view(), self._server.clients if self._server else 0
        level = DiagnosticStatus.WARN if view.T_scan_preop is None or view.frozen else DiagnosticStatus.OK
        return level, view.status, {"device": "cpu", "clients": clients}

    def _view(self) -> View:
        return self._mirror.view(time.monotonic()) if self.active else View("lost: igtl_node is not active")

    def _show(self, view: View) -> None:
        if self._server is not None and self._server.clients:
            if view.T_scan_preop is None:
                view = replace(view, stamp_ns=self.get_clock().now().nanoseconds)
            self._server.send(self._encoder.everything(view))

    def _on_status(self, status: DiagnosticStatus) -> None:
        self.health.note_cloud(0)  # This node's steady input. It has no stamp.
        before = self._view()
        self._mirror.add_status(status.hardware_id, read_values(status), time.monotonic())
        after = self._view()
        if before.T_scan_preop is not None and (after.T_scan_preop is None or after.frozen != before.frozen):
            self._show(after)  # A loss does not wait for the heartbeat.

    def _on_pose(self, pose: PoseWithCovarianceStamped) -> None:
        self._mirror.add_pose(pose, time.monotonic())
        self._pass_on()

    def _on_targets(self, cloud: PointCloud2) -> None:
        self._mirror.add_targets(cloud, time.monotonic())
        self._pass_on()

    def _on_names(self, names: String) -> None:
        self._mirror.add_names(names.data)

    def _on_anatomy(self, data: bytes) -> None:
        self._mirror.add_anatomy(data, time.monotonic())

    def _pass_on(self) -> None:
        view = self._view()
        if self._server is not None and view.T_scan_preop is not None and view.stamp_ns != self._sent_ns:
            self._sent_ns = view.stamp_ns
            self._server.send(self._encoder.pose(view))
            self.health.note_output(view.stamp_ns)
