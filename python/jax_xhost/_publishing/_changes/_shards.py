"""Hashes, compares, reads and writes the elements of shards, wherever those lie.

A shard that the host can read is worked on in C++, at once. For any other, a program is launched,
and a result is a `jax.Array` that may not be ready. Positions count a shard's elements in row-major
order, whatever its layout. Values are unsigned integers with the elements' bits.
"""

import ctypes
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from numpy.typing import NDArray

from jax_xhost import _native
from jax_xhost._base import _abi, _compat, _settings
from jax_xhost._memory._shards import plain_shards
from jax_xhost._publishing._changes import _programs
from jax_xhost._tree import _host
from jax_xhost._tree._leaf import Leaf
from jax_xhost._tree._tiling import Ints, Tiling

Mask: TypeAlias = NDArray[np.uint64]  # Element i has bit i % 64 of word i // 64.


class Box(NamedTuple):
    """Part of an array."""

    shape: tuple[int, ...]  # Of the array.
    corner: tuple[int, ...]
    extents: tuple[int, ...]

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> "Box":
        return cls(shape, (0,) * len(shape), shape)


@dataclasses.dataclass(eq=False, slots=True)
class Shard:
    array: Any  # On one device.
    leaf: Leaf
    device: int  # Its id in the leaf's tiling.
    tile: int  # Its number there.
    box: Box  # In the leaf.

    @property
    def corner(self) -> tuple[int, ...]:
        return self.box.corner


def shards_of(leaf: Leaf, plain: Any) -> list[Shard]:
    """This process's."""
    pairs = zip(plain_shards(plain), _places(leaf), strict=True) if leaf.devices else ()
    return [Shard(array, leaf, *place) for array, place in pairs]


@functools.lru_cache(maxsize=4096)
def _places(leaf: Leaf) -> list[tuple[int, int, Box]]:
    places = []
    for index in leaf.devices:
        device = jax.process_index() << _abi.PROCESS_SHIFT | index
        tile = _tiles_by_device(leaf.tiling)[device]
        along = np.unravel_index(tile, leaf.tiling.grid)
        corner = tuple(int(at) * n for at, n in zip(along, leaf.shard_shape, strict=True))
        places.append((device, tile, Box(leaf.shape, corner, leaf.shard_shape)))
    return places


@functools.lru_cache(maxsize=256)
def _tiles_by_device(tiling: Tiling) -> dict[int, int]:
    return {device: tile for tile, holders in enumerate(tiling.holders) for device in holders}


@functools.lru_cache(maxsize=4096)
def value_type(leaf: Leaf) -> np.dtype[Any]:
    """An element that is narrower than a byte gets a whole one."""
    return np.dtype("V16" if leaf.bits == 128 else f"u{max(leaf.bits // 8, 1)}")


def _is_direct(leaf: Leaf) -> bool:
    return leaf.platform == "cpu" and _settings.current().staging == "auto"


def _has_programs(leaf: Leaf) -> bool:
    """A GPU's compiler cannot compute on host memory, and none can take a float6's bits."""
    return not (leaf.platform.endswith("_host") or leaf.dtype.startswith("float6_"))


def host_reads(leaf: Leaf) -> bool:
    return _is_direct(leaf) or not _has_programs(leaf)


def lies_plainly(leaf: Leaf) -> bool:
    """Whether the host can address each element where its position says."""
    return _is_direct(leaf) and leaf.borrowable and leaf.order is None


def can_write(leaf: Leaf) -> bool:
    return lies_plainly(leaf) or _has_programs(leaf)


def bytes_of(values: NDArray[Any]) -> NDArray[np.uint8]:
    """In row-major order, with zeros in the bits of a byte that a narrow element leaves free."""
    data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    narrow = (
        values.itemsize == 1 and values.dtype.kind not in "biu" and _host.is_jax_dtype(values.dtype)
    )
    bits = jax.dtypes.itemsize_bits(values.dtype) if narrow else 8
    return data & np.uint8((1 << bits) - 1) if bits < 8 else data


def _view(shard: Shard) -> NDArray[np.uint8]:
    """It waits for the shard. While the result lives, donating the shard may copy or fail."""
    if lies_plainly(shard.leaf):
        return _view_in_place(shard)
    with _compat.plain_context():  # NumPy's array is cached in the handle, and ends with it.
        return bytes_of(np.asarray(_compat.new_handle(shard.array)))


def _view_in_place(shard: Shard) -> NDArray[np.uint8]:
    data: NDArray[np.uint8] = _compat.view_on_host(shard.array).ravel().view(np.uint8)
    return data


def _by_program(shards: Sequence[Shard]) -> list[int]:
    return [i for i, shard in enumerate(shards) if not host_reads(shard.leaf)]


def sum_terms(shards: Sequence[Shard]) -> list[Any]:
    """For each shard, the sum of the digest's terms, to be passed to `as_integer`."""
    chosen = _by_program(shards)
    sums = dict(zip(chosen, _programs.sum_terms([shards[i] for i in chosen]), strict=True))
    return [
        sums[i] if i in sums else _native.sum_terms(_view(shard), shard.box)
        for i, shard in enumerate(shards)
    ]


def as_integer(result: Any) -> int:
    return result if isinstance(result, int) else int(_on_host(result))


def viewer(shard: Shard) -> Callable[[], NDArray[np.uint8]]:
    """A function that gives the shard's bytes to any thread.

    A view that copies nothing is taken now, since doing so among other threads is several times
    as slow. A copy is made only when it is needed, since all at once might not fit.
    """
    if not lies_plainly(shard.leaf):
        return functools.partial(_view, shard)
    view = _view_in_place(shard)
    return lambda: view


def compare_on_host(
    shard: Shard, data: NDArray[np.uint8], before: NDArray[np.uint8]
) -> tuple[int, Mask]:
    """From a shard's bytes, the sum of its terms and which elements differ from those before."""
    mask = np.empty(mask_words(shard.leaf), np.uint64)
    return _native.sum_terms_and_compare(data, shard.box, before, mask), mask


def mask_words(leaf: Leaf) -> int:
    return -(-math.prod(leaf.shard_shape) // 64)


def as_mask(result: Any) -> Mask:
    """Of `_programs.compare`."""
    return np.array(_on_host(result)).view(np.uint64)


def read_on_host(shard: Shard, positions: Ints) -> NDArray[Any]:
    return _view(shard).view(value_type(shard.leaf)).take(positions)


def as_values(results: list[Any], leaf: Leaf) -> NDArray[Any]:
    """Of `_programs.read`, with its padding."""
    return np.concatenate([_on_host(chunk).view(value_type(leaf)) for chunk in results])


def write_on_host(
    shards: Sequence[Shard], positions: Sequence[Ints], values: Sequence[Any]
) -> None:
    """For shards that lie plainly. Nobody else may hold their memory."""
    for shard, where, new in zip(shards, positions, values, strict=True):
        array = shard.array.block_until_ready()
        memory = (ctypes.c_char * array.nbytes).from_address(_compat.address(array))
        np.frombuffer(memory, new.dtype)[where] = new


def _on_host(result: Any) -> NDArray[Any]:
    with _compat.plain_context():
        return np.asarray(result)
