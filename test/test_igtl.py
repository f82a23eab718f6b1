"""The link to Slicer, as OpenIGTLink's own library receives it."""

import json
import signal
import socket
import struct
import subprocess
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("rclpy", reason="needs ROS 2: source it, or run `make setup`")

import psutil
import trimesh
import yaml
from builtin_interfaces.msg import Duration, Time
from diagnostic_msgs.msg import DiagnosticStatus, KeyValue
from geometry_msgs.msg import Point, PoseWithCovarianceStamped
from igtl_screen import Screen, build_client, free_port
from lifecycle_msgs.msg import Transition
from lifecycle_msgs.srv import ChangeState
from rclpy.serialization import serialize_message
from ros_helpers import LATCHED, Camera, call
from scipy.spatial import KDTree
from sensor_msgs.msg import PointCloud2, PointField
from std_msgs.msg import ColorRGBA, Header, String
from std_srvs.srv import Trigger
from visualization_msgs.msg import Marker, MarkerArray

from liver_completion_ros.errors import InputError
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.io.exports import write_registration
from liver_completion_ros.messages.igtl import Encoder, Target, View
from liver_completion_ros.nodes.igtl_mirror import Mirror
from liver_completion_ros.nodes.igtl_server import Server
from liver_completion_ros.nodes.settings import IgtlSetup
from liver_completion_ros.patient.anatomy import Anatomy, Landmarks
from liver_completion_ros.simulation.scenes import SyntheticScene
from liver_completion_ros.test_rig.camera import Cloud
from liver_completion_ros.test_rig.rig import START_UP_S, Rig, end, node_command, wait_for

RAS = np.array([-1, -1, 1])
CORNERS = np.array([[0.0, 0, 0], [90, 0, 0], [0, 60, 0], [0, 0, 30]])
SOLID = Surface(CORNERS, np.array([[0, 2, 1], [0, 1, 3], [0, 3, 2], [1, 2, 3]]))
BENT = CORNERS * [1, 1.2, 0.8] + [3, 0, 0]
# A third of a turn about (1, 1, 1), which is the quaternion (0.5, 0.5, 0.5, 0.5), and a shift.
T_SCAN_PREOP = np.array([[0.0, 0, 1, 10], [1, 0, 0, -20], [0, 1, 0, 300], [0, 0, 0, 1]])


def moved(points, T=T_SCAN_PREOP):
    return points @ T[:3, :3].T + T[:3, 3]


def header(second):
    return Header(stamp=Time(sec=second, nanosec=250_000_001), frame_id="camera")


def status(state, second, frozen="false", reason="because"):
    return {"state": state, "reason": reason, "stamp": f"{second}.250000001", "frozen": frozen}


def pose(second, z_m=0.3):
    message = PoseWithCovarianceStamped(header=header(second))
    p, q = message.pose.pose.position, message.pose.pose.orientation
    p.x, p.y, p.z, q.x, q.y, q.z, q.w = 0.01, -0.02, z_m, 0.5, 0.5, 0.5, 0.5
    return message


def targets(second, ids=(0,)):
    """Each is at (10 id, 20, 30) mm, within 4 mm."""
    fields = [PointField(name=name, offset=4 * n, datatype=7, count=1) for n, name in enumerate([*"xyz", "bound"])]
    fields.append(PointField(name="id", offset=16, datatype=6, count=1))
    data = b"".join(struct.pack("<4fI", 0.01 * each, 0.02, 0.03, 0.004, each) for each in ids)
    return PointCloud2(header=header(second), height=1, width=len(ids), fields=fields, point_step=20, data=data)


def anatomy(vertices_mm=BENT):
    """With a marker of another kind first, whose every field of varying length is filled."""
    other = Marker(ns="words", type=Marker.TEXT_VIEW_FACING, text="abc", mesh_resource="x", colors=[ColorRGBA()])
    corners = [Point(x=x, y=y, z=z) for x, y, z in (vertices_mm[SOLID.faces.ravel()] / 1000).tolist()]
    liver = Marker(ns="liver", type=Marker.TRIANGLE_LIST, points=corners, lifetime=Duration(sec=1, nanosec=5 * 10**8))
    return MarkerArray(markers=[other, liver])


