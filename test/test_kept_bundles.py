"""A bundle of each format version is kept in test/bundles/: the synthetic phantom, prepared with the smoke preset."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from liver_completion_ros.api import InputError, Patient, upgrade
from liver_completion_ros.geometry.transforms import apply, mean_distance, random_rigid
from liver_completion_ros.patient.bundle import FORMAT_VERSION, load_bundle
from liver_completion_ros.preparation.presets import PRESETS
from liver_completion_ros.reports.patient import write_patient_report


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_bundle_of_every_format_still_opens_whole_and_registers(tmp_path, monkeypatch, version):
    monkeypatch.setitem(PRESETS, "smoke", replace(PRESETS["smoke"], held_out=18, negatives=6, streams=1))
    path = Path(__file__).parent / f"bundles/format_{version}.bundle"
    if version < FORMAT_VERSION:
        with pytest.raises(InputError, match="upgrade"):
            Patient(path)
        before, old = path.read_bytes(), load_bundle(path)
        new = upgrade(path, tmp_path / "new.bundle")
        assert path.read_bytes() == before and new.validation["training"] == old.validation["training"]
        assert replace(new, calibration=old.calibration, validation=old.validation, version=version).id == old.id
        path = tmp_path / "new.bundle"
    patient = Patient(path, device="cpu")
    anatomy, rng = patient.bundle.anatomy, np.random.default_rng(0)
    assert anatomy.liver.volume_ml == pytest.approx(1640, rel=0.02)
    assert anatomy.structures["tumour"].centroid == pytest.approx([-42, -14, 8], abs=0.5)
    assert patient.bundle.settings["preset"] == "smoke"
    write_patient_report(patient.bundle, tmp_path / "report.html")
    assert "<td>dome</td>" in (tmp_path / "report.html").read_text("utf-8")

    front, _ = anatomy.liver.sample(3000, rng, among=anatomy.liver.area_vectors @ anatomy.anterior > 0)
    T_scan_preop = random_rigid(rng)
    result = patient.register(apply(T_scan_preop, front + rng.normal(0, 0.5, front.shape)))
    assert result.accepted, result.reason
    assert mean_distance(result.landmarks_mm, apply(T_scan_preop, anatomy.landmarks.points)) < 3
