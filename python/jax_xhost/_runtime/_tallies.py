"""Counts of the transfers that have ended, by peer, direction and outcome, for metrics."""

import bisect
import collections
import dataclasses
import operator
import threading
from typing import Any, NamedTuple

# The upper bounds, in seconds, by which durations are counted. The core has the same.
BOUNDS = (1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0, 100.0)
# Peers may come and go for ever, each under a new name. Past this, they are all called "others".
_MAX_TALLIES = 4096


class Key(NamedTuple):
    peer: str
    direction: str
    outcome: str


@dataclasses.dataclass(frozen=True)
class Tally:
    bytes: int = 0
    seconds: float = 0.0
    # How many took at most each bound and more than the one before, and then the rest.
    counts: tuple[int, ...] = (0,) * (len(BOUNDS) + 1)

    def __add__(self, other: "Tally") -> "Tally":
        counts = tuple(map(operator.add, self.counts, other.counts))
        return Tally(self.bytes + other.bytes, self.seconds + other.seconds, counts)


def add_rows(tallies: dict[Key, Tally], rows: list[dict[str, Any]]) -> None:
    """Adds the tallies in a session's statistics."""
    for row in rows:
        tally = Tally(row["bytes"], row["nanoseconds"] / 1e9, tuple(row["counts"]))
        _add(tallies, Key(row["peer"], row["direction"], row["outcome"]), tally)


def record(key: Key, seconds: float) -> None:
    """Counts something that is no transfer of the core's, such as a whole fetch."""
    bucket = bisect.bisect_left(BOUNDS, seconds)
    counts = tuple(int(i == bucket) for i in range(len(BOUNDS) + 1))
    with lock:
        _add(settled, key, Tally(0, seconds, counts))


def count(event: str, times: int) -> None:
    with lock:
        counts[event] += times


def _add(tallies: dict[Key, Tally], key: Key, tally: Tally) -> None:
    if len(tallies) >= _MAX_TALLIES and key not in tallies:
        key = key._replace(peer="others")
    tallies[key] = tallies.get(key, Tally()) + tally


lock = threading.RLock()  # Guards these two.
counts: collections.Counter[str] = collections.Counter()  # Of other events, for `stats()`.
settled: dict[Key, Tally] = {}  # Of fetches, and of the sessions that have closed.
