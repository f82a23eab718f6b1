"""The rival explanations of a scan at one pose: rescaled, covered, another liver, or any smooth surface.

Two fits differ by their luck in matching small bumps. So the rivals all keep the correspondences of the liver's fit.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from liver_completion_ros.geometry.compiled import f32
from liver_completion_ros.geometry.threads import in_parallel, together
from liver_completion_ros.geometry.transforms import frame_along
from liver_completion_ros.registration.correspondences import Model
from liver_completion_ros.registration.estimator import Estimator, Fit
from liver_completion_ros.registration.null_model import null_log_evidence
from liver_completion_ros.registration.settings import CoverEdge, Settings

_SCALES, _COVERS = ("smaller", "larger"), ("draped", "fat")


class Rival(NamedTuple):
    fit: Fit
    margin: float  # the liver's log evidence less this one's
    spread: float = 1.0  # the factor on its variance in the bounds


class Rivals(NamedTuple):
    rescaled: Rival
    covered: Rival
    partly_covered: Rival
    over_another_liver: float
    over_any_surface: float


def compete(estimators: Sequence[Estimator], starts: Sequence[Fit], settings: Settings) -> Rivals:
    """Margins are means over the subsamples, each of which has an estimator and a start."""
    explanations, edge = settings.explanations, settings.cover_edge

    def fits(estimator: Estimator, start: Fit, names: Iterable[str]) -> dict[str, Fit]:
        own = {name: replace(start, explanation=getattr(explanations, name)) for name in names}
        return dict(zip(own, in_parallel(lambda each: estimator.fit(each, linear=True), [*own.values()]), strict=True))

    def margin(name: str, rounds: Sequence[dict[str, Fit]]) -> float:
        return fmean(each["liver"].log_evidence - each[name].log_evidence for each in rounds)

    def under_cover() -> dict[str, Fit]:
        """A thick cover moves the correspondences, so it is also tried on those of a fit that allows for one."""
        start = estimators[0].fit(replace(starts[0], explanation=explanations.fat, cover_mm=None))
        return fits(estimators[0], start, ["liver", *_COVERS])

    def round_of(estimator: Estimator, start: Fit, names: list[str]) -> dict[str, Fit]:
        found = fits(estimator, start, ["liver", *names, "reshaped"])
        shape = likeliest_cover(estimator.model, found["liver"], edge, explanations.partly_covered.relief_mm)
        return found | fits(estimator.with_relief(shape), start, ["partly_covered"])

    first, covers, *nulls = together(
        partial(round_of, estimators[0], starts[0], [*_SCALES, *_COVERS]),
        under_cover,
        *(partial(null_log_evidence, each.observations, settings) for each in estimators),
    )
    scale = min(_SCALES, key=lambda name: margin(name, [first]))
    cover = min(_COVERS, key=lambda name: -first[name].log_evidence - covers[name].log_evidence)
    others = list(zip(estimators[1:], starts[1:], strict=True))
    rounds = [first, *in_parallel(lambda each: round_of(*each, [scale, cover]), others)]
    # That fit may go astray, which proves nothing. So it counts little, and each side keeps its better result.
    there = max(each["liver"].log_evidence for each in (first, covers)) - covers[cover].log_evidence
    here = margin(cover, rounds)
    return Rivals(
        Rival(first[scale], margin(scale, rounds)),
        Rival(covers[cover], (3 * here + min(here, there)) / 4),
        Rival(rounds[0]["partly_covered"], margin("partly_covered", rounds) + edge.cost, edge.spread),
        margin("reshaped", rounds),
        fmean(each["liver"].log_evidence for each in rounds) - fmean(nulls),
    )


def likeliest_cover(model: Model, bare: Fit, edge: CoverEdge, thickness_mm: tuple[float, float]) -> np.ndarray:
    """Of the covers that end along a line, the one that would add most to a fit: its share of each point and ray.

    It lies on the model's vertices. On the points themselves its slope would explain away their noise.
    """
    turns = np.linspace(0, 2 * np.pi, edge.directions, endpoint=False)
    ways = frame_along(bare.inliers @ model.normals[bare.vertices])[:, :2] @ [np.cos(turns), np.sin(turns)]
    shares = np.linspace(edge.least_share, 1 - edge.least_share, edge.places)
    beyond_mm = (model.vertices[bare.linearised.vertices] @ ways)[:, None]
    beyond_mm = beyond_mm - np.quantile(beyond_mm[: len(bare.vertices), 0], shares, axis=0)
    shapes = expit((beyond_mm[..., None] / edge.widths_mm).astype(f32)).reshape(len(beyond_mm), -1)
    return shapes[:, bare.linearised.gains(shapes, *thickness_mm).argmax()]
