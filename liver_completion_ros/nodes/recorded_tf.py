"""Passes a bag's tf on to /tf, less the liver's poses from when it was recorded. `bag:=` starts it."""

import sys
from contextlib import suppress

import rclpy
from rclpy.executors import ExternalShutdownException
from rclpy.utilities import remove_ros_args
from tf2_msgs.msg import TFMessage


def main() -> None:
    """The arguments are the frames to leave out, with their targets'."""
    left_out = tuple(f"{frame}/" for frame in remove_ros_args(sys.argv)[1:])
    rclpy.init()
    node = rclpy.create_node("recorded_tf")
    publisher = node.create_publisher(TFMessage, "/tf", 100)

    def pass_on(message: TFMessage) -> None:
        if kept := [
            each for each in message.transforms if not f"{each.child_frame_id.lstrip('/')}/".startswith(left_out)
        ]:
            publisher.publish(TFMessage(transforms=kept))

    node.create_subscription(TFMessage, "liver/recorded_tf", pass_on, 100)
    with suppress(KeyboardInterrupt, ExternalShutdownException):
        rclpy.spin(node)
