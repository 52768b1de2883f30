"""What the backends share whose memory only XLA can cut: shards, and the boxes of their pieces."""

import abc
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jax_xhost import _native
from jax_xhost._base import _compat
from jax_xhost._memory import _packing
from jax_xhost._memory._backend import Core, Sources
from jax_xhost._memory._held import Held
from jax_xhost._memory._packing import Box
from jax_xhost._plan._pages import Pages
from jax_xhost._plan._pieces import DST_OFFSET, EXTENTS, SELECTION, SRC_OFFSET, strides_of
from jax_xhost._plan._plan import Plan
from jax_xhost._tree._description import Description
from jax_xhost._tree._leaf import Leaf
from jax_xhost._tree._rows import axis_of
from jax_xhost._tree._tiling import Ints

# A shard, and where its pages are in it if it is a gathered copy.
_Kept: TypeAlias = tuple[Any, Callable[[Ints], Ints] | None]


def plain_shards(array: Any) -> list[Any]:
    """The local shards, free of any mesh. An array on one device is its own shard, and has one."""
    shards = list(_compat.shards(array))
    if len(shards) == 1 and isinstance(shards[0].sharding, jax.NamedSharding):
        return [shards[0].addressable_data(0)]
    return shards


def box_of(
    plan: Plan, index: int, leaf: Leaf, pages: Pages, row: list[int], source: bool
) -> Box | None:
    """Of one of a leaf's pieces, in its source or its destination. None if it is empty."""
    offset = row[SRC_OFFSET if source else DST_OFFSET]
    start = tuple(offset // s % n for s, n in zip(strides_of(leaf), leaf.shard_shape, strict=True))
    extents, axis, chosen = row[EXTENTS:], plan.leaves[index].axis, None
    if axis is not None:
        count, *both = pages.selections[plan.first_selectors[index] + row[SELECTION]]
        chosen = both[not source]
        extents[axis] = count if chosen is None else min(count, 1)
    return Box(start, tuple(extents), axis or 0, chosen) if all(extents) else None


class DeviceSources(Sources):
    __slots__ = ("_detached", "_leaves")

    def __init__(
        self,
        core: Core,
        held: Held,
        members: tuple[int, ...] | None,
        gathers: bool,
        loans: _native.Loans,
    ) -> None:
        super().__init__(core, held, members, gathers, loans)
        self._leaves = held.leaves
        self._detached: dict[tuple[int, int], _Kept] = {}  # By leaf and place.

    @abc.abstractmethod
    def _keep(self, i: int, shards: list[Any]) -> None:
        """Takes loans of shards that are read after the call."""

    def shard(self, i: int, place: int) -> _Kept:
        if self._detached:
            return self._detached[i, place]
        return plain_shards(self._tree.plain(self._leaves, i))[place], None

    def pack(self, i: int, place: int, box: Box) -> Any:
        shard, relocate = self.shard(i, place)
        if relocate is not None and box.pages is not None:
            box = box._replace(pages=relocate(box.pages))
        return _packing.pack(shard, box)

    def _detach(self, own: Description) -> None:
        if self._detached:
            return
        side, rows, axes = own.side, own.rows, own.axes
        found: dict[tuple[int, int], _Kept] = {}
        for i in side.held:
            leaf, index, axis = side.leaves[i], rows.of(i), axis_of(axes, i)
            shards = plain_shards(self._tree.plain(self._leaves, i))
            borrowed = leaf.borrowable and not self.gathers
            if borrowed and not leaf.empty:
                self._keep(i, shards)
            for place, shard in enumerate(shards):
                if leaf.empty or borrowed:
                    # A second handle, since `delete()` on the user's array destroys the first.
                    found[i, place] = shard.addressable_data(0), None
                    continue
                with _compat.plain_context(leaf.bits >= 64):
                    if index is None:
                        found[i, place] = jnp.copy(shard), None
                    else:
                        kept = np.unique(index % leaf.shard_shape[axis % leaf.ndim])
                        taken = _packing.take(shard, kept, axis % leaf.ndim)
                        found[i, place] = taken, kept.searchsorted
        self._detached, self._leaves = found, []
