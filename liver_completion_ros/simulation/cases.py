"""Simulated scans whose truth is known, for calibration and evaluation."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.transforms import Move, frame_along, rigid
from liver_completion_ros.patient.anatomy import Anatomy
from liver_completion_ros.simulation.cameras import CAMERAS
from liver_completion_ros.simulation.negatives import covered, fat_mm
from liver_completion_ros.simulation.patch_camera import PatchCamera
from liver_completion_ros.simulation.scenes import BREATH_MM, SyntheticScene
from liver_completion_ros.simulation.views import Case, direction_near, paper_view

FAULTS = ("mirrored", "rescaled", "slightly-rescaled", "covered", "fat")
FRAME_PERIOD_S = 0.1


def patch_case(liver: Surface, anterior: np.ndarray, move: Move | None, dense: bool, rng: np.random.Generator) -> Case:
    """A part of `liver` alone: a depth camera's, or the paper's, which has no camera."""
    surface = liver if move is None else liver.moved(move)
    view = PatchCamera(surface, anterior).view(rng) if dense else paper_view(surface, anterior, rng)
    return replace(view, move=move, surface=surface)


def frame_cases(
    liver: Surface,
    anterior: np.ndarray,
    move: Move | None,
    rng: np.random.Generator,
    camera: str | None = None,
    fault: str | None = None,
    sound_frames: int = 0,
    approach_mm_s: float = 0.0,
) -> Iterator[Case]:
    """Whole frames of one random scene, in which `liver` breathes and an instrument may pass.

    The camera is one of `CAMERAS`, and the fault one of `FAULTS`. A cover comes after `sound_frames`, over up to ten
    more. The camera may approach for the first 0.6 s.
    """
    surface = liver if move is None else liver.moved(move)
    towards = direction_near(np.array([0.0, 0.0, 1.0]), rng, 40)
    scene = SyntheticScene(
        Anatomy(surface, anterior=anterior),
        width=200,
        height=150,
        distance_mm=rng.uniform(200, 400),
        organs=rng.random() < 0.6,
        seed=int(rng.integers(2**32)),
        camera=camera or str(rng.choice(CAMERAS)),
        turn=frame_along(towards) @ Rotation.from_rotvec([0, 0, rng.uniform(0, 2 * np.pi)]).as_matrix(),
        opening_mm=rng.uniform(55, 110, 2) if rng.random() < 0.35 else None,
    )
    instrument_x_mm, is_masked = rng.uniform(-70, 70) if rng.random() < 0.5 else None, rng.random() < 0.2
    drape_mm, layer_mm = rng.uniform(6, 14), fat_mm(surface, anterior, rng)
    hangs, coming = fault == "covered" and rng.random() < 0.3, rng.integers(1, 11) if sound_frames else 1
    scale = {"rescaled": rng.uniform(1.13, 1.3) ** rng.choice([-1, 1]), "slightly-rescaled": rng.uniform(0.95, 1.05)}
    factors = scale.get(fault or "", 1.0) * np.where((np.arange(3) == rng.integers(2)) & (fault == "mirrored"), -1, 1)

    for frame in count():
        share = np.clip((frame + 1 - sound_frames) / coming, 0, 1) if fault in ("covered", "fat") else 0
        cover_mm = share * (layer_mm if fault == "fat" else drape_mm)
        shot = scene.frame(
            time_s=FRAME_PERIOD_S * frame,
            shift_mm=tuple(-approach_mm_s * min(FRAME_PERIOD_S * frame, 0.6) * towards),
            breathing_mm=BREATH_MM,
            drape_mm=drape_mm if hangs and share else None,
            instrument_x_mm=None if instrument_x_mm is None else instrument_x_mm + 3 * frame,
            surface=covered(surface, cover_mm) if share and not hangs else None,
        )
        points, T = 1000.0 * shot.xyz_m.astype(float), shot.T_camera_preop
        seen = shot.liver_mask if is_masked and shot.liver_mask.any() else np.isfinite(points[..., 0])
        placed = Case(np.empty((0, 3)), None, 0.0, None if fault == "mirrored" else move, surface).transformed(T)
        if frame == 0:  # The later frames keep it.
            visible_share = _share(surface.transformed(T), points[shot.liver_mask])
        case = replace(placed, points=points[seen], viewpoint=np.zeros(3), visible_share=visible_share)
        yield case.transformed(rigid(np.diag(factors), np.zeros(3)))


def _share(surface: Surface, seen: np.ndarray) -> float:
    """Of the surface, what faces a camera at the origin and has a point of `seen` on or near its ray."""
    corners = surface.vertices[surface.faces[:, 0]]
    near = KDTree(seen / seen[:, 2:]).query(corners / corners[:, 2:], distance_upper_bound=0.005)[1]
    gaps_mm = np.abs(np.append(seen[:, 2], np.inf)[near] - corners[:, 2])
    is_seen = (gaps_mm < 25) & ((surface.area_vectors * corners).sum(axis=1) < 0)
    return float(surface.face_areas[is_seen].sum() / surface.area_mm2)
