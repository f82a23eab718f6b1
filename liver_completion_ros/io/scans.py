"""Reading intra-operative scans from files."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from liver_completion_ros.errors import InputError
from liver_completion_ros.files import first_bytes, reading
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.io.colours import as_bytes, as_rgb
from liver_completion_ros.io.limits import check_limit
from liver_completion_ros.io.meshes import MESH_SUFFIXES, NO_FACES, MeshFile, read_mesh
from liver_completion_ros.io.point_lists import read_point_list
from liver_completion_ros.patient.anatomy import RAS_TO_LPS

TEXT_SUFFIXES = (".xyz", ".xyzn", ".xyzrgb", ".csv", ".tsv", ".txt", ".asc", ".pts")
SMALLEST_SCAN_MM = 10.0
MAX_MESH_SAMPLES = 200_000


@dataclass(frozen=True, eq=False)
class Scan:
    points: np.ndarray  # (n, 3) mm, all finite; there may be none
    scale: np.ndarray  # (3,): takes a position as the file writes them, such as the camera's, into `points`' frame
    viewpoint: np.ndarray | None  # the camera's position, if the file says
    notes: list[str]  # each conversion that the user did not ask for
    colours: np.ndarray | None = None  # (n, 3) uint8, if the file has them


def no_scan(units: str | None) -> Scan:
    if units not in (None, "mm", "m"):
        raise InputError(f"the units of a scan are mm or m, not {units!r}")
    return Scan(np.empty((0, 3)), np.full(3, 1000.0 if units == "m" else 1.0), None, [])


def open_scan(path: Path | str, units: str | None = None) -> Scan:
    """A cloud's valid points, or points that cover a mesh evenly. A file marked as RAS is turned to LPS.

    With no `units` the file is in mm, unless its header says otherwise or it is too small to be a scan in mm.
    """
    given_mm_per_unit = float(no_scan(units).scale[2])
    surface, was_ras, _, declared_mm_per_unit, viewpoint, colours = _read(Path(path))
    colours = as_bytes(colours, len(surface.vertices))
    finite, zero = np.isfinite(surface.vertices).T, (surface.vertices == 0).T
    valid, at_origin = finite[0] & finite[1] & finite[2], zero[0] & zero[1] & zero[2]  # far quicker than `all`
    if at_origin.sum() > 1:  # Many depth cameras write a pixel with no return as zeros.
        valid &= ~at_origin
    points = surface.vertices if valid.all() else surface.vertices.compress(valid, axis=0)

    notes = ["turned from RAS to LPS"] if was_ras else []
    mm_per_unit = given_mm_per_unit if units else declared_mm_per_unit or 1.0
    if declared_mm_per_unit not in (None, mm_per_unit):
        raise InputError(f"{path}: its header gives another unit than {units}")
    if not units and not declared_mm_per_unit and 0 < _width(points) < SMALLEST_SCAN_MM:
        mm_per_unit = 1000.0
        notes.append("read as metres, being too small for a scan in millimetres")

    mesh = Surface(surface.vertices, surface.faces[valid[surface.faces].all(axis=1)])
    if len(mesh.faces) and 1 < mesh.area_mm2 * mm_per_unit**2 < np.inf:
        corners, weights = _cover(mesh.with_vertices(mesh.vertices * mm_per_unit))
        points = np.einsum("ij,ijk->ik", weights, mesh.vertices[corners])
        colours = None if colours is None else np.einsum("ij,ijk->ik", weights, colours[corners]).round().astype("u1")
    elif colours is not None:
        colours = colours[valid]
    if mm_per_unit != 1:
        points = points * mm_per_unit
    scale = mm_per_unit * (RAS_TO_LPS if was_ras else np.ones(3))
    return Scan(points, scale, None if viewpoint is None else scale * viewpoint, notes, colours)


def _read(path: Path) -> MeshFile:
    suffix, start = path.suffix.lower(), first_bytes(path)
    if suffix in MESH_SUFFIXES:
        return read_mesh(path)
    if suffix == ".pcd":
        return _read_pcd(path, start)
    if suffix in TEXT_SUFFIXES:
        table = read_point_list(path, of_landmarks=False)
        points = table.points * RAS_TO_LPS if table.declared.is_ras else table.points
        declared, surface = table.declared, Surface(points, NO_FACES)
        return MeshFile(surface, declared.is_ras, mm_per_unit=declared.mm_per_unit, colours=table.colours)
    raise InputError(f"{path}: not a kind of scan that can be read; use PLY, PCD, XYZ, CSV, STL, OBJ, VTK or VTP")


def _read_pcd(path: Path, start: bytes) -> MeshFile:
    with reading(path, "PCD with the fields x, y and z"):
        text = start[: next(re.finditer(rb"\nDATA.*\n?", start)).end()]
        header = {words[0]: words[1:] for words in map(str.split, text.decode("latin-1").split("\n")) if words}
        count, viewpoint = int(header["POINTS"][0]), np.array(header.get("VIEWPOINT", [0])[:3], float)
        check_limit(path, count, "points")
        check_limit(path, path.stat().st_size, "bytes")
        x, y, z, *packed = _pcd_columns(path, text, header, count)
        points = np.stack([x, y, z], axis=-1, dtype=float)
        colours = as_rgb(packed[0].view("<u4")) if packed and packed[0].itemsize == 4 else None
    if len(points) < count:
        raise InputError(f"{path}: truncated: it has fewer points than its header promises")
    # Writers that know of no camera put it at the origin.
    camera = viewpoint if viewpoint.any() else None
    return MeshFile(Surface(points, NO_FACES), viewpoint=camera, colours=colours)


def _pcd_columns(path: Path, text: bytes, header: dict[str, list[str]], count: int) -> list[np.ndarray]:
    """x, y, z and any packed colours. pypcd4 refuses text with tabs or an older header."""
    names = header["FIELDS"]
    wanted = ["x", "y", "z", *[name for name in ("rgb", "rgba") if name in names][:1]]
    if header["DATA"] == ["ascii"]:
        widths = np.array(header.get("COUNT", [1] * len(names)), int)
        columns = [int(widths[: names.index(name)].sum()) for name in wanted]
        table = np.loadtxt(
            path, skiprows=text.count(b"\n"), usecols=columns, max_rows=count, ndmin=2, encoding="latin-1"
        )
        # Text has a colour's four bytes as a whole number, or as the float with the same bits.
        packed = table.T[3:]
        is_whole = np.all((packed >= 0) & (packed < 2**32) & (packed % 1 == 0))
        return [*table.T[:3], *packed.astype("<u4" if is_whole else "<f4")]
    from pypcd4 import PointCloud

    rows = PointCloud.from_path(path).pc_data
    return [rows[name] for name in wanted]


def _width(points: np.ndarray) -> float:
    """Twice the distance from the centre that holds most of the points, so a few wild ones do not count."""
    if not len(points):
        return 0.0
    points = points[:: len(points) // 10_000 + 1]
    return 2 * float(np.quantile(np.linalg.norm(points - np.median(points, axis=0), axis=1), 0.9))


def _cover(mesh: Surface) -> tuple[np.ndarray, np.ndarray]:
    """About a point to a square millimetre, whatever the triangles' sizes: each as three vertices and their weights."""
    count = min(round(mesh.area_mm2), MAX_MESH_SAMPLES)
    steps = np.arange(count) + 0.5
    faces = np.searchsorted(np.cumsum(mesh.face_areas), steps * mesh.area_mm2 / count)
    # The R2 sequence spreads any run of consecutive samples evenly over a square, which folds into a triangle.
    weights = np.outer(steps, [0.7548776662466927, 0.5698402909980532]) % 1
    weights = np.where(weights.sum(axis=1, keepdims=True) > 1, 1 - weights, weights)
    return mesh.faces[faces], np.column_stack([1 - weights.sum(axis=1), weights])
