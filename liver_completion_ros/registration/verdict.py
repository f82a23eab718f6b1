"""Whether an estimate may be used: the liver must lead every rival explanation, and the best names the reason."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import numpy as np

from liver_completion_ros.registration.settings import Calibration

_SHOW_MORE = "show more of the liver, above all its lower edge and the notch"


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
    FAILED = "failed"
    UNCONFIRMED = "unconfirmed"
    SEARCHING = "searching"
    OUT_OF_VIEW = "out_of_view"
    MOVED = "moved"
    FROZEN = "frozen"
    INACTIVE = "inactive"

    def __str__(self) -> str:
        return self.value


class Evidence(NamedTuple):
    """Each margin is the log evidence of the fitted liver less a rival's, on the same observations, in nats."""

    visible_share: float  # of the liver's surface
    see_through_share: float  # of what should be in view, anywhere in the frame
    spread_mm: float  # the mean error bound of the fit alone
    off_network_mm: float  # from the network's own pose, which knows what a scan of this liver looks like
    is_mirrored: float  # 1 if the liver fits best as a mirror image; the margins are then that image's
    scale: float  # of the scan, if that is left free
    over_other_hand: float
    over_elsewhere: float
    over_rescaled: float
    over_covered: float
    over_another_liver: float
    over_any_surface: float

    def score(self, calibration: Calibration) -> float:
        """How sure it is that this is the patient's liver, in nats."""
        settings, off_mm = calibration.settings.verdict, calibration.network_trust * self.off_network_mm
        hands = np.log1p(np.clip([self.over_elsewhere, self.over_other_hand], 0, 80) / 10)
        doubts = np.log([min(off_mm, 30) + 2, self.spread_mm])
        features = [self.over_another_liver, np.arcsinh(self.over_any_surface / 15), hands.mean(), *doubts]
        features.append(np.clip(self.see_through_share, *settings.see_through) - settings.usual_see_through)
        return float(np.dot(settings.weights, features))


@dataclass(frozen=True)
class Verdict:
    code: Reason
    reason: str = ""  # why there is no pose, and what to do
    lead: float = -np.inf  # of the liver over its best rival, in nats; above zero if it is accepted


def judge(evidence: Evidence, calibration: Calibration, bounds_mm: Sequence[float], most_mm: float) -> Verdict:
    """`bounds_mm` are the mean error bound over the liver, and the widest of any target."""
    settings = calibration.settings.verdict
    if not np.isfinite([*evidence, *bounds_mm, calibration.least_score]).all():
        return Verdict(Reason.FAILED, "the fit failed on this scan")
    if evidence.visible_share < settings.least_visible_share:
        covers = f"{np.floor(100 * evidence.visible_share):.0f}% of the liver's surface"
        needed = f"{settings.least_visible_share:.0%} are needed"
        return Verdict(Reason.TOO_SMALL, f"the best fit covers {covers}, and {needed}; {_SHOW_MORE}")

    identity = evidence.score(calibration) - calibration.least_score
    leads = {
        Reason.MIRRORED: evidence.over_other_hand * (-1 if evidence.is_mirrored else 1) + settings.mirrored_odds,
        Reason.SCALE: evidence.over_rescaled + settings.scale_odds,
        Reason.COVERED: evidence.over_covered + settings.covered_odds,
        Reason.AMBIGUOUS: evidence.over_elsewhere + settings.elsewhere_odds,
        Reason.NOT_A_LIVER: evidence.over_any_surface,
    }
    rival = min(leads, key=leads.__getitem__)
    gain = max(0, -evidence.over_rescaled, -evidence.over_covered) if rival in (Reason.SCALE, Reason.COVERED) else 0
    if identity + gain * (leads[rival] <= 0) <= 0:  # No disguise is named for what is not this liver in any.
        rival = Reason.NOT_A_LIVER if evidence.over_any_surface < 0 else Reason.ANOTHER_LIVER
    elif rival is Reason.MIRRORED and leads[rival] > 2 * settings.mirrored_odds:
        rival = Reason.AMBIGUOUS  # The mirror image is no more proven than the liver is.
    if min(identity, *leads.values()) <= 0:
        return refusal(rival, min(identity, *leads.values()), evidence.scale)

    # A cover or a scale that is not proven is in the bounds, so only the other leads say how sure the verdict is.
    lead = min(identity, leads[Reason.MIRRORED], leads[Reason.AMBIGUOUS])
    return too_wide(calibration, bounds_mm, most_mm) or Verdict(Reason.OK, lead=lead)


def too_wide(calibration: Calibration, bounds_mm: Sequence[float], most_mm: float) -> Verdict | None:
    if not bounds_mm[0] <= calibration.settings.bounds.most_mean_mm:
        return Verdict(Reason.WIDE_BOUND, f"the liver may be {bounds_mm[0]:.0f} mm from where it seems; {_SHOW_MORE}")
    if not np.max(bounds_mm) <= most_mm:
        above = f"an error bound of {max(bounds_mm):.1f} mm is above max_error_bound_mm ({most_mm:g})"
        return Verdict(Reason.WIDE_BOUND, f"{above}; look closer to the targets")
    return None


def refusal(code: Reason, lead: float = -np.inf, scale: float = 1.0) -> Verdict:
    return Verdict(code, _ADVICE[code].format(scale=scale), lead)


_ADVICE = {
    Reason.NOT_A_LIVER: "the scan is not this liver, or a featureless part of it: "
    f"any smooth surface fits as well; {_SHOW_MORE}",
    Reason.ANOTHER_LIVER: "the scan is not this liver, or is too poor to tell: another liver would fit about as well; "
    f"check that the bundle is this patient's, or {_SHOW_MORE}",
    Reason.AMBIGUOUS: f"ambiguous: two poses that are far apart fit about equally well; {_SHOW_MORE}",
    Reason.MIRRORED: "the scan is this liver's mirror image: check the camera's axes, and those of the CT",
    Reason.SCALE: "the scan is {scale:.2f} times this liver's size: check the camera's depth scale and calibration",
    Reason.COVERED: "the scan lies above the liver's surface: lift any drape, gauze or fat that covers it",
}
