"""How a robot's node should steer to a named target: by its tf frame, while that is fresh, tracked and well bounded.

    python3 use_the_pose.py --ros-args -p target:=tumour -p max_bound_mm:=10.0

tf alone is not enough. A look-up for the latest transform goes on succeeding after its publisher has died.
This reads /tf itself, so that it runs without tf2_ros. With a tf2_ros.Buffer, look the frame up at the stamp of
`liver/targets`, in the robot's own base frame.
"""

import json
import re
import signal
import threading
import time

import numpy as np
import rclpy
from diagnostic_msgs.msg import DiagnosticStatus
from rclpy.clock import Clock, ClockType
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile
from rclpy.signals import SignalHandlerOptions
from rclpy.time import Time
from sensor_msgs.msg import PointCloud2
from std_msgs.msg import String
from tf2_msgs.msg import TFMessage

TARGET = np.dtype([("xyz", "<f4", 3), ("bound", "<f4"), ("id", "<u4")])  # a point of liver/targets


class TargetUser(Node):
    def __init__(self):
        super().__init__("pose_user")
        self.target = self.declare_parameter("target", "tumour").value
        self.max_bound_mm = self.declare_parameter("max_bound_mm", 10.0).value
        self.max_age_s = self.declare_parameter("max_age_s", 0.3).value
        liver_frame = self.declare_parameter("liver_frame", "liver_preop").value
        self.frame = f"{liver_frame}/{re.sub('[^A-Za-z0-9]+', '_', self.target).strip('_')}"
        self.names, self.goal, self.targets = [], None, None
        self.status, self.status_at_s, self.said = {}, float("-inf"), ""
        latched = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        self.create_subscription(String, "liver/target_names", self.on_names, latched)
        self.create_subscription(PointCloud2, "liver/targets", self.on_targets, 1)
        self.create_subscription(TFMessage, "/tf", self.on_tf, 100)
        self.create_subscription(DiagnosticStatus, "liver/status", self.on_status, 1)
        self.create_timer(0.05, self.control, clock=Clock(clock_type=ClockType.STEADY_TIME))

    def on_names(self, names):
        self.names = json.loads(names.data)

    def on_targets(self, targets):
        self.targets = targets

    def on_tf(self, message):
        self.goal = next((each for each in message.transforms if each.child_frame_id == self.frame), self.goal)

    def on_status(self, status):
        self.status, self.status_at_s = {pair.key: pair.value for pair in status.values}, time.monotonic()

    def is_fresh(self, message):
        age_ns = (self.get_clock().now() - Time.from_msg(message.header.stamp)).nanoseconds
        return abs(age_ns) / 1e9 <= self.max_age_s

    def reason_to_hold(self):
        if time.monotonic() - self.status_at_s > 0.5:
            return "registration_node is silent"
        if self.status["state"] != "tracking" or self.status["frozen"] == "true":
            return self.status["reason"]
        if self.target not in self.names:
            return f"there is no target {self.target!r}"
        number = self.names.index(self.target)
        if self.goal is None or self.targets is None or number >= self.targets.width:
            return f"there is no {self.frame} yet"
        if not (self.is_fresh(self.goal) and self.is_fresh(self.targets)):
            return "the pose is too old"
        bound_mm = 1000 * np.frombuffer(self.targets.data, TARGET)["bound"][number]
        return "" if bound_mm <= self.max_bound_mm else f"the bound is over {self.max_bound_mm:g} mm"

    def control(self):
        reason = self.reason_to_hold()
        # Here a robot would stop, or move towards self.goal.transform, which is in self.goal.header.frame_id.
        decision = f"HOLD: {reason}" if reason else "GO"
        if decision != self.said:
            self.said = decision
            self.get_logger().info(decision)


if __name__ == "__main__":
    stop = threading.Event()  # A KeyboardInterrupt while rclpy converts a message would end in a RuntimeError.
    signal.signal(signal.SIGINT, lambda *_: stop.set())
    rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
    node = TargetUser()
    while not stop.is_set():
        rclpy.spin_once(node)
    rclpy.shutdown()
