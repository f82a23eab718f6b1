"""Whether an estimate may be used: the liver must lead every rival explanation, and the best names the reason."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import NamedTuple

import numpy as np

from liver_completion_ros.registration.settings import Calibration

SHOW_MORE = "show more of the liver, above all its lower edge and the notch"


class Reason(str, Enum):
    """The `reason_code` of a scan or a frame."""

    OK = "ok"
    NO_DATA = "no_data"
    TOO_SMALL = "too_small"
    NOT_A_LIVER = "not_a_liver"
    ANOTHER_LIVER = "another_liver"
    AMBIGUOUS = "ambiguous"
    MIRRORED = "mirrored"
    SCALE = "scale"
    COVERED = "covered"
    WIDE_BOUND = "wide_bound"
    PROBE = "probe"
    FAILED = "failed"
    UNCONFIRMED = "unconfirmed"
    SEARCHING = "searching"
    OUT_OF_VIEW = "out_of_view"
    MOVED = "moved"
    FROZEN = "frozen"
    INACTIVE = "inactive"

    __str__ = str.__str__


class Evidence(NamedTuple):
    """Each margin is the log evidence of the fitted liver less a rival's, on the same observations, in nats."""

    visible_share: float  # of the liver's surface
    see_through_share: float  # of what should be in view, anywhere in the frame
    deformation: float  # that the fit needs, in units of the simulations' usual size
    off_network_mm: float  # from the network's own pose, which knows what a scan of this liver looks like
    is_mirrored: float  # 1 if the liver fits best as a mirror image; the margins are then that image's
    scale: float  # of the scan, if that is left free
    over_other_hand: float
    over_elsewhere: float
    over_rescaled: float
    over_covered: float
    over_another_liver: float
    over_any_surface: float
    landmarks: float = 0.0  # what measured landmarks add to the odds that this is the patient's liver

    def score(self, calibration: Calibration) -> float:
        """The log odds that this is the patient's liver."""
        settings, off_mm = calibration.settings.verdict, calibration.network_trust * self.off_network_mm
        alone = np.log1p(np.clip(min(self.over_elsewhere, self.over_other_hand), 0, 300) / 10)
        margins = [self.over_another_liver, np.arcsinh(self.over_any_surface / 15), alone]
        penalties = np.log([min(off_mm, 12) + 1, max(self.deformation / settings.free_deformation, 1)])
        through = np.clip(self.see_through_share, *settings.see_through) - settings.usual_see_through
        return float(np.dot(settings.weights, [1, *margins, *penalties, through])) + self.landmarks


@dataclass(frozen=True)
class Verdict:
    code: Reason
    reason: str = ""  # why there is no pose, and what to do
    # The liver's lead, in nats, over each rival that this verdict speaks of. Every refusal speaks against its identity.
    leads: dict[Reason, float] = field(default_factory=lambda: {Reason.ANOTHER_LIVER: -np.inf})


def judge(evidence: Evidence, calibration: Calibration, bounds_mm: Sequence[float], most_mm: float) -> Verdict:
    """`bounds_mm` are the mean error bound over the liver, and the widest of any target."""
    settings = calibration.settings.verdict
    if not np.isfinite([*evidence, *bounds_mm, calibration.least_score]).all():
        return refusal(Reason.FAILED)
    if evidence.visible_share < settings.least_visible_share:
        covers = f"{np.floor(100 * evidence.visible_share):.0f}% of the liver's surface"
        needed = f"{settings.least_visible_share:.0%} are needed"
        return Verdict(Reason.TOO_SMALL, f"the best fit covers {covers}, and {needed}; {SHOW_MORE}")

    identity = evidence.score(calibration) - calibration.least_score
    leads = {
        Reason.MIRRORED: evidence.over_other_hand * (-1 if evidence.is_mirrored else 1) + settings.mirrored_odds,
        Reason.SCALE: evidence.over_rescaled + settings.scale_odds[int(evidence.scale > 1)],
        Reason.COVERED: evidence.over_covered + settings.covered_odds,
        Reason.AMBIGUOUS: evidence.over_elsewhere + settings.elsewhere_odds,
    }
    rival = min(leads, key=leads.__getitem__)
    if (lead := min(identity, evidence.over_any_surface, leads[rival])) > 0:
        accepted = Verdict(Reason.OK, leads=leads | {Reason.ANOTHER_LIVER: identity})
        return too_wide(calibration, bounds_mm, most_mm) or accepted

    # A disguise costs the score something. But none is named for what would not pass for this liver in any.
    is_disguised = leads[rival] <= 0 and rival is not Reason.AMBIGUOUS
    is_far_too_large = rival is Reason.SCALE and evidence.scale > settings.largest_scale  # as a flat table is
    if identity + is_disguised * settings.disguise <= 0 or leads[rival] > 0 or is_far_too_large:
        code = Reason.NOT_A_LIVER if evidence.over_any_surface <= 0 else Reason.ANOTHER_LIVER
        return replace(refusal(code), leads={Reason.ANOTHER_LIVER: lead})
    is_tied = rival is Reason.MIRRORED and leads[rival] > 2 * settings.mirrored_odds  # The image is not proven either.
    refused = refusal(Reason.AMBIGUOUS if is_tied else rival, scale=evidence.scale)
    return replace(refused, leads={rival: leads[rival], Reason.ANOTHER_LIVER: lead})


def too_wide(calibration: Calibration, bounds_mm: Sequence[float], most_mm: float) -> Verdict | None:
    if not bounds_mm[0] <= calibration.settings.bounds.most_mean_mm:
        return Verdict(Reason.WIDE_BOUND, f"the liver may be {bounds_mm[0]:.0f} mm from where it seems; {SHOW_MORE}")
    if not np.max(bounds_mm) <= most_mm:
        above = (
            f"an error bound of {np.ceil(10 * max(bounds_mm)) / 10:.1f} mm is above max_error_bound_mm ({most_mm:g})"
        )
        return Verdict(Reason.WIDE_BOUND, f"{above}; look closer to the targets")
    return None


def refusal(code: Reason, **figures: float) -> Verdict:
    return Verdict(code, _ADVICE[code].format(**figures))


_ADVICE = {
    Reason.NO_DATA: "too few points on anything like a liver: {least} are needed; check the crop and the units",
    Reason.PROBE: "{left_out} of {count} probe points disagree with the rest: "
    "check their names, frame and unit, or clear them",
    Reason.FAILED: "the fit failed on this scan",
    Reason.NOT_A_LIVER: "the scan is not this liver, or a featureless part of it: "
    f"any smooth surface fits as well; {SHOW_MORE}",
    Reason.ANOTHER_LIVER: "the scan is not this liver, or is too poor to tell: another liver would fit about as well; "
    f"check that the bundle is this patient's, or {SHOW_MORE}",
    Reason.AMBIGUOUS: f"ambiguous: two poses that are far apart fit about equally well; {SHOW_MORE}",
    Reason.MIRRORED: "the scan is this liver's mirror image: check the camera's axes, and those of the CT",
    Reason.SCALE: "the scan is {scale:.2f} times this liver's size: check the camera's depth scale and calibration",
    Reason.COVERED: "the scan lies above the liver's surface: lift any drape, gauze or fat that covers it",
}
