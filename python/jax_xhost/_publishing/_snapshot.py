"""Copies a tree, or what `convert` makes of it, into memory that an earlier copy has had."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_xhost._base import _compat
from jax_xhost._memory import _programs
from jax_xhost._publishing import _contents
from jax_xhost._publishing._changes._history import NewLeaf, Recorder
from jax_xhost._runtime._convert import converted
from jax_xhost._tree._flatten import flatten
from jax_xhost._tree._trees import Tree


@functools.lru_cache(maxsize=256)
def _copier(sharding: Any) -> Any:
    def jax_xhost_snapshot(arrays: list[jax.Array], spent: list[jax.Array]) -> list[jax.Array]:
        return list(map(jnp.copy, arrays))

    return jax.jit(jax_xhost_snapshot, donate_argnums=1, keep_unused=True, out_shardings=sharding)


@functools.lru_cache(maxsize=16)
def _compiled_for(tree: Tree) -> set[Any]:
    """The ways of copying this tree whose programs have been compiled."""
    return set()


@dataclasses.dataclass(frozen=True, eq=False)
class _Batch:
    """Leaves whose values come into being together."""

    members: Sequence[int]
    size: int  # What making them adds to one device.
    make: Callable[[], list[Any]]  # Gives their plain arrays.


class Snapshot:
    """Making one checks the tree and compiles `convert`. Only `take` touches any memory."""

    def __init__(
        self, params: Any, convert: Callable[[Any], Any] | None, budget: float, on_host: bool
    ) -> None:
        tree, leaves = flatten(params, "arrays")
        _raise_known_failures(leaves)
        ready: Sequence[int] = range(len(leaves))
        self._batches: list[_Batch] = []
        if convert is not None:
            tree, leaves, stream, _ = converted(convert, budget, tree, leaves)
            ready = stream.ready
            self._batches = [_Batch(b.members, b.size, b.make) for b in stream.batches]
        held = [i for i in ready if tree.side.leaves[i].devices]
        self._batches.append(_Batch(held, 0, lambda: [tree.plain(leaves, i) for i in held]))
        self._tree, self._leaves, self._budget, self._on_host = tree, leaves, budget, on_host
        # Each process has its own uncommitted array, and they count as one only while they stay so.
        self._uncommitted = set(tree.uncommitted if jax.process_count() > 1 else ())
        firsts: dict[int, int] = {}
        self._first_of = [firsts.setdefault(id(leaf), i) for i, leaf in enumerate(leaves)]
        self.contents = _contents.describe(tree, leaves)

    def take(
        self, old: dict[str, Any], before_overwriting: Callable[[], None], recorder: Recorder | None
    ) -> dict[str, Any]:
        """Returns the copies by path. Arrays of `old` give their memory to those that are alike.

        What may well fail comes first: compiling, and the copies that need new memory. Only then
        does it call `before_overwriting`, and from there on `old` is spoilt. It empties that dict.
        The recorder sees each leaf before it is copied.
        """
        side = self._tree.side
        copies = {i: _kept(x) for i, x in enumerate(self._leaves) if not side.leaves[i].devices}
        memory = self._reusable(old)
        old.clear()
        allocating = [b for b in self._batches if not all(i in memory for i in self._firsts(b))]
        overwriting = [b for b in self._batches if b not in allocating and b.members]
        self._compile(overwriting, memory)

        batches, waiting, last_copies = allocating + overwriting, 0, list[Any]()
        for number, batch in enumerate(batches):
            if waiting and waiting + batch.size > self._budget:
                jax.block_until_ready(last_copies)
                waiting = 0
            waiting += batch.size
            arrays = dict(zip(batch.members, batch.make(), strict=True))
            if recorder:
                recorder.look_at([self._new_leaf(i, array) for i, array in arrays.items()])
            if number == len(allocating):
                before_overwriting()
            for members in self._groups(batch):
                spent = [
                    self._plain(i, memory.pop(i)) for i in members if number >= len(allocating)
                ]
                sources = [arrays.pop(i) for i in members]
                copier = _copier(self._place(members[0], sources[0].sharding))
                made = _compat.call_plainly(copier, side.wide, sources, spent)
                copies.update(zip(members, made, strict=True))
                last_copies += made[:1]
                del sources  # Or they would count against the next batch's budget.
        with _compat.plain_context():
            for i, dtype in self._tree.key_dtypes.items():
                if self._first_of[i] == i and side.leaves[i].devices:
                    copies[i] = _compat.wrap_keys(copies[i], dtype)
        return {path: copies[self._first_of[i]] for i, path in enumerate(side.paths)}

    def _new_leaf(self, i: int, array: Any) -> NewLeaf:
        side = self._tree.side
        return NewLeaf(side.paths[i], side.leaves[i], array, i in self._uncommitted)

    def _reusable(self, old: dict[str, Any]) -> dict[int, Any]:
        """By leaf, the old array whose memory it can take."""
        found: dict[int, tuple[int, Any]] = {}  # By identity, since old leaves may be tied.
        for i in self._tree.side.held:
            array, new = old.get(self._tree.side.paths[i]), self._leaves[i]
            if self._first_of[i] != i or not isinstance(array, jax.Array):
                continue
            place = self._place(i, new.sharding) or new.sharding
            if (
                (array.shape, array.dtype) == (new.shape, new.dtype)
                and array.committed != (i in self._uncommitted)
                and (array.sharding == place or array.sharding.is_equivalent_to(place, array.ndim))
            ):
                found.setdefault(id(array), (i, array))
        return dict(found.values())

    def _compile(self, overwriting: list[_Batch], memory: dict[int, Any]) -> None:
        """The other batches run first, and so are compiled in time."""
        way = self._on_host, tuple(tuple(batch.members) for batch in overwriting)
        if way in _compiled_for(self._tree):
            return
        with _compat.plain_context(self._tree.side.wide):
            for batch in overwriting:
                for members in self._groups(batch):
                    spent = [self._plain(i, memory[i]) for i in members]
                    keys = self._tree.key_dtypes
                    sources = [
                        old if i in keys else self._leaves[i]
                        for i, old in zip(members, spent, strict=True)
                    ]
                    _copier(self._place(members[0], sources[0].sharding)).lower(
                        sources, spent
                    ).compile()
        _compiled_for(self._tree).add(way)

    def _firsts(self, batch: _Batch) -> list[int]:
        """Its leaves, without those that are tied to an earlier one."""
        return [i for i in batch.members if self._first_of[i] == i]

    def _groups(self, batch: _Batch) -> Iterator[list[int]]:
        """The leaves that each program copies."""
        alike: dict[Any, list[int]] = {}
        for i in self._firsts(batch):
            kind = self._leaves[i].sharding, self._tree.key_dtypes.get(i), i in self._uncommitted
            alike.setdefault(kind, []).append(i)
        for members in alike.values():
            yield from _programs.in_batches(members, lambda i: self._tree.side.leaves[i].type_text)

    def _place(self, i: int, sharding: Any) -> Any:
        """Where the copy of that leaf goes, or None if it is to be uncommitted."""
        if i in self._uncommitted:
            return None
        return sharding.with_memory_kind("pinned_host") if self._on_host else sharding

    def _plain(self, i: int, array: Any) -> Any:
        return _compat.key_data(array) if i in self._tree.key_dtypes else array


class UncopiedSnapshot(Snapshot):
    """For a tree that nothing else will ever use or change. Its arrays are the snapshot."""

    def __init__(self, params: Any) -> None:
        super().__init__(params, None, math.inf, on_host=False)

    def take(
        self, old: dict[str, Any], before_overwriting: Callable[[], None], recorder: Recorder | None
    ) -> dict[str, Any]:
        before_overwriting()
        return dict(zip(self._tree.side.paths, self._leaves, strict=True))


def _kept(leaf: Any) -> Any:
    """What a snapshot keeps of a leaf that has no memory on this process's devices."""
    if isinstance(leaf, jax.Array):
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding)
    return np.array(leaf) if isinstance(leaf, np.ndarray) else leaf


def _raise_known_failures(leaves: list[Any]) -> None:
    """Raises the error of a computation that has failed already. It waits for none."""
    for leaf in leaves:
        if hasattr(leaf, "is_ready") and leaf.is_ready():
            leaf.block_until_ready()
