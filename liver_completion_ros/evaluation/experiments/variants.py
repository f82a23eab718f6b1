"""`best`, less one part at a time."""

from dataclasses import replace

import numpy as np

from liver_completion_ros.geometry.clouds import Completion
from liver_completion_ros.patient.bundle import Bundle
from liver_completion_ros.registration.goicp import GoIcpResult, go_icp
from liver_completion_ros.registration.patch import Patch
from liver_completion_ros.registration.refinement import Guess, unfitted
from liver_completion_ros.registration.registrar import SEEDED_BUDGET, SEEDED_POINTS, Registrar


class _NoNetwork(Registrar):
    """Go-ICP has its usual budget, but only the patch, and no seed."""

    def seed(self, completion: Completion | None) -> None:
        return None

    def go_icp(self, draw: np.ndarray, completion: Completion | None, seed: np.ndarray | None) -> GoIcpResult:
        return go_icp(draw[:SEEDED_POINTS], self.bundle.field, budget=SEEDED_BUDGET)


class _NoGoIcp(Registrar):
    def go_icp(self, draw: np.ndarray, completion: Completion | None, seed: np.ndarray | None) -> None:
        return None


class _NoDeformation(Registrar):
    def __init__(self, bundle: Bundle) -> None:
        super().__init__(replace(bundle, prior=bundle.prior | {"modes": 0 * bundle.prior["modes"][..., :1]}))


class _NoSweep(Registrar):
    def guesses(self, draw: np.ndarray, seed: np.ndarray | None, search: GoIcpResult | None) -> list[Guess]:
        if seed is None or search is None:
            return [unfitted(np.eye(4))]
        return [unfitted(seed), unfitted(search.T_preop_scan)]


class _NoNudge(Registrar):
    def __init__(self, bundle: Bundle) -> None:
        super().__init__(bundle)
        self.inference.network_covariance = 1e12 * np.eye(6)


class _NoRipple(Registrar):
    def __init__(self, bundle: Bundle) -> None:
        super().__init__(bundle)
        self.inference.effort = self.inference.effort._replace(ripple_shapes=0)


class _OneDraw(Registrar):
    def draws(self, patch: Patch) -> list[np.ndarray]:
        return super().draws(patch)[:1]


VARIANTS: dict[str, type[Registrar]] = {
    "best": Registrar,
    "no network": _NoNetwork,
    "no Go-ICP": _NoGoIcp,
    "no deformation": _NoDeformation,
    "no sweep for rivals": _NoSweep,
    "no step to the network's pose": _NoNudge,
    "no ripple": _NoRipple,
    "one draw": _OneDraw,
}
