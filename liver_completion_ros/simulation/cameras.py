"""The faults of depth cameras, laid over a true depth image."""

import numpy as np
from scipy import ndimage

from liver_completion_ros.simulation.views import smooth_noise

CAMERAS = ("structured-light", "stereo", "poor-stereo")
LAPAROSCOPE = "laparoscope"
_ERRORS_MM = {"structured-light": (0.2, 0.8), "stereo": (0.6, 1.8), "poor-stereo": (2.0, 3.5), LAPAROSCOPE: (0.2, 0.8)}


class DepthCamera:
    """One of `CAMERAS` or a stereo `LAPAROSCOPE`, with faults of a random size; or "ideal", with white noise alone.

    Its smooth errors belong to its pixels, and so are the same in every frame. A laparoscope's blotches do not: they
    come from the texture that passes through its view.
    """

    def __init__(self, kind: str, rays: np.ndarray, rng: np.random.Generator, noise_mm: float = 1.0) -> None:
        """`rays` are (height, width, 3), each with a z of one."""
        self._kind, self._rng, self._focal = kind, rng, 1 / (rays[0, 1, 0] - rays[0, 0, 0])
        # The range at which noise has its stated size. It grows with the range squared.
        self._nominal_mm, baselines_mm = (100.0, (4, 6)) if kind == LAPAROSCOPE else (400.0, (25, 75))
        self._baseline_mm, self._window = rng.uniform(*baselines_mm), rng.uniform(0.003, 0.007) * self._focal
        self._places = self._nominal_mm * rays[..., :2]
        self._noise_mm = noise_mm if kind == "ideal" else rng.uniform(0.3, 1.3)
        self._error_mm, self._blind = np.zeros(rays.shape[:2]), np.zeros(rays.shape[:2], bool)
        if kind == "ideal":
            return
        self._size_mm, blotches = rng.uniform(*_ERRORS_MM[kind]), self._blotches() * (kind != LAPAROSCOPE)
        self._error_mm = self._size_mm * (0.85 * self._field(20, 70) + blotches + 0.8 * rng.normal())
        if kind != "structured-light":
            self._blind = self._field(8, 25) > rng.uniform(1.2, 2.5)

    def _field(self, shortest_mm: float, longest_mm: float) -> np.ndarray:
        length_mm = self._rng.uniform(shortest_mm, longest_mm)
        return smooth_noise(self._places.reshape(-1, 2), length_mm, self._rng).reshape(self._places.shape[:2])

    def _blotches(self) -> np.ndarray:
        """Matching is worse where texture is poor."""
        return 0.5 * self._field(5, 15) * np.exp(0.4 * self._field(25, 50) - 0.16)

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
        error_mm = self._error_mm + (self._size_mm * self._blotches() if self._kind == LAPAROSCOPE else 0)
        return np.where(missing, np.inf, depths_mm + error_mm + noise * (depths_mm / self._nominal_mm) ** 2)
