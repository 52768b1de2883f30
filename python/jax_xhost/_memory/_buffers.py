"""The memory of one call: sources that are borrowed, and destinations that are fenced."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any, Protocol

from jax_xhost._base import _compat
from jax_xhost._base._errors import Failure
from jax_xhost._memory import _aliasing, _fence
from jax_xhost._memory._aliasing import Ties
from jax_xhost._tree._trees import Tree


class Event(Protocol):
    """The core's event, or a link's stand-in for one."""

    def wait(self, stage: int, seconds: float, /) -> bool | Failure: ...
    def cancel(self) -> bool: ...
    def progress(self) -> tuple[int, int]: ...
    def expect_hand_back(self, addresses: Sequence[int], /) -> None: ...


class Consumed(Protocol):
    """`Destinations`, or what the bindings make in their place for a repeat."""

    @property
    def tree(self) -> Tree: ...
    def as_they_are(self) -> Any: ...
    def hand_back(self, event: Event, /) -> Any: ...


class Loans(Protocol):
    """`Sources`, or the list that the bindings make in their place for a repeat."""

    def clear(self) -> None: ...


class Sources:
    """Until it dies or is cleared, the bytes at `addresses` stay as they are."""

    __slots__ = ("__weakref__", "addresses", "holds", "streams", "ties")

    def __init__(self, addresses: list[int], holds: object, ties: Ties) -> None:
        self.addresses = addresses
        self.holds = holds
        self.ties = ties
        self.streams: Sequence[tuple[int, int, int]] = ()  # What the transfer must wait for.

    def lend_on_gpu(self) -> None:
        """Has `check_not_lent` refuse the present addresses, until the loans end."""
        _lent_on_gpu[self] = [address for address in self.addresses if address > 1]

    def clear(self) -> None:
        """Ends the loans now, though a traceback or another thread may keep this object alive."""
        self.holds = None
        if _lent_on_gpu:
            _lent_on_gpu.pop(self, None)


class Destinations:
    """Consumed destinations, from the fence until they are handed back."""

    __slots__ = ("addresses", "arrays", "streams", "ties", "tree")

    def __init__(
        self, tree: Tree, leaves: list[Any], ties: Ties, before: list[int], wait: bool = False
    ) -> None:
        """With `wait`, it returns when earlier computations have finished with the memory."""
        self.tree, self.ties = tree, ties
        self.streams: Sequence[tuple[int, int, int]] = ()
        self.arrays, self.addresses = leaves, before
        if not tree.all_remote_arrays:
            fence = _fence.fence_for(tree, leaves, ties)
            self.arrays, self.addresses = fence.consume(leaves, before)
            if wait:
                fence.wait(self.arrays)

    def leaves(self) -> list[Any]:
        return _fence.wrap(self.tree, self.arrays, self.ties)

    def as_they_are(self) -> Any:
        return self.tree.unflatten(self.leaves())

    def hand_back(self, event: Event) -> Any:
        """The result, once the event has reached RECEIVED."""
        return self.as_they_are()


def borrow_on_host(
    tree: Tree, shards: list[Any], addresses: list[int], ties: Ties, gathers: bool
) -> Sources:
    """Waits for the sources to be computed, and raises if that failed.

    What is gathered, or cannot be borrowed, is read by the core during the call only.
    """
    if gathers or not tree.side.borrowable:
        for shard in shards:
            shard.block_until_ready()
        kept = (leaf.borrowable and not gathers for leaf in tree.side.leaves for _ in leaf.devices)
        shards = list(itertools.compress(shards, kept))
    return Sources(addresses, _compat.borrow_on_host(shards), ties)


# On GPU, JAX refuses to donate a borrowed array, and would do so halfway through our fences.
_lent_on_gpu: weakref.WeakKeyDictionary[Sources, list[int]] = weakref.WeakKeyDictionary()


def check_not_lent(tree: Tree, leaves: list[Any], addresses: list[int]) -> None:
    if not _lent_on_gpu:
        return
    # Other threads change the dictionary, and only `keyrefs` lists it in one step.
    living = filter(None, (reference() for reference in _lent_on_gpu.keyrefs()))
    lent = {address for sources in living for address in _lent_on_gpu.get(sources, ())}
    if lent.isdisjoint(addresses):
        return
    for i in tree.side.held:
        array = tree.plain(leaves, i)
        if array is not None and not lent.isdisjoint(_compat.memory_of(array)):
            raise ValueError(
                f"{tree.side.name(i)} is still being sent, so it cannot be consumed yet; call "
                f"wait() on that transfer, or synchronize(), first"
            )


def claim(tree: Tree, leaves: list[Any]) -> tuple[Ties, list[int]]:
    """Checks destinations whose sources are not known here. Returns their ties and addresses."""
    addresses = _compat.addresses(tree.held_shards(leaves))
    check_not_lent(tree, leaves, addresses)
    shared = _aliasing.any_shared(addresses, leaves)
    return _aliasing.destination_ties(tree, leaves) if shared else (), addresses
