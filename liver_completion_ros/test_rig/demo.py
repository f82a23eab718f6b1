"""`make demo`: records a simulated laparoscope's sweep and a press as a rosbag2, and plays that through both nodes."""

import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from sensor_msgs.msg import Image, PointCloud2
from tf2_msgs.msg import TFMessage
from visualization_msgs.msg import Marker, MarkerArray

from liver_completion_ros.geometry.transforms import Move, apply, mean_distance
from liver_completion_ros.messages.bags import CLOUD_TYPE, BagReader, BagWriter
from liver_completion_ros.messages.cdr import MM_PER_M, Header
from liver_completion_ros.messages.clouds import cloud_bytes, read_field, read_xyz
from liver_completion_ros.messages.poses import tf_bytes
from liver_completion_ros.patient.bundle import Bundle, demo_bundle_path, load_bundle
from liver_completion_ros.simulation.body import Body
from liver_completion_ros.simulation.deformations import PAPER_LOADS, deform
from liver_completion_ros.simulation.motions import press, ramp
from liver_completion_ros.simulation.scenes import shaft
from liver_completion_ros.simulation.streams import RATE_HZ, SWEEP_RANGE_MM, Laparoscope, Moment
from liver_completion_ros.test_rig.camera import CAMERA_FRAME, Camera, Cloud
from liver_completion_ros.test_rig.picture import Still, draw, marker_triangles
from liver_completion_ros.test_rig.rig import STAGES, Received, Rig, SeenPose, wait_for

TOPIC, FIXED_FRAME = "/camera/points", "table"
SWEEP_S, PRESS_S, SECONDS = 5.0, 8.0, 12.0  # when the sweep ends, the tool comes, and the recording ends


def run_demo(out: Path, speed: float = 1.0) -> dict[str, float]:
    """A busy machine needs a lower `speed` of playback, or the sweep is over before it has been searched."""
    bundle, bag = load_bundle(demo_bundle_path()), out / "simulated_scans"
    with Rig() as rig:
        print("Starting both nodes")
        parameters = {"patient": demo_bundle_path(), "fixed_frame": FIXED_FRAME, "mesh_period_s": 1.5}
        nodes = [rig.start(stage, "", (f"points:={TOPIC}",), None, **parameters) for stage in STAGES]
        print(f"Recording a simulated sweep of the synthetic liver, and a press over its tumour, to {bag}")
        truth = _record(bag, bundle)

        targets, maps = (rig.record(PointCloud2, f"/liver/{name}") for name in ("targets", "map"))
        meshes, overlays = rig.record(Marker, "/liver/mesh"), rig.record(Image, "/liver/overlay")
        anatomies = rig.record(MarkerArray, "/liver/anatomy")
        for stage, process in zip(STAGES, nodes, strict=True):
            rig.wait_until_active(f"/{stage}_node", process)
        print("Playing the bag")
        camera = Camera(rig, TOPIC).connected()
        _play(bag, rig, camera, speed)
        if not rig.poses():
            raise SystemExit(f"The nodes gave no pose: {rig.status()['reason']}")

    landmarks, start_s = bundle.anatomy.landmarks.points, camera.sent[min(truth)].at_s
    found = {Header.of(each.message).stamp_ns: each.message for each in targets}
    poses = [pose for pose in rig.poses() if pose.header.stamp_ns in found]
    errors_mm = np.array(
        [np.linalg.norm(_mm(cloud) - truth[stamp](landmarks), axis=1) for stamp, cloud in found.items()]
    )
    bounds_mm = np.array([read_field(cloud, "bound")[0] * MM_PER_M for cloud in found.values()])
    latencies_ms = [1e3 * (pose.at_s - camera.sent[pose.header.stamp_ns].at_s) for pose in poses]
    rigid_mm = [mean_distance(apply(p.T_scan_preop, landmarks), truth[p.header.stamp_ns](landmarks)) for p in poses]
    figures = {
        "TRE of the deformed targets (mm)": errors_mm.mean(),
        "TRE under tf alone (mm)": np.mean(rigid_mm),
        "Mean error bound (mm)": bounds_mm.mean(),
        "Targets within their bounds (%)": 100 * np.mean(errors_mm <= bounds_mm),
        "First cloud to first pose (s)": poses[0].at_s - start_s,
        "Cloud to tf, median (ms)": np.median(latencies_ms),
        "Cloud to tf, 95th percentile (ms)": np.quantile(latencies_ms, 0.95),
        "Clouds with a pose, after the first (%)": 100 * len(poses) / sum(s >= poses[0].header.stamp_ns for s in truth),
    }
    shown = [each for each in overlays if each.at_s <= camera.sent[max(truth)].at_s]
    stills = [_still(each, start_s, poses, maps, meshes, anatomies) for each in shown]
    draw(out, stills, truth[min(truth)](bundle.anatomy.liver.vertices))
    return {name: float(value) for name, value in figures.items()}


