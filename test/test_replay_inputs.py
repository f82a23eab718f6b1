"""`replay` of what a lab records: a laparoscope's depth images, its arm's tf, a mask and a stylus."""

import lab_messages as lab
import numpy as np
import pytest
from test_replay import run, table

from liver_completion_ros.errors import InputError
from liver_completion_ros.geometry.transforms import apply, invert, mean_distance, random_rigid
from liver_completion_ros.live.settings import LiveSettings, parse_settings
from liver_completion_ros.messages.bags import CLOUD_TYPE, BagReader, BagWriter
from liver_completion_ros.messages.cdr import Header
from liver_completion_ros.messages.clouds import cloud_bytes
from liver_completion_ros.messages.recording import Recording
from liver_completion_ros.simulation.scenes import SyntheticScene
from liver_completion_ros.simulation.streams import Laparoscope

T_WRIST_CAMERA, T_BASE_TRACKER = (random_rigid(np.random.default_rng(seed)) for seed in (1, 2))
TARGETS = {"=cmd": [-40.0, -10, 10], "deep, right": [-60.0, 25, 8]}
DEPTH, INFO = "/scope/depth/image_raw", "/scope/depth/camera_info"
LATE_NS = 30_000_000


def write(path, messages, mcap=False):
    with BagWriter(path, mcap) as bag:
        for time_ns, topic, message in sorted(messages, key=lambda each: each[0]):
            is_cloud = isinstance(message, bytes)
            kind, data = (CLOUD_TYPE, message) if is_cloud else (message.__msgtype__, lab.serialized(message))
            bag.write(topic, kind, time_ns, data)
    return path


def places(rows):
    return np.array([[float(row[f"{axis}_mm"]) for axis in "xyz"] for row in rows])


@pytest.fixture(scope="module")
def sweep(demo_bundle):
    anatomy = demo_bundle.anatomy
    scope = Laparoscope(anatomy.liver, anatomy.anterior, np.random.default_rng(0), has_tf=True)
    return list(scope.sweep(lambda points: points, 4.0))


@pytest.fixture(scope="module")
def swept(sweep, demo_bundle, demo_bundle_path, tmp_path_factory):
    """Each tf comes after its image. Near the end come probe points and two new targets."""
    folder, late, marks = tmp_path_factory.mktemp("sweep"), sweep[-8], demo_bundle.anatomy.landmarks.points
    messages = [(sweep[0].stamp_ns + LATE_NS, INFO, lab.pinhole_of(sweep[0].xyz_m, 70))]
    for link in ("wrist", "camera", T_WRIST_CAMERA), ("base", "tracker", T_BASE_TRACKER):
        messages.append((sweep[20].stamp_ns, "/tf_static", lab.tf(0, *link)))
    for each in sweep:
        arm = lab.tf(each.stamp_ns, "base", "wrist", each.T_fixed_camera @ invert(T_WRIST_CAMERA))
        messages += [
            (each.stamp_ns, DEPTH, lab.depth_image(each.stamp_ns, "camera", each.xyz_m[..., 2])),
            (each.stamp_ns, "/scope/grey", lab.image(each.stamp_ns, "camera", np.ones((2, 2), np.uint8), "mono8")),
            (each.stamp_ns + LATE_NS, "/tf", arm),
        ]
    touched = apply(invert(T_BASE_TRACKER), late.move(marks))
    no_turn = lab.marker(late.stamp_ns, "tracker", "liver", touched)
    no_turn.pose.orientation.x = np.nan
    for topic, message in [
        ("probe", lab.marker(late.stamp_ns, "tracker", "hilum", touched[3])),
        ("probe", lab.marker(late.stamp_ns, "tracker", "dome", touched[2] + 30)),
        ("probe", lab.marker(late.stamp_ns, "tracker", "spleen", touched[2])),
        ("probe", no_turn),
        ("add_target", lab.marker(0, "liver_preop", "biopsy", marks[4])),
        ("probe", lab.marker(late.stamp_ns, "tracker", "biopsy", touched[4])),
        ("clicked_point", lab.clicked(late.stamp_ns, "tracker", touched[5])),
    ]:
        messages.append((late.stamp_ns, f"/theatre/liver/{topic}", message))
    (folder / "targets.csv").write_text(
        "name,x,y,z\n" + "".join(f'"{name}",{x},{y},{z}\n' for name, (x, y, z) in TARGETS.items())
    )
    options = "--set", "fixed_frame=base", "--landmarks", folder / "targets.csv"
    assert run(demo_bundle_path, write(folder / "bag", messages), folder / "out", *options) == 0
    return folder / "out"


