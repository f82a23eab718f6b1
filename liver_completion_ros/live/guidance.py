"""While too little has been seen for a pose: how much that is, and where the camera should go next."""

import numpy as np
from scipy.spatial import KDTree

from liver_completion_ros.geometry.cropping import thin
from liver_completion_ros.geometry.transforms import unit
from liver_completion_ros.live.frames import Frame
from liver_completion_ros.registration.registrar import Registrar, Registration

_SEEN_MM = 15.0
_ENOUGH, _NEAR_MM = 0.2, 120.0  # A camera that is further off and sees that much is not short of view.
_LEAST_LEAD = 20.0  # in nats over any other pose, for a refused fit to say which way is which


def guidance(registrar: Registrar, found: Registration, frame: Frame) -> tuple[float, str]:
    """The share of the liver's surface that was searched, and advice in words."""
    evidence, estimate, anterior = found.evidence, found.unchecked, registrar.bundle.anatomy.anterior
    if evidence is None or estimate is None:
        return 0.0, ""
    is_near = 4 * np.sum(np.linalg.norm(frame.points - frame.viewpoint, axis=1) < _NEAR_MM) > len(frame.points)
    if evidence.visible_share > _ENOUGH and not is_near:
        return evidence.visible_share, ""
    seen = f"{np.floor(100 * evidence.visible_share):.0f}% of the liver has been seen"
    lead = min(evidence.over_elsewhere, evidence.over_other_hand, evidence.over_any_surface)
    if evidence.is_mirrored or lead < _LEAST_LEAD:
        return evidence.visible_share, f"at most {seen}: sweep across it"
    model, points = registrar.model, estimate.origins(thin(found.liver_points, 1000))
    front = model.vertices[model.hubs][model.normals[model.hubs] @ anterior > 0.3]
    unseen = front[KDTree(points).query(front)[0] > _SEEN_MM]
    if len(unseen) == 0 or abs(anterior[2]) > 0.5:  # The head is taken to be along z.
        return evidence.visible_share, seen
    left, way = unit(np.cross([0, 0, 1], anterior)), unseen.mean(axis=0) - points.mean(axis=0)
    ways = {"left": way @ left, "right": -way @ left, "head": way[2], "feet": -way[2]}
    return evidence.visible_share, f"{seen}: look further towards the patient's {max(ways, key=ways.__getitem__)}"
