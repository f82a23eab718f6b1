import os
import sys
from pathlib import Path

import numpy as np
import pytest

from liver_completion_ros.patient import bundle


@pytest.fixture(scope="session")
def demo_bundle_path():
    return bundle.demo_bundle_path()


@pytest.fixture(scope="session")
def demo_bundle(demo_bundle_path):
    return bundle.load_bundle(demo_bundle_path)


@pytest.fixture(scope="session")
def demo_body(demo_bundle):
    from liver_completion_ros.simulation.body import Body

    return Body(demo_bundle.field, demo_bundle.anatomy.anterior)


@pytest.fixture(scope="session")
def pipeline(demo_bundle):
    from liver_completion_ros.pipeline import Pipeline

    return Pipeline(demo_bundle, device="cpu")


@pytest.fixture(scope="session")
def samples(demo_bundle, tmp_path_factory):
    """To train on, with views of 300 points."""
    from liver_completion_ros.evaluation.gpu_check import saved_samples

    return saved_samples(demo_bundle, tmp_path_factory.mktemp("samples"), 128)


@pytest.fixture(scope="session")
def outside_data():
    if not os.environ.get("LIVER_TEST_DATA"):
        pytest.skip("LIVER_TEST_DATA does not name the folder of outside data")
    return Path(os.environ["LIVER_TEST_DATA"])


@pytest.fixture
def run(monkeypatch, capfd):
    from liver_completion_ros.cli.main import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["liver-completion", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capfd.readouterr()

    return run


@pytest.fixture(scope="module")
def files(demo_bundle, tmp_path_factory):
    from patient_files import T_SCAN_PREOP

    from liver_completion_ros.geometry.simplification import simplify
    from liver_completion_ros.geometry.transforms import apply
    from liver_completion_ros.io.exports import ply_bytes

    folder, anatomy = tmp_path_factory.mktemp("Jane_Roe_4711"), demo_bundle.anatomy
    (folder / "liver.ply").write_bytes(ply_bytes(simplify(anatomy.liver, 6000)))
    (folder / "tumour.ply").write_bytes(ply_bytes(anatomy.structures["tumour"]))
    np.savetxt(folder / "landmarks.csv", anatomy.landmarks.points, delimiter=",")
    points, normals = anatomy.liver.sample(9000, np.random.default_rng(0))
    scan = apply(T_SCAN_PREOP, points[normals @ anatomy.anterior > 0.2])
    for name, content in {"scan": scan, "metres": scan / 1000, "flat": scan * [1, 1, 0], "few": scan[:20]}.items():
        np.savetxt(folder / f"{name}.xyz", content)
    return folder
