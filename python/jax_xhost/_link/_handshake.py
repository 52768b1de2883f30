"""The connection on which two jobs meet: each proves that it knows the secret, then they exchange
a few signed messages. No transfer's data travels on it.

    connector: magic, version, nonce      listener: magic, version, nonce
    connector: its proof                  listener: its proof, or zeros

The connector goes first, so a stranger who connects learns nothing to guess the secret against.
"""

import collections
import contextlib
import hmac
import json
import os
import secrets
import selectors
import socket
import struct
import threading
import time
import weakref
from typing import Any

from jax_xhost import _native
from jax_xhost._base._errors import PeerError
from jax_xhost._base._settings import logger

MIN_SECRET = 16
_MAGIC = b"XHOSTLNK"
_GREETING = struct.Struct("<8sI32s")
_PROOF_BYTES = 32
_MAX_MESSAGE = 16 << 20
# These bound what strangers can tie up. A real peer that is dropped connects again.
_GREETING_SECONDS = 10.0
_MAX_GUESTS = 128
_MAX_WAITING = 512

_open_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_in_child() -> None:
    for inherited in list(_open_sockets):
        inherited.close()


os.register_at_fork(after_in_child=_close_in_child)


def parse_secret(secret: object) -> bytes:
    cure = "use one such as secrets.token_hex(16), the same in both jobs"
    if not isinstance(secret, str | bytes):
        raise TypeError(f"secret must be a string or bytes, not {type(secret).__name__}; {cure}")
    if len(secret) < MIN_SECRET:
        raise ValueError(f"the secret must have at least {MIN_SECRET} characters; {cure}")
    return secret.encode(errors="surrogatepass") if isinstance(secret, str) else secret


def _greeting() -> bytes:
    return _GREETING.pack(_MAGIC, _native.PROTOCOL_VERSION, secrets.token_bytes(32))


def _sign(key: bytes, *parts: bytes) -> bytes:
    return hmac.digest(key, b"".join(parts), "sha256")


def _read(connection: socket.socket, size: int, deadline: float) -> bytes:
    data = bytearray()
    while len(data) < size:
        left = deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError("it did not answer")
        connection.settimeout(min(left, 3600))
        with contextlib.suppress(TimeoutError):
            if not (more := connection.recv(min(size - len(data), 1 << 16))):
                raise ConnectionError("it closed the connection")
            data += more
    return bytes(data)


class Wire:
    """An authenticated connection. Its methods raise OSError."""

    def __init__(self, connection: socket.socket, key: bytes, listens: bool) -> None:
        self._connection, self._key, self._listens = connection, key, listens
        self._turn = 0
        self.peer: tuple[str, int] = connection.getpeername()[:2]

    def exchange(self, message: Any, deadline: float) -> Any:
        """Sends plain data and returns the other job's. The connector speaks first."""
        self._turn += 1
        if self._listens:
            answer = self._receive(deadline)
        body = json.dumps(message).encode()
        self._connection.settimeout(_GREETING_SECONDS)
        self._connection.sendall(len(body).to_bytes(4) + self._seal(self._listens, body) + body)
        return answer if self._listens else self._receive(deadline)

    def _seal(self, from_listener: bool, body: bytes) -> bytes:
        return _sign(self._key, bytes([from_listener, self._turn]), body)

    def _receive(self, deadline: float) -> Any:
        head = _read(self._connection, 4 + _PROOF_BYTES, deadline)
        if (size := int.from_bytes(head[:4])) > _MAX_MESSAGE:
            raise ConnectionError("its message is too large")
        body = _read(self._connection, size, deadline)
        if not hmac.compare_digest(head[4:], self._seal(not self._listens, body)):
            raise ConnectionError("its message is not signed with the secret")
        try:
            return json.loads(body)
        except (ValueError, RecursionError):
            raise ConnectionError("its message is malformed") from None

    def close(self) -> None:
        self._connection.close()


def dial(host: str, port: int, secret: bytes, deadline: float) -> Wire:
    """Raises OSError if trying again may help, and PeerError if it will not."""
    patience = min(max(deadline - time.monotonic(), 0.001), _GREETING_SECONDS)
    connection = socket.create_connection((host, port), patience)
    _open_sockets.add(connection)
    try:
        if connection.getsockname() == connection.getpeername():
            raise ConnectionRefusedError("nothing listens there")  # TCP can connect to itself.
        ours = _greeting()
        connection.sendall(ours)
        theirs = _read(connection, len(_MAGIC), deadline)
        if theirs != _MAGIC:
            raise PeerError("is not a jax_xhost listener; check the address")
        theirs += _read(connection, _GREETING.size - len(_MAGIC), deadline)
        if (version := _GREETING.unpack(theirs)[1]) != _native.PROTOCOL_VERSION:
            raise PeerError(
                f"speaks protocol version {version} and this job {_native.PROTOCOL_VERSION}; "
                f"install the same jax-xhost in both"
            )
        connection.sendall(_sign(secret, b"connect", ours, theirs))
        proof = _read(connection, _PROOF_BYTES, deadline)
        if not hmac.compare_digest(proof, _sign(secret, b"listen", ours, theirs)):
            raise PeerError("has another secret; pass the same one to listen and connect")
        return Wire(connection, _sign(secret, b"key", ours, theirs), listens=False)
    except BaseException:
        connection.close()
        raise


class _Guest:
    def __init__(self) -> None:
        self.expires = time.monotonic() + _GREETING_SECONDS
        self.received = b""
        self.ours = _greeting()


class Acceptor:
    """Authenticates all comers at once, on a thread of its own, so that none delays another."""

    def __init__(self, host: str, port: int, secret: bytes) -> None:
        found = socket.getaddrinfo(
            host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        self._server = socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
        self._server.setblocking(False)
        self.address: tuple[str, int] = self._server.getsockname()[:2]
        self._secret = secret
        self._guests: dict[socket.socket, _Guest] = {}  # Oldest first.
        self._waiting: collections.deque[Wire] = collections.deque()
        self._changed = threading.Condition()
        self._closed = False
        self._dropped = 0
        self._selector = selectors.PollSelector()
        self._selector.register(self._server, selectors.EVENT_READ)
        _open_sockets.add(self._server)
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
        _open_sockets.add(connection)
        self._guests[connection] = _Guest()
        self._selector.register(connection, selectors.EVENT_READ)

    def _hear(self, connection: socket.socket) -> None:
        guest = self._guests[connection]
        greeted = len(guest.received) >= _GREETING.size
        wanted = _GREETING.size + greeted * _PROOF_BYTES
        if not (more := connection.recv(wanted - len(guest.received))):
            raise ConnectionError("it closed the connection")
        guest.received += more
        if not _MAGIC.startswith(guest.received[: len(_MAGIC)]):
            raise ConnectionError("it does not speak our protocol")
        if len(guest.received) < wanted:
            return
        theirs, proof = guest.received[: _GREETING.size], guest.received[_GREETING.size :]
        if not greeted:
            connection.sendall(guest.ours)
            if _GREETING.unpack(theirs)[1] != _native.PROTOCOL_VERSION:
                raise ConnectionError("its protocol version differs")
            return
        if not hmac.compare_digest(proof, _sign(self._secret, b"connect", theirs, guest.ours)):
            connection.sendall(bytes(_PROOF_BYTES))
            raise ConnectionError("its secret is wrong")
        connection.sendall(_sign(self._secret, b"listen", theirs, guest.ours))
        wire = Wire(connection, _sign(self._secret, b"key", theirs, guest.ours), listens=True)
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
