"""Passes a bag's tf on to /tf, less the liver's poses from when it was recorded. `bag:=` starts it."""

import sys

from rclpy.node import Node
from rclpy.utilities import remove_ros_args
from tf2_msgs.msg import TFMessage


class RecordedTf(Node):
    """The arguments are the frames to leave out, with their targets'."""

    def __init__(self) -> None:
        super().__init__("recorded_tf")
        self._left_out = tuple(f"{frame}/" for frame in remove_ros_args(sys.argv)[1:])
        self._tf = self.create_publisher(TFMessage, "/tf", 100)
        self.create_subscription(TFMessage, "liver/recorded_tf", self._pass_on, 100)

    def _pass_on(self, message: TFMessage) -> None:
        kept = [tf for tf in message.transforms if not f"{tf.child_frame_id.lstrip('/')}/".startswith(self._left_out)]
        if kept:
            self._tf.publish(TFMessage(transforms=kept))
