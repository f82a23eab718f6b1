"""How a scan may be wrong. Every explanation of it shares these terms, so that their evidences compare."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial.distance import cdist

from liver_completion_ros.geometry.compiled import f32

_BLUR_MM = 12.0
_LEAST_EXPONENT = -12.0  # Products of smaller tails are subnormal in float32, which Intel's cores are very slow at.


class Fields:
    """Bases for random fields over a scan. The first `count` of `places` are its evenly ordered points."""

    def __init__(self, places: np.ndarray, count: int) -> None:
        # A field over the raw points could vary across the surface, and so explain away the noise itself.
        blur = _bell(cdist(places, places[:count], "sqeuclidean").astype(f32) / (2 * _BLUR_MM**2))
        self.blurred = (blur @ places[:count] / blur.sum(axis=1, keepdims=True))[:count]
        # One at the scan's border, where all of a point's neighbours lie to one side, and zero well inside it. A point
        # takes it from its neighbours alone, or its own noise would show in it.
        one_sided = np.clip(np.linalg.norm(self.blurred - places[:count], axis=1) / (0.35 * _BLUR_MM) - 0.6, 0, 1)
        close = blur[:count].astype(float) ** 6 * (1 - np.eye(count))
        self.at_border = np.ones((len(places), 1), f32)
        self.at_border[:count, 0] = close @ one_sided / (close.sum(axis=1) + 1e-30)
        blurred = np.vstack([self.blurred, places[count:]])
        self._squared = cdist(blurred, blurred[: min(count, 128)], "sqeuclidean")

    def smooth(self, spectrum: Sequence[Sequence[float]], count: int) -> np.ndarray:
        """The leading shapes of a Gaussian field of this spectrum, by Nystrom's method."""
        squared = self._squared[:, : 3 * count // 2]
        kernel = np.sum([variance * _bell(squared / (2 * length**2)) for length, variance in spectrum], axis=0)
        variances, shapes = np.linalg.eigh(kernel[: squared.shape[1]])
        kept = slice(len(variances) - min(count, len(variances)), None)
        return (kernel @ (shapes[:, kept] / np.sqrt(np.maximum(variances[kept], 1e-6)))).astype(f32)

    def blotches(self, count: int) -> np.ndarray:
        """Bumps that tile the scan. Each has a height of its own, so that a few may be far higher than the rest."""
        squared = self._squared[:, :count]
        if count == 0:
            return squared.astype(f32)
        bumps = _bell(squared / (0.7 * np.median(np.sort(squared[: squared.shape[1]], axis=1)[:, 2]) + 1e-9))
        return (bumps / np.sqrt(np.median((bumps**2).sum(axis=1)))).astype(f32)


def _bell(exponents: np.ndarray) -> np.ndarray:
    return np.exp(np.maximum(-exponents, _LEAST_EXPONENT))
