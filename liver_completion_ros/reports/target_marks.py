"""Targets in a picture: each with its bound to scale, and a label that covers no other."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from liver_completion_ros.reports.lens import Lens
from liver_completion_ros.reports.lettering import lettering, shortened, write

_MOST_MARKS, _MOST_LABELS = 100, 12
_SIZE, _MARGIN, _NAME_WIDTH = 14, 10, 170
_WAYS = np.array([(1, 0), (-1, 0), (0, -1), (0, 1), (0.7, -0.7), (0.7, 0.7), (-0.7, -0.7), (-0.7, 0.7)])


def mark_targets(
    image: Image.Image, lens: Lens, names: Sequence[str], targets: np.ndarray, bounds_mm: np.ndarray, worth: np.ndarray
) -> None:
    """One that is out of view gets an arrow at the edge. A label moves `worth` pixels to leave a pixel uncovered."""
    places, draw = lens.project(targets[:_MOST_MARKS]), ImageDraw.Draw(image)
    middle = (np.array(image.size) - 1) / 2
    offsets = places[:, :2] - middle
    in_view = (np.abs(offsets) <= middle).all(axis=1) & (places[:, 2] > 0)
    offsets[~in_view] += 1e-6  # One straight behind the eye has no side.
    offsets[~in_view] /= np.abs(offsets[~in_view] / (middle - _MARGIN)).max(axis=1, keepdims=True)
    centres = middle + offsets
    radii = np.where(in_view, np.minimum(bounds_mm[:_MOST_MARKS] * lens.focal * places[:, 2], image.width), 9)
    for centre, offset, radius, is_seen in zip(centres, offsets, radii, in_view, strict=True):
        if is_seen:
            for reach, colour, width in ((radius + 2, "black", 4), (radius + 1, "white", 2), (3, "black", 3)):
                draw.ellipse([*(centre - reach), *(centre + reach)], outline=colour, width=width)
            draw.ellipse([*(centre - 1.5), *(centre + 1.5)], "white")
        else:
            x, y = radius * offset / np.linalg.norm(offset)
            corners = centre + np.array([(x, y), (-x - y, x - y), (y - x, -x - y)]) * [[1], [0.7], [0.7]]
            draw.polygon(corners.ravel().tolist(), "white", "black")

    cores = np.minimum(radii, 9)[:, None]
    taken = np.hstack([centres - cores, centres + cores])
    labels = []
    for number in np.argsort(~in_view, kind="stable")[:_MOST_LABELS]:
        name, bound = shortened(names[number], _SIZE, _NAME_WIDTH), f"±{bounds_mm[number]:.1f} mm"
        size = np.array([lettering(name, _SIZE).width + lettering(bound, _SIZE).width + 12, _SIZE + 6])
        box = _free_box(centres[number], min(radii[number], 80), size, taken, worth)
        line = np.linspace(centres[number], np.clip(centres[number], box[:2], box[2:]), 12)
        draw.line([*line[0], *line[-1]], "white")
        taken = np.vstack([taken, box, np.hstack([line - 2, line + 2])])
        labels.append((name, bound, box.tolist()))
    for name, bound, (left, top, right, bottom) in labels:
        image.paste("black", (left, top), Image.new("L", (right - left, bottom - top), 190))
        write(image, write(image, left + 3, top + 1, name) + 6, top + 1, bound)


def _free_box(centre: np.ndarray, radius: float, size: np.ndarray, taken: np.ndarray, worth: np.ndarray) -> np.ndarray:
    """Left, top, right and bottom of a label: near its mark, off what is `taken`, and over what is worth least."""
    middles = np.vstack([centre + _WAYS * (radius + gap + size / 2) for gap in range(6, 130, 20)])
    corners = np.clip(middles - size / 2, 0, np.array(worth.shape[::-1]) - size).astype(int)
    boxes = np.hstack([corners, corners + size])
    ends = np.clip(centre, corners, corners + size)
    # A line that ran through another mark would seem to name that one.
    lines = np.linspace(centre, ends, 16)[..., None, :]
    others = taken[~((taken[:, :2] <= centre) & (centre <= taken[:, 2:])).all(axis=1)]
    crossings = ((others[:, :2] <= lines) & (lines <= others[:, 2:])).all(axis=3).any(axis=0).sum(axis=1)
    shared = np.minimum(boxes[:, None, 2:], taken[:, 2:]) - np.maximum(boxes[:, None, :2], taken[:, :2])
    columns, rows = np.linspace(corners, corners + size - 1, 8, dtype=int).T
    covered = np.maximum(shared + 2, 0).prod(axis=2).sum(axis=1)
    costs = np.linalg.norm(ends - centre, axis=1) + worth[rows, columns].mean(axis=1) + 5 * covered + 200 * crossings
    return boxes[np.argmin(costs)]