def test_a_sweep_gives_the_named_targets_in_the_fixed_frame(swept, sweep, demo_bundle):
    states = [row["state"] for row in table(swept / "poses.csv")]
    assert states[0] == "searching" and states[-30:].count("tracking") >= 28
    rows = [row for row in table(swept / "targets.csv") if int(row["stamp_ns"]) == sweep[-1].stamp_ns]
    assert [row["name"] for row in rows] == ["'=cmd", "deep, right", "biopsy", "target 1"]
    truth = sweep[-1].move(np.array([*TARGETS.values(), *demo_bundle.anatomy.landmarks.points[4:]]))
    assert np.linalg.norm(places(rows) - truth, axis=1).max() < 6
    with BagReader(swept / "poses_bag") as bag:
        last = list(bag.messages("/tf"))[-1].transforms
    assert {each.header.frame_id for each in last} == {"base"}
    assert [each.child_frame_id for each in last[1:3]] == ["liver_preop/cmd", "liver_preop/deep_right"]
    assert "The map" in (swept / "report.html").read_text("utf-8")


def test_recorded_probe_points_are_fitted_and_a_wrong_one_is_left_out(swept):
    rows = table(swept / "probe_residuals.csv")
    assert [(row["name"], row["used"]) for row in rows] == [("hilum", "True"), ("dome", "False"), ("biopsy", "True")]
    assert float(rows[0]["residual_mm"]) < 5 and float(rows[1]["residual_mm"]) == pytest.approx(52, abs=6)
    assert "left out: dome" in table(swept / "poses.csv")[-1]["reason"]


def test_masked_depth_images_give_the_targets_of_the_matching_clouds(demo_bundle, demo_bundle_path, tmp_path):
    """The clouds hold the liver alone, so the two agree only if the mask is applied."""
    scene = SyntheticScene(demo_bundle.anatomy, 160, 120, distance_mm=300.0, organs=True)
    clouds, images = [], [(0, INFO, lab.pinhole_of(scene.frame().xyz_m, 65))]
    for k in range(3):
        shot, ns = scene.frame(0.2 * k, 10.0), (k + 1) * 10**8
        alone = np.where(shot.liver_mask[..., None], shot.xyz_m, np.nan)
        clouds.append((ns, "/points", cloud_bytes(Header(ns, "camera"), alone)))
        images.append((ns, DEPTH, lab.depth_image(ns, "camera", shot.xyz_m[..., 2], ">f4", padding=8)))
        images.append((ns + LATE_NS, "/mask", lab.image(ns, "camera", shot.liver_mask.astype("u2"), "16UC1")))
    assert run(demo_bundle_path, write(tmp_path / "clouds", clouds), tmp_path / "a") == 0
    assert run(demo_bundle_path, write(tmp_path / "images", images, True), tmp_path / "b", "--mask", "mask") == 0
    of_clouds, of_images = (places(table(tmp_path / each / "targets.csv")) for each in "ab")
    assert mean_distance(of_clouds, of_images) < 0.1
    assert mean_distance(of_images[-6:], apply(shot.T_camera_preop, demo_bundle.anatomy.landmarks.points)) < 5


def test_each_frame_gets_its_own_mask_however_long_it_may_wait(tmp_path):
    messages = []
    for k, ns in enumerate(range(10**9, 4 * 10**9, 2 * LATE_NS // 3)):
        messages.append((ns, "/points", cloud_bytes(Header(ns, "camera"), np.ones((1, 150, 3)))))
        messages.append((ns + LATE_NS, "/mask", lab.image(ns, "camera", np.eye(1, 150, k, np.uint8), "mono8")))
    with BagReader(write(tmp_path / "bag", messages)) as bag:
        recording = Recording(bag, parse_settings(["max_wait_s=5"]), None, "/mask")
        assert [capture.mask.argmax() for _, capture in recording] == list(range(150))


def test_what_a_bag_lacks_is_named(tmp_path):
    depth = (1, DEPTH, lab.depth_image(1, "camera", np.ones((2, 2))))
    with BagReader(write(tmp_path / "a", [depth])) as bag, pytest.raises(InputError, match=f"no CameraInfo .*{INFO}"):
        Recording(bag, LiveSettings(), None)
    with BagReader(write(tmp_path / "b", [depth, (1, INFO, lab.pinhole_of(np.ones((2, 2)), 65))])) as bag:
        ((_, error),) = Recording(bag, parse_settings(["fixed_frame=base"]), None)
        assert "no tf from camera to base" in str(error)
        with pytest.raises(InputError, match="no Image messages on /mask"):
            Recording(bag, LiveSettings(), None, "/mask")
