"""Admits samplers, keeps their weights current, and shares requests out among them.

The pool has no thread. Whichever thread waits for answers advances it, under its lock. In a
trainer of several processes all must make the same calls on each link, so every decision here
rests on what they have agreed: `accept`, and the samplers' states.
"""

import collections
import concurrent.futures
import contextlib
import dataclasses
import logging
import threading
from collections.abc import Sequence
from typing import Any, NoReturn

from jax_xhost import Listener, TransferError, TransferTimeout
from jax_xhost.tunix import _agreement
from jax_xhost.tunix import _messages as m
from jax_xhost.tunix._remote_sampler import RemoteSampler, State

logger = logging.getLogger("jax_xhost")

# How soon a new sampler or a missed deadline is noticed. An answer is noticed at once.
_POLL_SECONDS = 0.05
# More would outlast more bad luck, and let a batch that crashes samplers take more of them down.
_MAX_ATTEMPTS = 5
# How long a frozen sampler can hold up `close`, against how late a busy one may hear of it.
_STOP_SECONDS = 5.0


@dataclasses.dataclass(eq=False)
class _Task:
    request: m.Encoded
    outcome: concurrent.futures.Future[Any] = dataclasses.field(
        default_factory=concurrent.futures.Future
    )
    attempts: int = 0


class SamplerPool:
    def __init__(self, listener: Listener, timeout: float | None, answer_timeout: float) -> None:
        self._listener, self._timeout, self._answer_timeout = listener, timeout, answer_timeout
        self._lock = threading.Lock()
        self._changed = threading.Event()
        self._samplers: list[RemoteSampler] = []
        self._queue: collections.deque[_Task] = collections.deque()
        self._running: dict[RemoteSampler, _Task] = {}
        self._sync: m.Sync | None = None
        # An outage is the loss of all the samplers that there were at the previous one, whether or
        # not others have joined meanwhile. They are counted from the last answer to a request.
        self._outages = 0
        self._survivors: set[RemoteSampler] = set()
        self._last_loss = ""
        self._closed = False

    def names(self) -> list[str]:
        """The samplers that have fetched weights. It takes no lock, so it never waits."""
        return [sampler.name for sampler in list(self._samplers) if sampler.version]

    def count(self) -> int:
        """The number of samplers, with those that were waiting to be admitted."""
        with self._lock:
            self._advance()
            return len(self._samplers)

    def announce(self, sync: m.Sync) -> None:
        """Has the samplers fetch a version, and gives later requests only to those that have it."""
        with self._lock:
            self._sync = sync
            self._advance()

    def run(self, requests: Sequence[m.Request]) -> list[Any]:
        """Returns the answer to each request, in their order."""
        tasks = [_Task(m.encode(request)) for request in requests]
        with self._lock:
            self._queue.extend(tasks)
        try:
            while True:
                with self._lock:
                    self._changed.clear()
                    self._advance()
                    values = [task.outcome.result() for task in tasks if task.outcome.done()]
                    if len(values) == len(tasks):
                        return values
                    if self._outages > _MAX_ATTEMPTS:
                        self._give_up(TransferError, "one sampler after another joins and fails")
                    if not self._samplers:
                        self._wait_for_sampler()
                        continue
                self._changed.wait(_POLL_SECONDS)
        finally:
            with self._lock:
                for task in tasks:
                    task.outcome.cancel()  # After an error, nobody wants the other answers.

    def close(self) -> None:
        self._closed = True
        self._listener.close()  # This ends a wait for a sampler, which holds the lock.
        with self._lock:
            samplers, self._samplers = self._samplers, []
            stop = m.encode(m.Stop())
            concurrent.futures.wait([sampler.tell(stop, _STOP_SECONDS) for sampler in samplers])
            for sampler in samplers:
                sampler.close()

    def check_open(self) -> None:
        if self._closed:
            raise ValueError("this rollout engine is closed; Tunix closes it when train() ends")

    def _advance(self) -> None:
        self.check_open()
        states = _agreement.highest([sampler.state() for sampler in self._samplers])
        for sampler, state in zip(list(self._samplers), map(State, states), strict=True):
            if state is State.ANSWERED:
                self._take_answer(sampler)
            elif state in (State.LOST_BEFORE_REQUEST, State.LOST_AT_WORK):
                self._drop(sampler, sampler.failure, at_work=state is State.LOST_AT_WORK)
        with contextlib.suppress(TransferTimeout):
            while True:
                self._admit(0)
        for sampler in self._samplers:
            if sampler.idle:
                self._give_work(sampler)

    def _admit(self, timeout: float | None) -> None:
        link = self._listener.accept(timeout)
        self._samplers.append(RemoteSampler(link, self._answer_timeout, self._changed))
        logger.info("the sampler %s has joined", link.peer_name)

    def _give_work(self, sampler: RemoteSampler) -> None:
        assert self._sync
        while self._queue and self._queue[0].outcome.done():
            self._queue.popleft()
        if sampler.version < self._sync.version:
            sampler.ask(m.encode(self._sync))
        elif self._queue:
            task = self._running[sampler] = self._queue.popleft()
            sampler.ask(task.request)

    def _take_answer(self, sampler: RemoteSampler) -> None:
        answer, task = sampler.take_answer(), self._running.pop(sampler, None)
        if task is not None:
            self._outages = 0
        if task is None and isinstance(answer.value, int):
            sampler.version = answer.value
        elif task is None:
            self._drop(sampler, f"it could not take the weights: {answer.error}", at_work=False)
        elif task.outcome.cancelled():
            pass
        elif answer.error is None:
            task.outcome.set_result(answer.value)
        else:
            error = RuntimeError(f"the rollout of the sampler {sampler.name} raised {answer.error}")
            task.outcome.set_exception(error)

    def _drop(self, sampler: RemoteSampler, reason: str, at_work: bool) -> None:
        self._samplers.remove(sampler)
        sampler.close()
        self._survivors.discard(sampler)
        if not self._survivors:
            self._outages += 1
            self._survivors = set(self._samplers)
        self._last_loss = f"the sampler {sampler.name} is lost: {reason}"
        task = self._running.pop(sampler, None)
        if task is None or task.outcome.cancelled():
            logger.warning("%s", self._last_loss)
            return
        logger.warning("%s; its prompts go to another", self._last_loss)
        task.attempts += at_work
        if task.attempts < _MAX_ATTEMPTS:
            self._queue.appendleft(task)
            return
        self._outages = 0
        task.outcome.set_exception(
            TransferError(
                f"{_MAX_ATTEMPTS} samplers were lost while they worked on the same prompts; lower "
                f"batch_size or raise answer_timeout. Last of all, {self._last_loss}"
            )
        )

    def _wait_for_sampler(self) -> None:
        address = self._listener.address
        logger.warning("the trainer has no sampler, and waits for one to join at %s", address)
        try:
            self._admit(self._timeout)
        except TransferTimeout as timeout:
            self._give_up(
                TransferTimeout,
                f"the trainer has no sampler, and {timeout}; start a job that calls "
                f"jax_xhost.tunix.serve with that address and the same secret",
            )

    def _give_up(self, kind: type[TransferError], why: str) -> NoReturn:
        """Fails the requests of all threads, so that they do not wait one after the other."""
        error = kind(f"{why}. Last of all, {self._last_loss}" if self._last_loss else why)
        self._outages = 0
        while self._queue:
            if not (outcome := self._queue.popleft().outcome).done():
                outcome.set_exception(error)
        raise error from None
