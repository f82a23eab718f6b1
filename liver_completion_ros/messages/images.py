"""Images as arrays: a segmenter's mask, and a depth image with its CameraInfo. They may be rclpy's or rosbags'."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.polynomial.polynomial import polyval

from liver_completion_ros.errors import InputError
from liver_completion_ros.messages.cdr import Header, Writer

_MASKS = {"mono8": "u1", "8UC1": "u1", "mono16": "u2", "16UC1": "u2", "32SC1": "i4"}
_DEPTHS = {"16UC1": "u2", "mono16": "u2", "32FC1": "f4"}  # REP 118: integers are mm, and floats metres
DEPTH_ENCODINGS = tuple(_DEPTHS)
_MODELS = {"": 8, "plumb_bob": 8, "rational_polynomial": 8, "equidistant": 4}  # and their most coefficients
_ANGLES = np.linspace(0, 1.5, 4096)  # from the optical axis
_TANGENTIAL_ROUNDS = 5


def read_mask(image: Any) -> np.ndarray:
    """(height, width), true where the image is not zero."""
    return _pixels(image, "mask", _MASKS) != 0


def read_depth(image: Any) -> np.ndarray:
    """(height, width) in metres along the optical axis. What is missing stays zero or NaN."""
    depths = _pixels(image, "depth image", _DEPTHS)
    return depths * np.float32(1 if depths.dtype.kind == "f" else 0.001)


def depth_to_xyz(depths_m: np.ndarray, info: Any, is_rectified: bool) -> np.ndarray:
    """(height, width, 3). A rectified image has the projection P and no distortion; a raw one has K and D."""
    roi, binning = info.roi, (max(info.binning_y, 1), max(info.binning_x, 1))
    shape = (roi.height or info.height) // binning[0], (roi.width or info.width) // binning[1]
    if depths_m.shape != shape:
        sizes = ["x".join(map(str, each[::-1])) for each in (depths_m.shape, shape)]
        raise InputError(f"the depth image is {sizes[0]}, but its camera_info is for {sizes[1]}")
    matrix = np.reshape(info.p, (3, 4))[:, :3] if is_rectified and info.p[0] else np.reshape(info.k, (3, 3))
    distortion = tuple(np.trim_zeros(np.array(() if is_rectified else info.d, float), "b"))
    if not (np.isfinite([*matrix.flat, *distortion]).all() and matrix[0, 0] > 0 and matrix[1, 1] > 0):
        raise InputError("the camera_info has no focal length: calibrate the camera")
    if distortion and len(distortion) > _MODELS.get(info.distortion_model, 0):
        known = ", ".join(filter(None, _MODELS))
        raise InputError(
            f"the camera_info's {info.distortion_model!r} with {len(distortion)} numbers is not one of {known}"
        )
    is_fisheye = info.distortion_model == "equidistant" and not is_rectified
    rays = _rays(shape, (roi.y_offset, roi.x_offset), binning, tuple(matrix[:2].flat), distortion, is_fisheye)
    with np.errstate(invalid="ignore"):
        return np.moveaxis(rays * np.maximum(depths_m, 0), 0, -1)


def image_bytes(header: Header, pixels: np.ndarray, encoding: str = "rgb8") -> bytes:
    """A serialized Image."""
    writer = Writer()
    writer.header(header)
    writer.numbers("I", *pixels.shape[:2])
    writer.string(encoding)
    writer.numbers("B", 0)  # is_bigendian
    writer.numbers("I", pixels[0].nbytes)
    writer.sequence(pixels.ravel().view(np.uint8))
    return bytes(writer)


def _pixels(image: Any, what: str, types: dict[str, str]) -> np.ndarray:
    if image.encoding not in types:
        raise InputError(f"the {what}'s encoding is {image.encoding!r}; it must be one of {', '.join(types)}")
    dtype = np.dtype((">" if image.is_bigendian else "<") + types[image.encoding])
    if image.step < image.width * dtype.itemsize or len(image.data) < image.height * image.step:
        raise InputError(
            f"the {what}'s data has {len(image.data)} bytes, which does not fit"
            f" {image.width}x{image.height} pixels with step {image.step}"
        )
    return np.ndarray((image.height, image.width), dtype, image.data, 0, (image.step, dtype.itemsize))


@lru_cache(maxsize=2)
def _rays(
    shape: tuple[int, int],
    corner: tuple[int, int],
    binning: tuple[int, int],
    matrix: tuple[float, ...],
    distortion: tuple[float, ...],
    is_fisheye: bool,
) -> np.ndarray:
    """(3, height, width), each with a z of one; NaN where the distortion has no inverse."""
    fx, skew, cx, _, fy, cy = matrix
    rows, columns = (
        start + step * index for start, step, index in zip(corner, binning, np.indices(shape), strict=True)
    )
    seen = (columns - cx - skew * (rows - cy) / fy) / fx + 1j * (rows - cy) / fy
    true = _undistorted(seen, distortion, is_fisheye) if distortion or is_fisheye else seen
    return np.array([true.real, true.imag, np.ones(shape)], np.float32)


def _undistorted(seen: np.ndarray, distortion: tuple[float, ...], is_fisheye: bool) -> np.ndarray:
    """Inverts OpenCV's models, for points as complex numbers.

    The radial part is read from a table. Iterating on it diverges for a strong lens, or ends beyond its fold.
    """
    k1, k2, p1, p2, k3, k4, k5, k6 = (*distortion, *[0.0] * 8)[:8]
    radii = np.tan(_ANGLES)
    if is_fisheye:
        bent, p1, p2 = _ANGLES * polyval(_ANGLES**2, (1, k1, k2, p1, p2)), 0.0, 0.0
    else:
        bent = radii * polyval(radii**2, (1, k1, k2, k3)) / polyval(radii**2, (1, k4, k5, k6))
    rising = slice(1 + np.argmin(np.append(np.diff(bent) > 0, False)))
    true = np.zeros_like(seen)
    for _ in range(_TANGENTIAL_ROUNDS if p1 or p2 else 1):
        radial = seen - 2 * np.abs(true) ** 2 * complex(p2, p1) - true**2 * complex(p2, -p1)
        radius = np.abs(radial) + 1e-12
        true = radial * (np.interp(radius, bent[rising], radii[rising], right=np.nan) / radius)
    return true
