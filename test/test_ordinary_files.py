"""Files in the forms that other programs write, each against the result that its makers give."""

import json

import numpy as np
import pytest

from liver_completion_ros.errors import InputError
from liver_completion_ros.io.landmarks import read_landmarks
from liver_completion_ros.io.meshes import read_mesh
from liver_completion_ros.io.models import load_anatomy
from liver_completion_ros.io.scans import open_scan
from liver_completion_ros.live.settings import LiveSettings
from liver_completion_ros.messages.bags import BagReader
from liver_completion_ros.messages.clouds import read_xyz
from liver_completion_ros.messages.recording import Recording

PLACED = [[-35, 8, 48], [-2, -12, 10], [62, -34, 22]]


@pytest.fixture(scope="module")
def folder(outside_data):
    return outside_data / "ordinary_files"


@pytest.mark.parametrize(
    ("name", "volume_ml"),
    [
        ("material_with_space.obj", 1554),
        ("material_unnamed.obj", 1554),
        ("empty_index_slots.obj", 1554),
        ("texture_indices_without_vt.obj", 1554),
        ("face_rows_longer_than_header.ply", 1554),
        ("one_trailing_newline.stl", 1554),
        ("four_space_axes.seg.nrrd", 1641),
        ("bzip2.nrrd", 1641),
    ],
)
def test_models(folder, capfd, name, volume_ml):
    inspection = load_anatomy(folder / name)
    assert inspection.anatomy.liver.volume_ml == pytest.approx(volume_ml, rel=0.003)
    assert inspection.anatomy.liver.centroid == pytest.approx(read_mesh(folder / "liver.obj").surface.centroid, abs=1.5)
    assert not inspection.warnings and capfd.readouterr() == ("", "")


def test_contours_are_refused_with_a_way_to_convert_them(folder):
    with pytest.raises(InputError, match=r"RTSTRUCT.*Slicer"):
        load_anatomy(folder / "liver_rtstruct.dcm")


def test_a_face_with_a_hole_in_it(folder):
    assert read_mesh(folder / "ring_as_one_face.obj").surface.area_mm2 == pytest.approx(2263, abs=1)


@pytest.mark.parametrize(
    ("name", "points"),
    [
        ("unplaced_point.fcsv", PLACED),
        ("unplaced_point.csv", PLACED),
        ("slicer3_ras.fcsv", PLACED),
        ("names_with_hash.csv", [[-42, -14, 8], [-62, 30, 8], [-35, 8, 48]]),
        ("unit_in_inches.csv", [[-40.64, -12.7, 7.62]]),
        ("unit_spelt_out.csv", [[-42, -14, 8]]),
        ("frame_in_a_column.csv", [[-42, -14, 8]]),
    ],
)
def test_landmarks(folder, name, points):
    assert read_landmarks(folder / name).points == pytest.approx(np.array(points))


@pytest.mark.parametrize("name", ["scan_with_a_comment.xyz", "scan_points_with_material.obj"])
def test_scans(folder, pipeline, demo_bundle, name):
    truth = json.loads((folder / "expected.json").read_text())["true_targets_in_camera_mm"]
    found = pipeline.register(open_scan(folder / name).points).estimate.move(demo_bundle.anatomy.landmarks.points)
    assert np.linalg.norm(found - truth, axis=1).mean() < 3


@pytest.mark.parametrize("scale", [0.8, 1.29])
def test_rescaled_scans_are_refused_for_their_scale(folder, pipeline, scale):
    result = pipeline.register(open_scan(folder / f"scan_scale_{scale}.xyz").points)
    assert result.verdict.code == "scale" and result.evidence.scale == pytest.approx(scale, abs=0.04)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("bag_qos_only_in_metadata", 6),
        ("bag_reindexed_on_humble", 6),
        ("bag_case#2", 6),
        ("recorder_killed_wal.db3", 6),
        ("recorder_killed.mcap", 44),
    ],
)
def test_bags(folder, name, count):
    before = sorted(folder.rglob("*"))
    with BagReader(folder / name) as bag:
        sizes = [read_xyz(cloud).size for cloud in bag.messages(Recording(bag, LiveSettings(), None).topic)]
    assert len(sizes) == count and min(sizes) > 3000
    assert bag.is_cut_short == (name == "recorder_killed.mcap")
    assert sorted(folder.rglob("*")) == before
