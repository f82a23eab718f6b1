"""How triangles, and other things with links, hang together."""

import numpy as np
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import connected_components, dijkstra

from liver_completion_ros.geometry.surface import Surface


def orient(faces: np.ndarray, vertex_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each face's piece, and whether to turn it to agree with most of that piece.

    Only an edge with exactly two faces joins them, so fins and inner walls are pieces of their own. Faces that agree
    already are turned together, so a twist in one place turns nothing elsewhere.
    """
    if not len(faces):
        return np.empty(0, int), np.empty(0, bool)
    starts, ends = _edges(faces)
    numbers, sides = np.arange(len(starts)), (np.minimum(starts, ends), np.maximum(starts, ends))

    def tally(values: np.ndarray) -> np.ndarray:
        """For each edge, the sum over all that join the same two vertices."""
        return csr_matrix((values, sides), (vertex_count, vertex_count))[sides].A1

    mates = tally(numbers) - numbers
    edges = np.flatnonzero((tally(np.ones_like(starts)) == 2) & (mates > numbers))
    links, agree = np.column_stack([edges // 3, mates[edges] // 3]), starts[edges] == ends[mates[edges]]
    patch = components(links[agree], len(faces))
    borders, count = patch[links[~agree]], patch.max() + 1
    piece = components(borders, count)
    by_size = np.argsort(-np.bincount(patch), kind="stable")
    largest = by_size[first_of_each(piece[by_size])]
    crossings = dijkstra(_graph(borders, count), directed=False, indices=largest, unweighted=True, min_only=True)
    return piece[patch], (crossings % 2 == 1)[patch]


def rims(faces: np.ndarray, vertex_count: int) -> tuple[np.ndarray, np.ndarray]:
    """The edges (n, 2) that are run along more often one way than the other, and the hole that each belongs to."""
    runs = csr_matrix((np.ones(faces.size, np.int32), _edges(faces)), (vertex_count, vertex_count))
    edges = np.column_stack((runs > runs.T).nonzero())
    return edges, np.unique(components(edges, vertex_count)[edges[:, 0]], return_inverse=True)[1]


def _edges(faces: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Their starts and ends. Edge 3 f + k runs from corner k of face f to its next corner."""
    faces = faces.astype(np.int32)
    return faces.ravel(), np.roll(faces, -1, axis=1).ravel()


def proper(faces: np.ndarray) -> np.ndarray:
    """Those with three different corners."""
    return faces[(faces != np.roll(faces, 1, axis=1)).all(axis=1)]


def components(links: np.ndarray, count: int) -> np.ndarray:
    """A number for each of `count` nodes, shared by those that the (n, 2) `links` connect."""
    return connected_components(_graph(links, count), directed=False)[1]


def _graph(links: np.ndarray, count: int) -> csr_matrix:
    return csr_matrix((np.ones(len(links), bool), (links[:, 0], links[:, 1])), (count, count))


def group_rows(rows: np.ndarray) -> np.ndarray:
    """A number for each row that equal rows share. Several times faster than `np.unique` along an axis."""
    is_small = rows.dtype.kind == "i" and len(rows) and rows.max() < 1 << 21  # three fit in one number
    order = np.argsort(rows @ [1 << 42, 1 << 21, 1]) if is_small else np.lexsort(rows.T)
    groups = np.zeros(len(rows), np.int64)
    groups[order[1:]] = np.cumsum(np.diff(rows[order], axis=0).any(axis=1))
    return groups


def first_of_each(groups: np.ndarray) -> np.ndarray:
    first = np.full(groups.max(initial=-1) + 1, len(groups))
    np.minimum.at(first, groups, np.arange(len(groups)))
    return first


def compact(vertices: np.ndarray, faces: np.ndarray) -> Surface:
    """Without the vertices that no face uses."""
    used = np.zeros(len(vertices), bool)
    used[faces] = True
    return Surface(vertices[used], (np.cumsum(used) - 1)[faces])
