from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse
from scipy.optimize import fsolve
from scipy.spatial.transform import Rotation

from liver_completion_ros.geometry.raycasting import Scene, build_distance_field
from liver_completion_ros.geometry.simplification import simplify
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.transforms import fit_rigid, unit
from liver_completion_ros.geometry.warp import Grid, Warp
from liver_completion_ros.io.exports import ply_bytes
from liver_completion_ros.io.models import load_anatomy
from liver_completion_ros.simulation.body import Body
from liver_completion_ros.simulation.deformations import deform
from liver_completion_ros.simulation.elements import Elements, Material
from liver_completion_ros.simulation.loads import LOADS, paper_load
from liver_completion_ros.simulation.patch_camera import PatchCamera
from liver_completion_ros.simulation.sampling import VIEWS, Viewer
from liver_completion_ros.simulation.solver import Load, Springs, solve
from liver_completion_ros.simulation.views import direction_near, paper_view, smooth_noise

TISSUE = Material(young_kpa=3.0, poisson=0.35)


def block(nx, ny, nz, spacing=10.0):
    cells = np.indices((nx, ny, nz)).reshape(3, -1).T
    return Elements(Grid(np.zeros(3), spacing, (nx + 1, ny + 1, nz + 1)), cells, np.ones((len(cells), 8)))


def nodes_of(elements, mask):
    return sparse.eye(len(elements.nodes), format="csr")[mask]


@pytest.mark.parametrize("stress_kpa", [-0.6, 1.2])
def test_a_bar_stretches_as_the_neo_hookean_equations_say(stress_kpa):
    bar = block(2, 4, 4)  # stubby, or it would buckle
    lam, mu = 3e-3 * 0.35 / (1.35 * 0.3), 3e-3 / 2.7

    def unbalanced(s):  # the first Piola-Kirchhoff stress along the bar and across it
        return (mu * (s - 1 / s) + lam * np.log(s[0] * s[1] ** 2) / s - [stress_kpa / 1000, 0]) * 1000

    along, across = fsolve(unbalanced, [1.0, 1.0])
    expected = (bar.nodes - [0, 20, 20]) * [along - 1, across - 1, across - 1]
    root, tip = bar.nodes[:, 0] == 0, bar.nodes[:, 0] == 20
    area_mm2 = np.where(bar.nodes[:, 1:] % 40 > 0, 10.0, 5.0).prod(axis=1)
    forces = np.outer(tip * area_mm2 * stress_kpa / 1000, [1, 0, 0])

    found = solve(bar, Load(TISSUE, forces, [Springs(nodes_of(bar, root), 1000.0, expected[root])]), tolerance=1e-10)

    assert abs(along - 1) > 0.15  # well past linear elasticity
    np.testing.assert_allclose(found, expected, atol=0.02)


def test_a_support_carries_the_weight_and_never_pulls():
    cube = block(2, 2, 2)
    bottom = nodes_of(cube, cube.nodes[:, 2] == 0)
    tether = Springs(nodes_of(cube, np.ones(27, bool)), 1e-4, np.zeros(3))
    support = Springs(bottom, 0.05, np.zeros(3), normal=np.array([0.0, 0.0, 1.0]))
    weight = np.outer(cube.node_volumes_mm3, [0, 0, -1e-5])

    pressed = solve(cube, Load(TISSUE, weight, [tether, support]), tolerance=1e-10)
    lifted = solve(cube, Load(TISSUE, -weight, [tether, support]), tolerance=1e-10)

    assert -0.05 * (bottom @ pressed)[:, 2].sum() - 1e-4 * pressed[:, 2].sum() == pytest.approx(0.08, rel=0.01)
    assert lifted[:, 2].mean() == pytest.approx(0.08 / 27e-4, rel=0.01)


