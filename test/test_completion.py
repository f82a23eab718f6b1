from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial import KDTree

from liver_completion_ros.completion.augmentation import augmented
from liver_completion_ros.completion.device import choose_device
from liver_completion_ros.completion.matcher import patch_frames
from liver_completion_ros.completion.mise import extract_surface
from liver_completion_ros.completion.network import SCALE_MM, VnOccNet
from liver_completion_ros.completion.optimiser import Muon
from liver_completion_ros.completion.training import Trainer
from liver_completion_ros.errors import InputError
from liver_completion_ros.geometry.clouds import Completion, condense
from liver_completion_ros.geometry.isosurface import isosurface
from liver_completion_ros.geometry.raycasting import Scene
from liver_completion_ros.geometry.solids import contains
from liver_completion_ros.geometry.transforms import apply, fit_rigid, mean_distance, random_rigid, unit
from liver_completion_ros.preparation.presets import PRESETS
from liver_completion_ros.registration.registrar import Registrar
from liver_completion_ros.simulation.cases import patch_case
from liver_completion_ros.simulation.deformations import PAPER_LOADS, deform
from liver_completion_ros.simulation.motions import press


@pytest.fixture(scope="module")
def cases(demo_body):
    rng = np.random.default_rng(0)
    moves = [deform(demo_body, PAPER_LOADS, 0, "test", i, 2.0).move for i in range(4)]
    liver = demo_body.surface, demo_body.anterior
    return [patch_case(*liver, move, False, rng).transformed(random_rigid(rng)) for move in moves]


def outputs(network, points, queries):
    """With a matcher, of the answer that lies nearest to the known surface."""
    with torch.no_grad():
        encoding = network.encode(torch.tensor(points).float()[None])
        if encoding.matches:
            encoding = encoding.only(network.known.distance(encoding.matches[-1] / SCALE_MM).abs().mean(1).argmin())
        decoded = network.decode(torch.tensor(queries).float()[None], encoding)
        return encoding.latent[0].numpy(), *(x[0].numpy() for x in decoded)


@pytest.mark.parametrize("which", ["published", "trained"])
def test_rotating_the_input_rotates_the_output(pipeline, demo_bundle, cases, which):
    torch.manual_seed(0)
    published = which == "published"
    network = VnOccNet(PRESETS["paper"].network, demo_bundle.field) if published else pipeline.completer.network
    network, rng = network.eval(), np.random.default_rng(0)
    points = condense(cases[0].points, 64)
    queries, T = points.mean(axis=0) + rng.normal(0, 60, (200, 3)), random_rigid(rng)

    latent, logits, positions = outputs(network, points, queries)
    turned_latent, turned_logits, turned_positions = outputs(network, apply(T, points), apply(T, queries))
    mirrored_latent = outputs(network, -points, -queries)[0]

    size = np.abs(latent).max()
    np.testing.assert_allclose(turned_latent, T[:3, :3] @ latent, atol=1e-3 * size)
    np.testing.assert_allclose(turned_logits, logits, atol=0.01 * logits.std())
    np.testing.assert_allclose(turned_positions, positions, atol=0.1)
    assert logits.std() > 1e-3
    assert np.abs(mirrored_latent + latent).max() > 0.01 * size  # it tells left from right


def test_the_paper_preset_has_the_published_size_and_schedule(demo_bundle):
    preset = PRESETS["paper"]
    weights = sum(weight.numel() for weight in VnOccNet(preset.network, demo_bundle.field).parameters())
    assert weights == pytest.approx(6.3e6, rel=0.05)
    assert preset.training.steps * preset.training.batch / preset.deformations == pytest.approx(604, abs=0.5)


def test_mise_gives_the_dense_grids_mesh_from_few_queries():
    asked = []

    def ring_with_a_spike(p):  # the spike is thinner than a cell of the first grid
        asked.append(len(p))
        ring = p[:, :2].norm(dim=1).sub(50).hypot(p[:, 2]) - 20
        spike = torch.maximum((p[:, 0] - 53).hypot(p[:, 1] - 3) - 1.6, p[:, 2].abs() - 70)
        return torch.minimum(ring, spike)

    sparse = extract_surface(ring_with_a_spike, torch.zeros(3), 100.0)
    assert sum(asked) < 0.08 * 129**3
    nodes = np.indices((129,) * 3).reshape(3, -1).T * (200 / 128) - 100
    dense = isosurface(
        ring_with_a_spike(torch.tensor(nodes).float()).numpy().reshape((129,) * 3), np.full(3, -100.0), 200 / 128
    )

    assert len(sparse.faces) == len(dense.faces) and sparse.vertices[:, 2].max() > 69
    assert KDTree(dense.vertices).query(sparse.vertices)[0].max() < 1e-3
    assert sparse.volume_ml == pytest.approx(2 * np.pi**2 * 50 * 20**2 / 1000, rel=0.01)


