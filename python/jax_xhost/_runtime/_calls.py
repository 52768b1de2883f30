"""Transfers inside one job."""

import math
from collections.abc import Callable
from typing import Any

from jax.profiler import TraceAnnotation

from jax_xhost import _native
from jax_xhost._base import _abi, _compat, _settings
from jax_xhost._base._errors import TransferError, reason_of
from jax_xhost._memory import _aliasing, _buffers, _cuda, _fence
from jax_xhost._memory._aliasing import Ties
from jax_xhost._memory._buffers import Consumed, Destinations, Loans, Sources
from jax_xhost._plan._agreement import differing_axis
from jax_xhost._plan._pages import Index, Pages, parse_axis
from jax_xhost._plan._plan import Plan, channels_of, plan_call
from jax_xhost._runtime import _session
from jax_xhost._runtime._session import Session
from jax_xhost._runtime._transfer import Transfer
from jax_xhost._tree import _trees
from jax_xhost._tree._flatten import flatten
from jax_xhost._tree._trees import Tree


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
    start = _in_span(tag) if TraceAnnotation.is_enabled() else _start
    return start(arrays, dsts, src_index, dst_index, axis, accumulate, tag, timeout, 1).result()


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
    start = _in_span(tag) if TraceAnnotation.is_enabled() else _start
    return start(arrays, dsts, src_index, dst_index, axis, accumulate, tag, timeout, 0)


def parse_accumulate(accumulate: Any) -> bool:
    if accumulate not in (True, False):
        raise TypeError(f"accumulate must be True or False, not {accumulate!r}")
    return bool(accumulate)


def _start(
    arrays: Any,
    dsts: Any,
    src_index: Any,
    dst_index: Any,
    axis: Any,
    accumulate: Any,
    tag: Any,
    timeout: Any,
    waiters: int,
) -> Transfer:
    tag = "" if tag is None else _settings.parse_tag(tag)
    session = _session.running
    plain = src_index is None and dst_index is None and accumulate is False and type(axis) is int
    plain = plain and axis == 0
    if plain and session and (repeated := _repeat(session, arrays, dsts, tag, timeout)):
        return follow(repeated, waiters)
    if not _compat.not_tracing():
        raise _trees.refuse_tracing("transfer")
    session = _session.job()
    try:
        timeout = _settings.timeout_or_default(timeout)
        src, sources = flatten(arrays, "arrays")
        dst, leaves = flatten(dsts, "dsts")
        gathers = src_index is not None
        plan = plan_call(
            src.side,
            dst.side,
            session.here,
            axis if type(axis) is int else parse_axis(axis),
            gathers or dst_index is not None,
            gathers,
            accumulate is not False and parse_accumulate(accumulate),
        )
        pages = plan.plain_pages or plan.axis.select(
            src_index, dst_index, plan.accumulate, plan.selectors
        )
        _session.reap_all()
        if session.native.troubled and (failure := session.native.check(plan.channels, tag)):
            raise session.report(failure, dsts)
        borrowed, fenced = _take_memory(
            session, plan, pages, src, sources, dst, leaves, gathers, plain
        )
    except BaseException as error:
        _refuse(session, arrays, dsts, tag, error)
        raise
    what = (session, plan, pages, borrowed, fenced)
    started = _launch(session, arrays, dsts, tag, timeout, borrowed, fenced, submit, what)
    return follow(started, waiters)


def _repeat(session: Session, arrays: Any, dsts: Any, tag: str, timeout: Any) -> Transfer | None:
    """Starts a call that is one of the session's repeats. Otherwise it changes nothing."""
    native = session.native
    try:
        timeout = _settings.timeout_or_default(timeout)
    except (TypeError, ValueError):
        return None
    try:
        _session.reap_all()
        taken = session.repeats.take(arrays, dsts, native.check if native.troubled else None, tag)
    except BaseException as error:
        _refuse(session, arrays, dsts, tag, error)
        raise
    if taken is None:
        return None
    loans, fenced = taken
    return _launch(session, arrays, dsts, tag, timeout, loans, fenced, native.repeat, (fenced,))


def _launch(
    session: Session,
    arrays: Any,
    dsts: Any,
    tag: str,
    timeout: float,
    loans: Loans | None,
    fenced: Consumed,
    how: Callable[..., None],
    what: tuple[Any, ...],
) -> Transfer:
    """Gives a call to the core, and its memory to the session, which keeps it for the core."""
    number = next(session.numbers)
    receipt: list[_native.Event] = []
    try:
        how(receipt, number, tag, timeout, *what)
        session.pending[number] = started = Transfer(
            session, number, tag, receipt[0], loans, fenced
        )
    except BaseException as error:
        if receipt:  # Ctrl-C came too late to stop the call.
            session.pending[number] = Transfer(session, number, tag, receipt[0], loans, fenced)
            raise
        _refuse(session, arrays, dsts, tag, error)
        if isinstance(error, ValueError | RuntimeError | MemoryError):
            raise _not_submitted(session, error, fenced) from error
        raise
    return started


