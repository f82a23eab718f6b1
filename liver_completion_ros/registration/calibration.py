"""Sets the verdict's thresholds and the bounds' scale from held-out simulations."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize

from liver_completion_ros.registration.inference import DISTANT_MM, Evidence
from liver_completion_ros.registration.verdict import Calibration, doubtful_fit, likeness_terms

# The bounds promise 90%. They are calibrated to a little more, as they hold less often for another simulator's livers.
COVERAGE = 0.92
_MOST_MEAN_BOUND_MM = 24.0
_STRANGERS_LET_IN = 0.05


@dataclass(frozen=True, eq=False)
class HeldOutFit:
    """A simulated scan of this liver, fitted. Errors and raw bounds are at points that fill its volume."""

    evidence: Evidence
    errors_mm: np.ndarray
    raw_bounds_mm: np.ndarray


def calibrate(
    for_thresholds: Sequence[HeldOutFit], strangers: Sequence[Evidence], for_bounds: Sequence[HeldOutFit]
) -> Calibration:
    """`strangers` are fits to things that are not this liver. The two sets of trials must share no deformation."""
    limits = _thresholds(for_thresholds, strangers)
    accepted = [trial for trial in for_bounds if not doubtful_fit(trial.evidence, limits)] or for_bounds
    return replace(limits, bound_scale=conformal_scale([t.errors_mm / t.raw_bounds_mm for t in accepted]))


def conformal_scale(ratios: Sequence[np.ndarray]) -> float:
    """The least factor on the raw bounds that covers a random target of a new scan with probability `COVERAGE`.

    Split conformal prediction, with the scan as the unit: its targets err together, so n counts scans.
    """
    level = min(COVERAGE * (len(ratios) + 1) / len(ratios), 1.0)
    return float(np.quantile(np.concatenate(ratios), level, method="higher"))


def _thresholds(trials: Sequence[HeldOutFit], strangers: Sequence[Evidence]) -> Calibration:
    right = [trial.evidence for trial in trials if trial.errors_mm.mean() <= DISTANT_MM] or [trials[0].evidence]
    wrong = [trial.evidence for trial in trials if trial.errors_mm.mean() > DISTANT_MM] + list(strangers)

    def low(name: str, quantile: float = 0.03) -> float:
        return float(np.quantile([getattr(evidence, name) for evidence in right], quantile))

    def high(name: str) -> float:
        return low(name, 0.97)

    right_terms, wrong_terms = (np.array([likeness_terms(evidence) for evidence in each]) for each in (right, wrong))
    weights = _separate(right_terms, wrong_terms)
    return Calibration(
        # Outside what the simulations held, nothing is known of the errors: allow a little beyond, no more.
        least_visible_share=0.8 * low("visible_share"),
        least_inlier_share=0.85 * low("inlier_share"),
        least_over_any_surface=float(np.clip(low("over_any_surface"), 0, 10)),
        least_over_rival=float(np.clip(low("over_rival"), 8, 15)),
        likeness_weights=tuple(weights.tolist()),
        least_likeness=float(np.quantile(wrong_terms @ weights, 1 - _STRANGERS_LET_IN)),
        wide_share=1.5 * low("visible_share"),
        most_noise_mm=1.1 * high("noise_mm"),
        most_deformation=1.4 * high("deformation"),
        most_disagreement_mm=min(1.3 * high("disagreement_mm"), 0.75 * DISTANT_MM),
        most_mean_bound_mm=_MOST_MEAN_BOUND_MM,
        bound_scale=1.0,
    )


def _separate(right: np.ndarray, wrong: np.ndarray) -> np.ndarray:
    """Logistic regression with no negative weight, so that better evidence can never cause a refusal."""

    def loss(unknowns: np.ndarray) -> float:
        weights, offset = unknowns[:-1], unknowns[-1]
        misses = np.logaddexp(0, -(right @ weights + offset)).mean() + np.logaddexp(0, wrong @ weights + offset).mean()
        return float(misses + 0.02 * weights @ weights)

    terms = right.shape[1]
    return minimize(loss, np.zeros(terms + 1), bounds=[(0, None)] * terms + [(None, None)]).x[:-1]
