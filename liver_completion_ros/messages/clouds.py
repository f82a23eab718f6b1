"""PointCloud2 to and from arrays. Reading takes rclpy's messages and rosbags' alike."""

from typing import Any

import numpy as np

from liver_completion_ros.errors import InputError
from liver_completion_ros.messages.cdr import Header, Writer

XYZ = ("x", "y", "z")
_TYPES = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 8: "f8"}  # PointField's codes
_CODES = {np.dtype(name): code for code, name in _TYPES.items()}


def read_xyz(cloud: Any, names: tuple[str, str, str] = XYZ) -> np.ndarray:
    """The coordinates as sent, (height, width, 3), with any NaN, inf and zeros still in them.

    The usual layouts give a read-only view of the message, so a large frame is not copied.
    """
    x, y, z = columns = [read_field(cloud, name) for name in names]
    if any(column.dtype.kind != "f" for column in columns):
        raise InputError(f"the cloud's {', '.join(names)} are integers; they must be FLOAT32 or FLOAT64 metres")
    side_by_side = y.ctypes.data - x.ctypes.data == z.ctypes.data - y.ctypes.data == x.itemsize
    if side_by_side and x.dtype == y.dtype == z.dtype and x.dtype.isnative and x.flags.aligned:
        return np.lib.stride_tricks.as_strided(x, (*x.shape, 3), (*x.strides, x.itemsize), writeable=False)
    return np.stack(columns, axis=-1, dtype=np.result_type(np.float32, *columns))


def read_field(cloud: Any, name: str) -> np.ndarray:
    """One field of every point, (height, width)."""
    if cloud.height * cloud.width == 0:
        return np.empty((0, 0), np.float32)
    field = next((field for field in cloud.fields if field.name.lower() == name), None)
    if field is None:
        raise InputError(f"the cloud has no field {name}, only: {', '.join(field_names(cloud)) or 'none'}")
    if field.datatype not in _TYPES:
        raise InputError(f"the cloud's field {name} has the unknown datatype {field.datatype}")
    dtype = np.dtype((">" if cloud.is_bigendian else "<") + _TYPES[field.datatype])
    if field.offset + dtype.itemsize > cloud.point_step:
        raise InputError(f"the cloud's field {name} at offset {field.offset} ends past point_step {cloud.point_step}")
    strides = (_row_stride(cloud), cloud.point_step)
    return np.ndarray((cloud.height, cloud.width), dtype, cloud.data, field.offset, strides)


def read_colours(cloud: Any) -> np.ndarray | None:
    """(height, width) of 0x..RRGGBB, if the cloud has them."""
    name = next((name for name in ("rgb", "rgba") if name in field_names(cloud)), None)
    packed = read_field(cloud, name) if name else None
    return packed.view(packed.dtype.byteorder + "u4") if packed is not None and packed.itemsize == 4 else None


def field_names(cloud: Any) -> list[str]:
    return [field.name for field in cloud.fields]


def _row_stride(cloud: Any) -> int:
    """Some drivers pad their rows and some fill in row_step wrongly. The length of the data tells which."""
    packed, size = cloud.width * cloud.point_step, len(cloud.data)
    if size == cloud.height * packed or (cloud.height == 1 and size > packed):
        return packed
    if cloud.row_step >= packed and size >= (cloud.height - 1) * cloud.row_step + packed:
        return cloud.row_step
    raise InputError(
        f"the cloud's data has {size} bytes, which does not fit {cloud.width}x{cloud.height} points"
        f" with point_step {cloud.point_step} and row_step {cloud.row_step}"
    )


def cloud_bytes(header: Header, xyz_m: np.ndarray, **fields: np.ndarray) -> bytes:
    """A serialized PointCloud2 of (n, 3) or (height, width, 3) points. Each further field keeps its dtype."""
    columns = dict(zip(XYZ, np.moveaxis(xyz_m.astype(np.float32, copy=False), -1, 0), strict=True)) | fields
    points = np.atleast_2d(np.empty(xyz_m.shape[:-1], [(name, column.dtype) for name, column in columns.items()]))

    writer = Writer()
    writer.header(header)
    writer.numbers("I", *points.shape, len(columns))
    offset = 0
    for name, column in columns.items():
        points[name] = column
        writer.string(name)
        writer.numbers("I", offset)
        writer.numbers("B", _CODES[column.dtype])
        writer.numbers("I", 1)  # count
        offset += column.itemsize
    writer.numbers("?", False)  # is_bigendian
    writer.numbers("I", points.itemsize, points.itemsize * points.shape[1])
    writer.sequence(points.ravel().view(np.uint8))
    writer.numbers("?", bool(np.isfinite(xyz_m).all()))  # is_dense
    return bytes(writer)
