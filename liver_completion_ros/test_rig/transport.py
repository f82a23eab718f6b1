"""How many of a camera's frames reach completion_node, as clouds and as depth images, with no DDS profile."""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np
from sensor_msgs.msg import CameraInfo, Image, PointCloud2

from liver_completion_ros.messages.cdr import MM_PER_M, Header
from liver_completion_ros.messages.images import image_bytes
from liver_completion_ros.patient.bundle import load_bundle
from liver_completion_ros.simulation.scenes import SyntheticScene
from liver_completion_ros.test_rig.camera import CAMERA_FRAME, Camera, Cloud
from liver_completion_ros.test_rig.network import PROFILE_VARIABLE, use_private_network
from liver_completion_ros.test_rig.rig import Rig

_WIDTH, _HEIGHT, _VIEW_DEG, _RATE_HZ, _FRAMES = 640, 480, 65.0, 30, 150
_SETTLING_S = 1.0


def count_arrivals(bundle_path: Path) -> list[dict[str, object]]:
    """In a new process, for Fast DDS reads its profile once."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_count, bundle_path).result()


def _count(bundle_path: Path) -> list[dict[str, object]]:
    use_private_network()
    os.environ.pop(PROFILE_VARIABLE, None)
    shot = SyntheticScene(load_bundle(bundle_path).anatomy, _WIDTH, _HEIGHT, 300.0, field_of_view_deg=_VIEW_DEG).frame()
    header, z_m = Header(0, CAMERA_FRAME), shot.xyz_m[..., 2]
    z_mm = np.nan_to_num(MM_PER_M * z_m).round().astype(np.uint16)
    forms = [
        ("PointCloud2", PointCloud2, "/points", Cloud.of(shot).data),
        ("16UC1", Image, "/depth", image_bytes(header, z_mm, "16UC1")),
        ("32FC1", Image, "/depth", image_bytes(header, z_m, "32FC1")),
    ]
    focal, rows = _WIDTH / 2 / np.tan(np.radians(_VIEW_DEG / 2)), list[dict[str, object]]()
    info = CameraInfo(width=_WIDTH, height=_HEIGHT, k=np.array([focal, 0, _WIDTH / 2, 0, focal, _HEIGHT / 2, 0, 0, 1]))
    with Rig() as rig:
        node = rig.start("completion", patient=bundle_path, allow_unvalidated=True, completion_period_s=10.0)
        rig.wait_until_active("/completion_node", node)
        patches, infos = (
            rig.record(PointCloud2, "/liver/patch"),
            rig.node.create_publisher(CameraInfo, "/camera_info", 1),
        )
        for (form, kind, topic, data), reliable in product(forms, (False, True)):
            camera = Camera(rig, topic, reliable, kind).connected()
            time.sleep(_SETTLING_S)  # The node subscribes anew, to match the publisher's reliability.
            infos.publish(info)
            patches.clear()
            sent = camera.play([Cloud(data, None)], _RATE_HZ, _FRAMES / _RATE_HZ)
            time.sleep(_SETTLING_S)
            qos = "reliable" if reliable else "best-effort"
            rows.append({"form": form, "qos": qos, "mb": len(data) / 1e6, "sent": len(sent), "arrived": len(patches)})
            rig.node.destroy_publisher(camera.publisher)
    return rows
