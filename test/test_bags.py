"""Recordings as recorders leave them."""

import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
import yaml
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore

from liver_completion_ros.errors import InputError
from liver_completion_ros.live.settings import LiveSettings
from liver_completion_ros.messages.bags import CLOUD_TYPE, BagReader, BagWriter
from liver_completion_ros.messages.cdr import Header
from liver_completion_ros.messages.clouds import cloud_bytes, read_xyz
from liver_completion_ros.messages.recording import Recording

CLOUDS = np.random.default_rng(0).random((12, 30_000, 3)).astype(np.float32)
MESSAGES = [cloud_bytes(Header(10**9 * (k + 1), "camera"), cloud) for k, cloud in enumerate(CLOUDS)]


def write(path, mcap=False, messages=MESSAGES):
    with BagWriter(path, mcap) as bag:
        for k, data in enumerate(messages):
            bag.write("/points", CLOUD_TYPE, k, data)
    return path


def read(path):
    with BagReader(path) as bag:
        return np.array(
            [read_xyz(cloud)[0] for cloud in bag.messages(Recording(bag, LiveSettings(), None).topic)]
        ), bag.is_cut_short


def assert_is_whole(path):
    clouds, is_cut_short = read(path)
    assert np.array_equal(clouds, CLOUDS) and not is_cut_short


@pytest.mark.parametrize("mcap", [False, True])
@pytest.mark.parametrize("name", ["case #2", "what?", "100%41"])
def test_any_folder_name_is_written_and_read(tmp_path, mcap, name):
    folder = write(tmp_path / name / "bag", mcap)
    assert [path.name for path in tmp_path.iterdir()] == [name]
    for path in folder, folder / "metadata.yaml", next(folder.glob("bag*")):
        assert_is_whole(path)


@pytest.mark.parametrize("mcap", [False, True])
def test_a_cut_recording_is_read_as_far_as_it_goes(tmp_path, mcap):
    storage = next(write(tmp_path / "bag", mcap, MESSAGES * 5).glob("bag*"))
    storage.write_bytes(storage.read_bytes()[: storage.stat().st_size * 2 // 3])
    clouds, is_cut_short = read(storage.parent)
    assert is_cut_short and 24 <= len(clouds) <= 40 and np.array_equal(clouds[:12], CLOUDS)


@pytest.mark.parametrize("mcap", [False, True])
def test_a_file_that_is_no_recording_is_named_in_one_line(tmp_path, mcap):
    storage = next(write(tmp_path / "bag", mcap, MESSAGES[:1]).glob("bag*"))
    for damaged in (storage.read_bytes()[:500], b"", b"not a bag" * 100):
        storage.write_bytes(damaged)
        for path in (storage.parent, storage, tmp_path, tmp_path / "missing", tmp_path / __file__):
            with pytest.raises(InputError, match=rf"^{path}: .*\Z"):
                read(path)


def test_a_killed_recorder_leaves_no_metadata_and_its_last_clouds_in_a_log(tmp_path):
    killed = tmp_path / "killed"
    killed.mkdir()
    for part in range(11):  # so that part 10 comes after part 9
        shutil.copy(
            next(write(tmp_path / f"{part}", messages=[MESSAGES[part]]).glob("*.db3")), killed / f"a_{part}.db3"
        )
    live = (killed / "a_10.db3").rename(tmp_path / "live.db3")
    with closing(sqlite3.connect(live)) as database:
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("INSERT INTO messages (topic_id, timestamp, data) VALUES (1, 99, ?)", (MESSAGES[11],))
        database.commit()
        for ending in "", "-wal":
            shutil.copy(f"{live}{ending}", killed / f"a_10.db3{ending}")
    before = {path: path.read_bytes() for path in killed.iterdir()}
    assert_is_whole(killed)
    assert {path: path.read_bytes() for path in killed.iterdir()} == before


def test_the_files_count_and_not_what_the_metadata_says_of_them(tmp_path):
    metadata = write(tmp_path / "bag") / "metadata.yaml"
    content = yaml.safe_load(metadata.read_text())
    content["rosbag2_bagfile_information"] |= {"storage_identifier": "", "topics_with_message_count": []}
    metadata.write_text(yaml.safe_dump(content))
    assert_is_whole(metadata.parent)


@pytest.mark.parametrize("mode", ["FILE", "MESSAGE"])
def test_compressed_bags(tmp_path, mode):
    writer = rosbag2.Writer(tmp_path / "bag", version=8)
    writer.set_compression(rosbag2.CompressionMode[mode], rosbag2.CompressionFormat.ZSTD)
    with writer:
        connection = writer.add_connection("/points", CLOUD_TYPE, typestore=get_typestore(Stores.ROS2_HUMBLE))
        for k, data in enumerate(MESSAGES):
            writer.write(connection, k, data)
    assert_is_whole(tmp_path / "bag")


def test_a_ros_1_bag(tmp_path):
    types = get_typestore(Stores.ROS1_NOETIC)
    make = {name.rpartition("/")[2]: kind for name, kind in types.types.items()}
    fields = [make["PointField"](axis, 4 * k, 7, 1) for k, axis in enumerate("xyz")]
    with rosbag1.Writer(tmp_path / "old.bag") as writer:
        connection = writer.add_connection("/points", CLOUD_TYPE, typestore=types)
        for k, cloud in enumerate(CLOUDS):
            header = make["Header"](77, types.types["builtin_interfaces/msg/Time"](k, 5), "/camera")
            data = cloud.ravel().view(np.uint8)
            message = make["PointCloud2"](header, 1, len(cloud), fields, False, 12, len(data), data, True)
            writer.write(connection, k, types.serialize_ros1(message, CLOUD_TYPE))
    assert_is_whole(tmp_path / "old.bag")
    with BagReader(tmp_path / "old.bag") as bag:
        assert Header.of(next(bag.messages("/points"))) == (5, "camera")
