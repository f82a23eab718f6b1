"""The largest inputs that are read. Anything larger is refused before it is loaded."""

from pathlib import Path

from liver_completion_ros.errors import InputError

LIMITS = {
    "triangles": 5_000_000,
    "points": 10_000_000,
    "voxels": 600_000_000,
    "voxels in all its layers": 4_000_000_000,
    "landmarks": 10_000,
    "bytes": 2_000_000_000,  # of a mesh, a scan or a list of landmarks
}


def check_limit(path: Path, count: int, what: str) -> None:
    if count > LIMITS[what]:
        raise InputError(f"{path}: too large: {count:,} {what}, and the limit is {LIMITS[what]:,}")


def check_occurrences(path: Path, mark: bytes, what: str, spare: int = 0) -> None:
    """For formats with no counts: each `mark` stands for one of `what`. The file is never held in memory."""
    count, tail = -spare, b""
    with path.open("rb") as file:
        while count <= LIMITS[what] and (chunk := file.read(1 << 22)):
            chunk = tail + chunk
            count, tail = count + chunk.count(mark), chunk[len(chunk) - len(mark) + 1 :]
    if count > LIMITS[what]:
        raise InputError(f"{path}: too large: it has more {what} than the limit of {LIMITS[what]:,}")
