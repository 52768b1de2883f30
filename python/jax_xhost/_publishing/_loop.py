"""The thread that a publisher or a subscriber has in each process.

It owns the sockets and the links, feeds the protocol's state machines, and delivers what they send.
"""

import abc
import collections
import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Protocol, TypeVar

from jax_xhost._base import _settings, _workers
from jax_xhost._base._errors import reason_of
from jax_xhost._base._settings import logger
from jax_xhost._link._names import host_id
from jax_xhost._link._reactor import Reactor
from jax_xhost._publishing._data_links import DataLinks
from jax_xhost._publishing._job_channel import JobChannel
from jax_xhost._publishing._protocol import _codec
from jax_xhost._publishing._protocol import _messages as m
from jax_xhost._publishing._protocol._fetch_leader import BEAT_SECONDS
from jax_xhost._publishing._protocol._member import Member
from jax_xhost._publishing._stalls import Stall, StallWarnings

_Result = TypeVar("_Result")

# More steps between two looks at the sockets save system calls; fewer answer peers sooner.
_STEPS_PER_POLL = 32
# A signal handler may close from under a lock, such as a log handler's, for which the loop waits.
_JOIN_SECONDS = 30
_HELD_UP_SECONDS = 1.0  # While there are deadlines to keep, turns are far closer than this.


def own_profile(rank: int) -> m.Profile:
    settings = _settings.current()
    return m.Profile(rank, host_id(), settings.encrypt, settings.transport == "rdma")


class Leader(Protocol):
    """Process 0's state: a `Coordinator` or a `FetchLeader`."""

    outbox: collections.deque[tuple[int, m.Message]]

    def from_member(self, report: m.Report, now: float) -> None: ...
    def step(self, now: float) -> bool: ...
    def tick(self, now: float) -> None: ...


