"""VN-OccNet: an equivariant encoder, and a decoder that sees only invariants."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from liver_completion_ros.completion.matcher import Matcher, fast_matrices, local_normals, patch_frames, place
from liver_completion_ros.completion.settings import NetworkSettings
from liver_completion_ros.completion.vector_neurons import VectorEncoder, nearest_neighbours, vector_linear
from liver_completion_ros.geometry.distance_field import DistanceField

SCALE_MM = 100.0  # the network's unit of length: fixed, for a patch's own size must stay visible


@dataclass(frozen=True, eq=False)
class Encoding:
    centroid: Tensor  # (batch, 1, 3) mm
    latent: Tensor  # (batch, 3, channels) for VN-OccNet
    context: Tensor  # (batch, 1, width): what the decoder knows of the patch, whatever the query
    pose: Tensor | None  # the matcher's
    matches: list[Tensor]  # the pre-operative position of each point, after each of the matcher's rounds

    def only(self, index: int) -> "Encoding":
        kept, pose = slice(index, index + 1), self.pose
        matches, pose = [each[kept] for each in self.matches], None if pose is None else pose[kept]
        return Encoding(self.centroid[kept], self.latent[kept], self.context[kept], pose, matches)


class Decoded(NamedTuple):
    logits: Tensor  # (batch, queries): of being inside the liver
    positions: Tensor  # (batch, queries, 3): in the pre-operative liver, mm from the centre of its distance field


class Sizes(NamedTuple):
    """How many numbers describe a whole patch, a query, and a point of the patch."""

    patch: int
    query: int
    point: int


class OccupancyNetwork(nn.Module, ABC):
    """The decoder and the matcher, which VN-OccNet and its baseline share. Each brings its encoder and descriptions."""

    def __init__(self, settings: NetworkSettings, field: DistanceField) -> None:
        super().__init__()
        s, width = settings, settings.decoder_width
        self.settings, sizes = s, self._add_encoder(s)
        self.context = nn.Linear(sizes.patch + s.matcher_width, width)
        self.lift = nn.Linear(sizes.query + (7 if s.matcher_width else 0), width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
            for _ in range(s.decoder_blocks)
        )
        self.out = nn.Sequential(nn.ReLU(), nn.Linear(width, 4))
        self.matcher = Matcher(sizes.point, s.matcher_width, s.corrections) if s.matcher_width else None
        self.known = KnownSurface(field)
        self.log_sharpness = nn.Parameter(torch.tensor(3.5))

    def encode(self, points: Tensor, upright: Tensor | None = None, headings: int = 0) -> Encoding:
        """With a matcher, one patch gives an encoding for each of its frames, and the caller chooses.

        In training, `upright` is the frame of each patch's liver, anterior first. Only the nearest frame is encoded.
        """
        centroid = points.mean(1, keepdim=True)
        points = (points - centroid) / SCALE_MM
        neighbours, read = nearest_neighbours(points, self.settings.neighbours), self.settings.encoded_points
        latent, description = self._describe_patch(points[:, :read], neighbours[:, :read])
        if self.matcher is None:
            return Encoding(centroid, latent, self.context(description)[:, None], None, [])
        frames = patch_frames(points, headings or self.settings.headings)
        if upright is not None:
            nearest = (frames * upright[:, None]).sum((2, 3)).argmax(1)
            frames = frames.take_along_dim(nearest[:, None, None, None], 1)
        normals, axes = local_normals(points, neighbours, frames[..., 0]), frames.flatten(0, 1)
        centroid, points, latent, description = (
            each.repeat_interleave(frames.shape[1], 0) for each in (centroid, points, latent, description)
        )
        features = torch.cat(self._describe_points(points, normals, axes, latent), -1)
        matches, pose, code = self.matcher(points, normals, features, self.known)
        context = self.context(torch.cat([description, code], -1))[:, None]
        return Encoding(centroid, latent, context, pose, [SCALE_MM * positions for positions in matches])

    def decode(self, queries: Tensor, encoding: Encoding) -> Decoded:
        queries = (queries - encoding.centroid) / SCALE_MM
        features = self._describe_queries(queries, encoding.latent)
        if encoding.pose is None:
            out = self._mlp(features, encoding)
            return Decoded(out[..., 0], SCALE_MM * out[..., 1:])
        # The matcher's pose gives each query a first position, and the known surface there a sharp occupancy.
        placed = place(queries, encoding.pose)
        out = self._mlp([*features, placed, self.known(placed)], encoding)
        positions = placed + 0.1 * out[..., 1:]
        logits = out[..., 0] - self.log_sharpness.exp() * self.known.distance(positions.detach())
        return Decoded(logits, SCALE_MM * positions)

    @staticmethod
    def liver_centre(encoding: Encoding) -> Tensor:
        """Where the matcher's pose puts the centre of the pre-operative distance field: (batch, 3) mm."""
        assert encoding.pose is not None
        return (encoding.centroid - SCALE_MM * encoding.pose[:, 3:] @ encoding.pose[:, :3].mT)[:, 0]

    def _mlp(self, features: list[Tensor], encoding: Encoding) -> Tensor:
        with fast_matrices(self.training):
            x = self.lift(torch.cat(features, -1))
            x = x + encoding.context.to(x.dtype)
            for block in self.blocks:
                x = x + block(x)
            return self.out(x).float()

    @abstractmethod
    def _add_encoder(self, s: NetworkSettings) -> Sizes: ...

    @abstractmethod
    def _describe_patch(self, points: Tensor, neighbours: Tensor) -> tuple[Tensor, Tensor]:
        """The latent, and what the decoder reads of it whatever the query."""

    @abstractmethod
    def _describe_queries(self, queries: Tensor, latent: Tensor) -> list[Tensor]: ...

    @abstractmethod
    def _describe_points(self, points: Tensor, normals: Tensor, axes: Tensor, latent: Tensor) -> list[Tensor]: ...


