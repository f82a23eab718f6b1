"""The method, from a scan to a verdict. The completion proposes; the measured points decide."""

import numpy as np

from liver_completion_ros.geometry.clouds import Completion
from liver_completion_ros.patient.bundle import Bundle
from liver_completion_ros.registration.candidates import find_candidates
from liver_completion_ros.registration.patch import Patch
from liver_completion_ros.registration.registrar import Finding, Registrar, Registration, RegistrationOptions


class Pipeline:
    """Everything that is done once for a patient is done here; `register` does only a scan's own work."""

    def __init__(self, bundle: Bundle, options: RegistrationOptions | None = None, device: str = "auto") -> None:
        from liver_completion_ros.completion.completer import Completer  # torch, which registration_node does without

        self.completer, self.registrar = Completer(bundle, device), Registrar(bundle, options)
        self.completer.warm_up()
        self.registrar.warm_up()

    def register(
        self, points: np.ndarray, viewpoint: np.ndarray | None = None, targets: np.ndarray | None = None
    ) -> Registration:
        """Finds the liver among `points` (mm), which may be a whole frame or the liver alone."""
        frame, method, attempts = Patch(points, viewpoint), self.registrar.options.method, []
        with frame.stage("crop"):
            patches = find_candidates(points[np.isfinite(points).all(axis=1)], viewpoint)
        for patch in map(frame.cropped_to, patches):
            with patch.stage("completion"):
                skip, mesh = method == "no-completion", method == "paper"
                completion = None if skip else self.completer.complete(patch.points, mesh)
            attempts.append(register_patch(self.registrar, patch, completion, targets))
            if attempts[-1].accepted:
                return attempts[-1]
        return attempts[0]  # the likeliest patch has the most useful reason


def register_patch(
    registrar: Registrar, patch: Patch, completion: Completion | None, targets: np.ndarray | None = None
) -> Registration:
    """`targets` are the pre-operative points whose bounds must hold, the bundle's landmarks by default."""
    if reason := registrar.unusable(patch):
        return Registration(reason, seconds=patch.seconds)
    finding = find(registrar, patch, completion)
    with patch.stage("verdict"):
        return registrar.judge(patch, finding, targets)


def find(registrar: Registrar, patch: Patch, completion: Completion | None) -> Finding:
    draws, seed = registrar.draws(patch), registrar.seed(completion)
    with patch.stage("go-icp"):
        search = registrar.go_icp(draws[0], completion, seed)
    with patch.stage("rivals"):
        guesses = registrar.guesses(draws[0], seed, search)
    with patch.stage("refinement"):
        fits = registrar.inference.fit(draws, guesses, patch.viewpoint)
    with patch.stage("evidence"):
        estimate, evidence = registrar.inference.conclude(draws, fits, seed)
    return Finding(estimate, evidence, search)
