"""Reading surfaces, and clouds in the same formats."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from liver_completion_ros.errors import InputError
from liver_completion_ros.files import first_bytes, reading
from liver_completion_ros.geometry.polygons import triangulate
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.io.limits import check_limit, check_occurrences
from liver_completion_ros.patient.anatomy import RAS_TO_LPS

NO_FACES = np.empty((0, 3), np.int64)


class MeshFile(NamedTuple):
    surface: Surface  # in LPS, and in the file's unit; a file of points has no faces
    was_ras: bool = False
    point_names: tuple[str, ...] = ()
    mm_per_unit: float | None = None
    viewpoint: np.ndarray | None = None
    colours: np.ndarray | None = None  # a row for each vertex, as the file has them


def read_mesh(path: Path) -> MeshFile:
    """The file's triangles, or the boundary of its volume cells, in LPS."""
    start = first_bytes(path, 1 << 16)
    check_limit(path, path.stat().st_size, "bytes")
    with reading(path, path.suffix[1:].upper()):
        mesh = _READERS[path.suffix.lower()](path, start)
    check_limit(path, len(mesh.surface.faces), "triangles")
    surface = mesh.surface
    return mesh._replace(surface=surface.with_vertices(surface.vertices * RAS_TO_LPS)) if mesh.was_ras else mesh


def _tagged_ras(header: bytes) -> bool:
    """Slicer's tag. With none a file is LPS, as in Slicer."""
    return bool(re.search(rb"\bSPACE *= *RAS\b", header, re.I))


def _surface(path: Path, vertices: np.ndarray, corners: np.ndarray, sizes: np.ndarray) -> Surface:
    if len(corners) and not 0 <= corners.min() <= corners.max() < len(vertices):
        raise InputError(f"{path}: damaged: a face uses a vertex that the file does not have")
    return triangulate(vertices.astype(float), corners.astype(np.int64), sizes)


def _read_stl(path: Path, start: bytes) -> MeshFile:
    if b"\0" in start[:512]:  # Binary files may start with "solid" too, but their count has a zero byte.
        header, promised, found = start[:80], int.from_bytes(start[80:84], "little"), (path.stat().st_size - 84) // 50
        check_limit(path, promised, "triangles")
        if found < promised:
            raise InputError(f"{path}: truncated, or not an STL file: it lacks some of the {promised:,} triangles")
        check_limit(path, found, "triangles")
        row = np.dtype([("normal", "<f4", 3), ("corners", "<f4", 9), ("attribute", "<u2")])
        corners = np.fromfile(path, row, promised or found, offset=84)["corners"]  # Streaming writers leave it at 0.
    else:
        check_occurrences(path, b"endfacet", "triangles")
        header, text = start.lstrip().partition(b"\n")[0], path.read_bytes().lower()
        if not 0 <= text.rfind(b"endfacet") < text.rfind(b"endsolid"):
            raise InputError(f"{path}: truncated, or not an STL file: it does not end in `endsolid`")
        corners = np.loadtxt(re.findall(rb"vertex\s+([-+.\dni]\S*\s+\S+\s+\S+)", text))
    vertices = corners.reshape(-1, 3).astype(float)
    return MeshFile(Surface(vertices, np.arange(len(vertices)).reshape(-1, 3)), _tagged_ras(header))


def _read_ply(path: Path, start: bytes) -> MeshFile:
    header = start[: start.index(b"end_header")]
    counts = {name: int(count) for name, count in re.findall(rb"^element +(\w+) +(\d+)", header, re.M)}
    check_limit(path, counts.get(b"face", 0), "triangles")
    check_limit(path, counts[b"vertex"], "points")
    # trimesh cannot read binary faces of mixed sizes, and miniply cannot read a NaN in text.
    # Of a face with over four corners miniply may keep only a part. That leaves a hole, which is closed like any other.
    if re.search(rb"^format +ascii", header, re.M):
        from trimesh.exchange.ply import load_ply

        with path.open("rb") as file:
            found = load_ply(file, fix_texture=False, skip_materials=True)
        vertices, faces, colours = map(found.get, ("vertices", "faces", "vertex_colors"))
    else:
        import pyvista_miniply

        vertices, faces, *_, colours = pyvista_miniply.read(str(path), read_normals=False, read_uv=False)
    vertices, faces = (NO_FACES if each is None else np.asarray(each) for each in (vertices, faces))
    if len(vertices) < counts[b"vertex"] or len(faces) < counts.get(b"face", 0):
        raise InputError(f"{path}: truncated or damaged: it has fewer rows than its header promises")
    surface = _surface(path, vertices, faces.ravel(), np.full(len(faces), faces.shape[1]))
    return MeshFile(surface, _tagged_ras(header), colours=colours)


def _read_obj(path: Path, start: bytes) -> MeshFile:
    from liver_completion_ros.io import vtk_files

    check_occurrences(path, b"\nf ", "triangles")
    check_occurrences(path, b"\nv ", "points")
    text = path.read_bytes()
    # Only the geometry: VTK refuses a whole file over a material's name or a missing texture.
    lines = re.findall(rb"(?:^|\r|\xef\xbb\xbf)[ \t]*([vf][ \t][^#\r\n]*)", re.sub(rb"\\\r?\n", b" ", text), re.M)
    if not lines:
        raise InputError(f"{path}: not an OBJ file: it has no vertices")
    surface = _surface(path, *vtk_files.polygons(vtk_files.read_obj(re.sub(rb"/\S*", b"", b"\n".join([*lines, b""])))))
    # OBJ has no counts. A file that was cut stops within a line, before its faces have used every vertex.
    if text[-1:] not in b"\r\n" and 0 < len(np.unique(surface.faces)) < len(surface.vertices):
        raise InputError(f"{path}: truncated: it ends within a line, before all of its vertices are used")
    return MeshFile(surface, _tagged_ras(start[:4096]))


def _read_vtk(path: Path, start: bytes) -> MeshFile:
    from liver_completion_ros.io import vtk_files

    for kind, count in re.findall(rb'(?:\n|NumberOf)(POINTS|Points|Polys|Cells)(?: +|=")(\d+)', start):
        check_limit(path, int(count), "points" if kind.lower() == b"points" else "triangles")
    data = vtk_files.read_file(path)
    if not (data.IsA("vtkPolyData") or data.IsA("vtkUnstructuredGrid")):
        raise InputError(f"{path}: holds neither a surface nor points; save an image as NRRD or NIfTI")
    space = "".join(vtk_files.strings(data.GetFieldData(), "SPACE"))
    was_ras = space.upper() == "RAS" or _tagged_ras(b"".join(start.split(b"\n", 2)[:2]))
    surface, names = _surface(path, *vtk_files.polygons(data)), vtk_files.strings(data.GetPointData())
    return MeshFile(surface, was_ras, names, colours=vtk_files.colours(data))


_READERS = {".stl": _read_stl, ".ply": _read_ply, ".obj": _read_obj}
_READERS |= dict.fromkeys([".vtk", ".vtp", ".vtu"], _read_vtk)
MESH_SUFFIXES = tuple(_READERS)
