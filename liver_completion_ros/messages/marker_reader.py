"""The surfaces in a serialized MarkerArray. rclpy would make a Python object of each corner."""

import struct
from typing import NamedTuple

import numpy as np

from liver_completion_ros.errors import InputError
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.messages.cdr import MM_PER_M, NS_PER_S
from liver_completion_ros.messages.markers import ADD, TRIANGLE_LIST

_LITTLE_ENDIAN = b"\x00\x01"


class Drawn(NamedTuple):
    surface: Surface  # in mm, in the marker's own frame
    lifetime_s: float


def read_surfaces(data: bytes) -> dict[str, Drawn]:
    """The triangle lists that the array adds, by namespace, with their corners joined again."""
    reader, drawn = _Reader(data), {}
    for _ in range(reader.count()):
        reader.header()
        namespace, (_, kind, action) = reader.string(), reader.numbers("i", 3)
        reader.numbers("d", 10)  # pose, scale
        reader.numbers("f", 4)  # color
        seconds, nanoseconds = reader.numbers("i", 2)
        reader.numbers("B", 1)  # frame_locked
        corners_m = reader.sequence("d", 3)
        reader.sequence("f", 4)  # colors
        reader.string()  # texture_resource
        reader.header()  # texture.header
        reader.string()  # texture.format
        reader.sequence("B")  # texture.data
        reader.sequence("f", 2)  # uv_coordinates
        for _ in "text", "mesh_resource", "mesh_file.filename", "mesh_file.data":
            reader.sequence("B")
        reader.numbers("B", 1)  # mesh_use_embedded_materials
        if (kind, action) == (TRIANGLE_LIST, ADD):
            drawn[namespace] = Drawn(Surface.of_corners(corners_m * MM_PER_M), float(seconds + nanoseconds / NS_PER_S))
    return drawn


class _Reader:
    """Takes a message's fields in the order of its definition."""

    def __init__(self, data: bytes) -> None:
        if not data.startswith(_LITTLE_ENDIAN):
            raise InputError("the markers are not in little-endian CDR")
        self._body, self._at = memoryview(data)[4:], 0

    def numbers(self, code: str, count: int) -> np.ndarray:
        size = struct.calcsize(code)
        start = self._at + (-self._at % size if count else 0)
        self._at = start + count * size
        return np.frombuffer(self._body, f"<{code}", count, start)

    def count(self) -> int:
        return int(self.numbers("I", 1)[0])

    def sequence(self, code: str, width: int = 1) -> np.ndarray:
        return self.numbers(code, self.count() * width).reshape(-1, width)

    def string(self) -> str:
        return self.sequence("B").tobytes()[:-1].decode(errors="replace")

    def header(self) -> None:
        self.numbers("i", 2)
        self.string()
