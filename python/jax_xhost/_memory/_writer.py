"""Writes staged chunks into claimed destinations, by donation, until those are collected."""

import collections
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from jax_xhost._base import _compat
from jax_xhost._memory import _packing
from jax_xhost._memory._chunks import Chunk
from jax_xhost._memory._destinations import Destinations
from jax_xhost._memory._shards import plain_shards
from jax_xhost._tree._leaf import Side


class ShardId(NamedTuple):
    leaf: int
    place: int


def unpack_launches(
    side: Side,
    chunks: Iterable[tuple[Chunk, Any]],
    shards_of: Callable[[int], list[Any]],
    add: bool,
) -> Iterator[tuple[list[ShardId], _packing.Launch]]:
    """The programs that write each chunk's flat array, with the shards that each one consumes."""
    by_memory: dict[Any, dict[ShardId, _packing.Target]] = collections.defaultdict(dict)
    for chunk, values in chunks:
        leaf = side.leaves[chunk.leaf]
        for place in chunk.places:
            shard = shards_of(chunk.leaf)[place]
            # The types of host leaves may differ from call to call, so they are kept apart.
            targets = by_memory[shard.sharding, leaf.host]
            target = targets.setdefault(
                ShardId(chunk.leaf, place), _packing.Target(shard, leaf, [])
            )
            target.writes.append((chunk.box, values))
    for targets in by_memory.values():
        yield list(targets), _packing.unpack(list(targets.values()), add)


class _Opened(NamedTuple):
    """A destination that has been taken apart, so that programs can consume its shards."""

    sharding: Any
    shards: list[Any]


class Writer:
    def __init__(
        self, side: Side, parts: list[tuple[Sequence[int], Destinations]], accumulate: bool
    ) -> None:
        """`parts` are as `Destinations.parts` gives them: the arrays, and then any host leaves."""
        self._side, self._accumulate = side, accumulate
        self._lock, self._stopped = threading.RLock(), False
        self._arrays: dict[int, Any] = {}  # Those that no chunk has reached.
        self._opened: dict[int, _Opened] = {}
        self._parts: list[tuple[dict[int, int], Destinations]] = []
        for number, (members, destinations) in enumerate(parts):
            own = {
                i: at
                for at, i in enumerate(members)
                if side.leaves[i].devices and side.leaves[i].host == (number > 0)
            }
            self._arrays |= {i: destinations.array(at) for i, at in own.items()}
            self._parts.append((own, destinations))

    def attach(self) -> None:
        """From now on, the destinations get their arrays from this writer."""
        for own, destinations in self._parts:
            destinations.collect = functools.partial(self._collect, own)

    def write(self, chunks: list[tuple[Chunk, NDArray[np.uint8]]]) -> list[Any]:
        """Launches the programs. The buffers are free again once the returned arrays are ready."""
        receipts: list[Any] = []
        with self._lock:
            if self._stopped:
                return receipts
            values = [(chunk, self._values(chunk, data)) for chunk, data in chunks]
            for written, launch in unpack_launches(
                self._side, values, self._shards_of, self._accumulate
            ):
                shards, receipt = launch.run()
                for (leaf, place), shard in zip(written, shards, strict=True):
                    self._opened[leaf].shards[place] = shard
                receipts.append(receipt)
        return receipts

    def _shards_of(self, leaf: int) -> list[Any]:
        if (array := self._arrays.pop(leaf, None)) is not None:
            self._opened[leaf] = _Opened(array.sharding, plain_shards(array))
        return self._opened[leaf].shards

    def _values(self, chunk: Chunk, data: NDArray[np.uint8]) -> Any:
        """The chunk as a flat array of its dtype, in the same memory."""
        bits = self._side.leaves[chunk.leaf].bits
        if bits < 8:  # NumPy gives each element a byte.
            shifts = np.arange(0, 8, bits, dtype=np.uint8)
            spread = (data[: chunk.size, None] >> shifts & (1 << bits) - 1).reshape(-1)[: len(data)]
            data[: len(spread)] = spread
        return data.view(self._shards_of(chunk.leaf)[0].dtype)

    def _collect(self, own: dict[int, int]) -> dict[int, Any]:
        arrays = {}
        with self._lock, _compat.plain_context(self._side.wide):
            self._stopped = True
            for i, at in own.items():
                if i in self._opened:
                    self._arrays[i] = jax.make_array_from_single_device_arrays(
                        self._side.leaves[i].shape, *self._opened[i]
                    )
                    del self._opened[i]
                arrays[at] = self._arrays[i]
        return arrays
