"""What the nodes share: the lifecycle, the bundle, the heartbeat and /diagnostics."""

from collections.abc import Callable, Mapping
from functools import partial, partialmethod
from pathlib import Path
from typing import Any

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus
from lifecycle_msgs.srv import ChangeState
from rclpy.clock import Clock, ClockType
from rclpy.lifecycle import LifecycleNode, LifecycleState, TransitionCallbackReturn
from rclpy.qos import DurabilityPolicy, QoSProfile

from liver_completion_ros.errors import InputError
from liver_completion_ros.nodes.health import Health, key_values
from liver_completion_ros.nodes.inputs import Input
from liver_completion_ros.nodes.parameters import Parameters
from liver_completion_ros.nodes.settings import Setup
from liver_completion_ros.nodes.worker import Worker
from liver_completion_ros.patient.bundle import Bundle, load_bundle
from liver_completion_ros.registration.settings import usable_calibration

LATCHED = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
HEARTBEAT_S = 0.1
DIAGNOSTICS_PERIOD_S = 1.0
_PATIENCE_S = 2.0  # ros2 launch escalates after 5 s


class LiverNode(LifecycleNode):
    """Configuring loads the bundle and cleaning up frees it. Only an active node subscribes to anything."""

    def __init__(self, name: str, *settings: type) -> None:
        super().__init__(name)
        self.bundle_id = ""
        self.settings = Parameters(self, settings, lambda: bool(self.bundle_id))
        self.health = Health(self)
        self.worker = Worker(self)
        self._inputs: list[Input] = []
        self._failure: Exception | None = None
        self._diagnostics = self.create_publisher(DiagnosticArray, "/diagnostics", 10)
        # A paused bag stops simulated time, and that is just when the heartbeat has to speak.
        self.steady_clock = Clock(clock_type=ClockType.STEADY_TIME)
        self.create_timer(HEARTBEAT_S, self._heartbeat, clock=self.steady_clock)
        self.create_timer(DIAGNOSTICS_PERIOD_S, self._diagnose, clock=self.steady_clock)
        for service in self.services:
            if service.srv_type is ChangeState:
                service.callback = partial(self._change_state, service.callback)

    # What each node fills in.
    alternatives = 1  # how many of its first inputs can each be the main one
    load: Callable[[Bundle], None]
    unload: Callable[[], None]
    start: Callable[[], None]  # calls `listen`, for the main input first
    stop: Callable[[], None]
    beat: Callable[[], None]  # at each heartbeat, active or not
    describe: Callable[[], tuple[bytes, str, dict[str, object]]]  # the level, message and values for /diagnostics

    @property
    def active(self) -> bool:
        return bool(self._inputs)

    def listen(self, message_type: type, topic: str, callback: Callable[[Any], None], depth: int = 1) -> None:
        self._inputs.append(Input(self, message_type, topic, callback, depth))

    def status_message(self, level: bytes, message: str, values: Mapping[str, object]) -> DiagnosticStatus:
        about = {"name": self.get_fully_qualified_name(), "hardware_id": self.bundle_id}
        return DiagnosticStatus(level=level, message=message, values=key_values(values), **about)

    def autostart(self) -> None:
        """Raises what went wrong, which a lifecycle transition would keep to itself."""
        if self.settings[Setup].autostart:
            for trigger in self.trigger_configure, self.trigger_activate:
                trigger()
                if self._failure is not None:
                    raise self._failure

    def close(self) -> bool:
        """Returns whether the worker has finished too. A first compilation or a long search cannot be interrupted."""
        self._deactivate()
        finished = self.worker.finishes_within(_PATIENCE_S)
        self.destroy_node()
        return finished

    def _change_state(self, change: Callable, request: Any, reply: Any) -> Any:
        """rclpy raises at a transition that this state does not have, and the caller would wait for ever."""
        try:
            return change(request, reply)
        except RuntimeError:
            self.get_logger().warning(f"Refused lifecycle transition {request.transition.id}: not from this state")
            return ChangeState.Response(success=False)

    def _transition(self, action: Callable[["LiverNode"], None], _: LifecycleState) -> TransitionCallbackReturn:
        self._failure = None
        try:
            action(self)
        except Exception as error:
            self._failure = error
            return TransitionCallbackReturn.FAILURE
        return TransitionCallbackReturn.SUCCESS

    def _configure(self) -> None:
        bundle = _usable_bundle(self.settings[Setup])
        self.worker.run(lambda: self.load(bundle))
        self.bundle_id = bundle.id

    def _activate(self) -> None:
        self.start()
        self.get_logger().info(f"Active, with bundle {self.bundle_id}")

    def _deactivate(self) -> None:
        if self.active:
            while self._inputs:
                self._inputs.pop().close()
            self.worker.discard()
            self.stop()

    def _clean_up(self) -> None:
        self._deactivate()
        if self.bundle_id:
            self.bundle_id = ""
            self.unload()

    on_configure, on_activate = partialmethod(_transition, _configure), partialmethod(_transition, _activate)
    on_deactivate = partialmethod(_transition, _deactivate)
    on_cleanup = on_shutdown = partialmethod(_transition, _clean_up)

    def _why_silent(self) -> str:
        main = self._inputs[: self.alternatives]
        return next((each for each in main if each.is_named), main[0]).why_silent()

    def _heartbeat(self) -> None:
        self.beat()
        for each in self._inputs:
            each.follow_publishers()

    def _diagnose(self) -> None:
        level, message, values = self.describe() if self.active else (DiagnosticStatus.WARN, "not active", {})
        if self._failure is not None:
            level, message = DiagnosticStatus.ERROR, str(self._failure)
            self.get_logger().error(message, throttle_duration_sec=30.0)
        elif self.active and (trouble := self.health.trouble(self._why_silent)):
            level, message = max(level, DiagnosticStatus.WARN), trouble
        array = DiagnosticArray(status=[self.status_message(level, message, values | self.health.figures())])
        array.header.stamp = self.get_clock().now().to_msg()
        self._diagnostics.publish(array)


def _usable_bundle(setup: Setup) -> Bundle:
    if not setup.patient:
        raise InputError("the parameter `patient` is not set: add --ros-args -p patient:=BUNDLE")
    bundle = load_bundle(Path(setup.patient).expanduser())
    usable_calibration(bundle, setup.allow_unvalidated)
    return bundle
