"""The one path of a call: describe, take the turn, plan, borrow and claim, bind.

The turn is taken as late as it can be, which is together with the memory if the plan is known.
"""

import functools
import math
import threading
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import jax

from jax_xhost import _native
from jax_xhost._base import _abi, _compat, _settings
from jax_xhost._base._errors import TransferError, printable
from jax_xhost._memory import _aliasing, _backends
from jax_xhost._memory._arrivals import Arrivals
from jax_xhost._memory._backend import Destinations, Sources
from jax_xhost._memory._shards import DeviceSources
from jax_xhost._plan._halves import Planned
from jax_xhost._runtime import _lenders, _repeats
from jax_xhost._runtime._call import DEFAULT_BUDGET, Call, Options, Scope, parse_budget
from jax_xhost._runtime._feed import Feed
from jax_xhost._runtime._session import Session, reap_all
from jax_xhost._runtime._stage import Stage
from jax_xhost._runtime._transfer import Transfer
from jax_xhost._tree import _trees


def start(
    session: Session,
    scope: Scope,
    arrays: Any,
    dsts: Any,
    options: Options,
    tag: Any,
    timeout: Any,
    caller: FrameType | None,
    blocks: bool,
) -> Transfer:
    """With `blocks`, the caller will wait for the result. `caller` is the user's frame."""
    transfer = Transfer(session, b"" if tag is None else _settings.parse_tag(tag), caller, True)
    transfer._scope, transfer._waiters = scope, blocks
    transfer._result, transfer._done_everywhere = None, False
    stream = feed = None
    try:
        timeout = _settings.timeout_or_default(timeout)
        if (budget := options[5]) is not DEFAULT_BUDGET:
            budget = parse_budget(budget)
        reap_all()
        key = _repeats.key_of(scope, options)
        if key and (taken := session.repeats.find(key, arrays, dsts)):
            _repeat(transfer, taken, dsts, options, timeout)
        else:
            if not _compat.not_tracing():
                raise _trees.refuse_tracing("transfer")
            call, src_leaves, dst_leaves, stream = scope.describe(arrays, dsts, options)
            unready = stream and stream.unattended  # Even their addresses would be waited for.
            src, dst, shared = _backends.find_memory(
                None if unready else call.src, src_leaves, call.dst, dst_leaves
            )
            if src and src.ties:
                src = src._replace(ties=_aliasing.with_equal_indices(src.ties, call.ours))
            for described in filter(None, (call.ours, call.theirs)):
                _aliasing.check_tied_indices(dst.ties if dst else (), described)
            if key and not (shared or stream or session.listener):
                session.repeats.learn(key, call, src_leaves, dst_leaves)
            # Sources come first: if their computation has failed, nothing is to be consumed.
            sources: Sources | Feed | None = None
            if stream:
                sources = feed = Feed(transfer, call, stream, src_leaves)
            elif src:
                gathers = call.gathers or call.backend.copies(src, budget)
                sources = call.backend.borrow(session, src, gathers, transfer._loans)
                if call.planned:
                    sources.expose(call.planned.plan, call.planned.pages)
            _admit(
                transfer, call, dsts, _native.Loans.lenders(dst.addresses if dst else ()), timeout
            )
            if dst and not call.backend.host:
                _backends.check_not_lent(dst)
            destinations: Destinations | Arrivals | None = dst and call.backend.claim(session, dst)
            if dst and dst.tree.side.host and isinstance(destinations, Destinations):
                destinations = Arrivals(session, call.backend, dst, destinations)
            transfer._call, transfer._destinations = call, destinations
            session.pending[transfer._id] = transfer
            bind = functools.partial(_bind, transfer, timeout, budget, sources, destinations)
            if call.planned:
                bind(call.planned)
            else:
                _bind_later(transfer, timeout, sources, bind, None)
            if feed:
                transfer._waiters, stream = not unready, None
                feed.run_unattended(transfer) if unready else feed.run(transfer)
    except BaseException as error:
        if not _compat.not_tracing():  # That is no call, so it takes no turn.
            raise _trees.refuse_tracing("transfer") from None
        if feed and not stream:
            _abandon(transfer, feed, error)
            raise
        consumed = (
            None if transfer._event.bound or transfer._event.guessed else transfer._destinations
        )
        transfer._refuse(scope.channels(arrays, dsts), error)
        if feed and transfer._event.started:
            feed.fail(error)
        if stream and stream.collective and isinstance(error, TransferError):
            for batch in stream.batches:  # Other processes may not have heard of the failure yet.
                jax.block_until_ready(batch.make())
        if consumed is not None and isinstance(error, ValueError | RuntimeError | MemoryError):
            failure = _abi.SYSTEM, str(error), -1, 0, False
            raise session.report(failure, consumed.as_they_are()) from error
        raise
    return _follow(transfer)


def _repeat(
    transfer: Transfer, taken: _native.Taken, dsts: Any, options: Options, timeout: float
) -> None:
    """The same steps, with what the bindings know of an earlier call."""
    session, event, call = transfer._session, transfer._event, taken.call
    if planned := call.planned:
        selections, claims = planned.plan.plain_pages or _repeats.pages_of(call, options)
    lenders = session.repeats.borrow(taken, transfer._loans, call.gathers)
    if lenders or session.native.troubled:
        _admit(transfer, call, dsts, lenders, timeout)
    session.repeats.claim(taken, True)
    transfer._call, transfer._destinations = call, call.dst and taken
    session.pending[transfer._id] = transfer
    if planned:
        event.bind_taken(timeout, taken, planned.plan.program, selections, claims, b"")
    else:
        bind = functools.partial(_bind_taken, event, timeout, taken)
        _bind_later(transfer, timeout, None, bind, call.heard)


