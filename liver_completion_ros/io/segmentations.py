"""Reading segmentation files into labelled voxels with a place in LPS."""

import gzip
import logging
import math
import re
from collections import Counter
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from liver_completion_ros.errors import InputError
from liver_completion_ros.files import first_bytes, reading
from liver_completion_ros.geometry.transforms import rigid, unit
from liver_completion_ros.io.declarations import mm_per
from liver_completion_ros.io.limits import check_limit
from liver_completion_ros.patient.anatomy import RAS_TO_LPS

MAX_LABELS = 1000
_NRRD_SPACES = {"LPS": (1, 1, 1), "RAS": (-1, -1, 1), "LAS": (1, -1, 1)}


@dataclass(frozen=True)
class Segment:
    number: int  # its voxels' value
    layer: int
    voxels: int
    name: str = ""
    meaning: str = ""  # its standard term, where the file has one besides the name


@dataclass(frozen=True, eq=False)
class Segmentation:
    layers: list[np.ndarray]  # Segments that overlap are in different layers.
    T_lps_index: np.ndarray  # 4x4, affine
    segments: list[Segment]  # those that are not empty
    omits_empty_slices: bool = False
    warnings: list[str] = field(default_factory=list)

    def volume_ml(self, segment: Segment) -> float:
        return segment.voxels * abs(float(np.linalg.det(self.T_lps_index[:3, :3]))) / 1000


def read_segmentation(path: Path) -> Segmentation | None:
    """None if the file is not of an image's kind. DICOM is known by its content, as a PACS gives it any name."""
    name = path.name.lower()
    if first_bytes(path)[128:132] == b"DICM" or name.endswith(".dcm"):
        kind, reader = "DICOM SEG", _read_dicom
    elif name.endswith((".nii", ".nii.gz")):
        kind, reader = "NIfTI", _read_nifti
    elif name.endswith((".nrrd", ".nhdr")):
        kind, reader = "NRRD", _read_nrrd
    else:
        return None
    with reading(path, kind):
        segmentation = reader(path)
    if not segmentation.segments:
        raise InputError(f"{path}: the segmentation is empty")
    if not (np.isfinite(segmentation.T_lps_index).all() and np.linalg.det(segmentation.T_lps_index)):
        raise InputError(f"{path}: its voxels have no size")
    return segmentation


def _check_size(path: Path, shape: tuple[int, ...], layers: int) -> None:
    if len(shape) != 3:
        raise InputError(f"{path}: not a three-dimensional image")
    check_limit(path, math.prod(map(int, shape)), "voxels")
    check_limit(path, math.prod(map(int, shape)) * layers, "voxels in all its layers")


def _check_labels(path: Path, values: np.ndarray, different_so_far: int = 0) -> None:
    if different_so_far > MAX_LABELS or not ((values >= 0) & (values == np.round(values))).all():
        raise InputError(f"{path}: holds intensities or probabilities, not a segmentation's labels")


def _find_segments(
    path: Path, layers: list[np.ndarray], names: dict[tuple[int, int], tuple[str, ...]]
) -> list[Segment]:
    """`names` gives the name, and perhaps the meaning, of a (layer, number)."""
    counts: Counter[tuple[int, int]] = Counter()
    for layer, labels in enumerate(layers):
        for plane in labels:  # One at a time, so that nothing of the image's size is allocated.
            values, voxels = np.unique(plane[plane != 0], return_counts=True)
            _check_labels(path, values, len(counts))
            counts.update({(layer, int(value)): int(count) for value, count in zip(values, voxels, strict=True)})
    return [Segment(key[1], key[0], counts[key], *names.get(key, ())) for key in sorted(counts)]


