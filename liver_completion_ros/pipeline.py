"""The method, from a frame to a verdict. The completion proposes; the measurements decide.

`register`, the nodes, `replay`, the calibration and the ablation all complete the likeliest liver, and then call
`register_frame`.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from liver_completion_ros.geometry.clouds import Completion
from liver_completion_ros.geometry.cropping import thin
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.threads import one_blas_thread, together
from liver_completion_ros.geometry.transforms import apply, invert
from liver_completion_ros.patient.bundle import Bundle
from liver_completion_ros.patient.probe import Probe
from liver_completion_ros.registration.estimator import Fit
from liver_completion_ros.registration.hypotheses import Swept
from liver_completion_ros.registration.probe_verdict import with_probe
from liver_completion_ros.registration.probing import landmark_seeds
from liver_completion_ros.registration.registrar import Registrar, Registration
from liver_completion_ros.registration.search.goicp import GoIcpResult
from liver_completion_ros.registration.search.icp import icp_many
from liver_completion_ros.registration.settings import Calibration, RegistrationOptions
from liver_completion_ros.registration.verdict import Reason, refusal
from liver_completion_ros.segmentation.candidates import DENSE_POINTS, Segments, explained_points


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

    def likeliest_liver(self, segments: Segments) -> np.ndarray:
        """The points of the candidate that is most like this liver."""

        def likeness(points: np.ndarray) -> float:
            if (T_preop_scan := self.completer.locate(some := thin(points, 600))) is None:
                return 0.0
            field, some = self.completer.bundle.field, thin(some, 300)
            placed = apply(icp_many(some, field, T_preop_scan[None], 20, 0.1)[0][0], some)
            return explained_points(len(points), field(placed), 6.0)

        candidates = sorted(map(segments.points_of, segments.candidates), key=len, reverse=True)
        best, most = candidates[0], likeness(candidates[0]) if len(candidates) > 1 else 0.0
        for points in candidates[1:]:
            if len(points) > most and (own := likeness(points)) > most:  # None explains more points than it has.
                best, most = points, own
        return best

    def complete(self, liver: np.ndarray, mesh: bool = False) -> Completion:
        """The network's answer that these points bear out best. It may be empty."""
        some = thin(liver, 1500)
        return self.completer.complete(some, mesh, partial(self.registrar.hypotheses.weigh, some))

    def mesh(self, liver: np.ndarray) -> Surface | None:
        """As `liver/mesh` shows it."""
        return self.registrar.fit_completion(self.complete(liver, mesh=True), liver).mesh

    def register(
        self,
        points: np.ndarray,
        viewpoint: np.ndarray | None = None,
        targets: np.ndarray | None = None,
        probe: Probe | None = None,
    ) -> Registration:
        """Finds the liver among `points` (mm), which may be a whole frame or the liver alone."""
        seconds: dict[str, float] = {}
        with _stage("segmentation", seconds), one_blas_thread():
            segments = Segments(points, viewpoint)
        with _stage("completion", seconds), one_blas_thread():
            # The network keeps one core busy. Another sweeps the first candidate, which is mostly the liver.
            completion, first = together(partial(self._propose, segments), partial(self._sweep_ahead, segments, probe))
        found = register_frame(self.registrar, segments, completion, targets, probe, first)
        if probe:
            with _stage("probe", seconds):
                strokes = segments.points if len(segments.points) < DENSE_POINTS and viewpoint is None else None
                own = self.registrar.bundle.anatomy.landmarks.points
                found = with_probe(self.registrar, found, probe, strokes, own if targets is None else targets)
        return replace(found, seconds=seconds | found.seconds)

    def _propose(self, segments: Segments) -> Completion | None:
        method = self.registrar.options.method
        if method == "no-completion" or not self.registrar.settings.search.uses_network:
            return None
        return self.complete(self.likeliest_liver(segments), method == "paper")

    def _sweep_ahead(self, segments: Segments, probe: Probe | None) -> Swept | None:
        with suppress(np.linalg.LinAlgError):  # `register_frame` meets it again, and refuses.
            return _sweep(self.registrar, segments, segments.candidates[0], probe)
        return None


