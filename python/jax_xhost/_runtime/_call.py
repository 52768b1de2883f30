"""A call once its arguments have been read: its signature, and what changes from call to call."""

import dataclasses
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from jax_xhost._tree._rows import Axes, Axis, Index, Rows
from jax_xhost._tree._trees import Tree

DEFAULT_BUDGET = 256 << 20

Channels: TypeAlias = Sequence[tuple[int, bool]]  # A peer, and whether we send to it.


@dataclasses.dataclass(slots=True)
class Options:
    """As the user gave them, unchecked. `start_transfer` says what each means."""

    src_index: Index | None = None
    dst_index: Index | None = None
    axis: Axis = 0
    accumulate: bool = False
    convert: Callable[[Any], Any] | None = None
    budget: float = DEFAULT_BUDGET


class Batch(NamedTuple):
    """Sources that come into being together."""

    members: tuple[int, ...]  # Its leaves, in the order in which they travel.
    size: int  # The most bytes that it adds to one device.
    make: Callable[[], list[Any]]  # Gives their plain arrays.


class Stream(NamedTuple):
    """Sources that do not all exist yet, and follow their call's turn batch by batch."""

    ready: tuple[int, ...]  # The leaves that exist already. They are the first batch.
    batches: Sequence[Batch]
    budget: float
    collective: bool = False  # Whether other processes wait for this one to make each batch.
    unattended: bool = False  # Whether the caller leaves its one batch to a worker.


class Signature(NamedTuple):
    """The key to a prepared call, and all that goes into preparing it.

    Whatever a prepared call depends on must be a field here. It holds no array.
    """

    scope: object  # This job, or one direction of one link.
    src: Tree | None  # After `convert`. None if that side belongs to another job.
    dst: Tree | None  # With specs in place of shardings.
    src_owners: tuple[int, ...]  # Which leaves have which index, as in `Rows`.
    dst_owners: tuple[int, ...]
    axes: Axes
    accumulate: bool
    order: tuple[int, ...]  # In which the leaves travel, if not in that of their paths.
    streamed: bool  # Whether the sources come as a `Stream`.
    budget: float
    staging: str  # These two are the settings that choose a backend.
    encrypt: bool


@dataclasses.dataclass(slots=True)
class Call:
    """One call. Its lists of leaves are in the order of their paths."""

    signature: Signature
    sources: list[Any]
    destinations: list[Any]
    dsts: Any  # The user's own tree, for an error that consumes nothing.
    src_rows: Rows
    dst_rows: Rows
    manifest: bytes  # Of the sources' host leaves.
    stream: Stream | None


def parse_budget(budget: Any) -> float:
    if isinstance(budget, bool) or not isinstance(budget, numbers.Real) or not float(budget) > 0:
        raise ValueError(f"budget must be a positive number of bytes, or math.inf, not {budget!r}")
    return float(budget)


def parse_accumulate(accumulate: Any) -> bool:
    if accumulate not in (True, False):
        raise TypeError(f"accumulate must be True or False, not {accumulate!r}")
    return bool(accumulate)
