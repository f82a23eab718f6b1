"""Follows the liver through the patches, and publishes a pose for each one that can be trusted."""

import time
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from diagnostic_msgs.msg import DiagnosticStatus
from geometry_msgs.msg import PoseWithCovarianceStamped
from sensor_msgs.msg import PointCloud2
from std_srvs.srv import Trigger
from tf2_msgs.msg import TFMessage

from liver_completion_ros.api import checked_landmarks
from liver_completion_ros.errors import InputError
from liver_completion_ros.geometry.clouds import Completion
from liver_completion_ros.live.blend import Pose
from liver_completion_ros.live.follower import Follower
from liver_completion_ros.live.frames import Frame
from liver_completion_ros.live.memory import release_free_pages
from liver_completion_ros.live.search import Search
from liver_completion_ros.live.settings import IntakeSettings, ProbeSettings, TrackingSettings
from liver_completion_ros.live.status import State, Status
from liver_completion_ros.messages import handover, poses
from liver_completion_ros.messages.cdr import NS_PER_S, Header
from liver_completion_ros.nodes.base import LiverNode
from liver_completion_ros.nodes.display import Display
from liver_completion_ros.nodes.overlay import Overlay
from liver_completion_ros.nodes.pointer_inputs import PointerInputs
from liver_completion_ros.nodes.settings import RegistrationSettings, RegistrationSetup
from liver_completion_ros.patient.bundle import Bundle
from liver_completion_ros.registration.registrar import Registrar
from liver_completion_ros.registration.settings import RegistrationOptions
from liver_completion_ros.registration.verdict import Reason
from liver_completion_ros.reports import overlay
from liver_completion_ros.reports.live_sight import live_sight

_LEVELS = {
    State.TRACKING: DiagnosticStatus.OK,
    State.SEARCHING: DiagnosticStatus.WARN,
    State.LOST: DiagnosticStatus.ERROR,
}
_NOT_ACTIVE = "registration_node is not active"
_OTHER_BUNDLE = "completion_node has a different bundle: start both nodes with the same `patient`"


