"""What the simulations say about how this liver deforms."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.warp import Grid, Warp


@dataclass(frozen=True, eq=False)
class Prior:
    """A deformation is `modes @ a`, with `a` standard normal times a scale that each scan estimates for itself.

    No mode shifts or turns the volume as a whole, so the pose that goes with a deformation is its best rigid fit.
    """

    grid: Grid
    modes: np.ndarray  # (nodes, 3, modes) mm, the largest first
    surface: Surface  # evenly meshed
    interior: np.ndarray  # (n, 3): points that fill the liver evenly

    def warp(self, coefficients: np.ndarray) -> Warp:
        return Warp(self.grid, self.modes[..., : len(coefficients)] @ coefficients.astype(np.float32))

    def modes_at(self, points: np.ndarray) -> np.ndarray:
        """(n, 3, modes)"""
        flat = self.grid.interpolation(points).astype(np.float32) @ self.modes.reshape(len(self.modes), -1)
        return flat.reshape(len(points), *self.modes.shape[1:])

    @cached_property
    def probes(self) -> np.ndarray:
        """A few interior points that stand for the whole volume."""
        return self.interior[np.random.default_rng(0).permutation(len(self.interior))[:128]]

    @cached_property
    def probe_modes(self) -> np.ndarray:
        return self.modes_at(self.probes)

    def arrays(self) -> dict[str, np.ndarray]:
        return {
            "origin": self.grid.origin,
            "spacing_mm": np.array([self.grid.spacing_mm]),
            "modes": self.modes.reshape(*self.grid.shape, 3, -1).astype(np.float16),
            "vertices": self.surface.vertices.astype(np.float32),
            "faces": self.surface.faces.astype(np.int32),
            "interior": self.interior.astype(np.float32),
        }

    @staticmethod
    def from_arrays(arrays: dict[str, np.ndarray]) -> Prior:
        """Three modes come before the simulations': the scan's scale, and two of the surface alone, for its smear."""
        modes = arrays["modes"].astype(np.float32)
        grid = Grid(arrays["origin"], float(arrays["spacing_mm"][0]), modes.shape[:3])
        growth = (grid.nodes - arrays["interior"].mean(axis=0)).astype(np.float32)
        modes = np.dstack([growth, 0 * growth, 0 * growth, modes.reshape(-1, *modes.shape[3:])])
        surface = Surface(arrays["vertices"].astype(float), arrays["faces"].astype(int))
        return Prior(grid, modes, surface, arrays["interior"].astype(float))


def learn_modes(warps: Sequence[Warp], points: np.ndarray, count: int) -> np.ndarray:
    """The principal components of the warps, as they move `points`."""
    fields = np.stack([warp.displacements for warp in warps], axis=-1).astype(float)
    moves = (warps[0].grid.interpolation(points) @ fields.reshape(len(fields), -1)).reshape(-1, len(warps))
    mixtures = np.linalg.eigh(moves.T @ moves)[1][:, ::-1][:, :count]
    return (fields @ mixtures / np.sqrt(len(warps))).astype(np.float32)
