"""A trial is one scan in a random pose, with the truth that it is scored against. A row is a kind of trial."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.transforms import apply, fit_rigid, random_rigid
from liver_completion_ros.patient.probe import Probe
from liver_completion_ros.simulation.streams import Moment


@dataclass(frozen=True, eq=False)
class Truth:
    targets_preop: np.ndarray
    targets: np.ndarray  # where they are in the scan's frame
    surface: Surface | None = None  # the whole deformed liver, in the scan's frame

    def turned(self, directions_preop: np.ndarray) -> np.ndarray:
        """Where a direction of the CT, or each column of a matrix of them, points now."""
        return fit_rigid(self.targets_preop, self.targets)[:3, :3] @ directions_preop


@dataclass(frozen=True, eq=False)
class Trial:
    points: np.ndarray
    viewpoint: np.ndarray | None
    visible_share: float
    truth: Truth | None  # None: this is no liver
    stream: Callable[[], Iterator[tuple[Moment, Truth | None]]] | None = None  # if it is the first frame of one
    probe: Probe | None = None

    @classmethod
    def of_stream(
        cls, stream: Callable[[], Iterator[Moment]], targets_preop: np.ndarray, targets: np.ndarray | None = None
    ) -> "Trial":
        """The stream moves the `targets`, which are the pre-operative ones unless it shows a measured liver."""
        shown = targets_preop if targets is None else targets

        def with_truths() -> Iterator[tuple[Moment, Truth | None]]:
            return ((each, each.move and Truth(targets_preop, each.move(shown))) for each in stream())

        first, truth = next(with_truths())
        points = 1000.0 * first.xyz_m[np.isfinite(first.xyz_m).all(axis=-1)]
        points = points if first.T_fixed_camera is None else apply(first.T_fixed_camera, points)
        return cls(points, None, 0.0, truth, with_truths)

    def in_random_pose(self, rng: np.random.Generator) -> "Trial":
        if self.stream is not None:
            return self
        T, truth = random_rigid(rng), self.truth
        if truth is not None:
            truth = Truth(truth.targets_preop, apply(T, truth.targets), truth.surface and truth.surface.transformed(T))
        probe = self.probe and replace(self.probe, points=apply(T, self.probe.points))
        viewpoint = None if self.viewpoint is None else apply(T, self.viewpoint)
        return replace(self, points=apply(T, self.points), viewpoint=viewpoint, truth=truth, probe=probe)


@dataclass(frozen=True)
class Row:
    name: str  # never made from a file's name, which may be a patient's
    description: str
    draw: Callable[[int, np.random.Generator], Trial]  # trial number n, before its random pose
    cases: int
    is_segmented: bool = True
