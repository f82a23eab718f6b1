"""What a camera may see that is not this patient's bare liver."""

import numpy as np
from scipy.special import expit

from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.transforms import frame_along, unit
from liver_completion_ros.geometry.warp import Warp
from liver_completion_ros.simulation.body import Body
from liver_completion_ros.simulation.views import smooth_noise

OBJECTS = ("plane", "sphere", "cylinder", "saddle", "drape")


def object_view(kind: str, rng: np.random.Generator) -> np.ndarray:
    """A patch of 80 to 220 mm, curved about as a liver is, sparse or dense, with a camera's noise."""
    count = int(rng.choice([300, 4000]))
    x, y = (rng.uniform(-1, 1, (count, 2)) * rng.uniform(40, 110, 2)).T
    radius = rng.uniform(45, 160)
    with np.errstate(invalid="ignore"):  # a sphere or cylinder may end inside the patch
        z = {
            "plane": np.zeros(count),
            "sphere": np.sqrt(radius**2 - x**2 - y**2) - radius,
            "cylinder": np.sqrt(radius**2 - x**2) - radius,
            "saddle": x**2 / (2 * radius) - y**2 / (2 * rng.uniform(45, 160)),
            "drape": rng.uniform(4, 15) * smooth_noise(np.column_stack([x, y]), rng.uniform(20, 50), rng),
        }[kind]
    points = np.column_stack([x, y, z])[np.isfinite(z)]
    return points + rng.normal(0, rng.uniform(0.2, 1.5), points.shape)


def reshaping(body: Body, rng: np.random.Generator) -> Warp:
    """Changes this liver's form by about as much as another person's differs from it."""
    grid = body.elements.grid
    nodes = grid.nodes - body.interior.mean(axis=0)
    change = nodes * rng.normal(0, 0.12, 3)
    for size_mm, length_mm in ((14.0, 60.0), (6.0, 25.0), (2.0, 12.0)):
        change += size_mm * np.column_stack([smooth_noise(nodes, length_mm, rng) for _ in range(3)])
    return Warp(grid, change)


def covered(liver: Surface, thickness_mm: float | np.ndarray) -> Surface:
    """Something that clings to the liver; its thickness may be given for each vertex."""
    return liver.with_vertices(liver.vertices + np.reshape(thickness_mm, (-1, 1)) * liver.vertex_normals)


def fat_mm(liver: Surface, anterior: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """For each vertex: 6 to 18 mm over a third to two thirds of the liver, thinning out over 10 to 60 mm."""
    along = liver.vertices @ frame_along(anterior)[:, :2] @ unit(rng.normal(size=2))
    along += 10 * smooth_noise(liver.vertices, 40, rng) - np.quantile(along, rng.uniform(1 / 3, 2 / 3))
    return rng.uniform(6, 18) * expit(along / rng.uniform(2.5, 15))
