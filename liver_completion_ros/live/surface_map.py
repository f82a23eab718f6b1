"""The surface as it has been seen so far. It knows nothing of the patient: the search finds the liver in it.

The map is rigid, and is placed anew in each frame. So it moves with the breath, and with a camera that has no tf.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage

from liver_completion_ros.geometry.range_image import JUMP_MM, RangeImage
from liver_completion_ros.geometry.transforms import apply, invert, moved_about, polar, step_about
from liver_completion_ros.live.frames import Frame, Tick, tick
from liver_completion_ros.live.odometry import align
from liver_completion_ros.registration.settings import Mapping
from liver_completion_ros.segmentation.candidates import DENSE_POINTS, MOST_AT_EDGES, Segments

_WIDE_PERIOD_S, _ON_TRIAL_S = 0.15, 0.5
_MOST_UNHELD, _MOST_IN_A_CELL, _FULL_NEIGHBOURHOOD = 3, 3, 0.7


@dataclass(frozen=True, eq=False)
class Survey:
    """The map, as it lay in one frame."""

    points: np.ndarray
    ages_s: np.ndarray  # since each was last seen

    @cached_property
    def segments(self) -> Segments:
        return Segments(self.points, is_one_view=False)


class SurfaceMap:
    def __init__(self, settings: Mapping) -> None:
        self._own = settings
        self._last: Tick | None = None
        self._is_wide = False
        self.clear()

    def clear(self) -> None:
        self._points, self._weights, self._ages_s = np.empty((0, 3)), np.empty(0), np.empty(0)
        self._normals = np.empty((0, 3))  # zero where unknown
        self._T_frame_map, self._last_step, self._in_view = np.eye(4), np.zeros(6), 0
        self._unheld = 0  # frames in a row

    def survey(self) -> Survey | None:
        """In the newest frame. None if that is a wide view or holds nearly as much, for its rays then say more."""
        kept = (self._weights >= self._own.least_weight) | (self._ages_s == 0)
        if not self._in_view or self._is_wide or kept.sum() < self._own.least_gain * self._in_view:
            return None
        return Survey(apply(self._T_frame_map, self._points[kept]), self._ages_s[kept])

    def add(self, frame: Frame) -> None:
        last = self._last if self._last and self._last.frame.frame_id == frame.frame_id else None
        self._last = now = tick(frame, last)
        if last is None:
            self.clear()
        self._ages_s = self._ages_s + now.time_s - (last or now).time_s
        if self._is_wide and self._ages_s.min(initial=np.inf) < _WIDE_PERIOD_S:
            return  # The map is then only kept for when the camera comes nearer.
        self._in_view, self._is_wide = 0, False
        is_dense = len(frame.points) >= DENSE_POINTS
        image = RangeImage(frame.points, frame.viewpoint, self._own.cell_mm) if is_dense else None
        if image is None or image.is_edge.sum() > MOST_AT_EDGES * np.count_nonzero(image.counts):
            if not now.has_tf:  # The camera may go anywhere meanwhile.
                self.clear()
            return
        self._unheld = 0 if self._place(image, now.has_tf) else self._unheld + 1
        if 0 < self._unheld <= _MOST_UNHELD and len(self._points):
            return  # One frame tells poorly whether its view can slide. It is left out, and the next may hold.
        if self._unheld or not self._fuse(image, now.has_tf):
            self.clear()
            self._fuse(image, now.has_tf)

    def _place(self, image: RangeImage, has_tf: bool) -> bool:
        own, last = self._own, self._T_frame_map
        expected = last if has_tf else moved_about(self._last_step, image.viewpoint) @ last
        found = align(self._points, self._normals, image, expected, own.with_tf if has_tf else own.hand_held, own)
        self._T_frame_map = found.T_frame_map
        self._last_step = step_about(found.T_frame_map @ invert(last), image.viewpoint)
        return has_tf or found.slide_mm < own.most_slide_mm

    def _fuse(self, image: RangeImage, has_tf: bool) -> bool:
        """Mapped points in view are averaged with the frame, or go. False if the map is not of this scene."""
        own = self._own
        seen, cells = image.locate(placed := apply(self._T_frame_map, self._points))
        (ways, ranges), normals = polar(placed[seen] - image.viewpoint), image.normals[cells]
        slants = np.einsum("ij,ij->i", ways, normals)
        heights = np.einsum("ij,ij->i", placed[seen] - image.points[cells], normals)
        has_plane = slants < -0.2
        behind_mm = np.where(has_plane, heights / np.minimum(slants, -0.2), ranges - image.ranges[cells])
        is_sure, is_hidden = ~image.is_edge[cells], behind_mm > JUMP_MM
        agrees = is_sure & (np.abs(behind_mm) < own.gate_mm * np.where(has_plane, 1, 2))
        is_wrong = is_sure & ~agrees & ~is_hidden
        held = np.bincount(cells[agrees], minlength=len(image.counts))
        usable, weights = (image.counts > 0) & ~image.is_edge & (image.coarseness < own.coarsest), image.coarseness**-2
        if len(self._points) and (
            weights[cells] @ is_wrong > own.most_contradicted * (weights[cells] @ (is_wrong | agrees))
            or (not has_tf and weights @ (held > 0) < own.least_overlap * (weights @ usable))
        ):
            return False

        met = seen[agrees]
        self._weights[met], self._ages_s[met] = np.minimum(self._weights[met] + 1, own.most_weight), 0.0
        shares, onto_map = 1 / self._weights[met, None], invert(self._T_frame_map)[:3, :3].T
        self._points[met] -= shares * (behind_mm * has_plane * weights[cells])[agrees, None] * (ways[agrees] @ onto_map)
        self._normals[met] += shares * (normals[agrees] @ onto_map - self._normals[met])

        kept = (self._ages_s < own.oldest_s) & ((self._weights >= own.least_weight) | (self._ages_s < _ON_TRIAL_S))
        newest = np.zeros(len(held), int)
        newest[cells[agrees]] = met
        kept[seen[is_wrong]] = kept[newest[held > _MOST_IN_A_CELL]] = False
        # A cell that mapped points surround is empty only by chance.
        around = ndimage.uniform_filter(held.reshape(image.shape).astype(float), 3).ravel()
        new = np.flatnonzero(usable & (held == 0) & (around < _FULL_NEIGHBOURHOOD))
        self._renew(kept, image.points[new], image.normals[new])
        self._in_view, self._is_wide = len(seen) + len(new), image.area_mm2 > own.wide_view_mm2
        return True

    def _renew(self, kept: np.ndarray, points: np.ndarray, normals: np.ndarray) -> None:
        """Those that are not `kept` with these of the frame. The oldest make room."""
        if (excess := kept.sum() + len(points) - self._own.most_points) > 0:
            kept[np.argsort(-np.where(kept, self._ages_s, -1))[:excess]] = False
        self._points = np.vstack([self._points[kept], apply(invert(self._T_frame_map), points)])
        self._normals = np.vstack([self._normals[kept], normals @ self._T_frame_map[:3, :3]])
        self._weights = np.append(self._weights[kept], np.ones(len(points)))
        self._ages_s = np.append(self._ages_s[kept], np.zeros(len(points)))
