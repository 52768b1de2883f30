"""What one fetch wants, in parts, and the destinations that it holds from attempt to attempt."""

import math
import operator
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jax_xhost._memory import _aliasing
from jax_xhost._runtime._recycle import claim_ahead, locate_destinations, slot_of
from jax_xhost._tree import _rows
from jax_xhost._tree._flatten import flatten

# A relay passes on whole parts, so more of them shorten each hop. Each costs a call at both ends.
MAX_PARTS, MIN_PART_BYTES = 64, 32 << 20


def _encode_index(index: Any) -> Any:
    """Only the publisher knows the bounds."""
    if index is None:
        return None
    if isinstance(index, slice):
        ends = index.start, index.stop, index.step
        return {"slice": [None if end is None else operator.index(end) for end in ends]}
    values = np.atleast_1d(index)
    _rows.check_integers(index, values, "index")
    return values.tolist()


class Wanted:
    def __init__(self, dsts: Any, index: Any, axis: Any) -> None:
        """Checks everything, and only then consumes the destinations."""
        tree, leaves = flatten(dsts, "dsts")
        self._tree = tree
        if tree.places:
            raise TypeError(
                f"{tree.side.name(min(tree.places))} of dsts is a sharding or a device; pass "
                f"jax.ShapeDtypeStruct(shape, dtype, sharding=...), as from subscriber.specs()"
            )
        held = locate_destinations(tree, leaves)
        self._first = dict(held.ties)
        self._members = self._cut()
        self.paths, self.indexed = tree.side.paths, index is not None
        _rows.parse_axes(axis, tree)
        index = index if index is None or isinstance(index, Mapping) else {"": index}
        self.parts = [self._encode(members, index, axis) for members in self._members]
        for i, first in held.ties if index is not None else ():
            if self._entries(i, index, axis) != self._entries(first, index, axis):
                raise _aliasing.tied_indices_differ(tree.side, first, i)
        self._given = leaves
        self._leaves = list(claim_ahead(held))

    def _entries(self, i: int, index: Mapping[str, Any], axis: Any) -> Any:
        """Equal for leaves that ask for the same entries of what is published."""
        [key] = _rows.keys_for(index, self._tree, "index", [i])
        if index[key] is None:
            return None
        along = _rows.axis_of(_rows.parse_axes(axis, self._tree), i)
        return self._tree.side.leaves[i].axis(along), _encode_index(index[key])

    def _cut(self) -> list[list[int]]:
        """Alike in all of the job's processes. Tied leaves stay together."""
        sizes = [math.prod(x.shape) * x.bits // 8 for x in self._tree.side.leaves]
        limit = max(sum(sizes) / MAX_PARTS, MIN_PART_BYTES)
        parts: list[list[int]] = [[]]
        part_of, size = list[list[int]](), 0
        for i, own in enumerate(sizes):
            if i in self._first:
                part_of.append(part_of[self._first[i]])
            else:
                if size >= limit:
                    parts.append([])
                    size = 0
                part_of.append(parts[-1])
                size += own
            part_of[-1].append(i)
        return parts

    def _encode(self, members: list[int], index: Any, axis: Any) -> list[Any]:
        if index is not None:
            keys = _rows.keys_for(index, self._tree, "index", members)
            index = {str(key): _encode_index(index[key]) for key in keys}
        if isinstance(axis, Mapping):
            keys = _rows.keys_for(axis, self._tree, "axis", members)
            axis = {str(key): operator.index(axis[key] or 0) for key in keys} or 0
        return [
            [self.paths[i] for i in members],
            index or None,
            axis if type(axis) is dict else operator.index(axis),
        ]

    def slots(self, part: int) -> dict[str, Any]:
        """Destinations that need no second fence, which would wait for the work since the first."""
        made: dict[int, Any] = {}
        for i in self._members[part]:
            leaf = self._leaves[i]
            if self._tree.side.leaves[i].host:
                made[i] = self._given[i]
            elif i in self._first:
                made[i] = made[self._first[i]]
            else:
                made[i] = slot_of(leaf)
        return {self.paths[i]: leaf for i, leaf in made.items()}

    def put_back(self, part: int, leaves: dict[str, Any] | None) -> None:
        """The result of a part's transfer, or the `dsts` of its error."""
        if leaves is None:
            return
        for i in self._members[part]:
            leaf = leaves[self.paths[i]]
            if isinstance(leaf, jax.Array) or self._tree.side.leaves[i].host:
                self._leaves[i] = leaf

    def tree(self, whole: bool) -> Any:
        """Unless it is `whole`, with the host leaves that were given."""
        leaves = self._leaves.copy()
        for i in () if whole else self._tree.side.host:
            leaves[i] = self._given[i]
        return self._tree.unflatten(leaves)
