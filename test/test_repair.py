import numpy as np
import pytest
import trimesh
from patient_files import CENTRE, RADII, ellipsoid, together, write_mesh

from liver_completion_ros.errors import InputError
from liver_completion_ros.geometry.isosurface import isosurface
from liver_completion_ros.geometry.raycasting import build_distance_field
from liver_completion_ros.geometry.repair import make_closed, make_solid
from liver_completion_ros.geometry.simplification import simplify
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.topology import orient, rims
from liver_completion_ros.io.models import Inspection, load_anatomy
from liver_completion_ros.patient.anatomy import Anatomy
from liver_completion_ros.preparation.stages import make_bundle

WHOLE = ellipsoid()


def is_closed_and_oriented(surface):
    edges = surface.faces[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2)
    return sorted(map(tuple, edges)) == sorted(map(tuple, edges[:, ::-1]))


def inside_out(surface):
    return Surface(surface.vertices, surface.faces[:, ::-1])


def soup(surface, jitter_mm=0.0):
    corners = surface.vertices[surface.faces].reshape(-1, 3)
    corners += np.random.default_rng(0).uniform(-jitter_mm, jitter_mm, corners.shape)
    return Surface(corners, np.arange(len(corners)).reshape(-1, 3))


def with_fin(surface):
    fin = [*surface.faces[500, :2], len(surface.vertices)]
    return Surface(np.vstack([surface.vertices, CENTRE + 2 * RADII]), np.vstack([surface.faces, fin]))


def assert_is_whole(repair, volume_share=1e-3):
    assert is_closed_and_oriented(repair.surface)
    assert repair.surface.volume_ml == pytest.approx(WHOLE.volume_ml, rel=volume_share)
    assert repair.surface.centroid == pytest.approx(CENTRE, abs=0.3)
    assert not repair.warnings


@pytest.mark.parametrize(
    ("broken", "said"),
    [
        (WHOLE, ""),
        (soup(WHOLE), ""),
        (soup(WHOLE, 1e-4), ""),
        (inside_out(WHOLE), "turned it right side out"),
        (together(WHOLE, inside_out(WHOLE)), f"removed {len(WHOLE.faces):,} repeated or collapsed triangles"),
        (Surface(WHOLE.vertices, np.delete(WHOLE.faces, [500, 2000], axis=0)), "closed 2 holes, and meshed it anew"),
        (with_fin(WHOLE), "removed 1 stray piece (0.0% of the volume)"),
        (together(ellipsoid(CENTRE + 200, 15), WHOLE), "removed 1 stray piece (1.0% of the volume)"),
        (together(WHOLE, ellipsoid(radii=40)), "removed 1 inner shell"),
        (together(ellipsoid(radii=0.98 * RADII), WHOLE), "removed 1 inner shell"),
    ],
)
def test_each_fault_is_repaired_and_named(broken, said):
    repair = make_solid(broken)
    assert_is_whole(repair)
    assert "; ".join(repair.done) == said


@pytest.mark.parametrize(
    "broken", [soup(WHOLE, 0.01), inside_out(soup(WHOLE, 0.01)), together(WHOLE, inside_out(ellipsoid(radii=40)))]
)
def test_cracks_and_cavities_leave_the_solid_whole(broken):
    assert_is_whole(make_solid(broken))


def test_a_twist_beside_a_hole_turns_nothing_else():
    """As decimated livers have: a flap joins two edges of a hole so that the surface has only one side."""
    hole = np.linalg.norm(WHOLE.vertices[WHOLE.faces].mean(axis=1) - WHOLE.vertices[700], axis=1) < 9
    edges = rims(WHOLE.faces[~hole], len(WHOLE.vertices))[0]
    (a, b), (c, d) = edges[0], next(edge for edge in edges if not set(edge) & set(edges[0]))
    repair = make_solid(Surface(WHOLE.vertices, np.vstack([WHOLE.faces[~hole], [[b, a, c], [b, c, d]]])))
    assert_is_whole(repair)
    assert repair.surface.area_mm2 == pytest.approx(WHOLE.area_mm2, rel=0.01)


@pytest.mark.parametrize("seed", [0, 3, 7])
def test_any_mix_of_faults_in_any_order_gives_the_same_solid(seed):
    rng = np.random.default_rng(seed)
    mixed = together(with_fin(WHOLE), ellipsoid(radii=20, resolution=12), ellipsoid(CENTRE + 150, 4, 8))
    faces = rng.permutation(mixed.faces[rng.random(len(mixed.faces)) > 0.01 * seed])
    faces = np.where(rng.random((len(faces), 1)) < 0.5, faces, faces[:, ::-1])
    assert_is_whole(make_solid(soup(Surface(mixed.vertices, faces))))


