"""Go-ICP (Yang et al., 2016): the rigid pose with the least trimmed RMS on a distance field, over all poses.

This is the outer branch and bound, over cubes of rotation vectors; `goicp_bounds` nests the one over translations in
it. Cubes are bounded in rounds, on every core, and the best pose changes only between rounds. So with a work budget
the result does not depend on the number of threads or on their timing.
"""

import math
import time
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy.spatial.transform import Rotation

from liver_completion_ros.geometry.clouds import spread_evenly
from liver_completion_ros.geometry.distance_field import DistanceField
from liver_completion_ros.geometry.transforms import random_rotations, rigid
from liver_completion_ros.registration.search.goicp_bounds import Bounder
from liver_completion_ros.registration.search.icp import icp_many

DEFAULT_TOLERANCE_MM = 1.0
DEFAULT_BUDGET = 250_000_000  # work is counted in look-ups of the field

_ROUND_WORK = 1_000_000
_ICP_WEIGHT, _CUBE_WEIGHT = 4, 3  # an ICP step, and setting up a cube, cost about this many look-ups a point
_SCOUT_POINTS, _SCOUT_ITERATIONS, _POLISH_ITERATIONS = 32, 15, 50
_SCATTERED_STARTS, _SCATTERED_ROUNDS = 512, 24
_FIRST_STARTS = 128  # enough for a whole surface, though not for a patch
_CORNERS = np.array(list(product((-1.0, 1.0), repeat=3)))
_HALF_SIDE, _LOWER = 3, 4  # a cube is a row: its centre, then these


@dataclass(frozen=True, eq=False)
class GoIcpResult:
    T_preop_scan: np.ndarray
    rms_mm: float  # trimmed
    lower_bound_mm: float  # no pose has a lower RMS
    gap_mm: float  # sqrt(rms^2 - lower_bound^2): Go-ICP's gap in mean squared error, as a length
    proven: bool  # the gap is within the tolerance; otherwise the budget or the deadline ended the search
    work: int


def go_icp(
    points: np.ndarray,
    field: DistanceField,
    T_preop_scan_start: np.ndarray | None = None,
    *,
    trim: float = 0.1,
    tolerance_mm: float = DEFAULT_TOLERANCE_MM,
    budget: int | None = None,
    deadline_s: float | None = None,
) -> GoIcpResult:
    """Search until the gap is within `tolerance_mm`, `budget` is spent or `deadline_s` seconds have passed.

    With neither limit, `DEFAULT_BUDGET` applies. The round under way is finished, so a limit is passed by a little.
    """
    if len(points) == 0 or not np.isfinite(points).all():
        raise ValueError("Go-ICP needs points, all of them finite")
    end = math.inf if deadline_s is None else time.monotonic() + deadline_s
    most_work = budget if budget is not None else DEFAULT_BUDGET if deadline_s is None else math.inf
    centre = points.mean(axis=0)
    start = rigid(np.eye(3), field.centre)
    if T_preop_scan_start is not None:
        start = T_preop_scan_start @ rigid(np.eye(3), centre)

    search = _Search(points - centre, field, start, trim, tolerance_mm)
    rng, rounds = np.random.default_rng(0), 0
    while len(search.cubes) and search.work < most_work and time.monotonic() < end:
        if rounds < 2 * _SCATTERED_ROUNDS and rounds % 2 == 0:
            search.scatter(_SCATTERED_STARTS if rounds else _FIRST_STARTS, rng)
        else:
            search.branch()
        rounds += 1

    lower_mm = float(search.cubes[:, _LOWER].min(initial=search.cutoff_mm))
    proven, gap_mm = len(search.cubes) == 0, math.sqrt(max(search.rms_mm**2 - lower_mm**2, 0))
    T_preop_scan, gap_mm = search.pose @ rigid(np.eye(3), -centre), min(gap_mm, tolerance_mm) if proven else gap_mm
    return GoIcpResult(T_preop_scan, search.rms_mm, lower_mm, gap_mm, proven, search.work)


def warm_up_go_icp(field: DistanceField) -> None:
    """Compiles or loads every kernel and surveys the field, so that the first search does not wait for either."""
    search = _Search(np.eye(3), field, np.eye(4), 0.0, 0.0)
    search.bounder.bound(np.eye(3)[None], np.ones(1), np.zeros(1), 1.0)


