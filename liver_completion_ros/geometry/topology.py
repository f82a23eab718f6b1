"""How triangles, and other things with links, hang together.

Edge 3 f + k runs from corner k of face f to its next corner.
"""

import numpy as np
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components

from liver_completion_ros.geometry.compiled import compiled
from liver_completion_ros.geometry.surface import Surface


def edge_ends(faces: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """(n, 2) vertices."""
    return np.column_stack([faces[edges // 3, edges % 3], faces[edges // 3, (edges + 1) % 3]])


def count_uses(faces: np.ndarray, vertex_count: int) -> np.ndarray:
    """How many faces meet at each edge."""
    return _pair_edges(np.ascontiguousarray(faces, np.int64), vertex_count)[0]


def orient(faces: np.ndarray, vertex_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each face's piece, whether to turn it to agree with that piece, and how many faces meet at each edge.

    Only an edge with exactly two faces joins them, so fins and inner walls become pieces of their own.
    Where a piece is twisted like a Moebius strip, it counts as open.
    """
    faces = np.ascontiguousarray(faces, np.int64)
    uses, mates = _pair_edges(faces, vertex_count)
    return *_flood(faces, uses, mates), uses


def proper(faces: np.ndarray) -> np.ndarray:
    """Those with three different corners."""
    return faces[(faces != np.roll(faces, 1, axis=1)).all(axis=1)]


def components(links: np.ndarray, count: int) -> np.ndarray:
    """A number for each of `count` nodes, shared by those that the (n, 2) `links` connect."""
    graph = coo_matrix((np.ones(len(links), bool), (links[:, 0], links[:, 1])), (count, count))
    return connected_components(graph, directed=False)[1]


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


@compiled
def _pair_edges(faces: np.ndarray, vertex_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each edge's uses, and the sum of the other edges between its ends: with two uses, its mate."""
    count = 3 * len(faces)
    first, following, upper = np.full(vertex_count, -1, np.int32), np.empty(count, np.int32), np.empty(count, np.int32)
    for edge in range(count):  # a linked list for each lower end
        a, b = faces[edge // 3, edge % 3], faces[edge // 3, (edge + 1) % 3]
        following[edge], first[min(a, b)], upper[edge] = first[min(a, b)], edge, max(a, b)
    uses, mates = np.empty(count, np.int32), np.empty(count, np.int32)
    counts, sums = np.zeros(vertex_count, np.int32), np.zeros(vertex_count, np.int64)
    for lower in range(vertex_count):
        for step in range(3):  # tally by the upper end, read the tallies, clear them
            edge = first[lower]
            while edge >= 0:
                end = upper[edge]
                if step == 0:
                    counts[end], sums[end] = counts[end] + 1, sums[end] + edge
                elif step == 1:
                    uses[edge], mates[edge] = counts[end], sums[end] - edge
                else:
                    counts[end] = sums[end] = 0
                edge = following[edge]
    return uses, mates


@compiled
def _flood(faces: np.ndarray, uses: np.ndarray, mates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Spreads each piece's number, and its first face's side, breadth first. Marks twisted edges in `uses`."""
    piece, turned = np.full(len(faces), -1), np.zeros(len(faces), np.bool_)
    queue, pieces, head, tail = np.empty(len(faces), np.int32), 0, 0, 0
    for start in range(len(faces)):
        if piece[start] < 0:
            piece[start], queue[tail], pieces, tail = pieces, start, pieces + 1, tail + 1
        while head < tail:
            face, head = queue[head], head + 1
            for edge in range(3 * face, 3 * face + 3):
                if uses[edge] != 2:
                    continue
                mate = mates[edge]
                other = mate // 3
                turn = turned[face] != (faces[face, edge % 3] == faces[other, mate % 3])
                if piece[other] < 0:
                    piece[other], turned[other], queue[tail], tail = piece[face], turn, other, tail + 1
                elif turned[other] != turn:
                    uses[edge] = uses[mate] = 1
    return piece, turned
