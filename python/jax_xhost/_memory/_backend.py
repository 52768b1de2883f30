"""The interface of a backend: what one kind of memory does for a call.

A backend is a subclass of `CallMemory`. One instance holds the memory of one call, and is asked to:

1. `borrow` the sources, batch by batch. A plain call has one batch.
2. `claim` the destinations.
3. `bind` both to the call's turn in the core, once there is a plan and it `is_ready`.

For new memory that the host can address, copy `_cpu.py`: write a `Sources` that keeps the arrays
intact, and a `CallMemory` with the abstract methods and the two class variables. Have
`_backends.choose` return it. `recycle` uses no backend, so the plain `Fence` must suit that memory.
"""

import abc
import contextlib
import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import ClassVar, Protocol, TypeAlias

from jax_xhost import _native
from jax_xhost._base import _abi
from jax_xhost._base._workers import Workers
from jax_xhost._memory._aliasing import Ties
from jax_xhost._memory._arrivals import Arrivals, DeviceArrivals
from jax_xhost._memory._destinations import Destinations, Exposed
from jax_xhost._memory._fence import Fence
from jax_xhost._memory._held import Held
from jax_xhost._plan._halves import Planned
from jax_xhost._tree._description import Description
from jax_xhost._tree._leaf import subset
from jax_xhost._tree._tiling import Place
from jax_xhost._tree._trees import Tree

# Waits so many seconds for a milestone of the call: True, False if it has not come, or the failure.
Wait: TypeAlias = Callable[[int, float], bool | _native.Failure]


class Core(Protocol):
    """What a backend needs of the Python `Session`, through which it reaches the core."""

    native: _native.Session
    here: Place
    workers: Workers


@dataclasses.dataclass(frozen=True, slots=True)
class Terms:
    """What a backend needs to know that is the same for every call with one signature."""

    core: Core
    marks: tuple[int, int]  # The sides of the call's JaxXhost_Origin.
    budget: float
    gathers: bool  # Whether the sources are to be read during the call, and no later.
    streamed: bool  # Whether batches of sources may follow after the call is bound.


@dataclasses.dataclass(frozen=True)
class Rehearsal:
    """The call that `warm_up` is to prepare for."""

    src: Tree
    batches: list[tuple[int, ...]]  # The sources' leaves: those that are given, then each batch.
    dst: Held
    planned: Planned | None  # None if the plan depends on an index.


class Sources(abc.ABC):
    """One batch of borrowed sources. What keeps them intact goes into `loans`."""

    __slots__ = ("_core", "_loans", "_tree", "gathers", "members")

    def __init__(
        self,
        core: Core,
        held: Held,
        members: tuple[int, ...] | None,
        gathers: bool,
        loans: _native.Loans,
    ) -> None:
        self._core, self._tree, self._loans = core, held.tree, loans
        self.members = members  # Which of the call's leaves these are. None for all of them.
        self.gathers = gathers  # Whether they must be read while they are bound, and no later.

    def detach(self, sent: Description) -> None:
        """Makes them safe to read after the call has returned, by copying what is not borrowed."""
        self._detach(sent if self.members is None else Description(subset(sent.side, self.members)))

    @abc.abstractmethod
    def _detach(self, own: Description) -> None:
        """The same, given the description of this batch alone."""

    @abc.abstractmethod
    def expose(self, planned: Planned) -> Exposed:
        """Where the core is to read them. Asking again gives the same answer."""

    def finish_gathering(self) -> None:  # noqa: B027
        """The call is returning. If they were to be read during it, nothing need keep them now."""


