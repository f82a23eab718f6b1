"""The Python interface: what the command line does, as typed calls. Bad input raises `InputError`."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from liver_completion_ros.errors import InputError
from liver_completion_ros.files import writing, written_whole
from liver_completion_ros.patient.anatomy import Landmarks
from liver_completion_ros.patient.bundle import Bundle, demo_bundle_path, is_bundle, load_bundle, save_bundle
from liver_completion_ros.patient.probe import Probe, ProbeAccuracy, named_probe

if TYPE_CHECKING:
    from liver_completion_ros.io.scans import Scan
    from liver_completion_ros.registration.estimate import Estimate
    from liver_completion_ros.reports.overlay import Sight

__all__ = [
    "Bundle",
    "InputError",
    "Patient",
    "ProbeAccuracy",
    "Result",
    "demo_bundle_path",
    "inspect",
    "prepare",
    "upgrade",
]

OVERLAY = "overlay.png"

File = Path | str
ProbePoints = File | Mapping[str, Any] | Iterable[tuple[str, Any]]
Progress = Callable[[str, int, int], None]  # the stage, how many of its items are done, and how many it has


def inspect(model: File, label: str | int | None = None) -> dict[str, Any]:
    """A model's volume, extent, repairs and warnings, as `inspect --json` prints them."""
    from liver_completion_ros.io.models import load_anatomy
    from liver_completion_ros.reports.inspection import summarise

    return summarise(load_anatomy(model, label))


def prepare(
    model: File,
    out: File,
    *,
    preset: str = "cpu",
    label: str | int | None = None,
    anterior: str = "-y",
    structures: Mapping[str, File] | None = None,
    landmarks: File | None = None,
    seed: int = 0,
    device: str = "auto",
    overwrite: bool = False,
    ignore_warnings: bool = False,
    progress: Progress = lambda stage, done, total: None,
) -> Bundle:
    """Checks all input, then writes the bundle `out` and its report. A stopped call goes on where it was."""
    from liver_completion_ros.io.models import load_anatomy

    out = _new_bundle_path(out, overwrite)
    if not 0 <= seed < 2**63:
        raise InputError(f"seed {seed}: must be from 0 to 2^63 - 1")
    inspection = load_anatomy(model, label, anterior, structures, landmarks)
    _refuse(model, inspection.warnings, ignore_warnings)

    from liver_completion_ros.completion.device import choose_device
    from liver_completion_ros.preparation.presets import PRESETS
    from liver_completion_ros.preparation.stages import make_bundle

    if preset not in PRESETS:
        raise InputError(f"preset {preset!r}: choose from {', '.join(PRESETS)}")

    return make_bundle(inspection, out, preset, seed, choose_device(device), partial(_save, out, overwrite), progress)


def upgrade(
    old: File, out: File, *, overwrite: bool = False, progress: Progress = lambda stage, done, total: None
) -> Bundle:
    """Writes `out`, a bundle of an earlier release calibrated and validated for this one, and its report."""
    from liver_completion_ros.preparation.stages import upgrade_bundle

    bundle, out = load_bundle(old), _new_bundle_path(out, overwrite)
    if out.exists() and out.samefile(old):
        raise InputError(f"{out}: is the old bundle itself, which is left as it is; choose another name")
    return upgrade_bundle(bundle, out, partial(_save, out, overwrite), progress)


def _new_bundle_path(given: File, overwrite: bool) -> Path:
    out = Path(given)
    if out.is_dir():
        raise InputError(f"{out}: is a folder; a bundle is one file, such as {out / 'patient.bundle'}")
    if os.path.lexists(out) and not overwrite:
        raise InputError(f"{out}: already exists; choose another name, or pass --overwrite")
    if out.exists() and out.stat().st_size and not is_bundle(out):
        raise InputError(f"{out}: is not a bundle, and only a bundle is ever overwritten")
    return out


def _save(out: Path, overwrite: bool, bundle: Bundle) -> None:
    from liver_completion_ros.reports.patient import write_patient_report

    write_patient_report(bundle, report_path(out))  # first, for once the bundle exists the command is done
    save_bundle(bundle, out, overwrite)


def report_path(bundle: File) -> Path:
    return Path(f"{bundle}.report.html")


