"""What each part of `best` is worth. Every variant gets a calibration of its own, from the same held-out scans."""

from collections.abc import Iterable, Iterator
from dataclasses import astuple, replace
from typing import Any, NamedTuple

import numpy as np

from liver_completion_ros.completion.completer import Completer
from liver_completion_ros.evaluation.accuracy import WRONG_MM, trial_of
from liver_completion_ros.evaluation.experiments.study import Findings, Study
from liver_completion_ros.evaluation.experiments.variants import VARIANTS
from liver_completion_ros.evaluation.reports.tables import Table, cell
from liver_completion_ros.evaluation.simulated_rows import SimulatedRows
from liver_completion_ros.evaluation.trials import Row, Trial, Truth
from liver_completion_ros.pipeline import find
from liver_completion_ros.preparation import validation
from liver_completion_ros.preparation.presets import PRESETS
from liver_completion_ros.preparation.workspace import Arrays, Workspace
from liver_completion_ros.registration import calibration
from liver_completion_ros.registration.inference import Evidence
from liver_completion_ros.registration.patch import Patch
from liver_completion_ros.registration.prior import Prior
from liver_completion_ros.registration.registrar import RegistrationOptions
from liver_completion_ros.registration.verdict import Calibration, limits_for, refusal
from liver_completion_ros.simulation.body import Body

STAGES = {"calibrating": 0.35, "trying strangers": 0.15, "testing": 0.5}
_LIVER_ROWS, _OTHER_ROWS = ("paper", "paper-dense"), ("not-liver", "reshaped", "draped")
_CHUNK = 15


class _Scores(NamedTuple):
    """One variant's, for each case of a row."""

    accepted: np.ndarray
    tre_mm: np.ndarray  # whatever the verdict; NaN where the scan is not of this liver
    seconds: np.ndarray


def run(study: Study, work: Workspace) -> Findings:
    size, simulated = study.size, SimulatedRows(study.bundle, study.seed)
    rows = [simulated.row(name, size.ablations) for name in _LIVER_ROWS]
    rows += [*study.measured_rows, *(simulated.row(name, size.side_rows) for name in _OTHER_ROWS)]
    limits = _calibrations(study, work)
    places = [(row, index) for row in rows for index in range(row.cases)]
    found = work.gathered("testing", len(places), _tests, study, places, chunk=_CHUNK)
    by_row = {row.name: {key: each[[at is row for at, _ in places]] for key, each in found.items()} for row in rows}
    scores = {name: dict(_judged(each, limits)) for name, each in by_row.items()}

    livers = {name: each for name, each in scores.items() if np.isfinite(each["best"].tre_mm).all()}
    others = {name: each for name, each in scores.items() if name not in livers}
    tables = [_accuracy(row, scores[row.name]) for row in rows if row.name in livers]
    tables += [_wrongly_accepted(others), _go_icp({name: by_row[name] for name in livers})]
    cases = {row: {name: each._asdict() for name, each in variants.items()} for row, variants in scores.items()}
    return Findings(tables, cases, _figure(livers))