def _bind_taken(
    event: _native.Event, timeout: float, taken: _native.Taken, planned: Planned, guess: bytes = b""
) -> None:
    event.bind_taken(timeout, taken, planned.plan.program, *planned.pages, guess)


def _admit(transfer: Transfer, call: Call, dsts: Any, lenders: list[int], timeout: float) -> None:
    """The last step before the destinations are consumed."""
    session = transfer._session
    if session.native.troubled and (failure := session.native.check(call.channels, transfer._tag)):
        raise session.report(failure, call.dst and dsts)
    if lenders:
        _lenders.outwait(lenders, transfer, call, lambda: _take_turn(transfer, call, timeout))


def _abandon(transfer: Transfer, feed: Feed, error: BaseException) -> None:
    """Fails a call whose further sources nobody will make. Raises if it has destinations here."""
    feed.fail(error)
    outcome, dst = transfer._wait(_abi.ENDED), transfer._call.dst
    if isinstance(outcome, tuple):
        failure = transfer._error(outcome)
        if dst and dst.side.held and isinstance(error, Exception):
            raise failure from error


def _take_turn(transfer: Transfer, call: Call, timeout: float) -> None:
    if call.channels:
        transfer._event.take_turn(
            timeout, call.marks, call.channels, call.ours.nccl, call.side, call.size
        )


def _bind(
    transfer: Transfer,
    timeout: float,
    budget: float,
    sources: Sources | Feed | None,
    destinations: Destinations | Arrivals | None,
    planned: Planned,
) -> None:
    call, (plan, pages, _, _) = transfer._call, planned
    read: Sequence[int] | None
    written: Sequence[int]
    streams: Sequence[tuple[int, int, int]] = ()
    if call.backend.host or plan.cuda:
        program, stage = plan.program, None
        read, streams = sources.expose(plan, pages) if isinstance(sources, Sources) else ((), ())
        if isinstance(destinations, Arrivals):
            written, after_fence = destinations.expose(planned)
        else:
            written, after_fence = destinations.expose(plan, pages) if destinations else ((), ())
        read, streams = None if isinstance(sources, Feed) else read, (*streams, *after_fence)
    else:
        stage = transfer._stage = transfer._stage or _stage(
            transfer, budget, sources, destinations, planned
        )
        program, read, written = stage.program, stage.numbers, stage.numbers
    if isinstance(sources, Feed):
        sources.stage, sources.planned = stage, planned
    src_ties, dst_ties = sources.ties if sources else (), destinations.ties if destinations else ()
    transfer._event.bind(
        timeout, call.marks, program, read, written, *pages, src_ties, dst_ties, streams
    )
    if stage:
        stage.poke()


def _stage(
    transfer: Transfer,
    budget: float,
    sources: Sources | Feed | None,
    destinations: Destinations | Arrivals | None,
    planned: Planned,
) -> Stage:
    call, every = transfer._call, range(len(planned.dst.leaves))
    if isinstance(destinations, Arrivals):
        parts = destinations.parts(planned)
    else:
        parts = [(every, destinations)] if destinations else []
    stage = Stage(transfer._event, planned, call.src.side if call.src else None, parts, budget)
    if isinstance(sources, DeviceSources):
        sources.detach(call.ours)
        stage.give(every, sources)
    return stage


def _bind_later(
    transfer: Transfer,
    timeout: float,
    sources: Sources | Feed | None,
    bind: Callable[..., None],
    guess: tuple[Planned, bytes] | None,
) -> None:
    """Leaves planning and binding to whichever thread first sees that the peers have called."""
    event, call, hear = transfer._event, transfer._call, transfer._call.hear
    assert hear is not None
    lock = threading.RLock()  # A signal handler may wait for the transfer that it has interrupted.
    abandoned = False

    def bind_if_met() -> None:
        with lock:
            if event.bound or abandoned or event.wait(_abi.MET, 0) is not True:
                return
            text = event.peer_side()
            if event.bound:
                return
            code, why = _abi.PEER_FAILED, "the peer broke the protocol"
            try:
                plan = hear(text)
                code, why = _abi.MISMATCH, "the two ends disagree"
                planned = plan(isinstance(sources, Sources) and sources.gathers)
                code, why = _abi.SYSTEM, "the transfer could not be started"
                bind(planned)
                call.heard = None if planned.pages.selections else (planned, text)
                if isinstance(sources, Feed):
                    sources.supply()
            except Exception as error:
                # It may be a signal handler's, and have come too late to stop the call.
                if event.bound and not isinstance(sources, Feed):
                    raise
                event.fail(code, printable(f"{why}: {error}"))

    # Until they are detached, the sources are safe to read only while the caller is here.
    with lock:
        try:
            transfer._binder = bind_if_met
            _take_turn(transfer, call, timeout)
            if guess:  # If they say the same again, the core binds it by itself.
                bind(*guess)
            bind_if_met()
            if sources and not event.bound and event.wait(_abi.ENDED, 0) is False:
                sources.detach(call.ours)
        except BaseException:
            abandoned = True
            raise


def _follow(transfer: Transfer) -> Transfer:
    """Waits if the channel is full, or its GPUs are new to each other."""
    try:
        transfer._advance()  # Another thread may have taken its report too early to act on it.
        if transfer._event.wait(_abi.ENQUEUED, 0) is False:
            outcome = transfer._wait(_abi.ENQUEUED, math.inf)
            # Any other error is left to the transfer, however soon it happens to come.
            if isinstance(outcome, tuple) and outcome[0] == _abi.TIMEOUT:
                raise transfer._error(outcome)
    finally:
        transfer._waiters = 0
    return transfer
