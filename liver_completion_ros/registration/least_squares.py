"""Compiled linear algebra for small, dense least squares. The loops stand where numba's broadcasting is slow."""

import numpy as np

from liver_completion_ros.geometry.compiled import compiled, f32, inlined

_ROUNDING = 4e-6  # outweighs float32's error in the normal equations, so that they stay positive definite


@compiled
def scaled(rows: np.ndarray, factors: np.ndarray) -> np.ndarray:
    product = np.empty_like(rows)
    for i in range(len(rows)):
        for k in range(rows.shape[1]):
            product[i, k] = factors[i] * rows[i, k]
    return product


@compiled
def normal_matrix(rows: np.ndarray, precision: np.ndarray) -> np.ndarray:
    """J'J, with the prior's precision on its diagonal."""
    hessian = (rows.T @ rows).astype(np.float64)
    for k in range(len(hessian)):
        hessian[k, k] += precision[k] + _ROUNDING * hessian[k, k]
    return hessian


@compiled
def variances_of(root: np.ndarray) -> np.ndarray:
    """The diagonal of W'W."""
    sums = np.zeros(len(root), f32)
    for i in range(len(root)):
        for k in range(len(root)):
            sums[k] += root[i, k] * root[i, k]
    return sums.astype(np.float64)


@compiled
def inverse_root(hessian: np.ndarray) -> tuple[np.ndarray, float]:
    """The lower-triangular W with W'W = inverse(hessian), and ln det hessian."""
    lower = np.linalg.cholesky(hessian).astype(f32)
    root = np.eye(len(lower), dtype=f32)
    _substitute(lower, root)
    return root, 2 * np.log(np.diag(lower).astype(np.float64)).sum()


@inlined
def _substitute(lower: np.ndarray, root: np.ndarray) -> None:
    """Turns the identity in `root` into the inverse of `lower`."""
    for i in range(len(lower)):
        for k in range(0, i - 3, 4):
            a, b, c, d = lower[i, k], lower[i, k + 1], lower[i, k + 2], lower[i, k + 3]
            for j in range(np.uint64(min((k | 15) + 1, len(root)))):  # on into the zeros, to fill a SIMD register
                root[i, j] -= a * root[k, j] + b * root[k + 1, j] + c * root[k + 2, j] + d * root[k + 3, j]
        for k in range(i // 4 * 4, i):
            for j in range(np.uint64(k + 1)):
                root[i, j] -= lower[i, k] * root[k, j]
        for j in range(np.uint64(i + 1)):
            root[i, j] /= lower[i, i]
