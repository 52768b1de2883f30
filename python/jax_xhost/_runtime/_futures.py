"""The futures of a transfer. Whoever sees the transfer end completes them, so nothing polls."""

from concurrent.futures import Future
from typing import Any, Protocol, TypeAlias


class Awaited(Protocol):
    """What is needed here of a `Transfer`."""

    def wait(self) -> None: ...
    def result(self) -> Any: ...


# The futures that are neither done nor cancelled. Each keeps its transfer alive, and belongs to the
# thread that takes it out.
Waiting: TypeAlias = dict[Future[Any], Awaited]


def add(waiting: Waiting, transfer: Awaited) -> Future[Any]:
    """A new future. If it is cancelled, it leaves `waiting` and nothing else happens."""

    def forget(future: Future[Any]) -> None:
        if waiting.pop(future, None) is not None:
            future.set_running_or_notify_cancel()  # This wakes `concurrent.futures.wait`.

    future: Future[Any] = Future()
    future.add_done_callback(forget)
    waiting[future] = transfer
    return future


def complete(waiting: Waiting) -> None:
    """Call this once the transfer has ended. The futures' callbacks run on the calling thread."""
    for future in waiting.copy():
        transfer = waiting.pop(future, None)
        if transfer is None or not future.set_running_or_notify_cancel():
            continue
        try:
            transfer.wait()
            result = transfer.result()
        except BaseException as error:
            future.set_exception(error)
            if not isinstance(error, Exception):
                raise
        else:
            future.set_result(result)
