"""A registration as files that 3D Slicer opens in the right place."""

import csv
import io
import json
import re
from pathlib import Path

import numpy as np

from liver_completion_ros.files import writing, written_together
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.transforms import Move, invert
from liver_completion_ros.patient.anatomy import Anatomy, Landmarks

_PLY_START = b"ply\nformat binary_little_endian 1.0\ncomment SPACE=LPS\n"
_MARKUPS_SCHEMA = (
    "https://raw.githubusercontent.com/slicer/slicer/master/Modules/Loadable/Markups/Resources/Schema/"
    "markups-schema-v1.0.3.json#"
)


def write_registration(
    out: Path | str, anatomy: Anatomy, landmarks: Landmarks, T_scan_preop: np.ndarray, move: Move, bounds_mm: np.ndarray
) -> list[Path]:
    """Write the deformed anatomy and landmarks in the scan's frame, and the rigid transform.

    `move` takes pre-operative points into the scan's frame. Every name starts with "registered_", so that no input
    in the same folder is overwritten.
    """
    files = {"transform.tfm": _itk_transform(T_scan_preop)}
    for name, surface in [("liver", anatomy.liver), *anatomy.structures.items()]:
        stem = re.sub(r"[^\w-]+", "_", name)[:50].strip("_") or "structure"
        while f"{stem}.ply".casefold() in map(str.casefold, files):
            stem += "_"
        files[f"{stem}.ply"] = ply_bytes(surface.moved(move))
    if landmarks.names:
        moved = Landmarks(landmarks.names, move(landmarks.points))
        files["landmarks.mrk.json"], files["landmarks.csv"] = _markups(moved, bounds_mm), _csv(moved, bounds_mm)

    with written_together(Path(out)) as folder:
        for name, content in files.items():
            (folder / f"registered_{name}").write_bytes(content)
    return [Path(out) / f"registered_{name}" for name in files]


def remove_registration(folder: Path | str) -> None:
    """Remove what `write_registration` left there, so that an old pose cannot pass for a new one."""
    with writing(folder):
        for name in ("transform.tfm", "landmarks.mrk.json", "landmarks.csv"):
            Path(folder, f"registered_{name}").unlink(missing_ok=True)
        for path in Path(folder).glob("registered_*.ply"):
            if path.read_bytes().startswith(_PLY_START):  # and so is not a mesh that the user saved there
                path.unlink()


def ply_bytes(surface: Surface) -> bytes:
    """A binary PLY with Slicer's tag for LPS."""
    header = (
        f"element vertex {len(surface.vertices)}\nproperty float x\nproperty float y\nproperty float z\n"
        f"element face {len(surface.faces)}\nproperty list uchar int vertex_indices\nend_header\n"
    )
    faces = np.empty(len(surface.faces), [("count", "u1"), ("corners", "<i4", 3)])
    faces["count"], faces["corners"] = 3, surface.faces
    return _PLY_START + header.encode() + surface.vertices.astype("<f4").tobytes() + faces.tobytes()


def _itk_transform(T_scan_preop: np.ndarray) -> bytes:
    """ITK's files hold the resampling direction, from the scan to the CT, in LPS. Slicer inverts it on loading."""
    T_preop_scan = invert(T_scan_preop)
    parameters = " ".join(f"{value:.17g}" for value in [*T_preop_scan[:3, :3].ravel(), *T_preop_scan[:3, 3]])
    return (
        "#Insight Transform File V1.0\n#Transform 0\nTransform: AffineTransform_double_3_3\n"
        f"Parameters: {parameters}\nFixedParameters: 0 0 0\n"
    ).encode()


def _markups(landmarks: Landmarks, bounds_mm: np.ndarray) -> bytes:
    points = [
        {"label": name, "description": f"error bound {bound:.1f} mm", "position": point, "positionStatus": "defined"}
        for name, point, bound in zip(landmarks.names, landmarks.points.tolist(), bounds_mm, strict=True)
    ]
    markup = {"type": "Fiducial", "coordinateSystem": "LPS", "coordinateUnits": "mm", "locked": True}
    return json.dumps({"@schema": _MARKUPS_SCHEMA, "markups": [markup | {"controlPoints": points}]}, indent=1).encode()


def as_cell(text: str) -> str:
    """So that a spreadsheet does not run it as a formula."""
    return "'" + text if re.match(r"\s*[-=+@]", text) else text


def _csv(landmarks: Landmarks, bounds_mm: np.ndarray) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["label", "l", "p", "s", "error_bound_mm"])  # as Slicer heads a table of points in LPS
    for name, point, bound in zip(landmarks.names, landmarks.points, bounds_mm, strict=True):
        writer.writerow([as_cell(name), *(f"{value:.3f}" for value in (*point, bound))])
    return text.getvalue().encode()
