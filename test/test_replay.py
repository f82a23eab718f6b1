"""Bags, and `replay` with the real network and the real search."""

import csv
import shutil
from unittest import mock

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from liver_completion_ros.cli.main import main
from liver_completion_ros.errors import InputError
from liver_completion_ros.evaluation.benchmarks import tracking
from liver_completion_ros.geometry.transforms import apply, mean_distance, rigid
from liver_completion_ros.io.scans import open_scan
from liver_completion_ros.live.frames import Frame, crop_frame
from liver_completion_ros.live.player import Player
from liver_completion_ros.live.settings import CropSettings, LiveSettings
from liver_completion_ros.messages.bags import CLOUD_TYPE, BagReader, BagWriter
from liver_completion_ros.messages.cdr import Header
from liver_completion_ros.messages.clouds import cloud_bytes, read_xyz
from liver_completion_ros.messages.poses import read_transform
from liver_completion_ros.messages.recording import Recording
from liver_completion_ros.reports.live_sight import live_sight
from liver_completion_ros.simulation.scenes import SyntheticScene

START_NS, PERIOD_NS = 1_700_000_000_000_000_000, 200_000_000
ABSENT, BROKEN = range(8, 11), 5


def write_bag(path, topics, mcap=False):
    with BagWriter(path, mcap) as bag:
        for topic, clouds in topics.items():
            for k, cloud in enumerate(clouds):
                time_ns = START_NS + k * PERIOD_NS
                data = cloud if isinstance(cloud, bytes) else cloud_bytes(Header(time_ns, "/camera"), cloud)
                bag.write(topic, CLOUD_TYPE, time_ns + 1000, data)
    return path


def run(bundle, bag, out, *options):
    """The command's exit status."""
    arguments = ["liver-completion", "replay", bundle, bag, "--out", out, "--device", "cpu", *options]
    with mock.patch("sys.argv", list(map(str, arguments))), pytest.raises(SystemExit) as end:
        main()
    return end.value.code


