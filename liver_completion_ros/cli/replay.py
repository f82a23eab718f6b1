"""`liver-completion replay`."""

from pathlib import Path
from typing import Annotated

import typer

from liver_completion_ros.cli.inspect import LandmarksFile
from liver_completion_ros.cli.prepare import AllowUnvalidated, Device, IgnoreWarnings
from liver_completion_ros.errors import Refused


def replay(
    bundle: Annotated[Path, typer.Argument(help="The patient's bundle.")],
    bag: Annotated[Path, typer.Argument(help="A bag's folder, or one .db3, .mcap or .bag file.")],
    out: Annotated[Path, typer.Option(help="The folder for the tables, report.html and poses_bag.")],
    topic: Annotated[str | None, typer.Option(help="The clouds or depth images, if the bag has several.")] = None,
    mask: Annotated[str | None, typer.Option(metavar="TOPIC", help="Images that mark the pixels to keep.")] = None,
    landmarks: LandmarksFile = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="A parameter as the nodes name it, such as fixed_frame."),
    ] = None,
    ignore_warnings: IgnoreWarnings = False,
    device: Device = "auto",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the results of an earlier replay.")] = False,
    allow_unvalidated: AllowUnvalidated = False,
) -> None:
    """Run the nodes' core on every cloud of a bag, without ROS. Exits with 1 if no cloud got a pose."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from liver_completion_ros.api import checked_landmarks
    from liver_completion_ros.live.settings import parse_settings
    from liver_completion_ros.messages.bags import BagReader
    from liver_completion_ros.messages.recording import Recording
    from liver_completion_ros.patient.bundle import load_bundle
    from liver_completion_ros.pipeline import Pipeline
    from liver_completion_ros.registration.settings import RegistrationOptions
    from liver_completion_ros.replay import REPORT, check_destination, replay_bag

    settings = parse_settings(assignments or [])
    patient = load_bundle(bundle)
    targets = checked_landmarks(landmarks, patient, ignore_warnings)
    with BagReader(bag) as reader:
        recording = Recording(reader, settings, topic, mask)
        check_destination(out, bag, overwrite)
        pipeline = Pipeline(patient, RegistrationOptions(allow_unvalidated=allow_unvalidated), device)
        with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True)) as progress:
            task = progress.add_task("searching", total=len(recording))
            summary = replay_bag(
                pipeline,
                recording,
                out,
                settings,
                targets,
                lambda r: progress.update(task, advance=1, description=r.state),
            )
    if reader.is_cut_short:
        typer.echo("note: the recording was cut short, and is replayed as far as it goes", err=True)
    for note in summary.notes:
        typer.echo(f"note: a point was not taken: {note}", err=True)
    typer.echo(f"{summary.posed} of {summary.clouds} clouds got a pose. Report: {out / REPORT}")
    if not summary.posed:
        typer.echo(f"The last cloud: {summary.last_reason}")
        raise Refused
