"""The folder in which an unfinished `prepare` or experiment keeps its work, so that it can go on after any stop."""

import fcntl
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.numpy
from joblib import Parallel, delayed

from liver_completion_ros.errors import InputError
from liver_completion_ros.files import written_whole
from liver_completion_ros.processes import end_with

Arrays = dict[str, np.ndarray]
Job = Callable[[], Arrays]
Make = Callable[..., list[Arrays]]
Report = Callable[[str, int, int], None]  # the stage, how many of its items are done, and how many it has

_KEY = "made-by-liver-completion"
_CHUNKS = 12


class Workspace:
    def __init__(self, folder: Path, report: Report) -> None:
        self.folder, self._report = folder, report

    def kept(self, name: str, make: Job) -> Arrays:
        """What an earlier run saved under this name, or else `make()`, saved."""
        if not self._path(name).exists():
            self._save(name, make())
        return self._load(name)

    def each(self, stage: str, jobs: Mapping[str, Job], side_by_side: bool = True, items: int = 0) -> dict[str, Arrays]:
        """`kept` for many jobs, on every core. Progress is counted in jobs, or in the `items` that they share out."""
        missing, items = [name for name in jobs if not self._path(name).exists()], items or len(jobs)
        done = len(jobs) - len(missing)
        self._report(stage, items * done // len(jobs), items)
        # Shared memory would make the arrays read-only, for which numba would compile every kernel again.
        workers = Parallel(
            n_jobs=-1 if side_by_side else 1,
            return_as="generator",
            max_nbytes=None,
            batch_size=1,
            initializer=end_with,
            initargs=(os.getpid(),),
        )
        for arrays, name in zip(workers(delayed(jobs[name])() for name in missing), missing, strict=True):
            self._save(name, arrays)
            done += 1
            self._report(stage, items * done // len(jobs), items)
        return {name: self._load(name) for name in jobs}

    def gathered(
        self, stage: str, count: int, make: Make, *arguments: object, chunk: int = 0, label: str = ""
    ) -> Arrays:
        """The stacked items of `make(indices, *arguments)` over `range(count)`, made and kept in chunks."""
        size = chunk or int(np.clip(count // _CHUNKS, 6, 40))
        jobs = {
            f"{stage}{label}-{first}": partial(_stacked, make, range(count)[first : first + size], *arguments)
            for first in range(0, count, size)
        }
        parts = list(self.each(stage, jobs, items=count).values())
        return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"

    def _save(self, name: str, arrays: Arrays) -> None:
        with written_whole(self._path(name)) as file:
            file.write(safetensors.numpy.save({key: np.asarray(array, order="C") for key, array in arrays.items()}))

    def _load(self, name: str) -> Arrays:
        return safetensors.numpy.load_file(self._path(name))


def _stacked(make: Make, *arguments: object) -> Arrays:
    items = make(*arguments)
    return {key: np.stack([item[key] for item in items]) for key in items[0]}


def holds_other_work(result: Path, key: str) -> bool:
    """Whether `workspace_for` would throw work away."""
    marker = _folder_for(result) / _KEY
    return marker.is_file() and marker.read_text() != key


def _folder_for(result: Path) -> Path:
    return result.with_name(f"{result.name}.partial")


@contextmanager
def workspace_for(result: Path, key: str, report: Report) -> Iterator[Workspace]:
    """`RESULT.partial`, which is removed once the block succeeds. Work saved under another `key` is thrown away."""
    folder = _folder_for(result)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()) and not (folder / _KEY).exists():
            raise InputError(f"{folder}: this name is needed for unfinished work, but the folder holds other files")
        with (folder / _KEY).open("a+") as marker:
            try:
                fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"{result}: another run is making this now") from None
            marker.seek(0)
            if marker.read() != key:
                for stale in folder.glob("*.safetensors"):
                    stale.unlink()
                marker.truncate(0)
                marker.write(key)
                marker.flush()
            yield Workspace(folder, report)
            shutil.rmtree(folder)
    except OSError as error:
        raise InputError(f"{error.filename or folder}: cannot be written: {error.strerror}") from None
