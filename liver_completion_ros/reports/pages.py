"""Pages from the templates: single files that need no network, and in which all that is passed in stays text."""

import base64
import io
from functools import cache
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from liver_completion_ros.reports.tables import cell

Trace = dict[str, Any]


def render(template: str, **values: Any) -> str:
    """Text that cannot be encoded, such as a name from a damaged file, is replaced."""
    return _environment().get_template(template).render(values).encode(errors="replace").decode()


def figure(traces: list[Trace], **layout: Any) -> dict[str, Any]:
    """For the templates' `plot`. plotly reads tags in its labels, so a user's text in them must be escaped."""
    common = {
        "margin": {"l": 50, "r": 10, "t": 30, "b": 45},
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
        "showlegend": True,
        "font": {"family": "system-ui, sans-serif", "color": "#1d2329"},
    }
    return {"data": traces, "layout": common | layout}


def axis(title: str, **more: Any) -> dict[str, Any]:
    return {"title": {"text": title}, "automargin": True, **more}


def numbers(values: Any, decimals: int) -> list[float | None]:
    """JSON has no NaN, and plotly leaves a gap at a null."""
    return [each if np.isfinite(each) else None for each in np.asarray(values, float).ravel().round(decimals).tolist()]


def data_url(picture: np.ndarray) -> str:
    file = io.BytesIO()
    Image.fromarray(picture).save(file, "WEBP", quality=85, method=2)
    return "data:image/webp;base64," + base64.b64encode(file.getvalue()).decode()


@cache
def _environment() -> Environment:
    from plotly.offline import get_plotlyjs

    loader = PackageLoader("liver_completion_ros.reports")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters |= {"cell": cell, "data_url": data_url}
    environment.globals["plotly_js"] = get_plotlyjs
    return environment
