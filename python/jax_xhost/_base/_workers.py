"""The library's Python threads.

They start with their session, never on demand: Python 3.12.1 refuses new threads once the program
is exiting, when unfinished sends still need them. And all are joined before the interpreter ends,
since a thread that is inside JAX or our C++ at that moment would abort the process.
"""

import contextlib
import heapq
import itertools
import os
import queue
import threading
import time
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from jax_xhost._base._settings import logger

# A task returns None when it has finished, or the seconds after which it wants to run again. It
# must do that instead of waiting for long, because there are few workers.
Task: TypeAlias = Callable[[], float | None]

# With two, one chunk can leave a device while another is written. More would serve several staged
# calls at once, and cost every session more threads.
_WORKERS = 2
# A task looks again after this share of the time that it has waited, within these bounds. More
# frequent looks notice sooner that a computation has ended, and take the GIL from the user.
_PAUSE_SHARE, _SHORTEST_PAUSE, _LONGEST_PAUSE = 1 / 8, 0.0001, 0.005

_threads: set[threading.Thread] = set()  # Those that may still be running.
os.register_at_fork(after_in_child=_threads.clear)


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    """Starts a thread that `join_all` waits for.

    It is a daemon because Python would otherwise join it before our exit handler has stopped it.
    """
    thread = threading.Thread(target=target, name=name, daemon=True)
    _threads.difference_update([old for old in _threads.copy() if not old.is_alive()])
    thread.start()
    _threads.add(thread)
    return thread


def join(threads: list[threading.Thread], seconds: float) -> None:
    """Waits up to `seconds` in all for these threads, except for the one that calls."""
    deadline = time.monotonic() + min(seconds, threading.TIMEOUT_MAX)
    for thread in threads:
        if thread is not threading.current_thread():
            thread.join(max(deadline - time.monotonic(), 0))


def join_all(seconds: float) -> None:
    join(list(_threads.copy()), seconds)


def pause_after(waited: float) -> float:
    """How long a task that has waited so many seconds for a device should pause."""
    return min(max(waited * _PAUSE_SHARE, _SHORTEST_PAUSE), _LONGEST_PAUSE)


class _Paused(NamedTuple):
    due: float
    number: int  # It orders tasks that are due at the same time.
    task: Task


class Workers:
    """A few lasting threads that run short tasks."""

    def __init__(self) -> None:
        # Signal handlers and finalizers may add to a SimpleQueue. None tells one worker to end.
        self._tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        # Workers wait for this to be released, and not on the queue: before Python 3.13, a `get`
        # that is woken for nothing after its timeout has run out then waits for ever.
        self._bell = threading.Lock()
        self.threads: list[threading.Thread] = []
        self._stopped = False
        try:
            for _ in range(_WORKERS):
                self.threads.append(start_thread("jax_xhost worker", self._work))
        except BaseException:
            self.stop()
            raise

    def submit(self, task: Task) -> None:
        self._put(task)

    def run_surely(self, task: Callable[[], None]) -> None:
        """Submits a task that may run twice. Once the workers are stopping, the caller runs it."""
        if not self._stopped:
            self.submit(task)
        if self._stopped:
            task()

    def stop(self) -> None:
        """Tells the threads to end after the tasks that are due. Paused tasks are dropped."""
        self._stopped = True
        for _ in range(_WORKERS):
            self._put(None)

    def _work(self) -> None:
        paused: list[_Paused] = []  # A heap.
        numbers = itertools.count()
        while (task := self._next_task(paused)) is not None:
            try:
                if (pause := task()) is not None:
                    heapq.heappush(paused, _Paused(time.monotonic() + pause, next(numbers), task))
            except Exception:
                logger.exception("internal error in a background task")
            del task  # Or an idle worker would keep its arrays alive.

    def _next_task(self, paused: list[_Paused]) -> Task | None:
        """A new task, or else a paused one that is due. It waits until there is either."""
        while True:
            with contextlib.suppress(queue.Empty):
                task = self._tasks.get_nowait()
                if not self._tasks.empty():
                    self._ring()  # For the other worker.
                return task
            if not paused:
                self._bell.acquire()
            elif (left := paused[0].due - time.monotonic()) > 0:
                self._bell.acquire(timeout=left)
            else:
                return heapq.heappop(paused).task

    def _put(self, task: Task | None) -> None:
        try:
            self._tasks.put(task)
        finally:
            self._ring()

    def _ring(self) -> None:
        with contextlib.suppress(RuntimeError):  # It has been rung already.
            self._bell.release()
