"""The network away from the CPU. torch's `meta` device holds no values, so it fails any read by the host."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from liver_completion_ros.completion.baseline import OccNet
from liver_completion_ros.completion.completer import Completer
from liver_completion_ros.completion.device import choose_device
from liver_completion_ros.completion.network import VnOccNet
from liver_completion_ros.completion.training import Trainer
from liver_completion_ros.errors import InputError
from liver_completion_ros.geometry.transforms import fit_rigid, mean_distance
from liver_completion_ros.preparation.presets import PRESETS
from liver_completion_ros.preparation.stages import simulate_samples
from liver_completion_ros.simulation.views import paper_view

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
SMOKE = PRESETS["smoke"]


@pytest.fixture(scope="module")
def samples(demo_body):
    made = simulate_samples(range(2), demo_body, replace(SMOKE, views_each=1), 0)
    return {name: np.stack([each[name] for each in made]) for name in made[0]}


@pytest.fixture(scope="module")
def scan(demo_body):
    return paper_view(demo_body.surface, demo_body.anterior, np.random.default_rng(0)).points


@pytest.mark.parametrize("architecture", [VnOccNet, OccNet])
@pytest.mark.parametrize("preset", ["cpu", "paper"])
def test_training_reads_nothing_back_until_it_saves(demo_body, samples, tmp_path, monkeypatch, architecture, preset):
    adam, saved = torch.optim.Adam, []
    monkeypatch.setattr(torch.optim, "Adam", lambda weights, fused: adam(weights))  # `meta` has no fused one
    monkeypatch.setattr(Trainer, "_save", lambda trainer, path, steps: saved.append(steps))
    network, training = PRESETS[preset].network, replace(PRESETS[preset].training, steps=1)
    trainer = Trainer(network, training, demo_body.field, 0, torch.device("meta"), architecture, "SO3")
    trainer.train(samples, tmp_path / "checkpoint", lambda step: None)
    assert saved == [1] and all(weight.grad.is_meta for weight in trainer.network.encoder.parameters())


def test_completing_makes_no_tensor_on_the_default_device(pipeline, scan):
    expected = pipeline.completer.complete(scan, mesh=False)
    with torch.device("meta"):  # Such a tensor would now be on another device than the network's.
        found = pipeline.completer.complete(scan, mesh=False)
    np.testing.assert_array_equal(found.points, expected.points)


@pytest.mark.skipif(torch.cuda.is_available(), reason="this torch can run on its GPU")
def test_a_gpu_that_torch_cannot_run_on_is_not_chosen(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert choose_device("auto").type == "cpu"
    with pytest.raises(InputError, match="cannot run on this GPU"):
        choose_device("cuda")


@needs_cuda
def test_cuda_completes_as_the_cpu_does(demo_bundle, scan):
    on_cpu, on_cuda = (Completer(demo_bundle, device).complete(scan) for device in ("cpu", "cuda"))
    assert on_cuda.mesh.volume_ml == pytest.approx(on_cpu.mesh.volume_ml, rel=1e-3)
    assert mean_distance(on_cuda.mesh.centroid, on_cpu.mesh.centroid) < 0.05
    np.testing.assert_allclose(*(fit_rigid(c.points, c.preop_points)[:3, :3] for c in (on_cpu, on_cuda)), atol=2e-3)


@needs_cuda
def test_what_was_trained_on_cuda_runs_on_the_cpu(demo_bundle, samples, scan, tmp_path):
    trainer = Trainer(SMOKE.network, replace(SMOKE.training, steps=50), demo_bundle.field, 0, torch.device("cuda"))
    trainer.train(samples, tmp_path / "checkpoint", lambda step: None)
    bundle = replace(demo_bundle, settings={"network": vars(SMOKE.network)}, weights=trainer.weights)
    on_cpu, on_cuda = (Completer(bundle, device).complete(scan).mesh for device in ("cpu", "cuda"))
    assert on_cuda.volume_ml == pytest.approx(on_cpu.volume_ml, rel=1e-2)
