"""Triangle surfaces."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from liver_completion_ros.geometry.transforms import Move, apply, unit


def sum_by(groups: np.ndarray, rows: np.ndarray, count: int = 0) -> np.ndarray:
    """The sum of the rows in each of at least `count` groups."""
    return np.column_stack([np.bincount(groups, column, count) for column in rows.T])


@dataclass(frozen=True, eq=False)
class Surface:
    """Triangles in mm. Volume, centroid and normals assume that they are closed and wound outward."""

    vertices: np.ndarray  # (n, 3) float
    faces: np.ndarray  # (m, 3) int

    @staticmethod
    def of_corners(corners: np.ndarray) -> Surface:
        """From three points for each triangle. Equal points become one vertex."""
        vertices, faces = np.unique(corners.reshape(-1, 3), axis=0, return_inverse=True)
        return Surface(vertices, faces.reshape(-1, 3))

    @cached_property
    def area_vectors(self) -> np.ndarray:
        """Each triangle's normal, as long as its area."""
        a, b, c = (self.vertices[self.faces[:, corner]] for corner in range(3))
        return np.cross(b - a, c - a) / 2

    @cached_property
    def face_areas(self) -> np.ndarray:
        return np.linalg.norm(self.area_vectors, axis=1)

    @property
    def area_mm2(self) -> float:
        return float(self.face_areas.sum())

    @property
    def rough_area_mm2(self) -> float:
        """Exact for a mesh of usual size. For a larger one, from every n-th triangle, so that it costs no more."""
        stride = len(self.faces) // 200_000
        return stride * Surface(self.vertices, self.faces[::stride]).area_mm2 if stride > 1 else self.area_mm2

    @cached_property
    def vertex_normals(self) -> np.ndarray:
        return unit(sum_by(self.faces.ravel(), np.repeat(self.area_vectors, 3, axis=0), len(self.vertices)))

    @property
    def volume_ml(self) -> float:
        """Negative for a surface that is wound inside out."""
        return float(self._cone_volumes().sum()) / 1000

    @property
    def centroid(self) -> np.ndarray:
        """The centre of the solid."""
        cone_centres = (self.vertices[self.faces].sum(axis=1) + self.vertices.mean(axis=0)) / 4
        return np.average(cone_centres, axis=0, weights=self._cone_volumes())

    def _cone_volumes(self) -> np.ndarray:
        """The signed volume between each triangle and the vertices' mean."""
        heights = self.vertices[self.faces[:, 0]] - self.vertices.mean(axis=0)
        return np.einsum("ij,ij->i", heights, self.area_vectors) / 3

    def outward(self) -> Surface:
        return self if self.volume_ml > 0 else Surface(self.vertices, self.faces[:, ::-1])

    def with_vertices(self, vertices: np.ndarray) -> Surface:
        return Surface(vertices, self.faces)

    def moved(self, move: Move) -> Surface:
        return self.with_vertices(move(self.vertices))

    def transformed(self, T: np.ndarray) -> Surface:
        return self.with_vertices(apply(T, self.vertices))

    def sample(
        self, count: int, rng: np.random.Generator, among: np.ndarray | bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        """Points spread at random, evenly by area over the faces that `among` marks, and the normal at each."""
        areas = self.face_areas * among
        chosen = rng.choice(len(self.faces), count, p=areas / areas.sum())
        points = np.einsum("ij,ijk->ik", rng.dirichlet(np.ones(3), count), self.vertices[self.faces[chosen]])
        return points, unit(self.area_vectors[chosen])
