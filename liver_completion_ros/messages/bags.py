"""Recordings without ROS: rosbag2 in sqlite3 or MCAP, and ROS 1's bags."""

from __future__ import annotations

import os
import re
import sqlite3
import tempfile
from collections.abc import Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import yaml
import zstandard
from rosbags.interfaces import Connection
from rosbags.rosbag2 import StoragePlugin, Writer

from liver_completion_ros.errors import InputError
from liver_completion_ros.messages.storage import STORAGES, Storage, message_types

CLOUD_TYPE, IMAGE_TYPE = "sensor_msgs/msg/PointCloud2", "sensor_msgs/msg/Image"
_ZSTD = b"\x28\xb5\x2f\xfd"  # No serialized message starts so.


def deserialize(data: bytes, message_type: str) -> Any:
    try:
        return message_types().deserialize_cdr(data, message_type)
    except Exception as error:  # rosbags lets through whatever its generated decoders raise
        raise InputError(f"the message is not a whole {message_type}") from error


class BagReader:
    """A bag's folder, or one .db3, .mcap or .bag file. Use it in a `with` block."""

    def __init__(self, path: Path) -> None:
        self._path = path.parent if path.name == "metadata.yaml" else path

    def __enter__(self) -> BagReader:
        if not self._path.exists():
            raise InputError(f"{self._path}: no such file or folder")
        with self._reading(), ExitStack() as cleanup:
            self._storages = [self._open(file, cleanup) for file in self._files()]
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def topics(self) -> dict[str, tuple[str, int]]:
        """Each topic's message type and count."""
        found: dict[str, tuple[str, int]] = {}
        for storage in self._storages:
            for name, (kind, count) in storage.topics.items():
                found[name] = kind, count + found.get(name, (kind, 0))[1]
        return found

    @property
    def is_cut_short(self) -> bool:
        """It may turn out so only once the messages have been read."""
        return any(storage.is_cut_short for storage in self._storages)

    def topic_of(self, kinds: Sequence[str], wanted: str | None, option: str, left_out: Container[str] = ()) -> str:
        """The topic of one of these types that was asked for with this `option`, or else the only one."""
        found = [
            name for name, (kind, count) in self.topics.items() if kind in kinds and count and name not in left_out
        ]
        chosen = [name for name in found if wanted is None or name.lstrip("/") == wanted.lstrip("/")]
        if len(chosen) == 1:
            return chosen[0]
        names = " or ".join(kind.rpartition("/")[2] for kind in kinds)
        cause = f"has several {names} topics: choose one with {option}" if chosen else f"has no {names} messages"
        listing = ", ".join(f"{name} ({count} {kind})" for name, (kind, count) in self.topics.items())
        raise InputError(f"{self._path}: {cause}{f' on {wanted}' if wanted else ''}. It holds: {listing or 'nothing'}")

    def messages(self, topic: str, raw: bool = False) -> Iterator[Any]:
        """A topic's messages in the order of recording; if `raw`, as (time of recording in ns, serialized bytes)."""
        with self._reading():
            for storage in self._storages:
                for _, time_ns, data in storage.messages([topic]) if topic in storage.topics else ():
                    if data.startswith(_ZSTD):
                        data = zstandard.ZstdDecompressor().decompressobj().decompress(data)
                    yield (time_ns, data) if raw else deserialize(data, storage.topics[topic][0])

    def _files(self) -> list[Path]:
        """In the order of recording. A recorder that was killed has written no metadata.yaml."""
        path, metadata = self._path, self._path / "metadata.yaml"
        if metadata.is_file():
            listed = yaml.safe_load(metadata.read_bytes())["rosbag2_bagfile_information"]["relative_file_paths"]
            return [path / Path(name).name for name in listed]
        parts = [
            re.fullmatch(r"(.*?)(?:_(\d+))?\.(?:db3|mcap|bag)(?:\.zstd)?", file.name, re.I)
            for file in (path.iterdir() if path.is_dir() else [path])
        ]
        found = sorted((part[1], int(part[2] or 0), part[0]) for part in parts if part)
        if len({recording for recording, _, _ in found}) != 1:
            raise InputError(f"{path}: is not one bag: give a bag's folder, or a .db3, .mcap or .bag file")
        return [path / name for _, _, name in found] if path.is_dir() else [path]

    def _open(self, file: Path, cleanup: ExitStack) -> Storage:
        if file.suffix == ".zstd":
            packed, file = file, Path(cleanup.enter_context(tempfile.TemporaryDirectory()), file.stem)
            with packed.open("rb") as source, file.open("wb") as target:
                zstandard.ZstdDecompressor().copy_stream(source, target)
        return STORAGES[file.suffix.lower()](file)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # a damaged file surfaces as an error of sqlite, zstd, struct or the reader itself
            raise InputError(f"{self._path}: the bag cannot be read: {' '.join(str(error).split())}") from error


class BagWriter:
    """A new bag's folder. Use it in a `with` block."""

    def __init__(self, path: Path, mcap: bool = False) -> None:
        if path.exists():
            raise InputError(f"{path}: already exists, and is left as it is")
        self._path, self._plugin = path, StoragePlugin.MCAP if mcap else StoragePlugin.SQLITE3
        self._connections: dict[str, Connection] = {}

    def __enter__(self) -> BagWriter:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._writing(), ExitStack() as cleanup:
            # rosbags puts the path into a URI as it is, where a # or a ? would end it. This one has neither.
            cleanup.callback(os.close, parent := os.open(self._path.parent, os.O_PATH))
            # Version 9 changed how QoS is written, which releases before Jazzy cannot parse.
            writer = Writer(Path(f"/proc/self/fd/{parent}", self._path.name), version=8, storage_plugin=self._plugin)
            self._writer, self._cleanup = cleanup.enter_context(writer), cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._writing():
            self._cleanup.close()

    def write(self, topic: str, message_type: str, time_ns: int, data: bytes) -> None:
        with self._writing():
            if topic not in self._connections:
                self._connections[topic] = self._writer.add_connection(topic, message_type, typestore=message_types())
            self._writer.write(self._connections[topic], time_ns, data)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise OSError(None, str(error)) from None
