"""From a segmentation to the surface of the liver, or of a structure."""

import re
from pathlib import Path

import numpy as np
import skimage.measure
from scipy import ndimage

from liver_completion_ros.errors import InputError
from liver_completion_ros.geometry import masks
from liver_completion_ros.geometry.repair import SPECK_SHARE, Repair, counted
from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.geometry.transforms import rigid
from liver_completion_ros.io.segmentations import Segment, Segmentation
from liver_completion_ros.patient.anatomy import side_of

CELLS_ACROSS = 160  # A finer image is thinned to about this many voxels across the segment: 1.4 mm on a liver.
VESSEL_RADIUS_SHARE = 0.09  # of the cube root of the liver's volume: 10 mm

# Shares of a part's boundary that the liver must line. An organ next to the liver touches it with less than half.
_WALLED_IN, _WALLED_IN_IF_NAMED_A_LESION = 0.6, 0.3
_LESION = re.compile("tumou?r|lesion|metasta|carcinoma|neoplasm|hcc", re.I)

_Box = tuple[slice, ...]


def liver_surface(image: Segmentation, label: str | int | None, path: Path) -> Repair:
    """The liver as a solid, with the tumours and vessels that have labels of their own inside it."""
    chosen = _evident_liver(image, path) if label is None else _chosen(image, str(label), path)
    box, mask, specks = _without_specks(*_mask_of(image, chosen))
    done = [f"took label {chosen[0].number} as the liver"] if label is None and len(image.segments) > 1 else []
    if specks:
        done.append(f"removed {counted(specks, 'speck')} of stray voxels")
    warnings = image.warnings + _cut_off(image, box, mask)

    box, mask = _thinned(image, box, mask, margin_share=0.2)
    T_lps_cell = _cell_transform(image, box)
    others = [segment for segment in image.segments if segment not in chosen]
    solid = _filled(mask, _painted(image, others, box), others, np.linalg.norm(T_lps_cell[:3, :3], axis=0))
    if added := 1 - mask.sum() / solid.sum():
        done.append(f"filled the tumours, vessels and cavities inside it ({added:.1%} of the volume)")
    return Repair(masks.surface_of(solid, T_lps_cell), done=done, warnings=warnings)


def structure_surface(image: Segmentation, name: str, label: str | None, path: Path) -> Surface:
    """The segment that `label` picks, or else the one called `name`, or else the only one."""
    chosen = _named(image, name) or image.segments if label is None else _chosen(image, label, path)
    if label is None and len(chosen) > 1:
        raise InputError(f"{path}: say which label is {name!r}, as in {name}=FILE:LABEL; {_listing(image)}")
    box, mask = _thinned(image, *_mask_of(image, chosen))
    return masks.surface_of(mask, _cell_transform(image, box))


def _chosen(image: Segmentation, label: str, path: Path) -> list[Segment]:
    """By a name or a number, or by several with commas between them."""
    chosen = []
    for word in [label] if _named(image, label) else map(str.strip, label.split(",")):
        numbered = [segment for segment in image.segments if word.isdecimal() and segment.number == int(word)]
        found = numbered or _named(image, word)
        if len(found) != 1:
            cause = f"has {len(found)} labels that match {word!r}" if found else f"has no voxels labelled {word!r}"
            raise InputError(f"{path}: {cause}; {_listing(image)}")
        chosen += found
    return chosen


def _named(image: Segmentation, name: str) -> list[Segment]:
    def plain(text: str) -> list[str]:
        return re.findall(r"[^\W_]+", text.casefold())

    if not plain(name):
        return []
    by_name = [segment for segment in image.segments if plain(segment.name) == plain(name)]
    return by_name or [segment for segment in image.segments if plain(segment.meaning) == plain(name)]


def _evident_liver(image: Segmentation, path: Path) -> list[Segment]:
    """The one called "liver", or the only one, or the one that all the others lie inside."""
    candidates = _named(image, "liver") or image.segments
    if len(candidates) == 1:
        return candidates
    largest, *others = sorted(image.segments, key=lambda segment: -segment.voxels)
    if sum(segment.voxels for segment in others) < largest.voxels / 4:
        box, mask = _thinned(image, *_mask_of(image, [largest]))
        painted = _painted(image, others, box)
        inside = np.bincount(painted[masks.without_cavities(mask)], minlength=len(others) + 1)[1:]
        if (inside * np.prod([axis.step for axis in box]) > [0.7 * segment.voxels for segment in others]).all():
            return [largest]
    raise InputError(f"{path}: say which label is the liver with --label; {_listing(image)}")


def _title(segment: Segment) -> str:
    return " ".join([str(segment.number), *segment.name.split()])


def _listing(image: Segmentation) -> str:
    by_size = sorted(image.segments, key=lambda segment: -segment.voxels)
    return "its labels are " + ", ".join(f"{_title(each)} ({image.volume_ml(each):.0f} mL)" for each in by_size)


def _mask_of(image: Segmentation, segments: list[Segment]) -> tuple[_Box, np.ndarray]:
    """Plane by plane, so that nothing of the image's size is allocated."""

    def plane(index: int, *window: slice) -> np.ndarray:
        return np.any([image.layers[each.layer][index][window] == each.number for each in segments], axis=0)

    shadow, occupied = np.zeros(image.layers[0].shape[1:], bool), []
    for index in range(len(image.layers[0])):
        if (found := plane(index)).any():
            shadow |= found
            occupied.append(index)
    _, *window = masks.bounding_box(shadow[None])
    first, end = occupied[0], occupied[-1] + 1
    return (slice(first, end), *window), np.array([plane(index, *window) for index in range(first, end)])


