"""Flattens and checks the pytrees that users pass. What it learns of a tree is cached."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Sharding

from jax_xhost import _abi, _compat, _placement
from jax_xhost._leaf import Leaf, Side, name_of
from jax_xhost._slot import Slot

ARRAY, SLOT, SPEC = "array", "slot", "spec"

_ACCEPTED = {
    "arrays": (ARRAY, SPEC),
    "dsts": (ARRAY, SLOT, SPEC),
    "recycle's arrays": (ARRAY,),
    "reserve's specs": (SPEC,),
}
_CURES = {
    ARRAY: "a jax.Array; use recycle to turn arrays into slots",
    SLOT: "a Slot, which cannot be read and needs no recycling; pass it as a destination",
    SPEC: "a ShapeDtypeStruct, which has no memory; use reserve to allocate slots",
}
_MAX_CACHED = 512
_concatenate = itertools.chain.from_iterable
_ONLY_ARRAYS, _ONLY_SPECS = {_compat.ARRAY_TYPE}, {jax.ShapeDtypeStruct}


@dataclasses.dataclass(frozen=True, eq=False)
class Tree:
    """All that is the same from call to call. Its lists are in the order of the paths."""

    side: Side
    kinds: tuple[str, ...]
    key_dtypes: dict[int, Any]  # Of the leaves that are typed PRNG keys.
    structure: Any
    order: list[int] | None  # Where each leaf is in the pytree's own order, if that differs.

    @functools.cached_property
    def all_held_arrays(self) -> bool:
        """The common case, in which the leaves are the plain arrays to work on."""
        held = len(self.side.held) == len(self.kinds)
        return held and not self.key_dtypes and set(self.kinds) <= {ARRAY}

    @functools.cached_property
    def all_remote_arrays(self) -> bool:
        """As the destinations of a process that only sends may be: there is nothing to do."""
        return not self.side.held and set(self.kinds) <= {ARRAY}

    @functools.cached_property
    def only_handles(self) -> bool:
        """Whether the leaves are all specs, or all plain arrays of other processes."""
        return set(self.kinds) == {SPEC} or (self.all_remote_arrays and not self.key_dtypes)

    def plain(self, leaves: Sequence[Any], index: int) -> Any:
        """The plain array behind a leaf, or None for a spec."""
        if self.kinds[index] is SPEC:
            return None
        array = leaves[index]._array if self.kinds[index] is SLOT else leaves[index]
        return _compat.key_data(array) if index in self.key_dtypes else array

    def held_shards(self, leaves: list[Any]) -> list[Any]:
        """This process's shards, leaf by leaf. A spec has none yet."""
        if not self.all_held_arrays:
            leaves = [self.plain(leaves, i) for i in self.side.held if self.kinds[i] is not SPEC]
        return leaves if self.side.unsharded else _compat.all_shards(leaves)

    @functools.cached_property
    def _places(self) -> list[int] | None:
        """The inverse of `order`."""
        return self.order and sorted(range(len(self.order)), key=self.order.__getitem__)

    def unflatten(self, leaves: Sequence[Any]) -> Any:
        if self._places:
            leaves = list(map(leaves.__getitem__, self._places))
        return self.structure.unflatten(leaves)


def refuse_tracing(function: str) -> TypeError:
    return TypeError(
        f"jax_xhost.{function} cannot be traced by jit, grad or vmap; call it outside, between "
        f"your jitted functions, on their results. For gradients, send the cotangents of jax.vjp "
        f"back."
    )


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
    return None


def _signatures(leaves: list[Any]) -> list[Any]:
    """Equal for lists of leaves that are alike. Where it can be, it is flat and made in C."""
    kinds = set(map(type, leaves))
    if kinds == _ONLY_ARRAYS and not any(map(_compat.is_deleted, leaves)):
        return list(_concatenate(map(_compat.array_signature, leaves)))
    if kinds == _ONLY_SPECS:
        return list(_concatenate(map(_compat.spec_signature, leaves)))
    return list(map(signature, leaves))


@dataclasses.dataclass(slots=True)
class _Seen:
    tree: Tree
    signatures: list[Any]
    handles: list[Any] | None = None  # The leaves themselves, if they keep no memory alive.


# Hashing a sharding runs Python, but comparing it with itself is free. So the key has only the
# first and the last leaf, and all are compared with those that were last seen.
_seen: dict[tuple[Any, ...], list[_Seen]] = {}
_lone_arrays: dict[tuple[str, Any], Tree] = {}
_described = itertools.count(1)
_flatten = jax.tree_util.default_registry.flatten


def flatten(tree: Any, role: str) -> tuple[Tree, list[Any]]:
    """The tree's description, and its leaves in the order of their paths."""
    if type(tree) is _compat.ARRAY_TYPE and not _compat.is_deleted(tree):
        key = (role, _compat.array_signature(tree))
        return _lone_arrays.get(key) or _lone_arrays.setdefault(key, _learn(tree, role)), [tree]
    leaves, structure = _flatten(tree)
    known = _recall(tree, role, leaves, structure)
    return known, leaves if known.order is None else list(map(leaves.__getitem__, known.order))


