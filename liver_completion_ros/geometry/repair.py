"""From the triangles that users bring to closed surfaces, wound outward. Every tolerance is relative to the size."""

from dataclasses import dataclass, field

import numpy as np
from scipy import ndimage
from scipy.spatial import cKDTree

from liver_completion_ros.geometry import masks
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.topology import (
    compact,
    components,
    count_uses,
    edge_ends,
    first_of_each,
    group_rows,
    orient,
    proper,
)
from liver_completion_ros.geometry.transforms import rigid

SPECK_SHARE = 0.005  # of the volume: a smaller piece is dropped without a look at where it lies
STRAY_SHARE = 0.05  # of the volume: a larger piece that lies apart may be tissue
LARGEST_HOLE_SHARE = 0.05  # of the area
ALL_HOLES_SHARE = 0.25  # of the area


@dataclass(eq=False)
class Repair:
    surface: Surface
    pieces: int = 1  # as they came
    done: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # what was done, but is not safe


@dataclass(frozen=True, eq=False)
class _Shells:
    """Closed, outward pieces, and what it took to make each so."""

    surface: Surface
    shell_of_face: np.ndarray
    volumes: np.ndarray
    turned_faces: np.ndarray  # for each shell
    given_faces: np.ndarray  # for each shell
    shell_of_hole: np.ndarray
    hole_areas: np.ndarray

    def only(self, shells: np.ndarray | int) -> Surface:
        return compact(self.surface.vertices, self.surface.faces[np.isin(self.shell_of_face, shells)])


def make_closed(surface: Surface) -> Repair:
    """Every piece closed and wound outward: for structures, which may truly be in several pieces."""
    surface, done = _tidy(surface)
    shells = _close_pieces(surface)
    repair = Repair(shells.surface, len(shells.volumes), done)
    _describe(shells, np.arange(len(shells.volumes)), repair)
    return repair


def make_solid(surface: Surface) -> Repair:
    """One closed piece, wound outward, with nothing inside it: for the organ."""
    surface, done = _tidy(surface)
    shells = _close_pieces(surface)
    by_size = np.argsort(-shells.volumes, kind="stable")
    repair = Repair(shells.only(by_size[0]), len(by_size), done)
    count = max(1, int((shells.volumes > SPECK_SHARE * shells.volumes.sum()).sum()))
    kept, inner, apart = _sort_out(shells, by_size[:count])
    _describe(shells, np.array(kept), repair)

    if inner:
        repair.done.append(f"removed {counted(len(inner), 'inner shell')}")
    if len(kept) > 1:
        repair.surface = _union([shells.only(shell) for shell in kept])
        repair.done.append(f"joined {len(kept)} pieces that touch or overlap, and meshed them anew")
    strays = [*apart, *by_size[count:]]
    if strays:
        lost = shells.volumes[strays].sum() / max(shells.volumes[[*kept, *strays]].sum(), 1e-300)
        repair.done.append(f"removed {counted(len(strays), 'stray piece')} ({lost:.1%} of the volume)")
        if lost > STRAY_SHARE:
            repair.doubts.append(
                f"it is in separate pieces, and keeping only the largest loses {lost:.0%} of the volume; "
                "join the pieces or erase those that are not liver"
            )
    return repair


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _tidy(surface: Surface) -> tuple[Surface, list[str]]:
    """Join the vertices that coincide, and drop triangles that repeat or have collapsed."""
    surface = compact(surface.vertices, surface.faces)
    vertices, groups = surface.vertices, group_rows(surface.vertices)
    representative = first_of_each(groups)[groups]
    faces, done = representative[surface.faces], []

    on_rim = np.unique(edge_ends(faces, np.flatnonzero(count_uses(faces, len(vertices)) == 1)))
    close = cKDTree(vertices[on_rim]).query_pairs(2e-5 * np.sqrt(surface.rough_area_mm2), output_type="ndarray")
    if len(close):
        groups = components(on_rim[close], len(vertices))
        faces = first_of_each(groups)[groups][faces]
        done.append("stitched cracks between triangles")

    faces = proper(faces)
    faces = faces[np.sort(first_of_each(group_rows(np.sort(faces, axis=1))))]
    if len(faces) < len(surface.faces):
        done.append(f"removed {counted(len(surface.faces) - len(faces), 'repeated or collapsed triangle')}")
    return compact(vertices, faces), done


