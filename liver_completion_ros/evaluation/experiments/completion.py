"""The paper's completion experiment: OccNet beside VN-OccNet, trained and tested under rotations."""

import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from liver_completion_ros.completion.baseline import OccNet
from liver_completion_ros.completion.completer import Completer
from liver_completion_ros.completion.device import choose_device
from liver_completion_ros.completion.network import OccupancyNetwork, VnOccNet
from liver_completion_ros.completion.settings import Design
from liver_completion_ros.completion.training import Trainer
from liver_completion_ros.evaluation.experiments.pictures import Panels
from liver_completion_ros.evaluation.experiments.study import Findings, Study, mean_and_spread, rank_sum_p
from liver_completion_ros.evaluation.shape_metrics import ShapeScores, compare_shapes
from liver_completion_ros.geometry.clouds import condense
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.transforms import frame_along, random_rotations
from liver_completion_ros.preparation.presets import PRESETS
from liver_completion_ros.preparation.stages import simulated_samples
from liver_completion_ros.preparation.workspace import Arrays, Workspace
from liver_completion_ros.reports.tables import Table
from liver_completion_ros.simulation.body import Body
from liver_completion_ros.simulation.deformations import PAPER_LOADS, deform, random_stream
from liver_completion_ros.simulation.views import fixed_viewpoints, paper_view

STAGES = {"simulating": 0.04, "training": 0.72, "completing": 0.24}  # shares of the time, roughly
SETTINGS = (("I", "I"), ("Z", "Z"), ("Z", "SO3"), ("SO3", "SO3"))  # the rotations in training, and in the test
_ARCHITECTURES: dict[str, type[OccupancyNetwork]] = {"OccNet": OccNet, "VN-OccNet": VnOccNet}
_COLUMNS = {"chamfer_mm2": ("Chamfer, mm^2", ".1f"), "f_score": ("F-score", ".3f"), "iou": ("IoU", ".3f")}
_VIEW_STREAM, _TURN_STREAM = 1, 2
_SAY_EVERY_S = 120.0


def run(study: Study, work: Workspace) -> Findings:
    size, bundle = study.size, study.bundle
    body = Body(bundle.field, bundle.anatomy.anterior, size.elements)
    network = next(iter(size.designs.values())).network
    recipe = replace(PRESETS["paper"], deformations=size.deformations, views_each=size.views_each, network=network)
    samples = simulated_samples(work, body, recipe, study.seed)

    trainings = {
        f"{name} {rotations}": partial(_train, study, name, rotations, samples, work.folder)
        for name, rotations in product(_networks(study), ("I", "Z", "SO3"))
    }
    on_cpu = choose_device(study.device).type == "cpu"
    weights = work.each("training", trainings, side_by_side=on_cpu)
    scores = work.gathered("completing", size.completions, _score, study, body, weights, chunk=1)["scores"]
    by_run = {key: scores[:, number] for number, key in enumerate(product(_networks(study), SETTINGS))}
    cases = {
        f"{name} {'/'.join(setting)}": dict(zip(ShapeScores._fields, np.moveaxis(each, -1, 0), strict=True))
        for (name, setting), each in by_run.items()
    }
    return Findings(_tables(study, cases), cases, _figure(study, body, weights))


def _networks(study: Study) -> dict[str, tuple[type[OccupancyNetwork], Design]]:
    pairs = product(study.size.designs.items(), _ARCHITECTURES.items())
    return {name + suffix: (architecture, design) for (suffix, design), (name, architecture) in pairs}


def _train(study: Study, name: str, rotations: str, samples: Arrays, folder: Path) -> Arrays:
    (architecture, design), said_s = _networks(study)[name], time.monotonic()

    def report(step: int) -> None:
        nonlocal said_s
        if time.monotonic() - said_s > _SAY_EVERY_S:
            print(f"{name} under {rotations}: step {step} of {design.training.steps}", file=sys.stderr, flush=True)
            said_s = time.monotonic()

    trainer = Trainer(*design, study.bundle.field, study.seed, choose_device(study.device), architecture, rotations)
    trainer.train(samples, folder / f"checkpoint {name} {rotations}.safetensors", report)
    return trainer.weights


