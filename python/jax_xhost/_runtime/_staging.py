"""Takes hold of a link's sources at the call, before it is known which peer needs which part."""

import functools
import math
import mmap
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jax_xhost import _native
from jax_xhost._base import _abi, _compat
from jax_xhost._memory import _cuda, _packing
from jax_xhost._memory._aliasing import Ties
from jax_xhost._memory._buffers import Sources
from jax_xhost._plan._plan import plan_call
from jax_xhost._runtime._session import Session
from jax_xhost._tree._leaf import Side
from jax_xhost._tree._tiling import Ints
from jax_xhost._tree._trees import Tree

_MAP_NORESERVE = 0x4000


@functools.lru_cache(maxsize=64)
def _subset(side: Side, members: tuple[int, ...]) -> Side:
    return Side(tuple(side.paths[i] for i in members), tuple(side.leaves[i] for i in members))


def copy_on_host(
    session: Session, side: Side, sources: Sources, index: Ints | None, axis: int
) -> None:
    """Replaces what could not be borrowed, or was indexed, with a copy.

    A copy has its shard's size and layout, but only the pages that are written become resident.
    """
    members = tuple(i for i in side.held if index is not None or not side.leaves[i].borrowable)
    if not members:
        return
    chosen = set(members)
    owners = [i for i in side.held for _ in side.leaves[i].devices]
    places = [place for place, i in enumerate(owners) if i in chosen]
    copies = []
    for place in places:
        leaf = side.leaves[owners[place]]
        size = math.prod(leaf.shard_shape) * leaf.bits // 8 + 1
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
        copies.append(np.frombuffer(memory, np.uint8))
    addresses = [copy.ctypes.data for copy in copies]

    part = _subset(side, members)
    plan = plan_call(part, part, session.here, axis, index is not None, False, False, "process")
    unique = None if index is None else np.unique(index)
    pages = plan.plain_pages or plan.axis.select(unique, unique, False, plan.selectors)
    originals = [sources.addresses[place] for place in places]
    receipt: list[_native.Event] = []
    try:
        session.native.submit(
            receipt, 0, "", math.inf, plan.program, originals, addresses, *pages, (), (), ()
        )
        outcome = receipt[0].wait(_abi.RELEASED, math.inf)
    except BaseException:
        # It writes to memory that we are about to free.
        while receipt and receipt[0].wait(_abi.RELEASED, 1) is False:
            pass
        raise
    if isinstance(outcome, tuple):
        raise RuntimeError(outcome[1])
    for place, address in zip(places, addresses, strict=True):
        sources.addresses[place] = address
    sources.holds = (sources.holds, copies)


def hold_on_gpu(
    session: Session, tree: Tree, leaves: list[Any], ties: Ties, index: Ints | None, axis: int
) -> tuple[Sources, _cuda.ShardOf]:
    """Borrows or copies each shard, and returns where to find it once there is a plan."""
    streams = _cuda.Streams(session.native, session.here.rank, _abi.SEND_AFTER_STREAM)
    found: dict[tuple[int, int], tuple[Any, Callable[[Ints], Ints] | None]] = {}
    holds, addresses = [], []
    unique = None if index is None else np.unique(index)
    for i in tree.side.held:
        leaf = tree.side.leaves[i]
        for place, shard in enumerate(_cuda.plain_shards(tree.plain(leaves, i))):
            if leaf.empty or (unique is None and leaf.borrowable):
                # A second handle, which `delete()` on the user's array leaves alone.
                found[i, place] = shard.addressable_data(0), None
                holds.append(None if leaf.empty else streams.wait_for(shard))
                addresses.append(0 if leaf.empty else shard.unsafe_buffer_pointer())
                continue
            with _compat.plain_context(leaf.bits >= 64):
                if unique is None:
                    found[i, place] = jnp.copy(shard), None
                else:
                    a = axis % leaf.ndim
                    kept = np.unique(unique % leaf.shard_shape[a])
                    found[i, place] = _packing.take(shard, kept, a), kept.searchsorted
    sources = Sources(addresses, holds, ties)
    sources.lend_on_gpu()
    return sources, lambda i, place: found[i, place]
