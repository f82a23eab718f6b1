"""How the hot loops are compiled. They free the GIL, and assume that every value is finite."""

from typing import Any

import numba
import numpy as np

_OPTIONS: dict[str, Any] = {"cache": True, "nogil": True, "fastmath": True, "error_model": "numpy"}

compiled = numba.njit(**_OPTIONS)
# For helpers that make no array. They count no references: that is slow, and slower still on what threads share.
_OPTIONS_OF_HELPERS: dict[str, Any] = _OPTIONS | {"_nrt": False}
helper = numba.njit(**_OPTIONS_OF_HELPERS)
inlined = numba.njit(**_OPTIONS_OF_HELPERS, forceinline=True)
f32: Any = np.float32  # numba widens to 64 bits at any plain literal; to mypy these are all floats


@inlined
def arg_least(values: np.ndarray, sign: int) -> int:
    """`np.argmin(sign * values)` for float32 values of zero or more, in a form that vectorises.

    Such floats order as their bits do. With the index in the bits below, the search is a plain minimum.
    """
    bits, least = values.view(np.int32), np.int64(2**62)
    for i in range(len(bits)):
        least = min(least, sign * np.int64(bits[i]) << 24 | i)
    return int(least & 0xFFFFFF)
