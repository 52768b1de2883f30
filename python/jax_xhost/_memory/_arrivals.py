"""Destinations among which are host leaves, whose types are known only with the plan."""

import abc
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jax_xhost import _native
from jax_xhost._memory._destinations import Destinations, Exposed
from jax_xhost._memory._fence import Fence
from jax_xhost._memory._held import Held, locate
from jax_xhost._plan._halves import Planned
from jax_xhost._tree import _host, _placement
from jax_xhost._tree._flatten import flatten
from jax_xhost._tree._host import NumPyType
from jax_xhost._tree._leaf import ANY_LEAF, VALUE, Leaf

# What a peer can make us allocate for NumPy values, beyond the size of those that they replace.
MAX_EXTRA_BYTES = 256 << 20


class Arrivals(abc.ABC):
    """Python values come with the plan. For NumPy values, a subclass finds memory."""

    def __init__(self, held: Held, claimed: Destinations) -> None:
        self._tree, self._claimed = held.tree, claimed
        own = (held.leaves[i] for i in held.tree.side.host)
        self._room = MAX_EXTRA_BYTES + sum(x.nbytes for x in own if isinstance(x, np.ndarray))
        self._values: dict[int, Any] = {}
        self._types: dict[int, NumPyType] = {}
        self.ties, self.as_they_are = claimed.ties, claimed.as_they_are

    @abc.abstractmethod
    def expose(self, planned: Planned) -> Exposed:
        """Where the core is to write them. Asking again gives the same answer."""

    @abc.abstractmethod
    def _take_numpy_values(self, event: _native.Event) -> dict[int, Any]:
        """By leaf, once they have arrived."""

    def hand_back(self, event: _native.Event) -> Any:
        self._claimed.hand_back(event)
        leaves = list(self._claimed.leaves())
        self._values.update(self._take_numpy_values(event))
        for i, value in self._values.items():
            leaves[i] = value
        return self._tree.unflatten(leaves)

    def _learn_types(self, planned: Planned) -> None:
        """Raises if the NumPy values are larger than a peer may make them."""
        side, arrivals, given = planned.dst, planned.arrivals, self._tree.side.leaves
        if arrivals is None:
            return
        self._values = {i: arrivals[i] for i in side.host if side.leaves[i] is VALUE}
        self._types = {
            i: arrivals.get(i) or _type_of_array(side.leaves[i], given[i] is not ANY_LEAF)
            for i in side.host
            if side.leaves[i].devices
        }
        limited = (kind for i, kind in self._types.items() if given[i] is not ANY_LEAF)
        size = sum(math.prod(kind.shape) * kind.dtype.itemsize for kind in limited)
        if size > self._room:
            raise ValueError(
                f"the NumPy arrays that are sent take {size} bytes, and those in dsts leave room "
                f"for {self._room}; pass arrays of the sources' sizes there"
            )


def _type_of_array(leaf: Leaf, scalar: bool) -> NumPyType:
    """For a `jax.Array` that arrives as a NumPy value."""
    dtype = _host.jax_dtype(leaf.dtype)
    if dtype is None or _placement.stored_bits(dtype) != leaf.bits:
        raise TypeError(f"NumPy has no dtype {leaf.dtype}; receive that leaf into a jax.Array")
    return NumPyType(dtype, leaf.shape, scalar)


class DirectArrivals(Arrivals):
    """The core writes NumPy values straight into NumPy's memory, so JAX compiles nothing."""

    def __init__(self, held: Held, claimed: Destinations) -> None:
        super().__init__(held, claimed)
        self._buffers: dict[int, np.ndarray[Any, Any]] = {}

    def expose(self, planned: Planned) -> Exposed:
        addresses, streams = self._claimed.expose(planned)
        self._learn_types(planned)
        for i in self._types:
            leaf = planned.dst.leaves[i]
            size = -(-math.prod(leaf.shape) * leaf.bits // 8)
            self._buffers.setdefault(i, np.empty(size, np.uint8))
        return [*addresses, *(self._buffers[i].ctypes.data for i in self._types)], streams

    def _take_numpy_values(self, event: _native.Event) -> dict[int, Any]:
        return {i: kind.from_bytes(self._buffers[i]) for i, kind in self._types.items()}


class DeviceArrivals(Arrivals):
    """NumPy values arrive in arrays on this process's first device, and are read from there."""

    def __init__(
        self, held: Held, claimed: Destinations, claim: Callable[[Held, Fence], Destinations]
    ) -> None:
        """`claim` is the backend's, for the arrays that the NumPy values turn out to need."""
        super().__init__(held, claimed)
        self._claim = claim
        self._arrays: Destinations | None = None

    def expose(self, planned: Planned) -> Exposed:
        addresses, streams = self._claimed.expose(planned)
        for members, arrays in self.parts(planned)[1:]:
            more, more_streams = arrays.expose(planned.part(tuple(members)))
            addresses, streams = [*addresses, *more], [*streams, *more_streams]
        return addresses, streams

    def parts(self, planned: Planned) -> list[tuple[Sequence[int], Destinations]]:
        """The arrays that are written, each group with the leaves that it stands for."""
        side = planned.dst
        claimed = (range(len(side.leaves)), self._claimed)
        self._learn_types(planned)
        if not self._types:
            return [claimed]
        device = _placement.device_for_host_leaves(self._tree.side.platform)
        where = jax.sharding.make_single_device_sharding(device)
        specs = {
            f"{i:06}": jax.ShapeDtypeStruct(
                side.leaves[i].shape, np.uint8 if kind.raw else kind.dtype, sharding=where
            )
            for i, kind in self._types.items()
        }
        tree, leaves = flatten(specs, "dsts")
        arrays = self._claim(locate(tree, leaves), Fence(tree))
        self._arrays = self._arrays or arrays
        return [claimed, (tuple(self._types), self._arrays)]

    def _take_numpy_values(self, event: _native.Event) -> dict[int, Any]:
        if self._arrays is None:
            return {}
        arrays = zip(self._types.items(), self._arrays.hand_back(event).values(), strict=True)
        with jax.transfer_guard("allow"):
            values = {i: kind.restore(array) for (i, kind), array in arrays}
        self._arrays = None
        return values
