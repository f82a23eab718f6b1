"""One file of a recording, read as far as it goes. Its own content is trusted, and never a metadata.yaml's."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from rosbags.typesys import Stores, get_typestore
from rosbags.typesys.store import Typestore

Message = tuple[str, int, bytes]  # the topic, the time of recording in ns, and the serialized message


@dataclass
class Storage:
    path: Path
    topics: dict[str, tuple[str, int]] = field(default_factory=dict)  # each one's type and count
    is_cut_short: bool = False

    def messages(self, topics: list[str]) -> Iterator[Message]:
        raise NotImplementedError

    def _count(self, topic: str, kind: str, more: int = 1) -> None:
        self.topics[topic] = kind, self.topics.get(topic, (kind, 0))[1] + more

    def _until_the_end(self, rows: Iterator[Any]) -> Iterator[Any]:
        """A cut file surfaces as an error of sqlite, zstd, struct or mcap. Before the first row, it is no recording."""
        yield from [] if (first := next(rows, None)) is None else [first]
        try:
            yield from rows
        except Exception:
            self.is_cut_short = True


class Sqlite(Storage):
    """rosbags leaves out what a killed recorder left in the -wal file, and misreads a path with a # in it."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with closing(self._connect()) as database:
            known = {number: topic for number, *topic in database.execute("SELECT id, name, type FROM topics")}
            rows = self._until_the_end(database.execute("SELECT timestamp, id, topic_id FROM messages"))
            self._index = sorted((time_ns, number, *known[topic]) for time_ns, number, topic in rows)
        for _, _, topic, kind in self._index:
            self._count(topic, kind)

    def messages(self, topics: list[str]) -> Iterator[Message]:
        with closing(self._connect()) as database:
            yield from self._until_the_end(
                (topic, time_ns, database.execute("SELECT data FROM messages WHERE id = ?", (number,)).fetchone()[0])
                for time_ns, number, topic, _ in self._index
                if topic in topics
            )

    def _connect(self) -> sqlite3.Connection:
        """With no locks and no shared memory, so that nothing is written beside the recording."""
        mode = "mode=ro&vfs=unix-none" if Path(f"{self.path}-wal").exists() else "immutable=1"
        database = sqlite3.connect(f"{self.path.absolute().as_uri()}?{mode}", uri=True)
        # The second lets SQLite open a file that is shorter than its header says.
        database.executescript("PRAGMA locking_mode = EXCLUSIVE; PRAGMA writable_schema = ON")
        return database


class Mcap(Storage):
    def __init__(self, path: Path) -> None:
        from mcap.reader import SeekingReader

        super().__init__(path)
        with path.open("rb") as file:
            magic = file.read(8)
            file.seek(-8, 2)
            self.is_cut_short = file.read() != magic  # A whole file ends as it starts.
            file.seek(0)
            summary = None if self.is_cut_short else SeekingReader(file).get_summary()
        if summary and summary.statistics:
            for number, count in summary.statistics.channel_message_counts.items():
                channel = summary.channels[number]
                self._count(channel.topic, getattr(summary.schemas.get(channel.schema_id), "name", ""), count)
        else:
            for schema, channel, _ in self._records(None):
                self._count(channel.topic, getattr(schema, "name", ""))

    def messages(self, topics: list[str]) -> Iterator[Message]:
        return ((channel.topic, message.log_time, message.data) for _, channel, message in self._records(topics))

    def _records(self, topics: list[str] | None) -> Iterator[Any]:
        from mcap.reader import NonSeekingReader, SeekingReader

        with self.path.open("rb") as file:
            if self.is_cut_short:  # It has no index, and to sort it would take all of it into memory.
                yield from self._until_the_end(NonSeekingReader(file).iter_messages(topics, log_time_order=False))
            else:
                yield from SeekingReader(file).iter_messages(topics)


class Ros1(Storage):
    """Its messages are converted to ROS 2's form."""

    def __init__(self, path: Path) -> None:
        from rosbags.rosbag1 import Reader

        super().__init__(path)
        with Reader(path) as reader:
            for connection in reader.connections:
                self._count(connection.topic, connection.msgtype, connection.msgcount)

    def messages(self, topics: list[str]) -> Iterator[Message]:
        from rosbags.rosbag1 import Reader

        with Reader(self.path) as reader:
            for each, time_ns, data in reader.messages([each for each in reader.connections if each.topic in topics]):
                yield each.topic, time_ns, bytes(message_types().ros1_to_cdr(data, each.msgtype))


@cache
def message_types() -> Typestore:
    """Humble's bags carry no definitions, and the standard messages that we use are the same in every release."""
    return get_typestore(Stores.ROS2_JAZZY)


STORAGES: dict[str, Callable[[Path], Storage]] = {".db3": Sqlite, ".mcap": Mcap, ".bag": Ros1}
