"""The scope of calls inside one job, where the caller describes both sides."""

import functools
import math
from collections.abc import Callable
from typing import Any

from jax_xhost._base import _settings
from jax_xhost._memory import _aliasing, _backends, _fence
from jax_xhost._plan import _agreement
from jax_xhost._plan._halves import Planned, plan_halves
from jax_xhost._plan._plan import channels_of, check_addable
from jax_xhost._runtime._call import (
    Batch,
    Call,
    Channels,
    Described,
    Options,
    Stream,
    parse_accumulate,
)
from jax_xhost._runtime._convert import converted
from jax_xhost._tree import _host, _places, _trees
from jax_xhost._tree._description import Description
from jax_xhost._tree._flatten import flatten
from jax_xhost._tree._placement import place_in_job
from jax_xhost._tree._rows import parse_axes, parse_rows
from jax_xhost._tree._trees import Tree


def describe_sides(
    arrays: Any, dsts: Any, options: Options
) -> tuple[Tree, list[Any], Description, Tree, list[Any], Stream | None]:
    """Each side's tree and leaves; the sources' description; and their stream, if they need one."""
    src_index, _, axis, _, convert, budget = options
    src, sources = flatten(arrays, "arrays")
    dst, leaves = flatten(dsts, "dsts")
    stream, order, manifest = None, tuple[int, ...](), b""
    _check_placed(src, "arrays")
    if convert is not None:
        if src.side.held and dst.side.held:
            _aliasing.check_apart(dst, leaves, src, sources)
        src, sources, stream, order = converted(convert, budget, src, sources)
        _check_placed(src, _trees.CONVERTED)
    axes = axis if type(axis) is int else parse_axes(axis, src)
    rows = parse_rows(src_index, "src_index", src, axes, True)
    allocates_all = bool(dst.places) and len(dst.places) == len(leaves)
    if dst.places:
        dst, leaves = flatten(_places.as_specs(src, sources, rows, axes, dst, leaves), "dsts")
    _check_placed(dst, "dsts")
    if src.side.host:
        src, sources, manifest = _host.load(src, sources, min(src.side.processes))
    if allocates_all and not stream and not dst.side.held:
        stream = _unless_ready(src, sources)
    return (
        src,
        sources,
        Description(
            src.side,
            rows,
            axes,
            False,
            order,
            manifest,
            _backends.takes_nccl(place_in_job(), _settings.current().encrypt, src.side, dst.side),
        ),
        dst,
        leaves,
        stream,
    )


def _check_placed(tree: Tree, role: str) -> None:
    if tree.side.host and not tree.side.processes and not tree.places:
        raise TypeError(
            f"{role} has only host leaves, so nothing says which processes they belong to; add a "
            f"jax.Array to both sides, however small"
        )


def _unless_ready(src: Tree, sources: list[Any]) -> Stream | None:
    """Sources cannot be borrowed before they are computed, and may be donated by then. So they are
    copied when they are, and a thread waits for the copies."""
    if not _backends.blocks(src.side):
        return None
    if all(src.plain(sources, i).is_ready() for i in src.side.held):
        return None
    copies = [_fence.copies(src, sources)]
    return Stream((), [Batch(tuple(range(len(sources))), 0, copies.pop)], math.inf, unattended=True)


class _Job:
    def describe(self, arrays: Any, dsts: Any, options: Options) -> Described:
        src, sources, ours, dst, leaves, stream = describe_sides(arrays, dsts, options)
        _, dst_index, _, accumulate, _, _ = options
        if accumulate := accumulate is not False and parse_accumulate(accumulate):
            check_addable(dst.side)
        if dst_index is not None:
            _agreement.check_paths(src.side, dst.side)
        rows = parse_rows(dst_index, "dst_index", dst, ours.axes, accumulate)
        theirs = Description(dst.side, rows, ours.axes, accumulate, nccl=ours.nccl)
        here = place_in_job()
        gathers = bool(ours.rows.owners) and not stream
        entries = _host.read_manifest(ours.manifest) if ours.manifest else ()
        planned = plan_halves(ours, theirs, here, gathers, entries)
        backend, channels = _backends.choose(ours.nccl, src.side, dst.side), planned.plan.channels
        call = Call(src, dst, channels, backend, (src.mark, dst.mark), gathers, ours, planned)
        call.theirs = theirs
        if ours.manifest and channels:  # One process has the values, and the others wait for them.
            is_root = here.rank == min(src.side.processes)
            call.planned, call.size = None, src.side.local_bytes + dst.side.local_bytes
            call.side = b"\n" + ours.manifest * is_root
            call.hear = functools.partial(_hear, ours, theirs, not is_root and bool(dst.side.held))
        return call, sources, leaves, stream

    def channels(self, arrays: Any, dsts: Any) -> Channels:
        senders, receivers = _trees.named_processes(arrays), _trees.named_processes(dsts)
        return channels_of(senders, receivers, place_in_job().rank)

    def voters(self, call: Call) -> frozenset[int]:
        assert call.src and call.dst
        senders, receivers = call.src.side.processes, call.dst.side.processes
        # A process that holds both sides has one answer to give, so then all vote together.
        groups = [senders | receivers] if senders & receivers else [senders, receivers]
        return next((group for group in groups if place_in_job().rank in group), frozenset())


def _hear(
    src: Description, dst: Description, listens: bool, text: bytes
) -> Callable[[bool], Planned]:
    """Unless it `listens`, this process has no use for the root's host leaves, or is the root."""
    manifest = text[1:] if listens else src.manifest
    entries = _host.read_manifest(manifest) if manifest else []

    def plan(gathers: bool) -> Planned:
        side = src.side
        if listens:
            side = _host.with_types(side, entries, min(side.processes), False)
        return plan_halves(src._replace(side=side), dst, place_in_job(), gathers, entries)

    return plan


JOB = _Job()
