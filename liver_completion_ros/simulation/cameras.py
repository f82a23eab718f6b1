"""The faults of depth cameras, laid over a true depth image."""

import numpy as np
from scipy import ndimage

from liver_completion_ros.simulation.views import smooth_noise

CAMERAS = ("structured-light", "stereo", "poor-stereo")
_NOMINAL_MM = 400.0  # the range at which noise has its stated size; it grows with the range squared


class DepthCamera:
    """One of `CAMERAS`, with faults of a random size, or "ideal", with white noise alone.

    Its smooth errors belong to its pixels, and so are the same in every frame.
    """

    def __init__(self, kind: str, rays: np.ndarray, rng: np.random.Generator, noise_mm: float = 1.0) -> None:
        """`rays` are (height, width, 3), each with a z of one."""
        self._kind, self._rng, self._focal = kind, rng, 1 / (rays[0, 1, 0] - rays[0, 0, 0])
        self._baseline_mm, self._window = rng.uniform(25, 75), rng.uniform(0.003, 0.007) * self._focal
        self._noise_mm = noise_mm if kind == "ideal" else rng.uniform(0.3, 1.3)
        self._error_mm, self._blind = np.zeros(rays.shape[:2]), np.zeros(rays.shape[:2], bool)
        if kind == "ideal":
            return

        def field(shortest_mm: float, longest_mm: float) -> np.ndarray:
            places = _NOMINAL_MM * rays[..., :2].reshape(-1, 2)
            return smooth_noise(places, rng.uniform(shortest_mm, longest_mm), rng).reshape(rays.shape[:2])

        size_mm = rng.uniform(*{"structured-light": (0.2, 0.8), "stereo": (0.6, 1.8), "poor-stereo": (2.0, 3.5)}[kind])
        blotches = 0.5 * field(5, 15) * np.exp(0.4 * field(25, 50) - 0.16)  # Matching is worse where texture is poor.
        self._error_mm = size_mm * (0.85 * field(20, 70) + blotches + 0.8 * rng.normal())
        if kind != "structured-light":
            self._blind = field(8, 25) > rng.uniform(1.2, 2.5)

    def __call__(self, depths_mm: np.ndarray) -> np.ndarray:
        """What it measures; inf where it measures nothing."""
        noise, missing = self._rng.normal(0, self._noise_mm, depths_mm.shape), self._blind | np.isinf(depths_mm)
        if self._kind == "ideal":
            return depths_mm + noise
        disparities = self._focal * self._baseline_mm / depths_mm
        # What the second lens or the projector cannot see, because something nearer is in its way.
        seen_at = np.arange(depths_mm.shape[1]) - disparities
        missing |= seen_at > np.minimum.accumulate(np.where(missing, np.inf, seen_at)[:, ::-1], axis=1)[:, ::-1] + 1
        if self._kind == "structured-light":
            missing |= np.hypot(*np.gradient(disparities)) > 5 * disparities / self._focal  # steeper than 80 degrees
        else:
            # A window that straddles an edge takes the nearer surface's depth, or one in between.
            nearest = ndimage.maximum_filter(disparities, 1 + 2 * round(self._window))
            disparities = np.where(nearest > 1.04 * disparities, nearest, disparities)
            disparities = ndimage.gaussian_filter(disparities, self._window)
            noise = ndimage.gaussian_filter(noise, self._window / 2)
            noise *= self._noise_mm / noise.std()
        depths_mm = self._focal * self._baseline_mm / np.maximum(disparities, 1e-6)
        return np.where(missing, np.inf, depths_mm + self._error_mm + noise * (depths_mm / _NOMINAL_MM) ** 2)
