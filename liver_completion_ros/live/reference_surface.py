"""The surface that tracking follows: the registered liver, plus what the registration left unexplained.

Frames of one view share their errors, so a fit to the bare model would slide whenever a part of the view is hidden.
Here each frame is read at the same sites, less each site's first residual. What is fitted is then only the change
since the registration, and errors cannot add up from frame to frame.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from liver_completion_ros.geometry.compiled import f32, kernel
from liver_completion_ros.geometry.cropping import thin
from liver_completion_ros.geometry.transforms import apply, frame_along, invert, polar, unit
from liver_completion_ros.registration.correspondences import Model, deformed, match
from liver_completion_ros.registration.dents import Dent, pressed, undented
from liver_completion_ros.registration.estimator import Hypothesis
from liver_completion_ros.registration.settings import Tracking

_NEIGHBOURS, _LEAST_COSINE = 6, 0.2
_STRIPS = 1000  # on either side of the view's middle, evenly in the sine of the angle


class Liver(NamedTuple):
    """One state of it."""

    fit: Hypothesis
    dents: tuple[Dent, ...]


@dataclass(frozen=True, eq=False)
class Reading:
    """What a cloud shows along each site's ray."""

    seen: np.ndarray  # the sites that it ends on
    points: np.ndarray  # the mean of its points at each
    heights_mm: np.ndarray  # of those above their sites
    normals: np.ndarray
    variances: np.ndarray  # of each mean
    noise_mm: float  # of one point
    is_whole: np.ndarray  # whether a site has its points on every side, and none before or behind it
    hidden: int  # how many sites it ends before
    through: int  # and behind

    @property
    def off_mm(self) -> float:
        return float(np.linalg.norm(self.heights_mm) / np.sqrt(max(len(self.seen), 1)))

    def less_rigid_motion(self) -> np.ndarray:
        """The heights that no small turn and shift explains."""
        rows = np.hstack([np.cross(self.points - self.points.mean(axis=0), self.normals), self.normals])
        return self.heights_mm - rows @ np.linalg.lstsq(rows, self.heights_mm, 1e-3)[0]

    @property
    def unhidden_share(self) -> float:
        return len(self.seen) / max(len(self.seen) + self.hidden + self.through, 1)

    @property
    def see_through_share(self) -> float:
        return self.through / max(len(self.seen) + self.through, 1)


