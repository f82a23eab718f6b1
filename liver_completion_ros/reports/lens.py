"""From where a picture looks, and how much it takes in."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from liver_completion_ros.geometry.cropping import thin
from liver_completion_ros.geometry.transforms import frame_along, own_frame, unit

_NEAREST_MM = 1.0
_USUAL_SLOPE, _WIDEST_SLOPE = 0.64, 2.0  # tangents of half the field of view: 65 and 127 degrees


@dataclass(frozen=True, eq=False)
class Lens:
    """A pinhole camera that looks through the middle of its picture."""

    eye: np.ndarray
    rotation: np.ndarray  # its columns point to the picture's right, down it, and into it
    slope: float  # the tangent of half the angle across the picture
    size: tuple[int, int]  # width and height

    @property
    def focal(self) -> float:
        return self.size[0] / 2 / self.slope

    def project(self, points: np.ndarray) -> np.ndarray:
        """Column, row and 1 / depth. That is zero for a point behind the eye, which lands far out on its side."""
        local = (points - self.eye) @ self.rotation
        nearness = 1 / np.maximum(local[:, 2:], _NEAREST_MM)
        pixels = self.focal * nearness * local[:, :2] + (np.array(self.size) - 1) / 2
        return np.hstack([pixels, nearness * (local[:, 2:] > _NEAREST_MM)])

    def scaled(self, factor: float) -> Lens:
        """The same view in fewer pixels. Sixteen steps across keep a picture of 4:3 exactly so."""
        steps = np.ceil(16 * factor)
        return replace(self, size=(int(self.size[0] * steps / 16), int(self.size[1] * steps / 16)))

    def slope_for(self, points: np.ndarray) -> float:
        """What would take in all the points but a stray few."""
        local = (thin(points, 4000) - self.eye) @ self.rotation
        slopes = np.abs(local[:, :2] * [1, self.size[0] / self.size[1]]).max(axis=1) / np.maximum(local[:, 2], 1e-3)
        return float(np.clip(np.quantile(slopes, 0.995), 0.01, _WIDEST_SLOPE)) if len(points) else 0.01


def camera_lens(
    eye: np.ndarray, rotation: np.ndarray, points: np.ndarray, model: np.ndarray, size: tuple[int, int]
) -> Lens:
    """The camera's own view. Around a cropped cloud it leaves room for the model, as far as a usual lens would."""
    lens = Lens(eye, rotation, _USUAL_SLOPE, size)
    return replace(lens, slope=max(lens.slope_for(points), min(1.1 * lens.slope_for(model), _USUAL_SLOPE)))


def framing(points: np.ndarray, rotation: np.ndarray, size: tuple[int, int]) -> Lens:
    """A view of all the points from well away."""
    low, high = np.quantile(thin(points, 4000) @ rotation, [0.002, 0.998], axis=0)
    eye = rotation @ ((low + high) / 2 - [0, 0, 3 * np.linalg.norm(high - low) + 50])
    lens = Lens(eye, rotation, _USUAL_SLOPE, size)
    return replace(lens, slope=1.15 * lens.slope_for(points))


def looking_along(forward: np.ndarray, up: np.ndarray) -> np.ndarray:
    right = np.cross(unit(forward), up)
    if np.linalg.norm(right) < 0.1:
        return frame_along(forward if forward.any() else up)
    return np.column_stack([unit(right), np.cross(unit(forward), unit(right)), unit(forward)])


def into_surface(points: np.ndarray, inside: np.ndarray | None) -> np.ndarray:
    """The direction that meets a scan squarely from outside. With no place `inside`, its bulge is taken as outward."""
    points = thin(points, 4000)
    T = own_frame(points)
    normal, centred = T[:3, 2], points - T[:3, 3]
    # The rim of a bulge lies further in than its middle.
    inward = (centred**2).sum(axis=1) @ centred if inside is None else inside - T[:3, 3]
    return normal if normal @ inward >= 0 else -normal
