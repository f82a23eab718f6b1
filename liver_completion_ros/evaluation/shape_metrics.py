"""The paper's measures of a completed surface."""

from typing import NamedTuple

import numpy as np

from liver_completion_ros.geometry.raycasting import Scene
from liver_completion_ros.geometry.solids import contains
from liver_completion_ros.geometry.surface import Surface

_F_SCORE_MM = 1.0


class ShapeScores(NamedTuple):
    iou: float
    chamfer_mm2: float  # the two mean squared distances, added; NaN for an empty completion
    f_score: float


def compare_shapes(completed: Surface, true: Surface, rng: np.random.Generator, samples: int = 10_000) -> ShapeScores:
    """Both must be closed. Distances run from samples to the other surface, so the samples' spacing adds nothing."""
    if len(completed.faces) == 0:
        return ShapeScores(0.0, np.nan, 0.0)
    to_true = Scene(true).distance(completed.sample(samples, rng)[0])
    to_completed = Scene(completed).distance(true.sample(samples, rng)[0])
    precision, recall = np.mean(to_true <= _F_SCORE_MM), np.mean(to_completed <= _F_SCORE_MM)

    both = np.vstack([completed.vertices, true.vertices])
    queries = rng.uniform(both.min(axis=0), both.max(axis=0), (3 * samples, 3))
    in_completed, in_true = contains(completed, queries), contains(true, queries)
    return ShapeScores(
        iou=float(np.sum(in_completed & in_true) / max(np.sum(in_completed | in_true), 1)),
        chamfer_mm2=float(np.mean(to_true**2) + np.mean(to_completed**2)),
        f_score=float(2 * precision * recall / max(precision + recall, 1e-12)),
    )