@dataclass(frozen=True, eq=False)
class Result:
    """One scan's outcome, in mm and in the scan's frame. What a refusal must not give is None."""

    accepted: bool
    reason: str
    reason_code: str
    T_scan_preop: np.ndarray | None
    landmarks_mm: np.ndarray | None
    error_bound_mm: np.ndarray | None
    T_unchecked: np.ndarray | None  # only from the methods `paper` and `no-completion`
    seconds: float
    go_icp_gap_mm: float | None  # what is left between Go-ICP's bounds
    go_icp_proven: bool
    estimate: "Estimate | None"  # moves any pre-operative point, and bounds its error
    probe: list[dict[str, Any]]  # each probe point's name, residual_mm, and whether it was used
    _sight: "Sight" = field(repr=False)  # for the overlay alone, as it may hold a refused fit


class Patient:
    """A bundle, loaded and ready to register scans."""

    def __init__(
        self,
        bundle: File,
        *,
        landmarks: File | np.ndarray | None = None,
        method: str = "best",
        solver: str = "builtin",
        max_error_bound_mm: float | None = None,
        device: str = "auto",
        ignore_warnings: bool = False,
        allow_unvalidated: bool = False,
        probe_accuracy: ProbeAccuracy = ProbeAccuracy(),  # noqa: B008
    ) -> None:
        """`landmarks` are pre-operative points, the bundle's by default. Only those that a probe names are fitted."""
        self.bundle = load_bundle(bundle)
        self.landmarks, self._accuracy = checked_landmarks(landmarks, self.bundle, ignore_warnings), probe_accuracy

        from liver_completion_ros.pipeline import Pipeline
        from liver_completion_ros.registration.settings import RegistrationOptions

        most_mm = RegistrationOptions.max_error_bound_mm if max_error_bound_mm is None else max_error_bound_mm
        options = RegistrationOptions(method, solver, most_mm, allow_unvalidated=allow_unvalidated)
        self._pipeline = Pipeline(self.bundle, options, device)

    def register(
        self,
        scan: "File | np.ndarray | Scan | None" = None,
        viewpoint: np.ndarray | None = None,
        *,
        colours: np.ndarray | None = None,
        probe: ProbePoints | None = None,
    ) -> Result:
        """`scan` is a file or (n, 3) points in mm; `viewpoint` is the camera's position in their frame, in mm.

        `colours` are the points' (n, 3) bytes. They are only drawn. `probe` is a point list in the scan's frame
        and unit, or names that each have one point or several, in mm. With three landmarks it needs no scan.
        """
        from liver_completion_ros.io.scans import Scan, open_scan
        from liver_completion_ros.registration.probing import probe_rows
        from liver_completion_ros.reports.overlay import Sight

        if scan is None and probe is None:
            raise InputError("give a scan, probe points, or both")
        scan, scale = open_scan(scan) if isinstance(scan, File) else scan, None
        if isinstance(scan, Scan):
            viewpoint, colours = (
                scan.viewpoint if viewpoint is None else viewpoint,
                scan.colours if colours is None else colours,
            )
            scale, scan = scan.scale, scan.points
        probed = None if probe is None else self._probe(probe, scale)
        camera = None if viewpoint is None else _as_points([viewpoint], "viewpoint")[0]
        if camera is not None and not np.isfinite(camera).all():
            raise InputError("viewpoint: must be three finite numbers")
        scan, points = _as_points(np.empty((0, 3)) if scan is None else scan, "scan"), self.landmarks.points
        if colours is not None and ((colours := np.array(colours)).shape != scan.shape or colours.dtype != np.uint8):
            raise InputError("colours: expected a row of red, green and blue for each point, as uint8")
        found = self._pipeline.register(scan, camera, points, probed)
        estimate, search = found.estimate, found.search
        is_published_method = self._pipeline.registrar.options.method != "best"
        caveat = "" if self.bundle.validation["passed"] else "; the bundle failed its validation"
        sight = Sight(
            state="accepted" if estimate else "refused",
            reason=(found.verdict.reason or "the scan passed every check") + caveat,
            # A copy, as the caller may fill its array with the next scan before it saves this one.
            points=probed.points if probed and not len(scan) else scan.copy(),
            colours=colours,
            viewpoint=np.zeros(3) if camera is None and found.has_camera else camera,
            liver=found.liver_points,
            estimate=found.unchecked,
            is_pose=found.accepted,
        )
        if estimate:
            moved, bounds_mm = estimate.move(points), estimate.error_bound_mm(points)
            sight = replace(sight, target_names=self.landmarks.names, targets=moved, bounds_mm=bounds_mm)
        return Result(
            accepted=found.accepted,
            reason=found.verdict.reason,
            reason_code=found.verdict.code.value,
            T_scan_preop=estimate.T_scan_preop if estimate else None,
            landmarks_mm=sight.targets if estimate else None,
            error_bound_mm=sight.bounds_mm if estimate else None,
            T_unchecked=found.unchecked.T_scan_preop if found.unchecked and is_published_method else None,
            seconds=sum(found.seconds.values()),
            go_icp_gap_mm=search.gap_mm if search else None,
            go_icp_proven=bool(search and search.proven),
            estimate=estimate,
            probe=[row._asdict() for row in probe_rows(probed, found.probed)] if probed else [],
            _sight=sight,
        )

    def overlay(self, result: Result) -> np.ndarray:
        """A picture of the scan and its outcome, a refusal too: RGB, (height, width, 3) uint8."""
        from liver_completion_ros.reports.overlay import draw_overlay

        return draw_overlay(self.bundle.anatomy, result._sight)

    def save(self, result: Result, folder: File) -> list[Path]:
        """Writes the overlay and, unless refused, the registered anatomy for 3D Slicer, in place of any there."""
        from PIL import Image

        from liver_completion_ros.io.exports import remove_registration, write_registration

        picture, paths = Path(folder, OVERLAY), []
        remove_registration(folder)
        with writing(picture):
            picture.unlink(missing_ok=True)
        if result.estimate is not None and result.error_bound_mm is not None:
            T, move = result.estimate.T_scan_preop, result.estimate.move
            paths = write_registration(folder, self.bundle.anatomy, self.landmarks, T, move, result.error_bound_mm)
        with written_whole(picture) as file:
            Image.fromarray(self.overlay(result)).save(file, "PNG")
        return [*paths, picture]

    def _probe(self, given: ProbePoints, scale: np.ndarray | None) -> Probe:
        from liver_completion_ros.io.landmarks import read_landmarks_noting

        named = partial(named_probe, anatomy=self.bundle.anatomy, targets=self.landmarks, accuracy=self._accuracy)
        if isinstance(given, File):
            read = read_landmarks_noting(Path(given), like=scale, needs_names=True)[0]
            try:
                return named(read.names, read.points)
            except InputError as error:
                raise InputError(f"{given}: {error}") from None
        try:
            pairs = given.items() if isinstance(given, Mapping) else given
            rows = [(str(name), row) for name, each in pairs for row in _as_points(np.atleast_2d(each), "probe")]
        except (TypeError, ValueError):
            raise InputError("probe: expected names, each with x, y and z or with rows of them") from None
        return named([name for name, _ in rows], np.reshape([row for _, row in rows], (-1, 3)))


