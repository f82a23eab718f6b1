"""`liver-completion benchmark`."""

import json
import os
import platform
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from liver_completion_ros.cli.prepare import Device
from liver_completion_ros.errors import InputError

if TYPE_CHECKING:
    from liver_completion_ros.reports.tables import Table

_IN_ONE_PROCESS = ("stages", "start-up", "goicp", "first-pose", "mise", "threads", "tracking", "tracking-peers")
_OVER_DDS = {
    "nodes": "Through both nodes, over DDS",
    "transport": "640x480 frames at 30 Hz that reach completion_node, with no DDS profile",
    "soak": "Soak test of the nodes",
}
_AS_USERS_CALL_IT = "api", "commands", "replay", "prepare"
_LONG = "prepare", "soak"
PARTS = (*_IN_ONE_PROCESS, "scaling", *_AS_USERS_CALL_IT, *_OVER_DDS)
DEFAULT_PARTS = ("stages", "tracking")


def benchmark(
    bundle: Annotated[Path | None, typer.Argument(help="A bundle. Without one: the synthetic demo liver's.")] = None,
    part: Annotated[
        list[str] | None,
        typer.Option(
            help=f"{', '.join(PARTS)}, or all but prepare and soak. The default is {' and '.join(DEFAULT_PARTS)}."
        ),
    ] = None,
    cases: Annotated[int, typer.Option(min=1, help="How many simulated scans, or calls, to time.")] = 5,
    limit_s: Annotated[float, typer.Option(min=0.1, help="When to cut off a Go-ICP that runs until proven.")] = 60.0,
    seconds: Annotated[float, typer.Option(min=1, help="How long each stream or bag is.")] = 20.0,
    minutes: Annotated[float, typer.Option(min=0.1, help="How long the soak lasts.")] = 30.0,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    device: Device = "auto",
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object for each part.")] = False,
) -> None:
    """Time each stage, alone and beside other tools, on simulated scans. Run it on an otherwise idle machine."""
    asked = part or DEFAULT_PARTS
    if unknown := [name for name in asked if name not in (*PARTS, "all")]:
        raise InputError(f"part {unknown[0]!r}: choose among {', '.join(PARTS)} and all")
    names = [name for name in PARTS if name in asked or ("all" in asked and name not in _LONG)]

    from liver_completion_ros.evaluation.benchmarks.suite import Benchmarks
    from liver_completion_ros.geometry.threads import THREADS
    from liver_completion_ros.patient.bundle import demo_bundle_path, load_bundle

    path = bundle or demo_bundle_path()
    patient = load_bundle(path)
    benchmarks = Benchmarks(patient, cases, seed, device, limit_s)
    load = round(os.getloadavg()[0], 1)
    about = {"bundle": patient.id, "threads": THREADS, "machine": platform.machine(), "load": load}
    if not as_json:
        typer.echo(f"Bundle {patient.id}; {THREADS} threads on {about['machine']}; load before the run: {load}.")
    for name in names:
        if name in _OVER_DDS:
            table = _through_the_nodes(name, path, seconds, minutes, device)
        elif name in _AS_USERS_CALL_IT:
            table = _as_users_call_it(name, path, cases, seconds, device)
        else:
            table = getattr(benchmarks, name.replace("-", "_"))()
        typer.echo(json.dumps({"part": name} | about | table.as_data()) if as_json else f"\n{table.as_text()}")


def _as_users_call_it(name: str, bundle: Path, cases: int, seconds: float, device: str) -> "Table":
    from liver_completion_ros.test_rig.timings import time_api, time_commands, time_preparation, time_replay

    if name == "prepare":
        return time_preparation(bundle, device)
    if name == "replay":
        return time_replay(bundle, device, seconds)
    return (time_api if name == "api" else time_commands)(bundle, device, cases)


def _through_the_nodes(name: str, bundle: Path, seconds: float, minutes: float, device: str) -> "Table":
    from liver_completion_ros.reports.tables import Table

    title = _OVER_DDS[name]
    if find_spec("rclpy") is None:
        return Table(title, [], "Skipped: this needs ROS 2. Source it, or run `make setup`.")
    from liver_completion_ros.test_rig.benchmark import STREAMS, benchmark_nodes, soak
    from liver_completion_ros.test_rig.transport import count_arrivals

    if name == "transport":
        return Table(title, count_arrivals(bundle))
    if name == "soak":
        return Table(title, [soak(bundle, minutes, device)])
    return Table(title, [{"stream": str(each)} | benchmark_nodes(bundle, each, seconds, device) for each in STREAMS])
