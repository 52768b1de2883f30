"""Host leaves: Python and NumPy values, which one process of the sending side speaks for.

Its manifest has a line of JSON with each host leaf's type, and then the bytes of the Python values.
A NumPy value is put on that process's first device, and travels as any array does.
"""

import dataclasses
import functools
import json
import re
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_xhost._base import _abi, _compat
from jax_xhost._tree import _placement
from jax_xhost._tree._leaf import CALLABLE, VALUE, Leaf, Side
from jax_xhost._tree._tiling import Tiling
from jax_xhost._tree._trees import ARRAY, FUNCTION, PYTHON_TYPES, Tree

MAX_VALUE_BYTES = 1 << 20
_MAX_LEAF_BYTES = 1 << 48
_PAIR = struct.Struct("<dd")
_CODECS: dict[str, tuple[Callable[[Any], bytes], Callable[[bytes], Any]]] = {
    "bool": (lambda v: bytes(v), bool),
    "int": (
        lambda v: v.to_bytes(v.bit_length() // 8 + 1, signed=True),
        lambda b: int.from_bytes(b, signed=True),
    ),
    "float": (lambda v: _PAIR.pack(v, 0), lambda b: _PAIR.unpack(b)[0]),
    "complex": (lambda v: _PAIR.pack(v.real, v.imag), lambda b: complex(*_PAIR.unpack(b))),
    "str": (lambda v: v.encode(errors="surrogatepass"), lambda b: b.decode(errors="surrogatepass")),
    "bytes": (bytes, bytes),
    "callable": (lambda v: b"", lambda b: None),
}


class NumPyType(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    scalar: bool  # And no array without dimensions.

    @property
    def raw(self) -> bool:
        """Whether JAX lacks the dtype, so that each element travels as a row of bytes."""
        return not is_jax_dtype(self.dtype)

    def restore(self, array: Any) -> Any:
        value = np.array(array)
        if self.raw:
            value = np.ndarray(self.shape, self.dtype, value)
        return value[()] if self.scalar else value

    def from_bytes(self, data: np.ndarray[Any, Any]) -> Any:
        """From the bytes of a row-major array on CPU, which packs types narrower than a byte."""
        if not self.raw and (bits := _placement.stored_bits(self.dtype)) < 8:
            shifts = np.arange(0, 8, bits, dtype=np.uint8)
            data = (data[:, None] >> shifts).reshape(-1) & np.uint8((1 << bits) - 1)
        value = np.ndarray(self.shape, self.dtype, data)
        return value[()] if self.scalar else value


def jax_dtype(name: str) -> np.dtype[Any] | None:
    """None unless JAX has a type of numbers with this name."""
    found = vars(jnp).get(name)
    return (
        np.dtype(found) if type(found) is type(jnp.int32) and str(np.dtype(found)) == name else None
    )


def is_jax_dtype(dtype: np.dtype[Any]) -> bool:
    return jax_dtype(str(dtype)) is not None


def is_number(leaf: Any) -> bool:
    """Whether JAX can compute with this host leaf."""
    if isinstance(leaf, np.ndarray | np.generic):
        return is_jax_dtype(leaf.dtype)
    return type(leaf) in (bool, int, float, complex)


def _dtype(name: str) -> np.dtype[Any] | None:
    """None unless it holds plain data."""
    if re.fullmatch(r"[<>|][SUMmfciu][1-9]\d{0,8}(\[\w+\])?", name):
        return np.dtype(name)
    return jax_dtype(name)


def make_manifest(tree: Tree, leaves: list[Any]) -> bytes:
    rows: list[list[Any]] = []
    values = []
    for i in tree.side.host:
        leaf = leaves[i]
        if tree.kinds[i] is FUNCTION or type(leaf) in PYTHON_TYPES:
            name = "callable" if tree.kinds[i] is FUNCTION else type(leaf).__name__
            values.append(_CODECS[name][0](leaf))
            rows.append([name, len(values[-1])])
            continue
        dtype = np.asarray(leaf).dtype
        name = str(dtype) if is_jax_dtype(dtype) else dtype.str
        if _dtype(name) is None or leaf.ndim >= _abi.MAX_RANK:
            raise TypeError(
                f"{tree.side.name(i)} has dtype {dtype} and {leaf.ndim} dimensions, and only plain "
                f"numbers, strings and times in fewer than {_abi.MAX_RANK} travel; split it into a "
                f"dict of such arrays"
            )
        rows.append([name, leaf.shape, isinstance(leaf, np.generic)])
    if (size := sum(map(len, values))) > MAX_VALUE_BYTES:
        raise ValueError(
            f"this call's Python values take {size} bytes and the limit is {MAX_VALUE_BYTES}; send "
            f"the large ones as NumPy arrays, such as np.frombuffer(data, np.uint8)"
        )
    return b"".join([json.dumps(rows).encode(), b"\n", *values])


def read_manifest(manifest: bytes) -> list[Any]:
    """A Python value, None for a callable, or a NumPyType for each host leaf.

    It may be a peer's: a ValueError means that this broke the protocol.
    """
    header, _, data = manifest.partition(b"\n")
    entries, at = [], 0
    try:
        for name, *details in json.loads(header):
            if len(details) == 1 and type(size := details[0]) is int and size >= 0:
                entries.append(_CODECS[name][1](data[at : (at := at + size)]))
                continue
            (shape, scalar), dtype = details, _dtype(name)
            lengths = type(shape) is list and all(type(n) is int and n >= 0 for n in shape)
            if (
                dtype is None
                or not lengths
                or len(shape) >= _abi.MAX_RANK
                or type(scalar) is not bool
            ):
                raise ValueError
            if np.prod([dtype.itemsize, *filter(None, shape)], dtype=object) > _MAX_LEAF_BYTES:
                raise ValueError
            entries.append(NumPyType(dtype, tuple(shape), scalar))
        if at != len(data) or at > MAX_VALUE_BYTES:
            raise ValueError
    except (ValueError, TypeError, KeyError, RecursionError, struct.error) as error:
        raise ValueError("malformed host leaves") from error
    return entries


def with_types(side: Side, entries: list[Any], root: int, local: bool) -> Side:
    """The side, its host leaves as a manifest has them. With `local`, we are its process `root`."""
    if len(entries) != len(side.host):
        raise ValueError("the processes differ in which leaves are host leaves; pass the same tree")
    types = tuple(entry if isinstance(entry, NumPyType) else None for entry in entries)
    return _with_types(side, types, root, local)


@functools.lru_cache(maxsize=256)
def _with_types(side: Side, types: tuple[NumPyType | None, ...], root: int, local: bool) -> Side:
    leaves, tiles = list(side.leaves), ((root << _abi.PROCESS_SHIFT,),)
    for i, kind in zip(side.host, types, strict=True):
        if leaves[i] is CALLABLE or kind is None:
            leaves[i] = CALLABLE if leaves[i] is CALLABLE else VALUE
            continue
        shape = (*kind.shape, kind.dtype.itemsize) if kind.raw else kind.shape
        bits = 8 if kind.raw else _placement.stored_bits(kind.dtype)
        tiling, devices = Tiling((1,) * len(shape), tiles), (0,) if local else ()
        leaves[i] = Leaf(
            shape, len(kind.shape), str(kind.dtype), bits, tiling, side.platform, devices, host=True
        )
    return Side(side.paths, tuple(leaves))


@functools.lru_cache(maxsize=256)
def _tree_with(tree: Tree, side: Side) -> Tree:
    kinds = (
        ARRAY if x.host and x.devices else k for x, k in zip(side.leaves, tree.kinds, strict=True)
    )
    return dataclasses.replace(tree, side=side, kinds=tuple(kinds))


def load(tree: Tree, leaves: list[Any], root: int) -> tuple[Tree, list[Any], bytes]:
    """Reads this process's host leaves. If it is the root, its NumPy values become arrays."""
    manifest, local = make_manifest(tree, leaves), root == jax.process_index()
    entries, leaves = read_manifest(manifest), leaves.copy()
    for i, entry in zip(tree.side.host, entries, strict=True):
        if local and isinstance(entry, NumPyType):
            copy = np.array(leaves[i], order="C")  # JAX may share its memory, or read it later.
            if entry.raw:
                copy = np.ndarray((*entry.shape, entry.dtype.itemsize), np.uint8, copy)
            with _compat.plain_context(wide=True):
                leaves[i] = jax.device_put(
                    copy, _placement.device_for_host_leaves(tree.side.platform)
                )
    return _tree_with(tree, with_types(tree.side, entries, root, local)), leaves, manifest
