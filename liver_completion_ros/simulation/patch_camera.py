"""A simulated depth camera's view of the liver alone."""

import numpy as np

from liver_completion_ros.geometry.raycasting import Scene
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.transforms import frame_along, unit
from liver_completion_ros.simulation.views import Case, direction_near, holes, instrument, smooth_noise, window

_STEEPEST_DEGREES = 80.0  # a depth camera gets nothing back from a surface that it only grazes
_LEAST_SHARE, _MOST_SHARE = 0.10, 0.50


class PatchCamera:
    """A part of the liver alone, as a segmenter cuts it from a depth camera's frame."""

    def __init__(self, surface: Surface, anterior: np.ndarray) -> None:
        self._surface, self._anterior, self._scene = surface, anterior, Scene(surface)
        self._centre = surface.vertices.mean(axis=0)
        self._radius = np.linalg.norm(surface.vertices - self._centre, axis=1).max()

    def view(self, rng: np.random.Generator, pixel_mm: float = 1.5) -> Case:
        """From anywhere within 60 degrees of anterior, showing 10 to 50% of the surface."""
        backward = direction_near(self._anterior, rng)
        distance = self._radius + rng.uniform(100, 300)
        viewpoint = self._centre + distance * backward
        # Pixels are places in the plane through the liver's centre, in mm.
        side = np.arange(-1.2 * self._radius, 1.2 * self._radius, pixel_mm)
        pixels = np.stack(np.meshgrid(side, side), axis=-1).reshape(-1, 2)
        rays = unit(self._centre + pixels @ frame_along(backward)[:, :2].T - viewpoint)
        ranges, normals = self._scene.cast(viewpoint, rays)
        facing = np.abs(np.einsum("ij,ij->i", normals, rays))
        hit = np.isfinite(ranges) & (facing > np.cos(np.radians(_STEEPEST_DEGREES)))
        pixels, rays, ranges, facing = pixels[hit], rays[hit], ranges[hit].astype(float), facing[hit]
        shares = (pixel_mm * ranges / distance) ** 2 * (-rays @ backward) ** 3 / facing / self._surface.area_mm2

        aim = pixels[rng.integers(len(pixels))] * rng.uniform(0.3, 1)
        shaft_ranges = instrument(pixels - aim, ranges.min(), rng)
        behind_shaft = np.isfinite(shaft_ranges)
        lit = ~holes(pixels, rng)
        shares = shares * (lit & ~behind_shaft)
        wanted = rng.uniform(_LEAST_SHARE, np.clip(shares.sum(), _LEAST_SHARE, _MOST_SHARE))
        shown = window(pixels - aim, shares, wanted, rng)

        # Half of the time the user's segmenter has taken the instrument out, leaving its shadow.
        kept = shown & lit & (~behind_shaft | (rng.random() < 0.5))
        pixels, rays, ranges = pixels[kept], rays[kept], np.minimum(ranges, shaft_ranges)[kept]
        ranges += 5 * rng.random() ** 1.5 * smooth_noise(pixels, rng.uniform(15, 60), rng)
        ranges += 1.5 * rng.random() ** 2 * smooth_noise(pixels, rng.uniform(5, 15), rng)  # a stereo window's ripple
        ranges += rng.normal(0, rng.uniform(0.2, 1.5), len(ranges))
        ranges += (rng.random(len(ranges)) < rng.uniform(0, 0.03)) * rng.normal(0, 30, len(ranges))
        return Case(viewpoint + ranges[:, None] * rays, viewpoint, float(shares[shown].sum()))