def _not_submitted(session: Session, error: Exception, fenced: Consumed) -> TransferError:
    return session.report((_abi.SYSTEM, str(error), -1, 0), fenced.as_they_are())


def _in_span(tag: Any) -> Callable[..., Transfer]:
    def start(*args: Any) -> Transfer:
        with TraceAnnotation("jax_xhost.start_transfer", tag=str(tag)):
            return _start(*args)

    return start


def _refuse(session: Session, arrays: Any, dsts: Any, tag: str, error: BaseException) -> None:
    """Takes the call's turn on its channels, so that no later call matches the wrong partner."""
    senders, receivers = _trees.named_processes(arrays), _trees.named_processes(dsts)
    if not session.closed:
        session.native.refuse(
            channels_of(senders, receivers, session.here.rank), tag, reason_of(error)
        )


def _take_memory(
    session: Session,
    plan: Plan,
    pages: Pages,
    src: Tree,
    sources: list[Any],
    dst: Tree,
    leaves: list[Any],
    gathers: bool,
    plain: bool,
) -> tuple[Sources | None, Destinations]:
    """Sources come first: their computation may have failed, and then nothing is to be consumed."""
    held = src.held_shards(sources) if src.side.held else []
    read = _compat.addresses(held) if held else []
    written = _compat.addresses(dst.held_shards(leaves)) if dst.side.held else []
    src_ties: Ties = ()
    dst_ties: Ties = ()
    if _aliasing.any_shared(read + written, leaves):
        src_ties = _aliasing.source_ties(src, sources)
        dst_ties = _aliasing.destination_ties(dst, leaves, src, sources)
    elif plain:
        session.repeats.learn(plan, src, sources, dst, leaves)
    if not plan.cuda:
        borrowed = _buffers.borrow_on_host(src, held, read, src_ties, gathers) if held else None
        return borrowed, Destinations(dst, leaves, dst_ties, written, wait=True)

    _cuda.prepare(session.native, session.here.rank)
    _buffers.check_not_lent(dst, leaves, written)
    borrowed = _cuda.borrow(
        session.native, session.here.rank, src, _cuda.shards_of(src, sources), src_ties, plan, pages
    )
    fenced = _cuda.Destinations(dst, leaves, dst_ties, written)
    try:
        fenced.expose(session.native, session.here.rank, plan, pages)
    except (ValueError, RuntimeError) as error:
        raise _not_submitted(session, error, fenced) from error
    return borrowed, fenced


def submit(
    receipt: list[_native.Event],
    number: int,
    tag: str,
    timeout: float,
    session: Session,
    plan: Plan,
    pages: Pages,
    src: Sources | None,
    dst: Destinations | None,
) -> None:
    """Puts the call's event in `receipt`, where no interruption can lose it."""
    session.native.submit(
        receipt,
        number,
        tag,
        timeout,
        plan.program,
        src.addresses if src else (),
        dst.addresses if dst else (),
        pages.selections,
        pages.claims,
        src.ties if src else (),
        dst.ties if dst else (),
        [*(src.streams if src else ()), *(dst.streams if dst else ())] if plan.cuda else (),
    )


def follow(started: Transfer, waiters: int) -> Transfer:
    """Waits if a new transfer's channel is full, or its GPUs are new to each other."""
    started._waiters = waiters
    try:
        started._refresh()  # Its report may have come before it was there to be found.
        if started._event.wait(_abi.ENQUEUED, 0) is False:
            outcome = started._event.wait(_abi.ENQUEUED, math.inf)
            # Any other error is left to the transfer, however soon it happens to come.
            if isinstance(outcome, tuple) and outcome[0] == _abi.TIMEOUT:
                raise started._error(outcome)
    finally:
        started._waiters = 0
    return started


def warm_up(arrays: Any, dsts: Any) -> None:
    """Connects, plans and compiles for a transfer like this one. It consumes and changes nothing.

    It waits until each peer has called it too, or has started a transfer.
    """
    if not _compat.not_tracing():
        raise _trees.refuse_tracing("warm_up")
    session = _session.job()
    src, sources = flatten(arrays, "arrays")
    dst, leaves = flatten(dsts, "dsts")
    axis = differing_axis(src.side, dst.side)
    plan = plan_call(src.side, dst.side, session.here, axis or 0, axis is not None, False, False)
    ties = _aliasing.destination_ties(dst, leaves, src, sources)
    if plan.cuda:
        _cuda.prepare(session.native, session.here.rank)
        _cuda.load_allocators(dst, leaves)
    event = session.native.connect(plan.program, _settings.current().timeout)
    _fence.fence_for(dst, leaves, ties).compile(leaves)
    if plan.cuda:
        _cuda.compile_hand_back(dst, leaves)
    outcome = event.wait(_abi.ENDED, math.inf)
    if isinstance(outcome, tuple):
        raise session.report(outcome, dsts)
