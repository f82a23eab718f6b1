"""Finds, for each scanned point, the place on the deformed liver that it was measured from."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_matrix
from scipy.spatial import KDTree

from liver_completion_ros.geometry.clouds import spread_evenly
from liver_completion_ros.geometry.compiled import arg_least, compiled, f32, helper, inlined
from liver_completion_ros.geometry.distance_field import DistanceField
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.transforms import unit
from liver_completion_ros.registration.prior import Prior

_FACET_MM = 3.5  # how far a vertex's tangent plane stands for the surface
_HIDDEN_COST_MM2 = 400.0


class Model(NamedTuple):
    """The prior at the vertices of its surface, laid out for compiled code."""

    vertices: np.ndarray  # (v, 3)
    normals: np.ndarray  # (v, 3)
    vertex_modes: np.ndarray  # (v, 3, modes)
    normal_modes: np.ndarray  # (v, 3, modes)
    neighbours: np.ndarray  # (v, k)
    hubs: np.ndarray  # evenly spread vertices, from which a walk can reach any other
    hub_columns: np.ndarray  # (6, hubs): their places and normals


class _Out(NamedTuple):
    distances: np.ndarray
    directions: np.ndarray
    at_rest: np.ndarray  # This and the next two are scratch.
    normal: np.ndarray
    costs: np.ndarray


def build_model(prior: Prior, field: DistanceField) -> Model:
    vertices = prior.surface.vertices
    normals = unit(field.gradient(vertices))
    # To first order a normal n turns into n - grad(u . n), once brought back to unit length.
    reach = prior.grid.spacing_mm / 3
    changes = (prior.modes_at(vertices + step) - prior.modes_at(vertices - step) for step in reach * np.eye(3))
    slopes = [np.einsum("vi,vik->vk", normals.astype(np.float32), each) for each in changes]
    hubs = spread_evenly(vertices, 768)
    vertex_modes, normal_modes = prior.modes_at(vertices), np.stack(slopes, axis=1) / np.float32(-2 * reach)
    for column, heights in enumerate(_smear(prior.surface, normals), 1):
        vertex_modes[..., column] = heights[:, None] * normals
        smeared = prior.surface.with_vertices(vertices + 0.1 * vertex_modes[..., column])
        normal_modes[..., column] = np.clip((smeared.vertex_normals - prior.surface.vertex_normals) / 0.1, -0.7, 0.7)
    neighbours = KDTree(vertices).query(vertices, 17)[1][:, 1:].astype(np.int32)
    columns = np.ascontiguousarray(np.hstack([vertices, normals])[hubs].T, dtype=np.float32)
    return Model(vertices, normals, vertex_modes, normal_modes, neighbours, hubs, columns)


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
    out = _Out(np.empty(len(points)), np.empty((len(points), 3)), np.empty(3), np.empty(3), model.hubs.astype(f32))
    _match(model, points, a.astype(f32), facing, under, afresh, out)
    return out.distances, out.directions


@helper
def _match(
    model: Model, points: np.ndarray, a32: np.ndarray, facing: np.ndarray, under: np.ndarray, afresh: bool, out: _Out
) -> None:
    distances, directions, at_rest, normal, costs = out
    for i in range(len(points)):
        vertex = under[i]
        _take_back(model, points[i], vertex, a32, at_rest)
        if afresh or vertex < 0:
            hub = _walk(model, _best_hub(model, at_rest, facing, costs), at_rest, facing)
            if vertex < 0 or _cost(model, hub, at_rest, facing) < _cost(model, vertex, at_rest, facing):
                vertex = hub
        for _ in range(3):
            vertex = _walk(model, vertex, at_rest, facing)
            if vertex == under[i]:
                break
            under[i] = vertex
            _take_back(model, points[i], vertex, a32, at_rest)

        length = height = offset_squared = 0.0
        for axis in range(3):
            normal[axis] = model.normals[vertex, axis] + _blend(model.normal_modes, vertex, axis, a32)
            at_rest[axis] -= model.vertices[vertex, axis]
            length += normal[axis] ** 2
            height += normal[axis] * at_rest[axis]
            offset_squared += at_rest[axis] ** 2
        length = np.sqrt(length) + 1e-9
        height /= length
        # Past an edge the tangent plane is no longer the surface: the way to its rim counts too.
        sideways = np.sqrt(max(offset_squared - height**2, 1e-12))
        beyond = max(sideways - _FACET_MM, 0.0)
        distances[i] = np.copysign(np.sqrt(height**2 + beyond**2), height)
        along = beyond / sideways / distances[i] if beyond > 0 else 0.0
        across = height / distances[i] - along * height if beyond > 0 else 1.0
        for axis in range(3):
            directions[i, axis] = across * normal[axis] / length + along * at_rest[axis]


@inlined
def _blend(modes: np.ndarray, vertex: int, axis: int, a: np.ndarray) -> np.float32:
    total = np.float32(0)
    for k in range(len(a)):
        total += modes[vertex, axis, k] * a[k]
    return total


@inlined
def _take_back(model: Model, point: np.ndarray, vertex: int, a: np.ndarray, out: np.ndarray) -> None:
    """Undoes the deformation, as it is at the point's vertex."""
    for axis in range(3):
        out[axis] = point[axis] - (_blend(model.vertex_modes, vertex, axis, a) if vertex >= 0 else 0.0)


@inlined
def _cost(model: Model, vertex: int, point: np.ndarray, facing: np.ndarray) -> float:
    squared, hidden = 0.0, -0.35
    for axis in range(3):
        squared += (model.vertices[vertex, axis] - point[axis]) ** 2
        hidden -= model.normals[vertex, axis] * facing[axis]
    return squared + _HIDDEN_COST_MM2 * max(hidden, 0.0) ** 2


@inlined
def _walk(model: Model, vertex: int, point: np.ndarray, facing: np.ndarray) -> int:
    least, last = _cost(model, vertex, point, facing), -1
    while vertex != last:
        last = vertex
        for k in range(model.neighbours.shape[1]):
            cost = _cost(model, model.neighbours[last, k], point, facing)
            if cost < least - 1e-9:
                least, vertex = cost, model.neighbours[last, k]
    return vertex


@helper
def _best_hub(model: Model, point: np.ndarray, facing: np.ndarray, costs: np.ndarray) -> int:
    """`_cost` for every hub, in a form that vectorises."""
    columns, f = model.hub_columns, f32
    x, y, z, fx, fy, fz = f(point[0]), f(point[1]), f(point[2]), f(facing[0]), f(facing[1]), f(facing[2])
    for h in range(len(costs)):
        hidden = max(f(-0.35) - columns[3, h] * fx - columns[4, h] * fy - columns[5, h] * fz, f(0))
        dx, dy, dz = columns[0, h] - x, columns[1, h] - y, columns[2, h] - z
        costs[h] = dx * dx + dy * dy + dz * dz + f(_HIDDEN_COST_MM2) * hidden * hidden
    return model.hubs[arg_least(costs, 1)]
