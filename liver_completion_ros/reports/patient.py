"""One patient's report: a single HTML file that needs no network."""

from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from liver_completion_ros.files import written_whole
from liver_completion_ros.geometry.simplification import simplify
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.transforms import frame_along, unit
from liver_completion_ros.patient.anatomy import Anatomy, side_of
from liver_completion_ros.patient.bundle import Bundle
from liver_completion_ros.reports.inspection import STRUCTURE_COLOURS
from liver_completion_ros.reports.tables import cell, html_table

_HEAD = """<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval'; style-src 'unsafe-inline'; img-src data: blob:">
<title>Liver bundle report</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #1d2329; background: white; max-width: 66rem; margin: 2rem auto;
       padding: 0 1rem; }
h2 { margin-top: 2.5rem; }
#verdict { padding: .8rem 1rem; border-left: .4rem solid; }
.passed { background: #e5f5ee; color: #0b4a34; } .failed { background: #fdeaea; color: #8a1616; }
table { border-collapse: collapse; margin: 1rem 0; }
th, td { padding: .3rem .9rem; border-bottom: 1px solid #d8dde2; text-align: right; }
th:first-child, td:first-child { text-align: left; }
.pair { display: grid; grid-template-columns: repeat(auto-fit, minmax(22rem, 1fr)); gap: 1rem; }
</style>"""
_STRAIGHT_ON_DEGREES = 25
_FIGURES = "Mean TRE, mm", "Mean bound, mm", "Bound held"

_Trace = dict[str, Any]


def write_patient_report(bundle: Bundle, path: Path | str) -> None:
    from plotly.offline import get_plotlyjs

    sections = [_verdict(bundle), _anatomy(bundle), _targets(bundle.validation), _views(bundle), _training(bundle)]
    page = f"{_HEAD}<script>{get_plotlyjs()}</script></head><body>{''.join(sections)}</body></html>"
    with written_whole(Path(path)) as file:
        file.write(page.encode(errors="replace"))


def _verdict(bundle: Bundle) -> str:
    validation, settings = bundle.validation, bundle.settings
    if validation["passed"]:
        verdict = '<p id="verdict" class="passed"><b>This bundle passed its validation.</b></p>'
    else:
        verdict = (
            f'<p id="verdict" class="failed"><b>This bundle failed its validation:</b> {escape(validation["reason"])}. '
            "It gives no pose by default.</p>"
        )
    errors = cell(validation["mean_tre_mm"]), cell(validation["mean_bound_mm"]), cell(validation["coverage"], ".0%")
    figures = [validation["cases"], cell(validation["accepted_share"], ".0%"), *errors]
    return (
        f"<h1>Liver bundle {bundle.id}</h1>{verdict}"
        + _list("Warnings that were overridden", settings.get("doubts", []))
        + html_table(["Held-out scans", "Accepted", *_FIGURES], [figures])
        + "<p>Every figure here is from simulated scans of simulated deformations that the training never saw. "
        "A real liver and a real camera may do worse. TRE is the target registration error of the accepted scans; "
        "the bound is a radius meant to hold the true position 90% of the time. "
        f"Preset {escape(str(settings.get('preset')))}, seed {escape(str(settings.get('seed')))}.</p>"
    )


def _anatomy(bundle: Bundle) -> str:
    anatomy = bundle.anatomy
    traces = [_mesh(anatomy.liver, "liver", "#c08570", opacity=0.35)]
    for number, (name, structure) in enumerate(anatomy.structures.items()):
        traces.append(_mesh(structure, name, STRUCTURE_COLOURS[number % len(STRUCTURE_COLOURS)]))
    # Labels in 3D know tags but not entities, so the brackets are swapped for ones that look alike.
    if names := [name.replace("<", "\u2039").replace(">", "\u203a") for name in anatomy.landmarks.names]:
        style = {"mode": "markers+text", "marker": {"size": 4, "color": "#1d2329"}}
        places = _xyz(anatomy.landmarks.points)
        traces.append({"type": "scatter3d", "name": "landmarks", "text": names, **style, **places})
    return (
        f"<h2>Anatomy</h2><p>{anatomy.liver.volume_ml:,.0f} mL, seen from the front. Drag to turn it, scroll to "
        "zoom, and click a name to hide it.</p>"
        + _figure("anatomy", traces, {"scene": _scene(anatomy), "height": 560})
        + _list("Done to the files", bundle.settings.get("repairs", []))
    )


def _targets(validation: dict[str, Any]) -> str:
    rows = [
        [target["name"], cell(target["tre_mm"]), cell(target["bound_mm"]), cell(target["coverage"], ".0%")]
        for target in validation["targets"]
    ]
    table = html_table(["Target", *_FIGURES], rows)
    return "<h2>Each target</h2>" + (table if rows else "<p>No structures or landmarks were given.</p>")


