"""Destinations among which are host leaves, whose types are known only with the plan."""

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
from jax_xhost._tree import _placement
from jax_xhost._tree._flatten import flatten
from jax_xhost._tree._host import NumPyType
from jax_xhost._tree._leaf import VALUE

# What a peer can make us allocate for NumPy values, beyond the size of those that they replace.
MAX_EXTRA_BYTES = 256 << 20


class Arrivals:
    """NumPy values arrive in arrays on this process's first device, and are read from there."""

    def __init__(
        self, held: Held, claimed: Destinations, claim: Callable[[Held, Fence], Destinations]
    ) -> None:
        """`claim` is the backend's, for the arrays that the NumPy values turn out to need."""
        self._tree, self._claimed, self._claim = held.tree, claimed, claim
        own = (held.leaves[i] for i in held.tree.side.host)
        self._room = MAX_EXTRA_BYTES + sum(x.nbytes for x in own if isinstance(x, np.ndarray))
        self._values: dict[int, Any] = {}
        self._types: dict[int, NumPyType] = {}
        self._arrays: Destinations | None = None
        self.ties, self.as_they_are = claimed.ties, claimed.as_they_are

    def expose(self, planned: Planned) -> Exposed:
        """Where the core is to write them. Asking again gives the same answer."""
        addresses, streams = self._claimed.expose(planned)
        for members, arrays in self.parts(planned)[1:]:
            more, more_streams = arrays.expose(planned.part(tuple(members)))
            addresses, streams = [*addresses, *more], [*streams, *more_streams]
        return addresses, streams

    def parts(self, planned: Planned) -> list[tuple[Sequence[int], Destinations]]:
        """The arrays that are written, each group with the leaves that it stands for."""
        side, arrivals = planned.dst, planned.arrivals
        claimed = (range(len(side.leaves)), self._claimed)
        if arrivals is None:
            return [claimed]
        self._values = {i: arrivals[i] for i in side.host if side.leaves[i] is VALUE}
        self._types = {
            i: arrivals.get(i) or NumPyType(np.dtype(side.leaves[i].dtype), (), True)
            for i in side.host
            if side.leaves[i].devices
        }
        if not self._types:
            return [claimed]
        size = sum(math.prod(kind.shape) * kind.dtype.itemsize for kind in self._types.values())
        if size > self._room:
            raise ValueError(
                f"the NumPy arrays that are sent take {size} bytes, and those in dsts leave room "
                f"for {self._room}; pass arrays of the sources' sizes there"
            )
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

    def hand_back(self, event: _native.Event) -> Any:
        self._claimed.hand_back(event)
        leaves, values = list(self._claimed.leaves()), self._values
        if self._arrays is not None:
            arrays = self._arrays.hand_back(event).values()
            with jax.transfer_guard("allow"):
                for (i, kind), array in zip(self._types.items(), arrays, strict=True):
                    values[i] = kind.restore(array)
            self._arrays = None
        for i, value in values.items():
            leaves[i] = value
        return self._tree.unflatten(leaves)
