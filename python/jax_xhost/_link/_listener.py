"""`listen` and `connect`: how two separate jobs find each other."""

import contextlib
import time
from typing import Any, Self

from jax_xhost._base import _settings
from jax_xhost._base._errors import PeerError, TransferTimeout, printable
from jax_xhost._base._settings import logger
from jax_xhost._link import _handshake
from jax_xhost._link._acceptor import Acceptor
from jax_xhost._link._addresses import address_to_dial, join_address
from jax_xhost._link._consensus import Consensus, Interrupted, deadline_after
from jax_xhost._link._handshake import Wire
from jax_xhost._link._joining import join
from jax_xhost._link._link import Link
from jax_xhost._runtime import _lifecycle


def open_acceptor(address: str, key: bytes) -> Acceptor:
    host, port = _settings.split_address(address)
    try:
        return Acceptor("" if host == "*" else host, port, key)
    except OSError as error:
        raise OSError(
            f"cannot listen on {printable(address)}: {error}; use an address of process 0's host "
            f"and a free port, or port 0"
        ) from None


class Listener:
    """Takes links from other jobs. Get one from `listen`.

    Attributes:
        address: What other jobs pass to `connect`, with the real port if 0 was asked for, and
            one of this host's addresses if all were.
    """

    def __init__(self, address: str, secret: str | bytes) -> None:
        _settings.split_address(address)
        key = _handshake.parse_secret(secret)
        _lifecycle.refuse_if_forked()
        self._consensus = Consensus()
        self._acceptor: Acceptor | None = None
        self._closed = False

        def bind(_: list[Any]) -> str:
            self._acceptor = open_acceptor(address, key)
            return join_address(*self._acceptor.address)

        self.address: str = self._consensus.decide(
            None, bind, deadline_after(_settings.current().timeout)
        )
        _lifecycle.closers.append(self.close)

    def accept(self, timeout: float | None = None) -> Link:
        """Waits for another job to connect. Every process of this job calls it.

        It can be polled, with a timeout of 0 too. All processes get the link in the same call, so
        each call first waits until all have made it, for up to the configured timeout.
        """
        seconds = _settings.timeout_or_default(timeout, polls=True)
        deadline = deadline_after(seconds)
        # A process that gave up on another would be out of step with it from then on.
        together = deadline_after(max(seconds, _settings.current().timeout))

        def check_open() -> None:
            if self._closed:
                raise ValueError("this listener is closed; call listen again")

        def take() -> Wire:
            assert self._acceptor is not None
            if wire := self._acceptor.take(deadline):
                return wire
            check_open()
            raise TransferTimeout(f"no job connected to {self.address} within {seconds:g} s")

        _lifecycle.refuse_if_forked()
        while True:
            check_open()
            try:
                return join(self._consensus, True, take, together)
            except Interrupted as error:
                logger.info("a job went away while it was connecting: %s", error)

    def close(self) -> None:
        """Stops listening. Links that it has accepted stay open."""
        with contextlib.suppress(ValueError):
            _lifecycle.closers.remove(self.close)
            self._closed = True
            if self._acceptor:
                self._acceptor.close()

    def __repr__(self) -> str:
        return f"<Listener on {self.address}, {'closed' if self._closed else 'open'}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def listen(address: str, *, secret: str | bytes) -> Listener:
    """Lets other jobs link to this one. Every process of this job calls it; process 0 listens.

    Args:
        address: "host:port" or "[::1]:port". Port 0 picks a free one.
        secret: At least 16 characters, known to both jobs. It authenticates them, and keys the
            encryption if either has asked for that.
    """
    return Listener(address, secret)


def connect(address: str, *, secret: str | bytes, timeout: float | None = None) -> Link:
    """Links this job to the one listening at `address`. Every process of this job calls it.

    It keeps trying until the other job has accepted or `timeout` seconds have passed.
    """
    host, port = address_to_dial(address, "listener")
    key = _handshake.parse_secret(secret)
    seconds = _settings.timeout_or_default(timeout)
    _lifecycle.refuse_if_forked()
    deadline = deadline_after(seconds)
    consensus = Consensus()
    obstacle = ""

    def dial() -> Wire:
        nonlocal obstacle
        pause = 0.01
        while (left := deadline - time.monotonic()) > 0:
            try:
                return _handshake.dial(host, port, key, deadline)
            except PeerError as error:
                raise PeerError(f"{printable(address)} {error}") from None
            except OSError as error:
                obstacle = str(error)
            time.sleep(min(pause, left))
            pause = min(2 * pause, 0.5)
        raise TransferTimeout(
            f"could not link to {printable(address)} within {seconds:g} s ({obstacle}); check that "
            f"the other job calls listen and accept there, and that its firewall lets that port in"
        )

    while True:
        try:
            return join(consensus, False, dial, deadline)
        except Interrupted as error:
            obstacle = str(error)
