"""Simulated recordings whose truth is known: a still camera over a liver that deforms, and a laparoscope that moves."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from liver_completion_ros.geometry.raycasting import Scene
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.transforms import Move, apply, frame_along, invert, rigid, unit
from liver_completion_ros.patient.anatomy import Anatomy
from liver_completion_ros.simulation import motions
from liver_completion_ros.simulation.body import Body
from liver_completion_ros.simulation.cameras import CAMERAS, LAPAROSCOPE
from liver_completion_ros.simulation.motions import REST_S, Motion, ramp
from liver_completion_ros.simulation.scenes import BREATH_MM, BREATH_S, Shot, SyntheticScene, shaft
from liver_completion_ros.simulation.views import Case, direction_near

RATE_HZ = 15
SWEEP_S, SWEEP_RANGE_MM = 6.0, 75.0
MOTIONS = {
    "breathing": "breathing that deforms the liver",
    "morph": "the liver goes from one shape to another in three seconds",
    "lift": "a tool lifts a lobe by 40 mm in two seconds",
    "dent": "a tool presses a dent of 25 mm; the targets are those near it",
    "pull": "a tool pulls a lobe out by 70 mm in one second",
    "release": "a tool that holds a lobe 70 mm out returns it in one second",
}
PATHS = {
    "sweep": "a laparoscope crosses the front and returns in six seconds, with tf; its last second",
    "sweep-hand-held": "the same with no tf",
    "close-up": "a laparoscope comes down to 5% of the surface, wanders, goes blind for 0.7 s and backs off, with tf",
    "close-up-hand-held": "the same with no tf",
}


class Moment(NamedTuple):
    """One frame of a stream."""

    time_s: float
    stamp_ns: int
    xyz_m: np.ndarray  # in the camera's frame
    T_fixed_camera: np.ndarray | None  # as tf gives it, errors included
    move: Move | None  # into the fixed frame, or else the camera's; None if no pose is right
    is_scored: bool = True

    @classmethod
    def of(
        cls, time_s: float, shot: Shot, move: Move | None, T_fixed_camera: np.ndarray | None, is_scored: bool
    ) -> "Moment":
        T = shot.T_camera_preop if T_fixed_camera is None else T_fixed_camera @ shot.T_camera_preop
        true = Case(np.empty((0, 3)), move=move).transformed(T).move
        return cls(time_s, round(1e9 * (1 + time_s)), shot.xyz_m, T_fixed_camera, true, is_scored)


def motion_of(kind: str, body: Body, first: Move, second: Move, rng: np.random.Generator) -> Motion:
    """One of `MOTIONS`, from the first shape."""
    makers: dict[str, Callable[[], Motion]] = {
        "breathing": lambda: motions.breathing(first, second),
        "morph": lambda: motions.morph(first, second),
        "lift": lambda: motions.pull(body, first, rng, 40.0, 2.0),
        "dent": lambda: motions.press(body, first, rng),
        "pull": lambda: motions.pull(body, first, rng, 70.0, 1.0),
        "release": lambda: motions.backwards(motions.pull(body, lambda points: points, rng, 70.0, 1.0)),
    }
    return makers[kind]()


def whole_view(liver: Surface, anterior: np.ndarray, motion: Motion, rng: np.random.Generator) -> Iterator[Moment]:
    """A still structured-light or stereo camera sees the whole front, and the tool. Scored once the motion starts."""
    turn = frame_along(direction_near(np.array([0.0, 0.0, 1.0]), rng, 20))
    first = Anatomy(liver.moved(motion.shape(0)), anterior=anterior)
    camera, has_organs, seed = str(rng.choice(CAMERAS[:2])), rng.random() < 0.5, int(rng.integers(2**32))
    scene = SyntheticScene(
        first, 200, 150, rng.uniform(280, 380), organs=has_organs, seed=seed, camera=camera, turn=turn
    )
    held = frame_along(anterior) @ unit(np.array([*unit(rng.normal(size=2)), 1.2]))
    for time_s in _times(motion.seconds):
        move = motion.shape(time_s)
        tool = None if motion.grip is None else shaft(move(motion.grip[None])[0], held)
        shot = scene.frame(time_s, BREATH_MM, surface=liver.moved(move), tool=tool)
        yield Moment.of(time_s, shot, move, None, time_s >= REST_S)


class Laparoscope:
    """A 70 degree view of a liver that breathes, from an arm whose calibration is off by 1.5 mm and half a degree."""

    def __init__(
        self,
        liver: Surface,
        anterior: np.ndarray,
        rng: np.random.Generator,
        has_tf: bool,
        size: tuple[int, int] = (160, 90),
    ) -> None:
        anatomy, seed = Anatomy(liver, anterior=anterior), int(rng.integers(2**32))
        self._scene = SyntheticScene(
            anatomy, *size, organs=rng.random() < 0.5, seed=seed, camera=LAPAROSCOPE, field_of_view_deg=70.0
        )
        error = Rotation.from_rotvec(0.5 * unit(rng.normal(size=3)), degrees=True).as_matrix()
        self._T_error = rigid(error, 1.5 * unit(rng.normal(size=3))) if has_tf else None
        self._phase_s, self._tremor = rng.uniform(0, BREATH_S), (rng.uniform(0.3, 1.5, 6), rng.random(6))
        self._has_instrument = rng.random() < 0.5

        # The path runs along the front's long axis, at a smoothed height above it.
        placed = liver.transformed(self._scene.T_table_preop)
        front = placed.vertices[placed.vertex_normals[:, 2] < -0.5, :2]
        self._middle, long = front.mean(axis=0), np.linalg.eigh(np.cov(front.T))[1][:, 1] * rng.choice([-1, 1])
        self._axes = np.array([[*long, 0], [-long[1], long[0], 0], [0, 0, 1]]).T
        ends = np.quantile((front - self._middle) @ long, [0.05, 0.95])
        self._along = np.linspace(ends[0], ends[1], 41)
        starts = np.column_stack([self._middle + np.outer(self._along, long), 0 * self._along])
        depths = Scene(placed).cast(starts, np.broadcast_to([0.0, 0.0, 1.0], starts.shape))[0].astype(float)
        depths = np.interp(self._along, self._along[np.isfinite(depths)], depths[np.isfinite(depths)])
        self._depths = ndimage.gaussian_filter1d(depths, 3.0, mode="nearest")

    def shot(
        self,
        time_s: float,
        along: float,
        across_mm: float,
        range_mm: float,
        surface: Surface | None = None,
        tool: Surface | None = None,
    ) -> tuple[Shot, np.ndarray | None]:
        """From `along` (0 to 1) the front. Returns the frame and its tf."""
        along_mm = self._along[0] + along * np.ptp(self._along)
        depth_mm = np.interp(along_mm, self._along, self._depths)
        eye = self._axes @ [along_mm, across_mm, depth_mm - range_mm] + [*self._middle, 0]
        tremor = np.sin(2 * np.pi * (self._tremor[0] * time_s + self._tremor[1]))
        turn = self._axes @ Rotation.from_rotvec([0, 0.4 * (along - 0.5), 0] + 0.01 * tremor[:3]).as_matrix()
        T_table_camera = rigid(turn, eye + tremor[3:])
        self._scene.place_camera(T_table_camera)
        if tool is None and self._has_instrument:  # It goes along with the view, and reaches in and out.
            T, way = invert(self._scene.T_table_preop) @ T_table_camera, unit(np.array([1.0, 0.4, -0.5]))
            tip = range_mm * (np.array([0.1, 0.05, 0.75]) + 0.3 * np.sin(time_s + self._phase_s) ** 2 * way)
            tool = shaft(apply(T, tip), T[:3, :3] @ way)
        shot = self._scene.frame(time_s + self._phase_s, BREATH_MM, surface=surface, tool=tool)
        return shot, None if self._T_error is None else T_table_camera @ self._T_error

    def sweep(self, move: Move | None, seconds: float = SWEEP_S) -> Iterator[Moment]:
        """`move` is what took the pre-operative liver to the one that is shown."""
        for time_s in _times(seconds):
            turn = 2 * np.pi * time_s / SWEEP_S
            shot, T = self.shot(time_s, (1 - np.cos(turn)) / 2, 15 * np.sin(turn), SWEEP_RANGE_MM)
            yield Moment.of(time_s, shot, move, T, time_s >= seconds - 1)

    def close_up(self, move: Move) -> Iterator[Moment]:
        """Scored from when it starts down, but for the moment in which it sees nothing."""
        for time_s in _times(9.0):
            range_mm = 60 + 110 * (1 - ramp(time_s, REST_S, 1.5) + ramp(time_s, 7.0, 1.5))
            along = 0.5 + 0.25 * (ramp(time_s, 2.5, 1.0) - 2 * ramp(time_s, 3.5, 2.0) + ramp(time_s, 7.0, 1.5))
            shot, T = self.shot(time_s, along, 0.0, range_mm)
            if is_blind := 5.7 < time_s < 6.4:
                shot = replace(shot, xyz_m=np.full_like(shot.xyz_m, np.nan))
            yield Moment.of(time_s, shot, move, T, time_s >= REST_S and not is_blind)


def laparoscope_path(
    kind: str, liver: Surface, anterior: np.ndarray, move: Move, rng: np.random.Generator
) -> Iterator[Moment]:
    """One of `PATHS`, over `liver` as `move` deforms it."""
    scope = Laparoscope(liver.moved(move), anterior, rng, not kind.endswith("hand-held"))
    return scope.sweep(move) if kind.startswith("sweep") else scope.close_up(move)


def _times(seconds: float) -> list[float]:
    return [frame / RATE_HZ for frame in range(round(seconds * RATE_HZ))]
