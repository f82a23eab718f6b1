"""Fills numba's cache, so that the first start of a node or a command is as quick as any other."""

import liver_completion_ros.live.tracker  # noqa: F401, as it compiles on import
from liver_completion_ros.live.frames import warm_up
from liver_completion_ros.patient.bundle import demo_bundle_path, load_bundle
from liver_completion_ros.pipeline import Pipeline
from liver_completion_ros.reports import overlay

warm_up()
if demo_bundle_path().exists():  # It may have been removed, for `make demo-bundle` to train it again.
    Pipeline(bundle := load_bundle(demo_bundle_path()), device="cpu")
    overlay.warm_up(bundle.anatomy)
