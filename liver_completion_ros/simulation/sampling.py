"""What the network learns from: views of the liver at rest, queries around it, and deformations.

Training deforms a view as it draws it, so any view goes with any deformation. Nothing here needs a ray caster.
"""

from collections.abc import Callable, Sequence

import numpy as np

from liver_completion_ros.geometry.clouds import condense
from liver_completion_ros.geometry.distance_field import DistanceField
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.transforms import frame_along, unit
from liver_completion_ros.geometry.warp import Grid
from liver_completion_ros.simulation.views import direction_near, holes, instrument, paper_view, smooth_noise, window

VIEWS = ("paper", "camera", "near", "camera", "sweep", "paper", "cluttered", "strokes")
_QUERIES, _POOL, _CAMERAS = 65_536, 5000, 24
_ALONG_A_RAY_MM = np.array([8.0, 16.0, 28.0, 45.0, 70.0])


def training_samples(
    surface: Surface, field: DistanceField, anterior: np.ndarray, views: np.ndarray, grid: Grid, warps: np.ndarray
) -> dict[str, np.ndarray]:
    """For the `Trainer`, about the field's centre. `warps` are displacements of the grid's nodes."""
    # Half of the queries lie near the surface, where the occupancy is decided, and half fill the space around it.
    rng, low, high = np.random.default_rng(0), field.origin, field.far_corner
    near = surface.sample(_QUERIES // 2, rng)[0] + rng.normal(0, 8, (_QUERIES // 2, 3))
    around = np.where(
        rng.random((_QUERIES // 2, 1)) < 0.7,
        rng.uniform(low, high, near.shape),
        rng.normal(field.centre, (high - low).max() / 2.5, near.shape),
    )
    places = {"views": views, "queries": np.vstack([near, around]), "corners": grid.nodes[[0, -1]]}
    others = {"warps": warps.reshape(-1, *grid.shape, 3), "upright": frame_along(anterior)}
    arrays = {name: each - field.centre for name, each in places.items()} | others
    return {name: np.ascontiguousarray(each, np.float32) for name, each in arrays.items()}


class Viewer:
    """Views of the front of one liver, from a few cameras within 60 degrees of anterior."""

    def __init__(self, surface: Surface, field: DistanceField, anterior: np.ndarray, rng: np.random.Generator) -> None:
        self._surface, self._anterior, self._rng = surface, anterior, rng
        self._points, normals = surface.sample(_POOL, rng)
        self._front, self._cameras = self._points[normals @ anterior > 0], []
        for _ in range(_CAMERAS):
            axes = frame_along(backward := direction_near(anterior, rng))
            facing = self._points[normals @ backward > 0.15]
            rays = facing + _ALONG_A_RAY_MM[:, None, None] * backward
            self._cameras.append((axes, facing[(field(rays.reshape(-1, 3)).reshape(len(rays), -1) > 0).all(axis=0)]))

    def views(self, kinds: Sequence[str], count: int, points: int) -> np.ndarray:
        """(count, points, 3). The kinds take turns: those of `VIEWS`, and the paper's own "noiseless"."""
        makers: dict[str, Callable[[], np.ndarray]] = {
            "noiseless": lambda: paper_view(self._surface, self._anterior, self._rng, 0.0).points,
            "paper": lambda: self._noisy(self._nearest(self._far_viewpoint(), 0.3), 0.0),
            "near": lambda: self._noisy(self._nearest(self._near_viewpoint(), self._rng.uniform(0.2, 0.6)), 2.0),
            "camera": lambda: self._noisy(self._camera(has_table=False), 5.0),
            "cluttered": lambda: self._noisy(self._camera(has_table=True), 3.0),
            "sweep": lambda: self._noisy(self._band(), 3.0),
            "strokes": lambda: self._noisy(self._strokes(), 2.0),
        }
        drawn = (makers[kinds[number % len(kinds)]]() for number in range(count))
        return np.array([np.resize(condense(each, points), (points, 3)) for each in drawn], np.float32)

    def _far_viewpoint(self) -> np.ndarray:
        return self._points.mean(axis=0) + self._rng.uniform(150, 350) * direction_near(self._anterior, self._rng)

    def _near_viewpoint(self) -> np.ndarray:
        return self._rng.choice(self._front) + self._rng.uniform(0, 150) * direction_near(self._anterior, self._rng)

    def _nearest(self, viewpoint: np.ndarray, share: float) -> np.ndarray:
        """Of the front."""
        return self._front[np.argsort(((self._front - viewpoint) ** 2).sum(axis=1))[: int(share * len(self._front))]]

    def _seen(self) -> tuple[np.ndarray, np.ndarray]:
        """A camera's axes, and what it sees in them: across its image, and towards it."""
        axes, points = self._cameras[self._rng.integers(len(self._cameras))]
        return axes, points @ axes

    def _camera(self, has_table: bool) -> np.ndarray:
        """An elliptic window with holes and an instrument, or its shadow."""
        rng, (axes, seen) = self._rng, self._seen()
        aim = (middle := seen[:, :2].mean(axis=0)) + (rng.choice(seen)[:2] - middle) * rng.uniform(0.3, 1)
        wanted = min(rng.uniform(0.08, 0.45) * _POOL, len(seen) - 1)
        seen = seen[window(seen[:, :2] - aim, np.ones(len(seen)), wanted, rng) & ~holes(seen[:, :2], rng)]
        shaft = -instrument(seen[:, :2] - aim, -seen[:, 2].max(), rng)
        seen[:, 2] = np.maximum(seen[:, 2], shaft)
        seen = seen[np.isinf(shaft) | (rng.random() < 0.3)]
        if has_table:  # It shows beyond one side of the view.
            way, count = unit(rng.normal(size=2)), int(rng.uniform(0.03, 0.2) * len(seen)) + 1
            table = seen[np.argsort(-seen[:, :2] @ way)[:count], :2] + np.outer(rng.uniform(10, 35, count), way)
            heights = seen[:, 2].min() - rng.uniform(0, 40) + (table - aim) @ rng.normal(0, 0.2, 2)
            seen = np.vstack([seen, np.column_stack([table, heights])])
        return seen @ axes.T

    def _band(self) -> np.ndarray:
        """What a laparoscope maps on its way across."""
        rng, (axes, seen) = self._rng, self._seen()
        offsets = seen[:, :2] - seen[:, :2].mean(axis=0)
        way = unit(np.linalg.eigh(offsets.T @ offsets)[1][:, 1] + rng.normal(0, 0.3, 2)) * rng.choice([-1, 1])
        along, across = offsets @ way, offsets @ [-way[1], way[0]] + 10 * smooth_noise(offsets, 80.0, rng)
        is_swept = np.abs(across - rng.normal(0, 8)) < rng.uniform(25, 55)
        return seen[is_swept & (along <= np.quantile(along, rng.uniform(0.4, 1)))] @ axes.T

    def _strokes(self) -> np.ndarray:
        """Wavy lines side by side, as a stylus draws them."""
        rng, points = self._rng, self._nearest(self._near_viewpoint(), self._rng.uniform(0.5, 1.0))
        way = unit(np.cross(self._anterior, rng.normal(size=3)))
        across = (points @ way + 8 * smooth_noise(points, 50.0, rng)) / rng.uniform(15, 40)
        return points[np.argsort(across % 1)[: len(points) // 6]]

    def _noisy(self, points: np.ndarray, most_smooth_mm: float) -> np.ndarray:
        """A few hundred of them. A fifth of the views have no error at all."""
        rng = self._rng
        points = rng.permutation(points)[: rng.integers(250, 500)]
        if rng.random() < 0.2:
            return points
        smooth_mm = most_smooth_mm * rng.random() ** 2 * smooth_noise(points, rng.uniform(15, 60), rng)
        return points + np.outer(smooth_mm, self._anterior) + rng.normal(0, rng.uniform(0.1, 1.4), points.shape)