class VnOccNet(OccupancyNetwork):
    """Every description is invariant. Without a matcher this is the published network, with a second output."""

    def _add_encoder(self, s: NetworkSettings) -> Sizes:
        self.encoder = VectorEncoder(s.edge_width, s.encoder_width, s.encoder_blocks, s.latent)
        self.mix = vector_linear(s.latent, s.latent)
        return Sizes(patch=s.latent, query=s.latent + 1, point=s.latent + 7)

    def _describe_patch(self, points: Tensor, neighbours: Tensor) -> tuple[Tensor, Tensor]:
        latent = self.encoder(points, neighbours)
        return latent, (latent * self.mix(latent)).sum(1)

    def _describe_queries(self, queries: Tensor, latent: Tensor) -> list[Tensor]:
        return [queries.square().sum(-1, keepdim=True), queries @ latent]

    def _describe_points(self, points: Tensor, normals: Tensor, axes: Tensor, latent: Tensor) -> list[Tensor]:
        return [points @ latent, 3 * points @ axes, normals @ axes, 3 * points.norm(dim=-1, keepdim=True)]


class KnownSurface(nn.Module):
    """The pre-operative signed distance and its gradient, (batch, n, 4), in the network's units."""

    volume: Tensor
    half_size: Tensor

    def __init__(self, field: DistanceField) -> None:
        super().__init__()
        channels = np.stack([field.values / SCALE_MM, *np.gradient(field.values, field.spacing_mm)])
        # grid_sample reads a volume as (z, y, x). The bundle holds the field already, so it is no part of the weights.
        volume = torch.from_numpy(channels).float().permute(0, 3, 2, 1)[None]
        self.register_buffer("volume", volume.contiguous(memory_format=torch.channels_last_3d), persistent=False)
        half_size = torch.from_numpy(field.far_corner - field.origin).float() / 2 / SCALE_MM
        self.register_buffer("half_size", half_size, persistent=False)

    def forward(self, positions: Tensor) -> Tensor:
        return self._read(self.volume, positions)

    def distance(self, positions: Tensor) -> Tensor:
        return self._read(self.volume[:, :1], positions)[..., 0]

    def _read(self, volume: Tensor, positions: Tensor) -> Tensor:
        grid = (positions / self.half_size)[None, None]
        found = nn.functional.grid_sample(volume, grid, padding_mode="border", align_corners=True)
        return found[0, :, 0].permute(1, 2, 0)
