"""Limits the programs that all of a process's fetches have queued on a device for their changes."""

import collections
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from jax_xhost._base import _workers

# Half of a device's queue, since XLA blocks a thread that finds it full. With fewer, a fetch would
# wait for more of the user's steps on a busy device.
MAX_LAUNCHES = 16

# By device, an item for each program that may still be launched. Taking one needs no lock.
_free: dict[Any, list[None]] = {}


class Launch(NamedTuple):
    """A program on one device, with its arguments."""

    device: Any
    # Dispatches it, and returns a function that is to be called until it says that it has ended.
    start: Callable[[], Callable[[], bool]]


def run(launches: Iterable[Launch], stopped: Callable[[], bool]) -> Iterator[float]:
    """For a worker's task: the pauses until all have ended. Once `stopped`, it starts no more."""
    running = collections.deque[tuple[list[None], Callable[[], bool]]]()

    def until(condition: Callable[..., bool], *arguments: Any) -> Iterator[float]:
        began = time.monotonic()
        while True:
            while running and running[0][1]():
                running.popleft()[0].append(None)
            if condition(*arguments):
                return
            yield _workers.pause_after(time.monotonic() - began)

    def try_to_start(launch: Launch) -> bool:
        if stopped():
            return True
        free = _free.setdefault(launch.device, [None] * MAX_LAUNCHES)
        try:
            free.pop()
        except IndexError:
            return False
        running.append((free, lambda: True))  # In case it raises.
        running[-1] = free, launch.start()
        return True

    try:
        for launch in launches:
            yield from until(try_to_start, launch)
            if stopped():
                break
        yield from until(lambda: not running)
    finally:
        for free, _ in running:
            free.append(None)
