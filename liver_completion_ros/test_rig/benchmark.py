"""Rate, latency, accuracy and memory through both nodes, on a simulated liver that breathes.

The simulated camera and the listener run on the same cores as the nodes.
"""

import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
from visualization_msgs.msg import Marker, MarkerArray

from liver_completion_ros.geometry.transforms import apply, invert, rigid
from liver_completion_ros.messages.cdr import Header
from liver_completion_ros.messages.clouds import cloud_bytes
from liver_completion_ros.patient.bundle import load_bundle
from liver_completion_ros.registration.calibration import FAR_OFF_MM
from liver_completion_ros.simulation.scenes import BREATH_S, Shot, SyntheticScene
from liver_completion_ros.test_rig.camera import CAMERA_FRAME, Camera, Cloud
from liver_completion_ros.test_rig.rig import Rig, SeenPose

BREATHING_MM = 10.0
# The liver returns a quarter turn away, so that recovery needs a global search.
_T_TURNED = rigid(np.array([[0.0, -1, 0], [1, 0, 0], [0, 0, 1]]), np.zeros(3))


@dataclass(frozen=True)
class Stream:
    width: int
    height: int
    rate_hz: float
    points: int | None = None  # of the liver alone, in place of the whole frame

    def __str__(self) -> str:
        size = f"{self.width}x{self.height}" if self.points is None else f"{self.points:,} points"
        return f"{size} at {self.rate_hz:g} Hz"


STREAMS = (Stream(480, 360, 20, points=15_000), Stream(640, 480, 30), Stream(1280, 720, 30))


def benchmark_nodes(bundle_path: Path, stream: Stream, seconds: float = 20.0, device: str = "auto") -> dict[str, float]:
    """The liver lies still, breathes for `seconds`, leaves, and returns turned. No one subscribes to the markers.

    The following error leaves out the registration's own error, as it stood while the liver lay still.
    """
    with Rig() as rig:
        trial = _Trial(rig, bundle_path, stream, device)
        starting, still = trial.play(trial.still, 5), trial.play(trial.still, 5)
        breathing = trial.play(trial.breathing, seconds)
        absent, back = trial.play(trial.absent, 2), trial.play(trial.back, 5)
        time.sleep(0.5)

        latencies_ms = trial.latencies_ms(breathing)
        still_mm, breathing_mm = trial.errors_mm(still), trial.errors_mm(breathing)
        return {
            "start_s": trial.start_s,
            "first_pose_s": trial.wait_for_pose_s(starting),
            "sent_hz": len(breathing) / seconds,
            "posed_share": len(trial.posed(breathing)) / len(breathing),
            "latency_ms": float(np.median(latencies_ms)),
            "latency_p95_ms": float(np.quantile(latencies_ms, 0.95)),
            "tre_mm": float(np.linalg.norm(breathing_mm, axis=-1).mean()),
            "following_error_mm": float(np.linalg.norm(breathing_mm - still_mm.mean(axis=0), axis=-1).mean()),
            "jitter_mm": float(np.sqrt(still_mm.var(axis=0).sum(axis=-1).mean())),
            "poses_without_liver": len(trial.posed(absent)),
            "recovery_s": trial.wait_for_pose_s(back),
            "memory_mb": trial.memory_mb(),
        }


