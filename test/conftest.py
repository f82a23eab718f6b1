import os
from pathlib import Path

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
