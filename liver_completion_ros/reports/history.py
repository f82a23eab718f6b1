"""What is kept of a stream of any length, in a fixed amount of memory."""

from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np

Item = TypeVar("Item")


class EvenSample(Generic[Item]):
    """At most `most` items, evenly spaced. Whenever it is full it drops every other one."""

    def __init__(self, most: int) -> None:
        self.items: list[Item] = []
        self._most, self._stride, self._count = most, 1, 0

    def offer(self, make: Callable[[], Item]) -> None:
        """`make` is called only if the item is kept for now."""
        if self._count == self._most * self._stride:
            self.items, self._stride = self.items[::2], 2 * self._stride
        if self._count % self._stride == 0:
            self.items.append(make())
        self._count += 1


class Envelope:
    """The least and the greatest of each column over runs of rows, so that no peak is lost. NaN counts as absent."""

    def __init__(self, runs: int, columns: int) -> None:
        """`runs` is even."""
        self._low, self._high = np.full((2, runs, columns), np.nan)
        self._stride, self._count = 1, 0

    def add(self, row: np.ndarray) -> None:
        is_full = self._count == len(self._low) * self._stride
        self._stride *= 1 + is_full
        run = self._count // self._stride
        for values, pick in ((self._low, np.fmin), (self._high, np.fmax)):
            if is_full:
                values[:run], values[run:] = pick(values[::2], values[1::2]), np.nan
            values[run] = pick(values[run], row)
        self._count += 1

    @property
    def ranges(self) -> np.ndarray:
        """(columns, runs, 2)"""
        return np.dstack([self._low.T, self._high.T])[:, : -(-self._count // self._stride)]
