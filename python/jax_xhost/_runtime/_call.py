"""A call, once its trees have been described."""

import dataclasses
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from jax_xhost._memory._backend import Backend
from jax_xhost._plan._halves import Planned
from jax_xhost._tree._description import Description
from jax_xhost._tree._trees import Tree

DEFAULT_BUDGET = 256 << 20

Channels: TypeAlias = Sequence[tuple[int, bool]]  # A peer, and whether we send to it.
# As the user gave them: src_index, dst_index, axis, accumulate, convert and budget.
Options: TypeAlias = tuple[Any, Any, Any, Any, Any, Any]


class Batch(NamedTuple):
    """Sources that come into being together."""

    members: tuple[int, ...]  # Its leaves, in the order in which they travel.
    size: int  # The most bytes that it adds to one device.
    make: Callable[[], list[Any]]  # Gives their plain arrays.


class Stream(NamedTuple):
    """Sources that follow their call's turn, batch by batch."""

    ready: tuple[int, ...]  # The leaves that exist already, and travel first.
    batches: Sequence[Batch]
    budget: float
    collective: bool = False  # Whether other processes wait for this one to make each batch.
    unattended: bool = False  # Whether the caller leaves it to a thread.


@dataclasses.dataclass(eq=False, slots=True)
class Call:
    """It holds no array. A side that belongs to another job is None."""

    src: Tree | None
    dst: Tree | None
    channels: Channels
    backend: Backend
    marks: tuple[int, int]  # The sides of its JaxXhost_Origin.
    gathers: bool
    ours: Description  # Our sources, or else our destinations.
    planned: Planned | None  # None if that takes word from the peers. Then it has the rest:
    side: bytes = b""  # What we tell the peers.
    # Reads what they tell us, and returns what plans with it. Either step may raise.
    hear: Callable[[bytes], Callable[[bool], Planned]] | None = None
    size: int = 0  # An estimate of its bytes, until it is planned.
    theirs: Description | None = None  # Inside a job, our destinations.
    heard: tuple[Planned, bytes] | None = None  # What they told us last, which a repeat guesses.


Described: TypeAlias = tuple[Call, list[Any], list[Any], Stream | None]


class Scope(Protocol):
    """Whom a call is made with: the processes of this job, or those of a linked one."""

    def describe(self, arrays: Any, dsts: Any, options: Options) -> Described:
        """Checks the call. Returns it, and each side's leaves in the order of their paths."""

    def channels(self, arrays: Any, dsts: Any) -> Channels:
        """Those of a call that is refused, however wrong it is."""

    def voters(self, call: Call) -> frozenset[int]:
        """The processes of this job that answer `done(everywhere=True)` together."""


def parse_budget(budget: Any) -> float:
    if isinstance(budget, bool) or not isinstance(budget, numbers.Real) or not float(budget) > 0:
        raise ValueError(f"budget must be a positive number of bytes, or math.inf, not {budget!r}")
    return float(budget)


def parse_accumulate(accumulate: Any) -> bool:
    if accumulate not in (True, False):
        raise TypeError(f"accumulate must be True or False, not {accumulate!r}")
    return bool(accumulate)
