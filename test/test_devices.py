"""The network away from the CPU. torch's `meta` device holds no values, so it fails any read by the host."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from liver_completion_ros.completion.baseline import OccNet
from liver_completion_ros.completion.device import choose_device
from liver_completion_ros.completion.network import VnOccNet
from liver_completion_ros.completion.training import Trainer
from liver_completion_ros.errors import InputError
from liver_completion_ros.preparation.presets import PRESETS
from liver_completion_ros.simulation.views import paper_view


@pytest.fixture(scope="module")
def scan(demo_body):
    return paper_view(demo_body.surface, demo_body.anterior, np.random.default_rng(0)).points


@pytest.mark.parametrize("architecture", [VnOccNet, OccNet])
@pytest.mark.parametrize("preset", ["cpu", "paper"])
def test_training_reads_nothing_back_until_it_saves(demo_body, samples, tmp_path, monkeypatch, architecture, preset):
    adam, saved = torch.optim.Adam, []
    monkeypatch.setattr(
        torch.optim, "Adam", lambda weights, rate, fused: adam(weights, rate)
    )  # `meta` has no fused one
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
