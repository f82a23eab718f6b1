"""Running a method on a trial, and scoring its answer against the truth."""

from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter

import numpy as np

from liver_completion_ros.evaluation.trials import Trial, Truth
from liver_completion_ros.geometry.transforms import apply, mean_distance
from liver_completion_ros.pipeline import Pipeline


@dataclass(frozen=True, eq=False)
class Outcome:
    accepted: bool
    seconds: float
    reason: str = ""
    rigid_tre_mm: float | None = None  # under T_scan_preop
    unchecked_tre_mm: float | None = None  # under the pose found, whatever the verdict, if the method gives that
    errors_mm: np.ndarray | None = None  # of each target, deformation included
    bounds_mm: np.ndarray | None = None

    @property
    def tre_mm(self) -> float | None:
        return None if self.errors_mm is None else float(self.errors_mm.mean())


Method = Callable[[Trial], Outcome]


def our_method(pipeline: Pipeline) -> Method:
    def run(trial: Trial) -> Outcome:
        started = perf_counter()
        result = pipeline.register(trial.points, trial.viewpoint, trial.truth.targets_preop if trial.truth else None)
        seconds, estimate, truth = perf_counter() - started, result.estimate, trial.truth
        if truth is None:
            return Outcome(result.accepted, seconds, result.reason)
        unchecked_mm = None if result.T_unchecked is None else _rigid_tre_mm(result.T_unchecked, truth)
        if not result.accepted or estimate is None:
            return Outcome(False, seconds, result.reason, unchecked_tre_mm=unchecked_mm)
        errors_mm = np.linalg.norm(estimate.move(truth.targets_preop) - truth.targets, axis=1)
        rigid_mm, bounds_mm = _rigid_tre_mm(estimate.T_scan_preop, truth), estimate.error_bound_mm(truth.targets_preop)
        return Outcome(True, seconds, result.reason, rigid_mm, unchecked_mm, errors_mm, bounds_mm)

    return run


def rigid_method(register: Callable[[np.ndarray, np.ndarray | None], np.ndarray]) -> Method:
    """For a function from points and a viewpoint to `T_scan_preop`, which has no verdict and no bounds."""

    def run(trial: Trial) -> Outcome:
        started = perf_counter()
        T_scan_preop = register(trial.points, trial.viewpoint)
        seconds, truth = perf_counter() - started, trial.truth
        if truth is None:
            return Outcome(True, seconds)
        errors_mm = np.linalg.norm(apply(T_scan_preop, truth.targets_preop) - truth.targets, axis=1)
        return Outcome(True, seconds, "", float(errors_mm.mean()), float(errors_mm.mean()), errors_mm)

    return run


def _rigid_tre_mm(T_scan_preop: np.ndarray, truth: Truth) -> float:
    return mean_distance(apply(T_scan_preop, truth.targets_preop), truth.targets)
