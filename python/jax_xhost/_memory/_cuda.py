"""The backend for CUDA GPUs. Nothing here waits for bytes: streams wait for each other."""

import dataclasses
import functools
import os
import threading
from collections.abc import Iterator
from typing import Any

import jax

from jax_xhost import _native
from jax_xhost._base import _abi, _compat
from jax_xhost._memory import _allocation, _packing, _programs
from jax_xhost._memory._backend import Core, Rehearsal, Terms
from jax_xhost._memory._boxes import Box
from jax_xhost._memory._destinations import Destinations, Exposed
from jax_xhost._memory._device import DeviceMemory
from jax_xhost._memory._fence import Fence
from jax_xhost._memory._held import Held
from jax_xhost._memory._shards import DeviceSources, box_of, plain_shards
from jax_xhost._plan._halves import Planned
from jax_xhost._plan._pages import Pages
from jax_xhost._plan._pieces import (
    DST_BUFFER,
    ORIGIN,
    SRC_BUFFER,
)
from jax_xhost._plan._plan import Plan
from jax_xhost._tree import _placement
from jax_xhost._tree._leaf import Leaf
from jax_xhost._tree._trees import Tree

HAND_BACK_TARGET = "jax_xhost_hand_back"
_NOWHERE = 1  # The address of a piece that is never touched.

_prepared = False


def _prepare(core: Core) -> None:
    """Loads CUDA and NCCL. Call it before consuming anything, as it refuses some settings."""
    global _prepared
    if _prepared:
        return
    if os.environ.get("PJRT_GPU_ENABLE_ASYNC_DISPATCH", "").strip().lower() in ("1", "true"):
        raise ValueError(
            "PJRT_GPU_ENABLE_ASYNC_DISPATCH is set, so XLA's collectives and our transfers could "
            "be launched in different orders on different processes, and deadlock; unset it"
        )
    core.native.idle_stream(core.here.rank << _abi.PROCESS_SHIFT)
    _compat.register_ffi(HAND_BACK_TARGET, _native.hand_back_handler())
    _prepared = True


@functools.partial(jax.jit, donate_argnums=0)
def hand_back_program(shards: list[jax.Array]) -> list[jax.Array]:
    """An identity, in place, during which the compute stream waits for the shards' transfer."""
    types = [jax.ShapeDtypeStruct(shard.shape, shard.dtype) for shard in shards]
    aliases = {i: i for i in range(len(shards))}
    return list(jax.ffi.ffi_call(HAND_BACK_TARGET, types, input_output_aliases=aliases)(*shards))


def _batches(shards: list[Any]) -> Iterator[list[int]]:
    by_device: dict[Any, list[int]] = {}
    for i, shard in enumerate(shards):
        by_device.setdefault(next(iter(shard.sharding.device_set)), []).append(i)
    for members in by_device.values():
        for start in range(0, len(members), _programs.BATCH):
            yield members[start : start + _programs.BATCH]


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

    def __init__(self, core: Core, kind: int) -> None:
        self._session, self._rank, self._kind = core.native, core.here.rank, kind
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
    buffer = SRC_BUFFER if source else DST_BUFFER
    for row in plan.leaves[index].pieces.rows.tolist():
        if row[buffer] >= 0 and not (source and row[ORIGIN] >= 0):
            yield row[buffer], box_of(plan, index, leaf, pages, row, source)


class _Sources(DeviceSources):
    __slots__ = ("_exposed", "_kept")

    def __init__(
        self,
        core: Core,
        held: Held,
        members: tuple[int, ...] | None,
        gathers: bool,
        loans: _native.Loans,
    ) -> None:
        _prepare(core)
        super().__init__(core, held, members, gathers, loans)
        self._exposed: Exposed | None = None
        self._kept: dict[int, tuple[list[int], Streams]] = {}

    def _lend(self, streams: Streams, shard: Any) -> int:
        address = int(shard.unsafe_buffer_pointer())
        self._loans.add(streams.wait_for(shard), [address])
        return address

    def _keep(self, i: int, shards: list[Any]) -> None:
        streams = Streams(self._core, _abi.SEND_AFTER_STREAM)
        self._kept[i] = [self._lend(streams, shard) for shard in shards], streams

    def _pack(self, i: int, place: int, box: Box) -> Any:
        return _packing.pack([self.locate(i, place, box)]).run()[0]

    def expose(self, planned: Planned) -> Exposed:
        if self._exposed:
            return self._exposed
        plan, pages = planned.part(self.members).plan, planned.pages
        streams = Streams(self._core, _abi.SEND_AFTER_STREAM)
        addresses: list[int] = []
        earlier: set[tuple[int, int, int]] = set()
        for i in self._tree.side.held:
            leaf = self._tree.side.leaves[i]
            if not plan.leaves[i].src_packed:
                shards = [self.shard(i, place) for place in range(len(leaf.devices))]
                if i in self._kept and any(shard.is_deleted() for shard in shards):
                    addresses += self._kept[i][0]  # Only the first loans still hold its memory.
                    earlier.update(self._kept[i][1].dependencies())
                    continue
            else:
                boxes = _boxes(plan, i, leaf, pages, source=True)
                shards = [box and self._pack(i, place, box) for place, box in boxes]
            for shard in shards:
                addresses.append(
                    _NOWHERE if shard is None or leaf.empty else self._lend(streams, shard)
                )
        self._exposed = self._exposed or (addresses, [*earlier, *streams.dependencies()])
        return self._exposed


