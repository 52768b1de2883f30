"""Transfers inside one job."""

import sys
from typing import Any

from jax.profiler import TraceAnnotation

from jax_xhost._base import _abi, _compat, _settings
from jax_xhost._memory import _aliasing, _fence
from jax_xhost._memory._backends import BACKENDS
from jax_xhost._plan._agreement import differing_axis
from jax_xhost._plan._pages import Index, parse_axis
from jax_xhost._plan._plan import channels_of, plan_call
from jax_xhost._runtime import _lifecycle
from jax_xhost._runtime._call import Call, Channels, Options, parse_accumulate
from jax_xhost._runtime._start import start
from jax_xhost._runtime._transfer import Transfer
from jax_xhost._runtime._turn import Turn
from jax_xhost._tree import _trees
from jax_xhost._tree._flatten import flatten
from jax_xhost._tree._placement import place_in_job


def transfer(
    arrays: Any,
    dsts: Any,
    *,
    src_index: Index | None = None,
    dst_index: Index | None = None,
    axis: int = 0,
    accumulate: bool = False,
    tag: str | None = None,
    timeout: float | None = None,
) -> Any:
    """Returns the values of `arrays` in the memory and shardings of `dsts`, which it consumes.

    This is `start_transfer(...).result()`. Each process with a shard of either side calls it.
    """
    options, session = (src_index, dst_index, axis, accumulate), _lifecycle.job()
    begin = _start_in_span if TraceAnnotation.is_enabled() else start
    return begin(
        session, _JOB, arrays, dsts, options, tag, timeout, sys._getframe(1), True
    ).result()


def start_transfer(
    arrays: Any,
    dsts: Any,
    *,
    src_index: Index | None = None,
    dst_index: Index | None = None,
    axis: int = 0,
    accumulate: bool = False,
    tag: str | None = None,
    timeout: float | None = None,
) -> Transfer:
    """Starts to send `arrays` into `dsts`, and returns without waiting for the bytes.

    It waits for a peer only if a channel is full or, on GPU, in two devices' first untagged call.

    Args:
        arrays: An array or a pytree of them. A process that holds no shard of a leaf may pass a
            `jax.ShapeDtypeStruct` with its sharding.
        dsts: The same paths, with arrays, `Slot`s or `jax.ShapeDtypeStruct`s. They are consumed.
        src_index: The entries of each source to send, along `axis`. By default, all.
        dst_index: Where they go in each destination. By default, everywhere.
        axis: The axis of both indices.
        accumulate: Add to the destinations; `dst_index` may then repeat.
        tag: Calls between two processes match in order among those with the same tag.
        timeout: Seconds without progress after which the transfer fails.
    """
    options, session = (src_index, dst_index, axis, accumulate), _lifecycle.job()
    begin = _start_in_span if TraceAnnotation.is_enabled() else start
    return begin(session, _JOB, arrays, dsts, options, tag, timeout, sys._getframe(1), False)


def _start_in_span(*args: Any) -> Transfer:
    with TraceAnnotation("jax_xhost.start_transfer", tag=str(args[5])):
        return start(*args)


class _Job:
    """The scope in which the caller describes both sides, and so can plan at once."""

    def describe(
        self, arrays: Any, dsts: Any, options: Options
    ) -> tuple[Call, list[Any], list[Any]]:
        src_index, dst_index, axis, accumulate = options
        src, sources = flatten(arrays, "arrays")
        dst, leaves = flatten(dsts, "dsts")
        gathers = src_index is not None
        plan = plan_call(
            src.side,
            dst.side,
            place_in_job(),
            axis if type(axis) is int else parse_axis(axis),
            gathers or dst_index is not None,
            gathers,
            accumulate is not False and parse_accumulate(accumulate),
        )
        pages = plan.plain_pages or plan.axis.select(
            src_index, dst_index, plan.accumulate, plan.selectors
        )
        backend, marks = BACKENDS[src.side.platform], (src.mark, dst.mark)
        return (
            Call(src, dst, plan.channels, backend, marks, gathers, (plan, pages)),
            sources,
            leaves,
        )

    def channels(self, arrays: Any, dsts: Any) -> Channels:
        senders, receivers = _trees.named_processes(arrays), _trees.named_processes(dsts)
        return channels_of(senders, receivers, place_in_job().rank)

    def voters(self, call: Call) -> frozenset[int]:
        assert call.src and call.dst
        senders, receivers = call.src.side.processes, call.dst.side.processes
        # A process that holds both sides has one answer to give, so then all vote together.
        groups = [senders | receivers] if senders & receivers else [senders, receivers]
        return next((group for group in groups if place_in_job().rank in group), frozenset())


_JOB = _Job()


def warm_up(arrays: Any, dsts: Any) -> None:
    """Connects, plans and compiles for a transfer like this one. It consumes and changes nothing.

    It waits until each peer has called it too, or has started a transfer.
    """
    if not _compat.not_tracing():
        raise _trees.refuse_tracing("warm_up")
    session = _lifecycle.job()
    src, sources = flatten(arrays, "arrays")
    dst, leaves = flatten(dsts, "dsts")
    axis = differing_axis(src.side, dst.side)
    plan = plan_call(src.side, dst.side, session.here, axis or 0, axis is not None, False, False)
    ties = _aliasing.destination_ties(dst, leaves, src, sources)
    BACKENDS[src.side.platform].warm_up(session, dst, leaves)
    turn = Turn(session, b"", None, True)
    turn._event.connect(_settings.current().timeout, plan.program)
    _fence.fence_for(dst, leaves, ties).compile(leaves)
    if isinstance(outcome := turn._wait(_abi.ENDED), tuple):
        raise session.report(outcome, dsts)
