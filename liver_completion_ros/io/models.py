"""From the clinician's files to one checked anatomy."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from liver_completion_ros.errors import InputError
from liver_completion_ros.geometry import solids
from liver_completion_ros.geometry.repair import Repair, make_closed, make_solid
from liver_completion_ros.geometry.simplification import simplify
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.io.landmarks import read_landmarks_noting
from liver_completion_ros.io.meshes import MESH_SUFFIXES, read_mesh
from liver_completion_ros.io.segmentations import read_segmentation
from liver_completion_ros.io.segments import liver_surface, structure_surface
from liver_completion_ros.patient.anatomy import Anatomy, Landmarks
from liver_completion_ros.patient.plausibility import landmark_warnings, size_warnings, structure_warnings

KEPT_LIVER_TRIANGLES = 200_000
KEPT_STRUCTURE_TRIANGLES = 60_000
LIVER_AREA_IN_METRES = (0.005, 1.0)  # A liver has about 0.1 m^2, or 1000 cm^2, or 100,000 mm^2.

_FROM_METRES = "converted it from metres to millimetres"


@dataclass(frozen=True, eq=False)
class Inspection:
    """No text in here names a file, so all of it may go into a bundle or a report."""

    anatomy: Anatomy
    repairs: list[str]  # what was done, and was safe
    warnings: list[str]  # what may be a mistake: `prepare` refuses these unless told not to
    pieces: int  # of the liver, as it came


def load_anatomy(
    model: Path | str,
    label: str | int | None = None,
    anterior: str = "-y",
    structures: Mapping[str, Path | str] | None = None,
    landmarks: Path | str | None = None,
) -> Inspection:
    """Read, convert to LPS millimetres, repair and check. A structure's file may be given as `FILE:LABEL`."""
    direction, liver = anterior_direction(anterior), _read_liver(Path(model), label)
    parts = {name: _read_structure(name, Path(path)) for name, path in (structures or {}).items()}
    marks, notes = Landmarks(), list[str]()
    if landmarks is not None:
        marks, notes = read_landmarks_noting(Path(landmarks), model_in_metres=_FROM_METRES in liver.done)
    anatomy = Anatomy(liver.surface, {name: part.surface for name, part in parts.items()}, marks, direction)

    subjects = [("liver", liver), *parts.items()]
    repairs = [f"{name}: {text}" for name, part in subjects for text in part.done] + notes
    warnings = [f"{name}: {text}" for name, part in subjects for text in part.warnings]
    return Inspection(anatomy, repairs, warnings + _placement_warnings(anatomy), liver.pieces)


def anterior_direction(axis: str) -> np.ndarray:
    """The unit vector for "-y", "+z", "x" and so on, in LPS."""
    text = axis.strip().lower().replace("\N{MINUS SIGN}", "-")
    if text not in [sign + letter for sign in ("", "+", "-") for letter in "xyz"]:
        raise InputError(f"the anterior axis is one of +x, -x, +y, -y, +z and -z, not {axis!r}")
    direction = np.zeros(3)
    direction["xyz".index(text[-1])] = -1 if text[0] == "-" else 1
    return direction


def parse_structures(arguments: list[str]) -> dict[str, Path]:
    """From the command line's `NAME=FILE`."""
    structures: dict[str, Path] = {}
    for argument in arguments:
        name, _, file = map(str.strip, argument.partition("="))
        if not name or not file:
            raise InputError(f"--structure takes NAME=FILE, not {argument!r}")
        if name in structures:
            raise InputError(f"--structure names {name!r} twice; give each its own name")
        structures[name] = Path(file).expanduser()  # A shell does not expand the ~ in NAME=~/FILE.
    return structures


def _read_liver(path: Path, label: str | int | None) -> Repair:
    image = read_segmentation(path)
    if image is None and label is not None:
        raise InputError(f"{path}: --label picks from a segmentation, and this is not one")
    given = _read_surface(path) if image is None else liver_surface(image, label, path)
    liver = _simplified(_repaired(path, given, make_solid), KEPT_LIVER_TRIANGLES, say_so=image is None)
    if LIVER_AREA_IN_METRES[0] < liver.surface.area_mm2 < LIVER_AREA_IN_METRES[1]:
        liver = _from_metres(liver)
    liver.warnings += size_warnings(liver.surface)
    return liver


def _read_structure(name: str, path: Path) -> Repair:
    label = None
    if not path.exists() and ":" in path.name:
        file, _, label = path.name.partition(":")
        path = path.parent / file
    image = read_segmentation(path)
    given = _read_surface(path) if image is None else Repair(structure_surface(image, name, label, path))
    structure = _repaired(path, given, make_closed)
    structure.warnings += image.warnings if image else []
    if structure.surface.area_mm2 < 0.5:  # less than one voxel of any CT has
        structure = _from_metres(structure)
    return _simplified(structure, KEPT_STRUCTURE_TRIANGLES, say_so=image is None)


def _read_surface(path: Path) -> Repair:
    if path.suffix.lower() not in MESH_SUFFIXES:
        raise InputError(
            f"{path}: neither a surface (STL, PLY, OBJ, VTK, VTP) nor a segmentation (NIfTI, NRRD, DICOM SEG)"
        )
    mesh = read_mesh(path)
    if not len(mesh.surface.faces):
        raise InputError(f"{path}: has no triangles: it holds only points, or it is truncated")
    if not (np.abs(mesh.surface.vertices) < 1e12).all(axis=1)[mesh.surface.faces].all():
        raise InputError(f"{path}: damaged: some of its vertices are not finite numbers")
    if not mesh.surface.rough_area_mm2:
        raise InputError(f"{path}: none of its triangles has an area")
    return Repair(mesh.surface, done=["turned it from RAS to LPS, as its header asks"] if mesh.was_ras else [])


def _repaired(path: Path, first: Repair, repair: Callable[[Surface], Repair]) -> Repair:
    try:
        second = repair(first.surface)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return replace(second, done=first.done + second.done, warnings=first.warnings + second.warnings)


def _from_metres(repair: Repair) -> Repair:
    surface = repair.surface.with_vertices(1000 * repair.surface.vertices)
    return replace(repair, surface=surface, done=[*repair.done, _FROM_METRES])


def _simplified(repair: Repair, max_triangles: int, say_so: bool) -> Repair:
    surface = simplify(repair.surface, max_triangles)
    if say_so and surface is not repair.surface:
        repair.done.append(f"reduced {len(repair.surface.faces):,} triangles to {len(surface.faces):,}")
    return replace(repair, surface=surface)


def _placement_warnings(anatomy: Anatomy) -> list[str]:
    def distance(points: np.ndarray) -> np.ndarray:
        return np.where(solids.contains(anatomy.liver, points), -1, 1) * solids.distance(anatomy.liver, points)

    warnings = [text for name, part in anatomy.structures.items() for text in structure_warnings(name, part, distance)]
    return warnings + landmark_warnings(anatomy.landmarks, distance)
