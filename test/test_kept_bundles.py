"""A bundle of each format version is kept in test/bundles/: the synthetic phantom, prepared with the smoke preset."""

from pathlib import Path

import numpy as np
import pytest

from liver_completion_ros.api import Patient
from liver_completion_ros.evaluation.reports.patient import write_patient_report
from liver_completion_ros.geometry.transforms import apply, mean_distance, random_rigid
from liver_completion_ros.patient.bundle import FORMAT_VERSION


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_bundle_of_every_format_still_opens_whole_and_registers(tmp_path, version):
    patient = Patient(Path(__file__).parent / f"bundles/format_{version}.bundle", device="cpu")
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
