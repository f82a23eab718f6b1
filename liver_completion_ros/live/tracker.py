"""Follows one global registration from frame to frame, and judges each pose against its own frame."""

from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree
from scipy.special import expit

from liver_completion_ros.geometry.transforms import cross_matrices, invert, mean_distance, moved_about
from liver_completion_ros.live.blend import Blend
from liver_completion_ros.live.change import Before, Change, ChangeFitter
from liver_completion_ros.live.frames import Tick
from liver_completion_ros.live.recall import Recall
from liver_completion_ros.live.reference_surface import Liver, Reading, ReferenceSurface
from liver_completion_ros.live.settings import TrackingSettings
from liver_completion_ros.live.surface_map import Survey
from liver_completion_ros.patient.anatomy import Landmarks
from liver_completion_ros.patient.probe import Probe
from liver_completion_ros.registration.estimate import Estimate
from liver_completion_ros.registration.estimator import Hypothesis
from liver_completion_ros.registration.least_squares import inverse_root
from liver_completion_ros.registration.probing import Probed
from liver_completion_ros.registration.registrar import Registrar, Registration
from liver_completion_ros.registration.verdict import Reason, Verdict, refusal, too_wide

_AGE_GROUPS, _LONGEST_GUESS_S = 4, 0.25
_WIDE_EXTENSION_S = 0.2  # between two looks for new sites, while all the known ones are in view and none was added
_UNSEEN = Verdict(Reason.OUT_OF_VIEW, "the registered surface is not in view")
_NEEDS_A_SEARCH = Verdict(Reason.OUT_OF_VIEW, "too little of the liver is in view to find it again: back off, or sweep")


