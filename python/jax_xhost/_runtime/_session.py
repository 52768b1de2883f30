"""Sessions of the core: this job's, which starts at first use, and one for each link."""

import atexit
import collections
import contextlib
import itertools
import json
import logging
import math
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from jax_xhost import _native
from jax_xhost._base import _abi, _settings, _store
from jax_xhost._base._errors import Failure, TransferError, make_error, printable
from jax_xhost._base._settings import logger
from jax_xhost._memory import _fence
from jax_xhost._runtime._repeats import Repeats
from jax_xhost._runtime._transfer import Transfer
from jax_xhost._tree import _placement
from jax_xhost._tree._tiling import Place

_COUNTERS = ("transfers", "bytes_sent", "bytes_received")
_MAX_REPORTED = 1024  # Causes to remember. Of an older one, a late error would be raised again.


class Anteroom(Protocol):
    """Holds calls that cannot be given to the core yet, as a link must."""

    def on_notice(self, kind: int, peer: int, text: bytes) -> None: ...
    def interrupt(self) -> None: ...
    def flush(self) -> None: ...
    def add_to(self, stats: dict[str, Any]) -> None: ...


class Session:
    """Keeps each transfer's memory alive until the core has finished with it."""

    def __init__(
        self, name: str, rank: int, peer_names: Sequence[str], store: Any, route_to: str | None
    ) -> None:
        settings = _settings.current()
        self.native = _native.Session(
            name, rank, peer_names, store, _placement.cuda_ordinals(),
            settings.transport, settings.interface, route_to, settings.stripes,
        )  # fmt: skip
        self.here = Place(rank, ())
        self.labels: Sequence[int | str] = range(len(peer_names))  # Of the peers, for users.
        self.anteroom: Anteroom | None = None
        self.pending: dict[int, Transfer] = {}
        self.repeats = Repeats()
        self.numbers = itertools.count(1)
        self.flushing = self.closed = False
        self._unreported: dict[int, tuple[Transfer, Failure]] = {}  # By cause.
        self._reported: dict[int, int] = {}  # By cause, the first transfer that it does not cover.
        self._taking = threading.RLock()
        self.settling = threading.RLock()  # Held to end a transfer's loans, or to record its error.
        self._unlogged: collections.deque[tuple[int, str]] = collections.deque()
        self._finishing = threading.Lock()  # Taken for good by the first thread to close it.
        self._thread = threading.Thread(target=self._serve, name="jax_xhost", daemon=True)
        self._thread.start()
        _sessions.append(self)

    def _serve(self) -> None:
        """Releases sources and logs errors while the program is busy elsewhere."""
        while not self.closed:
            self.native.await_notice(math.inf, False)
            try:
                self.take_notices()
            except Exception:
                logger.exception("internal error while serving transfers")

    def take_notices(self) -> None:
        """Handles, in order, those that are there. The caller holds no lock of a link's."""
        kind = None
        with self._taking:
            # Reports come after all else, and are announced again and again until they are reaped.
            while kind not in (_abi.CLOSED, _abi.REPORTS) and self.native.await_notice(0, False):
                try:
                    kind = self._take_notice()
                except BaseException:
                    if self.anteroom:
                        self.anteroom.interrupt()
                    raise
        if kind == _abi.REPORTS:
            self.reap()
        self.write_log()

    def _take_notice(self) -> int:
        kind, peer, text = self.native.next_notice()
        if kind in (_abi.NOTE, _abi.PEER_LOST) and self.anteroom:
            self.anteroom.on_notice(kind, peer, text)
        elif kind not in (_abi.NOTE, _abi.REPORTS, _abi.CLOSED):
            level = logging.WARNING if kind == _abi.WARNING else logging.DEBUG
            self._unlogged.append((level, printable(text.decode(errors="replace"))))
        return kind

    def write_log(self) -> None:
        """Under none of our locks, which a thread that holds a log handler's may be waiting for."""
        while self._unlogged:
            try:
                level, text = self._unlogged.popleft()
            except IndexError:
                return
            logger.log(level, "%s", text)

    def stats(self) -> dict[str, Any]:
        stats = dict(json.loads(self.native.stats()))
        if anteroom := self.anteroom:
            anteroom.add_to(stats)
        return stats

    def reap(self) -> None:
        try:
            for number in self.native.collect():
                if transfer := self.pending.get(number):
                    transfer._refresh()
        except BaseException:  # Ctrl-C has lost the reports, which the core gives only once.
            for transfer in list(self.pending.values()):
                transfer._refresh()
            raise

    def note_failure(self, transfer: Transfer, failure: Failure) -> None:
        code, message, _, cause = failure
        known = cause in self._unreported or transfer._id < self._reported.get(cause, 0)
        if code != _abi.CANCELLED and not known:
            self._unreported[cause] = transfer, failure
            if not transfer._waiters:
                self._unlogged.append((logging.ERROR, f"a transfer failed: {message}"))

    def report(self, failure: Failure, dsts: Any) -> TransferError:
        """The exception for a failure. Its cause is now reported for every transfer started so far.

        That includes those which it is yet to reach.
        """
        _, _, peer, cause = failure
        self.reap()
        with self.settling:
            self._unreported.pop(cause, None)
            if cause:
                self._reported[cause] = next(self.numbers)
                if len(self._reported) > _MAX_REPORTED:
                    del self._reported[next(iter(self._reported))]
        return make_error(failure, self.labels[peer] if peer >= 0 else None, dsts)

    def wait_for_all(self) -> None:
        for transfer in list(self.pending.values()):
            transfer._waiters += 1
            try:
                transfer._event.wait(_abi.RELEASED, math.inf)
                transfer._refresh()
            finally:
                transfer._waiters -= 1

    def raise_unreported(self) -> None:
        for transfer, failure in list(self._unreported.values()):
            raise transfer._error(failure)

    def close(self, flush: bool) -> None:
        """With `flush`, sends first end under their timeouts. Unmatched receives never do."""
        if self.closed:
            return
        try:
            if flush:
                if self.anteroom:
                    self.anteroom.flush()
                self.flushing = True
                self.native.flush(math.inf)
        finally:
            self.flushing = self.closed = True
            self.native.close()
            if self._finishing.acquire(blocking=False):
                self._finish()

    def _finish(self) -> None:
        # A signal handler may have come here from under the lock, for which the thread may wait.
        interrupting = self.settling._is_owned()  # type: ignore[attr-defined]
        if self._thread is not threading.current_thread() and not interrupting:
            self._thread.join()
        self.take_notices()
        if self.anteroom:
            self.anteroom.on_notice(_abi.CLOSED, -1, b"")
        self.anteroom = None
        self.repeats.forget()
        for transfer in list(self.pending.values()):
            transfer._refresh()
        counters = self.stats()
        _closed_counters.update({name: counters[name] for name in _COUNTERS})
        if self._unreported:  # First, so that `synchronize` always finds it in one of the two.
            _closed_with_errors.append(self)
        with contextlib.suppress(ValueError):
            _sessions.remove(self)


