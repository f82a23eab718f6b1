"""Speed, beside the tools that one would otherwise use. Each part gives a table; all share the same simulated scans."""

import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from statistics import median
from time import perf_counter, process_time
from typing import Any, TypeVar

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from liver_completion_ros.completion.completer import FINE
from liver_completion_ros.evaluation.accuracy import score, summarise, trials_of
from liver_completion_ros.evaluation.baselines import BASELINES
from liver_completion_ros.evaluation.benchmarks.peers import installed_peers
from liver_completion_ros.evaluation.benchmarks.scaling import USUAL_SIZES, Scaling, measure_scaling
from liver_completion_ros.evaluation.benchmarks.tracking import PEER_POINTS, PEERS, benchmark_tracking
from liver_completion_ros.evaluation.outcomes import Method, our_method, rigid_method
from liver_completion_ros.evaluation.shape_metrics import compare_shapes
from liver_completion_ros.evaluation.simulated_rows import SimulatedRows
from liver_completion_ros.evaluation.trials import Row, Trial
from liver_completion_ros.geometry import threads
from liver_completion_ros.geometry.clouds import condense, spread_evenly
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.transforms import apply, invert, mean_distance
from liver_completion_ros.io.exports import ply_bytes
from liver_completion_ros.io.meshes import NO_FACES
from liver_completion_ros.patient.bundle import Bundle, save_bundle
from liver_completion_ros.pipeline import Pipeline
from liver_completion_ros.processes import COMMAND
from liver_completion_ros.registration.registrar import Registrar
from liver_completion_ros.registration.search import pygoicp
from liver_completion_ros.registration.search.goicp import go_icp, warm_up_go_icp
from liver_completion_ros.registration.search.icp import icp_many
from liver_completion_ros.registration.settings import RegistrationOptions
from liver_completion_ros.reports.tables import Table

GO_ICP_POINTS = 200
_SAME_POSE_MM = 2.0
_FIRST_POSE_COLUMNS = (
    "median_seconds",
    "accepted_share",
    "tre_mm",
    "median_tre_mm",
    "tre_where_first_accepts_mm",
    "over_20_mm_share",
)
_NO_PY_GOICP = "py-goicp was skipped: it is not installed (see docs/install.md)."

Result = TypeVar("Result")


