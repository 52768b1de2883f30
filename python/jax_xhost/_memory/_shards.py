"""What the backends share whose memory only XLA can cut: shards, and the boxes of their pieces."""

import abc
import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_xhost import _native
from jax_xhost._base import _compat
from jax_xhost._memory import _packing, _programs
from jax_xhost._memory._backend import Core, Sources
from jax_xhost._memory._boxes import Box
from jax_xhost._memory._held import Held
from jax_xhost._plan._pages import Pages
from jax_xhost._plan._pieces import DST_OFFSET, EXTENTS, SELECTION, SRC_OFFSET, strides_of
from jax_xhost._plan._plan import Plan
from jax_xhost._tree._description import Description
from jax_xhost._tree._leaf import Leaf
from jax_xhost._tree._rows import axis_of
from jax_xhost._tree._tiling import Ints


class _Kept(NamedTuple):
    """What is read in place of a source's shard, once the caller may have returned."""

    array: Any
    pages: Ints | None = None  # Those of the shard that it has, in rising order. None for all.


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


def whole_box(shard: Any) -> Box:
    return Box((0,) * shard.ndim, shard.shape)


def copy_launches(sources: list[_packing.Source]) -> Iterator[tuple[list[int], _packing.Launch]]:
    """The programs that copy these boxes, each with the positions of its boxes in the list."""

    def type_of(at: int) -> str:
        shard, box = sources[at]
        return f"{shard.dtype} {shard.shape} {box.form(shard.shape)}"

    by_memory = collections.defaultdict(list)
    for at, source in enumerate(sources):
        by_memory[source.shard.sharding].append(at)
    for alike in by_memory.values():
        for members in _programs.in_batches(alike, type_of):
            yield members, _packing.copy([sources[at] for at in members])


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

    def shard(self, i: int, place: int) -> Any:
        return self._kept_shard(i, place).array

    def locate(self, i: int, place: int, box: Box) -> _packing.Source:
        """The array to read for this box of a shard, and where the box is in that array."""
        array, pages = self._kept_shard(i, place)
        if pages is not None and box.pages is not None:
            box = box._replace(pages=pages.searchsorted(box.pages))
        return _packing.Source(array, box)

    def _kept_shard(self, i: int, place: int) -> _Kept:
        if self._detached:
            return self._detached[i, place]
        return _Kept(plain_shards(self._tree.plain(self._leaves, i))[place])

    def _detach(self, own: Description) -> None:
        if self._detached:
            return
        found: dict[tuple[int, int], _Kept] = {}
        to_copy: dict[tuple[int, int], _packing.Source] = {}
        for i in own.side.held:
            leaf = own.side.leaves[i]
            shards = plain_shards(self._tree.plain(self._leaves, i))
            borrowed = leaf.borrowable and not self.gathers
            if borrowed and not leaf.empty:
                self._keep(i, shards)
            for place, shard in enumerate(shards):
                if leaf.empty or borrowed:
                    # A second handle, since `delete()` on the user's array destroys the first.
                    found[i, place] = _Kept(shard.addressable_data(0))
                else:
                    to_copy[i, place] = _packing.Source(shard, _sent_part(own, i, shard))
        keys, sources = list(to_copy), list(to_copy.values())
        for members, launch in copy_launches(sources):
            for at, copy in zip(members, launch.run(), strict=True):
                found[keys[at]] = _Kept(copy, sources[at].box.pages)
        self._detached, self._leaves = found, []


def _sent_part(sent: Description, i: int, shard: Any) -> Box:
    """A box that has all that a call may send of a shard of leaf `i`."""
    whole, index = whole_box(shard), sent.rows.of(i)
    if index is None:
        return whole
    axis = axis_of(sent.axes, i) % sent.side.leaves[i].ndim
    extents = (*shard.shape[:axis], 1, *shard.shape[axis + 1 :])
    return Box(whole.start, extents, axis, np.unique(index % shard.shape[axis]))