_lock = threading.RLock()
running: Session | None = None  # The job's, once it has started.
_sessions: list[Session] = []
_closed_with_errors: collections.deque[Session] = collections.deque(maxlen=16)
_closed_counters: collections.Counter[str] = collections.Counter()
_epoch = 0  # Calls of shutdown() so far. Only sessions of the same epoch find each other.
_forked = False
closers: list[Callable[[], None]] = []  # Of whatever else shutdown() is to release.


def refuse_if_forked() -> None:
    if _forked:
        raise RuntimeError(
            "jax_xhost cannot be used in a forked child of a process that has used it; transfer in "
            "the parent, or start the child with multiprocessing's 'spawn'"
        )


def job() -> Session:
    return running or _start_job()


def _start_job() -> Session:
    global running
    refuse_if_forked()
    with _lock:
        if running is None:
            here = _placement.place_in_job()
            names = [f"process {rank}" for rank in range(len(here.hosts))]
            session = Session(
                "job", here.rank, names, _store.EpochStore(_epoch), _store.coordinator_host()
            )
            session.here = here
            running = session
        return running


def reap_all() -> None:
    for session in _sessions.copy():
        session.reap()


def synchronize() -> None:
    """Waits for all that this process has started, and raises the first unreported error."""
    sessions = list(_sessions)
    for session in sessions:
        session.wait_for_all()
    for session in (*_closed_with_errors, *sessions):
        session.raise_unreported()


