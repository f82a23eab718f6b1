"""Multiresolution isosurface extraction (Mescheder et al., 2019): a fine grid, evaluated only along the surface.

The grids stay on the network's device. The host learns how many nodes each round wants, and gets the last grid.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from liver_completion_ros.geometry.isosurface import isosurface
from liver_completion_ros.geometry.surface import Surface


def extract_surface(
    function: Callable[[Tensor], Tensor], centre: Tensor, half_side: float, cells: int = 32, refinements: int = 2
) -> Surface:
    """The surface around the places in a cube where `function` of (n, 3) points is negative."""
    origin, spacing = centre - half_side, 2 * half_side / cells
    steps = torch.arange(cells + 1, device=centre.device)
    values = function(origin + spacing * torch.cartesian_prod(steps, steps, steps)).reshape([cells + 1] * 3)
    known = torch.ones_like(values, dtype=torch.bool)
    for _ in range(refinements):
        values, spacing, coarse_known = _halve(values), spacing / 2, known
        known = torch.zeros_like(values, dtype=torch.bool)
        known[::2, ::2, ::2] = coarse_known
        # The surface may lead on into cells that the interpolated grid took for empty or full: follow it there.
        while len(nodes := (_corners(_crossed(values)) & ~known).nonzero()):
            values[nodes.unbind(1)] = function(origin + spacing * nodes)
            known[nodes.unbind(1)] = True
    return isosurface(values.cpu().numpy(), origin.cpu().numpy(), spacing)


def _crossed(values: Tensor) -> Tensor:
    """The cells whose corners differ in sign."""
    inside = values < 0
    return _any_of_eight(inside) & _any_of_eight(~inside)


def _corners(cells: Tensor) -> Tensor:
    return _any_of_eight(nn.functional.pad(cells, [1] * 6))


def _any_of_eight(marks: Tensor) -> Tensor:
    marks = marks[1:] | marks[:-1]
    marks = marks[:, 1:] | marks[:, :-1]
    return marks[:, :, 1:] | marks[:, :, :-1]


def _halve(values: Tensor) -> Tensor:
    """Linear interpolation to half the spacing, which keeps the sign of every cell that the surface misses."""
    fine = values.new_empty([2 * n - 1 for n in values.shape])
    fine[::2, ::2, ::2] = values
    fine[::2, ::2, 1::2] = (values[:, :, 1:] + values[:, :, :-1]) / 2
    fine[::2, 1::2] = (fine[::2, 2::2] + fine[::2, :-1:2]) / 2
    fine[1::2] = (fine[2::2] + fine[:-1:2]) / 2
    return fine
