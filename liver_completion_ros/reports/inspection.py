"""What `inspect` says about a model or a bundle, and its picture."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np

from liver_completion_ros.files import written_whole
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.io.models import Inspection
from liver_completion_ros.patient.anatomy import Anatomy
from liver_completion_ros.patient.bundle import Bundle
from liver_completion_ros.reports.layers import plot_solids, rgb, structure_colour

_LIVER, _ANTERIOR, _FIXED = "#c9a99a", "#2fae82", "#3b6fd4"
_SIDES = {"L": (1, 0, 0), "R": (-1, 0, 0), "P": (0, 1, 0), "A": (0, -1, 0), "S": (0, 0, 1), "I": (0, 0, -1)}
_VIEWS = {"front": "LS", "back": "RS", "right": "AS", "feet": "LA"}  # the sides to the picture's right and top


def inspection_of(bundle: Bundle) -> Inspection:
    """What `prepare` found and was told to accept, and whether the bundle failed its validation."""
    overridden = list(bundle.settings.get("doubts", []))
    if not bundle.validation.get("passed"):
        overridden.append(f"the bundle failed its validation: {bundle.validation.get('reason')}")
    return Inspection(bundle.anatomy, bundle.settings.get("repairs", []), overridden, bundle.settings.get("pieces", 1))


def summarise(inspection: Inspection) -> dict[str, Any]:
    """Ready for JSON; in LPS millimetres."""
    anatomy = inspection.anatomy
    return {
        **_measures(anatomy.liver),
        "axes": "LPS",
        "anterior": anatomy.anterior.tolist(),
        "pieces": inspection.pieces,
        "structures": {name: _measures(surface) for name, surface in anatomy.structures.items()},
        "landmarks": [
            {"name": name, "position_mm": point}
            for name, point in zip(anatomy.landmarks.names, anatomy.landmarks.points.tolist(), strict=True)
        ],
        "repairs": inspection.repairs,
        "warnings": inspection.warnings,
    }


def _measures(surface: Surface) -> dict[str, Any]:
    return {
        "volume_ml": surface.volume_ml,
        "centroid_mm": (surface.centroid if surface.volume_ml else surface.vertices.mean(axis=0)).tolist(),
        "extent_mm": np.ptp(surface.vertices, axis=0).tolist(),
        "triangles": len(surface.faces),
    }


def draw_anatomy(anatomy: Anatomy, path: Path) -> None:
    """A PNG from four sides, with the anterior side, the fixed region, the structures and the landmarks marked."""
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    from liver_completion_ros.simulation.loads import fixable_region

    liver = anatomy.liver
    colours = np.tile(rgb(_LIVER), (len(liver.vertices), 1))
    colours[liver.vertex_normals @ anatomy.anterior > 0.5] = rgb(_ANTERIOR)
    colours[fixable_region(liver, anatomy.anterior)] = rgb(_FIXED)
    legend = [("anterior: faces the camera", _ANTERIOR), ("fixed region: where simulations hold it", _FIXED)]
    legend += [(f"{name} (seen through the liver)", structure_colour(k)) for k, name in enumerate(anatomy.structures)]

    figure = Figure(figsize=(10, 9), layout="constrained")
    for axes, (view, sides) in zip(figure.subplots(2, 2).flat, _VIEWS.items(), strict=True):
        _draw_view(axes, sides, anatomy, colours)
        axes.set_title(f"From the {view}")
    handles = [Line2D([], [], color=colour, linewidth=8) for _, colour in legend]
    figure.legend(handles, [_plain(text) for text, _ in legend], loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle(f"{anatomy.liver.volume_ml:,.0f} mL; LPS, mm")
    with warnings.catch_warnings(), written_whole(path) as file:
        warnings.filterwarnings("ignore", "Glyph")  # a name in a script that the font lacks
        figure.savefig(file, format="png", dpi=100)


def _draw_view(axes: Any, sides: str, anatomy: Anatomy, liver_colours: np.ndarray) -> None:
    right, up = (np.array(_SIDES[side]) for side in sides)
    onto_page = np.vstack([np.abs([right, up]), np.cross(right, up)]).T
    structures = [(each, rgb(structure_colour(number))) for number, each in enumerate(anatomy.structures.values())]
    vertices = np.vstack([each.vertices for each in (anatomy.liver, *anatomy.structures.values())]) @ onto_page
    # The structures show through the liver, and hide each other as they lie.
    for surfaces in filter(None, [[(anatomy.liver, liver_colours)], structures]):
        plot_solids(axes, surfaces, onto_page)
    marks = anatomy.landmarks.points @ onto_page[:, :2]
    axes.scatter(*marks.T, s=25, color="white", edgecolors="black", zorder=3)
    for name, mark in list(zip(anatomy.landmarks.names, marks, strict=True))[:20]:
        axes.annotate(_plain(name), mark, xytext=(4, 4), textcoords="offset points", fontsize=8)

    everything = np.vstack([vertices, anatomy.landmarks.points @ onto_page])
    middle = (everything.min(axis=0) + everything.max(axis=0))[:2] / 2
    half = max(np.ptp(everything[:, :2], axis=0) / [1.25, 1]) * np.array([0.75, 0.6])  # with room for the letters
    axes.set(xlim=(middle[0] - half[0], middle[0] + half[0]), ylim=(middle[1] - half[1], middle[1] + half[1]))
    axes.xaxis.set_inverted(right.sum() < 0)
    axes.yaxis.set_inverted(up.sum() < 0)
    names = {direction: side for side, direction in _SIDES.items()}
    for direction, place in ((right, (0.97, 0.5)), (-right, (0.03, 0.5)), (up, (0.5, 0.96)), (-up, (0.5, 0.04))):
        axes.text(*place, names[tuple(direction)], transform=axes.transAxes, ha="center", va="center", weight="bold")


def _plain(text: str) -> str:
    """matplotlib reads what is between dollar signs as mathematics."""
    return text[:70].replace("$", r"\$")
