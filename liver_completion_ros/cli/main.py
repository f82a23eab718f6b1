"""The entry point. Exit status: 0 all went well, 1 a scan was refused or a bundle failed, 2 bad input, 3 a crash."""

import atexit
import gc
import sys
import traceback

import typer

from liver_completion_ros.cli.benchmark import benchmark
from liver_completion_ros.cli.evaluate import evaluate
from liver_completion_ros.cli.inspect import inspect
from liver_completion_ros.cli.prepare import prepare, upgrade
from liver_completion_ros.cli.register import register
from liver_completion_ros.cli.replay import replay
from liver_completion_ros.errors import InputError, Refused

app = typer.Typer(
    help="Puts a patient's CT liver where a depth camera sees it now.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (inspect, prepare, upgrade, register, replay, evaluate, benchmark):
    app.command()(command)


def main() -> None:
    atexit.register(gc.freeze)  # Collecting torch's objects would delay the exit.
    gc.set_threshold(100_000)  # At the usual 700, collections take a sixth of the time that the imports do.
    try:
        app(prog_name="liver-completion")
    except InputError as error:
        typer.echo(f"error: {' '.join(str(error).splitlines())}", err=True)
        sys.exit(2)
    except Refused:
        sys.exit(1)
    except SystemExit as end:  # typer's own 1 is for a closed pipe or an abort.
        sys.exit(3 if end.code == 1 else end.code)
    except Exception:
        try:
            traceback.print_exc()
        finally:
            sys.exit(3)


if __name__ == "__main__":
    main()
