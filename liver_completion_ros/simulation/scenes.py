"""Simulated depth frames of a liver on a table, with covers, an instrument and other organs, and the true pose."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage

from liver_completion_ros.geometry.cropping import thin
from liver_completion_ros.geometry.raycasting import Scene
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.transforms import frame_along, invert, rigid, unit
from liver_completion_ros.patient.anatomy import Anatomy
from liver_completion_ros.simulation.cameras import DepthCamera

BREATH_S, BREATH_MM = 4.0, 8.0
BREATH_DIRECTION = unit(np.array([0.2, 0.8, -0.55]))  # in the table's frame: across the view, and upward
INSTRUMENT_RADIUS_MM = 5.0
INSTRUMENT_CLEARANCE_MM = 15.0
WALL_CLEARANCE_MM = 45.0
DRAPE_GRID_MM = 3.0
DRAPE_SLOPE = 1.5  # of the cloth that hangs free


@dataclass(frozen=True, eq=False)
class Shot:
    xyz_m: np.ndarray  # (height, width, 3) float32 in the camera's frame, NaN where nothing was hit
    liver_mask: np.ndarray
    T_camera_preop: np.ndarray  # mm

    def segmented(self, count: int | None = None) -> np.ndarray:
        """The liver's points alone, in metres."""
        points = self.xyz_m[self.liver_mask]
        return points if count is None else thin(points, count)


