"""What the medium itself can do: one thread's `memcpy`, and a plain TCP socket.

Both work on the memory of JAX arrays, so they meet the same page sizes as every other method.
"""

import ctypes
import socket

import jax

from jax_xhost.cli.bench import _data
from jax_xhost.cli.bench._cases import Case
from jax_xhost.cli.bench._data import Leaves
from jax_xhost.cli.bench._method import Context, Method, Unavailable


def _memory(array: jax.Array) -> memoryview:
    raw = (ctypes.c_char * array.nbytes).from_address(array.unsafe_buffer_pointer())
    return memoryview(raw).cast("B")


def connect(context: Context, congestion_control: bytes | None = None) -> socket.socket:
    """This process's end of a blocking connection to its peer, with `TCP_NODELAY`."""
    with socket.socket(socket.AF_INET6 if ":" in context.host else socket.AF_INET) as end:
        # An accepted connection inherits the options.
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        problem = None
        try:
            if congestion_control:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, congestion_control)
        except OSError as error:
            problem = f"the kernel refuses that congestion control: {error.strerror}"
        context.require(problem)
        end.bind((context.host, 0))
        if context.serves:
            end.listen()
        address = context.ranks.gather(end.getsockname()[:2])[context.peer]
        if context.serves:
            return end.accept()[0]
        end.connect(tuple(address))
        return end.dup()


class _RawBytes(Method):
    def __init__(self, context: Context, case: Case) -> None:
        super().__init__(context, case)
        if jax.default_backend() != "cpu":
            raise Unavailable("it is a ceiling for host memory only")
        self._dsts = _data.destinations(case)
        self._into = _memory(self._dsts[0])

    def load(self, sources: Leaves) -> None:
        self._sources = sources  # Keeps the memory alive.
        self._from = _memory(sources[0])

    def received(self) -> Leaves | None:
        return self._dsts


class Memcpy(_RawBytes):
    """A round trip is two copies in the serving process, while the other one sleeps."""

    def __init__(self, context: Context, case: Case) -> None:
        super().__init__(context, case)
        self._copies = context.serves

    def send(self) -> None:
        if self._copies:
            self._into[:] = self._from

    receive = send

    def received(self) -> Leaves | None:
        return self._dsts if self._copies else None


class Socket(_RawBytes):
    """One blocking connection with `TCP_NODELAY`, and otherwise the system's settings."""

    congestion_control: bytes | None = None

    def __init__(self, context: Context, case: Case) -> None:
        super().__init__(context, case)
        self._socket = connect(context, self.congestion_control)

    def send(self) -> None:
        self._socket.sendall(self._from)

    def receive(self) -> None:
        rest = self._into
        while (count := self._socket.recv_into(rest, 0, socket.MSG_WAITALL)) < len(rest):
            if count == 0:
                raise ConnectionError("the peer closed the plain socket")
            rest = rest[count:]

    def close(self) -> None:
        self._socket.close()


class CubicSocket(Socket):
    """The same with CUBIC, which on loopback is faster than a system default of BBR."""

    congestion_control = b"cubic"
