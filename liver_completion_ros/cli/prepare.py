"""`liver-completion prepare`."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from liver_completion_ros.cli.inspect import Anterior, Label, LandmarksFile, Structures

Device = Annotated[str, typer.Option(metavar="auto|cpu|cuda", help="Where the network runs.")]
IgnoreWarnings = Annotated[bool, typer.Option("--ignore-warnings", help="Go on despite what `inspect` warns of.")]


def prepare(
    model: Annotated[Path, typer.Argument(help="The liver: a surface or a segmentation.")],
    out: Annotated[Path, typer.Option(metavar="BUNDLE", help="The bundle to write; its report goes beside it.")],
    preset: Annotated[
        str, typer.Option(metavar="cpu|paper|smoke", help="`paper` needs a GPU; `smoke` is for tests.")
    ] = "cpu",
    label: Label = None,
    anterior: Anterior = "-y",
    structure: Structures = None,
    landmarks: LandmarksFile = None,
    seed: int = 0,
    device: Device = "auto",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a bundle of that name.")] = False,
    ignore_warnings: IgnoreWarnings = False,
) -> None:
    """Simulate, train and validate for one patient. After any stop, the same command goes on where it was."""
    from liver_completion_ros import api
    from liver_completion_ros.io.models import parse_structures
    from liver_completion_ros.preparation.progress import PREPARE_STAGES, StageProgress

    with closing(StageProgress(PREPARE_STAGES)) as progress:
        try:
            bundle = api.prepare(
                model,
                out,
                preset=preset,
                label=label,
                anterior=anterior,
                structures=parse_structures(structure or []),
                landmarks=landmarks,
                seed=seed,
                device=device,
                overwrite=overwrite,
                ignore_warnings=ignore_warnings,
                progress=progress,
            )
        except KeyboardInterrupt:
            typer.echo("stopped; the same command goes on from here", err=True)
            raise typer.Exit(130) from None

    for repair in bundle.settings["repairs"]:
        typer.echo(f"repair: {repair}")
    typer.echo(f"bundle: {out}\nreport: {api.report_path(out)}")
    figures = bundle.validation
    if figures["passed"]:
        typer.echo(
            f"validation passed on {figures['cases']} simulated scans: {figures['accepted_share']:.0%} accepted, "
            f"error {figures['mean_tre_mm']:.1f} mm, {figures['coverage']:.0%} within bounds of "
            f"{figures['mean_bound_mm']:.1f} mm"
        )
    else:
        typer.echo(f"validation FAILED: {figures['reason']}. The nodes will not use this bundle by default.")
