"""A bag's frames, each joined with what the nodes would have had for it."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from liver_completion_ros.errors import InputError
from liver_completion_ros.live.settings import LiveSettings
from liver_completion_ros.messages.bags import CLOUD_TYPE, IMAGE_TYPE, BagReader, deserialize
from liver_completion_ros.messages.cdr import NS_PER_S
from liver_completion_ros.messages.images import DEPTH_ENCODINGS
from liver_completion_ros.messages.joiner import Capture, Exposure, Joiner

INFO_TYPE = "sensor_msgs/msg/CameraInfo"


class Feed:
    """One topic, handed on up to a time of recording."""

    def __init__(self, bag: BagReader, topic: str, take: Callable[[Any], None]) -> None:
        self._messages, self._type, self._take = bag.messages(topic, raw=True), bag.topics[topic][0], take
        self._next = next(self._messages, None)

    def until(self, time_ns: float, is_enough: Callable[[], bool] = lambda: False) -> None:
        """A bad message raises `InputError`, and the next call goes on after it."""
        while self._next is not None and self._next[0] <= time_ns and not is_enough():
            (_, data), self._next = self._next, next(self._messages, None)
            self._take(deserialize(data, self._type))

    def failures_until(self, time_ns: float) -> Iterator[str]:
        while True:
            try:
                return self.until(time_ns)
            except InputError as error:
                yield str(error)


class Recording:
    def __init__(
        self, bag: BagReader, settings: LiveSettings, topic: str | None, mask_topic: str | None = None
    ) -> None:
        """Without a `topic`: the bag's only clouds, or else its only depth images."""
        self.bag, self._settings = bag, settings.intake
        has_clouds = any(kind == CLOUD_TYPE and count for kind, count in bag.topics.values())
        images = {name for name, (kind, count) in bag.topics.items() if kind == IMAGE_TYPE and count}
        mask_topic = mask_topic and bag.topic_of([IMAGE_TYPE], mask_topic, "--mask")
        others = {
            name for name in images if not topic and (has_clouds or name == mask_topic or not self._is_depth(name))
        }
        self.topic = bag.topic_of([CLOUD_TYPE, IMAGE_TYPE], topic, "--topic", others)
        self.joiner = joiner = Joiner(settings.frame.fixed_frame, bool(mask_topic), self.topic)
        self._masks = Feed(bag, mask_topic, joiner.add_mask) if mask_topic else None
        self._tf_feeds: list[Feed] = []
        self._info, self._tf_topics = None, [name for name in ("/tf_static", "/tf") if name in bag.topics]
        if self.topic in images:
            self._info = Feed(bag, bag.topic_of([INFO_TYPE], self._info_topic(self.topic), "--topic"), joiner.add_info)
        if joiner.fixed_frame:
            self._follow_tf()

    def feed(self, name: str, kind: str, take: Callable[[Any], None]) -> Feed | None:
        """Of the bag's topic of that name, in any namespace. Its messages may need tf."""
        topics = [topic for topic, (_, count) in self.bag.topics.items() if count and f"/{topic}".endswith(f"/{name}")]
        if len(topics) > 1:
            raise InputError(f"the bag has {' and '.join(topics)}: keep only the one that goes with these clouds")
        if not topics:
            return None
        self._follow_tf()
        return Feed(self.bag, self.bag.topic_of([kind], topics[0], ""), take)

    def _follow_tf(self) -> None:
        topics, self._tf_topics = self._tf_topics, []
        for topic in topics:
            feed = Feed(self.bag, topic, partial(self.joiner.tree.add, is_static=topic != "/tf"))
            self._tf_feeds.append(feed)
            if topic != "/tf":  # It is latched, and a recorder may have got it late.
                feed.until(float("inf"))

    def __len__(self) -> int:
        return self.bag.topics[self.topic][1]

    def __iter__(self) -> Iterator[tuple[int, Capture | InputError]]:
        """With each one's time of recording."""
        kind = self.bag.topics[self.topic][0]
        for time_ns, data in self.bag.messages(self.topic, raw=True):
            try:
                yield time_ns, self._joined(Exposure.of(deserialize(data, kind)), time_ns)
            except InputError as error:
                yield time_ns, error

    def _joined(self, exposure: Exposure, time_ns: int) -> Capture:
        latest_ns = time_ns + self._settings.max_wait_s * NS_PER_S
        for feed in self._tf_feeds:
            feed.until(latest_ns)
        if self._masks:  # Only so many are kept, so those after this frame's own must wait.
            self._masks.until(time_ns)
            self._masks.until(latest_ns, partial(self.joiner.has_mask_since, exposure.header.stamp_ns))
        if self._info:  # A zoom changes it, so it is read ahead only if none has come yet.
            self._info.until(time_ns)
            with suppress(InputError):
                return self.joiner.join(exposure, self._settings.mask_max_age_s)
            self._info.until(latest_ns)
        return self.joiner.join(exposure, self._settings.mask_max_age_s)

    def _is_depth(self, topic: str) -> bool:
        return next(self.bag.messages(topic)).encoding in DEPTH_ENCODINGS

    def _info_topic(self, topic: str) -> str:
        """The one beside it, as image_transport has it, or else the one under it."""
        infos = [name for name, (kind, _) in self.bag.topics.items() if kind == INFO_TYPE]
        beside = [str(folder / "camera_info") for folder in (PurePosixPath(topic).parent, PurePosixPath(topic))]
        return next((name for name in beside if name in infos), beside[0])
