"""The surface that tracking follows, and the rigid fit of one frame to it.

No model matches a scan exactly, and on a smooth organ a fit to the bare model slides whenever part of the view is
hidden. So the template is the registered model plus what was left over at registration, as an offset along each
vertex's normal. Any part of the view then asks for the same pose. It never changes, so errors cannot add up.
"""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from liver_completion_ros.geometry.compiled import compiled, inlined
from liver_completion_ros.geometry.cropping import thin
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.transforms import apply, cross_matrices, invert, rigid, turned_covariance, unit
from liver_completion_ros.registration.icp import advance, solve_step
from liver_completion_ros.registration.visibility import FAR, INSIDE, MATCHED, UNSURE, Sight, look

CELL_MM = 2.5
REACH_MM = 15.0
MOST_FITTED_POINTS = 3000
MOST_ITERATIONS = 30
LEAST_GATE_MM = 5.0
LEVER_MM = 70.0  # turns a rotation into a length
OFFSET_NEIGHBOURS = 12
REGION_MM = 16.0  # residuals that agree over this length are misfit; the rest is noise
CORRELATION_MM = 40.0  # over which misfit errs the same way
STAND_IN_CAMERA_MM = 500.0
_TO_MM = np.repeat([1.0, LEVER_MM], 3)


@dataclass(frozen=True, eq=False)
class FrameFit:
    T_scan_preop: np.ndarray
    sight: Sight
    noise_mm: float
    misfit_mm: float
    pivot: np.ndarray
    covariance: np.ndarray  # 6x6 in the scan's frame: translation in mm, then rotation about `pivot` in rad

    def covariance_at(self, points: np.ndarray) -> np.ndarray:
        """(n, 6, 6) for frames fixed to the liver at `points` of the scan: position, then rotation."""
        jacobians = np.tile(np.eye(6), (len(points), 1, 1))
        jacobians[:, :3, 3:] = cross_matrices(self.pivot - points)
        return jacobians @ self.covariance @ jacobians.transpose(0, 2, 1)