def _read_nifti(path: Path) -> Segmentation:
    # nibabel rather than ITK, which refuses a tilted gantry's shear, and reads a truncated file as zeros.
    import nibabel

    logging.getLogger("nibabel.global").setLevel(logging.CRITICAL)
    is_compressed = first_bytes(path, 2) == b"\x1f\x8b"
    with gzip.open(path) if is_compressed else path.open("rb") as file:
        is_version_2 = file.read(8)[4:7] == b"n+2"
        file.seek(0)
        image: Any = (nibabel.Nifti2Image if is_version_2 else nibabel.Nifti1Image).from_stream(file)
        _check_size(path, image.shape[:3], math.prod(image.shape[3:]))
        # Slice by slice, as many tools save labels as 8-byte floats.
        planes = image.dataobj.reshape((*image.shape[:2], -1))
        voxels = np.empty(planes.shape[::-1], np.uint8)
        for index in range(len(voxels)):
            plane = planes[..., index].T
            if plane.dtype.kind == "f":  # A scale factor in the header leaves labels slightly off whole numbers.
                plane = np.where(np.abs(plane - plane.round()) < 0.02, plane.round(), plane)
            _check_labels(path, plane)
            voxels = voxels.astype(np.promote_types(voxels.dtype, np.min_scalar_type(int(plane.max()))), copy=False)
            voxels[index] = plane
        file.read(1)  # gzip checks its CRC only at the end.
    layers = list(voxels.reshape(-1, *image.shape[2::-1]))

    header, (affine, warnings) = image.header, _nifti_affine(image)
    mm_per_unit = {"meter": 1000.0, "micron": 0.001}.get(header.get_xyzt_units()[0], 1.0)
    T_lps_index = np.diag([*(RAS_TO_LPS * mm_per_unit), 1]) @ affine[:, [2, 1, 0, 3]]

    names: dict[tuple[int, int], tuple[str, ...]] = {}
    for content in (extension.content for extension in header.extensions):
        if table := re.search(rb"<LabelTable>.*</LabelTable>", content, re.S):  # as TotalSegmentator writes it
            names = {(0, int(label.attrib["Key"])): (label.text or "",) for label in ElementTree.fromstring(table[0])}
    return Segmentation(layers, T_lps_index, _find_segments(path, layers, names), warnings=warnings)


def _nifti_affine(image: Any) -> tuple[np.ndarray, list[str]]:
    """Of the header's two forms, the one that 3D Slicer takes; but only the sform can hold a tilted gantry's shear."""
    (sform, sform_code), (qform, _) = image.header.get_sform(coded=True), image.header.get_qform(coded=True)
    if sform is None and qform is None:
        return image.affine, ["the image has no orientation, so it may be mirrored; export it again with its geometry"]
    corners = np.array(list(product(*((0, size) for size in image.shape[:3]), [1])))
    tolerance_mm = 0.1 * min(image.header.get_zooms()[:3])
    if sform is None or qform is None or np.abs(corners @ (sform - qform).T).max() < tolerance_mm:
        return image.affine, []
    axes = unit(sform[:3, :3].T)
    name = "sform" if sform_code == 1 or not np.allclose(axes @ axes.T, np.eye(3), atol=1e-3) else "qform"
    warning = f"the image's qform and sform differ, and programs choose differently between them; the {name} was used"
    return sform if name == "sform" else qform, [warning]


def _read_nrrd(path: Path) -> Segmentation:
    import nrrd

    with path.open("rb") as file:
        header = nrrd.read_header(line.decode(errors="replace") for line in file)  # It would drop a name's accents.
        sizes = header["sizes"]
        steps = header.get("space directions", np.diag(header.get("spacings", np.ones(len(sizes)))))
        spatial = [axis for axis, step in enumerate(steps) if np.isfinite(step).all()][:3]
        _check_size(path, tuple(sizes[spatial]), math.prod(map(int, np.delete(sizes, spatial))))
        voxels = nrrd.read_data(header, file, str(path))
    layers = list(np.moveaxis(voxels, spatial, [-1, -2, -3]).reshape(-1, *sizes[spatial][::-1]))

    names: dict[tuple[int, int], tuple[str, ...]] = {}
    for key, name in header.items():
        if segment := re.fullmatch(r"Segment(\d+)_Name", key):
            # Before Slicer 4.11 each segment had a layer to itself, and said nothing of it.
            layer = header.get(f"Segment{segment[1]}_Layer", segment[1] if len(layers) > 1 else "0")
            names[int(layer), int(header.get(f"Segment{segment[1]}_LabelValue", 1))] = (name,)

    # Early versions of Slicer wrote segments along a fourth spatial axis, in RAS, and named no space.
    space = header.get("space", "RAS" if names and header.get("space dimension") == 4 else "").upper()
    signs = _NRRD_SPACES.get("".join(word[0] for word in space.split("-"))[:3] if "-" in space else space[:3])
    warnings = [] if signs else ["the image does not say which way the patient lies (it has no anatomical `space`)"]
    mm_per_unit = mm_per(header.get("space units", ["mm"])[0]) or 1.0
    T_index = rigid(steps[spatial[::-1], :3].T, header.get("space origin", np.zeros(3))[:3])
    T_lps_index = np.diag([*np.multiply(signs or (1, 1, 1), mm_per_unit), 1]) @ T_index
    return Segmentation(layers, T_lps_index, _find_segments(path, layers, names), warnings=warnings)


