"""Peers from PyPI that only the benchmark uses. Their settings are the best of a grid, on simulated scans."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from liver_completion_ros.evaluation.baselines import FpfhRansacIcp, ManyStartIcp, camera_of
from liver_completion_ros.evaluation.outcomes import Method, peer_method, rigid_method
from liver_completion_ros.geometry.clouds import condense
from liver_completion_ros.geometry.transforms import Move, apply, invert, rigid
from liver_completion_ros.patient.bundle import Bundle

_UNIT_MM = 25.0  # KISS-Matcher expects the sizes of a street in metres.


class KissMatcherIcp(FpfhRansacIcp):
    """KISS-Matcher in place of FPFH and RANSAC. It turns its normals to the origin, so each camera is put there."""

    SAMPLING_MM = 4.0

    def __init__(self, bundle: Bundle) -> None:
        from kiss_matcher import KISSMatcher, KISSMatcherConfig

        super().__init__(bundle)
        self._eye = bundle.anatomy.liver.centroid + 1000 * bundle.anatomy.anterior
        self._front = (self.front - self._eye) / _UNIT_MM
        self._matcher = lambda: KISSMatcher(KISSMatcherConfig(self.SAMPLING_MM / _UNIT_MM))

    def _roughly(self, scan: Any, viewpoint: np.ndarray | None) -> np.ndarray:
        eye = camera_of(self._coarse(scan)) if viewpoint is None else viewpoint
        found = self._matcher().estimate((np.asarray(scan.points) - eye) / _UNIT_MM, self._front)
        if not found.valid:
            return rigid(np.eye(3), self.front.mean(axis=0) - scan.get_center())
        return rigid(found.rotation, _UNIT_MM * found.translation + self._eye) @ rigid(np.eye(3), -eye)


class IcpThenCpd:
    """Many-start ICP, then pycpd's coherent point drift of the part of the liver that the scan lies on.

    The whole liver would shrink onto the scan. CPD's own kernel carries the motion to the targets.
    """

    POINTS, REACH_MM, WIDTH_MM, STIFFNESS = 300, 6.0, 80.0, 0.3

    def __init__(self, bundle: Bundle) -> None:
        from pycpd import DeformableRegistration

        self._icp, self._cpd = ManyStartIcp(bundle), DeformableRegistration
        self._surface = bundle.anatomy.liver.sample(30_000, np.random.default_rng(0))[0]
        self._tree = KDTree(self._surface)

    def __call__(self, points: np.ndarray, viewpoint: np.ndarray | None) -> tuple[np.ndarray, Move]:
        T = self._icp(points, viewpoint)
        scan = apply(invert(T), condense(points, self.POINTS))
        under = self._surface[np.unique(self._tree.query(scan)[1])]
        options = {"alpha": self.STIFFNESS, "beta": self.WIDTH_MM, "sigma2": self.REACH_MM**2}
        weights = self._cpd(X=scan, Y=under, max_iterations=30, tolerance=0.01, **options).register()[1][1]
        return T, lambda at: at + np.exp(-cdist(at, under, "sqeuclidean") / (2 * self.WIDTH_MM**2)) @ weights


PEERS: dict[str, tuple[str, Callable[[Bundle], Method]]] = {  # each with its module
    "KISS-Matcher + ICP": ("kiss_matcher", lambda bundle: rigid_method(KissMatcherIcp(bundle))),
    "many-start ICP + CPD": ("pycpd", lambda bundle: peer_method(IcpThenCpd(bundle))),
}


def installed_peers(bundle: Bundle) -> tuple[dict[str, Method], str]:
    """And a note on those that are not."""
    missing = [module for module, _ in PEERS.values() if not find_spec(module)]
    methods = {name: make(bundle) for name, (module, make) in PEERS.items() if module not in missing}
    return methods, f"Skipped, as not installed: {', '.join(missing)}." if missing else ""
