"""What Slicer shows, as OpenIGTLink messages: in mm, with x and y negated, as Slicer reads our LPS files.

Slicer keeps whatever it was last sent, and no message deletes anything. So each thing has a form that shows nothing.
Headers are of version 1, which every release of the protocol's library reads.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

import numpy as np
import pyigtl

from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.transforms import apply, rigid
from liver_completion_ros.messages.cdr import NS_PER_S
from liver_completion_ros.patient.anatomy import RAS_TO_LPS, Anatomy

Packets = dict[tuple[str, str], bytes]  # by type and name, which is how a client tells its devices apart

_DEVICE_NAME_BYTES = 20
_POINT_NAME_BYTES = 63  # The field has 64, but the C++ library drops a name that fills it.
_STATUS_BYTES = 1000
_FLIP = np.diag([*RAS_TO_LPS, 1.0])
_LIVE, _FROZEN, _HIDDEN = [80, 255, 80, 255], [255, 200, 50, 255], [128, 128, 128, 0]

# Shrinks whatever hangs under the transform to a speck, 10 m away. It is not rigid, so it cannot pass for a pose.
# Slicer has to invert it, which rules out zeros; a far greater distance would spoil the 3D view's clipping range.
_AWAY_MM = np.array([0.0, 0.0, -10_000.0])
_NO_POSE = rigid(np.eye(3) / 1000, _AWAY_MM)


class Target(NamedTuple):
    name: str
    position_mm: np.ndarray  # in the scan's frame
    bound_mm: float


@dataclass(frozen=True, eq=False)
class View:
    """All that is to be on the screen. With only a status, that is nothing."""

    status: str
    stamp_ns: int = 0
    T_scan_preop: np.ndarray | None = None
    targets: Sequence[Target] = ()
    surfaces: Mapping[str, Surface] = field(default_factory=dict)  # deformed, in the liver's frame; by marker namespace
    frozen: bool = False


class Encoder:
    def __init__(self, anatomy: Anatomy, liver_frame: str) -> None:
        namespaces = ["liver", *(f"structures/{name}" for name in anatomy.structures)]
        self._models = dict(zip(namespaces, fit_names(["liver", *anatomy.structures], _DEVICE_NAME_BYTES), strict=True))
        (self._transform,) = fit_names([liver_frame], _DEVICE_NAME_BYTES)
        self._middle = anatomy.liver.vertices.mean(axis=0)

    def pose(self, view: View) -> Packets:
        """The small messages, which can keep up with the camera."""
        matrix = _NO_POSE if view.T_scan_preop is None else _FLIP @ view.T_scan_preop @ _FLIP
        return _packed(view, pyigtl.TransformMessage(matrix, device_name=self._transform), self._points(view))

    def everything(self, view: View) -> Packets:
        models = [_model(view, namespace, name) for namespace, name in self._models.items()]
        text = view.status.encode("ascii", "backslashreplace")[:_STATUS_BYTES].decode()  # pyigtl raises on all else.
        return self.pose(view) | _packed(view, *models, pyigtl.StringMessage(text, device_name="status"))

    def _points(self, view: View) -> pyigtl.PointMessage:
        targets, colour = view.targets, _FROZEN if view.frozen else _LIVE
        if view.frozen and view.T_scan_preop is not None:
            # Slicer's views do not show the status, so the labels have to say it.
            targets = [each._replace(name=f"FROZEN {each.name}") for each in targets]
            targets = targets or [Target("FROZEN", apply(view.T_scan_preop, self._middle), 0.0)]
        if not targets:
            # The C++ library takes a message without points for a broken one, and the old points would stay.
            targets, colour = [Target("none", _AWAY_MM, 0.0)], _HIDDEN
        names, positions, bounds = zip(*targets, strict=True)
        return pyigtl.PointMessage(
            np.array(positions) * RAS_TO_LPS,
            fit_names(names, _POINT_NAME_BYTES),
            colour,
            diameters=[2 * bound for bound in bounds],  # as the protocol has it; the C++ library says radius
            device_name="targets",
        )


def fit_names(names: Sequence[str], most_bytes: int) -> list[str]:
    """Distinct, printable names of at most that many bytes of UTF-8. One that fits already is kept."""
    cleaned = ["".join(each if each.isprintable() else " " for each in name).strip() or "unnamed" for name in names]
    fitted: dict[int, str] = {}
    for index in sorted(range(len(names)), key=lambda each: len(cleaned[each].encode()) > most_bytes):
        endings = (f" #{number}" if number > 1 else "" for number in count(1))
        candidates = (_shortened(cleaned[index], most_bytes - len(ending)) + ending for ending in endings)
        fitted[index] = next(name for name in candidates if name not in fitted.values())
    return [fitted[index] for index in range(len(names))]


def _shortened(name: str, most_bytes: int) -> str:
    """The middle goes, and a mark says so. Cut at its end, "metastasis segment VIII" would name segment V."""
    data, half = name.encode(), (most_bytes - 1) // 2
    return name if len(data) <= most_bytes else (data[:half] + b"~" + data[-half:]).decode(errors="ignore")


def _model(view: View, namespace: str, name: str) -> pyigtl.PolyDataMessage:
    """Already in the scan's frame, for the protocol cannot put a model under a transform."""
    if view.T_scan_preop is None or namespace not in view.surfaces:
        return pyigtl.PolyDataMessage(device_name=name)
    surface = view.surfaces[namespace]
    cells = np.insert(surface.faces, 0, 3, axis=1).ravel().tolist()  # pyigtl walks through it in Python
    points = apply(_FLIP @ view.T_scan_preop, surface.vertices)
    return pyigtl.PolyDataMessage(points=points, polygons=cells, device_name=name)


def _packed(view: View, *messages: pyigtl.MessageBase) -> Packets:
    for message in messages:
        message.timestamp = max(0, view.stamp_ns) / NS_PER_S  # The header's seconds have no sign.
    return {(message.message_type, message.device_name): message.pack() for message in messages}
