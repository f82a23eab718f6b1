"""Reading intra-operative scans from files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from liver_completion_ros.errors import InputError
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.patient.anatomy import RAS_TO_LPS
from liver_completion_ros.patient.files import first_bytes
from liver_completion_ros.patient.headers import checked_header
from liver_completion_ros.patient.meshes import MESH_SUFFIXES, read_mesh
from liver_completion_ros.patient.tables import MM_PER_UNIT, read_table

TEXT_SUFFIXES = (".xyz", ".xyzn", ".xyzrgb", ".csv", ".tsv", ".txt", ".asc", ".pts")
SMALLEST_SCAN_MM = 10.0
MAX_MESH_SAMPLES = 200_000


@dataclass(frozen=True, eq=False)
class Scan:
    points: np.ndarray  # (n, 3) mm, all finite; there may be none
    scale: (
        np.ndarray
    )  # (3,): takes a position written as the file writes them, such as the camera's, to `points`' frame
    notes: list[str]  # each conversion that the user did not ask for


def read_scan(path: Path | str, units: str | None = None) -> np.ndarray:
    """The scan's valid points in mm."""
    return open_scan(path, units).points


def open_scan(path: Path | str, units: str | None = None) -> Scan:
    """A cloud's valid points, or points that cover a mesh evenly. A file marked as RAS is turned to LPS.

    With no `units` the file is in mm, unless its header says otherwise or it is too small to be a scan in mm.
    """
    if units not in (None, "mm", "m"):
        raise InputError(f"the units of a scan are mm or m, not {units!r}")
    surface, was_ras, declared_mm_per_unit = _read(Path(path))
    finite, zero = np.isfinite(surface.vertices).T, (surface.vertices == 0).T
    valid, at_origin = finite[0] & finite[1] & finite[2], zero[0] & zero[1] & zero[2]  # far quicker than `all`
    if at_origin.sum() > 1:  # Many depth cameras write a pixel with no return as zeros.
        valid &= ~at_origin
    points = surface.vertices if valid.all() else surface.vertices.compress(valid, axis=0)

    notes = ["turned from RAS to LPS"] if was_ras else []
    mm_per_unit = MM_PER_UNIT[units] if units else declared_mm_per_unit or 1.0
    if declared_mm_per_unit not in (None, mm_per_unit):
        raise InputError(f"{path}: its header gives another unit than {units}")
    if not units and not declared_mm_per_unit and 0 < _width(points) < SMALLEST_SCAN_MM:
        mm_per_unit = 1000.0
        notes.append("read as metres, being too small for a scan in millimetres")

    mesh = Surface(surface.vertices, surface.faces[valid[surface.faces].all(axis=1)])
    if len(mesh.faces) and 1 < mesh.area_mm2 * mm_per_unit**2 < np.inf:
        points = _cover(mesh.with_vertices(mesh.vertices * mm_per_unit))
    elif mm_per_unit != 1:
        points = points * mm_per_unit
    return Scan(points, mm_per_unit * (RAS_TO_LPS if was_ras else np.ones(3)), notes)


def _read(path: Path) -> tuple[Surface, bool, float | None]:
    suffix, no_faces = path.suffix.lower(), np.empty((0, 3), int)
    if suffix in MESH_SUFFIXES:
        mesh = read_mesh(path)
        return mesh.surface, mesh.was_ras, None
    if suffix == ".pcd":
        return Surface(_read_pcd(path), no_faces), False, None
    if suffix in TEXT_SUFFIXES:
        table = read_table(path, of_landmarks=False)
        return Surface(table.points * (RAS_TO_LPS if table.is_ras else 1), no_faces), table.is_ras, table.mm_per_unit
    first_bytes(path)
    raise InputError(f"{path}: not a kind of scan that can be read; use PLY, PCD, XYZ, CSV, STL, OBJ, VTK or VTP")


def _read_pcd(path: Path) -> np.ndarray:
    header = {words[0]: words[1:] for words in map(bytes.split, checked_header(path).splitlines()) if words}
    if header[b"POINTS"] == [b"0"]:
        return np.empty((0, 3))
    import open3d as o3d

    # Open3D's older reader gives zeros for binary doubles, and its newer one crashes on PCL's padding fields.
    sizes = dict(zip(header.get(b"FIELDS", []), header.get(b"SIZE", []), strict=False))
    has_doubles = sizes.get(b"x") == b"8" and header[b"DATA"] != [b"ascii"]
    if has_doubles and (b"_" in sizes or set(header.get(b"COUNT", [])) - {b"1"}):
        raise InputError(f"{path}: 8-byte coordinates with padding or array fields cannot be read; save it as PLY")
    io: Any = o3d.t.io if has_doubles else o3d.io
    with o3d.utility.VerbosityContextManager(o3d.utility.VerbosityLevel.Error):
        cloud = io.read_point_cloud(str(path), format="pcd")
    if cloud.is_empty():
        raise InputError(f"{path}: truncated or damaged: it cannot be read as PCD with the fields x, y and z")
    return np.array(cloud.point.positions.numpy() if has_doubles else cloud.points)


def _width(points: np.ndarray) -> float:
    """Twice the distance from the centre that holds most of the points, so a few wild ones do not count."""
    if not len(points):
        return 0.0
    points = points[:: len(points) // 10_000 + 1]
    return 2 * float(np.quantile(np.linalg.norm(points - np.median(points, axis=0), axis=1), 0.9))


def _cover(mesh: Surface) -> np.ndarray:
    """About a point to a square millimetre, whatever the triangles' sizes. They move with the mesh."""
    count = min(round(mesh.area_mm2), MAX_MESH_SAMPLES)
    steps = np.arange(count) + 0.5
    faces = np.searchsorted(np.cumsum(mesh.face_areas), steps * mesh.area_mm2 / count)
    # The R2 sequence spreads any run of consecutive samples evenly over a square, which folds into a triangle.
    weights = np.outer(steps, [0.7548776662466927, 0.5698402909980532]) % 1
    weights = np.where(weights.sum(axis=1, keepdims=True) > 1, 1 - weights, weights)
    a, b, c = np.moveaxis(mesh.vertices[mesh.faces[faces]], 1, 0)
    return a + weights[:, :1] * (b - a) + weights[:, 1:] * (c - a)
