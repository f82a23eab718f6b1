"""Finds, for each scanned point, the place on the deformed liver that it was measured from."""

from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_matrix
from scipy.spatial import KDTree

from liver_completion_ros.geometry.clouds import spread_evenly
from liver_completion_ros.geometry.compiled import compiled, f32, inlined
from liver_completion_ros.geometry.distance_field import DistanceField
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.transforms import unit
from liver_completion_ros.registration.prior import Prior

_FACET_MM = 3.5  # how far a vertex's tangent plane stands for the surface
_HIDDEN_COST_MM2 = 400.0
_HUBS, _NEIGHBOURS, _INDEX_BITS, _SETTLED = 768, 16, 1023, -2
_NO_COST: Any = np.int32(2**31 - 1)
_Six = tuple[float, float, float, float, float, float]  # a place and a direction


class Model(NamedTuple):
    """The prior at the vertices of its surface, laid out for compiled code."""

    vertices: np.ndarray  # (v, 3)
    normals: np.ndarray  # (v, 3)
    vertex_modes: np.ndarray  # (v, 3, modes)
    normal_modes: np.ndarray  # (v, 3, modes)
    neighbours: np.ndarray  # (v, k), each among its own
    hubs: np.ndarray  # evenly spread vertices, from which a walk can reach any other
    table: np.ndarray  # (v, 6): the places and normals again, small enough to stay in the cache
    hub_columns: np.ndarray  # (6, hubs): the hubs' rows of that


class _Out(NamedTuple):
    distances: np.ndarray
    directions: np.ndarray
    at_rest: np.ndarray  # This and the next are scratch.
    targets: np.ndarray


def build_model(prior: Prior, field: DistanceField) -> Model:
    vertices = prior.surface.vertices
    normals = unit(field.gradient(vertices))
    # To first order a normal n turns into n - grad(u . n), once brought back to unit length.
    reach = prior.grid.spacing_mm / 3
    changes = (prior.modes_at(vertices + step) - prior.modes_at(vertices - step) for step in reach * np.eye(3))
    slopes = [np.einsum("vi,vik->vk", normals.astype(np.float32), each) for each in changes]
    hubs = np.resize(spread_evenly(vertices, _HUBS), _HUBS)
    vertex_modes, normal_modes = prior.modes_at(vertices), np.stack(slopes, axis=1) / np.float32(-2 * reach)
    for column, heights in enumerate(_smear(prior.surface, normals), 1):
        vertex_modes[..., column] = heights[:, None] * normals
        smeared = prior.surface.with_vertices(vertices + 0.1 * vertex_modes[..., column])
        normal_modes[..., column] = np.clip((smeared.vertex_normals - prior.surface.vertex_normals) / 0.1, -0.7, 0.7)
    neighbours = KDTree(vertices).query(vertices, _NEIGHBOURS)[1].astype(np.uint32)
    table = np.hstack([vertices, normals], dtype=f32)
    return Model(vertices, normals, vertex_modes, normal_modes, neighbours, hubs, table, table[hubs].T.copy())


