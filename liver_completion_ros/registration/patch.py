"""Measured points on their way through the pipeline."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from liver_completion_ros.geometry.clouds import condense
from liver_completion_ros.registration.inference import FIT_POINTS
from liver_completion_ros.registration.threads import in_parallel, one_blas_thread


@dataclass(frozen=True, eq=False)
class Patch:
    points: np.ndarray  # mm
    viewpoint: np.ndarray | None = None
    seconds: dict[str, float] = field(default_factory=dict)  # for each stage; a frame shares them with its crops

    def cropped_to(self, points: np.ndarray) -> "Patch":
        return replace(self, points=points)

    @cached_property
    def draws(self) -> list[np.ndarray]:
        """The points condensed: once, and if they are dense three more times, to other points."""
        with self.stage("condense"):
            rng, count = np.random.default_rng(0), len(self.points)
            shuffled = [self.points[rng.permutation(count)] for _ in range(3 if count >= 3 * FIT_POINTS else 0)]
            return in_parallel(partial(condense, count=FIT_POINTS), [self.points, *shuffled])

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Runs a stage, with the cores left to our own threads, and adds its time to `seconds`."""
        start = time.perf_counter()
        with one_blas_thread():
            yield
        self.seconds[name] = self.seconds.get(name, 0.0) + time.perf_counter() - start
