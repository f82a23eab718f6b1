"""A recording through the live core, frame by frame, into tables, a bag and a report."""

import csv
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from liver_completion_ros.errors import InputError
from liver_completion_ros.files import refuse_to_replace, written_together
from liver_completion_ros.io.exports import as_cell
from liver_completion_ros.live.blend import Pose
from liver_completion_ros.live.player import Player
from liver_completion_ros.live.settings import LiveSettings
from liver_completion_ros.messages import markers
from liver_completion_ros.messages.bags import CLOUD_TYPE, BagWriter
from liver_completion_ros.messages.cdr import NS_PER_S, Header
from liver_completion_ros.messages.pointers import POINTER_TOPICS, Pointers
from liver_completion_ros.messages.poses import LIVER_FRAME, pose_bytes, targets_bytes, tf_bytes
from liver_completion_ros.messages.recording import Feed, Recording
from liver_completion_ros.patient.anatomy import Anatomy, Landmarks
from liver_completion_ros.pipeline import Pipeline
from liver_completion_ros.reports.live_sight import live_sight
from liver_completion_ros.reports.overlay import Sight
from liver_completion_ros.reports.replay import Record, ReplayReport

TARGETS, PROBE, REPORT, BAG = "targets.csv", "probe_residuals.csv", "report.html", "poses_bag"
RESULTS = "poses.csv", TARGETS, PROBE, REPORT, BAG
FIGURES = ("mean_bound_mm", "visible_share", "see_through_share", "misfit_mm", "noise_mm")
MARKER_PERIOD_S = 1.0
_MOST_NOTES = 10


@dataclass
class Summary:
    clouds: int = 0
    posed: int = 0
    last_reason: str = ""
    notes: list[str] = field(default_factory=list)  # why probe points or targets were not taken

    def add(self, record: Record, notes: list[str]) -> None:
        self.clouds, self.last_reason = self.clouds + 1, record.reason
        self.posed += record.T_scan_preop is not None
        self.notes = list(dict.fromkeys([*self.notes, *notes]))[:_MOST_NOTES]


def check_destination(out: Path, bag: Path, overwrite: bool) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"{out}: is a file, not a folder")
    if bag.resolve().is_relative_to((out / BAG).resolve()):
        raise InputError(f"{out}: the results would replace the bag that is being read")
    refuse_to_replace(*(out / name for name in RESULTS if not overwrite))


def replay_bag(
    pipeline: Pipeline,
    recording: Recording,
    out: Path,
    settings: LiveSettings,
    targets: Landmarks,
    on_frame: Callable[[Record], None],
) -> Summary:
    """The results appear in `out` only once all of them are written."""
    bundle, player, summary = pipeline.registrar.bundle, Player(pipeline, settings, targets), Summary()
    report, feeds = ReplayReport(bundle, settings.by_name(), targets.names), _pointer_feeds(recording, player, settings)
    with written_together(out) as folder, ExitStack() as files:
        recorder = _Recorder(files.enter_context(BagWriter(folder / BAG)), bundle.anatomy)
        tables = _Tables(
            *(
                csv.writer(files.enter_context((folder / name).open("w", newline="", encoding="utf-8")))
                for name in RESULTS[:3]
            )
        )
        for record, pose, sight in _records(player, recording, settings):
            recorder.write(record, pose)
            tables.write(summary.clouds, record, pose)
            report.add(
                replace(record, targets=record.targets[: len(targets.names)]),
                sight,
                partial(_mapped_liver, pipeline, player),
            )
            summary.add(record, [note for feed in feeds for note in feed.failures_until(record.time_ns)])
            on_frame(record)
        for name, residual_mm, is_used in player.follower.probe.rows:
            tables.probe.writerow([as_cell(name), "" if residual_mm is None else f"{residual_mm:.3f}", is_used])
        (folder / REPORT).write_text(report.html(), encoding="utf-8")
    return summary


def _pointer_feeds(recording: Recording, player: Player, settings: LiveSettings) -> list[Feed]:
    pointers = Pointers(player.follower, recording.joiner.tree, LIVER_FRAME)
    take = partial(pointers.take, settings=settings.probe)
    return [feed for name, kind in POINTER_TOPICS.items() if (feed := recording.feed(name, kind, partial(take, name)))]


