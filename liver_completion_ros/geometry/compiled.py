"""How the hot loops are compiled and cached. They free the GIL, and assume that every value is finite."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core import event

from liver_completion_ros.files import has_room

_PACKAGE = Path(__file__).parents[1]
_ROOM_BYTES = 32 << 20  # several times what all the kernels take


def _cache_folder() -> str:
    """The first that can be written and has room, or "". numba itself fails where none can, or the disk is full."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111, for a user with no home
    folders = filter(None, [os.environ.get("NUMBA_CACHE_DIR"), _PACKAGE / "__pycache__", Path(home, _PACKAGE.name)])
    return next((str(folder) for folder in folders if has_room(Path(folder), _ROOM_BYTES)), "")


class _Announcer(event.Listener):
    """Says once why the first start is slow."""

    has_spoken = False

    def on_start(self, started: event.Event) -> None:
        if not self.has_spoken and started.data["dispatcher"].py_func.__module__.startswith(_PACKAGE.name):
            self.has_spoken = True
            later = "Later starts skip this." if _CACHE else "To keep them, set NUMBA_CACHE_DIR to a folder with room."
            logging.getLogger(_PACKAGE.name).warning("Compiling the kernels, which can take a minute. %s", later)

    def on_end(self, ended: event.Event) -> None:
        pass


def kernel(signature: Any = None, **options: Any) -> Callable[[Callable], Any]:
    """`numba.njit`, with our cache and our defaults."""

    def decorate(function: Callable) -> Any:
        usual, numba.config.CACHE_DIR = numba.config.CACHE_DIR, _CACHE  # type: ignore[attr-defined]
        try:
            return numba.njit(signature, cache=bool(_CACHE), nogil=True, **options)(function)
        finally:
            numba.config.CACHE_DIR = usual  # type: ignore[attr-defined]

    return decorate


_CACHE = _cache_folder()
event.register("numba:compile", _Announcer())

compiled = kernel(fastmath=True, error_model="numpy")
inlined = kernel(fastmath=True, error_model="numpy", forceinline=True)
f32: Any = np.float32  # numba widens to 64 bits at any plain literal; to mypy these are all floats
