"""Where the liver is, what shape it has, and how sure that is."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.spatial.transform import Rotation

from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.transforms import apply, cross_matrices, invert, turned_covariance
from liver_completion_ros.geometry.warp import Warp
from liver_completion_ros.registration.prior import Prior

# The ball that holds 90% of a round Gaussian, in units of its RMS radius: sqrt(chi2(0.9, 3) / 3).
BOUND_PER_RMS = 1.4435


@dataclass(frozen=True, eq=False)
class Estimate:
    """A pre-operative point p is at `T_scan_preop (p + modes(p) @ coefficients)`."""

    prior: Prior
    T_scan_preop: np.ndarray  # the best rigid fit to the deformed volume
    coefficients: np.ndarray
    # Of a turn of the liver about `pivot` and a shift, both in its own frame, then of the coefficients.
    covariance: np.ndarray
    pivot: np.ndarray
    residual_mm: float  # RMS distance of the measured points from the liver, outliers apart

    @cached_property
    def warp(self) -> Warp:
        return self.prior.warp(self.coefficients)

    @cached_property
    def shape(self) -> Surface:
        """The deformed liver, in the frame that `T_scan_preop` starts from."""
        return self.prior.surface.with_vertices(self.warp.move(self.prior.surface.vertices))

    def move(self, points_preop: np.ndarray) -> np.ndarray:
        return apply(self.T_scan_preop, self.warp.move(points_preop))

    def error_bound_mm(self, points_preop: np.ndarray) -> np.ndarray:
        """For each point, a radius meant to hold its true place 90% of the time."""
        modes = self.prior.modes_at(points_preop)[..., : len(self.coefficients)]
        jacobian = np.concatenate([_rigid_jacobian(points_preop - self.pivot), modes], axis=2)
        return BOUND_PER_RMS * np.sqrt(np.einsum("nik,nik->n", jacobian @ self.covariance, jacobian))

    @property
    def pose_covariance(self) -> np.ndarray:
        """Of the liver frame's origin (mm) and then of turns about the scan's axes (rad), as ROS orders them."""
        jacobian = np.vstack([_rigid_jacobian(-self.pivot[None])[0], np.eye(3, 6)])
        return turned_covariance(jacobian @ self.covariance[:6, :6] @ jacobian.T, self.T_scan_preop[:3, :3])

    def at(self, T_scan_preop: np.ndarray) -> Estimate:
        """The same deformation at another pose."""
        return replace(self, T_scan_preop=T_scan_preop)

    def scaled(self, factor: float) -> Estimate:
        """With every bound `factor` times as wide."""
        return replace(self, covariance=factor**2 * self.covariance)

    def exchanged_for(self, other: Estimate) -> Estimate:
        """`other`, with this estimate's bounds widened by how far apart the two are."""
        step = self.step_to(other)
        return replace(other, covariance=self.covariance + np.outer(step, step))

    def made_rigid(self, T_scan_preop: np.ndarray) -> Estimate:
        return self.exchanged_for(replace(self, T_scan_preop=T_scan_preop, coefficients=0 * self.coefficients))

    def step_to(self, other: Estimate) -> np.ndarray:
        """The turn, shift and change of coefficients that lead from this estimate to `other`."""
        T = invert(self.T_scan_preop) @ other.T_scan_preop
        turn = Rotation.from_matrix(T[:3, :3]).as_rotvec()
        return np.concatenate([turn, apply(T, self.pivot) - self.pivot, other.coefficients - self.coefficients])

    def stepped(self, step: np.ndarray) -> Estimate:
        T = np.eye(4)
        T[:3, :3] = Rotation.from_rotvec(step[:3]).as_matrix()
        T[:3, 3] = self.pivot + step[3:6] - T[:3, :3] @ self.pivot
        return replace(self, T_scan_preop=self.T_scan_preop @ T, coefficients=self.coefficients + step[6:])


def _rigid_jacobian(levers: np.ndarray) -> np.ndarray:
    """How points at `levers` from a pivot move with a small turn about it, and a shift: (n, 3, 6)."""
    turns = -cross_matrices(levers)
    return np.concatenate([turns, np.broadcast_to(np.eye(3), turns.shape)], axis=2)