def _recall(tree: Any, role: str, leaves: list[Any], structure: Any) -> Tree:
    key = (role, structure, *map(signature, leaves[:: len(leaves) - 1 or 1]))
    try:
        candidates = _seen.get(key, ())
    except (TypeError, ValueError):  # A container's metadata cannot be compared.
        return _describe(tree, role)
    for seen in candidates:
        same = seen.handles is not None and all(map(operator.is_, leaves, seen.handles))
        if same and not (seen.tree.all_remote_arrays and any(map(_compat.is_deleted, leaves))):
            return seen.tree
    signatures = _signatures(leaves)
    for seen in candidates:
        if seen.signatures == signatures:
            break
    else:
        seen = _Seen(_learn(tree, role), signatures)
        _seen.setdefault(key, []).append(seen)
    seen.signatures = signatures
    seen.handles = leaves.copy() if seen.tree.only_handles else None
    return seen.tree


def _learn(tree: Any, role: str) -> Tree:
    known = _describe(tree, role)
    if next(_described) % _MAX_CACHED == 0:
        _seen.clear()
        _lone_arrays.clear()
    return known


def _names_devices(sharding: Any) -> bool:
    abstract = isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh)
    return isinstance(sharding, Sharding) and not abstract


def _kind(leaf: Any, subject: str, role: str) -> str:
    if isinstance(leaf, _compat.Tracer):
        raise TypeError(f"{subject} is a tracer: {refuse_tracing('transfer')}")
    if isinstance(leaf, jax.Array | Slot | jax.ShapeDtypeStruct):
        kind = ARRAY if isinstance(leaf, jax.Array) else SLOT if isinstance(leaf, Slot) else SPEC
    else:
        what = "a NumPy array" if isinstance(leaf, np.ndarray) else f"of type {type(leaf).__name__}"
        raise TypeError(
            f"{subject} is {what}, not a jax.Array; make it one with jax.device_put(value, "
            f"sharding), or leave it out"
        )
    if kind not in _ACCEPTED[role]:
        raise TypeError(f"{subject} is {_CURES[kind]}")
    if isinstance(leaf, Slot) and leaf._array is None:
        raise ValueError(f"{subject} is a Slot that was already used; make a new one with recycle")
    if isinstance(leaf, jax.Array) and leaf.is_deleted():
        raise ValueError(
            f"{subject} has been deleted, donated or used as a destination; use the array that "
            f"replaced it, such as the result of that transfer"
        )
    if not _names_devices(leaf.sharding):
        raise ValueError(
            f"{subject} has no sharding that names devices; pass "
            f"jax.ShapeDtypeStruct(shape, dtype, sharding=...)"
        )
    return kind


def _layout_order(leaf: Any, kind: str, subject: str) -> tuple[int, ...] | None:
    if kind is not SPEC:
        leaf = leaf._array if kind is SLOT else leaf
        leaf = _compat.key_data(leaf) if _placement.is_key_dtype(leaf.dtype) else leaf
    layout = leaf.format.layout if leaf.sharding.addressable_devices else None
    if getattr(layout, "tiling", None):
        raise ValueError(f"{subject} has a tiled layout; give it a plain one with jax.device_put")
    return getattr(layout, "major_to_minor", None)


def _describe(tree: Any, role: str) -> Tree:
    entries, structure = jax.tree.flatten_with_path(tree)
    if len(entries) > _abi.MAX_LEAVES:
        raise ValueError(
            f"{role} has {len(entries)} leaves and the limit is {_abi.MAX_LEAVES}; split the call"
        )
    # With a separator, so that [1][11] and [11][1] differ.
    paths = [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in entries]
    order = sorted(range(len(paths)), key=paths.__getitem__)
    paths.sort()
    leaves: list[Leaf] = []
    kinds, key_dtypes = [], {}
    for i, (path, place) in enumerate(zip(paths, order, strict=True)):
        given, subject = entries[place][1], f"{name_of(path)} of {role}"
        if i and path == paths[i - 1]:
            raise ValueError(f"two leaves of {role} have the path {path!r}; rename one of them")
        kind = _kind(given, subject, role)
        layout = _layout_order(given, kind, subject)
        try:
            leaf = _placement.make_leaf(tuple(given.shape), given.dtype, given.sharding, layout)
        except ValueError as error:
            raise ValueError(f"{subject} {error}") from None
        if role == "arrays" and kind is SPEC and leaf.devices:
            raise TypeError(
                f"{subject} is a ShapeDtypeStruct, but this process holds shards of it; pass the "
                f"jax.Array itself"
            )
        if leaves and leaf.platform != leaves[0].platform and role in ("arrays", "dsts"):
            raise ValueError(
                f"{subject} is on {leaf.platform} but {name_of(paths[0])} is on "
                f"{leaves[0].platform}; send CPU and GPU arrays in separate calls"
            )
        if len(leaf.shape) > leaf.ndim:
            key_dtypes[i] = given.dtype
        leaves.append(leaf)
        kinds.append(kind)
    in_order = order == list(range(len(order)))
    side = Side(tuple(paths), tuple(leaves))
    return Tree(side, tuple(kinds), key_dtypes, structure, None if in_order else order)


def named_processes(tree: Any) -> frozenset[int]:
    """The processes that the shardings of a tree name, however wrong the tree is otherwise."""
    shardings: set[Any] = set()
    try:
        leaves = jax.tree.leaves(tree)
    except Exception:
        leaves = []
    for leaf in leaves:
        sharding = None if isinstance(leaf, _compat.Tracer) else getattr(leaf, "sharding", None)
        if _names_devices(sharding):
            shardings.add(sharding)
    return frozenset(device.process_index for s in shardings for device in s.device_set)
