"""`make demo`: records simulated scans of the synthetic liver as a rosbag2, and plays that through both nodes."""

import shutil
import time
from pathlib import Path

import numpy as np
from sensor_msgs.msg import PointCloud2
from visualization_msgs.msg import Marker, MarkerArray

from liver_completion_ros.geometry.transforms import apply, mean_distance
from liver_completion_ros.geometry.warp import Warp
from liver_completion_ros.messages.bags import CLOUD_TYPE, BagReader, BagWriter
from liver_completion_ros.messages.cdr import MM_PER_M, NS_PER_S, Header
from liver_completion_ros.messages.clouds import read_field, read_xyz
from liver_completion_ros.patient.bundle import Bundle, demo_bundle_path, load_bundle
from liver_completion_ros.simulation.body import Body
from liver_completion_ros.simulation.deformations import PAPER_LOADS, deform
from liver_completion_ros.simulation.scenes import SyntheticScene
from liver_completion_ros.test_rig.camera import Camera, Cloud
from liver_completion_ros.test_rig.picture import draw, marker_triangles
from liver_completion_ros.test_rig.rig import STAGES, Rig

TOPIC = "/camera/points"
RATE_HZ, SECONDS, BREATHING_MM = 10, 10.0, 10.0


def run_demo(out: Path) -> dict[str, float]:
    bundle, bag = load_bundle(demo_bundle_path()), out / "simulated_scans"
    with Rig() as rig:
        print("Starting both nodes")
        nodes = [rig.start(stage, remap=(f"points:={TOPIC}",), patient=demo_bundle_path()) for stage in STAGES]
        print(f"Recording simulated scans of the synthetic liver, deformed and breathing, to {bag}")
        warp = deform(Body(bundle.field, bundle.anatomy.anterior), PAPER_LOADS, 0, "test", 0, least_mm=2.0)
        truth = _record(bag, bundle, warp)

        targets = rig.record(PointCloud2, "/liver/targets")
        meshes, anatomies = rig.record(Marker, "/liver/mesh"), rig.record(MarkerArray, "/liver/anatomy")
        for stage, process in zip(STAGES, nodes, strict=True):
            rig.wait_until_active(f"/{stage}_node", process)
        print("Playing the bag")
        camera = Camera(rig, TOPIC).connected()
        _play(bag, camera)
        if not rig.poses():
            raise SystemExit(f"The nodes gave no pose: {rig.status()['reason']}")

    landmarks = bundle.anatomy.landmarks.points
    true_targets = {stamp_ns: apply(T, warp.move(landmarks)) for stamp_ns, T in truth.items()}
    found = {Header.of(each.message).stamp_ns: each.message for each in targets}
    poses = [pose for pose in rig.poses() if pose.header.stamp_ns in found]
    errors_mm = np.array([np.linalg.norm(_mm(cloud) - true_targets[stamp], axis=1) for stamp, cloud in found.items()])
    bounds_mm = np.array([read_field(cloud, "bound")[0] * MM_PER_M for cloud in found.values()])
    latencies_ms = [1e3 * (pose.at_s - camera.sent[pose.header.stamp_ns].at_s) for pose in poses]
    rigid_mm = [mean_distance(apply(p.T_scan_preop, landmarks), true_targets[p.header.stamp_ns]) for p in poses]
    figures = {
        "TRE of the deformed targets (mm)": errors_mm.mean(),
        "TRE under tf alone (mm)": np.mean(rigid_mm),
        "Mean error bound (mm)": bounds_mm.mean(),
        "First cloud to first pose (s)": poses[0].at_s - camera.sent[min(truth)].at_s,
        "Cloud to tf, median (ms)": np.median(latencies_ms),
        "Cloud to tf, 95th percentile (ms)": np.quantile(latencies_ms, 0.95),
        "Clouds with a pose, after the first (%)": 100 * len(poses) / sum(s >= poses[0].header.stamp_ns for s in truth),
    }

    mesh = next(each.message for each in reversed(meshes) if each.message.points)
    anatomy = next(each.message for each in reversed(anatomies) if each.message.markers[0].points)
    pose = min(poses, key=lambda each: abs(each.header.stamp_ns - Header.of(mesh).stamp_ns))
    stamp_ns = pose.header.stamp_ns
    with BagReader(bag) as reader:
        scan = next(cloud for cloud in reader.messages(TOPIC) if Header.of(cloud).stamp_ns == stamp_ns)
    model = [apply(pose.T_scan_preop, marker_triangles(marker)) for marker in anatomy.markers]
    draw(out / "demo.png", _mm(scan), marker_triangles(mesh), model, _mm(found[stamp_ns]), true_targets[stamp_ns])
    return {name: float(value) for name, value in figures.items()}


def _record(bag: Path, bundle: Bundle, warp: Warp) -> dict[int, np.ndarray]:
    """Returns the true `T_camera_preop` at each stamp."""
    liver = bundle.anatomy.liver
    scene, deformed = SyntheticScene(bundle.anatomy, 320, 240, 300.0), liver.with_vertices(warp.move(liver.vertices))
    shutil.rmtree(bag, ignore_errors=True)  # the last demo's
    truth, start_ns = {}, time.time_ns()
    with BagWriter(bag) as writer:
        for frame in range(round(SECONDS * RATE_HZ)):
            shot = scene.frame(frame / RATE_HZ, BREATHING_MM, surface=deformed)
            stamp_ns = start_ns + frame * NS_PER_S // RATE_HZ
            writer.write(TOPIC, CLOUD_TYPE, stamp_ns, Cloud.of(shot, stamp_ns=stamp_ns).data)
            truth[stamp_ns] = shot.T_camera_preop
    return truth


def _play(bag: Path, camera: Camera) -> None:
    with BagReader(bag) as reader:
        due_s = time.monotonic()
        for stamp_ns, data in reader.messages(TOPIC, raw=True):
            camera.send(Cloud(data, None), stamp_ns)
            due_s += 1 / RATE_HZ
            time.sleep(max(0.0, due_s - time.monotonic()))


def _mm(cloud: PointCloud2) -> np.ndarray:
    return read_xyz(cloud).reshape(-1, 3) * MM_PER_M


if __name__ == "__main__":
    folder = Path("out/demo")
    for label, figure in run_demo(folder).items():
        print(f"  {label:42}{figure:7.1f}")
    print(f"Saved {folder / 'demo.png'}")
