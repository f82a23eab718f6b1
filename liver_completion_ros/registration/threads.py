"""Running a compiled kernel on every core.

A plain thread pool over `nogil` kernels, because numba's own `parallel=True` may abort when two Python threads enter
it at once, as they do in the nodes. `NUMBA_NUM_THREADS` sets the count; the default is the cores that we may use.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from itertools import pairwise
from typing import TypeVar

import numba
from threadpoolctl import ThreadpoolController

THREADS: int = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
Item = TypeVar("Item")
Result = TypeVar("Result")
_POOL = ThreadPoolExecutor(thread_name_prefix="kernel")


def run_ranges(kernel: Callable[..., None], count: int, *arguments: object) -> None:
    """Call `kernel(start, stop, *arguments)` on ranges that together cover `range(count)` once.

    The kernel writes item i's result into row i of an argument, so nothing depends on how the items were shared out.
    """
    parts = min(count, 4 * THREADS)
    waiting = iter([(count * a // parts, count * b // parts) for a, b in pairwise(range(parts + 1))])

    def work() -> None:
        for start, stop in waiting:
            kernel(start, stop, *arguments)

    helpers = [_POOL.submit(work) for _ in range(min(THREADS, parts) - 1)]
    work()  # The caller works too, so a busy pool delays nobody.
    for helper in helpers:
        if not helper.cancel():
            helper.result()


def in_parallel(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`map`, for a function that spends its time outside the GIL."""
    results: dict[int, Result] = {}

    def run(start: int, stop: int) -> None:
        results.update((index, function(items[index])) for index in range(start, stop))

    run_ranges(run, len(items))
    return [results[index] for index in range(len(items))]


def one_blas_thread() -> AbstractContextManager:
    """Our matrices are small, and BLAS's threads would only spin on the cores that ours need."""
    return _libraries().limit(limits=1, user_api="blas")


_libraries = cache(ThreadpoolController)  # looking for them takes milliseconds


@contextmanager
def thread_count(count: int) -> Iterator[None]:
    """For the whole process, so only for measuring."""
    global THREADS
    before, THREADS = THREADS, count
    try:
        yield
    finally:
        THREADS = before
