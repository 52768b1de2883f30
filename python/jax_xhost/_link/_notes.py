"""What the processes of two linked jobs tell each other before each transfer, as JSON.

A side's description is sent once and then named by its slot. All that is read here comes from a
peer, so it is checked before use; a ValueError means that the peer broke the protocol.
"""

import dataclasses
import functools
import json
import math
from collections.abc import Callable
from typing import Any

from jax_xhost._base import _abi
from jax_xhost._base._errors import printable
from jax_xhost._tree._leaf import Leaf, Side
from jax_xhost._tree._tiling import Tiling

CALL, REFUSED, FAILED = "call", "refused", "failed"
_SLOTS = 64
_SHORT_BYTES = 256


@dataclasses.dataclass(frozen=True)
class Note:
    kind: str
    sends: bool
    tag: str
    side: Side | None = None  # With the link's device ids.
    index: list[int] | None = None
    axis: int = 0
    accumulate: bool = False
    reason: str = ""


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


@functools.lru_cache(maxsize=_SLOTS)
def _encode_side(side: Side) -> str:
    leaves = {leaf: i for i, leaf in enumerate(dict.fromkeys(side.leaves))}
    tilings = {t: i for i, t in enumerate(dict.fromkeys(leaf.tiling for leaf in leaves))}
    return json.dumps(
        [
            [[tiling.grid, tiling.holders] for tiling in tilings],
            [[x.shape, x.ndim, x.dtype, x.bits, tilings[x.tiling], x.platform] for x in leaves],
            side.paths,
            [leaves[leaf] for leaf in side.leaves],
        ]
    )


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


@functools.lru_cache(maxsize=_SLOTS)
def _decode_side(text: str, ranks: range) -> Side:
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


def check_size(side: Side, index_length: int) -> None:
    # Quoting can double the description, and an index takes up to 17 characters.
    if 2 * len(_encode_side(side)) + 17 * index_length > _abi.MAX_DESCRIPTION_BYTES - (1 << 16):
        raise ValueError(
            f"this call's leaves and index would take more than {_abi.MAX_DESCRIPTION_BYTES} bytes "
            f"to describe; split it into several calls"
        )


_dumps_again: Callable[[Any], str] = functools.lru_cache(maxsize=_SLOTS)(json.dumps)


class Writer:
    """Of one process's notes, which all go to the same peers."""

    def __init__(self) -> None:
        self._slots: dict[Side, int] = {}  # Oldest first.

    def encode(self, note: Note) -> str:
        """The text must then be sent."""
        side, slot, text = note.side, None, None
        if side is not None and (slot := self._slots.get(side)) is None:
            text = _encode_side(side)
            full = len(self._slots) == _SLOTS
            slot = next(iter(self._slots.values())) if full else len(self._slots)
            self._slots = {s: n for s, n in self._slots.items() if n != slot} | {side: slot}
        fields = (note.kind, note.sends, note.tag, slot, text, note.index, note.axis)
        dumps = _dumps_again if text is None and note.index is None else json.dumps
        return dumps((*fields, note.accumulate, note.reason))


class Reader:
    """Of one peer's notes."""

    def __init__(self, ranks: range) -> None:
        self._ranks = ranks
        self._slots: dict[int, Side] = {}
        self._seen: dict[bytes, Note] = {}  # In a steady state, the same few come again and again.

    def decode(self, encoded: bytes) -> Note:
        if note := self._seen.get(encoded):
            return note
        try:
            kind, sends, tag, slot, text, index, axis, accumulate, reason = json.loads(encoded)
            _require(kind in (CALL, REFUSED, FAILED) and type(axis) is int, "note")
            _require(type(sends) is type(accumulate) is bool, "note")
            _require(type(tag) is type(reason) is str, "note")
            _require(len(tag.encode()) <= _abi.MAX_TAG_BYTES, "tag")
            if index is not None:
                _integers(index, 0, 1 << 48, "index")
            if text is not None:
                _integers([slot], 0, _SLOTS, "slot")
                self._slots[slot] = _decode_side(text, self._ranks)
            side = self._slots[slot] if kind == CALL else None
        except (TypeError, KeyError, RecursionError) as error:
            raise ValueError("malformed note") from error
        note = Note(kind, sends, tag, side, index, axis, accumulate, printable(reason))
        if text is not None or len(self._seen) == _SLOTS:
            self._seen.clear()
        elif len(encoded) <= _SHORT_BYTES:
            self._seen[encoded] = note
        return note
