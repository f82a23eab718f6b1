"""Whether a fit may be used, and if not, what the user can do about it."""

from dataclasses import astuple, dataclass, replace

import numpy as np

from liver_completion_ros.registration.inference import DISTANT_MM, Evidence

LEAST_POINTS = 100
_LEAST_WIDTH_MM = 40.0
_LEAST_RELIEF_PER_NOISE = 1.5
_WAIVED_WIDENING = 1.35  # on simulations, from holding 92% of the targets to holding 97%
_SHOW_MORE = "show more of the liver, above all its lower edge and the notch"


@dataclass(frozen=True)
class Calibration:
    """Thresholds that `calibration` sets from one patient's held-out simulations."""

    least_visible_share: float
    least_inlier_share: float
    least_over_any_surface: float
    least_over_rival: float
    likeness_weights: tuple[float, ...]
    least_likeness: float
    wide_share: float
    most_noise_mm: float
    most_deformation: float
    most_disagreement_mm: float
    most_mean_bound_mm: float
    bound_scale: float  # takes the fit's own standard deviations to honest ones


def likeness_terms(evidence: Evidence) -> np.ndarray:
    """Each is higher for this liver than for another; their weighted sum is the likeness."""
    return np.array(
        [
            np.arcsinh(evidence.over_any_surface / 20),
            np.log1p(np.clip(evidence.over_rival, 0, 300) / 10),
            -np.log(evidence.noise_mm),
            -np.log(max(evidence.deformation, 1)),
            -np.log(evidence.raw_bound_mm),
            -np.log(np.clip(evidence.disagreement_mm, 5, 40)),
        ]
    )


def unusable_scan(points: np.ndarray, liver_size_mm: float) -> str:
    """Why no fit is even tried; empty if one is. `points` are condensed, `liver_size_mm` is its box's diagonal."""
    if len(points) < LEAST_POINTS:
        return f"too few points: {len(points)} distinct ones, and {LEAST_POINTS} are needed; check the crop"
    centred = points - points.mean(axis=0)
    low, high = np.quantile(centred @ np.linalg.eigh(centred.T @ centred)[1], [0.05, 0.95], axis=0)
    _, width, length = high - low
    if width < _LEAST_WIDTH_MM:
        return f"the scan is too small: {length:.3g} by {width:.3g} mm; check its units, or {_SHOW_MORE}"
    if length > 1.2 * liver_size_mm:
        return f"the scan is not this liver: it is {length:.0f} mm long; check its units, or crop it to the liver"
    return ""


def refusal(
    evidence: Evidence, limits: Calibration, volume_bounds_mm: np.ndarray, target_bounds_mm: np.ndarray, most_mm: float
) -> str:
    """Why a fit may not be used; empty if it may. `limits` are from `limits_for`, and the bounds scaled by them."""
    return doubtful_fit(evidence, limits) or too_uncertain(volume_bounds_mm, target_bounds_mm, limits, most_mm)


def doubtful_fit(evidence: Evidence, limits: Calibration) -> str:
    """Why the fit may be altogether wrong; empty if it may not."""
    # Every comparison with NaN is false, so it would pass every check below.
    if np.isnan(np.hstack(astuple(limits))).any():
        return "the bundle's calibration is incomplete: run `prepare` again"
    if np.isnan(astuple(evidence)).any():
        return "the fit failed on this scan"
    if evidence.inlier_share < limits.least_inlier_share:
        return (
            f"the scan is not this liver alone: {1 - evidence.inlier_share:.0%} of it misses the fitted surface; "
            "crop it to the liver, and check that the bundle is this patient's"
        )
    if evidence.visible_share < limits.least_visible_share:
        return (
            f"the scan is too small: it covers {evidence.visible_share:.0%} of the surface, "
            f"and {limits.least_visible_share:.0%} are needed; {_SHOW_MORE}"
        )
    corroborated = _corroborated(evidence, limits)
    if evidence.over_any_surface < limits.least_over_any_surface and not corroborated:
        return f"the scan is not this liver, or a featureless part of it: any smooth surface fits as well; {_SHOW_MORE}"
    if evidence.over_rival < limits.least_over_rival:
        return f"ambiguous: two poses over {DISTANT_MM:.0f} mm apart fit about equally well; {_SHOW_MORE}"
    if likeness_terms(evidence) @ limits.likeness_weights < limits.least_likeness and not corroborated:
        return (
            "the scan is not this liver, or is too distorted to tell: another liver would fit about as well; "
            f"check that the bundle is this patient's, or {_SHOW_MORE}"
        )
    if evidence.over_bare_liver > 0:
        return (
            "the scan has the liver's shape, but swollen by about a centimetre: "
            "lift the drape, or check the camera's scale"
        )
    return ""


def limits_for(evidence: Evidence, limits: Calibration) -> Calibration:
    """A scan that passes only as corroborated is unlike those that calibrated the bounds, so it gets wider ones."""
    if not doubtful_fit(evidence, replace(limits, wide_share=np.inf)):
        return limits
    return replace(
        limits,
        bound_scale=_WAIVED_WIDENING * limits.bound_scale,
        most_mean_bound_mm=_WAIVED_WIDENING * limits.most_mean_bound_mm,
    )


def _corroborated(evidence: Evidence, limits: Calibration) -> bool:
    """Whether a scan that is too poor to prove itself in detail is borne out as a whole.

    A real camera's errors are not Gaussian, which costs the liver more odds than it costs a surface that may take any
    shape. But another object is seldom wide, far from every quadric, fitted with no more noise and deformation than
    this liver's own scans need, and put in the same place by the network, all at once.
    """
    return (
        evidence.visible_share >= limits.wide_share
        and evidence.relief_mm >= _LEAST_RELIEF_PER_NOISE * evidence.noise_mm
        and evidence.noise_mm <= limits.most_noise_mm
        and evidence.deformation <= limits.most_deformation
        and evidence.disagreement_mm <= limits.most_disagreement_mm
    )


def too_uncertain(
    volume_bounds_mm: np.ndarray, target_bounds_mm: np.ndarray, limits: Calibration, most_mm: float
) -> str:
    """Why a fit that is right in the main is still too loose to use; empty if it is not."""
    if not volume_bounds_mm.mean() <= limits.most_mean_bound_mm:
        return (
            f"the pose can slide: the liver may be {volume_bounds_mm.mean():.0f} mm from where it seems; {_SHOW_MORE}"
        )
    widest = target_bounds_mm.max(initial=volume_bounds_mm.mean())
    if not widest <= most_mm:
        return (
            f"an error bound of {widest:.1f} mm is above max_error_bound_mm ({most_mm:g}); look closer to the targets"
        )
    return ""
