"""`listen` and `connect`: how two separate jobs find each other."""

import contextlib
import socket
import time
from typing import Any, Self

from jax_xhost._base import _settings
from jax_xhost._base._errors import PeerError, TransferTimeout, printable
from jax_xhost._base._settings import logger
from jax_xhost._link import _handshake
from jax_xhost._link._addresses import address_to_dial
from jax_xhost._link._consensus import GRACE_SECONDS, Consensus, Interrupted, deadline_after
from jax_xhost._link._joining import join
from jax_xhost._link._link import Link
from jax_xhost._link._names import parse_name
from jax_xhost._link._waiting_room import ANSWER, ENTER, WaitingRoom
from jax_xhost._link._wire import Wire
from jax_xhost._runtime import _lifecycle


class Listener:
    """Accepts links from other jobs. Get one from `listen`. It is a context manager.

    Attributes:
        address: What other jobs pass to `connect`. It has the real port if you asked for port 0,
            and one of this host's addresses if you listen on all of them.
    """

    def __init__(self, address: str, secret: str | bytes, name: str | None = None) -> None:
        _settings.split_address(address)
        credentials = _handshake.parse_secret(secret, "link")
        self._name = parse_name(name)
        _lifecycle.refuse_if_forked()
        self._consensus = Consensus()
        self._room: WaitingRoom | None = None
        self._closed = False

        def bind(_: list[Any]) -> str:
            self._room = WaitingRoom(address, credentials)
            self._room.start()
            return self._room.acceptor.address

        try:
            _lifecycle.closers.append(self.close)
            deadline = deadline_after(_settings.current().timeout)
            self.address: str = self._consensus.decide(None, bind, deadline)
        except BaseException:
            self.close()
            raise

    def accept(self, timeout: float | None = None) -> Link:
        """Waits for another job to connect, and returns the link to it.

        Every process of this job calls it. All get the link in the same call, so each call first
        waits until all have made it, for up to the configured timeout.

        Args:
            timeout: The most seconds to wait for a job, or 0 to poll. By default it is the
                configured timeout.

        Raises:
            TransferTimeout: No job has connected in time. You can call it again.
        """
        seconds = _settings.timeout_or_default(timeout, polls=True)
        deadline = deadline_after(seconds)
        # A process that gave up on another would be out of step with it from then on.
        together = deadline_after(max(seconds, _settings.current().timeout))

        def check_open() -> None:
            if self._closed:
                raise ValueError("this listener is closed; call listen again")

        def take() -> Wire:
            assert self._room is not None
            while wire := self._room.take(deadline):
                try:
                    wire.write(ENTER)
                    return wire
                except OSError:
                    wire.close()
            check_open()
            if obstacle := self._room.acceptor.obstacle:
                raise TransferTimeout(
                    f"a job has connected to {self.address}, but could not be taken within "
                    f"{seconds:g} s: {obstacle}"
                )
            raise TransferTimeout(f"no job connected to {self.address} within {seconds:g} s")

        _lifecycle.refuse_if_forked()
        while True:
            check_open()
            try:
                return join(self._consensus, True, self._name, take, together)
            except Interrupted as error:
                logger.info("a job went away while it was connecting: %s", error)

    def close(self) -> None:
        """Stops listening. Links that it has accepted stay open."""
        with contextlib.suppress(ValueError):
            _lifecycle.closers.remove(self.close)
            self._closed = True
            if self._room:
                self._room.close()

    def __repr__(self) -> str:
        return f"<Listener on {self.address}, {'closed' if self._closed else 'open'}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def listen(address: str, *, secret: str | bytes, name: str | None = None) -> Listener:
    """Lets other jobs link to this one. Every process of this job calls it; process 0 listens.

    Args:
        address: "host:port" or "[::1]:port". Port 0 picks a free one.
        secret: At least 16 characters, known to both jobs. It authenticates them, and keys the
            encryption if either has asked for that.
        name: What other jobs call this one. By default, process 0's "host:pid".
    """
    return Listener(address, secret, name)


class _Caller:
    """Process 0's side of `connect`, up to the moment at which the listener accepts it."""

    def __init__(self, address: str, secret: str | bytes, timeout: float | None) -> None:
        self._address, self._target = address, address_to_dial(address, "listener")
        self._credentials = _handshake.parse_secret(secret, "link")
        self._seconds = _settings.timeout_or_default(timeout)
        self.deadline = deadline_after(self._seconds)
        self.obstacle = ""
        self._wire: Wire | None = None

    def wait_in_line(self, _: list[Any]) -> bool:
        """Whether it may enter. If not, it has been called up, and the next call answers."""
        try:
            if self._wire:
                self._wire.write(ANSWER)
            else:
                self._wire = self._dial()
            return self._wire.run(self._wire.read(1), self.deadline) == ENTER
        except TransferTimeout:
            raise
        except OSError as error:
            raise Interrupted(str(error)) from None

    def wire(self) -> Wire:
        assert self._wire
        return self._wire

    def hang_up(self) -> None:
        if self._wire:
            self._wire.close()
        self._wire = None

    def _dial(self) -> Wire:
        pause = 0.01
        while (left := self.deadline - time.monotonic()) > 0:
            try:
                patience = min(left, _handshake.GREETING_SECONDS)
                self._wire = wire = Wire(socket.create_connection(self._target, patience), False)
                wire.run(_handshake.authenticate_listener(wire, self._credentials), self.deadline)
                return wire
            except PeerError as error:
                raise PeerError(f"{printable(self._address)} {error}") from None
            except OSError as error:
                self.obstacle = str(error)
                self.hang_up()
            time.sleep(min(pause, left))
            pause = min(2 * pause, 0.5)
        raise TransferTimeout(
            f"could not link to {printable(self._address)} within {self._seconds:g} s "
            f"({self.obstacle}); check that the other job calls listen and accept there, and that "
            f"its firewall lets that port in"
        )


def connect(
    address: str, *, secret: str | bytes, timeout: float | None = None, name: str | None = None
) -> Link:
    """Links this job to one that has called `listen`. Every process of this job calls it.

    It keeps trying until the other job has accepted, so the two may start in either order.

    Args:
        address: The listener's "host:port" or "[::1]:port".
        secret: The secret that the listener was given.
        timeout: The most seconds to keep trying. By default it is the configured timeout.
        name: What the other job calls this one. By default, process 0's "host:pid".

    Raises:
        TransferTimeout: The other job has not accepted in time.
        PeerError: Its secret or its protocol version differs.
    """
    caller, name = _Caller(address, secret, timeout), parse_name(name)
    _lifecycle.refuse_if_forked()
    consensus = Consensus()
    while True:
        try:
            # Each step takes all processes, so the listener gets no answer while one is stopped.
            while not consensus.decide(None, caller.wait_in_line, caller.deadline):
                pass
            return join(consensus, False, name, caller.wire, deadline_after(GRACE_SECONDS))
        except Interrupted as error:
            caller.obstacle = str(error)
        finally:
            caller.hang_up()
