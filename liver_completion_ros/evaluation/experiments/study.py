"""What an experiment is given, how large it is, and what it gives back."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import ranksums

from liver_completion_ros.completion.settings import DESIGNS, Design, NetworkSettings
from liver_completion_ros.evaluation.trials import Row, Truth
from liver_completion_ros.patient.bundle import Bundle
from liver_completion_ros.preparation.presets import PRESETS
from liver_completion_ros.reports.tables import Table


@dataclass(frozen=True)
class Size:
    designs: dict[str, Design]  # by what follows the networks' names; all take the same number of points
    elements: int = 400
    deformations: int = 288  # to train on
    views_each: int = 24
    completions: int = 20  # test deformations, each seen from all five viewpoints
    registrations: int = 100  # test deformations, each seen from one viewpoint
    draws: int = 4  # of points, for each of a phantom's viewpoints
    variants: int | None = None  # of the ablation; all by default
    calibrations: int = 36  # held-out scans, and as many negatives, that calibrate each variant of the ablation
    ablations: int = 30  # cases in each of its three main rows
    side_rows: int = 12  # cases in each of its other rows: measured scans, and what is not this liver


_CPU, _SMOKE, _PAPER = DESIGNS["cpu"], DESIGNS["smoke"], PRESETS["paper"]
_NARROWED = Design(
    NetworkSettings(
        points=64, neighbours=7, edge_width=16, encoder_width=24, encoder_blocks=2, latent=32, decoder_width=96
    ),
    replace(_CPU.training, batch=16, queries=256, position_weight=0.0),
)

SIZES = {
    "cpu": Size({"": _NARROWED, " + matcher": _CPU}),
    "paper": Size(
        {"": DESIGNS["paper"]},
        elements=_PAPER.elements,
        deformations=_PAPER.deformations,
        views_each=_PAPER.views_each,
        completions=_PAPER.held_out,
        registrations=_PAPER.held_out,
        draws=20,
        calibrations=330,
        ablations=_PAPER.held_out,
        side_rows=200,
    ),
    "smoke": Size(
        {" + matcher": Design(_SMOKE.network, replace(_SMOKE.training, steps=10))},
        elements=100,
        deformations=6,
        views_each=2,
        completions=1,
        registrations=2,
        draws=1,
        variants=2,
        calibrations=2,
        ablations=1,
        side_rows=1,
    ),
}


@dataclass(frozen=True, eq=False)
class Study:
    bundle: Bundle
    size: Size
    seed: int = 0
    device: str = "auto"
    solver: str = "builtin"
    phantom: Truth | None = None  # with its whole deformed surface
    measured_rows: tuple[Row, ...] = ()


class Findings(NamedTuple):
    tables: list[Table]
    cases: dict[str, Any]  # every case's figures, for JSON
    figure: Any  # matplotlib's


def mean_and_spread(values: np.ndarray, spec: str = ".2f") -> str:
    """The mean and the sample's standard deviation, of the values that are known."""
    known = values[np.isfinite(values)]
    if len(known) < 2:
        return format(known[0], spec) if len(known) else "-"
    return f"{known.mean():{spec}} ± {known.std(ddof=1):{spec}}"


def rank_sum_p(a: np.ndarray, b: np.ndarray) -> float:
    """Wilcoxon's rank-sum test, two-sided. A row is one independent sample, and counts once, by its mean."""
    return float(ranksums(*(each.reshape(len(each), -1).mean(axis=1) for each in (a, b))).pvalue)
