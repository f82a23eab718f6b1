"""Registers measured points, with their completion, to one patient's liver."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from threadpoolctl import ThreadpoolController

from liver_completion_ros.errors import InputError
from liver_completion_ros.geometry.clouds import Completion, condense
from liver_completion_ros.geometry.transforms import fit_rigid, invert
from liver_completion_ros.patient.bundle import Bundle
from liver_completion_ros.registration.estimate import Estimate
from liver_completion_ros.registration.goicp import GoIcpResult, go_icp, warm_up_go_icp
from liver_completion_ros.registration.inference import FIT_POINTS, Evidence, Inference
from liver_completion_ros.registration.prior import Prior
from liver_completion_ros.registration.pygoicp import PyGoIcp
from liver_completion_ros.registration.refinement import Guess, unfitted
from liver_completion_ros.registration.threads import in_parallel
from liver_completion_ros.registration.verdict import (
    Calibration,
    limits_for,
    refusal,
    unusable_scan,
)

METHODS = ("best", "paper", "no-completion")
SOLVERS = ("builtin", "pygoicp")
SEEDED_POINTS, SEEDED_BUDGET = 128, 1_000_000
_UNSEEDED_POINTS = 150


@dataclass(frozen=True)
class RegistrationOptions:
    method: str = "best"
    solver: str = "builtin"
    max_error_bound_mm: float = 40.0
    deadline_s: float | None = None  # for Go-ICP. Without one it has a work budget, and results repeat

    def __post_init__(self) -> None:
        for name, value, choices in (("method", self.method, METHODS), ("solver", self.solver, SOLVERS)):
            if value not in choices:
                raise InputError(f"{name} {value!r}: choose from {', '.join(choices)}")
        if not self.max_error_bound_mm > 0:
            raise InputError(f"max_error_bound_mm {self.max_error_bound_mm}: must be above zero")


@dataclass(frozen=True, eq=False)
class Registration:
    reason: str  # why it is refused; empty if it is accepted
    estimate: Estimate | None = None  # only if it is accepted
    T_unchecked: np.ndarray | None = None  # for `paper` and `no-completion`: their `T_scan_preop`, whatever the verdict
    seconds: dict[str, float] = field(default_factory=dict)  # for each stage
    search: GoIcpResult | None = None
    evidence: Evidence | None = None

    @property
    def accepted(self) -> bool:
        return self.estimate is not None


@dataclass(frozen=True, eq=False)
class Finding:
    """What the points say, before any verdict or calibration."""

    estimate: Estimate
    evidence: Evidence
    search: GoIcpResult | None


class Registrar:
    """Holds no state between scans, so threads may share one."""

    def __init__(self, bundle: Bundle, options: RegistrationOptions | None = None) -> None:
        self.bundle, self.options = bundle, options or RegistrationOptions()
        self.prior = Prior.from_arrays(bundle.prior)
        self.inference = Inference(self.prior, bundle.field, bundle.anatomy.anterior)
        self._size_mm = float(np.linalg.norm(np.ptp(self.prior.surface.vertices, axis=0)))
        self._libraries = ThreadpoolController()
        self._pygoicp = None
        if self.options.solver == "pygoicp":
            self._pygoicp = PyGoIcp(bundle.anatomy.liver.sample(25_000, np.random.default_rng(0))[0])

    def register(
        self,
        points: np.ndarray,
        completion: Completion | None,
        viewpoint: np.ndarray | None = None,
        targets: np.ndarray | None = None,
        seconds: dict[str, float] | None = None,
    ) -> Registration:
        """`targets` are the pre-operative points whose bounds must hold, the bundle's landmarks by default.

        The stages' times are added to `seconds`.
        """
        seconds = {} if seconds is None else seconds
        with timed(seconds, "condense"):
            patches = draw_patches(points)
        if reason := unusable_scan(patches[0], self._size_mm):
            return Registration(reason, seconds=seconds)
        middle = np.median(patches[0], axis=0)
        patches = [patch[np.linalg.norm(patch - middle, axis=1) < self._size_mm] for patch in patches]
        finding = self.find(patches, completion, viewpoint, seconds)
        with timed(seconds, "verdict"), self._one_blas_thread():
            limits = limits_for(finding.evidence, self.calibration)
            estimate, T_unchecked = finding.estimate.scaled(limits.bound_scale), None
            if self.options.method != "best":
                # The published methods end with Go-ICP's pose. The fit to the measured points only judges it.
                if finding.search is None:
                    return Registration("the network gave no completion for this scan", seconds=seconds)
                T_unchecked = invert(finding.search.T_preop_scan)
                estimate = estimate.made_rigid(T_unchecked)
            targets = self.bundle.anatomy.landmarks.points if targets is None else targets
            bounds_mm = estimate.error_bound_mm(self.prior.probes), estimate.error_bound_mm(targets)
            reason = refusal(finding.evidence, limits, *bounds_mm, self.options.max_error_bound_mm)
        return Registration(
            reason, None if reason else estimate, T_unchecked, seconds, finding.search, finding.evidence
        )

    def find(
        self,
        patches: list[np.ndarray],
        completion: Completion | None,
        viewpoint: np.ndarray | None,
        seconds: dict[str, float],
    ) -> Finding:
        """The completion proposes; the measured points, from `draw_patches`, decide."""
        patch = patches[0]
        with self._one_blas_thread():
            seed = None
            if completion is not None and len(completion.points) >= SEEDED_POINTS:
                seed = fit_rigid(completion.points, completion.preop_points)
            with timed(seconds, "go-icp"):
                search = self.search(patch, completion, seed)
            with timed(seconds, "rivals"):
                proposals = [T for T in (seed, search.T_preop_scan if search else None) if T is not None]
                guesses = self.guesses(patch, proposals)
            with timed(seconds, "refinement"):
                draws = self.inference.fit(patches, guesses, viewpoint)
            with timed(seconds, "evidence"):
                return Finding(*self.inference.conclude(patches, draws, seed), search)

    def guesses(self, patch: np.ndarray, proposals: list[np.ndarray]) -> list[Guess]:
        return [unfitted(T) for T in proposals] + self.inference.rival_guesses(patch)

    def warm_up(self) -> None:
        """Compiles or loads every kernel, so that the first scan does not wait for it."""
        vertices = self.prior.surface.vertices
        patch = condense(
            vertices[np.argsort(-vertices @ self.bundle.anatomy.anterior)[: len(vertices) // 4]], FIT_POINTS
        )
        warm_up_go_icp(self.bundle.field)
        self.inference.fit([patch], [unfitted(np.eye(4))], None)

    @cached_property
    def calibration(self) -> Calibration:
        return Calibration(**self.bundle.calibration)

    def _one_blas_thread(self) -> AbstractContextManager:
        """The matrices are small, and our own threads have the cores."""
        return self._libraries.limit(limits=1, user_api="blas")

    def search(self, patch: np.ndarray, completion: Completion | None, seed: np.ndarray | None) -> GoIcpResult | None:
        method, deadline_s = self.options.method, self.options.deadline_s
        if method == "no-completion":
            points, seed = patch[:_UNSEEDED_POINTS], None
        elif completion is None or seed is None:
            return None
        elif method == "paper":
            points, seed = completion.points[:_UNSEEDED_POINTS], None
        else:
            points = completion.points[:SEEDED_POINTS]
        if self._pygoicp is not None:
            return self._pygoicp.register(points, seed, deadline_s=deadline_s)
        budget = SEEDED_BUDGET if method == "best" else None
        return go_icp(points, self.bundle.field, seed, budget=budget, deadline_s=deadline_s)


def draw_patches(points: np.ndarray) -> list[np.ndarray]:
    """The scan condensed: once, and from a dense scan three more times, to other points."""
    rng, redraws = np.random.default_rng(0), 3 if len(points) >= 3 * FIT_POINTS else 0
    orders = [points, *(points[rng.permutation(len(points))] for _ in range(redraws))]
    return in_parallel(lambda each: condense(each, FIT_POINTS), orders)


@contextmanager
def timed(seconds: dict[str, float], stage: str) -> Iterator[None]:
    """Adds the time that the block takes to `seconds[stage]`."""
    start = time.perf_counter()
    yield
    seconds[stage] = seconds.get(stage, 0.0) + time.perf_counter() - start