def _without_specks(box: _Box, mask: np.ndarray) -> tuple[_Box, np.ndarray, int]:
    parts, count = ndimage.label(mask, np.ones((3, 3, 3)))
    sizes = sum(np.bincount(plane.ravel(), minlength=count + 1) for plane in parts) * (np.arange(count + 1) > 0)
    keep = sizes >= min(SPECK_SHARE * sizes.sum(), sizes.max())
    mask = np.array([keep[plane] for plane in parts])
    inner = masks.bounding_box(mask)
    box = tuple(slice(axis.start + part.start, axis.start + part.stop) for axis, part in zip(box, inner, strict=True))
    return box, mask[inner], count - int(keep.sum())


def _cut_off(image: Segmentation, box: _Box, mask: np.ndarray) -> list[str]:
    """Touching the edge is enough, unless the image was cropped to its labels: then the organ must end bluntly."""
    is_cropped = all(
        any(np.moveaxis(layer, axis, 0)[end].any() for layer in image.layers) for axis in range(3) for end in (0, -1)
    )
    sides = []
    for axis, size in enumerate(image.layers[0].shape):
        areas = np.moveaxis(mask, axis, 0).sum(axis=(1, 2))
        ends = (-1, box[axis].start == 0, areas), (1, box[axis].stop == size, areas[::-1])
        for outward, touches, inward_areas in ends:
            is_blunt = inward_areas[0] > max(0.1 * areas.max(), 0.6 * inward_areas[:2].max())
            if touches and (is_blunt or not (is_cropped or (image.omits_empty_slices and axis == 0))):
                sides.append(side_of(outward * image.T_lps_index[:3, axis]))
    return [f"the liver is cut off by the image's {' and '.join(sides)} edge"] if sides else []


def _thinned(image: Segmentation, box: _Box, mask: np.ndarray, margin_share: float = 0) -> tuple[_Box, np.ndarray]:
    """Every n-th voxel along each axis, with a margin as far as the image reaches."""
    spacing = np.linalg.norm(image.T_lps_index[:3, :3], axis=0)
    strides = np.maximum(1, np.round((mask.shape * spacing).max() / CELLS_ACROSS / spacing)).astype(int)
    # Thinning could lose all of a structure that is a few scattered voxels.
    strides = strides if mask[:: strides[0], :: strides[1], :: strides[2]].sum() > 1000 else np.ones(3, int)
    mask = mask[:: strides[0], :: strides[1], :: strides[2]]
    thin_box, padding = [], []
    for axis, stride, cells, size in zip(box, strides.tolist(), mask.shape, image.layers[0].shape, strict=True):
        margin, last = int(margin_share * cells), axis.start + (cells - 1) * stride
        before, after = min(margin, axis.start // stride), min(margin, (size - 1 - last) // stride)
        thin_box.append(slice(axis.start - before * stride, last + after * stride + 1, stride))
        padding.append((before, after))
    return tuple(thin_box), np.pad(mask, padding)


def _cell_transform(image: Segmentation, box: _Box) -> np.ndarray:
    return image.T_lps_index @ rigid(np.diag([axis.step for axis in box]), np.array([axis.start for axis in box]))


def _painted(image: Segmentation, segments: list[Segment], box: _Box) -> np.ndarray:
    """All layers in one: each voxel holds its segment's place in the list, from 1. The smaller segment is on top."""
    painted = np.zeros(image.layers[0][box].shape, np.uint16)
    layers = [np.ascontiguousarray(layer[box]) for layer in image.layers]
    for place, segment in sorted(enumerate(segments, 1), key=lambda entry: -entry[1].voxels):
        painted[layers[segment.layer] == segment.number] = place
    return painted


def _filled(liver: np.ndarray, painted: np.ndarray, others: list[Segment], spacing: np.ndarray) -> np.ndarray:
    solid = masks.without_cavities(liver)
    parts, lined = _parts_lined_by(solid, painted, spacing)
    if not lined.any():
        return solid

    # A tumour that reaches the surface is part of the organ, all of it. It is a lump, and a vessel is not.
    for part, box in enumerate(ndimage.find_objects(parts), 1):
        if lined[part] > _WALLED_IN_IF_NAMED_A_LESION:
            voxels = parts[box] == part
            is_lump = voxels.sum() * spacing.prod() > 0.08 * (voxels.shape * spacing).max() ** 3
            segment = others[painted[box][voxels][0] - 1]
            if is_lump and (lined[part] > _WALLED_IN or _LESION.search(segment.name + segment.meaning)):
                solid[box] |= voxels

    # A vessel is part of it only as far as it runs inside.
    box = masks.bounding_box(solid)
    gaps = masks.closed(solid[box], VESSEL_RADIUS_SHARE * np.cbrt(solid.sum() * spacing.prod()), spacing)
    parts, lined = _parts_lined_by(solid[box], (painted[box] > 0) & gaps, spacing)
    solid[box] |= (lined > _WALLED_IN)[parts]
    return masks.without_cavities(solid)


def _parts_lined_by(solid: np.ndarray, labels: np.ndarray, spacing: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The connected parts of each label outside the solid, and the share of each one's boundary on the solid."""
    parts, count = skimage.measure.label(labels * ~solid, connectivity=3, return_num=True)
    lined, boundary = np.zeros(count + 1), np.full(count + 1, 1e-300)
    padded_parts, padded_solid = np.pad(parts.astype(np.int32), 1), np.pad(solid, 1)
    for axis in range(3):
        for step in (1, -1):
            faces = (padded_parts > 0) & (padded_parts != np.roll(padded_parts, step, axis))
            owners, area = padded_parts[faces], 1 / spacing[axis]
            boundary += area * np.bincount(owners, minlength=count + 1)
            lined += area * np.bincount(owners, np.roll(padded_solid, step, axis)[faces], count + 1)
    return parts, lined / boundary