class SyntheticScene:
    """A pinhole camera looks down along +z at the liver's anterior side, whose nearest point is `distance_mm` away.

    `turn` swings it about the liver's middle. `opening_mm` are the half-widths of an incision above the liver.
    """

    _background: np.ndarray  # each pixel's depth to all but the liver

    def __init__(
        self,
        anatomy: Anatomy,
        width: int = 640,
        height: int = 480,
        distance_mm: float = 400.0,
        noise_mm: float = 1.0,
        organs: bool = False,
        seed: int = 0,
        camera: str = "ideal",
        turn: np.ndarray | None = None,
        opening_mm: np.ndarray | None = None,
        field_of_view_deg: float = 65.0,  # across the image's width
    ) -> None:
        up, right, forward = frame_along(-anatomy.anterior).T
        rotation = np.array([right, -up, forward])
        turned = anatomy.liver.vertices @ rotation.T
        low, high = turned.min(axis=0), turned.max(axis=0)
        shift = np.array([*-(low + high)[:2] / 2, distance_mm - low[2]])
        self.T_table_preop = rigid(rotation, shift)  # at rest
        self._low, self._high = low + shift, high + shift
        self._liver, self._rng = Scene(anatomy.liver.transformed(self.T_table_preop)), np.random.default_rng(seed)

        focal = width / 2 / np.tan(np.radians(field_of_view_deg / 2))
        columns, rows = np.meshgrid(np.arange(width) - (width - 1) / 2, np.arange(height) - (height - 1) / 2)
        self._pixels = np.dstack([columns / focal, rows / focal, np.ones_like(rows)])
        self._camera = DepthCamera(camera, self._pixels, self._rng, noise_mm)
        turn, middle = np.eye(3) if turn is None else turn, (self._low + self._high) / 2
        self._organs = self._place_organs() if organs else []
        self.place_camera(rigid(turn, middle - turn @ middle))
        if opening_mm is not None:
            wall = self._plane_depths(self._low[2] - WALL_CLEARANCE_MM)
            centre = self._eye + (middle - self._eye) * wall[height // 2, width // 2] / np.linalg.norm(middle)
            across = (self._eye + np.minimum(wall, 1e6)[..., None] * self._rays - centre)[..., :2] / opening_mm
            self._background = np.minimum(np.where((across**2).sum(axis=-1) > 1, wall, np.inf), self._background)
        self._drapes: dict[tuple[float, float], Scene] = {}

    def place_camera(self, T_table_camera: np.ndarray) -> None:
        """The camera is then within any incision."""
        self._eye, self._rays = T_table_camera[:3, 3], self._pixels @ T_table_camera[:3, :3].T
        self._T_camera_table = invert(T_table_camera)
        organs = (self._ellipsoid_depths(*organ) for organ in self._organs)
        self._background = np.min([self._plane_depths(self._high[2]), *organs], axis=0)

    def frame(
        self,
        time_s: float = 0.0,
        breathing_mm: float = 0.0,
        shift_mm: tuple[float, float, float] = (0.0, 0.0, 0.0),
        liver: bool = True,
        drape_mm: float | None = None,
        drape_share: float = 1.0,
        instrument_x_mm: float | None = None,
        surface: Surface | None = None,
        tool: Surface | None = None,
    ) -> Shot:
        """One frame. The drape lies `drape_mm` above `drape_share` of the liver's width, and moves with it.

        The instrument is a shaft across the whole view, `instrument_x_mm` from the middle. A `surface` in the
        anatomy's frame is shown in the liver's place: the liver deformed, or with something on it. A `tool` is
        in that frame too.
        """
        moved = np.array(shift_mm) + breathing_mm * np.sin(np.pi * time_s / BREATH_S) ** 2 * BREATH_DIRECTION
        others = self._background
        if drape_mm is not None:
            others = np.minimum(others, self._drape(drape_mm, drape_share).cast(self._eye - moved, self._rays)[0])
        if instrument_x_mm is not None:
            axis = np.array([instrument_x_mm, 0, self._low[2] - INSTRUMENT_CLEARANCE_MM - INSTRUMENT_RADIUS_MM])
            others = np.minimum(others, self._ellipsoid_depths(axis, INSTRUMENT_RADIUS_MM * np.array([1, 1e4, 1])))
        if tool is not None:
            others = np.minimum(
                others, Scene(tool.transformed(self.T_table_preop)).cast(self._eye - moved, self._rays)[0]
            )
        shown = self._liver if surface is None else Scene(surface.transformed(self.T_table_preop))
        on_liver = shown.cast(self._eye - moved, self._rays)[0] if liver else np.full(others.shape, np.inf)
        depths = self._camera(np.minimum(on_liver, others))
        xyz_m = self._pixels * np.where(np.isfinite(depths), depths, np.nan)[..., None] / 1000
        T_camera_preop = self._T_camera_table @ rigid(np.eye(3), moved) @ self.T_table_preop
        return Shot(xyz_m.astype(np.float32), (on_liver < others) & np.isfinite(depths), T_camera_preop)

    def _plane_depths(self, z: float) -> np.ndarray:
        return np.where(self._rays[..., 2] > 0.1, (z - self._eye[2]) / np.maximum(self._rays[..., 2], 0.1), np.inf)

    def _ellipsoid_depths(self, centre: np.ndarray, radii: np.ndarray) -> np.ndarray:
        rays, centre = self._rays / radii, (centre - self._eye) / radii
        a, b = (rays**2).sum(axis=-1), rays @ centre
        discriminant = b**2 - a * (centre @ centre - 1)
        return np.where((discriminant > 0) & (b > 0), (b - np.sqrt(np.abs(discriminant))) / a, np.inf)

    def _place_organs(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """The centres and radii of a stomach and loops of bowel, which press against the liver's outline."""
        outline = self._grid[np.isfinite(self._liver_heights)][:, :2]
        organs = []
        for angle in np.radians(np.arange(0, 360, 72) + self._rng.uniform(0, 72, 5)):
            outward, radii = np.array([np.cos(angle), np.sin(angle)]), self._rng.uniform(28, [65, 65, 55])
            centre = outline[np.argmax(outline @ outward)] + self._rng.uniform(0.4, 0.8) * outward * radii[:2]
            organs.append((np.array([*centre, self._high[2] - radii[2]]), radii))
        return organs

    @cached_property
    def _grid(self) -> np.ndarray:
        """Points in the plane z = 0, over the liver and well beyond it."""
        x, y = (np.arange(self._low[axis] - 120, self._high[axis] + 120, DRAPE_GRID_MM) for axis in (0, 1))
        return np.dstack([*np.meshgrid(x, y, indexing="ij"), np.zeros((len(x), len(y)))])

    @cached_property
    def _liver_heights(self) -> np.ndarray:
        """Above the table, under each point of the grid; -inf beside the liver."""
        return self._high[2] - self._liver.cast(self._grid, np.broadcast_to([0.0, 0.0, 1.0], self._grid.shape))[0]

    def _drape(self, gap_mm: float, share: float) -> Scene:
        """Cloth that keeps `gap_mm` from the liver where it lies on it, and slopes down to the table around it."""
        if (gap_mm, share) not in self._drapes:
            reach = int(gap_mm / DRAPE_GRID_MM)
            squared = ((np.indices((2 * reach + 1,) * 2) - reach) ** 2).sum(axis=0) * DRAPE_GRID_MM**2
            ball = np.sqrt(np.maximum(gap_mm**2 - squared, 0))
            heights = np.maximum(self._liver_heights, -gap_mm)
            heights = ndimage.grey_dilation(heights, footprint=squared <= gap_mm**2, structure=ball)
            cone = -DRAPE_SLOPE * DRAPE_GRID_MM * np.hypot(*(np.indices((5, 5)) - 2))
            for _ in range(20):
                heights = ndimage.grey_dilation(heights, structure=cone)
            depths = self._high[2] - 1 - ndimage.gaussian_filter(heights, 1.0)
            edge = np.inf if share >= 1 else self._low[0] + share * (self._high[0] - self._low[0])
            points = np.dstack([self._grid[..., :2], depths])
            self._drapes[gap_mm, share] = Scene(sheet(points[self._grid[:, 0, 0] < edge]))
        return self._drapes[gap_mm, share]


def shaft(tip: np.ndarray, direction: np.ndarray) -> Surface:
    """A laparoscopic instrument, which reaches from its tip along `direction`."""
    turns = np.linspace(0, 2 * np.pi, 13)
    ring = 2.5 * np.column_stack([np.cos(turns), np.sin(turns), 0 * turns])
    return sheet(np.array([0 * ring, ring, ring + np.array([0, 0, 350])]) @ frame_along(direction).T + tip)


def sheet(points: np.ndarray) -> Surface:
    """Triangles over a (rows, columns, 3) grid of points."""
    index = np.arange(points[..., 0].size).reshape(points.shape[:2])
    a, b, c, d = (corner.ravel() for corner in (index[:-1, :-1], index[1:, :-1], index[1:, 1:], index[:-1, 1:]))
    return Surface(points.reshape(-1, 3), np.vstack([np.column_stack([a, b, c]), np.column_stack([a, c, d])]))
