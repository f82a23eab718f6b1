"""Ray casting and exact distances, through Open3D."""

import numpy as np
import open3d as o3d

from liver_completion_ros.geometry.distance_field import DistanceField
from liver_completion_ros.geometry.solids import contains
from liver_completion_ros.geometry.surface import Surface


class Scene:
    """A surface that rays can hit."""

    def __init__(self, surface: Surface) -> None:
        self._scene = o3d.t.geometry.RaycastingScene()
        self._scene.add_triangles(_tensor(surface.vertices), _tensor(surface.faces, np.uint32))

    def cast(self, origin: np.ndarray, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How many of its own lengths each ray travels (inf on a miss), and the normal where it lands."""
        rays = np.concatenate([np.broadcast_to(origin, directions.shape), directions], axis=-1)
        hits = self._scene.cast_rays(_tensor(rays))
        return hits["t_hit"].numpy(), hits["primitive_normals"].numpy()

    def distance(self, points: np.ndarray) -> np.ndarray:
        return self._scene.compute_distance(_tensor(points)).numpy()


def build_distance_field(surface: Surface, spacing_mm: float = 2.5, margin_mm: float = 24.0) -> DistanceField:
    """Exact at every node, which Go-ICP's bounds rest on."""
    origin = surface.vertices.min(axis=0) - margin_mm
    shape = np.ceil((surface.vertices.max(axis=0) + margin_mm - origin) / spacing_mm).astype(int) + 1
    nodes = origin + spacing_mm * np.moveaxis(np.indices(shape), 0, -1)
    distances = Scene(surface).distance(nodes)
    return DistanceField(origin, spacing_mm, np.where(contains(surface, nodes), -distances, distances))


def _tensor(array: np.ndarray, dtype: type = np.float32) -> o3d.core.Tensor:
    return o3d.core.Tensor.from_numpy(np.array(array, dtype, order="C"))
