"""Reads a call's arguments: the first step of every call, in a job or on a link.

This is the part that must look at values: the leaves, the indices, and what `convert` makes of
them. It changes and consumes nothing. All that follows from the signature alone is left to the
prepared call.
"""

import math
from typing import Any

from jax_xhost._base import _settings
from jax_xhost._memory import _aliasing, _backends, _fence
from jax_xhost._plan import _agreement
from jax_xhost._runtime._call import (
    DEFAULT_BUDGET,
    Batch,
    Call,
    Options,
    Signature,
    Stream,
    parse_accumulate,
    parse_budget,
)
from jax_xhost._runtime._convert import converted
from jax_xhost._runtime._prepared import Scope
from jax_xhost._tree import _host, _places, _trees
from jax_xhost._tree._flatten import flatten
from jax_xhost._tree._rows import NO_ROWS, parse_axes, parse_rows
from jax_xhost._tree._trees import Tree


def read_call(scope: Scope, arrays: Any, dsts: Any, options: Options) -> Call:
    """Inside a job it reads both sides. On a link, it reads the one that the scope has."""
    axis, accumulate, budget = options.axis, options.accumulate, options.budget
    if budget is not DEFAULT_BUDGET:
        budget = parse_budget(budget)
    if accumulate is not False:
        accumulate = parse_accumulate(accumulate)
    src, sources = flatten(arrays, "arrays") if scope.sends else (None, [])
    dst, leaves = flatten(dsts, "dsts") if scope.receives else (None, [])
    src_rows = dst_rows = NO_ROWS
    order: tuple[int, ...] = ()
    stream, manifest = None, b""

    if src and options.convert is not None:
        if dst:
            _check_placed(src, "arrays")
            _aliasing.check_apart(dst, leaves, src, sources)
        src, sources, stream, order = converted(options.convert, budget, src, sources)
    first = src or dst
    assert first is not None
    axes = axis if type(axis) is int else parse_axes(axis, first)
    if src and options.src_index is not None:
        src_rows = parse_rows(options.src_index, "src_index" if dst else "index", src, axes, True)

    allocates_all = False
    if dst and dst.places:
        if not src:
            raise _needs_shapes(dst)
        allocates_all = len(dst.places) == len(leaves)
        dst, leaves = _places.allocate_there(src, sources, src_rows, axes, dst, leaves)
    if src and src.side.host:
        if dst:
            _check_placed(src, _trees.CONVERTED if stream else "arrays")
        speaker = min(src.side.processes) if dst else 0
        src, sources, manifest = _host.load(src, sources, speaker)
    if src and dst and dst.side.host:
        _check_placed(dst, "dsts")
    if src and dst and allocates_all and not stream and not dst.side.held:
        stream = _unless_ready(src, sources)

    if dst and options.dst_index is not None:
        if src:  # The axes were matched to the sources' paths.
            _agreement.check_paths(src.side, dst.side)
        name = "dst_index" if src else "index"
        dst_rows = parse_rows(options.dst_index, name, dst, axes, accumulate)

    settings = _settings.current()
    signature = Signature(
        scope,
        src,
        dst,
        src_rows.owners,
        dst_rows.owners,
        axes,
        accumulate,
        order,
        stream is not None,
        budget,
        settings.staging,
        settings.encrypt,
    )
    return Call(signature, sources, leaves, dsts, src_rows, dst_rows, manifest, stream)


def _needs_shapes(dst: Tree) -> TypeError:
    return TypeError(
        f"{dst.side.name(min(dst.places))} of dsts is a sharding or a device, but a link does not "
        f"know the shapes; pass jax.ShapeDtypeStruct(shape, dtype, sharding=...)"
    )


def _check_placed(tree: Tree, role: str) -> None:
    """Inside a job, only arrays say which processes a side belongs to."""
    if tree.side.host and not tree.side.processes:
        raise TypeError(
            f"{role} has only host leaves, so nothing says which processes they belong to; add a "
            f"jax.Array to both sides, however small"
        )


def _unless_ready(src: Tree, sources: list[Any]) -> Stream | None:
    """Lets a process that only sends go on while its sources are still being computed.

    They cannot be borrowed before that, and may have been donated by then. So they are copied as
    soon as they are ready, and a worker sends the copies.
    """
    if not _backends.blocks(src.side):
        return None
    if all(src.plain(sources, i).is_ready() for i in src.side.held):
        return None
    copies = [_fence.copies(src, sources)]  # Popping them leaves the batch holding no array.
    return Stream((), [Batch(tuple(range(len(sources))), 0, copies.pop)], math.inf, unattended=True)
