"""Teaches the bindings the calls that they may repeat by themselves, at half the cost.

A repeat is a call on CPU, with no ties, whose leaves are plain arrays, slots or specs of remote
sources. This is a cache in front of the steps of `start`, which the first such call takes, with
every check. A later one is only compared with it; if anything differs, it takes them too.
"""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jax_xhost import _native
from jax_xhost._base import _compat
from jax_xhost._memory import _fence
from jax_xhost._plan._pages import Pages
from jax_xhost._runtime._call import Call, Options, Scope
from jax_xhost._tree._flatten import signature
from jax_xhost._tree._rows import parse_rows
from jax_xhost._tree._trees import ARRAY, SLOT, SPEC, Tree

# A call that fits none is compared with each. Those beyond the limit are not cached.
_MAX_REPEATS = 64
# Learning costs more than one call saves, so a full table stays for this many further calls.
_MISSES_BEFORE_RENEWAL = 4096


class Repeats:
    def __init__(self) -> None:
        self._native = _native.Repeats(
            array_type=_compat.ARRAY_TYPE,
            flatten=jax.tree_util.default_registry.flatten,
            is_deleted=_compat.is_deleted,
            shards=_compat.shards,
            address=_compat.address,
            second_handle=_compat.second_handle,
            borrow=_compat.borrow_handle,
            wait=_compat.block_until_ready,
            context=_compat.CONTEXT,
            judge_context=_judge_context,
        )
        self.find, self.borrow = self._native.find, self._native.borrow
        self.claim = self._native.claim
        self._learnt: set[tuple[object, Tree | None, Tree | None]] = set()
        self._misses = 0

    def learn(self, key: object, call: Call, sources: list[Any], leaves: list[Any]) -> None:
        """For a call without ties, before its destinations are consumed."""
        src, dst = call.src, call.dst
        if (key, src, dst) in self._learnt or not _qualifies(call):
            return
        if len(self._learnt) >= _MAX_REPEATS:
            self._misses += 1
            if self._misses < _MISSES_BEFORE_RENEWAL:
                return
            self.forget()
        self._learnt.add((key, src, dst))
        fence = dst and _fence.fence_for(dst, leaves, ())
        self._native.add(
            key,
            _form(src, sources),
            _form(dst, leaves),
            fence.batches if fence else (),
            bool(dst and dst.side.wide),
            call.marks,
            call,
            fence.count_moves if fence else None,
        )

    def forget(self) -> None:
        self._misses = 0
        self._native.clear()
        self._learnt.clear()


def key_of(scope: Scope, options: Options) -> object:
    """Equal for calls that differ at most in the values of their indices. None for no repeat."""
    src_index, dst_index, axis, accumulate, convert, _ = options
    if convert is not None or type(axis) is not int or type(accumulate) is not bool:
        return None
    if src_index is dst_index is None:
        return (scope, axis, accumulate) if axis or accumulate else scope
    if isinstance(src_index, Mapping) or isinstance(dst_index, Mapping):
        return None
    return scope, axis, accumulate, src_index is None, dst_index is None


def pages_of(call: Call, options: Options) -> Pages:
    """Checks the indices of a call that repeats this one."""
    assert call.planned and call.src and call.dst
    src_index, dst_index, axis, accumulate, _, _ = options
    return call.planned.plan.pager.select(
        parse_rows(src_index, "src_index", call.src, axis, True).values,
        parse_rows(dst_index, "dst_index", call.dst, axis, accumulate).values,
    )


def _qualifies(call: Call) -> bool:
    src, dst = call.src, call.dst
    return (
        call.backend.host
        and not (call.side and call.ours.rows.owners)  # The index is part of what the peers hear.
        and all(
            tree.comparable and tree.kinds and not tree.key_dtypes and set(tree.kinds) <= kinds
            for tree, kinds in ((src, {ARRAY, SPEC}), (dst, {ARRAY, SLOT}))
            if tree
        )
        and (not src or src.side.borrowable)
    )


_SIGNATURES: dict[object, Callable[[Any], Any]] = {
    ARRAY: _compat.array_signature,
    SPEC: _compat.spec_signature,
    SLOT: signature,
}


def _form(tree: Tree | None, leaves: list[Any]) -> _native.Form:
    if tree is None:
        return _native.Form(None, (), True)
    entries = []
    for i, (kind, leaf) in enumerate(zip(tree.kinds, leaves, strict=True)):
        handle = weakref.ref(leaf) if kind is ARRAY else None
        if kind is SPEC and not _compat.follows_current_mesh(leaf):
            handle = leaf
        place, held = tree.order[i] if tree.order else i, bool(tree.side.leaves[i].devices)
        of = _SIGNATURES[kind]
        entries.append((place, held, kind is SLOT, type(leaf), of, of(leaf), handle))
    bare = jax.tree_util.treedef_is_leaf(tree.structure) and len(leaves) == 1
    return _native.Form(None if bare else tree.structure, entries, tree.side.unsharded)


def _judge_context() -> int:
    """A `Plainness` of repeat.h."""
    if not _compat.not_tracing():
        return 0
    return _compat.context_is_plain(wide=False) + _compat.context_is_plain(wide=True)
