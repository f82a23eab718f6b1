"""How much `prepare` simulates, trains and checks."""

from dataclasses import dataclass

from liver_completion_ros.completion.settings import DESIGNS, NetworkSettings, TrainingSettings
from liver_completion_ros.simulation.deformations import PAPER_LOADS, SURGERY_LOADS
from liver_completion_ros.simulation.sampling import VIEWS


@dataclass(frozen=True)
class Preset:
    network: NetworkSettings
    training: TrainingSettings
    field_spacing_mm: float = 2.5
    elements: int = 400
    loads: tuple[str, ...] = SURGERY_LOADS
    least_deformation_mm: float = 1.5  # what a deformation must leave after its best rigid fit
    views: tuple[str, ...] = VIEWS  # the kinds, which take turns
    deformations: int = 288  # for training and for the modes
    views_each: int = 24  # Views are of the liver at rest, and training pairs each with any deformation.
    modes: int = 80
    held_out: int = 180  # deformations, one scan each: for the bounds, and for the report
    negatives: int = 120  # scans of what is not this bare liver, for the threshold
    streams: int = 16  # for the bounds while tracking


PRESETS = {
    "cpu": Preset(*DESIGNS["cpu"]),
    # The paper's 4,969 deformations, split 8:1:1; the last tenth is `evaluate`'s.
    "paper": Preset(
        *DESIGNS["paper"],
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
        *DESIGNS["smoke"],
        field_spacing_mm=4.0,
        elements=100,
        least_deformation_mm=1.0,
        deformations=72,
        views_each=16,
        modes=40,
        held_out=48,
        negatives=18,
        streams=2,
    ),
}