def test_mise_closes_a_solid_at_the_border_and_finds_nothing_in_empty_space():
    half = extract_surface(lambda p: p[:, 0] - 0.1, torch.zeros(3), 50.0, refinements=1)
    assert np.abs(half.area_vectors.sum(axis=0)).max() < 1e-6 and half.volume_ml == pytest.approx(500, rel=0.05)
    assert len(extract_surface(lambda p: torch.ones(len(p)), torch.zeros(3), 50.0, refinements=1).faces) == 0


def test_the_mesh_is_the_whole_deformed_liver_and_lies_on_the_scan(pipeline, demo_body, cases):
    overlaps, gaps_mm = [], []
    for case in cases:
        mesh, truth = pipeline.mesh(case.points), case.move(demo_body.interior)
        shared_ml = contains(mesh, truth).mean() * demo_body.surface.volume_ml
        overlaps.append(shared_ml / (mesh.volume_ml + demo_body.surface.volume_ml - shared_ml))
        gaps_mm.append(np.median(Scene(mesh).distance(case.points)))
    assert np.median(gaps_mm) < 0.8 and max(gaps_mm) < 1.5  # The noise alone leaves 0.67.
    assert np.median(overlaps) > 0.8


def test_the_mesh_follows_a_dent(pipeline, demo_body):
    rng, liver = np.random.default_rng(0), demo_body.surface
    motion = press(demo_body, lambda points: points, rng)
    dented = liver.with_vertices(motion.shape(9)(liver.vertices))
    scan = dented.sample(3000, rng, among=liver.area_vectors @ demo_body.anterior > 0)[0]
    assert Scene(pipeline.mesh(scan)).distance(motion.shape(9)(motion.grip[None]))[0] < 6  # of 25 mm


def test_no_mesh_is_given_for_what_no_liver_can_be_laid_on(pipeline):
    rng = np.random.default_rng(0)
    x, y = rng.uniform(-150, 150, (2, 3000))
    ball, crate = 45 * unit(rng.normal(size=(3000, 3))), np.column_stack([x, y, 20 * np.sin(x / 15) * np.sin(y / 15)])
    for points in ball, crate, rng.uniform(-80, 80, (3000, 3)), np.empty((0, 3)):
        assert pipeline.mesh(points) is None


def test_the_published_networks_mesh_is_judged_but_not_moved(demo_bundle, demo_body, cases):
    registrar = Registrar(replace(demo_bundle, settings={"network": vars(PRESETS["paper"].network)}))
    truth, scan = cases[0].surface, cases[0].points
    for shift_mm, is_kept in (0, True), (25, False):
        mesh = truth.with_vertices(truth.vertices + shift_mm * unit(scan.mean(axis=0) - truth.centroid))
        found = registrar.fit_completion(Completion(mesh.vertices, 0 * mesh.vertices, mesh), scan)
        assert found.mesh is (mesh if is_kept else None)


def test_views_of_kinds_that_it_never_learnt_are_completed_in_the_right_place(pipeline, demo_body):
    rng, errors_mm, inside = np.random.default_rng(0), [], demo_body.interior
    front = demo_body.surface.sample(4000, rng, among=demo_body.surface.area_vectors @ demo_body.anterior > 0)[0]
    for _ in range(12):
        along, T = front @ np.cross(demo_body.anterior, rng.normal(size=3)), random_rigid(rng)
        cut = apply(T, front[along > np.median(along)])
        completion = pipeline.registrar.fit_completion(pipeline.complete(cut), cut)
        errors_mm.append(
            mean_distance(apply(fit_rigid(completion.preop_points, completion.points), inside), apply(T, inside))
        )
    assert np.median(errors_mm) < 3 and max(errors_mm) < 20


@pytest.mark.parametrize("mesh", [False, True])
def test_the_measured_points_choose_among_the_networks_answers(pipeline, cases, mesh):
    offered = []

    def last(poses):
        offered.append(poses)
        return 1e3 * np.arange(len(poses))

    completion = pipeline.completer.complete(points := cases[0].points, mesh, last)
    placed = apply(fit_rigid(completion.points, completion.preop_points), points)
    assert len(offered[0]) > 6 if mesh else 1 < len(offered[0]) <= 6
    assert np.argmin([mean_distance(apply(T, points), placed) for T in offered[0]]) == len(offered[0]) - 1


