"""The stages by which a sweep's map grew, and their pictures."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from liver_completion_ros.geometry.cropping import thin
from liver_completion_ros.reports import layers
from liver_completion_ros.reports.lens import framing, into_surface, looking_along
from liver_completion_ros.reports.overlay import LIVER

_SIZE, _PICTURES, _MOST_POINTS = (384, 288), 6, 8000
_GROWTH = 1.12  # from one stage to the next, so that a few dozen reach from a stamp's area to a room's
_CELL_MM, _NEIGHBOURS = 2.5, 24


class Stage(NamedTuple):
    time_s: float
    area_cm2: float
    points: np.ndarray


class MapGrowth:
    def __init__(self) -> None:
        self._stages: list[Stage] = []

    def add(self, time_s: float, points: np.ndarray | None) -> None:
        if points is None or len(points := thin(points[np.isfinite(points).all(axis=1)], _MOST_POINTS)) < 100:
            return
        stages, stage = self._stages, Stage(time_s, _area_cm2(points), points.astype(np.float32))
        if stages and stage.area_cm2 <= 1.02 * stages[-1].area_cm2:
            return
        if len(stages) > 1 and stages[-1].area_cm2 < _GROWTH * stages[-2].area_cm2:
            stages.pop()  # It was kept only as the largest so far.
        stages.append(stage)

    def pictures(self) -> list[tuple[Stage, np.ndarray]]:
        """Empty if the map never grew. Each is framed on its own, since a moving camera's frame moves the map."""
        if not self._stages or self._stages[-1].area_cm2 < _GROWTH * self._stages[0].area_cm2:
            return []
        areas = np.array([stage.area_cm2 for stage in self._stages])
        nearest = np.abs(areas - np.linspace(areas[0], areas[-1], _PICTURES)[:, None]).argmin(axis=1)
        stages = [self._stages[number] for number in np.unique(nearest)]
        rotation = looking_along(into_surface(stages[-1].points, None), np.array([0.0, -1.0, 0.0]))
        lenses = [framing(stage.points, rotation, _SIZE) for stage in stages]
        distances = [
            (stage.points.mean(axis=0) - lens.eye) @ rotation[:, 2] for stage, lens in zip(stages, lenses, strict=True)
        ]
        half_width_mm = max(lens.slope * distance for lens, distance in zip(lenses, distances, strict=True))
        pictures = []
        for stage, lens, distance in zip(stages, lenses, distances, strict=True):
            lens = replace(lens, slope=half_width_mm / distance)
            pictures.append((stage, np.array(layers.shaded_cloud(lens, stage.points, LIVER))))
        return pictures


def _area_cm2(points: np.ndarray) -> float:
    """Each point stands for its share of the disc that holds its neighbours, which is wider than a camera's noise."""
    points = points[np.unique(np.floor(points / _CELL_MM) @ [2.0**32, 2.0**16, 1], return_index=True)[1]]
    radii = KDTree(points).query(thin(points, 300), [min(_NEIGHBOURS + 1, len(points))])[0]
    return float(len(points) * np.pi * np.median(radii) ** 2 / _NEIGHBOURS / 100)
