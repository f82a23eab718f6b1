"""`evaluate` and `benchmark`, called as the command line calls them."""

import json
from dataclasses import replace

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from liver_completion_ros.cli import benchmark as benchmark_command
from liver_completion_ros.cli.evaluate import evaluate
from liver_completion_ros.errors import InputError
from liver_completion_ros.evaluation.accuracy import trials_of
from liver_completion_ros.evaluation.measured_rows import MeasuredScan, read_truth
from liver_completion_ros.evaluation.simulated_rows import SimulatedRows
from liver_completion_ros.geometry import threads as kernel_threads
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.transforms import apply, random_rigid
from liver_completion_ros.io.exports import ply_bytes
from liver_completion_ros.registration.search import pygoicp
from liver_completion_ros.test_rig import timings

NAME = "DoeJane"
app = typer.Typer()
app.command()(evaluate)
app.command()(benchmark_command.benchmark)


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def json_lines(text):
    return [json.loads(line) for line in text.splitlines() if line.startswith("{")]


@pytest.fixture(scope="module")
def files(demo_bundle, tmp_path_factory):
    """A rigidly moved demo liver, in files that carry a patient's name. The fiducials are listed in two orders."""
    folder, rng, anatomy = tmp_path_factory.mktemp(NAME), np.random.default_rng(0), demo_bundle.anatomy
    paths = {key: folder / f"{NAME}_{key}.csv" for key in ("scan", "pre", "post", "table")}
    T, liver, fiducials = random_rigid(rng), anatomy.liver, rng.permutation(demo_bundle.field.interior(100))[:6]
    front = liver.area_vectors @ anatomy.anterior > 0.4 * liver.face_areas
    np.savetxt(paths["scan"], apply(T, liver.sample(8000, rng, front)[0]), delimiter=",")
    np.savetxt(paths["table"], rng.uniform(-1, 1, (5000, 3)) * [300, 300, 1], delimiter=",")
    for key, points, order in (("pre", fiducials, range(6)), ("post", apply(T, fiducials), range(5, -1, -1))):
        paths[key].write_text("name,x,y,z\n" + "".join("{}{},{},{},{}\n".format(NAME, k, *points[k]) for k in order))
    paths["surface"], paths["crop"] = folder / f"{NAME}.ply", folder / "crop.ply"
    paths["surface"].write_bytes(ply_bytes(Surface(apply(T, liver.vertices), liver.faces[:, ::-1])))  # inside out
    paths["crop"].write_bytes(ply_bytes(Surface(apply(T, liver.vertices), liver.faces[front])))
    return paths | {"share": liver.face_areas[front].sum() / liver.area_mm2}


def test_own_scans_are_scored_and_no_name_reaches_the_report(demo_bundle_path, files, tmp_path):
    arguments = ["evaluate", demo_bundle_path, "--cases", 1, "--scan", files["scan"], "--not-liver", files["table"]]
    arguments += ["--fiducials", files["pre"], "--measured", files["post"], "--out", tmp_path]
    printed = run(*arguments, "--surface", files["surface"], "--paper-views")
    scan, views, table = json.loads((tmp_path / "evaluation.json").read_text())["rows"]

    assert list(scan["methods"]) == ["best", "many-start ICP", "FPFH + RANSAC + ICP"]
    ours = scan["methods"]["best"]
    assert ours["accepted_share"] == 1 and ours["tre_mm"] < 4 and ours["best_rigid_tre_mm"] < 0.01
    assert scan["visible_share"] == pytest.approx(files["share"], rel=0.15)
    assert scan["completion"]["iou"] > 0.5
    assert 0.1 < views["visible_share"] < 0.2 and views["methods"]["many-start ICP"]["tre_mm"] < 5
    assert table["methods"]["best"]["accepted_share"] == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["evaluation.json", "evaluation.md", "evaluation.png"]
    assert "scan-1" in printed and not any(NAME.encode() in path.read_bytes() for path in tmp_path.iterdir())
    with pytest.raises(InputError, match="already exists"):
        run(*arguments)


