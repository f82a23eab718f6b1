"""Tracks held-out simulated streams with a new bundle, to calibrate the bounds that it gives while tracking."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from liver_completion_ros.errors import InputError
from liver_completion_ros.live.player import Player
from liver_completion_ros.live.settings import LiveSettings, ProposalSettings
from liver_completion_ros.patient.bundle import Bundle
from liver_completion_ros.pipeline import Pipeline
from liver_completion_ros.preparation.presets import Preset
from liver_completion_ros.preparation.workspace import Arrays
from liver_completion_ros.registration.calibration import bound_scale
from liver_completion_ros.registration.settings import Calibration
from liver_completion_ros.simulation.body import Body
from liver_completion_ros.simulation.deformations import deform, random_stream
from liver_completion_ros.simulation.streams import PATHS, RATE_HZ, Moment, laparoscope_path, motion_of, whole_view

_KINDS = ("morph", "sweep", "lift", "close-up-hand-held", "breathing", "sweep-hand-held", "dent", "close-up")
_FRAMES, _SAMPLES, _STREAM = 4 * RATE_HZ, 8, 3
_SETTINGS = LiveSettings(proposal=ProposalSettings(completion_period_s=1.0))  # Searches are most of the work.


def track(indices: range, bundle: Bundle, body: Body, preset: Preset, calibration: Calibration) -> list[Arrays]:
    """Errors and bounds of points that fill the liver, at some of each stream's poses. NaN if it has none."""
    pipeline, found = Pipeline(bundle, None, "cpu", calibration), []
    probes = pipeline.registrar.prior.probes
    for index in indices:
        player, posed = Player(pipeline, _SETTINGS), []
        for moment in islice(_stream(body, preset, bundle.settings["seed"], index), _FRAMES):
            if pose := player.play_cloud(moment.stamp_ns, moment.xyz_m, moment.time_s, moment.T_fixed_camera):
                posed.append((pose.estimate, moment.move))
        errors_mm, bounds_mm = np.full((2, _SAMPLES, len(probes)), np.nan)
        for row, number in enumerate(np.linspace(0, len(posed) - 1, _SAMPLES, dtype=int) if posed else ()):
            estimate, move = posed[number]
            assert move is not None
            places, bounds_mm[row] = estimate.place(probes, pipeline.registrar.prior.probe_modes)
            errors_mm[row] = np.linalg.norm(places - move(probes), axis=1)
        found.append({"errors_mm": errors_mm, "bounds_mm": bounds_mm})
    return found


def calibrate_tracking(calibration: Calibration, tracked: Arrays) -> tuple[Calibration, dict[str, Any]]:
    """As for scans, with the stream as the unit. The figures are of the streams that set the scale."""
    posed = np.isfinite(tracked["errors_mm"][:, 0, 0])
    errors, bounds = tracked["errors_mm"][posed], tracked["bounds_mm"][posed]
    scale, figures = bound_scale(errors / bounds), {"streams": len(posed), "posed": int(posed.sum())}
    if posed.any():
        figures |= {"mean_tre_mm": errors.mean(), "mean_bound_mm": scale * bounds.mean()}
    return calibration._replace(tracking_scale=scale), figures


def _stream(body: Body, preset: Preset, seed: int, index: int) -> Iterator[Moment]:
    rng, kind = random_stream(seed, "validation", index, _STREAM), _KINDS[index % len(_KINDS)]
    shape = partial(deform, body, preset.loads, seed, "validation", least_mm=preset.least_deformation_mm)
    first = shape(index + index // len(_KINDS)).move
    if kind in PATHS:
        return laparoscope_path(kind, body.surface, body.anterior, first, rng)
    try:
        motion = motion_of(kind, body, first, shape(index + preset.streams).move, rng)
    except InputError:  # No lobe of this liver goes that far.
        return iter(())
    return whole_view(body.surface, body.anterior, motion, rng)
