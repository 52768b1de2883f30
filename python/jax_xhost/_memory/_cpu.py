"""The backend for host memory, which the core reads and writes directly."""

import itertools
import math
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_xhost import _native
from jax_xhost._base import _abi, _compat
from jax_xhost._memory._arrivals import Arrivals, DirectArrivals
from jax_xhost._memory._backend import CallMemory, Core, Sources
from jax_xhost._memory._destinations import Destinations, Exposed
from jax_xhost._memory._fence import Fence
from jax_xhost._memory._held import Held
from jax_xhost._plan._halves import Planned
from jax_xhost._plan._plan import plan_call
from jax_xhost._tree._description import Description
from jax_xhost._tree._leaf import subset

_MAP_NORESERVE = 0x4000


class CpuMemory(CallMemory):
    can_copy_lent = True
    can_bind_ahead = True
    # Fenced arrays. Once they are ready, earlier computations have finished with the destinations.
    _awaited: Sequence[Any] = ()

    def borrow(
        self, held: Held, members: tuple[int, ...] | None, loans: _native.Loans, given: bool
    ) -> None:
        self.batches.append(_Sources(self._terms.core, held, members, self._terms.gathers, loans))

    def _claim(self, held: Held, fence: Fence) -> Destinations:
        claimed = Destinations(held, fence)
        self._awaited = list(map(claimed.array, fence.awaited))
        return claimed

    def _arrivals(self, held: Held, claimed: Destinations) -> Arrivals:
        return DirectArrivals(held, claimed)

    def is_ready(self) -> bool:
        try:
            return all(map(_compat.is_ready, self._awaited))
        except RuntimeError:  # The call has just failed, and the user has deleted what came back.
            return True

    def wait_until_ready(self) -> None:
        for array in self._awaited:
            array.block_until_ready()
        self._awaited = ()  # The user may donate or delete them once they are handed back.


class _Sources(Sources):
    __slots__ = ("_addresses", "_while_gathering")

    def __init__(
        self,
        core: Core,
        held: Held,
        members: tuple[int, ...] | None,
        gathers: bool,
        loans: _native.Loans,
    ) -> None:
        """Waits for the sources to be computed, and raises if that failed."""
        Sources.__init__(self, core, held, members, gathers, loans)
        side, shards, lent = held.tree.side, held.shards, held.addresses
        self._addresses = lent
        if not side.borrowable:
            for shard in shards:
                shard.block_until_ready()
            kept = [leaf.borrowable for leaf in side.leaves for _ in leaf.devices]
            shards, lent = (list(itertools.compress(each, kept)) for each in (shards, lent))
        if gathers:
            # Another thread may delete or donate them while this call waits for its destinations.
            self._while_gathering = _compat.borrow_on_host(shards)
        else:
            loans.add(_compat.borrow_on_host(shards), lent)

    def finish_gathering(self) -> None:
        self._while_gathering = []

    def expose(self, planned: Planned) -> Exposed:
        return self._addresses, ()

    def _detach(self, own: Description) -> None:
        """A copy has its shard's size and layout, but only written pages become resident."""
        side, (owners, indices), axes = own.side, own.rows, own.axes
        members = tuple(i for i in side.held if self.gathers or not side.leaves[i].borrowable)
        if not members:
            return
        chosen = set(members)
        leaves = [i for i in side.held for _ in side.leaves[i].devices]
        copies = {}
        for place, i in enumerate(leaves):
            if i in chosen:
                size = math.prod(side.leaves[i].shard_shape) * side.leaves[i].bits // 8 + 1
                flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
                copies[place] = np.frombuffer(mmap.mmap(-1, size, flags), np.uint8)
        moved = {place: copy.ctypes.data for place, copy in copies.items()}

        part, owners = subset(side, members), owners and tuple(owners[i] for i in members)
        axes = axes if isinstance(axes, int) else tuple(axes[i] for i in members)
        plan = plan_call(part, part, self._core.here, axes, (owners, owners), scope="process")
        unique = list(map(np.unique, indices))
        pages = plan.plain_pages or plan.pager.select(unique, unique)
        originals = [self._addresses[place] for place in moved]
        # A plan numbers the destinations of host leaves last.
        targets = [
            moved[place] for place in sorted(moved, key=lambda p: side.leaves[leaves[p]].host)
        ]
        event = _native.Event(self._core.native, 0, b"", None, False)
        try:
            event.bind(math.inf, (0, 0), plan.program, originals, targets, *pages, (), (), ())
        finally:
            _outlast(event)
        self._loans.add(copies, ())
        self._addresses = [moved.get(place, old) for place, old in enumerate(self._addresses)]
        self.gathers = False


def _outlast(event: _native.Event) -> None:
    """Even Ctrl-C waits for a copy, whose memory its caller would otherwise free."""
    try:
        while event.started and (outcome := event.wait(_abi.RELEASED, math.inf)) is not True:
            if outcome:
                raise RuntimeError(outcome.message)
    finally:
        while event.started and event.wait(_abi.RELEASED, math.inf) is False:
            pass
