"""One sampler as the trainer sees it: a link, with at most one request under way."""

import enum
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from jax_xhost import Link, Transfer, TransferError
from jax_xhost.tunix import _messages as m

_MAX_ERROR_LENGTH = 2000


class State(enum.IntEnum):
    """If the trainer's processes see different states, the highest one counts."""

    IDLE = 0
    ANSWERED = 1
    WORKING = 2
    LOST_BEFORE_REQUEST = 3
    LOST_AT_WORK = 4


class RemoteSampler:
    """It sets `changed` whenever a transfer ends, and is otherwise used under its pool's lock."""

    def __init__(self, link: Link, answer_timeout: float, changed: threading.Event) -> None:
        self.name = link.peer_name
        self.version = 0  # Of the weights that it has. The first that is published is 1.
        self.failure = "another process of this job has lost it"
        self._link, self._answer_timeout, self._changed = link, answer_timeout, changed
        self._transfers: list[Transfer] = []
        self._sent: Future[Any] | None = None
        self._answer: Future[Any] | None = None
        self._deadline = math.inf

    @property
    def idle(self) -> bool:
        return self._sent is None

    def ask(self, request: m.Encoded) -> None:
        """Starts a request. A failure shows in `state`, so that all processes can agree on it."""
        self._transfers, self._deadline = [], time.monotonic() + self._answer_timeout
        self._sent = self.tell(request, self._answer_timeout)
        # The deadline is kept here, since the link would warn of a stall in each long generation.
        self._answer = self._start(lambda: self._link.receive(sharding="host", timeout=math.inf))

    def tell(self, request: m.Encoded, timeout: float) -> Future[Any]:
        return self._start(lambda: self._link.send(request, timeout=timeout))

    def _start(self, start: Callable[[], Transfer]) -> Future[Any]:
        try:
            transfer = start()
        except TransferError as error:
            future: Future[Any] = Future()
            future.set_exception(error)
        else:
            self._transfers.append(transfer)
            future = transfer.future()
        future.add_done_callback(lambda _: self._changed.set())
        return future

    def state(self) -> State:
        if self._sent is None or self._answer is None:
            return State.IDLE
        if self._answer.done() and not self._answer.exception():
            return State.ANSWERED
        taken = self._sent.done() and not self._sent.exception()
        errors = [f.exception() for f in (self._sent, self._answer) if f.done() and f.exception()]
        if errors:
            self.failure = str(errors[0])
        elif time.monotonic() > self._deadline:
            self.failure = f"it has not answered within answer_timeout, {self._answer_timeout:g} s"
        else:
            return State.WORKING
        return State.LOST_AT_WORK if taken else State.LOST_BEFORE_REQUEST

    def take_answer(self) -> m.Answer:
        """Returns the answer, with an error's text made harmless, and leaves the sampler idle."""
        assert self._answer
        data, self._sent, self._answer = self._answer.result(), None, None
        try:
            answer = m.decode(data)
        except ValueError as error:
            return m.Answer(error=str(error))
        if not isinstance(answer, m.Answer):
            return m.Answer(error="it sent a request in place of an answer")
        if answer.error is None:
            return m.Answer(answer.value)
        text = str(answer.error)[:_MAX_ERROR_LENGTH]
        return m.Answer(error="".join(c if c.isprintable() else " " for c in text))

    def close(self) -> None:
        for transfer in self._transfers:
            transfer.cancel()  # Or closing would wait for a frozen sampler to take its request.
        self._link.close()
