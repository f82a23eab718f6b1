"""Shaded triangles in a matplotlib picture."""

from typing import Any

import numpy as np

from liver_completion_ros.geometry.transforms import unit


def paint(axes: Any, triangles: np.ndarray, colours: Any, opacity: float = 1.0) -> None:
    """`triangles` are (n, 3 corners, 3), as the page's x and y and then towards the eye. One RGB for all, or each."""
    from matplotlib.collections import PolyCollection

    facing = np.abs(unit(np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0]))[:, 2:])
    shades, far_to_near = np.asarray(colours) * (0.45 + 0.55 * facing), np.argsort(triangles[..., 2].mean(axis=1))
    corners: Any = triangles[far_to_near, :, :2]
    style: dict[str, Any] = {"linewidths": 0, "antialiaseds": False, "alpha": opacity}
    axes.add_collection(PolyCollection(corners, facecolors=shades[far_to_near], **style))
