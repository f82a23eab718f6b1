"""Runs experiments into a folder. After any stop, the same call goes on from the work that was saved."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from liver_completion_ros.completion.device import choose_device
from liver_completion_ros.errors import InputError
from liver_completion_ros.evaluation.accuracy import trial_of
from liver_completion_ros.evaluation.experiments import ablation, completion, registration
from liver_completion_ros.evaluation.experiments.study import Study
from liver_completion_ros.files import written_whole
from liver_completion_ros.preparation.progress import StageProgress
from liver_completion_ros.preparation.workspace import holds_other_work, workspace_for
from liver_completion_ros.registration.registrar import Registrar
from liver_completion_ros.registration.settings import RegistrationOptions
from liver_completion_ros.reports.tables import Table

EXPERIMENTS = {"registration": registration, "ablation": ablation, "completion": completion}  # the quickest first


def run_experiments(names: Sequence[str], study: Study, out: Path, overwrite: bool) -> Iterator[dict[str, Any]]:
    """Each experiment's results, as in `out/NAME.json`. Those that the same study has finished are only read."""
    if unknown := [name for name in names if name not in (*EXPERIMENTS, "all")]:
        raise InputError(f"experiment {unknown[0]!r}: choose among {', '.join(EXPERIMENTS)} and all")
    # A bad device or solver is named now, and not by a worker in an hour.
    choose_device(study.device)
    Registrar(study.bundle, RegistrationOptions(solver=study.solver, allow_unvalidated=True))
    keys = {name: _fingerprint(name, study) for name in EXPERIMENTS if name in names or "all" in names}
    for name, key in keys.items():
        written = any((out / f"{name}.{suffix}").exists() for suffix in ("json", "md", "png"))
        resumable = (out / f"{name}.partial").exists() or _finished(out, name, key)
        if not overwrite and (holds_other_work(out / name, key) or (written and not resumable)):
            raise InputError(f"{out}: holds a `{name}` of another study, left as it is; --overwrite replaces it")
    for name, key in keys.items():
        if not _finished(out, name, key):
            _run(name, key, study, out)
        yield json.loads((out / f"{name}.json").read_bytes())


def as_text(results: dict[str, Any]) -> str:
    title = "# The {experiment} experiment: bundle {bundle}, seed {seed}".format(**results)
    return "\n\n".join([title, *(Table(**table).as_text() for table in results["tables"])])


def _run(name: str, key: str, study: Study, out: Path) -> None:
    experiment = EXPERIMENTS[name]
    with closing(StageProgress(experiment.STAGES)) as progress, workspace_for(out / name, key, progress) as work:
        tables, cases, figure = experiment.run(study, work)
        results = {"experiment": name, "bundle": study.bundle.id, "seed": study.seed, "size": asdict(study.size)}
        results |= {"fingerprint": key, "tables": [table.as_data() for table in tables], "cases": cases}
        with written_whole(out / f"{name}.png") as file:
            figure.savefig(file, format="png", dpi=90)
        with written_whole(out / f"{name}.md") as file:
            file.write(as_text(results).encode() + b"\n")
        with written_whole(out / f"{name}.json") as file:  # last, for it marks the experiment as finished
            file.write(json.dumps(results, default=_listed, allow_nan=False).encode())


def _listed(array: np.ndarray) -> list:
    return np.where(np.isfinite(array), array, None).tolist()  # type: ignore[call-overload]


def _finished(out: Path, name: str, key: str) -> bool:
    path = out / f"{name}.json"
    return path.is_file() and key.encode() in path.read_bytes()


def _fingerprint(name: str, study: Study) -> str:
    """Of all that this experiment's results depend on."""
    digest, truths = hashlib.sha256(repr((name, study.bundle.id, study.size, study.seed)).encode()), []
    if name == "registration":
        digest.update(study.solver.encode())
        truths.append(study.phantom)
    for row in study.measured_rows if name == "ablation" else ():
        trial = trial_of(row, study.seed, 0)
        digest.update(repr((row.name, row.cases, trial.viewpoint)).encode() + trial.points.tobytes())
        truths.append(trial.truth)
    for truth in filter(None, truths):
        digest.update(truth.targets_preop.tobytes() + truth.targets.tobytes())
        digest.update(truth.surface.vertices.tobytes() if truth.surface else b"")
    return digest.hexdigest()
