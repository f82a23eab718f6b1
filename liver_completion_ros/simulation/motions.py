"""How a liver changes its shape over some seconds. Each motion starts after a moment of rest."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from liver_completion_ros.errors import InputError
from liver_completion_ros.geometry.transforms import Move, apply, fit_rigid, unit
from liver_completion_ros.simulation.body import Body
from liver_completion_ros.simulation.deformations import LEAST_VOLUME_RATIO
from liver_completion_ros.simulation.loads import lifted_lobe
from liver_completion_ros.simulation.scenes import BREATH_S
from liver_completion_ros.simulation.solver import solve

REST_S = 1.0
_KEYFRAMES, _MOST_TRIES = 3, 50


class Motion(NamedTuple):
    shape: Callable[[float], Move]  # at each time
    seconds: float
    grip: np.ndarray | None = None  # the pre-operative point at which a tool holds or presses the liver


def ramp(time_s: float, start_s: float, seconds: float) -> float:
    """From zero to one, with a gentle start and end."""
    return float(np.sin(np.pi / 2 * np.clip((time_s - start_s) / seconds, 0, 1)) ** 2)


def breathing(first: Move, second: Move) -> Motion:
    """With each breath, half of the way to the second shape and back."""
    return Motion(lambda t: _along([first, second], np.sin(np.pi * t / BREATH_S) ** 2 / 2), REST_S + BREATH_S)


def morph(first: Move, second: Move, seconds: float = 3.0) -> Motion:
    return _played([first, second], seconds)


def pull(body: Body, first: Move, rng: np.random.Generator, reach_mm: float, seconds: float) -> Motion:
    """A tool takes an outlying part of the liver this far, mostly forward. The tissue is solved along the way."""
    vertices = body.surface.vertices
    for _ in range(_MOST_TRIES):
        load, shapes = lifted_lobe(body, rng), [first]
        held, grip = load.springs
        for step in range(1, _KEYFRAMES + 1):
            pulled = replace(grip, displacement=unit(grip.displacement) * reach_mm * step / _KEYFRAMES)
            if (nodes := solve(body.elements, replace(load, springs=[held, pulled]))) is None:
                break
            if (warp := body.warp(nodes)).volume_ratios(body.interior).min() < LEAST_VOLUME_RATIO:
                break
            T = fit_rigid(warp.move(vertices), vertices + body.surface_from_nodes @ nodes)
            shapes.append(_added(first, warp.move, T))
        else:
            middle = (grip.points @ body.elements.nodes).mean(axis=0)
            place = vertices[np.linalg.norm(vertices - middle, axis=1).argmin()]
            return _played(shapes, seconds, place)
    raise InputError(f"no part of this liver can be pulled by {reach_mm:g} mm")


def backwards(motion: Motion) -> Motion:
    return motion._replace(shape=lambda t: motion.shape(motion.seconds - t))


def press(body: Body, first: Move, rng: np.random.Generator, over: np.ndarray | None = None) -> Motion:
    """A Gaussian dent in the front, finer than the elements can make: `over` a point, or where the liver is thick."""
    vertices, normals, depth_mm, seconds = body.surface.vertices, body.surface.vertex_normals, 25.0, 1.5
    thickness = -body.field(vertices - 1.4 * depth_mm * normals) * (normals @ body.anterior > 0.7)
    at = rng.choice(np.argsort(-thickness)[: len(vertices) // 20])
    if over is not None:
        at = np.where(normals @ body.anterior > 0.5, np.linalg.norm(vertices - over, axis=1), np.inf).argmin()
    width_mm = rng.uniform(14, 24)

    def pressed(points: np.ndarray) -> np.ndarray:
        offsets = points - vertices[at]
        deep = offsets @ normals[at]
        squared = ((offsets**2).sum(axis=1) - deep**2) / width_mm**2 + (deep / (1.3 * depth_mm)) ** 2
        return first(points - depth_mm * np.outer(np.exp(-squared / 2), normals[at]))

    return _played([first, pressed], seconds, vertices[at])


def _played(shapes: list[Move], seconds: float, grip: np.ndarray | None = None) -> Motion:
    return Motion(lambda t: _along(shapes, ramp(t, REST_S, seconds)), seconds + 2 * REST_S, grip)


def _along(shapes: list[Move], share: float) -> Move:
    """This share of the way through a series of shapes."""
    before = min(int(place := share * (len(shapes) - 1)), len(shapes) - 2)
    return lambda points: (before + 1 - place) * shapes[before](points) + (place - before) * shapes[before + 1](points)


def _added(first: Move, second: Move, T: np.ndarray) -> Move:
    return lambda points: first(points) + apply(T, second(points)) - points
