"""What a node says about itself on /diagnostics."""

import statistics
import time
import traceback
from collections import deque
from collections.abc import Callable, Mapping

from diagnostic_msgs.msg import DiagnosticStatus, KeyValue
from rclpy.node import Node

from liver_completion_ros.errors import InputError
from liver_completion_ros.messages.cdr import NS_PER_S

WINDOW_S = 3.0  # Rates and latencies are over this long, and a problem is shown for at least this long.
SILENCE_S = 1.5
_MOST_REMEMBERED = 512


class Health:
    """Ages and rates are on the steady clock, so that they go on while simulated time stands still."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._arrivals: deque[float] = deque(maxlen=_MOST_REMEMBERED)
        self._outputs: deque[tuple[float, float]] = deque(maxlen=_MOST_REMEMBERED)  # when, and how many ms late
        self._stamp_ns = 0
        self._gaps_ns: deque[int] = deque(maxlen=30)
        self._dropped = self._missed = 0
        self._problem, self._problem_at_s = "", float("-inf")

    @property
    def cloud_age_s(self) -> float:
        return time.monotonic() - self._arrivals[-1] if self._arrivals else float("inf")

    def note_cloud(self, stamp_ns: int) -> None:
        self._arrivals.append(time.monotonic())
        gap_ns, self._stamp_ns = stamp_ns - self._stamp_ns, stamp_ns
        # Humble's rclpy has no sequence numbers, so clouds lost or overwritten on the way are counted from the stamps.
        if 0 < gap_ns < NS_PER_S:
            self._gaps_ns.append(gap_ns)
            self._missed += max(0, round(gap_ns / statistics.median_low(self._gaps_ns)) - 1)

    def note_output(self, stamp_ns: int) -> None:
        self._outputs.append((time.monotonic(), (self._node.get_clock().now().nanoseconds - stamp_ns) / 1e6))

    def note_drop(self, cause: str) -> None:
        self._dropped += 1
        self._problem, self._problem_at_s = cause, time.monotonic()
        self._node.get_logger().warning(f"Dropped a message: {cause}", throttle_duration_sec=5.0)

    def note_error(self, error: Exception) -> None:
        if isinstance(error, InputError):
            self.note_drop(str(error))
        else:
            self._node.get_logger().error("".join(traceback.format_exception(error)), throttle_duration_sec=5.0)
            self.note_drop(f"internal error: {error!r}")

    def trouble(self, why_silent: Callable[[], str]) -> str:
        """What is wrong now, or "". A problem with the last cloud stays until another cloud comes."""
        problem_age_s = time.monotonic() - self._problem_at_s
        causes = [self._problem] if self._problem and problem_age_s <= max(WINDOW_S, self.cloud_age_s) else []
        return "; ".join([*causes, why_silent()] if self.cloud_age_s > SILENCE_S else causes)

    def figures(self) -> dict[str, object]:
        since_s = time.monotonic() - WINDOW_S
        latencies_ms = [late_ms for at_s, late_ms in self._outputs if at_s > since_s]
        return {
            "input_rate_hz": sum(at_s > since_s for at_s in self._arrivals) / WINDOW_S,
            "output_rate_hz": len(latencies_ms) / WINDOW_S,
            "latency_ms": statistics.median(latencies_ms) if latencies_ms else float("nan"),
            "dropped": self._dropped,
            "missed": self._missed,
            "last_cloud_age_s": self.cloud_age_s,
            "last_problem": self._problem,
        }


def key_values(values: Mapping[str, object]) -> list[KeyValue]:
    def text(value: object) -> str:
        return f"{value:.3f}" if isinstance(value, float) else str(value).lower() if type(value) is bool else str(value)

    return [KeyValue(key=key, value=text(value)) for key, value in values.items()]


def read_values(status: DiagnosticStatus) -> dict[str, str]:
    return {pair.key: pair.value for pair in status.values}
