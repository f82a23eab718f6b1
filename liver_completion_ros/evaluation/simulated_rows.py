"""Rows of simulated trials, from the test split, which no training or calibration draws on."""

from functools import cached_property, partial

import numpy as np

from liver_completion_ros.errors import InputError
from liver_completion_ros.evaluation.tetrahedra import TetrahedralLiver, TetrahedralWarp
from liver_completion_ros.evaluation.trials import Row, Trial, Truth
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.warp import Warp
from liver_completion_ros.patient.bundle import Bundle
from liver_completion_ros.simulation.body import Body
from liver_completion_ros.simulation.deformations import HARDER_LOADS, PAPER_LOADS, deform, random_stream
from liver_completion_ros.simulation.impostors import IMPOSTORS, impostor_view, stranger_view
from liver_completion_ros.simulation.views import Camera, paper_view

TARGETS = 200
LEAST_DEFORMATION_MM = 2.0
_SOURCES = {
    "paper": "the paper's loads",
    "harder": "indentation, a lifted lobe and gravity",
    "other": "another simulator (linear tetrahedra, other material and loads)",
}
_NOT_THIS_LIVER = {
    "not-liver": "planes, spheres, cylinders, saddles and drapes",
    "reshaped": "this liver's mirror image, and this liver reshaped as another person's might be",
    "draped": "a drape that clings to the deformed liver, 8 to 12 mm above it",
}
ROW_NAMES = (*(source + view for source in _SOURCES for view in ("", "-dense")), *_NOT_THIS_LIVER)


class SimulatedRows:
    def __init__(self, bundle: Bundle, seed: int) -> None:
        self._bundle, self._seed = bundle, seed
        self._warps: dict[tuple[str, int], Warp | TetrahedralWarp] = {}  # a source's two rows share them

    def row(self, name: str, cases: int) -> Row:
        if name not in ROW_NAMES:
            raise InputError(f"row {name!r}: choose among {', '.join(ROW_NAMES)}")
        if name in _NOT_THIS_LIVER:
            return Row(name, f"simulated: {_NOT_THIS_LIVER[name]}", partial(self._impostor, name), cases)
        source, _, dense = name.partition("-")
        view = "dense camera views" if dense else "300-point views with 1 mm noise"
        return Row(name, f"simulated: {_SOURCES[source]}; {view}", partial(self._trial, source, bool(dense)), cases)

    def truth(self, source: str, index: int) -> Truth:
        return Truth(self._targets, self._warp(source, index).move(self._targets), self._surface(source, index))

    def _trial(self, source: str, dense: bool, index: int, rng: np.random.Generator) -> Trial:
        surface, anterior = self._surface(source, index), self._bundle.anatomy.anterior
        view = Camera(surface, anterior).view(rng) if dense else paper_view(surface, anterior, rng)
        viewpoint = view.viewpoint if dense else None  # the paper has no camera
        return Trial(view.points, viewpoint, view.visible_share, self.truth(source, index))

    def _impostor(self, row: str, index: int, rng: np.random.Generator) -> Trial:
        if row == "not-liver":
            view = impostor_view(IMPOSTORS[index % len(IMPOSTORS)], rng)
        elif row == "reshaped":
            view = stranger_view(self._body, index + index // 3 + 1, rng)  # every fourth is no liver at all
        else:
            liver = self._surface("paper", index)
            drape = liver.with_vertices(liver.vertices + rng.uniform(8, 12) * liver.vertex_normals)
            view = Camera(drape, self._bundle.anatomy.anterior).view(rng)
        return Trial(view.points, view.viewpoint if index % 2 else None, 0.0, None)

    def _surface(self, source: str, index: int) -> Surface:
        return self._body.surface.with_vertices(self._warp(source, index).move(self._body.surface.vertices))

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
