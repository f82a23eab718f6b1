"""Crops every cloud and adds it to the map, which it completes whenever registration_node can use a completion."""

import time
from functools import partial
from typing import NamedTuple

import numpy as np
from diagnostic_msgs.msg import DiagnosticStatus
from sensor_msgs.msg import CameraInfo, Image, PointCloud2
from visualization_msgs.msg import Marker

from liver_completion_ros.errors import InputError
from liver_completion_ros.geometry.clouds import Completion
from liver_completion_ros.live.frames import Frame, warm_up
from liver_completion_ros.live.settings import CropSettings, IntakeSettings, ProposalSettings
from liver_completion_ros.live.status import State
from liver_completion_ros.live.surface_map import SurfaceMap, Survey
from liver_completion_ros.messages import handover, markers
from liver_completion_ros.messages.cdr import MM_PER_M, Header
from liver_completion_ros.messages.clouds import cloud_bytes
from liver_completion_ros.messages.joiner import Capture, Exposure, Joiner
from liver_completion_ros.nodes.base import LiverNode
from liver_completion_ros.nodes.health import read_values
from liver_completion_ros.nodes.intake import Intake
from liver_completion_ros.nodes.settings import CompletionSettings, CompletionSetup
from liver_completion_ros.patient.bundle import Bundle
from liver_completion_ros.pipeline import Pipeline
from liver_completion_ros.registration.settings import RegistrationOptions

_STATUS_HOLDS_S = 1.0
_MESH_GRACE_S = 2.0  # A mesh lives this long past the time when the next one is due.


class _Proposal(NamedTuple):
    liver: np.ndarray
    completion: Completion
    mesh: markers.Marker | None
    was_refused: bool  # whether the mesh disagreed with the measured points


