"""Local deformation. The simulations' modes span the whole liver, and cannot follow a finger or a tool.

A dent is the response of incompressible tissue to a load of each of a few widths. Each is a difference of two
Kelvinlets (de Goes and James, 2017), so that it fades and leaves the far field to the modes.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from liver_completion_ros.geometry.transforms import apply, frame_along, unit

RADII_MM = np.array([16.0, 9.0, 26.0])
_RINGS_MM = np.arange(0.0, 36.0, 6.0)
_REACH = 2.0  # in radii
_STEPS = 4


class Dent(NamedTuple):
    centre: np.ndarray  # on the surface, before it was pressed
    inward: np.ndarray
    depths_mm: np.ndarray  # for each of `RADII_MM`

    @property
    def deepest_mm(self) -> float:
        """Its widths may cancel at the centre, where a tool hides the floor, and still leave a ring."""
        return float((_kelvinlets((_RINGS_MM[:, None] / RADII_MM) ** 2)[0] @ self.depths_mm).max())

    def move(self, points: np.ndarray) -> np.ndarray:
        """The load sinks in a few steps, so that the tissue flows around it and does not fold."""
        depths_mm = self.depths_mm / _STEPS
        for step in range(_STEPS):
            offsets = points - self.centre - step * depths_mm.sum() * self.inward
            along, outward = _kelvinlets((offsets**2).sum(axis=1, keepdims=True) / RADII_MM**2)
            outward = outward @ (depths_mm / RADII_MM**2) * (offsets @ self.inward)
            points = points + np.outer(along @ depths_mm, self.inward) + outward[:, None] * offsets
        return points

    def shapes(self, scanned: np.ndarray) -> np.ndarray:
        """At points of the surface: each profile, and then how each changes as it moves sideways."""
        x, y, z = ((scanned - self.centre) @ frame_along(self.inward)).T[..., None] / RADII_MM
        squared = x**2 + y**2 + np.maximum(np.abs(z) - 40 / RADII_MM, 0) ** 2
        profiles = _kelvinlets(squared)[0]
        return np.hstack([profiles, *(0.5 * profiles * each / (1 + squared / 2) for each in (x, y))])

    def profiles(self, scanned: np.ndarray) -> np.ndarray:
        return self.shapes(scanned)[:, : len(RADII_MM)]

    def undone(self, scanned: np.ndarray) -> np.ndarray:
        return scanned - np.outer(self.profiles(scanned) @ self.depths_mm, self.inward)

    def deepened(self, sizes_mm: np.ndarray) -> "Dent":
        """By these sizes of its first `shapes`."""
        return self._replace(depths_mm=self.depths_mm + sizes_mm[: len(RADII_MM)])

    def transformed(self, T: np.ndarray) -> "Dent":
        return self._replace(centre=apply(T, self.centre), inward=T[:3, :3] @ self.inward)


def pressed(points: np.ndarray, dents: Sequence[Dent]) -> np.ndarray:
    for dent in dents:
        points = dent.move(points)
    return points


def undented(scanned: np.ndarray, dents: Sequence[Dent]) -> np.ndarray:
    for dent in dents:
        scanned = dent.undone(scanned)
    return scanned


def find_dent(points: np.ndarray, heights_mm: np.ndarray, normals: np.ndarray, least_mm: float) -> Dent | None:
    """The hollow that best explains the points' heights above a rough fit, by a regression around the lowest."""
    centres = points[np.argsort(heights_mm)[: len(points) // 3 + 1]]
    squared = (cdist(centres, points, "sqeuclidean") / (1.3 * RADII_MM[0]) ** 2).astype(np.float32)
    window, profile = np.exp(-squared / 8), _kelvinlets(squared)[0]
    profile -= (window * profile).sum(axis=1, keepdims=True) / window.sum(axis=1, keepdims=True)
    products, norms = -(window * profile) @ heights_mm, (window * profile**2).sum(axis=1) + 0.3
    best = np.argmax(products / np.sqrt(norms))
    inward, depth_mm = -unit(window[best] ** 2 * (heights_mm > -6) @ normals), products[best] / norms[best]
    if depth_mm < least_mm:
        return None

    # Its floor may be hidden, so its centre need not be among the points.
    def fitted(aside_mm: tuple[int, ...]) -> tuple[float, Dent]:
        dent = Dent(centres[best] + frame_along(inward) @ [*aside_mm, -depth_mm], inward, RADII_MM)
        rows = np.column_stack([dent.profiles(points), np.ones(len(points))])
        pull = -(rows.T * window[best]) @ heights_mm
        sizes = np.linalg.solve(rows.T * window[best] @ rows + 0.05 * np.eye(len(pull)), pull)
        return sizes @ pull, dent._replace(depths_mm=sizes[:-1])

    return max(map(fitted, product(range(-15, 16, 5), repeat=2)), key=lambda each: each[0])[1]


def _kelvinlets(squared: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """u = a f + b (r . f) r, for r in radii. Returns a and b, scaled so that u = f at the centre."""
    near, far, scale = 1 / np.sqrt(squared + 1), 1 / np.sqrt(squared + _REACH**2), 2 - 2 / _REACH
    near_cubed, far_cubed = near * near * near, far * far * far  # numpy's powers take ten times as long
    return (near + near_cubed - far - _REACH**2 * far_cubed) / scale, (near_cubed - far_cubed) / scale
