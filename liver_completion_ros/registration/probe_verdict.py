"""A registration given probe points too; and one from probe points alone, where a camera has nothing to say."""

from dataclasses import replace
from itertools import product

import numpy as np

from liver_completion_ros.geometry.clouds import condense
from liver_completion_ros.geometry.threads import in_parallel, one_blas_thread
from liver_completion_ros.geometry.transforms import invert
from liver_completion_ros.patient.probe import Probe
from liver_completion_ros.registration.estimate import Estimate
from liver_completion_ros.registration.probing import Probed, fitted_points, landmark_seeds, observe
from liver_completion_ros.registration.registrar import Registrar, Registration
from liver_completion_ros.registration.settings import Explanation
from liver_completion_ros.registration.verdict import Reason, Verdict, refusal, too_wide

_MIRROR = np.array([-1.0, 1.0, 1.0])
_SAYS_TOO_LITTLE = Reason.NO_DATA, Reason.TOO_SMALL, Reason.AMBIGUOUS


def with_probe(
    registrar: Registrar, found: Registration, probe: Probe, strokes: np.ndarray | None, targets: np.ndarray
) -> Registration:
    """`strokes` are the scan's points, if it is so sparse that a stylus may have made it."""
    own, is_plausible = registrar.settings.probing, found.verdict.code in (Reason.OK, Reason.WIDE_BOUND)
    if is_plausible and found.unchecked is not None:
        probed = observe(found.unchecked, probe, own)
        verdict = disagreement(probe, probed) or _bounded(registrar, probed, targets)
    elif len(probe.landmarks) >= 3 and (strokes is not None or found.verdict.code in _SAYS_TOO_LITTLE):
        seen = condense(found.liver_points, own.camera_points) if strokes is None else strokes
        liver, noise_mm = registrar.bundle.anatomy.liver, np.full(len(seen), own.scan_noise_mm)
        whole = probe + Probe(("",) * len(seen), seen, noise_mm, (liver,) * len(seen))
        probed, rival = _alone(registrar, whole)
        verdict = rival or disagreement(whole, probed) or _bounded(registrar, probed, targets)
        probed = probed._replace(residuals_mm=probed.residuals_mm[: len(probe)], is_used=probed.is_used[: len(probe)])
    elif found.verdict.code in _SAYS_TOO_LITTLE:
        reason = f"{found.verdict.reason}; without a view that registers, three landmarks are needed"
        return replace(found, verdict=replace(found.verdict, reason=reason))
    else:
        return found
    return replace(found, verdict=verdict, unchecked=probed.estimate, probed=probed)


def disagreement(probe: Probe, probed: Probed) -> Verdict | None:
    """A few points may be wrong. If most of a kind are left out, the fault may as well be the pose's."""
    for kind, least in (probe.is_landmark, 2), (~probe.is_landmark, 5):
        if (left_out := (kind & ~probed.is_used).sum()) >= least and left_out > kind.sum() / 2:
            return refusal(Reason.PROBE, left_out=left_out, count=kind.sum())
    return None


def _bounded(registrar: Registrar, probed: Probed, targets: np.ndarray) -> Verdict:
    bounds_mm = registrar.bounds_mm(probed.estimate, targets)
    return too_wide(registrar.calibration, bounds_mm, registrar.options.max_error_bound_mm) or Verdict(Reason.OK)


def _alone(registrar: Registrar, probe: Probe) -> tuple[Probed, Verdict | None]:
    """The fit, and the rival explanation that refuses it, if one does."""
    own, explanations = registrar.settings.probing, registrar.settings.explanations
    some = probe[fitted_points(probe, own)]  # Only the liver's fit needs a residual for every point.
    jobs = [(probe, explanations.liver), (replace(some, points=some.points * _MIRROR), explanations.liver)]
    jobs += [(some, each) for each in (explanations.reshaped, explanations.smaller, explanations.larger)]
    with one_blas_thread():
        liver, mirrored, reshaped, *scales = in_parallel(lambda job: _from_landmarks(registrar, *job), jobs)
    rescaled = max(scales, key=lambda fit: fit.log_evidence)
    rivals = {Reason.MIRRORED: mirrored, Reason.SCALE: rescaled, Reason.ANOTHER_LIVER: reshaped}
    leads = {
        code: liver.log_evidence - fit.log_evidence + odds
        for (code, fit), odds in zip(rivals.items(), own.odds, strict=True)
    }
    if leads[code := min(leads, key=leads.__getitem__)] > 0 and liver.is_used[probe.is_landmark].sum() >= 3:
        return liver, None
    if leads[code] > 0:
        return liver, refusal(Reason.PROBE, left_out=(~liver.is_used).sum(), count=len(probe))
    if code is Reason.MIRRORED and leads[code] > 2 * own.odds[0]:
        return liver, Verdict(
            Reason.AMBIGUOUS, "the probe points fit the liver's mirror image as well; add a stroke on it"
        )
    return liver, refusal(code, scale=1 + rescaled.estimate.coefficients[0])


def _from_landmarks(registrar: Registrar, probe: Probe, explanation: Explanation) -> Probed:
    """With the simulations' prior, and none on the pose."""
    own, prior = registrar.settings.probing, registrar.prior
    count, pivot = prior.modes.shape[2], probe.landmarks.mean(axis=0)
    model_error_mm = registrar.calibration.bound_scale * float(np.hypot(own.model_error_mm, explanation.relief_mm[1]))
    fits = []
    for seed, size in product(landmark_seeds(probe)[: 1 + (len(probe.landmarks) > 3)], own.deformations):
        deviations = np.repeat(
            [0.5, 50.0, explanation.scale[1], 0, size * explanation.deformation], [3, 3, 1, 2, count - 3]
        )
        start = Estimate(
            prior, invert(seed), explanation.scale[0] * np.eye(count)[0], np.diag(deviations**2), pivot, model_error_mm
        )
        fits.append(observe(start, probe, own))
    return max(fits, key=lambda fit: fit.log_evidence)
