"""The steps from a checked anatomy to a bundle, in order."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch

from liver_completion_ros.completion.training import Trainer
from liver_completion_ros.errors import InputError
from liver_completion_ros.geometry.distance_field import DistanceField
from liver_completion_ros.geometry.isosurface import isosurface
from liver_completion_ros.geometry.raycasting import build_distance_field
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.warp import Warp
from liver_completion_ros.io.models import Inspection
from liver_completion_ros.patient.anatomy import Anatomy
from liver_completion_ros.patient.bundle import Bundle
from liver_completion_ros.preparation import validation
from liver_completion_ros.preparation.presets import PRESETS, Preset
from liver_completion_ros.preparation.workspace import Arrays, Report, Workspace, workspace_for
from liver_completion_ros.registration.prior import Prior, learn_modes
from liver_completion_ros.registration.settings import Settings
from liver_completion_ros.simulation.body import Body
from liver_completion_ros.simulation.deformations import deform, random_stream
from liver_completion_ros.simulation.sampling import Viewer, training_samples

_SAMPLE_STREAM = 1
Save = Callable[[Bundle], None]


def make_bundle(
    inspection: Inspection, out: Path, name: str, seed: int, device: torch.device, save: Save, report: Report
) -> Bundle:
    """With the preset of that `name`. Works beside `out`, and keeps that work until `save` has succeeded."""
    anatomy, preset = inspection.anatomy, PRESETS[name]
    settings = {"preset": name, "seed": seed, **asdict(preset)}
    with workspace_for(out, _fingerprint(anatomy, settings), report) as work:
        field = _distance_field(work, anatomy, preset)
        body = Body(field, anatomy.anterior, preset.elements)
        samples = simulated_samples(work, body, preset, seed)
        prior = _learn_prior(body, samples["warps"], preset)
        trainer, steps = Trainer(preset.network, preset.training, field, seed, device), preset.training.steps
        trainer.train(samples, work.folder / "training.safetensors", lambda step: report("training", step, steps))

        settings |= {"repairs": inspection.repairs, "doubts": inspection.warnings, "pieces": inspection.pieces}
        bundle = Bundle(anatomy, settings, field, trainer.weights, prior.arrays(), {}, {"training": trainer.curves})
        save(bundle := validation.calibrated(work, bundle, body, preset, Settings()))
    return bundle


def upgrade_bundle(old: Bundle, out: Path, save: Save, report: Report) -> Bundle:
    """Everything but the calibration and its validation is kept."""
    preset = PRESETS[old.settings["preset"]]
    _check_field(old.field, old.anatomy.liver, "run `prepare` again")
    with workspace_for(out, _fingerprint(old.anatomy, {"upgrades": old.id}), report) as work:
        body = Body(old.field, old.anatomy.anterior, preset.elements)
        save(bundle := validation.calibrated(work, old, body, preset, Settings()))
    return bundle


def _fingerprint(anatomy: Anatomy, settings: dict) -> str:
    """Of all that the saved work depends on."""
    digest = hashlib.sha256(json.dumps([settings, Settings()]).encode())
    for array in (anatomy.liver.vertices, anatomy.liver.faces, anatomy.anterior, validation.named_targets(anatomy)[1]):
        digest.update(array.tobytes())
    return digest.hexdigest()


def _distance_field(work: Workspace, anatomy: Anatomy, preset: Preset) -> DistanceField:
    def build() -> Arrays:
        field = build_distance_field(anatomy.liver, preset.field_spacing_mm)
        _check_field(field, anatomy.liver, "give its segmentation instead")
        return {"origin": field.origin, "values": field.values}

    return DistanceField(spacing_mm=preset.field_spacing_mm, **work.kept("field", build))


def _check_field(field: DistanceField, liver: Surface, advice: str) -> None:
    """All that follows sees only the field. It may smooth a narrow fold away, but may not add any surface."""
    solid = isosurface(field.values, field.origin, field.spacing_mm)
    if not (abs(solid.volume_ml / liver.volume_ml - 1) < 0.03 and solid.area_mm2 < 1.1 * liver.area_mm2):
        raise InputError(
            f"the liver's surface ({liver.volume_ml:,.0f} mL, {liver.area_mm2 / 100:,.0f} cm^2) does not bound one "
            f"solid ({solid.volume_ml:,.0f} mL, {solid.area_mm2 / 100:,.0f} cm^2); {advice}"
        )


def simulated_samples(work: Workspace, body: Body, preset: Preset, seed: int) -> Arrays:
    made = work.gathered("simulating", preset.deformations, _simulate, body, preset, seed)
    views = np.concatenate(made["views"])
    return training_samples(body.surface, body.field, body.anterior, views, body.elements.grid, made["warps"])


def _simulate(indices: range, body: Body, preset: Preset, seed: int) -> list[Arrays]:
    viewer = Viewer(body.surface, body.field, body.anterior, random_stream(seed, "train", indices[0], _SAMPLE_STREAM))
    return [
        {
            "warps": deform(body, preset.loads, seed, "train", index, preset.least_deformation_mm).displacements,
            "views": viewer.views(preset.views, preset.views_each, preset.network.points),
        }
        for index in indices
    ]


def _learn_prior(body: Body, displacements: np.ndarray, preset: Preset) -> Prior:
    grid = body.elements.grid
    points = np.vstack([body.interior, body.surface.vertices[::8]])
    modes = learn_modes([Warp(grid, each.reshape(-1, 3)) for each in displacements], points, preset.modes)
    return Prior(grid, modes, body.surface, body.interior)
