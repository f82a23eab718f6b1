"""The report of a replay: one HTML file that needs no network, and names no file."""

import base64
import io
import re
from dataclasses import dataclass, field
from html import escape
from itertools import groupby

import numpy as np
from scipy.spatial.transform import Rotation

from liver_completion_ros.geometry.transforms import apply
from liver_completion_ros.live.settings import LiveSettings
from liver_completion_ros.messages.cdr import NS_PER_S, Header
from liver_completion_ros.patient.bundle import Bundle
from liver_completion_ros.reports.tables import html_table

_STATE_COLOURS = {"searching": "#e6a700", "tracking": "#2a9d6a", "lost": "#c81e1e", "dropped": "#777777"}
_MOST_EVENTS = 500
_STYLE = """body { font: 16px/1.5 system-ui, sans-serif; max-width: 66rem; margin: 2rem auto; padding: 0 1rem; }
img { width: 100%; } td, th { text-align: left; padding: .2rem 1rem .2rem 0; vertical-align: top; }"""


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


def replay_report(records: list[Record], bundle: Bundle, settings: LiveSettings) -> str:
    times_s = np.array([record.time_ns - records[0].time_ns for record in records]) / NS_PER_S
    posed = sum(record.T_scan_preop is not None for record in records)
    failed = "" if bundle.validation.get("passed") else " <b>This bundle failed its validation.</b>"
    picture = base64.b64encode(_plots(records, times_s, bundle.anatomy.liver.centroid)).decode()
    events = _events(records, times_s)
    return f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><title>Liver replay</title><style>{_STYLE}</style></head><body>
<h1>Replay with bundle {escape(bundle.id)}</h1>
<p>{posed} of {len(records)} clouds got a pose, over {times_s.max(initial=0):.1f} s.{failed}
A recording holds no true pose, so the bounds below are estimates and not measured errors.</p>
<img alt="State, motion, error bound and visibility against time" src="data:image/png;base64,{picture}">
<h2>Events{f" (the first {_MOST_EVENTS} of {len(events)})" * (len(events) > _MOST_EVENTS)}</h2>
{html_table(("From, s", "Clouds", "State", "Reason"), events[:_MOST_EVENTS])}
<h2>Settings</h2>
{html_table(("Name", "Value"), list(settings.by_name().items()))}
</body></html>
"""


def _events(records: list[Record], times_s: np.ndarray) -> list[tuple]:
    """Runs of clouds whose reasons differ in nothing but numbers."""
    runs = groupby(range(len(records)), key=lambda k: (records[k].state, re.sub(r"[\d.]+", "", records[k].reason)))
    return [
        (f"{times_s[first]:.2f}", 1 + len(rest), records[first].state, records[first].reason)
        for _, (first, *rest) in runs
    ]


def _plots(records: list[Record], times_s: np.ndarray, centroid: np.ndarray) -> bytes:
    from matplotlib.figure import Figure

    poses = {k: record.T_scan_preop for k, record in enumerate(records) if record.T_scan_preop is not None}
    motion, first = np.full((len(records), 6), np.nan), next(iter(poses.values()), np.eye(4))
    for k, T in poses.items():
        motion[k, :3] = apply(T, centroid) - apply(first, centroid)
        motion[k, 3:] = Rotation.from_matrix(T[:3, :3] @ first[:3, :3].T).as_rotvec(degrees=True)

    def figure_of(key: str) -> np.ndarray:
        return np.array([record.figures.get(key, np.nan) for record in records])

    panels = {
        "centre's shift, mm": dict(zip("xyz", motion.T[:3], strict=True)),
        "rotation, degrees": dict(zip(("about x", "about y", "about z"), motion.T[3:], strict=True)),
        "mm": {name.replace("_", " "): figure_of(f"{name}_mm") for name in ("mean_bound", "misfit", "noise")},
        "share, %": {name.replace("_", " "): 100 * figure_of(f"{name}_share") for name in ("visible", "see_through")},
    }
    figure = Figure(figsize=(11, 9), layout="constrained")
    timeline, *rows = figure.subplots(5, sharex=True, height_ratios=[1, 2, 2, 2, 2])
    for level, (state, colour) in enumerate(_STATE_COLOURS.items()):
        during = times_s[np.array([record.state == state for record in records], bool)]
        timeline.plot(during, np.full(len(during), level), "|", color=colour, markeredgewidth=2)
    states = list(_STATE_COLOURS)
    timeline.set(yticks=range(len(states)), yticklabels=states, ylim=(len(states) - 0.5, -0.5))
    for axes, (label, curves) in zip(rows, panels.items(), strict=True):
        for name, values in curves.items():
            axes.plot(times_s, values, ".-", markersize=3, linewidth=1, label=name)
        axes.set_ylabel(label)
        axes.grid(alpha=0.3)
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    rows[-1].set_xlabel("time since the first cloud, s")
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=100)
    return picture.getvalue()
