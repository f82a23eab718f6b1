"""Times what users call, from the shell and from Python, on small and large simulated inputs."""

import subprocess
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from liver_completion_ros.api import Patient
from liver_completion_ros.evaluation.benchmarks.suite import timed
from liver_completion_ros.geometry.simplification import simplify
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.transforms import apply
from liver_completion_ros.io.exports import ply_bytes
from liver_completion_ros.io.meshes import NO_FACES
from liver_completion_ros.live.frames import Frame, crop_frame
from liver_completion_ros.live.settings import CropSettings
from liver_completion_ros.live.surface_map import SurfaceMap
from liver_completion_ros.messages.bags import CLOUD_TYPE, BagWriter
from liver_completion_ros.messages.cdr import NS_PER_S, Header
from liver_completion_ros.messages.clouds import cloud_bytes
from liver_completion_ros.patient.bundle import Bundle, load_bundle
from liver_completion_ros.processes import COMMAND
from liver_completion_ros.registration.settings import Mapping
from liver_completion_ros.reports.tables import Table
from liver_completion_ros.simulation.scenes import BREATH_MM, BREATH_S, SyntheticScene
from liver_completion_ros.simulation.streams import Laparoscope

Row = dict[str, Any]
SIZES = (160, 120), (640, 480), (1280, 720)
REPLAYS = (160, 120, 10), (640, 480, 30)  # width, height and rate
_DISTANCE_MM, _LANDMARKS, _ON_LIVER = 300.0, 4, (30, 5000)


def time_commands(path: Path, device: str, repeats: int) -> Table:
    bundle, ours = load_bundle(path), (path, "--device", device, "--allow-unvalidated")
    with tempfile.TemporaryDirectory() as name:
        folder, liver = Path(name), bundle.anatomy.liver

        def saved(surface: Surface, name: str) -> Path:
            (file := folder / f"{name}.ply").write_bytes(ply_bytes(surface))
            return file

        runs: dict[str, tuple[object, ...]] = {"--help": ("--help",), "inspect: a bundle": ("inspect", path)}
        for number, surface in enumerate([simplify(liver, 2000), liver]):
            arguments = saved(surface, f"liver{number}"), "--picture", folder / "liver.png"
            runs[f"inspect: {len(surface.faces):,} triangles"] = "inspect", *arguments
        for width, height in SIZES:
            scan = saved(Surface(_frame_mm(_scene(bundle, width, height)), NO_FACES), f"{width}")
            runs[f"register: {width}x{height}"] = "register", *ours, scan
        runs[f"register --out: {width}x{height}"] = "register", *ours, scan, "--out", folder / "registered"
        runs["evaluate: 5 cases"] = "evaluate", *ours, "--row", "paper", "--cases", 5
        rows = [{"command": name, "seconds": _median_s(partial(_run, *each), repeats)} for name, each in runs.items()]
    return Table("Commands, from the shell to their exit", rows, "`prepare` and `upgrade` are the part `prepare`.")


def time_preparation(path: Path, device: str) -> Table:
    bundle = load_bundle(path)
    with tempfile.TemporaryDirectory() as name:
        (model := Path(name, "liver.ply")).write_bytes(ply_bytes(bundle.anatomy.liver))
        axis = int(np.abs(bundle.anatomy.anterior).argmax())
        anterior = f"--anterior={'-+'[int(bundle.anatomy.anterior[axis] > 0)]}{'xyz'[axis]}"
        runs = {
            f"prepare --preset {preset}": ("prepare", model, anterior, "--preset", preset, "--device", device)
            for preset in ("smoke", "cpu")
        } | {"upgrade": ("upgrade", path)}
        rows = [
            {"command": command, "seconds": timed(_run, *each, "--out", Path(name, f"{number}.bundle"))[1]}
            for number, (command, each) in enumerate(runs.items())
        ]
    return Table("Preparing this liver, from the shell", rows)


