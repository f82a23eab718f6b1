"""Runs every method on every trial of some rows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from rich.console import Console
from rich.progress import track

from liver_completion_ros.evaluation.accuracy import score, summarise, trials_of
from liver_completion_ros.evaluation.baselines import BASELINES
from liver_completion_ros.evaluation.outcomes import our_method, rigid_method
from liver_completion_ros.evaluation.trials import Row
from liver_completion_ros.pipeline import Pipeline


def evaluate_rows(
    pipelines: Sequence[Pipeline], rows: Sequence[Row], seed: int, baselines: bool, shapes: bool, hide_viewpoint: bool
) -> Iterator[dict[str, Any]]:
    """The baselines have no verdict, and like the completion alone they need the liver's points picked out."""
    ours, completer = {each.registrar.options.method: our_method(each) for each in pipelines}, pipelines[0].completer
    peers = {name: rigid_method(make(completer.bundle)) for name, make in BASELINES.items() if baselines}
    for row in rows:
        cases, complete = [], completer.complete if shapes and row.is_segmented else None
        for trial in track(trials_of(row, seed), f"{row.name:<14}", row.cases, console=Console(stderr=True)):
            methods = ours | (peers if row.is_segmented and trial.truth else {})
            cases.append(score(replace(trial, viewpoint=None) if hide_viewpoint else trial, methods, complete))
        yield summarise(row, cases)
