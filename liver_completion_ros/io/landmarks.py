"""Reading landmarks: Slicer's markups, VTK points and text tables."""

import json
import re
import unicodedata
from pathlib import Path

import numpy as np

from liver_completion_ros.errors import InputError
from liver_completion_ros.io.declarations import mm_per
from liver_completion_ros.io.limits import check_limit
from liver_completion_ros.io.meshes import MESH_SUFFIXES, read_mesh
from liver_completion_ros.io.point_lists import read_point_list, read_text
from liver_completion_ros.patient.anatomy import RAS_TO_LPS, Landmarks


def read_landmarks(path: Path | str) -> Landmarks:
    """Named points in LPS millimetres, in the file's order."""
    return read_landmarks_noting(Path(path))[0]


def read_landmarks_noting(
    path: Path, model_in_metres: bool = False, like: np.ndarray | None = None, needs_names: bool = False
) -> tuple[Landmarks, list[str]]:
    """The landmarks, and what was done to them. What a table does not declare is `like` a scan's scale."""
    mm_per_unit: float | None
    notes: list[str] = []
    if path.suffix.lower() == ".json":
        (names, points), mm_per_unit = _read_markups(path), 1.0
    elif path.suffix.lower() in MESH_SUFFIXES:
        mesh = read_mesh(path)
        if len(mesh.surface.faces):
            raise InputError(f"{path}: holds a surface, not landmarks")
        names, points, mm_per_unit = mesh.point_names, mesh.surface.vertices, None
    else:
        table = read_point_list(path, of_landmarks=True)
        points, mm_per_unit = table.points * (RAS_TO_LPS if table.declared.is_ras else 1), table.declared.mm_per_unit
        names, notes = table.names, table.notes
        if like is not None:
            points = points * (np.sign(like) if not table.declared.has_frame else 1)
            mm_per_unit = mm_per_unit or (None if like[2] == 1 else like[2])

    check_limit(path, len(points), "landmarks")
    if not len(points):
        raise InputError(f"{path}: has no landmarks")
    if not np.isfinite(points).all():
        raise InputError(f"{path}: landmark {np.isfinite(points).all(axis=1).argmin() + 1} is not a finite point")
    # Nobody marks several points that all lie within half a millimetre of each other, next to the origin.
    if mm_per_unit is None and np.abs(points).max() < 3 and (model_in_metres or 0 < np.ptp(points, axis=0).max() < 0.5):
        mm_per_unit, notes = 1000.0, [*notes, "converted the landmarks from metres to millimetres"]
    given = names or [""] * len(points)
    if needs_names and (nameless := [number for number, name in enumerate(given, 1) if not _printable(name)]):
        raise InputError(f"{path}: point {nameless[0]} has no name; give each row as name,x,y,z")
    names = tuple(_printable(name) or f"landmark {number}" for number, name in enumerate(given, 1))
    return Landmarks(names, points * (mm_per_unit or 1.0)), notes


def _printable(name: str) -> str:
    return " ".join(re.sub(r"[\x00-\x1f\ud800-\udfff]", " ", unicodedata.normalize("NFC", name)).split())


def _read_markups(path: Path) -> tuple[tuple[str, ...], np.ndarray]:
    text, names, points = read_text(path), [], []
    try:
        for markup in json.loads(text)["markups"]:
            unit = markup.get("coordinateUnits", "mm")
            unit = unit if isinstance(unit, str) else unit[0]  # or [code, scheme, meaning]
            if (mm_per_unit := mm_per(unit)) is None:
                raise InputError(f"{path}: the unit {unit!r} is not known")
            signs = {"LPS": np.ones(3), "RAS": RAS_TO_LPS}[markup.get("coordinateSystem", "LPS").upper()]
            for point in markup.get("controlPoints", []):
                if point.get("positionStatus", "defined") == "defined":  # Slicer saves unplaced points too.
                    names.append(str(point.get("label") or ""))
                    points.append(np.array(point["position"], float).reshape(3) * signs * mm_per_unit)
    except InputError:
        raise
    except json.JSONDecodeError as error:
        raise InputError(f"{path}: truncated, or not JSON: {error}") from None
    except (AttributeError, LookupError, TypeError, ValueError):
        raise InputError(f"{path}: not a Slicer markups file of points in LPS or RAS") from None
    return tuple(names), np.array(points).reshape(-1, 3)
