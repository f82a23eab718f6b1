"""What the network learns from: views of one deformed liver, and queries around it."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from liver_completion_ros.geometry.clouds import condense
from liver_completion_ros.geometry.warp import Warp
from liver_completion_ros.simulation.body import Body
from liver_completion_ros.simulation.views import PatchCamera, paper_view

_QUERIES = 4096


def training_arrays(
    body: Body, warp: Warp, views: Sequence[str], points: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """One view of `points` points for each entry of `views`, and queries; each with its pre-operative position."""
    moved = warp.move(body.surface.vertices)
    surface = body.surface.with_vertices(moved)
    camera, noise_mm = PatchCamera(surface, body.anterior), {"paper": 1.0, "noiseless": 0.0}
    drawn = (
        camera.view(rng, 4.0) if kind == "camera" else paper_view(surface, body.anterior, rng, noise_mm[kind])
        for kind in views
    )
    seen = np.stack([np.resize(condense(view.points, points), (points, 3)) for view in drawn])
    displacement = (moved - body.surface.vertices)[KDTree(moved).query(seen)[1]]

    # Queries are drawn before the deformation and moved with it, so their origins are exact.
    # Half lie near the surface, where the occupancy is decided, and half fill the space around it.
    near = body.surface.sample(_QUERIES // 2, rng)[0] + rng.normal(0, 8, (_QUERIES // 2, 3))
    low, high = body.field.origin, body.field.far_corner
    around = np.where(
        rng.random((_QUERIES // 2, 1)) < 0.7,
        rng.uniform(low, high, near.shape),
        rng.normal(body.field.centre, (high - low).max() / 2.5, near.shape),
    )
    queries = np.concatenate([near, around])
    arrays = {
        "points": seen,
        "points_preop": seen - displacement,
        "queries": warp.move(queries),
        "queries_preop": queries,
    }
    # About the field's centre, float16 resolves 0.1 mm.
    return {name: (array - body.field.centre).astype(np.float16) for name, array in arrays.items()}
