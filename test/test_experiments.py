"""The paper's experiments and the ablation, at the smallest size, through the command line."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import typer
from joblib import parallel_config
from scipy.spatial import KDTree
from typer.testing import CliRunner

from liver_completion_ros.cli.evaluate import evaluate
from liver_completion_ros.errors import InputError
from liver_completion_ros.evaluation.accuracy import trial_of
from liver_completion_ros.evaluation.experiments import completion, registration
from liver_completion_ros.evaluation.experiments.ablation import VARIANTS
from liver_completion_ros.evaluation.experiments.study import SIZES, mean_and_spread, rank_sum_p
from liver_completion_ros.evaluation.simulated_rows import SimulatedRows
from liver_completion_ros.geometry.transforms import apply, frame_along, random_rigid, random_rotations, unit
from liver_completion_ros.io.exports import ply_bytes
from liver_completion_ros.pipeline import Pipeline
from liver_completion_ros.registration.settings import Calibration
from liver_completion_ros.simulation.motions import press
from liver_completion_ros.simulation.views import fixed_viewpoints, paper_view

NAME = "DoeJane"
app = typer.Typer()
app.command()(evaluate)


@pytest.fixture
def run(demo_bundle_path, tmp_path):
    def run(experiment, *more):
        arguments = [demo_bundle_path, "--experiment", experiment, "--size", "smoke", "--out", tmp_path / "out", *more]
        with parallel_config("sequential"):  # so that patches reach the work
            result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads((tmp_path / f"out/{experiment}.json").read_text())

    return run


def stop(*_, **__):
    raise InputError("stopped")


def test_the_rank_sum_test_counts_each_sample_once():
    low, high = np.arange(5.0), np.arange(5.0) + 10
    # The ranks sum to 15, where 27.5 is expected, with a variance of 5 * 5 * 11 / 12.
    expected = math.erfc(12.5 / math.sqrt(275 / 12) / math.sqrt(2))
    assert rank_sum_p(low, high) == pytest.approx(expected)
    assert rank_sum_p(*(each[:, None].repeat(20, axis=1) for each in (high, low))) == pytest.approx(expected)
    assert mean_and_spread(np.array([1.0, 3.0, 5.0, np.nan])) == "3.00 ± 2.00"


@pytest.mark.parametrize(("group", "mean"), [("I", [1, 1, 1]), ("Z", [0, 0, 1]), ("SO3", [0, 0, 0])])
def test_rotations_are_uniform_over_their_group(group, mean):
    rotations = random_rotations(group, 20_000, np.random.default_rng(0))
    np.testing.assert_allclose(rotations.mean(axis=0), np.diag(mean), atol=0.02)
    np.testing.assert_allclose(np.linalg.det(rotations), 1)


def test_the_five_views_differ_and_a_wider_one_holds_the_narrower(demo_body):
    surface, anterior = demo_body.surface, demo_body.anterior
    viewpoints = fixed_viewpoints(surface, frame_along(anterior))
    np.testing.assert_allclose(unit(viewpoints - surface.vertices.mean(axis=0)) @ anterior, [1] + [0.5**0.5] * 4)

    def view(viewpoint, count):
        return paper_view(surface, anterior, np.random.default_rng(0), 0.0, count, viewpoint)

    middles = np.array([view(each, 300).points.mean(axis=0) for each in viewpoints])
    assert not KDTree(middles).query_pairs(5.0)
    narrow, wide = view(viewpoints[1], 300), view(viewpoints[1], 500)
    assert KDTree(wide.points).query(narrow.points)[0].max() == 0
    assert wide.visible_share / narrow.visible_share == pytest.approx(5 / 3)


def test_the_full_size_is_the_papers():
    size = SIZES["paper"]
    assert size.deformations + 2 * size.completions == 4969 and size.deformations == round(0.8 * 4969)


def test_completion_resumes_and_turns_its_test_views_which_vn_occnet_ignores(run, tmp_path, monkeypatch):
    monkeypatch.setattr(completion, "fixed_viewpoints", lambda *arguments: fixed_viewpoints(*arguments)[:1])
    with monkeypatch.context() as patch, pytest.raises(InputError, match="stopped"):
        patch.setattr(completion, "compare_shapes", stop)
        run("completion")
    with pytest.raises(InputError, match="another study"):
        run("completion", "--seed", 1)
    monkeypatch.setattr("liver_completion_ros.preparation.stages._simulate", stop)
    monkeypatch.setattr(completion, "Trainer", stop)
    results = run("completion")

    def chamfer(network, setting):
        return results["cases"][f"{network} + matcher {setting}"]["chamfer_mm2"][0][0]

    assert len(results["cases"]) == len(results["tables"][0]["rows"]) == 8
    assert chamfer("VN-OccNet", "Z/SO3") == pytest.approx(chamfer("VN-OccNet", "Z/Z"), rel=0.05)
    assert chamfer("OccNet", "Z/SO3") != chamfer("OccNet", "Z/Z")  # After ten steps it is poor either way.
    assert sorted(path.suffix for path in (tmp_path / "out").iterdir()) == [".json", ".md", ".png"]

    monkeypatch.setattr(completion, "run", stop)
    assert run("completion") == results
    with pytest.raises(InputError, match="another study"):
        run("completion", "--seed", 1)
    with pytest.raises(InputError, match="stopped"):
        run("completion", "--seed", 1, "--overwrite")
    assert json.loads((tmp_path / "out/completion.json").read_text()) == results


def test_a_readers_phantom_gets_the_registration_table(run, demo_bundle, tmp_path, monkeypatch):
    """It has only moved, so Go-ICP on a noiseless view of it must find the pose exactly."""
    monkeypatch.setattr("liver_completion_ros.registration.search.goicp.DEFAULT_BUDGET", 20_000_000)
    monkeypatch.setitem(SIZES, "smoke", replace(SIZES["smoke"], registrations=1))
    rng = np.random.default_rng(0)
    T, fiducials = random_rigid(rng), rng.permutation(demo_bundle.field.interior(100))[:8]
    surface, before, after = (tmp_path / f"{NAME}_{name}" for name in ("after.ply", "before.csv", "after.csv"))
    surface.write_bytes(ply_bytes(demo_bundle.anatomy.liver.transformed(T)))
    np.savetxt(before, fiducials, delimiter=",")
    np.savetxt(after, apply(T, fiducials), delimiter=",")
    results = run("registration", "--surface", surface, "--fiducials", before, "--measured", after)

    simulated, phantom = results["cases"]["simulated"], results["cases"]["phantom"]
    assert all(len(errors) == 5 for errors in phantom.values())
    assert max(phantom["the best rigid transform there is"]) < 1e-3 < simulated["the best rigid transform there is"][0]
    assert np.median(phantom["no-completion, 50%"]) < 1 and np.median(phantom["paper, 30%"]) < 8
    first = results["tables"][1]["rows"][0]
    assert first["TRE, mm"] == mean_and_spread(np.array(phantom[first["method"]]))
    assert first["p against paper"] == rank_sum_p(*(np.array(phantom[key]) for key in (first["method"], "paper, 30%")))
    assert not any(NAME.encode() in path.read_bytes() for path in (tmp_path / "out").iterdir())

    monkeypatch.setattr(registration, "run", stop)
    with pytest.raises(InputError, match="another study"):
        run("registration")  # the phantom is a part of the study


def test_the_ablation_calibrates_and_scores_each_variant(run):
    results = run("ablation")
    assert list(results["cases"]) == ["paper", "paper-dense", "stereo", "reshaped", "covered", "fat"]
    best, other = results["cases"]["paper"].values()
    assert best["tre_mm"][0] < 10 and best["tre_mm"] != other["tre_mm"]
    assert results["cases"]["reshaped"]["best"]["tre_mm"] == [None]


def test_each_variant_of_the_ablation_lacks_its_part(demo_bundle, demo_body):
    def register(name, *scan):
        return Pipeline(demo_bundle, None, "cpu", Calibration(settings=VARIANTS[name])).register(*scan)

    rows, found, bounds = SimulatedRows(demo_bundle, 0), {}, {}
    trial = trial_of(rows.row("stereo", 1), 0, 0)
    for name in VARIANTS:
        result = register(name, trial.points, trial.viewpoint)
        found[name] = result.unchecked.move(trial.truth.targets_preop)
        bounds[name] = result.unchecked.error_bound_mm(trial.truth.targets_preop)
        assert (result.search is None) == (name == "no Go-ICP")
        assert (len(result.unchecked.coefficients) == 3) == (name == "no deformation")
    for name in found.keys() - {"best", "no Go-ICP", "no dents", "no edge of a cover"}:
        assert np.abs(found[name] - found["best"]).max() > 0.01, name
    assert (bounds["no edge of a cover"] < bounds["best"]).all()

    rng, liver = np.random.default_rng(0), demo_body.surface
    front = liver.sample(2000, rng, among=liver.area_vectors @ demo_body.anterior > 0)[0]
    dented = press(demo_body, lambda points: points, rng).shape(9)(front)
    assert register("best", dented).unchecked.dents and not register("no dents", dented).unchecked.dents


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--experiment all", "needs --out"),
        ("--experiment magic --out OUT", "choose among"),
        ("--experiment all --size huge --out OUT", "choose from"),
        ("--experiment all --cases 3 --out OUT", "its own rows"),
        ("--experiment all --solver magic --out OUT", "choose from"),
        ("--experiment all --device tpu --out OUT", "choose auto"),
        ("--experiment registration --surface a.stl --out OUT", "--fiducials and --measured"),
        ("--size paper", "none is given"),
    ],
)
def test_bad_input_names_its_cause_and_writes_nothing(demo_bundle_path, tmp_path, arguments, cause):
    words = [str(demo_bundle_path), *arguments.replace("OUT", str(tmp_path / "out")).split()]
    with pytest.raises(InputError, match=cause):
        CliRunner().invoke(app, words, catch_exceptions=False)
    assert not list(tmp_path.iterdir())
