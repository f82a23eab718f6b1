"""The steps that `pipeline.py` takes with a frame, for one patient's liver."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

import numpy as np
from scipy.spatial import KDTree
from scipy.special import expit

from liver_completion_ros.geometry.clouds import Completion, condense
from liver_completion_ros.geometry.cropping import thin
from liver_completion_ros.geometry.transforms import apply, fit_rigid, invert, mean_distance, unit
from liver_completion_ros.geometry.warp import volume_ratios
from liver_completion_ros.patient.bundle import Bundle
from liver_completion_ros.registration.correspondences import build_model, match
from liver_completion_ros.registration.dents import Dent, find_dent
from liver_completion_ros.registration.estimate import Estimate
from liver_completion_ros.registration.estimator import Estimator, Fit, Hypothesis
from liver_completion_ros.registration.gauss_newton import Anchor
from liver_completion_ros.registration.hypotheses import Hypotheses
from liver_completion_ros.registration.null_model import null_log_evidence
from liver_completion_ros.registration.observations import Observations, Rays, is_camera, passing_rays
from liver_completion_ros.registration.prior import Prior
from liver_completion_ros.registration.search.goicp import GoIcpResult, go_icp, warm_up_go_icp
from liver_completion_ros.registration.search.pygoicp import PyGoIcp
from liver_completion_ros.registration.settings import Calibration, RegistrationOptions, usable_calibration
from liver_completion_ros.registration.threads import in_parallel
from liver_completion_ros.registration.verdict import Evidence, Reason, Verdict, judge, too_wide
from liver_completion_ros.segmentation.candidates import Segments

UNSEEDED_POINTS = 150


@dataclass(frozen=True, eq=False)
class Registration:
    verdict: Verdict
    unchecked: Estimate | None = None  # the best estimate, whatever the verdict
    evidence: Evidence | None = None
    liver_points: np.ndarray = field(default_factory=lambda: np.empty((0, 3)))  # those of the frame that were fitted
    search: GoIcpResult | None = None
    seconds: dict[str, float] = field(default_factory=dict)  # for each stage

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
        self._heights(front.points, self.hypotheses.search(front, [])[0])
        null_log_evidence(front, self.settings)

    def observe(self, segments: Segments, group: np.ndarray, in_full: bool = False) -> list[Observations]:
        """A group's points, if they are enough. In full, the rays beside them too, and several subsamples."""
        points, levels, rays = segments.points_of(group), self.settings.levels, Rays()
        if len(points):
            points = points[np.linalg.norm(points - np.median(points[::10], axis=0), axis=1) < self._size_mm]
        if in_full and (camera := segments.viewpoint) is not None:
            rays = passing_rays(points, segments.others(group), camera, levels.outline_rays, levels.free_rays)
        count = levels.subsamples if in_full and len(points) >= 3 * levels.fine.points else 1
        shuffled = [np.random.default_rng(seed).permutation(points) for seed in range(1, count)]
        subsamples = in_parallel(lambda each: condense(each, levels.fine.points), [points, *shuffled])
        if len(subsamples[0]) < self.settings.verdict.least_points or np.ptp(subsamples[0], axis=0).max() < 20:
            return []
        return [
            Observations(each, segments.viewpoint, rays, frame=thin(segments.points, 20_000)) for each in subsamples
        ]

    def seed(self, completion: Completion | None) -> np.ndarray | None:
        """The network's own `T_preop_scan`, from its correspondences."""
        if completion is None or len(completion.points) < UNSEEDED_POINTS:
            return None
        return fit_rigid(completion.points, completion.preop_points)

    def go_icp(self, points: np.ndarray, completion: Completion | None) -> GoIcpResult | None:
        method, search, seed, budget = self.options.method, self.settings.search, None, None
        if method != "no-completion" and search.uses_network:
            if completion is None or (seed := self.seed(completion)) is None:
                return None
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

    def on_liver(self, segments: Segments, candidate: np.ndarray, fit: Fit) -> np.ndarray:
        """The group that a fit takes for the liver. A viewpoint that cannot have seen it is forgotten."""
        heights_mm, normals = self._heights(segments.samples, fit)
        group = segments.on_liver(candidate, heights_mm, normals)
        on, camera = group & (np.abs(heights_mm) < 5), segments.viewpoint
        if camera is not None and on.any() and not is_camera(camera, segments.samples[on], normals[on], group.mean()):
            segments.forget_camera()
        return group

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
        dent = dent._replace(depths_mm=dent.depths_mm + within.dent_mm)
        is_likelier = within.log_evidence - prior.cost > without.log_evidence
        return dent if is_likelier and dent.depths_mm.sum() > prior.least_mm else None

    def _fine(self, observations: Observations) -> Estimator:
        return Estimator(self.model, self.settings, observations, self.settings.levels.fine)

    def estimate(
        self, subsamples: Sequence[Observations], rough: list[Fit], seed: np.ndarray | None
    ) -> tuple[Estimate, Evidence]:
        """The mean of the best pose's fits to each subsample, and the evidence taken at that mean."""
        dent = self._dent(subsamples[0], rough[0])
        first, *others = estimators = [self._fine(each.less(dent)) for each in subsamples]
        near, distant, other_hand = self.hypotheses.kinds(self.hypotheses.refit(first, rough))
        best, anchor = near[0], self._anchor(near[0], seed)
        afresh = Hypothesis(best.explanation, best.T_preop_scan, best.coefficients[: len(rough[0].coefficients)])
        fits = in_parallel(lambda each: self._unfolded(each, afresh if each in others else best, anchor), estimators)
        estimate = fits[0].as_estimate(self.prior)
        estimate = estimate.stepped(np.mean([estimate.step_to(fit.as_estimate(self.prior)) for fit in fits], axis=0))
        T, shape = invert(estimate.T_scan_preop), estimate.coefficients
        if dent:
            dent = dent._replace(depths_mm=dent.depths_mm + np.mean([fit.dent_mm for fit in fits], axis=0))
            estimate = replace(estimate, dent=dent.transformed(T))

        # Two fits differ by their luck in matching small bumps. So the rivals are all fitted to the same
        # correspondences: those of the estimate, and for a cover also those of a fit that allows for one.
        starts = list(zip(estimators, (replace(fit, T_preop_scan=T, coefficients=shape) for fit in fits), strict=True))
        under_cover = first.fit(replace(starts[0][1], explanation=self.settings.explanations.fat, cover_mm=None))
        *rounds, covers = in_parallel(lambda pair: self._compete(*pair), [*starts, (first, under_cover)])
        evidences = {name: fmean(each[name].log_evidence for each in rounds) for name in covers}
        over = {name: evidences["liver"] - each for name, each in evidences.items()}
        for name in "draped", "fat":
            over[name] = (over[name] + covers["liver"].log_evidence - covers[name].log_evidence) / 2
        nulls = in_parallel(lambda each: null_log_evidence(each.observations, self.settings), estimators)
        rescaled, covered = min("smaller", "larger", key=over.__getitem__), min("draped", "fat", key=over.__getitem__)

        off_mm, probes = self.settings.verdict.usual_off_network_mm, self.prior.probes
        if anchor:
            off_mm = mean_distance(apply(anchor.T_preop_scan @ estimate.T_scan_preop, probes), probes)
        places, normals = estimate.move(self.model.vertices[::8]), self.model.normals[::8] @ T[:3, :3]
        evidence = Evidence(
            visible_share=self._visible_share(fits[0]),
            see_through_share=subsamples[0].see_through_share(places, normals, self.settings.verdict.usual_see_through),
            spread_mm=estimate.error_bound_mm(probes).mean(),
            off_network_mm=off_mm,
            is_mirrored=float(best.is_mirrored),
            scale=1 + rounds[0][rescaled].coefficients[0],
            over_other_hand=best.log_evidence - other_hand[0].log_evidence,
            over_elsewhere=best.log_evidence - (distant or other_hand)[0].log_evidence,
            over_rescaled=over[rescaled],
            over_covered=over[covered],
            over_another_liver=over["reshaped"],
            over_any_surface=evidences["liver"] - fmean(nulls),
        )
        alternatives = [(fit, best.log_evidence - fit.log_evidence) for fit in near[1:]] + [(rounds[0]["liver"], 0.0)]
        alternatives += [(rounds[0][rescaled], over[rescaled]), (covers[covered], over[covered])]
        return self._widened(estimate, alternatives, fits), evidence

    def judge(self, estimate: Estimate, evidence: Evidence, targets: np.ndarray | None) -> Verdict:
        targets = self.bundle.anatomy.landmarks.points if targets is None else targets
        bounds_mm = estimate.error_bound_mm(self.prior.probes).mean(), estimate.error_bound_mm(targets).max(initial=0)
        return judge(evidence, self.calibration, bounds_mm, self.options.max_error_bound_mm)

    def too_wide(self, *bounds_mm: float) -> Verdict | None:
        return too_wide(self.calibration, bounds_mm, self.options.max_error_bound_mm)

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

    def _compete(self, estimator: Estimator, start: Fit) -> dict[str, Fit]:
        rivals = self.settings.explanations._asdict()
        return {name: estimator.fit(replace(start, explanation=each), linear=True) for name, each in rivals.items()}

    def _widened(self, estimate: Estimate, alternatives: list[tuple[Fit, float]], fits: list[Fit]) -> Estimate:
        """Its covariance spans each alternative that is this far behind, by its probability."""
        bounds, covariance = self.settings.bounds, estimate.covariance.copy()
        for fit, margin in alternatives:
            step = estimate.step_to(fit.as_estimate(self.prior))
            covariance += expit(-margin / bounds.temper) * np.outer(step, step)
        residual_mm = np.mean([fit.residual_mm for fit in fits])
        covariance[3:6, 3:6] += (bounds.model_error_mm**2 + (bounds.per_residual * residual_mm) ** 2) * np.eye(3)
        return replace(estimate, covariance=self.calibration.bound_scale**2 * covariance)

    def _visible_share(self, fit: Fit) -> float:
        hubs = self.model.vertices[self.model.hubs]
        reach_mm = 0.6 * np.sqrt(self.prior.surface.area_mm2 / len(hubs))
        seen = KDTree(self.model.vertices[fit.vertices[fit.inliers > 0.5]])
        return float(np.mean(seen.query(hubs, distance_upper_bound=reach_mm)[0] < reach_mm))
