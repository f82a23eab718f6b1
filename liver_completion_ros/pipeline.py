"""The method, from a frame to a verdict. The completion proposes; the measurements decide.

`register`, the nodes, `replay`, the calibration and the ablation all call `propose` and then `register_frame`.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from scipy.spatial import KDTree

from liver_completion_ros.geometry.clouds import Completion
from liver_completion_ros.geometry.cropping import thin
from liver_completion_ros.geometry.transforms import apply, fit_rigid, invert
from liver_completion_ros.patient.bundle import Bundle
from liver_completion_ros.registration.registrar import Registrar, Registration
from liver_completion_ros.registration.search.icp import icp_many
from liver_completion_ros.registration.settings import Calibration, RegistrationOptions
from liver_completion_ros.registration.threads import one_blas_thread
from liver_completion_ros.registration.verdict import Reason, Verdict
from liver_completion_ros.segmentation.candidates import Segments, explained_points

if TYPE_CHECKING:
    from liver_completion_ros.completion.completer import Completer


class Pipeline:
    """Everything that is done once for a patient is done here; `register` does only a scan's own work."""

    def __init__(
        self,
        bundle: Bundle,
        options: RegistrationOptions | None = None,
        device: str = "auto",
        calibration: Calibration | None = None,
    ) -> None:
        self.registrar = Registrar(bundle, options, calibration)
        from liver_completion_ros.completion.completer import Completer  # torch, which registration_node does without

        self.completer = Completer(bundle, device)
        self.completer.warm_up()
        self.registrar.warm_up()

    def register(
        self, points: np.ndarray, viewpoint: np.ndarray | None = None, targets: np.ndarray | None = None
    ) -> Registration:
        """Finds the liver among `points` (mm), which may be a whole frame or the liver alone."""
        method, seconds = self.registrar.options.method, dict[str, float]()
        with _stage("segmentation", seconds):
            segments = Segments(points, viewpoint)
        with _stage("completion", seconds):
            uses_network = method != "no-completion" and self.registrar.settings.search.uses_network
            completion = propose(self.completer, segments, mesh=method == "paper") if uses_network else None
        found = register_frame(self.registrar, segments, completion, targets)
        return replace(found, seconds=seconds | found.seconds)


def propose(completer: Completer, segments: Segments, mesh: bool) -> Completion:
    """The completion of the candidate that is most like this liver. It may be empty."""

    def likeness(points: np.ndarray) -> float:
        completion, field, some = completer.complete(points, mesh=False), completer.bundle.field, thin(points, 300)
        if len(completion.points) < 3:
            return 0.0
        poses, _ = icp_many(some, field, fit_rigid(completion.points, completion.preop_points)[None], 20, 0.1)
        return explained_points(len(points), field(apply(poses[0], some)), 6.0)

    candidates = [segments.points_of(group) for group in segments.candidates]
    return completer.complete(max(candidates, key=likeness) if len(candidates) > 1 else candidates[0], mesh)


def register_frame(
    registrar: Registrar, segments: Segments, completion: Completion | None, targets: np.ndarray | None = None
) -> Registration:
    """`targets` are the pre-operative points whose bounds must hold, the bundle's landmarks by default."""
    settings, seconds = registrar.settings.verdict, dict[str, float]()
    too_few = f"too few points on anything like a liver: {settings.least_points} are needed"
    best = Registration(Verdict(Reason.NO_DATA, f"{too_few}; check the crop and the units"))
    best_score, explained = -np.inf, np.zeros(len(segments.samples), bool)
    with one_blas_thread():
        for number, candidate in enumerate(_completed_first(segments, completion)):
            if best_score > settings.convincing_score or (explained[candidate].sum() > 0.7 * candidate.sum()):
                continue
            try:
                own = None if number else completion
                found = _register_candidate(registrar, segments, candidate, own, targets, seconds)
            except np.linalg.LinAlgError:
                found = None
                best = best if best.evidence else Registration(Verdict(Reason.FAILED, "the fit failed on this scan"))
            if found is not None and (evidence := found[0].evidence):
                is_small = evidence.visible_share < settings.least_visible_share
                if (score := evidence.score(registrar.calibration) - 1000 * is_small) > best_score or not best.evidence:
                    best, best_score = found[0], score
                # A part of what is a liver gets no second chance by itself: some part of any liver fits any other.
                explained |= (found[1] | candidate) & (evidence.over_any_surface > 0 and not is_small)
    return replace(best, seconds=seconds)


def _register_candidate(
    registrar: Registrar,
    segments: Segments,
    group: np.ndarray,
    completion: Completion | None,
    targets: np.ndarray | None,
    seconds: dict[str, float],
) -> tuple[Registration, np.ndarray] | None:
    """Its registration, and the group that the fit took for the liver; or None for too few points."""
    seed, search = registrar.seed(completion), None
    for _ in range(2):  # A fit that corrects the candidate much has searched for the wrong points.
        with _stage("observations", seconds):
            if not (observations := registrar.observe(segments, group)):
                return None
        with _stage("go-icp", seconds):
            search = search or registrar.go_icp(observations[0].points, completion)
        with _stage("hypotheses", seconds):
            proposals = [T for T in (seed, search.T_preop_scan if search else None) if T is not None]
            fits = registrar.hypotheses.search(observations[0], proposals)
        with _stage("observations", seconds):
            before, group = group, registrar.on_liver(segments, group, fits[0])
        if (group & before).sum() > 0.85 * (group | before).sum():
            break
    with _stage("observations", seconds):
        if not (observations := registrar.observe(segments, group, in_full=True)):
            return None
    with _stage("estimate", seconds):
        estimate, evidence = registrar.estimate(observations, fits, seed)
    if registrar.options.method != "best":
        # The published methods end with Go-ICP's pose. The fit only judges it, and bounds how far off it is.
        if search is None:
            return None
        estimate = estimate.made_rigid(invert(search.T_preop_scan))
    verdict = registrar.judge(estimate, evidence, targets)
    return Registration(verdict, estimate, evidence, segments.points_of(group), search), group


def _completed_first(segments: Segments, completion: Completion | None) -> list[np.ndarray]:
    if len(segments.candidates) == 1 or completion is None or len(completion.points) == 0:
        return segments.candidates
    completed = KDTree(completion.points)

    def nearness(group: np.ndarray) -> float:
        points = segments.points_of(group)
        return explained_points(len(points), completed.query(thin(points, 300))[0], 15.0) if len(points) else 0.0

    return sorted(segments.candidates, key=nearness, reverse=True)


@contextmanager
def _stage(name: str, seconds: dict[str, float]) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds[name] = seconds.get(name, 0.0) + time.perf_counter() - start
