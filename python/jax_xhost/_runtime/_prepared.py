"""A prepared call: all the work that calls with one signature share, and the steps that each takes.

Preparing is slow and happens once: it checks the sides, chooses a backend and, inside a job, makes
the plan. `PreparedCall.start` then serves the first such call and the thousandth alike. A fence
depends on which destinations are tied, so it is made when a call first has those ties.
"""

import abc
import functools
from collections.abc import Callable
from typing import Any, Protocol

from jax_xhost import _native
from jax_xhost._memory import _aliasing, _backends, _held
from jax_xhost._memory._aliasing import Ties
from jax_xhost._memory._backend import Rehearsal, Terms
from jax_xhost._memory._fence import Fence
from jax_xhost._memory._held import Held
from jax_xhost._plan._halves import Planned
from jax_xhost._runtime import _lenders
from jax_xhost._runtime._call import Call, Channels, Signature
from jax_xhost._runtime._feed import Feed
from jax_xhost._runtime._late_binding import Heard, LateBinding
from jax_xhost._runtime._session import Session
from jax_xhost._runtime._turn import Turn
from jax_xhost._tree._description import Description


class Scope(Protocol):
    """Whom a call is made with: the processes of this job, or those of a linked one."""

    session: Session
    sends: bool  # Whether the caller passes sources,
    receives: bool  # and whether it passes destinations. Inside a job it passes both.

    def prepare(self, signature: Signature) -> "PreparedCall":
        """Raises if no call with this signature can be right."""

    def channels(self, arrays: Any, dsts: Any) -> Channels:
        """Those of a call that is refused, however wrong it is."""


