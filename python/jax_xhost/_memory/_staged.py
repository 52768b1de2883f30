"""Moves one chunk between a device and a host buffer, by JAX's public operations.

The programs that cut and write chunks run on one device each, so launching them from a thread of
ours cannot reorder the user's collectives.
"""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jax_xhost._base import _compat
from jax_xhost._memory import _packing
from jax_xhost._memory._chunks import Chunk
from jax_xhost._memory._destinations import Destinations
from jax_xhost._memory._shards import DeviceSources, plain_shards
from jax_xhost._tree._leaf import Leaf, Side

Bytes = NDArray[np.uint8]
_ALIGNMENT = 64  # At which a CPU client reads a buffer where it lies.


def _shifts(bits: int) -> Bytes:
    return np.arange(0, 8, bits, dtype=np.uint8)


def can_read(sources: DeviceSources, index: int, chunk: Chunk) -> bool:
    """Whether the chunk's source has been computed, so that `read` would not wait for that."""
    shard = sources.shard(index, chunk.places[0])[0]
    return bool(shard.is_deleted() or shard.is_ready())


def read(sources: DeviceSources, index: int, leaf: Leaf, chunk: Chunk) -> Bytes:
    """The chunk is at the start of the result."""
    if sources.shard(index, chunk.places[0])[0].is_deleted():
        raise ValueError(
            "a source was deleted or donated while it was being staged; call wait() before that"
        )
    with jax.transfer_guard("allow"):
        values = np.asarray(sources.pack(index, chunk.places[0], chunk.box)).view(np.uint8)
    if leaf.bits >= 8:
        return values
    spread = np.resize(values, (chunk.size, 8 // leaf.bits)) & (1 << leaf.bits) - 1
    return np.bitwise_or.reduce(spread << _shifts(leaf.bits), axis=1)  # type: ignore[no-any-return,unused-ignore]


def buffer_size(leaf: Leaf, chunk: Chunk) -> int:
    return -(-chunk.box.packed_size() * leaf.bits // 8)


def new_buffer(size: int) -> Bytes:
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % _ALIGNMENT :][:size]


class Writer:
    """Writes chunks into claimed destinations, by donation, until those are collected."""

    def __init__(
        self, side: Side, parts: list[tuple[Sequence[int], Destinations]], accumulate: bool
    ) -> None:
        self._side, self._accumulate = side, accumulate
        self._lock, self._stopped = threading.RLock(), False
        self._arrays: dict[int, Any] = {}  # Those that no chunk has reached.
        self._open: dict[int, tuple[Any, list[Any]]] = {}  # The others' shardings and shards.
        for members, destinations in parts:
            own = {i: at for at, i in enumerate(members) if side.leaves[i].devices}
            own = {
                i: at for i, at in own.items() if side.leaves[i].host == (members != parts[0][0])
            }
            self._arrays |= {i: destinations.array(at) for i, at in own.items()}
            destinations.collect = functools.partial(self._collect, own)

    def can_write(self, chunk: Chunk) -> bool:
        """Whether earlier computations have finished with the chunk's destination."""
        with self._lock:
            array = None if self._stopped else self._arrays.get(chunk.leaf)
            return array is None or bool(array.is_ready())

    def write(self, chunk: Chunk, data: Bytes) -> None:
        """Returns when the buffer is free again."""
        leaf, written = self._side.leaves[chunk.leaf], []
        if leaf.bits < 8:
            spread = data[:, None] >> _shifts(leaf.bits) & (1 << leaf.bits) - 1
            data = spread.astype(np.uint8).reshape(-1)[: chunk.box.packed_size()]
        with self._lock, _compat.plain_context(leaf.bits >= 64):
            if self._stopped:
                return
            if (array := self._arrays.pop(chunk.leaf, None)) is not None:
                self._open[chunk.leaf] = array.sharding, plain_shards(array)
            shards = self._open[chunk.leaf][1]
            for place in chunk.places:
                values = data.view(shards[place].dtype)
                shard = _packing.unpack(shards[place], leaf, values, chunk.box, self._accumulate)
                shards[place] = shard
                written.append(shard)
        for shard in written:
            try:
                shard.block_until_ready()
            except RuntimeError:
                if not self._stopped:  # Then it may be the user's again, and have been donated.
                    raise

    def _collect(self, own: dict[int, int]) -> dict[int, Any]:
        arrays = {}
        with self._lock, _compat.plain_context(self._side.wide):
            self._stopped = True
            for i, at in own.items():
                if i in self._open:
                    self._arrays[i] = jax.make_array_from_single_device_arrays(
                        self._side.leaves[i].shape, *self._open[i]
                    )
                    del self._open[i]
                arrays[at] = self._arrays[i]
        return arrays
