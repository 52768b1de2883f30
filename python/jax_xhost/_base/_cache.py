"""A dictionary that forgets what has not been used for the longest time."""

import collections
import contextlib
from collections.abc import Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Cache(Generic[Value]):
    """For values that `functools.lru_cache` cannot make, since the key alone is not enough.

    It takes no lock, so signal handlers may use it. Two threads may both make a missing value.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._values: collections.OrderedDict[Hashable, Value] = collections.OrderedDict()

    def get(self, key: Hashable) -> Value | None:
        value = self._values.get(key)
        if value is not None:
            with contextlib.suppress(KeyError):  # Another thread has just pushed it out.
                self._values.move_to_end(key)
        return value

    def put(self, key: Hashable, value: Value) -> Value:
        self._values[key] = value
        while len(self._values) > self._limit:
            self._values.popitem(last=False)
        return value
