"""Smooth displacements of space, held on a regular grid."""

from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy import sparse

CORNERS = np.array(list(product((0, 1), repeat=3)))


def corner_weights(local: np.ndarray) -> np.ndarray:
    """The trilinear weight of each of `CORNERS` at points of the unit cube: (n, 8)."""
    x, y, z = np.stack([1 - local.T, local.T], axis=-1)
    return (x[:, :, None, None] * y[:, None, :, None] * z[:, None, None, :]).reshape(-1, 8)


def corner_gradients(local: np.ndarray) -> np.ndarray:
    """The gradients of `corner_weights`: (n, 8, 3). The weights are linear along each axis, so this is exact."""
    return np.stack([corner_weights(local + step) for step in np.eye(3)], axis=-1) - corner_weights(local)[..., None]


@dataclass(frozen=True, eq=False)
class Grid:
    """Nodes at `origin + spacing_mm * (i, j, k)`, numbered in C order."""

    origin: np.ndarray
    spacing_mm: float
    shape: tuple[int, ...]

    @property
    def nodes(self) -> np.ndarray:
        return self.origin + self.spacing_mm * np.indices(self.shape).reshape(3, -1).T

    def locate(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each point's cell (i, j, k) and its place in it. A point beyond the grid counts as on its border."""
        last = np.array(self.shape) - 1
        index = np.clip((points - self.origin) / self.spacing_mm, 0, last)
        cells = np.minimum(index.astype(int), last - 1)
        return cells, index - cells

    def corners_of(self, cells: np.ndarray) -> np.ndarray:
        """The node numbers of each cell: (n, 8)."""
        strides = np.array([self.shape[1] * self.shape[2], self.shape[2], 1])
        return (cells @ strides)[:, None] + CORNERS @ strides

    def interpolation(self, points: np.ndarray) -> sparse.csr_matrix:
        """The matrix that takes values at the nodes to values at `points`."""
        cells, local = self.locate(points)
        return self._matrix(corner_weights(local), self.corners_of(cells))

    def differentiation(self, points: np.ndarray) -> sparse.csr_matrix:
        """The matrix that takes values at the nodes to their slopes at `points`: three rows for each."""
        cells, local = self.locate(points)
        slopes = corner_gradients(local).transpose(0, 2, 1).reshape(-1, 8) / self.spacing_mm
        return self._matrix(slopes, self.corners_of(cells).repeat(3, axis=0))

    def _matrix(self, weights: np.ndarray, nodes: np.ndarray) -> sparse.csr_matrix:
        entries = weights.ravel(), nodes.ravel(), 8 * np.arange(len(weights) + 1)
        return sparse.csr_matrix(entries, shape=(len(weights), int(np.prod(self.shape))))


@dataclass(frozen=True, eq=False)
class Warp:
    grid: Grid
    displacements: np.ndarray  # (nodes, 3) mm

    def move(self, points: np.ndarray) -> np.ndarray:
        return points + self.grid.interpolation(points) @ self.displacements

    def volume_ratios(self, points: np.ndarray) -> np.ndarray:
        return volume_ratios(self.grid.differentiation(points) @ self.displacements)


def volume_ratios(slopes: np.ndarray) -> np.ndarray:
    """det F at each point, from `Grid.differentiation` of the displacements. Zero or less is a fold."""
    a, b, c = np.moveaxis(np.eye(3) + slopes.reshape(-1, 3, 3), 1, 0)
    return (np.cross(a, b) * c).sum(axis=-1)
