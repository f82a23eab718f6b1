"""How the time and the memory of reading the user's files grow with their size."""

import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from liver_completion_ros.geometry.surface import Surface
from liver_completion_ros.io.exports import ply_bytes
from liver_completion_ros.io.models import load_anatomy
from liver_completion_ros.io.scans import open_scan
from liver_completion_ros.live.memory import release_free_pages
from liver_completion_ros.processes import end_with
from liver_completion_ros.simulation.scenes import sheet

# Ten times these is what the largest of users' files hold: 2 million triangles, and 512 x 512 x 1000 voxels.
USUAL_SIZES = {"triangles": 200_000, "voxels": 512 * 512 * 100, "points": 640 * 480}

_RADII_MM = np.array([100.0, 70.0, 60.0])


class Scaling(NamedTuple):
    what: str
    size: int
    seconds: float  # of the processor, summed over its cores
    memory_mb: float = np.nan  # the peak, above what the libraries take


def measure_scaling(usual_sizes: dict[str, int] = USUAL_SIZES, factor: int = 10) -> list[Scaling]:
    """Read a synthetic file of each kind at its usual size and at `factor` times that.

    A model is read, repaired and checked, which leaves a surface of bounded size: no later step sees the input's size.
    """
    results = []
    with tempfile.TemporaryDirectory() as folder:
        for what, usual in usual_sizes.items():
            warm_up = _write(what, usual // 1000, Path(folder) / "warm_up")
            for size, reads in ((usual, factor), (factor * usual, 1)):
                path = _write(what, size, Path(folder) / "input")
                # A process's peak memory cannot be reset, and one that the fork server makes inherits none of ours.
                context = multiprocessing.get_context("forkserver")
                with ProcessPoolExecutor(1, context, end_with, (os.getpid(),)) as process:
                    seconds, memory_mb = process.submit(_measure, what, warm_up, path, reads).result()
                results.append(Scaling(f"reading {what}", size, seconds, memory_mb))
    return results


def _measure(what: str, warm_up: Path, path: Path, reads: int) -> tuple[float, float]:
    """The least processor time of three runs, and the peak memory. `reads` makes both sizes' runs equally long."""
    read = open_scan if what == "points" else load_anatomy
    read(warm_up)
    before_mb, seconds = psutil.Process().memory_info().rss / 1e6, []
    for _ in range(3):  # A virtual machine may be slow to hand out memory that it has not handed out before.
        start = time.process_time()
        for _ in range(reads):
            release_free_pages()  # A user's one read finds no memory ready, whatever its size.
            read(path)
        seconds.append((time.process_time() - start) / reads)
    return min(seconds), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6 - before_mb


def _write(what: str, size: int, stem: Path) -> Path:
    path = stem.with_suffix(".nii.gz" if what == "voxels" else ".ply")
    if what == "voxels":
        _write_segmentation(size, path)
    elif what == "triangles":
        path.write_bytes(ply_bytes(_ellipsoid(size)))
    else:
        points = _ellipsoid(1000).sample(size, np.random.default_rng(0))[0]
        path.write_bytes(ply_bytes(Surface(points, np.empty((0, 3), int))))
    return path


def _ellipsoid(triangles: int) -> Surface:
    """A grid of latitudes and longitudes, whose seam and poles are left for the repair to join."""
    count = round(np.sqrt(triangles / 2)) + 1
    down, around = np.meshgrid(np.linspace(0, np.pi, count), np.linspace(0, 2 * np.pi, count), indexing="ij")
    vertices = np.stack([np.sin(down) * np.cos(around), np.sin(down) * np.sin(around), np.cos(down)], axis=-1)
    return sheet(vertices * _RADII_MM)


def _write_segmentation(voxels: int, path: Path) -> None:
    """A liver with a tumour in a field of view of fixed size, so that more voxels are also more of the liver's."""
    import nibabel

    side = min(512, round(np.sqrt(voxels / 100)))
    shape = np.array([side, side, round(voxels / side**2)])
    spacing = np.array([360, 360, 300]) / shape
    x, y, z = (((np.arange(shape[axis]) - shape[axis] / 2) * spacing[axis] / _RADII_MM[axis]) ** 2 for axis in range(3))
    labels, in_plane = np.empty(shape, np.uint8, order="F"), x[:, None] + y
    for index, height in enumerate(z):
        labels[..., index] = (in_plane + height < 1).astype(np.uint8) + (in_plane + height < 0.05)
    nibabel.save(nibabel.Nifti1Image(labels, np.diag([*spacing, 1])), path)
