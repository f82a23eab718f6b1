"""A patient's liver, ready to be deformed."""

from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from liver_completion_ros.geometry.distance_field import DistanceField
from liver_completion_ros.geometry.isosurface import even_surface
from liver_completion_ros.geometry.transforms import apply, fit_rigid
from liver_completion_ros.geometry.warp import Warp
from liver_completion_ros.simulation.elements import Elements, voxelise


class Body:
    def __init__(self, field: DistanceField, anterior: np.ndarray, element_count: int = 400) -> None:
        self.field = field
        self.anterior = anterior
        self.surface = even_surface(field)
        self.elements = voxelise(field, element_count)
        self.interior = field.interior(2000)
        self._interior_from_nodes = self.elements.grid.interpolation(self.interior)
        self._extension = _extension(self.elements)  # at once, or each job that is sent the body would solve for it

    @cached_property
    def surface_from_nodes(self) -> sparse.csr_matrix:
        """Interpolates the elements' nodes at the surface's vertices."""
        weights = self.elements.grid.interpolation(self.surface.vertices)[:, self.elements.grid_nodes]
        return sparse.diags(1 / np.maximum(weights.sum(axis=1).A1, 1e-9)) @ weights

    def warp(self, displacements: np.ndarray) -> Warp:
        """The elements' displacements carried on through the space around them, less the volume's best rigid fit."""
        grid = self.elements.grid
        everywhere = self._extension @ displacements.astype(np.float32)
        T_preop_deformed = fit_rigid(self.interior + self._interior_from_nodes @ everywhere, self.interior)
        return Warp(grid, (apply(T_preop_deformed, grid.nodes + everywhere) - grid.nodes).astype(np.float32))

    def mean_displacement_mm(self, warp: Warp) -> float:
        """For one of this body's warps: the error that the best rigid transform leaves."""
        return float(np.linalg.norm(self._interior_from_nodes @ warp.displacements, axis=1).mean())


def _extension(elements: Elements) -> np.ndarray:
    """From the elements' nodes to all of the grid's, with the least bending; affine motion stays affine."""
    shape, inside = elements.grid.shape, elements.grid_nodes
    unit_orders = np.eye(3, dtype=int)
    second = [_difference(shape, a + b) for a in unit_orders for b in unit_orders]
    bending = sparse.csr_matrix(sum(d.T @ d for d in second))
    outside = np.setdiff1d(np.arange(bending.shape[0]), inside)
    extension = np.zeros((bending.shape[0], len(inside)), np.float32)
    extension[inside, np.arange(len(inside))] = 1
    extension[outside] = -splu(bending[outside][:, outside].tocsc()).solve(bending[outside][:, inside].toarray())
    return extension


def _difference(shape: tuple[int, ...], orders: np.ndarray) -> sparse.csr_matrix:
    """Of values on a grid, so many times along each axis."""
    x, y, z = (np.diff(np.eye(n), order, axis=0) for n, order in zip(shape, orders, strict=True))
    return sparse.kron(sparse.kron(x, y, "csr"), z, "csr")
