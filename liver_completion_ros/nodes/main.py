"""The nodes' executables. Everything heavy is imported once the threads and signals have been set up."""

import os
import re
import signal
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from liver_completion_ros.errors import InputError
from liver_completion_ros.files import has_room
from liver_completion_ros.live.memory import reuse_frame_buffers

EXIT_BAD_INPUT = 2


def completion() -> int:
    reuse_frame_buffers()
    return _run("completion_node", "CompletionNode", _spin)


def registration() -> int:
    return _run("registration_node", "RegistrationNode", _spin)


def igtl() -> int:
    return _run("igtl_node", "IgtlNode", _spin)


def recorded_tf() -> int:
    return _run("recorded_tf", "RecordedTf", _relay)


class _Interrupt:
    """Ctrl-C breaks into the slow start-up, but lets a running node finish its callback and clear its markers.

    rclpy's own handling would raise anywhere, and inside the conversion of a message that becomes a RuntimeError.
    """

    def __init__(self) -> None:
        self.starting, self.requested = True, False
        self._signals = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # A terminal that closes, unless under nohup.
            self._signals.append(signal.SIGHUP)
        for number in self._signals:
            signal.signal(number, self._handle)

    def _handle(self, *_: object) -> None:
        for number in self._signals:
            signal.signal(number, signal.SIG_IGN)  # The terminal sends one, and ros2 launch another.
        self.requested = True
        if self.starting:
            raise KeyboardInterrupt


def _run(name: str, class_name: str, spin: Callable[[type, _Interrupt], None]) -> int:
    if find_spec("rclpy") is None:
        print(f"{name}: rclpy is missing: source ROS 2 first", file=sys.stderr)
        return EXIT_BAD_INPUT
    _leave_room_for_tracking()
    interrupt = _Interrupt()
    try:
        spin(getattr(import_module(f"{__package__}.{name}"), class_name), interrupt)
    except InputError as error:
        print(f"{name}: {error}", file=sys.stderr)
        return EXIT_BAD_INPUT
    except BaseException:
        if not interrupt.requested:  # Libraries turn an interrupted import into errors of their own.
            raise
    return 0


def _leave_room_for_tracking() -> None:
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // 2)))
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Each time that a frame's callback gives up the GIL, the worker thread may keep it this long.
    sys.setswitchinterval(0.0005)


def _start_ros() -> None:
    import rclpy
    from rclpy.logging import LoggingSeverity, get_logging_directory, set_logger_level
    from rclpy.signals import SignalHandlerOptions

    can_log = has_room(Path(get_logging_directory()), 1 << 20)  # If not, rclpy would not start.
    arguments = [*sys.argv, *([] if can_log else ["--ros-args", "--disable-external-lib-logs"])]
    set_logger_level("rcl", LoggingSeverity.FATAL)  # It would print what it also raises.
    try:
        rclpy.init(args=arguments, signal_handler_options=SignalHandlerOptions.NO)
    except RuntimeError as error:
        cause = re.sub(r", at \S+:\d+", "", " ".join(str(error).split()))  # rcl's own source lines
        raise InputError(f"ROS cannot start with these arguments: {cause}") from None


def _relay(node_class: type, interrupt: _Interrupt) -> None:
    import rclpy

    _start_ros()
    node, interrupt.starting = node_class(), False
    while not interrupt.requested:
        rclpy.spin_once(node, timeout_sec=0.1)
    rclpy.shutdown()


def _spin(node_class: type, interrupt: _Interrupt) -> None:
    import rclpy
    from rclpy.executors import SingleThreadedExecutor

    _start_ros()
    node, executor = node_class(), SingleThreadedExecutor()
    try:
        executor.add_node(node)
        node.autostart()
        interrupt.starting = False
        while not interrupt.requested:
            try:
                executor.spin_once()  # The heartbeat ends every wait.
            except Exception as error:  # No message and no request may stop a node.
                node.health.note_error(error)
    finally:
        finished = node.close()
        executor.shutdown()  # Left to the garbage collector, it may print a traceback.
        rclpy.shutdown()
        if interrupt.requested and not finished:
            os._exit(0)  # Python would wait for the worker.
