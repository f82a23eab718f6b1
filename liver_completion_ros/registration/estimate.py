"""Where the liver is, what shape it has, and how sure that is."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.transforms import apply, cross_matrices, invert, moved_about, step_about
from liver_completion_ros.geometry.warp import Warp
from liver_completion_ros.registration.dents import Dent, pressed
from liver_completion_ros.registration.local_error import Bump, LocalError
from liver_completion_ros.registration.prior import Prior

# The ball that holds 90% of a round Gaussian, in units of its RMS radius: sqrt(chi2(0.9, 3) / 3).
BOUND_PER_RMS = 1.4435
_MOST_STEPS = 30
_DENT_ERROR = 0.35  # of the motion that a dent causes: only its surface is seen


@dataclass(frozen=True, eq=False)
class Estimate:
    """A pre-operative point p is at `T_scan_preop (p + modes(p) @ coefficients)`."""

    prior: Prior
    T_scan_preop: np.ndarray  # the best rigid fit to the deformed volume
    coefficients: np.ndarray
    # Of a turn of the liver about `pivot` and a shift, both in its own frame, then of the coefficients.
    covariance: np.ndarray
    pivot: np.ndarray
    model_error_mm: float = 0.0  # along each axis: the part of the shift's deviation that the modes miss
    dents: tuple[Dent, ...] = ()  # in the liver as the modes deform it
    # What probe points have measured of that. Its unknowns come last in the covariance.
    local: LocalError | None = None
    bumps: tuple[Bump, ...] = ()

    @cached_property
    def warp(self) -> Warp:
        return self.prior.warp(self.coefficients)

    @cached_property
    def shape(self) -> Surface:
        """The deformed liver, in the frame that `T_scan_preop` starts from."""
        return self.prior.surface.moved(self.deform)

    def move(self, points_preop: np.ndarray) -> np.ndarray:
        return apply(self.T_scan_preop, self.deform(points_preop))

    def deform(self, points_preop: np.ndarray) -> np.ndarray:
        return pressed(self.warp.move(points_preop), self.dents) + sum(bump.at(points_preop) for bump in self.bumps)

    def origins(self, points: np.ndarray) -> np.ndarray:
        """The inverse of `move`."""
        found = own = apply(invert(self.T_scan_preop), points)
        for _ in range(_MOST_STEPS):
            found = found + 0.8 * (miss := own - self.deform(found))
            if np.abs(miss).max(initial=0) < 0.01:
                break
        return found

    def error_bound_mm(self, points_preop: np.ndarray) -> np.ndarray:
        """For each point, a radius meant to hold its true place 90% of the time."""
        return self.place(points_preop, self.prior.modes_at(points_preop))[1]

    def place(self, points_preop: np.ndarray, modes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`move` and `error_bound_mm`, given the prior's modes at the points."""
        jacobian, left_out = self.jacobian(points_preop, modes)
        variances = np.einsum("nik,nik->n", jacobian @ self.covariance, jacobian) + 3 * left_out
        dented = pressed(bent := points_preop + modes[..., : len(self.coefficients)] @ self.coefficients, self.dents)
        variances += _DENT_ERROR**2 * ((dented - bent) ** 2).sum(axis=1)
        dented = dented + sum(bump.at(points_preop) for bump in self.bumps)
        return apply(self.T_scan_preop, dented), BOUND_PER_RMS * np.sqrt(variances)

    def jacobian(self, points_preop: np.ndarray, modes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How the points move with each unknown, and the variance along each axis that no unknown holds."""
        parts = [_rigid_jacobian(points_preop - self.pivot), modes[..., : len(self.coefficients)]]
        if self.local is None:
            return np.concatenate(parts, axis=2), np.zeros(len(points_preop))
        local, left_out = self.local.jacobian(points_preop)
        return np.concatenate([*parts, local], axis=2), left_out

    @property
    def pose_covariance(self) -> np.ndarray:
        """Of the liver frame's origin (mm) and then of turns about the scan's axes (rad), as ROS orders them."""
        jacobian = np.vstack([_rigid_jacobian(-self.pivot[None])[0], np.eye(3, 6)])
        jacobian = (self.T_scan_preop[:3, :3] @ jacobian.reshape(2, 3, 6)).reshape(6, 6)
        return jacobian @ self.covariance[:6, :6] @ jacobian.T

    def made_rigid(self, T_scan_preop: np.ndarray) -> Estimate:
        """That pose with no deformation, and with bounds that are wider by how far that lies from this estimate."""
        rigid = replace(self, T_scan_preop=T_scan_preop, coefficients=0 * self.coefficients, dents=())
        step = self.step_to(rigid) if np.linalg.det(self.T_scan_preop) > 0 else np.zeros(1)  # A mirror is refused.
        return replace(rigid, covariance=self.covariance + np.outer(step, step))

    def step_to(self, other: Estimate) -> np.ndarray:
        """The turn, shift and change of coefficients that lead from this estimate to `other`."""
        T = invert(self.T_scan_preop) @ other.T_scan_preop
        return np.concatenate([step_about(T, self.pivot), other.coefficients - self.coefficients])

    def stepped(self, step: np.ndarray) -> Estimate:
        T = self.T_scan_preop @ moved_about(step, self.pivot)
        return replace(self, T_scan_preop=T, coefficients=self.coefficients + step[6:])


def _rigid_jacobian(levers: np.ndarray) -> np.ndarray:
    """How points at `levers` from a pivot move with a small turn about it, and a shift: (n, 3, 6)."""
    turns = -cross_matrices(levers)
    return np.concatenate([turns, np.broadcast_to(np.eye(3), turns.shape)], axis=2)
