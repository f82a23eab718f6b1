"""The reference Go-ICP, py-goicp (GPL-3), as an optional solver.

It runs in a process of its own, because it prints, holds the GIL and has no deadline.
"""

import json
import math
import os
import signal
import sys
import threading
import weakref
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from liver_completion_ros.errors import InputError
from liver_completion_ros.geometry.transforms import apply, rigid
from liver_completion_ros.registration.search.goicp import GoIcpResult
from liver_completion_ros.registration.search.kernels import trimmed_count

PUBLISHED_TOLERANCE_MM = 3.5  # Go-ICP's usual gap of 0.001, on a liver scaled to [-1, 1]
LONGEST_SEARCH_S = 120.0
_EXPANSION = 2.0  # its field spans this many times the model, as published


def is_installed() -> bool:
    return find_spec("py_goicp") is not None


class PyGoIcp:
    def __init__(self, model_points: np.ndarray, cell_mm: float = 2.0) -> None:
        """Builds py-goicp's distance field, which is slow. `model_points` should be about `cell_mm` apart."""
        if not is_installed():
            raise InputError("solver pygoicp: py-goicp is not installed (see docs/install.md); or choose builtin")
        self._model_points, self._lock = model_points, threading.Lock()
        self._centre = (model_points.min(axis=0) + model_points.max(axis=0)) / 2
        self._scale_mm = float(np.ptp(model_points, axis=0).max()) / 2
        command = [sys.executable, str(Path(__file__).with_name("pygoicp_worker.py"))]
        self._worker = Popen(command, stdin=PIPE, stdout=PIPE, text=True, start_new_session=True)
        self.close = weakref.finalize(self, _end, self._worker)
        cells = math.ceil(2 * _EXPANSION * self._scale_mm / cell_mm)
        self._ask(model=((model_points - self._centre) / self._scale_mm).tolist(), cells=cells, expansion=_EXPANSION)

    def register(
        self,
        points: np.ndarray,
        T_preop_scan_start: np.ndarray | None = None,
        *,
        trim: float = 0.1,
        tolerance_mm: float = PUBLISHED_TOLERANCE_MM,
        deadline_s: float | None = None,
    ) -> GoIcpResult:
        """The RMS and the proof are py-goicp's own: on its field, for poses that leave the centroid in the model's box.

        A search that is cut off yields nothing, so the start comes back, unproven. py-goicp does not report its work.
        """
        start = T_preop_scan_start
        if start is None:
            start = rigid(np.eye(3), self._centre - points.mean(axis=0))
        placed = (apply(start, points) - self._centre) / self._scale_mm
        found = self._ask(
            points=placed.tolist(),
            reach=1 + float(np.linalg.norm(placed.mean(axis=0))),
            gap=(tolerance_mm / self._scale_mm) ** 2,
            trim=float(trim),
            deadline_s=LONGEST_SEARCH_S if deadline_s is None else max(deadline_s, 1e-3),
        )
        if found is None:
            distances = np.sort(KDTree(self._model_points).query(apply(start, points))[0])
            rms_mm = float(np.sqrt(np.mean(distances[: len(points) - trimmed_count(len(points), trim)] ** 2)))
            return GoIcpResult(start, rms_mm, 0.0, rms_mm, proven=False, work=0)
        rotation, rms_mm = np.array(found["R"]), math.sqrt(found["mean_square"]) * self._scale_mm
        pose = rigid(rotation, self._centre - rotation @ self._centre + self._scale_mm * np.array(found["t"])) @ start
        lower_mm = math.sqrt(max(rms_mm**2 - tolerance_mm**2, 0))
        return GoIcpResult(pose, rms_mm, lower_mm, min(rms_mm, tolerance_mm), proven=True, work=0)

    def _ask(self, **request: Any) -> Any:
        assert self._worker.stdin and self._worker.stdout
        with self._lock, suppress(BrokenPipeError):
            print(json.dumps(request), file=self._worker.stdin, flush=True)
            if reply := self._worker.stdout.readline():
                return json.loads(reply)
        raise InputError("solver pygoicp: its process ended (out of memory, or a broken build); choose builtin")


def _end(worker: Popen) -> None:
    with suppress(ProcessLookupError):
        os.killpg(worker.pid, signal.SIGKILL)  # the group holds a search under way too
    worker.communicate()
