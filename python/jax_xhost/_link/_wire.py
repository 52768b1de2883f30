"""The connection on which two jobs meet. It carries signed messages, and no transfer's data.

Nothing here blocks except `Wire.run`. What must wait for the peer is a generator, which yields
whenever it needs more bytes, so one thread can serve many wires.
"""

import contextlib
import hmac
import json
import os
import select
import socket
import time
import weakref
from collections.abc import Generator
from typing import Any, TypeAlias, TypeVar

from jax_xhost import _native

_Result = TypeVar("_Result")
# Resume it when the socket is readable. It raises OSError if the connection fails.
Steps: TypeAlias = Generator[None, None, _Result]

SIGNATURE_BYTES = 32
_MAX_MESSAGE_BYTES = 32 << 20
_SLICE = 1 << 16

# A forked child must not keep these open, or it would hide this process's death from its peers.
open_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_in_child() -> None:
    for inherited in list(open_sockets):
        inherited.close()


os.register_at_fork(after_in_child=_close_in_child)


def sign(key: bytes, *parts: bytes) -> bytes:
    return hmac.digest(key, b"".join(parts), "sha256")


class Wire:
    """
    Attributes:
        key: Signs the messages. The handshake sets it.
    """

    def __init__(self, connection: socket.socket, listens: bool) -> None:
        self.socket, self.listens, self.key = connection, listens, b""
        self._incoming, self._outgoing = bytearray(), bytearray()
        self._sent = self._received = 0  # Messages.
        self._tls: _native.Tls | None = None
        open_sockets.add(connection)
        connection.setblocking(False)
        # TLS writes twice in a row, and the second would wait for a delayed acknowledgement.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # An idle wire learns within a minute that its peer's host has gone without a word.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 20)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 4)

    def close(self) -> None:
        self.socket.close()

    # Bytes.

    @property
    def unsent(self) -> int:
        """Bytes that wait for `flush`, which is due when the socket is writable."""
        return len(self._outgoing)

    def write(self, data: bytes) -> None:
        self._outgoing += self._tls.encrypt(data) if self._tls else data
        self.flush()

    def flush(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while self._outgoing:
                del self._outgoing[: self.socket.send(self._outgoing, socket.MSG_NOSIGNAL)]

    def read(self, size: int) -> Steps[bytes]:
        while len(self._incoming) < size:
            yield from self._read_more()
        data = bytes(self._incoming[:size])
        del self._incoming[:size]
        return data

    def _read_more(self) -> Steps[None]:
        yield
        with contextlib.suppress(BlockingIOError):
            if not (data := self.socket.recv(_SLICE)):
                raise ConnectionError("it closed the connection")
            self._incoming += self._tls.decrypt(data) if self._tls else data

    def encrypt(self) -> Steps[None]:
        """From here on, all travels in TLS. Both ends call it between the same two messages."""
        self._tls = _native.Tls(sign(self.key, b"tls"), not self.listens)
        self._incoming = bytearray(self._tls.decrypt(bytes(self._incoming)))
        self.write(b"")
        while not self._tls.ready:
            yield from self._read_more()
            self.write(b"")

    # Messages.

    def send(self, body: bytes) -> None:
        self._sent += 1
        self.write(len(body).to_bytes(4) + self._signature(self.listens, self._sent, body) + body)

    def receive(self) -> Steps[bytes]:
        head = yield from self.read(4 + SIGNATURE_BYTES)
        if (size := int.from_bytes(head[:4])) > _MAX_MESSAGE_BYTES:
            raise ConnectionError("its message is too large")
        body = yield from self.read(size)
        self._received += 1
        expected = self._signature(not self.listens, self._received, body)
        if not hmac.compare_digest(head[4:], expected):
            raise ConnectionError("its message is not signed with the secret")
        return body

    def _signature(self, from_listener: bool, number: int, body: bytes) -> bytes:
        return sign(self.key, bytes([from_listener]), number.to_bytes(8), body)

    def exchange(self, message: Any) -> Steps[Any]:
        """Sends plain data and returns the other job's. The connector speaks first."""
        if self.listens:
            answer = yield from self.receive()
        self.send(json.dumps(message).encode())
        if not self.listens:
            answer = yield from self.receive()
        try:
            return json.loads(answer)
        except (ValueError, RecursionError):
            raise ConnectionError("its message is malformed") from None

    def run(self, steps: Steps[_Result], deadline: float) -> _Result:
        """Blocks until the steps are taken and all is sent. At the deadline it raises OSError."""
        try:
            while True:
                next(steps)
                self._await(select.POLLIN, deadline)
        except StopIteration as end:
            result: _Result = end.value
        while self._outgoing:
            self._await(select.POLLOUT, deadline)
        return result

    def _await(self, events: int, deadline: float) -> None:
        if (left := deadline - time.monotonic()) <= 0:
            raise TimeoutError("it did not answer")
        poll = select.poll()
        poll.register(self.socket, events | (select.POLLOUT if self._outgoing else 0))
        poll.poll(min(left, 3600) * 1000)
        self.flush()