class CallMemory(abc.ABC):
    """The memory of one call. By default, the core reads and writes it by its addresses.

    Any thread may bind a call, and a signal handler may interrupt one that is doing so and bind it
    too. So `bind` and `supply` are harmless when they are repeated.
    """

    # Whether a destination that is still being sent can be claimed all the same, as a copy.
    can_copy_lent: ClassVar[bool]
    # Whether `bind` leaves the memory as it is, so that it can be tried with a guessed plan.
    can_bind_ahead: ClassVar[bool]

    __slots__ = (
        "_event",
        "_lock",
        "_planned",
        "_released",
        "_sent",
        "_terms",
        "batches",
        "destinations",
        "source_ties",
    )

    def __init__(
        self,
        terms: Terms,
        event: _native.Event,
        sent: Description | None,
        planned: Planned | None,
    ) -> None:
        """`sent` describes the sources, if there are any. `planned` is None until it is known."""
        self._terms, self._event, self._sent, self._planned = terms, event, sent, planned
        self._lock = threading.RLock()  # Held to supply batches, which must go in order.
        self.batches: list[Sources] = []  # A batch of a stream leaves it once it is supplied.
        self.source_ties: Ties = ()
        self._released = False
        self.destinations: Destinations | Arrivals | None = None

    @classmethod  # noqa: B027
    def warm_up(cls, terms: Terms, call: Rehearsal) -> None:
        """Compiles and loads what the call needs beyond its fence, and consumes nothing."""

    @abc.abstractmethod
    def borrow(
        self, held: Held, members: tuple[int, ...] | None, loans: _native.Loans, given: bool
    ) -> None:
        """Adds a batch to `batches`. It was `given` by the user, or else made by us."""

    @abc.abstractmethod
    def _claim(self, held: Held, fence: Fence) -> Destinations:
        """Consumes these arrays, and returns them in a state in which the core may write them."""

    def claim(self, held: Held, fence: Fence) -> None:
        claimed = self._claim(held, fence)
        self.destinations = self._arrivals(held, claimed) if held.tree.side.host else claimed

    def _arrivals(self, held: Held, claimed: Destinations) -> Arrivals:
        """Adds the host leaves to the destinations that have been claimed."""
        return DeviceArrivals(held, claimed, self._claim)

    @abc.abstractmethod
    def is_ready(self) -> bool:
        """Whether it can be bound. The core writes host memory at once, so that is only when
        earlier computations have finished with the destinations."""

    @abc.abstractmethod
    def wait_until_ready(self) -> None:
        """Raises if a computation that makes a destination has failed. Call it before `bind`."""

    @property
    def gathers(self) -> bool:
        """Whether the plan must have the sources read at the moment when they are bound."""
        return self._terms.gathers and any(sources.gathers for sources in self.batches)

    @property
    def streamed(self) -> bool:
        return self._terms.streamed

    def detach(self) -> None:
        """For when the caller returns before there is a plan."""
        for sources in self.batches.copy():
            assert self._sent is not None
            sources.detach(self._sent)

    def bind(self, planned: Planned, timeout: float, if_peer_side: bytes = b"") -> None:
        """Gives the core the plan and the memory. This takes the turn too, unless it is taken.

        With `if_peer_side`, the plan is a guess: the core uses it only if the peers say just that.
        """
        batches = self.batches  # Taken first, since a signal handler may release it at any point.
        if self._released:
            return
        read: Sequence[int] | None = ()
        streams: Sequence[tuple[int, int, int]] = ()
        if self._terms.streamed:
            read = None  # The core is to wait for `supply`.
        elif batches:
            read, streams = batches[0].expose(planned)
        written: Sequence[int] = ()
        ties: Ties = ()
        if (destinations := self.destinations) is not None:
            (written, after_fence), ties = destinations.expose(planned), destinations.ties
            if after_fence:
                streams = *streams, *after_fence
        self._planned, (selections, to_compare) = planned, planned.pages
        self._event.bind(
            timeout,
            self._terms.marks,
            planned.plan.program,
            read,
            written,
            selections,
            to_compare,
            self.source_ties,
            ties,
            streams,
            if_peer_side,
        )

    def supply(self) -> None:
        """Gives the core the batches of a stream that wait, if the call is bound."""
        with self._lock:
            while self._terms.streamed and self._event.bound and (waiting := self.batches[:1]):
                self._supply(waiting[0])
                with contextlib.suppress(ValueError):  # A signal handler may have done this.
                    self.batches.remove(waiting[0])

    def _supply(self, sources: Sources) -> None:
        assert self._planned is not None and sources.members is not None
        position = self._planned.plan.first_sources[sources.members[0]]
        self._event.supply(position, *sources.expose(self._planned))

    def drain(self, wait: Wait, seconds: float) -> bool:
        """Whether the batches supplied so far have left, or never will, within so many seconds."""
        return wait(_abi.DRAINED, seconds) is not False

    def advance(self) -> None:  # noqa: B027
        """Called whenever the core may have news of the call."""

    def release(self) -> None:
        """The core has let go of everything. Only the destinations are still needed."""
        self._released, self.batches = True, []