@pytest.mark.parametrize("seed", range(3))
def test_a_patchs_frames_turn_with_it_whatever_the_signs_of_its_axes(seed):
    rng = np.random.default_rng(seed)
    half = rng.normal(size=(30, 3)) * [3, 2, 1]
    points, turn = np.vstack([half, -half]), random_rigid(rng)[:3, :3]  # No skew could give an axis its sign.
    before, after = (patch_frames(torch.tensor(each)[None], 6)[0].numpy() for each in (points, points @ turn.T))
    np.testing.assert_allclose(np.linalg.det(before), 1, atol=1e-5)
    gaps, nearest = KDTree((turn @ before).reshape(-1, 9)).query(after.reshape(-1, 9))
    assert gaps.max() < 1e-5 and len(set(nearest)) == 12


@pytest.mark.parametrize("points", [np.empty((0, 3)), np.ones((500, 3)), np.outer(np.arange(500.0), [1, 0, 0])])
def test_degenerate_scans_give_an_empty_or_finite_completion(pipeline, points):
    completion = pipeline.completer.complete(points, mesh=False)
    assert completion.points.shape == completion.preop_points.shape and np.isfinite(completion.preop_points).all()


def test_augmentation_dents_about_half_of_the_views_inward_and_tears_none():
    grid = torch.cartesian_prod(torch.linspace(-60, 60, 25), torch.linspace(-60, 60, 25), torch.zeros(1))
    points = grid.roll(312 + 1, 0).expand(400, -1, -1)  # The middle comes first, so a dent lies there.
    moves = augmented(points, 0 * points, 0 * points, points, torch.tensor([0.0, 0, 1]), np.random.default_rng(0))
    assert 0.3 < (moves[:, 0, 2] < -6).float().mean() < 0.5 and (moves[:, 0, 2] > 12).float().mean() < 0.02
    slopes = moves.roll(-313, 1).unflatten(1, (25, 25)).diff(dim=1).norm(dim=-1) / 5
    assert slopes.max() < 1.6


def test_a_step_of_muon_is_nearly_orthogonal():
    torch.manual_seed(0)
    matrix = torch.zeros(64, 32, requires_grad=True)
    matrix.grad = torch.randn(64, 32) * torch.logspace(-1, 0, 32)
    Muon([matrix], learning_rate=1 / (0.2 * 8)).step()
    u, _, vt = torch.linalg.svd(matrix.grad, full_matrices=False)
    assert torch.linalg.matrix_norm(matrix + u @ vt, 2) < 0.4


@pytest.mark.parametrize("recipe", ["smoke", "paper"])
def test_training_learns_and_a_broken_run_ends_as_an_unbroken_one(demo_body, samples, tmp_path, monkeypatch, recipe):
    monkeypatch.setattr("liver_completion_ros.completion.training._CHECKPOINT_EVERY_S", 0.0)
    network = replace(PRESETS["smoke"].network, **({"matcher_width": 0} if recipe == "paper" else {}))
    settings = replace(PRESETS[recipe].training, steps=30, batch=4, queries=128, learning_rate=5e-3)
    samples = samples | {"views": samples["views"][:, : network.points]}

    def train(name, seed=0, stop_at=None):
        def report(step):
            if step == stop_at:
                raise KeyboardInterrupt

        trainer = Trainer(network, settings, demo_body.field, seed, torch.device("cpu"))
        trainer.train(samples, tmp_path / name, report)
        return trainer

    unbroken = train("a")
    with pytest.raises(KeyboardInterrupt):
        train("b", stop_at=12)
    resumed = train("b", stop_at=5)  # which it would meet if it began again

    np.testing.assert_equal(resumed.weights, unbroken.weights)
    assert resumed.curves == unbroken.curves != train("c", seed=1).curves
    losses = unbroken.curves["occupancy_loss"]
    assert np.mean(losses[-5:]) < 0.97 * np.mean(losses[:5])


def test_cuda_is_used_where_there_is_one_and_refused_where_not(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", lambda *shape, device: torch.zeros(shape))  # a GPU that works
    assert [choose_device(name).type for name in ("auto", "cuda", "cpu")] == ["cuda", "cuda", "cpu"]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert choose_device("auto").type == "cpu"
    with pytest.raises(InputError, match="no CUDA"):
        choose_device("cuda")
