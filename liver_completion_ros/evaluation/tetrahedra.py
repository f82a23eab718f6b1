"""A second simulator that shares nothing with the training's, so that results do not rest on one agreeing with itself.

Linear elasticity on tetrahedra, where training uses neo-Hookean hexahedra. The mesh is finer, the tissue is nearly
incompressible and its stiffness varies from place to place, and the supports and loads are of other kinds.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu
from scipy.spatial import Delaunay

from liver_completion_ros.geometry.distance_field import DistanceField
from liver_completion_ros.geometry.transforms import unit
from liver_completion_ros.simulation.views import smooth_noise

POISSON_RATIO = 0.47
RESIDUAL_RANGE_MM = (2.0, 9.0)  # the mean displacement that is left after the best rigid fit
_NODES_INSIDE = 600
_FILLER = 1e-3  # the relative stiffness of the space around the liver, which only carries the motion outward
_LEAST_VOLUME_RATIO = 0.4


@dataclass(frozen=True, eq=False)
class TetrahedralWarp:
    mesh: Delaunay
    displacements: np.ndarray

    def move(self, points: np.ndarray) -> np.ndarray:
        """For points in or on the liver."""
        found = self.mesh.find_simplex(points)
        if (found < 0).any():
            raise ValueError("a point lies outside the tetrahedra")
        maps = self.mesh.transform[found]
        weights = np.einsum("nij,nj->ni", maps[:, :3], points - maps[:, 3])
        weights = np.column_stack([weights, 1 - weights.sum(axis=1)])
        return points + np.einsum("nc,nci->ni", weights, self.displacements[self.mesh.simplices[found]])


class TetrahedralLiver:
    def __init__(self, field: DistanceField, anterior: np.ndarray) -> None:
        volume_mm3 = np.count_nonzero(field.values < 0) * field.spacing_mm**3
        self._cell_mm = (2 * volume_mm3 / _NODES_INSIDE) ** (1 / 3)
        # A body-centred lattice gives well-shaped tetrahedra. The jitter breaks Delaunay's ties.
        shape = np.ceil((field.far_corner - field.origin) / self._cell_mm).astype(int) + 2
        corners = field.origin + self._cell_mm * (np.indices(shape).reshape(3, -1).T - 1.0)
        nodes = np.vstack([corners, corners + self._cell_mm / 2])
        nodes += np.random.default_rng(0).uniform(-0.03, 0.03, nodes.shape) * self._cell_mm
        self.nodes = nodes[field(nodes) < self._cell_mm]
        self._mesh = Delaunay(self.nodes)

        corners = self.nodes[self._mesh.simplices]
        volumes = np.abs(np.linalg.det(corners[:, :3] - corners[:, 3:])) / 6
        solid = volumes > 0.2 * np.median(volumes)  # the hull has slivers, which would be rigid
        self.tetrahedra, self.volumes_mm3 = self._mesh.simplices[solid], volumes[solid]
        edges = self._mesh.transform[solid, :3]
        self._gradients = np.concatenate([edges, -edges.sum(axis=1, keepdims=True)], axis=1)
        self._centres = self.nodes[self.tetrahedra].mean(axis=1)
        self._tissue = np.clip(0.5 - field(self._centres) / (0.4 * self._cell_mm), 0, 1)
        masses = np.bincount(self.tetrahedra.ravel(), np.repeat(self._tissue * self.volumes_mm3, 4), len(self.nodes))
        self._masses = masses / masses.sum()
        self._skin = np.flatnonzero(np.abs(field(self.nodes) + self._cell_mm / 4) < self._cell_mm / 4)
        self._normals, self._anterior = unit(field.gradient(self.nodes)), anterior

    def stiffness(self, young: np.ndarray) -> sparse.csc_matrix:
        """For each tetrahedron's Young's modulus; node n's x, y and z are rows 3n to 3n + 2."""
        shear = young * self.volumes_mm3 / (2 * (1 + POISSON_RATIO))
        outer = np.einsum("t,tai,tbj->taibj", shear, self._gradients, self._gradients)
        blocks = outer * 2 * POISSON_RATIO / (1 - 2 * POISSON_RATIO) + outer.transpose(0, 1, 4, 3, 2)
        blocks += np.einsum("takbk,ij->taibj", outer, np.eye(3))
        places = (3 * self.tetrahedra[:, :, None] + np.arange(3)).reshape(-1, 12)
        indices = np.repeat(places, 12, axis=1).ravel(), np.tile(places, 12).ravel()
        return sparse.csc_matrix((blocks.ravel(), indices), shape=(self.nodes.size, self.nodes.size))

    def volume_ratios(self, displacements: np.ndarray) -> np.ndarray:
        """Of the tetrahedra that are mostly liver."""
        gradients = np.einsum("tai,taj->tij", displacements[self.tetrahedra], self._gradients)
        return np.linalg.det(np.eye(3) + gradients[self._tissue > 0.5])

    def deform(self, rng: np.random.Generator) -> TetrahedralWarp:
        """The liver lies in an elastic bed. Two pads press on it, and a smooth body force bends and twists it.

        The response is linear, so it is scaled to a random size, and then back as far as keeps tissue from crushing.
        """
        young = np.maximum(self._tissue, _FILLER) * np.exp(0.5 * smooth_noise(self._centres, 40.0, rng))
        bed = np.full(len(self.nodes), 1e-6)
        bed[self._skin] += 0.3 * self._pad(self._normals[self._skin] @ self._anterior < 0, 50.0, rng) * self._cell_mm
        system = self.stiffness(young) + sparse.diags(np.repeat(bed, 3), format="csc")

        body_force = np.column_stack([smooth_noise(self.nodes, 70.0, rng) for _ in range(3)])
        forces = rng.uniform(0, 3) * self._masses[:, None] * body_force
        for _ in range(2):
            pad = self._pad(np.ones(len(self._skin), bool), rng.uniform(12, 30), rng)
            forces[self._skin] -= rng.random() * (pad / pad.sum())[:, None] * self._normals[self._skin]
        factors = splu(system, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
        displacements = self._less_rigid_part(factors.solve(forces.ravel()).reshape(-1, 3))
        displacements *= rng.uniform(*RESIDUAL_RANGE_MM) / (self._masses @ np.linalg.norm(displacements, axis=1))
        while self.volume_ratios(displacements).min() < _LEAST_VOLUME_RATIO:
            displacements *= 0.9
        return TetrahedralWarp(self._mesh, displacements)

    def _pad(self, allowed: np.ndarray, width_mm: float, rng: np.random.Generator) -> np.ndarray:
        """Gaussian weights on the skin's nodes, around a random one of those allowed."""
        skin = self.nodes[self._skin]
        return np.exp(-np.sum((skin - rng.choice(skin[allowed])) ** 2, axis=1) / (2 * width_mm**2))

    def _less_rigid_part(self, displacements: np.ndarray) -> np.ndarray:
        """A linearised rotation swells the liver once it is scaled up, so it is taken out."""
        shifts = [np.broadcast_to(axis, self.nodes.shape) for axis in np.eye(3)]
        motions = np.stack(shifts + [np.cross(axis, self.nodes) for axis in np.eye(3)], axis=-1)
        weighted = motions * self._masses[:, None, None]
        inertia = np.einsum("nia,nib->ab", weighted, motions)
        amounts = np.linalg.solve(inertia, np.einsum("nia,ni->a", weighted, displacements))
        return displacements - motions @ amounts
