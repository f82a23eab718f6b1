"""How much `prepare` simulates, trains and checks."""

from dataclasses import dataclass, replace

from liver_completion_ros.completion.settings import NetworkSettings, TrainingSettings
from liver_completion_ros.simulation.deformations import PAPER_LOADS, SURGERY_LOADS


@dataclass(frozen=True)
class Preset:
    network: NetworkSettings
    training: TrainingSettings
    field_spacing_mm: float = 2.5
    elements: int = 400
    loads: tuple[str, ...] = SURGERY_LOADS
    least_deformation_mm: float = 1.5  # what a deformation must leave after its best rigid fit
    views: tuple[str, ...] = ("paper", "camera")  # the kinds, which take turns
    deformations: int = 640  # for training and for the modes
    views_each: int = 32
    modes: int = 80
    held_out: int = 240  # deformations, one scan each: half for the bounds, half for the report
    negatives: int = 144  # scans of what is not this bare liver, for the threshold
    streams: int = 24  # for the bounds while tracking


_SMALL = NetworkSettings(points=96, neighbours=7, edge_width=8, encoder_width=8, encoder_blocks=1, latent=8)
_SMALL = replace(_SMALL, decoder_width=64, decoder_blocks=2, matcher_width=96, corrections=2)
_TINY = NetworkSettings(points=48, neighbours=6, edge_width=4, encoder_width=4, encoder_blocks=1, latent=4)
_TINY = replace(_TINY, decoder_width=32, decoder_blocks=1, matcher_width=32, corrections=1)
_QUICK = TrainingSettings(
    steps=5000, batch=32, queries=64, learning_rate=3e-3, muon_rate=6e-3, anneal=True, position_weight=0.05
)
PRESETS = {
    "cpu": Preset(_SMALL, _QUICK),
    # The paper's 4,969 deformations, split 8:1:1; the last tenth is `evaluate`'s.
    "paper": Preset(
        NetworkSettings(),
        TrainingSettings(),
        field_spacing_mm=2.0,
        elements=1000,
        loads=PAPER_LOADS,
        least_deformation_mm=0.0,
        views=("noiseless",),
        deformations=3975,
        views_each=64,
        held_out=497,
        negatives=300,
        streams=60,
    ),
    "smoke": Preset(
        _TINY,
        replace(_QUICK, steps=400, batch=16, queries=32, learning_rate=5e-3, muon_rate=1e-2),
        field_spacing_mm=4.0,
        elements=100,
        least_deformation_mm=1.0,
        deformations=72,
        views_each=8,
        modes=40,
        held_out=48,
        negatives=18,
        streams=2,
    ),
}
