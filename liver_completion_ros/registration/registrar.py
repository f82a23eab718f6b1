"""The steps that `pipeline.py` takes with a frame, for one patient's liver."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from scipy.spatial import KDTree
from scipy.special import expit

from liver_completion_ros.geometry.clouds import Completion, condense, spread_evenly
from liver_completion_ros.geometry.threads import in_parallel, one_blas_thread, together
from liver_completion_ros.geometry.transforms import apply, fit_rigid, invert, lengths, mean_distance, unit
from liver_completion_ros.geometry.warp import volume_ratios
from liver_completion_ros.patient.bundle import Bundle
from liver_completion_ros.patient.probe import Probe
from liver_completion_ros.registration.completion_fit import agrees, fit_completion
from liver_completion_ros.registration.correspondences import build_model, deformed, match
from liver_completion_ros.registration.dents import Dent, find_dent
from liver_completion_ros.registration.estimate import Estimate
from liver_completion_ros.registration.estimator import BROAD, FINE, Estimator, Fit, Hypothesis
from liver_completion_ros.registration.gauss_newton import Anchor
from liver_completion_ros.registration.hypotheses import Hypotheses, Kinds
from liver_completion_ros.registration.least_squares import inverse_root
from liver_completion_ros.registration.null_model import null_log_evidence
from liver_completion_ros.registration.observations import Observations, Rays, passing_rays
from liver_completion_ros.registration.prior import Prior
from liver_completion_ros.registration.probing import Probed
from liver_completion_ros.registration.rivals import Rival, Rivals, compete
from liver_completion_ros.registration.search.goicp import GoIcpResult, go_icp, warm_up_go_icp
from liver_completion_ros.registration.search.pygoicp import PyGoIcp
from liver_completion_ros.registration.settings import Calibration, RegistrationOptions, usable_calibration
from liver_completion_ros.registration.verdict import Evidence, Reason, Verdict, judge
from liver_completion_ros.segmentation.candidates import Segments, explained_points

UNSEEDED_POINTS = 150


@dataclass(frozen=True, eq=False)
class Registration:
    verdict: Verdict
    unchecked: Estimate | None = None  # the best estimate, whatever the verdict
    evidence: Evidence | None = None
    liver_points: np.ndarray = field(default_factory=lambda: np.empty((0, 3)))  # those of the frame that were fitted
    has_camera: bool = False  # whether they can have been seen from the viewpoint
    search: GoIcpResult | None = None
    seconds: dict[str, float] = field(default_factory=dict)  # for each stage
    probed: Probed | None = None  # if probe points were fitted

    @property
    def accepted(self) -> bool:
        return self.verdict.code is Reason.OK

    @property
    def estimate(self) -> Estimate | None:
        return self.unchecked if self.accepted else None


class Registrar:
    """It holds no state between its steps, so threads may share one."""

    def __init__(
        self, bundle: Bundle, options: RegistrationOptions | None = None, calibration: Calibration | None = None
    ) -> None:
        """A `calibration` takes the place of the bundle's, for making one."""
        self.bundle, self.options = bundle, options or RegistrationOptions()
        self.calibration = calibration or usable_calibration(bundle, self.options.allow_unvalidated)
        self.settings, self.prior = self.calibration.settings, Prior.from_arrays(bundle.prior)
        self.model = build_model(self.prior, bundle.field)
        self.hypotheses = Hypotheses(self.prior, self.model, bundle.field, bundle.anatomy.anterior, self.settings)
        self.sites = spread_evenly(self.model.vertices, self.settings.tracking.sites)
        self._in_tissue = self.prior.grid.differentiation(self.prior.interior)
        self._size_mm = float(np.linalg.norm(np.ptp(self.prior.surface.vertices, axis=0)))
        self._pygoicp = None
        if self.options.solver == "pygoicp":
            self._pygoicp = PyGoIcp(bundle.anatomy.liver.sample(25_000, np.random.default_rng(0))[0])

    def warm_up(self) -> None:
        """Compiles or loads every kernel, so that the first scan does not wait for it."""
        vertices = self.prior.surface.vertices
        front = Observations(condense(vertices[np.argsort(-vertices @ self.bundle.anatomy.anterior)[:1000]], 120))
        warm_up_go_icp(self.bundle.field)
        coarse = self.hypotheses.estimator(front, self.settings.levels.coarse)
        self._heights(front.points, coarse.fit(Hypothesis(self.settings.explanations.liver, np.eye(4))))
        null_log_evidence(front, self.settings)
        deformed(self.model, self.sites, np.zeros(0))
        inverse_root(np.eye(1))

    def observe(self, segments: Segments, group: np.ndarray, probe: Probe | None = None) -> Observations | None:
        """A group's points, if they are enough."""
        points = condense(self._within_reach(segments.points_of(group)), self.settings.levels.fine.points)
        if len(points) < self.settings.verdict.least_points or np.ptp(points, axis=0).max() < 20:
            return None
        return Observations(points, segments.view, probe=probe)

    def subsamples(self, segments: Segments, group: np.ndarray, first: Observations, most: int) -> list[Observations]:
        """`first`, and further subsamples of a dense group's points, with the rays beside them."""
        points, levels, view = self._within_reach(segments.points_of(group)), self.settings.levels, segments.view

        def beside() -> Rays:
            if view is None:
                return Rays()
            return passing_rays(points, segments.others(group), view.viewpoint, levels.outline_rays, levels.free_rays)

        def drawn(seed: int) -> np.ndarray:
            return condense(points[np.random.default_rng(seed).permutation(len(points))], levels.fine.points)

        seeds = range(1, most if len(points) >= 3 * levels.fine.points else 1)
        rays, *others = together(beside, *(partial(drawn, seed) for seed in seeds))
        return [Observations(each, view, rays, probe=first.probe) for each in (first.points, *others)]

    def _within_reach(self, points: np.ndarray) -> np.ndarray:
        if len(points) == 0:
            return points
        return points[lengths(points - np.median(points[::10], axis=0)) < self._size_mm]

    def seed(self, completion: Completion | None) -> np.ndarray | None:
        """The network's own `T_preop_scan`, from its correspondences."""
        if completion is None or len(completion.points) < UNSEEDED_POINTS:
            return None
        return fit_rigid(completion.points, completion.preop_points)

    def fit_completion(self, completion: Completion, measured: np.ndarray) -> Completion:
        """Moved onto the measured points. It has no mesh if that still disagrees with them."""
        if len(completion.points) == 0:
            return replace(completion, mesh=None)
        measured = condense(measured, self.settings.levels.fine.points)
        if self.bundle.settings["network"]["matcher_width"]:  # The published network gives no positions to start from.
            with one_blas_thread(), suppress(np.linalg.LinAlgError):
                completion = fit_completion(completion, measured, self.bundle.field, self._fit_in_place)
        return completion if completion.mesh and agrees(completion.mesh, measured) else replace(completion, mesh=None)

    def _fit_in_place(self, points: np.ndarray) -> Estimate:
        """To points that the network has put near the pre-operative surface."""
        seen, settings, start = Observations(points), self.settings, np.eye(4)
        estimator = self.hypotheses.estimator(seen, settings.levels.middle)
        dent = self._dent(seen, rough := estimator.fit(Hypothesis(settings.explanations.liver, start)))
        return self._mean([self._fine(seen.less(dent)).fit(rough, self._anchor(rough, start))], dent)

    def go_icp(self, points: np.ndarray, completion: Completion | None, seed: np.ndarray | None) -> GoIcpResult | None:
        method, search, budget = self.options.method, self.settings.search, None
        if method != "no-completion" and search.uses_network:
            if completion is None or seed is None:
                return None
            if method == "paper":
                completion = self.fit_completion(replace(completion, mesh=None), points)
            points = completion.points
        if method == "best":
            points, budget = points[: search.go_icp_points], search.go_icp_budget
        else:
            points, seed = points[:UNSEEDED_POINTS], None
        if self._pygoicp is not None:
            return self._pygoicp.register(points, seed, deadline_s=self.options.deadline_s)
        if budget == 0:
            return None
        return go_icp(points, self.bundle.field, seed, budget=budget, deadline_s=self.options.deadline_s)

    def on_liver(
        self, segments: Segments, candidate: np.ndarray, fits: list[Fit]
    ) -> tuple[Segments, np.ndarray, float]:
        """The frame, the group of it that the best fit takes for the liver, and how many samples speak for that."""
        heights_mm, normals = self._heights(segments.samples, fits[0])
        group = segments.on_liver(candidate, heights_mm, normals)
        # A cloud with little but the liver in it may have been made anywhere, so its origin need not be a camera.
        if segments.view and group.mean() >= 0.8:
            on = group & (np.abs(heights_mm) < 5)
            if (((segments.view.viewpoint - segments.samples) * normals).sum(axis=1)[on] > 0).sum() <= 0.95 * on.sum():
                segments = segments.without_camera()
        solid = (1 - self.hypotheses.see_through_shares(segments.view, fits[:1], 400)[0]) ** 4
        # A round organ fits many parts of a liver, and so none of them far better than the rest.
        kinds = self.hypotheses.kinds(fits)
        distinct = np.sqrt(np.clip((min(kinds.margin(kinds.distant), kinds.margin(kinds.other_hand)) + 3) / 60, 0, 1))
        return segments, group, explained_points(group.sum(), heights_mm[group], 8.0) * solid * distinct

    def _heights(self, points: np.ndarray, fit: Fit) -> tuple[np.ndarray, np.ndarray]:
        """Above the fitted liver, or inf for points far from it; and its normals there, in the scan's frame."""
        points, heights, normals = apply(fit.T_preop_scan, points), np.full(len(points), np.inf), np.zeros_like(points)
        near, facing = self.bundle.field(points) < 50, unit(fit.inliers @ self.model.normals[fit.vertices])
        unknown = np.full(near.sum(), -1)
        heights[near], normals[near] = match(self.model, points[near], fit.coefficients, facing, unknown, True)
        return heights, normals @ fit.T_preop_scan[:3, :3]

    def _dent(self, observations: Observations, rough: Fit) -> Dent | None:
        """One that the evidence asks for."""
        prior, (heights_mm, normals) = self.settings.dent, self._heights(observations.points, rough)
        if (dent := find_dent(observations.points, np.minimum(heights_mm, 3.0), normals, prior.least_mm)) is None:
            return None
        without, within = in_parallel(lambda each: self._fine(each).fit(rough), [observations, observations.less(dent)])
        dent = dent.deepened(within.dent_mm)
        is_likelier = within.log_evidence - prior.cost > without.log_evidence
        return dent if is_likelier and dent.deepest_mm > prior.least_mm else None

    def _fine(self, observations: Observations) -> Estimator:
        return self.hypotheses.estimator(observations, self.settings.levels.fine)

    def estimate(
        self, subsamples: Sequence[Observations], rough: list[Fit], seed: np.ndarray | None
    ) -> tuple[Estimate, Evidence]:
        """The mean of the best pose's fits to each subsample, and the evidence taken at that mean."""
        dent = self._dent(subsamples[0], rough[0])
        estimators = in_parallel(lambda each: self._fine(each.less(dent)), subsamples)
        kinds = self.hypotheses.decide(estimators[0], rough)
        best, anchor = kinds.near[0], self._anchor(kinds.near[0], seed)
        afresh = Hypothesis(best.explanation, best.T_preop_scan, best.coefficients[: len(rough[0].coefficients)])
        starts = [(each, afresh if number else best) for number, each in enumerate(estimators)]
        fits = in_parallel(lambda pair: self._unfolded(*pair, anchor), starts)
        estimate = self._mean(fits, dent)
        T = invert(estimate.T_scan_preop)
        fits = [replace(fit, T_preop_scan=T, coefficients=estimate.coefficients) for fit in fits]
        rivals = compete(estimators, fits, self.settings)
        others = [Rival(fit, best.log_evidence - fit.log_evidence) for fit in kinds.near[1:]]
        widened = self._widened(estimate, [*others, rivals.rescaled, rivals.covered, rivals.partly_covered], fits)
        off_mm, probes = self.settings.verdict.usual_off_network_mm, self.prior.probes
        if anchor:
            off_mm = mean_distance(apply(anchor.T_preop_scan @ estimate.T_scan_preop, probes), probes)
        return widened, self._evidence(subsamples[0], fits, estimate.dents, off_mm, kinds, rivals)

    def _evidence(
        self, seen: Observations, fits: list[Fit], dents: Sequence[Dent], off_mm: float, kinds: Kinds, rivals: Rivals
    ) -> Evidence:
        usual, fit = self.settings.verdict, fits[0]
        through = float(self.hypotheses.see_through_shares(seen.view, [fit], None, dents)[0])
        probing = self.settings.probing
        support, by_chance = (
            self.hypotheses.support(fit, seen, mm) for mm in (probing.fit_error_mm, probing.other_liver_mm)
        )
        return Evidence(
            visible_share=self._visible_share(fit),
            # Where nothing is seen behind the liver, a mask may have taken the proof away.
            see_through_share=through if len(seen.rays.places) else max(through, usual.usual_see_through),
            deformation=float(np.exp(np.log([each.scales[[BROAD, FINE]] for each in fits]).mean())),
            off_network_mm=off_mm,
            is_mirrored=float(fit.is_mirrored),
            scale=1 + rivals.rescaled.fit.coefficients[0],
            over_other_hand=kinds.margin(kinds.other_hand),
            over_elsewhere=kinds.margin(kinds.distant),
            over_rescaled=rivals.rescaled.margin,
            over_covered=min(rivals.covered.margin, rivals.partly_covered.margin),
            over_another_liver=rivals.over_another_liver,
            over_any_surface=rivals.over_any_surface + max(support, 0),
            landmarks=max(support - by_chance, 0),
        )

    def _mean(self, fits: list[Fit], dent: Dent | None) -> Estimate:
        first = fits[0].as_estimate(self.prior)
        mean = first.stepped(np.mean([first.step_to(fit.as_estimate(self.prior)) for fit in fits], axis=0))
        if dent is None:
            return mean
        dent = dent.deepened(np.mean([fit.dent_mm for fit in fits], axis=0))
        return replace(mean, dents=(dent.transformed(invert(mean.T_scan_preop)),))

    def judge(self, estimate: Estimate, evidence: Evidence, targets: np.ndarray | None) -> Verdict:
        targets = self.bundle.anatomy.landmarks.points if targets is None else targets
        return judge(evidence, self.calibration, self.bounds_mm(estimate, targets), self.options.max_error_bound_mm)

    def bounds_mm(self, estimate: Estimate, targets: np.ndarray) -> tuple[float, float]:
        """The mean over the liver, and the widest of any target."""
        return estimate.error_bound_mm(self.prior.probes).mean(), estimate.error_bound_mm(targets).max(initial=0)

    def _anchor(self, fit: Fit, seed: np.ndarray | None) -> Anchor | None:
        """The network knows from a scan's border what its shape leaves open. If it disagrees, it counts less."""
        if seed is None or fit.is_mirrored:
            return None
        own = fit.as_estimate(self.prior)
        surprise = own.step_to(replace(own, T_scan_preop=invert(seed)))[:6]
        covariance = np.diag(np.repeat(self.settings.shape.network_error, 3) ** 2)
        chi2 = surprise @ np.linalg.solve(2 * own.covariance[:6, :6] + covariance, surprise)  # under 12 at 94%
        return Anchor(seed, np.linalg.inv(covariance) / max(chi2 / 12, 1) ** 2)

    def _unfolded(self, estimator: Estimator, start: Hypothesis, anchor: Anchor | None) -> Fit:
        for softness in 1, 1 / 2, 1 / 4, 1 / 8:
            fit = estimator.fit(replace(start, explanation=start.explanation._replace(deformation=softness)), anchor)
            slopes = self._in_tissue @ self.prior.warp(fit.coefficients).displacements
            if volume_ratios(slopes).min() > self.settings.shape.least_volume_ratio:
                break
        return fit

    def _widened(self, estimate: Estimate, alternatives: list[Rival], fits: list[Fit]) -> Estimate:
        """Its covariance spans each alternative that is this far behind, by its probability."""
        bounds, covariance = self.settings.bounds, estimate.covariance.copy()
        for fit, margin, spread in alternatives:
            step = estimate.step_to(fit.as_estimate(self.prior))
            covariance += spread * expit(-margin / bounds.temper) * np.outer(step, step)
        left_mm = bounds.per_residual * np.mean([fit.residual_mm for fit in fits])
        bent_mm = bounds.per_deformation * mean_distance(estimate.warp.move(self.prior.probes), self.prior.probes)
        variance, scale = bounds.model_error_mm**2 + left_mm**2 + bent_mm**2 / 3, self.calibration.bound_scale
        covariance[3:6, 3:6] += variance * np.eye(3)
        return replace(estimate, covariance=scale**2 * covariance, model_error_mm=scale * np.sqrt(variance))

    def _visible_share(self, fit: Fit) -> float:
        hubs = self.model.vertices[self.model.hubs]
        reach_mm = 0.6 * np.sqrt(self.prior.surface.area_mm2 / len(hubs))
        seen = KDTree(self.model.vertices[fit.vertices[fit.inliers > 0.5]])
        return float(np.mean(seen.query(hubs, distance_upper_bound=reach_mm)[0] < reach_mm))
