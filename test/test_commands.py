"""`prepare` and `register` as a user runs them, and the Python interface."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
from patient_files import T_SCAN_PREOP
from PIL import Image

from liver_completion_ros import api
from liver_completion_ros.geometry.transforms import apply, mean_distance
from liver_completion_ros.io.meshes import read_mesh
from liver_completion_ros.patient.bundle import load_bundle
from liver_completion_ros.pipeline import Pipeline
from liver_completion_ros.preparation import validation
from liver_completion_ros.preparation.validation import calibrate_and_validate
from liver_completion_ros.preparation.workspace import workspace_for
from liver_completion_ros.registration.settings import Settings
from liver_completion_ros.registration.verdict import Evidence

COMMAND = [sys.executable, "-m", "liver_completion_ros.cli.main"]


def is_alive(process):
    """Where nothing reaps orphans, they stay as zombies."""
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.fixture(scope="module")
def prepared(files):
    """A smoke bundle whose first `prepare` was killed, and what that one had saved."""
    bundle, work = files / "patient.bundle", files / "patient.bundle.partial"
    command = [*COMMAND, "prepare", files / "liver.ply", "--out", bundle, "--preset", "smoke", "--seed", "3"]
    command += ["--structure", f"tumour={files / 'tumour.ply'}", "--landmarks", files / "landmarks.csv"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as first:
        while len(list(work.glob("simulating-*"))) < 3:
            assert first.poll() is None
            time.sleep(0.05)
        workers = psutil.Process(first.pid).children(recursive=True)
        first.kill()
    deadline_s = time.monotonic() + 30
    while any(map(is_alive, workers)) and time.monotonic() < deadline_s:
        time.sleep(0.1)
    assert workers and not any(map(is_alive, workers)) and not bundle.exists()
    return bundle, subprocess.run(command, capture_output=True, text=True)


def test_a_killed_prepare_goes_on_and_leaves_only_the_bundle_and_its_report(prepared):
    bundle, second = prepared
    assert second.returncode == (0 if load_bundle(bundle).validation["passed"] else 1), second.stderr
    assert int(re.search(r"simulating (\d+)/", second.stderr)[1]) >= 18
    assert sorted(path.name for path in bundle.parent.glob("*patient*")) == [bundle.name, api.report_path(bundle).name]


def test_the_bundle_holds_what_it_was_given_and_no_path(prepared, demo_bundle):
    bundle = load_bundle(prepared[0])
    assert (bundle.settings["preset"], bundle.settings["seed"]) == ("smoke", 3)
    assert list(bundle.anatomy.structures) == ["tumour"]
    np.testing.assert_allclose(bundle.anatomy.landmarks.points, demo_bundle.anatomy.landmarks.points)
    assert len(bundle.validation["targets"]) == 7
    written = json.dumps([bundle.settings, bundle.validation]) + api.report_path(prepared[0]).read_text("utf-8")
    assert "Jane_Roe" not in written + prepared[1].stderr


def test_register_prints_one_json_line_a_scan_and_writes_only_what_it_accepts(prepared, files, demo_bundle, tmp_path):
    scans = [str(files / f"{name}.xyz") for name in ("scan", "flat", "few", "metres")]
    (tmp_path / "scan_2").mkdir()
    (tmp_path / "scan_2/registered_transform.tfm").write_text("from an earlier run")
    command = [*COMMAND, "register", prepared[0], *scans, "--json", "--out", tmp_path, "--allow-unvalidated"]
    done = subprocess.run(command, capture_output=True, text=True)
    good, flat, few, metres = lines = [json.loads(line) for line in done.stdout.splitlines()]

    assert done.returncode == 1 and [line["scan"] for line in lines] == scans
    truth = apply(T_SCAN_PREOP, demo_bundle.anatomy.landmarks.points)
    for line in (good, metres):
        assert line["accepted"] and line["seconds"] > 0 and "T_unchecked" not in line
        assert mean_distance(apply(np.array(line["T_scan_preop"]), demo_bundle.anatomy.landmarks.points), truth) < 2
        assert (np.linalg.norm(line["landmarks_mm"] - truth, axis=1) <= line["error_bound_mm"]).all()
    for line in (flat, few):
        assert not line["accepted"] and line["reason"] and line["reason_code"] != good["reason_code"] == "ok"
        assert line["T_scan_preop"] is line["landmarks_mm"] is line["error_bound_mm"] is None
    assert np.linalg.norm(read_mesh(tmp_path / "scan_1/registered_tumour.ply").surface.centroid - truth[0]) < 2
    assert [path.name for path in tmp_path.glob("scan_[23]/*")] == ["overlay.png"] * 2
    banners = [Image.open(tmp_path / f"scan_{number}/overlay.png").getpixel((880, 4)) for number in (1, 2, 3, 4)]
    assert [green > red for red, green, _ in banners] == [True, False, False, True]


@pytest.mark.parametrize("method", ["paper", "no-completion"])
def test_the_published_methods_report_their_unchecked_pose(run, demo_bundle_path, files, method):
    status, out, _ = run("register", demo_bundle_path, files / "flat.xyz", "--method", method, "--json")
    line = json.loads(out)
    assert status == 1 and line["T_scan_preop"] is None and np.shape(line["T_unchecked"]) == (4, 4)


def test_bad_input_is_one_line_and_status_2(run, demo_bundle_path, files, tmp_path):
    liver, scan, out = files / "liver.ply", files / "scan.xyz", tmp_path / "new.bundle"
    bad = {
        "empty.ply": b"",
        "cut.ply": liver.read_bytes()[:5000],
        "cut.bundle": demo_bundle_path.read_bytes()[:99_999],
        "ras.csv": b"300,0,0\n",
        "kept.bundle": b"the user's own",
    }
    for name, content in bad.items():
        (tmp_path / name).write_bytes(content)
    for arguments, words in [
        (["register", demo_bundle_path, scan, tmp_path / "missing.ply"], "missing.ply: no such file"),
        (["register", demo_bundle_path, tmp_path / "empty.ply"], "empty"),
        (["register", demo_bundle_path, tmp_path / "cut.ply"], "cut.ply"),
        (["register", tmp_path / "cut.bundle", scan], "damaged"),
        (["register", liver, scan], "not a patient bundle"),
        (["register", demo_bundle_path, scan, "--landmarks", tmp_path / "ras.csv"], "outside the liver"),
        (["register", demo_bundle_path, scan, "--method", "magic"], "choose from"),
        (["register", demo_bundle_path, scan, "--viewpoint", "0", "nan", "0"], "viewpoint"),
        (["prepare", tmp_path / "cut.ply", "--out", out], "cut.ply"),
        (["prepare", files / "tumour.ply", "--out", out], "--ignore-warnings"),
        (["prepare", liver, "--out", out, "--preset", "huge"], "choose from"),
        (["prepare", liver, "--out", tmp_path], "folder"),
        (["prepare", liver, "--out", tmp_path / "kept.bundle"], "already exists"),
        (["prepare", liver, "--out", tmp_path / "kept.bundle", "--overwrite"], "not a bundle"),
        (["prepare", liver, "--out", tmp_path / "empty.ply/new.bundle"], "cannot be written"),
    ]:
        status, printed, error = run(*arguments)
        assert (status, printed, len(error.splitlines())) == (2, "", 1) and words in error, error
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == bad


def test_a_crash_never_exits_as_a_refusal_does(run, demo_bundle_path, files, monkeypatch):
    for error in ZeroDivisionError(), BrokenPipeError(32, "Broken pipe"), EOFError():
        with monkeypatch.context() as patch:
            patch.setattr(api, "load_bundle", Mock(side_effect=error))
            for stream in "stdout", "stderr":  # typer replaces them at a broken pipe
                patch.setattr(sys, stream, getattr(sys, stream))
            assert run("register", demo_bundle_path, files / "scan.xyz")[0] == 3


def test_a_full_disk_leaves_no_part_of_a_registration(demo_bundle_path, files, tmp_path):
    command = [*COMMAND, "register", demo_bundle_path, files / "scan.xyz", "--out", tmp_path]
    # With no room the kernels' cache would be given up, which is not what is tested here.
    script = "import liver_completion_ros.geometry.compiled, resource, runpy\n"
    script += "resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))\n"
    script += f"runpy.run_module({command[2]!r}, run_name='__main__')"
    done = subprocess.run([sys.executable, "-c", script, *command[3:]], capture_output=True, text=True)
    assert done.returncode == 2 and "cannot be written" in done.stderr
    assert not list(tmp_path.glob("*/*"))


def test_saved_work_survives_a_full_disk_but_not_a_change_of_input(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    def attempt(key, value):
        with monkeypatch.context() as patch, pytest.raises(api.InputError, match="No space"):  # noqa: SIM117
            with workspace_for(tmp_path / "b", key, print) as work:
                kept = work.kept("first", lambda: {"x": np.array([value])})["x"][0]
                patch.setattr(os, "fsync", full)
                work.kept("second", lambda: {"x": np.ones(1)})
        return kept

    assert [attempt("liver", 1), attempt("liver", 2), attempt("another liver", 3)] == [1, 1, 3]
    assert not list(tmp_path.glob("*/*second*"))


def test_prepare_keeps_out_of_a_folder_that_is_in_use(tmp_path):
    with workspace_for(tmp_path / "b", "key", print), pytest.raises(api.InputError, match="another"):  # noqa: SIM117
        with workspace_for(tmp_path / "b", "key", print):
            pass
    (tmp_path / "b.partial").mkdir()
    (tmp_path / "b.partial/notes.txt").write_text("mine")
    with pytest.raises(api.InputError, match="other files"), workspace_for(tmp_path / "b", "key", print):
        pass
    assert (tmp_path / "b.partial/notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("measured_mm", "words"), [([3.0], ""), ([3, 3, 3, 3, 5], "bounds held only 80%"), ([15.0], "error is 15")]
)
def test_validation_fails_a_bundle_on_scans_that_did_not_calibrate_it(demo_bundle, measured_mm, words):
    def scans(evidence, errors_mm):
        rest = dict.fromkeys(("direction", "aim", "visible_share"), np.zeros(len(errors_mm)))
        return {
            "evidence": np.tile(evidence, (len(errors_mm), 1)),
            "errors_mm": errors_mm,
            "raw_bounds_mm": np.full_like(errors_mm, 2.0),
            **rest,
        }

    good = Evidence(0.3, 0.0, 2.0, 2.0, 0.0, 1.0, *[100.0] * 6)
    true = scans(good, np.append([4.0] * 15, np.resize(measured_mm, 15))[:, None].repeat(20, axis=1))
    false = scans(good._replace(over_another_liver=-90.0), np.full((10, 20), np.nan))
    calibration, figures = calibrate_and_validate(demo_bundle.anatomy, Settings(), true, false)
    assert calibration.bound_scale == 2.0
    assert figures["passed"] == (not words) and words in figures["reason"]


def test_a_bundle_that_failed_gives_no_pose_unless_overridden(run, demo_bundle, files, tmp_path, monkeypatch):
    failed, path = replace(demo_bundle, validation=demo_bundle.validation | {"passed": False}), tmp_path / "a.bundle"
    monkeypatch.setattr(validation, "calibrated", lambda *_: failed)
    status, printed, _ = run("upgrade", api.demo_bundle_path(), "--out", path)
    assert status == 1 and "FAILED" in printed
    for arguments in (["register", path, files / "scan.xyz"], ["evaluate", path]):
        status, printed, error = run(*arguments)
        assert (status, printed) == (2, "") and "--allow-unvalidated" in error
    for use in (lambda: api.Patient(path), lambda: Pipeline(failed)):
        with pytest.raises(api.InputError, match="failed its own validation"):
            use()
    assert run("register", path, files / "scan.xyz", "--allow-unvalidated")[0] == 0


def test_the_documented_example_runs(tmp_path, monkeypatch):
    page = (Path(__file__).parents[1] / "docs/python.md").read_text()
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    expected = names["patient"].landmarks.points + np.array([10, 0, 300])
    assert mean_distance(names["result"].landmarks_mm, expected) < 2
    assert (tmp_path / "registered/registered_tumour.ply").exists()
