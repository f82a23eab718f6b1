"""From the triangles that users bring to closed surfaces, wound outward. Every tolerance is relative to the size."""

from dataclasses import dataclass, field

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from liver_completion_ros.errors import InputError
from liver_completion_ros.geometry import masks, solids
from liver_completion_ros.geometry.surface import Surface, sum_by
from liver_completion_ros.geometry.topology import compact, components, first_of_each, group_rows, orient, proper, rims

SPECK_SHARE = 0.005  # of the volume: a smaller piece is dropped without a look at where it lies
STRAY_SHARE = 0.05  # of the volume: a larger piece that lies apart may be tissue
OPEN_SHARE = 0.04  # of the area: how much may be made up, over GAP_CELLS from any given triangle
CELLS_ACROSS, GAP_CELLS = 160, 3  # on a liver, cells of 1.4 mm and gaps of 4 mm


@dataclass(eq=False)
class Repair:
    surface: Surface
    pieces: int = 1  # as they came
    done: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # what was done, but is not safe


def make_closed(surface: Surface) -> Repair:
    """For structures, which may be in several pieces, and too thin for a grid. Each open end gets a fan."""
    repair = _wound_outward(surface)[0]
    vertices, faces = repair.surface.vertices, repair.surface.faces
    edges, hole = rims(faces, len(vertices))
    if len(edges):
        centres = sum_by(hole, vertices[edges[:, 0]]) / np.bincount(hole)[:, None]
        fans = np.column_stack([edges[:, ::-1], len(vertices) + hole])
        repair.surface = Surface(np.vstack([vertices, centres]), np.vstack([faces, fans]))
        repair.done.append(f"closed {counted(len(centres), 'hole')}")
    return repair


def make_solid(surface: Surface) -> Repair:
    """For the organ: one closed piece with nothing inside it. A sound piece keeps its own triangles."""
    repair, piece, volumes = _wound_outward(surface)
    whole, (largest, *others) = repair.surface, np.argsort(-volumes, kind="stable")

    def only(number: int) -> Surface:
        return compact(whole.vertices, whole.faces[piece == number])

    body, gap = only(largest), GAP_CELLS * np.ptp(whole.vertices, axis=0).max() / CELLS_ACROSS
    sizeable = [number for number in others if volumes[number] > SPECK_SHARE * volumes.sum()]
    samples = {number: only(number).sample(1000, np.random.default_rng(0))[0] for number in sizeable}
    inner = [number for number in sizeable if solids.contains(body, samples[number]).mean() > 0.98]
    touches = any(solids.distance(body, samples[number]).min() < gap for number in sizeable if number not in inner)
    if touches or len(rims(body.faces, len(body.vertices))[0]):
        _mesh_anew(repair, f"joined {len(sizeable) - len(inner) + 1} pieces" if touches else "")
        return repair
    repair.surface = body
    if inner:
        repair.done.append(f"removed {counted(len(inner), 'inner shell')}")
    _note_strays(repair, volumes[[number for number in others if number not in inner]], volumes[largest])
    return repair


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _wound_outward(given: Surface) -> tuple[Repair, np.ndarray, np.ndarray]:
    """Welded, without repeated triangles, and facing outward; with each triangle's piece and each piece's volume."""
    faces = _welded(given)
    if not len(faces):
        raise InputError("every triangle is a sliver, with corners that coincide")
    surface = compact(given.vertices, faces[np.sort(first_of_each(group_rows(np.sort(faces, axis=1))))])
    piece, turned = orient(surface.faces, len(surface.vertices))
    vectors = np.where(turned[:, None], -surface.area_vectors, surface.area_vectors)
    heights = surface.vertices[surface.faces[:, 0]] - surface.vertices.mean(axis=0)
    volumes = np.bincount(piece, np.einsum("ij,ij->i", heights, vectors)) / 3
    openings, middles = sum_by(piece, vectors), sum_by(piece, heights)
    offsets = np.einsum("ij,ij->i", middles, openings) / np.bincount(piece) / 3

    # A shell has an inside of its own. A loose patch has not, so the patches turn together or not at all.
    is_shell = np.linalg.norm(openings, axis=1) < 0.1 * np.bincount(piece, surface.face_areas)
    turned ^= np.where(is_shell, volumes < 0, volumes[~is_shell].sum() < 0)[piece]
    faces = np.where(turned[:, None], surface.faces[:, ::-1], surface.faces)

    repair = Repair(Surface(surface.vertices, faces), len(volumes))
    if len(faces) < len(given.faces):
        repair.done.append(f"removed {counted(len(given.faces) - len(faces), 'repeated or collapsed triangle')}")
    if turned.all():
        repair.done.append("turned it right side out")
    elif turned.any():
        repair.done.append(f"turned {counted(turned.sum(), 'triangle')} to face outward")
    return repair, piece, np.abs(volumes - offsets)  # each about its own middle


