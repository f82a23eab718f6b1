"""Deforms a batch of training samples. Points are (batch, n, 3) in mm."""

from functools import partial

import numpy as np
from torch import Tensor, nn

from liver_completion_ros.completion.device import sent_to

_MOST_SCALE = 2.5
_DENT_SHARE, _DENT_RADII_MM, _DEPTH_PER_RADIUS = 0.5, (12.0, 40.0), 1.2
_WAVES, _WAVE_LENGTH_MM, _MOST_WAVE_MM = 12, 45.0, 5.0


def displacements(points: Tensor, warps: Tensor, corners: Tensor) -> Tensor:
    """`warps` are laid out as grid_sample reads a volume, between these two corners."""
    grid = (2 * (points - corners[0]) / (corners[1] - corners[0]) - 1)[:, None, None]
    return nn.functional.grid_sample(warps, grid, padding_mode="border", align_corners=True)[:, :, 0, 0].mT


def augmented(
    points: Tensor, first: Tensor, second: Tensor, seen: Tensor, anterior: Tensor, rng: np.random.Generator
) -> Tensor:
    """Displacements of `points` that go beyond two simulated ones: a scaled blend, a dent among the `seen`, and waves.

    Coarse elements make no sharp dent, and a network that has met only their shapes misplaces any other.
    """
    size, sent = (len(points), 1, 1), partial(sent_to, points.device)
    angles, scales = rng.normal(0, 0.7, size), 1 + (_MOST_SCALE - 1) * rng.random(size) ** 2
    blend = sent(scales * np.cos(angles)) * first + sent(scales * np.sin(angles)) * second

    radii_mm, centres = rng.uniform(*_DENT_RADII_MM, size), seen.mean(1, keepdim=True).lerp(seen[:, :1], 1.2)
    depths_mm = (rng.random(size) < _DENT_SHARE) * rng.uniform(0, _DEPTH_PER_RADIUS * radii_mm)
    profiles = (((points - centres) ** 2).sum(-1, keepdim=True) / sent(-2 * radii_mm**2)).exp()
    dent = profiles * sent(depths_mm) * (sent(rng.normal(0, 0.4, (len(points), 1, 3))) - anterior)

    phases = points @ sent(rng.normal(0, 1 / _WAVE_LENGTH_MM, (len(points), 3, _WAVES)))
    phases = phases + sent(rng.uniform(0, 2 * np.pi, (len(points), 1, _WAVES)))
    heights_mm = _MOST_WAVE_MM * rng.random(size) ** 2 * rng.normal(0, np.sqrt(2 / _WAVES), (len(points), _WAVES, 3))
    return blend + dent + phases.cos() @ sent(heights_mm)
