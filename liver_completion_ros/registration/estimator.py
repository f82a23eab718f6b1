"""The one fit: pose, deformation and the camera's own faults, and how probable they make what was observed.

Each observation has a residual: a point's distance from the deformed liver, or how far a ray clears it. It is

    cover + relief + bias + smooth error + blotch + edge error + noise,   or it is an outlier.

Explanations differ only in their priors.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from liver_completion_ros.geometry.compiled import f32
from liver_completion_ros.geometry.threads import in_parallel
from liver_completion_ros.geometry.transforms import invert, rigid, unit
from liver_completion_ros.registration.correspondences import Model
from liver_completion_ros.registration.error_model import Fields
from liver_completion_ros.registration.estimate import Estimate
from liver_completion_ros.registration.gauss_newton import (
    NOISE,
    SMOOTH,
    Anchor,
    Data,
    Linearised,
    Priors,
    Unknowns,
    gauss_newton,
)
from liver_completion_ros.registration.observations import RAY_SAMPLES_MM, Observations, Rays
from liver_completion_ros.registration.prior import Prior
from liver_completion_ros.registration.settings import Explanation, Level, Settings

# The groups of unknowns after the pose, in their order. The first four are the deformation's coefficients.
SCALE, SMEAR, BROAD, FINE, BIAS, _, BLOTCH, EDGE, BORDER, DENT, COVER, RELIEF = range(NOISE)
_IS_CAMERAS = np.isin(np.arange(NOISE), [BIAS, SMOOTH, BLOTCH, EDGE, BORDER, DENT])
_LEARNT = [BROAD, FINE, SMOOTH, BLOTCH, EDGE, BORDER]  # the groups whose scales the evidence sets
_CARRIED, _NO_ANCHOR = np.array([*_LEARNT, NOISE]), Anchor(np.eye(4), np.zeros((0, 0)))


@dataclass(frozen=True, eq=False)
class Hypothesis:
    explanation: Explanation
    T_preop_scan: np.ndarray  # may mirror
    coefficients: np.ndarray = field(default_factory=lambda: np.zeros(0))
    scales: np.ndarray = field(default_factory=lambda: np.zeros(0))  # of each group, and of the noise
    errors: np.ndarray | None = None  # the camera's, if from the same `Estimator`
    cover_mm: float | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Fit(Hypothesis):
    log_evidence: float
    dent_mm: np.ndarray
    pivot: np.ndarray  # in the pre-operative frame
    linearised: Linearised  # in a turn of the scan about `pivot` and a shift, then the coefficients, then the fields

    @property
    def inliers(self) -> np.ndarray:
        return self.linearised.inliers

    @property
    def vertices(self) -> np.ndarray:
        """The one under each point."""
        return self.linearised.vertices[: len(self.inliers)]

    @cached_property
    def is_mirrored(self) -> bool:
        return bool(np.linalg.det(self.T_preop_scan) < 0)

    @property
    def residual_mm(self) -> float:
        """The standard deviation of the points' distances from the liver, outliers apart."""
        return float(np.sqrt(np.cov(self.linearised.distances_mm, aweights=self.inliers + 1e-6)))

    def as_estimate(self, prior: Prior) -> Estimate:
        root = self.linearised.root[:, : 6 + len(self.coefficients)].astype(float)
        root[:, :6] *= -1  # The liver moves against the scan.
        return Estimate(prior, invert(self.T_preop_scan), self.coefficients, root.T @ root, self.pivot)


