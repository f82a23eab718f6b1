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
from liver_completion_ros.reports.layers import structure_colour
from liver_completion_ros.reports.pages import Trace, axis, figure, numbers, render
from liver_completion_ros.reports.tables import cell

_STRAIGHT_ON_DEGREES = 25
_AXIS_MM, _MOST_LABELS = 50, 10
_AXES = {"L": (1, 0, 0), "A": (0, -1, 0), "S": (0, 0, 1)}
_NO_MARGIN = {"l": 0, "r": 0, "t": 0, "b": 0}


def write_patient_report(bundle: Bundle, path: Path | str) -> None:
    targets = [
        [target["name"], cell(target["tre_mm"]), cell(target["bound_mm"]), cell(target["coverage"], ".0%")]
        for target in bundle.validation["targets"]
    ]
    figures = {"anatomy": _anatomy(bundle.anatomy), "views": _views(bundle), "training": _training(bundle)}
    page = render("patient.html", bundle=bundle, targets=targets, axis_mm=_AXIS_MM, **figures)
    with written_whole(Path(path)) as file:
        file.write(page.encode())


def _anatomy(anatomy: Anatomy) -> dict[str, Any]:
    traces = [_mesh(anatomy.liver, "liver", "#c08570", opacity=0.35)]
    for number, (name, structure) in enumerate(anatomy.structures.items()):
        traces.append(_mesh(structure, name, structure_colour(number)))
    names, places = [escape(name, quote=False) for name in anatomy.landmarks.names], anatomy.landmarks.points
    if names:
        style = {"mode": "markers", "marker": {"size": 2.5, "color": "#1d2329"}, "hoverinfo": "text+x+y+z"}
        traces.append({"type": "scatter3d", "name": "landmarks", "text": names, **style, **_xyz(places)})
    # The higher a landmark lies, the further up its label is moved, so that neighbours' labels part.
    named = np.argsort(-places[:_MOST_LABELS] @ _page_axes(anatomy.anterior)[1])
    flag = {"ax": 0, "arrowhead": 0, "arrowwidth": 1, "bgcolor": "rgba(255, 255, 255, 0.7)", "borderpad": 0}
    labels = [
        _label(escape(anatomy.landmarks.names[number][:24], quote=False), places[number])
        | {"ay": 19 * (rank - len(named) // 2) + (30 if rank >= len(named) // 2 else -10), **flag}
        for rank, number in enumerate(named.tolist())
    ]
    return _in_3d(anatomy, traces, labels)


def _views(bundle: Bundle) -> dict[str, Any] | None:
    views, anatomy = bundle.validation["views"], bundle.anatomy
    if not views:
        return None
    accepted = np.array([view["accepted"] for view in views])
    errors = np.array([view["tre_mm"] for view in views], float)
    shares = np.array([view["visible_share"] for view in views])
    across, up, towards = _page_axes(anatomy.anterior) @ unit(np.array([view["direction"] for view in views])).T
    off_axis = np.degrees(np.arccos(np.clip(towards, -1, 1)))
    labels = np.array([f"{share:.0%} seen; TRE {cell(error)} mm" for share, error in zip(shares, errors, strict=True)])

    def markers(kind: str, size: float, places: dict[str, np.ndarray]) -> list[Trace]:
        good = {"size": size, "color": numbers(errors[accepted], 2), "coloraxis": "coloraxis"}
        bad = {"size": 0.8 * size, "color": "#c81e1e", "symbol": "diamond"}
        return [
            {"type": kind, "mode": "markers", "name": name, "marker": marker, "hoverinfo": "text+name"}
            | {key: np.asarray(values)[chosen].tolist() for key, values in {**places, "text": labels}.items()}
            for name, chosen, marker in (("accepted", accepted, good), ("refused", ~accepted, bad))
        ]

    sides = [side_of(sign * way) for sign in (1, -1) for way in _page_axes(anatomy.anterior)[:2]]
    bearing = np.degrees(np.arctan2(up, across)) % 360
    bar = {"orientation": "h", "y": -0.1, "yanchor": "top", "thickness": 10, "title": {"text": "TRE, mm"}}
    colours = {"colorscale": "Viridis", "colorbar": bar}
    polar = {
        "angularaxis": {"tickvals": [0, 90, 180, 270], "ticktext": sides},
        "radialaxis": {"ticksuffix": "°", "dtick": 30, "angle": 45, "tickangle": 45},
    }
    directions = markers("scatterpolar", 8, {"r": off_axis, "theta": bearing})
    aims = markers("scatter3d", 3.5, _xyz(np.array([view["aim"] for view in views])))
    liver = _mesh(anatomy.liver, "liver", "#d9c3b8", opacity=0.5)

    sector = np.where(off_axis < _STRAIGHT_ON_DEGREES, -1, np.round(bearing / 90) % 4)
    groups = {"from straight in front": sector == -1}
    groups |= {f"from the {side} side": sector == number for number, side in enumerate(sides)}
    for low, high in ((0, 0.1), (0.1, 0.2), (0.2, 0.3), (0.3, 1)):
        groups[f"seeing {low:.0%} to {high:.0%} of the surface"] = (low <= shares) & (shares < high)
    means = {name: errors[group & accepted].mean() for name, group in groups.items() if accepted[group].any()}
    seen = {name: group for name, group in groups.items() if group.any()}
    rows = [[name, group.sum(), f"{accepted[group].mean():.0%}", cell(means.get(name))] for name, group in seen.items()]
    margin = {"l": 55, "r": 55, "t": 25, "b": 25}
    return {
        "directions": figure(directions, polar=polar, margin=margin, coloraxis=colours, showlegend=False),
        "aims": _in_3d(anatomy, [liver, *aims], [], coloraxis=colours | {"showscale": False}),
        "rows": rows,
    }


def _training(bundle: Bundle) -> dict[str, Any]:
    curves = bundle.validation["training"]

    def plot(title: str, **lines: str) -> dict[str, Any]:
        x = np.asarray(curves["step"]).tolist()
        traces = [{"name": name, "x": x, "y": numbers(curves[key], 4)} for name, key in lines.items()]
        return figure(traces, xaxis=axis("step"), yaxis=axis(title, rangemode="tozero"))

    errors = {"training": "position_error_mm", "validation": "validation_position_error_mm"}
    return {
        "occupancy": plot("occupancy loss", training="occupancy_loss"),
        "position": plot("position's error, mm", **errors),
    }


def _page_axes(anterior: np.ndarray) -> np.ndarray:
    """Right, up and towards the reader, seen from the front with the head up."""
    up = np.array([0.0, 0.0, 1.0]) if abs(anterior[2]) < 0.9 else frame_along(anterior)[:, 0]
    right = unit(np.cross(up, anterior))
    return np.array([right, np.cross(anterior, right), anterior])


def _in_3d(anatomy: Anatomy, traces: list[Trace], labels: list[dict[str, Any]], **layout: Any) -> dict[str, Any]:
    """With three short axes in place of plotly's, whose labels pile up on an axis that is seen end on."""
    right, up, front = _page_axes(anatomy.anterior)
    vertices = anatomy.liver.vertices
    corner = np.array([(vertices @ right).max() - _AXIS_MM, (vertices @ up).min() - 15, (vertices @ front).max()])
    origin, ways = corner @ [right, up, front], np.array(list(_AXES.values()))
    arms = np.vstack([[origin, origin + _AXIS_MM * way] for way in ways])
    style = {"mode": "lines", "line": {"color": "#55606b", "width": 4}, "showlegend": False, "hoverinfo": "skip"}
    tips = origin + 1.3 * _AXIS_MM * ways
    letters = [_label(f"<b>{name}</b>", tip) | {"showarrow": False} for name, tip in zip(_AXES, tips, strict=True)]

    everything = np.vstack(
        [vertices, tips, anatomy.landmarks.points, *(s.vertices for s in anatomy.structures.values())]
    )
    low, high = everything.min(axis=0) - 5, everything.max(axis=0) + 5
    # The scene's box has a diagonal of one. However it is turned, all in it stays within the camera's 45 degrees.
    reach = np.linalg.norm(everything - (low + high) / 2, axis=1).max() / np.linalg.norm(high - low)
    eye = reach / np.sin(np.radians(22.5)) * unit(front + 0.1 * up - 0.2 * right)
    scene: dict[str, Any] = {
        **{f"{name}axis": {"visible": False, "range": [low[k], high[k]]} for k, name in enumerate("xyz")},
        "aspectratio": dict(zip("xyz", unit(high - low), strict=True)),
        "camera": {"eye": dict(zip("xyz", eye, strict=True)), "up": dict(zip("xyz", up, strict=True))},
        "dragmode": "orbit",
        "annotations": labels + letters,
    }
    traces = [*traces, {"type": "scatter3d", **style, **_xyz(arms)}]
    legend = {"orientation": "h", "x": 0, "y": 1, "yanchor": "top", "bgcolor": "rgba(0, 0, 0, 0)"}
    return figure(traces, scene=scene, margin=_NO_MARGIN, legend=legend, **layout)


def _label(text: str, place: np.ndarray) -> dict[str, Any]:
    return {"text": text, **_xyz(place)}


def _xyz(points: np.ndarray) -> dict[str, Any]:
    return dict(zip("xyz", points.astype(float).round(1).T.tolist(), strict=True))


def _mesh(surface: Surface, name: str, colour: str, opacity: float = 1) -> Trace:
    surface = simplify(surface, 20_000)
    style = {"color": colour, "opacity": opacity, "showlegend": True, "hoverinfo": "skip"}
    corners = dict(zip("ijk", surface.faces.T.tolist(), strict=True))
    return {"type": "mesh3d", "name": escape(name, quote=False), **style, **_xyz(surface.vertices), **corners}