def test_simulated_rows_come_as_json(demo_bundle_path):
    options = ["--row", "paper-dense", "--row", "not-liver", "--cases", 1, "--no-baselines", "--no-shapes", "--json"]
    (results,) = json_lines(run("evaluate", demo_bundle_path, *options))
    dense, negatives = results["rows"]
    assert list(dense["methods"]) == ["best"] and dense["completion"] is None
    assert dense["methods"]["best"]["each_case"][0]["best_rigid_tre_mm"] > 1.5
    assert negatives["methods"]["best"]["accepted_share"] == 0


def test_streams_go_through_the_live_core(demo_bundle_path):
    rows = [word for name in ("structured-light", "mirrored", "covered") for word in ("--row", f"{name}-stream")]
    (results,) = json_lines(run("evaluate", demo_bundle_path, *rows, "--cases", 2, "--stream-seconds", 1.5, "--json"))
    true, mirrored, covered = (row["methods"]["best"] for row in results["rows"])
    assert true["posed_share"] > 0.8 and true["wrong_share"] == covered["wrong_share"] == 0
    assert mirrored["accepted_share"] == 0 and "mirrored" in mirrored["refusals"] and covered["posed_share"] < 0.5


def test_a_stylus_and_a_changing_shape_are_scored_against_their_truth(demo_bundle_path):
    options = ["--row", "stylus", "--row", "morph", "--cases", 1, "--no-baselines", "--no-shapes", "--json"]
    (results,) = json_lines(run("evaluate", demo_bundle_path, *options))
    stylus, morph = (row["methods"]["best"] for row in results["rows"])
    assert stylus["tre_mm"] < 6 and stylus["coverage"] > 0.8 and stylus["posed_share"] is None
    assert morph["posed_share"] > 0.9 and morph["frames_coverage"] > 0.8 and morph["largest_step_mm"] < 4
    assert morph["frames_tre_mm"] < morph["best_rigid_tre_mm"]


def test_ultrasound_with_no_structure_is_refused_before_any_case_is_drawn(demo_bundle):
    bare = replace(demo_bundle, anatomy=replace(demo_bundle.anatomy, structures={}))
    with pytest.raises(InputError, match="no structure"):
        SimulatedRows(bare, 0).row("ultrasound", 1)
    assert len(next(trials_of(SimulatedRows(demo_bundle, 0).row("ultrasound", 1), 0)).probe.points) > 10


def test_pieces_have_the_size_asked_for(demo_bundle, files):
    truth = read_truth(demo_bundle, files["pre"], files["post"], None, None)
    scan = MeasuredScan(files["scan"], "scan", demo_bundle, truth, None, None)
    for percent in (2, 10):
        sizes = [len(trial.points) for trial in trials_of(scan.pieces(percent, cases=5), seed=0)]
        assert np.mean(sizes) / 8000 * files["share"] == pytest.approx(percent / 100, rel=0.15)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--row liver", "choose among .* other-livers, .* odd-views,"),
        ("--row paper --method magic", "magic"),
        ("--scan scan", "--fiducials and --measured"),
        ("--fiducials pre --measured post", "--scan, --sweeps or --paper-views"),
        ("--piece 5", "--scan, which is missing"),
        ("--units m", "none is given"),
        ("--paper-views --fiducials pre --measured post", "--surface, which is missing"),
        ("--paper-views --surface crop --fiducials pre --measured post", "closed mesh"),
        ("--scan scan --fiducials post --measured pre", "far from the bundle's liver"),
        ("--scan scan --fiducials pre --measured pre", "in their frame"),
        ("--scan scan --fiducials pre --measured table", "has 5000 fiducials"),
        ("--scan scan --fiducials pre --measured post --piece 90", "no piece of 90%"),
        ("--scan nowhere.ply --fiducials pre --measured post", "no such file"),
        ("--row paper --out scan", "cannot be used as a folder"),
    ],
)
def test_bad_input_names_its_cause(demo_bundle_path, files, arguments, cause):
    with pytest.raises(InputError, match=cause):
        run("evaluate", demo_bundle_path, *(files.get(word, word) for word in arguments.split()))


