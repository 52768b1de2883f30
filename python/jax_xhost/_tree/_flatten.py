"""Flattens a pytree, and finds its description among those of earlier calls.

This runs for every leaf of every call, so its loops are `map`s, which stay out of the interpreter.
"""

import dataclasses
import itertools
import operator
from typing import Any, NamedTuple

import jax

from jax_xhost._base import _compat
from jax_xhost._tree import _placement
from jax_xhost._tree._slot import Slot
from jax_xhost._tree._trees import Tree, describe, simple_kind

_MAX_KNOWN = 512
_MAX_RECENT = 4  # For each key. More find more alternating trees, and make a miss slower.
_ONLY_ARRAYS, _ONLY_SPECS = {_compat.ARRAY_TYPE}, {jax.ShapeDtypeStruct}
_concatenate = itertools.chain.from_iterable
_flatten = jax.tree_util.default_registry.flatten


class _Recent(NamedTuple):
    tree: Tree
    signatures: list[Any]
    handles: list[Any] | None  # The leaves themselves, if they cannot change and hold no memory.


_known: dict[tuple[Any, ...], Tree] = {}
# Hashing a sharding runs Python, but comparing it with itself is free. So these keys have only the
# first and the last leaf, and all leaves are compared with those of the last few such trees.
_recent: dict[tuple[Any, ...], list[_Recent]] = {}


def flatten(tree: Any, role: str) -> tuple[Tree, list[Any]]:
    """The tree's description, and its leaves in the order of their paths."""
    if type(tree) is _compat.ARRAY_TYPE and not _compat.is_deleted(tree):
        key = (role, _compat.array_signature(tree))
        return _known.get(key) or _learn(key, tree, role), [tree]
    leaves, structure = _flatten(tree)
    known = _recall(tree, role, leaves, structure)
    return known, leaves if known.order is None else list(map(leaves.__getitem__, known.order))


def _recall(tree: Any, role: str, leaves: list[Any], structure: Any) -> Tree:
    ends = (role, structure, *map(signature, leaves[:: len(leaves) - 1 or 1]))
    try:
        candidates = _recent.get(ends, [])
    except (TypeError, ValueError):  # A container's metadata cannot be compared.
        return dataclasses.replace(describe(tree, role), comparable=False)
    for known, _, handles in candidates:
        same = handles is not None and all(map(operator.is_, leaves, handles))
        if same and not (known.all_remote_arrays and any(map(_compat.is_deleted, leaves))):
            return known

    signatures = _signatures(leaves)
    for recent in candidates:
        if recent.signatures == signatures:
            known = recent.tree
            break
    else:
        key = (role, structure, *signatures)
        known = _known.get(key) or _learn(key, tree, role)
    handles = leaves.copy() if not known.side.held and _cannot_change(leaves) else None
    others = [recent for recent in candidates if recent.tree is not known]
    _recent[ends] = [_Recent(known, signatures, handles), *others][:_MAX_RECENT]
    return known


def _learn(key: tuple[Any, ...], tree: Any, role: str) -> Tree:
    known = describe(tree, role)
    if len(_known) >= _MAX_KNOWN:
        _known.clear()
        _recent.clear()
    _known[key] = known
    return known


def _cannot_change(leaves: list[Any]) -> bool:
    kinds = set(map(type, leaves))
    if kinds == _ONLY_SPECS:
        return not any(map(_compat.follows_current_mesh, leaves))
    return kinds == _ONLY_ARRAYS


def _signatures(leaves: list[Any]) -> list[Any]:
    """Equal for lists of leaves that are alike."""
    kinds = set(map(type, leaves))
    if kinds == _ONLY_ARRAYS and not any(map(_compat.is_deleted, leaves)):
        return list(_concatenate(map(_compat.array_signature, leaves)))
    if kinds == _ONLY_SPECS:
        return list(_concatenate(map(_compat.spec_signature, leaves)))
    return list(map(signature, leaves))


def signature(leaf: Any) -> tuple[Any, ...] | None:
    """Hashable, and equal for leaves that are alike. None for anything that cannot be used."""
    kind = type(leaf)
    if kind is _compat.ARRAY_TYPE:
        return None if leaf.is_deleted() else _compat.array_signature(leaf)
    if kind is Slot:
        return None if leaf._array is None else leaf._signature
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return _compat.spec_signature(leaf)
    if isinstance(leaf, jax.Array) and not isinstance(leaf, _compat.Tracer):
        data = signature(_compat.key_data(leaf)) if _placement.is_key_dtype(leaf.dtype) else None
        return data and (leaf.dtype, *data)
    return (simple,) if (simple := simple_kind(leaf)) else None
