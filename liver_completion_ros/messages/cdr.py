"""Writing ROS 2's wire format (little-endian CDR) straight from arrays.

rclpy and rosbags both want a Python object for each vertex of a Marker, which holds the GIL for many frames.
Publishers and bags take these bytes as they are.
"""

from __future__ import annotations

import struct
from typing import Any, NamedTuple

import numpy as np

NS_PER_S = 1_000_000_000
MM_PER_M = 1000.0
_ENCAPSULATION = b"\x00\x01\x00\x00"


class Header(NamedTuple):
    stamp_ns: int
    frame_id: str

    @classmethod
    def of(cls, message: Any) -> Header:
        """The header of an rclpy or rosbags message. tf2 refuses the leading slash that ROS 1 drivers write."""
        stamp = message.header.stamp
        return cls(stamp.sec * NS_PER_S + stamp.nanosec, message.header.frame_id.lstrip("/"))


class Writer(bytearray):
    """Appends a message's fields in the order of its definition."""

    def __init__(self) -> None:
        super().__init__(_ENCAPSULATION)

    def numbers(self, code: str, *values: float) -> None:
        """Values of one `struct` type."""
        self._append(struct.pack(f"<{len(values)}{code}", *values), struct.calcsize(code))

    def sequence(self, items: np.ndarray) -> None:
        """A sequence with one item for each row."""
        self.numbers("I", len(items))
        if len(items):
            self._append(items.tobytes(), items.itemsize)

    def string(self, text: str) -> None:
        self.sequence(np.frombuffer(text.encode() + b"\0", np.uint8))

    def time(self, ns: int) -> None:
        self.numbers("i", *divmod(ns, NS_PER_S))

    def header(self, header: Header) -> None:
        self.time(header.stamp_ns)
        self.string(header.frame_id)

    def _append(self, data: bytes, alignment: int) -> None:
        self.extend(bytes(-(len(self) - len(_ENCAPSULATION)) % alignment))
        self.extend(data)
