"""The connection on which two jobs meet: each proves that it knows the secret, then they exchange
a few signed messages. No transfer's data travels on it.

    connector: magic, version, nonce      listener: magic, version, nonce
    connector: its proof                  listener: its proof, or zeros

The connector goes first, so a stranger who connects learns nothing to guess the secret against.
The first messages say whether to encrypt. They are signed like all others, so nobody in between can
change that choice, and if either job makes it the rest travels in TLS.
"""

import contextlib
import hmac
import json
import os
import secrets
import socket
import struct
import time
import weakref
from typing import Any

from jax_xhost import _native
from jax_xhost._base._errors import PeerError
from jax_xhost._link._addresses import peer_of

MIN_SECRET = 16
MAGIC = b"XHOSTLNK"
GREETING = struct.Struct("<8sI32s")
PROOF_BYTES = 32
_MAX_MESSAGE = 16 << 20
_SLICE = 1 << 16
GREETING_SECONDS = 10.0

open_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _close_in_child() -> None:
    for inherited in list(open_sockets):
        inherited.close()


os.register_at_fork(after_in_child=_close_in_child)


def parse_secret(secret: object) -> bytes:
    cure = "use one such as secrets.token_hex(16), the same in both jobs"
    if not isinstance(secret, str | bytes):
        raise TypeError(f"secret must be a string or bytes, not {type(secret).__name__}; {cure}")
    if len(secret) < MIN_SECRET:
        raise ValueError(f"the secret must have at least {MIN_SECRET} characters; {cure}")
    return secret.encode(errors="surrogatepass") if isinstance(secret, str) else secret


def greeting() -> bytes:
    return GREETING.pack(MAGIC, _native.PROTOCOL_VERSION, secrets.token_bytes(32))


def sign(key: bytes, *parts: bytes) -> bytes:
    return hmac.digest(key, b"".join(parts), "sha256")


def _read_some(connection: socket.socket, limit: int, deadline: float) -> bytes:
    while (left := deadline - time.monotonic()) > 0:
        connection.settimeout(min(left, 3600))
        with contextlib.suppress(TimeoutError):
            if not (data := connection.recv(min(limit, _SLICE))):
                raise ConnectionError("it closed the connection")
            return data
    raise TimeoutError("it did not answer")


def _read(connection: socket.socket, size: int, deadline: float) -> bytes:
    data = bytearray()
    while len(data) < size:
        data += _read_some(connection, size - len(data), deadline)
    return bytes(data)


class Wire:
    """An authenticated connection. Its methods raise OSError."""

    def __init__(self, connection: socket.socket, key: bytes, listens: bool) -> None:
        self._connection, self._key, self._listens = connection, key, listens
        self._turn = 0
        self._tls: _native.Tls | None = None
        self._decrypted = bytearray()
        self.peer = peer_of(connection)
        # TLS writes twice in a row, and the second would wait for a delayed acknowledgement.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def encrypt(self, deadline: float) -> None:
        """From here on, messages travel in TLS. Both ends call it between the same two of them."""
        if self._tls:
            return
        self._tls = _native.Tls(sign(self._key, b"tls"), not self._listens)
        self._decrypted += self._tls.decrypt(b"")
        self._send(b"")
        while not self._tls.ready:
            self._decrypt_more(self._tls, deadline)
            self._send(b"")

    def exchange(self, message: Any, deadline: float) -> Any:
        """Sends plain data and returns the other job's. The connector speaks first."""
        self._turn += 1
        if self._listens:
            answer = self._receive(deadline)
        body = json.dumps(message).encode()
        self._send(len(body).to_bytes(4) + self._seal(self._listens, body) + body)
        return answer if self._listens else self._receive(deadline)

    def _send(self, data: bytes) -> None:
        self._connection.settimeout(GREETING_SECONDS)
        self._connection.sendall(self._tls.encrypt(data) if self._tls else data)

    def _decrypt_more(self, tls: _native.Tls, deadline: float) -> None:
        self._decrypted += tls.decrypt(_read_some(self._connection, _SLICE, deadline))

    def _take(self, size: int, deadline: float) -> bytes:
        if not self._tls:
            return _read(self._connection, size, deadline)
        while len(self._decrypted) < size:
            self._decrypt_more(self._tls, deadline)
        data = bytes(self._decrypted[:size])
        del self._decrypted[:size]
        return data

    def _seal(self, from_listener: bool, body: bytes) -> bytes:
        return sign(self._key, bytes([from_listener, self._turn]), body)

    def _receive(self, deadline: float) -> Any:
        head = self._take(4 + PROOF_BYTES, deadline)
        if (size := int.from_bytes(head[:4])) > _MAX_MESSAGE:
            raise ConnectionError("its message is too large")
        body = self._take(size, deadline)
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
    patience = min(max(deadline - time.monotonic(), 0.001), GREETING_SECONDS)
    connection = socket.create_connection((host, port), patience)
    open_sockets.add(connection)
    try:
        if connection.getsockname() == connection.getpeername():
            raise ConnectionRefusedError("nothing listens there")  # TCP can connect to itself.
        ours = greeting()
        connection.sendall(ours)
        theirs = _read(connection, len(MAGIC), deadline)
        if theirs != MAGIC:
            raise PeerError("is not a jax_xhost listener; check the address")
        theirs += _read(connection, GREETING.size - len(MAGIC), deadline)
        if (version := GREETING.unpack(theirs)[1]) != _native.PROTOCOL_VERSION:
            raise PeerError(
                f"speaks protocol version {version} and this job {_native.PROTOCOL_VERSION}; "
                f"install the same jax-xhost in both"
            )
        connection.sendall(sign(secret, b"connect", ours, theirs))
        proof = _read(connection, PROOF_BYTES, deadline)
        if not hmac.compare_digest(proof, sign(secret, b"listen", ours, theirs)):
            raise PeerError("has another secret; pass the same one to listen and connect")
        return Wire(connection, sign(secret, b"key", ours, theirs), listens=False)
    except BaseException:
        connection.close()
        raise
