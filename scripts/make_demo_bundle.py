"""Rebuilds the synthetic liver's bundle in models/."""

from contextlib import closing
from functools import partial

from liver_completion_ros.completion.device import choose_device
from liver_completion_ros.io.models import Inspection
from liver_completion_ros.patient.bundle import demo_bundle_path, save_bundle
from liver_completion_ros.preparation.progress import PREPARE_STAGES, StageProgress
from liver_completion_ros.preparation.stages import make_bundle
from liver_completion_ros.simulation.phantom import synthetic_anatomy

if __name__ == "__main__":
    with closing(StageProgress(PREPARE_STAGES)) as progress:
        phantom = Inspection(synthetic_anatomy(), repairs=[], warnings=[], pieces=1)
        save = partial(save_bundle, path=demo_bundle_path(), overwrite=True)
        make_bundle(phantom, demo_bundle_path(), "cpu", 0, choose_device("auto"), save, progress)