def soak(bundle_path: Path, minutes: float = 30.0, device: str = "auto") -> dict[str, float]:
    """Half-minute rounds of breathing, bad messages, a dropout, and the liver leaving and returning, markers and all.

    The first fifth of the rounds is warm-up.
    """
    with Rig() as rig:
        trial = _Trial(rig, bundle_path, STREAMS[0], device)
        rig.record(Marker, "/liver/mesh", keep=1)
        rig.record(MarkerArray, "/liver/anatomy", keep=1)
        with_liver, without_liver, memory_mb, recoveries_s = [], [], [], []
        for _ in range(max(1, round(2 * minutes))):
            with_liver += trial.play(trial.breathing, 4 * BREATH_S)
            without_liver += trial.play(_bad_views(), 1)
            with_liver += trial.play(trial.breathing, BREATH_S)
            time.sleep(2)
            without_liver += trial.play(trial.absent, 2)
            back = trial.play(trial.back, 4)
            with_liver += back
            without_liver += trial.play(trial.absent, 1)
            recoveries_s.append(trial.wait_for_pose_s(back))
            if trial.crashes():
                break
            memory_mb.append(trial.memory_mb())

        tres_mm = np.linalg.norm(trial.errors_mm(with_liver), axis=-1).mean(axis=-1)
        warm_mb = memory_mb[len(memory_mb) // 5 :] or [np.nan]
        return {
            "minutes": len(recoveries_s) / 2,
            "crashes": trial.crashes(),
            "poses": len(trial.posed(with_liver)),
            "wrong_poses": int((tres_mm > FAR_OFF_MM).sum()) + len(trial.posed(without_liver)),
            "worst_tre_mm": float(tres_mm.max()),
            "worst_recovery_s": float(np.max(recoveries_s)),
            "memory_mb": max(warm_mb),
            "memory_growth_percent": 100 * (max(warm_mb) / warm_mb[0] - 1),
        }


class _Trial:
    """Both nodes, the clips that are played to them, and their poses against the truth. NaN stands for no pose."""

    def __init__(self, rig: Rig, bundle_path: Path, stream: Stream, device: str) -> None:
        bundle = load_bundle(bundle_path)
        self._rig, self._rate_hz, self._probes = rig, stream.rate_hz, bundle.field.interior(50)
        scene = SyntheticScene(bundle.anatomy, stream.width, stream.height, distance_mm=300.0)
        half = round(BREATH_S * stream.rate_hz / 2)
        breathing_in = [Cloud.of(scene.frame(k / stream.rate_hz, BREATHING_MM), stream.points) for k in range(half + 1)]
        self.breathing = breathing_in + breathing_in[-2:0:-1]
        self.still = [Cloud.of(scene.frame(), stream.points) for _ in range(10)]
        self.back = [Cloud.of(_turned(scene.frame()), stream.points) for _ in range(2)]
        self.absent = [Cloud.of(scene.frame(liver=False))]
        started_s = time.monotonic()
        self._processes = rig.start_both(bundle_path, device=device, allow_unvalidated=True).values()
        self._camera = Camera(rig).connected()
        self.start_s = time.monotonic() - started_s  # until both are active and take clouds

    def play(self, views: list[Cloud], seconds: float) -> list[int]:
        return self._camera.play(views, self._rate_hz, seconds)

    def posed(self, stamps: list[int]) -> list[SeenPose]:
        wanted = set(stamps)
        return [pose for pose in self._rig.poses() if pose.header.stamp_ns in wanted]

    def latencies_ms(self, stamps: list[int]) -> list[float]:
        sent = self._camera.sent
        return [1e3 * (pose.at_s - sent[pose.header.stamp_ns].at_s) for pose in self.posed(stamps)] or [np.nan]

    def errors_mm(self, stamps: list[int]) -> np.ndarray:
        """(poses, probes, 3)"""
        errors = [
            apply(invert(truth) @ pose.T_scan_preop, self._probes) - self._probes
            for pose in self.posed(stamps)
            if (truth := self._camera.sent[pose.header.stamp_ns].T_camera_preop) is not None
        ]
        return np.array(errors or [np.full_like(self._probes, np.nan)])

    def wait_for_pose_s(self, stamps: list[int]) -> float:
        return min((pose.at_s for pose in self.posed(stamps)), default=np.nan) - self._camera.sent[stamps[0]].at_s

    def crashes(self) -> int:
        return sum(process.poll() is not None for process in self._processes)

    def memory_mb(self) -> float:
        return sum(psutil.Process(process.pid).memory_info().rss for process in self._processes) / 1e6


def _turned(shot: Shot) -> Shot:
    return Shot(apply(_T_TURNED, shot.xyz_m), shot.liver_mask, _T_TURNED @ shot.T_camera_preop)


def _bad_views() -> list[Cloud]:
    header, noise = Header(0, CAMERA_FRAME), np.random.default_rng(0).uniform(0.2, 0.6, (5000, 3))
    clouds = [np.empty((0, 3)), np.full((5000, 3), np.nan), np.zeros((5000, 3)), noise, 1000 * noise]
    messages = [cloud_bytes(header, cloud) for cloud in clouds]
    messages += [cloud_bytes(Header(0, ""), noise), messages[-1].replace(b"x\0", b"u\0", 1), messages[-1][:1000]]
    return [Cloud(data, None) for data in messages]