def test_benchmark_times_the_stages_and_skips_what_is_not_installed(monkeypatch):
    monkeypatch.setattr(pygoicp, "find_spec", lambda name: None)
    monkeypatch.setattr(benchmark_command, "find_spec", lambda name: None)
    monkeypatch.setattr("liver_completion_ros.evaluation.benchmarks.tracking.RATE_HZ", 5)
    parts = [word for name in ("stages", "goicp", "tracking-peers", "nodes") for word in ("--part", name)]
    stages, goicp, peers, nodes = json_lines(run("benchmark", "--cases", 1, "--json", *parts))

    *steps, whole = stages["rows"]
    assert len(steps) > 2 and 0 < sum(step["dense_median_ms"] for step in steps) <= whole["dense_median_ms"]
    assert goicp["rows"][0]["ours_rms_mm"] < 10 and "not installed" in goicp["note"]
    assert len(peers["rows"]) >= 2 and all(row["following_error_mm"] < 3 for row in peers["rows"])
    assert nodes["rows"] == [] and "needs ROS 2" in nodes["note"]


def test_benchmark_scores_each_peer_and_each_count_of_threads(monkeypatch):
    monkeypatch.setattr(pygoicp, "find_spec", lambda name: None)
    parts = [word for name in ("first-pose", "threads") for word in ("--part", name)]
    peers, threads = (
        table["rows"] for table in json_lines(run("benchmark", "--cases", 1, "--seed", 4, "--json", *parts))
    )
    dense = {row["method"]: row for row in peers if row["view"] == "dense"}
    assert {"best", "paper, builtin", "many-start ICP", "FPFH + RANSAC + ICP"} <= set(dense)
    assert dense["best"]["tre_mm"] < 10 and dense["paper, builtin"]["tre_mm"] < 20
    assert [row["accepted_share"] for row in threads] == [peers[0]["accepted_share"]] * len(threads)
    assert all(row["tre_mm"] < 20 for row in peers[:2])
    assert [row["tre_mm"] for row in threads] == pytest.approx([peers[0]["tre_mm"]] * len(threads), abs=0.1)
    assert len({row["go_icp_rms_mm"] for row in threads}) == 1


def test_a_benchmark_of_threads_that_fails_leaves_their_count_as_it_was(monkeypatch):
    def fail(*_):
        raise InputError("stopped")

    monkeypatch.setattr(kernel_threads, "THREADS", 3)
    monkeypatch.setattr("liver_completion_ros.evaluation.benchmarks.suite.score", fail)
    with pytest.raises(InputError, match="stopped"):
        run("benchmark", "--cases", 1, "--part", "threads")
    assert kernel_threads.THREADS == 3


def test_benchmark_times_the_replay_and_the_python_calls(monkeypatch):
    monkeypatch.setattr(timings, "SIZES", [(120, 90)])
    monkeypatch.setattr(timings, "REPLAYS", [(120, 90, 2)])
    parts = [word for name in ("api", "replay") for word in ("--part", name)]
    calls, replay = json_lines(run("benchmark", "--cases", 1, "--seconds", 1, "--json", *parts))
    names = [row["call"] for row in calls["rows"]]
    assert {"register: 120x90", "overlay: 120x90", "register: 34 probe points alone"} <= set(names)
    assert [row["bag"] for row in replay["rows"]] == ["120x90 at 2 Hz"]


def test_a_command_that_fails_is_given_no_time(tmp_path):
    with pytest.raises(RuntimeError, match="inspect failed"):
        timings._run("inspect", tmp_path / "missing.stl")


def test_benchmark_names_an_unknown_part():
    with pytest.raises(InputError, match="choose among"):
        run("benchmark", "--part", "everything")