class PreparedCall(abc.ABC):
    """It holds no array, and any number of threads may start calls of it at once.

    Its two subclasses, for jobs and for links, say where the plan comes from.
    """

    channels: Channels
    voters: frozenset[int]  # The processes of this job that answer `done(everywhere=True)`.
    advice = ""  # For the message of a mismatch or a timeout.

    def __init__(
        self,
        session: Session,
        signature: Signature,
        src: Description | None,
        dst: Description | None,
        gathers: bool,
        marks: tuple[int, int] = (0, 0),
    ) -> None:
        """The descriptions are of the sides that the caller passes, without a call's values."""
        self._session, self._signature, self._src, self._dst = session, signature, src, dst
        self._nccl = any(side.nccl for side in (src, dst) if side)
        sides = (tree.side for tree in (signature.src, signature.dst) if tree)
        self._backend = _backends.choose(signature.staging, self._nccl, *sides)
        self._terms = Terms(session, marks, signature.budget, gathers, signature.streamed)
        self._fence_for = functools.lru_cache(maxsize=4)(functools.partial(_fence, signature))
        self._latest: Heard | None = None  # What the peers said last, and the plan that it gave.
        self._may_guess = self._backend.can_bind_ahead and _is_plain(signature)
        self._holds_sources = bool(signature.src and signature.src.side.held)
        self.holds_destinations = bool(signature.dst and signature.dst.side.held)

    @abc.abstractmethod
    def plan(self, call: Call) -> Planned | None:
        """The call's plan, or None if that takes word from the peers.

        The next three methods serve a call that takes its turn before it has a plan or memory.
        """

    @abc.abstractmethod
    def announce(self, call: Call) -> bytes:
        """What the peers need to hear of this call."""

    @abc.abstractmethod
    def planner(self, call: Call) -> Callable[[bytes], Callable[[bool], Planned]]:
        """A function that reads what the peers announce. It holds none of the call's arrays.

        That raises if they break the protocol, and otherwise returns a function that plans, given
        whether the sources are gathered. This one raises if the two sides disagree.
        """

    @abc.abstractmethod
    def estimate(self, call: Call) -> int:
        """The bytes to show as the call's size until it is planned."""

    def sent(self, call: Call) -> Description | None:
        """The description of this call's sources."""
        if self._src and (call.src_rows.owners or call.manifest):
            return self._src.of_call(call.src_rows, call.manifest)
        return self._src

    def received(self, call: Call) -> Description | None:
        """The description of this call's destinations."""
        if self._dst and call.dst_rows.owners:
            return self._dst.of_call(call.dst_rows, b"")
        return self._dst

    def start(self, turn: Turn, call: Call, timeout: float, blocks: bool = False) -> None:
        """Borrows the sources, claims the destinations, and binds both to the turn.

        With `blocks`, the caller is going to wait for the result anyway.
        """
        planned, stream = self.plan(call), call.stream
        announcement = b"" if planned else self.announce(call)
        # A call that only receives leaves it to a worker to wait for the device.
        waits = blocks or self._holds_sources or stream is not None
        src, dst = self._locate(call, waits)
        memory = self._backend(self._terms, turn.event, self.sent(call), planned)

        # The sources come first: if their computation has failed, nothing is to be consumed.
        feed = None
        if src:
            memory.source_ties = src.ties
            if stream:
                feed = Feed(turn, memory, src, stream)
            elif src.shards:
                memory.borrow(src, None, turn.loans, True)
        if self._session.native.troubled and not turn.event.started:
            self._check_channels(turn, call)
        if dst:
            if dst.addresses and (lenders := _native.Loans.lenders(dst.addresses)):
                self._outwait(lenders, turn, self._turn_taker(turn, call, announcement, timeout))
            memory.claim(dst, self._fence_for(dst.ties))
        if ready := waits or memory.is_ready():
            memory.wait_until_ready()

        turn.keep(memory, self.advice)
        if planned and ready:
            memory.bind(planned, timeout)
        else:
            plan = planned or self.planner(call)
            binding = LateBinding(turn, memory, plan, timeout, self._remember)
            take_turn = self._turn_taker(turn, call, announcement, timeout)
            binding.begin(turn, take_turn, self._latest if ready else None)
            if not ready:
                binding.watch_device(turn)
        if feed:
            feed.run()
        else:
            for sources in memory.batches:
                sources.finish_gathering()

    def warm_up(self, call: Call, planned: Planned | None, connect: Callable[[], None]) -> None:
        """Compiles what `start` would run, and consumes nothing. It connects meanwhile."""
        src, dst = self._locate(call)
        assert src is not None and dst is not None
        batches = [tuple(range(len(src.leaves)))]
        if call.stream:
            batches = [call.stream.ready, *(batch.members for batch in call.stream.batches)]
        self._backend.warm_up(self._terms, Rehearsal(src.tree, batches, dst, planned))
        connect()
        self._fence_for(dst.ties).compile(dst.leaves)

    def _locate(self, call: Call, waits: bool = True) -> tuple[Held | None, Held | None]:
        """The memory of each side, and its ties. Raises if leaves share memory wrongly."""
        src = dst = None
        if tree := self._signature.src:
            if call.stream and call.stream.unattended:
                # Asking for their addresses would wait. Their copies share memory with nothing.
                src = Held(tree, call.sources, [], [])
            else:
                src = _held.locate(tree, call.sources)
        if tree := self._signature.dst:
            # Only by its address can a destination be found to be lent.
            dst = _held.locate(tree, call.destinations, waits or not self._backend.can_copy_lent)
        _held.find_ties(src, dst)
        if src and call.stream and not call.stream.unattended:
            # Outputs of `convert` have no address yet, but one value has one spec.
            src.ties = _aliasing.source_ties(src.tree, src.leaves)
        if (src and src.ties) or (dst and dst.ties):
            self._check_tied_indices(call, src, dst)
        return src, dst

    def _check_tied_indices(self, call: Call, src: Held | None, dst: Held | None) -> None:
        sent, received = self.sent(call), self.received(call)
        if src and sent:
            src.ties = _aliasing.with_equal_indices(src.ties, sent)
        if dst:
            for side in filter(None, (sent, received)):
                _aliasing.check_tied_indices(dst.ties, side)

    def _check_channels(self, turn: Turn, call: Call) -> None:
        """Raises the error of a channel that has failed, before anything is consumed."""
        if failure := self._session.native.check(self.channels, turn.tag):
            raise self._session.report(failure, call.dsts, self.advice)

    def _outwait(self, lenders: list[int], turn: Turn, take_turn: Callable[[], None]) -> None:
        """Gives the sends that still read the destinations a chance to end."""
        only_receives = not any(sends for _, sends in self.channels)
        _lenders.outwait(lenders, turn, take_turn, only_receives, self._backend.can_copy_lent)

    def _turn_taker(
        self, turn: Turn, call: Call, announcement: bytes, timeout: float
    ) -> Callable[[], None]:
        """A function that takes the call's place on its channels, ahead of its memory."""
        if not self.channels:
            return lambda: None
        marks, size = self._terms.marks, self.estimate(call)
        return functools.partial(
            turn.event.take_turn, timeout, marks, self.channels, self._nccl, announcement, size
        )

    def _remember(self, heard: Heard) -> None:
        """Peers mostly say the same again, and then the core can bind the next call by itself."""
        if self._may_guess:
            self._latest = None if heard.planned.pages.selections else heard


def _fence(signature: Signature, ties: Ties) -> Fence:
    assert signature.dst is not None
    return Fence(signature.dst, ties, commits=signature.src is not None)


def _is_plain(signature: Signature) -> bool:
    """Whether its calls differ only in their memory, all of which can be lent to the core."""
    trees = [tree for tree in (signature.src, signature.dst) if tree]
    return (
        not (signature.src_owners or signature.dst_owners or signature.streamed)
        and not any(tree.side.host for tree in trees)
        and (signature.src is None or signature.src.side.borrowable)
    )
