"""One side of a call as the JSON that the other job plans with.

All that is read here comes from a peer, so it is checked before use. A ValueError means that the
peer broke the protocol.
"""

import dataclasses
import functools
import json
import math
from typing import Any, NamedTuple

import numpy as np

from jax_xhost._base import _abi
from jax_xhost._base._errors import printable
from jax_xhost._tree._leaf import Leaf, Side
from jax_xhost._tree._tiling import Ints, Tiling


class Description(NamedTuple):
    side: Side  # With the link's device ids.
    rows: Ints | None  # Its index.
    axis: int
    accumulate: bool


@functools.lru_cache(maxsize=256)
def shifted(side: Side, first_rank: int) -> Side:
    """The side as a link numbers its processes."""
    step = first_rank << _abi.PROCESS_SHIFT
    tilings = {
        tiling: Tiling(tiling.grid, tuple(tuple(d + step for d in ids) for ids in tiling.holders))
        for tiling in {leaf.tiling for leaf in side.leaves}
    }
    moved = {x: dataclasses.replace(x, tiling=tilings[x.tiling]) for x in set(side.leaves)}
    return Side(side.paths, tuple(moved[leaf] for leaf in side.leaves))


@functools.lru_cache(maxsize=256)
def _encode_side(side: Side) -> bytes:
    """Equal for equal sides, whichever of their parts happen to be one object in this process."""
    tilings: dict[Any, int] = {}
    rows: dict[Any, int] = {}
    numbers = {}
    for x in dict.fromkeys(side.leaves):
        tiling = tilings.setdefault((x.tiling.grid, x.tiling.holders), len(tilings))
        numbers[x] = rows.setdefault(
            (x.shape, x.ndim, x.dtype, x.bits, tiling, x.platform), len(rows)
        )
    return json.dumps([[*tilings], [*rows], side.paths, [numbers[x] for x in side.leaves]]).encode()


def encode(description: Description) -> bytes:
    side, index, axis, accumulate = description
    pages = "null" if index is None else index.tolist()
    text = f"[{pages}, {axis}, {accumulate:d}]\n".encode() + _encode_side(side)
    if len(text) > _abi.MAX_DESCRIPTION_BYTES:
        raise ValueError(
            f"this call's leaves and index take more than {_abi.MAX_DESCRIPTION_BYTES} bytes to "
            f"describe; split it into several calls"
        )
    return text


def _require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(f"malformed {what}")


def _integers(values: Any, low: int, high: int, what: str) -> tuple[int, ...]:
    _require(type(values) is list and all(type(v) is int and low <= v < high for v in values), what)
    return tuple(values)


def _decode_tiling(grid: Any, holders: Any, ranks: range) -> Tiling:
    bounds = (ranks.start << _abi.PROCESS_SHIFT, ranks.stop << _abi.PROCESS_SHIFT)
    tiling = Tiling(
        _integers(grid, 1, 1 << 24, "grid"),
        tuple(tuple(sorted(_integers(ids, *bounds, "device"))) for ids in holders),
    )
    devices = [device for ids in tiling.holders for device in ids]
    _require(len(grid) <= _abi.MAX_RANK and math.prod(grid) == len(holders), "grid")
    _require(all(tiling.holders) and len(set(devices)) == len(devices), "device list")
    _require(all(device & _abi.INDEX_MASK < 1 << 16 for device in devices), "device")
    return tiling


@functools.lru_cache(maxsize=256)
def _decode_side(text: bytes, ranks: range) -> Side:
    tiling_rows, leaf_rows, paths, numbers = json.loads(text)
    tilings = [_decode_tiling(grid, holders, ranks) for grid, holders in tiling_rows]
    leaves = []
    for shape, ndim, dtype, bits, number, platform in leaf_rows:
        shape = _integers(shape, 0, 1 << 48, "shape")
        _integers([ndim], 0, len(shape) + 1, "rank")
        _integers([bits], 1, 129, "dtype")
        tiling = tilings[_integers([number], 0, len(tilings), "sharding")[0]]
        _require(not any(n % parts for n, parts in zip(shape, tiling.grid, strict=True)), "shape")
        _require(type(dtype) is str and platform in ("cpu", "cuda"), "dtype or platform")
        leaves.append(Leaf(shape, ndim, printable(dtype, 100), bits, tiling, platform))
    _require(type(paths) is list and all(type(path) is str for path in paths), "paths")
    _require(len(paths) == len(numbers) <= _abi.MAX_LEAVES and paths == sorted(set(paths)), "paths")
    return Side(tuple(paths), tuple(leaves[n] for n in _integers(numbers, 0, len(leaves), "leaf")))


def _decode_options(text: bytes) -> tuple[Ints | None, int, bool]:
    index, axis, accumulate = json.loads(text)
    _require(type(axis) is type(accumulate) is int, "options")
    pages = None if index is None else np.array(_integers(index, 0, 1 << 48, "index"), np.int64)
    return pages, axis, bool(accumulate)


_decode_short_options = functools.lru_cache(maxsize=64)(_decode_options)


def decode(text: bytes, ranks: range) -> Description:
    """Of a job whose processes have these ranks in the link."""
    options, _, side = text.partition(b"\n")
    decode_options = _decode_short_options if len(options) < 64 else _decode_options
    try:
        return Description(_decode_side(side, ranks), *decode_options(options))
    except (TypeError, KeyError, RecursionError) as error:
        raise ValueError("malformed description") from error
