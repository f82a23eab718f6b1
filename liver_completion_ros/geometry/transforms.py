"""Rigid transforms as 4x4 matrices. `T_a_b` takes points from frame b into frame a."""

import math
from collections.abc import Callable

import numpy as np
from scipy.spatial.transform import Rotation

Move = Callable[[np.ndarray], np.ndarray]  # any map of points, rigid or not
_IDENTITY = np.eye(4)
_CROSS = np.cross(np.eye(3), np.eye(3)[:, None]).reshape(3, 9)


def rigid(rotation: np.ndarray, translation: np.ndarray) -> np.ndarray:
    T = _IDENTITY.copy()
    T[:3, :3] = rotation
    T[:3, 3] = translation
    return T


def apply(T: np.ndarray, points: np.ndarray) -> np.ndarray:
    return points @ T[:3, :3].T + T[:3, 3]


def invert(T: np.ndarray) -> np.ndarray:
    return rigid(T[:3, :3].T, -T[:3, :3].T @ T[:3, 3])


def fit_rigid(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """The least-squares `T_target_source` for paired points (Kabsch); never a mirror."""
    source_mean, target_mean = source.mean(axis=0), target.mean(axis=0)
    u, _, vt = np.linalg.svd((target - target_mean).T @ (source - source_mean))
    rotation = u @ np.diag([1.0, 1.0, np.sign(np.linalg.det(u @ vt))]) @ vt
    return rigid(rotation, target_mean - rotation @ source_mean)


def random_rotations(group: str, count: int, rng: np.random.Generator) -> np.ndarray:
    """(count, 3, 3), uniform over "I" (the identity), "Z" (turns about the z axis) or "SO3" (all)."""
    free = {"I": [0, 0, 0, 1], "Z": [0, 0, 1, 1], "SO3": [1, 1, 1, 1]}[group]  # of a quaternion's x, y, z and w
    return Rotation.from_quat(rng.normal(size=(count, 4)) * free).as_matrix()


def random_rigid(rng: np.random.Generator, reach_mm: float = 300.0) -> np.ndarray:
    """A uniformly random rotation, and a shift of up to `reach_mm` along each axis."""
    return rigid(random_rotations("SO3", 1, rng)[0], rng.uniform(-reach_mm, reach_mm, 3))


def mean_distance(a: np.ndarray, b: np.ndarray) -> float:
    """The mean distance between paired points: the target registration error, where they are targets."""
    return float(lengths(a - b).mean())


def lengths(vectors: np.ndarray) -> np.ndarray:
    """Along the last axis, several times as fast as `np.linalg.norm`."""
    return np.sqrt(np.einsum("...i,...i->...", vectors, vectors))


def polar(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Directions and lengths, along the last axis; a zero vector stays zero."""
    ranges = lengths(vectors)
    return vectors / np.maximum(ranges, 1e-12)[..., None], ranges


def unit(vectors: np.ndarray) -> np.ndarray:
    return polar(vectors)[0]


def cross_matrices(vectors: np.ndarray) -> np.ndarray:
    """For each vector v along the last axis, the matrix that takes w to v x w."""
    return (vectors @ _CROSS).reshape(*vectors.shape, 3)


def frame_along(direction: np.ndarray) -> np.ndarray:
    """A rotation matrix whose third column is `direction`."""
    z = unit(direction)
    crossing = cross_matrices(z)
    x = unit(-crossing[:, np.argmin(np.abs(z))])
    return np.column_stack([x, crossing @ x, z])


def own_frame(points: np.ndarray) -> np.ndarray:
    """`T_given_own`: the points' centroid and principal axes, the flattest last, signed by their first point.

    Work that is done in this frame comes out the same in whichever frame the points were given.
    """
    centred = points - points.mean(axis=0)
    z, _, x = np.linalg.eigh(centred.T @ centred)[1].T
    z, x = (np.copysign(1, axis @ centred[0]) * axis for axis in (z, x))
    return rigid(np.column_stack([x, np.cross(z, x), z]), points.mean(axis=0))


def moved_about(step: np.ndarray, pivot: np.ndarray) -> np.ndarray:
    """The transform that turns about `pivot` by the rotation vector `step[:3]`, and then shifts by `step[3:6]`."""
    crossing, angle = cross_matrices(step[:3]), math.hypot(*step[:3]) + 1e-12  # scipy takes ten times as long
    first, second = math.sin(angle) / angle, 2 * (math.sin(angle / 2) / angle) ** 2
    rotation = np.eye(3) + first * crossing + second * crossing @ crossing
    return rigid(rotation, pivot + step[3:6] - rotation @ pivot)


def step_about(T: np.ndarray, pivot: np.ndarray) -> np.ndarray:
    """The inverse of `moved_about`."""
    sines, cosine = _CROSS @ T[:3, :3].ravel() / 2, (T[:3, :3].trace() - 1) / 2
    if cosine < 0:  # Near a half turn the sines no longer give the axis.
        return np.concatenate([Rotation.from_matrix(T[:3, :3]).as_rotvec(), apply(T, pivot) - pivot])
    sine = math.hypot(*sines) + 1e-12
    return np.concatenate([sines * math.atan2(sine, cosine) / sine, apply(T, pivot) - pivot])
