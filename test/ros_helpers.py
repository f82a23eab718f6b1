"""What the tests add to the rig."""

import threading

import numpy as np

from liver_completion_ros.test_rig import camera
from liver_completion_ros.test_rig.rig import wait_for


def call(rig, service_type, name, **request):
    client = rig.node.create_client(service_type, name)
    wait_for(client.service_is_ready)
    reply = client.call_async(service_type.Request(**request))
    wait_for(reply.done)
    return reply.result()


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