def _test_views(study: Study, body: Body, index: int) -> tuple[Surface, list[np.ndarray]]:
    warp = deform(body, PAPER_LOADS, study.seed, "test", index)
    rng = random_stream(study.seed, "test", index, _VIEW_STREAM)
    truth = body.surface.moved(warp.move)
    viewpoints = fixed_viewpoints(truth, frame_along(body.anterior))
    return truth, [paper_view(truth, body.anterior, rng, 0.0, viewpoint=each).points for each in viewpoints]


def _completions(study: Study, weights: dict[str, Arrays], views: list[np.ndarray], index: int) -> Iterator[Surface]:
    """For each network, setting and view. The network gets the turned view as it is; its mesh is turned back."""
    for (name, (architecture, design)), (trained, tested) in product(_networks(study).items(), SETTINGS):
        settings = {"network": asdict(design.network)}
        bundle = replace(study.bundle, settings=settings, weights=weights[f"{name} {trained}"])
        completer = Completer(bundle, study.device, architecture)
        rng = random_stream(study.seed, "test", index, _TURN_STREAM)
        for view, turn in zip(views, random_rotations(tested, len(views), rng), strict=True):
            mesh = completer.surface(completer.encode(condense(view, design.network.points) @ turn))
            yield mesh.with_vertices(mesh.vertices @ turn.T)


def _score(indices: range, study: Study, body: Body, weights: dict[str, Arrays]) -> list[Arrays]:
    scored = []
    for index in indices:
        truth, views = _test_views(study, body, index)
        meshes = _completions(study, weights, views, index)
        scores = [compare_shapes(mesh, truth, np.random.default_rng(0)) for mesh in meshes]
        scored.append({"scores": np.reshape(scores, (-1, len(views), len(ShapeScores._fields)))})
    return scored


def _tables(study: Study, cases: dict[str, Arrays]) -> list[Table]:
    rows, tests = [], []
    for suffix, setting in product(study.size.designs, map("/".join, SETTINGS)):
        pair = [cases[f"{name}{suffix} {setting}"] for name in _ARCHITECTURES]
        for name, scores in zip(_ARCHITECTURES, pair, strict=True):
            cells = {heading: mean_and_spread(scores[key], spec) for key, (heading, spec) in _COLUMNS.items()}
            empty = int(np.isnan(scores["chamfer_mm2"]).sum())
            rows.append({"train/test": setting, "network": name + suffix, **cells, "empty": empty})
        # An empty completion has no Chamfer distance, and ranks last.
        p_values = {
            heading: rank_sum_p(*(np.nan_to_num(scores[key], nan=np.inf) for scores in pair))
            for key, (heading, _) in _COLUMNS.items()
        }
        networks = " and ".join(name + suffix for name in _ARCHITECTURES)
        tests.append({"train/test": setting, "networks": networks, **p_values})
    size = study.size
    note = (
        f"Simulated. Mean ± standard deviation over {size.completions} unseen deformations, five views each."
        f" Every network was trained on the same {size.deformations} deformations."
    )
    test = "p of Wilcoxon's rank-sum test, with a deformation as one sample."
    return [Table("Completion under rotations", rows, note), Table("OccNet against VN-OccNet", tests, test)]


def _figure(study: Study, body: Body, weights: dict[str, Arrays]) -> Any:
    names, (truth, views) = _networks(study), _test_views(study, body, 0)
    figure = Figure(figsize=(2.8 * len(SETTINGS), 2.8 * len(names) + 0.4), layout="constrained")
    figure.suptitle("The first test case, simulated: the scan (red), the truth (grey) and the completion (blue)")
    panels, meshes = Panels(truth, frame_along(body.anterior), views[0]), _completions(study, weights, views[:1], 0)
    grid = figure.subplots(len(names), len(SETTINGS))
    for axes, (name, setting), mesh in zip(grid.flat, product(names, SETTINGS), meshes, strict=True):
        panels.draw(axes, f"{name}, {'/'.join(setting)}", mesh)
    return figure
