"""Our tracking step beside small_gicp's and Open3D's point-to-plane ICP, on the same frames from the same start."""

from collections.abc import Callable
from importlib.util import find_spec
from time import perf_counter

import numpy as np
import open3d as o3d

from liver_completion_ros.evaluation.baselines import open3d_cloud
from liver_completion_ros.evaluation.benchmarks.tracking import BREATHING_MM
from liver_completion_ros.evaluation.reports.tables import Table
from liver_completion_ros.geometry.cropping import thin
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.transforms import apply, invert, mean_distance
from liver_completion_ros.live.frames import Frame
from liver_completion_ros.live.player import Player
from liver_completion_ros.live.settings import LiveSettings
from liver_completion_ros.live.warm_up import warm_up
from liver_completion_ros.pipeline import Pipeline
from liver_completion_ros.registration import threads
from liver_completion_ros.registration.template import MOST_FITTED_POINTS
from liver_completion_ros.simulation.theatre import Theatre

POINTS, RATE_HZ = 15_000, 30.0
_REACH_MM = 5.0
_TITLE = f"A tracking step on {POINTS:,} segmented points"

Step = Callable[[Frame], np.ndarray | None]  # to T_scan_preop
Fit = Callable[[np.ndarray, np.ndarray], np.ndarray]  # from points and a T_preop_scan to a better one


def compare_tracking_steps(pipeline: Pipeline, frames: int = 90) -> Table:
    warm_up()
    bundle = pipeline.registrar.bundle
    theatre, player = Theatre(bundle.anatomy, distance_mm=300.0), Player(pipeline, LiveSettings())
    scenes = []
    for index in range(frames + 1):
        shot = theatre.frame(index / RATE_HZ, BREATHING_MM)
        frame = Frame(round(index / RATE_HZ * 1e9), 1000 * shot.segmented(POINTS).astype(float), np.zeros(3))
        scenes.append((frame, shot.T_camera_preop))
    first = player.play(scenes[0][0], 0.0)
    if first is None:
        return Table(_TITLE, [], f"Skipped: the first frame got no pose: {player.follower.status.reason}")

    def ours(frame: Frame) -> np.ndarray | None:
        pose = player.follower.step(frame, frame.stamp_ns / 1e9)
        return None if pose is None else pose.T_scan_preop

    steps: dict[str, Step] = {"ours": ours, "Open3D": _follow(_open3d(first.estimate.shape), first.T_scan_preop)}
    note = f"Each fits at most {MOST_FITTED_POINTS:,} of them. Ours also judges the pose and updates its bounds."
    if find_spec("small_gicp"):
        steps["small_gicp"] = _follow(_small_gicp(first.estimate.shape), first.T_scan_preop)
    else:
        note += " small_gicp was skipped: `pip install small_gicp` adds it."

    probes, rows = bundle.field.interior(200), []
    for name, step in steps.items():
        times_ms, found = [], []  # the probes, less the true motion
        for frame, T_camera_preop in scenes[1:]:
            started = perf_counter()
            T_scan_preop = step(frame)
            times_ms.append(1e3 * (perf_counter() - started))
            if T_scan_preop is not None:
                found.append(apply(invert(T_camera_preop) @ T_scan_preop, probes))
        rows.append(
            {
                "method": name,
                "median_ms": float(np.median(times_ms)),
                "p95_ms": float(np.quantile(times_ms, 0.95)),
                "posed_share": len(found) / frames,
                # About each method's own mean, since each settles on a pose of its own.
                "following_error_mm": mean_distance(np.array(found), np.mean(found, axis=0)) if found else None,
            }
        )
    return Table(_TITLE, rows, note)


def _follow(fit: Fit, T_scan_preop: np.ndarray) -> Step:
    T_preop_scan = invert(T_scan_preop)

    def step(frame: Frame) -> np.ndarray:
        nonlocal T_preop_scan
        T_preop_scan = fit(thin(frame.points, MOST_FITTED_POINTS), T_preop_scan)
        return invert(T_preop_scan)

    return step


def _open3d(shape: Surface) -> Fit:
    """Open3D builds its tree anew at each call; it offers no way to keep one."""
    registration, target = o3d.pipelines.registration, open3d_cloud(shape.vertices, shape.vertex_normals)
    to_plane, settled = (
        registration.TransformationEstimationPointToPlane(),
        registration.ICPConvergenceCriteria(1e-3, 1e-3, 20),
    )
    return lambda points, T: (
        registration.registration_icp(open3d_cloud(points), target, _REACH_MM, T, to_plane, settled).transformation
    )


def _small_gicp(shape: Surface) -> Fit:
    import small_gicp

    target = small_gicp.PointCloud(shape.vertices)
    tree = small_gicp.KdTree(target)
    small_gicp.estimate_normals(target, tree)
    # Its default of 1e-3 for settling is meant for metres.
    options = {"max_correspondence_distance": _REACH_MM, "num_threads": threads.THREADS, "translation_epsilon": 1.0}
    return lambda points, T: (
        small_gicp.align(target, small_gicp.PointCloud(points), tree, T, "PLANE_ICP", **options).T_target_source
    )