def checked_landmarks(given: File | np.ndarray | None, bundle: Bundle, ignore_warnings: bool = False) -> Landmarks:
    """Pre-operative points, the bundle's own by default."""
    if given is None:
        return bundle.anatomy.landmarks
    from liver_completion_ros.io.landmarks import read_landmarks
    from liver_completion_ros.patient.plausibility import landmark_warnings

    if isinstance(given, File):
        source, landmarks = str(given), read_landmarks(Path(given))
    else:
        points = _as_points(given, "landmarks")
        source, landmarks = "landmarks", Landmarks(tuple(str(n + 1) for n in range(len(points))), points)
    if not np.isfinite(landmarks.points).all():
        raise InputError(f"{source}: a coordinate is not a finite number")
    _refuse(source, landmark_warnings(landmarks, bundle.field), ignore_warnings)
    return landmarks


def _refuse(source: File, warnings: list[str], ignore_warnings: bool) -> None:
    if warnings and not ignore_warnings:
        raise InputError(f"{source}: {'; '.join(warnings)}. If that is as it should be, pass --ignore-warnings")


def _as_points(values: Any, what: str) -> np.ndarray:
    points = np.asarray(values, dtype=float)
    if points.ndim != 2 or points.shape[1] != 3:
        raise InputError(f"{what}: expected rows of x, y and z, not an array of shape {points.shape}")
    return points
