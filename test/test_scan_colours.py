"""A scan's colours, from files that other libraries wrote, stay with their points as far as the overlay."""

import numpy as np
import open3d as o3d
import pytest
from patient_files import poly_data
from PIL import Image
from vtkmodules.util.numpy_support import numpy_to_vtk
from vtkmodules.vtkIOXML import vtkXMLPolyDataWriter

from liver_completion_ros import api
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.io.meshes import NO_FACES
from liver_completion_ros.io.scans import open_scan

COLOURS = np.random.default_rng(0).integers(1, 256, (200, 3)).astype(np.uint8)
POINTS = COLOURS.astype(float)  # so that each point says what its colour must be


def write_cloud(path, points, colours, **options):
    cloud = o3d.geometry.PointCloud(o3d.utility.Vector3dVector(points))
    if colours is not None:
        cloud.colors = o3d.utility.Vector3dVector(colours / 255)
    assert o3d.io.write_point_cloud(str(path), cloud, **options)
    return path


@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        *((suffix, {}) for suffix in ("ply", "pcd", "xyzrgb", "pts")),
        *((suffix, {"write_ascii": True}) for suffix in ("ply", "pcd")),
        ("pcd", {"compressed": True}),
    ],
)
def test_colours_stay_with_the_valid_points(tmp_path, suffix, options):
    points = np.vstack([np.zeros((5, 3)), POINTS[5:]])
    scan = open_scan(write_cloud(tmp_path / f"a.{suffix}", points, COLOURS, **options))
    assert scan.colours.dtype == np.uint8 and np.array_equal(scan.colours, COLOURS[5:])
    assert np.array_equal(scan.points, POINTS[5:])


@pytest.mark.parametrize("suffix", ["ply", "pcd", "xyz"])
def test_a_file_may_have_no_colours_or_only_a_default(tmp_path, suffix):
    for colours in (None, 0 * COLOURS):
        assert open_scan(write_cloud(tmp_path / f"a.{suffix}", POINTS, colours)).colours is None


@pytest.mark.parametrize(("header", "has_colours"), [("x,y,z,R,G,B", True), ("x,y,z,nx,ny,nz", False), ("", False)])
def test_a_tables_colours_need_headings(tmp_path, header, has_colours):
    np.savetxt(tmp_path / "a.csv", np.hstack([POINTS, COLOURS]), delimiter=",", header=header, comments="")
    colours = open_scan(tmp_path / "a.csv").colours
    assert np.array_equal(colours, COLOURS) if has_colours else colours is None


@pytest.mark.parametrize("faces", [NO_FACES, np.array([[0, 1, 2], [3, 4, 5]])])
def test_a_meshs_colours_are_blended_as_its_points_are(tmp_path, faces):
    data, writer = poly_data(Surface(POINTS, faces)), vtkXMLPolyDataWriter()
    data.GetPointData().SetScalars(numpy_to_vtk(COLOURS))
    writer.SetInputData(data)
    writer.SetFileName(str(tmp_path / "a.vtp"))
    writer.Write()
    scan = open_scan(tmp_path / "a.vtp")
    assert len(scan.points) >= 200 and np.abs(scan.colours - scan.points).max() <= 0.5


def test_a_refused_scan_is_saved_as_a_picture_in_its_colours(tmp_path, demo_bundle_path):
    points = np.random.default_rng(0).uniform(0, [200, 200, 1], (5000, 3))
    colours = np.where(points[:, :1] < 100, [0, 200, 0], [0, 0, 200])
    patient = api.Patient(demo_bundle_path, device="cpu")
    result = patient.register(write_cloud(tmp_path / "Jane.ply", points, colours))
    assert not result.accepted and patient.save(result, tmp_path / "out") == [tmp_path / "out/overlay.png"]
    picture = np.array(Image.open(tmp_path / "out/overlay.png"))
    assert all(((picture[..., k] > 100) & (picture.sum(axis=-1) == picture[..., k])).sum() > 10_000 for k in (1, 2))
    with pytest.raises(api.InputError, match="colours"):
        patient.register(points, colours=COLOURS)
