"""The points that are published as targets, and their tf frames."""

import re
from functools import lru_cache

import numpy as np

from liver_completion_ros.errors import InputError
from liver_completion_ros.patient.anatomy import Landmarks
from liver_completion_ros.patient.bundle import Bundle
from liver_completion_ros.patient.plausibility import landmark_warnings

MOST_FRAMES, MOST_ADDED = 32, 256
_LONGEST_NAME = 64


def with_target(targets: Landmarks, name: str, point_preop: np.ndarray, bundle: Bundle) -> Landmarks:
    """A target of that name is moved. With no name, it gets the next free number."""
    numbered = (f"target {number}" for number in range(1, len(targets.names) + 2))
    name = " ".join(name.split()) or next(each for each in numbered if each not in targets.names)
    if len(name) > _LONGEST_NAME or not np.isfinite(point_preop).all():
        raise InputError(f"a target needs a finite place, and a name of up to {_LONGEST_NAME} characters")
    if warnings := landmark_warnings(Landmarks((name,), point_preop[None]), bundle.field):
        raise InputError(warnings[0])
    if name in targets.names:
        is_named = np.arange(len(targets.names)) == targets.names.index(name)
        return Landmarks(targets.names, np.where(is_named[:, None], point_preop, targets.points))
    if len(targets.names) >= len(bundle.anatomy.landmarks.names) + MOST_ADDED:
        raise InputError(f"there are {len(targets.names)} targets already, and no more can be added")
    return Landmarks((*targets.names, name), np.vstack([targets.points, point_preop]))


@lru_cache(maxsize=4)
def target_frames(liver_frame: str, names: tuple[str, ...]) -> tuple[str, ...]:
    """For the first `MOST_FRAMES`, in letters, digits and _. A name that is then taken gets its id after it."""
    frames: list[str] = []
    for number, name in enumerate(names[:MOST_FRAMES]):
        frame = f"{liver_frame}/{re.sub(r'[^A-Za-z0-9]+', '_', name).strip('_')[:_LONGEST_NAME] or 'target'}"
        while frame in frames:
            frame += f"_{number}"
        frames.append(frame)
    return tuple(frames)