# What may be shown, on a clock that the tests move.


def add_fix(mirror, second, now_s, ids=(0,)):
    mirror.add_pose(pose(second), now_s)
    mirror.add_targets(targets(second, ids), now_s)


def is_empty(view):
    return view.T_scan_preop is None and not view.targets and not view.surfaces and "tracking" not in view.status


@pytest.fixture
def mirror():
    mirror = Mirror("ours", ["dome"])
    mirror.add_status("ours", status("tracking", 7), 0.0)
    add_fix(mirror, 7, 0.0)
    mirror.add_anatomy(serialize_message(anatomy()), 0.0)
    assert list(mirror.view(0.0).surfaces) == ["liver"]
    return mirror


def test_a_silent_node_leaves_nothing_even_if_its_poses_go_on(mirror):
    add_fix(mirror, 8, 0.4)
    assert not is_empty(mirror.view(0.45)) and is_empty(mirror.view(0.55))


def test_a_slow_camera_keeps_its_pose_but_a_pose_that_falls_behind_does_not(mirror):
    for now_s in 0.4, 0.8, 1.2:
        mirror.add_status("ours", status("tracking", 7), now_s)
    assert mirror.view(1.3).targets and mirror.view(1.3).surfaces
    assert mirror.view(1.6).targets and not mirror.view(1.6).surfaces  # The marker has expired.
    mirror.add_status("ours", status("tracking", 8), 1.6)
    assert is_empty(mirror.view(1.8))


@pytest.mark.parametrize("late", [False, True])
def test_a_pose_from_before_a_loss_never_comes_back(mirror, late):
    second = 8 if late else 7
    mirror.add_status("ours", status("lost", second), 0.1)
    if late:
        add_fix(mirror, 7, 0.1)
    assert is_empty(mirror.view(0.1)) and mirror.view(0.1).status == "lost: because"
    mirror.add_status("ours", status("tracking", second), 0.2)
    assert is_empty(mirror.view(0.2))


def test_a_pose_may_come_before_its_status_but_not_without_its_targets(mirror):
    mirror.add_status("ours", status("lost", 8), 0.1)
    add_fix(mirror, 9, 0.2)
    mirror.add_status("ours", status("tracking", 9), 0.2)
    mirror.add_pose(pose(10, z_m=0.5), 0.2)
    mirror.add_targets(targets(11), 0.2)
    assert mirror.view(0.2).T_scan_preop == pytest.approx(T_SCAN_PREOP)


def test_another_bundle_shows_nothing_even_beside_the_right_one(mirror):
    mirror.add_status("theirs", status("tracking", 8), 0.1)
    mirror.add_anatomy(serialize_message(anatomy()), 0.1)
    for now_s in 0.2, 0.5, 0.7:
        mirror.add_status("ours", status("tracking", 8), now_s)
        add_fix(mirror, 8, now_s)
        assert is_empty(mirror.view(now_s)) == ("different bundle" in mirror.view(now_s).status) == (now_s < 0.6)
    assert not mirror.view(0.7).surfaces


def test_a_pose_that_is_not_finite_is_refused(mirror):
    mirror.add_pose(pose(8, z_m=float("nan")), 0.1)
    with pytest.raises(InputError, match="not finite"):
        mirror.add_targets(targets(8), 0.1)
    assert is_empty(mirror.view(0.1))


@pytest.mark.parametrize("rubbish", ["[", '"ab"', "[1, 2]"])
def test_targets_are_named_by_their_ids(mirror, rubbish):
    def names():
        return [target.name for target in mirror.view(0.0).targets]

    add_fix(mirror, 8, 0.0, ids=(2, 0))
    assert names() == ["target 2", "dome"]
    mirror.add_names('["a", "b", "c"]')
    assert names() == ["c", "a"]
    with pytest.raises(InputError, match="JSON list"):
        mirror.add_names(rubbish)
    assert names() == ["target 2", "dome"]


