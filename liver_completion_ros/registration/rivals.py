"""The rival explanations of a scan at one pose: rescaled, covered, another liver, or any smooth surface.

Two fits differ by their luck in matching small bumps. So the rivals all keep the correspondences of the liver's fit.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from liver_completion_ros.registration.estimator import Estimator, Fit
from liver_completion_ros.registration.null_model import null_log_evidence
from liver_completion_ros.registration.settings import Settings
from liver_completion_ros.registration.threads import in_parallel

_SCALES, _COVERS = ("smaller", "larger"), ("draped", "fat")


class Rival(NamedTuple):
    fit: Fit
    margin: float  # the liver's log evidence less this one's


class Rivals(NamedTuple):
    rescaled: Rival
    covered: Rival
    over_another_liver: float
    over_any_surface: float


def compete(estimators: Sequence[Estimator], starts: Sequence[Fit], settings: Settings) -> Rivals:
    """Margins are means over the subsamples, each of which has an estimator and a start."""

    def fits(estimator: Estimator, start: Fit, names: Iterable[str]) -> dict[str, Fit]:
        own = {name: replace(start, explanation=getattr(settings.explanations, name)) for name in names}
        return dict(zip(own, in_parallel(lambda each: estimator.fit(each, linear=True), [*own.values()]), strict=True))

    def margin(name: str, rounds: Sequence[dict[str, Fit]]) -> float:
        return fmean(each["liver"].log_evidence - each[name].log_evidence for each in rounds)

    first = fits(estimators[0], starts[0], settings.explanations._fields)
    # A thick cover moves the correspondences, so it is also tried on those of a fit that allows for one.
    under_cover = estimators[0].fit(replace(starts[0], explanation=settings.explanations.fat, cover_mm=None))
    covers = fits(estimators[0], under_cover, ["liver", *_COVERS])
    scale = min(_SCALES, key=lambda name: margin(name, [first]))
    cover = min(_COVERS, key=lambda name: -first[name].log_evidence - covers[name].log_evidence)
    others = zip(estimators[1:], starts[1:], strict=True)
    rounds = [first, *(fits(*each, ["liver", scale, cover, "reshaped"]) for each in others)]
    nulls = in_parallel(lambda each: null_log_evidence(each.observations, settings), estimators)
    # The liver is given the better of its two fits there, or a fit that had merely gone astray would prove a cover.
    over_cover = max(each["liver"].log_evidence for each in (first, covers)) - covers[cover].log_evidence
    return Rivals(
        Rival(first[scale], margin(scale, rounds)),
        Rival(covers[cover], (margin(cover, rounds) + over_cover) / 2),
        margin("reshaped", rounds),
        fmean(each["liver"].log_evidence for each in rounds) - fmean(nulls),
    )
