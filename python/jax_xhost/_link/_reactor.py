"""Waiting for several sockets at once, on a thread that others can wake."""

import contextlib
import selectors
import socket
import time

from jax_xhost._link._wire import open_sockets


class Reactor:
    """Each key of `selector` has as its data the function to call when its socket is ready."""

    def __init__(self) -> None:
        self.selector = selectors.DefaultSelector()
        self._bell, self._rope = socket.socketpair()
        for end in self._bell, self._rope:
            end.setblocking(False)
            open_sockets.add(end)
        self.selector.register(self._bell, selectors.EVENT_READ, lambda: self._bell.recv(4096))

    def wake(self) -> None:
        """Makes the current or the next `poll` return. Any thread may call it, at any time."""
        with contextlib.suppress(OSError):  # It is closed, or has been woken many times.
            self._rope.send(b"!", socket.MSG_NOSIGNAL)

    def poll(self, deadline: float) -> None:
        """Waits for sockets until `time.monotonic()` reaches the deadline, and serves them."""
        for key, _ in self.selector.select(min(deadline - time.monotonic(), 3600)):
            if key.fd in self.selector.get_map():  # An earlier function may have closed it.
                key.data()

    def close(self) -> None:
        self.selector.close()
        self._bell.close()
        self._rope.close()