class Loop(abc.ABC):
    """
    Attributes:
        member, leader: The state. Other threads touch it only inside `between_steps`.
        ended: Why the loop has stopped, or "".
        after_step: Functions for the loop to call once it holds no lock, as they run user's code.
    """

    def __init__(self, kind: str) -> None:
        self.reactor = Reactor()
        self.channel = JobChannel(kind, self.reactor.wake)
        self.data_links = DataLinks(self.reactor.wake, self._standing_aside)
        self.member = Member(self.channel.rank, self.data_links.open)
        self.leader: Leader | None = None
        self.ended = ""
        self.after_step: collections.deque[Callable[[], None]] = collections.deque()
        self._kind = kind
        self._stopping = False
        # The loop holds `_lock` for one step at a time. A thread that waits for it holds `_gate`,
        # which the loop must pass first, so it cannot take the lock back at once.
        # Both are reentrant, for signal handlers.
        self._lock, self._gate = threading.RLock(), threading.RLock()
        self._visitors: list[int] = []  # The threads that are in `between_steps`.
        self._thread: threading.Thread | None = None
        self._owner = threading.Lock()  # Taken for good by whoever is to release everything.
        self._waiting_since: float | None = None  # For a device.
        self._stall_warnings = StallWarnings()
        self._stalls_seen_at = 0.0
        self._turned_at = time.monotonic()
        self._judge_at: float | None = None  # Until when deadlines are put off, if they are.

    # For other threads.

    def start(self) -> None:
        self._thread = _workers.start_thread(f"jax_xhost {self._kind}", self._run)

    def between_steps(self, function: Callable[[], _Result]) -> _Result:
        """Calls a function that uses the state. It waits for the loop's current step alone."""
        thread = threading.get_ident()
        try:
            self._visitors.append(thread)
            with self._gate, self._lock:
                return function()
        finally:
            with contextlib.suppress(ValueError):
                self._visitors.remove(thread)
            self.reactor.wake()

    def failure(self) -> m.Failure | None:
        """What fetches fail with once the loop has ended."""
        if not self.ended:
            return None
        text = f"this {self._kind} can fetch no more: {self.ended}"
        return m.Failure("failed" if self._stopping else "refused", text)

    def stop(self) -> None:
        """Releases every socket, link and snapshot, and ends the thread."""
        self._stopping = True
        self.reactor.wake()
        if self._owner.acquire(blocking=False):  # The thread has not started, and now will not.
            self._release("it has been closed")
        # A signal handler may have come here from inside `between_steps`, for which the loop waits.
        if self._thread and threading.get_ident() not in self._visitors:
            _workers.join([self._thread], _JOIN_SECONDS)

    # For subclasses.

    @contextlib.contextmanager
    def _stepping(self) -> Iterator[float]:
        """The loop's own hold on the state. It gives the time."""
        with self._gate:
            pass
        with self._lock:
            yield time.monotonic()

    @abc.abstractmethod
    def _tend_sockets(self) -> float:
        """Does what is due, and returns the time by which to be called again."""

    @abc.abstractmethod
    def _send(self, address: int, message: m.Message) -> None:
        """Sends to another job."""

    @abc.abstractmethod
    def _stalls(self, now: float) -> list[Stall]:
        """The fetches that stand still. It is called between two steps."""

    @abc.abstractmethod
    def _close_sockets(self) -> None: ...

    def _obey(self, order: m.Order, now: float) -> None:
        self.member.handle(order, now)

    # The thread.

    @contextlib.contextmanager
    def _standing_aside(self) -> Iterator[None]:
        """Within a step, lets go of the state for slow work that does not use it."""
        self._lock.release()
        try:
            yield
        finally:
            self._lock.acquire()

    def _run(self) -> None:
        if not self._owner.acquire(blocking=False):
            return
        why = "it has been closed"
        try:
            while not self._stopping:
                # What came before the channel's end must still be obeyed.
                if (ended := self.channel.ended) and not self.channel.inbox:
                    why = ended
                    break
                self._turn()
            self._deliver()
        except Exception as error:
            logger.exception("internal error in a %s", self._kind)
            why = f"it has failed with {reason_of(error)}"
        finally:
            self._release(why)

    def _turn(self) -> None:
        """Deadlines come last, so that a process that was stopped first sees what has come."""
        busy = all(self._step() for _ in range(_STEPS_PER_POLL))
        with self._stepping() as now:
            self.member.receiver.tick(now)
        reported = self._deliver()
        with self._stepping():
            if self.leader and self._may_judge(now) and not busy:
                self.leader.tick(now)
            wake = self._next_look(now)
        busy |= self._deliver() or reported or bool(self.channel.ended)
        wake = min(wake, self._tend_sockets())
        self._run_after_step()
        if now - self._stalls_seen_at >= BEAT_SECONDS:
            self._warn_of_stalls()
        self.reactor.poll(0 if busy else wake)

    def _warn_of_stalls(self) -> None:
        with self._stepping() as now:
            self._stalls_seen_at, stalls = now, self._stalls(now)
        self._stall_warnings.look_at(stalls)

    def _run_after_step(self) -> None:
        while self.after_step:
            self.after_step.popleft()()

    def _may_judge(self, now: float) -> bool:
        """After this process was held up, the others' reports of progress get a beat to arrive."""
        held_up, self._turned_at = now - self._turned_at > _HELD_UP_SECONDS, now
        if held_up and self._judge_at is None:
            self._judge_at = now + BEAT_SECONDS
        elif self._judge_at is not None and now >= self._judge_at:
            self._judge_at = None
        return self._judge_at is None

    def _step(self) -> bool:
        """Does one piece of work, and says whether there was any."""
        if self.channel.inbox:
            data = self.channel.inbox.popleft()
            message = _codec.decode(data, m.Report if self.leader else m.Order)
            with self._stepping() as now:
                if self.leader:
                    self.leader.from_member(message, now)
                else:
                    self._obey(message, now)
            worked = True
        else:
            with self._stepping() as now:
                worked = bool(self.leader and self.leader.step(now)) or self.member.step()
        return self._deliver() or worked

    def _deliver(self) -> bool:
        """Empties the outboxes, and says whether they held anything."""
        reports, leader, delivered = self.member.outbox, self.leader, False
        while reports or (leader and leader.outbox):
            delivered = True
            if not leader:
                self.channel.send(_codec.encode(reports.popleft()))
            elif not leader.outbox:
                with self._stepping() as now:
                    leader.from_member(reports.popleft(), now)
            else:
                self._route(*leader.outbox.popleft())
        return delivered

    def _route(self, address: int, message: m.Message) -> None:
        if address != m.OWN_JOB:
            return self._send(address, message)
        assert isinstance(message, m.Order)
        if self.channel.size > 1:
            self.channel.send(_codec.encode(message))
        with self._stepping() as now:
            self._obey(message, now)

    def _next_look(self, now: float) -> float:
        """Nothing tells of a device's progress, or of bytes that are merely moving."""
        if self.member.waits_for_device:
            self._waiting_since = self._waiting_since or now
            return now + _workers.pause_after(now - self._waiting_since)
        self._waiting_since = None
        return now + BEAT_SECONDS / 2 if self.member.receiver.fetches else math.inf

    def _release(self, why: str) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(self._run_after_step)
            stack.callback(self.reactor.close)
            stack.callback(self.channel.close)
            stack.callback(self.data_links.close)
            stack.callback(self._close_sockets)
            with self._stepping():
                self.ended = why
                if failure := self.failure():
                    self.member.receiver.fail_all(failure)
                self.member.disconnect(why)
