"""Simulated points from a stylus and from tracked ultrasound, beside a camera's view or in place of one."""

from dataclasses import replace

import numpy as np

from liver_completion_ros.errors import InputError
from liver_completion_ros.evaluation.trials import Trial, Truth
from liver_completion_ros.geometry.clouds import spread_evenly
from liver_completion_ros.geometry.distance_field import DistanceField
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.transforms import Move, frame_along, random_rotations, unit
from liver_completion_ros.patient.anatomy import Anatomy, Landmarks
from liver_completion_ros.patient.probe import LIVER, Probe, ProbeAccuracy, named_probe
from liver_completion_ros.simulation.views import direction_near

PROBE_ROWS = {
    "inner-landmarks": "a 300-point view, and three inner landmarks to 1.5 mm, one of them wrong in every fourth case",
    "stylus": "no camera: five strokes to 1 mm, and four landmarks on the surface touched to 3 mm",
    "ultrasound": "the whole front, and the structures' outlines in three planes of ultrasound, to 1.5 mm",
}
_STROKE_MM, _PLANE_MM, _SPACING_MM = 110.0, (45.0, 110.0), 3.0


def inner_landmarks(
    trial: Trial, anatomy: Anatomy, inside: np.ndarray, move: Move, is_one_wrong: bool, rng: np.random.Generator
) -> Trial:
    """They are drawn from `inside`, and are no targets."""
    marks = rng.choice(inside, 3, replace=False)
    measured = move(marks) + rng.normal(0, 1.5, (3, 3))
    measured[0] += is_one_wrong * rng.uniform(15, 50) * unit(rng.normal(size=3))
    return replace(trial, probe=_probe(anatomy, marks, measured, 1.5))


def stylus(truth: Truth, anatomy: Anatomy, liver: Surface, move: Move, rng: np.random.Generator) -> Trial:
    front = liver.sample(20_000, rng, liver.area_vectors @ anatomy.anterior > 0.3 * liver.face_areas)[0]
    marks, strokes = front[spread_evenly(front, 5)[1:]], []
    for middle in front[spread_evenly(front, 12)[-5:]]:
        across, along, _ = ((front - middle) @ frame_along(anatomy.anterior) @ _turn(rng)).T
        on = np.flatnonzero((np.abs(across) < 1.5) & (np.linalg.norm(front - middle, axis=1) < _STROKE_MM / 2))
        strokes.append(front[on[np.unique(along[on] // _SPACING_MM, return_index=True)[1]]])
    points = move(np.vstack(strokes))
    on_liver = {LIVER: points + rng.normal(0, 1.0, points.shape)}
    return Trial(
        np.empty((0, 3)),
        None,
        0.0,
        truth,
        probe=_probe(anatomy, marks, move(marks) + rng.normal(0, 3.0, (4, 3)), 3.0, on_liver),
    )


def structure_points(anatomy: Anatomy, field: DistanceField, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """What ultrasound can find of each structure: its surface, inside the liver."""
    inside = {name: surface.sample(20_000, rng)[0] for name, surface in anatomy.structures.items()}
    inside = {name: points[field(points) < 0] for name, points in inside.items()}
    if not sum(map(len, inside.values())):
        raise InputError("row 'ultrasound': the bundle has no structure inside its liver, such as a vessel")
    return inside


def ultrasound(trial: Trial, anatomy: Anatomy, field: DistanceField, move: Move, rng: np.random.Generator) -> Trial:
    """Each plane looks in from the front at a point of a structure. Its points share a millimetre of their error."""
    inside = structure_points(anatomy, field, rng)
    found = {name: [np.empty((0, 3))] for name in inside}
    for aim in rng.choice(np.vstack(list(inside.values())), 3):
        axes, shared = frame_along(direction_near(anatomy.anterior, rng, 25)) @ _turn(rng), rng.normal(0, 1.0, 3)
        for name, points in inside.items():
            local = (points - aim) @ axes
            on = np.flatnonzero((np.abs(local) < [0.75, _PLANE_MM[0], _PLANE_MM[1] / 2]).all(axis=1))
            on = on[np.unique(local[on, 1:] // _SPACING_MM, axis=0, return_index=True)[1]]
            found[name].append(move(points[on]) + shared + rng.normal(0, 1.1, (len(on), 3)))
    none = np.empty((0, 3))
    return replace(
        trial, probe=_probe(anatomy, none, none, 1.5, {name: np.vstack(each) for name, each in found.items()})
    )


def _probe(
    anatomy: Anatomy, marks: np.ndarray, measured: np.ndarray, noise_mm: float, on: dict[str, np.ndarray] | None = None
) -> Probe:
    landmarks, on = Landmarks(tuple(f"mark {number}" for number in range(len(marks))), marks), on or {}
    names = [*landmarks.names, *(name for name, points in on.items() for _ in points)]
    return named_probe(
        names, np.vstack([measured, *on.values()]), anatomy, landmarks, ProbeAccuracy(landmark_mm=noise_mm)
    )


def _turn(rng: np.random.Generator) -> np.ndarray:
    return random_rotations("Z", 1, rng)[0]
