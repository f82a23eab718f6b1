"""Clouds and surfaces as shaded images, which pictures are put together from."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageColor
from scipy import ndimage

from liver_completion_ros.geometry.clouds import quick_tree
from liver_completion_ros.geometry.cropping import thin
from liver_completion_ros.geometry.rasterising import rasterise, splat
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.reports.lens import Lens

BACKGROUND = "#14181d"
_STRUCTURE_COLOURS = ("#f0e442", "#cc79a7", "#56b4e9", "#d55e00", "#9467bd", "#3969ac")
_SPLAT_PIXELS, _SMOOTHING_MM = 2.5, 2.0
_PLOT_PIXELS = 800


class Layer(NamedTuple):
    nearness: np.ndarray  # (height, width); zero where nothing is
    values: np.ndarray  # (height, width, k)


def structure_colour(number: int) -> str:
    return _STRUCTURE_COLOURS[number % len(_STRUCTURE_COLOURS)]


def rgb(colour: str) -> np.ndarray:
    return np.array(ImageColor.getrgb(colour), np.float32)


def solids(
    surfaces: Sequence[tuple[Surface, np.ndarray]],
    project: Callable[[np.ndarray], np.ndarray],
    forward: np.ndarray,
    size: tuple[int, int],
) -> Layer:
    """Surfaces that hide each other, lit from the eye. Each comes with one RGB colour, or one for each vertex."""
    starts = np.cumsum([0, *(len(surface.vertices) for surface, _ in surfaces)])
    faces = np.vstack([surface.faces + start for (surface, _), start in zip(surfaces, starts, strict=False)])
    lit = [colours * (0.4 + 0.6 * np.abs(surface.vertex_normals @ forward))[:, None] for surface, colours in surfaces]
    places = project(np.vstack([surface.vertices for surface, _ in surfaces]))
    return Layer(*rasterise(places, faces, np.vstack(lit), size))


def plot_solids(
    axes: Any, surfaces: Sequence[tuple[Surface, np.ndarray]], onto_page: np.ndarray, opacity: float = 1.0
) -> None:
    """`solids` on matplotlib's axes, in mm. The columns of `onto_page` are its x, its y and the way to the eye."""
    vertices = np.vstack([surface.vertices for surface, _ in surfaces]) @ onto_page
    low, pixel_mm = vertices.min(axis=0), np.ptp(vertices, axis=0).max() / _PLOT_PIXELS
    width, height = (np.ptp(vertices[:, :2], axis=0) / pixel_mm).astype(int) + 1

    def project(points: np.ndarray) -> np.ndarray:
        return (points @ onto_page - low) / pixel_mm + [-0.5, -0.5, 1]

    nearness, colours = solids(surfaces, project, onto_page[:, 2], (width, height))
    extent = low[0], low[0] + width * pixel_mm, low[1], low[1] + height * pixel_mm
    axes.imshow(np.dstack([colours, 255 * opacity * (nearness > 0)]).astype(np.uint8), origin="lower", extent=extent)


def cloud(lens: Lens, points: np.ndarray, values: np.ndarray, all_seen: bool = False) -> Layer:
    """Points as the surface that they sample, in no more pixels than they can fill.

    Unless they were `all_seen` from the lens's eye, those behind others are left out, or they would show through.
    """
    places = lens.project(points)
    radius = _disc_radius(places, lens)
    if not all_seen and (hidden := _hidden(places, radius, lens)).any():
        places, values = places[~hidden], values[~hidden]
        radius = _disc_radius(places, lens)
    small = lens.scaled(min(1, _SPLAT_PIXELS / radius))
    factor = small.size[0] / lens.size[0]
    places[:, :2] = (places[:, :2] + 0.5) * factor - 0.5
    return Layer(*splat(places, values, small.size, radius * factor, 0.02 + 3 * radius / lens.focal))


def _disc_radius(places: np.ndarray, lens: Lens) -> float:
    """In pixels: what holds a few neighbours of most points."""
    if len(seen := places[places[:, 2] > 0, :2]) < 20:
        return 3.0
    tree = quick_tree(seen, 64)
    return float(np.clip(np.quantile(tree.query(thin(seen, 200), [8])[0], 0.8), 1.5, lens.size[0] / 20))


def _hidden(places: np.ndarray, radius: float, lens: Lens) -> np.ndarray:
    """Which points have nearer ones on every side."""
    cells = tuple((np.clip(places[:, :2], 0, lens.size) / (1.5 * radius)).astype(int).T)
    front = np.zeros((np.array(lens.size) / (1.5 * radius)).astype(int) + 1)
    np.maximum.at(front, cells, places[:, 2])
    return 1.02 * places[:, 2] < ndimage.minimum_filter(ndimage.maximum_filter(front, 3), 5, mode="constant")[cells]


def relief(nearness: np.ndarray, lens: Lens) -> np.ndarray:
    """From 0 to 1: bright where a surface is near, and faces a lamp above the eye."""
    seen = nearness > 0
    if not seen.any():
        return nearness
    far, usual, near = np.quantile(thin(nearness[seen], 2000), [0.02, 0.5, 0.98])
    enlargement = lens.size[0] / nearness.shape[1]
    pixel_mm = enlargement / lens.focal / usual
    # A camera's noise would drown the slopes from one pixel to the next.
    sigma = np.clip(max(_SMOOTHING_MM / pixel_mm, 2.5 / enlargement), 0.8, 6)
    sums, weights = (ndimage.gaussian_filter(each, sigma, truncate=2.5) for each in (nearness, seen.astype(np.float32)))
    down, across = np.gradient(weights / np.maximum(sums, 1e-12) / np.float32(pixel_mm))
    facing = np.maximum(0.85 + 0.3 * across + 0.43 * down, 0) / np.sqrt(1 + across**2 + down**2)
    return (0.25 + 0.75 * facing) * np.interp(nearness, [min(far, 0.8 * near), near], [0.55, 1]).astype(np.float32)


def picture(colours: np.ndarray, shown: np.ndarray, size: tuple[int, int]) -> Image.Image:
    """RGB values, enlarged to `size`, on the background."""
    image = Image.new("RGB", shown.shape[::-1], BACKGROUND)
    image.paste(Image.fromarray(colours.astype(np.uint8)), mask=Image.fromarray(shown))
    return image.resize(size, Image.Resampling.BILINEAR)


def shaded_cloud(lens: Lens, points: np.ndarray, colour: str) -> Image.Image:
    nearness = cloud(lens, points, points[:, :0]).nearness
    return picture(relief(nearness, lens)[..., None] * rgb(colour), nearness > 0, lens.size)


def enlarged(mask: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Without the steps of its pixels."""
    smooth = ndimage.uniform_filter(mask * np.uint8(255), 3)
    return np.asarray(Image.fromarray(smooth).resize(size, Image.Resampling.BILINEAR)) > 127


def edges(image: np.ndarray, jump: float, width: int) -> np.ndarray:
    """Lines, so many pixels wide, along which the values change by more than `jump`."""
    lines = np.zeros(image.shape, bool)
    lines[1:] = np.abs(np.diff(image, axis=0)) > jump
    lines[:, 1:] |= np.abs(np.diff(image, axis=1)) > jump
    for step in range(1, width):
        onto, source = (np.s_[:-1], np.s_[1:]) if step % 2 else (np.s_[1:], np.s_[:-1])
        lines[onto] |= lines[source]
        lines[:, onto] |= lines[:, source]
    return lines
