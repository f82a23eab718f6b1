"""Where the map lies in a new frame, by point-to-plane ICP against the frame's range image."""

from typing import NamedTuple

import numpy as np

from liver_completion_ros.geometry.cropping import thin
from liver_completion_ros.geometry.range_image import RangeImage
from liver_completion_ros.geometry.transforms import apply, cross_matrices, invert, moved_about, step_about, unit
from liver_completion_ros.live.recall import marginal
from liver_completion_ros.registration.settings import Mapping, Placement

_POINTS, _LEAST_POINTS, _ITERATIONS, _FIRST_REACH_MM = 800, 50, 10, 6.0
_WAVES = np.array([(u, v) for u in range(4) for v in range(4) if 0 < u + v < 4])  # half periods across the image


class Alignment(NamedTuple):
    T_frame_map: np.ndarray
    slide_mm: float  # how far the view itself leaves its own motion open, in the direction that it holds least


def align(
    points: np.ndarray, normals: np.ndarray, image: RangeImage, T_expected: np.ndarray, error: Placement, own: Mapping
) -> Alignment:
    """Of the map's points and their normals. A camera's own warp, which moves with it, is fitted and set aside."""
    some = thin(np.flatnonzero(normals.any(axis=1)), 6 * _POINTS)
    some = thin(some[image.locate(apply(T_expected, points[some]))[0]], _POINTS)
    if len(some) < _LEAST_POINTS:
        return Alignment(T_expected, np.inf)
    points, normals, prior = (
        points[some],
        unit(normals[some]),
        np.diag(np.repeat([error.turn_rad, error.shift_mm], 3) ** -2.0),
    )
    T, pivot = T_expected, apply(T_expected, points.mean(axis=0))
    down, across = (
        np.cos(np.outer(np.arange(n) + 0.5, k) * np.pi / n) for n, k in zip(image.shape, _WAVES.T, strict=True)
    )
    down *= error.warp_mm / _WAVES.sum(axis=1)
    for iteration in range(_ITERATIONS):
        seen, cells = image.locate(placed := apply(T, points))
        residuals = np.einsum("ij,ij->i", placed[seen] - image.points[cells], image.normals[cells])
        reach_mm = max(_FIRST_REACH_MM / 2**iteration, 2 * own.noise_mm)
        weights = image.normals[cells].any(axis=1) / (image.coarseness[cells] * (1 + (residuals / reach_mm) ** 2)) ** 2
        weights *= own.independent_points / own.noise_mm**2 / max(weights.sum(), _LEAST_POINTS)
        levers, waves = cross_matrices(placed[seen] - pivot), down[cells // len(across)] * across[cells % len(across)]
        mapped, measured = (
            np.hstack([np.einsum("nij,nj->ni", levers, each), each, waves])
            for each in (normals[seen] @ T[:3, :3].T, image.normals[cells])
        )
        weighted = mapped.T * weights
        information, slope = marginal(weighted @ mapped, weighted @ residuals, np.ones(len(_WAVES)))
        step = -np.linalg.solve(information + prior, slope + prior @ step_about(T @ invert(T_expected), pivot))
        T = moved_about(step, pivot) @ T
        if np.abs(step[3:]).max() < 0.05 and np.abs(step[:3]).max() < 1e-3:
            break
    # Noise in the normals looks like relief that holds the view in place. It is not the same in the map and the frame.
    shared = marginal((weighted @ measured + measured.T @ weighted.T) / 2, 0 * measured[0], np.ones(len(_WAVES)))[0]
    lengths = np.repeat([np.sqrt(levers.var(axis=0).sum() / 2), 1], 3)
    return Alignment(T, float(max(np.linalg.eigvalsh(shared / np.outer(lengths, lengths))[0], 1e-9) ** -0.5))
