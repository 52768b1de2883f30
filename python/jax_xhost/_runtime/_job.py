"""Transfers inside one job."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from jax.profiler import TraceAnnotation

from jax_xhost._base import _abi, _compat, _settings
from jax_xhost._native import Failure
from jax_xhost._runtime import _lifecycle
from jax_xhost._runtime._arguments import read_call
from jax_xhost._runtime._call import DEFAULT_BUDGET, Options
from jax_xhost._runtime._gradients import differentiable
from jax_xhost._runtime._start import start, start_in_span
from jax_xhost._runtime._transfer import Transfer
from jax_xhost._runtime._turn import Turn
from jax_xhost._tree import _trees
from jax_xhost._tree._rows import Axis, Index

_start_in_span = functools.partial(start_in_span, "start_transfer")


def transfer(
    arrays: Any,
    dsts: Any,
    *,
    src_index: Index | None = None,
    dst_index: Index | None = None,
    axis: Axis = 0,
    accumulate: bool = False,
    convert: Callable[[Any], Any] | None = None,
    budget: float = DEFAULT_BUDGET,
    tag: str | None = None,
    timeout: float | None = None,
) -> Any:
    """Returns the values of `arrays` in the memory and shardings of `dsts`, which it consumes.

    This is `start_transfer(...).result()`. Each process with a shard of either side calls it.
    Unlike that, it can be differentiated if `dsts` are all shardings or devices.
    """
    if not _compat.not_tracing():
        if accumulate or any(x is not None for x in (src_index, dst_index, convert)):
            raise _trees.refuse_tracing("transfer")
        return differentiable(functools.partial(_eagerly, tag, timeout), arrays, dsts)
    options = Options(src_index, dst_index, axis, accumulate, convert, budget)
    begin = _start_in_span if TraceAnnotation.is_enabled() else start
    scope, caller = _lifecycle.job_scope(), sys._getframe(1)
    return begin(scope, arrays, dsts, options, tag, timeout, caller, True).result()


def start_transfer(
    arrays: Any,
    dsts: Any,
    *,
    src_index: Index | None = None,
    dst_index: Index | None = None,
    axis: Axis = 0,
    accumulate: bool = False,
    convert: Callable[[Any], Any] | None = None,
    budget: float = DEFAULT_BUDGET,
    tag: str | None = None,
    timeout: float | None = None,
) -> Transfer:
    """Starts to send `arrays` into `dsts`, and returns without waiting for the bytes.

    It waits for a peer only if a channel is full, if `convert` makes more than `budget`, briefly if
    a destination is still being sent or, on GPU, in two devices' first untagged call.

    Args:
        arrays: An array or a pytree of them. A process that holds no shard of a leaf may pass a
            `jax.ShapeDtypeStruct` with its sharding. Python and NumPy leaves travel by value.
        dsts: The same paths, with arrays, `Slot`s or `jax.ShapeDtypeStruct`s. They are consumed.
            A sharding or a device stands for a subtree that is to be allocated there.
        src_index: The entries of each source to send, along `axis`. By default, all. This, the
            next and `axis` may each be a dict from path prefix to a value.
        dst_index: Where they go in each destination. By default, everywhere.
        axis: The axis of both indices.
        accumulate: Add to the destinations; `dst_index` may then repeat.
        convert: A function that `jax.jit` accepts. Its result is sent in place of `arrays`.
        budget: The most bytes of that result that wait on one device to leave, and the most that
            staging keeps in host buffers.
        tag: Calls between two processes match in order among those with the same tag.
        timeout: Seconds without progress after which the transfer fails.
    """
    if not _compat.not_tracing():
        raise _trees.refuse_tracing("transfer")
    options = Options(src_index, dst_index, axis, accumulate, convert, budget)
    begin = _start_in_span if TraceAnnotation.is_enabled() else start
    return begin(_lifecycle.job_scope(), arrays, dsts, options, tag, timeout, sys._getframe(1))


def _eagerly(tag: str | None, timeout: float | None, arrays: Any, dsts: Any) -> Any:
    if not _compat.not_tracing():
        raise _trees.refuse_tracing("transfer")
    return transfer(arrays, dsts, tag=tag, timeout=timeout)


def warm_up(
    arrays: Any,
    dsts: Any,
    *,
    convert: Callable[[Any], Any] | None = None,
    budget: float = DEFAULT_BUDGET,
) -> None:
    """Connects, plans and compiles for a transfer like this one. It consumes and changes nothing.

    It waits until each peer has called it too, or has started a transfer.
    """
    if not _compat.not_tracing():
        raise _trees.refuse_tracing("warm_up")
    scope = _lifecycle.job_scope()
    call = read_call(scope, arrays, dsts, Options(convert=convert, budget=budget))
    prepared = scope.prepare_for_any_index(call.signature)
    turn = Turn(scope.session, b"", counted=True)
    prepared.warm_up(
        call,
        prepared.plan_without_indices(),
        lambda: turn.event.connect(_settings.current().timeout, prepared.program),
    )
    if isinstance(outcome := turn.wait(_abi.ENDED), Failure):
        raise scope.session.report(outcome, dsts)
