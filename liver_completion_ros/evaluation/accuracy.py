"""Accuracy, verdicts and bounds over a row of trials, as plain data for JSON."""

import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress, pairwise
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import track
from scipy.spatial import KDTree

from liver_completion_ros.evaluation.baselines import BASELINES
from liver_completion_ros.evaluation.outcomes import Method, Outcome, StreamFigures, our_method, rigid_method
from liver_completion_ros.evaluation.shape_metrics import ShapeScores, compare_shapes
from liver_completion_ros.evaluation.trials import Row, Trial
from liver_completion_ros.geometry.clouds import condense
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.transforms import apply, fit_rigid, mean_distance
from liver_completion_ros.pipeline import Pipeline
from liver_completion_ros.registration.calibration import FAR_OFF_MM
from liver_completion_ros.simulation.deformations import random_stream

SHARE_EDGES = (0.0, 0.05, 0.10, 0.15, 0.20, 0.30, 0.40, np.inf)
DEPTH_EDGES_MM = (0.0, 20.0, 40.0, 60.0, 80.0, 100.0, np.inf)


@dataclass(frozen=True, eq=False)
class Scored:
    """One trial, and what every method made of it."""

    visible_share: float
    outcomes: dict[str, Outcome]
    best_rigid_tre_mm: float | None = None
    depths_mm: np.ndarray | None = None  # from each target's true place to the scan
    shape: ShapeScores | None = None


def evaluate_rows(
    pipelines: Sequence[Pipeline], rows: Sequence[Row], seed: int, baselines: bool, shapes: bool, hide_viewpoint: bool
) -> Iterator[dict[str, Any]]:
    """The baselines have no verdict, and like the completion alone they need the liver's points picked out."""
    ours, first = {each.registrar.options.method: our_method(each) for each in pipelines}, pipelines[0]
    peers = {name: rigid_method(make(first.registrar.bundle)) for name, make in BASELINES.items() if baselines}
    for row in rows:
        cases, complete = [], first.mesh if shapes and row.is_segmented else None
        for trial in track(trials_of(row, seed), f"{row.name:<14}", row.cases, console=Console(stderr=True)):
            methods = ours | (peers if row.is_segmented and trial.truth else {})
            cases.append(score(replace(trial, viewpoint=None) if hide_viewpoint else trial, methods, complete))
        yield summarise(row, cases)


def trial_of(row: Row, seed: int, index: int) -> Trial:
    """A trial depends on the seed, its row's name and its number, and not on what else is run."""
    rng = random_stream(seed, "test", index, zlib.crc32(row.name.encode()))
    return row.draw(index, rng).in_random_pose(rng)


def trials_of(row: Row, seed: int) -> Iterator[Trial]:
    return (trial_of(row, seed, index) for index in range(row.cases))


def score(trial: Trial, methods: dict[str, Method], complete: Callable[..., Surface | None] | None = None) -> Scored:
    outcomes, truth = {name: method(trial) for name, method in methods.items()}, trial.truth
    if truth is None:
        return Scored(trial.visible_share, outcomes)
    best_rigid = apply(fit_rigid(truth.targets_preop, truth.targets), truth.targets_preop)
    measured = trial.points if len(trial.points) or not trial.probe else trial.probe.points
    depths_mm = KDTree(condense(measured, 500)).query(truth.targets)[0]  # condensed, so that strays do not count
    shape = None
    if complete is not None and truth.surface is not None:
        completed = complete(trial.points) or Surface(np.empty((0, 3)), np.empty((0, 3), int))
        shape = compare_shapes(completed, truth.surface, np.random.default_rng(0))
    return Scored(trial.visible_share, outcomes, mean_distance(best_rigid, truth.targets), depths_mm, shape)


def summarise(row: Row, cases: Sequence[Scored]) -> dict[str, Any]:
    """A figure that has no case to rest on is None."""
    names, shapes = list(cases[0].outcomes), [case.shape for case in cases if case.shape is not None]
    led = [case for case in cases if case.outcomes[names[0]].accepted]
    shares = np.array([case.visible_share for case in cases])
    methods = {name: _measures(cases, name) for name in names}
    for name, measures in methods.items():
        bands = _bands(shares, SHARE_EDGES)
        measures["by_visible_share"] = [band | _measures(list(compress(cases, inside)), name) for band, inside in bands]
        measures["tre_where_first_accepts_mm"] = _mean(case.outcomes[name].tre_mm for case in led)
        measures |= {"by_depth_mm": _by_depth(cases, name), "each_case": [_case(case, name) for case in cases]}
    completion = {key: _mean(getattr(shape, key) for shape in shapes) for key in ShapeScores._fields}
    return {
        "name": row.name,
        "description": row.description,
        "is_liver": cases[0].depths_mm is not None,
        "visible_share": float(shares.mean()),
        "completion": completion if shapes else None,
        "methods": methods,
    }


