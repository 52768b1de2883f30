"""What a kind of memory must do for a call: borrow, claim, expose and hand back."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from jax_xhost import _native
from jax_xhost._memory import _fence
from jax_xhost._memory._aliasing import Ties
from jax_xhost._plan._pages import Pages
from jax_xhost._plan._plan import Plan
from jax_xhost._tree._description import Description
from jax_xhost._tree._tiling import Place
from jax_xhost._tree._trees import Tree

# The address of each of a plan's buffers, and the streams that the transfer must wait for.
Exposed: TypeAlias = tuple[Sequence[int], Sequence[tuple[int, int, int]]]


class Core(Protocol):
    """What a backend needs of a session."""

    native: _native.Session
    here: Place


class Held(NamedTuple):
    """One side of a call, as far as this process holds it."""

    tree: Tree
    leaves: list[Any]
    shards: list[Any]
    addresses: list[int]  # Of the shards.
    ties: Ties


class Sources(abc.ABC):
    """Borrowed sources. What keeps them intact goes into `loans`, which the transfer ends."""

    __slots__ = ("_core", "_loans", "_tree", "gathers", "ties")

    def __init__(self, core: Core, held: Held, gathers: bool, loans: _native.Loans) -> None:
        self._core, self._tree, self.ties, self._loans = core, held.tree, held.ties, loans
        self.gathers = gathers  # Whether they are to be read while they are bound, and no later.

    @abc.abstractmethod
    def detach(self, description: Description) -> None:
        """The caller returns before there is a plan, so what cannot be borrowed must be copied."""

    @abc.abstractmethod
    def expose(self, plan: Plan, pages: Pages) -> Exposed:
        """The first answer stands."""


class Destinations:
    """Claimed destinations, from the fence until they are handed back."""

    __slots__ = ("_addresses", "_arrays", "_tree", "collect", "ties")

    def __init__(self, held: Held, wait: bool = False) -> None:
        """With `wait`, it returns when earlier computations have finished with the memory."""
        tree, leaves, _, before, ties = held
        self._tree, self.ties = tree, ties
        self._arrays, self._addresses = leaves, before
        # If programs write them: stops that, and gives the leaves that have been written.
        self.collect: Callable[[], dict[int, Any]] | None = None
        if not tree.all_remote_arrays:
            fence = _fence.fence_for(tree, leaves, ties)
            self._arrays, self._addresses = fence.consume(leaves, before)
            if wait:
                fence.wait(self._arrays)

    def expose(self, plan: Plan, pages: Pages) -> Exposed:
        """The first answer stands."""
        return self._addresses, ()

    def array(self, i: int) -> Any:
        return self._arrays[i]

    def leaves(self) -> list[Any]:
        if self.collect:
            for i, array in self.collect().items():
                self._arrays[i] = array
        return _fence.wrap(self._tree, self._arrays, self.ties)

    def as_they_are(self) -> Any:
        return self._tree.unflatten(self.leaves())

    def hand_back(self, event: _native.Event) -> Any:
        """The result, once the event has reached RECEIVED."""
        return self.as_they_are()


class Backend(NamedTuple):
    borrow: Callable[[Core, Held, bool, _native.Loans], Sources]
    claim: Callable[[Core, Held], Destinations]
    warm_up: Callable[[Core, Tree, list[Any]], None]  # Given the destinations.
    # Whether the core can address its memory, and an array that is still being sent can be claimed,
    # by a copy. Other memory goes by NCCL if the plan says so, and is staged if not.
    host: bool
    # Sources below this share of the budget are copied at the call, where no loan can keep them.
    copied_share: float = 0

    def copies(self, held: Held, budget: float) -> bool:
        return bool(self.copied_share) and held.tree.side.local_bytes <= self.copied_share * budget
