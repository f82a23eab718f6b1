"""`liver-completion evaluate`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from liver_completion_ros.cli.prepare import AllowUnvalidated, Device
from liver_completion_ros.errors import InputError

SIMULATED_CASES, MEASURED_CASES = 60, 20
_OWN, _STUDY = "Your own scans", "The paper's experiments, and the ablation"


def _option(text: str, panel: str = _OWN, **more: Any) -> Any:
    return typer.Option(help=text, rich_help_panel=panel, **more)


def evaluate(
    bundle: Annotated[Path, typer.Argument(help="The patient's bundle.")],
    row: Annotated[
        list[str] | None,
        typer.Option(
            help="A simulated row. Patches: paper, harder, other, each also with -dense; not-liver, reshaped, draped."
            " Whole frames, each also with -stream: structured-light, stereo, poor-stereo, mirrored, rescaled,"
            " slightly-rescaled, covered, fat, other-livers. Streams: breathing, morph, lift, dent, pull, release;"
            " sweep and close-up, each also with -hand-held; other-livers-sweep. With a probe: inner-landmarks, stylus,"
            " ultrasound. On request: odd-views. The default is every patch and whole frame, unless scans are given."
        ),
    ] = None,
    cases: Annotated[int | None, typer.Option(min=1, help="Cases in a row: 60 simulated or 20 measured.")] = None,
    other_liver: Annotated[
        list[Path] | None, typer.Option(help="Another person's liver, or a folder of them, for other-livers.")
    ] = None,
    other_anterior: Annotated[str, typer.Option(metavar="AXIS", help="The anterior axis of those livers.")] = "-y",
    stream_seconds: Annotated[float, typer.Option(min=1.5, help="The length of a stream.")] = 3.0,
    method: Annotated[list[str] | None, typer.Option(help="best (the default), paper or no-completion.")] = None,
    solver: Annotated[str, typer.Option(help="builtin or pygoicp.")] = "builtin",
    baselines: Annotated[bool, typer.Option(help="Also run many-start ICP, and FPFH + RANSAC + ICP.")] = True,
    shapes: Annotated[bool, typer.Option(help="Score the completed surface, where the true one is known.")] = True,
    hide_viewpoint: Annotated[bool, typer.Option("--hide-viewpoint", help="Keep it from every method.")] = False,
    scan: Annotated[list[Path] | None, _option("A scan of the deformed liver.")] = None,
    fiducials: Annotated[Path | None, _option("The fiducials in the pre-operative frame.")] = None,
    measured: Annotated[Path | None, _option("The same fiducials, measured in the scans' frame.")] = None,
    piece: Annotated[
        list[float] | None, _option("Cut pieces with this % of the liver's surface from each scan.")
    ] = None,
    surface: Annotated[Path | None, _option("The whole deformed liver, a closed mesh in the scans' frame.")] = None,
    paper_views: Annotated[
        bool, typer.Option("--paper-views", help="Cut the paper's views from --surface.", rich_help_panel=_OWN)
    ] = False,
    sweeps: Annotated[
        bool, typer.Option("--sweeps", help="Sweep a simulated laparoscope over --surface.", rich_help_panel=_OWN)
    ] = False,
    not_liver: Annotated[list[Path] | None, _option("A scan of something else, to cut hand-sized pieces from.")] = None,
    viewpoint: Annotated[
        tuple[float, float, float] | None, _option("The camera's position in the scans' frame.", metavar="X Y Z")
    ] = None,
    units: Annotated[str | None, _option("Of the scans, the surface and the viewpoint: mm or m.")] = None,
    experiment: Annotated[
        list[str] | None,
        _option("Run an experiment instead: registration, ablation, completion or all, to --out.", _STUDY),
    ] = None,
    size: Annotated[
        str, _option("cpu takes hours on two cores; paper is the paper's, for a GPU; smoke is for tests.", _STUDY)
    ] = "cpu",
    seed: Annotated[int, typer.Option(min=0)] = 0,
    device: Device = "auto",
    allow_unvalidated: AllowUnvalidated = False,
    out: Annotated[Path | None, typer.Option(help="A folder for the plots, the JSON and the full tables.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier evaluation there.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Measure accuracy, refusals and error bounds: on unseen simulations, or on your own scans with fiducials."""
    from liver_completion_ros.evaluation import measured_rows
    from liver_completion_ros.evaluation.accuracy import evaluate_rows
    from liver_completion_ros.evaluation.simulated_rows import OTHER_LIVERS, ROW_NAMES, SimulatedRows
    from liver_completion_ros.io.meshes import MESH_SUFFIXES
    from liver_completion_ros.io.models import load_anatomy
    from liver_completion_ros.patient.bundle import load_bundle
    from liver_completion_ros.pipeline import Pipeline
    from liver_completion_ros.registration.settings import RegistrationOptions, usable_calibration
    from liver_completion_ros.reports import accuracy as accuracy_report

    if experiment and (row or cases or method or hide_viewpoint or not baselines or not shapes):
        raise InputError("--experiment has its own rows, cases and methods; choose its --size")
    if size != "cpu" and not experiment:
        raise InputError("--size is that of an --experiment, and none is given")
    paper_views = paper_views or bool(experiment and surface)
    has_own = bool(scan or paper_views or sweeps)
    if has_own != bool(fiducials or measured or surface) or has_own != bool(fiducials and measured):
        raise InputError("--scan, --sweeps or --paper-views goes with both --fiducials and --measured")
    if piece and not scan:
        raise InputError("--piece cuts its pieces from --scan, which is missing")
    if (viewpoint or units) and not (has_own or not_liver):
        raise InputError("--viewpoint and --units describe your own scans, and none is given")
    if experiment:
        from liver_completion_ros.evaluation.experiments.runner import as_text, run_experiments
        from liver_completion_ros.evaluation.experiments.study import SIZES, Study

        if size not in SIZES:
            raise InputError(f"size {size!r}: choose from {', '.join(SIZES)}")
        if out is None:
            raise InputError("--experiment needs --out, a folder for its results and its unfinished work")
        cases = SIZES[size].side_rows
    patient = load_bundle(bundle)
    usable_calibration(patient, allow_unvalidated)
    files = [file for path in other_liver or [] for file in (sorted(path.iterdir()) if path.is_dir() else [path])]
    others = [
        load_anatomy(file, anterior=other_anterior).anatomy
        for file in files
        if file in (other_liver or []) or file.suffix.lower() in MESH_SUFFIXES
    ]

    simulated, own_cases, truth = SimulatedRows(patient, seed, others, stream_seconds), cases or MEASURED_CASES, None
    names = row or ([OTHER_LIVERS] if others else () if has_own or not_liver or experiment else ROW_NAMES)
    rows = [simulated.row(name, cases or SIMULATED_CASES) for name in dict.fromkeys(names)]
    if fiducials and measured:
        truth = measured_rows.read_truth(patient, fiducials, measured, surface, units)
        for number, path in enumerate(scan or [], 1):
            source = measured_rows.MeasuredScan(path, f"scan-{number}", patient, truth, units, viewpoint)
            rows += [source.pieces(percent, own_cases) for percent in piece] if piece else [source.whole(own_cases)]
        if paper_views:
            rows.append(measured_rows.paper_views(patient, truth, own_cases))
        rows += measured_rows.sweeps(patient, truth, own_cases) if sweeps else []
    for number, path in enumerate(not_liver or [], 1):
        source = measured_rows.MeasuredScan(path, f"not-liver-{number}", patient, None, units, viewpoint)
        rows.append(source.hand_sized_pieces(own_cases))

    if experiment and out:
        study = Study(patient, SIZES[size], seed, device, solver, truth if surface else None, tuple(rows))
        for results in run_experiments(experiment, study, out, overwrite):
            typer.echo(accuracy_report.as_json(results) if as_json else as_text(results) + "\n")
        return
    if out:
        accuracy_report.check_destination(out, overwrite)
    options = [RegistrationOptions(name, solver, allow_unvalidated=allow_unvalidated) for name in method or ["best"]]
    pipelines = [Pipeline(patient, each, device) for each in dict.fromkeys(options)]
    results = {"bundle": patient.id, "solver": solver, "viewpoint_hidden": hide_viewpoint, "seed": seed}
    results["rows"] = list(evaluate_rows(pipelines, rows, seed, baselines, shapes, hide_viewpoint))
    typer.echo(accuracy_report.as_json(results) if as_json else accuracy_report.as_text(results))
    if out:
        accuracy_report.write_report(results, out)
