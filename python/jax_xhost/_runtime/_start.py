"""The one path of every call: read its arguments, find its prepared call, and start that."""

import math
from types import FrameType
from typing import Any

import jax
from jax.profiler import TraceAnnotation

from jax_xhost._base import _abi, _settings
from jax_xhost._base._errors import TransferError
from jax_xhost._native import Failure
from jax_xhost._runtime import _feed
from jax_xhost._runtime._arguments import read_call
from jax_xhost._runtime._call import Call, Channels, Options
from jax_xhost._runtime._call_transfer import CallTransfer
from jax_xhost._runtime._prepared import Scope
from jax_xhost._runtime._session import reap_all
from jax_xhost._runtime._turn import STARTING, Turn


def start(
    scope: Scope,
    arrays: Any,
    dsts: Any,
    options: Options,
    tag: Any,
    timeout: Any,
    caller: FrameType | None = None,
    blocks: bool = False,
) -> CallTransfer:
    """`caller` is the user's frame. With `blocks`, the user is going to wait for the result."""
    session, call = scope.session, None
    turn = Turn(session, b"" if tag is None else _settings.parse_tag(tag), caller, True)
    turn.waiters = 1 if blocks else 0
    try:
        timeout = _settings.timeout_or_default(timeout)
        reap_all()  # A source whose send has ended is no longer lent.
        call = read_call(scope, arrays, dsts, options)
        prepared = session.prepare(call.signature)
        prepared.start(turn, call, timeout, blocks)
    except BaseException as error:
        if call and call.stream and turn.state is not STARTING and turn.event.started:
            _abandon_stream(turn, call, error)
        else:
            _refuse(turn, scope.channels(arrays, dsts), call, error)
        raise

    try:
        turn.advance()  # Another thread may have taken its report too early to act on it.
        if turn.event.wait(_abi.ENQUEUED, 0) is False:
            _wait_for_room(turn)
    finally:
        turn.waiters = 0
    return CallTransfer(turn, prepared)


def start_in_span(name: str, scope: Scope, *args: Any) -> CallTransfer:
    """`start`, as a span of the JAX profiler. A span costs time even when nobody profiles."""
    _, _, _, tag, *_ = args
    with TraceAnnotation(f"jax_xhost.{name}", tag=str(tag)):
        return start(scope, *args)


def _wait_for_room(turn: Turn) -> None:
    """Waits while the channel is full, or while its GPUs are new to each other."""
    outcome = turn.wait(_abi.ENQUEUED, math.inf)
    # Any other error is left to the transfer, however soon it happens to come.
    if isinstance(outcome, Failure) and outcome.code == _abi.TIMEOUT:
        raise turn.error(outcome)


def _refuse(turn: Turn, channels: Channels, call: Call | None, error: BaseException) -> None:
    """Ends a call that could not start. It still uses up its turn, so no later match is shifted.

    If its destinations were consumed already, this raises an error that hands them back.
    """
    core_has_memory = turn.event.bound or turn.event.guessed
    consumed = turn.memory.destinations if turn.memory and not core_has_memory else None
    turn.refuse(channels, error)
    if call and call.stream and call.stream.collective and isinstance(error, TransferError):
        for batch in call.stream.batches:  # Other processes may not have heard of the failure yet.
            jax.block_until_ready(batch.make())
    if consumed and isinstance(error, ValueError | RuntimeError | MemoryError):
        raise turn.session.report(
            Failure(_abi.SYSTEM, str(error)), consumed.as_they_are()
        ) from error


def _abandon_stream(turn: Turn, call: Call, error: BaseException) -> None:
    """Fails a call that was under way when making its sources went wrong.

    If this process holds destinations too, this raises an error that hands them back.
    """
    _feed.abandon(turn, error)
    outcome, dst = turn.wait(_abi.ENDED), call.signature.dst
    if isinstance(outcome, Failure):
        failure = turn.error(outcome)
        if dst and dst.side.held and isinstance(error, Exception):
            raise failure from error
