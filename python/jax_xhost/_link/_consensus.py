"""Lets the processes of one job act as one towards another job. Process 0 speaks for them."""

import itertools
import json
import time
from collections.abc import Callable
from typing import Any, Protocol

import jax

from jax_xhost._base._errors import MismatchError, PeerError, TransferError, TransferTimeout
from jax_xhost._base._store import JobStore

# How long a step that needs no waiting may take, and how late process 0 may be with its verdict.
GRACE_SECONDS = 30.0


class Interrupted(Exception):
    """The other job went away halfway; another attempt may succeed."""


class Store(Protocol):
    """Carries values between process 0 and the others."""

    def put(self, key: str, value: str) -> None: ...
    def get(self, key: str, deadline: float) -> str | None: ...
    def delete(self, key: str) -> None: ...


_ERRORS = {
    kind.__name__: kind
    for kind in (
        TransferTimeout,
        PeerError,
        MismatchError,
        TransferError,
        Interrupted,
        OSError,
        ValueError,
    )
}
_numbers = itertools.count()


class Consensus:
    """All processes create these, and take the steps of each, in the same order."""

    def __init__(self, store: Store | None = None, name: str = "") -> None:
        """With a store and a name of its own, it may be made on any thread, in any order."""
        self.rank, self.size = jax.process_index(), jax.process_count()
        self._store = store or JobStore()
        self._prefix = name or f"jax_xhost/link/{next(_numbers)}"
        self._steps = itertools.count()
        self._spent: list[str] = []
        self.step = self._prefix  # The latest one's name, which no other step of this job has.

    def decide(self, own: Any, act: Callable[[list[Any]], Any], deadline: float) -> Any:
        """Process 0 calls `act` with every process's value. All get its result, or its error."""
        if self.size == 1:
            return act([own])
        step = self.step = f"{self._prefix}/{next(self._steps)}"
        if self.rank == 0:
            return self._lead(step, own, act, deadline)
        self._store.put(f"{step}/{self.rank}", json.dumps(own))
        verdict = self._store.get(f"{step}/verdict", deadline + GRACE_SECONDS)
        if verdict is None:
            raise _absent(0)
        kind, value = json.loads(verdict)
        if kind:
            raise _ERRORS[kind](value)
        return value

    def abandon(self, steps: int, own: Any) -> None:
        """Takes the first `steps` steps without waiting, so that no other process waits for this.

        It is for a process that has failed or was interrupted. Another process passes `own` in
        each step, and process 0 fails each. A step that it has taken already keeps its outcome.
        """
        for number in range(steps if self.size > 1 else 0):
            step = f"{self._prefix}/{number}"
            if self.rank:
                self._store.put(f"{step}/{self.rank}", json.dumps(own))
            else:
                self._store.put(f"{step}/verdict", json.dumps(["TransferError", str(own)]))

    def _lead(self, step: str, own: Any, act: Callable[[list[Any]], Any], deadline: float) -> Any:
        try:
            values = [own]
            for rank in range(1, self.size):
                if (value := self._store.get(f"{step}/{rank}", deadline)) is None:
                    raise _absent(rank)
                values.append(json.loads(value))
            while self._spent:  # Everybody has left the earlier steps.
                self._store.delete(self._spent.pop())
            verdict = ["", act(values)]
            return verdict[1]
        except BaseException as error:
            kinds = (name for name, kind in _ERRORS.items() if isinstance(error, kind))
            verdict = [next(kinds, "TransferError"), str(error) or type(error).__name__]
            raise
        finally:
            self._store.put(f"{step}/verdict", json.dumps(verdict))
            self._spent.append(step)


def _absent(rank: int) -> TransferTimeout:
    return TransferTimeout(
        f"process {rank} of this job did not make the call in time; every process of a job calls "
        f"listen, accept, connect, publish and fetch, in the same order"
    )


def deadline_after(seconds: float) -> float:
    return time.monotonic() + seconds
