"""The surface that tracking follows: the registered liver, plus what the registration left unexplained.

Frames of one view share their errors, so a fit to the bare model would slide whenever a part of the view is hidden.
Here each frame is fitted to the same sites, less each site's first residual. What is fitted is then only the change
since the registration, whose size the evidence sets: none, in a still scene. Errors cannot add up from frame to frame.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial import KDTree

from liver_completion_ros.geometry.clouds import condense
from liver_completion_ros.geometry.compiled import f32, kernel
from liver_completion_ros.geometry.transforms import apply, invert, unit
from liver_completion_ros.live.frames import Frame
from liver_completion_ros.registration.correspondences import match
from liver_completion_ros.registration.estimate import Estimate
from liver_completion_ros.registration.estimator import Estimator, Fit, Hypothesis
from liver_completion_ros.registration.gauss_newton import Anchor
from liver_completion_ros.registration.observations import Observations
from liver_completion_ros.registration.registrar import Registrar


@dataclass(frozen=True, eq=False)
class Sight:
    """What a frame shows along each site's ray."""

    seen: np.ndarray  # which sites it ends on; the others are hidden, or seen through
    points: np.ndarray  # the mean of those at each site that is seen
    visible_share: float
    see_through_share: float  # of the sites that are not hidden
    noise_mm: float  # of one point
    variances: np.ndarray  # of each mean
    off_mm: float  # the RMS height of the means above their sites


@dataclass(frozen=True, eq=False)
class Change:
    fit: Fit
    sight: Sight
    misfit_mm: float  # what is left beyond noise


