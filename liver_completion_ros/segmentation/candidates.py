"""Which points of a whole frame might be the liver.

This only proposes, and knows nothing of the patient: it takes the table away, splits the rest at gaps and creases,
and joins what an instrument's shadow has cut apart. The registration's verdict decides.
"""

from __future__ import annotations

from copy import copy
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import combinations

import numpy as np
from scipy.spatial import KDTree

from liver_completion_ros.geometry.clouds import local_planes
from liver_completion_ros.geometry.cropping import thin
from liver_completion_ros.geometry.range_image import RangeImage, View
from liver_completion_ros.geometry.threads import in_parallel
from liver_completion_ros.geometry.topology import components
from liver_completion_ros.geometry.transforms import lengths, own_frame, polar, unit

MAX_CANDIDATES = 5
MAX_POINTS, DENSE_POINTS = 60_000, 1000
MOST_AT_EDGES = 0.3
MAX_LIVER_WIDTH_MM = 360.0
MIN_WIDTH_MM = 22.0  # anything narrower is an instrument or a scrap
MIN_SAMPLES = 40
VOXEL_MM = 4.0
NEIGHBOURS = 20
ON_SURFACE_MM = 3.0
MIN_TABLE_WIDTH_MM = 200.0  # no liver is flat over such a length
MAX_SHADOW_MM = 30.0
NEAR_MM, FAR_MM = 8.0, 25.0  # from a fitted liver
CREASE_ANGLES_DEG = (28.0, 16.0)  # how far normals may turn within a neighbourhood


class Segments:
    """A frame's points, split into smooth pieces. A group of samples is a boolean mask."""

    def __init__(self, points: np.ndarray, viewpoint: np.ndarray | None = None, is_one_view: bool = True) -> None:
        self.points = thin(points.compress(np.isfinite(points @ np.ones(3)), axis=0), MAX_POINTS)
        viewpoint, self._at_edges = (
            _camera(self.points, viewpoint) if is_one_view else (None, np.zeros(len(self.points), bool))
        )
        self.view = None if viewpoint is None else View(self.points, viewpoint)
        self.samples, self._sample_of_point, self._pieces = self.points, np.arange(len(self.points)), list[np.ndarray]()
        self.candidates = [np.ones(len(self.points), bool)]  # The likeliest first; a segmented cloud is that, whole.
        if len(self.points) >= MIN_SAMPLES:
            samples, sample_of_point = _Samples.of(self.points)
            if len(samples.points) >= MIN_SAMPLES:
                self.samples, self._sample_of_point, self._normals = samples.points, sample_of_point, samples.normals
                self.candidates, self._pieces = _candidates(samples, viewpoint)

    def without_camera(self) -> Segments:
        other = copy(self)
        other.view, other._at_edges = None, np.zeros_like(self._at_edges)
        return other

    def points_of(self, group: np.ndarray) -> np.ndarray:
        """Less those at jumps in depth, which are among the `others`."""
        return self.points.compress(group[self._sample_of_point] & ~self._at_edges, axis=0)

    def others(self, group: np.ndarray) -> np.ndarray:
        return self.points.compress(~group[self._sample_of_point] | self._at_edges, axis=0)

    def on_liver(self, candidate: np.ndarray, distances_mm: np.ndarray, normals: np.ndarray) -> np.ndarray:
        """The candidate as a fit corrects it, given each sample's distance from the fitted liver and the normal there.

        A piece joins or leaves whole. Were single samples chosen by how well they fit, any liver would fit.
        """
        near, kept = np.abs(distances_mm) < NEAR_MM, candidate.copy()
        if self._pieces:
            near &= np.abs(np.einsum("ij,ij->i", normals, self._normals)) > np.cos(np.radians(40))
            if self.view:  # What belongs to no smooth piece may be an instrument's edge, smeared by the camera.
                kept &= distances_mm < NEAR_MM
            kept |= near & (np.abs(distances_mm) < NEAR_MM / 2)
        for piece in self._pieces:
            share = near[piece].mean()
            kept[piece] = share > 0.6 or (share > 0.2 and candidate[piece].mean() > 0.5)
        # What is seen inside the liver is a dent's floor.
        return (kept & (distances_mm < FAR_MM)) | (distances_mm < -NEAR_MM)


