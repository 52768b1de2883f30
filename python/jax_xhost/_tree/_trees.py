"""Checks and describes the pytrees that users pass."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.layout import Format, Layout
from jax.sharding import Sharding

from jax_xhost._base import _abi, _compat
from jax_xhost._tree import _containers, _placement
from jax_xhost._tree._leaf import ANY_LEAF, CALLABLE, HOST_LEAF, Leaf, Side, name_of, subset
from jax_xhost._tree._slot import Slot

# The kinds of leaves. ROWS is a NumPy array with an axis, and PLACE says only where to allocate.
ARRAY, SLOT, SPEC, SCALAR, ROWS, FUNCTION, PLACE = (
    "array", "slot", "spec", "scalar", "rows", "function", "place"
)  # fmt: skip
PYTHON_TYPES = (bool, int, float, complex, str, bytes)
_HOST = (SCALAR, ROWS, FUNCTION)
_PLACE_TYPES = (Sharding, jax.Device, Format, jax.P)

CONVERTED = "the result of convert"
_ACCEPTED = {
    "arrays": (ARRAY, SPEC, *_HOST),
    CONVERTED: (ARRAY, SPEC, *_HOST),
    "dsts": (ARRAY, SLOT, SPEC, PLACE, *_HOST),
    "recycle's arrays": (ARRAY,),
    "reserve's specs": (SPEC,),
}
ROLES = tuple(_ACCEPTED)
_CURES = {
    ARRAY: "a jax.Array; use recycle to turn arrays into slots",
    SLOT: "a Slot, which cannot be read and needs no recycling; pass it as a destination",
    SPEC: "a ShapeDtypeStruct, which has no memory; use reserve to allocate slots",
    PLACE: "a sharding or a device, which only a destination can be; pass a jax.Array or, where "
    "no memory is read, jax.ShapeDtypeStruct(shape, dtype, sharding=...)",
    **dict.fromkeys(_HOST, "no jax.Array and has no device memory; add it to the tree afterwards"),
}


class _AnyValue:
    """A host leaf of `dsts` that takes whatever is sent, and a `jax.Array` as a NumPy array."""


ANY_VALUE = _AnyValue()


class UncommittedSpec(jax.ShapeDtypeStruct):
    """A destination that each process allocates for itself, as an uncommitted array."""

    __slots__ = ()


class ArrayType(NamedTuple):
    """What JAX knows of an array, slot or spec beyond its `Leaf`. Peers need none of it."""

    dtype: Any
    sharding: Sharding  # Of the plain array, if the leaf is typed PRNG keys and has memory.
    weak_type: bool
    committed: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Tree:
    """All that is the same from call to call. Its lists are in the order of the paths."""

    side: Side
    kinds: tuple[str, ...]
    types: dict[int, ArrayType]  # Of the arrays, slots and specs.
    key_dtypes: dict[int, Any]  # Of the leaves that are typed PRNG keys.
    places: dict[int, Sharding | Format]  # Of the leaves that only say where to allocate.
    structure: Any
    order: list[int] | None  # Where each leaf is in the pytree's own order, if that differs.
    # The arrays that are not committed, so that each process has them on a device of its own.
    uncommitted: tuple[int, ...]
    containers: bytes = b""  # Of sources, as `_containers.encode` gives them.

    @functools.cached_property
    def mark(self) -> int:
        """A side of a JaxXhost_Origin."""
        return self.side.digest << 1 | bool(self.uncommitted)

    @functools.cached_property
    def all_held(self) -> bool:
        return len(self.side.held) == len(self.kinds)

    @functools.cached_property
    def all_held_arrays(self) -> bool:
        """The common case, in which the leaves are the plain arrays to work on."""
        return self.all_held and not self.key_dtypes and set(self.kinds) <= {ARRAY}

    @functools.cached_property
    def all_remote_arrays(self) -> bool:
        """As the destinations of a process that only sends may be: there is nothing to do."""
        return not self.side.held and set(self.kinds) <= {ARRAY}

    def plain(self, leaves: Sequence[Any], index: int) -> Any:
        """The plain array behind a leaf, if there is one."""
        if self.kinds[index] not in (ARRAY, SLOT):
            return None
        array = leaves[index]._array if self.kinds[index] is SLOT else leaves[index]
        return _compat.key_data(array) if index in self.key_dtypes else array

    def held_shards(self, leaves: list[Any]) -> list[Any]:
        """This process's shards, leaf by leaf. A spec has none yet."""
        if not self.all_held_arrays:
            leaves = [self.plain(leaves, i) for i in self.side.held if self.kinds[i] is not SPEC]
        return self.shards_of(leaves)

    @functools.cached_property
    def address(self) -> Callable[[Any], int]:
        """Gives a number for a shard's memory, which no other memory in this process has."""
        return _compat.address if self.side.platform in ("cpu", "cuda") else _placement.memory_id

    def memory_of(self, array: Any) -> list[int]:
        """That number for each local shard of a plain array."""
        return list(map(self.address, _compat.shards(array)))

    def shards_of(self, held: list[Any]) -> list[Any]:
        return held if self.side.unsharded else _compat.all_shards(held)

    @functools.cached_property
    def _inverse(self) -> list[int] | None:
        """The inverse of `order`."""
        return self.order and sorted(range(len(self.order)), key=self.order.__getitem__)

    def in_own_order(self, leaves: Sequence[Any]) -> list[Any]:
        return list(map(leaves.__getitem__, self._inverse) if self._inverse else leaves)

    def unflatten(self, leaves: Sequence[Any]) -> Any:
        return self.structure.unflatten(self.in_own_order(leaves))


