"""The nodes' own settings. With those in live/settings.py, they are all the ROS parameters."""

from dataclasses import dataclass

from liver_completion_ros.errors import InputError
from liver_completion_ros.live.settings import Checked, FrameSetup, setting
from liver_completion_ros.messages.poses import LIVER_FRAME
from liver_completion_ros.registration.settings import METHODS, SOLVERS, RegistrationOptions


@dataclass(frozen=True)
class Setup(Checked):
    """What a node reads when it is configured. Changing it takes a clean-up."""

    patient: str = setting("", "The path of the patient's bundle. Required.")
    allow_unvalidated: bool = setting(False, "Use a bundle that failed its own validation. Never for a patient.")
    autostart: bool = setting(True, "Configure and activate at start, without a lifecycle manager.")


@dataclass(frozen=True)
class CompletionSetup(Setup, FrameSetup):
    device: str = setting("auto", "Where the network runs.", choices=("auto", "cpu", "cuda"))
    use_mask: bool = setting(False, "Keep only the pixels that are not zero in the image on `mask`.")


@dataclass(frozen=True)
class RegistrationSetup(Setup):
    method: str = setting("best", "How to register.", choices=METHODS)
    solver: str = setting("builtin", "Which Go-ICP to use.", choices=SOLVERS)
    liver_frame: str = setting(LIVER_FRAME, "The tf frame of the pre-operative liver. Each instance needs its own.")
    targets: str = setting("", "A point list in the CT's frame, to publish in place of the bundle's landmarks.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.liver_frame or self.liver_frame.startswith("/"):
            raise InputError(f"liver_frame must be a name with no leading slash, not {self.liver_frame!r}")


@dataclass(frozen=True)
class IgtlSetup(Setup):
    host: str = setting("127.0.0.1", "The address to listen on. Whoever can reach it gets the patient's anatomy.")
    port: int = setting(18944, "The TCP port to listen on.", (1, 65535))
    liver_frame: str = setting(LIVER_FRAME, "The name of the TRANSFORM.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.host.strip():
            raise InputError("host is empty: give the address to listen on, such as 127.0.0.1")


@dataclass(frozen=True)
class CompletionSettings(Checked):
    mesh_period_s: float = setting(2.0, "The least time between two meshes on `liver/mesh`.", (0.0, 60.0))


@dataclass(frozen=True)
class RegistrationSettings(Checked):
    max_error_bound_mm: float = setting(
        RegistrationOptions.max_error_bound_mm, "A pose with a larger error bound is refused.", (0.1, 200.0)
    )
    deadline_s: float = setting(2.0, "How long Go-ICP may go on looking for a better pose.", (0.01, 60.0))
