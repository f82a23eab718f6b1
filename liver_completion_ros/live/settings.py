"""The live core's settings. Each is declared once, here; the nodes' ROS parameters come from these fields."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np

from liver_completion_ros.errors import InputError
from liver_completion_ros.patient.probe import ProbeAccuracy


def setting(default: Any, description: str, limits: tuple[float, float] | None = None, choices: tuple = ()) -> Any:
    """A dataclass field. Numbers, and each number of a vector, must lie within `limits`."""
    return field(default=default, metadata={"description": description, "range": limits, "choices": choices})


@dataclass(frozen=True)
class Checked:
    def __post_init__(self) -> None:
        for declared in fields(self):
            value, limits, choices = getattr(self, declared.name), *map(declared.metadata.get, ("range", "choices"))
            if choices and value not in choices:
                raise InputError(f"{declared.name} must be one of {', '.join(choices)}, not {value!r}")
            if np.size(value) != (size := len(declared.default) if isinstance(declared.default, tuple) else 1):
                raise InputError(f"{declared.name} takes {size} number(s), not {value}")
            if limits and not all(limits[0] <= number <= limits[1] for number in np.ravel(value)):
                raise InputError(f"{declared.name} must lie between {limits[0]:g} and {limits[1]:g}, not {value}")


@dataclass(frozen=True)
class CropSettings(Checked):
    min_range_m: float = setting(0.02, "Points nearer to the camera than this are dropped.", (0.0, 10.0))
    max_range_m: float = setting(1.5, "Points farther from the camera than this are dropped.", (0.01, 10.0))
    box_min_m: tuple[float, ...] = setting(
        (-100.0, -100.0, -100.0), "The crop box's low corner, in the fixed frame or else the cloud's.", (-100.0, 100.0)
    )
    box_max_m: tuple[float, ...] = setting((100.0, 100.0, 100.0), "The crop box's high corner.", (-100.0, 100.0))
    viewpoint_m: tuple[float, ...] = setting(
        (0.0, 0.0, 0.0), "The camera's position in the cloud's frame.", (-100.0, 100.0)
    )
    max_points: int = setting(16000, "The patch is thinned to at most this many points.", (300, 200000))
    outlier_neighbours: int = setting(
        3, "A point with fewer close neighbours is dropped; 0 keeps every point.", (0, 10)
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_range_m >= self.max_range_m:
            raise InputError("min_range_m must be less than max_range_m")
        if np.any(np.greater_equal(self.box_min_m, self.box_max_m)):
            raise InputError("box_min_m must be less than box_max_m on every axis")


@dataclass(frozen=True)
class FrameSetup(Checked):
    fixed_frame: str = setting("", "Move each cloud into this tf frame, at its stamp. For a camera that moves.")


@dataclass(frozen=True)
class IntakeSettings(Checked):
    max_wait_s: float = setting(0.5, "How long a message may wait for its mask, camera_info or tf.", (0.0, 5.0))
    mask_max_age_s: float = setting(0.2, "How far a mask's stamp may be from its cloud's.", (0.0, 5.0))


@dataclass(frozen=True)
class ProposalSettings(Checked):
    completion_period_s: float = setting(0.5, "The least time between the starts of two completions.", (0.0, 10.0))


@dataclass(frozen=True)
class TrackingSettings(Checked):
    cloud_timeout_s: float = setting(
        0.5, "Tracking is lost after this long without a cloud. A slow stream gets 2.5 of its intervals.", (0.05, 10.0)
    )
    check_period_s: float = setting(2.0, "How often a tracked pose is checked against a global search.", (0.1, 60.0))
    min_visible_share: float = setting(
        0.3, "Tracking is lost when less than this share of the known surface in view is not hidden.", (0.05, 1.0)
    )
    max_see_through_share: float = setting(
        0.05, "Tracking is lost when the camera sees through this share of the registered surface.", (0.01, 0.5)
    )
    max_misfit_mm: float = setting(
        2.0, "Tracking is lost when the surface departs this far, beyond noise, from its fitted shape.", (0.5, 10.0)
    )


@dataclass(frozen=True)
class ProbeSettings(Checked):
    probe_landmark_mm: float = setting(ProbeAccuracy().landmark_mm, "The accuracy of a measured landmark.", (0.1, 50.0))
    probe_structure_mm: float = setting(
        ProbeAccuracy().structure_mm, "The accuracy of a point on a structure.", (0.1, 50.0)
    )
    probe_liver_mm: float = setting(ProbeAccuracy().liver_mm, "The accuracy of a point on the liver.", (0.1, 50.0))

    @property
    def accuracy(self) -> ProbeAccuracy:
        return ProbeAccuracy(self.probe_landmark_mm, self.probe_structure_mm, self.probe_liver_mm)


class LiveSettings(NamedTuple):
    """The settings of both nodes, for running their work in one process."""

    crop: CropSettings = CropSettings()
    proposal: ProposalSettings = ProposalSettings()
    tracking: TrackingSettings = TrackingSettings()
    intake: IntakeSettings = IntakeSettings()
    frame: FrameSetup = FrameSetup()
    probe: ProbeSettings = ProbeSettings()

    def by_name(self) -> dict[str, Any]:
        return {name: value for group in self for name, value in asdict(group).items()}


def parse_settings(assignments: list[str]) -> LiveSettings:
    """Settings from `name=value` or ROS's `name:=value`; a vector is `x,y,z`, with or without brackets."""
    values = LiveSettings().by_name()
    for assignment in assignments:
        name, _, text = (part.strip(" :") for part in assignment.partition("="))
        if name not in values:
            raise InputError(f"there is no setting {name!r}; there are: {', '.join(values)}")
        kind = type(values[name])
        try:
            values[name] = tuple(map(float, text.strip("[]()").split(","))) if kind is tuple else kind(text)
        except ValueError:
            raise InputError(f"{name} takes a value like {values[name]}, not {text!r}") from None

    def filled(group: Any) -> Any:
        return type(group)(**{declared.name: values[declared.name] for declared in fields(group)})

    return LiveSettings(*map(filled, LiveSettings()))
