"""Teaches the bindings the calls that they may repeat by themselves, at half the cost.

A repeat is a call on CPU, with no index and no ties, whose leaves are plain arrays or specs of
remote sources. This is a cache in front of the steps of `start`, which the first such call takes,
with every check. A later one is only compared with it; if anything differs, it takes them too.
"""

import weakref
from typing import Any

import jax

from jax_xhost import _native
from jax_xhost._base import _compat
from jax_xhost._memory import _fence
from jax_xhost._runtime._call import Call
from jax_xhost._tree._trees import ARRAY, Tree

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
        self.take = self._native.take
        self._learnt: set[tuple[Tree, Tree]] = set()
        self._misses = 0

    def learn(self, call: Call, sources: list[Any], leaves: list[Any]) -> None:
        """For a call without index, `accumulate` or ties, before its destinations are consumed."""
        src, dst = call.src, call.dst
        if not (src and dst and call.planned) or (src, dst) in self._learnt:
            return
        plan, pages, _, _ = call.planned
        if not call.backend.host or pages.selections or not _qualifies(src, dst):
            return
        if len(self._learnt) >= _MAX_REPEATS:
            self._misses += 1
            if self._misses < _MISSES_BEFORE_RENEWAL:
                return
            self.forget()
        self._learnt.add((src, dst))
        fence = _fence.fence_for(dst, leaves, ())
        self._native.add(
            _form(src, sources),
            _form(dst, leaves),
            fence.batches,
            dst.side.wide,
            plan.program,
            pages.claims,
            call.marks,
            call,
            fence.count_moves,
        )

    def forget(self) -> None:
        self._misses = 0
        self._native.clear()
        self._learnt.clear()


def _qualifies(src: Tree, dst: Tree) -> bool:
    return (
        src.comparable
        and dst.comparable
        and src.side.borrowable
        and not src.side.host
        and not (src.key_dtypes or dst.key_dtypes)
        and set(dst.kinds) == {ARRAY}
    )


def _form(tree: Tree, leaves: list[Any]) -> _native.Form:
    entries = []
    for i, leaf in enumerate(leaves):
        held = bool(tree.side.leaves[i].devices)
        is_array = tree.kinds[i] is ARRAY
        signature_of = _compat.array_signature if is_array else _compat.spec_signature
        handle = None
        if not held and (is_array or not _compat.follows_current_mesh(leaf)):
            handle = weakref.ref(leaf) if is_array else leaf
        place = tree.order[i] if tree.order else i
        entries.append((place, held, type(leaf), signature_of, signature_of(leaf), handle))
    bare = jax.tree_util.treedef_is_leaf(tree.structure) and len(leaves) == 1
    return _native.Form(None if bare else tree.structure, entries, tree.side.unsharded)


def _judge_context() -> int:
    """A `Plainness` of repeat.h."""
    if not _compat.not_tracing():
        return 0
    return _compat.context_is_plain(wide=False) + _compat.context_is_plain(wide=True)
