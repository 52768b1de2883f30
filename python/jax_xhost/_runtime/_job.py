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
    """Sends `arrays` into the memory of `dsts`, and returns the filled destinations.

    Every process that holds a shard of either side makes the call. It is the same as
    `start_transfer(...).result()`, except that `jax.grad` goes through it if `dsts` are all
    shardings or devices. It cannot be called under `jax.jit` or `jax.vmap`.

    Args:
        arrays: An array or a pytree of them. A process that holds no shard of a leaf may pass a
            `jax.ShapeDtypeStruct` with its sharding. Python and NumPy leaves travel by value.
        dsts: A tree with the same leaf paths. Its arrays and `Slot`s are consumed, like donated
            arguments, and written in place. A `jax.ShapeDtypeStruct` is allocated. A sharding, a
            `PartitionSpec` or a device stands for a whole subtree that is to be allocated there.
        src_index: The entries of each source to send, along `axis`: a list, a NumPy array, a slice
            or one integer. By default, all. A dict from path prefix to index gives each part of
            the tree its own.
        dst_index: Where those entries go in each destination, in the same forms.
        axis: The axis of both indices, or a dict from path prefix to axis.
        accumulate: Whether to add to the destinations instead of overwriting them. `dst_index`
            may then repeat.
        convert: A function that `jax.jit` accepts. `convert(arrays)` is sent in place of `arrays`,
            a few leaves at a time. Every process passes it.
        budget: The most bytes of converted data that wait on one device to leave, and the most
            that staging keeps in host buffers. By default, 256 MiB.
        tag: Calls match in order among those with the same tag, and independently of other tags.
        timeout: Seconds without progress after which the transfer fails, or `math.inf`. Waiting
            for the peer's call counts. By default it is the configured timeout.

    Returns:
        The values of `arrays`, with the structure, shardings and memory of `dsts`.

    Raises:
        TypeError: The call is traced, or an argument is of the wrong type. Nothing is consumed.
        ValueError: This process can see that the call is wrong. Nothing is consumed.
        TransferError: The transfer failed. The error's `dsts` hands the destinations back.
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

    The arguments are those of `transfer`, which describes them in full. On CPU, the call waits
    until this process's sources have been computed. It waits for a peer only in these cases:
    1,024 earlier sends with this tag are unfinished; `convert` makes more than `budget`; a
    destination is still being sent; or two GPUs make their first untagged transfer.

    Args:
        arrays: The array or pytree to send.
        dsts: The tree to receive into. It is consumed.
        src_index: The entries of each source to send. By default, all.
        dst_index: Where those entries go in each destination.
        axis: The axis of both indices.
        accumulate: Whether to add to the destinations instead of overwriting them.
        convert: A function whose result is sent in place of `arrays`.
        budget: The most bytes for converted data on one device, and for staging.
        tag: Calls match in order among those with the same tag.
        timeout: Seconds without progress after which the transfer fails.

    Returns:
        A `Transfer`, whose `result()` gives the filled destinations.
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
    """Connects, plans and compiles for a transfer, so that the first real one is not slow.

    It consumes and changes nothing. It waits until each peer has called it too, or has started a
    transfer.

    Args:
        arrays: Sources with the types and shardings of the transfer's. Where this process holds
            shards, they must be real arrays; zeros will do.
        dsts: Destinations in the form that the transfer will pass: arrays, slots, specs or places.
        convert: The function that the transfer will pass.
        budget: The budget that the transfer will pass.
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
