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
from jax_xhost._tree._leaf import ANY_LEAF, CALLABLE, HOST_LEAF, Leaf, Side
from jax_xhost._tree._rows import NO_ROWS, Axes, Rows, axis_of, check_rows
from jax_xhost._tree._tiling import Tiling
from jax_xhost._tree._trees import Tree


class Description(NamedTuple):
    side: Side  # With the link's device ids.
    rows: Rows = NO_ROWS
    axes: Axes = 0
    accumulate: bool = False
    order: tuple[int, ...] = ()  # In which the leaves travel, if not in that of their paths.
    manifest: bytes = b""  # Of the host leaves. One process appends it to what all of them say.
    nccl: bool = False  # Whether NCCL can carry it.
    containers: bytes = b""  # For a receiver with no template. That same process appends them.

    def of_call(self, rows: Rows, manifest: bytes) -> "Description":
        """With one call's indices and host leaves."""
        side, _, axes, accumulate, order, _, nccl, containers = self
        return Description(side, rows, axes, accumulate, order, manifest, nccl, containers)

    def side_as_indexed(self) -> Side:
        """With the shapes that the index leaves. Only those and the dtypes are of any use."""
        if not self.rows.owners:
            return self.side
        leaves = list(self.side.leaves)
        for i, leaf in enumerate(leaves):
            if (rows := self.rows.of(i)) is not None:
                shape = list(leaf.shape)
                shape[axis_of(self.axes, i) % leaf.ndim] = len(rows)
                leaves[i] = dataclasses.replace(leaf, shape=tuple(shape))
        return Side(self.side.paths, tuple(leaves))


_WITHOUT_MEMORY = {leaf.text: leaf for leaf in (HOST_LEAF, CALLABLE, ANY_LEAF)}


@functools.lru_cache(maxsize=256)
def on_link(tree: Tree, ranks: range, sends: bool) -> Side:
    """The tree's side, with its job's processes numbered as the link does: by `ranks`.

    Each process has an uncommitted array on a device of its own, and JAX takes them for one value.
    So every process receives it, and the first one sends it, as with a host leaf.
    """
    step = ranks.start << _abi.PROCESS_SHIFT

    @functools.cache
    def shifted(tiling: Tiling) -> Tiling:
        return Tiling(tiling.grid, tuple(tuple(d + step for d in ids) for ids in tiling.holders))

    @functools.cache
    def moved(leaf: Leaf, committed: bool) -> Leaf:
        if not leaf.platform:
            return leaf
        if committed or len(leaf.devices) != 1 or len(ranks) == 1:
            return dataclasses.replace(leaf, tiling=shifted(leaf.tiling))
        holders = ranks[:1] if sends else ranks
        devices = tuple(rank << _abi.PROCESS_SHIFT | leaf.devices[0] for rank in holders)
        return dataclasses.replace(leaf, tiling=Tiling(leaf.tiling.grid, (devices,)))

    uncommitted = {*tree.uncommitted, *(i for i, x in tree.types.items() if not x.committed)}
    leaves = (moved(leaf, i not in uncommitted) for i, leaf in enumerate(tree.side.leaves))
    return Side(tree.side.paths, tuple(leaves))


@functools.lru_cache(maxsize=256)
def _encode_side(side: Side) -> bytes:
    """Equal for equal sides, whichever of their parts happen to be one object in this process."""
    tilings: dict[Any, int] = {}
    rows: dict[Any, int] = {}
    numbers = {}
    for x in dict.fromkeys(side.leaves):
        if x.host:
            numbers[x] = rows.setdefault(x.text, len(rows))
            continue
        tiling = tilings.setdefault((x.tiling.grid, x.tiling.holders), len(tilings))
        numbers[x] = rows.setdefault((x.shape, x.ndim, x.dtype, x.bits, tiling), len(rows))
    return json.dumps([[*tilings], [*rows], side.paths, [numbers[x] for x in side.leaves]]).encode()


def encode(description: Description, speaks: bool) -> bytes:
    """Only the process that `speaks` for its job adds the manifest and the containers."""
    side, (owners, values), axes, accumulate, order, manifest, nccl, containers = description
    options = json.dumps([owners, [v.tolist() for v in values], axes, accumulate, order, nccl])
    text = b"\n".join([options.encode(), _encode_side(side), b""])
    if speaks:
        fits = len(text) + len(containers) + len(manifest) < _abi.MAX_DESCRIPTION_BYTES
        text = b"".join([text, containers if fits else b"", b"\n", manifest])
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
    for row in leaf_rows:
        if type(row) is str:
            leaves.append(_WITHOUT_MEMORY[row])
            continue
        shape, ndim, dtype, bits, number = row
        shape = _integers(shape, 0, 1 << 48, "shape")
        _integers([ndim], 0, len(shape) + 1, "rank")
        _integers([bits], 1, 129, "dtype")
        tiling = tilings[_integers([number], 0, len(tilings), "sharding")[0]]
        _require(not any(n % parts for n, parts in zip(shape, tiling.grid, strict=True)), "shape")
        _require(type(dtype) is str, "dtype")
        leaves.append(Leaf(shape, ndim, printable(dtype, 100), bits, tiling, "peer"))
    _require(type(paths) is list and all(type(path) is str for path in paths), "paths")
    _require(len(paths) == len(numbers) <= _abi.MAX_LEAVES and paths == sorted(set(paths)), "paths")
    return Side(tuple(paths), tuple(leaves[n] for n in _integers(numbers, 0, len(leaves), "leaf")))


def _decode_options(text: bytes, count: int) -> tuple[Rows, Axes, bool, tuple[int, ...], bool]:
    """For a side of `count` leaves."""
    owners, values, axes, accumulate, order, nccl = json.loads(text)
    _require(type(values) is list and type(accumulate) is type(nccl) is bool, "options")
    rows = Rows(
        _integers(owners, -1, len(values), "index"),
        tuple(np.array(_integers(each, 0, 1 << 48, "index"), np.int64) for each in values),
    )
    if type(axes) is not int:
        axes = _integers(axes, -1 << 31, 1 << 31, "axis")
        _require(len(axes) == count, "axis")
    order = _integers(order, 0, count, "order")
    _require(len(owners) in (0, count) and len(order) == len(set(order)) in (0, count), "options")
    return rows, axes, accumulate, order, nccl


_decode_short_options = functools.lru_cache(maxsize=64)(_decode_options)


def decode(text: bytes, ranks: range) -> Description:
    """Of a job whose processes have these ranks in the link."""
    try:
        options, leaves, containers, manifest = text.split(b"\n", 3)
        decode_options = _decode_short_options if len(options) < 64 else _decode_options
        side = _decode_side(leaves, ranks)
        rows, axes, accumulate, order, nccl = decode_options(options, len(side.leaves))
        description = Description(side, rows, axes, accumulate, order, manifest, nccl, containers)
        check_rows(side, description.rows, description.axes)
        return description
    except (TypeError, KeyError, RecursionError) as error:
        raise ValueError("malformed description") from error
