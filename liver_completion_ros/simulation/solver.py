"""Static equilibrium of the elements under a load."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.linalg import cholesky_banded
from scipy.linalg.blas import stbsv
from scipy.optimize import minimize

from liver_completion_ros.simulation.elements import Elements, Material

_MOST_ITERATIONS = 100


@dataclass(frozen=True, eq=False)
class Springs:
    """Tissue points that are held at a displacement; or, with a `normal`, only kept from falling short of it."""

    points: sparse.csr_matrix  # (n, nodes) interpolation
    stiffness_n_mm: float
    displacement: np.ndarray  # (3,) or (n, 3)
    normal: np.ndarray | None = None

    def energy(self, u: np.ndarray) -> tuple[float, np.ndarray]:
        stretch = self.points @ u - self.displacement
        if self.normal is not None:
            stretch = np.outer(np.minimum(stretch @ self.normal, 0), self.normal)
        energy = self.stiffness_n_mm * float(np.vdot(stretch, stretch)) / 2
        return energy, self.stiffness_n_mm * (self.points.T @ stretch)


@dataclass(frozen=True, eq=False)
class Load:
    material: Material
    forces_n: np.ndarray  # (nodes, 3)
    springs: list[Springs]


def solve(elements: Elements, load: Load, reach_mm: float = np.inf, tolerance: float = 1e-4) -> np.ndarray | None:
    """The nodes' displacements at the least total energy, or None if the search does not settle.

    L-BFGS runs in coordinates y = U u, where U'U is the stiffness at rest. There a small deformation is solved
    in one step and a large one in a few dozen, all from one factorisation; its line search steps the load.
    Forces that in linear theory would move a node farther than `reach_mm` are scaled down to that.
    """
    held = [springs for springs in load.springs if springs.normal is None]
    stiffness = elements.stiffness_at_rest(load.material)
    for springs in held:
        pairs = sparse.kron(springs.points.T @ springs.points, np.eye(3), "csr")
        stiffness = stiffness + springs.stiffness_n_mm * pairs
    upper = sparse.triu(stiffness, format="coo")
    width = int((upper.col - upper.row).max())
    band = np.zeros((width + 1, stiffness.shape[0]), np.float32, order="F")
    band[width + upper.row - upper.col, upper.col] = upper.data
    band[width] *= 1 + 1e-5  # U only preconditions, so single precision will do, once it cannot fail
    factor = cholesky_banded(band, overwrite_ab=True, check_finite=False)

    def to_displacements(y: np.ndarray) -> np.ndarray:
        return stbsv(width, factor, y).astype(float).reshape(-1, 3)

    def from_forces(forces: np.ndarray) -> np.ndarray:
        return stbsv(width, factor, forces.ravel(), trans=1).astype(float)

    forces = load.forces_n
    if len(held) == len(load.springs):  # a support would stop the swing, which linear theory cannot see
        forces = forces / max(np.linalg.norm(to_displacements(from_forces(forces)), axis=1).max() / reach_mm, 1)

    def total_energy(y: np.ndarray) -> tuple[float, np.ndarray]:
        u = to_displacements(y)
        terms = [elements.strain_energy(u, load.material), (-float(np.vdot(forces, u)), -forces)]
        energies, gradients = zip(*terms, *(springs.energy(u) for springs in load.springs), strict=True)
        return sum(energies), from_forces(np.sum(gradients, axis=0))

    options = {"maxiter": _MOST_ITERATIONS, "ftol": tolerance, "gtol": 1e-6, "maxcor": 8}
    result = minimize(total_energy, np.zeros(stiffness.shape[0]), jac=True, method="L-BFGS-B", options=options)
    return to_displacements(result.x) if result.success else None