def _calibrations(study: Study, work: Workspace) -> list[Calibration]:
    count = study.size.calibrations
    scans = work.gathered("calibrating", count, _held_out, study, chunk=_CHUNK)
    strangers = work.gathered("trying strangers", max(5 * count // 12, 4), _strangers, study, chunk=_CHUNK)["evidence"]
    limits = []
    for variant in range(len(VARIANTS)):
        columns = (scans[key][:, variant] for key in ("evidence", "errors_mm", "raw_bounds_mm"))
        trials = [calibration.HeldOutFit(Evidence(*figures), *rest) for figures, *rest in zip(*columns, strict=True)]
        wrong = [Evidence(*figures) for figures in strangers[:, variant]]
        limits.append(calibration.calibrate(trials[: count // 2], wrong, trials[count // 2 :]))
    return limits


def _held_out(indices: range, study: Study) -> list[Arrays]:
    bundle, preset = study.bundle, PRESETS[study.bundle.settings["preset"]]
    body, probes = Body(bundle.field, bundle.anatomy.anterior, preset.elements), Prior.from_arrays(bundle.prior).probes
    cases = (validation.held_out_case(body, preset, study.seed, index) for index in indices)
    return _fitted(study, (Trial(c.points, None, 0.0, Truth(probes, c.move(probes))) for c in cases), each_target=True)


def _strangers(indices: range, study: Study) -> list[Arrays]:
    body = Body(study.bundle.field, study.bundle.anatomy.anterior)
    return _fitted(study, (Trial(validation.stranger(body, study.seed, index), None, 0.0, None) for index in indices))


def _tests(indices: range, study: Study, places: list[tuple[Row, int]]) -> list[Arrays]:
    return _fitted(study, (trial_of(row, study.seed, number) for row, number in map(places.__getitem__, indices)))


def _fitted(study: Study, trials: Iterable[Trial], each_target: bool = False) -> list[Arrays]:
    """For each trial, arrays with a row for each variant."""
    completer, fitted = Completer(study.bundle, study.device), []
    registrars = [variant(study.bundle) for variant in VARIANTS.values()]
    for trial in trials:
        completion, truth, items = completer.complete(trial.points, mesh=False), trial.truth, []
        patch = Patch(trial.points, trial.viewpoint)
        for registrar in registrars:
            patch.seconds.clear()
            finding = find(registrar, patch, completion)
            estimate, search, errors_mm = finding.estimate, finding.search, np.full(1, np.nan)
            if truth is not None:
                errors_mm = np.linalg.norm(estimate.move(truth.targets_preop) - truth.targets, axis=1)
            items.append(
                {
                    "evidence": astuple(finding.evidence),
                    "errors_mm": errors_mm if each_target else errors_mm.mean(),
                    "raw_bounds_mm": estimate.error_bound_mm(registrar.prior.probes),
                    "seconds": sum(patch.seconds.values()) - patch.seconds.get("condense", 0.0),
                    "improved": bool(search and search.improved_start),
                    "proven": bool(search and search.proven),
                }
            )
        fitted.append({key: np.array([item[key] for item in items]) for key in items[0]})
    return fitted


def _judged(found: Arrays, limits: list[Calibration]) -> Iterator[tuple[str, _Scores]]:
    """The variants, and then two that differ from `best` in the verdict alone."""

    def scores(variant: int, own: Calibration, **ignored: float) -> _Scores:
        accepted = []
        for figures, raw_mm in zip(found["evidence"][:, variant], found["raw_bounds_mm"][:, variant], strict=True):
            evidence = replace(Evidence(*figures), **ignored)
            applied = limits_for(evidence, own)
            bounds_mm = applied.bound_scale * raw_mm, np.empty(0)
            accepted.append(not refusal(evidence, applied, *bounds_mm, RegistrationOptions.max_error_bound_mm))
        return _Scores(np.array(accepted), found["errors_mm"][:, variant], found["seconds"][:, variant])

    yield from ((name, scores(variant, limits[variant])) for variant, name in enumerate(VARIANTS))
    yield "no waiver", scores(0, replace(limits[0], wide_share=np.inf))
    yield "no check for drapes", scores(0, limits[0], over_bare_liver=0.0)


def _accuracy(row: Row, variants: dict[str, _Scores]) -> Table:
    rows = []
    for name, (accepted, tre_mm, seconds) in variants.items():
        change = tre_mm - variants["best"].tre_mm
        error = change.std(ddof=1) / np.sqrt(len(change)) if len(change) > 1 else None
        rows.append(
            {
                "variant": name,
                "TRE": cell(tre_mm.mean(), ".2f"),
                "against best": f"{change.mean():+.2f} ± {cell(error, '.2f')}",
                "wrong": int(np.sum(tre_mm > WRONG_MM)),
                "accepted": f"{accepted.mean():.0%}",
                "accepted TRE": cell(tre_mm[accepted].mean() if accepted.any() else None, ".2f"),
                "accepted and wrong": int(np.sum(accepted & (tre_mm > WRONG_MM))),
                "seconds": cell(float(np.median(seconds)), ".3f"),
            }
        )
    note = (
        f"{row.cases} cases, {row.description}. TRE is in mm, over all cases whatever the verdict; ± is the standard"
        f" error of the paired difference. Wrong is over {WRONG_MM:.0f} mm. Seconds are the median from Go-ICP to"
        " the evidence, on one busy core."
    )
    return Table(f"Ablation: {row.name}", rows, note)


def _wrongly_accepted(rows: dict[str, dict[str, _Scores]]) -> Table:
    lines = [
        {"variant": name}
        | {row: f"{each[name].accepted.sum()} of {len(each[name].accepted)}" for row, each in rows.items()}
        for name in next(iter(rows.values()))
    ]
    return Table("Ablation: scans that are not of this liver, and were accepted", lines)


def _go_icp(rows: dict[str, Arrays]) -> Table:
    lines = [
        {"row": name, "cases": len(found["proven"])}
        | {"improved its seed": int(found["improved"][:, 0].sum()), "closed its gap": int(found["proven"][:, 0].sum())}
        for name, found in rows.items()
    ]
    return Table("Go-ICP in `best`", lines, "Improved: an RMS at least 1% under that of ICP from the network's pose.")


def _figure(rows: dict[str, dict[str, _Scores]]) -> Any:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.5 * len(rows), 4.5), layout="constrained")
    for axes, (row, variants) in zip(figure.subplots(1, len(rows), squeeze=False)[0], rows.items(), strict=True):
        axes.boxplot([variants[name].tre_mm for name in VARIANTS])
        axes.set(title=row, ylabel="TRE over all cases, mm", yscale="log")
        axes.set_xticks(range(1, len(VARIANTS) + 1), list(VARIANTS), rotation=35, ha="right", fontsize=8)
    return figure