@functools.lru_cache(maxsize=1024)
def plain_part(tree: Tree, members: tuple[int, ...]) -> Tree:
    """A list of the plain arrays behind these leaves."""
    return Tree(
        side=subset(tree.side, members),
        kinds=(ARRAY,) * len(members),
        types={at: tree.types[i] for at, i in enumerate(members) if i in tree.types},
        key_dtypes={},
        places={},
        structure=jax.tree.structure([0] * len(members)),
        order=None,
        uncommitted=(),
    )


def path_text(path: Any) -> str:
    """With a separator, so that [1][11] and [11][1] differ."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


def simple_kind(leaf: Any) -> str | None:
    """Of a leaf that has no shape, dtype and sharding to look at."""
    if type(leaf) in PYTHON_TYPES or isinstance(leaf, np.generic) or leaf is ANY_VALUE:
        return SCALAR
    if type(leaf) in (np.ndarray, np.memmap):
        return ROWS if leaf.ndim else SCALAR
    return PLACE if isinstance(leaf, _PLACE_TYPES) else FUNCTION if callable(leaf) else None


def refuse_tracing(function: str) -> TypeError:
    return TypeError(
        f"jax_xhost.{function} cannot be traced here; call it outside jit and vmap, between your "
        f"jitted functions, on their results. grad and vjp go through transfer(arrays, shardings) "
        f"alone, with no index, accumulate or convert: apply those to the arrays yourself."
    )


def _names_devices(sharding: Any) -> bool:
    abstract = isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh)
    return isinstance(sharding, Sharding) and not abstract


def _kind(leaf: Any, subject: str, role: str) -> str:
    if isinstance(leaf, _compat.Tracer):
        raise TypeError(f"{subject} is a tracer: {refuse_tracing('transfer')}")
    if isinstance(leaf, jax.Array | Slot | jax.ShapeDtypeStruct):
        kind = ARRAY if isinstance(leaf, jax.Array) else SLOT if isinstance(leaf, Slot) else SPEC
    elif simple := simple_kind(leaf):
        kind = simple
    else:
        raise TypeError(
            f"{subject} is of type {type(leaf).__name__}, which cannot be sent; make it a "
            f"jax.Array, a plain NumPy array, or a bool, int, float, complex, str or bytes, or "
            f"replace it with None on both sides"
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
    if kind in (ARRAY, SLOT, SPEC) and not _names_devices(leaf.sharding):
        raise ValueError(
            f"{subject} has no sharding that names devices; pass "
            f"jax.ShapeDtypeStruct(shape, dtype, sharding=...)"
        )
    return kind


def _layout(leaf: Any, kind: str, subject: str) -> Any:
    """What a program must be told to keep the leaf as it lies. None if it is plainly row-major.

    A TPU's default layout depends on the shape, so there even a row-major one must be given, and
    with its tiles.
    """
    if kind is not SPEC:
        leaf = leaf._array if kind is SLOT else leaf
        leaf = _compat.key_data(leaf) if _placement.is_key_dtype(leaf.dtype) else leaf
    layout = leaf.format.layout if leaf.sharding.addressable_devices else None
    # The core and NCCL would misread it. Other platforms are staged, and most tile every array.
    direct = _compat.platform_of(next(iter(leaf.sharding.device_set))) in ("cpu", "cuda")
    if direct and getattr(layout, "tiling", None):
        raise ValueError(f"{subject} has a tiled layout; give it a plain one with jax.device_put")
    order = list(getattr(layout, "major_to_minor", None) or ())
    if getattr(layout, "tiling", None):
        return layout
    # An array's layout says "no tiles" where a spec's says nothing, and JAX compiles for each.
    return None if order == sorted(order) else Layout(tuple(order), tiling=())


def _array_type(leaf: Any, kind: str) -> ArrayType:
    if kind is SPEC:
        committed = not isinstance(leaf, UncommittedSpec)
        return ArrayType(leaf.dtype, leaf.sharding, leaf.weak_type, committed)
    array = leaf._array if kind is SLOT else leaf
    plain = _compat.key_data(array) if _placement.is_key_dtype(array.dtype) else array
    return ArrayType(array.dtype, plain.sharding, plain.weak_type, plain.committed)


def resolve_place(leaf: Any, subject: str) -> Any:
    """Where a device, a PartitionSpec, a sharding or a format says to allocate."""
    if isinstance(leaf, jax.Device):
        return jax.sharding.make_single_device_sharding(leaf)
    if not isinstance(leaf, jax.P):
        return leaf
    if (mesh := _compat.current_mesh()).empty:
        raise ValueError(
            f"{subject} is a PartitionSpec, but no mesh is set; call it under jax.set_mesh(mesh), "
            f"or pass jax.NamedSharding(mesh, spec)"
        )
    return jax.NamedSharding(mesh, leaf)


def describe(tree: Any, role: str) -> Tree:
    entries, structure = jax.tree.flatten_with_path(tree)
    if len(entries) > _abi.MAX_LEAVES:
        raise ValueError(
            f"{role} has {len(entries)} leaves and the limit is {_abi.MAX_LEAVES}; split the call"
        )
    paths = [path_text(path) for path, _ in entries]
    order = sorted(range(len(paths)), key=paths.__getitem__)
    paths.sort()
    leaves: list[Leaf] = []
    kinds, types, key_dtypes, places = [], {}, {}, {}
    for i, (path, place) in enumerate(zip(paths, order, strict=True)):
        given, subject = entries[place][1], f"{name_of(path)} of {role}"
        if i and path == paths[i - 1]:
            raise ValueError(f"two leaves of {role} have the path {path!r}; rename one of them")
        kind = _kind(given, subject, role)
        kinds.append(kind)
        if kind is PLACE:
            places[i] = resolve_place(given, subject)
        if kind not in (ARRAY, SLOT, SPEC):
            host_leaf = ANY_LEAF if given is ANY_VALUE else HOST_LEAF
            leaves.append(CALLABLE if kind is FUNCTION else host_leaf)
            continue
        layout = _layout(given, kind, subject)
        try:
            leaf = _placement.make_leaf(tuple(given.shape), given.dtype, given.sharding, layout)
        except ValueError as error:
            raise ValueError(f"{subject} {error}") from None
        if role == "arrays" and kind is SPEC and leaf.devices:
            raise TypeError(
                f"{subject} is a ShapeDtypeStruct, but this process holds shards of it; pass the "
                f"jax.Array itself"
            )
        if len(leaf.shape) > leaf.ndim:
            key_dtypes[i] = given.dtype
        types[i] = _array_type(given, kind)
        leaves.append(leaf)
    return Tree(
        side=Side(tuple(paths), tuple(leaves)),
        kinds=tuple(kinds),
        types=types,
        key_dtypes=key_dtypes,
        places=places,
        structure=structure,
        order=None if order == list(range(len(order))) else order,
        uncommitted=tuple(i for i in types if kinds[i] is ARRAY and not types[i].committed),
        containers=_containers.encode(tree) if role in ("arrays", CONVERTED) else b"",
    )


def named_processes(tree: Any) -> frozenset[int]:
    """The processes that the shardings of a tree name, however wrong the tree is otherwise."""
    shardings: set[Any] = set()
    try:
        leaves = jax.tree.leaves(tree)
    except Exception:
        leaves = []
    for leaf in leaves:
        sharding = None if isinstance(leaf, _compat.Tracer) else getattr(leaf, "sharding", leaf)
        if isinstance(sharding, jax.Device | jax.P):
            with contextlib.suppress(ValueError):
                sharding = resolve_place(sharding, "")
        if _names_devices(sharding):
            shardings.add(sharding)
    return frozenset(_placement.process_of(device) for s in shardings for device in s.device_set)