@dataclasses.dataclass
class _Filled:
    array: Any  # A shard, or a temporary that is unpacked into one.
    leaf: int
    place: int
    box: Box | None


class _Destinations(Destinations):
    """Deleting GPU memory frees it at once, so this must live until it is handed back or ended."""

    __slots__ = ("_accumulate", "_core", "_exposed", "_filled", "_lock")

    def __init__(self, core: Core, held: Held, fence: Fence) -> None:
        _prepare(core)
        super().__init__(held, fence)
        self._core, self._lock = core, threading.Lock()
        self._exposed: Exposed | None = None
        self._filled: list[_Filled] = []

    def expose(self, planned: Planned) -> Exposed:
        plan, pages = planned.plan, planned.pages
        streams = Streams(self._core, _abi.RECEIVE_AFTER_STREAM)
        addresses: list[int] = []
        filled: list[_Filled] = []

        def add(array: Any, leaf: int, place: int, box: Box | None) -> None:
            streams.wait_for(array)  # The loan ends at once, or the array could not be donated.
            addresses.append(array.unsafe_buffer_pointer())
            filled.append(_Filled(array, leaf, place, box))

        tied = {i for i, _ in self.ties}
        for i in self._tree.side.held:
            leaf, shards = self._tree.side.leaves[i], plain_shards(self._arrays[i])
            if i in tied or leaf.empty:
                addresses += [_NOWHERE] * plan.leaves[i].dst_buffers
            elif not plan.leaves[i].dst_packed:
                for place, shard in enumerate(shards):
                    add(shard, i, place, None)
            else:
                for place, box in _boxes(plan, i, leaf, pages, source=False):
                    if box is None:
                        addresses.append(_NOWHERE)
                    else:
                        add(
                            _allocation.allocate_like(shards[place], box.packed_size()),
                            i,
                            place,
                            box,
                        )
        exposed = addresses, streams.dependencies()
        if not self._exposed:  # A signal handler that waits for the transfer may have come first.
            self._exposed, self._filled, self._accumulate = exposed, filled, plan.accumulate
        return self._exposed

    def hand_back(self, event: _native.Event) -> Any:
        with self._lock:
            if self._filled:
                with _compat.plain_context(self._tree.side.wide):
                    self._hand_back(event)
        return self.as_they_are()

    def _hand_back(self, event: _native.Event) -> None:
        places = self._filled
        filled = [each.array for each in places]
        # Taken first, because donating a shard deletes the array that it belongs to.
        wholes = {
            i: (self._arrays[i].sharding, plain_shards(self._arrays[i]))
            for i in {each.leaf for each in places}
        }
        for members in _batches(filled):
            batch = [filled[m] for m in members]
            event.expect_hand_back(_compat.addresses(batch))
            for m, handed in zip(members, hand_back_program(batch), strict=True):
                filled[m] = places[m].array = handed
        self._filled = []
        leaves = self._tree.side.leaves
        for each in places:
            shards, array = wholes[each.leaf][1], each.array
            if each.box is not None:
                target = _packing.Target(shards[each.place], leaves[each.leaf], [(each.box, array)])
                [array], _ = _packing.unpack([target], self._accumulate).run()
            shards[each.place] = array
        for i, (sharding, shards) in wholes.items():
            self._arrays[i] = jax.make_array_from_single_device_arrays(
                leaves[i].shape, sharding, shards
            )


def _warm_up(core: Core, tree: Tree, leaves: list[Any]) -> None:
    _prepare(core)
    # A program's first run loads its kernels, and that may wait for a receive that is pending.
    _allocation.run_allocators(tree)
    # The hand-back of destinations that are received into directly has no kernel to load.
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


class CudaMemory(DeviceMemory):
    __slots__ = ()

    @classmethod
    def warm_up(cls, terms: Terms, call: Rehearsal) -> None:
        _warm_up(terms.core, call.dst.tree, call.dst.leaves)

    def borrow(
        self, held: Held, members: tuple[int, ...] | None, loans: _native.Loans, given: bool
    ) -> None:
        sources = _Sources(self._terms.core, held, members, self._terms.gathers, loans)
        if self._planned and self._planned.plan.cuda:
            # This raises if their computation has failed, before any destination is consumed.
            sources.expose(self._planned)
        self.batches.append(sources)

    def _claim(self, held: Held, fence: Fence) -> Destinations:
        return _Destinations(self._terms.core, held, fence)
