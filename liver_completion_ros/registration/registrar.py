"""Registers measured points, with their completion, to one patient's liver."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from liver_completion_ros.errors import InputError
from liver_completion_ros.geometry.clouds import Completion
from liver_completion_ros.geometry.transforms import fit_rigid, invert
from liver_completion_ros.patient.bundle import Bundle
from liver_completion_ros.registration.estimate import Estimate
from liver_completion_ros.registration.goicp import GoIcpResult, go_icp, warm_up_go_icp
from liver_completion_ros.registration.inference import FIT_POINTS, Evidence, Inference
from liver_completion_ros.registration.patch import Patch
from liver_completion_ros.registration.prior import Prior
from liver_completion_ros.registration.pygoicp import PyGoIcp
from liver_completion_ros.registration.refinement import Guess, unfitted
from liver_completion_ros.registration.verdict import (
    Calibration,
    limits_for,
    refusal,
    unusable_scan,
)

METHODS = ("best", "paper", "no-completion")
SOLVERS = ("builtin", "pygoicp")
SEEDED_POINTS, SEEDED_BUDGET = 128, 1_000_000
UNSEEDED_POINTS = 150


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
    """The steps that `pipeline.py` takes with a patch. It holds no state between them, so threads may share one."""

    def __init__(self, bundle: Bundle, options: RegistrationOptions | None = None) -> None:
        self.bundle, self.options = bundle, options or RegistrationOptions()
        self.prior = Prior.from_arrays(bundle.prior)
        self.inference = Inference(self.prior, bundle.field, bundle.anatomy.anterior)
        self._size_mm = float(np.linalg.norm(np.ptp(self.prior.surface.vertices, axis=0)))
        self._pygoicp = None
        if self.options.solver == "pygoicp":
            self._pygoicp = PyGoIcp(bundle.anatomy.liver.sample(25_000, np.random.default_rng(0))[0])

    @cached_property
    def calibration(self) -> Calibration:
        return Calibration(**self.bundle.calibration)

    def warm_up(self) -> None:
        """Compiles or loads every kernel, so that the first scan does not wait for it."""
        vertices = self.prior.surface.vertices
        front = Patch(vertices[np.argsort(-vertices @ self.bundle.anatomy.anterior)[:FIT_POINTS]])
        warm_up_go_icp(self.bundle.field)
        with front.stage("warm-up"):
            self.inference.fit(front.draws, [unfitted(np.eye(4))], None)

    def unusable(self, patch: Patch) -> str:
        return unusable_scan(patch.draws[0], self._size_mm)

    def draws(self, patch: Patch) -> list[np.ndarray]:
        """Less any points that are too far away to be of the same liver."""
        middle = np.median(patch.draws[0], axis=0)
        return [draw[np.linalg.norm(draw - middle, axis=1) < self._size_mm] for draw in patch.draws]

    def seed(self, completion: Completion | None) -> np.ndarray | None:
        """The network's own `T_preop_scan`, from its correspondences."""
        if completion is None or len(completion.points) < SEEDED_POINTS:
            return None
        return fit_rigid(completion.points, completion.preop_points)

    def go_icp(self, draw: np.ndarray, completion: Completion | None, seed: np.ndarray | None) -> GoIcpResult | None:
        method, deadline_s = self.options.method, self.options.deadline_s
        if method == "no-completion":
            points, seed = draw[:UNSEEDED_POINTS], None
        elif completion is None or seed is None:
            return None
        elif method == "paper":
            points, seed = completion.points[:UNSEEDED_POINTS], None
        else:
            points = completion.points[:SEEDED_POINTS]
        if self._pygoicp is not None:
            return self._pygoicp.register(points, seed, deadline_s=deadline_s)
        budget = SEEDED_BUDGET if method == "best" else None
        return go_icp(points, self.bundle.field, seed, budget=budget, deadline_s=deadline_s)

    def guesses(self, draw: np.ndarray, seed: np.ndarray | None, search: GoIcpResult | None) -> list[Guess]:
        """What the network and Go-ICP propose, and then every rival."""
        proposals = [T for T in (seed, search.T_preop_scan if search else None) if T is not None]
        return [unfitted(T) for T in proposals] + self.inference.rival_guesses(draw)

    def judge(self, patch: Patch, finding: Finding, targets: np.ndarray | None) -> Registration:
        evidence, search = finding.evidence, finding.search
        limits = limits_for(evidence, self.calibration)
        estimate, T_unchecked = finding.estimate.scaled(limits.bound_scale), None
        if self.options.method != "best":
            # The published methods end with Go-ICP's pose. The fit to the measured points only judges it.
            if search is None:
                return Registration("the network gave no completion for this scan", seconds=patch.seconds)
            T_unchecked = invert(search.T_preop_scan)
            estimate = estimate.made_rigid(T_unchecked)
        targets = self.bundle.anatomy.landmarks.points if targets is None else targets
        bounds_mm = estimate.error_bound_mm(self.prior.probes), estimate.error_bound_mm(targets)
        reason = refusal(evidence, limits, *bounds_mm, self.options.max_error_bound_mm)
        return Registration(reason, None if reason else estimate, T_unchecked, patch.seconds, search, evidence)
