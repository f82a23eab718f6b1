"""The overlay: what the camera saw, and what was made of it. It needs neither ROS, torch nor Open3D."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw
from scipy.spatial import KDTree

from liver_completion_ros.geometry.cropping import thin
from liver_completion_ros.geometry.rasterising import rasterise
from liver_completion_ros.geometry.simplification import simplify
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.transforms import unit
from liver_completion_ros.patient.anatomy import Anatomy
from liver_completion_ros.registration.estimate import Estimate
from liver_completion_ros.reports import layers
from liver_completion_ros.reports.layers import BACKGROUND, rgb, structure_colour
from liver_completion_ros.reports.lens import Lens, camera_lens, framing, into_surface, looking_along
from liver_completion_ros.reports.lettering import lettering, paragraph, shortened, write
from liver_completion_ros.reports.target_marks import mark_targets

SIZE = WIDTH, HEIGHT = 896, 576
VIEW, VIEW_TOP = (640, 480), 96  # the camera's view, at the left, under the state
INSET, INSET_CORNER = (256, 192), (640, 124)  # the misfit, on the whole model
POSE, REFUSED, LIVER = "#3ef08c", "#ff4040", "#e0a088"
_HAS_POSE, _WAITS, _HAS_NONE, _QUIET = "#17693f", "#805800", "#a31515", "#aab3bd"
_MISFIT_MM, _MISFIT_COLOURS = 10, np.array([rgb(each) for each in ("#2f6fed", "#f4f4f4", "#f07800")])
_NEAR_MM, _IN_FRONT_MM, _FADING_MM = 6.0, 12.0, 120.0
_FEW_POINTS, _MOST_POINTS, _MOST_LIVER_POINTS, _MOST_TRIANGLES = 1000, 320_000, 16_000, 40_000
_NOTHING = np.empty((0, 3))


@dataclass(frozen=True, eq=False)
class Sight:
    """One moment. Every place is in mm, in one frame."""

    state: str
    reason: str = ""
    points: np.ndarray = field(default_factory=_NOTHING.copy)  # (n, 3), in any order
    colours: np.ndarray | None = None  # (n, 3) uint8
    viewpoint: np.ndarray | None = None  # None gets a made-up view
    rotation: np.ndarray | None = None  # of the camera's optical frame; a viewpoint at the origin implies the identity
    liver: np.ndarray | None = None  # those of the points that were taken for liver; None takes those near the model
    estimate: Estimate | None = None
    is_pose: bool = False  # If not, the estimate is a refused fit, and no structure or target is drawn.
    target_names: tuple[str, ...] = ()
    targets: np.ndarray = field(default_factory=_NOTHING.copy)
    bounds_mm: np.ndarray = field(default_factory=lambda: np.empty(0))


class _Model(NamedTuple):
    """The estimate, where the scene is."""

    estimate: Estimate
    surface: Surface
    is_pose: bool

    def heights_mm(self, points: np.ndarray, reach_mm: float) -> np.ndarray:
        """How far outside the surface each point is. One beyond the reach is infinitely far outside."""
        surface, heights = self.surface, np.full(len(points), np.inf)
        spacing = np.sqrt(surface.area_mm2 / len(surface.vertices))
        gaps, nearest = KDTree(surface.vertices).query(points, distance_upper_bound=reach_mm + spacing)
        found = np.isfinite(gaps)
        above = np.einsum("ij,ij->i", points[found] - surface.vertices[nearest[found]], self.normals[nearest[found]])
        heights[found] = np.copysign(np.maximum(np.abs(above), gaps[found] - spacing), above)
        return heights

    @property
    def normals(self) -> np.ndarray:
        """A refused fit may be a mirror image, whose triangles face inward."""
        return self.surface.vertex_normals * np.sign(np.linalg.det(self.estimate.T_scan_preop))


def draw_overlay(anatomy: Anatomy, sight: Sight) -> np.ndarray:
    """RGB, (HEIGHT, WIDTH, 3) uint8. It changes nothing, so any thread may call it."""
    kept = thin(np.flatnonzero(np.isfinite(sight.points @ np.ones(3))), _MOST_POINTS)
    points, colours = sight.points[kept], None if sight.colours is None else sight.colours[kept]
    estimate, model = sight.estimate, None
    # A fit that failed may hold anything.
    if estimate and np.isfinite((surface := estimate.shape.transformed(estimate.T_scan_preop)).vertices).all():
        model = _Model(estimate, surface, sight.is_pose)

    liver = thin(points if sight.liver is None else sight.liver, _MOST_LIVER_POINTS)
    heights = model.heights_mm(liver, _NEAR_MM if sight.liver is None else np.inf) if model else np.zeros(len(liver))
    if sight.liver is None:
        near = (np.abs(heights) < _NEAR_MM) & bool(model)
        liver, heights = liver[near], heights[near]

    lens = _lens(sight, points, liver, model)
    view, nearness = _scene(lens, points, colours, liver, has_camera=sight.viewpoint is not None)
    if model:
        _draw_model(view, lens, nearness, model, anatomy, sight)
    if notice := "No points" if len(points) == 0 else "Made-up view" if sight.viewpoint is None else "":
        view.paste(BACKGROUND, (0, 0, lettering(notice, 14).width + 16, 26))
        write(view, 8, 4, notice, colour=_QUIET)

    page = Image.new("RGB", SIZE, BACKGROUND)
    page.paste(view, (0, VIEW_TOP))
    _draw_state(page, sight, bool(model and model.is_pose))
    top = _draw_misfit(page, lens, model, liver, heights) if model else VIEW_TOP + 10
    _draw_keys(page, top, _keys(anatomy, sight, model, len(liver) > 0))
    return np.array(page)


def warm_up(anatomy: Anatomy) -> None:
    """Does what only the first picture needs, which holds the GIL for long: above all, it loads the kernels."""
    draw_overlay(anatomy, Sight(""))
    rasterise(_NOTHING, _NOTHING, _NOTHING, (1, 1))
    _coarse(anatomy)


def _lens(sight: Sight, points: np.ndarray, liver: np.ndarray, model: _Model | None) -> Lens:
    vertices = model.surface.vertices if model else _NOTHING
    subject = next((each for each in (liver, points, vertices) if len(each)), np.eye(3))
    up = model.estimate.T_scan_preop[:3, 2] if model else np.array([0.0, -1.0, 0.0])  # the patient's head
    if sight.viewpoint is None:
        forward = into_surface(subject, vertices.mean(axis=0) if model else None)
        shown = np.vstack([thin(points, 2000), thin(vertices, 2000), thin(subject, 10)])
        return framing(shown, looking_along(forward, up), VIEW)
    rotation = sight.rotation
    if rotation is None:
        forward = unit(unit(thin(points if len(points) else subject, 2000) - sight.viewpoint).mean(axis=0))
        rotation = np.eye(3) if not np.any(sight.viewpoint) and forward[2] > 0.5 else looking_along(forward, up)
    return camera_lens(sight.viewpoint, rotation, points, vertices, VIEW)


def _scene(
    lens: Lens, points: np.ndarray, colours: np.ndarray | None, liver: np.ndarray, has_camera: bool
) -> tuple[Image.Image, np.ndarray]:
    """The camera's view with the liver picked out, and each pixel's nearness."""
    nearness, values = layers.cloud(lens, points, points[:, :0] if colours is None else colours, has_camera)
    if colours is None:
        relief = layers.relief(nearness, lens)[..., None]
        values, others = relief * rgb(LIVER), relief * rgb("#a4adb8")
    else:
        others = 0.6 * values if len(liver) else values
    view = layers.picture(others, nearness > 0, VIEW)
    if len(liver):
        taken = layers.cloud(lens, liver, liver[:, :0], has_camera).nearness
        is_liver = layers.enlarged((taken > 0) & (_resized(nearness, taken.shape[::-1]) < 1.05 * taken), VIEW)
        view.paste(layers.picture(values, nearness > 0, VIEW), mask=Image.fromarray(is_liver))
        view.paste(LIVER, mask=Image.fromarray(layers.edges(is_liver, 0, 1 if colours is None else 2)))
    if len(points) < _FEW_POINTS:  # The surface between so few is a guess, so they are shown too.
        draw = ImageDraw.Draw(view)
        for column, row, _ in filter(lambda place: place[2], lens.project(points).tolist()):
            draw.ellipse((column - 1.5, row - 1.5, column + 1.5, row + 1.5), BACKGROUND, "white")
    return view, _resized(nearness, VIEW)


def _resized(nearness: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    return np.asarray(Image.fromarray(nearness).resize((size[0], size[1]), Image.Resampling.NEAREST))


def _depths_mm(nearness: np.ndarray) -> np.ndarray:
    return 1 / np.maximum(nearness, np.float32(1e-6))


def _draw_model(view: Image.Image, lens: Lens, seen: np.ndarray, model: _Model, anatomy: Anatomy, sight: Sight) -> None:
    vertices = model.surface.vertices
    front_mm = _depths_mm(rasterise(lens.project(vertices), model.surface.faces, vertices[:, :0], VIEW)[0])
    outline = layers.edges(front_mm, 15.0, 2 if model.is_pose else 3)
    if not model.is_pose:
        view.paste(REFUSED, mask=Image.fromarray(outline & _dashes()))
        view.paste("black", (2, 2), _stamp())  # Red alone would not show on a liver's own colour.
        view.paste(REFUSED, mask=_stamp())
        return
    worth = np.where(front_mm < 1e5, np.uint8(110), np.uint8(0))
    if anatomy.structures:
        moved = [(each.moved(model.estimate.move), colour) for each, colour in _coarse(anatomy)]
        nearness, colours = layers.solids(moved, lens.project, lens.rotation[:, 2], VIEW)
        # They fade with their depth in the liver, and nearly vanish behind whatever lies in front of it.
        shown = nearness > 0
        depths_mm, liver_mm = 1 / nearness[shown], front_mm[shown]
        is_hidden = _depths_mm(seen[shown]) < np.minimum(depths_mm, liver_mm) - _IN_FRONT_MM
        opacity = np.zeros(shown.shape, np.uint8)
        opacity[shown] = np.where(is_hidden, 50, np.interp(depths_mm - liver_mm, [0, _FADING_MM], [240, 120]))
        worth[shown] = 250
        view.paste(Image.fromarray(colours.astype(np.uint8)), mask=Image.fromarray(opacity))
    view.paste(POSE, mask=Image.fromarray(outline))
    mark_targets(view, lens, sight.target_names, sight.targets, sight.bounds_mm, worth)


@lru_cache(maxsize=2)
def _coarse(anatomy: Anatomy) -> list[tuple[Surface, np.ndarray]]:
    most = max(_MOST_TRIANGLES // max(len(anatomy.structures), 1), 2000)
    return [(simplify(each, most), rgb(structure_colour(k))) for k, each in enumerate(anatomy.structures.values())]


@lru_cache(maxsize=1)
def _dashes() -> np.ndarray:
    return (np.indices(VIEW[::-1]) // 9).sum(axis=0) % 2 == 0


@lru_cache(maxsize=1)
def _stamp() -> Image.Image:
    """Across the view itself, so that no crop of the picture can pass for a pose."""
    mask, words = Image.new("L", VIEW), lettering("REFUSED: NOT A POSE", 46, bold=True)
    mask.paste(220, ((VIEW[0] - words.width) // 2, (VIEW[1] - words.height) // 2), words)
    mask = mask.rotate(24, Image.Resampling.BILINEAR)
    ImageDraw.Draw(mask).rectangle((0, 0, VIEW[0] - 1, VIEW[1] - 1), outline=255, width=4)
    return mask


def _draw_state(page: Image.Image, sight: Sight, has_pose: bool) -> None:
    state = str(sight.state)
    page.paste(_HAS_POSE if has_pose else _WAITS if state == "searching" else _HAS_NONE, (0, 0, WIDTH, VIEW_TOP))
    write(page, 12, 5, state.upper() + ("" if has_pose else ": NO POSE"), 22, bold=True)
    size, lines = (16, 3) if len(sight.reason) < 280 else (12, 4)
    paragraph(page, 12, 33, sight.reason[:1].upper() + sight.reason[1:], size, WIDTH - 24, lines)


def _misfit_colours(heights_mm: np.ndarray) -> np.ndarray:
    stops = [-_MISFIT_MM, 0, _MISFIT_MM]
    return np.stack([np.interp(heights_mm, stops, channel) for channel in _MISFIT_COLOURS.T], axis=-1)


def _draw_misfit(page: Image.Image, camera: Lens, model: _Model, liver: np.ndarray, heights_mm: np.ndarray) -> int:
    """On the whole model, which also shows where a close-up lies. Returns the row at which it ends."""
    lens = framing(np.vstack([thin(model.surface.vertices, 2000), thin(liver, 500)]), camera.rotation, INSET)
    body = [(model.surface, rgb("#66717d" if model.is_pose else "#8a3a3a"))]
    nearness, colours = layers.solids(body, lens.project, lens.rotation[:, 2], INSET)
    inset = layers.picture(colours, nearness > 0, INSET)
    nearness, heights = layers.cloud(lens, thin(liver, 6000), thin(heights_mm, 6000)[:, None])
    coloured = layers.picture(_misfit_colours(heights[..., 0]), nearness > 0, INSET)
    inset.paste(coloured, mask=Image.fromarray(layers.enlarged(nearness > 0, INSET)))
    page.paste(inset, INSET_CORNER)

    left, right, top = VIEW[0] + 12, WIDTH - 12, INSET_CORNER[1] + INSET[1]
    rms = f": {np.sqrt(np.mean(heights_mm**2)):.1f} mm RMS" if len(liver) else ": nothing to compare"
    write(page, left, VIEW_TOP + 8, ("Misfit" if model.is_pose else "Refused fit") + rms)
    scale = _misfit_colours(np.tile(np.linspace(-_MISFIT_MM, _MISFIT_MM, right - left), (10, 1)))
    page.paste(Image.fromarray(scale.astype(np.uint8)), (left, top))
    for share, text in ((0, f"{_MISFIT_MM} mm inside"), (0.5, "0"), (1, f"{_MISFIT_MM} mm outside")):
        write(page, left + share * (right - left - lettering(text, 12).width), top + 13, text, 12, _QUIET)
    return top + 42


def _keys(anatomy: Anatomy, sight: Sight, model: _Model | None, has_liver: bool) -> list[tuple[str, str, str]]:
    """A symbol, its colour and its meaning, for all that is in the picture."""
    keys = [("■", LIVER, "near the model" if sight.liver is None else "taken for liver")] * has_liver
    if model is None:
        return [*keys, ("", _QUIET, "no fit to show")]
    if not model.is_pose:
        return [*keys, ("╍", REFUSED, "outline of the refused fit")]
    keys += [("━", POSE, "the model's outline")]
    if len(sight.targets):
        keys += [("⊙", "white", "target, and its 90% bound"), ("▶", "white", "target out of view")]
    return keys + [("●", structure_colour(number), name) for number, name in enumerate(anatomy.structures)]


def _draw_keys(page: Image.Image, top: int, keys: list[tuple[str, str, str]]) -> None:
    left, pitch = VIEW[0] + 12, 21
    if len(keys) > (room := (HEIGHT - top) // pitch):
        keys = [*keys[: room - 1], ("", _QUIET, f"and {len(keys) - room + 1} more")]
    for row, (symbol, colour, text) in enumerate(keys):
        write(page, left, top + row * pitch - 2, symbol, 17, colour)
        write(page, left + 24, top + row * pitch, shortened(text, 14, WIDTH - left - 30))
