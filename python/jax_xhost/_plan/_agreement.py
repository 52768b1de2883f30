"""Checks that the two sides of a call fit each other, and words what both ends must agree on."""

import hashlib

from jax_xhost._base import _abi
from jax_xhost._plan._pages import Paging
from jax_xhost._tree._leaf import Side, name_of
from jax_xhost._tree._rows import Axes, axis_of


def check_paths(src: Side, dst: Side) -> None:
    if src.paths == dst.paths:
        return
    only = [
        f"{name} has {name_of(min(extra))} and {other} does not"
        for name, other, extra in (
            ("arrays", "dsts", set(src.paths) - set(dst.paths)),
            ("dsts", "arrays", set(dst.paths) - set(src.paths)),
        )
        if extra
    ]
    raise ValueError(
        f"{'; '.join(only)}. Leaves pair by path, so give both the same paths, or have the sender "
        f"pass convert=, a function that makes the destinations' tree from the sources'. On a "
        f"link, a receive with no destinations takes any tree, such as a list of unknown length."
    )


def check_leaf(
    src: Side, dst: Side, i: int, axis: int, owners: tuple[int, int], peer_may_index: bool
) -> Paging:
    """Shapes may differ along the axis if there is an index, or if a peer may be passing one."""
    s, d = src.leaves[i], dst.leaves[i]
    if s.dtype != d.dtype or (s.bits, s.shape[s.ndim :]) != (d.bits, d.shape[d.ndim :]):
        cure = (
            "astype"
            if s.host
            else "astype, or in the convert= of the call that sends or publishes it"
        )
        raise ValueError(
            f"{src.name(i)} has dtype {s.dtype} in arrays but {d.dtype} in dsts; nothing is cast "
            f"unasked, so cast the source with {cure}"
        )
    a, indexed = s.axis(axis), max(owners) >= 0
    if indexed and s.host:
        raise ValueError(
            f"{src.name(i)} has an index, but its source is a NumPy array, which travels whole; "
            f"pass a dict from path prefix to index, with None for that leaf"
        )
    if a is None or s.host or s.ndim != d.ndim:
        lengths, split, fits = None, False, s.shape == d.shape
    else:
        lengths, split = (s.shape[a], d.shape[a]), max(s.tiling.grid[a], d.tiling.grid[a]) > 1
        resizable = indexed or (peer_may_index and not split)
        fits = s.shape == d.shape or (resizable and _without(s.shape, a) == _without(d.shape, a))
    if not fits:
        raise ValueError(
            f"{src.name(i)} has shape {s.shape[: s.ndim]} in arrays but {d.shape[: d.ndim]} in "
            f"dsts; make them equal, as a function passed as convert= can, or pass indices for "
            f"the one axis along which they differ"
        )
    return Paging(axis, owners, lengths, split, indexed or s.shape != d.shape)


def differing_axes(src: Side, dst: Side) -> tuple[int | None, ...]:
    """For each leaf, the first axis along which its sides differ: the one for an index."""
    return tuple(
        None if s.host or d.host else _first_difference(s.shape, d.shape)
        for s, d in zip(src.leaves, dst.leaves, strict=False)
    )


def _first_difference(a: tuple[int, ...], b: tuple[int, ...]) -> int | None:
    return next((axis for axis, (m, n) in enumerate(zip(a, b, strict=False)) if m != n), None)


def _without(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return shape[:axis] + shape[axis + 1 :]


def describe(src: Side, dst: Side, axes: Axes, options: str, order: tuple[int, ...]) -> str:
    """One line of options and one for each leaf. The core compares it with the peer's."""
    lines, resized = [], []
    for i, (path, s, d) in enumerate(zip(src.paths, src.leaves, dst.leaves, strict=True)):
        sides = f"{s.text} -> {d.text}" + (
            "" if isinstance(axes, int) else f", axis={axis_of(axes, i)}"
        )
        lines.append(f"{path!r}: {sides}" if path else sides)
        if s.shape != d.shape:
            resized.append(lines[-1])
    if order:
        digest = hashlib.blake2b(repr(order).encode(), digest_size=8).hexdigest()
        lines.append(f"convert, which makes the leaves in the order {digest}")
    # A disagreement on counts shows the first leaf's line.
    head = f"axis={axes if isinstance(axes, int) else 'by leaf'}{options}"
    text = "\n".join([head, *resized[:1], *lines])
    if len(text.encode()) > _abi.MAX_DESCRIPTION_BYTES:
        raise ValueError(
            f"the paths and shapes of this call take more than {_abi.MAX_DESCRIPTION_BYTES} bytes "
            f"to describe; split it into several calls"
        )
    return text
