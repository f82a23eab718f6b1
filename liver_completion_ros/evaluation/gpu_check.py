"""`python -m liver_completion_ros.evaluation.gpu_check`: is this GPU right, how fast is it, and does it learn?

It needs only torch, numba, scipy, scikit-image and safetensors. Exit status: 0 the device agrees with the CPU,
1 it does not, 2 bad input.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch

from liver_completion_ros.completion.completer import COARSE, FINE, Completer
from liver_completion_ros.completion.device import choose_device
from liver_completion_ros.completion.settings import DESIGNS, Design
from liver_completion_ros.completion.training import Trainer
from liver_completion_ros.errors import InputError
from liver_completion_ros.files import written_whole
from liver_completion_ros.geometry.transforms import apply, fit_rigid, mean_distance
from liver_completion_ros.patient.bundle import Bundle, demo_bundle_path, load_bundle
from liver_completion_ros.registration.prior import Prior
from liver_completion_ros.simulation.sampling import VIEWS, Viewer, training_samples

Row = dict[str, Any]
Samples = dict[str, np.ndarray]
PRESETS = "cpu", "paper"
_SCANS, _WARPS = 3, 256


def saved_samples(bundle: Bundle, folder: Path, views: int) -> Samples:
    """Views of the bundle's liver and draws of its modes, made once. A network reads a view's first points."""
    if not (path := folder / f"samples-{bundle.id}-{views}.safetensors").exists():
        prior, rng = Prior.from_arrays(bundle.prior), np.random.default_rng(0)
        liver, modes = (prior.surface, bundle.field, bundle.anatomy.anterior), prior.modes[..., 3:]
        seen = Viewer(*liver, rng).views(VIEWS, views, max(DESIGNS[name].network.points for name in PRESETS))
        warps = np.moveaxis(modes @ rng.normal(size=(modes.shape[-1], _WARPS)), -1, 0)
        with written_whole(path) as file:
            file.write(safetensors.numpy.save(training_samples(*liver, seen, prior.grid, warps)))
    return safetensors.numpy.load_file(path)


def compare(bundle: Bundle, samples: Samples, device: torch.device) -> Iterator[Row]:
    def row(name: str, difference: float, most: float) -> Row:
        return {"check": name, "difference": float(difference), "most": most, "agrees": bool(difference <= most)}

    completers, probes = [Completer(bundle, each) for each in ("cpu", device.type)], bundle.field.interior(50)
    for number, scan in enumerate(samples["views"][:_SCANS].astype(float), 1):
        both = [each.complete(scan) for each in completers]
        placed = [apply(fit_rigid(each.preop_points, each.points), probes) for each in both]
        volumes_ml = [each.mesh.volume_ml if each.mesh else np.nan for each in both]
        yield row(f"pose {number}, mm", mean_distance(*placed), 0.3)
        yield row(f"mesh {number}, share of its volume", abs(volumes_ml[1] / volumes_ml[0] - 1), 2e-3)
    for name in PRESETS:  # The CPU may train in bfloat16.
        brief = DESIGNS[name]._replace(training=replace(DESIGNS[name].training, steps=2, batch=1, queries=256))
        on_cpu, there = (_train(brief, bundle, samples, each, np.inf)[0] for each in (torch.device("cpu"), device))
        yield row(f"`{name}` preset's first losses, relative", np.abs(there / on_cpu - 1).max(), 0.03)


def time_stages(bundle: Bundle, samples: Samples, device: torch.device) -> Iterator[Row]:
    for name in dict.fromkeys(["cpu", device.type]):
        completer, scan = Completer(bundle, name), samples["views"][0].astype(float)
        encoding = completer.encode(patch := scan[: completer.network.settings.points])
        stages: dict[str, Callable[[], object]] = {  # Each ends by reading its result back, so it has finished.
            "encoding": partial(completer.encode, patch),
            "surface for a search": partial(completer.surface, encoding, COARSE),
            "mesh": partial(completer.surface, encoding, FINE),
            "whole completion": partial(completer.complete, scan),
        }
        yield from ({"stage": stage, "device": name, "ms": _median_ms(run)} for stage, run in stages.items())


def train(bundle: Bundle, samples: Samples, device: torch.device, until_s: float) -> Iterator[Row]:
    """Each preset to its end, or for its share of the time that is left."""
    for number, name in enumerate(PRESETS):
        seconds = (until_s - time.monotonic()) / (len(PRESETS) - number)
        losses, step_ms = _train(DESIGNS[name], bundle, samples, device, seconds)
        tenth = max(len(losses) // 10, 1)
        figures = {"first_loss": float(losses[:tenth].mean()), "last_loss": float(losses[-tenth:].mean())}
        yield {"preset": name, "steps": len(losses), "of": DESIGNS[name].training.steps, "step_ms": step_ms} | figures


def _train(
    design: Design, bundle: Bundle, samples: Samples, device: torch.device, seconds: float
) -> tuple[np.ndarray, float]:
    """Each step's loss on the occupancy, and a step's mean time."""
    started_s, trainer = time.monotonic(), Trainer(*design, bundle.field, 0, device)

    def stop_in_time(step: int) -> None:
        if (time.monotonic() - started_s) * (1 + 1 / step) > seconds:
            raise TimeoutError

    own = samples | {"views": samples["views"][:, : design.network.points]}
    with tempfile.TemporaryDirectory() as folder, suppress(TimeoutError):
        trainer.train(own, Path(folder, "checkpoint"), stop_in_time)
    losses = trainer.occupancy_losses
    return losses, 1e3 * (time.monotonic() - started_s) / len(losses)


def _median_ms(run: Callable[[], object]) -> float:
    times_s = [time.perf_counter()]
    for _ in range(5):
        run()
        times_s.append(time.perf_counter())
    return 1e3 * float(np.median(np.diff(times_s)))


def main(arguments: list[str] | None = None) -> int:
    started_s, parser = time.monotonic(), argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", nargs="?", default=demo_bundle_path(), help="the synthetic liver's by default")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"], help="`cpu` only tries this command")
    parser.add_argument("--seconds", type=float, default=420.0, help="for all of it; training takes what is left")
    parser.add_argument("--views", type=int, default=4096, help="to train on")
    parser.add_argument("--out", type=Path, default=Path("out/gpu_check"), help="where the samples are kept")
    given = parser.parse_args(arguments)
    if given.views < _SCANS:
        parser.error(f"--views: at least {_SCANS} are needed")
    try:
        device, bundle = choose_device(given.device), load_bundle(given.bundle)
        samples = saved_samples(bundle, given.out, given.views)
    except InputError as error:
        parser.error(str(error))
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
    print(json.dumps({"device": name, "torch": torch.__version__, "bundle": bundle.id}))
    agrees, job = True, (bundle, samples, device)
    for rows in compare(*job), time_stages(*job), train(*job, started_s + given.seconds):
        for row in rows:
            agrees &= row.get("agrees", True)
            print(json.dumps(row), flush=True)
    return int(not agrees)


if __name__ == "__main__":
    sys.exit(main())
