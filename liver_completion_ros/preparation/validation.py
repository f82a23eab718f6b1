"""Registers held-out simulations with a new bundle: to calibrate it, and to say how well it does."""

from dataclasses import astuple
from typing import Any

import numpy as np

from liver_completion_ros.completion.completer import Completer
from liver_completion_ros.geometry.transforms import unit
from liver_completion_ros.patient.anatomy import Anatomy
from liver_completion_ros.patient.bundle import Bundle
from liver_completion_ros.pipeline import find
from liver_completion_ros.preparation.presets import Preset
from liver_completion_ros.preparation.workspace import Arrays
from liver_completion_ros.registration.calibration import HeldOutFit, calibrate
from liver_completion_ros.registration.inference import DISTANT_MM, Evidence
from liver_completion_ros.registration.patch import Patch
from liver_completion_ros.registration.registrar import Finding, Registrar, RegistrationOptions
from liver_completion_ros.registration.verdict import Calibration, limits_for, refusal
from liver_completion_ros.simulation.body import Body
from liver_completion_ros.simulation.cases import VIEWS, Case, simulated_case
from liver_completion_ros.simulation.deformations import deform, random_stream
from liver_completion_ros.simulation.impostors import stranger_view

# What a bundle must reach on the scans that played no part in its calibration.
_LEAST_ACCEPTED, _MOST_TRE_MM, _MOST_WRONG, _LEAST_COVERAGE = 0.4, 10.0, 0.05, 0.75
_SCAN_STREAM, _STRANGER_STREAM = 1, 2


def named_targets(anatomy: Anatomy) -> tuple[list[str], np.ndarray]:
    """Each landmark, and the middle of each structure."""
    middles = [np.median(structure.vertices, axis=0) for structure in anatomy.structures.values()]
    names = [*anatomy.landmarks.names, *(f"{name} (centre)" for name in anatomy.structures)]
    return names, np.vstack([anatomy.landmarks.points, *middles])


def held_out_case(body: Body, preset: Preset, seed: int, index: int) -> Case:
    rng = random_stream(seed, "validation", index, _SCAN_STREAM)
    warp = deform(body, preset.loads, seed, "validation", index, preset.least_deformation_mm)
    return simulated_case(body, warp, VIEWS[rng.integers(len(VIEWS))], rng)


def stranger(body: Body, seed: int, index: int) -> np.ndarray:
    return stranger_view(body, index, random_stream(seed, "validation", index, _STRANGER_STREAM)).points


def held_out_scans(indices: range, body: Body, bundle: Bundle, preset: Preset, seed: int) -> list[Arrays]:
    finder, found = _Finder(bundle), []
    targets = np.vstack([named_targets(bundle.anatomy)[1], finder.registrar.prior.probes])
    for index in indices:
        case = held_out_case(body, preset, seed, index)
        finding, aim = finder.find(case.points), np.median(case.view.points, axis=0)
        found.append(
            {
                "evidence": np.array(astuple(finding.evidence)),
                "errors_mm": np.linalg.norm(finding.estimate.move(targets) - case.move(targets), axis=1),
                "raw_bounds_mm": finding.estimate.error_bound_mm(targets),
                "direction": unit(case.view.viewpoint - body.interior.mean(axis=0)),
                "aim": aim,
                "visible_share": np.array(case.view.visible_share),
            }
        )
    return found


def stranger_scans(indices: range, body: Body, bundle: Bundle, seed: int) -> list[Arrays]:
    finder = _Finder(bundle)
    return [{"evidence": np.array(astuple(finder.find(stranger(body, seed, index)).evidence))} for index in indices]


def calibrate_and_validate(anatomy: Anatomy, scans: Arrays, strangers: Arrays) -> tuple[Calibration, dict[str, Any]]:
    """A third of the scans sets the thresholds, a third the bounds, and the last third is only measured."""
    names, count = named_targets(anatomy)[0], len(scans["evidence"])
    named, landmarks = len(names), len(anatomy.landmarks.names)
    errors, raw_bounds = scans["errors_mm"], scans["raw_bounds_mm"]
    trials = [
        HeldOutFit(Evidence(*scans["evidence"][i]), errors[i, named:], raw_bounds[i, named:]) for i in range(count)
    ]
    limits = calibrate(
        trials[: count // 3], [Evidence(*row) for row in strangers["evidence"]], trials[count // 3 : 2 * count // 3]
    )

    own_limits, most_mm = [limits_for(t.evidence, limits) for t in trials], RegistrationOptions.max_error_bound_mm
    bounds = np.array([own.bound_scale for own in own_limits])[:, None] * raw_bounds
    accepted = np.array(
        [
            not refusal(trial.evidence, own, b[named:], b[:landmarks], most_mm)
            for trial, own, b in zip(trials, own_limits, bounds, strict=True)
        ]
    )
    measured = np.arange(count) >= 2 * count // 3
    counted, tre = accepted & measured, errors[:, named:].mean(axis=1)

    def mean(values: np.ndarray) -> float | None:
        return float(values[counted].mean()) if counted.any() else None

    figures = {
        "accepted_share": float(accepted[measured].mean()),
        "mean_tre_mm": mean(tre),
        "wrong_share": mean(tre > DISTANT_MM),
        "coverage": mean((errors <= bounds)[:, named:]),
        "mean_bound_mm": mean(bounds[:, named:]),
    }
    reason = _failure(figures)
    return limits, {
        "passed": not reason,
        "reason": reason,
        "cases": int(measured.sum()),
        **figures,
        "targets": [
            {"name": name, "tre_mm": mean(error), "bound_mm": mean(bound), "coverage": mean(error <= bound)}
            for name, error, bound in zip(names, errors.T, bounds.T, strict=False)
        ],
        "views": [
            {key: scans[key][i].round(3).tolist() for key in ("direction", "aim", "visible_share")}
            | {"accepted": bool(accepted[i]), "tre_mm": round(float(tre[i]), 2) if accepted[i] else None}
            for i in range(count)
        ],
    }


def _failure(figures: dict[str, Any]) -> str:
    if figures["accepted_share"] < _LEAST_ACCEPTED:
        return (
            f"only {figures['accepted_share']:.0%} of held-out scans were accepted, and {_LEAST_ACCEPTED:.0%} must be"
        )
    if figures["mean_tre_mm"] > _MOST_TRE_MM:
        return f"the held-out error is {figures['mean_tre_mm']:.1f} mm, and may be {_MOST_TRE_MM:.0f} mm at most"
    if figures["wrong_share"] > _MOST_WRONG:
        return f"{figures['wrong_share']:.0%} of accepted held-out scans were over {DISTANT_MM:.0f} mm off"
    if figures["coverage"] < _LEAST_COVERAGE:
        return f"the error bounds held only {figures['coverage']:.0%} of held-out targets"
    return ""


class _Finder:
    """The pipeline up to the verdict, which an uncalibrated bundle cannot give."""

    def __init__(self, bundle: Bundle) -> None:
        self._completer, self.registrar = Completer(bundle, "cpu"), Registrar(bundle)

    def find(self, points: np.ndarray) -> Finding:
        return find(self.registrar, Patch(points), self._completer.complete(points, mesh=False))
