"""Barriers and small exchanges that do not go through the library being measured."""

import itertools
import json
from typing import Any, TypeVar

import jax

from jax_xhost._base import _compat

_TIMEOUT_MS = 600_000

T = TypeVar("T")


class Ranks:
    """The processes of a `jax.distributed` job. All of them make the same calls, in one order."""

    def __init__(self) -> None:
        self._store: Any = _compat.store_client()
        self._turns = itertools.count()
        self.rank = jax.process_index()
        self.size = jax.process_count()

    def barrier(self) -> None:
        self._store.wait_at_barrier(f"jax_xhost_cli_{next(self._turns)}", _TIMEOUT_MS)

    def gather(self, value: T) -> list[T]:
        """Every process's `value`, which JSON must be able to carry."""
        key = f"jax_xhost_cli/{next(self._turns)}"
        self._store.key_value_set(f"{key}/{self.rank}", json.dumps(value))
        return [
            json.loads(self._store.blocking_key_value_get(f"{key}/{rank}", _TIMEOUT_MS))
            for rank in range(self.size)
        ]
