"""What the user gets to see and open: `inspect`, the files for Slicer and the report."""

import csv
import dataclasses
import json
import re
from itertools import combinations

import numpy as np
import open3d as o3d
import pytest
import SimpleITK as sitk
import typer
from browser import open_in_browser
from matplotlib.image import imread
from patient_files import CENTRE, VOLUME_ML, ellipsoid, write_mesh
from typer.testing import CliRunner

from liver_completion_ros.cli.inspect import inspect
from liver_completion_ros.evaluation.benchmarks.scaling import measure_scaling
from liver_completion_ros.geometry.distance_field import DistanceField
from liver_completion_ros.geometry.transforms import apply, random_rigid
from liver_completion_ros.io.exports import remove_registration, write_registration
from liver_completion_ros.io.landmarks import read_landmarks
from liver_completion_ros.patient.anatomy import Anatomy, Landmarks
from liver_completion_ros.patient.bundle import Bundle, save_bundle
from liver_completion_ros.reports.inspection import draw_anatomy
from liver_completion_ros.reports.patient import write_patient_report

MARKUP = '</script><img src=x onerror="document.title=`ran`">'
ANATOMY = Anatomy(
    ellipsoid(),
    {name: ellipsoid(CENTRE + 9 * at, 8, 10) for at, name in enumerate(["../tumour", "Liver", MARKUP])},
    Landmarks(("=1+1", 'dome, "top"', MARKUP), CENTRE + np.array([[20.0, 0, 0], [0, 0, 50], [-40, 0, 0]])),
)


@pytest.fixture
def bundle():
    rng = np.random.default_rng(0)
    directions = [0, -1, 0] + 0.5 * rng.normal(size=(40, 3))
    views = [
        {"direction": way, "aim": CENTRE + 50 * way, "visible_share": rng.uniform(0.05, 0.4)}
        | ({"accepted": True, "tre_mm": rng.uniform(2, 9)} if way[0] < 0.5 else {"accepted": False, "tre_mm": None})
        for way in directions
    ]
    training = {"step": [1, 2, 3], "occupancy_loss": [0.7, 0.4, 0.3], "position_error_mm": [50, 20, 10]}
    validation = {
        **{"passed": False, "reason": "too few <scans> were accepted", "cases": 40, "accepted_share": 0.8},
        **{"mean_tre_mm": 5.0, "coverage": 0.9, "mean_bound_mm": None, "views": views},
        "training": training | {"validation_position_error_mm": [55, 25, 12]},
        "targets": [{"name": MARKUP, "tre_mm": 4.31, "bound_mm": 7.68, "coverage": 0.93}],
    }
    field = DistanceField(np.zeros(3), 1.0, np.zeros((2, 2, 2), np.float32))
    return Bundle(ANATOMY, {"preset": "smoke", "seed": 7, "repairs": ["closed a hole"]}, field, {}, {}, {}, validation)


def run_inspect(*arguments):
    app = typer.Typer()
    app.command()(inspect)
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


def test_inspect_describes_a_model_and_only_warns_of_a_suspect_one(tmp_path):
    summary = json.loads(run_inspect(write_mesh(tmp_path / "a.stl", ellipsoid()), "--json"))
    assert summary["volume_ml"] == pytest.approx(VOLUME_ML, rel=0.01)
    assert summary["centroid_mm"] == pytest.approx(CENTRE, abs=0.01)
    assert summary["warnings"] == []
    for radii in (9, np.array([90, 65, 0])):
        assert json.loads(run_inspect(write_mesh(tmp_path / "a.stl", ellipsoid(radii=radii)), "--json"))["warnings"]


@pytest.mark.parametrize("anterior", ["-y", "+y"])
def test_the_picture_shows_which_side_is_taken_as_anterior(tmp_path, anterior):
    model = write_mesh(tmp_path / "a.stl", ellipsoid(resolution=16))
    assert f"anterior is {anterior}" in run_inspect(model, "--anterior", anterior, "--picture", tmp_path / "a.png")
    picture = imread(tmp_path / "a.png")
    seen_from_front_and_back = [picture[230, column, :3].argmax() for column in (270, 770)]
    green, blue = 1, 2
    assert seen_from_front_and_back == ([green, blue] if anterior == "-y" else [blue, green])


@pytest.mark.parametrize("order", [1, -1])
def test_the_picture_shows_the_nearer_structure_whichever_is_given_last(tmp_path, order):
    places = {"tumour": CENTRE - [0, 30, 0], "vena cava": CENTRE + np.array([0, 30, 0])}
    structures = {name: ellipsoid(place, 25, 16) for name, place in list(places.items())[::order]}
    draw_anatomy(Anatomy(ellipsoid(resolution=16), structures), tmp_path / "a.png")
    _, green, blue = imread(tmp_path / "a.png")[230, [270, 770], :3].T
    first_is_seen_from_front_and_back = (green > 2 * blue).tolist()  # It is yellow, and the second pink.
    assert first_is_seen_from_front_and_back == [True, False][::order]


def test_inspect_says_that_a_bundle_failed_its_validation(tmp_path, bundle):
    save_bundle(bundle, tmp_path / "a.bundle")
    text = run_inspect(tmp_path / "a.bundle", "--picture", tmp_path / "a.png", "--report", tmp_path / "a.html")
    assert f"{bundle.id}, preset smoke, seed 7; validation FAILED" in text
    assert "closed a hole" in text and "liver-completion upgrade" in text  # It has no calibration.
    assert bundle.id in (tmp_path / "a.html").read_text("utf-8")


