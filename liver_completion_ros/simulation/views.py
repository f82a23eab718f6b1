"""Simulated partial scans of a surface: the paper's, and what other kinds are made of."""

from dataclasses import dataclass

import numpy as np

from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.transforms import Move, apply, frame_along, unit

FIXED_VIEWPOINTS = 5
_FRONT_POINTS = 1000


@dataclass(frozen=True, eq=False)
class Case:
    """A simulated scan, and its truth."""

    points: np.ndarray
    viewpoint: np.ndarray | None = None
    visible_share: float = 0.0  # of the liver's surface
    move: Move | None = None  # takes pre-operative points to where they are in the scan; None if no pose is right
    surface: Surface | None = None  # the whole deformed liver, in the scan's frame

    def transformed(self, T: np.ndarray) -> "Case":
        """`T` may also scale."""
        old, viewpoint = self.move, None if self.viewpoint is None else apply(T, self.viewpoint)
        move, surface = old and (lambda points: apply(T, old(points))), self.surface and self.surface.transformed(T)
        return Case(apply(T, self.points), viewpoint, self.visible_share, move, surface)


def direction_near(axis: np.ndarray, rng: np.random.Generator, degrees: float = 60.0) -> np.ndarray:
    """Uniform over the directions within so many degrees of `axis`."""
    cosine, turn = rng.uniform(np.cos(np.radians(degrees)), 1), rng.uniform(0, 2 * np.pi)
    sine = np.sqrt(1 - cosine**2)
    return frame_along(axis) @ np.array([sine * np.cos(turn), sine * np.sin(turn), cosine])


def fixed_viewpoints(surface: Surface, axes: np.ndarray) -> np.ndarray:
    """For the paper's tests: 250 mm from the liver's middle, straight in front and 45 degrees to each side.

    The last column of the rotation `axes` is anterior.
    """
    directions = unit(np.array([[0, 0, 1], [1, 0, 1], [-1, 0, 1], [0, 1, 1], [0, -1, 1]]))
    return surface.vertices.mean(axis=0) + 250 * directions @ axes.T


def paper_view(
    surface: Surface,
    anterior: np.ndarray,
    rng: np.random.Generator,
    noise_mm: float = 1.0,
    count: int = 300,
    viewpoint: np.ndarray | None = None,
) -> Case:
    """Of 1,000 points on the surface that faces forward, the `count` nearest to `viewpoint`, or to a random one."""
    front = _front(surface, anterior, rng)
    if viewpoint is None:
        viewpoint = surface.vertices.mean(axis=0) + rng.uniform(150, 350) * direction_near(anterior, rng)
    return _nearest(front, np.linalg.norm(front.points - viewpoint, axis=1), count, noise_mm, rng)


def odd_view(surface: Surface, anterior: np.ndarray, kind: int, rng: np.random.Generator) -> Case:
    """In turn: the paper's from 65 mm above any point of the front, leaning 25 degrees; a straight cut through the
    front; and two separate spots. Each has 300 points with 1 mm of noise."""
    front = _front(surface, anterior, rng)
    points = front.points
    across, lean = unit(np.cross(anterior, rng.normal(size=3))), np.radians(25)
    viewpoint = points[0] + 65 * (np.cos(lean) * anterior + np.sin(lean) * across)
    spots = np.linalg.norm(points[:, None] - points[:2], axis=2).min(axis=1)
    distances = (np.linalg.norm(points - viewpoint, axis=1), points @ across, spots)[kind % 3]
    return _nearest(front, distances, 300, 1.0, rng)


def _front(surface: Surface, anterior: np.ndarray, rng: np.random.Generator) -> Case:
    forward = surface.area_vectors @ anterior > 0
    share = surface.face_areas[forward].sum() / surface.area_mm2
    return Case(surface.sample(_FRONT_POINTS, rng, among=forward)[0], None, float(share))


def _nearest(front: Case, distances: np.ndarray, count: int, noise_mm: float, rng: np.random.Generator) -> Case:
    points = front.points[rng.permutation(np.argsort(distances)[:count])]
    return Case(points + rng.normal(0, noise_mm, points.shape), None, front.visible_share * count / _FRONT_POINTS)


def smooth_noise(points: np.ndarray, length_mm: float, rng: np.random.Generator) -> np.ndarray:
    """A random field of unit variance whose correlation is exp(-d^2 / 2 length^2), as a sum of waves."""
    waves = 24
    phases = points @ rng.normal(0, 1 / length_mm, (points.shape[1], waves)) + rng.uniform(0, 2 * np.pi, waves)
    return np.cos(phases.astype(np.float32)).sum(axis=1) * np.sqrt(2 / waves)


def window(pixels: np.ndarray, shares: np.ndarray, wanted: float, rng: np.random.Generator) -> np.ndarray:
    """The ellipse around (0, 0) that shows the wanted share of the surface."""
    along = unit(rng.normal(size=2))
    order = np.argsort((pixels**2).sum(axis=1) + rng.uniform(0, 2) * (pixels @ along) ** 2)
    shown = np.zeros(len(pixels), bool)
    shown[order[: np.searchsorted(np.cumsum(shares[order]), wanted) + 1]] = True
    return shown


def holes(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Highlights and blood, where stereo finds no match."""
    centres = pixels[rng.integers(len(pixels), size=rng.integers(0, 6))]
    return (np.linalg.norm(pixels[:, None] - centres, axis=2) < rng.uniform(3, 14, len(centres))).any(axis=1)


def instrument(pixels: np.ndarray, nearest_tissue_mm: float, rng: np.random.Generator) -> np.ndarray:
    """The range to a shaft that reaches in over the tissue to near (0, 0); inf where there is none."""
    heading, radius = unit(rng.normal(size=2)), rng.uniform(3, 8)
    offsets = pixels - rng.normal(0, 15, 2)
    along, across = offsets @ heading, offsets @ np.array([-heading[1], heading[0]])
    ranges = nearest_tissue_mm - rng.uniform(0, 25) - rng.uniform(0, 0.4) * along
    ranges -= np.sqrt(np.maximum(radius**2 - across**2, 0))
    return np.where((along > 0) & (np.abs(across) < radius) & (rng.random() < 0.75), ranges, np.inf)
