"""Marker and MarkerArray messages for RViz."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, cycle

import numpy as np

from liver_completion_ros.geometry.simplification import simplify
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.transforms import Move, rigid
from liver_completion_ros.messages.cdr import MM_PER_M, NS_PER_S, Header, Writer
from liver_completion_ros.messages.poses import write_pose
from liver_completion_ros.patient.anatomy import Anatomy

_TEXT, TRIANGLE_LIST = 9, 11
ADD, _DELETE, DELETE_ALL = 0, 2, 3
_TEXT_HEIGHT_M = 0.012

# A triangle is 72 bytes on the wire, and Fast DDS by default has 512 kB of shared memory for all that a node sends.
MAX_TRIANGLES = 4000

Colour = tuple[float, float, float, float]
_COMPLETION: Colour = (0.3, 0.7, 1.0, 0.4)
_LIVER: Colour = (0.75, 0.35, 0.3, 0.35)
_STRUCTURES: tuple[Colour, ...] = ((1, 0.85, 0.1, 1), (0.2, 0.4, 1, 1), (0.2, 0.8, 0.5, 1), (0.8, 0.4, 0.9, 1))


@dataclass(frozen=True, eq=False)
class Marker:
    """What a marker shows. Its header and lifetime are given each time that it is sent."""

    namespace: str
    colour: Colour = (1, 1, 1, 1)
    corners_mm: np.ndarray = field(default_factory=lambda: np.empty((0, 3)))  # three for each triangle
    text: str = ""
    position_mm: np.ndarray = field(default_factory=lambda: np.zeros(3))
    action: int = ADD


NO_COMPLETION = Marker("completion", action=_DELETE)
NO_ANATOMY = (Marker("", action=DELETE_ALL),)


def completion_marker(mesh: Surface) -> Marker:
    return _surface_marker("completion", simplify(mesh, MAX_TRIANGLES), _COMPLETION)


def coarse_anatomy(anatomy: Anatomy) -> dict[str, Surface]:
    structures = {f"structures/{name}": surface for name, surface in anatomy.structures.items()}
    return {name: simplify(surface, MAX_TRIANGLES) for name, surface in {"liver": anatomy.liver, **structures}.items()}


def anatomy_markers(surfaces: dict[str, Surface], move: Move) -> list[Marker]:
    """Of a `coarse_anatomy`, deformed by `move`."""
    return [
        _surface_marker(name, surface.moved(move), colour)
        for (name, surface), colour in zip(surfaces.items(), chain([_LIVER], cycle(_STRUCTURES)), strict=False)
    ]


def marker_bytes(header: Header, marker: Marker, lifetime_s: float = 0.0) -> bytes:
    """A serialized Marker. It follows its frame as tf moves it."""
    writer = Writer()
    _write_marker(writer, header, marker, lifetime_s)
    return bytes(writer)


def marker_array_bytes(header: Header, markers: Sequence[Marker], lifetime_s: float = 0.0) -> bytes:
    writer = Writer()
    writer.numbers("I", len(markers))
    for marker in markers:
        _write_marker(writer, header, marker, lifetime_s)
    return bytes(writer)


def _surface_marker(namespace: str, surface: Surface, colour: Colour) -> Marker:
    return Marker(namespace, colour, surface.vertices[surface.faces.ravel()])


def _write_marker(writer: Writer, header: Header, marker: Marker, lifetime_s: float) -> None:
    writer.header(header)
    writer.string(marker.namespace)
    writer.numbers("i", 0, _TEXT if marker.text else TRIANGLE_LIST, marker.action)  # id, type, action
    write_pose(writer, rigid(np.eye(3), marker.position_mm))
    writer.numbers("d", *[_TEXT_HEIGHT_M if marker.text else 1.0] * 3)  # scale
    writer.numbers("f", *marker.colour)
    writer.time(round(lifetime_s * NS_PER_S))
    writer.numbers("?", True)  # frame_locked
    writer.sequence(marker.corners_mm.astype(np.float64) / MM_PER_M)
    writer.numbers("I", 0)  # colors
    writer.string("")  # texture_resource
    writer.header(Header(0, ""))  # texture.header
    writer.string("")  # texture.format
    writer.numbers("I", 0, 0)  # texture.data, uv_coordinates
    writer.string(marker.text)
    writer.string("")  # mesh_resource
    writer.string("")  # mesh_file.filename
    writer.numbers("I", 0)  # mesh_file.data
    writer.numbers("?", False)  # mesh_use_embedded_materials
