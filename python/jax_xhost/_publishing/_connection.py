"""The connection between a subscriber's process 0 and the publisher's, as a loop drives it."""

import contextlib
import selectors
import socket
from collections.abc import Callable

from jax_xhost._link._wire import Steps, Wire
from jax_xhost._publishing._protocol import _codec
from jax_xhost._publishing._protocol._messages import Message, ProtocolError

# A peer that has read nothing while this much was sent to it is disconnected.
_MAX_UNSENT_BYTES = 4 * _codec.MAX_MESSAGE_BYTES


class Connection:
    """Runs a conversation on a wire until that ends or fails, and then closes the wire."""

    def __init__(
        self,
        wire: Wire,
        selector: selectors.BaseSelector,
        on_close: Callable[[Exception | None], None],
    ) -> None:
        self._wire, self._selector = wire, selector
        self._on_close: Callable[[Exception | None], None] | None = on_close
        self._conversation: Steps[None] | None = None
        self._events = selectors.EVENT_READ
        self._failure: OSError | None = None
        selector.register(wire.socket, self._events, self._resume)

    def start(self, conversation: Steps[None]) -> None:
        self._conversation = conversation
        self._resume()

    def send(self, message: Message) -> None:
        """It never fails and never closes. If the wire is broken, the next poll does that."""
        if self._failure:
            return
        try:
            if self._wire.unsent > _MAX_UNSENT_BYTES:
                raise ConnectionError("it does not read what it is sent")
            self._wire.send(_codec.encode(message))
        except OSError as error:
            self._failure = error.with_traceback(None)
            with contextlib.suppress(OSError):
                self._wire.socket.shutdown(socket.SHUT_RDWR)  # Which makes it readable.
        self._watch()

    def close(self, error: Exception | None = None) -> None:
        if on_close := self._on_close:
            # These refer back to this object, and nothing may wait for the garbage collector.
            self._on_close = self._conversation = self._failure = None
            self._selector.unregister(self._wire.socket)
            self._wire.close()
            on_close(error)

    def _resume(self) -> None:
        if not self._conversation:
            return
        if self._failure:
            return self.close(self._failure)
        try:
            self._wire.flush()
            next(self._conversation)
            self._watch()
        except StopIteration:
            self.close()
        except (OSError, ValueError, RuntimeError, ProtocolError) as error:
            self.close(error)

    def _watch(self) -> None:
        events = selectors.EVENT_READ
        if self._wire.unsent:
            events |= selectors.EVENT_WRITE
        if events != self._events and self._on_close:
            self._events = events
            self._selector.modify(self._wire.socket, events, self._resume)