@pytest.mark.parametrize("gap_mm", [0, 2, -6])
def test_two_lobes_that_meet_become_one_liver(gap_mm):
    x = WHOLE.vertices[:, :1] - CENTRE[0]
    left = WHOLE.with_vertices(WHOLE.vertices + [1, 0, 0] * (np.maximum(x, gap_mm / 2) - x))
    right = WHOLE.with_vertices(WHOLE.vertices + [1, 0, 0] * (np.minimum(x, -gap_mm / 2) - x))
    repair = make_solid(together(left, right))
    assert_is_whole(repair, volume_share=0.01)
    assert any("joined" in text for text in repair.done)


def test_a_large_piece_that_lies_apart_is_not_dropped_in_silence():
    repair = make_solid(together(WHOLE, ellipsoid(CENTRE + np.array([200, 0, 0]), RADII / 2)))
    assert "loses 11% of the volume" in repair.warnings[0]


def test_half_a_surface_is_too_open_to_close():
    front = WHOLE.faces[WHOLE.area_vectors[:, 1] < 0]
    assert "too much to close safely" in make_solid(Surface(WHOLE.vertices, front)).warnings[0]


def test_a_structure_keeps_all_its_pieces():
    large, small = ellipsoid(radii=20), ellipsoid(CENTRE + 50, 2)
    repair = make_closed(together(large, inside_out(small)))
    assert repair.surface.volume_ml == pytest.approx(large.volume_ml + small.volume_ml)


def test_a_vessel_with_open_ends_keeps_its_volume():
    rod = ellipsoid(radii=np.array([8, 8, 400]), resolution=100)
    tube = Surface(rod.vertices, rod.faces[np.abs(rod.vertices[rod.faces, 2] - CENTRE[2]).max(axis=1) < 50])
    closed = make_closed(tube).surface
    assert is_closed_and_oriented(closed)
    assert closed.volume_ml == pytest.approx(np.pi * 64 * np.ptp(closed.vertices[:, 2]) / 1000, rel=0.01)


def test_a_simplified_surface_stays_closed_and_in_place():
    fine = ellipsoid(resolution=200)
    coarse = simplify(fine, 20_000)
    assert 8_000 < len(coarse.faces) <= 20_000
    assert is_closed_and_oriented(coarse)
    assert np.abs(np.linalg.norm((coarse.vertices - CENTRE) / RADII, axis=1) - 1).max() < 0.002
    assert coarse.volume_ml == pytest.approx(fine.volume_ml, rel=0.005)


@pytest.mark.parametrize("seed", range(5))
def test_rims_are_the_edges_that_a_dictionary_finds_unmatched(seed):
    faces = np.random.default_rng(seed).random((60, 12)).argsort(axis=1)[:, :3]
    edges = [(face[k], face[k - 2]) for face in faces.tolist() for k in range(3)]
    unmatched = {edge for edge in edges if edges.count(edge) > edges.count(edge[::-1])}
    assert set(map(tuple, rims(faces, 12)[0].tolist())) == unmatched


@pytest.mark.parametrize("share", [0.02, 0.3])
def test_just_the_faces_that_were_turned_are_turned_back(share):
    turned = np.random.default_rng(0).random(len(WHOLE.faces)) < share
    piece, found = orient(np.where(turned[:, None], WHOLE.faces[:, ::-1], WHOLE.faces), len(WHOLE.vertices))
    assert not piece.any() and np.array_equal(found, turned)


@pytest.mark.parametrize("name", ["Amos-004", "Amos-023", "Amos-043", "Amos-047"])
def test_real_livers_with_holes_and_twists_give_the_solid_that_they_enclose(outside_data, name):
    path = outside_data / f"livers/{name}.obj"
    given, inspection = trimesh.load_mesh(path, process=False), load_anatomy(path)
    field = build_distance_field(inspection.anatomy.liver, 4.0)
    solid = isosurface(field.values, field.origin, field.spacing_mm)
    assert not inspection.warnings
    assert solid.volume_ml == pytest.approx(given.volume / 1000, rel=0.03)
    assert solid.area_mm2 == pytest.approx(given.area, rel=0.1)


@pytest.mark.parametrize("is_liver", [True, False])
def test_a_mesh_of_slivers_that_all_collapse_is_bad_input(tmp_path, is_liver):
    sliver, whole = tmp_path / "sliver.obj", write_mesh(tmp_path / "whole.stl", WHOLE)
    sliver.write_text("v 0 0 0\nv 100 0 0\nv 100 1e-9 0\nf 1 2 3\n")
    with pytest.raises(InputError, match=r"sliver\.obj: every triangle is a sliver"):
        load_anatomy(sliver) if is_liver else load_anatomy(whole, structures={"vein": sliver})


def test_no_faces_are_in_no_piece():
    assert [len(each) for each in orient(np.empty((0, 3), int), 0)] == [0, 0]


def test_prepare_refuses_a_surface_that_its_field_does_not_follow(tmp_path):
    twice = Inspection(Anatomy(together(WHOLE, ellipsoid(radii=50))), [], [], 1)
    with pytest.raises(InputError, match="does not bound one solid"):
        make_bundle(twice, tmp_path / "a.bundle", "smoke", 0, "cpu", print, print)
