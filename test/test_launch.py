"""The real launch file, with ROS's own libraries as the downstream user. `colcon test` runs these."""

import json
import os
import shutil
import subprocess
import tempfile
import time
import unittest
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest

pytest.importorskip("launch_testing", reason="needs launch_testing, which only a sourced ROS 2 has")
pytest.importorskip("tf2_ros", reason="needs ROS 2's tf2_ros")
pytest.importorskip("tf_transformations", reason="needs ROS 2's tf_transformations")
pytest.importorskip("sensor_msgs_py", reason="needs ROS 2's sensor_msgs_py")

import lab_messages as lab
import launch_testing
import tf2_ros
import tf_transformations
from ament_index_python.packages import get_package_share_directory
from geometry_msgs.msg import Point, PointStamped, TransformStamped
from igtl_screen import Screen, build_client, free_port
from launch.actions import GroupAction, IncludeLaunchDescription
from rcl_interfaces.srv import GetParameters
from rclpy.time import Time
from ros_helpers import call, sender, target_names
from sensor_msgs.msg import CameraInfo, Image, PointCloud2
from sensor_msgs_py import point_cloud2
from std_msgs.msg import Header
from std_srvs.srv import Trigger
from tf2_msgs.msg import TFMessage
from visualization_msgs.msg import Marker

from launch import LaunchDescription
from liver_completion_ros.errors import NotYet
from liver_completion_ros.geometry.transforms import apply, invert, mean_distance, random_rigid
from liver_completion_ros.messages import cdr
from liver_completion_ros.messages.pointers import POINTER_TOPICS
from liver_completion_ros.messages.transform_tree import TransformTree
from liver_completion_ros.patient.bundle import demo_bundle_path, load_bundle
from liver_completion_ros.simulation.scenes import SyntheticScene
from liver_completion_ros.test_rig.network import use_private_network
from liver_completion_ros.test_rig.rig import START_UP_S, Rig, end, wait_for

PACKAGE, LAUNCH_FILE = "liver_completion_ros", "liver_completion.launch.py"
RIGHT_MM = 6.0


@pytest.mark.launch_test
def generate_test_description():
    """Two instances side by side: one with the defaults, and one for a camera on an arm."""
    use_private_network()
    path = str(Path(get_package_share_directory(PACKAGE)) / "launch" / LAUNCH_FILE)

    def instance(**arguments):
        arguments["patient"] = str(demo_bundle_path())
        return GroupAction([IncludeLaunchDescription(path, launch_arguments=arguments.items())])

    return LaunchDescription(
        [
            instance(points="/camera/points"),
            instance(points="/wrist/points", namespace="arm", fixed_frame="base", liver_frame="arm_liver"),
            launch_testing.actions.ReadyToTest(),
        ]
    )


def transform_stamped(stamp, parent, child, T_mm):
    tf = TransformStamped(header=Header(stamp=stamp.to_msg(), frame_id=parent), child_frame_id=child)
    p, q = tf.transform.translation, tf.transform.rotation
    p.x, p.y, p.z = map(float, T_mm[:3, 3] / 1000)
    q.x, q.y, q.z, q.w = map(float, tf_transformations.quaternion_from_matrix(T_mm))
    return tf