@pytest.mark.parametrize("size_mm", [1.0, 6.0])  # the larger turns some elements inside out
def test_forces_are_the_slope_of_the_energy(size_mm):
    rng = np.random.default_rng(0)
    elements = replace(block(3, 2, 2), fill=rng.uniform(0, 1, (12, 8)))
    u = rng.normal(0, size_mm, elements.nodes.shape)
    gradient = elements.strain_energy(u, TISSUE)[1]
    for way in rng.normal(size=(5, *u.shape)):
        ahead, behind = (elements.strain_energy(u + step * way, TISSUE)[0] for step in (1e-6, -1e-6))
        assert np.vdot(gradient, way) == pytest.approx((ahead - behind) / 2e-6, rel=1e-5)


def test_the_stiffness_at_rest_is_the_slope_of_the_forces():
    elements = block(3, 2, 2)
    u = np.random.default_rng(0).normal(0, 1e-5, elements.nodes.shape)
    forces = elements.strain_energy(u, TISSUE)[1]
    np.testing.assert_allclose(elements.stiffness_at_rest(TISSUE) @ u.ravel(), forces.ravel(), atol=1e-10)


def test_a_rotation_costs_no_energy():
    elements = block(3, 2, 2)
    u = Rotation.from_rotvec([1.0, -2.0, 0.5]).apply(elements.nodes) - elements.nodes
    energy, gradient = elements.strain_energy(u, TISSUE)
    assert abs(energy) < 1e-10 and np.abs(gradient).max() < 1e-12


def test_a_warp_reproduces_an_affine_map_and_its_determinant():
    rng = np.random.default_rng(0)
    grid, matrix = Grid(np.array([-20.0, 0, 5]), 10.0, (5, 4, 6)), np.eye(3) + rng.normal(0, 0.3, (3, 3))
    warp, points = Warp(grid, grid.nodes @ matrix.T - grid.nodes), grid.origin + rng.uniform(0, 30, (50, 3))
    np.testing.assert_allclose(warp.move(points), points @ matrix.T, atol=1e-9)
    np.testing.assert_allclose(warp.volume_ratios(points), np.linalg.det(matrix))


def test_the_elements_hold_the_livers_volume(demo_bundle, demo_body):
    assert demo_body.elements.node_volumes_mm3.sum() / 1000 == pytest.approx(demo_bundle.anatomy.liver.volume_ml, 0.02)


def test_the_papers_loads_stay_within_its_ranges(demo_body):
    rng = np.random.default_rng(0)
    loads = [paper_load(demo_body, rng) for _ in range(30)]
    assert all(2 <= load.material.young_kpa <= 5 and load.material.poisson == 0.35 for load in loads)
    assert 2 < max(np.linalg.norm(load.forces_n, axis=1).sum() for load in loads) <= 9


@pytest.mark.parametrize("kind", LOADS)
def test_every_load_bends_the_liver_without_a_fold_and_leaves_no_rigid_part(demo_body, kind):
    warp, inside = deform(demo_body, [kind], 0, "test", 0, least_mm=2.0), demo_body.interior
    assert np.linalg.norm(warp.move(inside) - inside, axis=1).mean() >= 2
    assert warp.volume_ratios(inside).min() > 0
    assert warp.volume_ratios(inside).mean() == pytest.approx(1, abs=0.1)
    np.testing.assert_allclose(fit_rigid(inside, warp.move(inside)), np.eye(4), atol=1e-3)


def test_deformations_repeat_within_a_split_and_never_across_splits(demo_body):
    def made(seed, split, index):
        return deform(demo_body, ["paper"], seed, split, index).displacements.tobytes()

    places = [(seed, split, 1 - seed) for seed in (0, 1) for split in ("train", "validation", "test")]
    found = {made(*place) for place in places}
    assert len(found) == len(places) and made(*places[0]) in found


