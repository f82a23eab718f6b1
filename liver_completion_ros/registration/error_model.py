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
        blurred = np.vstack([(blur @ places[:count] / blur.sum(axis=1, keepdims=True))[:count], places[count:]])
        # One at the scan's border, where all of a point's neighbours lie to one side, and zero well inside it.
        self.at_border = np.ones((len(places), 1), f32)
        shifts = np.linalg.norm(blurred - places, axis=1)[:count] / _BLUR_MM
        self.at_border[:count, 0] = np.clip(shifts / 0.35 - 0.6, 0, 1)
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