def _release(flush: bool) -> None:
    with contextlib.ExitStack() as stack:  # Each is closed, even if another is interrupted.
        for session in list(_sessions):
            stack.callback(session.close, flush)
        for close in list(closers):
            stack.callback(close)


def shutdown() -> None:
    """Synchronizes, then releases every connection, thread and link. A later call starts afresh.

    Processes that go on talking to each other must each call it, equally often.
    """
    global running, _epoch
    try:
        synchronize()
    finally:
        with _lock:
            try:
                _release(flush=False)
            finally:
                running = None
                _epoch += 1
                _fence.reallocated = 0
                _closed_counters.clear()
                _closed_with_errors.clear()
                _settings.current.cache_clear()


def configure(
    *, transport: str | None = None, interface: str | None = None, timeout: float | None = None
) -> None:
    """Overrides the environment's settings. An argument that is None changes nothing.

    Args:
        transport: For host memory: "auto", "shm" or "tcp".
        interface: The name or address of the network interface to listen on.
        timeout: The default number of seconds without progress after which a transfer fails.
    """
    values = _settings.parse(transport, interface, timeout)
    if values.get("interface"):  # The core checks it, in a session that opens no socket.
        _native.Session("", 0, [""], None, [], "auto", values["interface"], None, -1).close()
    with _lock:
        for name in ("transport", "interface"):
            connected = running is not None and len(running.labels) > 1
            if connected and name in values and values[name] != getattr(_settings.current(), name):
                raise ValueError(
                    f"the {name} cannot change while connections are open; configure it before the "
                    f"first transfer, or call shutdown() on every process first"
                )
        _settings.update(values)


def stats() -> dict[str, Any]:
    """Counters since `shutdown()`, each peer's transport, and the pending and recent transfers."""
    total: dict[str, Any] = {name: _closed_counters[name] for name in _COUNTERS}
    total |= {"reallocated": _fence.reallocated, "transports": {}, "pending": [], "recent": []}
    total["listen_address"] = None
    for session in list(_sessions):
        own = session.stats()
        for name in _COUNTERS:
            total[name] += own[name]
        for peer, transport in own["transports"].items():
            total["transports"][session.labels[int(peer)]] = transport
        for name in ("pending", "recent"):
            total[name] += [entry | {"peer": session.labels[entry["peer"]]} for entry in own[name]]
        if session is running:
            total["listen_address"] = own["listen_address"]
    return total


def probe() -> dict[str, Any]:
    """The address that a session would choose, and which transports it could use, with reasons."""
    settings = _settings.current()
    route_to = _store.coordinator_host()
    return dict(
        json.loads(
            _native.probe(settings.transport, settings.interface, route_to, settings.stripes)
        )
    )


# JAX registered its own handler when it was imported, so this one runs first, while the
# coordination service and the devices are still there.
@atexit.register
def _at_exit() -> None:
    _release(flush=not isinstance(getattr(sys, "last_value", None), KeyboardInterrupt))


def _in_forked_child() -> None:
    """The core has closed the child's descriptors, and will neither use nor free its sessions."""
    global running, _forked, _lock, _inherited
    _forked = _forked or bool(_sessions or closers)
    _inherited = list(_sessions)  # Freeing their arrays here could wait for threads that are gone.
    running, _lock = None, threading.RLock()
    for session in _sessions:
        session.settling = threading.RLock()
    _sessions.clear()
    closers.clear()


_inherited: list[Session] = []
os.register_at_fork(after_in_child=_in_forked_child)