def test_slicer_gets_everything_in_the_scans_frame(tmp_path):
    T_scan_preop = random_rigid(np.random.default_rng(0))

    def move(points):
        return apply(T_scan_preop, points + np.array([0, 5, 0]))

    out = tmp_path / "out"
    paths = write_registration(out, ANATOMY, ANATOMY.landmarks, T_scan_preop, move, np.array([3.0, 4.0, 5.0]))
    assert sorted(paths) == sorted(path for path in tmp_path.rglob("*") if path.is_file())
    assert len({path.name.lower() for path in paths}) == 7
    for name, surface in (("liver", ANATOMY.liver), ("tumour", ANATOMY.structures["../tumour"])):
        mesh = o3d.io.read_triangle_mesh(str(out / f"registered_{name}.ply"))
        assert np.allclose(mesh.vertices, move(surface.vertices), atol=1e-3)
        assert np.array_equal(mesh.triangles, surface.faces)
    for name in ("registered_landmarks.mrk.json", "registered_landmarks.csv"):
        assert read_landmarks(out / name).points == pytest.approx(move(ANATOMY.landmarks.points), abs=1e-3)
    rows = list(csv.reader((out / "registered_landmarks.csv").read_text().splitlines()))
    assert [(row[0], row[-1]) for row in rows[1:3]] == [("'=1+1", "3.000"), ('dome, "top"', "4.000")]

    # Slicer hardens a transform on a volume by ITK's resampling: a voxel at the CT's liver must land on the scan's.
    ct, scan = (sitk.Image([1, 1, 1], sitk.sitkUInt8) + value for value in (1, 0))
    ct.SetOrigin(CENTRE.tolist())
    scan.SetOrigin(apply(T_scan_preop, CENTRE).tolist())
    transform = sitk.ReadTransform(str(out / "registered_transform.tfm"))
    assert sitk.Resample(ct, scan, transform, sitk.sitkNearestNeighbor)[0, 0, 0] == 1


def test_an_earlier_registration_is_removed_and_the_users_files_are_not(tmp_path):
    remove_registration(tmp_path / "absent")
    write_registration(tmp_path, ANATOMY, ANATOMY.landmarks, np.eye(4), np.copy, np.ones(3))
    own = write_mesh(tmp_path / "registered_by_hand.ply", ellipsoid())
    remove_registration(tmp_path)
    assert list(tmp_path.iterdir()) == [own]


def test_the_scaling_benchmark_sees_the_larger_input_take_more_memory():
    usual, larger = measure_scaling({"points": 100_000})
    assert (usual.size, larger.size) == (100_000, 1_000_000)
    assert 24 < larger.memory_mb < 500  # The points alone are 24 MB.
    assert usual.memory_mb < larger.memory_mb


# Notes where the labels of the 3D scenes are, and then drags the anatomy with the mouse.
DRAG = """
const edges = each => (box => [box.left, box.top, box.right, box.bottom])(each.getBoundingClientRect());
const scenes = all("#anatomy, #aims").map(plot => [plot, ...plot.querySelectorAll(".annotation-text")].map(edges));
const plot = document.getElementById("anatomy"), eye = () => ({...plot.layout.scene.camera.eye});
const labels = all("#anatomy .annotation-text").map(each => each.textContent);
const canvas = plot.querySelector("canvas"), box = canvas.getBoundingClientRect(), before = eye();
const mouse = (type, x, buttons) => canvas.dispatchEvent(
  new MouseEvent(type, {bubbles: true, buttons, clientX: box.left + x, clientY: box.top + 200}));
mouse("mousemove", 100, 0), mouse("mousedown", 100, 1), mouse("mousemove", 200, 1), mouse("mouseup", 200, 0);
await pause();
return {scenes, labels, before, after: eye(),
  surfaces: all("#anatomy .legend .traces:has(.legend3dandfriends)").length,
  marks: all("#directions .scatterlayer .point").length,
  curves: all("#occupancy .scatterlayer .trace, #position .scatterlayer .trace").length};
"""


@pytest.mark.parametrize("width", [1200, 360])
def test_the_report_works_in_a_real_browser(tmp_path, bundle, width):
    write_patient_report(bundle, tmp_path / "report.html")
    seen = open_in_browser((tmp_path / "report.html").read_text("utf-8"), tmp_path, width, DRAG)
    assert {"L", "A", "S", "=1+1", MARKUP[:24]} < set(seen["labels"])
    for plot, *labels in map(np.array, seen["scenes"]):
        assert len(labels) >= 3 and all((plot[:2] <= box[:2]).all() and (box[2:] <= plot[2:]).all() for box in labels)
        assert not any((a[:2] < b[2:]).all() and (b[:2] < a[2:]).all() for a, b in combinations(labels, 2))
    assert (seen["surfaces"], seen["marks"], seen["curves"]) == (4, 40, 3)
    assert abs(seen["after"]["x"] - seen["before"]["x"]) > 0.1
    assert "failed its validation: too few <scans> were accepted" in seen["text"]
    assert f"{MARKUP}\t4.3\t7.7\t93%" in seen["text"]
    assert seen["title"] == "Liver bundle report"


def test_a_report_is_written_when_no_scan_was_accepted(tmp_path, bundle):
    views = [view | {"accepted": False, "tre_mm": None} for view in bundle.validation["views"]]
    validation = bundle.validation | {"views": views, "targets": [], "mean_tre_mm": float("nan")}
    write_patient_report(dataclasses.replace(bundle, validation=validation), tmp_path / "report.html")
    assert re.search(
        r"straight in front</td><td>\d+</td><td>0%</td><td>-<", (tmp_path / "report.html").read_text("utf-8")
    )
