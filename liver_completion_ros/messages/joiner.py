"""Joins a cloud or a depth image with what belongs to it: its camera_info, its mask and the camera's pose."""

from collections import deque
from typing import Any, NamedTuple

import numpy as np

from liver_completion_ros.errors import InputError, NotYet
from liver_completion_ros.io.colours import as_rgb
from liver_completion_ros.live.frames import Crop, Frame, crop_frame
from liver_completion_ros.live.settings import CropSettings
from liver_completion_ros.messages.cdr import NS_PER_S, Header
from liver_completion_ros.messages.clouds import read_colours, read_xyz
from liver_completion_ros.messages.images import depth_to_xyz, read_depth, read_mask
from liver_completion_ros.messages.transform_tree import TransformTree

_MASKS_KEPT = 48


class Exposure(NamedTuple):
    header: Header
    values: np.ndarray  # points, or depths
    colours: np.ndarray | None = None

    @classmethod
    def of(cls, message: Any) -> "Exposure":
        """A PointCloud2 or an Image."""
        if not (header := Header.of(message)).frame_id:
            raise InputError("the cloud or depth image has no frame_id, so a pose would have no frame")
        if hasattr(message, "encoding"):
            return cls(header, read_depth(message))
        return cls(header, read_xyz(message), read_colours(message))


class Capture(NamedTuple):
    header: Header  # in the fixed frame, if there is one
    xyz_m: np.ndarray
    mask: np.ndarray | None
    T_fixed_camera: np.ndarray | None
    colours: np.ndarray | None

    def cropped(self, settings: CropSettings, for_drawing: bool) -> tuple[Frame, Crop]:
        crop = crop_frame(self.xyz_m, settings, self.mask, self.T_fixed_camera)
        colours = as_rgb(self.colours[crop.pixels]) if for_drawing and self.colours is not None else None
        rotation = self.T_fixed_camera[:3, :3] if for_drawing and self.T_fixed_camera is not None else None
        return Frame(self.header.stamp_ns, crop.points, crop.viewpoint, self.header.frame_id, colours, rotation), crop


class Joiner:
    def __init__(self, fixed_frame: str, use_mask: bool, depth_topic: str) -> None:
        self.fixed_frame, self._use_mask, self.tree = fixed_frame.lstrip("/"), use_mask, TransformTree()
        # image_pipeline's convention, as in image_rect and image_rect_raw, is all that tells the two kinds apart.
        self._is_rectified = "rect" in depth_topic.rpartition("/")[2].split("_")
        self._masks: deque[tuple[int, np.ndarray]] = deque(maxlen=_MASKS_KEPT)
        self._info: Any = None

    def add_mask(self, image: Any) -> None:
        self._masks.append((Header.of(image).stamp_ns, read_mask(image)))

    def has_mask_since(self, stamp_ns: int) -> bool:
        return bool(self._masks) and self._masks[-1][0] >= stamp_ns

    def add_info(self, info: Any) -> None:
        self._info = info

    def join(self, exposure: Exposure, mask_max_age_s: float) -> Capture:
        """Raises `NotYet` for what may still come."""
        (header, xyz_m, colours), T = exposure, None
        mask = self._mask_at(header.stamp_ns, mask_max_age_s) if self._use_mask else None
        if self.fixed_frame:
            header, T = header._replace(frame_id=self.fixed_frame), self.tree.lookup(self.fixed_frame, header)
        if xyz_m.ndim == 2:
            if self._info is None:
                raise NotYet("depth images arrive, but no camera_info has")
            xyz_m = depth_to_xyz(xyz_m, self._info, self._is_rectified)
        return Capture(header, xyz_m, mask, T, colours)

    def _mask_at(self, stamp_ns: int, max_age_s: float) -> np.ndarray:
        if not self._masks:
            raise NotYet("use_mask is set, but no mask has arrived")
        mask_stamp_ns, mask = min(reversed(self._masks), key=lambda stamped: abs(stamped[0] - stamp_ns))
        if (apart_s := abs(mask_stamp_ns - stamp_ns) / NS_PER_S) > max_age_s:
            raise NotYet(f"the nearest mask's stamp is {apart_s:.2f} s from the cloud's, more than mask_max_age_s")
        return mask