class ReferenceSurface:
    """Its sites are spread over the whole liver. One is known from when it is first seen."""

    def __init__(self, model: Model, sites: np.ndarray, own: Tracking) -> None:
        """`sites` are vertices of the model."""
        self._model, self._own, self._vertices = model, own, sites
        self.at_rest, self._normals = model.vertices[sites], model.normals[sites]
        gaps_mm, self._neighbours = KDTree(self.at_rest).query(self.at_rest, range(2, _NEIGHBOURS + 2))
        self._radius_mm = float(np.median(gaps_mm[:, 0]))
        self.known, (self.offsets_mm, self.variances) = np.zeros(len(sites), bool), np.zeros((2, len(sites)))

    def start(self, liver: Liver, on_liver: np.ndarray, cloud: np.ndarray, viewpoint: np.ndarray | None) -> Reading:
        """From the registered `cloud`, of which the fit took the points `on_liver`."""
        T, coefficients = liver.fit.T_preop_scan, liver.fit.coefficients
        self._viewpoint = None if viewpoint is None else apply(T, viewpoint)
        points = undented(apply(T, thin(on_liver, 2000)), liver.dents)
        facing = self.facing(KDTree(self.bent(coefficients)).query(thin(points, 200))[1])
        heights_mm = match(self._model, points, coefficients, facing, under := np.full(len(points), -1), True)[0]
        gaps_mm, nearest = KDTree(self._model.vertices[under]).query(self.at_rest)
        near = np.flatnonzero(gaps_mm < 0.6 * self._radius_mm)
        self.offsets_mm[near] = heights_mm[nearest[near]]
        reading = self.look(cloud, viewpoint, liver, self._own.gate_mm, near)
        self._learn(reading, liver, np.ones(len(reading.seen), bool))
        return reading

    def is_seen_anew(self, viewpoint: np.ndarray | None, liver: Liver) -> bool:
        """Whether the camera has moved so far that its errors no longer fall on the same tissue."""
        if viewpoint is None or self._viewpoint is None:
            return viewpoint is not None
        range_mm = np.linalg.norm(self.at_rest - self._viewpoint, axis=1).min()
        return bool(
            np.linalg.norm(apply(liver.fit.T_preop_scan, viewpoint) - self._viewpoint)
            > self._own.moved_share * range_mm
        )

    def extend(self, cloud: np.ndarray, viewpoint: np.ndarray, liver: Liver) -> None:
        """To the sites beside the known ones, where the cloud goes on as they do."""
        beside = self.known[self._neighbours]
        new = np.flatnonzero(~self.known & (beside.sum(axis=1) >= 2))
        self.offsets_mm[new] = np.average(self.offsets_mm[self._neighbours[new]], 1, beside[new]) if len(new) else 0
        reading = self.look(cloud, viewpoint, liver, self._own.gate_mm, new)
        self._learn(reading, liver, reading.is_whole & (np.abs(reading.heights_mm) < self._own.continues_mm))

    def _learn(self, reading: Reading, liver: Liver, chosen: np.ndarray) -> None:
        if len(sites := reading.seen[chosen]):
            points = undented(apply(liver.fit.T_preop_scan, reading.points[chosen]), liver.dents)
            facing, under = self.facing(sites), self._vertices[sites]
            self.offsets_mm[sites] = match(self._model, points, liver.fit.coefficients, facing, under, False)[0]
            self.known[sites], self.variances[sites] = True, reading.variances[chosen]

    def facing(self, sites: np.ndarray) -> np.ndarray:
        return unit(self._normals[sites].sum(axis=0))

    def around(self, sites: np.ndarray) -> np.ndarray:
        """Which sites are these or their neighbours."""
        chosen = np.zeros_like(self.known)
        chosen[sites] = chosen[self._neighbours[sites]] = True
        return chosen

    def bent(self, coefficients: np.ndarray) -> np.ndarray:
        return deformed(self._model, self._vertices, coefficients)[0]

    def placed(self, liver: Liver, among: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """These sites and their normals, in the cloud's frame."""
        sites, normals = deformed(self._model, self._vertices[among], liver.fit.coefficients)
        T, normals = invert(liver.fit.T_preop_scan), unit(normals)
        sites = pressed(sites, liver.dents) + self.offsets_mm[among, None] * normals
        return apply(T, sites), normals @ T[:3, :3].T

    def look(
        self,
        cloud: np.ndarray,
        viewpoint: np.ndarray | None,
        liver: Liver,
        gate_mm: float,
        among: np.ndarray | None = None,
    ) -> Reading:
        """At the known sites, or those given. With no camera, each is looked at along its normal."""
        sites, normals = self.placed(liver, among := np.flatnonzero(self.known) if among is None else among)
        ways = -normals if viewpoint is None else unit(sites - viewpoint)
        facing = (ways * normals).sum(axis=1) < -_LEAST_COSINE
        among, sites, normals, ways = among[facing], sites[facing], normals[facing], ways[facing]
        xyz, spans = _strips(cloud, viewpoint, sites, self._radius_mm)
        sums = _gather(xyz, np.hstack([sites, ways, normals], dtype=f32), spans, f32(self._radius_mm), f32(gate_mm)).T
        seen = 3 * sums[0] > np.maximum(sums[1], sums[2])
        hidden, through = (int((~seen & (sums[a] > sums[b])).sum()) for a, b in ((1, 2), (2, 1)))
        weights, before, behind, squared_weights, squared_heights, *moments = sums[:, seen]
        means, shares, normals = (moments / weights).T, squared_weights / weights**2, normals[seen]
        heights, along = (means * normals).sum(axis=1), (means * ways[seen]).sum(axis=1)
        noise = max((squared_heights - weights * heights**2).sum(), 0) / (weights @ (1 - shares) + 1e-3)
        is_whole = ((means**2).sum(axis=1) - along**2 < 0.1 * self._radius_mm**2) & (before + behind < weights / 20)
        found = sites[seen] + means, heights, normals, noise * shares, noise**0.5
        return Reading(among[seen], *found, is_whole, hidden, through)


def _strips(
    cloud: np.ndarray, viewpoint: np.ndarray | None, sites: np.ndarray, radius_mm: float
) -> tuple[np.ndarray, np.ndarray]:
    """The points as three rows, sorted across the view; and for each site, the span of those near its ray."""
    if viewpoint is None or len(cloud) == 0 or len(sites) == 0:
        return np.ascontiguousarray(cloud.T, f32), np.tile([0, len(cloud)], (len(sites), 1))
    (ways, ranges), across = polar(sites - viewpoint), frame_along(sites.mean(axis=0) - viewpoint)[:, 0]
    xyz, starts = _sorted_across(np.ascontiguousarray(cloud, float), viewpoint.astype(float), across.copy())
    limits = _STRIPS * (1 + (ways @ across)[:, None] + np.outer(radius_mm / ranges, [-1.1, 1.1])) + [0, 1]
    return xyz, starts.take(limits.astype(int), mode="clip")


@kernel("Tuple((f4[:, ::1], i8[::1]))(f8[:, ::1], f8[::1], f8[::1])", fastmath=True, error_model="numpy")
def _sorted_across(cloud: np.ndarray, eye: np.ndarray, across: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A counting sort by strip. Also where each strip starts, and the last one ends."""
    strips, counts = np.empty(len(cloud), np.int32), np.zeros(2 * _STRIPS + 2, np.int64)
    (ex, ey, ez), (ax, ay, az), xyz = eye, across, np.empty((3, len(cloud)), f32)
    for i in range(len(cloud)):
        x, y, z = cloud[i, 0] - ex, cloud[i, 1] - ey, cloud[i, 2] - ez
        strips[i] = _STRIPS * (1 + (x * ax + y * ay + z * az) / np.sqrt(x * x + y * y + z * z + 1e-6))
    for i in range(len(cloud)):
        strips[i] = min(max(strips[i], 0), 2 * _STRIPS)  # for a point that is not finite
        counts[strips[i]] += 1
    places = counts.cumsum()
    for i in range(len(cloud)):
        places[strips[i]] -= 1
        for axis in range(3):
            xyz[axis, places[strips[i]]] = cloud[i, axis]
    return xyz, places


@kernel("f8[:, ::1](f4[:, ::1], f4[:, ::1], i8[:, ::1], f4, f4)", fastmath=True, error_model="numpy")
def _gather(xyz: np.ndarray, sites: np.ndarray, spans: np.ndarray, radius_mm: float, gate_mm: float) -> np.ndarray:
    """Sums over the points around each site's ray: the weights of those on the surface, before it and behind it; and
    of the first, their squared weights, squared heights and places."""
    sums, zero = np.empty((len(sites), 8)), f32(0)
    for k in range(len(sites)):
        sx, sy, sz, wx, wy, wz, nx, ny, nz = sites[k]
        on = before = behind = squared = heights = mx = my = mz = zero
        xs, ys, zs = (
            xyz[0, spans[k, 0] : spans[k, 1]],
            xyz[1, spans[k, 0] : spans[k, 1]],
            xyz[2, spans[k, 0] : spans[k, 1]],
        )
        for i in range(len(xs)):
            x, y, z = xs[i] - sx, ys[i] - sy, zs[i] - sz
            along, height = x * wx + y * wy + z * wz, x * nx + y * ny + z * nz
            weight = max(f32(1) - (x * x + y * y + z * z - along * along) / (radius_mm * radius_mm), zero)
            own = weight if (abs(height) < gate_mm) & (abs(along) < radius_mm + gate_mm + gate_mm) else zero
            on, squared, heights = on + own, squared + own * own, heights + own * height * height
            mx, my, mz = mx + own * x, my + own * y, mz + own * z
            before += weight - own if along < zero else zero
            behind += weight - own if along > zero else zero
        for column, total in enumerate((on, before, behind, squared, heights, mx, my, mz)):
            sums[k, column] = total
    return sums
