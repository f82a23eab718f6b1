"""Neo-Hookean finite elements on a voxel grid, which no fault of a surface mesh can upset.

Each voxel that holds tissue is a trilinear hexahedron. Its eight Gauss points are weighted by how much of
their octant is tissue, so that thin edges are as soft as they should be. Units: mm, N, MPa.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage, sparse

from liver_completion_ros.geometry.compiled import compiled
from liver_completion_ros.geometry.distance_field import DistanceField
from liver_completion_ros.geometry.warp import CORNERS, Grid, corner_gradients, corner_weights

_GAUSS_POINTS = 0.5 + (CORNERS - 0.5) / np.sqrt(3)
_LEAST_FILL = 0.02  # empty octants keep a little stiffness, or their nodes would be free
_LEAST_J = 0.05  # below it, ln J goes on as a parabola, so that a trial step may turn an element inside out


@dataclass(frozen=True)
class Material:
    young_kpa: float
    poisson: float = 0.35

    @property
    def lame_mpa(self) -> tuple[float, float]:
        """lambda and mu."""
        mu = self.young_kpa / 1000 / (2 * (1 + self.poisson))
        return 2 * mu * self.poisson / (1 - 2 * self.poisson), mu


@dataclass(frozen=True, eq=False)
class Elements:
    grid: Grid
    cells: np.ndarray  # (e, 3) voxel indices
    fill: np.ndarray  # (e, 8): the share of each octant that is tissue

    @cached_property
    def grid_nodes(self) -> np.ndarray:
        """The grid's numbers for the nodes in use, in an order that keeps the stiffness in a narrow band."""
        used = np.unique(self.grid.corners_of(self.cells))
        index = np.array(np.unravel_index(used, self.grid.shape))
        return used[np.lexsort(index[np.argsort(index.std(axis=1))])]

    @cached_property
    def connectivity(self) -> np.ndarray:
        number = np.zeros(np.prod(self.grid.shape), int)
        number[self.grid_nodes] = np.arange(len(self.grid_nodes))
        return number[self.grid.corners_of(self.cells)]

    @cached_property
    def nodes(self) -> np.ndarray:
        return self.grid.nodes[self.grid_nodes]

    @cached_property
    def node_volumes_mm3(self) -> np.ndarray:
        return np.bincount(self.connectivity.ravel(), (self._volumes @ corner_weights(_GAUSS_POINTS)).ravel())

    @cached_property
    def _volumes(self) -> np.ndarray:
        return np.maximum(self.fill, _LEAST_FILL) * self.grid.spacing_mm**3 / 8

    @cached_property
    def _gradients(self) -> np.ndarray:
        return corner_gradients(_GAUSS_POINTS) / self.grid.spacing_mm

    @cached_property
    def _unit_stiffnesses(self) -> list[sparse.csr_matrix]:
        """The stiffness at rest for (lambda, mu) = (1, 0) and (0, 1)."""
        g = self._gradients
        dilation = np.einsum("gai,gbj->gaibj", g, g)
        shear = np.einsum("gaj,gbi->gaibj", g, g) + np.einsum("gak,gbk,ij->gaibj", g, g, np.eye(3))
        dofs = (3 * self.connectivity[:, :, None] + np.arange(3)).reshape(-1, 24)
        places = np.repeat(dofs, 24, axis=1).ravel(), np.tile(dofs, 24).ravel()
        return [
            sparse.csr_matrix(((self._volumes @ part.reshape(8, -1)).ravel(), places)) for part in (dilation, shear)
        ]

    def stiffness_at_rest(self, material: Material) -> sparse.csr_matrix:
        (lam, mu), (dilation, shear) = material.lame_mpa, self._unit_stiffnesses
        return lam * dilation + mu * shear

    def strain_energy(self, displacements: np.ndarray, material: Material) -> tuple[float, np.ndarray]:
        """The energy in N mm, and its gradient by the nodes' displacements: the negative of their forces."""
        return _strain_energy(displacements, self.connectivity, self._volumes, self._gradients, *material.lame_mpa)


def voxelise(field: DistanceField, count: int) -> Elements:
    """Elements of a size at which `count` whole ones would hold the solid's volume."""
    spacing = float((np.count_nonzero(field.values < 0) / count) ** (1 / 3) * field.spacing_mm)
    shape = np.ceil((field.far_corner - field.origin) / spacing).astype(int)
    # Two probes an octant along each axis; each is as full as its depth under the surface says.
    probes = field.origin + (np.indices(4 * shape).reshape(3, -1).T + 0.5) * spacing / 4
    full = np.clip(0.5 - field(probes) / (spacing / 4), 0, 1).reshape(shape[0], 2, 2, shape[1], 2, 2, shape[2], 2, 2)
    fill = full.mean(axis=(2, 5, 8)).transpose(0, 2, 4, 1, 3, 5).reshape(*shape, 8)
    # Only what hangs together by whole faces can be held still.
    pieces, _ = ndimage.label(fill.max(axis=-1) > _LEAST_FILL)
    body = pieces == 1 + np.argmax(np.bincount(pieces.ravel())[1:])
    return Elements(Grid(field.origin, spacing, tuple(int(n) for n in shape + 1)), np.argwhere(body), fill[body])


@compiled
def _strain_energy(
    u: np.ndarray, connectivity: np.ndarray, volumes: np.ndarray, gradients: np.ndarray, lam: float, mu: float
) -> tuple[float, np.ndarray]:
    """W = mu/2 (tr F'F - 3) - mu ln J + lambda/2 (ln J)^2, and P = mu F + (lambda ln J - mu) cof F / J."""
    energy, gradient = 0.0, np.zeros_like(u)
    F, cofactor, local, pull = np.empty((3, 3)), np.empty((3, 3)), np.empty((3, 8)), np.empty((3, 8))
    slopes = np.ascontiguousarray(gradients.transpose(0, 2, 1))
    for e in range(len(connectivity)):
        for a in range(8):
            for i in range(3):
                local[i, a], pull[i, a] = u[connectivity[e, a], i], 0.0
        for g in range(8):
            trace = 0.0
            for i in range(3):
                for j in range(3):
                    entry = 1.0 if i == j else 0.0
                    for a in range(8):
                        entry += local[i, a] * slopes[g, j, a]
                    F[i, j] = entry
                    trace += entry * entry
            for i in range(3):
                for j in range(3):
                    k, m, p, q = (i + 1) % 3, (i + 2) % 3, (j + 1) % 3, (j + 2) % 3
                    cofactor[i, j] = F[k, p] * F[m, q] - F[k, q] * F[m, p]
            J = F[0, 0] * cofactor[0, 0] + F[0, 1] * cofactor[0, 1] + F[0, 2] * cofactor[0, 2]
            held = max(J, _LEAST_J)
            below = (J - held) / held
            log_J, log_slope = np.log(held) + below - below * below / 2, (1 - below) / held
            energy += volumes[e, g] * (mu / 2 * (trace - 3) - mu * log_J + lam / 2 * log_J * log_J)
            for i in range(3):
                for j in range(3):
                    stress = volumes[e, g] * (mu * F[i, j] + (lam * log_J - mu) * log_slope * cofactor[i, j])
                    for a in range(8):
                        pull[i, a] += stress * slopes[g, j, a]
        for a in range(8):
            for i in range(3):
                gradient[connectivity[e, a], i] += pull[i, a]
    return energy, gradient
