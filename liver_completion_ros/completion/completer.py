"""Completes a partial scan with a patient's trained network."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor

from liver_completion_ros.completion.device import choose_device
from liver_completion_ros.completion.mise import extract_surface
from liver_completion_ros.completion.network import Encoding, OccupancyNetwork, VnOccNet
from liver_completion_ros.completion.settings import NetworkSettings
from liver_completion_ros.geometry.clouds import Completion, condense, distinct, spread_evenly
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.transforms import apply, fit_rigid, invert, own_frame
from liver_completion_ros.patient.bundle import Bundle

THRESHOLD_LOGIT = float(np.log(0.4 / 0.6))  # the paper's occupancy threshold of 0.4
COMPLETED_POINTS = 1000
FINE, COARSE = (32, 2), (8, 2)  # MISE's first cells and its refinements: 128^3 and 32^3
_LEAST_POINTS = 32
_SAME_MM, _FEW_ANSWERS, _FEW_HEADINGS = 10.0, 6, 6
_USUALLY_OFF_MM = 2.0  # a point of a deformed liver, from its best rigid fit
_PER_VOTE = 6.0  # nats, for e times as many frames that lead to the same answer
_QUERIES_AT_ONCE = {"cpu": 4096, "cuda": 262_144}  # on a CPU, what stays in the cache
Weigh = Callable[[np.ndarray], np.ndarray]  # the log evidence for each of some `T_preop_scan`


class Completer:
    def __init__(self, bundle: Bundle, device: str = "auto", architecture: type[OccupancyNetwork] = VnOccNet) -> None:
        self.bundle, self.device = bundle, choose_device(device)
        self.network = architecture(NetworkSettings(**bundle.settings["network"]), bundle.field)
        self.network.load_state_dict({name: torch.tensor(array) for name, array in bundle.weights.items()})
        self.network.to(self.device).eval().requires_grad_(False)
        self._radius_mm = float(np.linalg.norm(bundle.anatomy.liver.vertices - bundle.field.centre, axis=1).max())

    @torch.inference_mode()
    def complete(self, points: np.ndarray, mesh: bool = True, weigh: Weigh | None = None) -> Completion:
        """With `mesh`, of every answer and MISE at 128^3. Without, a few answers and 32^3 are enough for a seed."""
        if len(patch := condense(points, self.network.settings.points)) < _LEAST_POINTS:
            return Completion(np.empty((0, 3)), np.empty((0, 3)))
        T_own_scan = invert(T_scan_own := own_frame(patch))  # so that MISE's grid turns with the scan
        weigh_own = weigh and (lambda poses: weigh(poses @ T_own_scan))
        with self._one_thread():
            encoding = self.encode(apply(T_own_scan, patch), weigh_own, every_answer=mesh)
        with nullcontext() if mesh else self._one_thread():
            surface = self.surface(encoding, FINE if mesh else COARSE)
        some = surface.vertices[:: len(surface.vertices) // (6 * COMPLETED_POINTS) + 1]
        completed = some[spread_evenly(some, COMPLETED_POINTS)]
        whole = surface.transformed(T_scan_own) if mesh else None
        return Completion(apply(T_scan_own, completed), self._preop(completed, encoding), whole)

    @torch.inference_mode()
    def locate(self, points: np.ndarray) -> np.ndarray | None:
        """A rough `T_preop_scan`, without a surface."""
        if len(patch := condense(points, self.network.settings.points)) < _LEAST_POINTS:
            return None
        centred = patch - patch.mean(axis=0)
        with self._one_thread():
            encoding = self.encode(centred, headings=min(self.network.settings.headings, _FEW_HEADINGS))
        return fit_rigid(patch, self._preop(centred, encoding))

    def warm_up(self) -> None:
        self.complete(self.bundle.anatomy.liver.vertices[:1000], mesh=False)

    @torch.inference_mode()
    def encode(
        self, patch: np.ndarray, weigh: Weigh | None = None, headings: int = 0, every_answer: bool = False
    ) -> Encoding:
        """The matcher answers once for each of the patch's frames, and the measured points choose.

        Without `weigh` they do so by their distances from the undeformed liver.
        """
        encoding = self.network.encode(self._sent(patch), headings=headings)
        if encoding.pose is None:
            return encoding
        matches = encoding.matches[-1].cpu().numpy() + self.bundle.field.centre
        apart_mm = np.linalg.norm(matches[:, None, :8] - matches[:, :8], axis=-1).mean(axis=-1)
        votes = np.exp(-apart_mm / _SAME_MM).sum(axis=1)
        order = np.argsort(-votes)
        answers = order[distinct(matches[order, :8], _SAME_MM, len(order) if every_answer else _FEW_ANSWERS)]
        poses = np.array([fit_rigid(patch, matches[index]) for index in answers])
        rigid_fits = (-np.log1p((self.bundle.field(apply(T, patch)) / _USUALLY_OFF_MM) ** 2).sum() for T in poses)
        weights = weigh(poses) if weigh and len(poses) > 1 else np.fromiter(rigid_fits, float)
        return encoding.only(answers[np.argmax(weights + _PER_VOTE * np.log(votes[answers]))])

    @torch.inference_mode()
    def surface(self, encoding: Encoding, grid: tuple[int, int] = FINE) -> Surface:
        """In the frame of the patch that was encoded."""

        def outside(queries: Tensor) -> Tensor:
            batches = queries[None].split(_QUERIES_AT_ONCE[self.device.type], dim=1)
            return THRESHOLD_LOGIT - torch.cat([self.network.decode(batch, encoding).logits[0] for batch in batches])

        if encoding.pose is None:
            return extract_surface(outside, encoding.centroid[0, 0], 1.8 * self._radius_mm, *grid)
        return extract_surface(outside, self.network.liver_centre(encoding)[0], 1.15 * self._radius_mm, *grid)

    def _preop(self, points: np.ndarray, encoding: Encoding) -> np.ndarray:
        with self._one_thread():
            positions = self.network.decode(self._sent(points), encoding).positions
        return positions[0].cpu().numpy() + self.bundle.field.centre

    @contextmanager
    def _one_thread(self) -> Iterator[None]:
        """A small network gains nothing from more, and they would go on spinning on the cores that the fit needs."""
        usual = torch.get_num_threads()
        torch.set_num_threads(1 if self.network.matcher else usual)
        try:
            yield
        finally:
            torch.set_num_threads(usual)

    def _sent(self, points: np.ndarray) -> Tensor:
        return torch.as_tensor(points, dtype=torch.float32, device=self.device)[None]
