"""Says where in the pre-operative liver each scanned point came from, and from that how the liver lies."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn


class PointNet(nn.Module):
    """Per-point residual blocks that share their maximum, then three numbers for each point and one code for all."""

    def __init__(self, inputs: int, width: int, blocks: int) -> None:
        super().__init__()
        self.lift = nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width))
        self.local = nn.ModuleList(nn.Linear(width, width) for _ in range(blocks))
        self.shared = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width))
            for _ in range(blocks)
        )
        self.back = nn.ModuleList(nn.Linear(width, width) for _ in range(blocks))
        self.out = nn.Linear(width, 3)
        nn.init.zeros_(self.out.weight)
        nn.init.zeros_(self.out.bias)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        x = self.lift(features)
        for local, shared, back in zip(self.local, self.shared, self.back, strict=True):
            hidden = local(x)
            # `max` is the quicker to differentiate, and `amax` to run.
            code = shared(hidden.max(1).values if self.training else hidden.amax(1))
            x = x + back((hidden + code[:, None]).relu_())
        return self.out(x).float(), code.float()


class Matcher(nn.Module):
    """A first guess from the points' features; then corrections, from how they so lie on the known surface."""

    def __init__(self, inputs: int, width: int, corrections: int) -> None:
        super().__init__()
        self.guess = PointNet(inputs, width, 3)
        self.correct = nn.ModuleList(PointNet(10, width, 2) for _ in range(corrections))

    def forward(
        self, points: Tensor, normals: Tensor, features: Tensor, probe: Callable[[Tensor], Tensor]
    ) -> tuple[list[Tensor], Tensor, Tensor]:
        """Each round's positions, the last round's pose as (batch, 4, 3) for `place`, and its code."""
        with fast_matrices(self.training):
            positions, code = self.guess(features)
        rounds = [positions]
        for correct in self.correct:
            pose = fit_pose(points, positions)
            placed = place(points, pose)
            distance, gradient = probe(placed).split([1, 3], -1)
            features = torch.cat([2 * placed, (15 * distance).tanh() * 2, gradient, normals @ pose[:, :3]], -1)
            with fast_matrices(self.training):
                step, code = correct(features)
            positions = placed + 0.3 * step
            rounds.append(positions)
        return rounds, fit_pose(points, positions), code


def fast_matrices(training: bool) -> torch.autocast:
    """bfloat16 while training on a processor that has it, where it is several times faster."""
    return torch.autocast("cpu", enabled=training and _has_bfloat16())


@cache
def _has_bfloat16() -> bool:
    """torch has no public way to ask."""
    return "avx512_bf16" in Path("/proc/cpuinfo").read_text()


@torch.no_grad()
def patch_frames(points: Tensor, headings: int) -> Tensor:
    """Right-handed frames that turn with centred points: (batch, 2 * headings, 3, 3), whose first axis is up.

    The signs of principal axes are arbitrary, and a round patch has no long one. So either side may be up, in each
    of an even number of headings, and flipping an axis only reorders the frames.
    """
    up, side, along = torch.linalg.eigh(points.mT @ points).eigenvectors[:, None].unbind(-1)
    turns = torch.arange(2 * headings, device=points.device)[:, None]
    along = along * (2 * torch.pi / headings * turns).cos() + side * (2 * torch.pi / headings * turns).sin()
    up = up * torch.where(turns < headings, 1.0, -1.0)
    return torch.stack([up, along, torch.linalg.cross(up, along)], -1)


@torch.no_grad()
def local_normals(points: Tensor, neighbours: Tensor, up: Tensor) -> Tensor:
    """The least eigenvector of the neighbours' scatter S: inverse iteration, with adj S for its inverse.

    `up` is (batch, frames, 3), and the result (batch * frames, n, 3).
    """
    around = neighbours - neighbours.mean(2, keepdim=True)
    scatter = around.mT @ around
    adjugate = torch.linalg.cross(scatter.roll(-1, -2), scatter.roll(-2, -2))
    normals = up[:, None] + points[:, :, None]
    for _ in range(2):
        normals = nn.functional.normalize(normals @ adjugate, dim=-1, eps=1e-20)
    return normals.transpose(1, 2).flatten(0, 1)


@torch.no_grad()
def fit_pose(points: Tensor, positions: Tensor) -> Tensor:
    """Kabsch, for centred points. The rotation acts on row vectors; the last row is the shift."""
    u, _, vt = torch.linalg.svd(points.mT @ positions)
    u = torch.cat([u[..., :2], u[..., 2:] * torch.linalg.det(u @ vt)[:, None, None]], -1)
    return torch.cat([u @ vt, positions.mean(1, keepdim=True)], 1)


def place(points: Tensor, pose: Tensor) -> Tensor:
    return points @ pose[:, :3] + pose[:, 3:]
