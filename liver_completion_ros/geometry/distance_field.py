"""Signed distance to a surface, on a regular grid."""

from dataclasses import dataclass

import numpy as np
from scipy.ndimage import map_coordinates

from liver_completion_ros.geometry.transforms import unit


@dataclass(frozen=True, eq=False)
class DistanceField:
    """`values[i, j, k]` is the distance in mm at `origin + spacing_mm * (i, j, k)`; negative inside."""

    origin: np.ndarray
    spacing_mm: float
    values: np.ndarray  # float32

    @property
    def far_corner(self) -> np.ndarray:
        return self.origin + self.spacing_mm * (np.array(self.values.shape) - 1)

    @property
    def centre(self) -> np.ndarray:
        return (self.origin + self.far_corner) / 2

    def __call__(self, points: np.ndarray) -> np.ndarray:
        """Trilinear inside the grid. Outside it, the way to the grid and the rest are taken at right angles."""
        nearest = np.clip(points, self.origin, self.far_corner)
        within = map_coordinates(self.values, ((nearest - self.origin) / self.spacing_mm).T, order=1, mode="nearest")
        return np.copysign(np.hypot(within, np.linalg.norm(points - nearest, axis=1)), within)

    def gradient(self, points: np.ndarray) -> np.ndarray:
        steps = self.spacing_mm * np.eye(3)
        return np.column_stack([self(points + step) - self(points - step) for step in steps]) / (2 * self.spacing_mm)

    def nearest(self, points: np.ndarray) -> np.ndarray:
        """On the surface, for points that are close to it."""
        return points - self(points)[:, None] * unit(self.gradient(points))

    def lattice(self, spacing_mm: float) -> np.ndarray:
        """Points that fill the field's box: (nx, ny, nz, 3)."""
        shape = ((self.far_corner - self.origin) // spacing_mm).astype(int) + 1
        return self.origin + spacing_mm * np.moveaxis(np.indices(shape), 0, -1)

    def interior(self, count: int) -> np.ndarray:
        """About `count` points that fill the solid evenly."""
        volume = np.count_nonzero(self.values < 0) * self.spacing_mm**3
        points = self.lattice((volume / count) ** (1 / 3)).reshape(-1, 3)
        return points[self(points) < 0]
