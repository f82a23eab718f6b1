"""A GPU against the CPU. These need neither Open3D nor VTK, so they run on a bare server."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from liver_completion_ros.completion.baseline import OccNet
from liver_completion_ros.completion.completer import Completer
from liver_completion_ros.completion.device import choose_device
from liver_completion_ros.completion.network import VnOccNet
from liver_completion_ros.completion.training import Trainer
from liver_completion_ros.geometry.transforms import apply, fit_rigid, mean_distance, random_rigid
from liver_completion_ros.pipeline import Pipeline
from liver_completion_ros.preparation.presets import PRESETS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
SMOKE = PRESETS["smoke"]


def patch(body, count, rng):
    points = body.surface.sample(3 * count, rng, among=body.surface.area_vectors @ body.anterior > 0)[0]
    return rng.permutation(points[np.argsort(np.linalg.norm(points - points[0], axis=1))[:count]])


def trainer(bundle, device, steps, architecture=VnOccNet):
    training = replace(SMOKE.training, steps=steps)
    return Trainer(SMOKE.network, training, bundle.field, 0, torch.device(device), architecture)


def test_a_gpu_is_taken_by_default():
    assert choose_device("auto").type == "cuda"


@pytest.mark.parametrize("seed", range(3))
def test_cuda_completes_as_the_cpu_does(demo_bundle, demo_body, seed):
    scan = patch(demo_body, 300, np.random.default_rng(seed))
    on_cpu, on_cuda = (Completer(demo_bundle, device).complete(scan) for device in ("cpu", "cuda"))
    assert on_cuda.mesh.volume_ml == pytest.approx(on_cpu.mesh.volume_ml, rel=1e-3)
    assert mean_distance(on_cuda.mesh.centroid, on_cpu.mesh.centroid) < 0.05
    np.testing.assert_allclose(*(fit_rigid(c.points, c.preop_points)[:3, :3] for c in (on_cpu, on_cuda)), atol=2e-3)


def test_a_known_pose_is_found_through_cuda(demo_bundle, demo_body):
    rng, inside = np.random.default_rng(0), demo_body.interior
    (points, normals), T = demo_body.surface.sample(12_000, rng), random_rigid(rng)
    found = Pipeline(demo_bundle, device="cuda").register(apply(T, points[normals @ demo_body.anterior > 0.2]))
    assert mean_distance(found.estimate.move(inside), apply(T, inside)) < 1.0


@pytest.mark.parametrize("architecture", [VnOccNet, OccNet])
def test_cuda_learns_as_the_cpu_does(demo_bundle, samples, tmp_path, architecture):
    errors_mm = []
    for device in "cpu", "cuda":
        (each := trainer(demo_bundle, device, 200, architecture)).train(samples, tmp_path / device, lambda step: None)
        errors_mm.append(np.array(each.curves["position_error_mm"]))
    on_cpu, on_cuda = errors_mm
    assert on_cuda[0] == pytest.approx(on_cpu[0], rel=0.02)
    assert on_cuda[-8:].mean() < min(1.3 * on_cpu[-8:].mean(), 0.8 * on_cuda[0])


@pytest.mark.parametrize(("first", "then"), [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
def test_a_stopped_training_goes_on_anywhere(demo_bundle, samples, tmp_path, monkeypatch, first, then):
    def stop(step):
        if step == 10:
            raise KeyboardInterrupt

    monkeypatch.setattr("liver_completion_ros.completion.training._CHECKPOINT_EVERY_S", 0.0)
    with pytest.raises(KeyboardInterrupt):
        trainer(demo_bundle, first, 20).train(samples, tmp_path / "stopped", stop)
    resumed, unbroken, steps = trainer(demo_bundle, then, 20), trainer(demo_bundle, then, 20), []
    resumed.train(samples, tmp_path / "stopped", steps.append)
    unbroken.train(samples, tmp_path / "unbroken", lambda step: None)
    assert steps == list(range(11, 21))
    np.testing.assert_allclose(*(each.curves["position_error_mm"] for each in (resumed, unbroken)), rtol=0.05)


def test_what_was_trained_on_cuda_runs_on_the_cpu(demo_bundle, demo_body, samples, tmp_path):
    (trained := trainer(demo_bundle, "cuda", 50)).train(samples, tmp_path / "checkpoint", lambda step: None)
    bundle = replace(demo_bundle, settings={"network": vars(SMOKE.network)}, weights=trained.weights)
    scan = patch(demo_body, 300, np.random.default_rng(0))
    on_cpu, on_cuda = (Completer(bundle, device).complete(scan).mesh for device in ("cpu", "cuda"))
    assert on_cuda.volume_ml == pytest.approx(on_cpu.volume_ml, rel=1e-2)