def test_a_broken_mesh_deforms_like_the_whole_one(demo_bundle, tmp_path):
    whole = simplify(demo_bundle.anatomy.liver, 3000)
    crumb = whole.vertices / 20 + [200, 0, 0]
    faces = np.vstack([np.delete(whole.faces, [5, 500, 1000], axis=0), whole.faces + len(crumb)])[:, ::-1]
    (tmp_path / "broken.ply").write_bytes(ply_bytes(Surface(np.vstack([whole.vertices, crumb]), faces)))

    sags = []
    for surface in (whole, load_anatomy(tmp_path / "broken.ply").anatomy.liver):
        body = Body(build_distance_field(surface, 5.0), demo_bundle.anatomy.anterior, 100)
        held = Springs(body.surface_from_nodes[body.surface.vertices[:, 0] < -60], 1.0, np.zeros(3))
        weight = np.outer(body.elements.node_volumes_mm3, [0, 2e-7, 0])
        sags.append((body.surface_from_nodes @ solve(body.elements, Load(TISSUE, weight, [held])))[:, 1].max())
    assert sags[0] > 5 and sags[1] == pytest.approx(sags[0], rel=0.05)


def test_the_papers_view_is_300_forward_points_near_its_viewpoint(demo_body):
    rng, field = np.random.default_rng(0), demo_body.field
    for _ in range(5):
        viewpoint = demo_body.surface.centroid + 250 * direction_near(demo_body.anterior, rng)
        view = paper_view(demo_body.surface, demo_body.anterior, rng, noise_mm=0.0, viewpoint=viewpoint)
        assert view.points.shape == (300, 3) and np.abs(field(view.points)).max() < 1.5
        assert np.mean(field.gradient(view.points) @ demo_body.anterior > -0.1) > 0.97
        reach = np.linalg.norm(view.points - viewpoint, axis=1).max()
        front = demo_body.surface.vertices[demo_body.surface.vertex_normals @ demo_body.anterior > 0]
        assert np.mean(np.linalg.norm(front - viewpoint, axis=1) < reach) == pytest.approx(0.3, abs=0.06)


def test_the_camera_looks_from_the_front_and_reports_what_it_saw(demo_body):
    rng, surface = np.random.default_rng(0), demo_body.surface
    camera, scene = PatchCamera(surface, demo_body.anterior), Scene(surface)
    views = [camera.view(rng, pixel_mm=2.0) for _ in range(20)]
    samples, normals = surface.sample(3000, rng)
    for view in views:
        assert unit(view.viewpoint - surface.vertices.mean(axis=0)) @ demo_body.anterior >= 0.5
        assert 0.099 <= view.visible_share <= 0.5
        # No more than a pinhole at the viewpoint can see at all.
        unhidden = scene.cast(view.viewpoint, samples - view.viewpoint)[0] > 0.999
        assert view.visible_share < np.mean(unhidden & (((view.viewpoint - samples) * normals).sum(axis=1) > 0)) + 0.02
    off_mm = [np.abs(demo_body.field(view.points)) for view in views]
    assert min(map(np.median, off_mm)) < 0.8 and 2 < max(map(np.median, off_mm)) < 8
    assert max(np.mean(off > 15) for off in off_mm) > 0.02  # instruments and stray points


def test_smooth_noise_has_the_stated_variance_and_reach():
    rng, pair = np.random.default_rng(0), np.array([[0.0, 0.0], [30.0, 0.0]])
    covariance = np.cov(np.array([smooth_noise(pair, 30.0, rng) for _ in range(3000)]).T)
    np.testing.assert_allclose(covariance, [[1, np.exp(-0.5)], [np.exp(-0.5), 1]], atol=0.07)


@pytest.mark.parametrize("kind", [*dict.fromkeys(VIEWS), "noiseless"])
def test_training_views_lie_on_the_front_and_only_cluttered_ones_hold_a_table(demo_body, kind):
    body = demo_body
    views = Viewer(body.surface, body.field, body.anterior, np.random.default_rng(0)).views([kind], 40, 64)
    off_mm = np.abs(body.field(views.reshape(-1, 3))).reshape(40, 64)
    assert np.median(off_mm) < 1.5 and np.median(off_mm, axis=1).min() < 0.2  # Some have no noise.
    assert np.mean(body.field.gradient(views.reshape(-1, 3)) @ body.anterior > -0.5) > 0.9
    assert (np.median(off_mm.max(axis=1)) > 15) == (kind == "cluttered")
    assert all(len(np.unique(view, axis=0)) > 55 for view in views)
