"""An evaluation as tables, plots and JSON."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from liver_completion_ros.errors import InputError
from liver_completion_ros.files import refuse_to_replace, written_whole
from liver_completion_ros.reports.tables import cell, markdown_table

RESULTS, TABLES, PLOTS = "evaluation.json", "evaluation.md", "evaluation.png"
_COLUMNS = {
    "cases": ("cases", "d"),
    "accepted_share": ("accepted", ".0%"),
    "tre_mm": ("TRE", ".1f"),
    "rigid_tre_mm": ("rigid", ".1f"),
    "best_rigid_tre_mm": ("best rigid", ".1f"),
    "over_20_mm_share": ("over 20", ".1%"),
    "wrong_share": ("wrong", ".1%"),
    "coverage": ("in bound", ".0%"),
    "mean_bound_mm": ("bound", ".1f"),
    "tre_where_first_accepts_mm": ("same cases", ".1f"),
    "unchecked_tre_mm": ("unchecked", ".1f"),
}
_STREAM_COLUMNS = {
    "posed_share": ("frames with a pose", ".0%"),
    "frames_tre_mm": ("TRE", ".1f"),
    "frames_coverage": ("in bound", ".0%"),
    "frames_bound_mm": ("bound", ".1f"),
    "largest_step_mm": ("largest step", ".1f"),
}
_LEGEND = """Lengths are means in mm over the accepted cases. TRE: deformation included. Rigid: under T_scan_preop.
Best rigid: fitted to the true targets. Over 20: accepted with a TRE over 20 mm, of all cases.
Wrong: those, or over 5 mm with most targets outside their bounds, or a pose of what is not this liver.
A stream counts there by its worst pose.
Same cases: TRE over the cases that the first method accepted. Unchecked: over all cases, whatever the verdict."""


def check_destination(out: Path, overwrite: bool) -> None:
    """Before the run, so that a long one is not lost at its end."""
    refuse_to_replace(*(out / name for name in (RESULTS, TABLES, PLOTS) if not overwrite))
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise InputError(f"{out}: cannot be used as a folder: {error.strerror}") from None


def as_json(results: dict[str, Any]) -> str:
    return json.dumps(results, allow_nan=False)


def as_text(results: dict[str, Any]) -> str:
    rows = results["rows"]
    lines = [([row["name"], name], measures) for row in rows for name, measures in row["methods"].items()]
    parts = [_table(["row", "method"], lines), _LEGEND]
    if streams := [line for line in lines if line[1]["posed_share"] is not None]:
        parts.append(_table(["all frames of", "method"], streams, _STREAM_COLUMNS))
    shapes = [
        [row["name"], cell(scores["iou"], ".3f"), cell(scores["chamfer_mm2"]), cell(scores["f_score"], ".3f")]
        for row in rows
        if (scores := row["completion"])
    ]
    if shapes:
        parts.append(markdown_table(["completion", "IoU", "Chamfer, mm^2", "F-score at 1 mm"], shapes))
    for_rows = []
    for row in rows:
        counts = next(iter(row["methods"].values()))["refusals"]
        refusals = ", ".join(f"{count} {code}" for code, count in counts.items())
        for_rows.append(f"- {row['name']}: {row['description']}" + (f". Refused: {refusals}" if refusals else ""))
    parts.append("\n".join(for_rows))
    return "\n\n".join(parts)


def write_report(results: dict[str, Any], out: Path) -> None:
    title = f"# Evaluation of bundle {results['bundle']}, seed {results['seed']}"
    tables = [
        _banded(results, "by_visible_share", "visible share", ".0%"),
        _banded(results, "by_depth_mm", "depth, mm", ".0f"),
    ]
    for name, text in ((RESULTS, as_json(results)), (TABLES, "\n\n".join([title, as_text(results), *tables]))):
        with written_whole(out / name) as file:
            file.write(text.encode() + b"\n")
    with written_whole(out / PLOTS) as file:
        _figure(results["rows"]).savefig(file, format="png", dpi=90)


def _table(
    starts: list[str], lines: list[tuple[list[str], dict[str, Any]]], known: dict[str, tuple[str, str]] = _COLUMNS
) -> str:
    """Each line is its first cells, and its measures."""
    columns = {key: column for key, column in known.items() if lines and key in lines[0][1]}
    cells = [[*start, *(cell(each[key], spec) for key, (_, spec) in columns.items())] for start, each in lines]
    return markdown_table([*starts, *(heading for heading, _ in columns.values())], cells)


def _banded(results: dict[str, Any], key: str, heading: str, spec: str) -> str:
    def span(band: dict[str, Any]) -> str:
        return f"{band['from']:{spec}} " + (f"to {band['below']:{spec}}" if band["below"] else "and up")

    runs = [(row["name"], *each) for row in results["rows"] if row["is_liver"] for each in row["methods"].items()]
    bands = [([row, name, span(band)], band) for row, name, measures in runs for band in measures[key]]
    return f"## By {heading}\n\n{_table(['row', 'method', heading], bands)}" if bands else ""


def _figure(rows: list[dict[str, Any]]) -> Any:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(17, 3.2 * len(rows)), layout="constrained")
    for row, axes in zip(rows, figure.subplots(len(rows), 4, squeeze=False), strict=True):
        axes[0].set_title(f"{row['name']}: {row['description']}", loc="left", fontsize=10).set_in_layout(False)
        axes[3].set_title(" ")  # keeps the height free for the title, which is wider than its own axes
        if row["is_liver"]:
            _plot_row(row["methods"], *axes)
        else:
            shares = [100 * measures["accepted_share"] for measures in row["methods"].values()]
            axes[0].bar_label(axes[0].barh(list(row["methods"]), shares), fmt="%.0f%%")
            axes[0].set(xlabel="wrongly accepted, %", xlim=(0, 115))
            for unused in axes[1:]:
                unused.set_axis_off()
    return figure


def _plot_row(methods: dict[str, Any], spread: Any, by_share: Any, by_depth: Any, shares: Any) -> None:
    def series(bands: list[dict], *keys: str) -> list[np.ndarray]:
        return [np.array([band[key] for band in bands], float) for key in ("mean", *keys)]

    for number, (name, measures) in enumerate(methods.items()):
        colour = f"C{number}"
        tres = np.sort([case["tre_mm"] for case in measures["each_case"] if case["accepted"]])
        steps = 100 * np.arange(len(tres) + 1) / measures["cases"]
        spread.step([0, *tres, 1e4], [*steps, steps[-1]], where="post", color=colour, label=name)
        bands = measures["by_visible_share"]
        share, tre, bound, accepted, covered = series(bands, "tre_mm", "mean_bound_mm", "accepted_share", "coverage")
        depth, depth_tre, depth_bound = series(measures["by_depth_mm"], "tre_mm", "mean_bound_mm")
        for axis, x, solid, dashed in ((by_share, 100 * share, tre, bound), (by_depth, depth, depth_tre, depth_bound)):
            axis.plot(x, solid, "o-", x, dashed, "x--", color=colour)
        if measures["coverage"] is not None or not len(tres):
            shares.plot(100 * share, 100 * accepted, "o-", 100 * share, 100 * covered, "x--", color=colour)
    spread.set(xlabel="TRE, mm", ylabel="accepted and within it, % of cases", xlim=(0, 40), ylim=(0, 103))
    spread.legend(loc="lower right", fontsize=8)
    across = {"xlabel": "visible share, %", "xlim": (0, max(50, by_share.get_xlim()[1]))}
    by_share.set(**across, ylabel="TRE (solid), bound (dashed), mm", ylim=(0, None))
    by_depth.set(xlabel="depth: distance from the scan, mm", ylabel="TRE (solid), bound (dashed), mm", ylim=(0, None))
    shares.axhline(90, color="grey", linewidth=0.5)
    shares.set(**across, ylabel="accepted (solid), in bound (dashed), %", ylim=(-3, 103))
