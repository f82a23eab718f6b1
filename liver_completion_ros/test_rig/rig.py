"""Starts the nodes as processes, and listens to them as a robot would."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
import rclpy
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus
from rclpy.executors import SingleThreadedExecutor
from rclpy.serialization import deserialize_message
from rclpy.signals import SignalHandlerOptions
from tf2_msgs.msg import TFMessage

from liver_completion_ros.messages.cdr import Header
from liver_completion_ros.messages.poses import LIVER_FRAME, read_transform
from liver_completion_ros.nodes.health import read_values
from liver_completion_ros.test_rig.network import PROFILE_VARIABLE, use_private_network

Result = TypeVar("Result")
START_UP_S = 300.0  # The very first start compiles the kernels.
STAGES = ("completion", "registration")


@dataclass(frozen=True)
class Received:
    """A message that is decoded only if someone looks at it, so that listening costs the nodes little."""

    at_s: float
    data: bytes
    message_type: type

    @cached_property
    def message(self) -> Any:
        return deserialize_message(self.data, self.message_type)


@dataclass(frozen=True, eq=False)
class SeenPose:
    at_s: float
    header: Header
    T_scan_preop: np.ndarray


class Rig:
    """Use it in a `with` block, which ends every process that it started."""

    def __enter__(self) -> Rig:
        use_private_network()
        self.cleanup = ExitStack()
        self._context = rclpy.Context()
        rclpy.init(args=[], context=self._context, signal_handler_options=SignalHandlerOptions.NO)
        self.node = rclpy.create_node("rig", context=self._context, start_parameter_services=False)
        self._poses: dict[str, list[SeenPose]] = {}
        self._diagnostics: dict[str, DiagnosticStatus] = {}
        self._statuses: dict[str, deque[Received]] = {}
        self.node.create_subscription(TFMessage, "/tf", self._on_tf, 100)
        self.node.create_subscription(DiagnosticArray, "/diagnostics", self._on_diagnostics, 10)
        self._closing = False
        self._listener = threading.Thread(target=self._listen)
        self._listener.start()
        return self

    def __exit__(self, *_: object) -> None:
        with ExitStack() as last:
            last.callback(self._context.shutdown)
            last.callback(self.node.destroy_node)
            last.callback(self._listener.join)
            last.callback(setattr, self, "_closing", True)
            self.cleanup.close()

    def start(
        self, stage: str, namespace: str = "", remap: tuple[str, ...] = (), log: IO | None = None, **parameters: object
    ) -> subprocess.Popen:
        """Start "completion" or "registration"."""
        command = [*node_command(stage), "--ros-args", "--log-level", "warn", "-r", f"__ns:={namespace or '/'}"]
        for rule in remap:
            command += ["-r", rule]
        for name, value in parameters.items():
            command += ["-p", f"{name}:={json.dumps(value, default=str, ensure_ascii=False)}"]
        self._diagnostics.pop(f"{namespace}/{stage}_node", None)
        # As on a robot, only the camera has the profile for large clouds.
        environment = {name: value for name, value in os.environ.items() if name != PROFILE_VARIABLE}
        process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self.cleanup.callback(end, process)
        return process

    def start_both(self, bundle: Path, namespace: str = "", **parameters: Any) -> dict[str, subprocess.Popen]:
        """Returns once both are active."""
        processes = {stage: self.start(stage, namespace, patient=bundle, **parameters) for stage in STAGES}
        for stage, process in processes.items():
            self.wait_until_active(f"{namespace}/{stage}_node", process)
        return processes

    def wait_until_active(self, name: str, process: subprocess.Popen) -> None:
        wait_for(lambda: process.poll() is not None or "device" in self.diagnostics(name), START_UP_S)
        if process.returncode is not None:
            raise RuntimeError(f"{name} ended with status {process.returncode}")

    def record(self, message_type: type, topic: str, keep: int | None = None, qos: Any = 100) -> deque[Received]:
        """The topic's messages from now on, or the last `keep` of them."""
        received: deque[Received] = deque(maxlen=keep)

        def note(data: Any) -> None:
            received.append(Received(time.monotonic(), data, message_type))

        self.node.create_subscription(message_type, topic, note, qos, raw=True)
        return received

    def poses(self, liver_frame: str = LIVER_FRAME) -> list[SeenPose]:
        """Every transform to this frame so far. The list goes on growing."""
        return self._poses.setdefault(liver_frame, [])

    def status(self, namespace: str = "") -> dict[str, str]:
        if namespace not in self._statuses:
            self._statuses[namespace] = self.record(DiagnosticStatus, f"{namespace}/liver/status", keep=1)
        return read_values(wait_for(lambda: self._statuses[namespace])[-1].message)

    def diagnostics(self, name: str) -> dict[str, str]:
        """The node's latest values, with its message under "message"."""
        status = self._diagnostics.get(name, DiagnosticStatus())
        return read_values(status) | {"message": status.message}

    def _listen(self) -> None:
        executor = SingleThreadedExecutor(context=self._context)
        executor.add_node(self.node)
        while not self._closing:
            executor.spin_once(0.1)
        executor.shutdown()

    def _on_tf(self, message: TFMessage) -> None:
        at_s = time.monotonic()
        for tf in message.transforms:
            T = read_transform(tf.transform.translation, tf.transform.rotation)
            self.poses(tf.child_frame_id).append(SeenPose(at_s, Header.of(tf), T))

    def _on_diagnostics(self, array: DiagnosticArray) -> None:
        self._diagnostics |= {status.name: status for status in array.status}


def node_command(stage: str) -> list[str]:
    """For a node that ends when this process does."""
    script = f"from liver_completion_ros.processes import end_with; end_with({os.getpid()})\n"
    script += f"from liver_completion_ros.nodes.main import {stage}; raise SystemExit({stage}())"
    return [sys.executable, "-c", script]


def wait_for(condition: Callable[[], Result], timeout_s: float = 60.0) -> Result:
    """The condition's first true value."""
    deadline_s = time.monotonic() + timeout_s
    while not (result := condition()):
        if time.monotonic() > deadline_s:
            raise TimeoutError(f"the nodes did not get there in {timeout_s:g} s")
        time.sleep(0.02)
    return result


def end(process: subprocess.Popen) -> int:
    """Press Ctrl-C, and return the exit status."""
    process.send_signal(signal.SIGINT)
    with suppress(subprocess.TimeoutExpired):
        process.wait(20)
    process.kill()
    return process.wait()
