"""`register --probe` and `Patient.register(probe=)`."""

import json

import numpy as np
import pytest
from patient_files import T_SCAN_PREOP

from liver_completion_ros import api
from liver_completion_ros.geometry.transforms import apply, mean_distance


@pytest.fixture(scope="module")
def truth(demo_bundle):
    landmarks = demo_bundle.anatomy.landmarks
    return dict(zip(landmarks.names, apply(T_SCAN_PREOP, landmarks.points), strict=True))


@pytest.fixture
def register(run, demo_bundle_path, tmp_path):
    def register(rows, *arguments):
        lines = [f'"{name}",{x:.6f},{y:.6f},{z:.6f}\n' for name, (x, y, z) in rows]
        (tmp_path / "probe.csv").write_text("".join(["name,x,y,z\n", *lines]))
        return run("register", demo_bundle_path, *arguments, "--probe", tmp_path / "probe.csv", "--device", "cpu")

    return register


def error_mm(landmarks_mm, truth):
    return mean_distance(np.array(landmarks_mm), np.array(list(truth.values())))


def test_points_are_in_the_scans_unit_and_a_wrong_one_is_named(register, files, truth):
    rows = [("Hilum", truth["hilum"]), ("left lobe", truth["left lobe"]), ("dome", truth["dome"] + [0, 40, 0])]
    status, out, _ = register([(name, point / 1000) for name, point in rows], files / "metres.xyz", "--json")
    result = json.loads(out)
    assert status == 0 and error_mm(result["landmarks_mm"], truth) < 2
    assert [(row["name"], row["used"]) for row in result["probe"]] == [(name, name != "dome") for name, _ in rows]
    assert [row["residual_mm"] for row in result["probe"]] == pytest.approx([0, 0, 40], abs=3)


def test_strokes_and_landmarks_need_no_scan(register, truth, demo_bundle, tmp_path):
    points, normals = demo_bundle.anatomy.liver.sample(300, np.random.default_rng(1))
    strokes = [("liver", each) for each in apply(T_SCAN_PREOP, points[normals @ demo_bundle.anatomy.anterior > 0.2])]
    status, out, _ = register([*list(truth.items())[2:], *strokes], "--json", "--out", tmp_path)
    assert status == 0 and error_mm(json.loads(out)["landmarks_mm"], truth) < 3
    assert (tmp_path / "scan_1/overlay.png").exists()
    status, out, _ = register(strokes)
    assert status == 1 and "three landmarks are needed" in out


@pytest.mark.parametrize("name", ["spleen", "=cmd"])
def test_an_unknown_name_is_bad_input_that_lists_the_known(register, name):
    status, out, err = register([(name, [10, 20, 30])])
    assert (status, out) == (2, "") and f"probe.csv: the probe point {name!r} is none of: tumour" in err


def test_a_point_with_no_name_is_not_taken_for_the_landmark_of_its_number(register):
    status, _, err = register([("dome", [10, 20, 30]), ("", [40, 20, 30])])
    assert status == 2 and "point 2 has no name" in err


def test_a_point_shrinks_its_bound_and_many_wrong_ones_refuse(demo_bundle_path, files, truth):
    patient, scan = api.Patient(demo_bundle_path, device="cpu"), np.loadtxt(files / "scan.xyz")
    deep = "right lobe, deep"
    alone, probed = patient.register(scan), patient.register(scan, probe={deep: truth[deep]})
    assert alone.probe == [] and probed.error_bound_mm[1] < alone.error_bound_mm[1]
    elsewhere = patient.register(scan, probe={name: point + 60 for name, point in truth.items()})
    assert (elsewhere.accepted, elsewhere.reason_code, elsewhere.landmarks_mm) == (False, "probe", None)
    for bad in {"dome": [1, 2]}, {"dome": [1, 2, np.nan]}, {"dome": "here"}, np.ones((4, 3)):
        with pytest.raises(api.InputError, match="probe"):
            patient.register(scan, probe=bad)
