"""A call's destinations, from the fence until they are handed back."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from jax_xhost import _native
from jax_xhost._memory._fence import Fence
from jax_xhost._memory._held import Held
from jax_xhost._plan._halves import Planned

# The address of each of a plan's buffers, and the streams that the transfer must wait for.
Exposed: TypeAlias = tuple[Sequence[int], Sequence[tuple[int, int, int]]]


class Destinations:
    """Making one consumes the user's arrays. Nobody else holds their memory from then on."""

    __slots__ = ("_addresses", "_arrays", "_fence", "_held", "_tree", "collect", "ties")

    def __init__(self, held: Held, fence: Fence) -> None:
        self._tree, self._fence, self.ties = held.tree, fence, held.ties
        # Set if our own programs write the arrays. It stops them, and gives the arrays by leaf.
        self.collect: Callable[[], dict[int, Any]] | None = None
        self._addresses: list[int] | None
        if held.tree.all_remote_arrays:
            self._arrays, self._addresses = held.leaves, held.addresses
        else:
            self._arrays, self._addresses = fence.consume(held)
        self._held = None if self._addresses is not None else held  # Until they are known.

    def expose(self, planned: Planned) -> Exposed:
        """Where the core is to write them. Asking again gives the same answer."""
        if held := self._held:
            self._addresses, self._held = self._fence.addresses(held, self._arrays), None
        assert self._addresses is not None
        return self._addresses, ()

    def parts(self, planned: Planned) -> list[tuple[Sequence[int], "Destinations"]]:
        """The arrays that are written, each group with the leaves that it stands for."""
        return [(range(len(self._arrays)), self)]

    def array(self, i: int) -> Any:
        return self._arrays[i]

    def leaves(self) -> list[Any]:
        if self.collect:
            for i, array in self.collect().items():
                self._arrays[i] = array
        return self._fence.restore(self._arrays)

    def as_they_are(self) -> Any:
        """The tree, with whatever has been written to it so far."""
        return self._tree.unflatten(self.leaves())

    def hand_back(self, event: _native.Event) -> Any:
        """The result, once the event has reached RECEIVED."""
        return self._tree.unflatten(self.leaves())