class CompletionNode(LiverNode):
    alternatives = 2  # clouds, or depth images

    def __init__(self) -> None:
        super().__init__(
            "completion_node", CompletionSetup, CompletionSettings, CropSettings, IntakeSettings, ProposalSettings
        )
        self._patches = self.create_publisher(PointCloud2, "liver/patch", 1)
        self._completions = self.create_publisher(PointCloud2, "liver/completed", 1)
        self._scenes = self.create_publisher(PointCloud2, "liver/scene", 1)
        self._maps = self.create_publisher(PointCloud2, "liver/map", 1)
        self._meshes = self.create_publisher(Marker, "liver/mesh", 1)

    def load(self, bundle: Bundle) -> None:
        options = RegistrationOptions(allow_unvalidated=True)  # It gives no pose.
        self._pipeline = Pipeline(bundle, options, self.settings[CompletionSetup].device)
        warm_up()

    def unload(self) -> None:
        del self._pipeline

    def start(self) -> None:
        self._newest: Frame | None = None
        self._completed: Frame | None = None
        self._meshed: Frame | None = None
        self._map, self._resets = SurfaceMap(self._pipeline.registrar.settings.mapping), ""
        self._shown: Header | None = None
        self._status: dict[str, str] = {}
        self._completed_s = self._meshed_s = self._status_s = float("-inf")
        self._figures: dict[str, object] = {"device": self._pipeline.completer.device}
        setup = self.settings[CompletionSetup]
        joiner = Joiner(setup.fixed_frame, setup.use_mask, self.resolve_topic_name("depth"))
        self._intake = Intake[Exposure, Capture](
            self, lambda each: joiner.join(each, self.settings[IntakeSettings].mask_max_age_s), self._crop
        )
        self.listen(PointCloud2, "points", self._on_exposure)
        self.listen(Image, "depth", self._on_exposure)
        self.listen(CameraInfo, "camera_info", joiner.add_info)
        self.listen(DiagnosticStatus, "liver/status", self._on_status)
        if setup.use_mask:
            self.listen(Image, "mask", joiner.add_mask)
        if setup.fixed_frame:
            self._intake.listen_to_tf(joiner.tree)

    def stop(self) -> None:
        self._intake.close()
        self._hide_mesh()

    def beat(self) -> None:
        if self.active:
            if time.monotonic() - self._status_s > _STATUS_HOLDS_S:
                self._status = {}
            self._complete_if_due()

    def describe(self) -> tuple[bytes, str, dict[str, object]]:
        return DiagnosticStatus.OK, "receiving clouds", self._figures

    def _on_exposure(self, message: PointCloud2 | Image) -> None:
        self.health.note_cloud(Header.of(message).stamp_ns)
        self._intake.add(Exposure.of(message))

    def _crop(self, capture: Capture) -> None:
        frame, crop = capture.cropped(self.settings[CropSettings], self._status.get("wants_colours") == "true")
        self._patches.publish(handover.patch_bytes(frame, self.bundle_id))
        self.health.note_output(capture.header.stamp_ns)
        self._figures |= {"valid_points": crop.valid, "patch_points": len(crop.points)}
        self._map.add(frame)
        self._newest = None if crop.problem else frame
        if crop.problem:
            self._hide_mesh()
            raise InputError(crop.problem)
        self._complete_if_due()

    def _on_status(self, status: DiagnosticStatus) -> None:
        self._status, self._status_s = read_values(status), time.monotonic()
        if self._resets != (resets := self._status.get("resets", "")) and self._resets:
            self._map.clear()
        self._resets = resets
        if self._is_lost:
            self._hide_mesh()
        self._complete_if_due()

    @property
    def _is_lost(self) -> bool:
        return self._status.get("state") == State.LOST

    def _complete_if_due(self) -> None:
        if self._newest is None or not self.worker.idle:
            return
        frame, now_s = self._newest, time.monotonic()
        completion_due = (
            frame is not self._completed
            and now_s - self._completed_s >= self.settings[ProposalSettings].completion_period_s
            and (self._status.get("wants_completion") != "false" or self._maps.get_subscription_count() > 0)
        )
        # The mesh is only for people to look at, and costs several completions.
        mesh_due = (
            frame is not self._meshed
            and now_s - self._meshed_s >= self.settings[CompletionSettings].mesh_period_s
            and self._meshes.get_subscription_count() > 0
            and self.health.cloud_age_s < _MESH_GRACE_S
            and not self._is_lost
        )
        if mesh_due:
            self._meshed, self._meshed_s = frame, now_s
        if completion_due or mesh_due:
            self._completed, self._completed_s = frame, now_s
            header, survey = Header(frame.stamp_ns, frame.frame_id), self._map.survey()
            if survey:  # now, so that it is there before its completion
                self._scenes.publish(handover.survey_bytes(header, survey, self.bundle_id))
            job = partial(_complete, self._pipeline, survey or frame, mesh_due)
            self.worker.start(job, partial(self._publish_completion, header))

    def _publish_completion(self, header: Header, proposal: _Proposal) -> None:
        liver, completion, mesh, was_refused = proposal
        message = handover.completion_bytes(header, completion.points, completion.preop_points, self.bundle_id)
        self._completions.publish(message)
        self._maps.publish(cloud_bytes(header, liver / MM_PER_M))
        took_s = time.monotonic() - self._completed_s
        self._figures["completion_s"] = took_s
        if mesh is not None and self._newest is not None and not self._is_lost:
            lifetime_s = max(self.settings[CompletionSettings].mesh_period_s, took_s) + _MESH_GRACE_S
            self._meshes.publish(markers.marker_bytes(header, mesh, lifetime_s))
            self._shown = header
        elif was_refused:
            self._hide_mesh()
        self._complete_if_due()

    def _hide_mesh(self) -> None:
        if self._shown is not None:
            self._meshes.publish(markers.marker_bytes(self._shown, markers.NO_COMPLETION))
            self._shown = None


def _complete(pipeline: Pipeline, seen: Survey | Frame, with_mesh: bool) -> _Proposal:
    completion = pipeline.complete(liver := pipeline.likeliest_liver(seen.segments), with_mesh)
    mesh = pipeline.registrar.fit_completion(completion, liver).mesh if with_mesh else None
    marker = markers.completion_marker(mesh) if mesh else None
    return _Proposal(liver, completion, marker, with_mesh and mesh is None)
