"""Indices and axes as users give them: for a whole tree, or for each part of it."""

import functools
import operator
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias, cast

import jax
import numpy as np

from jax_xhost._base._errors import printable
from jax_xhost._base._settings import parse_integer
from jax_xhost._tree._leaf import Side, subset
from jax_xhost._tree._tiling import Ints
from jax_xhost._tree._trees import ROWS, Tree

_Flat: TypeAlias = int | list[int] | tuple[int, ...] | range | slice | np.ndarray[Any, Any]
Index: TypeAlias = _Flat | Mapping[str, _Flat | None]
Axis: TypeAlias = int | Mapping[str, int | None]
Axes: TypeAlias = int | tuple[int, ...]  # One for all leaves, or one for each.

_FEW = 64
_WHOLE_CURE = "pass a dict from path prefix to index, with None for that leaf"


class Rows(NamedTuple):
    """One side's index."""

    owners: tuple[int, ...] = ()  # Which of `values` each leaf has, or -1. Empty if none has any.
    values: tuple[Ints, ...] = ()

    def of(self, leaf: int) -> Ints | None:
        return self.values[self.owners[leaf]] if self.owners and self.owners[leaf] >= 0 else None


NO_ROWS = Rows()


def axis_of(axes: Axes, leaf: int) -> int:
    return axes if isinstance(axes, int) else axes[leaf]


@functools.lru_cache(maxsize=256)
def _cover(tree: Tree, keys: tuple[Any, ...], name: str) -> tuple[int | None, ...]:
    """For each leaf, the number of the longest key that is a prefix of its path."""
    if wrong := [key for key in keys if not isinstance(key, str | int)]:
        raise TypeError(f"the keys of {name} are paths such as 'layers/0', and {wrong[0]!r} is not")
    numbers = {str(key): number for number, key in enumerate(keys)}
    unused, found = set(numbers), []
    for i, path in enumerate(tree.side.paths):
        parts = path.split("/")
        prefixes = ("/".join(parts[:length]) for length in range(len(parts), -1, -1))
        covering = [prefix for prefix in prefixes if prefix in numbers]
        unused.difference_update(covering)
        found.append(numbers[covering[0]] if covering else None)
        if not covering and not tree.side.leaves[i].host:
            raise ValueError(
                f"no key of {name} covers {tree.side.name(i)}; add a prefix of its path, with None "
                f"if the whole leaf is meant"
            )
    if unused:
        raise ValueError(
            f"the key '{printable(min(unused), 300)}' of {name} covers no leaf; a key is whole "
            f"components from the start of a path, such as {tree.side.paths[:1]}"
        )
    return tuple(found)


def keys_for(given: Mapping[Any, Any], tree: Tree, name: str, members: Iterable[int]) -> list[Any]:
    """Those of a dict by path prefix that these leaves go by."""
    keys = tuple(given)
    cover = _cover(tree, keys, name)
    return list({keys[key]: None for i in members if (key := cover[i]) is not None})


def parse_axes(axis: Any, tree: Tree) -> Axes:
    if not isinstance(axis, Mapping):
        return _parse_axis(axis)
    values = [0 if value is None else _parse_axis(value) for value in axis.values()]
    axes = tuple(values[key] if key is not None else 0 for key in _cover(tree, tuple(axis), "axis"))
    return axes[0] if len(set(axes)) == 1 else axes


def _parse_axis(axis: Any) -> int:
    return parse_integer(axis, "axis must be an integer, or a dict of them by path prefix")


@functools.lru_cache(maxsize=256)
def _share_out(
    tree: Tree, keys: tuple[Any, ...], given: tuple[bool, ...], axes: Axes, name: str
) -> tuple[tuple[int, ...], list[tuple[int, int, Side]]]:
    """The owners; and for each value its key, its axis and its leaves."""
    groups: dict[tuple[int, int], list[int]] = {}
    for i, key in enumerate(_cover(tree, keys, name)):
        if key is not None and given[key] and tree.kinds[i] is ROWS:
            raise ValueError(
                f"{name} covers {tree.side.name(i)}, but a NumPy array travels whole; {_WHOLE_CURE}"
            )
        if key is not None and given[key] and not tree.side.leaves[i].host:
            groups.setdefault((key, axis_of(axes, i)), []).append(i)
    owners = [-1] * len(tree.kinds)
    for number, members in enumerate(groups.values()):
        for i in members:
            owners[i] = number
    parts = [(*group, subset(tree.side, tuple(members))) for group, members in groups.items()]
    return tuple(owners) if parts else (), parts


def parse_rows(index: Any, name: str, tree: Tree, axes: Axes, repeats: bool) -> Rows:
    """A checked copy of the index."""
    if index is None or not tree.kinds:
        return NO_ROWS
    if isinstance(index, Mapping):
        given = list(index.values())
        owners, parts = _share_out(
            tree, tuple(index), tuple(v is not None for v in given), axes, name
        )
    else:
        given, (owners, parts) = [index], _share_out(tree, ("",), (True,), axes, name)
    return Rows(owners, tuple([_parse(given[k], name, side, a, repeats) for k, a, side in parts]))


def check_rows(side: Side, rows: Rows, axes: Axes) -> None:
    """Of a peer, which has checked them too unless it breaks the protocol."""
    ends = [int(values.max(initial=-1)) for values in rows.values]
    for i, (leaf, owner) in enumerate(zip(side.leaves, rows.owners, strict=False)):
        axis = leaf.axis(axis_of(axes, i))
        if owner >= 0 and (leaf.host or axis is None or ends[owner] >= leaf.shape[axis]):
            raise ValueError("malformed index")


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
            f"{b}; pass a list of indices, or a dict with an index for each part"
        )
    return next(iter(lengths), None) or 0


def check_integers(index: Any, values: np.ndarray[Any, Any], name: str) -> None:
    """`values` is the index as an array."""
    if values.ndim != 1 or (values.size and values.dtype.kind not in "iu"):
        raise TypeError(
            f"{name} must be an integer, a flat list or NumPy array of them, or a slice, not "
            f"{type(index).__name__} of {values.dtype} with shape {values.shape}"
        )


def _few(index: Any) -> list[int]:
    """A short index as a list, which is checked several times faster than NumPy would."""
    if type(index) is np.ndarray and index.size <= _FEW and index.dtype.kind in "iu":
        index = index.tolist()
    if type(index) is list and len(index) <= _FEW and set(map(type, index)) == {int}:
        return index
    return [index] if type(index) is int else []


def _parse(index: Any, name: str, side: Side, axis: int, repeats: bool) -> Ints:
    lengths = _lengths(side, axis)
    if None in lengths:
        raise ValueError(
            f"axis {axis} is out of range for {side.name(lengths[None])}, which {name} covers; "
            f"{_WHOLE_CURE}"
        )
    bound = min(cast(Iterable[int], lengths), default=None)
    if (
        (few := _few(index))
        and 0 <= min(few) <= max(few) < (bound or 0)
        and (repeats or len(set(few)) == len(few))
    ):
        return np.array(few, np.int64)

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
    values = np.atleast_1d(index)
    if values.dtype == object and values.ndim == 1 and all(type(v) is int for v in values):
        check(max(values, key=abs))
    check_integers(index, values, name)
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
