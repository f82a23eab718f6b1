"""A recording through the live core, frame by frame, into tables, a bag and a report."""

import csv
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from liver_completion_ros.errors import InputError
from liver_completion_ros.files import refuse_to_replace, written_together
from liver_completion_ros.live.frames import Frame, crop_frame
from liver_completion_ros.live.player import Player
from liver_completion_ros.live.settings import CropSettings, LiveSettings
from liver_completion_ros.live.tracker import Pose
from liver_completion_ros.messages import markers
from liver_completion_ros.messages.bags import CLOUD_TYPE, BagReader, BagWriter, deserialize
from liver_completion_ros.messages.cdr import NS_PER_S, Header
from liver_completion_ros.messages.clouds import read_xyz
from liver_completion_ros.messages.poses import LIVER_FRAME, pose_bytes, targets_bytes, tf_bytes
from liver_completion_ros.patient.anatomy import Anatomy
from liver_completion_ros.pipeline import Pipeline
from liver_completion_ros.reports.overlay import Sight
from liver_completion_ros.reports.replay import Record, ReplayReport

POSES, TARGETS, REPORT, BAG = "poses.csv", "targets.csv", "report.html", "poses_bag"
FIGURES = ("mean_bound_mm", "visible_share", "see_through_share", "misfit_mm", "noise_mm")
MARKER_PERIOD_S = 1.0


def check_destination(out: Path, bag: Path, overwrite: bool) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"{out}: is a file, not a folder")
    if bag.resolve().is_relative_to((out / BAG).resolve()):
        raise InputError(f"{out}: the results would replace the bag that is being read")
    refuse_to_replace(*(out / name for name in (POSES, TARGETS, REPORT, BAG) if not overwrite))


def replay_bag(
    pipeline: Pipeline,
    bag: BagReader,
    topic: str,
    out: Path,
    settings: LiveSettings,
    on_frame: Callable[[Record], None],
) -> list[Record]:
    """Run every cloud of `topic`. The results appear in `out` only once all of them are written."""
    bundle, records = pipeline.registrar.bundle, []
    report = ReplayReport(bundle, settings.by_name())
    with written_together(out) as folder:
        with BagWriter(folder / BAG) as writer:
            recorder = _Recorder(writer, bundle.anatomy)
            messages = bag.messages(topic, raw=True)
            for record, pose, frame in _records(Player(pipeline, settings), messages, settings.crop):
                recorder.write(record, pose)
                report.add(record, partial(_sight, record, pose, frame, bundle.anatomy))
                records.append(record)
                on_frame(record)
        _write_tables(folder, records)
        (folder / REPORT).write_text(report.html(), encoding="utf-8")
    return records


def _records(
    player: Player, messages: Iterator[tuple[int, bytes]], settings: CropSettings
) -> Iterator[tuple[Record, Pose | None, Frame | None]]:
    first_ns = None
    for time_ns, data in messages:
        try:
            cloud = deserialize(data, CLOUD_TYPE)
            header, crop = Header.of(cloud), crop_frame(read_xyz(cloud), settings)
            if not header.frame_id:
                raise InputError("the cloud has no frame_id")
        except InputError as error:
            yield Record(time_ns, None, "dropped", str(error)), None, None
            continue
        first_ns = time_ns if first_ns is None else first_ns
        frame = Frame(header.stamp_ns, crop.points, crop.viewpoint, header.frame_id)
        pose = player.play(frame, (time_ns - first_ns) / NS_PER_S)
        status = player.follower.status
        record = Record(time_ns, header, status.state, crop.problem or status.reason, status.figures, code=status.code)
        if pose is not None:
            targets = np.column_stack([pose.targets_mm, pose.bounds_mm])
            record = replace(record, T_scan_preop=pose.T_scan_preop, targets=targets)
        yield record, pose, frame


def _sight(record: Record, pose: Pose | None, frame: Frame | None, anatomy: Anatomy) -> Sight:
    if frame is None:
        return Sight(record.state, record.reason)
    sight = Sight(record.state, record.reason, frame.points, viewpoint=frame.viewpoint)
    if pose is None:
        return sight
    sight = replace(sight, estimate=pose.estimate, is_pose=True)
    return replace(sight, target_names=anatomy.landmarks.names, targets=pose.targets_mm, bounds_mm=pose.bounds_mm)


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
        self._bag.write("/tf", "tf2_msgs/msg/TFMessage", time_ns, tf_bytes(header, T))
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


def _write_tables(folder: Path, records: list[Record]) -> None:
    place = "x_mm", "y_mm", "z_mm"
    poses: list[list] = [["frame", "stamp_ns", "state", *place, "qx", "qy", "qz", "qw", *FIGURES, "reason"]]
    targets: list[list] = [["frame", "stamp_ns", "id", "x_mm", "y_mm", "z_mm", "bound_mm"]]
    for number, record in enumerate(records):
        start = [number, "" if record.header is None else record.header.stamp_ns]
        numbers = [""] * (7 + len(FIGURES))
        if (T := record.T_scan_preop) is not None:
            quaternion = Rotation.from_matrix(T[:3, :3]).as_quat(canonical=True)
            numbers = [*_text(T[:3, 3], 3), *_text(quaternion, 7), *_text([record.figures[key] for key in FIGURES], 3)]
            targets += [[*start, k, *_text(row, 3)] for k, row in enumerate(record.targets)]
        # Every reason starts with our own words, so no text from the bag can become a spreadsheet's formula.
        poses.append([*start, record.state, *numbers, record.reason])
    for name, rows in ((POSES, poses), (TARGETS, targets)):
        with (folder / name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(rows)


def _text(values: np.ndarray | list[float], decimals: int) -> list[str]:
    return [f"{value:.{decimals}f}" for value in values]
