"""What registration_node has published, and how much of that may still be shown. It reads no clock."""

import json
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from liver_completion_ros.errors import InputError
from liver_completion_ros.messages.cdr import MM_PER_M, NS_PER_S, Header
from liver_completion_ros.messages.clouds import read_field, read_xyz
from liver_completion_ros.messages.igtl import Target, View
from liver_completion_ros.messages.marker_reader import Drawn, read_surfaces
from liver_completion_ros.messages.poses import read_transform

TIMEOUT_S = 0.5  # five heartbeats: what docs/ros.md asks of a robot
_FARTHEST_MM = 1e9


class _Fix(NamedTuple):
    """A pose and the targets of the same cloud."""

    stamp_ns: int
    T_scan_preop: np.ndarray
    targets: list[tuple[int, np.ndarray, float]]  # id, position, bound


class Mirror:
    """`now_s` is any clock that never goes back."""

    def __init__(self, bundle_id: str, landmark_names: Sequence[str]) -> None:
        self._bundle_id = bundle_id
        self._names = self._landmark_names = landmark_names
        self._status: Mapping[str, str] = {}
        self._pose: Any = None
        self._targets: Any = None
        self._fix: _Fix | None = None
        self._drawn: dict[str, Drawn] = {}
        self._status_s = self._foreign_s = self._confirmed_s = self._drawn_s = -np.inf

    def add_status(self, bundle_id: str, values: Mapping[str, str], now_s: float) -> None:
        if bundle_id not in ("", self._bundle_id):
            # Remembered for a while, because two nodes may share the topics, and a pose does not say whose it is.
            self._foreign_s, self._fix, self._drawn = now_s, None, {}
            return
        if self._status.get("state") == "tracking" != values.get("state"):
            self._fix = None
        elif self._fix and self._fix.stamp_ns == Decimal(values["stamp"]) * NS_PER_S:
            self._confirmed_s = now_s  # However slow the camera is, this is the pose of its newest cloud.
        elif self._why_not(now_s):
            self._fix = None  # Topics keep no order among themselves, so this may be from before the loss.
        self._status, self._status_s = values, now_s

    def add_pose(self, message: Any, now_s: float) -> None:
        self._pose = message
        self._pair(now_s)

    def add_targets(self, cloud: Any, now_s: float) -> None:
        self._targets = cloud
        self._pair(now_s)

    def add_anatomy(self, data: bytes, now_s: float) -> None:
        if now_s - self._foreign_s > TIMEOUT_S:
            self._drawn, self._drawn_s = read_surfaces(data), now_s

    def add_names(self, text: str) -> None:
        try:
            names = json.loads(text)
        except ValueError:
            names = None
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            self._names = self._landmark_names
            raise InputError("liver/target_names does not hold a JSON list of names")
        self._names = names

    def view(self, now_s: float) -> View:
        if why_not := self._why_not(now_s):
            return View(why_not)
        if self._fix is None or now_s - self._confirmed_s > TIMEOUT_S:
            return View("lost: no pose is arriving from registration_node")
        frozen = self._status.get("frozen") == "true"
        return View(
            f"{'frozen' if frozen else 'tracking'}: {self._status.get('reason')}",
            self._fix.stamp_ns,
            self._fix.T_scan_preop,
            [Target(self._name(index), position, bound) for index, position, bound in self._fix.targets],
            {name: each.surface for name, each in self._drawn.items() if now_s - self._drawn_s <= each.lifetime_s},
            frozen,
        )

    def _why_not(self, now_s: float) -> str:
        """The status to show in place of a pose, or "" while the liver is tracked."""
        if now_s - self._foreign_s <= TIMEOUT_S:
            return "lost: registration_node has a different bundle: start all nodes with the same `patient`"
        if now_s - self._status_s > TIMEOUT_S:
            return "lost: no status is arriving from registration_node"
        state = self._status.get("state")
        return "" if state == "tracking" else f"{state}: {self._status.get('reason')}"

    def _name(self, index: int) -> str:
        return self._names[index] if 0 <= index < len(self._names) else f"target {index}"

    def _pair(self, now_s: float) -> None:
        if self._pose is None or self._targets is None or Header.of(self._pose) != Header.of(self._targets):
            return
        pose, cloud = self._pose.pose.pose, self._targets
        self._pose = self._targets = self._fix = None
        T_scan_preop = read_transform(pose.position, pose.orientation)
        positions, bounds = read_xyz(cloud).reshape(-1, 3) * MM_PER_M, read_field(cloud, "bound").ravel() * MM_PER_M
        if not all((np.abs(each) < _FARTHEST_MM).all() for each in (T_scan_preop, positions)):
            raise InputError("the pose or a target is not finite")
        targets = zip(map(int, read_field(cloud, "id").ravel()), positions, bounds.tolist(), strict=True)
        self._fix, self._confirmed_s = _Fix(Header.of(cloud).stamp_ns, T_scan_preop, list(targets)), now_s