def _welded(surface: Surface) -> np.ndarray:
    """Its faces, with one number for vertices that coincide, or that face each other across a rounding error."""
    groups = group_rows(surface.vertices)
    faces = first_of_each(groups)[groups][surface.faces]
    on_rim = np.unique(rims(faces, len(groups))[0])
    close = KDTree(surface.vertices[on_rim]).query_pairs(2e-5 * np.sqrt(surface.rough_area_mm2), output_type="ndarray")
    groups = components(on_rim[close], len(groups))
    return proper(first_of_each(groups)[groups][faces])


def _mesh_anew(repair: Repair, joined: str) -> None:
    """Replaces the surface by that of the largest solid that it encloses."""
    given, open_share = repair.surface, 1.0
    grid, inside = solids.voxels_inside(given, CELLS_ACROSS)
    if inside.any():
        parts = ndimage.label(masks.without_cavities(_bridged(inside)))[0]
        sizes = np.bincount(parts.ravel())[1:]
        repair.surface = solids.boundary(grid, parts == sizes.argmax() + 1, given)
        holes = len(np.unique(rims(given.faces, len(given.vertices))[1]))
        mended = filter(None, [joined, f"closed {counted(holes, 'hole')}" if holes else ""])
        repair.done.append(f"{', '.join(mended)}, and meshed it anew")
        _note_strays(repair, np.delete(sizes, sizes.argmax()), sizes.max())
        samples = repair.surface.sample(5000, np.random.default_rng(0))[0]
        open_share = float(np.mean(solids.distance(given, samples) > GAP_CELLS * grid.spacing_mm))
    if open_share > OPEN_SHARE:
        repair.warnings.append(
            f"it is open over {open_share:.0%} of its area, too much to close safely; "
            "it may be cut off, truncated or a partial scan"
        )


def _bridged(inside: np.ndarray) -> np.ndarray:
    """With the narrow gaps between its sizeable parts filled."""
    parts = ndimage.label(inside)[0]
    sizeable = np.flatnonzero(np.bincount(parts.ravel())[1:] > SPECK_SHARE * inside.sum()) + 1
    if len(sizeable) < 2:
        return inside
    between = np.sum([ndimage.binary_dilation(parts == part, iterations=GAP_CELLS) for part in sizeable], axis=0) > 1
    closed = inside | (between & masks.closed(inside, GAP_CELLS, np.ones(3)))
    # Parts that meet at an edge or a tip have no gap to close between them.
    return closed if ndimage.label(closed)[1] < parts.max() else inside | between


def _note_strays(repair: Repair, volumes: np.ndarray, kept_volume: float) -> None:
    lost = volumes.sum() / max(volumes.sum() + kept_volume, 1e-300)
    if len(volumes):
        repair.done.append(f"removed {counted(len(volumes), 'stray piece')} ({lost:.1%} of the volume)")
    if lost > STRAY_SHARE:
        repair.warnings.append(
            f"it is in separate pieces, and keeping only the largest loses {lost:.0%} of the volume; "
            "join the pieces or erase those that are not liver"
        )
