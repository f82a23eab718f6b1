"""Rows of simulated trials, from the test split, which no training or calibration draws on."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from functools import cached_property, partial
from itertools import islice

import numpy as np

from liver_completion_ros.errors import InputError
from liver_completion_ros.evaluation import probe_rows
from liver_completion_ros.evaluation.probe_rows import PROBE_ROWS
from liver_completion_ros.evaluation.tetrahedra import TetrahedralLiver, TetrahedralWarp
from liver_completion_ros.evaluation.trials import Row, Trial, Truth
from liver_completion_ros.geometry.warp import Warp
from liver_completion_ros.patient.anatomy import Anatomy
from liver_completion_ros.patient.bundle import Bundle
from liver_completion_ros.simulation.body import Body
from liver_completion_ros.simulation.cameras import CAMERAS
from liver_completion_ros.simulation.cases import FRAME_PERIOD_S, frame_cases, patch_case
from liver_completion_ros.simulation.deformations import HARDER_LOADS, PAPER_LOADS, deform, random_stream
from liver_completion_ros.simulation.motions import Motion
from liver_completion_ros.simulation.negatives import OBJECTS, covered, object_view, reshaping
from liver_completion_ros.simulation.streams import (
    MOTIONS,
    PATHS,
    SWEEP_S,
    Laparoscope,
    Moment,
    laparoscope_path,
    motion_of,
    whole_view,
)
from liver_completion_ros.simulation.views import Case, odd_view

TARGETS = 200
LEAST_DEFORMATION_MM = 2.0
OTHER_LIVERS, OTHER_SWEEPS, ODD_VIEWS = "other-livers", "other-livers-sweep", "odd-views"
_SOURCES = {
    "paper": "the paper's loads",
    "harder": "indentation, a lifted lobe and gravity",
    "other": "another simulator (linear tetrahedra, other material and loads)",
}
_PATCHES = {
    "not-liver": "planes, spheres, cylinders, saddles and drapes",
    "reshaped": "this liver reshaped as another person's might be",
    "draped": "a drape that clings to the deformed liver, 8 to 12 mm above it",
}
_FRAMES = {camera: f"a {camera} camera that sees a fifth of the liver or more" for camera in CAMERAS} | {
    "mirrored": "one of the camera's axes negated",
    "rescaled": "the camera's scale wrong by 13 to 30%",
    "slightly-rescaled": "the camera's scale wrong by up to 5%",
    "covered": "a cover of 6 to 14 mm, clinging or hanging",
    "fat": "6 to 18 mm of fat on about half of the liver",
    OTHER_LIVERS: "other people's livers",
}
_OWN_FRAMES = [name for name in _FRAMES if name != OTHER_LIVERS]
ROW_NAMES = (*(source + view for source in _SOURCES for view in ("", "-dense")), *_PATCHES, *_OWN_FRAMES)
STREAM = "-stream"
_PROCEDURES = MOTIONS | PATHS
_NEAR_A_DENT = 10
_SOUND_FRAMES, _HIDDEN_FRAMES = 5, 8


class SimulatedRows:
    def __init__(self, bundle: Bundle, seed: int, others: Sequence[Anatomy] = (), stream_s: float = 3.0) -> None:
        self._bundle, self._seed, self._others, self._stream_s = bundle, seed, others, stream_s
        self._warps: dict[tuple[str, int], Warp | TetrahedralWarp] = {}  # rows share them

    def row(self, name: str, cases: int) -> Row:
        if name.startswith(OTHER_LIVERS) and not self._others:
            raise InputError(f"row {name!r}: give the livers with --other-liver")
        if (kind := name.removesuffix(STREAM)) in _FRAMES:
            draw = partial(self._frame if kind == name else self._stream, kind)
            form = "whole frames" if kind == name else f"streams of {self._stream_s:g} s"
            return Row(name, f"simulated: {form}; {_FRAMES[kind]}", draw, cases, is_segmented=False)
        if name == ODD_VIEWS:
            return Row(name, "simulated: the paper's loads; near, cut and split views of 300 points", self._odd, cases)
        if name == "ultrasound":  # It is refused now, if at all, and not once other rows have run.
            probe_rows.structure_points(self._bundle.anatomy, self._bundle.field, np.random.default_rng(0))
        if name in PROBE_ROWS:
            return Row(name, f"simulated: {PROBE_ROWS[name]}", partial(self._probed, name), cases, is_segmented=False)
        if name == OTHER_SWEEPS:
            return Row(
                name, "simulated: sweeps over other people's livers", self._other_sweeps, cases, is_segmented=False
            )
        if name in _PROCEDURES:
            return Row(
                name, f"simulated: {_PROCEDURES[name]}", partial(self._procedure, name), cases, is_segmented=False
            )
        if name not in ROW_NAMES:
            names = ", ".join([*ROW_NAMES, OTHER_LIVERS, *_PROCEDURES, OTHER_SWEEPS, ODD_VIEWS, *PROBE_ROWS])
            raise InputError(f"row {name!r}: choose among {names}; whole frames also with {STREAM}")
        if name in _PATCHES:
            return Row(name, f"simulated: {_PATCHES[name]}", partial(self._negative, name), cases)
        source, _, dense = name.partition("-")
        view = "dense camera views" if dense else "300-point views with 1 mm noise"
        return Row(name, f"simulated: {_SOURCES[source]}; {view}", partial(self._patch, source, bool(dense)), cases)

    def truth(self, source: str, index: int) -> Truth:
        move, liver = self._warp(source, index).move, self._body.surface
        return Truth(self._targets, move(self._targets), liver.moved(move))

    def _patch(self, source: str, dense: bool, index: int, rng: np.random.Generator) -> Trial:
        move = self._warp(source, index).move
        return self._trial(patch_case(self._body.surface, self._body.anterior, move, dense, rng))

    def _odd(self, index: int, rng: np.random.Generator) -> Trial:
        truth = self.truth("paper", index)
        assert truth.surface is not None
        view = odd_view(truth.surface, self._body.anterior, index, rng)
        return Trial(view.points, None, view.visible_share, truth)

    def _probed(self, kind: str, index: int, rng: np.random.Generator) -> Trial:
        """The shapes come from each simulator and kind of load in turn."""
        source, anatomy, liver = list(_SOURCES)[index % 3], self._bundle.anatomy, self._body.surface
        move = self._warp(source, index // 3).move
        if kind == "inner-landmarks":
            inside = self._bundle.field.interior(500)
            trial = self._patch(source, False, index // 3, rng)
            return probe_rows.inner_landmarks(
                trial, anatomy, inside[self._bundle.field(inside) < -5], move, index % 4 == 3, rng
            )
        if kind == "stylus":
            return probe_rows.stylus(self.truth(source, index // 3), anatomy, liver, move, rng)
        moment = next(whole_view(liver, anatomy.anterior, Motion(lambda _: move, 1.0), rng))
        assert moment.move is not None
        points, truth = (
            1000.0 * moment.xyz_m[np.isfinite(moment.xyz_m[..., 0])],
            Truth(self._targets, moment.move(self._targets)),
        )
        return probe_rows.ultrasound(
            Trial(points, np.zeros(3), 0.0, truth), anatomy, self._bundle.field, moment.move, rng
        )

    def _negative(self, row: str, index: int, rng: np.random.Generator) -> Trial:
        liver, anterior = self._body.surface, self._body.anterior
        if row == "not-liver":
            return Trial(object_view(OBJECTS[index % len(OBJECTS)], rng), None, 0.0, None)
        if row == "reshaped":
            liver = liver.with_vertices(reshaping(self._body, rng).move(liver.vertices))
            return self._trial(patch_case(liver, anterior, None, index % 2 == 1, rng))
        truth = self.truth("paper", index)
        assert truth.surface is not None
        case = patch_case(covered(truth.surface, rng.uniform(8, 12)), anterior, None, True, rng)
        return Trial(case.points, case.viewpoint, case.visible_share, truth)

    def _frame(self, kind: str, index: int, rng: np.random.Generator) -> Trial:
        return self._trial(next(self._cases(kind, index, rng)))

    def _stream(self, kind: str, index: int, rng: np.random.Generator) -> Trial:
        """In turn, the stamps are right, all zero, or repeated. Every second cover comes while the view is hidden."""
        sound = _SOUND_FRAMES if kind in ("covered", "fat") and index % 4 else 0
        hidden = range(sound, sound + _HIDDEN_FRAMES * (sound > 0 and index % 2))

        def stream() -> Iterator[Moment]:
            cases = self._cases(kind, index, deepcopy(rng), sound, 100.0)
            for number, case in enumerate(islice(cases, round(self._stream_s / FRAME_PERIOD_S))):
                stamp_ns = round(1e9 * FRAME_PERIOD_S * (number, 0, number // 5 * 5)[index % 3])
                xyz_m = case.points[: 0 if number in hidden else None] / 1000
                yield Moment(number * FRAME_PERIOD_S, stamp_ns, xyz_m, None, case.move, number >= sound)

        return Trial.of_stream(stream, self._targets)

    def _procedure(self, kind: str, index: int, rng: np.random.Generator) -> Trial:
        """The shapes come from each simulator and kind of load in turn."""
        source, targets = list(_SOURCES)[index % 3], self._targets
        liver, anterior = self._body.surface, self._body.anterior
        first = self._warp(source, index // 3 * 2).move
        if kind in PATHS:
            return Trial.of_stream(lambda: laparoscope_path(kind, liver, anterior, first, deepcopy(rng)), targets)
        motion = motion_of(kind, self._body, first, self._warp(source, index // 3 * 2 + 1).move, rng)
        if kind == "dent":
            targets = targets[np.argsort(np.linalg.norm(targets - motion.grip, axis=1))[:_NEAR_A_DENT]]
        return Trial.of_stream(lambda: whole_view(liver, anterior, motion, deepcopy(rng)), targets)

    def _other_sweeps(self, index: int, rng: np.random.Generator) -> Trial:
        """With and without tf in turn."""
        other, seconds = self._others[index % len(self._others)], max(self._stream_s, SWEEP_S)
        return Trial.of_stream(
            lambda: Laparoscope(other.liver, other.anterior, deepcopy(rng), index % 2 == 0).sweep(None, seconds),
            self._targets,
        )

    def _cases(
        self, kind: str, index: int, rng: np.random.Generator, sound_frames: int = 0, approach_mm_s: float = 0.0
    ) -> Iterator[Case]:
        if kind == OTHER_LIVERS:
            other = self._others[index % len(self._others)]
            return frame_cases(other.liver, other.anterior, None, rng)
        move = self._warp(("paper", "harder")[index % 2], index // 2).move
        camera, fault = (kind, None) if kind in CAMERAS else (None, kind)

        def cases(rng: np.random.Generator) -> Iterator[Case]:
            liver, anterior = self._body.surface, self._body.anterior
            return frame_cases(liver, anterior, move, rng, camera, fault, sound_frames, approach_mm_s)

        while camera and next(cases(ahead := deepcopy(rng))).visible_share < 0.2:
            rng = ahead
        return cases(rng)

    def _trial(self, case: Case) -> Trial:
        truth = case.move and Truth(self._targets, case.move(self._targets), case.surface)
        return Trial(case.points, case.viewpoint, case.visible_share, truth)

    def _warp(self, source: str, index: int) -> Warp | TetrahedralWarp:
        if (source, index) not in self._warps:
            loads = PAPER_LOADS if source == "paper" else HARDER_LOADS
            self._warps[source, index] = (
                self._tetrahedra.deform(random_stream(self._seed, "test", index))
                if source == "other"
                else deform(self._body, loads, self._seed, "test", index, LEAST_DEFORMATION_MM)
            )
        return self._warps[source, index]

    @cached_property
    def _targets(self) -> np.ndarray:
        return np.random.default_rng(self._seed).permutation(self._bundle.field.interior(25 * TARGETS))[:TARGETS]

    @cached_property
    def _body(self) -> Body:
        return Body(self._bundle.field, self._bundle.anatomy.anterior)

    @cached_property
    def _tetrahedra(self) -> TetrahedralLiver:
        return TetrahedralLiver(self._bundle.field, self._bundle.anatomy.anterior)
