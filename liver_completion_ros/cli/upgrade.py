"""`liver-completion upgrade`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from liver_completion_ros.cli.prepare import NewBundle, Overwrite, run_stages


def upgrade(
    old: Annotated[Path, typer.Argument(help="A bundle from an earlier release.")],
    out: NewBundle,
    overwrite: Overwrite = False,
) -> None:
    """Calibrate and validate a bundle for this release. It trains nothing, and leaves OLD as it is."""
    from liver_completion_ros import api
    from liver_completion_ros.preparation.progress import UPGRADE_STAGES

    run_stages(UPGRADE_STAGES, out, partial(api.upgrade, old, out, overwrite=overwrite))
