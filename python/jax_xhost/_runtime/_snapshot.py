"""Copies a tree, or what `convert` makes of it, into memory that an earlier copy has had."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_xhost._base import _compat
from jax_xhost._memory import _fence
from jax_xhost._runtime._convert import converted
from jax_xhost._tree import _host
from jax_xhost._tree._flatten import flatten


@functools.lru_cache(maxsize=256)
def _copier(sharding: Any) -> Any:
    def jax_xhost_snapshot(arrays: list[jax.Array], spent: list[jax.Array]) -> list[jax.Array]:
        return list(map(jnp.copy, arrays))

    return jax.jit(jax_xhost_snapshot, donate_argnums=1, keep_unused=True, out_shardings=sharding)


class Snapshot:
    """Making one checks the tree and compiles `convert`. Only `take` touches any memory."""

    def __init__(
        self, params: Any, convert: Callable[[Any], Any] | None, budget: float, on_host: bool
    ) -> None:
        self.tree, self._leaves = flatten(params, "arrays")
        self._ready: Sequence[int] = range(len(self._leaves))
        self._stream, self._on_host = None, on_host
        if convert is not None:
            self.tree, self._leaves, self._stream, _ = converted(
                convert, budget, self.tree, self._leaves
            )
            self._ready = self._stream.ready
        _host.make_manifest(self.tree, self._leaves)  # Which refuses what could not be sent.

    def specs(self) -> list[Any]:
        """For each array its path, its shape, and the name of its dtype or its kind of PRNG key."""
        side, keys = self.tree.side, self.tree.key_dtypes
        return [
            [
                path,
                x.shape[: x.ndim],
                _compat.key_name(keys[i]) if i in keys else x.dtype,
                i in keys,
            ]
            for i, (path, x) in enumerate(zip(side.paths, side.leaves, strict=True))
            if not x.host
        ]

    def _batches(self) -> Iterator[tuple[dict[int, Any], bool]]:
        """Plain arrays by leaf, and whether their copies must be waited for before the next."""
        held = (i for i in self._ready if self.tree.side.leaves[i].devices)
        yield {i: self.tree.plain(self._leaves, i) for i in held}, False
        batches, size = self._stream.batches if self._stream else (), 0
        for batch, following in zip(batches, [*batches[1:], None], strict=False):
            size += batch.size
            full = bool(following and self._stream and size + following.size > self._stream.budget)
            yield dict(zip(batch.members, batch.make(), strict=True)), full
            size *= not full

    def take(self, spent: dict[str, Any]) -> dict[str, Any]:
        """The copies by path. Those of `spent` that are alike give their memory; it is emptied."""
        side, firsts = self.tree.side, dict[int, int]()
        ties = [firsts.setdefault(id(leaf), i) for i, leaf in enumerate(self._leaves)]
        copies = {}
        for i, leaf in enumerate(self._leaves):
            if not side.leaves[i].devices:
                is_array = isinstance(leaf, jax.Array)
                copies[i] = np.array(leaf) if isinstance(leaf, np.ndarray) else leaf
                if is_array:
                    copies[i] = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding)
        memory = {}
        for i in side.held:
            old, new = spent.pop(side.paths[i], None), self._leaves[i]
            if (
                ties[i] == i
                and isinstance(old, jax.Array)
                and (old.shape, old.dtype) == (new.shape, new.dtype)
            ):
                memory[id(old)] = i, _compat.key_data(old) if i in self.tree.key_dtypes else old
        spent.clear()
        old_of, made = dict(memory.values()), []
        memory.clear()
        for arrays, full in self._batches():
            for where, members in self._groups({i: x for i, x in arrays.items() if ties[i] == i}):
                olds = [
                    x
                    for i in members
                    if (x := old_of.pop(i, None)) is not None and x.sharding == where
                ]
                news = _compat.call_plainly(
                    _copier(where), side.wide, [arrays[i] for i in members], olds
                )
                copies.update(zip(members, news, strict=True))
                made += news[:1]
            arrays.clear()
            if full:
                jax.block_until_ready(made)
        with _compat.plain_context():
            for i in side.held:
                if ties[i] == i and i in self.tree.key_dtypes:
                    copies[i] = _compat.wrap_keys(copies[i], self.tree.key_dtypes[i])
        return {path: copies[ties[i]] for i, path in enumerate(side.paths)}

    def _groups(self, arrays: dict[int, Any]) -> Iterator[tuple[Any, list[int]]]:
        by_sharding: dict[Any, list[int]] = {}
        for i, array in arrays.items():
            by_sharding.setdefault(array.sharding, []).append(i)
        for sharding, alike in by_sharding.items():
            where = sharding.with_memory_kind("pinned_host") if self._on_host else sharding
            for batch in _fence.in_batches(alike, lambda i: self.tree.side.leaves[i].type_text):
                yield where, batch