def _sweep(registrar: Registrar, segments: Segments, group: np.ndarray, probe: Probe | None) -> Swept | None:
    """None for too few points."""
    observations = registrar.observe(segments, group, probe)
    return observations and registrar.hypotheses.sweep(observations)


def register_frame(
    registrar: Registrar,
    segments: Segments,
    completion: Completion | None,
    targets: np.ndarray | None = None,
    probe: Probe | None = None,
    swept: Swept | None = None,
) -> Registration:
    """`targets` are the pre-operative points whose bounds must hold, the bundle's landmarks by default.

    The `probe`'s landmarks propose poses and choose among them. `with_probe` then fits all of its points.
    `swept` is the first candidate's sweep, if that has been made.
    """
    settings, seconds, seed = registrar.settings, dict[str, float](), registrar.seed(completion)
    too_few = Registration(refusal(Reason.NO_DATA, least=settings.verdict.least_points))
    try:
        with one_blas_thread():
            if (found := _find_liver(registrar, segments, completion, seed, probe, swept, seconds)) is None:
                return too_few
            segments, group, explained, fits, search = found
            with _stage("observations", seconds):
                if (first := registrar.observe(segments, group, probe)) is None:
                    return too_few
                is_hopeless = explained < settings.levels.least_explained * group.sum()
                subsamples = registrar.subsamples(
                    segments, group, first, 1 if is_hopeless else settings.levels.subsamples
                )
            with _stage("estimate", seconds):
                estimate, evidence = registrar.estimate(subsamples, fits, seed)
    except np.linalg.LinAlgError:
        return Registration(refusal(Reason.FAILED))
    if registrar.options.method != "best":
        # The published methods end with Go-ICP's pose. The fit only judges it, and bounds how far off it is.
        if search is None:
            return too_few
        estimate = estimate.made_rigid(invert(search.T_preop_scan))
    verdict = registrar.judge(estimate, evidence, targets)
    return Registration(verdict, estimate, evidence, segments.points_of(group), bool(segments.view), search, seconds)


class _Found(NamedTuple):
    segments: Segments
    group: np.ndarray  # what the best fit takes for the liver
    explained: float  # as a number of samples
    fits: list[Fit]
    search: GoIcpResult | None


def _find_liver(
    registrar: Registrar,
    segments: Segments,
    completion: Completion | None,
    seed: np.ndarray | None,
    probe: Probe | None,
    first: Swept | None,
    seconds: dict[str, float],
) -> _Found | None:
    """The liver that explains the most of the frame. Only that is judged, for some part of any liver fits any other."""
    best, search = None, None
    for group in _completed_first(segments, completion):
        if best and best.explained > min(group.sum(), 0.5 * best.group.sum()):
            continue
        for _ in range(2):  # A fit that corrects the candidate much has searched for the wrong points.
            with _stage("hypotheses", seconds):
                swept = first if group is segments.candidates[0] else None
                if (swept := swept or _sweep(registrar, segments, group, probe)) is None:
                    break
            with _stage("go-icp", seconds):
                if search is None or seed is None:  # A completion is the same for every candidate.
                    search = registrar.go_icp(swept.estimator.observations.points, completion, seed)
            with _stage("hypotheses", seconds):
                proposals = [T for T in (seed, search.T_preop_scan if search else None) if T is not None]
                proposals += landmark_seeds(probe) if probe else []
                fits = registrar.hypotheses.search(swept, proposals)
                found = _Found(*registrar.on_liver(segments, group, fits), fits, search)
            is_settled, group = (found.group & group).sum() > 0.85 * (found.group | group).sum(), found.group
            if is_settled or (best and found.explained < best.explained / 4):
                break
        if swept and (best is None or found.explained > best.explained):
            best = found
    return best


def _completed_first(segments: Segments, completion: Completion | None) -> list[np.ndarray]:
    if len(segments.candidates) == 1 or completion is None or len(completion.points) == 0:
        return segments.candidates
    completed = KDTree(completion.points)

    def nearness(group: np.ndarray) -> float:
        points = segments.points_of(group)
        return explained_points(len(points), completed.query(thin(points, 300))[0], 15.0)

    return sorted(segments.candidates, key=nearness, reverse=True)


@contextmanager
def _stage(name: str, seconds: dict[str, float]) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds[name] = seconds.get(name, 0.0) + time.perf_counter() - start
