"""Completes a partial scan with a patient's trained network."""

import numpy as np
import torch
from torch import Tensor

from liver_completion_ros.completion.device import choose_device
from liver_completion_ros.completion.mise import extract_surface
from liver_completion_ros.completion.network import Encoding, OccupancyNetwork, VnOccNet
from liver_completion_ros.completion.settings import NetworkSettings
from liver_completion_ros.geometry.clouds import Completion, condense, spread_evenly
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.transforms import apply, fit_rigid, invert, own_frame
from liver_completion_ros.patient.bundle import Bundle

THRESHOLD_LOGIT = float(np.log(0.4 / 0.6))  # the paper's occupancy threshold of 0.4
COMPLETED_POINTS = 1000
FINE, COARSE = (32, 2), (16, 1)  # MISE's first cells and its refinements: 128^3 and 32^3
_LEAST_POINTS = 32
_QUERIES_AT_ONCE = {"cpu": 4096, "cuda": 262_144}  # on a CPU, what stays in the cache


class Completer:
    def __init__(self, bundle: Bundle, device: str = "auto", architecture: type[OccupancyNetwork] = VnOccNet) -> None:
        self.bundle, self.device = bundle, choose_device(device)
        self.network = architecture(NetworkSettings(**bundle.settings["network"]), bundle.field)
        self.network.load_state_dict({name: torch.tensor(array) for name, array in bundle.weights.items()})
        self.network.to(self.device).eval().requires_grad_(False)
        self._radius_mm = float(np.linalg.norm(bundle.anatomy.liver.vertices - bundle.field.centre, axis=1).max())

    @torch.inference_mode()
    def complete(self, points: np.ndarray, mesh: bool = True) -> Completion:
        """With `mesh`, from MISE at 128^3. Without, the points come from 32^3, which is enough for a seed."""
        if len(patch := condense(points, self.network.settings.points)) < _LEAST_POINTS:
            return Completion(np.empty((0, 3)), np.empty((0, 3)))
        T_scan_own = own_frame(patch)  # so that MISE's grid turns with the scan, as the network does
        encoding = self.encode(apply(invert(T_scan_own), patch))
        surface = self.surface(encoding, FINE if mesh else COARSE)
        some = surface.vertices[:: len(surface.vertices) // (6 * COMPLETED_POINTS) + 1]
        completed = some[spread_evenly(some, COMPLETED_POINTS)]
        whole = surface.transformed(T_scan_own) if mesh else None
        return Completion(apply(T_scan_own, completed), self._preop(completed, encoding), whole)

    @torch.inference_mode()
    def locate(self, points: np.ndarray) -> np.ndarray | None:
        """The network's `T_preop_scan`, without a surface."""
        if len(patch := condense(points, self.network.settings.points)) < _LEAST_POINTS:
            return None
        centred = patch - patch.mean(axis=0)
        return fit_rigid(patch, self._preop(centred, self.encode(centred)))

    def warm_up(self) -> None:
        self.complete(self.bundle.anatomy.liver.vertices[:1000], mesh=False)

    def encode(self, patch: np.ndarray) -> Encoding:
        return self.network.encode(self._sent(patch))

    def surface(self, encoding: Encoding, grid: tuple[int, int] = FINE) -> Surface:
        """In the frame of the patch that was encoded."""

        def outside(queries: Tensor) -> Tensor:
            batches = queries[None].split(_QUERIES_AT_ONCE[self.device.type], dim=1)
            return THRESHOLD_LOGIT - torch.cat([self.network.decode(batch, encoding).logits[0] for batch in batches])

        if encoding.pose is None:
            return extract_surface(outside, encoding.centroid[0, 0], 1.8 * self._radius_mm, *grid)
        return extract_surface(outside, self.network.liver_centre(encoding)[0], 1.15 * self._radius_mm, *grid)

    def _preop(self, points: np.ndarray, encoding: Encoding) -> np.ndarray:
        return self.network.decode(self._sent(points), encoding).positions[0].cpu().numpy() + self.bundle.field.centre

    def _sent(self, points: np.ndarray) -> Tensor:
        return torch.as_tensor(points, dtype=torch.float32, device=self.device)[None]
