"""Takes connections on a port and authenticates them, all at once, so that none delays another."""

import dataclasses
import errno
import functools
import math
import selectors
import time
from collections.abc import Callable

from jax_xhost._base import _settings
from jax_xhost._base._errors import printable
from jax_xhost._base._settings import logger
from jax_xhost._link._addresses import host_to_dial, join_address, open_server
from jax_xhost._link._handshake import GREETING_SECONDS, Credentials, authenticate_connector
from jax_xhost._link._wire import Steps, Wire, open_sockets

# This bounds what strangers can tie up. A real peer that is dropped connects again.
_MAX_GUESTS = 128
_PAUSE_SECONDS = 0.05  # After which it tries again to accept, when the system has refused.


@dataclasses.dataclass
class _Guest:
    steps: Steps[None]
    expires: float


class Acceptor:
    """Its owner's thread selects on `selector`, calls each ready key's data, and calls `tick`.

    Attributes:
        address: For other jobs to dial.
        obstacle: Why it cannot take connections at the moment, or "".
    """

    def __init__(
        self,
        address: str,
        credentials: Credentials,
        selector: selectors.BaseSelector,
        on_authenticated: Callable[[Wire], None],
    ) -> None:
        host, port = _settings.split_address(address)
        try:
            self._server = open_server("" if host == "*" else host, port)
        except OSError as error:
            raise OSError(
                f"cannot listen on {printable(address)}: {error}; use an address of process 0's "
                f"host and a free port, or port 0"
            ) from None
        open_sockets.add(self._server)
        self._server.setblocking(False)
        bound, port = self._server.getsockname()[:2]
        self.address = join_address(host_to_dial(bound), port)
        self.obstacle = ""
        self._credentials, self._selector = credentials, selector
        self._on_authenticated = on_authenticated
        self._guests: dict[Wire, _Guest] = {}  # Oldest first.
        self._dropped = 0
        self._listen_at = 0.0  # When to watch the port. Infinite while it does.

    def tick(self) -> float:
        """Drops guests that are overdue. Returns the time by which to call it again."""
        now = time.monotonic()
        if now >= self._listen_at:
            self._listen_at = math.inf
            self._selector.register(self._server, selectors.EVENT_READ, self._accept)
        for wire, guest in list(self._guests.items()):
            if guest.expires > now and len(self._guests) <= _MAX_GUESTS:
                return min(guest.expires, self._listen_at)
            self._drop(wire, "it stayed silent")
        return self._listen_at

    def close(self) -> None:
        self._server.close()
        for wire in self._guests:
            wire.close()
        self._guests.clear()

    def _accept(self) -> None:
        try:
            connection, _ = self._server.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:
            return self._pause(error)
        self.obstacle = ""
        wire = Wire(connection, listens=True)
        steps = authenticate_connector(wire, self._credentials)
        next(steps)
        self._guests[wire] = _Guest(steps, time.monotonic() + GREETING_SECONDS)
        self._selector.register(
            connection, selectors.EVENT_READ, functools.partial(self._hear, wire)
        )

    def _pause(self, error: OSError) -> None:
        cure = "; raise ulimit -n, or close links" if error.errno == errno.EMFILE else ""
        if not self.obstacle:
            logger.warning("cannot take a connection on %s: %s%s", self.address, error, cure)
        self.obstacle = f"{error}{cure}"
        self._selector.unregister(self._server)
        self._listen_at = time.monotonic() + _PAUSE_SECONDS

    def _hear(self, wire: Wire) -> None:
        try:
            next(self._guests[wire].steps)
        except OSError as error:
            self._drop(wire, str(error))
        except StopIteration:
            self._selector.unregister(wire.socket)
            del self._guests[wire]
            self._on_authenticated(wire)

    def _drop(self, wire: Wire, why: str) -> None:
        self._selector.unregister(wire.socket)
        del self._guests[wire]
        wire.close()
        self._dropped += 1
        if self._dropped.bit_count() == 1:  # So that a port scan cannot flood the log.
            logger.warning(
                "dropped a connection to the listener: %s (%d so far)", why, self._dropped
            )
