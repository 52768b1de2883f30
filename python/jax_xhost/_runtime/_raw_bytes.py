"""The library's own bytes, from one process's host memory to another's, with no JAX array."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from jax_xhost import _native
from jax_xhost._base import _abi, _settings
from jax_xhost._runtime._session import Session
from jax_xhost._runtime._turn import Turn


class RawTransfer:
    """The session keeps its memory alive for as long as the core uses it."""

    def __init__(self, turn: Turn, data: NDArray[np.uint8]) -> None:
        self._turn, self._data = turn, data

    def done(self) -> bool:
        return self._turn.event.wait(_abi.ENDED, 0) is not False

    def progress(self) -> tuple[int, int]:
        return self._turn.event.progress()

    def wait(self) -> NDArray[np.uint8]:
        """Returns the bytes, or raises a `TransferError`."""
        self._turn.reach(_abi.ENDED)
        self._turn.advance()
        return self._data


class RawChannels:
    """Between two processes, sends and receives with one tag match in order."""

    def __init__(
        self,
        session: Session,
        tag: bytes,
        subject: str,
        counted: bool,
        timeout: float | None = None,
    ) -> None:
        """Both ends must give the same `subject`. Only what is `counted` shows in `stats()`."""
        self._session, self._tag, self._subject, self._counted = session, tag, subject, counted
        self._timeout = _settings.timeout_or_default(timeout)

    def send(self, peer: int, values: NDArray[Any]) -> RawTransfer:
        """The values must be contiguous, and must not change until it has ended."""
        return self._start(peer, values.reshape(-1).view(np.uint8), sends=True)

    def receive(self, peer: int, size: int) -> RawTransfer:
        return self._start(peer, np.empty(size, np.uint8), sends=False)

    def _start(self, peer: int, data: NDArray[np.uint8], sends: bool) -> RawTransfer:
        own, other = self._session.here.rank << _abi.PROCESS_SHIFT, peer << _abi.PROCESS_SHIFT
        ends = [own, other, 0, -1] if sends else [other, own, -1, 0]
        # One piece, with the columns of `_plan._pieces`: all of one buffer.
        pieces = np.array([[*ends, -1, 0, 0, -1, len(data)]], np.int64)
        buffers = _native.Buffers(data.shape, (1,), True, False, _abi.COPY, b"")
        leaf = _native.LeafProgram(pieces, 8, 0, buffers, buffers)
        channels, description = [(peer, sends)], f"{self._subject}: {len(data)} bytes"
        program = _native.Program([(leaf, 0, 0, 0, 0)], channels, description, False)
        turn, address = Turn(self._session, self._tag, None, self._counted), [data.ctypes.data]
        try:
            turn.loans.add(data, ())
            turn.keep(None)
            turn.event.bind(
                self._timeout, (0, 0), program, address, address, (), (0, 0, 0), (), (), ()
            )
        except BaseException as error:
            turn.refuse(channels, error)
            raise
        return RawTransfer(turn, data)
