"""What earlier frames said about the pose and the shape, as a quadratic cost that fades with time.

It holds the frames alone and no prior, so that the prior counts once however many frames there have been.
"""

from typing import NamedTuple

import numpy as np

from liver_completion_ros.registration.estimator import Fit
from liver_completion_ros.registration.gauss_newton import Anchor

_CERTAIN = 1e6


class Recall(NamedTuple):
    """In a step from the last fit: a turn, a shift and a change of the coefficients, as the estimator orders them."""

    information: np.ndarray
    slope: np.ndarray

    @classmethod
    def certain(cls, size: int) -> "Recall":
        return cls(_CERTAIN * np.eye(size), np.zeros(size))

    @classmethod
    def of(cls, fit: Fit) -> "Recall":
        """Of one frame, whatever the camera's errors and the dents were."""
        at, size = fit.linearised, 6 + len(fit.coefficients)
        rows = at.rows.astype(float)
        slope = np.concatenate([at.residuals @ rows[:, :size], at.gradient[size:]])
        return cls(*marginal(rows.T @ rows, slope, at.precision[size:]))

    def loosened(self, deviations: np.ndarray) -> "Recall":
        """After each unknown has drifted by this much: the inverse of (inverse(information) + drift's variance)."""
        widened = np.eye(len(deviations)) + self.information * deviations**2
        both = np.linalg.solve(widened, np.column_stack([self.information, self.slope]))
        return Recall((both[:, :-1] + both[:, :-1].T) / 2, both[:, -1])

    def stepped(self, step: np.ndarray) -> "Recall":
        return self._replace(slope=self.slope + self.information @ step)

    def plus(self, other: "Recall") -> "Recall":
        return Recall(self.information + other.information, self.slope + other.slope)

    def renewed(self, frame: "Recall", share: float) -> "Recall":
        """With this share of a new frame, which displaces what was known of the same things.

        Frames of one view share their errors, and all share those of the registered one. So however long a view
        lasts, it is recalled with half the information of one frame: there, A = 3 A (A + B)^-1 B.
        """
        share, both = min(share, 1 / 3), frame.information + self.information + 1e-6 * np.eye(len(self.slope))
        displaced = 3 * frame.information @ np.linalg.solve(both, np.column_stack([self.information, self.slope]))
        information = self.information + share * (frame.information - (displaced[:, :-1] + displaced[:, :-1].T) / 2)
        return Recall(information, self.slope + share * (frame.slope - displaced[:, -1]))

    def anchor(self, T_preop_scan: np.ndarray, coefficients: np.ndarray, damper: np.ndarray) -> Anchor:
        """Given the fit that it is a step from. The `damper` is a further precision on that fit's pose."""
        precision = self.information + np.diag(np.pad(damper, (0, len(coefficients))))
        return Anchor(T_preop_scan, precision, self.slope - self.information[:, 6:] @ coefficients)


def marginal(hessian: np.ndarray, slope: np.ndarray, precision: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The cost of the first unknowns, with the last ones, whose prior has this precision, at their best."""
    size = len(slope) - len(precision)
    gain = np.linalg.solve(hessian[size:, size:] + np.diag(precision), hessian[size:, :size]).T
    return hessian[:size, :size] - gain @ hessian[size:, :size], slope[:size] - gain @ slope[size:]
