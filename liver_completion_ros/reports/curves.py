"""A replay's state, targets and figures over time, and their plots."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

import numpy as np

from liver_completion_ros.reports.history import Envelope
from liver_completion_ros.reports.pages import axis, figure, numbers

STATES = ("tracking", "searching", "dropped", "lost")  # Where several share a pixel, the last is on top.
_RUNS = 400
_COLOURS = ("#0072b2", "#d55e00", "#009e73")
# Each plot's title and factor, and the figures in it with their names.
_QUALITY = (
    ("misfit, mm", 1, {"misfit_mm": "smooth part", "noise_mm": "noise"}),
    ("of the registered surface, %", 100, {"visible_share": "in view", "see_through_share": "seen through"}),
)
_FIGURES = [key for _, _, names in _QUALITY for key in names]


class Curves:
    def __init__(self, target_count: int) -> None:
        self._states = Envelope(_RUNS, 2 + len(STATES))  # the time, whether there is a pose, and each state
        self._targets, self._figures = Envelope(_RUNS, 4 * target_count), Envelope(_RUNS, len(_FIGURES))
        self._origins = np.full((target_count, 4), np.nan)

    def add(self, time_s: float, state: str, targets: np.ndarray | None, figures: Mapping[str, float]) -> None:
        """`targets` are rows of x, y, z and bound, or None with no pose."""
        self._states.add(np.array([time_s, targets is not None, *(state == each for each in STATES)]))
        if targets is None:
            targets, figures = np.full_like(self._origins, np.nan), {}
        self._origins = np.where(np.isnan(self._origins), targets * [1, 1, 1, 0], self._origins)
        self._targets.add((targets - self._origins).ravel())
        self._figures.add(np.array([figures.get(key, np.nan) for key in _FIGURES]))

    def timeline(self) -> list[tuple[str, float, float]]:
        """Each stretch of a state: its start and its length, as shares of the recording."""
        times, _, *states = self._states.ranges
        whole = times.max(initial=1e-9)
        return [
            (state, start / whole, (end - start) / whole)
            for state, occurs in zip(STATES, states, strict=True)
            for start, end in self._stretches(occurs[:, 1] > 0)
        ]

    def target_plots(self) -> list[list[dict[str, Any]]]:
        """The path and the bound of each."""
        return [
            self._plot("path, mm", dict(zip("xyz", path, strict=True))) + self._plot("bound, mm", {"90% bound": bound})
            for *path, bound in np.split(self._targets.ranges, len(self._origins))
        ]

    def quality_plots(self) -> list[dict[str, Any]]:
        ranges = dict(zip(_FIGURES, self._figures.ranges, strict=True))
        return [
            plot
            for title, factor, names in _QUALITY
            for plot in self._plot(title, {name: factor * ranges[key] for key, name in names.items()})
        ]

    def _stretches(self, chosen: np.ndarray) -> list[tuple[float, float]]:
        """From halfway to the run before, until halfway to the run after."""
        times = self._states.ranges[0]
        borders = np.concatenate([times[:1, 0], (times[:-1, 1] + times[1:, 0]) / 2, times[-1:, 1]]).round(3).tolist()
        groups = [list(runs) for is_chosen, runs in groupby(range(len(times)), chosen.__getitem__) if is_chosen]
        return [(borders[runs[0]], borders[runs[-1] + 1]) for runs in groups]

    def _plot(self, title: str, curves: dict[str, np.ndarray]) -> list[dict[str, Any]]:
        """One, or none if it would be empty. A line goes through the least and the greatest value of each run."""
        times, posed = self._states.ranges[:2]
        x = times.mean(axis=1).round(3).repeat(2).tolist()
        traces = [
            {"name": name, "x": x, "y": numbers(ranges, 2)}
            | {"mode": "lines+markers", "marker": {"size": 3}, "line": {"width": 1.5, "color": colour}}
            for (name, ranges), colour in zip(curves.items(), _COLOURS, strict=False)
            if np.isfinite(ranges).any()
        ]
        # All in one shape, since plotly is slow with many.
        gaps = "".join(f"M{start},0H{end}V1H{start}Z" for start, end in self._stretches(posed[:, 0] == 0))
        grey = {"path": gaps, "yref": "paper", "layer": "below", "fillcolor": "#e4e7ea", "line": {"width": 0}}
        # From zero, with room beyond it: a curve that stays at zero would vanish into the axis.
        values = np.nan_to_num([*curves.values()])
        low, high = values.min(initial=0), values.max(initial=1)
        span = [low - 0.08 * (high - low), high + 0.08 * (high - low)]
        axes = {"xaxis": axis("time, s"), "yaxis": axis(title, range=span, zeroline=False)}
        return [figure(traces, shapes=[grey] if gaps else [], **axes)] if traces else []
