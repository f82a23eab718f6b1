"""OccNet (Mescheder et al., 2019), the paper's baseline. It reads coordinates, so it must learn every rotation."""

import torch
from torch import Tensor, nn

from liver_completion_ros.completion.matcher import fast_matrices
from liver_completion_ros.completion.network import OccupancyNetwork, Sizes
from liver_completion_ros.completion.settings import NetworkSettings


class OccNet(OccupancyNetwork):
    """It has three scalars wherever VN-OccNet has a vector, so no layer holds less."""

    def _add_encoder(self, s: NetworkSettings) -> Sizes:
        self.encoder = ScalarEncoder(3 * s.encoder_width, s.encoder_blocks, 3 * s.latent)
        return Sizes(patch=3 * s.latent, query=3, point=3 * s.latent + 7)

    def _describe_patch(self, points: Tensor, neighbours: Tensor) -> tuple[Tensor, Tensor]:
        with fast_matrices(self.training):
            latent = self.encoder(3 * points).float()
        return latent, latent

    def _describe_queries(self, queries: Tensor, latent: Tensor) -> list[Tensor]:
        return [queries]

    def _describe_points(self, points: Tensor, normals: Tensor, axes: Tensor, latent: Tensor) -> list[Tensor]:
        shared = latent[:, None].expand(-1, points.shape[1], -1)
        return [shared, 3 * points, normals, 3 * points.norm(dim=-1, keepdim=True)]


class ScalarEncoder(nn.Module):
    """A residual PointNet with max pooling, from (batch, n, 3) to (batch, latent)."""

    def __init__(self, width: int, blocks: int, latent: int) -> None:
        super().__init__()
        self.lift = nn.Linear(3, 2 * width)
        self.paths = nn.ModuleList(
            nn.Sequential(nn.ReLU(), nn.Linear(2 * width, width), nn.ReLU(), nn.Linear(width, width))
            for _ in range(blocks)
        )
        self.shortcuts = nn.ModuleList(nn.Linear(2 * width, width, bias=False) for _ in range(blocks))
        self.head = nn.Sequential(nn.ReLU(), nn.Linear(width, latent))

    def forward(self, points: Tensor) -> Tensor:
        x = self.lift(points)
        for number, (path, shortcut) in enumerate(zip(self.paths, self.shortcuts, strict=True)):
            if number:
                x = torch.cat([x, x.max(1, keepdim=True).values.expand_as(x)], -1)
            x = shortcut(x) + path(x)
        return self.head(x.max(1).values)