def time_replay(path: Path, device: str, seconds: float) -> Table:
    bundle, rows = load_bundle(path), []
    for width, height, rate_hz in REPLAYS:
        scene, half = _scene(bundle, width, height), round(BREATH_S * rate_hz / 2)
        clouds = [scene.frame(k / rate_hz, BREATH_MM).xyz_m for k in range(half + 1)]
        clouds, taken_s = clouds + clouds[-2:0:-1], []
        for count in 1, round(seconds * rate_hz) + 1:
            with tempfile.TemporaryDirectory() as name:
                with BagWriter(bag := Path(name, "bag")) as writer:
                    for k in range(count):
                        header = Header(NS_PER_S + k * NS_PER_S // rate_hz, "camera")
                        writer.write(
                            "/points", CLOUD_TYPE, header.stamp_ns, cloud_bytes(header, clouds[k % (2 * half)])
                        )
                arguments = path, bag, "--out", Path(name, "out"), "--device", device, "--allow-unvalidated"
                taken_s.append(timed(_run, "replay", *arguments)[1])
        figures = {"one_cloud_s": taken_s[0], "each_recorded_second_s": (taken_s[1] - taken_s[0]) / seconds}
        rows.append({"bag": f"{width}x{height} at {rate_hz} Hz"} | figures)
    return Table("`replay`, from the shell", rows, f"Of {seconds:g} s of breathing, with the report.")


def time_api(path: Path, device: str, repeats: int) -> Table:
    bundle = load_bundle(path)
    marks = bundle.field.interior(500)[:: 500 // _LANDMARKS][:_LANDMARKS]
    patient, seconds = timed(Patient, path, landmarks=marks, device=device, allow_unvalidated=True)
    rows = [{"call": "Patient, after its imports", "ms": 1e3 * seconds}]
    with tempfile.TemporaryDirectory() as folder:
        rows += [{"call": name, "ms": 1e3 * _median_s(call, repeats)} for name, call in _calls(patient, Path(folder))]
    return Table("The Python interface", rows + list(_map_rows(bundle)))


def _calls(patient: Patient, folder: Path) -> Iterator[tuple[str, Callable[[], object]]]:
    anatomy = patient.bundle.anatomy
    for width, height in SIZES:
        points = _frame_mm(scene := _scene(patient.bundle, width, height))
        result = patient.register(points)
        size = f"{width}x{height}" + ("" if result.accepted else ", refused")
        yield f"register: {size}", partial(patient.register, points)
        yield f"overlay: {size}", partial(patient.overlay, result)
    yield f"save: {size}", partial(patient.save, result, folder)
    placed = dict(zip(patient.landmarks.names, apply(scene.T_table_preop, patient.landmarks.points), strict=True))
    for count in _ON_LIVER:
        front = anatomy.liver.sample(count, np.random.default_rng(0), anatomy.liver.area_vectors @ anatomy.anterior > 0)
        probe = placed | {"liver": apply(scene.T_table_preop, front[0])}
        yield f"register: {count + _LANDMARKS:,} probe points alone", partial(patient.register, probe=probe)
    yield f"register: those and {size}", partial(patient.register, points, probe=probe)


def _map_rows(bundle: Bundle) -> Iterator[Row]:
    for has_tf in True, False:
        scope = Laparoscope(bundle.anatomy.liver, bundle.anatomy.anterior, np.random.default_rng(0), has_tf)
        surface_map, seconds = SurfaceMap(Mapping()), []
        for moment in scope.sweep(None, 3.0):
            crop = crop_frame(moment.xyz_m, CropSettings(), None, moment.T_fixed_camera)
            seconds.append(timed(surface_map.add, Frame(moment.stamp_ns, crop.points, crop.viewpoint))[1])
        yield {"call": f"the map: a frame of a sweep {'with' if has_tf else 'without'} tf", "ms": 1e3 * median(seconds)}


def _scene(bundle: Bundle, width: int, height: int) -> SyntheticScene:
    return SyntheticScene(bundle.anatomy, width, height, _DISTANCE_MM)


def _frame_mm(scene: SyntheticScene) -> np.ndarray:
    return 1000.0 * scene.frame().xyz_m.reshape(-1, 3)


def _median_s(call: Callable[[], object], repeats: int) -> float:
    return median(timed(call)[1] for _ in range(repeats))


def _run(*arguments: object) -> None:
    """A refusal takes its time like any result. A command that fails has none to give."""
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, check=False)
    if done.returncode > 1:
        raise RuntimeError(f"{arguments[0]} failed: {done.stderr}")
