import numpy as np
import pytest
from patient_files import CENTRE, RADII, ellipsoid, together

from liver_completion_ros.geometry.repair import make_closed, make_solid
from liver_completion_ros.geometry.simplification import simplify
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.topology import count_uses, orient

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
    assert not repair.doubts


@pytest.mark.parametrize(
    ("broken", "said"),
    [
        (WHOLE, ""),
        (soup(WHOLE), ""),
        (soup(WHOLE, 1e-4), "stitched cracks between triangles"),
        (inside_out(WHOLE), "turned it right side out"),
        (together(WHOLE, inside_out(WHOLE)), f"removed {len(WHOLE.faces):,} repeated or collapsed triangles"),
        (Surface(WHOLE.vertices, np.delete(WHOLE.faces, [500, 2000], axis=0)), "closed 2 holes (0.1% of the area)"),
        (with_fin(WHOLE), "removed 1 stray piece (0.0% of the volume)"),
        (together(ellipsoid(CENTRE + 200, 15), WHOLE), "removed 1 stray piece (1.0% of the volume)"),
        (together(WHOLE, inside_out(ellipsoid(radii=40))), "removed 1 inner shell"),
        (together(ellipsoid(radii=0.98 * RADII), WHOLE), "removed 1 inner shell"),
    ],
)
def test_each_fault_is_repaired_and_named(broken, said):
    repair = make_solid(broken)
    assert_is_whole(repair)
    assert "; ".join(repair.done) == said


@pytest.mark.parametrize("seed", range(8))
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
    assert "loses 11% of the volume" in repair.doubts[0]


def test_half_a_surface_is_too_open_to_close():
    front = WHOLE.faces[WHOLE.area_vectors[:, 1] < 0]
    assert "too much to close safely" in make_solid(Surface(WHOLE.vertices, front)).doubts[0]


def test_a_structure_keeps_all_its_pieces():
    large, small = ellipsoid(radii=20), ellipsoid(CENTRE + 50, 2)
    repair = make_closed(together(large, inside_out(small)))
    assert repair.surface.volume_ml == pytest.approx(large.volume_ml + small.volume_ml)


def test_a_simplified_surface_stays_closed_and_in_place():
    fine = ellipsoid(resolution=200)
    coarse = simplify(fine, 20_000)
    assert 8_000 < len(coarse.faces) <= 20_000
    assert is_closed_and_oriented(coarse)
    assert np.abs(np.linalg.norm((coarse.vertices - CENTRE) / RADII, axis=1) - 1).max() < 0.002
    assert coarse.volume_ml == pytest.approx(fine.volume_ml, rel=0.005)


@pytest.mark.parametrize("seed", range(5))
def test_edges_are_counted_as_a_dictionary_counts_them(seed):
    faces = np.random.default_rng(seed).random((60, 12)).argsort(axis=1)[:, :3]
    edges = [frozenset((face[k], face[k - 2])) for face in faces for k in range(3)]
    assert count_uses(faces, 12).tolist() == [edges.count(edge) for edge in edges]


def test_a_moebius_strip_is_one_piece_that_is_open_at_its_twist():
    strip = np.array([[k, (k + 1) % 5, (k + 2) % 5] for k in range(5)])
    piece, _, uses = orient(strip, 5)
    assert not piece.any() and (count_uses(strip, 5) == 1).sum() == 5 and (uses == 1).sum() == 7
