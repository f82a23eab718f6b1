"""What a frame says about the liver: points on its surface, and rays that graze its outline or pass clear of it."""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from liver_completion_ros.geometry.clouds import spread_evenly
from liver_completion_ros.geometry.cropping import thin
from liver_completion_ros.geometry.range_image import JUMP_MM, View
from liver_completion_ros.geometry.transforms import polar, unit
from liver_completion_ros.patient.probe import Probe
from liver_completion_ros.registration.dents import Dent

# Where along a ray the liver may come nearest to it, from the range of the last point that was seen on the liver.
RAY_SAMPLES_MM = np.array([-3.0, 2.0, 7.0, 13.0, 20.0, 29.0])
_FREE_MM, _LEAST_POINTS = 40.0, 10
_OUTLINE_SPACING_MM = 10.0  # Rays that are closer say the same.
_tree = partial(KDTree, balanced_tree=False, compact_nodes=False)


class Rays(NamedTuple):
    places: np.ndarray = np.empty((0, 3))  # a point of each ray, beside the liver
    directions: np.ndarray = np.empty((0, 3))
    noise_mm: np.ndarray = np.empty(0)  # across the ray
    grazes: np.ndarray = np.empty(0, bool)  # whether it touches the liver; if not, it only keeps clear of it


class Observations(NamedTuple):
    points: np.ndarray  # evenly ordered, so that the first few stand for all
    view: View | None = None  # if the camera is known
    rays: Rays = Rays()
    dent: Dent | None = None  # that has been undone in the points; every explanation may correct it
    probe: Probe | None = None  # whose landmarks choose among poses

    def less(self, dent: Dent | None) -> "Observations":
        return self._replace(points=dent.undone(self.points), dent=dent) if dent else self


def passing_rays(liver: np.ndarray, others: np.ndarray, viewpoint: np.ndarray, outline: int, free: int) -> Rays:
    """Of the rays to a frame's other points, those that end well behind the liver's points beside them."""
    if len(others) < _LEAST_POINTS or len(liver) < _LEAST_POINTS:
        return Rays()
    (ways, ranges), (other_ways, other_ranges) = (polar(each - viewpoint) for each in (liver, others))
    tree, range_mm = _tree(ways), np.median(ranges)
    pixel_mm = range_mm * np.median(tree.query(ways[:: len(ways) // 200 + 1], [4])[0])
    gaps, nearest = tree.query(other_ways, distance_upper_bound=_FREE_MM / range_mm)
    near = np.isfinite(gaps)
    other_ways, gaps_mm, beside = other_ways[near], gaps[near] * range_mm, ranges[nearest[near]]
    drops_mm = other_ranges[near] - beside
    behind = drops_mm > JUMP_MM + 2 * gaps_mm
    if behind.sum() < _LEAST_POINTS:  # Stray points are no background.
        return Rays()

    # The outline runs between the first ray that ends behind, and the last that ends on the liver or its steep rim.
    rim = ~behind & (drops_mm > 0) & (gaps_mm < 3 * pixel_mm)
    front, front_ranges = np.vstack([ways, other_ways[rim]]), np.append(ranges, (beside + drops_mm)[rim])
    ways, beside = other_ways[behind], beside[behind]
    steps, last = _tree(front).query(ways)
    crowded = _tree(ways).query(ways, [4])[0][:, 0] * range_mm < 2.5 * pixel_mm
    crowded &= beside + drops_mm[behind] > front_ranges[last] + JUMP_MM
    is_next = steps * range_mm < 1.5 * pixel_mm
    grazing, clear = np.flatnonzero(crowded & is_next), np.flatnonzero(crowded & ~is_next)
    ways[grazing] = unit(ways[grazing] + front[last[grazing]])
    places = viewpoint + ways * beside[:, None]
    grazing = grazing[spread_evenly(places[grazing], outline)]
    earlier_mm = np.where(np.tri(len(grazing), k=-1), cdist(places[grazing], places[grazing]), np.inf)
    grazing = grazing[earlier_mm.min(axis=1, initial=np.inf) > _OUTLINE_SPACING_MM]
    chosen = np.concatenate([grazing, thin(clear, free)])
    noise_mm = np.full(len(chosen), np.hypot(0.5, pixel_mm / 3))
    return Rays(places[chosen], ways[chosen], noise_mm, np.arange(len(chosen)) < len(grazing))
