"""Running a compiled kernel on every core.

A plain thread pool over `nogil` kernels, because numba's own `parallel=True` may abort when two Python threads enter
it at once, as they do in the nodes. `NUMBA_NUM_THREADS` sets the count; the default is the cores that we may use.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, TypeVar

import numba

THREADS: int = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
Item = TypeVar("Item")
Result = TypeVar("Result")
_POOL = ThreadPoolExecutor(THREADS, "kernel")  # With the caller, one more than the cores: some of them only wait.


def run_ranges(kernel: Callable[..., None], count: int, *arguments: object, least: int = 1) -> None:
    """Call `kernel(start, stop, *arguments)` on ranges of `least` or more that cover `range(count)` once.

    The kernel writes item i's result into row i of an argument, so nothing depends on how the items were shared out.
    """
    parts = min(max(count // least, 1), 3 * THREADS - 2)
    in_parallel(lambda part: kernel(count * part // parts, count * (part + 1) // parts, *arguments), range(parts))


def in_parallel(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`map`, for a function that spends its time outside the GIL."""
    waiting, results = enumerate(items), dict[int, Result]()

    def work() -> None:
        for index, item in waiting:
            results[index] = function(item)

    helpers = [_POOL.submit(work) for _ in range(min(THREADS, len(items)) - 1)]
    work()  # The caller works too, so a busy pool delays nobody.
    for helper in helpers:
        if not helper.cancel():
            helper.result()
    return [results[index] for index in range(len(items))]


def together(*jobs: Callable[[], Any]) -> list[Any]:
    """`in_parallel`, for jobs of different kinds."""
    return in_parallel(lambda job: job(), jobs)


def one_blas_thread() -> AbstractContextManager:
    """Our matrices are small, and BLAS's threads would only spin on the cores that ours need."""
    return _libraries().limit(limits=1, user_api="blas")


@cache  # Looking for them takes milliseconds.
def _libraries() -> Any:
    from threadpoolctl import ThreadpoolController  # which a bare GPU server need not have

    return ThreadpoolController()
