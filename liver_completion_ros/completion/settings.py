"""The network's sizes and its training schedule. The defaults are the published ones."""

from dataclasses import dataclass, replace
from typing import NamedTuple


@dataclass(frozen=True)
class NetworkSettings:
    points: int = 300
    neighbours: int = 20
    edge_width: int = 128
    encoder_width: int = 342
    encoder_blocks: int = 5
    latent: int = 171
    decoder_width: int = 128
    decoder_blocks: int = 5
    matcher_width: int = 0  # 0: no matcher
    corrections: int = 0
    headings: int = 2  # that the matcher tries a patch in, with either side up; an even number
    encoded_points: int = 300  # The encoder reads the first so many.


@dataclass(frozen=True)
class TrainingSettings:
    steps: int = 300_188  # 604 epochs of 3,975 deformations
    batch: int = 8
    queries: int = 2048
    learning_rate: float = 1e-4
    muon_rate: float = 0.0  # for the wide matrices; 0: Adam trains them too
    augment: bool = False  # blend and scale the simulated deformations, and add dents and waves
    anneal: bool = False  # warm up, clip the gradient, and bring the rates down to zero
    position_weight: float = 0.0  # per mm, of the loss on pre-operative positions, beside the occupancy's


class Design(NamedTuple):
    network: NetworkSettings
    training: TrainingSettings


_SMALL = NetworkSettings(points=64, neighbours=7, edge_width=8, encoder_width=8, encoder_blocks=1, latent=8)
_SMALL = replace(_SMALL, decoder_width=64, decoder_blocks=2, matcher_width=64, corrections=3)
_SMALL = replace(_SMALL, headings=12, encoded_points=24)
_TINY = replace(_SMALL, points=48, neighbours=6, edge_width=4, encoder_width=4, latent=4)
_TINY = replace(_TINY, decoder_width=32, decoder_blocks=1, matcher_width=32, corrections=1, headings=6)
_QUICK = TrainingSettings(
    steps=2000,
    batch=32,
    queries=32,
    learning_rate=3e-3,
    muon_rate=6e-3,
    augment=True,
    anneal=True,
    position_weight=0.05,
)
DESIGNS = {  # of each preset
    "cpu": Design(_SMALL, _QUICK),
    "paper": Design(NetworkSettings(), TrainingSettings()),
    "smoke": Design(_TINY, replace(_QUICK, steps=400, batch=16, learning_rate=5e-3, muon_rate=1e-2)),
}