def _read_dicom(path: Path) -> Segmentation:
    import highdicom
    import pydicom

    header = pydicom.dcmread(path, stop_before_pixels=True)
    if header.Modality == "RTSTRUCT":
        raise InputError(
            f"{path}: an RTSTRUCT holds contours, which are not read; "
            "import it into 3D Slicer with the SlicerRT extension, and save it as .seg.nrrd"
        )
    if header.Modality != "SEG":
        raise InputError(f"{path}: DICOM, but not a segmentation (SEG); segment the liver first")
    _check_size(path, (1, header.Rows, header.Columns), int(header.NumberOfFrames))

    # highdicom stacks slices upright and as far apart as the header says. Their positions know better.
    dataset, (step, spacing, count) = pydicom.dcmread(path), _slice_step(header, path)
    _check_size(path, (count, header.Rows, header.Columns), 1)
    for groups in (*dataset.SharedFunctionalGroupsSequence, *dataset.PerFrameFunctionalGroupsSequence):
        for measures in groups.get("PixelMeasuresSequence", []):
            measures.SpacingBetweenSlices = spacing
    image = highdicom.seg.Segmentation.from_dataset(dataset, copy=False)
    layers: list[np.ndarray] = []
    names: dict[tuple[int, int], tuple[str, ...]] = {}
    for number in image.segment_numbers:
        volume = image.get_volume(segment_numbers=[number], rescale_fractional=False, rtol=0.2, perpendicular_tol=0.5)
        voxels = np.flatnonzero(volume.array > image.get("MaximumFractionalValue", 0) // 2)
        layer = next((at for at, labels in enumerate(layers) if not labels.flat[voxels].any()), len(layers))
        if layer == len(layers):
            _check_size(path, volume.spatial_shape, layer + 1)
            layers.append(np.zeros(volume.spatial_shape, np.uint16))
        layers[layer].flat[voxels] = number
        about = image.get_segment_description(number)
        names[layer, number] = (about.segment_label, about.segmented_property_type.meaning)
    T_lps_index = volume.affine
    T_lps_index[:3, 0] = step * np.sign(step @ T_lps_index[:3, 0])
    return Segmentation(layers, T_lps_index, _find_segments(path, layers, names), omits_empty_slices=True)


def _slice_step(header: Any, path: Path) -> tuple[np.ndarray, float, int]:
    """The way from one slice to the next, its length across the slices, and how many slices the frames span."""
    from highdicom.spatial import PixelToReferenceTransformer

    frames = range(1, int(header.NumberOfFrames) + 1)
    affines = np.array([PixelToReferenceTransformer.for_image(header, frame_number=at).affine for at in frames])
    normal, positions = unit(np.cross(affines[0, :3, 0], affines[0, :3, 1])), affines[:, :3, 3]
    heights = positions @ normal
    first, gaps = positions[heights.argmin()], np.diff(np.sort(heights))
    gaps = gaps[gaps > 0.01]
    count = int(np.round(gaps / np.median(gaps)).sum()) if len(gaps) else 0
    step = (positions[heights.argmax()] - first) / count if count else normal
    slices = np.round((positions - first) @ normal / (step @ normal))
    if np.linalg.norm(first + np.outer(slices, step) - positions, axis=1).max() > 0.2 * np.linalg.norm(step):
        raise InputError(f"{path}: its slices are unevenly spaced; open it in 3D Slicer and save it as .seg.nrrd")
    return step, float(step @ normal), count + 1
