"""The report of a replay: one HTML file that needs no network, names no file, and does not grow with the recording."""

import re
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from liver_completion_ros.geometry.transforms import apply
from liver_completion_ros.messages.cdr import NS_PER_S, Header
from liver_completion_ros.patient.bundle import Bundle
from liver_completion_ros.reports.advice import advice_for
from liver_completion_ros.reports.curves import Curves
from liver_completion_ros.reports.history import EvenSample
from liver_completion_ros.reports.map_growth import MapGrowth
from liver_completion_ros.reports.overlay import SIZE, Sight, draw_overlay
from liver_completion_ros.reports.pages import data_url, render

_SLIDES, _FIRST_CHANGES, _LAST_CHANGES, _CAUSES, _TARGETS = 40, 16, 8, 32, 12
_REASONS_IN_A_STATE = 3
_MAP_PERIOD_S = 1.0  # To pick the liver out of the map takes a segmentation and the network.


@dataclass(frozen=True, eq=False)
class Record:
    """What became of one cloud."""

    time_ns: int  # of recording
    header: Header | None  # None if the message could not be used
    state: str
    reason: str
    figures: dict[str, float] = field(default_factory=dict)
    T_scan_preop: np.ndarray | None = None
    targets: np.ndarray = field(default_factory=lambda: np.empty((0, 4)))  # x, y, z and bound, in mm
    code: str = ""  # the `reason_code`, which picks the advice


@dataclass(frozen=True, eq=False)
class _Moment:
    number: int
    time_s: float
    state: str
    reason: str
    advice: str
    sight: Sight | None


@dataclass(eq=False)
class _Change:
    ordinal: int
    kinds: list[tuple[str, ...]]  # its own last, after the earlier ones in this stretch of one state
    moment: _Moment  # its first
    count: int = 0


@dataclass(eq=False)
class _Cause:
    """Of clouds that got no pose."""

    state: str
    reason: str
    advice: str
    first_s: float
    count: int = 0


class ReplayReport:
    """Give it each cloud with `add`, then take its `html`. It draws nothing until then."""

    def __init__(self, bundle: Bundle, settings: Mapping[str, Any], target_names: Sequence[str]) -> None:
        """`target_names` go with the rows of each record's `targets`."""
        self._bundle, self._settings, self._centre = bundle, settings, bundle.anatomy.liver.centroid
        self._names = target_names
        self._curves, self._map = Curves(min(len(self._names), _TARGETS) + 1), MapGrowth()
        self._mapped_s = -np.inf
        self._slides = EvenSample[_Moment](_SLIDES)
        self._first_changes: list[_Change] = []
        self._last_changes: deque[_Change] = deque(maxlen=_LAST_CHANGES)
        self._causes: dict[tuple[str, ...], _Cause] = {}
        self._count = self._posed = self._losses = self._start_ns = 0
        self._time_s, self._first_pose_s, self._has_pose = 0.0, 0.0, False
        self._last: tuple[Callable[[], _Moment], Callable[[], np.ndarray | None]] | None = None

    def add(
        self,
        record: Record,
        sight: Callable[[], Sight | None] = lambda: None,
        map_points: Callable[[], np.ndarray | None] = lambda: None,
    ) -> None:
        """The two functions are called only if needed: in this call or, for the last cloud, in `html`.

        A sight is kept as it is, so its arrays must not change afterwards. The map's points are copied.
        """
        number, has_pose, state = self._count, record.T_scan_preop is not None, str(record.state)
        self._start_ns = self._start_ns if number else record.time_ns
        time_s = self._time_s = max((record.time_ns - self._start_ns) / NS_PER_S, self._time_s)
        advice = advice_for(state, str(record.code))
        moment = cache(lambda: _Moment(number, time_s, state, record.reason, advice, sight()))
        self._slides.offer(moment)
        self._note_change(_kind(record), moment)
        self._curves.add(time_s, state, self._targets(record), record.figures)
        if time_s - self._mapped_s >= _MAP_PERIOD_S:
            self._mapped_s = time_s
            self._map.add(time_s, map_points())

        if has_pose:
            self._first_pose_s = self._first_pose_s if self._posed else time_s
        elif _kind(record) in self._causes or len(self._causes) < _CAUSES:
            self._causes.setdefault(_kind(record), _Cause(state, record.reason, advice, time_s)).count += 1
        if state != "dropped":  # A message that cannot be read does not lose the pose.
            self._losses, self._has_pose = self._losses + (self._has_pose and not has_pose), has_pose
        self._count, self._posed, self._last = number + 1, self._posed + has_pose, (moment, map_points)

    def html(self) -> str:
        changes = [*self._first_changes, *self._last_changes]
        moments = [*self._slides.items, *(change.moment for change in changes)]
        if self._last:
            moments.append(self._last[0]())
            self._map.add(self._time_s, self._last[1]())
        sights = {each.number: each.sight for each in moments if each.sight}
        slides = sorted({each for each in moments if each.sight}, key=lambda each: each.number)
        causes = sorted(self._causes.values(), key=lambda cause: -cause.count)[:3]
        # It opens on a pose if most clouds had one, and else on the main reason why not.
        is_mostly_posed = 2 * self._posed > self._count
        telling = [
            each
            for each in slides
            if (sights[each.number].is_pose if is_mostly_posed else each.time_s >= causes[0].first_s)
        ]
        names = [*self._names[:_TARGETS], "The liver's centre, and its mean bound"]
        return render(
            "replay.html",
            bundle=self._bundle,
            settings=self._settings,
            count=self._count,
            posed=self._posed,
            losses=self._losses,
            ends_posed=self._has_pose,
            duration_s=self._time_s,
            first_pose_s=self._first_pose_s,
            causes=causes,
            others=self._count - self._posed - sum(cause.count for cause in causes),
            size=SIZE,
            pictures={number: data_url(draw_overlay(self._bundle.anatomy, each)) for number, each in sights.items()},
            slides=slides,
            opening=next(iter(telling or slides), None),
            timeline=self._curves.timeline(),
            maps=self._map.pictures(),
            changes=changes,
            targets=[each for each in zip(names, self._curves.target_plots(), strict=True) if each[1]],
            more_targets=len(self._names[_TARGETS:]),
            quality=self._curves.quality_plots(),
        )

    def _note_change(self, kind: tuple[str, ...], moment: Callable[[], _Moment]) -> None:
        changes = self._last_changes or self._first_changes
        change = changes[-1] if changes else None
        # Searches may be refused for one reason after another. That must not crowd out the changes of state.
        earlier = change.kinds if change and change.moment.state == kind[0] else []
        if change is None or (kind not in earlier and len(earlier) < _REASONS_IN_A_STATE):
            change = _Change(change.ordinal + 1 if change else 0, [*earlier, kind], moment())
            (self._first_changes if change.ordinal < _FIRST_CHANGES else self._last_changes).append(change)
        change.count += 1

    def _targets(self, record: Record) -> np.ndarray | None:
        if record.T_scan_preop is None:
            return None
        centre = [*apply(record.T_scan_preop, self._centre), record.figures.get("mean_bound_mm", np.nan)]
        return np.vstack([record.targets[:_TARGETS], centre])


def _kind(record: Record) -> tuple[str, ...]:
    """What stays the same until there is news. Where the code says too little, that is the reason less its numbers."""
    code = str(record.code)
    return str(record.state), code, re.sub(r"[\d.]+", "", record.reason) if code in ("", "no_data") else ""
