"""The estimator, set up for the change since a registration. The evidence sets its size: none, in a still scene."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from liver_completion_ros.geometry.transforms import apply, frame_along, invert, step_about
from liver_completion_ros.live.recall import Recall
from liver_completion_ros.live.reference_surface import Liver, Reading, ReferenceSurface
from liver_completion_ros.registration.dents import RADII_MM, Dent, find_dent, undented
from liver_completion_ros.registration.estimator import BROAD, FINE, Estimator, Fit, Hypothesis
from liver_completion_ros.registration.gauss_newton import Anchor
from liver_completion_ros.registration.observations import Observations
from liver_completion_ros.registration.registrar import Registrar

_MOST_LOOKS = 5
_DENT_SITES = 3  # A dent with fewer sites seen on it is left as it was.
_LEVER_MM = 100.0  # takes a shift of the surface to the turn that could have caused it


class Before(NamedTuple):
    """What was known at the last frame, and how much of it still holds."""

    liver: Liver
    recall: Recall
    drift: np.ndarray  # the standard deviation of each unknown's change since
    damping: tuple[float, float]


@dataclass(frozen=True, eq=False)
class Change:
    fit: Fit
    dents: tuple[Dent, ...]
    reading: Reading
    recall: Recall  # of the frames before, about this fit
    surprise_mm: float  # how far the frame was from the expected shape, at its best rigid pose and beyond noise
    misfit_mm: float  # and from the fitted one

    @property
    def liver(self) -> Liver:
        return Liver(self.fit, self.dents)


class ChangeFitter:
    def __init__(self, registrar: Registrar, reference: ReferenceSurface, registered: Liver, pivot: np.ndarray) -> None:
        self._model, self._own, self._pivot = registrar.model, (own := registrar.settings.tracking), pivot
        self._reference, self._registered, self._about = reference, registered, registered.fit.coefficients
        self._priors = registrar.settings._replace(noise=own.noise, camera=own.camera, shape=own.shape, dent=own.dent)
        self._searched_dent_mm = registrar.settings.dent.least_mm
        self._fielded = np.zeros_like(reference.known)  # the sites that the estimator has its fields of error on

    def follow(
        self, cloud: np.ndarray, viewpoint: np.ndarray | None, expected: Liver, before: Before, wide: bool
    ) -> Change | None:
        """None if too little is within reach. A `wide` fit first reaches, rigidly, for a liver that has moved far."""
        own, liver, surprise_mm, recall = self._own, expected, None, before.recall
        camera = own.moved_camera if self._reference.is_seen_anew(viewpoint, expected) else own.camera
        if camera != self._priors.camera:
            self._priors, self._fielded = self._priors._replace(camera=camera), self._fielded & False
        reaches, last_mm = [*own.wide_gates_mm * wide], np.inf
        for looks in range(len(reaches) + _MOST_LOOKS, 0, -1):
            gate_mm = reaches.pop(0) if (is_reaching := bool(reaches)) else own.gate_mm
            reading, T = self._reference.look(cloud, viewpoint, liver, gate_mm), liver.fit.T_preop_scan
            if len(reading.seen) < own.least_sites or (not wide and reading.see_through_share > own.out_of_reach):
                return None
            moved_mm = self._beyond_noise(reading, reading.heights_mm)
            damper = (np.repeat(before.damping, 3) * max(moved_mm / own.still_mm, 1)) ** -2.0
            # A bend would take up a large motion before the pose could, and then keep it.
            if is_reaching or (surprise_mm is None and own.settled_mm < moved_mm < 0.8 * last_mm and looks > 2):
                last_mm = np.inf if is_reaching else moved_mm
                rigid = Liver(Hypothesis(own.rigid, T, liver.fit.coefficients), liver.dents)
                T = self.fit(reading, rigid, Anchor(T, np.diag(damper)), liver.fit.coefficients).T_preop_scan
                liver = liver._replace(fit=replace(liver.fit, T_preop_scan=T))
                continue
            if surprise_mm is None:
                surprise_mm = self._beyond_noise(reading, reading.less_rigid_motion())
                bent_mm = np.sqrt(max(surprise_mm**2 - 2 * camera.grades[0].smooth_mm ** 2, 0))  # beyond its errors
                shift_mm = moved_mm + np.linalg.norm(self.step(expected.fit, liver.fit)[3:6])
                recall = self._jolted(before, self.step(before.liver.fit, expected.fit), shift_mm, bent_mm)
                if len(scales := liver.fit.scales.copy()):  # From near none, the evidence would not find a bend.
                    scales[[BROAD, FINE]] = np.maximum(scales[[BROAD, FINE]], own.drift.shape_per_mm * bent_mm)
                    liver = liver._replace(fit=replace(liver.fit, scales=scales))
            anchor = recall.stepped(self.step(expected.fit, liver.fit)).anchor(T, liver.fit.coefficients, damper)
            fit, start = self._with_dents(reading, liver, anchor)
            liver = Liver(fit, self._refitted(start, fit))
            if reading.off_mm < own.settled_mm + 2 * np.sqrt(reading.variances.mean()):
                break
        misfit_mm = self._beyond_noise(reading, self._heights(reading, start, fit))
        recall = recall.stepped(self.step(expected.fit, fit))
        return Change(fit, liver.dents, reading, recall, surprise_mm or 0.0, misfit_mm)

    def as_cover(self, change: Change) -> tuple[Fit, float] | None:
        """The rival that something has come to lie on the liver, and its lead. None if no site has risen."""
        own, reading, bare = self._own, change.reading, change.fit
        sites, normals = self._reference.placed(self._registered, reading.seen)
        if ((reading.points - sites) * normals).sum(axis=1).max() < own.least_cover_mm:
            return None
        cover = self.fit(reading, Liver(Hypothesis(own.cover, bare.T_preop_scan, self._about), change.dents))
        if cover.log_evidence - bare.log_evidence > -own.temper:  # It was not held to what is recalled, so nor is this.
            bare = max(bare, self.fit(reading, change.liver), key=lambda fit: fit.log_evidence)
        return cover, cover.log_evidence - bare.log_evidence

    def fit(self, reading: Reading, start: Liver, anchor: Anchor | None = None, about: np.ndarray | None = None) -> Fit:
        """With a prior `about` these coefficients, or else the registration's."""
        seen, T_scan_preop = reading.seen, invert(start.fit.T_preop_scan)
        if np.count_nonzero(self._fielded[seen]) < len(seen) or len(seen) < 0.4 * np.count_nonzero(self._fielded):
            self._fielded = self._reference.around(seen)
            places = Observations(self._reference.at_rest[self._fielded])
            self._estimator = Estimator(self._model, self._priors, places, self._own.level)
        points = apply(T_scan_preop, undented(self._bare_points(reading, start), start.dents))
        kept, centre = self._fielded.cumsum()[seen] - 1, apply(T_scan_preop, self._pivot)
        about, dents = self._about if about is None else about, self._dent_shapes(reading, start)
        estimator = self._estimator.again(points, kept, centre, reading.off_mm, about, dents)
        return estimator.fit(replace(start.fit, errors=None, cover_mm=None), anchor)

    def step(self, start: Hypothesis, end: Hypothesis) -> np.ndarray:
        moved = step_about(end.T_preop_scan @ invert(start.T_preop_scan), self._pivot)
        return np.concatenate([moved, end.coefficients - start.coefficients])

    def _jolted(self, before: Before, expected: np.ndarray, moved_mm: float, bent_mm: float) -> Recall:
        """What is seen to move may move as much out of sight. The recalled pose goes along with the `expected` step."""
        shift_mm = moved_mm + np.linalg.norm(expected[3:6])
        bend = self._own.drift.shape_per_mm * bent_mm + np.abs(expected[6:]).max()
        jolt = np.repeat([shift_mm / _LEVER_MM, shift_mm, bend], [3, 3, len(self._about)])
        recall = before.recall.loosened(np.hypot(before.drift, jolt))
        return recall.stepped(np.concatenate([np.zeros(6), expected[6:]]))

    def _with_dents(self, reading: Reading, start: Liver, anchor: Anchor) -> tuple[Fit, Liver]:
        """The fit and where it started: with a new dent in place of the shallowest, if the evidence asks for one."""
        own, fit = self._own, self.fit(reading, start, anchor)
        heights_mm = self._heights(reading, start, fit)
        # A camera that has moved brings errors of its own, as a search's does, and a small dent would hide a slide.
        least_mm = own.dent.least_mm if self._priors.camera == own.camera else self._searched_dent_mm
        if np.partition(heights_mm, 1)[1] < -least_mm / 2:
            dents = sorted(self._refitted(start, fit), key=lambda dent: -dent.deepest_mm)[: own.most_dents - 1]
            points, normals = self._bare_points(reading, Liver(fit, ())), reading.normals @ fit.T_preop_scan[:3, :3].T
            if dent := find_dent(points, np.minimum(heights_mm, 3.0), normals, least_mm):
                within = self.fit(reading, dented := Liver(fit, (*dents, dent)), anchor)
                if within.log_evidence - own.dent.cost > fit.log_evidence:
                    return within, dented
        return fit, start

    def _heights(self, reading: Reading, start: Liver, fit: Fit) -> np.ndarray:
        """Of the points above the fitted surface, its dents included."""
        return fit.linearised.distances_mm + self._dent_shapes(reading, start) @ fit.dent_mm

    def _dent_shapes(self, reading: Reading, liver: Liver) -> np.ndarray:
        """For each dent: how the points sink with each of its depths, and as it moves to either side."""
        columns = [np.zeros((len(reading.seen), 0))]
        for dent in liver.dents:
            ways = np.vstack([np.zeros(3), frame_along(dent.inward).T[:2]])
            points = (self._bare_points(reading, liver) - ways[:, None]).reshape(-1, 3)
            profiles, *aside = dent.profiles(points).reshape(3, -1, len(RADII_MM))
            shapes = np.column_stack([profiles, *((each - profiles) @ dent.depths_mm for each in aside)])
            columns.append(shapes * ((profiles.max(axis=1) > 0.3).sum() >= _DENT_SITES))
        return np.hstack(columns)

    def _refitted(self, start: Liver, fit: Fit) -> tuple[Dent, ...]:
        """The dents stay with their tissue, and go once they are flat."""
        dents = []
        for dent, sizes in zip(start.dents, fit.dent_mm.reshape(-1, len(RADII_MM) + 2), strict=True):
            before, after = (self._reference.bent(each.coefficients) for each in (start.fit, fit))
            site = np.linalg.norm(before - dent.centre, axis=1).argmin()
            centre = dent.centre + frame_along(dent.inward)[:, :2] @ sizes[-2:] + after[site] - before[site]
            dents.append(dent.deepened(sizes)._replace(centre=centre))
        return tuple(dent for dent in dents if dent.deepest_mm > self._own.dent.least_mm / 2)

    def _bare_points(self, reading: Reading, liver: Liver) -> np.ndarray:
        """Less their sites' first residuals, in the liver's frame."""
        offsets = self._reference.offsets_mm[reading.seen, None] * reading.normals
        return apply(liver.fit.T_preop_scan, reading.points - offsets)

    def _beyond_noise(self, reading: Reading, heights_mm: np.ndarray) -> float:
        variances = reading.variances + self._reference.variances[reading.seen]
        chance = np.sqrt(2 * np.mean(variances**2) / len(variances))  # of the mean square, by noise alone
        return float(np.sqrt(max(np.mean(heights_mm**2 - variances) - chance, 0)))