def table(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def shots(demo_bundle):
    """A liver among other organs breathes under an instrument, leaves, and comes back elsewhere."""
    scene = SyntheticScene(demo_bundle.anatomy, 160, 120, distance_mm=300.0, organs=True)
    shift_mm = [(0, 0, 0)] * ABSENT.stop + [(15, -10, -45)] * 6
    return [
        scene.frame(0.2 * k, 10.0, shift, liver=k not in ABSENT, instrument_x_mm=12.0 * k - 90)
        for k, shift in enumerate(shift_mm)
    ]


@pytest.fixture(scope="module")
def clouds(shots):
    return [b"\0\1\0\0 cut short" if k == BROKEN else shot.xyz_m for k, shot in enumerate(shots)]


@pytest.fixture(scope="module")
def replayed(tmp_path_factory, demo_bundle_path, clouds):
    folder = tmp_path_factory.mktemp("Jane Doe")
    bag = write_bag(folder / "recording", {"/camera/points": clouds})
    assert run(demo_bundle_path, bag, folder / "out") == 0
    return folder / "out"


def test_the_tables_hold_the_true_motion_and_no_pose_without_the_liver(replayed, shots, demo_bundle):
    rows, targets = table(replayed / "poses.csv"), table(replayed / "targets.csv")
    landmarks = demo_bundle.anatomy.landmarks.points
    assert len(rows) == len(shots)
    assert rows[BROKEN]["state"] == "dropped"
    assert all((rows[k]["state"], rows[k]["x_mm"]) == ("lost", "") for k in ABSENT)
    for k in [*range(BROKEN), *range(BROKEN + 1, ABSENT.start), -3, -2, -1]:
        row, truth = rows[k], apply(shots[k].T_camera_preop, landmarks)
        assert int(row["stamp_ns"]) == START_NS + int(row["frame"]) * PERIOD_NS
        assert mean_distance(apply(pose_of(row), landmarks), truth) < 5
        moved = [[float(each[f"{axis}_mm"]) for axis in "xyz"] for each in targets if each["frame"] == row["frame"]]
        assert mean_distance(np.array(moved), truth) < 5


def pose_of(row):
    rotation = Rotation.from_quat([float(row[f"q{axis}"]) for axis in "xyzw"]).as_matrix()
    return rigid(rotation, [float(row[f"{axis}_mm"]) for axis in "xyz"])


def test_the_bag_holds_the_same_poses_and_markers_that_go_when_the_liver_does(replayed):
    rows = [row for row in table(replayed / "poses.csv") if row["x_mm"]]
    with BagReader(replayed / "poses_bag") as bag:
        for row, message in zip(rows, bag.messages("/tf"), strict=True):
            tf = message.transforms[0]
            assert (Header.of(tf), tf.child_frame_id) == ((int(row["stamp_ns"]), "camera"), "liver_preop")
            T = read_transform(tf.transform.translation, tf.transform.rotation)
            np.testing.assert_allclose(T, pose_of(row), atol=1e-3)
        shown = {Header.of(each.markers[0]).stamp_ns: each.markers for each in bag.messages("/liver/anatomy")}
    assert [marker.ns for marker in shown[START_NS]] == ["liver", "structures/tumour"]
    assert [marker.action for marker in shown[START_NS + ABSENT.start * PERIOD_NS]] == [3]  # DELETEALL


def test_the_report_has_plots_and_reasons_but_no_path(replayed):
    report = (replayed / "report.html").read_text("utf-8")
    assert "data:image/webp;base64," in report
    assert "The registered surface is not in view" in report
    assert "Jane Doe" not in report  # Four letters alone turn up in the pictures' base64.


def test_mcap_gives_the_same_files_and_results_are_replaced_only_on_request(
    replayed, clouds, demo_bundle_path, tmp_path, capsys
):
    bag = write_bag(tmp_path / "recording", {"/camera/points": clouds, "/other": clouds[:1]}, mcap=True)
    out = shutil.copytree(replayed, tmp_path / "out")
    for name in ("poses.csv", "notes.txt", "poses_bag/notes.txt"):
        (out / name).write_text("mine")
    assert run(demo_bundle_path, bag, out, "--topic", "camera/points") == 2
    assert "--overwrite" in capsys.readouterr().err
    assert run(demo_bundle_path, out / "poses_bag", out, "--overwrite") == 2
    assert (out / "poses.csv").read_text() == "mine"

    assert run(demo_bundle_path, bag, out, "--topic", "camera/points", "--overwrite") == 0
    assert (out / "notes.txt").read_text() == (out / "poses_bag/notes.txt").read_text() == "mine"
    for name in ("poses.csv", "targets.csv", "report.html"):
        assert (out / name).read_bytes() == (replayed / name).read_bytes()


def test_a_bag_in_mm_gets_no_pose_and_says_why(shots, demo_bundle_path, tmp_path, capsys):
    hostile = cloud_bytes(Header(0, "camera"), shots[0].xyz_m[:2, :2], **{"<b>": np.float32(1)}).replace(
        b"x\0", b"=\0", 1
    )
    bag = write_bag(tmp_path / "recording", {"/points": [hostile, 1000 * shots[0].xyz_m]})
    assert run(demo_bundle_path, bag, tmp_path / "out") == 1
    assert "seems to be in mm" in capsys.readouterr().out
    assert "&lt;b&gt;" in (tmp_path / "out" / "report.html").read_text("utf-8")


def test_a_bag_with_several_cloud_topics_or_none_lists_what_it_has(shots, tmp_path):
    cloud = [shots[0].xyz_m]
    with BagReader(write_bag(tmp_path / "two", {"/left": cloud, "/right": cloud})) as bag:
        assert Recording(bag, LiveSettings(), "left").topic == "/left"
        np.testing.assert_array_equal(read_xyz(next(bag.messages("/left"))), cloud[0])
        for wanted, cause in ((None, "several"), ("/middle", "no PointCloud2 or Image messages on /middle")):
            with pytest.raises(InputError, match=f"{cause}.*/left .*/right"):
                Recording(bag, LiveSettings(), wanted)
    with BagWriter(tmp_path / "none") as writer:
        writer.write("/flag", "std_msgs/msg/Bool", 1, b"\0\1\0\0\1")
    with (
        BagReader(tmp_path / "none") as bag,
        pytest.raises(InputError, match=r"no PointCloud2.*/flag \(1 std_msgs/msg/Bool"),
    ):
        Recording(bag, LiveSettings(), None)


@pytest.mark.parametrize("shown", [{"drape_mm": 10.0}, {"liver": False}])
def test_a_scene_that_never_showed_the_liver_gets_no_pose(pipeline, demo_bundle, shown):
    scene = SyntheticScene(demo_bundle.anatomy, 160, 120, distance_mm=300.0, organs=True)
    player = Player(pipeline, LiveSettings())
    for second in range(2):
        crop = crop_frame(scene.frame(**shown).xyz_m, CropSettings())
        assert player.play(Frame(second * 10**9, crop.points, crop.viewpoint), second) is None
        assert "refused" in player.follower.status.reason
    if "drape_mm" in shown:  # Seconds later the refused fit is still drawn, but only where tf keeps it in place.
        for rotation in None, np.eye(3):
            sight = live_sight(player.follower, Frame(4 * 10**9, crop.points, crop.viewpoint, rotation=rotation))
            assert not sight.is_pose and (sight.estimate is None) == (rotation is None)


@pytest.mark.parametrize("gap_mm", [0, 10])
def test_a_drape_that_clings_to_the_liver_is_refused_from_the_start(pipeline, demo_bundle, gap_mm):
    liver = pipeline.registrar.prior.surface
    swollen = liver.with_vertices(liver.vertices + gap_mm * liver.vertex_normals)
    crop = crop_frame(SyntheticScene(demo_bundle.anatomy, 160, 120, 300.0).frame(surface=swollen).xyz_m, CropSettings())
    pose = Player(pipeline, LiveSettings()).play(Frame(0, crop.points, crop.viewpoint), 0.0)
    assert (pose is None) == (gap_mm > 0)


def test_real_scans_of_a_table_and_a_room_get_no_pose(pipeline, outside_data):
    paths = sorted((outside_data / "not_liver").glob("*.pcd"))
    assert paths
    for path in paths:
        crop = crop_frame(open_scan(path, "m").points / 1000, CropSettings(max_range_m=5.0))
        player = Player(pipeline, LiveSettings())
        assert player.play(Frame(0, crop.points, crop.viewpoint), 0.0) is None
        assert "refused" in player.follower.status.reason


def test_the_benchmark_meets_the_aims_for_accuracy(pipeline, monkeypatch):
    monkeypatch.setattr(tracking, "RATE_HZ", 5)
    (figures,) = tracking.benchmark_tracking(pipeline)
    assert (figures["posed_share"], figures["poses_without_liver"]) == (1, 0)
    assert figures["following_error_mm"] < 1.5
    assert 0 < figures["jitter_mm"] < 0.5
    assert np.isfinite(figures["recovery_s"])
