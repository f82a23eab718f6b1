"""Seeded sets of simulated deformations."""

from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np
from threadpoolctl import threadpool_limits

from liver_completion_ros.errors import InputError
from liver_completion_ros.geometry.warp import Warp
from liver_completion_ros.simulation.body import Body
from liver_completion_ros.simulation.loads import LOADS
from liver_completion_ros.simulation.solver import solve

Split = Literal["train", "validation", "test"]

PAPER_LOADS = ("paper",)
HARDER_LOADS = ("indentation", "lifted lobe", "gravity")
SURGERY_LOADS = ("paper", "indentation", "paper", "lifted lobe", "paper", "gravity")

_MOST_DISPLACEMENT_MM = 100.0
LEAST_VOLUME_RATIO = 0.1
_MOST_TRIES = 200


def random_stream(seed: int, split: Split, *place: int) -> np.random.Generator:
    """The split is a part of every seed, so no two splits ever share a draw."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(get_args(Split).index(split), *place)))


def deform(body: Body, loads: Sequence[str], seed: int, split: Split, index: int, least_mm: float = 0.0) -> Warp:
    """Deformation number `index` of a split, less its best rigid fit. The kinds of load take turns.

    Forces that in linear theory would swing the liver farther than a random 70 to 120 mm are weakened to that.
    A load is drawn again if its solve does not settle, moves tissue by over 100 mm, crushes some to under a tenth
    of its volume, or leaves a mean of under `least_mm` after the best rigid fit.
    """
    rng = random_stream(seed, split, index)
    with threadpool_limits(1, "blas"):  # the matrices are too small to share out
        for _ in range(_MOST_TRIES):
            displacements = solve(body.elements, LOADS[loads[index % len(loads)]](body, rng), rng.uniform(70, 120))
            if displacements is None:
                continue
            warp = body.warp(displacements)
            if (
                np.linalg.norm(body.surface_from_nodes @ displacements, axis=1).max() <= _MOST_DISPLACEMENT_MM
                and warp.volume_ratios(body.interior).min() >= LEAST_VOLUME_RATIO
                and body.mean_displacement_mm(warp) >= least_mm
            ):
                return warp
    raise InputError(f"no load out of {_MOST_TRIES} gave a usable deformation: is the model a whole, solid liver?")
