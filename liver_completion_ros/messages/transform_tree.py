"""The last seconds of /tf and /tf_static, for the nodes and for `replay`, which has no ROS and so no tf2."""

from bisect import bisect_left
from typing import Any, NamedTuple

import numpy as np

from liver_completion_ros.errors import NotYet
from liver_completion_ros.geometry.transforms import invert, moved_about, step_about
from liver_completion_ros.messages.cdr import NS_PER_S, Header
from liver_completion_ros.messages.poses import read_transform

_KEPT_NS = 10 * NS_PER_S  # as tf2 keeps


class _Link(NamedTuple):
    parent: str
    stamps_ns: list[int]  # rising; empty for a static link
    transforms: list[Any]  # as messages, for few of them are ever read


class TransformTree:
    """Like tf2 it interpolates between two stamps and never extrapolates, but no stamp stands for "the latest"."""

    def __init__(self) -> None:
        self._links: dict[str, _Link] = {}  # by child

    def add(self, message: Any, is_static: bool = False) -> None:
        for each in message.transforms:
            (stamp_ns, parent), child = Header.of(each), each.child_frame_id.lstrip("/")
            link = self._links.get(child)
            if is_static:
                self._links[child] = _Link(parent, [], [each.transform])
            elif not link or link.parent != parent or not link.stamps_ns or stamp_ns < link.stamps_ns[-1] - _KEPT_NS:
                # It is new, the tree has changed, or a bag has looped.
                self._links[child] = _Link(parent, [stamp_ns], [each.transform])
            else:
                at = bisect_left(link.stamps_ns, stamp_ns)
                same = slice(at, at + (link.stamps_ns[at : at + 1] == [stamp_ns]))
                link.stamps_ns[same], link.transforms[same] = [stamp_ns], [each.transform]
                old = slice(bisect_left(link.stamps_ns, link.stamps_ns[-1] - _KEPT_NS))
                del link.stamps_ns[old], link.transforms[old]

    def lookup(self, target: str, source: Header) -> np.ndarray:
        """`T_target_source` in mm, at the source's stamp."""
        up, down = self._ancestors(source.frame_id), self._ancestors(target)
        if (common := next((frame for frame in up if frame in down), None)) is None:
            raise NotYet(f"no tf from {source.frame_id} to {target}: their trees end at {up[-1]} and {down[-1]}")
        T = np.eye(4)
        for frame in up[: up.index(common)]:
            T = self._at(frame, source.stamp_ns) @ T
        for frame in reversed(down[: down.index(common)]):
            T = invert(self._at(frame, source.stamp_ns)) @ T
        return T

    def _ancestors(self, frame: str) -> list[str]:
        frames = [frame]
        while (link := self._links.get(frames[-1])) and link.parent not in frames:
            frames.append(link.parent)
        return frames

    def _at(self, child: str, stamp_ns: int) -> np.ndarray:
        parent, stamps_ns, transforms = self._links[child]
        if stamps_ns and not stamps_ns[0] <= stamp_ns <= stamps_ns[-1]:
            first_s, last_s, wanted_s = (each / NS_PER_S for each in (stamps_ns[0], stamps_ns[-1], stamp_ns))
            raise NotYet(
                f"no tf from {child} to {parent} at {wanted_s:.3f} s: it is known from {first_s:.3f} to {last_s:.3f}"
            )
        at = bisect_left(stamps_ns, stamp_ns)
        after = _matrix(transforms[at], child)
        if not stamps_ns or stamps_ns[at] == stamp_ns:
            return after
        before = _matrix(transforms[at - 1], child)
        share = (stamp_ns - stamps_ns[at - 1]) / (stamps_ns[at] - stamps_ns[at - 1])
        return before @ moved_about(share * step_about(invert(before) @ after, np.zeros(3)), np.zeros(3))


def _matrix(transform: Any, child: str) -> np.ndarray:
    return read_transform(transform.translation, transform.rotation, f"the tf of {child}")
