"""Checks that the two sides of a call fit each other, and words what both ends must agree on."""

from jax_xhost._base import _abi
from jax_xhost._tree._leaf import Side, name_of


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
    raise ValueError(f"{'; '.join(only)}. Leaves pair by path, so give both the same paths.")


def check_leaves(src: Side, dst: Side, axis: int, indexed: bool, peer_may_index: bool) -> bool:
    """Returns whether the call moves pages. Shapes may then differ along the axis."""
    differing = None
    for i, (s, d) in enumerate(zip(src.leaves, dst.leaves, strict=True)):
        if s.dtype != d.dtype or (s.bits, s.shape[s.ndim :]) != (d.bits, d.shape[d.ndim :]):
            raise ValueError(
                f"{src.name(i)} has dtype {s.dtype} in arrays but {d.dtype} in dsts; nothing is "
                f"converted, so cast the source with astype first"
            )
        if s.shape == d.shape:
            continue
        differing = i if differing is None else differing
        a = s.axis(axis)
        if a is None or s.ndim != d.ndim or _without(s.shape, a) != _without(d.shape, a):
            raise _shape_error(src, dst, i)
    if src.platform != dst.platform:
        raise ValueError(
            f"{src.name(0)} is on {src.platform} in arrays but on {dst.platform} in dsts; both "
            f"must be on CPUs or both on GPUs, so move one with jax.device_put first"
        )

    if differing is not None and not indexed:
        # Only an index that another process passes could make this right.
        held = src if src.held else dst
        axes = [leaf.axis(axis) for leaf in held.leaves]
        lengths = {a if a is None else x.shape[a] for x, a in zip(held.leaves, axes, strict=True)}
        if (
            not peer_may_index
            or (src.held and dst.held)
            or len(lengths) > 1
            or axis_is_split(src, dst, axis)
        ):
            raise _shape_error(src, dst, differing)
    for i, leaf in enumerate(src.leaves if indexed else ()):
        if leaf.axis(axis) is None:
            raise ValueError(
                f"axis {axis} is out of range for {src.name(i)}, which has {leaf.ndim} dimensions; "
                f"an index applies to every leaf, so send that one in a call of its own"
            )
    return indexed or differing is not None


def axis_is_split(src: Side, dst: Side, axis: int) -> bool:
    return any(
        (a := leaf.axis(axis)) is not None and leaf.tiling.grid[a] > 1
        for leaf in {*src.leaves, *dst.leaves}
    )


def differing_axis(src: Side, dst: Side) -> int | None:
    """The first axis along which two leaves differ: the one that indices would be for."""
    for s, d in zip(src.leaves, dst.leaves, strict=False):
        for axis, (m, n) in enumerate(zip(s.shape, d.shape, strict=False)):
            if m != n:
                return axis
    return None


def _without(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return shape[:axis] + shape[axis + 1 :]


def _shape_error(src: Side, dst: Side, i: int) -> ValueError:
    s, d = src.leaves[i], dst.leaves[i]
    return ValueError(
        f"{src.name(i)} has shape {s.shape[: s.ndim]} in arrays but {d.shape[: d.ndim]} in dsts; "
        f"make them equal, or pass indices for the one axis along which they differ"
    )


def describe(src: Side, dst: Side, options: str) -> str:
    """One line of options and one for each leaf. The core compares it with the peer's."""
    lines = [options]
    for path, s, d in zip(src.paths, src.leaves, dst.leaves, strict=True):
        sides = f"{s.type_text} {s.tiling.text} -> {d.type_text} {d.tiling.text}"
        lines.append(f"{path!r}: {sides}" if path else sides)
    text = "\n".join(lines)
    if len(text.encode()) > _abi.MAX_DESCRIPTION_BYTES:
        raise ValueError(
            f"the paths and shapes of this call take more than {_abi.MAX_DESCRIPTION_BYTES} bytes "
            f"to describe; split it into several calls"
        )
    return text
