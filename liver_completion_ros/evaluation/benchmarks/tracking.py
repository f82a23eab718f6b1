"""How fast and how closely the live core and its peers follow a simulated, breathing liver, without ROS."""

from collections.abc import Callable
from importlib.util import find_spec
from time import perf_counter
from typing import Any

import numpy as np
import open3d as o3d

from liver_completion_ros.evaluation.baselines import open3d_cloud
from liver_completion_ros.geometry import threads
from liver_completion_ros.geometry.cropping import thin
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.transforms import apply, invert, mean_distance
from liver_completion_ros.live.frames import Frame, crop_frame, warm_up
from liver_completion_ros.live.player import Player
from liver_completion_ros.live.settings import CropSettings, LiveSettings
from liver_completion_ros.pipeline import Pipeline
from liver_completion_ros.simulation.scenes import SyntheticScene

RATE_HZ, PEER_POINTS, _REACH_MM, _BREATHING_MM = 30, 3000, 5.0, 10.0
_SCRIPT_S = {"still": 3, "breathing": 4, "absent": 1, "back": 2}
_RETURNS_AT_MM = (50.0, -30.0, 0.0)  # too far for a warm start, so that recovery needs a global search
Peer = Callable[[np.ndarray, np.ndarray], np.ndarray]  # from points and a T_preop_scan to a better one


def benchmark_tracking(pipeline: Pipeline, points: int | None = None, peers: bool = False) -> list[dict[str, Any]]:
    """The liver lies still, breathes, leaves, and returns elsewhere. `points` gives segmented clouds.

    The following error leaves out each method's own error, as it stood while the liver lay still. Recovery counts the
    frames that were missed and the search's own time. The peers start from our first pose, and stop when it leaves.
    """
    warm_up()
    bundle, player = pipeline.registrar.bundle, Player(pipeline, LiveSettings())
    scene, probes = SyntheticScene(bundle.anatomy, distance_mm=300.0), bundle.field.interior(200)
    script = [(phase, k / RATE_HZ) for phase, seconds in _SCRIPT_S.items() for k in range(seconds * RATE_HZ)]
    steps: dict[str, list[tuple[str, float, np.ndarray]]] = {"ours": []}  # phase, ms, probes less the true motion
    followers: dict[str, tuple[Peer, np.ndarray]] = {}
    crops_ms, recovery_s = [], np.nan
    for index, (phase, time_s) in enumerate(script):
        shift_mm = _RETURNS_AT_MM if phase == "back" else (0.0, 0.0, 0.0)
        shot = scene.frame(time_s, _BREATHING_MM * (phase == "breathing"), shift_mm, liver=phase != "absent")
        xyz_m, T_true = shot.xyz_m if points is None else shot.segmented(points), invert(shot.T_camera_preop)
        started = perf_counter()
        crop, cropped = crop_frame(xyz_m, CropSettings()), perf_counter()
        frame = Frame(round(1e9 * index / RATE_HZ), crop.points, crop.viewpoint)
        pose, step_ms = player.follower.step(frame, index / RATE_HZ), 1e3 * (perf_counter() - cropped)
        crops_ms.append(1e3 * (cropped - started))
        if not (pose := player.search(frame, index / RATE_HZ) or pose):
            continue
        if phase == "back" and np.isnan(recovery_s):
            recovery_s = time_s + perf_counter() - started
        steps["ours"].append((phase, step_ms, apply(T_true, pose.estimate.move(probes))))
        if peers and not followers:
            followers = {name: (make(pose.estimate.shape), invert(pose.T_scan_preop)) for name, make in PEERS.items()}
        for name, (peer, T) in followers.items() if phase in ("still", "breathing") else ():
            started = perf_counter()
            followers[name] = peer, (T := peer(thin(frame.points, PEER_POINTS), T))
            step_ms = 1e3 * (perf_counter() - started)
            steps.setdefault(name, []).append((phase, step_ms, apply(T_true @ invert(T), probes)))

    rows = []
    for name, each in steps.items():
        still, breathing, absent = (np.array([p for at, _, p in each if at == phase]) for phase in list(_SCRIPT_S)[:3])
        row = {"method": name, "posed_share": (len(still) + len(breathing)) / script.index(("absent", 0))}
        if len(still) and len(breathing):
            row["step_ms"], row["step_p95_ms"] = np.quantile([ms for _, ms, _ in each], [0.5, 0.95]).tolist()
            row["following_error_mm"] = mean_distance(breathing, still.mean(axis=0))
            row["jitter_mm"] = float(np.sqrt(still.var(axis=0).sum(axis=-1).mean()))
        ours = {"crop_ms": float(np.median(crops_ms)), "poses_without_liver": len(absent), "recovery_s": recovery_s}
        rows.append(row | ours if name == "ours" else row)
    return rows


def _open3d(shape: Surface) -> Peer:
    """Open3D builds its tree anew at each call; it offers no way to keep one."""
    icp, target = o3d.pipelines.registration, open3d_cloud(shape.vertices, shape.vertex_normals)
    how = icp.TransformationEstimationPointToPlane(), icp.ICPConvergenceCriteria(1e-3, 1e-3, 20)
    return lambda points, T: icp.registration_icp(open3d_cloud(points), target, _REACH_MM, T, *how).transformation


def _small_gicp(shape: Surface) -> Peer:
    from small_gicp import KdTree, PointCloud, align, estimate_normals

    tree = KdTree(target := PointCloud(shape.vertices))
    estimate_normals(target, tree)
    # Its default of 1e-3 for settling is meant for metres.
    options = {"max_correspondence_distance": _REACH_MM, "num_threads": threads.THREADS, "translation_epsilon": 1.0}
    return lambda points, T: align(target, PointCloud(points), tree, T, "PLANE_ICP", **options).T_target_source


PEERS = {"Open3D": _open3d} | ({"small_gicp": _small_gicp} if find_spec("small_gicp") else {})