def _moments(bundle: Bundle) -> Iterator[Moment]:
    """The laparoscope crosses the liver and backs off. Then a tool presses the surface over the tumour."""
    body, rng = Body(bundle.field, bundle.anatomy.anterior), np.random.default_rng(1)
    first, liver = deform(body, PAPER_LOADS, 0, "test", 0, least_mm=2.0).move, body.surface
    motion = press(body, first, rng, over=bundle.anatomy.structures["tumour"].centroid)
    scope = Laparoscope(liver.moved(first), body.anterior, rng, has_tf=True, size=(240, 180))
    assert motion.grip is not None
    for time_s in np.arange(0, SECONDS, 1 / RATE_HZ):
        move, back = motion.shape(time_s - PRESS_S), ramp(time_s, SWEEP_S, 2.5)
        way = body.anterior + np.array([0.5, 0.0, -0.6])
        tip = move(motion.grip[None])[0] + 150 * (1 - ramp(time_s, PRESS_S - 0.5, 1.5)) * way
        shown = liver.moved(move), shaft(tip, way)
        shot, T = scope.shot(time_s, ramp(time_s, 0, SWEEP_S) - 0.65 * back, 0.0, SWEEP_RANGE_MM + 35 * back, *shown)
        yield Moment.of(time_s, shot, move, T, True)


def _record(bag: Path, bundle: Bundle) -> dict[int, Move]:
    """Returns where the tissue truly is at each stamp."""
    shutil.rmtree(bag, ignore_errors=True)  # the last demo's
    truth, start_ns = {}, time.time_ns()
    with BagWriter(bag) as writer:
        for moment in _moments(bundle):
            stamp_ns = start_ns + moment.stamp_ns
            assert moment.T_fixed_camera is not None and moment.move is not None
            tf = tf_bytes(Header(stamp_ns, FIXED_FRAME), moment.T_fixed_camera, CAMERA_FRAME)
            writer.write("/tf", "tf2_msgs/msg/TFMessage", stamp_ns, tf)
            writer.write(TOPIC, CLOUD_TYPE, stamp_ns, cloud_bytes(Header(stamp_ns, CAMERA_FRAME), moment.xyz_m))
            truth[stamp_ns] = moment.move
    return truth


def _play(bag: Path, rig: Rig, camera: Camera, speed: float) -> None:
    arm = rig.node.create_publisher(TFMessage, "/tf", 100)
    wait_for(lambda: arm.get_subscription_count() > 1)  # the rig, and completion_node
    with BagReader(bag) as reader:
        due_s = time.monotonic()
        for (_, tf), (stamp_ns, data) in zip(
            *(reader.messages(each, raw=True) for each in ("/tf", TOPIC)), strict=True
        ):
            arm.publish(tf)
            camera.send(Cloud(data, None), stamp_ns)
            due_s += 1 / (speed * RATE_HZ)
            time.sleep(max(0.0, due_s - time.monotonic()))


def _still(overlay: Received, start_s: float, poses: list[SeenPose], *topics: Sequence[Received]) -> Still:
    """With the newest map, mesh and anatomy of the `topics`."""
    mapped, mesh, anatomy = (
        next((each.message for each in reversed(topic) if each.at_s <= overlay.at_s), None) for topic in topics
    )
    image, T = overlay.message, min(poses, key=lambda pose: abs(pose.at_s - overlay.at_s)).T_scan_preop
    pixels = np.frombuffer(image.data, np.uint8).reshape(image.height, image.width, 3)
    model = [apply(T, marker_triangles(marker)) for marker in anatomy.markers] if anatomy else []
    return Still(overlay.at_s - start_s, pixels, mapped and _mm(mapped), mesh and marker_triangles(mesh), model)


def _mm(cloud: PointCloud2) -> np.ndarray:
    return read_xyz(cloud).reshape(-1, 3) * MM_PER_M


if __name__ == "__main__":
    folder = Path("out/demo")
    for label, figure in run_demo(folder).items():
        print(f"  {label:42}{figure:7.1f}")
    print(f"Saved {folder / 'demo.gif'}")
