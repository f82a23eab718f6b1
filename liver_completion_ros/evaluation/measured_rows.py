"""Rows of trials cut from a user's own scans, scored against fiducials that were measured before and during surgery."""

from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree

from liver_completion_ros.errors import InputError
from liver_completion_ros.evaluation.trials import Row, Trial, Truth
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.transforms import apply, fit_rigid, mean_distance
from liver_completion_ros.io.landmarks import read_landmarks
from liver_completion_ros.io.meshes import MESH_SUFFIXES, read_mesh
from liver_completion_ros.io.scans import open_scan
from liver_completion_ros.patient.bundle import Bundle
from liver_completion_ros.simulation.streams import PATHS, Moment, laparoscope_path
from liver_completion_ros.simulation.views import paper_view

HAND_RADIUS_MM = (50.0, 100.0)
_FARTHEST_MM = 40.0  # that a liver's deformation explains; beyond it a frame, a unit or an order is wrong
_AREA_SAMPLES, _AREA_NEIGHBOURS = 6000, 8
_LEAST_POINTS = 50


def read_truth(
    bundle: Bundle, preop_file: Path, measured_file: Path, surface_file: Path | None, units: str | None
) -> Truth:
    """Fiducials pair by name where both files hold the same names, and otherwise by order."""
    preop, measured = read_landmarks(preop_file), read_landmarks(measured_file)
    if len(preop.points) != len(measured.points):
        raise InputError(
            f"{measured_file}: has {len(measured.points)} fiducials, but {preop_file} has {len(preop.points)}"
        )
    if len(preop.points) < 3:
        raise InputError(f"{preop_file}: at least 3 fiducials are needed, for the best rigid transform")
    targets = measured.points
    if sorted(set(preop.names)) == sorted(measured.names):
        targets = targets[[measured.names.index(name) for name in preop.names]]
    if np.median(bundle.field(preop.points)) > _FARTHEST_MM:
        raise InputError(
            f"{preop_file}: the fiducials lie far from the bundle's liver: are they pre-operative, in LPS mm?"
        )
    if (left_mm := mean_distance(apply(fit_rigid(preop.points, targets), preop.points), targets)) > _FARTHEST_MM:
        raise InputError(
            f"{measured_file}: {left_mm:.0f} mm from {preop_file} at best: is the order or the unit different?"
        )
    surface = None if surface_file is None else _read_whole_surface(surface_file, units, bundle)
    truth = Truth(preop.points, targets, surface)
    if surface_file is not None and surface is not None:
        _check_same_frame(surface_file, surface.vertices, truth, bundle)
    return truth


class MeasuredScan:
    """`label` stands for the file in reports. With no truth, the scan is of something that is no liver."""

    def __init__(
        self,
        path: Path,
        label: str,
        bundle: Bundle,
        truth: Truth | None,
        units: str | None,
        viewpoint: tuple[float, float, float] | None,
    ) -> None:
        scan = open_scan(path, units)
        if len(scan.points) < _LEAST_POINTS:
            raise InputError(f"{path}: has {len(scan.points)} valid points; at least {_LEAST_POINTS} are needed")
        if truth is not None:
            _check_same_frame(path, scan.points, truth, bundle)
        self._path, self._label, self._points, self._truth = path, label, scan.points, truth
        self._viewpoint = None if viewpoint is None else scan.scale * np.array(viewpoint)
        self._samples = np.random.default_rng(0).permutation(np.unique(scan.points, axis=0))[:_AREA_SAMPLES]
        self._shares = point_areas_mm2(self._samples) / bundle.anatomy.liver.area_mm2

    def whole(self, cases: int) -> Row:
        trial = Trial(self._points, self._viewpoint, float(self._shares.sum()), self._truth)
        return Row(self._label, "measured: the whole scan", lambda index, rng: trial, cases)

    def pieces(self, percent: float, cases: int) -> Row:
        """Round pieces about random points, each with `percent` of the liver's whole surface."""
        if not 0 < percent / 100 < self._shares.sum():
            raise InputError(
                f"{self._path}: shows {self._shares.sum():.0%} of the surface, so has no piece of {percent:g}%"
            )

        def draw(index: int, rng: np.random.Generator) -> Trial:
            centre = rng.choice(self._samples)
            distances = np.linalg.norm(self._samples - centre, axis=1)
            order = np.argsort(distances)
            radius_mm = np.interp(percent / 100, np.cumsum(self._shares[order]), distances[order])
            return Trial(self._around(centre, radius_mm), self._viewpoint, percent / 100, self._truth)

        return Row(f"{self._label}-{percent:g}%", f"measured: pieces with {percent:g}% of the surface", draw, cases)

    def hand_sized_pieces(self, cases: int) -> Row:
        def draw(index: int, rng: np.random.Generator) -> Trial:
            """Of a few places the fullest, since a handful of stray points would be refused too easily."""
            radius_mm = rng.uniform(*HAND_RADIUS_MM)
            pieces = [self._around(centre, radius_mm) for centre in rng.choice(self._samples, 3)]
            return Trial(max(pieces, key=len), self._viewpoint, 0.0, self._truth)

        return Row(self._label, "measured: hand-sized pieces of something that is no liver", draw, cases)

    def _around(self, centre: np.ndarray, radius_mm: float) -> np.ndarray:
        return self._points[np.linalg.norm(self._points - centre, axis=1) <= radius_mm]


