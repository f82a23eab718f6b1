"""The panels that the experiments' figures are made of."""

from typing import Any

import numpy as np

from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.transforms import apply, frame_along, invert, rigid
from liver_completion_ros.reports.layers import plot_solids, rgb

_TRUE, _FOUND = rgb("#bfbfbf"), rgb("#73b8f2")


class Panels:
    """Draws results over one true liver. It looks from beside the front, to show the part that the scan does not."""

    def __init__(self, truth: Surface, axes: np.ndarray, scan: np.ndarray) -> None:
        """The last column of the rotation `axes` is anterior."""
        self._T_page_scan = invert(rigid(axes @ frame_along(np.array([0.5, 0.8, 1.0])), truth.centroid))
        self._truth, self._scan = truth, scan
        self._reach_mm = 1.15 * np.abs(apply(self._T_page_scan, truth.vertices)).max()

    def draw(self, axes: Any, title: str, found: Surface | None = None) -> None:
        """The truth in grey, what was `found` in blue, and the scan in red."""
        for surface, colour, opacity in ((self._truth, _TRUE, 1.0), (found, _FOUND, 0.45)):
            if surface is not None and len(surface.faces):
                plot_solids(axes, [(surface.transformed(self._T_page_scan), colour)], np.eye(3), opacity)
        self.mark(axes, self._scan, s=2, color="crimson")
        limits = -self._reach_mm, self._reach_mm
        axes.set(aspect="equal", xlim=limits, ylim=limits)
        axes.set_title(title, fontsize=9)
        axes.set_axis_off()

    def mark(self, axes: Any, points: np.ndarray, **style: Any) -> None:
        axes.scatter(*apply(self._T_page_scan, points)[:, :2].T, zorder=3, **style)
