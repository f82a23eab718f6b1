"""The demo's picture, drawn from what the nodes published."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from scipy.spatial.transform import Rotation

from liver_completion_ros.messages.cdr import MM_PER_M
from liver_completion_ros.reports.painting import paint

# From the camera's frame to the page's. It looks a little from the side, to show the part that the camera cannot see.
_ONTO_PAGE = Rotation.from_euler("yx", [15, -25], degrees=True).as_matrix().T
_NEAR_TO_FAR = LinearSegmentedColormap.from_list("depth", ["#3b0f70", "#de4968", "#fec98d", "#e8e8ec"])


def marker_triangles(marker: Any) -> np.ndarray:
    """(n, 3 corners, 3) in mm."""
    return np.array([(point.x, point.y, point.z) for point in marker.points]).reshape(-1, 3, 3) * MM_PER_M


def draw(
    path: Path,
    scan: np.ndarray,
    completion: np.ndarray,
    model: list[np.ndarray],
    targets: np.ndarray,
    truth: np.ndarray,
) -> None:
    """`model` holds the triangles of the liver, then of each structure. All is in the camera's frame."""
    figure = Figure(figsize=(12, 3.4), layout="constrained")
    scanned, completed, registered = panels = figure.subplots(1, 3, sharex=True, sharey=True)
    far_to_near = scan[np.argsort(-(scan @ _ONTO_PAGE)[:, 2])]
    scanned.scatter(*_flat(far_to_near), c=far_to_near[:, 2], s=6, cmap=_NEAR_TO_FAR, linewidths=0)
    facing_reader = _ONTO_PAGE * [1, 1, -1]
    paint(completed, completion @ facing_reader, (0.45, 0.72, 0.95), 1.0)
    paint(registered, model[0] @ facing_reader, (0.85, 0.48, 0.42), 1.0)
    for structure in model[1:]:
        paint(registered, structure @ facing_reader, (1.0, 0.85, 0.15), 0.9)
    registered.scatter(*_flat(targets), s=70, color="white", edgecolors="black", label="estimated target", zorder=3)
    registered.scatter(*_flat(truth), s=45, color="navy", marker="+", label="true target", zorder=4)
    registered.legend(loc="lower center", ncols=2, frameon=False)

    outline = _flat(np.vstack([model[0], completion]).reshape(-1, 3))
    low, high = outline.min(axis=1) - 30, outline.max(axis=1) + 30
    titles = "Simulated scan of the synthetic liver", "Completion", "Registered model, with its tumour"
    for panel, title in zip(panels, titles, strict=True):
        panel.set(title=title, aspect="equal", xlim=(low[0], high[0]), ylim=(high[1], low[1]))
        panel.set_axis_off()
    figure.savefig(path, dpi=100)


def _flat(points: np.ndarray) -> np.ndarray:
    return (points @ _ONTO_PAGE)[:, :2].T