def _measures(cases: Sequence[Scored], name: str) -> dict[str, Any]:
    outcomes = [case.outcomes[name] for case in cases]
    tres_mm = [outcome.tre_mm for outcome in outcomes if outcome.tre_mm is not None]
    bounded = [(o.errors_mm, o.bounds_mm) for o in outcomes if o.errors_mm is not None and o.bounds_mm is not None]
    is_liver = cases[0].depths_mm is not None
    return {
        "cases": len(cases),
        "accepted_share": _mean(outcome.accepted for outcome in outcomes),
        "tre_mm": _mean(tres_mm),
        "median_tre_mm": float(np.median(tres_mm)) if tres_mm else None,
        "rigid_tre_mm": _mean(outcome.rigid_tre_mm for outcome in outcomes),
        "best_rigid_tre_mm": _mean(case.best_rigid_tre_mm for case in cases if case.outcomes[name].accepted),
        "unchecked_tre_mm": _mean(outcome.unchecked_tre_mm for outcome in outcomes),
        "over_20_mm_share": sum(tre_mm > FAR_OFF_MM for tre_mm in tres_mm) / len(cases) if is_liver else None,
        "wrong_share": _mean(outcome.is_wrong for outcome in outcomes),
        **{key: _mean(getattr(each.stream, key, None) for each in outcomes) for key in StreamFigures._fields},
        "refusals": dict(Counter(o.verdict.code.value for o in outcomes if not o.accepted).most_common()),
        "coverage": _mean(np.mean(errors <= bounds) for errors, bounds in bounded),
        "mean_bound_mm": _mean(bounds.mean() for _, bounds in bounded),
        "median_seconds": float(np.median([outcome.seconds for outcome in outcomes])),
    }


def _by_depth(cases: Sequence[Scored], name: str) -> list[dict[str, Any]]:
    """Over the targets of the accepted cases."""
    columns = [
        np.broadcast_arrays(case.depths_mm, o.errors_mm, np.nan if o.bounds_mm is None else o.bounds_mm)
        for case in cases
        if (o := case.outcomes[name]).errors_mm is not None and case.depths_mm is not None
    ]
    depths, errors, bounds = np.hstack([np.empty((3, 0)), *columns])
    held = np.where(np.isnan(bounds), np.nan, errors <= bounds)
    figures = {"tre_mm": errors, "coverage": held, "mean_bound_mm": bounds}
    return [
        band | {"targets": int(inside.sum())} | {key: _mean(each[inside]) for key, each in figures.items()}
        for band, inside in _bands(depths, DEPTH_EDGES_MM)
    ]


def _case(case: Scored, name: str) -> dict[str, Any]:
    measures, outcome = _measures([case], name), case.outcomes[name]
    kept = ("tre_mm", "rigid_tre_mm", "unchecked_tre_mm", "coverage", "mean_bound_mm", *StreamFigures._fields)
    facts = {"visible_share": case.visible_share, "best_rigid_tre_mm": case.best_rigid_tre_mm}
    verdict: dict[str, Any] = {"accepted": outcome.accepted, "wrong": outcome.is_wrong, "seconds": outcome.seconds}
    verdict |= {"reason": outcome.verdict.reason, "reason_code": outcome.verdict.code.value}
    return facts | verdict | {key: measures[key] for key in kept}


def _bands(values: np.ndarray, edges: Sequence[float]) -> Iterator[tuple[dict[str, Any], np.ndarray]]:
    """Each band that holds a value, and which values those are."""
    for low, high in pairwise(edges):
        if (inside := (values >= low) & (values < high)).any():
            yield {"from": low, "below": high if np.isfinite(high) else None, "mean": _mean(values[inside])}, inside


def _mean(values: Iterable[Any]) -> float | None:
    known = [value for value in values if value is not None and np.isfinite(value)]
    return float(np.mean(known)) if known else None