# The messages and the server, with no ROS running.


@pytest.fixture(scope="module")
def client_program(tmp_path_factory):
    return build_client(tmp_path_factory.mktemp("igtl"))


@pytest.fixture
def connect(client_program):
    with ExitStack() as stack:
        yield lambda port: stack.enter_context(closing(Screen(client_program, port)))


@pytest.fixture
def server():
    with closing(Server("127.0.0.1", 0)) as server:
        yield server


@pytest.fixture
def screen(server, connect):
    screen = connect(server.server_address[1])
    wait_for(lambda: server.clients)
    return screen


def show(server, screen, encoder, view):
    server.send(encoder.everything(view))
    wait_for(lambda: screen.status == view.status)


def test_everything_lands_where_the_files_do_and_then_goes(server, screen, tmp_path):
    patient = Anatomy(SOLID, landmarks=Landmarks(("dome",), CORNERS[1:2]))
    write_registration(tmp_path, patient, patient.landmarks, T_SCAN_PREOP, lambda p: moved(1.1 * p), np.array([4.0]))
    encoder, dome = Encoder(patient, "liver_preop"), Target("dome", moved(1.1 * CORNERS[1]), 4.0)
    view = View("tracking", 7_250_000_000, T_SCAN_PREOP, [dome], {"liver": SOLID.with_vertices(1.1 * CORNERS)})
    show(server, screen, encoder, view)

    in_file = trimesh.load(tmp_path / "registered_liver.ply", process=False).triangles
    assert screen.models["liver"] == pytest.approx(in_file * RAS, abs=1e-3)
    (point,) = json.loads((tmp_path / "registered_landmarks.mrk.json").read_text())["markups"][0]["controlPoints"]
    assert screen.points["dome"][:2] == [pytest.approx(point["position"] * RAS), 8.0]
    assert moved(CORNERS * RAS, screen.transforms["liver_preop"]) == pytest.approx(moved(CORNERS) * RAS)
    assert set(screen.stamps_s.values()) == {7.25}

    show(server, screen, encoder, View("lost", stamp_ns=-(10**10)))
    assert screen.is_blank


def test_a_freeze_shows_even_without_targets(server, screen):
    encoder = Encoder(Anatomy(SOLID), "liver_preop")
    show(server, screen, encoder, View("frozen", 0, T_SCAN_PREOP, frozen=True))
    assert list(screen.points) == ["FROZEN"]
    show(server, screen, encoder, View("tracking", 0, T_SCAN_PREOP))
    assert not screen.points and not screen.is_blank


def test_long_and_foreign_names_stay_whole_letters_and_distinct(server, screen):
    expected = {
        "liver": "liver #2",
        "metastasis segment VIII": "metastasi~ment VIII",
        "metastasis in segment VIII": "metastas~ent VIII #2",
        "exactly twenty bytes": "exactly twenty bytes",
        "Pfortäder": "Pfortäder",
        "肝細胞癌の転移その一": "肝細胞~その一",
        "éééééééééééé": "éééé~éééé",
        "a\0b": "a b",
    }
    encoder = Encoder(Anatomy(SOLID, dict.fromkeys(expected, SOLID)), "a_frame_with_a_very_long_name")
    surfaces = {f"structures/{name}": SOLID.with_vertices(CORNERS + n) for n, name in enumerate(expected)}
    points = [Target(name, CORNERS[0], 1.0) for name in ("x" * 64, "癌" * 30, "twin", "twin", "\ud800")]
    server.send(encoder.everything(View("tracking: caméra" + "!" * 70000, 0, np.eye(4), points, surfaces)))
    assert wait_for(lambda: screen.status).startswith(r"tracking: cam\xe9ra!")
    assert {name: model[0, 0, 2] for name, model in screen.models.items()} == {
        name: n for n, name in enumerate(expected.values())
    }
    assert list(screen.transforms) == ["a_frame_w~long_name"]
    assert list(screen.points) == [f"{'x' * 31}~{'x' * 31}", f"{'癌' * 10}~{'癌' * 10}", "twin", "twin #2", "unnamed"]


