"""The memory of one call: sources that are borrowed, and destinations that are fenced."""

import weakref
from collections.abc import Sequence
from typing import Any, Protocol

from jax_xhost import _compat, _fence
from jax_xhost._aliasing import Ties
from jax_xhost._errors import Failure
from jax_xhost._trees import Tree


class Event(Protocol):
    """The core's event, or a link's stand-in for one."""

    def wait(self, stage: int, seconds: float, /) -> bool | Failure: ...
    def cancel(self) -> bool: ...
    def progress(self) -> tuple[int, int]: ...
    def expect_hand_back(self, addresses: Sequence[int], /) -> None: ...


class Sources:
    """While it lives, the bytes at `addresses` stay as they are."""

    __slots__ = ("__weakref__", "addresses", "holds", "streams", "ties")

    def __init__(self, addresses: list[int], holds: object, ties: Ties) -> None:
        self.addresses = addresses
        self.holds = holds
        self.ties = ties
        self.streams: Sequence[tuple[int, int, int]] = ()  # What the transfer must wait for.


class Destinations:
    """Consumed destinations, from the fence until they are handed back."""

    __slots__ = ("addresses", "arrays", "held", "streams", "ties", "tree")

    def __init__(self, tree: Tree, leaves: list[Any], ties: Ties, before: list[int]) -> None:
        self.tree, self.ties = tree, ties
        self.arrays, self.held, self.addresses = _fence.consume(tree, leaves, ties, before)
        self.streams: Sequence[tuple[int, int, int]] = ()

    def as_they_are(self) -> Any:
        return self.tree.unflatten(_fence.wrap(self.tree, self.arrays, self.ties))

    def hand_back(self, event: Event) -> Any:
        """The result, once the event has reached RECEIVED."""
        return self.as_they_are()


def borrow_on_host(
    tree: Tree, held: list[Any], addresses: list[int], ties: Ties, gathers: bool
) -> Sources:
    """Waits for the sources to be computed, and raises if that failed.

    What is gathered, or cannot be borrowed, is read by the core during the call only.
    """
    if not gathers and tree.side.borrowable:
        return Sources(addresses, _compat.borrow_on_host(held), ties)
    for array in held:
        array.block_until_ready()
    leaves = (tree.side.leaves[i] for i in tree.side.held)
    kept = [] if gathers else [x for x, leaf in zip(held, leaves, strict=True) if leaf.borrowable]
    return Sources(addresses, _compat.borrow_on_host(kept), ties)


def free_on_host(tree: Tree, leaves: list[Any], ties: Ties, before: list[int]) -> Destinations:
    """Waits until earlier computations have finished with the destinations."""
    destinations = Destinations(tree, leaves, ties, before)
    # The results of one program are ready together.
    firsts = _fence.fence_for(tree, leaves, ties).firsts if tree.all_held_arrays else None
    for array in destinations.held if firsts is None else (destinations.arrays[i] for i in firsts):
        array.block_until_ready()
    return destinations


# On GPU, JAX refuses to donate a borrowed array, and would do so halfway through our fences.
lent_on_gpu: weakref.WeakSet[Sources] = weakref.WeakSet()


def check_not_lent(tree: Tree, leaves: list[Any], addresses: list[int]) -> None:
    if not lent_on_gpu:
        return
    lent = {
        address for sources in list(lent_on_gpu) for address in sources.addresses if address > 1
    }
    if lent.isdisjoint(addresses):
        return
    for i in tree.side.held:
        array = tree.plain(leaves, i)
        if array is not None and not lent.isdisjoint(_compat.addresses([array])):
            raise ValueError(
                f"{tree.side.name(i)} is still being sent, so it cannot be consumed yet; call "
                f"wait() on that transfer, or synchronize(), first"
            )
