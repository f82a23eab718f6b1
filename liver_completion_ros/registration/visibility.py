"""What the camera's rays say about a pose. Every ray that goes to the model is a witness, whether it fits or not."""

from dataclasses import dataclass

import numpy as np

from liver_completion_ros.geometry.compiled import kernel
from liver_completion_ros.geometry.transforms import frame_along

PIXEL_MM = 8.0  # at the liver's distance; wider than the gaps between the model's vertices
HALF_WIDTH = 64  # pixels
COVER_MM = 30.0  # something this close in front of the liver may be lying on it

# What a point's distance from the model's surface says, before its ray is looked at.
FAR, MATCHED, UNSURE, INSIDE = range(4)


@dataclass(frozen=True)
class Sight:
    """The measured points whose rays go to the model, counted by where they ended."""

    matched: int  # on its surface
    covering: int  # just in front of it
    hiding: int  # well in front of it
    through: int  # inside or behind it, which no opaque liver allows
    seen_mm2: float  # the matched area, as the camera sees it

    @property
    def rays(self) -> int:
        return max(self.matched + self.covering + self.hiding + self.through, 1)

    @property
    def through_share(self) -> float:
        """Of the rays that nothing stopped on the way."""
        return self.through / max(self.matched + self.through, 1)

    @property
    def covered(self) -> bool:
        """Whether the liver may well still be at this pose, under something that has its shape."""
        return self.covering > 0.5 * self.rays and self.through < 0.1 * self.rays


def look(vertices: np.ndarray, points: np.ndarray, kinds: np.ndarray, viewpoint: np.ndarray, margin_mm: float) -> Sight:
    """Compare `points` with a depth image of the model. All are in one frame; `kinds` is FAR, MATCHED... for each."""
    to_liver = vertices[::16].mean(axis=0) - viewpoint
    focal = max(float(np.linalg.norm(to_liver)), 1.0) / PIXEL_MM
    *counts, pixels = _count_rays(vertices, points, kinds, viewpoint, frame_along(to_liver), focal, margin_mm)
    matched, covering, hiding, through = counts
    return Sight(matched, covering, hiding, through, pixels * PIXEL_MM**2)


@kernel()
def _count_rays(
    vertices: np.ndarray,
    points: np.ndarray,
    kinds: np.ndarray,
    viewpoint: np.ndarray,
    axes: np.ndarray,
    focal: float,
    margin_mm: float,
) -> tuple[int, int, int, int, int]:
    nearest = np.full((2 * HALF_WIDTH, 2 * HALF_WIDTH), np.inf)
    for i in range(len(vertices)):
        row, column, depth = _project(vertices, i, viewpoint, axes, focal)
        if row > 0:
            nearest[row, column] = min(nearest[row, column], depth)

    seen = np.zeros(nearest.shape, np.bool_)
    matched = covering = hiding = through = pixels = 0
    for i in range(len(points)):
        row, column, depth = _project(points, i, viewpoint, axes, focal)
        if row == 0 or kinds[i] == UNSURE:
            continue
        if kinds[i] == MATCHED:
            matched += 1
            pixels += not seen[row, column]
            seen[row, column] = True
        elif kinds[i] == INSIDE:
            through += 1
        elif nearest[row, column] < np.inf:
            # The deepest pixel around is infinite at the outline, where a ray may rightly pass the liver by.
            deepest = 0.0
            for a in range(row - 1, row + 2):
                for b in range(column - 1, column + 2):
                    deepest = max(deepest, nearest[a, b])
            if deepest == np.inf:
                continue
            if depth > deepest + margin_mm:
                through += 1
            elif depth < nearest[row, column] - COVER_MM:
                hiding += 1
            else:
                covering += 1
    return matched, covering, hiding, through, pixels


@kernel(inline="always")
def _project(
    points: np.ndarray, i: int, viewpoint: np.ndarray, axes: np.ndarray, focal: float
) -> tuple[int, int, float]:
    """A point's pixel and depth. The row is 0 for a point outside the image."""
    x, y, z = points[i, 0] - viewpoint[0], points[i, 1] - viewpoint[1], points[i, 2] - viewpoint[2]
    depth = x * axes[0, 2] + y * axes[1, 2] + z * axes[2, 2]
    scale = focal / max(depth, 1e-6)
    u = scale * (x * axes[0, 0] + y * axes[1, 0] + z * axes[2, 0])
    v = scale * (x * axes[0, 1] + y * axes[1, 1] + z * axes[2, 1])
    if depth <= 0 or max(abs(u), abs(v)) >= HALF_WIDTH - 1:
        return 0, 0, depth
    return int(v + HALF_WIDTH), int(u + HALF_WIDTH), depth
