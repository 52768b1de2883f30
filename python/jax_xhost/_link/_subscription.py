"""A subscriber's standing with its publisher: the line that it keeps up, and what it has heard."""

import contextlib
import itertools
import math
import threading
from typing import Any

from jax_xhost._base import _settings
from jax_xhost._base._errors import PeerError, TransferError, printable
from jax_xhost._base._settings import logger
from jax_xhost._link import _line
from jax_xhost._link._acceptor import Acceptor
from jax_xhost._link._addresses import address_to_dial, join_address
from jax_xhost._link._consensus import GRACE_SECONDS, Interrupted, deadline_after
from jax_xhost._link._crew import Crew
from jax_xhost._link._handshake import GREETING_SECONDS, Wire
from jax_xhost._link._line import Line
from jax_xhost._link._server import Server, in_background


class Subscription:
    """Its attributes change under `changed`. All but the line are known to process 0 alone."""

    def __init__(self, address: str, key: bytes, relays: bool) -> None:
        self._host, self._port = address_to_dial(address, "publisher")
        self.address, self.key = printable(address.strip()), key
        self.crew = Crew("subscriber")
        self.changed = threading.Condition()
        self.line: Line | None = None
        self.generation = 0  # Of the line. It is the same in all processes.
        self.obstacle: Exception = ConnectionError("it has not answered yet")
        self.newest: int | None = None
        self.specs: list[Any] | None = None
        # By fetch: the line and the attempt in which it has asked, and the answer.
        self.grants: dict[int, tuple[Line, int, list[Any] | None]] = {}
        self.relay = Server(self.crew, _refuse_notes, lambda: None) if relays else None
        self.relay_address: str | None = None
        self._thread = in_background("subscriber", self._keep)

    def _keep(self) -> None:
        consensus, pause = self.crew.consensus("connecting"), 0.01

        def await_end(_: list[Any]) -> None:
            with self.changed:
                while self.line and not self.line.ended and not self.crew.ended:
                    self.changed.wait(1)

        with contextlib.suppress(TransferError):  # The crew has ended.
            for generation in itertools.count(1):
                consensus.decide(None, await_end, math.inf)
                if self.line:
                    self.line.close()
                if self.crew.ended:
                    return
                try:
                    self._connect(generation)
                    pause = 0.01
                except (Interrupted, OSError, TransferError, ValueError) as error:
                    with self.changed:
                        self.obstacle = error.with_traceback(None)
                        self.changed.notify_all()
                        self.changed.wait_for(lambda: self.crew.ended, pause)
                    pause = min(2 * pause, 0.5)

    def _dial(self) -> Wire:
        try:
            return _line.dial(self._host, self._port, self.key, GREETING_SECONDS)
        except PeerError as error:
            raise PeerError(f"{self.address} {error}") from None

    def _connect(self, generation: int) -> None:
        consensus = self.crew.consensus(f"joining {generation}")
        line = Line(consensus, False, self._dial, deadline_after(GRACE_SECONDS), self._on_note)
        if self.relay and self.crew.leads and not self.relay_address:
            self._listen(self.relay, line)
        with self.changed:
            self.line, self.generation = line, generation
            self.obstacle = ConnectionError("the publisher has gone")
            self.changed.notify_all()
        line.listen()
        if self.crew.ended:
            line.close()
        elif self.crew.leads:
            line.tell("watch")

    def _listen(self, relay: Server, line: Line) -> None:
        """On the interface that reaches the publisher."""
        host, _ = _settings.split_address(line.link._session.stats()["listen_address"])
        settings = _settings.current()
        for port in settings.ports or (0,):
            with contextlib.suppress(OSError):
                relay.listen(
                    acceptor := Acceptor("" if settings.advertise else host, port, self.key)
                )
                self.relay_address = join_address(*acceptor.address)
                return
        logger.warning("this subscriber cannot relay, for want of a port; add to JAX_XHOST_PORTS")

    def _on_note(self, line: Line, note: list[Any] | None) -> None:
        with self.changed:
            match note:
                case None:
                    pass
                case ["newest", int(version), list() | None as specs]:
                    self.newest, self.specs = version, self.specs if specs is None else specs
                case [
                    "grant",
                    int(fetch),
                    int(attempt),
                    int(version),
                    str() | None,
                    [str(), int()],
                    int(),
                ]:
                    self.newest = version if self.newest is None else max(version, self.newest)
                    if self.grants.get(fetch) == (line, attempt, None):
                        self.grants[fetch] = line, attempt, note[3:]
                case _:
                    raise ValueError("an unknown note")
            self.changed.notify_all()
        if note and note[0] == "newest":
            line.tell("watch")

    def live_line(self) -> Line | None:
        """Raises if there is none, and waiting for one will not help."""
        if self.crew.ended:
            raise TransferError(f"this subscriber can fetch no more: {self.crew.ended}")
        if self.line and not self.line.ended:
            return self.line
        if isinstance(self.obstacle, PeerError | ValueError):
            raise type(self.obstacle)(str(self.obstacle))
        return None

    def close(self) -> None:
        self.crew.close()
        with self.changed:
            self.changed.notify_all()
        if self.line:
            self.line.close()
        if self.relay:
            self.relay.close()
        self._thread.join(1)


def _refuse_notes(line: Line, note: list[Any] | None) -> None:
    if note is not None:
        raise ValueError("a note that only a publisher or its subscriber takes")