class _Search:
    """The best pose so far, and the cubes of rotations that may still hold one that is better by the tolerance."""

    def __init__(self, points: np.ndarray, field: DistanceField, start: np.ndarray, trim: float, tolerance_mm: float):
        self._points, self._field, self._trim, self._tolerance_mm = points, field, trim, tolerance_mm
        self._scouts = points[spread_evenly(points, _SCOUT_POINTS)]
        self.bounder = Bounder(points, field, trim)
        self._work_per_parent = 1000.0 * len(points)
        self.pose, self.rms_mm, self.work = start, math.inf, 0
        self._polish(start[None])
        # Cubes as large as these are too blurred to be ruled out, so bounding starts with their parts.
        self._keep_open(_split(_split(_split(np.array([[0, 0, 0, np.pi, 0]])))))

    @property
    def cutoff_mm(self) -> float:
        return math.sqrt(max(self.rms_mm**2 - self._tolerance_mm**2, 0))

    def scatter(self, count: int, rng: np.random.Generator) -> None:
        """ICP from random poses. It proves nothing, but the sooner the best pose is known, the more gets pruned."""
        rotations = random_rotations("SO3", count, rng)
        self._scout(rotations, self.bounder.random_translations(rotations, self.rms_mm, rng))
        self._keep_open(self.cubes)

    def branch(self) -> None:
        """Split the cubes with the lowest bounds (the largest, among those at zero), and bound their parts."""
        work_before = self.work
        # Rounds grow with the list of cubes, so that handling the list stays a small part of the work.
        count = min(math.ceil((_ROUND_WORK + 100 * len(self.cubes)) / self._work_per_parent), len(self.cubes))
        urgency = np.where(self.cubes[:, _LOWER] > 0, self.cubes[:, _LOWER], -self.cubes[:, _HALF_SIDE])
        chosen = np.flatnonzero(urgency <= np.partition(urgency, count - 1)[count - 1])
        chosen = chosen[np.argsort(urgency[chosen], kind="stable")[:count]]
        parts = _split(self.cubes[chosen])
        rotations = Rotation.from_rotvec(parts[:, :3]).as_matrix()
        bounds = self.bounder.bound(rotations, parts[:, _HALF_SIDE], parts[:, _LOWER], self.cutoff_mm)
        parts[:, _LOWER] = bounds.lower_mm
        self.work += bounds.look_ups + _CUBE_WEIGHT * len(parts) * len(self._points)
        best = np.argsort(bounds.misfit_mm, kind="stable")[: len(parts) // 16 + 1]
        best = best[bounds.lower_mm[best] < self.cutoff_mm]
        if len(best):
            self._scout(rotations[best], bounds.translation[best])
        self._keep_open(np.concatenate([np.delete(self.cubes, chosen, axis=0), parts]))
        self._work_per_parent = max((self.work - work_before) / count, self._work_per_parent / 2)

    def _scout(self, rotations: np.ndarray, translations: np.ndarray) -> None:
        """Lower the upper bound: ICP on a few points from many starts, then on all points from the best results."""
        starts = np.tile(np.eye(4), (len(rotations), 1, 1))
        starts[:, :3, :3], starts[:, :3, 3] = rotations, translations
        poses, rms_mm = self._icp(self._scouts, starts, _SCOUT_ITERATIONS)
        best = np.argsort(rms_mm, kind="stable")[: len(starts) // 32 + 1]
        # The first start goes in as it is: as cubes shrink it nears the optimum, whatever the few points suggest.
        poses, rms_mm = self._icp(self._points, np.concatenate([poses[best], starts[:1]]), 6)
        best = np.argsort(rms_mm, kind="stable")[:2]
        self._polish(poses[best[rms_mm[best] < 1.2 * self.rms_mm]])

    def _polish(self, starts: np.ndarray) -> None:
        for pose, rms_mm in zip(*self._icp(self._points, starts, _POLISH_ITERATIONS), strict=True):
            if rms_mm < self.rms_mm:
                self.pose, self.rms_mm = pose, float(rms_mm)

    def _icp(self, points: np.ndarray, starts: np.ndarray, iterations: int) -> tuple[np.ndarray, np.ndarray]:
        self.work += _ICP_WEIGHT * len(starts) * len(points) * (iterations + 1)
        return icp_many(points, self._field, starts, iterations, self._trim)

    def _keep_open(self, cubes: np.ndarray) -> None:
        self.cubes = np.compress(cubes[:, _LOWER] < self.cutoff_mm, cubes, axis=0)


def _split(cubes: np.ndarray) -> np.ndarray:
    """Each cube's eighths, but for those outside the ball of radius pi, which holds every rotation."""
    parts = np.repeat(cubes, 8, axis=0)
    parts[:, _HALF_SIDE] /= 2
    parts[:, :3] += np.tile(_CORNERS, (len(cubes), 1)) * parts[:, _HALF_SIDE, None]
    return parts[np.linalg.norm(np.abs(parts[:, :3]) - parts[:, _HALF_SIDE, None], axis=1) <= np.pi]
