"""What the modes cannot express, as a smooth random field. Only probe points, from inside the liver, can measure it."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular
from scipy.spatial.distance import cdist


class LocalError(NamedTuple):
    """A Gaussian process, held by standard normal unknowns at a few centres: three for each."""

    centres: np.ndarray
    mixing: np.ndarray  # from the bells around the centres to the unknowns' shapes
    deviation_mm: float  # along each axis
    length_mm: float

    @classmethod
    def around(cls, centres: np.ndarray, deviation_mm: float, length_mm: float) -> "LocalError":
        root = np.linalg.cholesky(_bells(centres, centres, length_mm) + 0.02 * np.eye(len(centres)))
        return cls(
            centres, deviation_mm * solve_triangular(root, np.eye(len(root)), lower=True).T, deviation_mm, length_mm
        )

    def jacobian(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(n, 3, unknowns), and the variance along each axis that the unknowns leave out at each point."""
        shapes = _bells(points, self.centres, self.length_mm) @ self.mixing
        return np.kron(shapes[:, None], np.eye(3)), self.deviation_mm**2 - (shapes**2).sum(axis=1)

    def bump(self, unknowns: np.ndarray) -> "Bump":
        return Bump(self.centres, self.mixing @ unknowns.reshape(-1, 3), self.length_mm)


class Bump(NamedTuple):
    """One value of that field."""

    centres: np.ndarray
    sizes_mm: np.ndarray
    length_mm: float

    def at(self, points: np.ndarray) -> np.ndarray:
        return _bells(points, self.centres, self.length_mm) @ self.sizes_mm


def _bells(points: np.ndarray, centres: np.ndarray, length_mm: float) -> np.ndarray:
    return np.exp(-cdist(points, centres, "sqeuclidean") / (2 * length_mm**2))
