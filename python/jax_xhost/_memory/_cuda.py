"""The memory of a call on GPUs. Nothing here waits for bytes: streams wait for each other."""

import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jax_xhost import _native
from jax_xhost._base import _abi, _compat
from jax_xhost._memory import _buffers, _fence, _packing
from jax_xhost._memory._aliasing import Ties
from jax_xhost._memory._packing import Box
from jax_xhost._plan._pages import Pages
from jax_xhost._plan._pieces import (
    DST_BUFFER,
    DST_OFFSET,
    EXTENTS,
    ORIGIN,
    SELECTION,
    SRC_BUFFER,
    SRC_OFFSET,
    strides_of,
)
from jax_xhost._plan._plan import Plan
from jax_xhost._tree import _placement
from jax_xhost._tree._leaf import Leaf
from jax_xhost._tree._tiling import Ints
from jax_xhost._tree._trees import SPEC, Tree

HAND_BACK_TARGET = "jax_xhost_hand_back"
_NOWHERE = 1  # The address of a piece that is never touched.

# Gives a leaf's local shard, and where the shard's pages are in it if it is a gathered copy.
ShardOf = Callable[[int, int], tuple[Any, Callable[[Ints], Ints] | None]]


_prepared = False


def prepare(session: _native.Session, rank: int) -> None:
    """Loads CUDA and NCCL. Call it before consuming anything, as it refuses some settings."""
    global _prepared
    if _prepared:
        return
    if os.environ.get("PJRT_GPU_ENABLE_ASYNC_DISPATCH", "").strip().lower() in ("1", "true"):
        raise ValueError(
            "PJRT_GPU_ENABLE_ASYNC_DISPATCH is set, so XLA's collectives and our transfers could "
            "be launched in different orders on different processes, and deadlock; unset it"
        )
    session.idle_stream(rank << _abi.PROCESS_SHIFT)
    _compat.register_ffi(HAND_BACK_TARGET, _native.hand_back_handler())
    _prepared = True


@functools.partial(jax.jit, donate_argnums=0)
def hand_back_program(shards: list[jax.Array]) -> list[jax.Array]:
    """An identity, in place, during which the compute stream waits for the shards' transfer."""
    types = [jax.ShapeDtypeStruct(shard.shape, shard.dtype) for shard in shards]
    aliases = {i: i for i in range(len(shards))}
    return list(jax.ffi.ffi_call(HAND_BACK_TARGET, types, input_output_aliases=aliases)(*shards))


def plain_shards(array: Any) -> list[Any]:
    """The local shards, free of any mesh. An array on one device is its own shard, and has one."""
    shards = list(_compat.shards(array))
    if len(shards) == 1 and isinstance(shards[0].sharding, jax.NamedSharding):
        return [shards[0].addressable_data(0)]
    return shards


def _batches(shards: list[Any]) -> Iterator[list[int]]:
    by_device: dict[Any, list[int]] = {}
    for i, shard in enumerate(shards):
        by_device.setdefault(next(iter(shard.sharding.device_set)), []).append(i)
    for members in by_device.values():
        for start in range(0, len(members), _fence.BATCH):
            yield members[start : start + _fence.BATCH]


class _Loan:
    """Keeps a shard's memory alive, and makes a stream wait for its writer.

    Up to jax 0.11, XLA's CUDA plugin keeps a buffer's loans in a list that has no lock, and adds to
    it without the GIL. Loans end on any thread, so ours begin and end one at a time.
    """

    __slots__ = ("_hold",)
    _lock = threading.RLock()  # The garbage collector may end one loan while another begins.

    def __init__(self, shard: Any, stream: int) -> None:
        with self._lock:
            self._hold = _compat.borrow_on_stream(shard, stream)

    def __del__(self) -> None:
        with self._lock:
            self._hold = None


os.register_at_fork(after_in_child=lambda: setattr(_Loan, "_lock", threading.RLock()))


class Streams:
    """One idle stream for each device, on which a call's dependencies are gathered."""

    def __init__(self, session: _native.Session, rank: int, kind: int) -> None:
        self._session, self._rank, self._kind = session, rank, kind
        self._streams: dict[Any, tuple[int, int, int]] = {}

    def wait_for(self, shard: Any) -> object:
        device = shard.device
        if device not in self._streams:
            ours = self._rank << _abi.PROCESS_SHIFT | _placement.device_id(device) & _abi.INDEX_MASK
            self._streams[device] = (self._kind, ours, self._session.idle_stream(ours))
        return _Loan(shard, self._streams[device][2])

    def dependencies(self) -> list[tuple[int, int, int]]:
        return list(self._streams.values())