def _camera(points: np.ndarray, viewpoint: np.ndarray | None) -> tuple[np.ndarray | None, np.ndarray]:
    """The camera's position if the cloud can have been seen from there, and which points lie at its edges.

    With none given it may be the origin, for a cloud that lies along +z as in a camera's own frame.
    """
    nowhere = np.zeros(len(points), bool)
    if len(points) < DENSE_POINTS or (viewpoint is None and unit(np.median(points[::10], axis=0))[2] < 0.9):
        return viewpoint, nowhere
    viewpoint = np.zeros(3) if viewpoint is None else viewpoint
    edges = RangeImage(points, viewpoint).at_depth_edges()
    return (viewpoint, edges) if edges.mean() < MOST_AT_EDGES else (None, nowhere)


def _candidates(samples: _Samples, viewpoint: np.ndarray | None) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The groups that might be the liver, and the finest pieces."""
    everything, background = np.ones(len(samples.points), bool), _flat_background(samples)
    pieces = in_parallel(partial(_smooth_pieces, samples, ~background), CREASE_ANGLES_DEG)
    promise = _promise(samples, viewpoint)

    def ranked_by_promise(groups: list[np.ndarray]) -> list[np.ndarray]:
        return sorted(filter(samples.could_be_liver, groups), key=lambda group: -promise[group].sum())

    groups = ranked_by_promise([group for each in pieces for group in _join_across_shadows(samples, each)])
    # A liver whose lobes meet in a crease is several pieces, and so is a scan with holes.
    # A single piece is tried too, for an organ may have been joined to it.
    wholes = [np.any(pieces[0], axis=0)] if pieces[0] else []
    ranked = [*groups[:1], *ranked_by_promise(wholes), *ranked_by_promise(pieces[-1])[:1], *groups[1:]]
    if samples.could_be_liver(everything):
        ranked.insert(1 if background.any() else 0, everything)
    return _distinct(ranked)[:MAX_CANDIDATES] or [everything], [*pieces[-1], *[background][: int(background.any())]]


def explained_points(count: int, distances_mm: np.ndarray, scale_mm: float) -> float:
    """Ranks candidates of `count` points by their distances from a liver: size helps, but a foreign part costs more."""
    return count * float(np.exp(-((distances_mm / scale_mm) ** 2) / 2).sum() / max(len(distances_mm), 1)) ** 4


@dataclass(frozen=True, eq=False)
class _Samples:
    """The cloud at an even density, with less noise."""

    points: np.ndarray
    normals: np.ndarray  # of either sign
    neighbours: np.ndarray  # (n, NEIGHBOURS), nearest first
    roughness_mm: np.ndarray  # of each neighbourhood about its plane

    @classmethod
    def of(cls, cloud: np.ndarray) -> tuple[_Samples, np.ndarray]:
        # The grid turns with the cloud, so that the frame that it is given in does not change the pieces.
        along = own_frame(thin(cloud, DENSE_POINTS))[:3, :3].T @ cloud.T
        cells = ((along - along.min(axis=1, keepdims=True)) / VOXEL_MM).astype(np.int64)
        _, sample_of_point, counts = np.unique([1 << 40, 1 << 20, 1] @ cells, return_inverse=True, return_counts=True)
        points = np.column_stack([np.bincount(sample_of_point, axis) for axis in cloud.T]) / counts[:, None]
        return cls(points, *local_planes(points, NEIGHBOURS)), sample_of_point

    @cached_property
    def alignment(self) -> np.ndarray:
        """The least cosine between each normal and its neighbours'."""
        return np.abs(np.einsum("kni,ni->kn", self.normals.take(self.neighbours.T, axis=0), self.normals)).min(axis=0)

    @cached_property
    def tolerance_mm(self) -> float:
        return max(ON_SURFACE_MM, 3 * float(np.median(self.roughness_mm)))

    def widths(self, group: np.ndarray) -> np.ndarray:
        """Along the group's principal axes, longest first, without its last few points at either end."""
        points = self.points.compress(group, axis=0).T
        low, high = np.quantile(np.linalg.eigh(np.cov(points))[1].T[::-1] @ points, [0.02, 0.98], axis=1)
        return high - low

    def could_be_liver(self, group: np.ndarray) -> bool:
        return group.sum() >= MIN_SAMPLES and self.widths(group)[0] <= MAX_LIVER_WIDTH_MM