class ReferenceSurface:
    def __init__(
        self, registrar: Registrar, estimate: Estimate, liver: np.ndarray, has_camera: bool, frame: Frame
    ) -> None:
        """`liver` holds those points of the `frame` that gave `estimate`."""
        model, own, T_preop_scan = registrar.model, registrar.settings.tracking, invert(estimate.T_scan_preop)
        self._own, self._estimate, self._has_camera = own, estimate, has_camera
        about = estimate.coefficients[: 3 + own.level.modes]
        self.registered = Hypothesis(own.change, T_preop_scan, about)
        places = apply(T_preop_scan, condense(liver, min(own.level.points, len(liver) // 2)))
        priors = registrar.settings._replace(noise=own.noise, camera=own.camera, shape=own.shape)
        self._estimator = Estimator(model, priors, Observations(places), own.level)

        under = KDTree(estimate.shape.vertices).query(places)[1]
        facing = unit(model.normals[under].sum(axis=0))
        self._normals = match(model, places, about, facing, under, True)[1]
        self._modes = model.vertex_modes[under, :, : len(about)]
        self._at_rest, self._radius_mm = places - self._modes @ about, np.median(KDTree(places).query(places, [2])[0])

        self._usable = np.ones(len(places), bool)
        sight = self._look(frame, self.registered, own.gate_mm)
        self._usable, (self._offsets_mm, self._variances) = sight.seen, np.zeros((2, len(places)))
        offsets_mm = match(model, apply(T_preop_scan, sight.points), about, facing, under[sight.seen], True)[0]
        self._offsets_mm[sight.seen], self._variances[sight.seen] = offsets_mm, sight.variances
        self.offset_rms_mm, self.area_mm2 = np.sqrt(np.mean(self._offsets_mm**2)), sight.seen.sum() * self._radius_mm**2

    def follow(self, frame: Frame, last: Hypothesis, wide: bool) -> Change | None:
        """None if too little is seen. A `wide` fit first reaches, rigidly, for a liver that has moved far."""
        own, start = self._own, last
        for gate_mm in (*own.wide_gates_mm * wide, *[own.gate_mm] * 3):
            if (sight := self._look(frame, start, gate_mm)).seen.sum() < own.least_sites:
                return None
            if gate_mm > own.gate_mm:
                rigid = self._fit(
                    sight, Hypothesis(own.rigid, start.T_preop_scan, start.coefficients), last.coefficients
                )
                start = replace(last, T_preop_scan=rigid.T_preop_scan)
                continue
            start = fit = self._fit(sight, start, self.registered.coefficients)
            if sight.off_mm < own.settled_mm + 2 * np.sqrt(sight.variances.mean()):
                break
        excess = np.mean(fit.linearised.distances_mm**2 - sight.variances - self._variances[sight.seen])
        return Change(fit, sight, float(np.sqrt(max(excess, 0.0))))

    def as_cover(self, change: Change) -> Fit | None:
        """The rival to any change: that something has come to lie on the liver. None if no site has risen."""
        start = Hypothesis(self._own.cover, change.fit.T_preop_scan, change.fit.coefficients)
        moves = (self._sites(start) - self._sites(self.registered)) @ self.registered.T_preop_scan[:3, :3].T
        if (moves * self._normals).sum(axis=1).max() < self._own.least_cover_mm:
            return None
        return self._fit(change.sight, start, self.registered.coefficients)

    def estimate(self, fit: Fit) -> Estimate:
        """Its covariance is that of the change alone."""
        whole, own = self._estimate, fit.as_estimate(self._estimate.prior)
        coefficients, covariance = whole.coefficients.copy(), np.zeros_like(whole.covariance)
        coefficients[: len(own.coefficients)] = own.coefficients
        covariance[: len(own.covariance), : len(own.covariance)] = own.covariance
        return replace(whole, T_scan_preop=own.T_scan_preop, coefficients=coefficients, covariance=covariance)

    def _fit(self, sight: Sight, start: Hypothesis, about: np.ndarray) -> Fit:
        T, seen = start.T_preop_scan, sight.seen
        points = sight.points - self._offsets_mm[seen, None] * self._normals[seen] @ T[:3, :3]
        estimator = self._estimator.again(points, seen, apply(invert(T), self._estimate.pivot), sight.off_mm, about)
        moved_mm = np.sqrt(max(sight.off_mm**2 - np.mean(sight.variances + self._variances[seen]), 0))
        step = np.repeat(self._own.step, 3) * max(moved_mm / self._own.still_mm, 1)
        anchor = None if start.explanation == self._own.cover else Anchor(T, np.diag(step**-2.0))
        return estimator.fit(replace(start, errors=None, cover_mm=None), anchor)

    def _sites(self, state: Hypothesis) -> np.ndarray:
        return apply(invert(state.T_preop_scan), self._at_rest + self._modes @ state.coefficients.astype(f32))

    def _look(self, frame: Frame, state: Hypothesis, gate_mm: float) -> Sight:
        """With no camera, each site is looked at along its normal."""
        sites, xyz = self._sites(state), np.ascontiguousarray(frame.points.T, f32)
        normals = self._normals @ state.T_preop_scan[:3, :3]
        ways = unit(sites - frame.viewpoint) if self._has_camera else -normals
        sums = _gather(xyz, np.hstack([sites, ways, normals], dtype=f32), f32(self._radius_mm), f32(gate_mm)).T
        seen = self._usable & (3 * sums[0] > np.maximum(sums[1], sums[2]))
        through = (self._usable & ~seen & (sums[2] > sums[1])).sum()
        weights, _, _, squared_weights, squared_heights, *moments = sums[:, seen]
        means, shares = (moments / weights).T, squared_weights / weights**2
        heights = (means * normals[seen]).sum(axis=1)
        noise = max((squared_heights - weights * heights**2).sum(), 0) / (weights @ (1 - shares) + 1e-3)
        off_mm = float(np.linalg.norm(heights) / np.sqrt(max(len(heights), 1)))
        visible, through = seen.sum() / max(self._usable.sum(), 1), through / max(through + seen.sum(), 1)
        return Sight(seen, sites[seen] + means, visible, through, noise**0.5, noise * shares, off_mm)


@kernel("f8[:, ::1](f4[:, ::1], f4[:, ::1], f4, f4)", fastmath=True, error_model="numpy")
def _gather(xyz: np.ndarray, sites: np.ndarray, radius_mm: float, gate_mm: float) -> np.ndarray:
    """Sums over the points around each site's ray: the weights of those on the surface, before it and behind it; and
    of the first, their squared weights, squared heights and places."""
    sums, zero = np.empty((len(sites), 8)), f32(0)
    for k in range(len(sites)):
        sx, sy, sz, wx, wy, wz, nx, ny, nz = sites[k]
        on = before = behind = squared = heights = mx = my = mz = zero
        for i in range(xyz.shape[1]):
            x, y, z = xyz[0, i] - sx, xyz[1, i] - sy, xyz[2, i] - sz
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
