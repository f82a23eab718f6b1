"""Both nodes' work on one thread and on the recording's clock, so that the same clouds always give the same poses."""

import numpy as np

from liver_completion_ros.live.blend import Pose
from liver_completion_ros.live.follower import Follower
from liver_completion_ros.live.frames import Frame, crop_frame
from liver_completion_ros.live.settings import LiveSettings
from liver_completion_ros.live.surface_map import SurfaceMap
from liver_completion_ros.patient.anatomy import Landmarks
from liver_completion_ros.pipeline import Pipeline


class Player:
    """Time stands still while it searches, so a search's pose belongs to the frame that was searched."""

    def __init__(self, pipeline: Pipeline, settings: LiveSettings, targets: Landmarks | None = None) -> None:
        self.follower = Follower(pipeline.registrar, settings.tracking, targets)
        self._crop = settings.crop
        self._pipeline, self._period_s = pipeline, settings.proposal.completion_period_s
        self.map, self._completed_s = SurfaceMap(pipeline.registrar.settings.mapping), -np.inf

    def play(self, frame: Frame, now_s: float) -> Pose | None:
        had_pose, pose = self.follower.pose() is not None, self.follower.step(frame, now_s)
        self.map.add(frame)
        if pose or not had_pose:  # A loss shows for a frame at least, so that no jump is silent.
            self.search(frame, now_s)
        return self.follower.pose()

    def play_cloud(
        self, stamp_ns: int, xyz_m: np.ndarray, now_s: float, T_fixed_camera: np.ndarray | None = None
    ) -> Pose | None:
        crop = crop_frame(xyz_m, self._crop, None, T_fixed_camera)
        return self.play(Frame(stamp_ns, crop.points, crop.viewpoint), now_s)

    def search(self, frame: Frame, now_s: float) -> Pose | None:
        """Complete and search the frame that was just stepped, if that is due."""
        follower = self.follower
        due = now_s - self._completed_s >= self._period_s and follower.wants_completion
        if not due or len(frame.points) == 0:
            return None
        self._completed_s = now_s
        survey = self.map.survey()
        liver = self._pipeline.likeliest_liver((survey or frame).segments)
        follower.offer(frame.stamp_ns, self._pipeline.complete(liver), survey)
        search = follower.next_search()
        return None if search is None else follower.finish(search.run(), now_s)
