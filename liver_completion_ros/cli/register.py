"""`liver-completion register`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from liver_completion_ros.cli.inspect import LandmarksFile
from liver_completion_ros.cli.prepare import AllowUnvalidated, Device, IgnoreWarnings
from liver_completion_ros.errors import InputError, Refused

if TYPE_CHECKING:
    from liver_completion_ros.api import Result


def register(
    bundle: Annotated[Path, typer.Argument(help="From `prepare`.")],
    scans: Annotated[list[str] | None, typer.Argument(metavar="SCAN...", help="PLY, PCD, XYZ or a mesh.")] = None,
    landmarks: LandmarksFile = None,
    probe: Annotated[
        Path | None,
        typer.Option(help="Stylus or ultrasound points as name,x,y,z, in the scan's frame and unit."),
    ] = None,
    probe_accuracy: Annotated[
        tuple[float, float, float] | None,
        typer.Option(
            metavar="MM MM MM", help="Of a landmark, a point on a structure, and one on the liver: 2.5 2 1.5."
        ),
    ] = None,
    viewpoint: Annotated[
        tuple[float, float, float] | None,
        typer.Option(metavar="X Y Z", help="The camera's position, in the scan's own frame and unit."),
    ] = None,
    units: Annotated[
        str | None, typer.Option(metavar="mm|m", help="Of the scans: mm, unless one is too small to be.")
    ] = None,
    method: Annotated[str, typer.Option(metavar="best|paper|no-completion")] = "best",
    solver: Annotated[str, typer.Option(metavar="builtin|pygoicp")] = "builtin",
    max_error_bound_mm: Annotated[
        float | None, typer.Option(help="Refuse a scan that leaves any landmark a wider bound.")
    ] = None,
    device: Device = "auto",
    ignore_warnings: IgnoreWarnings = False,
    allow_unvalidated: AllowUnvalidated = False,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write a picture and the files for 3D Slicer, a folder a scan.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON line for each scan.")] = False,
) -> None:
    """Find the liver's pose and deformation in each scan, or refuse it."""
    from liver_completion_ros.api import Patient, ProbeAccuracy
    from liver_completion_ros.io.scans import no_scan, open_scan

    if not scans and not probe:
        raise InputError("give a SCAN, --probe, or both")
    # All at once, so that a bad file stops the run before any result.
    opened = [(path, open_scan(path, units)) for path in scans or []] or [(str(probe), no_scan(units))]
    patient = Patient(
        bundle,
        landmarks=landmarks,
        method=method,
        solver=solver,
        max_error_bound_mm=max_error_bound_mm,
        device=device,
        ignore_warnings=ignore_warnings,
        allow_unvalidated=allow_unvalidated,
        probe_accuracy=ProbeAccuracy(*probe_accuracy or ()),
    )
    if not patient.bundle.validation["passed"]:
        typer.echo(f"warning: the bundle failed its validation: {patient.bundle.validation['reason']}", err=True)
    all_accepted = True
    for number, (path, scan) in enumerate(opened, 1):
        for note in scan.notes:
            typer.echo(f"scan {number}: {note}", err=True)
        camera = scan.viewpoint if viewpoint is None else scan.scale * viewpoint
        result = patient.register(scan, camera, probe=probe)
        if out is not None:
            patient.save(result, out / f"scan_{number}")  # by number, for a file's name may be the patient's
        typer.echo(_as_json(path, result, method) if as_json else _as_text(path, result, patient.landmarks.names))
        all_accepted &= result.accepted
    if not all_accepted:
        raise Refused


def _as_json(path: str, result: "Result", method: str) -> str:
    hidden = {"estimate", "_sight", "T_unchecked"} if method == "best" else {"estimate", "_sight"}
    hidden |= set() if result.probe else {"probe"}
    fields = {key: value for key, value in vars(result).items() if key not in hidden}
    return json.dumps({"scan": path, **fields}, default=lambda array: array.tolist(), allow_nan=False)


def _as_text(path: str, result: "Result", names: tuple[str, ...]) -> str:
    if result.T_scan_preop is None or result.landmarks_mm is None or result.error_bound_mm is None:
        return "\n".join([f"{path}: refused: {result.reason}", *_probe_lines(result)])
    lines = [f"{path}: accepted in {result.seconds:.2f} s", "  T_scan_preop (mm):"]
    lines += ["    " + " ".join(f"{value:10.4f}" for value in row) for row in result.T_scan_preop]
    for name, (x, y, z), bound in zip(names, result.landmarks_mm, result.error_bound_mm, strict=True):
        lines.append(f"  {name}: ({x:.1f}, {y:.1f}, {z:.1f}) mm, within {bound:.1f} mm")
    return "\n".join(lines + _probe_lines(result))


def _probe_lines(result: "Result") -> list[str]:
    fitted = [(number, row) for number, row in enumerate(result.probe, 1) if row["residual_mm"] is not None]
    return [
        f"  probe point {number}, {row['name']}: {row['residual_mm']:.1f} mm off"
        + ("" if row["used"] else ", LEFT OUT")
        for number, row in fitted
    ]
