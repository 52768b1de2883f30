"""`src_index` and `dst_index`: checking them, and sharing the pages out among pieces."""

import functools
import hashlib
import operator
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from jax_xhost._plan._pieces import Selector
from jax_xhost._tree._leaf import Side
from jax_xhost._tree._tiling import Ints

Index: TypeAlias = list[int] | tuple[int, ...] | range | slice | np.ndarray[Any, Any]
# A count, and the places in a source and a destination shard. None means the first `count`.
Selection: TypeAlias = tuple[int, Ints | None, Ints | None]

_UNKNOWN, _WHOLE = 0, 1
_NO_COMMON_LENGTH = 1 << 63


class Pages(NamedTuple):
    selections: list[Selection]
    claims: tuple[int, int, int]  # JaxXhost_Pages: what the peers' indices must agree with.


def parse_axis(axis: Any) -> int:
    if isinstance(axis, bool) or not hasattr(axis, "__index__"):
        raise TypeError(f"axis must be an integer, not {axis!r}")
    return operator.index(axis)


@functools.lru_cache(maxsize=512)
def _lengths(side: Side, axis: int) -> dict[int | None, int]:
    """Each length along the axis, with the first leaf that has it. None for no such axis."""
    lengths: dict[int | None, int] = {}
    for i, leaf in enumerate(side.leaves):
        a = leaf.axis(axis)
        lengths.setdefault(None if a is None else leaf.shape[a], i)
    return lengths


def _common_length(side: Side, axis: int, why: str) -> int:
    lengths = _lengths(side, axis)
    if len(lengths) > 1:
        (a, i), (b, j), *_ = lengths.items()
        raise ValueError(
            f"{why}, but along axis {axis} {side.name(i)} has {a} entries and {side.name(j)} has "
            f"{b}; pass a list of indices, or send them in separate calls"
        )
    return next(iter(lengths), None) or 0


def parse_index(index: Any, name: str, side: Side, axis: int, repeats: bool) -> Ints:
    """A checked copy of the index."""
    lengths = _lengths(side, axis)
    if None in lengths:
        raise ValueError(
            f"axis {axis} is out of range for {side.name(lengths[None])}; {name} applies to every "
            f"leaf, so send that one in a call of its own"
        )
    bound = min((length for length in lengths if length is not None), default=None)

    def check(value: int, is_end: bool = False) -> None:
        if value < 0:
            raise ValueError(
                f"{name} holds {value}, but nothing is wrapped; use indices from 0 and below "
                f"{bound}"
            )
        if bound is not None and value >= bound + is_end:
            raise ValueError(
                f"{name} holds {value}, which is out of range: {side.name(lengths[bound])} has "
                f"{bound} entries along axis {axis}, and nothing is clamped"
            )

    if isinstance(index, slice):
        for end in (index.start, index.stop):
            if end is not None:
                check(operator.index(end), is_end=True)
        backward = index.step is not None and operator.index(index.step) < 0
        if backward and index.start is not None:
            check(operator.index(index.start))
        open_ended = (index.start if backward else index.stop) is None
        length = _common_length(side, axis, f"{name} runs to the end") if open_ended else bound
        return np.arange(*index.indices(length or 0), dtype=np.int64)
    if isinstance(index, jax.Array):
        raise TypeError(f"{name} must be on the host; pass np.asarray({name})")
    if isinstance(index, range) and index:
        check(index[0])
        check(index[-1])
    values = np.asarray(index)
    if values.dtype == object and values.ndim == 1 and all(type(v) is int for v in values):
        check(max(values, key=abs))
    if values.ndim != 1 or (values.size and values.dtype.kind not in "iu"):
        raise TypeError(
            f"{name} must be a flat list or NumPy array of integers, or a slice, not "
            f"{type(index).__name__} of {values.dtype} with shape {values.shape}"
        )
    if values.size:
        check(int(values.min()))
        check(int(values.max()))
    if not repeats:
        ordered = np.sort(values)
        if (twice := ordered[1:][ordered[1:] == ordered[:-1]]).size:
            raise ValueError(
                f"{name} holds {twice[0]} more than once, so the result would depend on timing; "
                f"remove the repeat, or pass accumulate=True"
            )
    return values.astype(np.int64)


class Axis(NamedTuple):
    """The axis of one call."""

    src: Side
    dst: Side
    number: int
    split: bool  # Whether any leaf is sharded along it.
    both_known: bool

    def _knows(self, side: Side) -> bool:
        """Whether passing no index for this side means the whole axis."""
        return self.split or self.both_known or bool(side.held)

    def whole(self) -> Pages:
        """For a call whose sides have equal shapes and that has no index here."""
        lengths = list(_lengths(self.src, self.number))
        count = _NO_COMMON_LENGTH if len(lengths) != 1 or lengths[0] is None else lengths[0] + 1
        src, dst = (_WHOLE if self._knows(side) else _UNKNOWN for side in (self.src, self.dst))
        return Pages([], (count, src, dst))

    def _resolve(
        self, index: Any, name: str, side: Side, repeats: bool
    ) -> tuple[Ints | None, int | None, int]:
        """The index, how many pages it names if that is known here, and its digest."""
        if index is not None:
            values = parse_index(index, name, side, self.number, repeats)
        elif not self._knows(side):
            return None, None, _UNKNOWN
        else:
            length = _common_length(side, self.number, f"passing no {name} means the whole axis")
            if not self.split:
                return None, length, _WHOLE
            values = np.arange(length, dtype=np.int64)
        count = len(values)
        spans_axis = not self.split and list(_lengths(side, self.number)) == [count]
        if spans_axis and (values == np.arange(count)).all():
            return values, count, _WHOLE
        digest = hashlib.blake2b(values.tobytes(), digest_size=8).digest()
        return values, count, int.from_bytes(digest) | 2

    def select(
        self, src_index: Any, dst_index: Any, accumulate: bool, selectors: list[Selector]
    ) -> Pages:
        src, src_count, src_digest = self._resolve(src_index, "src_index", self.src, True)
        dst, dst_count, dst_digest = self._resolve(dst_index, "dst_index", self.dst, accumulate)
        if src_count is not None and dst_count is not None and src_count != dst_count:
            cure = "; as that axis is sharded, every process passes both" if self.split else ""
            raise ValueError(
                f"src_index names {src_count} entries along axis {self.number} but dst_index names "
                f"{dst_count} (passing none means the whole axis); make the counts equal{cure}"
            )
        count = (dst_count if src_count is None else src_count) or 0

        @functools.cache
        def chosen(selector: Selector) -> Selection:
            if selector is None or src is None or dst is None:
                return count, src, dst
            src_length, src_shard, dst_length, dst_shard = selector
            ours = (src // src_length == src_shard) & (dst // dst_length == dst_shard)
            return int(ours.sum()), src[ours] % src_length, dst[ours] % dst_length

        return Pages(
            [chosen(selector) for selector in selectors], (count + 1, src_digest, dst_digest)
        )
