"""A link's receive that has no `dsts`.

It takes its turn at once, but describes no side. When the sender's description has come, a worker
makes destinations for that, and the call goes on as any other does.
"""

import threading
from typing import Any

from jax_xhost._base import _abi, _settings
from jax_xhost._base._errors import printable, reason_of
from jax_xhost._link._direction import Direction
from jax_xhost._runtime._arguments import read_call
from jax_xhost._runtime._call import Options, parse_budget
from jax_xhost._runtime._call_transfer import CallTransfer
from jax_xhost._runtime._turn import RELEASED, Turn
from jax_xhost._tree._template import ShardingChoice, Template, check_no_dsts, sent_leaves


def receive_without_template(
    direction: Direction,
    dsts: Any,
    sharding: ShardingChoice,
    options: Options,
    tag: Any,
    timeout: Any,
) -> CallTransfer:
    """Like any call that is refused, one with wrong arguments still uses up its turn."""
    session, channels = direction.session, direction.channels()
    turn = Turn(session, b"" if tag is None else _settings.parse_tag(tag), counted=True)
    try:
        check_no_dsts(dsts)
        if options.dst_index is not None or options.accumulate:
            raise TypeError("index and accumulate say how to write into dsts, so pass dsts too")
        parse_budget(options.budget)
        seconds = _settings.timeout_or_default(timeout)
        receive = _Receive(direction, Template(sharding), options)
        if failure := session.native.check(channels, turn.tag):
            raise session.report(failure, None)
        receive.start(turn, seconds)
    except BaseException as error:
        turn.refuse(channels, error)
        raise
    turn.advance()
    return CallTransfer(turn, receive)


class _Receive:
    """It stands in for the prepared call, until there can be one."""

    holds_destinations = True

    def __init__(self, direction: Direction, template: Template, options: Options) -> None:
        self._direction, self._template, self._options = direction, template, options
        self.voters = frozenset(range(len(direction.own_ranks)))
        self._handed_over = threading.Lock()  # Taken for good when the worker is asked.

    def start(self, turn: Turn, timeout: float) -> None:
        def go_on_if_met() -> None:
            met = turn.event.wait(_abi.MET, 0) is True
            if met and self._handed_over.acquire(blocking=False):
                # Not on this thread, which may be a server's, in the middle of another call.
                turn.session.workers.submit(lambda: self._prepare_and_start(turn, timeout))

        turn.returns_dsts = False
        turn.keep(None)
        turn.bind_later(go_on_if_met)
        turn.event.ask(timeout, self._direction.channels())

    def _prepare_and_start(self, turn: Turn, timeout: float) -> None:
        """Whatever goes wrong here becomes the transfer's error, and the peers hear of it."""
        direction = self._direction
        code, why = _abi.PEER_FAILED, "the peer broke the protocol"
        try:
            theirs, _ = direction.read_sender(turn.event.peer_side())
            code, why = _abi.MISMATCH, "no destinations could be made for what was sent"
            dsts = self._template.destinations(theirs.containers, sent_leaves(theirs))
            call = read_call(direction, None, dsts, self._options)
            prepared = direction.session.prepare(call.signature)
            code = _abi.SYSTEM
            prepared.start(turn, call, timeout)
        except BaseException as error:  # Not even the user's SystemExit is to end a worker.
            turn.event.fail(code, printable(f"{why}: {reason_of(error)}"))
        turn.advance()
        if turn.state is RELEASED:  # If it failed meanwhile, starting it may have listed it again.
            turn.session.pending.pop(turn.number, None)
