"""How long `register` takes from the shell to its first result."""

import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import numpy as np

from liver_completion_ros.evaluation.reports.tables import Table
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.io.exports import ply_bytes
from liver_completion_ros.patient.bundle import Bundle, save_bundle


def time_start_up(bundle: Bundle, points: np.ndarray, device: str, runs: int = 3) -> Table:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        files = Path(folder) / "patient.bundle", Path(folder) / "scan.ply"
        save_bundle(bundle, files[0])
        files[1].write_bytes(ply_bytes(Surface(points, np.empty((0, 3), int))))
        command = [sys.executable, "-m", "liver_completion_ros.cli.main", "register", *map(str, files)]
        for run in range(1, runs + 1):
            started = perf_counter()
            with subprocess.Popen([*command, "--json", "--device", device], stdout=subprocess.PIPE) as process:
                assert process.stdout is not None
                answered, seconds = bool(process.stdout.readline()), perf_counter() - started
            rows.append({"run": run, "result_s": seconds if answered else None, "exit_s": perf_counter() - started})
    return Table("`register`, from the shell", rows, "The first run after an installation also compiles the kernels.")
