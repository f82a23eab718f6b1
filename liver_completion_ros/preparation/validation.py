"""Registers held-out simulations with a new bundle: to calibrate it, and to say how well it does."""

from dataclasses import replace
from typing import Any

import numpy as np

from liver_completion_ros.geometry.transforms import apply, fit_rigid, random_rigid, unit
from liver_completion_ros.patient.anatomy import Anatomy
from liver_completion_ros.patient.bundle import FORMAT_VERSION, Bundle
from liver_completion_ros.pipeline import Pipeline
from liver_completion_ros.preparation.presets import Preset
from liver_completion_ros.preparation.streams import calibrate_tracking, track
from liver_completion_ros.preparation.workspace import Arrays, Workspace
from liver_completion_ros.registration.calibration import bound_scale, calibrate_verdict, is_wrong
from liver_completion_ros.registration.settings import Calibration, RegistrationOptions, Settings, to_json
from liver_completion_ros.registration.verdict import Evidence, Reason, judge
from liver_completion_ros.simulation.body import Body
from liver_completion_ros.simulation.cases import FAULTS, frame_cases, patch_case
from liver_completion_ros.simulation.deformations import deform, random_stream
from liver_completion_ros.simulation.negatives import OBJECTS, object_view, reshaping
from liver_completion_ros.simulation.views import Case

# What a bundle must reach on the scans that played no part in its calibration.
_LEAST_ACCEPTED, _MOST_TRE_MM, _MOST_WRONG, _LEAST_COVERAGE = 0.4, 10.0, 0.05, 0.85
_MOST_MEASURED = 60
# The kinds of scan take turns. A frame has any camera, and a table, organs, an instrument or an incision around it.
_TRUE_KINDS = ("sparse", "dense", "frame", "sparse", "frame", "slightly-rescaled")
_FALSE_KINDS = ("frame", "sparse", "dense", "fault", "frame", "object")


def named_targets(anatomy: Anatomy) -> tuple[list[str], np.ndarray]:
    """Each landmark, and the middle of each structure."""
    middles = [np.median(structure.vertices, axis=0) for structure in anatomy.structures.values()]
    names = [*anatomy.landmarks.names, *(f"{name} (centre)" for name in anatomy.structures)]
    return names, np.vstack([anatomy.landmarks.points, *middles])


def calibrated(
    work: Workspace, bundle: Bundle, body: Body, preset: Preset, settings: Settings, label: str = ""
) -> Bundle:
    """The bundle with a calibration for these settings, and its validation. A `label` keeps several apart in `work`."""
    job = _register, bundle, body, preset, settings
    true = work.gathered("validating", preset.held_out, *job, True, label=label)
    false = work.gathered("trying negatives", preset.negatives, *job, False, label=label)
    calibration, figures = calibrate_and_validate(bundle.anatomy, settings, true, false)
    if preset.streams:
        tracked = work.gathered(
            "tracking", preset.streams, track, bundle, body, preset, calibration, chunk=1, label=label
        )
        calibration, figures["tracking"] = calibrate_tracking(calibration, tracked)
    validation = bundle.validation | figures
    return replace(bundle, calibration=to_json(calibration), validation=validation, version=FORMAT_VERSION)


