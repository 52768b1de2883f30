"""Flattens a pytree, and finds its description among those of earlier calls.

Trees whose containers and leaves are alike get the very same `Tree`, so everything that is derived
from one can be cached by its identity. `signature` says what "alike" means for a leaf.
"""

import functools
from typing import Any

import jax

from jax_xhost import _native
from jax_xhost._base import _compat
from jax_xhost._tree import _placement, _trees
from jax_xhost._tree._slot import Slot
from jax_xhost._tree._trees import Tree

# For each role. More serve a program that passes many trees in turn, and make a new tree slower.
_MAX_KNOWN = 256


def signature(leaf: Any) -> tuple[Any, ...] | None:
    """Hashable, and equal for leaves that are alike. None for anything that cannot be used.

    It must cover all that `describe` reads from the leaf.
    """
    kind = type(leaf)
    if kind is _compat.ARRAY_TYPE:
        return None if leaf.is_deleted() else _compat.array_signature(leaf)
    if kind is Slot:
        return None if leaf._array is None else leaf._signature
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return kind, *_compat.spec_signature(leaf)
    if isinstance(leaf, jax.Array) and not isinstance(leaf, _compat.Tracer):
        data = signature(_compat.key_data(leaf)) if _placement.is_key_dtype(leaf.dtype) else None
        return data and (leaf.dtype, *data)
    simple = _trees.simple_kind(leaf)
    if simple is _trees.PLACE:
        return simple, type(leaf), leaf, isinstance(leaf, jax.P) and _compat.current_mesh()
    return (simple, leaf is _trees.ANY_VALUE) if simple else None


def _is_constant(leaf: Any) -> bool:
    if type(leaf) is jax.ShapeDtypeStruct:
        return not _compat.follows_current_mesh(leaf)
    return isinstance(leaf, jax.sharding.Sharding | jax.Device)


_caches: dict[str, "_native.TreeCache[Tree]"] = {
    role: _native.TreeCache(
        array_type=_compat.ARRAY_TYPE,
        flatten=jax.tree_util.default_registry.flatten,
        is_deleted=_compat.is_deleted,
        array_signature=_compat.array_signature,
        signature=signature,
        is_constant=_is_constant,
        describe=functools.partial(_trees.describe, role=role),
        limit=_MAX_KNOWN,
    )
    for role in _trees.ROLES
}


def flatten(tree: Any, role: str) -> tuple[Tree, list[Any]]:
    """The tree's description, and its leaves in the order of their paths.

    `role` names the argument in errors, and says which kinds of leaves it may have.
    """
    return _caches[role].flatten(tree)
