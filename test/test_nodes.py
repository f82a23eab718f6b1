"""Both nodes as processes, over real DDS. Most tests share one pair, as a day in theatre would."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("rclpy", reason="needs ROS 2: source it, or run `make setup`")

import lab_messages as lab
import yaml
from diagnostic_msgs.msg import DiagnosticStatus
from geometry_msgs.msg import PointStamped, PoseWithCovarianceStamped, TransformStamped
from lifecycle_msgs.msg import Transition
from lifecycle_msgs.srv import ChangeState, GetState
from rcl_interfaces.srv import DescribeParameters, SetParameters
from rclpy.parameter import Parameter
from ros_helpers import Camera, call, sender, target_names
from rosgraph_msgs.msg import Clock
from scipy.spatial import KDTree
from sensor_msgs.msg import CameraInfo, Image, PointCloud2
from std_srvs.srv import Trigger
from tf2_msgs.msg import TFMessage
from visualization_msgs.msg import Marker, MarkerArray

from liver_completion_ros.geometry.transforms import apply, invert, mean_distance, random_rigid
from liver_completion_ros.live.settings import CropSettings, LiveSettings
from liver_completion_ros.messages.cdr import NS_PER_S, Header
from liver_completion_ros.messages.clouds import cloud_bytes, read_field, read_xyz
from liver_completion_ros.messages.poses import read_transform
from liver_completion_ros.nodes import settings
from liver_completion_ros.nodes.health import read_values
from liver_completion_ros.patient.bundle import save_bundle
from liver_completion_ros.simulation.scenes import SyntheticScene
from liver_completion_ros.simulation.streams import Laparoscope
from liver_completion_ros.test_rig.camera import CAMERA_FRAME, Cloud
from liver_completion_ros.test_rig.picture import marker_triangles
from liver_completion_ros.test_rig.rig import STAGES, Rig, end, node_command, wait_for

ROOT = Path(__file__).parents[1]
COMPLETION, REGISTRATION = "/completion_node", "/registration_node"
RIGHT_MM = 6.0  # The scenes differ by ten times this.


@pytest.fixture(scope="module")
def rig():
    with Rig() as rig:
        yield rig


@pytest.fixture(scope="module")
def shots(demo_bundle):
    scene = SyntheticScene(demo_bundle.anatomy, 240, 180, distance_mm=300.0)
    return {
        "here": scene.frame(),
        "there": scene.frame(shift_mm=(50, -30, 20)),
        "gone": scene.frame(liver=False),
    }


@pytest.fixture(scope="module")
def views(shots):
    return {name: Cloud.of(shot) for name, shot in shots.items()}


@pytest.fixture(scope="module")
def nodes(rig, demo_bundle_path):
    return rig.start_both(demo_bundle_path)


@pytest.fixture(scope="module")
def shared_camera(rig, nodes):
    return Camera(rig).connected()


@pytest.fixture
def camera(rig, shared_camera):
    """The shared pair, with nothing remembered. Whatever a test does, no pose may ever be wrong."""
    stop(rig, shared_camera)
    call(rig, Trigger, "/liver/reset")
    rig.poses().clear()
    yield shared_camera
    shared_camera.stop()


@pytest.fixture(scope="module")
def check(demo_bundle):
    """Asserts that a pose is that of the cloud whose stamp it carries."""
    probes = demo_bundle.field.interior(100)

    def check(camera, *poses):
        for pose in poses:
            truth = camera.sent[pose.header.stamp_ns].T_camera_preop
            assert truth is not None, "a pose for a frame without the liver"
            assert pose.header.frame_id == CAMERA_FRAME
            assert mean_distance(apply(pose.T_scan_preop, probes), apply(truth, probes)) < RIGHT_MM

    return check


def show(rig, camera, view, liver_frame="liver_preop"):
    """Stream a view, and return the first pose that it gets."""
    camera.stop()
    since_ns = time.time_ns()
    camera.stream([view])
    return wait_for(lambda: [pose for pose in rig.poses(liver_frame) if pose.header.stamp_ns > since_ns])[0]


def stop(rig, camera):
    camera.stop()
    wait_for(lambda: rig.status()["state"] != "tracking")


def with_stamp(received, stamp_ns):
    return wait_for(lambda: [each.message for each in list(received) if Header.of(each.message).stamp_ns == stamp_ns])[
        0
    ]


def diagnosed(rig, node, words):
    wait_for(lambda: words in rig.diagnostics(node)["message"])


def set_parameter(rig, node, name, value):
    parameters = [Parameter(name, value=value).to_parameter_msg()]
    return call(rig, SetParameters, f"{node}/set_parameters", parameters=parameters).results[0]


def transition(rig, node, *ids):
    return all(call(rig, ChangeState, f"{node}/change_state", transition=Transition(id=each)).success for each in ids)


@contextmanager
def recording(rig, message_type, topic):
    received = rig.record(message_type, topic)
    subscription = list(rig.node.subscriptions)[-1]
    wait_for(lambda: rig.node.count_publishers(topic))
    time.sleep(0.3)  # for the node to discover the subscription
    yield received
    rig.node.destroy_subscription(subscription)


def test_the_nodes_load_no_library_that_they_can_do_without(nodes):
    loaded = {stage: Path(f"/proc/{node.pid}/maps").read_text() for stage, node in nodes.items()}
    assert "libtorch" in loaded["completion"] and "libtorch" not in loaded["registration"]
    assert not any(re.search(r"(open3d|vtkmodules|matplotlib)\S*\.so", maps) for maps in loaded.values())


def test_silence_is_diagnosed(rig, nodes):
    wrong_topic = Camera(rig, "/camera/depth/points")
    diagnosed(rig, COMPLETION, "no publisher on /points")
    diagnosed(rig, COMPLETION, "/camera/depth/points")
    assert rig.status()["state"] == "searching"
    rig.node.destroy_publisher(wrong_topic.publisher)


def test_one_cloud_gives_every_output_under_its_stamp(rig, camera, shots, check, demo_bundle):
    shot, anatomy, stamp_ns = shots["here"], demo_bundle.anatomy, 12_000_000_345
    with (
        recording(rig, PointCloud2, "/liver/patch") as patches,
        recording(rig, PointCloud2, "/liver/completed") as completions,
        recording(rig, PointCloud2, "/liver/targets") as targets,
        recording(rig, PoseWithCovarianceStamped, "/liver/pose") as poses,
        recording(rig, Marker, "/liver/mesh") as meshes,
        recording(rig, MarkerArray, "/liver/anatomy") as anatomies,
    ):
        camera.send(Cloud.of(shot, points=3000), stamp_ns)
        (tf,) = wait_for(rig.poses)
        patch, completed, target, pose, mesh = (
            with_stamp(each, stamp_ns) for each in (patches, completions, targets, poses, meshes)
        )
        liver, tumour = wait_for(lambda: anatomies)[0].message.markers
        wait_for(lambda: anatomies[-1].message.markers[0].action == Marker.DELETEALL)
        wait_for(lambda: meshes[-1].message.action == Marker.DELETE)

    check(camera, tf)
    np.testing.assert_allclose(read_transform(pose.pose.pose.position, pose.pose.pose.orientation), tf.T_scan_preop)
    assert np.linalg.eigvalsh(pose.pose.covariance.reshape(6, 6)).min() > 0
    assert {tuple(point) for point in read_xyz(patch)[0]} <= {tuple(point) for point in shot.segmented(3000)}
    true_targets = apply(shot.T_camera_preop, anatomy.landmarks.points)
    assert mean_distance(1000 * read_xyz(target)[0], true_targets) < RIGHT_MM
    assert 0.001 < read_field(target, "bound").min() <= read_field(target, "bound").max() < 0.05

    def middle(points):
        return (points.reshape(-1, 3).min(axis=0) + points.reshape(-1, 3).max(axis=0)) / 2

    true_middle = middle(apply(shot.T_camera_preop, anatomy.liver.vertices))
    assert mean_distance(middle(marker_triangles(mesh)), true_middle) < 20
    assert mean_distance(middle(1000 * read_xyz(completed)), true_middle) < 20
    assert (liver.header.frame_id, liver.frame_locked, Header.of(liver).stamp_ns) == ("liver_preop", True, stamp_ns)
    assert mean_distance(middle(marker_triangles(tumour)), anatomy.structures["tumour"].centroid) < RIGHT_MM
    assert all(marker.lifetime.sec + marker.lifetime.nanosec > 0 for marker in (mesh, liver, tumour))


def test_the_pose_stops_when_the_liver_leaves_and_comes_back_with_it(rig, camera, views, check):
    show(rig, camera, views["here"])
    camera.stream([views["gone"]])
    wait_for(lambda: rig.status()["state"] == "lost")
    camera.stop()
    camera.play([views["gone"]], 10, 1.5)
    assert rig.status()["state"] == "lost" and rig.status()["reason"]
    show(rig, camera, views["there"])
    stop(rig, camera)
    assert "no clouds" in rig.status()["reason"] and rig.status()["reason_code"] == "no_data"
    check(camera, *rig.poses())
    assert len({pose.header.stamp_ns for pose in rig.poses()}) == len(rig.poses())
    assert {"device", "input_rate_hz", "latency_ms", "dropped", "last_cloud_age_s"} <= set(rig.diagnostics(COMPLETION))


def test_services(rig, camera, views, check):
    assert not call(rig, Trigger, "/liver/freeze").success
    show(rig, camera, views["here"])
    wait_for(lambda: call(rig, Trigger, "/liver/freeze").success)
    held = show(rig, camera, views["here"])
    np.testing.assert_array_equal(show(rig, camera, views["there"]).T_scan_preop, held.T_scan_preop)
    wait_for(lambda: rig.status()["frozen"] == "true")

    assert call(rig, Trigger, "/liver/release").success
    check(camera, show(rig, camera, views["there"]))
    assert call(rig, Trigger, "/liver/register").success
    check(camera, show(rig, camera, views["there"]))
    assert call(rig, Trigger, "/liver/reset").message.startswith("searching")


def test_a_change_of_frame_that_ends_a_freeze_or_goes_on_is_named(rig, camera, shots, views):
    show(rig, camera, views["here"])
    wait_for(lambda: call(rig, Trigger, "/liver/freeze").success)
    other = Cloud(cloud_bytes(Header(0, "wrist"), shots["here"].xyz_m), shots["here"].T_camera_preop)
    show(rig, camera, other)
    wait_for(lambda: rig.status()["frozen"] == "false")
    assert (
        f"freeze has ended, because the clouds' frame_id changed from {CAMERA_FRAME} to wrist" in rig.status()["reason"]
    )
    camera.stream([other, views["here"]])
    wait_for(lambda: f"alternates between {CAMERA_FRAME} and wrist" in rig.status()["reason"])


def test_bad_messages_are_named_and_stop_nothing(rig, camera, shots, views, check):
    header, liver = Header(0, CAMERA_FRAME), shots["here"].segmented(2000)
    whole = cloud_bytes(header, liver)
    camera.send(Cloud(whole[:1000], None))
    for data, cause in [
        (cloud_bytes(header, 1000 * liver), "in mm"),
        (cloud_bytes(header, np.empty((0, 3))), "empty"),
        (cloud_bytes(header, np.full((100, 3), np.inf)), "no valid point"),
        (cloud_bytes(Header(0, ""), liver), "no frame_id"),
        (whole.replace(b"\x02\0\0\0x\0", b"\x02\0\0\0u\0", 1), "no field x"),
    ]:
        time.sleep(0.1)
        camera.send(Cloud(data, None))
        diagnosed(rig, COMPLETION, cause)
    slashed = cloud_bytes(Header(0, f"/{CAMERA_FRAME}"), liver)
    show(rig, camera, Cloud(slashed, shots["here"].T_camera_preop))
    check(camera, *rig.poses())


def test_a_best_effort_camera_connects(rig, camera, shots, check):
    other = Camera(rig, reliable=False).connected()
    check(other, show(rig, other, Cloud.of(shots["there"], points=2000)))
    other.stop()
    rig.node.destroy_publisher(other.publisher)


def test_parameters_are_described_and_checked(rig, camera, views):
    (described,) = call(rig, DescribeParameters, f"{COMPLETION}/describe_parameters", names=["max_range_m"]).descriptors
    assert described.description and described.floating_point_range[0].to_value == 10
    for name, value in [
        ("max_range_m", 11.0),
        ("max_range_m", 11),
        ("max_range_m", float("nan")),
        ("max_range_m", "far"),
        ("min_range_m", 2.0),
        ("box_min_m", [0.0, 0.0]),
        ("max_points", 1),
        ("device", "tpu"),
        ("patient", "another.bundle"),
    ]:
        result = set_parameter(rig, COMPLETION, name, value)
        assert not result.successful and (name in result.reason or "range" in result.reason)

    assert set_parameter(rig, COMPLETION, "box_min_m", [5, 5, 5]).successful
    camera.send(views["here"])
    diagnosed(rig, COMPLETION, "box_min_m")
    assert set_parameter(rig, COMPLETION, "box_min_m", list(CropSettings.box_min_m)).successful

    assert set_parameter(rig, REGISTRATION, "max_error_bound_mm", 0.1).successful
    camera.stream([views["here"]])
    wait_for(lambda: "bound" in rig.status()["reason"])
    assert not rig.poses()
    default_mm = settings.RegistrationSettings.max_error_bound_mm
    assert set_parameter(rig, REGISTRATION, "max_error_bound_mm", default_mm).successful


def test_a_depth_image_gives_the_patch_and_the_pose_of_its_cloud(rig, camera, shots, check):
    shot, images = shots["there"], Camera(rig, "/depth", kind=Image).connected()
    view = Cloud(lab.serialized(lab.depth_image(0, CAMERA_FRAME, shot.xyz_m[..., 2], ">f4", 4)), shot.T_camera_preop)
    images.send(view)
    diagnosed(rig, COMPLETION, "no camera_info")
    sender(rig, CameraInfo, "/camera_info")(lab.pinhole_of(shot.xyz_m, 65))
    with recording(rig, PointCloud2, "/liver/patch") as patches:
        of_cloud = with_stamp(patches, camera.send(Cloud.of(shot)))
        of_image = with_stamp(patches, images.send(view))
    np.testing.assert_allclose(read_xyz(of_image), read_xyz(of_cloud), atol=1e-6)
    check(images, show(rig, images, view))
    images.stop()
    rig.node.destroy_publisher(images.publisher)


def last_place(rig, frame):
    """Of a tf frame, from a cloud that is yet to be sent."""
    since_ns = time.time_ns()
    return wait_for(lambda: [each for each in rig.poses(frame) if each.header.stamp_ns > since_ns])[-1].T_scan_preop[
        :3, 3
    ]


def test_probe_points_from_another_frame_are_listed_stay_attached_and_are_cleared(rig, camera, views, demo_bundle):
    def listed():
        return json.loads(call(rig, Trigger, "/liver/list_probe").message)

    T_camera_tracker, anatomy = random_rigid(np.random.default_rng(0)), demo_bundle.anatomy
    T, probe = invert(T_camera_tracker) @ views["here"].T_camera_preop, sender(rig, Marker, "/liver/probe")
    show(rig, camera, views["here"])
    probe(lab.marker(0, "tracker", "hilum", np.zeros(3)))
    diagnosed(rig, REGISTRATION, f"no tf from tracker to {CAMERA_FRAME}")
    sender(rig, TFMessage, "/tf_static", latched=True)(lab.tf(0, CAMERA_FRAME, "tracker", T_camera_tracker))
    marks, rim = apply(T, anatomy.landmarks.points), apply(T, anatomy.structures["tumour"].vertices[:50:10])
    for name, points in ("hilum", marks[3]), ("dome", marks[2] + 30), ("tumour", rim):
        probe(lab.marker(time.time_ns(), "tracker", name, points))
    wait_for(lambda: [row["used"] for row in listed()] == [True, False, *[True] * 5])
    wait_for(lambda: "left out: dome" in rig.status()["reason"])
    probe(lab.marker(0, "tracker", "spleen", marks[0]))
    diagnosed(rig, REGISTRATION, "'spleen' is none of")

    show(rig, camera, views["there"])
    truth = apply(views["there"].T_camera_preop, anatomy.landmarks.points[2])
    assert mean_distance(last_place(rig, "liver_preop/dome"), truth) < RIGHT_MM
    assert [row["residual_mm"] < RIGHT_MM for row in listed()] == [True, False, *[True] * 5]
    assert call(rig, Trigger, "/liver/clear_probe").message == "[]"
    probe(lab.marker(0, "tracker", "liver", marks[0]))
    wait_for(listed)
    probe(lab.marker(0, "", "", np.zeros(3), lab.DELETE_ALL))
    wait_for(lambda: not listed())


def test_new_targets_move_with_the_liver_and_their_frames_stop_with_the_pose(rig, camera, views, demo_bundle):
    add, click = sender(rig, Marker, "/liver/add_target"), sender(rig, PointStamped, "/liver/clicked_point")
    names, points = target_names(rig), demo_bundle.anatomy.landmarks.points[:4] + 4
    seen = apply(views["here"].T_camera_preop, points)
    add(lab.marker(0, "liver_preop", "from CT", points[0]))
    add(lab.marker(0, "liver_preop", "in mm", 1000 * points[0]))
    diagnosed(rig, REGISTRATION, "outside the liver")
    show(rig, camera, views["here"])
    add(lab.marker(time.time_ns(), CAMERA_FRAME, "pointed", seen[1]))
    wait_for(lambda: "pointed" in names())
    click(lab.clicked(time.time_ns(), CAMERA_FRAME, seen[2]))
    click(lab.clicked(time.time_ns(), "liver_preop", points[3]))
    wait_for(lambda: names() == [*demo_bundle.anatomy.landmarks.names, "from CT", "pointed", "target 1", "target 2"])

    show(rig, camera, views["there"])
    places = [last_place(rig, f"liver_preop/{name}") for name in ("from_CT", "pointed", "target_1", "target_2")]
    assert np.linalg.norm(places - apply(views["there"].T_camera_preop, points), axis=1).max() < RIGHT_MM
    camera.stream([views["gone"]])
    wait_for(lambda: rig.status()["state"] == "lost")
    time.sleep(0.3)
    last = rig.poses("liver_preop/pointed")[-1].header
    assert last == rig.poses()[-1].header and camera.sent[last.stamp_ns].T_camera_preop is not None


def test_the_example_holds_for_a_wide_bound(rig, camera, views, tmp_path):
    show(rig, camera, views["here"])
    example, log = start_example(rig, tmp_path, "--ros-args", "-p", "max_bound_mm:=0.1")
    wait_for(lambda: "HOLD: the bound is over 0.1 mm" in log.read_text())
    end(example)
    assert "GO" not in log.read_text()


def start_example(rig, folder, *arguments):
    with (log := folder / "example.log").open("w") as file:
        example = subprocess.Popen([sys.executable, ROOT / "examples/use_the_pose.py", *arguments], stderr=file)
    rig.cleanup.callback(end, example)
    return example, log


def shows_a_pose(overlays):
    """By the banner of the newest, which only a pose makes green."""
    image = wait_for(lambda: overlays)[-1].message
    red, green, _ = np.reshape(image.data, (image.height, image.width, 3))[2, 2]
    return image.encoding == "rgb8" and green > red


def test_the_overlay_is_drawn_only_for_a_subscriber_and_never_ends_on_a_pose(rig, camera, views):
    show(rig, camera, views["here"])
    assert rig.diagnostics(REGISTRATION)["overlays"] == "0"
    with recording(rig, Image, "/liver/overlay") as overlays:
        wait_for(lambda: shows_a_pose(overlays))
        wait_for(lambda: rig.diagnostics(REGISTRATION)["overlays"] != "0")
        camera.stop()
        wait_for(lambda: not shows_a_pose(overlays))
        show(rig, camera, views["here"])
        wait_for(lambda: shows_a_pose(overlays))
        assert transition(rig, REGISTRATION, Transition.TRANSITION_DEACTIVATE)
        wait_for(lambda: not shows_a_pose(overlays))
    assert transition(rig, REGISTRATION, Transition.TRANSITION_ACTIVATE)


def test_the_lifecycle(rig, camera, views, check, demo_bundle_path):
    assert call(rig, GetState, f"{REGISTRATION}/get_state").current_state.label == "active"
    show(rig, camera, views["here"])
    for invalid in Transition.TRANSITION_CONFIGURE, Transition.TRANSITION_ACTIVATE, 200:
        assert not transition(rig, REGISTRATION, invalid)
    assert transition(rig, REGISTRATION, Transition.TRANSITION_DEACTIVATE)
    since_ns = time.time_ns()
    wait_for(lambda: "not active" in rig.status()["reason"])
    assert not call(rig, Trigger, "/liver/reset").success

    assert transition(rig, REGISTRATION, Transition.TRANSITION_CLEANUP)
    assert set_parameter(rig, REGISTRATION, "patient", "missing.bundle").successful
    assert not transition(rig, REGISTRATION, Transition.TRANSITION_CONFIGURE)
    diagnosed(rig, REGISTRATION, "missing.bundle")
    assert all(pose.header.stamp_ns < since_ns for pose in rig.poses())

    assert set_parameter(rig, REGISTRATION, "patient", str(demo_bundle_path)).successful
    assert transition(rig, REGISTRATION, Transition.TRANSITION_CONFIGURE, Transition.TRANSITION_ACTIVATE)
    down_and_up = "DEACTIVATE", "CLEANUP", "CONFIGURE", "ACTIVATE"
    assert transition(rig, COMPLETION, *(getattr(Transition, f"TRANSITION_{each}") for each in down_and_up))
    check(camera, show(rig, camera, views["there"]))


@pytest.mark.parametrize("stage", STAGES)
def test_a_killed_node_recovers_with_no_stale_pose(stage, rig, nodes, camera, views, check, demo_bundle_path, tmp_path):
    """The example node listens throughout, and must hold while tf still offers the last pose."""
    example, log = start_example(rig, tmp_path)
    show(rig, camera, views["here"])
    wait_for(lambda: log.read_text().endswith("GO\n"))

    nodes[stage].kill()
    nodes[stage].wait()
    camera.stop()
    killed_ns = time.time_ns()
    camera.stream([views["there"]])
    held = "HOLD: registration_node is silent\n" if stage == "registration" else "HOLD: no clouds are arriving\n"
    wait_for(lambda: log.read_text().endswith(held))

    rig.poses().clear()
    nodes[stage] = rig.start(stage, patient=demo_bundle_path)
    rig.wait_until_active(f"/{stage}_node", nodes[stage])
    wait_for(lambda: log.read_text().endswith("GO\n"))
    check(camera, *wait_for(rig.poses))
    assert all(pose.header.stamp_ns > killed_ns for pose in rig.poses())
    end(example)


def test_a_node_with_another_bundle_refuses(rig, camera, views, demo_bundle, tmp_path):
    other = tmp_path / "other.bundle"
    save_bundle(replace(demo_bundle, validation={"passed": False, "reason": "too few accepted"}), other)
    remap = ("liver/patch:=/liver/patch", "liver/completed:=/liver/completed")
    node = rig.start("registration", "/other", remap, patient=other, allow_unvalidated=True, liver_frame="other_liver")
    rig.wait_until_active("/other/registration_node", node)
    show(rig, camera, views["here"])
    wait_for(lambda: "different bundle" in rig.status("/other")["reason"])
    diagnosed(rig, "/other/registration_node", "different bundle")
    assert not rig.poses("other_liver")
    assert end(node) == 0


def test_a_second_instance_with_a_mask_and_a_looping_bag(rig, camera, shots, views, check, demo_bundle_path):
    rig.start_both(demo_bundle_path, "/bag", use_sim_time=True, use_mask=True, liver_frame="bag_liver")
    player, poses = Camera(rig, "/bag/points").connected(), rig.poses("bag_liver")
    clock, masks = rig.node.create_publisher(Clock, "/clock", 1), rig.node.create_publisher(Image, "/bag/mask", 1)
    player.send(views["there"], 1)
    diagnosed(rig, "/bag/completion_node", "no mask")

    def play_until_posed():
        """From the start of the bag, with each mask after its cloud."""
        poses.clear()
        mask = Image(height=180, width=240, step=240, encoding="mono8", data=shots["there"].liver_mask.tobytes())
        for frame in range(600):
            mask.header.stamp.sec, mask.header.stamp.nanosec = divmod(100 * NS_PER_S + frame * 10**8, NS_PER_S)
            clock.publish(Clock(clock=mask.header.stamp))
            player.send(views["there"], Header.of(mask).stamp_ns)
            time.sleep(0.1)
            masks.publish(mask)
            if len(poses) >= 8:
                break
        assert len(poses) >= 8
        check(player, *poses)

    show(rig, camera, views["here"])
    play_until_posed()
    play_until_posed()
    assert int(rig.diagnostics("/bag/completion_node")["patch_points"]) <= shots["there"].liver_mask.sum()
    with recording(rig, DiagnosticStatus, "/bag/liver/status") as paused:
        wait_for(lambda: sum(read_values(each.message)["state"] == "lost" for each in list(paused)) >= 5)
    play_until_posed()
    check(camera, *rig.poses())


def test_ctrl_c_ends_both_with_zero_and_clears_the_markers(rig, nodes, camera, views):
    with recording(rig, MarkerArray, "/liver/anatomy") as anatomies:
        show(rig, camera, views["here"])
        wait_for(lambda: anatomies)
        assert [end(nodes[stage]) for stage in reversed(STAGES)] == [0, 0]
        wait_for(lambda: anatomies[-1].message.markers[0].action == Marker.DELETEALL)


def test_a_sweep_with_tf_gives_a_map_and_the_targets_of_this_instance(rig, demo_bundle, demo_bundle_path, tmp_path):
    anatomy, target = demo_bundle.anatomy, np.array([-40.0, -10, 10])
    (tmp_path / "targets.csv").write_text("name,x,y,z\nsegment 8,-40,-10,10\n")
    parameters = {"fixed_frame": "base", "liver_frame": "scope_liver", "targets": tmp_path / "targets.csv"}
    nodes = rig.start_both(demo_bundle_path, "/scope", **parameters)
    scope, arm = Camera(rig, "/scope/points").connected(), sender(rig, TFMessage, "/tf")
    maps = rig.record(PointCloud2, "/scope/liver/map")
    goals, moments = rig.poses("scope_liver/segment_8"), {}
    sweep = Laparoscope(anatomy.liver, anatomy.anterior, np.random.default_rng(0), True).sweep(
        lambda points: points, 60
    )
    for each in sweep:
        moments[each.stamp_ns] = each
        scope.send(Cloud(cloud_bytes(Header(0, "scope"), each.xyz_m), None), each.stamp_ns)
        arm(lab.tf(each.stamp_ns, "base", "scope", each.T_fixed_camera))
        time.sleep(1 / 15)
        if len(goals) >= 10 and each.time_s > 3:
            break
    assert target_names(rig, "/scope")() == ["segment 8"] and not rig.poses("liver_preop/segment_8")
    assert len(goals) >= 10 and {goal.header.frame_id for goal in goals} == {"base"}
    errors_mm = [
        mean_distance(g.T_scan_preop[:3, 3], moments[g.header.stamp_ns].move(target[None])) for g in list(goals)
    ]
    assert np.median(errors_mm) < RIGHT_MM

    seen = maps[-1].message
    liver = moments[Header.of(seen).stamp_ns].move(anatomy.liver.sample(50_000, np.random.default_rng(0))[0])
    points = 1000 * read_xyz(seen)[0]
    assert seen.header.frame_id == "base" and np.quantile(KDTree(liver).query(points)[0], 0.8) < RIGHT_MM
    assert np.ptp(points, axis=0).max() > 180  # One frame takes in about 120 mm of it.
    assert [end(node) for node in nodes.values()] == [0, 0]


def test_bad_input_ends_a_node_with_one_line(rig, demo_bundle, demo_bundle_path, tmp_path):
    damaged, failed = tmp_path / "damaged.bundle", tmp_path / "failed.bundle"
    damaged.write_bytes(demo_bundle_path.read_bytes()[:5000])
    save_bundle(replace(demo_bundle, validation={"passed": False, "reason": "too few accepted"}), failed)
    for parameters, cause in [
        ({}, "`patient` is not set"),
        ({"patient": damaged}, "damaged.bundle: the bundle is truncated or damaged"),
        ({"patient": failed}, "failed its own validation (too few accepted)"),
        ({"patient": demo_bundle_path, "cloud_timeout_s": -1.0}, "cloud_timeout_s"),
    ]:
        with (tmp_path / "log").open("w") as log:
            assert rig.start("registration", "/bad", log=log, **parameters).wait(60) == 2
        (line,) = (tmp_path / "log").read_text().splitlines()
        assert cause in line


@pytest.mark.parametrize("content", ["max_range_m: 1.0", "/**:\n  ros__parameters:\n    box_min_m: [0, 0.5, 1]", None])
def test_a_params_file_that_ros_rejects_gives_one_line(rig, tmp_path, content):
    if content:
        (tmp_path / "my.yaml").write_text(content)
    command = [*node_command("registration"), "--ros-args", "--params-file", tmp_path / "my.yaml"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2 and "my.yaml" in line


def test_a_node_starts_in_a_home_that_cannot_be_written(rig, demo_bundle_path, monkeypatch):
    monkeypatch.setenv("HOME", os.devnull)
    node = rig.start("registration", "/homeless", patient=demo_bundle_path)
    rig.wait_until_active("/homeless/registration_node", node)
    assert end(node) == 0


def test_a_bags_tf_is_passed_on_without_its_old_poses(rig):
    relay = subprocess.Popen([*node_command("recorded_tf"), "old_liver"])
    rig.cleanup.callback(end, relay)
    bag = rig.node.create_publisher(TFMessage, "/liver/recorded_tf", 10)
    transforms = [TransformStamped(child_frame_id=child) for child in ("old_liver", "/old_liver", "wrist")]
    wait_for(lambda: bag.publish(TFMessage(transforms=transforms)) or rig.poses("wrist"))
    assert not rig.poses("old_liver") and not rig.poses("/old_liver") and end(relay) == 0


def test_ctrl_c_while_a_message_is_converted_ends_the_relay_cleanly(rig):
    python, option, script = node_command("recorded_tf")
    press = "import signal; from tf2_msgs.msg import TFMessage; usual = TFMessage.__init__\n"
    press += "TFMessage.__init__ = lambda *given, **more: signal.raise_signal(signal.SIGINT) or usual(*given, **more)\n"
    relay = subprocess.Popen([python, option, press + script, "--ros-args", "-r", "__ns:=/pressed"])
    rig.cleanup.callback(end, relay)
    bag = rig.node.create_publisher(TFMessage, "/pressed/liver/recorded_tf", 10)
    wait_for(lambda: bag.publish(TFMessage()) or relay.poll() is not None)
    assert relay.returncode == 0


def test_the_config_file_and_the_manual_have_every_parameter():
    groups = [settings.CompletionSetup, settings.CompletionSettings, *LiveSettings()]
    groups += [settings.RegistrationSetup, settings.RegistrationSettings]
    defaults = {each.name: each.default for group in groups for each in fields(group)}
    config = yaml.safe_load((ROOT / "config/liver_completion.yaml").read_text())["/**"]["ros__parameters"]
    as_in_code = {name: tuple(value) if isinstance(value, list) else value for name, value in config.items()}
    assert as_in_code | {"patient": ""} == defaults
    assert [name for name in defaults if f"`{name}`" not in (ROOT / "docs/ros.md").read_text()] == []
