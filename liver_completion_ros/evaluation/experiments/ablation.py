"""What each part of `best` is worth. Every variant is calibrated as a bundle is, on the same held-out scans."""

from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from liver_completion_ros.evaluation.accuracy import trial_of
from liver_completion_ros.evaluation.experiments.study import Findings, Study
from liver_completion_ros.evaluation.outcomes import our_method
from liver_completion_ros.evaluation.simulated_rows import SimulatedRows
from liver_completion_ros.evaluation.trials import Row
from liver_completion_ros.patient.bundle import Bundle
from liver_completion_ros.pipeline import Pipeline
from liver_completion_ros.preparation.presets import PRESETS
from liver_completion_ros.preparation.validation import calibrated
from liver_completion_ros.preparation.workspace import Arrays, Workspace
from liver_completion_ros.registration.settings import RegistrationOptions, Settings
from liver_completion_ros.reports.tables import Table, cell
from liver_completion_ros.simulation.body import Body

STAGES = {"validating": 0.3, "trying negatives": 0.3, "testing": 0.4}  # for each variant in turn
_LIVER_ROWS, _OTHER_ROWS = ("paper", "paper-dense", "stereo"), ("reshaped", "covered", "fat")


def _changed(**groups: dict[str, Any]) -> Settings:
    usual = Settings()
    return usual._replace(**{name: getattr(usual, name)._replace(**changes) for name, changes in groups.items()})


_LEVELS = Settings().levels
VARIANTS = {
    "best": Settings(),
    "no network": _changed(search={"uses_network": False}),
    "no Go-ICP": _changed(search={"go_icp_budget": 0}),
    "no deformation": _changed(levels={name: getattr(_LEVELS, name)._replace(modes=0) for name in _LEVELS._fields[:3]}),
    "no rays": _changed(levels={"outline_rays": 0, "free_rays": 0}),
    "one grade of camera": _changed(camera={"grades": Settings().camera.grades[1:2]}),
    "no heavy tails": _changed(noise={"tails": 1e3}, camera={"blotch_tails": 1e6}),
    "no dents": _changed(dent={"least_mm": 1e3}),
    "no edge of a cover": _changed(cover_edge={"cost": 1e3}),
    "one subsample": _changed(levels={"subsamples": 1}),
}


def run(study: Study, work: Workspace) -> Findings:
    size, simulated, bundle = study.size, SimulatedRows(study.bundle, study.seed), study.bundle
    livers = [simulated.row(name, size.ablations) for name in _LIVER_ROWS] + list(study.measured_rows)
    rows = livers + [simulated.row(name, size.side_rows) for name in _OTHER_ROWS]
    places = [(row, index) for row in rows for index in range(row.cases)]
    preset = replace(
        PRESETS[bundle.settings["preset"]], held_out=size.calibrations, negatives=size.calibrations, streams=0
    )
    body, cases = Body(bundle.field, bundle.anatomy.anterior, preset.elements), dict[str, dict[str, Arrays]]()
    for name, settings in list(VARIANTS.items())[: size.variants]:
        variant = calibrated(work, bundle, body, preset, settings, name)
        found = work.gathered("testing", len(places), _test, variant, study, places, chunk=15, label=name)
        for row in rows:
            own = np.array([at is row for at, _ in places])
            cases.setdefault(row.name, {})[name] = {key: each[own] for key, each in found.items()}
    livers = [row for row in livers if np.isfinite(cases[row.name]["best"]["tre_mm"]).any()]
    wrong = [
        {"variant": name}
        | {row: f"{each[name]['wrong'].sum()} of {len(each[name]['wrong'])}" for row, each in cases.items()}
        for name in cases[rows[0].name]
    ]
    tables = [_accuracy(row, cases[row.name]) for row in livers]
    tables.append(Table("Ablation: wrong poses that were accepted", wrong))
    return Findings(tables, cases, _figure({row.name: cases[row.name] for row in livers}))


def _test(indices: range, bundle: Bundle, study: Study, places: list[tuple[Row, int]]) -> list[Arrays]:
    method = our_method(Pipeline(bundle, RegistrationOptions(allow_unvalidated=True), study.device))
    outcomes = [method(trial_of(row, study.seed, number)) for row, number in map(places.__getitem__, indices)]
    figures = [(o.accepted, o.is_wrong, o.seconds, np.array(o.unchecked_tre_mm, float)) for o in outcomes]
    return [dict(zip(("accepted", "wrong", "seconds", "tre_mm"), map(np.array, each), strict=True)) for each in figures]


def _accuracy(row: Row, variants: dict[str, Arrays]) -> Table:
    rows = []
    for name, found in variants.items():
        both = found["accepted"] & variants["best"]["accepted"]
        change = (found["tre_mm"] - variants["best"]["tre_mm"])[both]
        line = {"variant": name, "accepted": f"{found['accepted'].mean():.0%}"}
        line["TRE"] = cell(found["tre_mm"][found["accepted"]].mean() if found["accepted"].any() else None, ".2f")
        if both.sum() > 1:
            line["against best"] = f"{change.mean():+.2f} ± {change.std(ddof=1) / np.sqrt(both.sum()):.2f}"
        rows.append(line | {"seconds": cell(float(np.median(found["seconds"])), ".2f")})
    note = (
        f"{row.cases} cases, {row.description}. TRE is in mm, over the accepted cases. Against best: the paired"
        " difference and its standard error, over the cases that both accept. Seconds are the median on one busy core."
    )
    return Table(f"Ablation: {row.name}", rows, note)


def _figure(rows: dict[str, dict[str, Arrays]]) -> Any:
    figure = Figure(figsize=(4.5 * max(len(rows), 1), 4.5), layout="constrained")
    for number, (row, variants) in enumerate(rows.items(), 1):
        axes = figure.add_subplot(1, len(rows), number)
        axes.boxplot([each["tre_mm"][np.isfinite(each["tre_mm"])] for each in variants.values()])
        axes.set(title=row, ylabel="TRE over all cases, mm", yscale="log")
        axes.set_xticks(range(1, len(variants) + 1), list(variants), rotation=35, ha="right", fontsize=8)
    return figure
