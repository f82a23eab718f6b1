"""What reading and writing any of the user's files has in common."""

import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from liver_completion_ros.errors import InputError


def first_bytes(path: Path, count: int = 4096) -> bytes:
    """The start of a file that must exist, be readable and hold something."""
    try:
        with path.open("rb") as file:
            start = file.read(count)
    except FileNotFoundError:
        raise InputError(f"{path}: no such file") from None
    except IsADirectoryError:
        raise InputError(f"{path}: is a folder, not a file") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    if not start:
        raise InputError(f"{path}: the file is empty")
    return start


def has_room(folder: Path, size: int) -> bool:
    """Whether so many bytes can be written in the folder, which is made if need be."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            os.posix_fallocate(file.fileno(), 0, size)
    except OSError:
        return False
    return True


def refuse_to_replace(*paths: Path) -> None:
    if path := next(filter(Path.exists, paths), None):
        raise InputError(f"{path}: already exists, and is left as it is; --overwrite replaces it")


@contextmanager
def written_whole(path: Path, overwrite: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the name `path` only once all of it is on the disk."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if overwrite:
                partial.replace(path)
            else:
                _name_unless_taken(partial, path)
        finally:
            partial.unlink(missing_ok=True)


def _name_unless_taken(partial: Path, path: Path) -> None:
    try:
        os.link(partial, path)  # Unlike a rename, this fails if another process took the name first.
    except OSError:
        if os.path.lexists(path):
            raise InputError(f"{path}: already exists, and is left as it is") from None
        partial.rename(path)  # USB sticks and some network shares have no hard links.


@contextmanager
def written_together(folder: Path) -> Iterator[Path]:
    """A scratch folder whose files move into `folder` once all are written. No other file there is touched."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as name:
            yield Path(name)
            for source in sorted(Path(name).rglob("*")):
                target = folder / source.relative_to(name)
                if source.is_dir():
                    target.mkdir(exist_ok=True)
                else:
                    source.replace(target)


@contextmanager
def writing(path: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}") from None


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Whatever a library raises or warns of while it reads a file, the user gets one line."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They quote the file, which may name the patient.
            yield
    except (InputError, ImportError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{path}: truncated or damaged: it cannot be read as {kind}") from error
