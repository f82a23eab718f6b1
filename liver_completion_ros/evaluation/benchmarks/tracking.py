"""How fast and how closely the live core follows a simulated, breathing liver, in one process and without ROS."""

from time import perf_counter

import numpy as np

from liver_completion_ros.geometry.transforms import apply, invert
from liver_completion_ros.live.frames import Frame, crop_frame
from liver_completion_ros.live.player import Player
from liver_completion_ros.live.settings import CropSettings, LiveSettings
from liver_completion_ros.live.warm_up import warm_up
from liver_completion_ros.patient.bundle import Bundle
from liver_completion_ros.pipeline import Pipeline
from liver_completion_ros.registration.registrar import RegistrationOptions
from liver_completion_ros.simulation.theatre import Theatre

BREATHING_MM = 10.0
STILL_S, ABSENT_S, BACK_S = 3.0, 1.0, 2.0
RETURNS_AT_MM = (50.0, -30.0, 0.0)  # too far for a warm start, so that recovery needs a global search


def benchmark_tracking(
    bundle: Bundle,
    width: int = 640,
    height: int = 480,
    points: int | None = None,
    rate_hz: float = 30.0,
    seconds: float = 4.0,
    device: str = "auto",
) -> dict[str, float]:
    """The liver lies still, breathes for `seconds`, leaves, and returns elsewhere. `points` gives segmented clouds.

    Errors are means over points inside the liver. The following error leaves out the registration's own error, as
    it stood while the liver lay still. Recovery counts the frames that were missed and the search's own time.
    """
    warm_up()
    theatre, probes = Theatre(bundle.anatomy, width, height, distance_mm=300.0), bundle.field.interior(200)
    player = Player(Pipeline(bundle, RegistrationOptions(), device), LiveSettings())
    durations = {"still": STILL_S, "breathing": seconds, "absent": ABSENT_S, "back": BACK_S}
    script = [(phase, k / rate_hz) for phase, duration in durations.items() for k in range(round(duration * rate_hz))]
    found: dict[str, list[np.ndarray]] = {phase: [] for phase in durations}  # the probes, less the true motion
    timings_ms, recovery_s = [], np.nan

    for index, (phase, time_s) in enumerate(script):
        shift_mm = RETURNS_AT_MM if phase == "back" else (0.0, 0.0, 0.0)
        shot = theatre.frame(time_s, BREATHING_MM * (phase == "breathing"), shift_mm, liver=phase != "absent")
        xyz_m, now_s = shot.xyz_m if points is None else shot.segmented(points), index / rate_hz
        started = perf_counter()
        crop = crop_frame(xyz_m, CropSettings())
        cropped = perf_counter()
        frame = Frame(round(now_s * 1e9), crop.points, crop.viewpoint)
        pose = player.follower.step(frame, now_s)
        stepped = perf_counter()
        if pose is not None:
            timings_ms.append((1e3 * (cropped - started), 1e3 * (stepped - cropped)))
        pose = player.search(frame, now_s) or pose
        if pose is not None:
            if phase == "back" and not found[phase]:
                recovery_s = time_s + perf_counter() - started
            found[phase].append(apply(invert(shot.T_camera_preop) @ pose.T_scan_preop, probes))

    missing = [np.full_like(probes, np.nan)]
    still, breathing = (np.array(found[phase] or missing) for phase in ("still", "breathing"))
    crop_ms, step_ms = np.array(timings_ms or [(np.nan, np.nan)]).T
    return {
        "crop_ms": float(np.median(crop_ms)),
        "step_ms": float(np.median(step_ms)),
        "step_p95_ms": float(np.quantile(step_ms, 0.95)),
        "posed_share": (len(found["still"]) + len(found["breathing"]))
        / sum(p in ("still", "breathing") for p, _ in script),
        "following_error_mm": float(np.linalg.norm(breathing - still.mean(axis=0), axis=-1).mean()),
        "jitter_mm": float(np.sqrt(still.var(axis=0).sum(axis=-1).mean())),
        "poses_without_liver": len(found["absent"]),
        "recovery_s": recovery_s,
    }