def _flat_background(samples: _Samples) -> np.ndarray:
    """Tables, floors and walls: planes too long to be part of a liver."""
    background, tolerance = np.zeros(len(samples.points), bool), samples.tolerance_mm
    for _ in range(3):
        free = np.flatnonzero(~background)
        seeds, voters = thin(free, 60), thin(free, 1500)
        if len(free) < MIN_SAMPLES:
            break
        heights = samples.points[voters] @ samples.normals[seeds].T
        heights -= np.einsum("ij,ij->i", samples.points[seeds], samples.normals[seeds])
        seed = seeds[np.argmax((np.abs(heights) < tolerance).sum(axis=0))]
        centre, normal = samples.points[seed], samples.normals[seed]
        for _ in range(4):
            on_plane = ~background & (np.abs((samples.points - centre) @ normal) < tolerance)
            level = on_plane & (np.abs(samples.normals @ normal) > np.cos(np.radians(15)))
            if level.sum() < MIN_SAMPLES:
                return background
            centre = samples.points[level].mean(axis=0)
            normal = np.linalg.eigh(np.cov(samples.points[level].T))[1][:, 0]
        if samples.widths(level)[0] < MIN_TABLE_WIDTH_MM or level.sum() < 0.7 * on_plane.sum():
            break
        background |= on_plane
    return background


def _smooth_pieces(samples: _Samples, among: np.ndarray, crease_deg: float) -> list[np.ndarray]:
    """Regions without a step or a crease, the largest first."""
    points, normals, neighbours = samples.points, samples.normals, samples.neighbours
    tolerance = samples.tolerance_mm
    smooth = among & (samples.alignment > np.cos(np.radians(crease_deg))) & (samples.roughness_mm < tolerance / 1.5)
    near = neighbours[:, 1:9]
    rows, columns = np.nonzero(smooth[:, None] & smooth[near])
    labels = components(np.column_stack([rows, near[rows, columns]]), len(points))
    labels[~smooth | (np.bincount(labels)[labels] < MIN_SAMPLES / 2)] = -1

    # The liver's edges pin its pose, so each piece takes back the samples around it that continue its surface.
    planes = normals.copy()
    for _ in range(4):
        free = np.flatnonzero(among & (labels < 0))
        steps = np.abs(np.einsum("ijk,ijk->ij", points[near[free]] - points[free, None], planes[near[free]]))
        steps[labels[near[free]] < 0] = np.inf
        reached = steps.min(axis=1) < tolerance
        taken, takers = free[reached], near[free, steps.argmin(axis=1)][reached]
        labels[taken] = labels[takers]
        planes[taken] = np.where(samples.roughness_mm[taken, None] < tolerance / 1.5, normals[taken], planes[takers])

    sizes = np.bincount(labels[labels >= 0])
    pieces = [labels == label for label in np.argsort(-sizes, kind="stable")[:12] if sizes[label] >= MIN_SAMPLES]
    return [piece for piece in pieces if samples.widths(piece)[1] >= MIN_WIDTH_MM]


def _join_across_shadows(samples: _Samples, pieces: list[np.ndarray]) -> list[np.ndarray]:
    """Unite pieces that continue one another's surface across a gap."""
    members = [np.flatnonzero(piece) for piece in pieces]
    trees = [KDTree(samples.points[each]) for each in members]
    joined = []
    for a, b in combinations(range(len(pieces)), 2):
        smaller = thin(members[b], 400)
        gaps, nearest = trees[a].query(samples.points[smaller], distance_upper_bound=MAX_SHADOW_MM)
        i, j = members[a][nearest[np.isfinite(gaps)]], smaller[np.isfinite(gaps)]
        cosines = np.einsum("ij,ij->i", samples.normals[i], samples.normals[j])
        between = (samples.normals[i] + np.sign(cosines)[:, None] * samples.normals[j]) / 2
        steps = np.einsum("ij,ij->i", samples.points[i] - samples.points[j], between)  # zero along any arc
        continues = (np.abs(cosines) > np.cos(np.radians(35))) & (np.abs(steps) < samples.tolerance_mm)
        if continues.sum() >= max(5, len(continues) / 2):
            joined.append((a, b))
    labels = components(np.array(joined, int).reshape(-1, 2), len(pieces))
    return [np.any([pieces[k] for k in np.flatnonzero(labels == label)], axis=0) for label in np.unique(labels)]


def _promise(samples: _Samples, viewpoint: np.ndarray | None) -> np.ndarray:
    """Of each sample. The liver is the largest organ, and a camera is likely to be near it and aimed at it."""
    if viewpoint is None:
        return np.ones(len(samples.points))
    ways, ranges = polar(samples.points - viewpoint)
    off_centre = lengths(ways - np.median(ways, axis=0))
    return np.exp(-((off_centre / (np.median(off_centre) + 1e-9)) ** 2)) / np.maximum(ranges, 1.0)


def _distinct(groups: list[np.ndarray]) -> list[np.ndarray]:
    kept: list[np.ndarray] = []
    for group in groups:
        if all((group & other).sum() < 0.9 * (group | other).sum() for other in kept):
            kept.append(group)
    return kept
