"""What one fetch asks for, in parts, and the destinations that it holds from attempt to attempt."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jax_xhost._memory import _aliasing
from jax_xhost._publishing._changes._provenance import Provenance
from jax_xhost._publishing._protocol import _codec, _selecting
from jax_xhost._publishing._protocol import _messages as m
from jax_xhost._publishing._protocol._bases import Base
from jax_xhost._runtime._recycle import claim_ahead, locate_destinations, slot_of
from jax_xhost._tree import _rows
from jax_xhost._tree._flatten import flatten


class FetchRequest:
    """
    Attributes:
        selection, bases: What to tell the publisher.
    """

    prefix = None  # Only an `OpenRequest` has one.

    def __init__(
        self,
        dsts: Any,
        index: Any,
        axis: Any,
        budget: float,
        reclaim: Callable[[list[Any]], None],
        provenance: Provenance,
    ) -> None:
        """Checks everything, and only then consumes the destinations.

        First it passes their leaves to `reclaim`, after which no relay may be lending them.
        """
        tree, leaves = flatten(dsts, "dsts")
        self._tree, self._paths, self._given = tree, tree.side.paths, leaves
        if tree.places:
            raise TypeError(
                f"{tree.side.name(min(tree.places))} of dsts is a sharding or a device; pass "
                f"jax.ShapeDtypeStruct(shape, dtype, sharding=...), as from subscriber.specs()"
            )
        reclaim(leaves)
        held = locate_destinations(tree, leaves)
        self._first = dict(held.ties)  # By leaf, the earlier one that it is tied to.
        self._leaf_of = {path: i for i, path in enumerate(self._paths)}
        self.selection = self._select(index, axis, budget)
        self._provenance = provenance if index is None else None
        self.bases = self._bases()
        self.on_gpu = tree.side.platform == "cuda"
        self._leaves = list(claim_ahead(held))
        self._unready = [leaf for leaf in self._leaves if hasattr(leaf, "is_ready")]

    def _select(self, index: Any, axis: Any, budget: float) -> m.Selection:
        tree, axes = self._tree, _rows.parse_axes(axis, self._tree)
        indexed = index is not None
        if not isinstance(index, Mapping):
            index = {"": index} if indexed else {}
        axis = axis if isinstance(axis, Mapping) else {"": axis}
        entries = {key: _index_entry(str(key), value) for key, value in index.items()}
        numbers = {key: number for number, key in enumerate(entries)}

        def rows_of(leaf: int) -> Any:
            """Equal for leaves that ask for the same entries of what is published."""
            [entry] = map(entries.__getitem__, _rows.keys_for(index, tree, "index", [leaf]))
            along = tree.side.leaves[leaf].axis(_rows.axis_of(axes, leaf))
            return None if entry.rows is entry.span is None else (along, entry.rows, entry.span)

        def part_of(members: list[int]) -> m.Part:
            paths = tuple(self._paths[i] for i in members)
            if not indexed:
                return m.Part(paths)
            index_keys = _rows.keys_for(index, tree, "index", members)
            axis_keys = _rows.keys_for(axis, tree, "axis", members)
            its_axes = tuple(m.Axis(str(k), operator.index(axis[k] or 0)) for k in axis_keys)
            return m.Part(paths, tuple(numbers[key] for key in index_keys), its_axes)

        sizes = [math.prod(x.shape) * x.bits // 8 for x in tree.side.leaves]
        parts = tuple(map(part_of, _selecting.cut(sizes, self._first)))
        for leaf, first in self._first.items() if indexed else ():
            if rows_of(leaf) != rows_of(first):
                raise _aliasing.tied_indices_differ(tree.side, first, leaf)
        selection = m.Selection(parts, tuple(entries.values()), budget / len(parts))
        if _codec.encoded_size(selection) > _codec.MAX_CONTENT_BYTES:
            raise ValueError(
                f"this call's leaves and index take more than {_codec.MAX_CONTENT_BYTES} bytes to "
                f"describe; split it into several calls"
            )
        return selection

    def _bases(self) -> tuple[Base, ...]:
        if not self._provenance:
            return ()
        bases = self._provenance.bases(self._tree, self._given, self._first)
        # The answer has the paths too, and a digest for each.
        size = bases and _codec.encoded_size((self.selection, bases)) + 24 * len(self._paths)
        return bases if size and size < _codec.MAX_CONTENT_BYTES else ()

    def is_ready(self) -> bool:
        """Whether the computations that used the destinations have ended."""
        while self._unready and self._unready[-1].is_ready():
            self._unready.pop()
        return not self._unready

    def slots(self, paths: Sequence[str]) -> dict[str, Any]:
        """Destinations that need no second fence, which would wait for the work since the first."""
        made: dict[int, Any] = {}
        for i in map(self._leaf_of.__getitem__, paths):
            if self._tree.side.leaves[i].host:
                made[i] = self._given[i]
            elif i in self._first:
                made[i] = made[self._first[i]]
            else:
                made[i] = slot_of(self._leaves[i])
        return {self._paths[i]: leaf for i, leaf in made.items()}

    def put_back(self, leaves: dict[str, Any] | None) -> None:
        """Takes the result of a transfer, or the `dsts` of its error."""
        for path, leaf in (leaves or {}).items():
            i = self._leaf_of[path]
            if isinstance(leaf, jax.Array) or self._tree.side.leaves[i].host:
                self._leaves[i] = leaf
        for i, first in self._first.items():
            self._leaves[i] = self._leaves[first]

    def claimed(self, paths: Sequence[str]) -> dict[str, Any]:
        """The destinations as they are, for a patch to write into."""
        return {path: self._leaves[self._leaf_of[path]] for path in paths}

    def note_origin(self, stamp: int) -> None:
        """The fetch has succeeded, from the snapshot with this stamp."""
        if self._provenance:
            self._provenance.note(self._tree, self._leaves, stamp)

    def to_lend(self, paths: Sequence[str]) -> dict[str, Any]:
        """Leaves that have arrived. NumPy arrays are copied, since the user may write to them."""
        leaves = self.claimed(paths)
        return {path: x.copy() if isinstance(x, np.ndarray) else x for path, x in leaves.items()}

    def tree(self, whole: bool) -> Any:
        """The destinations. Unless they are `whole`, with the host leaves that were given."""
        leaves = self._leaves.copy()
        for i in () if whole else self._tree.side.host:
            leaves[i] = self._given[i]
        return self._tree.unflatten(leaves)


def _index_entry(prefix: str, index: Any) -> m.Index:
    """Only the publisher knows the bounds, so only the types are checked here."""
    if index is None:
        return m.Index(prefix, None, None)
    if isinstance(index, slice):
        ends = index.start, index.stop, index.step
        return m.Index(prefix, None, tuple(e if e is None else operator.index(e) for e in ends))
    values = np.atleast_1d(index)
    _rows.check_integers(index, values, "index")
    return m.Index(prefix, tuple(values.tolist()), None)
