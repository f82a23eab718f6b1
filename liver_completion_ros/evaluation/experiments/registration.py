"""The paper's registration experiment: Go-ICP on a view of 30, 40 or 50%, against Go-ICP on the completed 30%."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from liver_completion_ros.evaluation.experiments.pictures import Panels
from liver_completion_ros.evaluation.experiments.study import Findings, Study, mean_and_spread, rank_sum_p
from liver_completion_ros.evaluation.simulated_rows import SimulatedRows
from liver_completion_ros.evaluation.trials import Truth
from liver_completion_ros.geometry.transforms import (
    apply,
    fit_rigid,
    frame_along,
    invert,
    mean_distance,
    random_rigid,
    rigid,
)
from liver_completion_ros.pipeline import Pipeline
from liver_completion_ros.preparation.workspace import Arrays, Workspace
from liver_completion_ros.registration.calibration import FAR_OFF_MM
from liver_completion_ros.registration.settings import RegistrationOptions
from liver_completion_ros.reports.tables import Table
from liver_completion_ros.simulation.deformations import random_stream
from liver_completion_ros.simulation.views import FIXED_VIEWPOINTS, fixed_viewpoints, paper_view

STAGES = {"simulated": 0.8, "phantom": 0.2}
_RUNS = (("no-completion", 30), ("no-completion", 40), ("no-completion", 50), ("paper", 30))  # with the % visible
_NAMES = [f"{method}, {percent}%" for method, percent in _RUNS]
_NAMES += ["best, 30%: its rigid pose", "best, 30%: deformed", "the best rigid transform there is"]
_PAPER, _SHOWN = 3, (0, 3, 4)
_VIEW_STREAM, _POSE_STREAM = 1, 2

TruthOf = Callable[[int], Truth]


def run(study: Study, work: Workspace) -> Findings:
    size, phantom = study.size, study.phantom
    # For each source: its truths, its cases, and how many of those are independent samples.
    simulated = partial(SimulatedRows(study.bundle, study.seed).truth, "paper")
    sources: dict[str, tuple[TruthOf, int, int]] = {"simulated": (simulated, size.registrations, size.registrations)}
    if phantom is not None:
        sources["phantom"] = (lambda index: phantom), FIXED_VIEWPOINTS * size.draws, FIXED_VIEWPOINTS
    found = {name: work.gathered(name, count, _register, study, of) for name, (of, count, _) in sources.items()}
    tables = [_table(name, found[name], samples) for name, (_, _, samples) in sources.items()]
    cases = {name: dict(zip(_NAMES, each["tre_mm"].T, strict=True)) for name, each in found.items()}
    return Findings(tables, cases, _figure(study, {name: of(0) for name, (of, _, _) in sources.items()}, found))


def _axes(study: Study, truth: Truth) -> np.ndarray:
    return truth.turned(frame_along(study.bundle.anatomy.anterior))


def _view(study: Study, truth: Truth, index: int, percent: int) -> np.ndarray:
    """The viewpoints take turns. A wider view holds the narrower ones."""
    assert truth.surface is not None
    axes, rng = _axes(study, truth), random_stream(study.seed, "test", index, _VIEW_STREAM)
    viewpoint = fixed_viewpoints(truth.surface, axes)[index % FIXED_VIEWPOINTS]
    return paper_view(truth.surface, axes[:, 2], rng, 0.0, 10 * percent, viewpoint).points


def _register(indices: range, study: Study, truth_of: TruthOf) -> list[Arrays]:
    """Each case is registered in a random pose. The poses come back in the truth's own frame."""
    bundle, found = study.bundle, []
    options = {method: RegistrationOptions(method, study.solver, allow_unvalidated=True) for method in dict(_RUNS)}
    options["best"] = RegistrationOptions(allow_unvalidated=True)
    pipelines = {method: Pipeline(bundle, each, study.device) for method, each in options.items()}
    for index in indices:
        truth, T = truth_of(index), random_rigid(random_stream(study.seed, "test", index, _POSE_STREAM))
        poses, proven = [], []
        for method, percent in (*_RUNS, ("best", 30)):
            points = apply(T, _view(study, truth, index, percent))
            result = pipelines[method].register(points)
            # Where a method finds no pose at all, it is scored as if it had only laid the liver on the scan.
            centred, estimate = rigid(np.eye(3), points.mean(axis=0) - bundle.field.centre), result.unchecked
            poses.append(invert(T) @ (centred if estimate is None else estimate.T_scan_preop))
            proven.append(result.search is not None and result.search.proven)
        moved = [apply(pose, truth.targets_preop) for pose in poses]
        moved.append(moved[-1] if estimate is None else apply(invert(T), estimate.move(truth.targets_preop)))
        moved.append(apply(fit_rigid(truth.targets_preop, truth.targets), truth.targets_preop))
        tre_mm = [mean_distance(each, truth.targets) for each in moved]
        found.append({"tre_mm": np.array(tre_mm), "poses": np.array(poses), "proven": np.array(proven[:-1])})
    return found


def _table(source: str, found: Arrays, samples: int) -> Table:
    tre_mm, rows = found["tre_mm"], []
    by_sample = tre_mm.reshape(-1, samples, len(_NAMES)).transpose(2, 1, 0)
    for number, name in enumerate(_NAMES):
        errors = tre_mm[:, number]
        row = {"method": name, "TRE, mm": mean_and_spread(errors), "median": float(np.median(errors))}
        row[f"over {FAR_OFF_MM:.0f} mm"] = f"{np.mean(errors > FAR_OFF_MM):.0%}"
        if number < len(_RUNS):
            row["gap closed"] = f"{found['proven'][:, number].mean():.0%}"
        if number < _PAPER:
            row["p against paper"] = rank_sum_p(by_sample[number], by_sample[_PAPER])
        rows.append(row)
    sample = "a deformation" if source == "simulated" else "a viewpoint, by the mean over its draws of points,"
    note = (
        f"Mean ± standard deviation over all {len(tre_mm)} cases, whatever the verdict."
        f" p is of Wilcoxon's rank-sum test, with {sample} as one sample."
    )
    return Table(f"Registration with and without completion: {source}", rows, note)


def _figure(study: Study, first_truths: dict[str, Truth], found: dict[str, Arrays]) -> Any:
    figure = Figure(figsize=(15, 3.4 * len(found) + 0.4), layout="constrained")
    figure.suptitle("All cases; then the first: its scan (red), the truth (grey, +) and the registered model (blue, o)")
    grid = figure.subplots(len(found), 1 + len(_SHOWN), squeeze=False, width_ratios=[1.5] + [1] * len(_SHOWN))
    for (source, truth), (spread, *others) in zip(first_truths.items(), grid, strict=True):
        assert truth.surface is not None
        tre_mm, poses = found[source]["tre_mm"], found[source]["poses"][0]
        spread.boxplot(tre_mm)
        spread.set(title=source, ylabel="TRE, mm", yscale="log")
        spread.set_xticks(range(1, len(_NAMES) + 1), _NAMES, rotation=30, ha="right", fontsize=8)
        panels = Panels(truth.surface, _axes(study, truth), _view(study, truth, 0, 30))
        for axes, number in zip(others, _SHOWN, strict=True):
            title = f"{_NAMES[number]}: {tre_mm[0, number]:.1f} mm"
            panels.draw(axes, title, study.bundle.anatomy.liver.transformed(poses[number]))
            panels.mark(axes, apply(poses[number], truth.targets_preop[:12]), color="white", edgecolors="navy")
            panels.mark(axes, truth.targets[:12], marker="+", color="black")
    return figure