def _close_pieces(surface: Surface) -> _Shells:
    piece, turned, uses = orient(surface.faces, len(surface.vertices))
    faces = np.where(turned[:, None], surface.faces[:, ::-1], surface.faces)
    loose = np.flatnonzero(uses != 2)
    edges = edge_ends(surface.faces, loose)
    edges = np.where(turned[loose // 3, None], edges[:, ::-1], edges)
    centres, caps, hole_of_cap, shell_of_hole = _caps(surface.vertices, edges, piece[loose // 3])
    whole = Surface(np.vstack([surface.vertices, centres]), np.vstack([faces, caps]))
    shell = np.concatenate([piece, shell_of_hole[hole_of_cap]])

    heights = whole.vertices[whole.faces[:, 0]] - whole.vertices.mean(axis=0)
    volumes = np.bincount(shell, np.einsum("ij,ij->i", heights, whole.area_vectors)) / 3
    inward = volumes[shell] < 0
    # Where a piece ends at an edge that it shares with others, it needs a cap, but nothing was missing.
    is_open = np.isin(_edge_keys(caps, len(whole.vertices)), _edge_keys(edges[uses[loose] == 1], len(whole.vertices)))
    hole_areas = np.bincount(hole_of_cap, is_open * whole.face_areas[len(piece) :])
    return _Shells(
        Surface(whole.vertices, np.where(inward[:, None], whole.faces[:, ::-1], whole.faces)),
        shell,
        np.abs(volumes),
        np.bincount(piece, turned != inward[: len(piece)]).astype(int),
        np.bincount(piece),
        shell_of_hole[hole_areas > 0],
        hole_areas[hole_areas > 0],
    )


def _caps(vertices: np.ndarray, edges: np.ndarray, piece: np.ndarray) -> tuple[np.ndarray, ...]:
    """A fan of triangles around each hole's centre: the centres, the triangles, their holes and the holes' pieces."""
    # A node is a vertex within one piece. An edge is on a rim if it is not run along equally often each way.
    nodes, ends = np.unique((piece[:, None] * len(vertices) + edges).ravel(), return_inverse=True)
    edges = ends.reshape(-1, 2)
    keys, key_of_edge = np.unique(_edge_keys(edges, len(nodes)), return_inverse=True)
    surplus = np.bincount(key_of_edge, np.where(edges[:, 0] < edges[:, 1], 1, -1)).astype(int)
    rims = np.repeat(np.column_stack(np.divmod(keys, len(nodes))), np.abs(surplus), axis=0)
    rims = np.where(np.repeat(surplus > 0, np.abs(surplus))[:, None], rims[:, ::-1], rims)

    _, first, hole = np.unique(components(rims, len(nodes))[rims[:, 0]], return_index=True, return_inverse=True)
    piece_of_rim, rims = np.divmod(nodes[rims], len(vertices))
    sums = np.column_stack([np.bincount(hole, axis) for axis in vertices[rims[:, 0]].T])
    return (
        sums / np.bincount(hole)[:, None],
        np.column_stack([rims, len(vertices) + hole]),
        hole,
        piece_of_rim[first, 0],
    )


def _describe(shells: _Shells, kept: np.ndarray, repair: Repair) -> None:
    turned = shells.turned_faces[kept].sum()
    if turned == shells.given_faces[kept].sum():
        repair.done.append("turned it right side out")
    elif turned:
        repair.done.append(f"turned {counted(turned, 'triangle')} to face outward")
    holes = shells.hole_areas[np.isin(shells.shell_of_hole, kept)]
    if len(holes):
        holes = holes / max(shells.surface.face_areas[np.isin(shells.shell_of_face, kept)].sum(), 1e-300)
        repair.done.append(f"closed {counted(len(holes), 'hole')} ({holes.sum():.1%} of the area)")
        if holes.max() > LARGEST_HOLE_SHARE or holes.sum() > ALL_HOLES_SHARE:
            repair.doubts.append(
                f"it is open over {holes.sum():.0%} of its area, too much to close safely; "
                "it may be cut off, truncated or a partial scan"
            )


def _sort_out(shells: _Shells, by_size: np.ndarray) -> tuple[list[int], list[int], list[int]]:
    """The shells that make up the largest one's body, those inside another, and those that lie apart."""
    if len(by_size) == 1:
        return list(by_size), [], []
    from liver_completion_ros.geometry.raycasting import Scene

    surfaces = [shells.only(shell) for shell in by_size]
    samples = np.array([surface.sample(1000, np.random.default_rng(0))[0] for surface in surfaces])
    scenes, gap = [Scene(surface) for surface in surfaces], _bridged_gap(surfaces)
    within = np.array([scene.contains(samples) for scene in scenes])  # [i, j, k]: is j's sample k within i?
    is_inner = np.triu(within.mean(axis=2) > 0.98, 1).any(axis=0)
    meet = (within | np.array([scene.distance(samples) < gap for scene in scenes])).any(axis=2)
    body = components(np.argwhere(meet), len(surfaces))
    joined = body == body[0]
    return list(by_size[joined & ~is_inner]), list(by_size[is_inner]), list(by_size[~joined & ~is_inner])


def _bridged_gap(surfaces: list[Surface]) -> float:
    """About 4 mm on a liver."""
    return float(np.cbrt(1000 * sum(surface.volume_ml for surface in surfaces))) / 30


def _union(surfaces: list[Surface]) -> Surface:
    from liver_completion_ros.geometry.raycasting import Scene

    gap, corners = _bridged_gap(surfaces), np.vstack([surface.vertices for surface in surfaces])
    pitch = max(gap / 2, np.ptp(corners, axis=0).max() / 250)
    origin = corners.min(axis=0) - 0.37 * pitch  # Off the pieces' own planes, where inside is undecided.
    nodes = origin + pitch * np.moveaxis(np.indices((np.ptp(corners, axis=0) / pitch).astype(int) + 2), 0, -1)
    solid, neighbours = np.zeros(nodes.shape[:3], bool), np.zeros(nodes.shape[:3], int)
    for surface in surfaces:
        inside = ((nodes >= surface.vertices.min(axis=0)) & (nodes <= surface.vertices.max(axis=0))).all(axis=-1)
        inside[inside] = Scene(surface).contains(nodes[inside])
        solid |= inside
        neighbours += ndimage.binary_dilation(inside, iterations=3)
    solid |= masks.closed(solid, 2 * pitch, np.full(3, pitch)) & (neighbours > 1)
    # Pieces that meet at an edge or a tip have no gap to close between them, and get a bridge.
    if ndimage.label(solid)[1] > 1:
        solid |= neighbours > 1
    shells = _close_pieces(masks.surface_of(masks.without_cavities(solid), rigid(pitch * np.eye(3), origin)))
    return shells.only(np.flatnonzero(shells.volumes > SPECK_SHARE * shells.volumes.sum()))


def _edge_keys(edges: np.ndarray, vertex_count: int) -> np.ndarray:
    """One number for an edge, the same in both directions."""
    return np.minimum(edges[:, 0], edges[:, 1]) * vertex_count + np.maximum(edges[:, 0], edges[:, 1])
