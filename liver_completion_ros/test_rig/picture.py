"""The demo's animation, drawn from what the nodes published."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.messages.cdr import MM_PER_M
from liver_completion_ros.reports import layers
from liver_completion_ros.reports.lens import Lens, framing
from liver_completion_ros.reports.lettering import write
from liver_completion_ros.reports.overlay import HEIGHT, LIVER, WIDTH

_PANEL = 384, HEIGHT // 3
_FROM_THE_FEET = np.array([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]])
_COMPLETION, _SCALE, _LAST_FRAME_S = "#5f9fd8", 0.75, 2.0


class Still(NamedTuple):
    """One moment, in the fixed frame. What has not been published yet is None."""

    time_s: float
    overlay: np.ndarray
    mapped: np.ndarray | None
    completion: np.ndarray | None  # triangles
    anatomy: list[np.ndarray]  # those of the registered liver, and of each structure


def marker_triangles(marker: Any) -> np.ndarray:
    """(n, 3 corners, 3) in mm."""
    return np.array([(point.x, point.y, point.z) for point in marker.points]).reshape(-1, 3, 3) * MM_PER_M


def draw(folder: Path, stills: Sequence[Still], liver: np.ndarray) -> None:
    """Writes demo.gif, and its last frame as demo.png. The small panels are framed on the `liver`'s vertices."""
    lenses, frames = [framing(liver, each, _PANEL) for each in (np.eye(3), _FROM_THE_FEET)], []
    lens, side = (replace(each, slope=1.2 * each.slope) for each in lenses)  # to leave room for the titles
    for still in stills:
        page = Image.new("RGB", (WIDTH + _PANEL[0], HEIGHT), layers.BACKGROUND)
        page.paste(Image.fromarray(still.overlay))
        panels = {"The map": _map(lens, still.mapped), "Its completion": _solid(lens, still.completion, _COMPLETION)}
        panels["From the side"] = _cut_open(side, still.anatomy)
        for number, (title, panel) in enumerate(panels.items()):
            write(panel, 12, 8, title, 16, bold=True)
            page.paste(panel, (WIDTH, number * _PANEL[1]))
        ImageDraw.Draw(page).line([WIDTH, 0, WIDTH, HEIGHT], "#3a424c", 2)
        write(page, WIDTH - 244, HEIGHT - 26, f"Simulated laparoscope, {still.time_s:.1f} s", 14, "#aab3bd")
        frames.append(page.resize((round(_SCALE * page.width), round(_SCALE * HEIGHT)), Image.Resampling.LANCZOS))
    page.save(folder / "demo.png")
    samples = [np.asarray(frame) for frame in frames[:: len(frames) // 6 + 1]]
    palette = Image.fromarray(np.vstack(samples)).quantize(96, Image.Quantize.FASTOCTREE)
    first, *later = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    durations_ms = [*(1000 * np.diff([still.time_s for still in stills])), 1000 * _LAST_FRAME_S]
    first.save(folder / "demo.gif", save_all=True, append_images=later, duration=durations_ms, loop=0)


def _map(lens: Lens, points: np.ndarray | None) -> Image.Image:
    if points is None or len(points) == 0:
        return Image.new("RGB", _PANEL, layers.BACKGROUND)
    return layers.shaded_cloud(lens, points, LIVER)


def _cut_open(lens: Lens, anatomy: list[np.ndarray]) -> Image.Image:
    """The liver beyond its first structure, which is drawn on the cut."""
    if len(anatomy) < 2:
        return _solid(lens, None, LIVER)
    liver, structure = anatomy[:2]
    beyond = (liver.mean(axis=1) - structure.mean(axis=(0, 1))) @ lens.rotation[:, 2] > 0
    whole, part = _solid(lens, liver[beyond], LIVER), _solid(lens, structure, layers.structure_colour(0))
    is_part = (np.array(part) != layers.rgb(layers.BACKGROUND)).any(axis=2)
    return Image.composite(part, whole, Image.fromarray(is_part))


def _solid(lens: Lens, triangles: np.ndarray | None, colour: str) -> Image.Image:
    if triangles is None or len(triangles) == 0:
        return Image.new("RGB", _PANEL, layers.BACKGROUND)
    shown = [(Surface.of_corners(triangles), layers.rgb(colour))]
    nearness, colours = layers.solids(shown, lens.project, lens.rotation[:, 2], _PANEL)
    return layers.picture(colours, nearness > 0, _PANEL)
