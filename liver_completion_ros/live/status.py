"""What the live core says about itself."""

from dataclasses import dataclass
from enum import Enum

from liver_completion_ros.registration.verdict import Reason


class State(str, Enum):
    SEARCHING = "searching"
    TRACKING = "tracking"
    LOST = "lost"

    __str__ = str.__str__


@dataclass(frozen=True)
class Status:
    state: State
    reason: str
    stamp_ns: int  # of the newest cloud; 0 before the first
    frozen: bool
    figures: dict[str, float]  # of the newest pose; with none, only how much has been seen
    code: Reason
