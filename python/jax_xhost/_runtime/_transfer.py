"""A transfer that has started."""

import math
from typing import TYPE_CHECKING, Any

from jax.profiler import TraceAnnotation

from jax_xhost._base import _abi
from jax_xhost._base._errors import Failure, TransferError
from jax_xhost._memory._buffers import Consumed, Event, Loans

if TYPE_CHECKING:
    from jax_xhost._runtime._session import Session

_BAR_INTERVAL = 0.1


class Transfer:
    """This process's part of a call. It advances by itself, and dropping it cancels nothing."""

    __slots__ = (
        "_destinations",
        "_event",
        "_id",
        "_noted",
        "_result",
        "_returned",
        "_session",
        "_sources",
        "_tag",
        "_waiters",
    )

    def __init__(
        self,
        session: "Session",
        number: int,
        tag: str,
        event: Event,
        sources: Loans | None,
        destinations: Consumed | None,
    ) -> None:
        self._session, self._id, self._tag, self._event = session, number, tag, event
        self._sources, self._destinations = sources, destinations
        self._result: Any = None
        self._returned = False
        self._noted = False  # Whether the session has been told of its failure.
        self._waiters = 0

    def result(self) -> Any:
        """The destinations, with the sources' values. It does not wait for outgoing bytes.

        On CPU it waits for the incoming bytes. On GPU it waits for the sender's call, and makes the
        compute stream wait for the bytes.
        """
        if not self._returned:
            self._await(_abi.RECEIVED, "jax_xhost.result")
            if self._destinations is not None:
                self._result = self._destinations.hand_back(self._event)
            self._returned = True
        return self._result

    def wait(self, progress: bool = False) -> None:
        """Blocks until this process's sends and receives have ended, and raises if they failed."""
        if progress:
            self._draw_bar()
        self._await(_abi.ENDED, "jax_xhost.wait")
        self._refresh()

    def done(self) -> bool:
        """Whether they have ended here, well or badly. It never blocks."""
        ended = self._event.wait(_abi.ENDED, 0) is not False
        if ended:
            self._refresh()
        return ended

    def progress(self) -> tuple[int, int]:
        """The bytes that this process has sent, received and copied, and their total."""
        return self._event.progress()

    def cancel(self) -> Any:
        """Gives back the destinations, unchanged, if no byte has moved. Otherwise returns None.

        The peer gets a `PeerError`. On GPU, only a tagged transfer can be cancelled.
        """
        if self._returned and self._destinations is not None and self._destinations.tree.side.held:
            return None
        if not self._event.cancel():
            return None
        self._refresh()
        # A link's send has no destinations, and None would say that it was too late.
        return () if self._destinations is None else self._destinations.as_they_are()

    def __repr__(self) -> str:
        done, total = self.progress()
        return f"<Transfer tag={self._tag or None!r}, {done} of {total} bytes>"

    def _draw_bar(self) -> None:
        from tqdm.auto import tqdm

        self._waiters += 1
        try:
            with tqdm(desc="jax_xhost", unit="B", unit_scale=True, total=self.progress()[1]) as bar:
                ended = False
                while not ended:
                    ended = self._event.wait(_abi.ENDED, _BAR_INTERVAL) is not False
                    done, bar.total = self.progress()
                    bar.update(done - bar.n)
        finally:
            self._waiters -= 1

    def _await(self, stage: int, span: str) -> None:
        self._waiters += 1
        try:
            if TraceAnnotation.is_enabled():
                with TraceAnnotation(span, tag=self._tag):
                    outcome = self._event.wait(stage, math.inf)
            else:
                outcome = self._event.wait(stage, math.inf)
            if isinstance(outcome, tuple):
                raise self._error(outcome)
        finally:
            self._waiters -= 1

    def _error(self, failure: Failure) -> TransferError:
        """The error to raise, which then counts as reported."""
        self._noted = True
        self._refresh()
        kept = None if self._returned else self._destinations
        return self._session.report(failure, kept and kept.as_they_are())

    def _refresh(self, log: bool = True) -> None:
        """Settles it, if it has ended. Any Python thread may call this, at any time.

        Several may at once. Each waits for the one that is ahead, or its caller could go on to
        donate a source that is still lent, or to miss an error.
        """
        outcome = self._event.wait(_abi.ENDED, 0)
        if outcome is False:
            return
        session = self._session
        if outcome is not True:
            with session.settling:
                if not self._noted:
                    session.note_failure(self, outcome)
                    self._noted = True
            if log:
                session.write_log()
            if self._event.wait(_abi.RELEASED, 0) is False:
                return
        if (sources := self._sources) is not None:
            with session.settling:
                sources.clear()
            self._sources = None
        session.pending.pop(self._id, None)
