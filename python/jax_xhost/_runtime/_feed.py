"""Makes the batches of a `Stream` one after another, and drops each once it has left."""

import math
import time
from typing import Any

import jax

from jax_xhost import _native
from jax_xhost._base import _abi, _workers
from jax_xhost._base._errors import reason_of
from jax_xhost._memory import _backends, _held
from jax_xhost._memory._backend import CallMemory
from jax_xhost._memory._held import Held
from jax_xhost._runtime._call import Stream
from jax_xhost._runtime._turn import Turn
from jax_xhost._tree._trees import plain_part


def abandon(turn: Turn, error: BaseException) -> None:
    """Fails a call whose further batches nobody will make."""
    turn.event.fail(_abi.SYSTEM, f"making its sources failed: {reason_of(error)}")


class Feed:
    """The caller makes the batches, and borrows them unless it leaves that to a worker.

    Any thread may supply them, once the call is bound.
    """

    def __init__(self, turn: Turn, memory: CallMemory, src: Held, stream: Stream) -> None:
        """Borrows the first batch: the leaves that exist already."""
        self._turn, self._memory, self._tree, self._stream = turn, memory, src.tree, stream
        self._made: list[_native.Loans] = []  # Of the batches that have not been seen to leave.
        turn.loans.add(self._made, ())
        ready = [src.tree.plain(src.leaves, i) for i in stream.ready]
        self._borrow(stream.ready, ready, turn.loans, given=True)

    def run(self) -> None:
        """Makes the other batches, within the budget. If it raises, `abandon` the call."""
        turn, stream = self._turn, self._stream
        self._memory.supply()
        if stream.unattended:
            self._leave_to_a_worker()
            return
        turn.waiters = 1  # The caller will hear of a failure, so it is not to be logged.
        size = 0
        for batch in stream.batches:
            if self._made and self._drop_made(waits=size + batch.size > stream.budget):
                size = 0
            # Once the call has failed, only the other processes' collectives still need batches.
            if not stream.collective and turn.event.wait(_abi.RELEASED, 0) is not False:
                return
            self._add(batch.members, batch.make())
            size += batch.size

    def _leave_to_a_worker(self) -> None:
        [batch] = self._stream.batches
        arrays, began = batch.make(), time.monotonic()

        def send_if_ready() -> float | None:
            if self._turn.event.wait(_abi.RELEASED, 0) is not False:
                return None
            try:
                if not all(array.is_ready() for array in arrays if array is not None):
                    return _workers.pause_after(time.monotonic() - began)
                self._add(batch.members, arrays)
            except Exception as error:
                abandon(self._turn, error)
            return None

        self._turn.session.workers.submit(send_if_ready)

    def _add(self, members: tuple[int, ...], arrays: list[Any]) -> None:
        self._made.append(loans := _native.Loans(self._turn.number))
        self._borrow(members, arrays, loans, given=False)
        self._memory.supply()

    def _borrow(
        self, members: tuple[int, ...], arrays: list[Any], loans: _native.Loans, given: bool
    ) -> None:
        if _backends.blocks(self._tree.side):
            jax.block_until_ready(arrays)  # Unlike asking for an address, this releases the GIL.
        held = _held.locate(plain_part(self._tree, members), arrays)
        if held.shards:
            loans.add(arrays, ())
            self._memory.borrow(held, members, loans, given)

    def _drop_made(self, waits: bool) -> bool:
        """Drops the batches made so far if they have left, or never will, and says whether."""
        turn = self._turn
        if not turn.event.bound:
            if not waits:
                return False
            turn.wait(_abi.MET)
            turn.advance()
        self._memory.supply()
        if not self._memory.drain(turn.wait, math.inf if waits else 0):
            return False
        self._memory.batches.clear()  # Some are left only if the call has failed.
        self._made.clear()
        return True