class Template:
    def __init__(self, shape: Surface, T_scan_preop: np.ndarray, patch: np.ndarray) -> None:
        """`shape` is in the pre-operative frame; `patch` holds the points that it was registered to."""
        self._vertices = np.ascontiguousarray(shape.vertices, float)
        self.centre = self._vertices.mean(axis=0)
        self._origin = self._vertices.min(axis=0) - REACH_MM - 2 * CELL_MM
        cells = ((self._vertices.max(axis=0) - self._origin + REACH_MM) / CELL_MM).astype(int) + 3
        self._grid = _nearest_vertices(self._vertices - self._origin, np.full(cells, -1, np.int32))
        # One row a vertex: position, normal, offset, and whether the offset was measured.
        self._table = np.column_stack([self._vertices, shape.vertex_normals, np.zeros((len(self._vertices), 2))])
        regions = np.floor((self._vertices - self._origin) / REGION_MM).astype(int)
        self._regions = np.unique(regions @ [1 << 20, 1 << 10, 1], return_inverse=True)[1]
        self._stand_in_camera: np.ndarray | None = None

        points = apply(invert(T_scan_preop), thin(patch, 2 * MOST_FITTED_POINTS))
        vertices, heights = self._associate(points)
        near = vertices >= 0
        self._patch_points, self._patch_normals = points[near], self._table[vertices[near], 3:6]
        self.offset_rms_mm, self.gate_mm = 0.0, LEAST_GATE_MM
        if near.sum() > OFFSET_NEIGHBOURS:
            self._measure_offsets(vertices[near], heights[near])
            scatter = 1.5 * np.median(np.abs(heights[near] - self._table[vertices[near], 6]))
            self.gate_mm = float(np.clip(4 * scatter, LEAST_GATE_MM, REACH_MM))
            self._anchor(vertices[near], heights[near])

    def _measure_offsets(self, vertices: np.ndarray, heights: np.ndarray) -> None:
        feet = self._patch_points - heights[:, None] * self._patch_normals
        # The normal is a coordinate too, to keep the two faces of a thin edge apart.
        places, wanted = np.hstack([feet, 8 * self._patch_normals]), self._table[:, :6] * [1, 1, 1, 8, 8, 8]
        distances, neighbours = KDTree(places).query(wanted, OFFSET_NEIGHBOURS, distance_upper_bound=2 * REACH_MM)
        spacing = np.median(np.minimum(distances[vertices, 3], REACH_MM))
        measured = (distances[:, 0] < max(spacing, 4.0)) & np.isfinite(distances[:, 3])
        around = np.append(heights, np.nan)[neighbours[measured]]
        agreeing = np.abs(around - np.nanmedian(around, axis=1, keepdims=True)) < LEAST_GATE_MM
        offsets = np.where(agreeing, around, 0).sum(axis=1) / np.maximum(agreeing.sum(axis=1), 1)
        self._table[measured, 6], self._table[measured, 7] = offsets, 1
        self.offset_rms_mm = float(np.sqrt(np.mean(self._table[vertices, 6] ** 2)))

    def _anchor(self, vertices: np.ndarray, heights: np.ndarray) -> None:
        """Smoothing leaves the offsets a little pull. Take it out, so that the patch asks for its registered pose."""
        normals = self._table[:, 3:6]
        rigid_moves = np.hstack([normals, np.cross(self._vertices - self.centre, normals)])
        for _ in range(3):
            residuals = heights - self._table[vertices, 6]
            roots = np.maximum(1 - (residuals / self.gate_mm) ** 2, 0) * self._table[vertices, 7]  # of Tukey's weights
            pull = np.linalg.lstsq(roots[:, None] * rigid_moves[vertices], roots * residuals, rcond=None)[0]
            self._table[:, 6] += rigid_moves @ pull

    def faces(self, camera_preop: np.ndarray) -> bool:
        """Whether a camera at this place could have seen the patch."""
        cosines = np.einsum("ij,ij->i", self._patch_normals, unit(camera_preop - self._patch_points))
        return len(cosines) > 0 and bool(np.mean(cosines > -0.1) > 0.95)

    def stand_in_for_camera(self) -> None:
        """For a scan whose origin is no camera: from now on, look at the patch from straight in front of it."""
        self._stand_in_camera = self.centre + STAND_IN_CAMERA_MM * unit(self._patch_normals.sum(axis=0))

    def camera(self, T_scan_preop: np.ndarray, viewpoint: np.ndarray) -> np.ndarray:
        """In the scan's frame."""
        return viewpoint if self._stand_in_camera is None else apply(T_scan_preop, self._stand_in_camera)

    def fit(self, points: np.ndarray, viewpoint: np.ndarray, T_start: np.ndarray, wide: bool = False) -> FrameFit:
        """Robust point-to-plane ICP from `T_start`. A `wide` one first reaches for points that have moved far."""
        pivot = apply(T_start, self.centre)
        if wide:
            nearby = np.einsum("ij,ij->i", points - pivot, points - pivot) < np.ptp(self._vertices, axis=0).max() ** 2
            gates = np.concatenate(
                [np.linspace(REACH_MM, self.gate_mm, 4).repeat(5), np.full(MOST_ITERATIONS, self.gate_mm)]
            )
        else:
            nearby = self._associate(_moved(invert(T_start), points))[0] >= 0
            gates = np.full(MOST_ITERATIONS, self.gate_mm)
        centred = points.take(thin(np.flatnonzero(nearby), MOST_FITTED_POINTS), axis=0) - pivot
        before = invert(T_start) @ rigid(np.eye(3), pivot)
        after = before.copy()
        information, variance = _fit(centred, after, self._grid, self._origin, self._table, gates)
        T_scan_preop = rigid(np.eye(3), pivot) @ invert(_steadied(before, after, information / variance))
        return self.judge(points, viewpoint, T_scan_preop)

    def judge(self, points: np.ndarray, viewpoint: np.ndarray, T_scan_preop: np.ndarray) -> FrameFit:
        """How well a pose suits a frame. Every point is heard, not only those that were fitted."""
        T_preop_scan = invert(T_scan_preop)
        local = _moved(T_preop_scan, points)
        kinds, sums, information = _sort_points(
            local, self._grid, self._origin, self._table, self._regions, self.centre, self.gate_mm
        )
        sight = look(
            self._vertices, local, kinds, apply(T_preop_scan, self.camera(T_scan_preop, viewpoint)), self.gate_mm
        )
        noise_mm, misfit_mm = _noise_and_misfit(sums)
        # Noise, this frame's and the template's, averages out over the points; misfit only over a few broad areas.
        count, areas = max(sight.matched, 1), max(sight.seen_mm2 / CORRELATION_MM**2, 1.0)
        information = information + np.diag(_TO_MM**2) * 1e-6 * count
        covariance = (2 * noise_mm**2 + misfit_mm**2 * count / areas) * np.linalg.inv(information)
        covariance = turned_covariance(covariance, T_scan_preop[:3, :3])
        return FrameFit(T_scan_preop, sight, noise_mm, misfit_mm, apply(T_scan_preop, self.centre), covariance)

    def _associate(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return _associate(points, self._grid, self._origin, self._table)


def _steadied(before: np.ndarray, after: np.ndarray, information: np.ndarray) -> np.ndarray:
    """Take in full each part of a step that stands out of the noise, and little of the rest.

    That stills the directions in which a smooth surface can slide, and unlike a low-pass filter does not lag.
    """
    turn = after[:3, :3] @ before[:3, :3].T
    cayley = (
        2 * np.array([turn[2, 1] - turn[1, 2], turn[0, 2] - turn[2, 0], turn[1, 0] - turn[0, 1]]) / (1 + np.trace(turn))
    )
    strengths, directions = np.linalg.eigh(information / np.outer(_TO_MM, _TO_MM))
    parts = directions.T @ (_TO_MM * np.concatenate([after[:3, 3] - before[:3, 3], cayley]))
    significance = parts**2 * np.maximum(strengths, 0)
    steadied = np.eye(4)
    step = directions @ (parts * (significance + 1) / (significance + 10)) / _TO_MM
    advance(before, step[:3], step[3:], steadied)
    return steadied


def _noise_and_misfit(sums: np.ndarray) -> tuple[float, float]:
    """Split the residuals' variance into what is shared within a region and what is not (a one-way ANOVA)."""
    counts, totals, squares = sums[sums[:, 0] > 1].T
    if len(counts) == 0:
        return 0.0, REACH_MM
    between = (totals**2 / counts).sum()
    noise = max(squares.sum() - between, 0.0) / (counts.sum() - len(counts))
    return float(np.sqrt(noise)), float(np.sqrt(max(between - len(counts) * noise, 0.0) / counts.sum()))


@compiled
def _nearest_vertices(vertices: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """Fill in the nearest vertex of each cell that has one within reach."""
    best = np.full(grid.shape, REACH_MM**2, np.float32)
    reach = int(REACH_MM / CELL_MM)
    for v in range(len(vertices)):
        x, y, z = vertices[v, 0], vertices[v, 1], vertices[v, 2]
        a, b, c = int(x / CELL_MM), int(y / CELL_MM), int(z / CELL_MM)
        for i in range(a - reach, a + reach + 1):
            for j in range(b - reach, b + reach + 1):
                across = ((i + 0.5) * CELL_MM - x) ** 2 + ((j + 0.5) * CELL_MM - y) ** 2
                for k in range(c - reach, c + reach + 1):
                    squared = across + ((k + 0.5) * CELL_MM - z) ** 2
                    if squared < best[i, j, k]:
                        best[i, j, k], grid[i, j, k] = squared, v
    return grid


@compiled
def _moved(T: np.ndarray, points: np.ndarray) -> np.ndarray:
    """`apply`, several times as fast on a whole frame."""
    moved = np.empty((len(points), 3))
    for n in range(len(points)):
        for i in range(3):
            moved[n, i] = T[i, 0] * points[n, 0] + T[i, 1] * points[n, 1] + T[i, 2] * points[n, 2] + T[i, 3]
    return moved


@inlined
def _height(x: float, y: float, z: float, grid: np.ndarray, origin: np.ndarray, table: np.ndarray) -> tuple[int, float]:
    """A point's nearest vertex, or -1, and its height above that vertex's tangent plane.

    No vertex reaches the grid's border, so a point beyond it may as well be on it.
    """
    i = min(max(int((x - origin[0]) / CELL_MM), 0), grid.shape[0] - 1)
    j = min(max(int((y - origin[1]) / CELL_MM), 0), grid.shape[1] - 1)
    k = min(max(int((z - origin[2]) / CELL_MM), 0), grid.shape[2] - 1)
    v = grid[i, j, k]
    dx, dy, dz = x - table[v, 0], y - table[v, 1], z - table[v, 2]
    height = dx * table[v, 3] + dy * table[v, 4] + dz * table[v, 5]
    beside_an_edge = dx * dx + dy * dy + dz * dz - height * height > (3 * CELL_MM) ** 2
    return -1 if beside_an_edge else v, height


@compiled
def _associate(
    points: np.ndarray, grid: np.ndarray, origin: np.ndarray, table: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    vertices, heights = np.empty(len(points), np.int64), np.empty(len(points))
    for n in range(len(points)):
        vertices[n], heights[n] = _height(points[n, 0], points[n, 1], points[n, 2], grid, origin, table)
    return vertices, heights


@inlined
def _accumulate(
    normal: np.ndarray, x: float, y: float, z: float, table: np.ndarray, v: int, residual: float, weight: float
) -> None:
    """Add a point at (x, y, z) from the pivot to [J'J | J'r]."""
    nx, ny, nz = table[v, 3], table[v, 4], table[v, 5]
    row = (nx, ny, nz, y * nz - z * ny, z * nx - x * nz, x * ny - y * nx, residual)
    for i in range(6):
        for j in range(7):
            normal[i, j] += weight * row[i] * row[j]


@compiled
def _fit(
    points: np.ndarray, pose: np.ndarray, grid: np.ndarray, origin: np.ndarray, table: np.ndarray, gates: np.ndarray
) -> tuple[np.ndarray, float]:
    """Gauss-Newton with Tukey's weights, one step a gate. Moves `pose`; returns J'J and the residuals' variance."""
    normal, factor, step = np.zeros((6, 7)), np.empty((6, 7)), np.empty(6)
    total = squares = 0.0
    for gate in gates:
        normal[:] = total = squares = 0.0
        for n in range(len(points)):
            x = pose[0, 0] * points[n, 0] + pose[0, 1] * points[n, 1] + pose[0, 2] * points[n, 2]
            y = pose[1, 0] * points[n, 0] + pose[1, 1] * points[n, 1] + pose[1, 2] * points[n, 2]
            z = pose[2, 0] * points[n, 0] + pose[2, 1] * points[n, 1] + pose[2, 2] * points[n, 2]
            v, height = _height(x + pose[0, 3], y + pose[1, 3], z + pose[2, 3], grid, origin, table)
            residual = height - table[v, 6]
            if v >= 0 and table[v, 7] > 0 and abs(residual) < gate:
                weight = (1 - (residual / gate) ** 2) ** 2
                _accumulate(normal, x, y, z, table, v, residual, weight)
                total += weight
                squares += weight * residual * residual
        moved_mm = solve_step(normal, 1e-4 * total + 0.1, LEVER_MM**2, factor, step)
        advance(pose, step[:3], step[3:], pose)
        gain = -(step * normal[:, 6]).sum()  # the fall in the sum of squares that the step promises
        if gate == gates[-1] and (moved_mm < 0.02 or gain * total < 0.3 * squares):
            break
    return normal[:, :6], (squares + 0.01) / (total + 1)


@compiled
def _sort_points(
    points: np.ndarray,
    grid: np.ndarray,
    origin: np.ndarray,
    table: np.ndarray,
    regions: np.ndarray,
    pivot: np.ndarray,
    gate: float,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each point's kind; of the matched residuals, each region's count, sum and sum of squares; and their J'J."""
    kinds, sums, normal = np.full(len(points), FAR, np.int8), np.zeros((regions.max() + 1, 3)), np.zeros((6, 7))
    for n in range(len(points)):
        x, y, z = points[n, 0], points[n, 1], points[n, 2]
        v, height = _height(x, y, z, grid, origin, table)
        residual = height - table[v, 6]
        if v < 0:
            continue
        if table[v, 7] == 0:  # not seen at registration, so the model is less sure here
            kinds[n] = UNSURE if abs(height) < 2 * gate else FAR
        elif abs(residual) < gate:
            kinds[n] = MATCHED
            sums[regions[v], 0] += 1
            sums[regions[v], 1] += residual
            sums[regions[v], 2] += residual * residual
            _accumulate(normal, x - pivot[0], y - pivot[1], z - pivot[2], table, v, residual, 1.0)
        elif residual < 0:  # still outside the model, it has only uncovered what an instrument hid at registration
            kinds[n] = INSIDE if height < -gate / 2 else UNSURE
    return kinds, sums, normal[:, :6]
