"""Transfers between two separate jobs."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

from jax.profiler import TraceAnnotation

from jax_xhost import _native
from jax_xhost._base import _compat, _settings
from jax_xhost._base._errors import reason_of
from jax_xhost._link import _notes
from jax_xhost._link._notes import CALL, REFUSED, Note
from jax_xhost._link._pairing import Call, Pairing
from jax_xhost._memory import _aliasing, _buffers, _cuda
from jax_xhost._memory._buffers import Destinations, Sources
from jax_xhost._plan._pages import Index, Pages, parse_axis, parse_index
from jax_xhost._plan._plan import Plan, check_addable, plan_call
from jax_xhost._runtime import _session, _staging
from jax_xhost._runtime._calls import follow, parse_accumulate, submit
from jax_xhost._runtime._session import Session
from jax_xhost._runtime._transfer import Transfer
from jax_xhost._tree import _trees
from jax_xhost._tree._flatten import flatten
from jax_xhost._tree._tiling import Ints
from jax_xhost._tree._trees import Tree

# A call's memory at this end: whether its sources are to be gathered during the launch, what it
# holds, and what is left to do once there is a plan.
_Memory = tuple[bool, Sources | None, Destinations | None, Callable[[Plan, Pages], None] | None]


class Link:
    """A connection to another job, from `connect` or `Listener.accept`.

    Every process of both jobs makes every call, whether or not it holds a shard. Neither job needs
    to know the other's shardings.
    """

    def __init__(
        self, session: Session, first_rank: int, peers: range, names: Sequence[str]
    ) -> None:
        self._session, self._first_rank = session, first_rank
        self._pairing = Pairing(session, peers, names)
        session.anteroom = self._pairing

    def send(
        self,
        arrays: Any,
        *,
        index: Index | None = None,
        axis: int = 0,
        tag: str | None = None,
        timeout: float | None = None,
    ) -> Transfer:
        """Starts to send the arrays, or their entries at `index`. The transfer's result is None."""
        with TraceAnnotation("jax_xhost.send"):
            return self._start(True, arrays, index, axis, False, tag, timeout)

    def receive(
        self,
        dsts: Any,
        *,
        index: Index | None = None,
        axis: int = 0,
        accumulate: bool = False,
        tag: str | None = None,
        timeout: float | None = None,
    ) -> Transfer:
        """Starts to receive into `dsts`, or into their entries at `index`, and consumes them."""
        with TraceAnnotation("jax_xhost.receive"):
            return self._start(False, dsts, index, axis, accumulate, tag, timeout)

    def close(self) -> None:
        """Lets sends end under their timeouts, cancels unmatched receives, and disconnects."""
        self._session.close(flush=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._session.close(flush=not isinstance(error, KeyboardInterrupt))

    def _start(
        self,
        sends: bool,
        given: Any,
        index: Any,
        axis: Any,
        accumulate: Any,
        tag: Any,
        timeout: Any,
    ) -> Transfer:
        if not _compat.not_tracing():
            raise _trees.refuse_tracing("Link.send" if sends else "Link.receive")
        _session.refuse_if_forked()
        session = self._session
        if session.closed:
            raise ValueError("this link is closed; connect again")
        tag = _settings.parse_tag(tag)
        failure = None
        try:
            timeout = _settings.timeout_or_default(timeout)
            axis, accumulate = parse_axis(axis), parse_accumulate(accumulate)
            tree, leaves = flatten(given, "arrays" if sends else "dsts")
            if accumulate:
                check_addable(tree.side)
            if index is not None:
                index = parse_index(index, "index", tree.side, axis, sends or accumulate)
            side = _notes.shifted(tree.side, self._first_rank)
            note = Note(
                CALL, sends, tag, side, None if index is None else index.tolist(), axis, accumulate
            )
            _notes.check_size(side, len(note.index or ()))
            _session.reap_all()
            if failure := self._pairing.check(sends, tag):
                raise session.report(failure, None if sends else given)
            memory = self._lend(tree, leaves, note, index) if sends else self._consume(tree, leaves)
        except BaseException as error:
            refusal = Call(Note(REFUSED, sends, tag, reason=reason_of(error)))
            self._pairing.post(refusal, failure=failure)
            raise

        gathers, sources, destinations, finish = memory
        call = Call(note, timeout, _local_bytes(tree, index, axis))
        number = call.number = next(session.numbers)

        def launch(theirs: Note, receipt: list[_native.Event]) -> None:
            plan, pages = self._plan(*((note, theirs) if sends else (theirs, note)), gathers)
            if finish:
                finish(plan, pages)
            submit(receipt, number, tag, timeout, session, plan, pages, sources, destinations)

        call.launch = launch
        started = Transfer(session, number, tag, call, sources, destinations)
        self._pairing.post(call, started)
        return follow(started, 0)

    def _plan(self, src: Note, dst: Note, gathers: bool) -> tuple[Plan, Pages]:
        assert src.side is not None and dst.side is not None
        axes = {note.axis for note in (src, dst) if note.index is not None}
        if len(axes) > 1:
            raise ValueError(f"the sender passed axis={src.axis} and the receiver axis={dst.axis}")
        plan = plan_call(
            src.side,
            dst.side,
            self._session.here,
            max(axes, default=0),
            bool(axes),
            gathers,
            dst.accumulate,
            "link",
        )
        return plan, plan.plain_pages or plan.axis.select(
            src.index, dst.index, dst.accumulate, plan.selectors
        )

    def _lend(self, tree: Tree, leaves: list[Any], note: Note, index: Ints | None) -> _Memory:
        session, gathers = self._session, index is not None
        held = tree.held_shards(leaves)
        addresses = _compat.addresses(held)
        ties = _aliasing.source_ties(tree, leaves) if len(set(addresses)) < len(addresses) else ()
        if tree.side.platform != "cuda":
            sources = _buffers.borrow_on_host(tree, held, addresses, ties, gathers)
            if (gathers or not tree.side.borrowable) and not self._pairing.is_awaited(
                True, note.tag
            ):
                assert note.side is not None
                _staging.copy_on_host(session, note.side, sources, index, note.axis)
                gathers = False
            return gathers, sources, None, None

        _cuda.prepare(session.native, session.here.rank)
        sources, shard_of = _staging.hold_on_gpu(session, tree, leaves, ties, index, note.axis)

        def finish(plan: Plan, pages: Pages) -> None:
            cut = _cuda.borrow(session.native, session.here.rank, tree, shard_of, ties, plan, pages)
            sources.holds = (sources.holds, cut.holds)
            sources.addresses, sources.streams = cut.addresses, cut.streams

        return gathers, sources, None, finish

    def _consume(self, tree: Tree, leaves: list[Any]) -> _Memory:
        session = self._session
        ties, addresses = _buffers.claim(tree, leaves)
        if tree.side.platform != "cuda":
            return False, None, Destinations(tree, leaves, ties, addresses, wait=True), None
        _cuda.prepare(session.native, session.here.rank)
        fenced = _cuda.Destinations(tree, leaves, ties, addresses)
        return (
            False,
            None,
            fenced,
            lambda plan, pages: fenced.expose(session.native, session.here.rank, plan, pages),
        )


def _local_bytes(tree: Tree, index: Ints | None, axis: int) -> int:
    """An estimate, for `progress()` before there is a plan."""
    if index is None:
        return tree.side.local_bytes
    return sum(
        math.prod(leaf.shard_shape)
        * len(leaf.devices)
        * leaf.bits
        * len(index)
        // (8 * leaf.shape[axis % leaf.ndim])
        for leaf in tree.side.leaves
        if not leaf.empty
    )
