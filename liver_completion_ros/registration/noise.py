"""How a scan may be wrong: the terms that every explanation of it shares, so that their evidences compare."""

import numpy as np
from scipy.spatial.distance import cdist

OUTLIER_DENSITY = 0.08 / 80  # per mm: some 8% of the points, anywhere within 40 mm of the surface
LEAST_WHITE_MM = 0.4  # the modes and the mesh cannot follow a surface closer than this
SMOOTH_ERROR, RIPPLE = {25.0: 0.5, 60.0: 0.5}, {11.0: 1.0}  # the variance at each length in mm
_BLUR_MM = 12.0


def smooth_shapes(points: np.ndarray, spectrum: dict[float, float], count: int) -> np.ndarray:
    """The leading shapes, at evenly ordered points, of a Gaussian random field: (n, count), by Nystrom's method.

    `spectrum` gives the field's variance at each correlation length in mm.
    """
    # A field over the raw points could vary across the surface, and so explain away the noise itself.
    blur = np.exp(cdist(points, points, "sqeuclidean") / (-2 * _BLUR_MM**2))
    places = blur @ points / blur.sum(axis=1, keepdims=True)
    anchors = 3 * count // 2
    squared = cdist(places, places[:anchors], "sqeuclidean")
    kernel = np.sum([variance * np.exp(squared / (-2 * length**2)) for length, variance in spectrum.items()], axis=0)
    variances, shapes = np.linalg.eigh(kernel[:anchors])
    return kernel @ (shapes[:, -count:] / np.sqrt(np.maximum(variances[-count:], 1e-6)))
