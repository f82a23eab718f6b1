"""The estimator, set up for the change since a registration. The evidence sets its size: none, in a still scene."""

from dataclasses import dataclass, replace

import numpy as np

from liver_completion_ros.geometry.transforms import apply, frame_along, invert, step_about
from liver_completion_ros.live.recall import Recall
from liver_completion_ros.live.reference_surface import Liver, ReferenceSurface, Sight
from liver_completion_ros.registration.dents import RADII_MM, Dent, find_dent
from liver_completion_ros.registration.estimator import BROAD, FINE, Estimator, Fit, Hypothesis
from liver_completion_ros.registration.gauss_newton import Anchor
from liver_completion_ros.registration.observations import Observations
from liver_completion_ros.registration.registrar import Registrar

_DENT_SITES = 3  # A dent with fewer sites seen on it is left as it was.


@dataclass(frozen=True, eq=False)
class Change:
    fit: Fit
    dents: tuple[Dent, ...]
    sight: Sight
    recall: Recall  # of the frames before, about this fit
    bent_mm: float  # how far the frame was from the expected shape, at its best rigid pose and beyond noise
    misfit_mm: float  # and from the fitted one

    @property
    def liver(self) -> Liver:
        return Liver(self.fit, self.dents)


class ChangeFitter:
    def __init__(
        self,
        registrar: Registrar,
        reference: ReferenceSurface,
        registered: Liver,
        pivot: np.ndarray,
        viewpoint: np.ndarray | None,
    ) -> None:
        self._model, self._own, self._pivot = registrar.model, registrar.settings.tracking, pivot
        self._reference, self.registered = reference, registered
        own = self._own
        self._priors = registrar.settings._replace(noise=own.noise, camera=own.camera, shape=own.shape, dent=own.dent)
        self._viewpoint = None if viewpoint is None else apply(registered.fit.T_preop_scan, viewpoint)
        self._fielded = np.zeros(0, int)  # the sites that the estimator has its fields of error on

    def follow(
        self, cloud: np.ndarray, viewpoint: np.ndarray | None, expected: Liver, last: Liver, recall: Recall, wide: bool
    ) -> Change | None:
        """None if too little is seen. A `wide` fit first reaches, rigidly, for a liver that has moved far."""
        own, liver, bent_mm, about = self._own, expected, None, self.registered.fit.coefficients
        camera = own.camera if viewpoint is None else own.moved_camera
        if viewpoint is not None and self._viewpoint is not None:
            moved_mm = np.linalg.norm(apply(expected.fit.T_preop_scan, viewpoint) - self._viewpoint)
            camera = (
                own.camera if moved_mm < own.moved_share * np.linalg.norm(self._viewpoint - self._pivot) else camera
            )
        if camera != self._priors.camera:
            self._priors, self._fielded = self._priors._replace(camera=camera), self._fielded[:0]
        for gate_mm in (*own.wide_gates_mm * wide, *[own.gate_mm] * 3):
            sight, T = self._reference.look(cloud, viewpoint, liver, gate_mm), liver.fit.T_preop_scan
            if len(sight.seen) < own.least_sites:
                return None
            moved_mm = self._beyond_noise(sight, sight.heights_mm)
            step = np.repeat(own.step, 3) * max(moved_mm / own.still_mm, 1)
            if gate_mm > own.gate_mm:
                rigid = Liver(Hypothesis(own.rigid, T, liver.fit.coefficients), liver.dents)
                T = self.fit(sight, rigid, liver.fit.coefficients, Anchor(T, np.diag(step**-2.0))).T_preop_scan
                liver = liver._replace(fit=replace(liver.fit, T_preop_scan=T))
                continue
            if bent_mm is None:
                rows = np.hstack([np.cross(sight.points - sight.points.mean(axis=0), sight.normals), sight.normals])
                bent_mm = self._beyond_noise(
                    sight, sight.heights_mm - rows @ np.linalg.lstsq(rows, sight.heights_mm, 1e-3)[0]
                )
                shape = (
                    own.drift.shape_per_mm * bent_mm + np.abs(expected.fit.coefficients - last.fit.coefficients).max()
                )
                jolt = np.linalg.norm(self._step(last.fit, expected.fit)[3:6]) + moved_mm
                recall = recall.loosened(np.r_[[jolt / 100] * 3, [jolt] * 3, [shape] * len(about)])
                if len(scales := liver.fit.scales.copy()):  # From near none, the evidence would not find a bend.
                    scales[[BROAD, FINE]] = np.maximum(scales[[BROAD, FINE]], own.scale_per_mm * bent_mm)
                    liver = liver._replace(fit=replace(liver.fit, scales=scales))
                recall = recall.stepped(np.r_[np.zeros(6), expected.fit.coefficients - last.fit.coefficients])
            damper = Recall(np.diag(np.r_[step**-2.0, 0 * about]), np.zeros(6 + len(about)))
            anchor = recall.stepped(self._step(expected.fit, liver.fit)).plus(damper).anchor(T, liver.fit.coefficients)
            fit, start = self._with_dents(sight, liver, anchor)
            liver = Liver(fit, self._refitted(start, fit))
            if sight.off_mm < own.settled_mm + 2 * np.sqrt(sight.variances.mean()):
                break
        misfit_mm = self._beyond_noise(sight, self._heights(sight, start, fit))
        return Change(fit, liver.dents, sight, recall.stepped(self._step(expected.fit, fit)), bent_mm or 0.0, misfit_mm)

    def cover_margin(self, change: Change) -> tuple[Fit, float] | None:
        """The rival to any change, that something has come to lie on the liver, and its lead. None if no site has risen."""
        own, sight, about = self._own, change.sight, self.registered.fit.coefficients
        before, normals = (each[sight.seen] for each in self._reference.placed(self.registered))
        if ((sight.points - before) * normals).sum(axis=1).max() < own.least_cover_mm:
            return None
        start = Hypothesis(own.cover, change.fit.T_preop_scan, change.fit.coefficients)
        cover = self.fit(sight, Liver(start, change.dents), about)
        bare = change.fit.log_evidence
        if cover.log_evidence - bare > -own.temper:  # The cover was not held to what is recalled, so nor may this be.
            bare = max(bare, self.fit(sight, change.liver, about).log_evidence)
        return cover, cover.log_evidence - bare

    def fit(self, sight: Sight, start: Liver, about: np.ndarray, anchor: Anchor | None = None) -> Fit:
        if not np.isin(sight.seen, self._fielded).all() or len(sight.seen) < 0.4 * len(self._fielded):
            self._fielded = self._reference.around(sight.seen)
            places = Observations(self._reference.at_rest[self._fielded])
            self._estimator = Estimator(self._model, self._priors, places, self._own.level)
        T_scan_preop = invert(start.fit.T_preop_scan)
        points = apply(T_scan_preop, self._reference.undented(self._bare_points(sight, start), start.dents))
        kept, centre = np.searchsorted(self._fielded, sight.seen), apply(T_scan_preop, self._pivot)
        estimator = self._estimator.again(points, kept, centre, sight.off_mm, about, self._dent_shapes(sight, start))
        return estimator.fit(replace(start.fit, errors=None, cover_mm=None), anchor)

    def _with_dents(self, sight: Sight, start: Liver, anchor: Anchor) -> tuple[Fit, Liver]:
        """The fit and where it started: with a new dent, if the evidence asks for one."""
        own, about = self._own, self.registered.fit.coefficients
        fit = self.fit(sight, start, about, anchor)
        heights_mm, dents = self._heights(sight, start, fit), self._refitted(start, fit)
        if len(dents) < own.most_dents and np.partition(heights_mm, 1)[1] < -own.dent.least_mm / 2:
            bare = Liver(fit, dents)
            points, normals = self._bare_points(sight, bare), sight.normals @ fit.T_preop_scan[:3, :3].T
            if dent := find_dent(points, np.minimum(heights_mm, 3.0), normals, own.dent.least_mm):
                dented = Liver(fit, (*dents, dent))
                if (within := self.fit(sight, dented, about, anchor)).log_evidence - own.dent.cost > fit.log_evidence:
                    return within, dented
        return fit, start

    def _heights(self, sight: Sight, start: Liver, fit: Fit) -> np.ndarray:
        """Of the points above the fitted surface, its dents included."""
        return fit.linearised.distances_mm + self._dent_shapes(sight, start) @ fit.dent_mm

    def _dent_shapes(self, sight: Sight, liver: Liver) -> np.ndarray:
        """For each dent: how the points sink with each of its depths, and as it moves to either side."""
        points, columns = self._bare_points(sight, liver), [np.zeros((len(sight.seen), 0))]
        for dent in liver.dents:
            aside = [
                dent.profiles(points - way) - dent.profiles(points + way) for way in frame_along(dent.inward).T[:2] / 2
            ]
            shapes = np.column_stack([profiles := dent.profiles(points), *(each @ dent.depths_mm for each in aside)])
            columns.append(shapes * ((profiles[:, -1] > 0.3).sum() >= _DENT_SITES))
        return np.hstack(columns)

    def _refitted(self, start: Liver, fit: Fit) -> tuple[Dent, ...]:
        """The dents stay with their tissue, and go once they are flat."""
        dents, modes = [], self._reference.modes.reshape(len(self._reference.at_rest), 3, -1)
        for dent, sizes in zip(start.dents, fit.dent_mm.reshape(-1, len(RADII_MM) + 2), strict=True):
            site = np.linalg.norm(
                self._reference.at_rest + modes @ fit.coefficients.astype("f4") - dent.centre, axis=1
            ).argmin()
            shift = frame_along(dent.inward)[:, :2] @ sizes[-2:] + modes[site] @ (
                fit.coefficients - start.fit.coefficients
            )
            dents.append(dent.deepened(sizes)._replace(centre=dent.centre + shift))
        return tuple(dent for dent in dents if dent.depths_mm.sum() > self._own.dent.least_mm / 3)

    def _bare_points(self, sight: Sight, liver: Liver) -> np.ndarray:
        """Less their sites' first residuals, in the liver's frame."""
        return apply(
            liver.fit.T_preop_scan, sight.points - self._reference.offsets_mm[sight.seen, None] * sight.normals
        )

    def _beyond_noise(self, sight: Sight, heights_mm: np.ndarray) -> float:
        return float(np.sqrt(max(np.mean(heights_mm**2 - sight.variances - self._reference.variances[sight.seen]), 0)))

    def _step(self, start: Hypothesis, end: Hypothesis) -> np.ndarray:
        moved = step_about(end.T_preop_scan @ invert(start.T_preop_scan), self._pivot)
        return np.concatenate([moved, end.coefficients - start.coefficients])
