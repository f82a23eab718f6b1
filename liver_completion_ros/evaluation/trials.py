"""A trial is one scan in a random pose, with the truth that it is scored against. A row is a kind of trial."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.transforms import apply, fit_rigid, random_rigid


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
    # If it is the first frame of a stream: each frame with its stamp in ns, and whether it is scored.
    stream: Callable[[], Iterator[tuple[int, "Trial", bool]]] | None = None

    def in_random_pose(self, rng: np.random.Generator) -> "Trial":
        if self.stream is not None:
            return self
        T, truth = random_rigid(rng), self.truth
        if truth is not None:
            truth = Truth(truth.targets_preop, apply(T, truth.targets), truth.surface and truth.surface.transformed(T))
        viewpoint = None if self.viewpoint is None else apply(T, self.viewpoint)
        return replace(self, points=apply(T, self.points), viewpoint=viewpoint, truth=truth)


@dataclass(frozen=True)
class Row:
    name: str  # never made from a file's name, which may be a patient's
    description: str
    draw: Callable[[int, np.random.Generator], Trial]  # trial number n, before its random pose
    cases: int
    is_segmented: bool = True