def _smear(surface: Surface, normals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How far blurring the surface raises each vertex in a crease, and lowers each on a ridge."""
    edges = surface.faces.ravel(), np.roll(surface.faces, 1, axis=1).ravel()
    links = csr_matrix((np.ones(surface.faces.size), edges))
    blurred = surface.vertices
    for _ in range(10):
        blurred = links @ blurred / np.maximum(links.sum(axis=1).A, 1)
    heights = np.einsum("ij,ij->i", blurred - surface.vertices, normals)
    return np.maximum(heights, 0), np.minimum(heights, 0)


@compiled
def match(
    model: Model, points: np.ndarray, a: np.ndarray, facing: np.ndarray, under: np.ndarray, afresh: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Each point's signed distance to the liver deformed by `a`, and the direction in which it grows.

    `under` holds each point's vertex (-1 at first) and is updated. Vertices turned away from `facing` cost extra,
    so that a thin lobe is not matched from behind. Unless `afresh`, the search only walks on from the last vertex.
    """
    out = _Out(np.empty(len(points)), np.empty_like(points), np.empty_like(points), under.copy())
    _find(model, points, a.astype(f32), facing, under, afresh, out)
    _measure(model, a.astype(f32), under, out)
    return out.distances, out.directions


@compiled
def deformed(model: Model, vertices: np.ndarray, a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """These vertices of the liver deformed by `a`, and their normals, which are only nearly of length one."""
    places, normals, a = np.empty((len(vertices), 3)), np.empty((len(vertices), 3)), a.astype(f32)
    for i, vertex in enumerate(vertices):
        for axis in range(3):
            places[i, axis] = model.vertices[vertex, axis] + _blend(model.vertex_modes, vertex, axis, a)
            normals[i, axis] = model.normals[vertex, axis] + _blend(model.normal_modes, vertex, axis, a)
    return places, normals


@inlined
def _find(
    model: Model, points: np.ndarray, a: np.ndarray, facing: np.ndarray, under: np.ndarray, afresh: bool, out: _Out
) -> None:
    """Each step is a loop of its own, so that many points wait for their modes from memory at once."""
    at_rest, targets = out.at_rest, out.targets
    for i in range(len(points)):
        _take_back(model, points, i, under[i], a, at_rest)
    for walk in range(3):
        for i in range(len(points)):
            if targets[i] == _SETTLED:
                continue
            point = f32(at_rest[i, 0]), f32(at_rest[i, 1]), f32(at_rest[i, 2])
            query, start = (*point, f32(facing[0]), f32(facing[1]), f32(facing[2])), under[i]
            if walk == 0 and (afresh or start < 0):
                hub = _walk(model, _best_hub(model, query), query)
                if start < 0 or _cost(_row(model.table, hub), query) < _cost(_row(model.table, start), query):
                    start = hub
            vertex = _walk(model, start, query)
            targets[i] = _SETTLED if vertex == under[i] else vertex
        for i in range(len(points)):
            if targets[i] != _SETTLED:
                under[i] = targets[i]
                _take_back(model, points, i, under[i], a, at_rest)


@inlined
def _measure(model: Model, a: np.ndarray, under: np.ndarray, out: _Out) -> None:
    distances, normals, offsets = out.distances, out.directions, out.at_rest
    for i in range(len(under)):
        for axis in range(3):
            normals[i, axis] = model.normals[under[i], axis] + _blend(model.normal_modes, under[i], axis, a)
            offsets[i, axis] -= model.vertices[under[i], axis]
    for i in range(len(under)):
        length = height = offset_squared = 0.0
        for axis in range(3):
            length += normals[i, axis] ** 2
            height += normals[i, axis] * offsets[i, axis]
            offset_squared += offsets[i, axis] ** 2
        length = np.sqrt(length) + 1e-9
        height /= length
        # Past an edge the tangent plane is no longer the surface: the way to its rim counts too.
        sideways = np.sqrt(max(offset_squared - height**2, 1e-12))
        beyond = max(sideways - _FACET_MM, 0.0)
        distances[i] = np.copysign(np.sqrt(height**2 + beyond**2), height)
        along = beyond / sideways / distances[i] if beyond > 0 else 0.0
        across = height / distances[i] - along * height if beyond > 0 else 1.0
        for axis in range(3):
            out.directions[i, axis] = across * normals[i, axis] / length + along * offsets[i, axis]


@inlined
def _blend(modes: np.ndarray, vertex: int, axis: int, a: np.ndarray) -> np.float32:
    total = np.float32(0)
    for k in range(len(a)):
        total += modes[vertex, axis, k] * a[k]
    return total


@inlined
def _take_back(model: Model, points: np.ndarray, i: int, vertex: int, a: np.ndarray, out: np.ndarray) -> None:
    """Undoes the deformation, as it is at the point's vertex."""
    for axis in range(3):
        out[i, axis] = points[i, axis] - (_blend(model.vertex_modes, vertex, axis, a) if vertex >= 0 else 0.0)


@inlined
def _walk(model: Model, vertex: int, query: _Six) -> int:
    """Downhill, from neighbour to neighbour."""
    last = _NO_COST
    while True:
        least = _NO_COST
        for k in range(_NEIGHBOURS):
            least = min(least, np.int32(_cost(_row(model.table, model.neighbours[vertex, k]), query) | k))
        if least & _INDEX_BITS == 0 or least >= last:
            return vertex
        last, vertex = np.int32(least & ~_INDEX_BITS), int(np.int64(model.neighbours[vertex, least & _INDEX_BITS]))


@inlined
def _best_hub(model: Model, query: _Six) -> int:
    least, rows = _NO_COST, model.hub_columns.T
    for k in range(_HUBS):
        least = min(least, np.int32(_cost(_row(rows, k), query) | k))
    return model.hubs[least & _INDEX_BITS]


@inlined
def _row(table: np.ndarray, k: int) -> _Six:
    return table[k, 0], table[k, 1], table[k, 2], table[k, 3], table[k, 4], table[k, 5]


@inlined
def _cost(vertex: _Six, query: _Six) -> int:
    """As its bits, which order as it does. With an index in the lowest, a search is a minimum, and vectorises."""
    dx, dy, dz = vertex[0] - query[0], vertex[1] - query[1], vertex[2] - query[2]
    hidden = max(f32(-0.35) - vertex[3] * query[3] - vertex[4] * query[4] - vertex[5] * query[5], f32(0))
    bits = f32(dx * dx + dy * dy + dz * dz + f32(_HIDDEN_COST_MM2) * hidden * hidden).view(np.int32)
    return bits & (_NO_COST - _INDEX_BITS)