class TestRunning(unittest.TestCase):
    def setUp(self):
        self.rig = Rig().__enter__()
        self.addCleanup(self.rig.__exit__)
        self.tf = tf2_ros.Buffer()
        self.listener = tf2_ros.TransformListener(self.tf, self.rig.node)
        anatomy = load_bundle(demo_bundle_path()).anatomy
        self.scene, self.landmarks = SyntheticScene(anatomy, 240, 180, distance_mm=300.0), anatomy.landmarks.points
        self.addCleanup(self.listener.unregister)

    def connect(self, topic):
        self.camera = self.rig.node.create_publisher(PointCloud2, topic, 1)
        wait_for(self.camera.get_subscription_count, START_UP_S)

    def send(self, xyz_m, frame_id, stamp=None):
        stamp = stamp or self.rig.node.get_clock().now()
        header = Header(stamp=stamp.to_msg(), frame_id=frame_id)
        self.camera.publish(point_cloud2.create_cloud_xyz32(header, xyz_m.reshape(-1, 3).astype(np.float32)))
        time.sleep(0.2)
        return stamp

    def look_up(self, parent, child, stamp):
        transform = self.tf.lookup_transform(parent, child, stamp).transform
        p, q = transform.translation, transform.rotation
        T = tf_transformations.quaternion_matrix([q.x, q.y, q.z, q.w])
        T[:3, 3] = 1000 * np.array([p.x, p.y, p.z])
        return T

    def assert_right(self, parent, child, stamp, T_parent_preop):
        T = self.look_up(parent, child, stamp)
        assert mean_distance(apply(T, self.landmarks), apply(T_parent_preop, self.landmarks)) < RIGHT_MM

    def follow(self, shot):
        """Send the shot until one of its clouds has a pose, and check that pose."""

        def posed():
            stamp = self.send(shot.xyz_m, "camera")
            return stamp if self.tf.can_transform("camera", "liver_preop", stamp) else None

        stamp = wait_for(posed, START_UP_S)
        self.assert_right("camera", "liver_preop", stamp, shot.T_camera_preop)
        return stamp

    def test_the_pose_is_right_stops_and_comes_back(self):
        targets = self.rig.record(PointCloud2, "/liver/targets")
        self.connect("/camera/points")
        shot = self.scene.frame()
        last = self.follow(shot)
        found = point_cloud2.read_points(wait_for(lambda: targets)[-1].message)
        assert list(found["id"]) == list(range(len(self.landmarks)))
        found_mm = 1000 * np.column_stack([found[axis] for axis in "xyz"])
        assert mean_distance(found_mm, apply(shot.T_camera_preop, self.landmarks)) < RIGHT_MM

        for _ in range(10):
            self.send(self.scene.frame(liver=False).xyz_m, "camera")
        assert self.rig.status()["state"] == "lost"
        assert self.tf.lookup_transform("camera", "liver_preop", Time()).header.stamp == last.to_msg()
        assert self.tf.lookup_transform("camera", "liver_preop/tumour", Time()).header.stamp == last.to_msg()

        self.follow(self.scene.frame(shift_mm=(50, -30, 20)))

    def test_a_moving_camera_and_a_bag_that_loops(self):
        self.connect("/wrist/points")
        broadcaster, poses = tf2_ros.TransformBroadcaster(self.rig.node), self.rig.poses("arm_liver")
        T_base_start = tf_transformations.euler_matrix(0.3, -2.0, 1.0)
        T_base_start[:3, 3] = 400, -200, 900
        still = self.scene.frame()

        def failure_is_named():
            self.send(still.xyz_m, "wrist")
            return "no tf from wrist to base" in self.rig.diagnostics("/arm/completion_node")["message"]

        wait_for(failure_is_named)
        assert not poses

        def play_from(start_s):
            poses.clear()
            for frame in range(600):
                # The liver seems to move one way because the camera moves the other. Its tf comes after the cloud.
                shift_mm = np.array([20 * np.sin(frame), 20 * np.cos(frame), 0])
                stamp = Time(nanoseconds=start_s * 10**9 + frame * 2 * 10**8)
                self.send(self.scene.frame(shift_mm=shift_mm).xyz_m, "wrist", stamp)
                T_base_wrist = T_base_start @ tf_transformations.translation_matrix(-shift_mm)
                broadcaster.sendTransform(transform_stamped(stamp, "base", "wrist", T_base_wrist))
                time.sleep(0.1)
                if len(poses) >= 5:
                    break
            assert len(poses) >= 5
            truth = apply(T_base_start @ still.T_camera_preop, self.landmarks)
            for pose in poses:
                assert pose.header.frame_id == "base"
                assert mean_distance(apply(pose.T_scan_preop, self.landmarks), truth) < RIGHT_MM

        play_from(1000)
        self.assert_right("base", "arm_liver", Time(), T_base_start @ still.T_camera_preop)
        self.listener.unregister()
        play_from(100)

    def test_our_tree_agrees_with_tf2(self):
        rng, ours, theirs = np.random.default_rng(0), TransformTree(), self.tf
        links = {"b": "a", "c": "b", "d": "c", "e": "b", "f": "e", "g": "a"}
        for child, parent in links.items():
            is_static = child in "cg"
            for stamp_ns in [10**9, *rng.integers(10**9, 5 * 10**9, 5), 5 * 10**9][: 1 if is_static else None]:
                message = transform_stamped(Time(nanoseconds=int(stamp_ns)), parent, child, random_rigid(rng))
                ours.add(TFMessage(transforms=[message]), is_static)
                (theirs.set_transform_static if is_static else theirs.set_transform)(message, "test")
        for stamp_ns in rng.integers(10**9 // 2, 11 * 10**9 // 2, 300).tolist():
            (target, source), stamp = rng.choice(["a", *links], 2).tolist(), Time(nanoseconds=stamp_ns)
            if theirs.can_transform(target, source, stamp):
                T = ours.lookup(target, cdr.Header(stamp_ns, source))
                np.testing.assert_allclose(T, self.look_up(target, source, stamp), atol=1e-5)
            else:
                self.assertRaises(NotYet, ours.lookup, target, cdr.Header(stamp_ns, source))

    def test_depth_images_a_stylus_and_named_targets(self):
        folder, shot, node = self.folder(), self.scene.frame(), self.rig.node
        (folder / "targets.csv").write_text("name,x,y,z\nsegment 8,-40,-10,10\n")
        arguments = "namespace:=d", "depth:=/cam/depth/image_raw", "targets:=targets.csv", "liver_frame:=d_liver"
        launch = self.launch(folder, *arguments)
        for stage in "completion", "registration":
            self.rig.wait_until_active(f"/d/{stage}_node", launch)
        assert not node.count_subscribers("/d/points")
        depth, info = (
            sender(self.rig, Image, "/cam/depth/image_raw"),
            sender(self.rig, CameraInfo, "/cam/depth/camera_info"),
        )
        maps, overlays = self.rig.record(PointCloud2, "/d/liver/map"), self.rig.record(Image, "/d/liver/overlay")
        probe = node.create_publisher(Marker, "/d/liver/probe", 10)
        click = node.create_publisher(PointStamped, "/d/liver/clicked_point", 10)
        T_room_camera = random_rigid(np.random.default_rng(0))
        T_room_preop = T_room_camera @ shot.T_camera_preop
        static = tf2_ros.StaticTransformBroadcaster(node)
        static.sendTransform(transform_stamped(Time(), "room", "d_camera", T_room_camera))

        def play_until(condition):
            def is_met():
                info(lab.pinhole_of(shot.xyz_m, 65))
                depth(lab.depth_image(time.time_ns(), "d_camera", shot.xyz_m[..., 2]))
                time.sleep(0.1)
                return condition()

            return wait_for(is_met)

        def assert_arrives(frame, point_preop):
            play_until(lambda: self.tf.can_transform("room", frame, Time()))
            assert (
                mean_distance(self.look_up("room", frame, Time())[:3, 3], apply(T_room_preop, point_preop)) < RIGHT_MM
            )

        assert_arrives("d_liver/segment_8", np.array([-40.0, -10, 10]))
        room, hilum = (
            Header(frame_id="room"),
            Point(**dict(zip("xyz", apply(T_room_preop, self.landmarks[3]) / 1000, strict=True))),
        )
        click.publish(PointStamped(header=room, point=hilum))
        assert_arrives("d_liver/target_1", self.landmarks[3])
        assert target_names(self.rig, "/d")() == ["segment 8", "target 1"]
        probe.publish(Marker(header=room, ns="hilum", points=[hilum]))
        play_until(lambda: '"used": true' in call(self.rig, Trigger, "/d/liver/list_probe").message)
        (row,) = json.loads(call(self.rig, Trigger, "/d/liver/list_probe").message)
        assert row["name"] == "hilum" and row["residual_mm"] < RIGHT_MM

        play_until(lambda: maps and overlays)
        seen = 1000 * point_cloud2.read_points_numpy(maps[-1].message)
        distances_mm = load_bundle(demo_bundle_path()).field(apply(invert(shot.T_camera_preop), seen))
        assert len(seen) > 500 and np.quantile(np.abs(distances_mm), 0.9) < RIGHT_MM
        assert (overlays[-1].message.encoding, overlays[-1].message.header.frame_id) == ("rgb8", "d_camera")

    def test_a_bad_bundle_ends_the_launch_with_its_cause(self):
        command = ["ros2", "launch", PACKAGE, LAUNCH_FILE, f"patient:={__file__}", "namespace:=bad", "respawn:=true"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert result.returncode != 0
        assert "not a patient bundle" in result.stdout and "Traceback" not in result.stdout + result.stderr

    def launch(self, folder, *arguments, **environment):
        command = ["ros2", "launch", PACKAGE, LAUNCH_FILE, f"patient:={demo_bundle_path()}", *arguments]
        process = subprocess.Popen(command, env=os.environ | environment, cwd=folder)
        self.rig.cleanup.callback(end, process)
        return process

    def folder(self):
        return Path(self.rig.cleanup.enter_context(tempfile.TemporaryDirectory()))

    def test_arguments_beat_every_section_of_a_params_file(self):
        folder, names = self.folder(), ["patient", "allow_unvalidated", "liver_frame"]
        values = "ros__parameters: {patient: old.bundle, allow_unvalidated: true, liver_frame: '1e3'}"
        sections = ["/own/registration_node", "/**", "/**/registration_node", "/*/registration_node"]
        (folder / "my.yaml").write_text("".join(f"{section}:\n  {values}\n" for section in sections))
        arguments = "params_file:=my.yaml", "allow_unvalidated:=false", "namespace:=own", "nodes:=registration"
        self.rig.wait_until_active("/own/registration_node", self.launch(folder, *arguments))
        found = call(self.rig, GetParameters, "/own/registration_node/get_parameters", names=names).values
        assert (found[0].string_value, found[1].bool_value, found[2].string_value) == (
            str(demo_bundle_path()),
            False,
            "1e3",
        )

    def test_igtl_serves_its_own_instance_and_clears_the_screen_after_a_respawn(self):
        folder, port = self.folder(), free_port()
        client = build_client(folder)
        (folder / "my.yaml").write_text("/**/igtl_node:\n  ros__parameters: {host: 127.0.0.2, port: 1}\n")
        arguments = "igtl:=true", "igtl_host:=127.0.0.1", f"igtl_port:={port}", "params_file:=my.yaml", "respawn:=true"
        launch = self.launch(folder, *arguments, "namespace:=s", "liver_frame:=s_liver", "nodes:=registration")

        def listeners():
            children = psutil.Process(launch.pid).children()
            return [each for each in children if each.name() == "igtl_node" and each.net_connections("tcp")]

        killed = []
        for _ in "started", "respawned":
            (node,) = wait_for(lambda: [each for each in listeners() if each not in killed], START_UP_S)
            with closing(Screen(client, port)) as screen:
                wait_for(lambda: screen.status.startswith("searching"), START_UP_S)
                assert screen.is_blank and list(screen.transforms) == ["s_liver"]
                node.kill()
                killed.append(node)
                wait_for(lambda: not killed[-1].is_running())

    def test_a_bag_plays_only_the_inputs_and_reads_little_ahead(self):
        """What `ros2 bag play` is asked to do. The player itself is not run."""
        folder = self.folder()
        (folder / "ros2").write_text(
            f'#!/bin/sh\n[ "$1" = bag ] || exec {shutil.which("ros2")} "$@"\necho "$@" >asked\n'
        )
        (folder / "ros2").chmod(0o755)
        arguments = f"bag:={folder}", "namespace:=b", "points:=cam/points", "fixed_frame:=base", "nodes:=registration"
        self.launch(folder, *arguments, PATH=f"{folder}:{os.environ['PATH']}")
        asked = wait_for(lambda: (folder / "asked").exists() and (folder / "asked").read_text())
        pointers = " ".join(f"/b/{topic}" for topic in POINTER_TOPICS)
        topics = f"--topics /b/cam/points /b/mask {pointers} /tf_static /tf --remap /tf:=/b/liver/recorded_tf"
        assert asked == f"bag play {folder} --loop --clock --read-ahead-queue-size 20 {topics}\n"
        wait_for(lambda: self.rig.node.count_subscribers("/b/liver/recorded_tf"))


@launch_testing.post_shutdown_test()
class TestAfterShutdown(unittest.TestCase):
    def test_every_node_exits_with_zero(self, proc_info):
        assert len(proc_info.process_names()) == 4
        launch_testing.asserts.assertExitCodes(proc_info)