class Tracker:
    """`fitted` is the camera's own estimate in the last frame that it could follow, and `pose` is what that gives."""

    def __init__(
        self, registrar: Registrar, found: Registration, tick: Tick, survey: Survey | None, targets: Landmarks
    ) -> None:
        """`found` is the registration of the `survey`, or else of the tick's frame."""
        assert found.estimate is not None
        self._registrar, self._own, self.fitted = registrar, registrar.settings.tracking, found.estimate
        self._registered, about = found.estimate, found.estimate.coefficients[: 3 + self._own.level.modes]
        self._last = Liver(Hypothesis(self._own.change, invert(self.fitted.T_scan_preop), about), self.fitted.dents)
        self._has_camera = found.has_camera or survey is not None
        self._reference = ReferenceSurface(registrar.model, registrar.sites, self._own)
        viewpoint = tick.frame.viewpoint if found.has_camera else None
        reading = self._reference.start(self._last, found.liver_points, (survey or tick.frame).points, viewpoint)
        self._fitter = ChangeFitter(registrar, self._reference, self._last, self.fitted.pivot)
        self.blend, self.searched_share = Blend(registrar, self.fitted, targets), float(self._reference.known.mean())
        self._checked = self.searched_share, 0 * about  # the known share and the bend, at a frame's last search
        offsets_mm = self._reference.offsets_mm[reading.seen]
        self._offset_rms_mm = np.linalg.norm(offsets_mm) / np.sqrt(max(len(offsets_mm), 1))
        self._recall, self._velocity = Recall.certain(6 + len(about)), np.zeros(6 + len(about))
        self._map_variances = np.zeros(6)  # of the turn and the shift by which a map's drift has misled the search
        if survey:
            ages_s = survey.ages_s[KDTree(survey.points).query(reading.points)[1]]
            self._recall = self._recalled(survey, reading, ages_s, tick.has_tf)
            if not tick.has_tf and len(ages_s):  # A random walk's mean over times t varies as mean(min(t, t')).
                shared_s = np.minimum.outer(ages_s, ages_s).mean()
                self._map_variances = self._drift(self._own.drift.mapped, shared_s)[:6] ** 2
        self._tick, self.is_following, self._misfits_mm = tick, True, list[float]()  # the first, and of late
        self._adrift: Verdict | None = None
        self._earlier_bend = 0 * about  # that the trackers before this one followed
        self._is_growing = True  # the known surface, at the last look for new sites
        self.may_be_covered = False  # when the surface was last seen
        self._change, self._figures = self._missed(self._recall, 0 * about), self._figures_of(reading, 0.0)
        self.refresh()

    def follow(self, tick: Tick, settings: TrackingSettings) -> Verdict | None:
        """Moves on to this frame, or says why that is not safe."""
        own, last, seconds, rejection = self._own, self._last, tick.time_s - self._tick.time_s, None
        motion = own.drift.with_tf if tick.has_tf else own.drift.hand_held
        viewpoint = tick.frame.viewpoint if self._has_camera else None
        before = Before(self._last, self._recall, self._drift(motion.drift, seconds), motion.damping)
        self.blend.fade()
        for wide in (False, True):
            expected = last if wide else self._expected(tick.frame.points, viewpoint, seconds)
            change = self._fitter.follow(tick.frame.points, viewpoint, expected, before, wide)
            if change is None:
                continue
            if not (found := self._rejection(change, settings, tick, wide) or self._move_on(change, tick, wide)):
                rejection = self.refresh()
                # With no tf a close-up keeps what it has drifted, though its bounds narrow again on a smoother frame.
                may_slide = not tick.has_tf and self._is_close_up(change.reading)
                self._adrift = (rejection or self._adrift) if may_slide else None
                return rejection or self._adrift
            if found.code is Reason.COVERED:
                rejection = found
                break
            rejection = rejection or found
        self.is_following = False
        return rejection or _UNSEEN

    def _expected(self, cloud: np.ndarray, viewpoint: np.ndarray | None, seconds: float) -> Liver:
        """Going on as in the last frame, unless the liver has plainly stopped."""
        own, last = self._own, self._last
        step = own.momentum * self._velocity * min(seconds, _LONGEST_GUESS_S) * self.is_following
        T = moved_about(step, self.fitted.pivot) @ last.fit.T_preop_scan
        moved = Liver(replace(last.fit, T_preop_scan=T, coefficients=last.fit.coefficients + step[6:]), last.dents)
        if self.blend.moves_mm(step).mean() < own.settled_mm:
            return moved
        still, going = (self._reference.look(cloud, viewpoint, each, own.wide_gates_mm[0]) for each in (last, moved))
        return last if still.off_mm < own.stopped_share * going.off_mm else moved

    def refresh(self) -> Verdict | None:
        """Makes the pose, and says if its bounds are too wide."""
        self.pose = self.blend.pose(self._tick.frame.stamp_ns, self.fitted, self._change, self._figures)
        bounds_mm = self.pose.figures["mean_bound_mm"], self.pose.bounds_mm.max(initial=0)
        return too_wide(self._registrar.calibration, bounds_mm, self._registrar.options.max_error_bound_mm)

    def correct(self, probe: Probe | None) -> Probed | None:
        return self.blend.correct(self.fitted, probe)

    def take_over_from(self, other: "Tracker") -> None:
        """Starts where that one is, and moves to its own estimate over the next frames."""
        self.blend.start_from(other.pose.estimate, self.fitted)
        self.pose, self._velocity = other.pose, other._velocity
        self._earlier_bend = other._earlier_bend + other._bend(other._last.fit)

    def heed(self, other: "Tracker") -> None:
        """Either of two estimates may be the one that is off, so the step between them counts in the bounds."""
        own, others = (each.pose.figures["mean_bound_mm"] ** 2 for each in (self, other))
        self.blend.second_opinion = np.sqrt(own / (own + others)) * self.fitted.step_to(other.fitted)

    def placements(self) -> np.ndarray:
        """Of points that fill the liver."""
        return self.fitted.move(self.blend.probes)

    def agrees_with(self, other: "Tracker", times: float = 1.0) -> bool:
        """Within so many times their bounds: a poorer view of the liver cannot speak against a better one."""
        allowed_mm = np.hypot(self.pose.figures["mean_bound_mm"], other.pose.figures["mean_bound_mm"])
        return bool(mean_distance(self.placements(), other.placements()) <= times * allowed_mm)

    def is_bettered_by(self, other: "Tracker") -> bool:
        """Searches of one scene differ by a few mm, so a tracked pose gives way only for a reason."""
        own, more = self._own, other.searched_share / self.searched_share
        narrower = self.pose.figures["mean_bound_mm"] / other.pose.figures["mean_bound_mm"]
        is_no_worse = max(more, narrower) > 1 / own.least_narrower
        return more > own.least_gain or narrower > own.least_narrower or (self._shape_has_changed and is_no_worse)

    @property
    def is_stale(self) -> bool:
        """A search that has found no more is hastened again only by more surface, or by another shape."""
        own, known_share, (checked_share, checked_bend) = self._own, self._reference.known.mean(), self._checked
        has_bent = self._bent_mm(self._last.fit, -checked_bend) > own.rigid_mm
        least_share = own.least_gain * (self.searched_share if has_bent else checked_share)
        return self._shape_has_changed or known_share > least_share

    def note_checked(self) -> None:
        self._checked = float(self._reference.known.mean()), self._bend(self._last.fit)

    @property
    def bent_mm(self) -> float:
        """The mean deformation since the registration."""
        return self._bent_mm(self._last.fit)

    def _bend(self, fit: Hypothesis) -> np.ndarray:
        return fit.coefficients - self._registered.coefficients[: len(fit.coefficients)]

    def _bent_mm(self, fit: Hypothesis, earlier: np.ndarray | float = 0.0) -> float:
        return float(self.blend.moves_mm(np.concatenate([np.zeros(6), self._bend(fit) + earlier])).mean())

    @property
    def _shape_has_changed(self) -> bool:
        first_mm, usual_mm = self._misfits_mm or (0.0, 0.0)
        return bool(usual_mm > np.hypot(1.3 * first_mm, self._own.least_misfit_mm) or self.bent_mm > self._own.stale_mm)

    def _is_close_up(self, reading: Reading) -> bool:
        own, known = self._own, self._reference.known
        return len(reading.seen) + reading.hidden + reading.through < min(
            own.least_visible_afresh * known.sum(), own.wide_view_share * len(known)
        )

    def _rejection(self, change: Change, settings: TrackingSettings, tick: Tick, wide: bool) -> Verdict | None:
        """A fit that does not carry on from the last frame is a fresh claim, and needs more evidence."""
        own, reading, is_close_up = self._own, change.reading, self._is_close_up(change.reading)
        if reading.see_through_share > settings.max_see_through_share:
            through = f"the camera sees through {reading.see_through_share:.0%} of the model"
            return Verdict(Reason.MOVED, f"{through}: the liver has moved or left")
        if reading.unhidden_share < max(
            settings.min_visible_share, 0 if self.is_following else own.least_visible_afresh
        ):
            return Verdict(Reason.OUT_OF_VIEW, f"{1 - reading.unhidden_share:.0%} of the liver in view is hidden")
        # Offsets that came from the camera, not the tissue, may differ as much again in the next frame.
        most_mm, seconds = np.hypot(settings.max_misfit_mm, self._offset_rms_mm), tick.time_s - self._tick.time_s
        may_slide, (_, usual_mm) = is_close_up and not tick.has_tf, self._misfits_mm or (0.0, most_mm)
        if may_slide and seconds > own.longest_blind_s:
            return _NEEDS_A_SEARCH
        offs_mm = [(change.misfit_mm, most_mm)]
        if wide or not self.is_following or (may_slide and seconds > _LONGEST_GUESS_S):
            # A liver can be bent to fit a cover, or another part of itself. Only a search can tell.
            bend_mm = own.least_misfit_mm if may_slide else own.most_bend_afresh_mm
            offs_mm += [
                (change.misfit_mm, np.hypot(1.4 * usual_mm, own.least_misfit_mm)),
                (change.surprise_mm, np.hypot(1.4 * usual_mm, bend_mm)),
            ]
        elif may_slide:
            offs_mm.append((change.surprise_mm, most_mm))
        for off_mm, allowed_mm in offs_mm:
            if not off_mm <= allowed_mm:
                off = f"the surface is {off_mm:.1f} mm off its last shape"
                return Verdict(Reason.MOVED, f"{off}: it has moved, deformed or is covered")
        return None

    def _move_on(self, change: Change, tick: Tick, wide: bool) -> Verdict | None:
        """Unless a cover explains the frame better than a deformation."""
        own, fit, measured, fitted = self._own, change.fit, Recall.of(change.fit), self._estimate(change.liver)
        covariance = self._missed(
            change.recall.plus(measured), fit.linearised.precision[6 : len(measured.slope)] ** -0.5
        )
        unseen_mm = own.per_bend * self._bent_mm(fit, self._earlier_bend)
        covariance[3:6, 3:6] += ((own.per_misfit * change.misfit_mm) ** 2 + unseen_mm**2 / 3) * np.eye(3)
        self.may_be_covered, is_close_up = False, self._is_close_up(change.reading)
        if is_close_up and not tick.has_tf:
            covariance[:6, :6] += self._curled(change.reading.seen, max([own.least_warp_mm, *self._misfits_mm[1:]]))
        # A surface that is exactly the registered one, moved, is the liver.
        if max(self._bent_mm(fit), change.misfit_mm) > own.rigid_mm and (rival := self._fitter.as_cover(change)):
            (cover, lead), is_fresh = rival, wide or not self.is_following
            step, thickness_mm = fitted.step_to(self._estimate(Liver(cover, ()))), cover.cover_mm or 0.0
            if is_close_up:  # Such a view lets the two fits slide apart, cover or none. A cover would only lift it.
                step = np.pad(thickness_mm * self._reference.facing(change.reading.seen), (3, len(step) - 6))
            is_possible = lead > (0 if is_close_up else -own.temper)
            self.may_be_covered = bool(is_possible and self.blend.moves_mm(step).mean() > own.least_cover_mm)
            is_proven = lead > own.cover_odds and thickness_mm > own.proven_cover_mm
            if is_proven or (is_fresh and self.may_be_covered and not is_close_up):
                return refusal(Reason.COVERED)
            covariance += own.per_cover * expit(lead / own.temper) * np.outer(step, step)

        seconds = tick.time_s - self._tick.time_s  # none, for the frame that a map was taken in
        self._recall = change.recall.renewed(measured, seconds / own.drift.shared_s)
        self._velocity = self._fitter.step(self._last.fit, fit) * (
            1 / seconds if seconds and self.is_following and not wide else 0
        )
        first_mm, usual_mm = self._misfits_mm or (change.misfit_mm, change.misfit_mm)
        self._misfits_mm = [first_mm, usual_mm + 0.3 * (change.misfit_mm - usual_mm)]
        self._last, self._tick, self.is_following = change.liver, tick, True
        self.fitted, self._change = fitted, covariance
        self._figures = self._figures_of(change.reading, change.misfit_mm)
        is_due = (
            tick.time_s % _WIDE_EXTENSION_S < seconds
            or self._is_growing
            or change.reading.unhidden_share > self._figures["visible_share"] + 0.1
        )
        if self._has_camera and (is_close_up or (is_due and not self.may_be_covered)):
            known = self._reference.known.sum()
            self._reference.extend(tick.frame.points, tick.frame.viewpoint, change.liver)
            self._is_growing = bool(self._reference.known.sum() > known)
        return None

    def _recalled(self, survey: Survey, reading: Reading, ages_s: np.ndarray, has_tf: bool) -> Recall:
        """As if the map's parts had been seen when they were, the oldest first."""
        recall, drift = self._recall, self._own.drift.with_tf.drift if has_tf else self._own.drift.mapped
        groups = [
            group for group in np.array_split(np.argsort(-ages_s), _AGE_GROUPS) if len(group) >= self._own.least_sites
        ]
        for group, seconds in zip(groups, -np.diff([*(np.median(ages_s[each]) for each in groups), 0.0]), strict=True):
            part = self._reference.look(
                survey.points, None, self._last, self._own.gate_mm, np.sort(reading.seen[group])
            )
            recall = recall.plus(Recall.of(self._fitter.fit(part, self._last)))
            recall = recall.loosened(self._drift(drift, seconds))
        return recall._replace(slope=0 * recall.slope)

    def _drift(self, pose: tuple[float, float], seconds: float) -> np.ndarray:
        in_a_second = np.repeat([*pose, self._own.drift.shape], [3, 3, len(self._last.fit.coefficients)])
        return in_a_second * np.sqrt(max(seconds, 0))

    def _missed(self, recall: Recall, sizes: np.ndarray) -> np.ndarray:
        """The covariance of a change that the frames would have missed, given the `sizes` of those that they found."""
        sizes = np.maximum(sizes, self._own.drift.most_shape * (np.arange(len(sizes)) >= 3) + 1e-4)
        precision = np.diag(np.concatenate([np.repeat([1.0, 100.0], 3), sizes]) ** -2.0)
        root = inverse_root(recall.information / self._own.uncertainty**2 + precision)[0].astype(float)
        root[:, :6] *= -1  # The liver moves against the scan.
        covariance = np.zeros_like(self._registered.covariance)
        covariance[: len(root), : len(root)] = root.T @ root
        covariance[:6, :6] += np.diag(self._map_variances)
        return covariance

    def _curled(self, seen: np.ndarray, warp_mm: float) -> np.ndarray:
        """With no tf, a camera's warp curls what is joined up from its frames, and so turns the rest about the view."""
        sites = self._reference.at_rest
        view = sites[seen].mean(axis=0)
        reach_mm = mean_distance(sites[self._reference.known], view)  # Seen from its middle, a map is still curled.
        about_the_view = np.vstack([np.eye(3), cross_matrices(view - self.fitted.pivot)])
        return (self._own.curl * warp_mm * reach_mm) ** 2 * about_the_view @ about_the_view.T

    def _estimate(self, liver: Liver) -> Estimate:
        fit, whole = liver.fit, self._registered
        coefficients = np.concatenate([fit.coefficients, whole.coefficients[len(fit.coefficients) :]])
        return replace(whole, T_scan_preop=invert(fit.T_preop_scan), coefficients=coefficients, dents=liver.dents)

    def _figures_of(self, reading: Reading, misfit_mm: float) -> dict[str, float]:
        known = self._reference.known
        return {
            "seen_share": float(known.mean()),
            "visible_share": len(reading.seen) / max(int(known.sum()), 1),
            "see_through_share": reading.see_through_share,
            "misfit_mm": misfit_mm,
            "noise_mm": float(reading.noise_mm),
        }
