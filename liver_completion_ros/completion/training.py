"""Trains the network on saved samples: seeded, and able to go on from a checkpoint."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor, nn

from liver_completion_ros.completion.augmentation import augmented, displacements
from liver_completion_ros.completion.device import sent_to
from liver_completion_ros.completion.network import SCALE_MM, OccupancyNetwork, VnOccNet
from liver_completion_ros.completion.optimiser import Muon
from liver_completion_ros.completion.settings import NetworkSettings, TrainingSettings
from liver_completion_ros.files import written_whole
from liver_completion_ros.geometry.distance_field import DistanceField
from liver_completion_ros.geometry.transforms import random_rotations

_CHECKPOINT_EVERY_S = 20.0
_CURVE_POINTS = 40
_TILT_RAD = 0.15


class Trainer:
    """Samples are the arrays of `simulation.sampling.training_samples`.

    `rotations` is what each sample is turned by: "I", "Z" or "SO3". VN-OccNet has no need of any.
    """

    def __init__(
        self,
        network: NetworkSettings,
        settings: TrainingSettings,
        field: DistanceField,
        seed: int,
        device: torch.device,
        architecture: type[OccupancyNetwork] = VnOccNet,
        rotations: str = "I",
    ) -> None:
        self._settings, self._seed, self._device, self._rotations = settings, seed, device, rotations
        self._sent = partial(sent_to, device)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.network = architecture(network, field).to(device)
        weights = list(self.network.parameters())
        wide = [bool(settings.muon_rate) and weight.ndim == 2 and min(weight.shape) >= 32 for weight in weights]
        narrow = [weight for weight, is_wide in zip(weights, wide, strict=True) if not is_wide]
        self._optimisers: list[torch.optim.Optimizer] = [torch.optim.Adam(narrow, settings.learning_rate, fused=True)]
        if any(wide):
            matrices = [weight for weight, is_wide in zip(weights, wide, strict=True) if is_wide]
            self._optimisers.append(Muon(matrices, settings.muon_rate))
        # For each step: both training figures, and the validation's or NaN.
        self._log = torch.full((settings.steps, 3), torch.nan, device=device)
        self._steps_done = 0  # The log cannot tell: a loss that has diverged is NaN too.

    def train(self, samples: dict[str, np.ndarray], checkpoint: Path, report: Callable[[int], None]) -> None:
        """Goes on from `checkpoint` if it exists, with the same result as an unbroken run. `report` gets each step.

        The first few views and deformations are kept from the network, for the curve that shows whether it overfits.
        """
        data = {name: self._sent(array) for name, array in samples.items()}
        data["warps"], held_out = data["warps"].permute(0, 4, 3, 2, 1), dict(data)  # as grid_sample reads a volume
        for name in "views", "warps":
            watched = max(len(data[name]) // 32, 1)
            held_out[name], data[name] = data[name][:watched], data[name][watched:]
        steps = self._settings.steps
        first, saved_at = self._load(checkpoint) if checkpoint.exists() else 0, time.monotonic()
        for step in range(first, steps):
            self._learn(data, step)
            if (steps - 1 - step) % max(steps // _CURVE_POINTS, 1) == 0:
                with torch.no_grad():
                    self._log[step, 2] = self._losses(held_out, np.random.default_rng(0), 2 * self._settings.batch)[1]
            if time.monotonic() - saved_at > _CHECKPOINT_EVERY_S or step == steps - 1:
                self._save(checkpoint, step + 1)
                saved_at = time.monotonic()
            self._steps_done = step + 1
            report(step + 1)

    @property
    def weights(self) -> dict[str, np.ndarray]:
        return {name: weight.cpu().numpy() for name, weight in self.network.state_dict().items()}

    @property
    def occupancy_losses(self) -> np.ndarray:
        """Of each step so far."""
        return self._log[: self._steps_done, 0].cpu().numpy()

    @property
    def curves(self) -> dict[str, list[float]]:
        log = self._log.cpu().numpy().astype(float)
        ends = np.flatnonzero(np.isfinite(log[:, 2])) + 1
        means = np.array([part.mean(axis=0) for part in np.split(log[:, :2], ends[:-1])])
        return {
            "step": ends.tolist(),
            "occupancy_loss": means[:, 0].tolist(),
            "position_error_mm": means[:, 1].tolist(),
            "validation_position_error_mm": log[ends - 1, 2].tolist(),
        }

    def _learn(self, data: dict[str, Tensor], step: int) -> None:
        settings = self._settings
        rng = np.random.default_rng([self._seed, step])
        occupancy, position_mm, matching_mm = self._losses(data, rng, settings.batch)
        self.network.zero_grad()
        (occupancy + settings.position_weight * (position_mm + matching_mm)).backward()
        pace = 1.0
        if settings.anneal:
            nn.utils.clip_grad_norm_(self.network.parameters(), 1.0)
            pace = min((step + 1) / 50, 1.0, (1 - step / settings.steps) / 0.7)
        for optimiser in self._optimisers:
            optimiser.param_groups[0]["lr"] = pace * optimiser.defaults["lr"]
            optimiser.step()
        self._log[step, :2] = torch.stack([occupancy, position_mm]).detach()

    def _losses(self, data: dict[str, Tensor], rng: np.random.Generator, batch: int) -> tuple[Tensor, Tensor, Tensor]:
        """The occupancy's cross-entropy, the queries' position error, and the sum of the matcher's errors."""

        def drawn(size: int, *shape: int) -> Tensor:
            return self._sent(rng.integers(size, size=shape))

        seen = data["views"][drawn(len(data["views"]), batch)]
        preop = data["queries"][drawn(len(data["queries"]), batch, self._settings.queries)]
        at_rest, pairs = torch.cat([seen, preop], 1), drawn(len(data["warps"]), 2, batch)
        moves = displacements(at_rest, data["warps"][pairs[0]], data["corners"])
        if self._settings.augment:
            others = displacements(at_rest, data["warps"][pairs[1]], data["corners"])
            moves = augmented(at_rest, moves, others, seen, data["upright"][:, 2], rng)
        turns = self._sent(random_rotations(self._rotations, batch, rng))
        points, queries = ((at_rest + moves) @ turns).split([seen.shape[1], preop.shape[1]], 1)
        # So that a patch is also learnt in the frames next to its nearest.
        upright = Rotation.from_rotvec(rng.normal(0, _TILT_RAD, (batch, 3))).as_matrix()
        encoding = self.network.encode(points, turns.mT @ self._sent(upright) @ data["upright"].roll(1, 1))
        logits, positions = self.network.decode(queries, encoding)
        inside = self.network.known.distance(preop / SCALE_MM) < 0
        occupancy = nn.functional.binary_cross_entropy_with_logits(logits, inside.float())
        matching = sum(((match - seen).norm(dim=-1).mean() for match in encoding.matches), logits.new_zeros(()))
        return occupancy, (positions - preop).norm(dim=-1).mean(), matching

    def _save(self, checkpoint: Path, steps_done: int) -> None:
        tensors = {"steps_done": torch.tensor(steps_done), "log": self._log}
        tensors |= {f"network/{name}": weight for name, weight in self.network.state_dict().items()}
        for number, optimiser in enumerate(self._optimisers):
            for index, state in optimiser.state_dict()["state"].items():
                tensors |= {f"optimiser/{number}/{index}/{name}": value for name, value in state.items()}
        with written_whole(checkpoint) as file:
            file.write(safetensors.torch.save(tensors))

    def _load(self, checkpoint: Path) -> int:
        tensors = safetensors.torch.load(checkpoint.read_bytes())
        self.network.load_state_dict({name: tensors[f"network/{name}"] for name in self.network.state_dict()})
        states = [optimiser.state_dict() for optimiser in self._optimisers]
        for key in (key for key in tensors if key.startswith("optimiser/")):
            _, number, index, name = key.split("/")
            states[int(number)]["state"].setdefault(int(index), {})[name] = tensors[key]
        for optimiser, state in zip(self._optimisers, states, strict=True):
            optimiser.load_state_dict(state)
        self._log = tensors["log"].to(self._device)
        return int(tensors["steps_done"])