def test_bad_clients_disturb_nobody_and_a_slow_one_skips_to_the_newest(server, screen, demo_bundle, capfd):
    liver, encoder = demo_bundle.anatomy.liver, Encoder(demo_bundle.anatomy, "liver_preop")
    slow, rude, leaver = (socket.create_connection(server.server_address, 60) for _ in range(3))
    with slow, rude, leaver:
        wait_for(lambda: server.clients == 4)
        rude.sendall(struct.pack(">H12s20sQQQ", 1, b"IMAGE", b"\xff" * 20, 0, 2**63, 0) + bytes(range(256)) * 100)
        large = encoder.everything(View("old", 0, T_SCAN_PREOP, surfaces={"liver": liver}))
        large_bytes = len(large["POLYDATA", "liver"])
        server.send(large)
        leaver.recv(10)
        leaver.close()  # with data unread, which resets the connection
        for _ in range(1000):
            server.send(large)
        show(server, screen, encoder, View("newest"))
        assert screen.is_blank
        wait_for(lambda: server.send(encoder.everything(View("newest"))) or server.clients == 3)

        received = b""
        while b"newest" not in received:
            received += (chunk := slow.recv(1 << 20))
            assert chunk and len(received) < 2 * large_bytes + (1 << 20) < 100 * large_bytes
    assert capfd.readouterr().err == ""


# The node as a process.


@pytest.fixture(scope="module")
def rig():
    with Rig() as rig:
        yield rig


def start(rig, bundle_path, namespace, **parameters):
    port = free_port()
    node = rig.start("igtl", namespace, patient=bundle_path, port=port, **parameters)
    rig.wait_until_active(f"{namespace}/igtl_node", node)
    return node, port


def test_it_follows_the_real_nodes_through_a_freeze_a_loss_and_a_kill(rig, demo_bundle, demo_bundle_path, connect):
    node, port = start(rig, demo_bundle_path, "/real")
    listening = [each.laddr for each in psutil.Process(node.pid).net_connections("tcp") if each.status == "LISTEN"]
    assert listening == [("127.0.0.1", port)]
    screen = connect(port)
    wait_for(lambda: "no status" in screen.status)
    assert screen.is_blank

    nodes, patient = rig.start_both(demo_bundle_path, "/real"), demo_bundle.anatomy
    scene, camera = SyntheticScene(patient, 240, 180, distance_mm=300.0), Camera(rig, "/real/points").connected()
    shot, names = scene.frame(), list(patient.landmarks.names)

    def shows_the_liver(screen):
        models, points, transforms = screen.models, screen.points, screen.transforms
        if not (screen.status.startswith("tracking") and len(models) > len(patient.structures) and names == [*points]):
            return False
        truth = moved(patient.landmarks.points, shot.T_camera_preop) * RAS
        for found in [each[0] for each in points.values()], moved(patient.landmarks.points * RAS, *transforms.values()):
            if np.linalg.norm(found - truth, axis=1).mean() > 6:
                return False
        for name, surface in {"liver": patient.liver, **patient.structures}.items():
            true_surface = KDTree(moved(surface.vertices, shot.T_camera_preop) * RAS)
            assert true_surface.query(models[name].reshape(-1, 3))[0].mean() < 6
        return True

    camera.stream([Cloud.of(shot)])
    wait_for(lambda: shows_the_liver(screen), START_UP_S)
    with closing(connect(port)) as late:
        wait_for(lambda: shows_the_liver(late))

    wait_for(lambda: call(rig, Trigger, "/real/liver/freeze").success)
    wait_for(lambda: screen.status.startswith("frozen") and [*screen.points] == [f"FROZEN {name}" for name in names])
    call(rig, Trigger, "/real/liver/release")
    camera.stream([Cloud.of(scene.frame(liver=False))])
    wait_for(lambda: rig.status("/real")["state"] == "lost" and screen.status.startswith("lost") and screen.is_blank)

    camera.stream([Cloud.of(shot)])
    wait_for(lambda: shows_the_liver(screen))
    nodes["registration"].kill()
    wait_for(lambda: "no status" in screen.status and screen.is_blank)
    camera.stop()
    wait_for(lambda: "registration_node is silent" in rig.diagnostics("/real/igtl_node")["message"])
    assert (end(nodes["completion"]), end(node), screen.wait()) == (0, 0, 0)


