"""`liver-completion inspect`."""

import json
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from liver_completion_ros.errors import InputError

# `prepare` reads the same files with the same options.
Label = Annotated[
    str | None, typer.Option(help="The liver's label in a segmentation: a number or a name, or several with commas.")
]
Anterior = Annotated[str, typer.Option(metavar="AXIS", help="The LPS axis that points to the patient's front.")]
Structures = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=FILE", help="A tumour or a vessel: a surface, or a segmentation as FILE or FILE:LABEL."),
]
LandmarksFile = Annotated[Path | None, typer.Option(help="Points in the model's frame: CSV, .mrk.json, .fcsv or VTK.")]


def inspect(
    model: Annotated[Path, typer.Argument(help="A surface, a segmentation or a bundle.")],
    label: Label = None,
    anterior: Anterior = "-y",
    structure: Structures = None,
    landmarks: LandmarksFile = None,
    picture: Annotated[
        Path | None, typer.Option(help="The PNG to draw. Without it: a temporary file, or none with --json.")
    ] = None,
    report: Annotated[Path | None, typer.Option(help="Write a bundle's HTML report here.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show what a model or a bundle holds, what was repaired, and what looks like a mistake."""
    from liver_completion_ros.io.models import load_anatomy, parse_structures
    from liver_completion_ros.patient.bundle import is_bundle, load_bundle
    from liver_completion_ros.registration.settings import stored_calibration
    from liver_completion_ros.reports.inspection import draw_anatomy, inspection_of, summarise
    from liver_completion_ros.reports.patient import write_patient_report

    for path, suffixes in ((picture, [".png"]), (report, [".html", ".htm"])):
        if path and path.suffix.lower() not in suffixes:  # So a slip of the hand cannot overwrite an input.
            raise InputError(f"{path}: the name must end in {suffixes[0]}")
    if is_bundle(model) or model.suffix.lower() == ".bundle":
        if label is not None or structure or landmarks or anterior != "-y":
            raise InputError(f"{model}: a bundle has its own label, anterior axis, structures and landmarks")
        bundle = load_bundle(model)
        inspection = inspection_of(bundle)
        about = {"id": bundle.id, "preset": bundle.settings.get("preset"), "seed": bundle.settings.get("seed")}
        about |= {"passed": bool(bundle.validation.get("passed")), "format": bundle.version}
        about["needs_upgrade"] = stored_calibration(bundle) is None
        summary = summarise(inspection) | {"bundle": about}
        if report:
            write_patient_report(bundle, report)
    elif report:
        raise InputError(f"{model}: only a bundle has a report; `liver-completion prepare` makes one")
    else:
        inspection = load_anatomy(model, label, anterior, parse_structures(structure or []), landmarks)
        summary = summarise(inspection)

    if picture is None and not as_json:
        picture = Path(tempfile.mkdtemp(prefix="liver-completion-")) / "inspection.png"
    if picture:
        draw_anatomy(inspection.anatomy, picture)
        summary["picture"] = str(picture)
    typer.echo(json.dumps(summary) if as_json else _as_text(summary))


def _as_text(summary: dict[str, Any]) -> str:
    def place(point: list[float]) -> str:
        return "({:.1f}, {:.1f}, {:.1f}) mm".format(*point)

    axis, sign = next((axis, sign) for axis, sign in zip("xyz", summary["anterior"], strict=True) if abs(sign) > 0.5)
    rows = [
        ("volume", f"{summary['volume_ml']:,.0f} mL"),
        ("extent", "{:.0f} x {:.0f} x {:.0f} mm".format(*summary["extent_mm"])),
        ("centroid", place(summary["centroid_mm"])),
        ("axes", f"LPS: +x left, +y posterior, +z superior; anterior is {'-' if sign < 0 else '+'}{axis}"),
        ("pieces", f"{summary['pieces']} found; the solid has {summary['triangles']:,} triangles"),
        *[
            ("structure", f"{name}: {part['volume_ml']:,.1f} mL at {place(part['centroid_mm'])}")
            for name, part in summary["structures"].items()
        ],
        *[("landmark", f"{mark['name']}: {place(mark['position_mm'])}") for mark in summary["landmarks"]],
        *[("repair", text) for text in summary["repairs"] or ["none needed"]],
        *[("WARNING", text) for text in summary["warnings"]],
    ]
    if about := summary.get("bundle"):
        verdict = "passed" if about["passed"] else "FAILED"
        rows.append(("bundle", f"{about['id']}, preset {about['preset']}, seed {about['seed']}; validation {verdict}"))
        if about["needs_upgrade"]:
            rows.append(("bundle", "from an earlier release: `liver-completion upgrade` makes it usable"))
    return "\n".join(f"{key:<10} {text}" for key, text in [*rows, ("picture", summary["picture"])])
