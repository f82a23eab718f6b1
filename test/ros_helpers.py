"""What the tests add to the rig."""

import json
import threading

import lab_messages as lab
import numpy as np
from rclpy.qos import DurabilityPolicy, QoSProfile
from std_msgs.msg import String

from liver_completion_ros.test_rig import camera
from liver_completion_ros.test_rig.rig import wait_for

LATCHED = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)


def call(rig, service_type, name, **request):
    client = rig.node.create_client(service_type, name)
    wait_for(client.service_is_ready)
    reply = client.call_async(service_type.Request(**request))
    wait_for(reply.done)
    return reply.result()


def sender(rig, message_type, topic, latched=False):
    """A function that publishes one of `lab_messages`."""
    publisher = rig.node.create_publisher(message_type, topic, LATCHED if latched else 100)
    wait_for(publisher.get_subscription_count)
    return lambda message: publisher.publish(lab.serialized(message))


def target_names(rig, namespace=""):
    """A function that gives the newest."""
    received = rig.record(String, f"{namespace}/liver/target_names", qos=LATCHED)
    return lambda: json.loads(wait_for(lambda: received)[-1].message.data)


class Camera(camera.Camera):
    """One that can also play in the background."""

    def __init__(self, rig, *arguments, **options):
        super().__init__(rig, *arguments, **options)
        self._stream = None
        rig.cleanup.callback(self.stop)

    def stream(self, views, rate_hz=10.0):
        self.stop()
        self._stream = threading.Thread(target=self.play, args=(views, rate_hz, np.inf))
        self._stream.start()

    def stop(self):
        if self._stream is not None:
            self.stopping.set()
            self._stream.join()
            self.stopping.clear()
            self._stream = None