def _records(
    player: Player, recording: Recording, settings: LiveSettings
) -> Iterator[tuple[Record, Pose | None, Callable[[], Sight]]]:
    first_ns = None
    for time_ns, capture in recording:
        try:
            if isinstance(capture, InputError):
                raise capture
            frame, crop = capture.cropped(settings.crop, for_drawing=True)
        except InputError as error:
            yield Record(time_ns, None, "dropped", str(error)), None, partial(Sight, "dropped", str(error))
            continue
        first_ns = time_ns if first_ns is None else first_ns
        pose, status = player.play(frame, (time_ns - first_ns) / NS_PER_S), player.follower.status
        reason = crop.problem or status.reason
        record = Record(time_ns, capture.header, status.state, reason, status.figures if pose else {}, code=status.code)
        if pose is not None:
            targets = np.column_stack([pose.targets_mm, pose.bounds_mm])
            record = replace(record, T_scan_preop=pose.T_scan_preop, targets=targets)
        yield record, pose, partial(live_sight, player.follower, frame, reason)


def _mapped_liver(pipeline: Pipeline, player: Player) -> np.ndarray | None:
    """As on `liver/map`: the map itself also holds the organs around it."""
    survey = player.map.survey()
    return pipeline.likeliest_liver(survey.segments) if survey else None


class _Recorder:
    """Writes what registration_node would have published, at the times at which the clouds were recorded."""

    def __init__(self, bag: BagWriter, anatomy: Anatomy) -> None:
        self._bag, self._surfaces = bag, markers.coarse_anatomy(anatomy)
        self._shown_ns: int | None = None

    def write(self, record: Record, pose: Pose | None) -> None:
        header, time_ns = record.header, record.time_ns
        if header is None:
            return
        if pose is None:
            if self._shown_ns is not None:
                self._show(time_ns, header, None)
            return
        T = pose.T_scan_preop
        self._bag.write(
            "/tf",
            "tf2_msgs/msg/TFMessage",
            time_ns,
            tf_bytes(header, T, LIVER_FRAME, pose.target_names, pose.targets_mm),
        )
        pose_type = "geometry_msgs/msg/PoseWithCovarianceStamped"
        self._bag.write("/liver/pose", pose_type, time_ns, pose_bytes(header, T, pose.covariance))
        self._bag.write("/liver/targets", CLOUD_TYPE, time_ns, targets_bytes(header, pose.targets_mm, pose.bounds_mm))
        if self._shown_ns is None or time_ns - self._shown_ns >= MARKER_PERIOD_S * NS_PER_S:
            self._show(time_ns, header, pose)

    def _show(self, time_ns: int, header: Header, pose: Pose | None) -> None:
        shown = markers.NO_ANATOMY if pose is None else markers.anatomy_markers(self._surfaces, pose.estimate.deform)
        data = markers.marker_array_bytes(Header(header.stamp_ns, LIVER_FRAME), shown, 2 * MARKER_PERIOD_S)
        self._bag.write("/liver/anatomy", "visualization_msgs/msg/MarkerArray", time_ns, data)
        self._shown_ns = time_ns if pose else None


class _Tables:
    def __init__(self, poses: Any, targets: Any, probe: Any) -> None:
        """Three CSV writers."""
        self._poses, self._targets, self.probe, place = poses, targets, probe, ("x_mm", "y_mm", "z_mm")
        poses.writerow(["frame", "stamp_ns", "state", *place, "qx", "qy", "qz", "qw", *FIGURES, "reason"])
        targets.writerow(["frame", "stamp_ns", "id", *place, "bound_mm", "name"])
        probe.writerow(["name", "residual_mm", "used"])

    def write(self, number: int, record: Record, pose: Pose | None) -> None:
        start, numbers = [number, "" if record.header is None else record.header.stamp_ns], [""] * (7 + len(FIGURES))
        if pose is not None:
            T, figures = pose.T_scan_preop, [pose.figures[key] for key in FIGURES]
            quaternion = Rotation.from_matrix(T[:3, :3]).as_quat(canonical=True)
            numbers = [*_text(T[:3, 3], 3), *_text(quaternion, 7), *_text(figures, 3)]
            for k, (row, name) in enumerate(zip(record.targets, pose.target_names, strict=True)):
                self._targets.writerow([*start, k, *_text(row, 3), as_cell(name)])
        self._poses.writerow([*start, record.state, *numbers, as_cell(record.reason)])


def _text(values: np.ndarray | list[float], decimals: int) -> list[str]:
    return [f"{value:.{decimals}f}" for value in values]