class Script:
    """Publishes in registration_node's place, for as long as a test waits for something."""

    def __init__(self, rig, namespace, bundle_id):
        values = [KeyValue(key=key, value=value) for key, value in status("tracking", 7).items()]
        self.status = DiagnosticStatus(hardware_id=bundle_id, values=values)
        self.messages = {"status": self.status, "pose": pose(7), "targets": targets(7, (0, 1)), "anatomy": anatomy()}
        self._publishers = {
            topic: rig.node.create_publisher(type(message), f"{namespace}/liver/{topic}", 1)
            for topic, message in self.messages.items()
        }

    def until(self, condition):
        def published():
            for topic, message in self.messages.items():
                self._publishers[topic].publish(message)
            return condition()

        wait_for(published)


def test_it_follows_deformation_and_names_and_clears_the_screen_when_stopped(
    rig, demo_bundle, demo_bundle_path, connect
):
    names = rig.node.create_publisher(String, "/arm/liver/target_names", LATCHED)
    names.publish(String(data='["early", "Gefäß"]'))
    node, port = start(rig, demo_bundle_path, "/arm", liver_frame="arm_liver")
    screen, script = connect(port), Script(rig, "/arm", demo_bundle.id)

    def shows(vertices):
        return np.allclose(screen.models.get("liver", np.nan), moved(vertices)[SOLID.faces] * RAS, atol=0.01)

    def change(transition):
        assert call(rig, ChangeState, "/arm/igtl_node/change_state", transition=Transition(id=transition)).success

    script.until(lambda: shows(BENT) and [*screen.points] == ["early", "Gefäß"] and "arm_liver" in screen.transforms)
    script.until(lambda: np.allclose(screen.points.get("Gefäß", [0])[0], [-10, -20, 30]))
    script.messages |= {"anatomy": anatomy(CORNERS), "targets": targets(7, (0, 1, 2))}
    names.publish(String(data='["early", "Gefäß", "added"]'))
    script.until(lambda: shows(CORNERS) and "added" in screen.points)

    script.status.hardware_id = "another"
    script.until(lambda: "different bundle" in screen.status and screen.is_blank)
    script.status.hardware_id = demo_bundle.id
    script.until(lambda: shows(CORNERS))

    change(Transition.TRANSITION_DEACTIVATE)
    script.until(lambda: "not active" in screen.status and screen.is_blank)
    change(Transition.TRANSITION_CLEANUP)
    assert screen.wait() == 0
    change(Transition.TRANSITION_CONFIGURE)
    change(Transition.TRANSITION_ACTIVATE)
    screen = connect(port)
    script.until(lambda: shows(CORNERS) and "added" in screen.points)

    with socket.create_connection(("127.0.0.1", port)):  # It reads nothing, and may not hold up the end.
        node.send_signal(signal.SIGHUP)
        script.until(lambda: node.poll() is not None)
    assert (node.returncode, screen.wait(), screen.status) == (0, 0, "lost: igtl_node has stopped") and screen.is_blank


def test_a_port_that_is_taken_gives_one_line(rig, server, demo_bundle_path):
    port = server.server_address[1]
    command = [*node_command("igtl"), "--ros-args", "-p", f"patient:={demo_bundle_path}", "-p", f"port:={port}"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2 and f"port {port}" in line


def test_it_listens_on_loopback_unless_told_otherwise():
    config = yaml.safe_load((Path(__file__).parents[1] / "config/liver_completion.yaml").read_text())
    setup = IgtlSetup()
    assert config["/**/igtl_node"]["ros__parameters"] == {"host": "127.0.0.1", "port": 18944}
    assert (setup.host, setup.port) == ("127.0.0.1", 18944)
    with pytest.raises(InputError, match="host is empty"):
        replace(setup, host="")  # To a socket, that would be every address.
