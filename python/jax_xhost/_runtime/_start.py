"""The one path of a call: describe, take the turn, plan, borrow and claim, bind.

The turn is taken as late as it can be, which is together with the memory if the plan is known.
"""

import math
import threading
from types import FrameType
from typing import Any

from jax_xhost import _native
from jax_xhost._base import _abi, _compat, _settings
from jax_xhost._base._errors import printable
from jax_xhost._memory import _backends
from jax_xhost._memory._backend import Destinations, Sources
from jax_xhost._plan._halves import plan_halves
from jax_xhost._runtime import _lenders
from jax_xhost._runtime._call import Call, Options, Planned, Scope
from jax_xhost._runtime._session import Session, reap_all
from jax_xhost._runtime._transfer import Transfer
from jax_xhost._tree import _description, _trees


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
    transfer = Transfer(session, scope, b"" if tag is None else _settings.parse_tag(tag), caller)
    transfer._waiters = blocks
    src_index, dst_index, axis, accumulate = options
    plain = (
        src_index is dst_index is None and accumulate is False and type(axis) is int and not axis
    )

    def admit(call: Call, written: list[int]) -> None:
        """The last step before the destinations are consumed."""
        native = session.native
        if native.troubled and (failure := native.check(call.channels, transfer._tag)):
            raise session.report(failure, call.dst and dsts)
        if lenders := _native.Loans.lenders(written):
            _take_turn(transfer, call, timeout)  # Which lets it hear of its peers' calls.
            _lenders.outwait(lenders, transfer, call, blocks)

    try:
        timeout = _settings.timeout_or_default(timeout)
        reap_all()
        if plain and (
            taken := session.repeats.take(
                arrays, dsts, transfer._loans, session.native.troubled, admit
            )
        ):
            transfer._call, transfer._destinations = taken.call, taken
            session.pending[transfer._id] = transfer
            transfer._event.bind_taken(timeout, taken)
        else:
            if not _compat.not_tracing():
                raise _trees.refuse_tracing("transfer")
            call, src_leaves, dst_leaves = scope.describe(arrays, dsts, options)
            src, dst, shared = _backends.find_memory(call.src, src_leaves, call.dst, dst_leaves)
            if plain and not shared:
                session.repeats.learn(call, src_leaves, dst_leaves)
            # Sources come first: if their computation has failed, nothing is to be consumed.
            sources = src and call.backend.borrow(session, src, call.gathers, transfer._loans)
            if sources and call.planned:
                sources.expose(*call.planned)
            admit(call, dst.addresses if dst else [])
            if dst and not call.backend.copies_lent:
                _backends.check_not_lent(dst)
            destinations = dst and call.backend.claim(session, dst)
            transfer._call, transfer._destinations = call, destinations
            session.pending[transfer._id] = transfer
            if call.planned:
                _bind(transfer._event, call, timeout, call.planned, sources, destinations)
            else:
                _bind_later(transfer, call, timeout, sources, destinations)
    except BaseException as error:
        if not _compat.not_tracing():  # That is no call, so it takes no turn.
            raise _trees.refuse_tracing("transfer") from None
        consumed = None if transfer._event.bound else transfer._destinations
        transfer._refuse(scope.channels(arrays, dsts), error)
        if consumed is not None and isinstance(error, ValueError | RuntimeError | MemoryError):
            failure = _abi.SYSTEM, str(error), -1, 0, False
            raise session.report(failure, consumed.as_they_are()) from error
        raise
    return _follow(transfer)


def _take_turn(transfer: Transfer, call: Call, timeout: float) -> None:
    if call.channels:
        transfer._event.take_turn(
            timeout, call.marks, call.channels, call.backend.cuda, call.side, call.size
        )


def _bind(
    event: _native.Event,
    call: Call,
    timeout: float,
    planned: Planned,
    sources: Sources | None,
    destinations: Destinations | None,
) -> None:
    plan, pages = planned
    read, after_sources = sources.expose(plan, pages) if sources else ((), ())
    written, after_fence = destinations.expose(plan, pages) if destinations else ((), ())
    src_ties, dst_ties = sources.ties if sources else (), destinations.ties if destinations else ()
    streams = (*after_sources, *after_fence)
    event.bind(
        timeout, call.marks, plan.program, read, written, *pages, src_ties, dst_ties, streams
    )


def _bind_later(
    transfer: Transfer,
    call: Call,
    timeout: float,
    sources: Sources | None,
    destinations: Destinations | None,
) -> None:
    """Leaves planning and binding to whichever thread first sees that the peers have called."""
    event, here, ours = transfer._event, transfer._session.here, call.description
    assert ours is not None
    lock = threading.RLock()  # A signal handler may wait for the transfer that it has interrupted.
    abandoned = False

    def bind_if_met() -> None:
        with lock:
            if event.bound or abandoned or event.wait(_abi.MET, 0) is not True:
                return
            text = event.peer_side()
            if event.bound:
                return
            code, why = _abi.PEER_FAILED, "the other job broke the protocol"
            try:
                theirs = _description.decode(
                    text, range(call.channels[0][0], call.channels[-1][0] + 1)
                )
                code, why = _abi.MISMATCH, "the two jobs disagree"
                sides = (ours, theirs) if call.src else (theirs, ours)
                planned = plan_halves(*sides, here, bool(sources and sources.gathers))
                code, why = _abi.SYSTEM, "the transfer could not be started"
                _bind(event, call, timeout, planned, sources, destinations)
            except Exception as error:
                if event.bound:  # It is a signal handler's, and came too late to stop the call.
                    raise
                event.fail(code, printable(f"{why}: {error}"))

    # Until they are detached, the sources are safe to read only while the caller is here.
    with lock:
        try:
            transfer._binder = bind_if_met
            _take_turn(transfer, call, timeout)
            bind_if_met()
            if sources and not event.bound and event.wait(_abi.ENDED, 0) is False:
                sources.detach(ours)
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