def held_out_case(body: Body, preset: Preset, seed: int, is_true: bool, index: int) -> Case:
    rng = random_stream(seed, "validation", index, 1 + is_true)
    liver, move, kind = body.surface, None, (_TRUE_KINDS if is_true else _FALSE_KINDS)[index % 6]
    if kind == "object":
        return Case(object_view(OBJECTS[index // 6 % len(OBJECTS)], rng))
    if is_true or kind == "fault":
        move = deform(body, preset.loads, seed, "validation", index + index // 6, preset.least_deformation_mm).move
        kind = str(rng.choice(["mirrored", "rescaled", "covered", "fat"])) if kind == "fault" else kind
    else:
        liver = liver.moved(reshaping(body, rng).move)
    if kind in ("sparse", "dense"):
        return patch_case(liver, body.anterior, move, kind == "dense", rng).transformed(random_rigid(rng))
    return next(frame_cases(liver, body.anterior, move, rng, fault=kind if kind in FAULTS else None))


def _register(
    indices: range, bundle: Bundle, body: Body, preset: Preset, settings: Settings, is_true: bool
) -> list[Arrays]:
    """Errors and bounds are of the named targets, and then of points that fill the liver. What is unknown is NaN."""
    pipeline, found = Pipeline(bundle, None, "cpu", Calibration(settings=settings)), []
    targets = np.vstack([named_targets(bundle.anatomy)[1], pipeline.registrar.prior.probes])
    for index in indices:
        case = held_out_case(body, preset, bundle.settings["seed"], is_true, index)
        result = pipeline.register(case.points, case.viewpoint)
        errors_mm = bounds_mm = np.full(len(targets), np.nan)
        if estimate := result.unchecked:
            bounds_mm = estimate.error_bound_mm(targets)
            if case.move:
                errors_mm = np.linalg.norm(estimate.move(targets) - case.move(targets), axis=1)
        evidence = np.array(result.evidence or np.full(len(Evidence._fields), np.nan))
        found.append({"evidence": evidence, "errors_mm": errors_mm, "raw_bounds_mm": bounds_mm} | _view(case, body))
    return found


def _view(case: Case, body: Body) -> Arrays:
    """From where, and at which part of the pre-operative liver, the camera looked."""
    T_preop_scan = fit_rigid(case.move(body.interior), body.interior) if case.move else np.eye(4)
    seen = apply(T_preop_scan, case.points[::20])
    distances_mm = np.abs(body.field(seen))
    aim = np.median(seen[distances_mm <= max(distances_mm.min(), 10)], axis=0)
    eye = aim if case.viewpoint is None else apply(T_preop_scan, case.viewpoint)
    direction = unit(eye - body.interior.mean(axis=0))
    return {"direction": direction, "aim": aim, "visible_share": np.array(case.visible_share)}


def calibrate_and_validate(
    anatomy: Anatomy, settings: Settings, true: Arrays, false: Arrays
) -> tuple[Calibration, dict[str, Any]]:
    """The negatives set the threshold. Some true scans are only measured, and the rest set the bounds."""
    names, count = named_targets(anatomy)[0], len(true["evidence"])
    fitted = count - min(count // 2, _MOST_MEASURED)
    named, landmarks = len(names), len(anatomy.landmarks.names)
    evidence, errors, raw = (np.vstack([true[key], false[key]]) for key in ("evidence", "errors_mm", "raw_bounds_mm"))
    judged = np.column_stack([raw[:, named:].mean(axis=1), raw[:, :landmarks].max(axis=1, initial=0)])
    scans, most_mm = [Evidence(*each) for each in evidence], RegistrationOptions.max_error_bound_mm

    def accepted_by(calibration: Calibration) -> np.ndarray:
        pairs = zip(scans, calibration.bound_scale * judged, strict=True)
        return np.array([judge(each, calibration, bounds, most_mm).code is Reason.OK for each, bounds in pairs])

    others = [Evidence(*each) for each in false["evidence"][np.isnan(false["errors_mm"][:, 0])]]
    calibration, number = calibrate_verdict(scans[:fitted], others, settings), np.arange(len(scans))
    for_bounds = accepted_by(calibration) & (number < fitted)
    calibration = calibration._replace(bound_scale=bound_scale((errors / raw)[for_bounds, named:]))

    accepted, bounds, tre = accepted_by(calibration), calibration.bound_scale * raw, errors[:, named:].mean(axis=1)
    measured = (number >= fitted) & (number < count)
    wrong = accepted & [is_wrong(*pair) for pair in zip(errors[:, named:], bounds[:, named:], strict=True)]

    def mean(values: np.ndarray) -> float | None:
        return float(values[accepted & measured].mean()) if (accepted & measured).any() else None

    figures = {
        "cases": int(measured.sum()),
        "accepted_share": float(accepted[measured].mean()),
        "mean_tre_mm": mean(tre),
        "wrong_share": float(wrong[number >= fitted].mean()),
        "coverage": mean((errors <= bounds)[:, named:]),
        "mean_bound_mm": mean(bounds[:, named:]),
    }
    targets = [
        {"name": name, "tre_mm": mean(error), "bound_mm": mean(bound), "coverage": mean(error <= bound)}
        for name, error, bound in zip(names, errors.T, bounds.T, strict=False)
    ]
    views = [
        {key: true[key][i].round(3).tolist() for key in ("direction", "aim", "visible_share")}
        | {"accepted": bool(accepted[i]), "tre_mm": round(float(tre[i]), 2) if accepted[i] else None}
        for i in range(count)
    ]
    reason = _failure(figures)
    return calibration, {"passed": not reason, "reason": reason, **figures, "targets": targets, "views": views}


def _failure(figures: dict[str, Any]) -> str:
    if figures["accepted_share"] < _LEAST_ACCEPTED:
        return f"only {figures['accepted_share']:.0%} of held-out scans were accepted, not {_LEAST_ACCEPTED:.0%}"
    if figures["mean_tre_mm"] > _MOST_TRE_MM:
        return f"the held-out error is {figures['mean_tre_mm']:.1f} mm, and may be {_MOST_TRE_MM:.0f} mm at most"
    if figures["coverage"] < _LEAST_COVERAGE:
        return f"the error bounds held only {figures['coverage']:.0%} of held-out targets"
    if figures["wrong_share"] > _MOST_WRONG:
        return f"{figures['wrong_share']:.0%} of held-out scans and negatives were given a wrong pose"
    return ""
