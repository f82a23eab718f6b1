"""How the hot loops are compiled. They free the GIL, and assume that every value is finite."""

from typing import Any

import numba
import numpy as np

_OPTIONS: dict[str, Any] = {"cache": True, "nogil": True, "fastmath": True, "error_model": "numpy"}

compiled = numba.njit(**_OPTIONS)
inlined = numba.njit(**_OPTIONS, forceinline=True)
f32: Any = np.float32  # numba widens to 64 bits at any plain literal; to mypy these are all floats
