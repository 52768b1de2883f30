"""The listening end of the handshake."""

import collections
import contextlib
import hmac
import selectors
import socket
import threading
import time

from jax_xhost import _native
from jax_xhost._base._settings import logger
from jax_xhost._link._addresses import host_to_dial, open_server
from jax_xhost._link._handshake import (
    GREETING,
    GREETING_SECONDS,
    MAGIC,
    PROOF_BYTES,
    Wire,
    greeting,
    open_sockets,
    sign,
)

# These bound what strangers can tie up. A real peer that is dropped connects again.
_MAX_GUESTS = 128
_MAX_WAITING = 512


class _Guest:
    def __init__(self) -> None:
        self.expires = time.monotonic() + GREETING_SECONDS
        self.received = b""
        self.ours = greeting()


class Acceptor:
    """Authenticates all comers at once, on a thread of its own, so that none delays another."""

    def __init__(self, host: str, port: int, secret: bytes) -> None:
        self._server = open_server(host, port)
        self._server.setblocking(False)
        bound, port = self._server.getsockname()[:2]
        self.address: tuple[str, int] = host_to_dial(bound), port  # For other jobs to dial.
        self._secret = secret
        self._guests: dict[socket.socket, _Guest] = {}  # Oldest first.
        self._waiting: collections.deque[Wire] = collections.deque()
        self._changed = threading.Condition()
        self._closed = False
        self._dropped = 0
        self._selector = selectors.PollSelector()
        self._selector.register(self._server, selectors.EVENT_READ)
        open_sockets.add(self._server)
        self._thread = threading.Thread(target=self._run, name="jax_xhost listener", daemon=True)
        self._thread.start()

    def take(self, deadline: float) -> Wire | None:
        """The job that has waited longest, or None at the deadline or when closed."""
        with self._changed:
            while (
                not self._waiting and not self._closed and (left := deadline - time.monotonic()) > 0
            ):
                self._changed.wait(min(left, 3600))
            return self._waiting.popleft() if self._waiting else None

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        with contextlib.suppress(OSError):
            self._server.shutdown(socket.SHUT_RDWR)  # Wakes the thread.
        self._thread.join()
        for leftover in (self._server, *self._guests):
            leftover.close()
        while self._waiting:
            self._waiting.pop().close()

    def _run(self) -> None:
        while not self._closed:
            oldest = next(iter(self._guests), None)
            left = None if oldest is None else self._guests[oldest].expires - time.monotonic()
            if (
                oldest is not None
                and left is not None
                and (left <= 0 or len(self._guests) > _MAX_GUESTS)
            ):
                self._drop(oldest, "it stayed silent")
                continue
            for key, _ in self._selector.select(left):
                assert isinstance(key.fileobj, socket.socket)
                if key.fileobj is self._server:
                    self._admit()
                    continue
                try:
                    self._hear(key.fileobj)
                except BlockingIOError:
                    pass
                except OSError as error:
                    self._drop(key.fileobj, str(error))

    def _admit(self) -> None:
        try:
            connection, _ = self._server.accept()
        except OSError:
            time.sleep(0 if self._closed else 0.01)  # Out of descriptors, perhaps.
            return
        connection.setblocking(False)
        open_sockets.add(connection)
        self._guests[connection] = _Guest()
        self._selector.register(connection, selectors.EVENT_READ)

    def _hear(self, connection: socket.socket) -> None:
        guest = self._guests[connection]
        greeted = len(guest.received) >= GREETING.size
        wanted = GREETING.size + greeted * PROOF_BYTES
        if not (more := connection.recv(wanted - len(guest.received))):
            raise ConnectionError("it closed the connection")
        guest.received += more
        if not MAGIC.startswith(guest.received[: len(MAGIC)]):
            raise ConnectionError("it does not speak our protocol")
        if len(guest.received) < wanted:
            return
        theirs, proof = guest.received[: GREETING.size], guest.received[GREETING.size :]
        if not greeted:
            connection.sendall(guest.ours)
            if (version := GREETING.unpack(theirs)[1]) != _native.PROTOCOL_VERSION:
                raise ConnectionError(
                    f"it speaks protocol version {version} and this job {_native.PROTOCOL_VERSION}"
                )
            return
        if not hmac.compare_digest(proof, sign(self._secret, b"connect", theirs, guest.ours)):
            connection.sendall(bytes(PROOF_BYTES))
            raise ConnectionError("its secret is wrong")
        connection.sendall(sign(self._secret, b"listen", theirs, guest.ours))
        wire = Wire(connection, sign(self._secret, b"key", theirs, guest.ours), listens=True)
        self._selector.unregister(connection)
        del self._guests[connection]
        with self._changed:
            if len(self._waiting) == _MAX_WAITING:
                self._waiting.popleft().close()
            self._waiting.append(wire)
            self._changed.notify()

    def _drop(self, connection: socket.socket, why: str) -> None:
        self._selector.unregister(connection)
        del self._guests[connection]
        connection.close()
        self._dropped += 1
        if self._dropped.bit_count() == 1:  # So that a port scan cannot flood the log.
            logger.warning(
                "dropped a connection to the listener: %s (%d so far)", why, self._dropped
            )
