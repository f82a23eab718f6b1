"""Running a method on a trial, and scoring its answer against the truth."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from time import perf_counter
from typing import NamedTuple

import numpy as np

from liver_completion_ros.evaluation.trials import Trial, Truth
from liver_completion_ros.geometry.transforms import Move, apply, lengths, mean_distance
from liver_completion_ros.live.player import Player
from liver_completion_ros.live.settings import LiveSettings
from liver_completion_ros.pipeline import Pipeline
from liver_completion_ros.registration.calibration import is_wrong
from liver_completion_ros.registration.estimate import Estimate
from liver_completion_ros.registration.verdict import Reason, Verdict


class StreamFigures(NamedTuple):
    """Over the frames that are scored."""

    posed_share: float
    frames_tre_mm: float = np.nan
    frames_coverage: float = np.nan
    frames_bound_mm: float = np.nan
    largest_step_mm: float = np.nan  # of any target's error, from one frame to the next, in the whole stream


@dataclass(frozen=True, eq=False)
class Outcome:
    verdict: Verdict
    seconds: float
    rigid_tre_mm: float | None = None  # under T_scan_preop
    unchecked_tre_mm: float | None = None  # of the best estimate, whatever the verdict
    errors_mm: np.ndarray | None = None  # of each target, deformation included
    bounds_mm: np.ndarray | None = None
    stream: StreamFigures | None = None

    @property
    def accepted(self) -> bool:
        return self.verdict.code is Reason.OK

    @property
    def tre_mm(self) -> float | None:
        return None if self.errors_mm is None else float(self.errors_mm.mean())

    @property
    def is_wrong(self) -> bool:
        return self.accepted and (self.errors_mm is None or is_wrong(self.errors_mm, self.bounds_mm))


Method = Callable[[Trial], Outcome]


def our_method(pipeline: Pipeline) -> Method:
    def run(trial: Trial) -> Outcome:
        if trial.stream is not None:
            return _play(pipeline, trial)
        started, truth = perf_counter(), trial.truth
        result = pipeline.register(trial.points, trial.viewpoint, truth.targets_preop if truth else None, trial.probe)
        outcome = Outcome(result.verdict, perf_counter() - started)
        if truth is None or result.unchecked is None:
            return outcome
        scored = _scored(outcome, result.unchecked, truth)[0]
        return replace(scored if result.accepted else outcome, unchecked_tre_mm=scored.tre_mm)

    return run


def peer_method(register: Callable[[np.ndarray, np.ndarray | None], tuple[np.ndarray, Move]]) -> Method:
    """For a function from points and a viewpoint to `T_scan_preop` and a deformation, with no verdict or bounds."""

    def run(trial: Trial) -> Outcome:
        started = perf_counter()
        T_scan_preop, deform = register(trial.points, trial.viewpoint)
        seconds, truth = perf_counter() - started, trial.truth
        if truth is None:
            return Outcome(Verdict(Reason.OK), seconds)
        rigid_tre_mm = mean_distance(apply(T_scan_preop, truth.targets_preop), truth.targets)
        errors_mm = lengths(apply(T_scan_preop, deform(truth.targets_preop)) - truth.targets)
        return Outcome(Verdict(Reason.OK), seconds, rigid_tre_mm, float(errors_mm.mean()), errors_mm)

    return run


def rigid_method(register: Callable[[np.ndarray, np.ndarray | None], np.ndarray]) -> Method:
    return peer_method(lambda points, viewpoint: (register(points, viewpoint), np.asarray))


def _play(pipeline: Pipeline, trial: Trial) -> Outcome:
    """A stream goes through the nodes' core, and is scored by its worst pose. With none it has its last refusal."""
    assert trial.stream is not None
    player, started, count = Player(pipeline, LiveSettings()), perf_counter(), 0
    scored, wrong, steps_mm, last_mm = list[Outcome](), list[Outcome](), [0.0], None
    for moment, truth in trial.stream():
        pose = player.play_cloud(moment.stamp_ns, moment.xyz_m, moment.time_s, moment.T_fixed_camera)
        count, outcome, misses_mm = count + moment.is_scored, Outcome(Verdict(Reason.OK), 0.0), None
        if pose and truth:
            outcome, misses_mm = _scored(outcome, pose.estimate, truth)
            steps_mm += [] if last_mm is None else [float(np.linalg.norm(misses_mm - last_mm, axis=1).max())]
        if pose and (moment.is_scored or outcome.is_wrong):
            (scored if moment.is_scored else wrong).append(outcome)
        last_mm = misses_mm
    status = player.follower.status
    refused = Outcome(Verdict(status.code, status.reason), 0.0)
    worst = max(scored + wrong, key=lambda each: (each.is_wrong, each.tre_mm or 0), default=refused)
    measured = [(each.errors_mm, each.bounds_mm) for each in scored if each.errors_mm is not None]
    figures = StreamFigures(len(scored) / count)
    if measured:
        errors, bounds = np.array(measured).transpose(1, 0, 2)
        figures = StreamFigures(
            figures.posed_share, errors.mean(), np.mean(errors <= bounds), bounds.mean(), max(steps_mm)
        )
    return replace(worst, seconds=perf_counter() - started, stream=figures)


def _scored(outcome: Outcome, estimate: Estimate, truth: Truth) -> tuple[Outcome, np.ndarray]:
    """Also each target's error, as a vector."""
    misses_mm = estimate.move(truth.targets_preop) - truth.targets
    rigid_mm = mean_distance(apply(estimate.T_scan_preop, truth.targets_preop), truth.targets)
    errors_mm, bounds_mm = np.linalg.norm(misses_mm, axis=1), estimate.error_bound_mm(truth.targets_preop)
    return replace(outcome, rigid_tre_mm=rigid_mm, errors_mm=errors_mm, bounds_mm=bounds_mm), misses_mm