def _views(bundle: Bundle) -> str:
    views, anatomy = bundle.validation["views"], bundle.anatomy
    if not views:
        return "<h2>Where to look</h2><p>No views were tried.</p>"
    accepted = np.array([view["accepted"] for view in views])
    errors = np.array([view["tre_mm"] for view in views], float)
    shares = np.array([view["visible_share"] for view in views])
    across, up, towards = _page_axes(anatomy.anterior) @ unit(np.array([view["direction"] for view in views])).T
    off_axis = np.degrees(np.arccos(np.clip(towards, -1, 1)))
    labels = np.array([f"{share:.0%} seen; TRE {cell(error)} mm" for share, error in zip(shares, errors, strict=True)])

    def markers(kind: str, size: int, places: dict[str, np.ndarray]) -> list[_Trace]:
        good = {"size": size, "color": errors[accepted].tolist(), "coloraxis": "coloraxis"}
        bad = {"size": 0.8 * size, "color": "#c81e1e", "symbol": "diamond"}
        return [
            {"type": kind, "mode": "markers", "name": name, "marker": marker, "hoverinfo": "text+name"}
            | {key: np.asarray(values)[chosen].tolist() for key, values in {**places, "text": labels}.items()}
            for name, chosen, marker in (("accepted", accepted, good), ("refused", ~accepted, bad))
        ]

    sides = [side_of(sign * axis) for sign in (1, -1) for axis in _page_axes(anatomy.anterior)[:2]]
    bearing = np.degrees(np.arctan2(up, across)) % 360
    colours = {"coloraxis": {"colorscale": "Viridis", "colorbar": {"x": 1.12, "title": {"text": "TRE, mm"}}}}
    polar = {
        "angularaxis": {"tickvals": [0, 90, 180, 270], "ticktext": sides},
        "radialaxis": {"ticksuffix": "°", "dtick": 30},
    }
    directions = markers("scatterpolar", 11, {"r": off_axis, "theta": bearing})
    aims = markers("scatter3d", 6, _xyz(np.array([view["aim"] for view in views])))
    liver = _mesh(anatomy.liver, "liver", "#d9c3b8", opacity=0.5)

    sector = np.where(off_axis < _STRAIGHT_ON_DEGREES, -1, np.round(bearing / 90) % 4)
    groups = {"from straight in front": sector == -1}
    groups |= {f"from the {side} side": sector == number for number, side in enumerate(sides)}
    for low, high in ((0, 0.1), (0.1, 0.2), (0.2, 0.3), (0.3, 1)):
        groups[f"seeing {low:.0%} to {high:.0%} of the surface"] = (low <= shares) & (shares < high)
    means = {name: errors[group & accepted].mean() for name, group in groups.items() if accepted[group].any()}
    seen = {name: group for name, group in groups.items() if group.any()}
    rows = [[name, group.sum(), f"{accepted[group].mean():.0%}", cell(means.get(name))] for name, group in seen.items()]
    return (
        "<h2>Where to look</h2><p>Each mark is a simulated scan: dark is accurate, and a red diamond was refused. The "
        "first map shows where the camera stood, in degrees from anterior; the second, where on the liver it aimed. "
        "The maps also show the scans that set the size of the bounds, which the figures above leave out.</p>"
        '<div class="pair">'
        + _figure("directions", directions, {"polar": polar, "margin": {"l": 90, "r": 110, "t": 30}, **colours})
        + _figure("aims", [liver, *aims], {"scene": _scene(anatomy), **colours})
        + "</div>"
        + html_table(["Camera", "Scans", "Accepted", _FIGURES[0]], rows)
    )


def _training(bundle: Bundle) -> str:
    curves = bundle.validation["training"]

    def line(name: str, values: str) -> _Trace:
        return {"type": "scatter", "name": name, "x": list(curves["step"]), "y": list(curves[values])}

    def axes(title: str) -> dict[str, Any]:
        return {"xaxis": {"title": {"text": "step"}}, "yaxis": {"title": {"text": title}, "rangemode": "tozero"}}

    errors = [line("training", "position_error_mm"), line("validation", "validation_position_error_mm")]
    return (
        '<h2>Training</h2><div class="pair">'
        + _figure("occupancy", [line("training", "occupancy_loss")], axes("occupancy loss"))
        + _figure("position", errors, axes("error of the pre-operative position, mm"))
        + "</div>"
    )


def _page_axes(anterior: np.ndarray) -> np.ndarray:
    """Right, up and towards the reader, seen from the front with the head up."""
    up = np.array([0.0, 0.0, 1.0]) if abs(anterior[2]) < 0.9 else frame_along(anterior)[:, 0]
    right = unit(np.cross(up, anterior))
    return np.array([right, np.cross(anterior, right), anterior])


def _scene(anatomy: Anatomy) -> dict[str, Any]:
    _, up, front = _page_axes(anatomy.anterior)
    titles = {"xaxis": "x: left, mm", "yaxis": "y: posterior, mm", "zaxis": "z: superior, mm"}
    camera = {"eye": dict(zip("xyz", 2 * front, strict=True)), "up": dict(zip("xyz", up, strict=True))}
    axes = {axis: {"title": {"text": title}} for axis, title in titles.items()}
    return {"aspectmode": "data", "dragmode": "orbit", "camera": camera, **axes}


def _xyz(points: np.ndarray) -> dict[str, Any]:
    return dict(zip("xyz", points.astype(float).round(1).T.tolist(), strict=True))


def _mesh(surface: Surface, name: str, colour: str, opacity: float = 1) -> _Trace:
    surface = simplify(surface, 20_000)
    style = {"color": colour, "opacity": opacity, "showlegend": True, "hoverinfo": "skip"}
    corners = dict(zip("ijk", surface.faces.T.tolist(), strict=True))
    return {"type": "mesh3d", "name": escape(name, quote=False), **style, **_xyz(surface.vertices), **corners}


def _figure(name: str, traces: list[_Trace], layout: dict[str, Any]) -> str:
    from plotly.io import to_html

    common = {"height": 420, "margin": {"l": 60, "r": 10, "t": 10, "b": 50}, "legend": {"orientation": "h", "y": -0.15}}
    figure = {"data": traces, "layout": common | layout}
    # Without the tool bar, which has a button that sends the figure to its maker's servers.
    config = {"displayModeBar": False, "responsive": True}
    return to_html(figure, config, include_plotlyjs=False, full_html=False, div_id=name, validate=False)


def _list(title: str, items: list[str]) -> str:
    return f"<h3>{title}</h3><ul>{''.join(f'<li>{escape(item)}</li>' for item in items)}</ul>" if items else ""
