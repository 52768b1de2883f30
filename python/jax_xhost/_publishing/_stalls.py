"""Warnings about fetches that make no progress. The core gives those about transfers."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from jax_xhost._base._errors import printable
from jax_xhost._base._settings import logger

FIRST_WARNING_SECONDS = 30.0


class Stall(NamedTuple):
    key: Hashable  # Equal for as long as it is the same fetch.
    idle: float
    what: str  # It follows "no progress for 30 s on".


class StallWarnings:
    """Warns of each stall after 30 s, and again whenever it has lasted twice as long."""

    def __init__(self) -> None:
        self._due: dict[Hashable, float] = {}  # The idle time for the next warning.

    def look_at(self, stalls: Iterable[Stall]) -> None:
        """Takes all that there are now. Call it with no lock held, since it logs."""
        earlier, self._due = self._due, {}
        for key, idle, what in stalls:
            if idle < FIRST_WARNING_SECONDS:
                continue
            due = earlier.get(key, FIRST_WARNING_SECONDS)
            if idle >= due:
                logger.warning("no progress for %.0f s on %s", idle, printable(what))
            while due <= idle:
                due *= 2
            self._due[key] = due