def paper_views(bundle: Bundle, truth: Truth, cases: int) -> Row:
    """The fiducials tell which way the deformed liver faces. They serve only to cut the views."""
    surface = truth.surface
    if surface is None:
        raise InputError("--paper-views cuts its views from --surface, which is missing")
    anterior = truth.turned(bundle.anatomy.anterior)

    def draw(index: int, rng: np.random.Generator) -> Trial:
        view = paper_view(surface, anterior, rng)
        return Trial(view.points, None, view.visible_share, truth)

    return Row("paper-views", "measured surface: 300-point views with 1 mm noise", draw, cases)


def sweeps(bundle: Bundle, truth: Truth, cases: int) -> list[Row]:
    """A simulated laparoscope over the measured surface, with tf and without."""
    surface = truth.surface
    if surface is None:
        raise InputError("--sweeps go over --surface, which is missing")
    anterior = truth.turned(bundle.anatomy.anterior)

    def draw(kind: str, index: int, rng: np.random.Generator) -> Trial:
        def stream() -> Iterator[Moment]:
            return laparoscope_path(kind, surface, anterior, lambda points: points, deepcopy(rng))

        return Trial.of_stream(stream, truth.targets_preop, truth.targets)

    kinds = [kind for kind in PATHS if kind.startswith("sweep")]
    return [
        Row(f"surface-{kind}", f"measured surface: {PATHS[kind]}", partial(draw, kind), cases, False) for kind in kinds
    ]


def point_areas_mm2(points: np.ndarray) -> np.ndarray:
    """The area that each point of a cloud stands for, from the disc that holds its neighbours. Strays count little."""
    radii = KDTree(points).query(points, [min(_AREA_NEIGHBOURS + 1, len(points))])[0][:, 0]
    return np.pi * np.minimum(radii, 2 * np.median(radii)) ** 2 / _AREA_NEIGHBOURS


def _read_whole_surface(path: Path, units: str | None, bundle: Bundle) -> Surface:
    scale = np.abs(open_scan(path, units).scale)
    surface = read_mesh(path).surface if path.suffix.lower() in MESH_SUFFIXES else None
    if surface is not None and len(surface.faces):
        surface = surface.with_vertices(surface.vertices * scale)
        closed = np.linalg.norm(surface.area_vectors.sum(axis=0)) < 0.01 * surface.area_mm2
        if closed and 0.5 < abs(surface.volume_ml) / bundle.anatomy.liver.volume_ml < 2:
            return surface.outward()
    raise InputError(
        f"{path}: --surface must be a closed mesh of the whole deformed liver; give a part of it as --scan"
    )


def _check_same_frame(path: Path, points: np.ndarray, truth: Truth, bundle: Bundle) -> None:
    off_mm = np.abs(bundle.field(apply(fit_rigid(truth.targets, truth.targets_preop), points)))
    if np.quantile(off_mm, 0.5) > _FARTHEST_MM:
        raise InputError(
            f"{path}: mostly far from where the fiducials put the liver: give the liver's points, in their frame"
        )
