"""Passes a bag's tf on to /tf, less the liver's poses from when it was recorded. `bag:=` starts it."""

import sys
from contextlib import suppress

import rclpy
from rclpy.executors import ExternalShutdownException
from rclpy.utilities import remove_ros_args
from tf2_msgs.msg import TFMessage


def main() -> None:
    """The arguments are the frames to leave out."""
    left_out = set(remove_ros_args(sys.argv)[1:])
    rclpy.init()
    node = rclpy.create_node("recorded_tf")
    publisher = node.create_publisher(TFMessage, "/tf", 100)

    def pass_on(message: TFMessage) -> None:
        if kept := [each for each in message.transforms if each.child_frame_id.lstrip("/") not in left_out]:
            publisher.publish(TFMessage(transforms=kept))

    node.create_subscription(TFMessage, "liver/recorded_tf", pass_on, 100)
    with suppress(KeyboardInterrupt, ExternalShutdownException):
        rclpy.spin(node)