def _boxes(
    plan: Plan, index: int, leaf: Leaf, pages: Pages, source: bool
) -> Iterator[tuple[int, Box | None]]:
    """The shard and box of each piece that this process reads, or writes. None if it is empty."""
    leaf_plan, strides = plan.leaves[index], strides_of(leaf)
    buffer, offset = (SRC_BUFFER, SRC_OFFSET) if source else (DST_BUFFER, DST_OFFSET)
    for row in leaf_plan.pieces.rows.tolist():
        if row[buffer] < 0 or (source and row[ORIGIN] >= 0):
            continue
        start = tuple(row[offset] // s % n for s, n in zip(strides, leaf.shard_shape, strict=True))
        extents, axis, chosen = row[EXTENTS:], leaf_plan.axis, None
        if axis is not None:
            count, *both = pages.selections[plan.first_selectors[leaf_plan] + row[SELECTION]]
            chosen = both[not source]
            extents[axis] = leaf.shard_shape[axis] if count else 0
        yield row[buffer], Box(start, tuple(extents), axis or 0, chosen) if all(extents) else None


def shards_of(tree: Tree, leaves: list[Any]) -> ShardOf:
    return lambda i, place: (plain_shards(tree.plain(leaves, i))[place], None)


def borrow(
    session: _native.Session,
    rank: int,
    tree: Tree,
    shard_of: ShardOf,
    ties: Ties,
    plan: Plan,
    pages: Pages,
) -> _buffers.Sources:
    streams = Streams(session, rank, _abi.SEND_AFTER_STREAM)
    addresses: list[int] = []
    holds: list[object] = []
    for i in tree.side.held:
        leaf = tree.side.leaves[i]
        if not plan.leaves[i].src_packed:
            shards = [shard_of(i, place)[0] for place in range(len(leaf.devices))]
        else:
            with _compat.plain_context(leaf.bits >= 64):
                boxes = _boxes(plan, i, leaf, pages, source=True)
                shards = [box and _pack(*shard_of(i, place), box) for place, box in boxes]
        for shard in shards:
            touched = shard is not None and not leaf.empty
            holds.append(streams.wait_for(shard) if touched else None)
            addresses.append(shard.unsafe_buffer_pointer() if touched else _NOWHERE)
    sources = _buffers.Sources(addresses, holds, ties)
    sources.streams = streams.dependencies()
    sources.lend_on_gpu()
    return sources


def _pack(shard: Any, relocate: Callable[[Ints], Ints] | None, box: Box) -> Any:
    if relocate is not None and box.pages is not None:
        extents = (*box.extents[: box.axis], shard.shape[box.axis], *box.extents[box.axis + 1 :])
        box = Box(box.start, extents, box.axis, relocate(box.pages))
    return _packing.pack(shard, box)


class Destinations(_buffers.Destinations):
    """Deleting GPU memory frees it at once, so this must live until it is handed back or ended."""

    __slots__ = ("_accumulate", "_filled", "_lock", "_places")

    def expose(self, session: _native.Session, rank: int, plan: Plan, pages: Pages) -> None:
        """Works out the addresses to receive at, and what the transfer must wait for."""
        streams = Streams(session, rank, _abi.RECEIVE_AFTER_STREAM)
        self._accumulate = plan.accumulate
        self._lock = threading.Lock()
        self._filled: list[Any] = []  # Shards, and temporaries that are unpacked into shards.
        self._places: list[tuple[int, int, Box | None]] = []  # Their leaf, shard and box.
        self.addresses = []
        tied = {i for i, _ in self.ties}
        for i in self.tree.side.held:
            leaf, shards = self.tree.side.leaves[i], plain_shards(self.arrays[i])
            if i in tied or leaf.empty:
                self.addresses += [_NOWHERE] * plan.leaves[i].dst_buffers
            elif not plan.leaves[i].dst_packed:
                for place, shard in enumerate(shards):
                    self._add(streams, shard, i, place, None)
            else:
                for place, box in _boxes(plan, i, leaf, pages, source=False):
                    if box is None:
                        self.addresses.append(_NOWHERE)
                    else:
                        flat = _fence.allocate_like(shards[place], box.packed_size())
                        self._add(streams, flat, i, place, box)
        self.streams = streams.dependencies()

    def _add(self, streams: Streams, array: Any, leaf: int, place: int, box: Box | None) -> None:
        streams.wait_for(array)  # The loan is dropped at once, or the array could not be donated.
        self.addresses.append(array.unsafe_buffer_pointer())
        self._filled.append(array)
        self._places.append((leaf, place, box))

    def hand_back(self, event: _buffers.Event) -> Any:
        with self._lock:
            if self._filled:
                with _compat.plain_context(self.tree.side.wide):
                    self._hand_back(event)
        return self.as_they_are()

    def _hand_back(self, event: _buffers.Event) -> None:
        filled = self._filled
        # Taken first, because donating a shard deletes the array that it belongs to.
        wholes = {
            i: (self.arrays[i].sharding, plain_shards(self.arrays[i]))
            for i in {i for i, _, _ in self._places}
        }
        for members in _batches(filled):
            batch = [filled[m] for m in members]
            event.expect_hand_back(_compat.addresses(batch))
            for m, handed in zip(members, hand_back_program(batch), strict=True):
                filled[m] = handed
        self._filled = []
        leaves = self.tree.side.leaves
        for array, (i, place, box) in zip(filled, self._places, strict=True):
            shards = wholes[i][1]
            if box is not None:
                array = _packing.unpack(shards[place], leaves[i], array, box, self._accumulate)
            shards[place] = array
        for i, (sharding, shards) in wholes.items():
            self.arrays[i] = jax.make_array_from_single_device_arrays(
                leaves[i].shape, sharding, shards
            )


def load_allocators(tree: Tree, leaves: list[Any]) -> None:
    """A program's first run loads its kernels, and that may wait for a receive that is pending."""
    for i in tree.side.held:
        if tree.kinds[i] is SPEC:
            _fence.allocate(leaves[i], tree.side.leaves[i])


def compile_hand_back(tree: Tree, leaves: list[Any]) -> None:
    """For destinations that are received into directly. It launches no kernel, so loads none."""
    shards = []
    for i in tree.side.held:
        leaf = tree.side.leaves[i]
        dtype = "uint32" if i in tree.key_dtypes else leaves[i].dtype
        for device in () if leaf.empty else _compat.local_devices(leaves[i].sharding):
            where = jax.sharding.make_single_device_sharding(device)
            shards.append(jax.ShapeDtypeStruct(leaf.shard_shape, dtype, sharding=where))
    with _compat.plain_context(tree.side.wide):
        for members in _batches(shards):
            hand_back_program.lower([shards[m] for m in members]).compile()