class Benchmarks:
    def __init__(self, bundle: Bundle, cases: int, seed: int, device: str, limit_s: float) -> None:
        self._bundle, self._seed, self._device, self._limit_s = bundle, seed, device, limit_s
        simulated = SimulatedRows(bundle, seed)
        self._row, self._dense_row = simulated.row("paper", cases), simulated.row("paper-dense", cases)

    def stages(self) -> Table:
        rows, notes = dict[str, dict[str, Any]](), []
        for view, (_, trials) in self._views.items():
            runs = [timed(self._pipeline.register, trial.points, trial.viewpoint) for trial in trials]
            times = [result.seconds | {"first pose": seconds} for result, seconds in runs]
            for stage in max(times, key=len):
                times_ms = [1e3 * each.get(stage, 0.0) for each in times]
                cells = {f"{view}_median_ms": median(times_ms), f"{view}_worst_ms": max(times_ms)}
                rows.setdefault(stage, {"stage": stage}).update(cells)
            notes.append(f"{sum(result.accepted for result, _ in runs)} of {len(runs)} {view} views were accepted.")
        note = f"From points in memory, on {self._pipeline.completer.device}. {' '.join(notes)}"
        return Table("First pose, by stage", list(rows.values()), note)

    def start_up(self) -> Table:
        rows, command = [], [*COMMAND, "register", "--json"]
        with tempfile.TemporaryDirectory() as folder:
            save_bundle(self._bundle, bundle := Path(folder) / "patient.bundle")
            (scan := Path(folder) / "scan.ply").write_bytes(ply_bytes(Surface(self._trials[0].points, NO_FACES)))
            for run in 1, 2, 3:
                started, arguments = perf_counter(), [str(bundle), str(scan), "--device", self._device]
                with subprocess.Popen([*command, *arguments], stdout=subprocess.PIPE) as process:
                    seconds = perf_counter() - started if process.stdout and process.stdout.readline() else None
                rows.append({"run": run, "result_s": seconds, "exit_s": perf_counter() - started})
        return Table("`register`, from the shell", rows, "The first run after installing also compiles the kernels.")

    def first_pose(self) -> Table:
        """Every method's set-up is left out of its time."""
        methods = {"best": our_method(self._pipeline), "paper, builtin": self._papers_pipeline("builtin")}
        peers, skipped = installed_peers(self._bundle)
        methods |= {name: rigid_method(make(self._bundle)) for name, make in BASELINES.items()} | peers
        for method in methods.values():
            method(self._trials[0])
        rows, note = [], _NO_PY_GOICP
        if pygoicp.is_installed():
            methods["paper, pygoicp"] = self._papers_pipeline("pygoicp")
            note = f"A py-goicp search is cut off after {self._limit_s:g} s."
        for view, (row, trials) in self._views.items():
            measures = summarise(row, [score(trial, methods) for trial in trials])["methods"]
            rows += [
                {
                    "view": view,
                    "method": name,
                    "times_best": each["median_seconds"] / measures["best"]["median_seconds"],
                }
                | {key: each[key] for key in _FIRST_POSE_COLUMNS}
                for name, each in measures.items()
            ]
        note = f"Only `best` has a verdict to refuse with. {note} {skipped}".strip()
        return Table("First pose, beside other methods", rows, note)

    def goicp(self) -> Table:
        """On perfect completions, so that the solvers are compared and not the network."""
        field, rng, tolerance_mm = self._bundle.field, np.random.default_rng(self._seed), pygoicp.PUBLISHED_TOLERANCE_MM
        limits: dict[str, Any] = {"trim": 0.1, "tolerance_mm": tolerance_mm, "deadline_s": self._limit_s}
        peer, note = None, _NO_PY_GOICP
        if pygoicp.is_installed():
            peer, seconds = timed(pygoicp.PyGoIcp, self._bundle.anatomy.liver.sample(30_000, rng)[0], field.spacing_mm)
            note = (
                f"py-goicp uses one thread. It built its field in {seconds:.1f} s, which is left out."
                " Both RMS are on our field. The optimum is the same if ICP takes both poses to within"
                f" {_SAME_POSE_MM:g} mm of each other. An unproven search was cut off after {self._limit_s:g} s."
            )
        clouds = [self._whole_surface(trial, rng) for trial in self._trials]
        warm_up_go_icp(field)
        rows = []
        for number, points in enumerate(clouds, 1):
            ours, seconds = timed(go_icp, points, field, **limits)
            row = {"case": number, "ours_s": seconds, "ours_rms_mm": ours.rms_mm, "ours_proven": ours.proven}
            if peer is not None:
                theirs, their_seconds = timed(peer.register, points, **limits)
                poses = np.array([ours.T_preop_scan, theirs.T_preop_scan])
                settled = [apply(pose, points) for pose in icp_many(points, field, poses, 200, limits["trim"])[0]]
                row |= {
                    "py_goicp_s": their_seconds,
                    "py_goicp_rms_mm": float(icp_many(points, field, poses, 0, limits["trim"])[1][1]),
                    "py_goicp_proven": theirs.proven,
                    "same_optimum": mean_distance(*settled) < _SAME_POSE_MM,
                    "speed_up": their_seconds / seconds,
                }
            rows.append(row)
        return Table(f"Go-ICP from no seed: {GO_ICP_POINTS} points, tolerance {tolerance_mm:g} mm", rows, note)

    def mise(self) -> Table:
        completer, points = self._pipeline.completer, self._trials[0].points
        encoding, rows, meshes = completer.encode(condense(points, completer.network.settings.points)), [], []
        for name, grid in (("MISE, 32^3 to 128^3", FINE), ("dense 128^3", (128, 0))):
            runs = [timed(completer.surface, encoding, grid) for _ in range(3)]
            meshes.append(runs[0][0])
            rows.append({"grid": name, "seconds": median(each for _, each in runs), "triangles": len(meshes[-1].faces)})
        whole = median(timed(self._pipeline.mesh, trial.points)[1] for trial in self._trials)
        rows.append({"grid": "from a scan's points to its mesh, by MISE", "seconds": whole})
        iou = compare_shapes(meshes[0], meshes[1], np.random.default_rng(0)).iou
        return Table("The completed mesh", rows, f"The two meshes have an IoU of {iou:.4f}.")

    def threads(self) -> Table:
        ours, rows = our_method(self._pipeline), []
        points = self._whole_surface(self._trials[0], np.random.default_rng(self._seed))
        for count in sorted({1, threads.THREADS}):
            with _threads_limited_to(count):
                measures = summarise(self._row, [score(trial, {"": ours}) for trial in self._trials])["methods"][""]
                search, seconds = timed(go_icp, points, self._bundle.field, tolerance_mm=0.0, budget=100_000_000)
            first_pose = {key: measures[key] for key in _FIRST_POSE_COLUMNS[:3]}
            rows.append({"threads": count, **first_pose, "go_icp_s": seconds, "go_icp_rms_mm": search.rms_mm})
        return Table("One thread beside all", rows, "A first pose; and Go-ICP alone, with the same work each time.")

    def tracking(self) -> Table:
        clouds = {"640x480 frame": None, "segmented, 15,000 points": 15_000}
        rows = [{"cloud": name} | benchmark_tracking(self._pipeline, count)[0] for name, count in clouds.items()]
        return Table("Tracking a simulated, breathing liver, without ROS", rows)

    def tracking_peers(self) -> Table:
        note = f"The peers fit a rigid pose to {PEER_POINTS:,} of them. Ours also deforms, judges and bounds it."
        note += "" if "small_gicp" in PEERS else " small_gicp was skipped: `pip install small_gicp` adds it."
        return Table("Tracking on 15,000 segmented points", benchmark_tracking(self._pipeline, 15_000, True), note)

    def scaling(self) -> Table:
        runs, surface, rng = measure_scaling(), _true_surface(self._trials[0]), np.random.default_rng(self._seed)
        visible = surface.area_vectors @ (self._trials[0].points.mean(axis=0) - surface.centroid) > 0
        for size in (USUAL_SIZES["points"], 10 * USUAL_SIZES["points"]):
            register, points, started = self._pipeline.register, surface.sample(size, rng, visible)[0], process_time()
            register(points)
            runs.append(Scaling("registering points", size, process_time() - started))
        rows = [run._asdict() for run in runs]
        for usual, large in zip(rows[::2], rows[1::2], strict=True):
            large |= {f"{key}_ratio": large[key] / usual[key] for key in ("seconds", "memory_mb") if usual[key] > 0}
        return Table("Ten times the usual input", rows, "Seconds are the processor's. Linear growth has a ratio of 10.")

    def _papers_pipeline(self, solver: str) -> Method:
        """Completion and Go-ICP alone: it is not charged for our cropping or our verdict."""
        options = RegistrationOptions("paper", solver, deadline_s=self._limit_s if solver == "pygoicp" else None)
        registrar = Registrar(self._bundle, options)

        def register(points: np.ndarray, viewpoint: np.ndarray | None) -> np.ndarray:
            completion = self._pipeline.complete(points, mesh=True)
            search = registrar.go_icp(points, completion, registrar.seed(completion))
            return np.eye(4) if search is None else invert(search.T_preop_scan)

        return rigid_method(register)

    @cached_property
    def _trials(self) -> list[Trial]:
        return list(trials_of(self._row, self._seed))

    @cached_property
    def _views(self) -> dict[str, tuple[Row, list[Trial]]]:
        dense = list(trials_of(self._dense_row, self._seed))
        return {"sparse": (self._row, self._trials), "dense": (self._dense_row, dense)}

    @cached_property
    def _pipeline(self) -> Pipeline:
        pipeline = Pipeline(self._bundle, RegistrationOptions(), self._device)
        pipeline.register(self._trials[0].points)  # loads the compiled kernels
        return pipeline

    @staticmethod
    def _whole_surface(trial: Trial, rng: np.random.Generator) -> np.ndarray:
        points = _true_surface(trial).sample(20 * GO_ICP_POINTS, rng)[0]
        return points[spread_evenly(points, GO_ICP_POINTS)]


def timed(function: Callable[..., Result], *arguments: Any, **options: Any) -> tuple[Result, float]:
    started = perf_counter()
    return function(*arguments, **options), perf_counter() - started


@contextmanager
def _threads_limited_to(count: int) -> Iterator[None]:
    ours, torch_threads = threads.THREADS, torch.get_num_threads()
    try:
        with threadpool_limits(count):
            threads.THREADS = count
            torch.set_num_threads(count)
            yield
    finally:
        threads.THREADS = ours
        torch.set_num_threads(torch_threads)


def _true_surface(trial: Trial) -> Surface:
    assert trial.truth is not None and trial.truth.surface is not None
    return trial.truth.surface