class Estimator:
    """For one set of observations, at one level of detail."""

    def __init__(self, model: Model, settings: Settings, observations: Observations, level: Level) -> None:
        self.model, self._settings, self.observations, self.level = model, settings, observations, level
        points, rays = observations.points[: level.points], observations.rays if level.edge_shapes else Rays()
        places = np.vstack([points, rays.places])
        self.centre, fields = points.mean(axis=0), Fields(places, len(points))
        is_ray = np.arange(len(places))[:, None] >= len(points)
        self._about, edges = np.zeros(0), fields.smooth(settings.camera.edge_spectrum, level.edge_shapes)
        self._shapes = {
            BIAS: (~is_ray).astype(f32),
            SMOOTH: fields.smooth(settings.camera.spectrum, level.smooth_shapes) * ~is_ray,
            BLOTCH: fields.blotches(level.blotches),
            EDGE: edges[:, : None if is_ray.any() else 0] * is_ray,
            BORDER: edges * fields.at_border * ~is_ray,
            DENT: (-dent.shapes(places) if (dent := observations.dent) else places[:, :0]).astype(f32),
            COVER: np.ones(is_ray.shape, f32),
            RELIEF: fields.smooth(settings.shape.relief_spectrum, level.relief_shapes or level.smooth_shapes),
        }
        along = rays.places[:, None] + RAY_SAMPLES_MM[:, None] * rays.directions[:, None]
        sights = np.empty((0, 3)) if observations.view is None else unit(observations.view.viewpoint - points)
        self._data = Data(np.vstack([points, along.reshape(-1, 3)]) - self.centre, sights, rays, np.empty((0, 0), f32))

    def again(
        self,
        points: np.ndarray,
        kept: np.ndarray,
        centre: np.ndarray,
        off_mm: float,
        about: np.ndarray,
        dents: np.ndarray,
    ) -> "Estimator":
        """For the `kept` points, measured anew and some `off_mm` away, with a prior `about` these coefficients.

        Each column of `dents` is how far a dent may press them in.
        """
        other = copy(self)
        other.centre, other._about, other.level = centre, about, self.level._replace(wary_mm=off_mm)
        other._shapes = {group: each[kept] for group, each in self._shapes.items()} | {DENT: -dents.astype(f32)}
        other._data = self._data._replace(samples=points - centre)
        return other

    def with_relief(self, shape: np.ndarray) -> "Estimator":
        """For a relief of this one shape, given at each point and ray."""
        other = copy(self)
        other._shapes = self._shapes | {RELIEF: shape[:, None]}
        return other

    def fit_all(self, starts: Sequence[Hypothesis]) -> list[Fit]:
        problems = {each: self._problem(each) for each in {start.explanation for start in starts}}
        return in_parallel(lambda start: self._fit(start, *problems[start.explanation]), starts)

    def fit(self, start: Hypothesis, anchor: Anchor | None = None, linear: bool = False) -> Fit:
        """A `linear` fit keeps the correspondences that it starts with."""
        return self._fit(start, *self._problem(start.explanation), anchor, linear)

    def _problem(self, explanation: Explanation) -> tuple[Data, Priors]:
        camera, shape = self._settings.camera, self._settings.shape
        shapes = {group: each for group, each in self._shapes.items() if group != RELIEF or explanation.relief_mm[1]}
        modes = min(self.level.modes, self.model.vertex_modes.shape[2] - 3)
        sizes = {-1: 6, SCALE: 1, SMEAR: 2, BROAD: (broad := min(modes, shape.broad_modes)), FINE: modes - broad}
        sizes |= {group: each.shape[1] for group, each in shapes.items()}
        groups = np.repeat(list(sizes), list(sizes.values()))
        means = explanation.scale[0] * (groups == SCALE) + explanation.cover_mm[0] * (groups == COVER)
        means[groups == RELIEF] = explanation.relief_mm[0]
        means[6 : 6 + len(self._about)] += self._about

        smear, offset, bias, smooth, blotch, edge, border, shares = np.array(camera.grades).T
        usual, (weights, tails), most = np.ones((len(shares), NOISE)), np.full((2, NOISE), 1e6), np.ones(NOISE)
        usual[:, [SMEAR, BIAS, SMOOTH, EDGE, BORDER]] = np.column_stack([smear, bias, smooth, edge, border])
        usual[:, BLOTCH] = np.hypot(blotch, explanation.bumps_mm)
        usual[:, COVER] = np.hypot(offset, explanation.cover_mm[1])
        usual[:, [BROAD, FINE]], usual[:, SCALE] = explanation.deformation, explanation.scale[1]
        usual[:, [DENT, RELIEF]] = self._settings.dent.depth_mm, explanation.relief_mm[1] or 1
        weights[[*_LEARNT, RELIEF]] = *shape.weights, *camera.weights, shape.relief_weight
        most[[*_LEARNT, RELIEF]] = *shape.most, *camera.most, shape.most_relief
        tails[[SCALE, SMEAR, BLOTCH]] = explanation.scale_tails, camera.smear_tails, camera.blotch_tails
        priors = Priors(groups, means, usual, weights, tails, np.log(shares), most)
        return self._data._replace(fields=np.hstack(list(shapes.values()))), priors

    def _fit(
        self, start: Hypothesis, data: Data, priors: Priors, anchor: Anchor | None = None, linear: bool = False
    ) -> Fit:
        T_scan_centred, groups, state = rigid(np.eye(3), self.centre), priors.groups, priors.means.copy()
        end, shared, cover = len(groups) - data.fields.shape[1], _IS_CAMERAS[groups], groups.searchsorted(COVER)
        state[6 : min(end, 6 + len(start.coefficients))] = start.coefficients[: end - 6]
        if start.errors is not None and len(start.errors) == np.count_nonzero(shared):
            state[shared] = start.errors
        state[cover] = start.explanation.cover_mm[0] if start.cover_mm is None else start.cover_mm
        state[cover + 1 :] = 0  # The relief: or the first step would take the points under it for outliers.
        scales = np.concatenate([priors.usual[len(priors.usual) // 2], [self.level.wary_mm]])
        if len(start.scales):
            scales[_CARRIED] = start.scales[_CARRIED]
        anchor = anchor._replace(T_preop_scan=anchor.T_preop_scan @ T_scan_centred) if anchor else _NO_ANCHOR
        problem = self.model, data, priors, anchor, self._settings.noise, self.level, linear
        T = start.T_preop_scan @ T_scan_centred
        log_evidence, (T, state, scales), linearised = gauss_newton(*problem, Unknowns(T, state, scales))
        T_centred_scan, dent_mm = rigid(np.eye(3), -self.centre), state[groups == DENT]
        found = start.explanation, T @ T_centred_scan, state[6:end], scales, state[shared], state[cover]
        return Fit(*found, log_evidence=log_evidence, dent_mm=dent_mm, pivot=T[:3, 3], linearised=linearised)
