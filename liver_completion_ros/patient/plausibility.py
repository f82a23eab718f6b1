"""Signs that a file is in another unit or frame than it seems. `inspect` names them, and `prepare` refuses."""

from collections.abc import Callable

import numpy as np

from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.patient.anatomy import RAS_TO_LPS, Landmarks

VOLUME_RANGE_ML = (300.0, 6000.0)
LENGTH_RANGE_MM = (100.0, 450.0)
FAR_OUTSIDE_MM = 25.0

SignedDistance = Callable[[np.ndarray], np.ndarray]  # to the liver, in mm, negative inside


def size_warnings(liver: Surface) -> list[str]:
    volume, length = liver.volume_ml, np.ptp(liver.vertices, axis=0).max()
    if VOLUME_RANGE_ML[0] <= volume <= VOLUME_RANGE_ML[1] and LENGTH_RANGE_MM[0] <= length <= LENGTH_RANGE_MM[1]:
        return []
    return [
        f"its size, {volume:,.0f} mL and {length:,.1f} mm across, is not that of a whole liver "
        f"({VOLUME_RANGE_ML[0]:,.0f} to {VOLUME_RANGE_ML[1]:,.0f} mL, {LENGTH_RANGE_MM[0]:.0f} to "
        f"{LENGTH_RANGE_MM[1]:.0f} mm); check its unit, its label and that it is complete"
    ]


def structure_warnings(name: str, structure: Surface, distance: SignedDistance) -> list[str]:
    # A vessel may run far beyond the liver, but some of it is near.
    points = structure.sample(1000, np.random.default_rng(0))[0]
    outside, turned = _outside(points, distance)
    if np.quantile(outside, 0.1) > FAR_OUTSIDE_MM or _fits_only_turned(outside, turned):
        return [f"the structure {name!r} lies {np.median(outside):.0f} mm outside the liver; {_advice(turned, 0.1)}"]
    if np.ptp(points, axis=0).max() > 2 * LENGTH_RANGE_MM[1]:
        return [f"the structure {name!r} is {np.ptp(points, axis=0).max():,.0f} mm across; check its unit"]
    return []


def landmark_warnings(landmarks: Landmarks, distance: SignedDistance) -> list[str]:
    if not len(landmarks.points):
        return []
    outside, turned = _outside(landmarks.points, distance)
    if outside.max() <= FAR_OUTSIDE_MM and not _fits_only_turned(outside, turned):
        return []
    name, more = landmarks.names[outside.argmax()], int((outside > FAR_OUTSIDE_MM).sum()) - 1
    who = f"the landmark {name!r} lies {outside.max():.0f} mm outside the liver"
    return [f"{who}{f', and {more} more lie far outside' if more > 0 else ''}; {_advice(turned, 1)}"]


def _outside(points: np.ndarray, distance: SignedDistance) -> tuple[np.ndarray, np.ndarray]:
    """How far outside the points lie as they are, and with RAS and LPS swapped."""
    return np.maximum(distance(points), 0), np.maximum(distance(points * RAS_TO_LPS), 0)


def _fits_only_turned(outside: np.ndarray, turned: np.ndarray) -> bool:
    """The liver lies near the scanner's axis, so the wrong frame may put things only just outside it."""
    return bool(outside.mean() > 5 and turned.mean() < 0.1 * outside.mean())


def _advice(turned: np.ndarray, quantile: float) -> str:
    if np.quantile(turned, quantile) < FAR_OUTSIDE_MM:
        return "it would fit with x and y negated, so one file is probably RAS and the other LPS"
    return "check that it is from the same CT, and in LPS millimetres (not RAS)"
