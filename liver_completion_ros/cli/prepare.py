"""The two commands that make a bundle: `liver-completion prepare` and `upgrade`."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from liver_completion_ros.cli.inspect import Anterior, Label, LandmarksFile, Structures
from liver_completion_ros.errors import Refused

if TYPE_CHECKING:
    from liver_completion_ros.api import Bundle

Device = Annotated[str, typer.Option(metavar="auto|cpu|cuda", help="Where the network runs.")]
IgnoreWarnings = Annotated[bool, typer.Option("--ignore-warnings", help="Go on despite what `inspect` warns of.")]
AllowUnvalidated = Annotated[
    bool, typer.Option("--allow-unvalidated", help="Use a bundle that failed its validation. Never for a patient.")
]
NewBundle = Annotated[Path, typer.Option(metavar="BUNDLE", help="The bundle to write; its report goes beside it.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace a bundle of that name.")]


def prepare(
    model: Annotated[Path, typer.Argument(help="The liver: a surface or a segmentation.")],
    out: NewBundle,
    preset: Annotated[
        str, typer.Option(metavar="cpu|paper|smoke", help="`paper` needs a GPU; `smoke` is for tests.")
    ] = "cpu",
    label: Label = None,
    anterior: Anterior = "-y",
    structure: Structures = None,
    landmarks: LandmarksFile = None,
    seed: int = 0,
    device: Device = "auto",
    overwrite: Overwrite = False,
    ignore_warnings: IgnoreWarnings = False,
) -> None:
    """Simulate, train and validate for one patient. After any stop, the same command goes on where it was."""
    from liver_completion_ros import api
    from liver_completion_ros.io.models import parse_structures
    from liver_completion_ros.preparation.progress import PREPARE_STAGES

    structures = parse_structures(structure or [])
    inputs = partial(api.prepare, model, label=label, anterior=anterior, structures=structures, landmarks=landmarks)
    make = partial(inputs, out, preset=preset, seed=seed, device=device, ignore_warnings=ignore_warnings)
    _run_stages(PREPARE_STAGES, out, partial(make, overwrite=overwrite))


def upgrade(
    old: Annotated[Path, typer.Argument(help="A bundle from an earlier release.")],
    out: NewBundle,
    overwrite: Overwrite = False,
) -> None:
    """Calibrate and validate a bundle for this release. It trains nothing, and leaves OLD as it is."""
    from liver_completion_ros import api
    from liver_completion_ros.preparation.progress import UPGRADE_STAGES

    _run_stages(UPGRADE_STAGES, out, partial(api.upgrade, old, out, overwrite=overwrite))


def _run_stages(stages: dict[str, float], out: Path, make: Callable[..., "Bundle"]) -> None:
    """Shows the progress of making a bundle, and says how it came out."""
    from liver_completion_ros import api
    from liver_completion_ros.preparation.progress import StageProgress

    with closing(StageProgress(stages)) as progress:
        try:
            bundle = make(progress=progress)
        except KeyboardInterrupt:
            typer.echo("stopped; the same command goes on from here", err=True)
            raise typer.Exit(130) from None

    for repair in bundle.settings.get("repairs", []):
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
        typer.echo(f"validation FAILED: {figures['reason']}. This bundle gives no pose by default.")
        raise Refused
