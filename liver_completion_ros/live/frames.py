"""One camera frame, cropped."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from liver_completion_ros.errors import InputError
from liver_completion_ros.geometry.cropping import not_stray, points_at, select_pixels, thin
from liver_completion_ros.geometry.transforms import apply, rigid
from liver_completion_ros.live.settings import CropSettings
from liver_completion_ros.segmentation.candidates import Segments

# No depth camera in an operating room measures this far, and every one measures beyond this many millimetres.
IMPLAUSIBLE_RANGE_M = 20.0
_SHORTEST_STEP_S, _ODD_STEP_S = 0.002, 0.2


@dataclass(frozen=True, eq=False)
class Crop:
    """Measured points in mm. Table, drapes and instruments stay in: they are the evidence that judges a pose."""

    points: np.ndarray
    viewpoint: np.ndarray
    problem: str  # why no point is left, or ""
    valid: int  # how many points the camera measured
    pixels: tuple[np.ndarray, np.ndarray]  # each point's row and column


@dataclass(frozen=True, eq=False)
class Frame:
    stamp_ns: int
    points: np.ndarray
    viewpoint: np.ndarray
    frame_id: str = ""
    colours: np.ndarray | None = None  # (n, 3) bytes, which are only drawn
    rotation: np.ndarray | None = None  # of a camera that tf has placed, also only for drawing

    @cached_property
    def segments(self) -> Segments:
        return Segments(self.points, self.viewpoint)


class Tick(NamedTuple):
    frame: Frame
    time_s: float  # which only goes forward
    has_tf: bool  # A camera that has moved among its points has had them put into a frame that stands still.


def tick(frame: Frame, last: Tick | None) -> Tick:
    """A stamp that stands still or goes back counts as a long step."""
    if last is None:
        return Tick(frame, 0.0, False)
    seconds = (frame.stamp_ns - last.frame.stamp_ns) / 1e9
    is_known = len(frame.points) > 0 and len(last.frame.points) > 0  # An empty patch has no viewpoint.
    has_moved = is_known and not np.array_equal(frame.viewpoint, last.frame.viewpoint)
    return Tick(frame, last.time_s + (seconds if seconds > _SHORTEST_STEP_S else _ODD_STEP_S), last.has_tf or has_moved)


def crop_frame(
    xyz_m: np.ndarray, settings: CropSettings, mask: np.ndarray | None = None, T_fixed_camera: np.ndarray | None = None
) -> Crop:
    """Crop a cloud of shape (height, width, 3) or (n, 3), in metres and with any strides, such as a view of a message.

    With `T_fixed_camera` (mm) the box and the result are in the fixed frame.
    """
    image = _as_image(xyz_m)
    T = np.eye(4) if T_fixed_camera is None else T_fixed_camera
    viewpoint_m = np.array(settings.viewpoint_m, float)
    kept, ranges_m = _as_mask(mask, image.shape[:2]), np.array([settings.min_range_m, settings.max_range_m], float)
    box = rigid(T[:3, :3], T[:3, 3] / 1000), np.array([settings.box_min_m, settings.box_max_m], float)
    pixels, valid, in_range, in_box = select_pixels(image, kept, viewpoint_m, ranges_m, *box)
    rows, columns = np.divmod(thin(pixels, settings.max_points), max(image.shape[1], 1))
    viewpoint = apply(T, 1000 * viewpoint_m)
    points = apply(T, 1000 * points_at(image, rows, columns))
    points = points.compress(kept := not_stray(points, viewpoint, settings.outlier_neighbours), axis=0)
    problem = "" if len(points) else _why_empty(image, valid, in_range, in_box, len(pixels))
    return Crop(points, viewpoint, problem, valid, (rows[kept], columns[kept]))


def warm_up() -> None:
    """Compiles or loads the kernels, so that the first frame does not wait."""
    crop_frame(np.random.default_rng(0).uniform(0.3, 0.31, (100, 3)), CropSettings())


def _as_image(xyz_m: np.ndarray) -> np.ndarray:
    image = xyz_m[None] if xyz_m.ndim == 2 else xyz_m
    if image.dtype != np.float32 or not image.flags.aligned:
        with np.errstate(over="ignore", invalid="ignore"):
            image = image.astype(np.float32)
    return image


def _as_mask(mask: np.ndarray | None, shape: tuple[int, ...]) -> np.ndarray:
    if mask is None:
        return np.ones(shape, bool)
    unorganised = shape[0] == 1 and mask.size == shape[1]
    if mask.shape != shape and not unorganised:
        sizes = ["x".join(map(str, each[::-1])) for each in (mask.shape, shape)]
        raise InputError(f"the mask is {sizes[0]} but the cloud is {sizes[1]}: they must match pixel for pixel")
    return np.ascontiguousarray(mask != 0).reshape(shape)


def _why_empty(image: np.ndarray, valid: int, in_range: int, in_box: int, in_mask: int) -> str:
    if image.size == 0:
        return "the cloud is empty"
    if valid == 0:
        return "the cloud has no valid point: is the camera covered, or too close?"
    if in_range == 0:
        with np.errstate(invalid="ignore"):
            ranges = np.linalg.norm(image.astype(float), axis=-1)
        usual = np.median(ranges[np.isfinite(ranges) & (ranges > 0)])
        if usual > IMPLAUSIBLE_RANGE_M:
            return f"the cloud seems to be in mm, but ROS uses metres: its median range is {usual:.0f}"
        return f"no point lies between min_range_m and max_range_m: the median range is {usual:.2f} m"
    if in_box == 0:
        return "no point lies between box_min_m and box_max_m"
    return "the mask keeps no point" if in_mask == 0 else "the cloud holds only stray points"
