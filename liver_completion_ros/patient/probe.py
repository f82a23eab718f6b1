"""Points from a tracked stylus or from tracked ultrasound, and what each is named after."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from liver_completion_ros.errors import InputError
from liver_completion_ros.geometry.clouds import quick_tree
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.patient.anatomy import Anatomy, Landmarks

LIVER = "liver"
MOST_POINTS = 10_000
_SAMPLES_PER_MM2, _MOST_SAMPLES = 1.0, 60_000


class ProbeAccuracy(NamedTuple):
    """Standard deviations along each axis, for a hand-held tool."""

    landmark_mm: float = 2.5
    structure_mm: float = 2.0
    liver_mm: float = 1.5


@dataclass(frozen=True, eq=False)
class Probe:
    names: tuple[str, ...]
    points: np.ndarray  # as measured, in the scan's frame
    noise_mm: np.ndarray
    places: tuple[np.ndarray | Surface, ...]  # for each: its pre-operative landmark, or the surface that it lies on

    @property
    def is_landmark(self) -> np.ndarray:
        return np.array([isinstance(place, np.ndarray) for place in self.places], bool)

    @property
    def landmarks(self) -> np.ndarray:
        """Pre-operative, of the points that are landmarks."""
        return np.array([place for place in self.places if isinstance(place, np.ndarray)]).reshape(-1, 3)

    def __len__(self) -> int:
        return len(self.names)

    def __add__(self, other: "Probe") -> "Probe":
        points, noise_mm = np.vstack([self.points, other.points]), np.append(self.noise_mm, other.noise_mm)
        return Probe(self.names + other.names, points, noise_mm, self.places + other.places)

    def __getitem__(self, chosen: np.ndarray) -> "Probe":
        """By their indices."""
        names, places = (tuple(each[index] for index in chosen) for each in (self.names, self.places))
        return Probe(names, self.points[chosen], self.noise_mm[chosen], places)  # type: ignore[arg-type]

    def nearest(self, guesses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each point's pre-operative place near its guess, and the surface's normal there; zero for a landmark."""
        found, normals = np.empty_like(guesses), np.zeros_like(guesses)
        found[self.is_landmark] = self.landmarks
        for surface in {place for place in self.places if isinstance(place, Surface)}:
            own, (tree, ways) = np.array([place is surface for place in self.places]), _sampled(surface)
            index = tree.query(guesses[own])[1]
            found[own], normals[own] = tree.data[index], ways[index]
        return found, normals


def named_probe(
    names: Sequence[str], points: np.ndarray, anatomy: Anatomy, targets: Landmarks, accuracy: ProbeAccuracy
) -> Probe:
    """Letter case does not count. A name that is both a landmark's and a structure's is the structure if it repeats."""
    if len(names) > MOST_POINTS:
        raise InputError(f"{len(names):,} probe points are too many: the limit is {MOST_POINTS:,}")
    if len(names) != len(points) or not (np.abs(points) < 1e7).all():
        raise InputError("a probe point needs a name and three finite numbers")
    if not all(0 < each < 100 for each in accuracy):
        raise InputError("a probe's accuracy must lie between 0 and 100 mm")
    surfaces = [*anatomy.structures.items(), (LIVER, anatomy.liver)]
    own, found = anatomy.landmarks, dict[str, np.ndarray | Surface]()
    for name in dict.fromkeys(names):
        marks = _called(name, list(zip(targets.names, targets.points, strict=True)))
        marks = marks or _called(name, list(zip(own.names, own.points, strict=True)))
        parts = _called(name, surfaces)[:1]
        if len(matches := (parts or marks) if names.count(name) > 1 else (marks or parts)) != 1:
            known = ", ".join(dict.fromkeys([*targets.names[:20], *own.names[:20], *(each for each, _ in surfaces)]))
            cause = "is the name of several landmarks" if matches else f"is none of: {known}"
            raise InputError(f"the probe point {name!r} {cause}")
        found[name] = matches[0]
    places = tuple(found[name] for name in names)
    kinds = [0 if isinstance(place, np.ndarray) else 2 if place is anatomy.liver else 1 for place in places]
    return Probe(tuple(names), points, np.array(accuracy)[np.array(kinds, int)], places)


def _called(name: str, named: Sequence[tuple[str, np.ndarray | Surface]]) -> list[np.ndarray | Surface]:
    exact = [each for known, each in named if known == name]
    return exact or [each for known, each in named if known.casefold().split() == name.casefold().split()]


@lru_cache(maxsize=16)
def _sampled(surface: Surface) -> tuple[KDTree, np.ndarray]:
    count = int(np.clip(_SAMPLES_PER_MM2 * surface.area_mm2, 1000, _MOST_SAMPLES))
    points, normals = surface.sample(count, np.random.default_rng(0))
    return quick_tree(points), normals