class RegistrationNode(LiverNode):
    def __init__(self) -> None:
        super().__init__(
            "registration_node",
            RegistrationSetup,
            RegistrationSettings,
            TrackingSettings,
            IntakeSettings,
            ProbeSettings,
        )
        self._tf = self.create_publisher(TFMessage, "/tf", 100)
        self._poses = self.create_publisher(PoseWithCovarianceStamped, "liver/pose", 10)
        self._targets = self.create_publisher(PointCloud2, "liver/targets", 10)
        self._statuses = self.create_publisher(DiagnosticStatus, "liver/status", 10)
        self._display, self._overlay, self._pointers = Display(self), Overlay(self), PointerInputs(self)
        self._announced: tuple[object, ...] = ()
        self._resets = 0
        for request in "register", "freeze", "release", "reset":
            self.create_service(Trigger, f"liver/{request}", partial(self._serve, request))

    def load(self, bundle: Bundle) -> None:
        setup = self.settings[RegistrationSetup]
        targets = checked_landmarks(Path(setup.targets).expanduser() if setup.targets else None, bundle)
        self._follower = Follower(Registrar(bundle, self._options()), self.settings[TrackingSettings], targets)
        self._display.load(bundle.anatomy, setup.liver_frame)
        overlay.warm_up(bundle.anatomy)
        self._follower.registrar.warm_up()

    def unload(self) -> None:
        del self._follower

    def start(self) -> None:
        self._follower.reset()
        self._refusal = ""
        self._frame: Frame | None = None
        self._scene: PointCloud2 | None = None
        self.listen(PointCloud2, "liver/patch", self._on_patch)
        self.listen(PointCloud2, "liver/scene", partial(setattr, self, "_scene"))
        self.listen(PointCloud2, "liver/completed", self._on_completion)
        self._pointers.start(self._follower, self.settings[RegistrationSetup].liver_frame)

    def stop(self) -> None:
        self._pointers.stop()
        self._announce()
        self._overlay.end(_NOT_ACTIVE)

    def destroy_node(self) -> None:
        self._overlay.close()
        super().destroy_node()

    def beat(self) -> None:
        if self.active:
            self._follower.settings = self.settings[TrackingSettings]
            self._follower.registrar.options = self._options()
            self._follower.tick(time.monotonic())
            self._pointers.beat()
            self._draw()
        self._announce(always=True)

    def describe(self) -> tuple[bytes, str, dict[str, object]]:
        status = self._status()
        values: dict[str, object] = {"device": "cpu", "state": status.state, "overlays": self._overlay.count}
        return _level(status), f"{status.state}: {status.reason}", values

    def _options(self) -> RegistrationOptions:
        setup, settings = self.settings[RegistrationSetup], self.settings[RegistrationSettings]
        chosen = asdict(settings) | {"allow_unvalidated": setup.allow_unvalidated}
        return RegistrationOptions(setup.method, setup.solver, **chosen)

    def _on_patch(self, cloud: PointCloud2) -> None:
        header = Header.of(cloud)
        self.health.note_cloud(header.stamp_ns)
        self._check_sender(cloud, header)
        frame = self._frame = handover.read_patch(cloud)
        if len(frame.points):
            self._refusal = ""
        self._display.place_status(header, frame.viewpoint)
        self._publish(self._follower.step(frame, time.monotonic()))

    def _draw(self) -> None:
        """On the heartbeat, so that a picture with a pose is never the last word."""
        if frame := self._frame:
            anatomy, header = self._follower.registrar.bundle.anatomy, Header(frame.stamp_ns, frame.frame_id)
            self._overlay.show(anatomy, header, partial(live_sight, self._follower, frame, self._refusal))

    def _on_completion(self, cloud: PointCloud2) -> None:
        header = Header.of(cloud)
        self._check_sender(cloud, header)
        scene, self._scene = self._scene, None
        survey = handover.read_survey(scene) if scene and Header.of(scene) == header else None
        self._follower.offer(header.stamp_ns, Completion(*handover.read_completion(cloud)), survey)
        self._publish(None)

    def _on_search(self, search: Search) -> None:
        self._publish(self._follower.finish(search, time.monotonic()))

    def _check_sender(self, cloud: PointCloud2, header: Header) -> None:
        if handover.is_from_another_bundle(cloud, self.bundle_id):
            self._follower.reset()
            self._refusal = _OTHER_BUNDLE
            raise InputError(_OTHER_BUNDLE)
        if header.frame_id in ("", self.settings[RegistrationSetup].liver_frame):
            raise InputError(f"the cloud's frame_id is {header.frame_id!r}, which cannot be the liver's parent in tf")

    def _publish(self, pose: Pose | None) -> None:
        """After each call to the follower: say what changed, send the pose if there is one, and search if due."""
        self._announce()
        if pose is not None:
            header = Header(pose.stamp_ns, self._follower.frame_ids.current)
            liver_frame = self.settings[RegistrationSetup].liver_frame
            self._tf.publish(poses.tf_bytes(header, pose.T_scan_preop, liver_frame, pose.target_names, pose.targets_mm))
            self._poses.publish(poses.pose_bytes(header, pose.T_scan_preop, pose.covariance))
            self._targets.publish(poses.targets_bytes(header, pose.targets_mm, pose.bounds_mm))
            self.health.note_output(pose.stamp_ns)
            self._display.show_anatomy(pose, self._follower.timeout_s)
        if self.worker.idle and (search := self._follower.next_search()):
            self.worker.start(partial(_search, search), self._on_search)

    def _status(self) -> Status:
        if not self.active:
            return Status(State.LOST, _NOT_ACTIVE, 0, False, {}, Reason.INACTIVE)
        status = self._follower.status
        return replace(status, reason=self._refusal, code=Reason.NO_DATA) if self._refusal else status

    def _announce(self, always: bool = False) -> None:
        """A change of state does not wait for the heartbeat."""
        status = self._status()
        wants_completion = status.state is not State.TRACKING or self._follower.wants_completion
        summary = status.state, status.frozen, wants_completion
        if summary == self._announced and not always:
            return
        self._announced = summary
        values = {
            "state": status.state,
            "reason": status.reason,
            "reason_code": status.code,
            "stamp": "{}.{:09d}".format(*divmod(status.stamp_ns, NS_PER_S)),
            "frozen": status.frozen,
            "wants_completion": wants_completion,
            "wants_colours": self._overlay.is_wanted,
            "resets": self._resets,
        }
        message = f"{status.state}: {status.reason}"
        self._statuses.publish(self.status_message(_level(status), message, values | status.figures))
        self._display.show_status(status)

    def _serve(self, request: str, _: Trigger.Request, reply: Trigger.Response) -> Trigger.Response:
        if not self.active:
            reply.message = _NOT_ACTIVE
            return reply
        self._resets += request == "reset"
        getattr(self._follower, "register_again" if request == "register" else request)()
        self._announce()
        status = self._status()
        reply.success = request != "freeze" or status.frozen
        reply.message = f"{status.state}: {status.reason}" if reply.success else "there is no pose to freeze"
        return reply


def _search(search: Search) -> Search:
    search.run()
    release_free_pages()
    return search


def _level(status: Status) -> bytes:
    return max(_LEVELS[status.state], DiagnosticStatus.WARN) if status.frozen else _LEVELS[status.state]
