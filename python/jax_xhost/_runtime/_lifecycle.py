"""This job's session, which starts at first use, and what concerns all sessions together."""

import atexit
import contextlib
import json
import os
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

from jax_xhost import _native
from jax_xhost._base import _settings, _store, _workers
from jax_xhost._memory import _fence, _pump
from jax_xhost._runtime import _tallies
from jax_xhost._runtime._job_scope import JobScope
from jax_xhost._runtime._session import (
    COUNTERS,
    Session,
    background,
    closed_counters,
    closed_with_errors,
    sessions,
)
from jax_xhost._tree import _placement

# How long the exit waits for a thread of ours that is still compiling, or waiting for a device.
_EXIT_SECONDS = 600

_lock = threading.RLock()
_job: JobScope | None = None  # Once its session has started.
_epoch = 0  # Calls of shutdown() so far. Only sessions of the same epoch find each other.
_forked = False
closers: list[Callable[[], None]] = []  # Of whatever else shutdown() is to release.
waits: list[Callable[[], None]] = []  # Of whatever else synchronize() is to wait for.
listers: list[Callable[[], list[dict[str, Any]]]] = []  # Of whatever else is pending.


def is_forked() -> bool:
    """Whether this is a forked child, which lacks the threads and sockets that its objects had."""
    return _forked


def refuse_if_forked() -> None:
    if _forked:
        raise RuntimeError(
            "jax_xhost cannot be used in a forked child of a process that has used it; transfer in "
            "the parent, or start the child with multiprocessing's 'spawn'"
        )


def job_scope() -> JobScope:
    return _job or _start_job()


def job() -> Session:
    return job_scope().session


def _start_job() -> JobScope:
    global _job
    refuse_if_forked()
    with _lock:
        if _job is None:
            here = _placement.place_in_job()
            names = [f"process {rank}" for rank in range(len(here.hosts))]
            session = Session(
                "job", here.rank, names, _store.EpochStore(_epoch), _store.coordinator_host()
            )
            session.here = here
            _job = JobScope(session)
        return _job


def synchronize() -> None:
    """Waits for every transfer and fetch that this process has started.

    That includes receives that no send has matched yet, so cancel those that you have given up on.

    Raises:
        TransferError: The first failure that has not been raised anywhere else.
    """
    those_open = list(sessions)
    for session in those_open:
        session.wait_for_all()
    for session in (*closed_with_errors, *those_open):
        session.raise_unreported()
    for wait in list(waits):
        wait()


def _release(flush: bool) -> None:
    with contextlib.ExitStack() as stack:  # Each is closed, even if another is interrupted.
        for session in (*sessions, *background):
            stack.callback(session.close, flush)
        for close in list(closers):
            stack.callback(close)


def shutdown() -> None:
    """Calls `synchronize`, and then releases every connection and thread.

    Links, listeners, publishers and subscribers are closed too. The next call of the library starts
    afresh, which is how a job recovers from a failed transfer. Processes that go on talking to each
    other must each call this equally often.
    """
    global _job, _epoch
    try:
        synchronize()
    finally:
        with _lock:
            try:
                _release(flush=False)
            finally:
                _job = None
                _epoch += 1
                _fence.reallocated = 0
                _pump.reset_count()
                closed_counters.clear()
                _tallies.settled.clear()
                _tallies.counts.clear()
                closed_with_errors.clear()
                _settings.current.cache_clear()


def configure(
    *,
    transport: str | None = None,
    interface: str | None = None,
    timeout: float | None = None,
    staging: str | None = None,
    encrypt: bool | None = None,
    ports: str | int | Iterable[int] | None = None,
    advertise: str | None = None,
) -> None:
    """Overrides the environment's settings. An argument that is None changes nothing.

    Args:
        transport: For host memory: "auto", "shm", "tcp" or "rdma".
        interface: The name or address of the network interface to listen on.
        timeout: The default number of seconds without progress after which a transfer fails.
        staging: "always" passes every array through host buffers; "auto" only where it must.
        encrypt: Whether every connection between hosts must carry TLS.
        ports: The only ports to listen on, as in "7001-7016,8000"; "" for any.
        advertise: The host that peers should dial; "" for the address that is bound.
    """
    values = _settings.parse(
        transport=transport,
        interface=interface,
        timeout=timeout,
        staging=staging,
        encrypt=encrypt,
        ports=ports,
        advertise=advertise,
    )
    if values.get("interface") or values.get("encrypt"):
        # The core checks these, in a session that opens no socket.
        _native.Session("", 0, [""], None, [], _settings.Settings(**values), None).close()
    with _lock:
        for name in ("transport", "interface", "encrypt", "ports", "advertise"):
            connected = _job is not None and len(_job.session.labels) > 1
            if connected and name in values and values[name] != getattr(_settings.current(), name):
                raise ValueError(
                    f"{name} cannot change while connections are open; configure it before the "
                    f"first transfer, or call shutdown() on every process first"
                )
        _settings.update(values)


def stats() -> dict[str, Any]:
    """Returns this process's counters, each peer's transport, and its pending and recent transfers.

    The counters begin again after `shutdown()`. The manual's page on transfers lists the keys.
    """
    total: dict[str, Any] = {name: closed_counters[name] for name in COUNTERS}
    total |= {"reallocated": _fence.reallocated, "transports": {}, "pending": [], "recent": []}
    total |= {"staged": _pump.staged_bytes(), "communicators": 0, "listen_address": None}
    total["repaired"] = _tallies.counts["repaired"]
    for session in (*sessions, *background):
        own = session.stats()
        total["communicators"] += own["communicators"]
        for name in COUNTERS:
            total[name] += own[name]
        for number, transport in own["transports"].items():
            if peer := session.describe_peer(int(number)):
                total["transports"][peer.label] = transport
        for name in ("pending", "recent"):
            for entry in own[name]:
                if peer := session.describe_peer(entry["peer"]):
                    named = {"peer_name": peer.job_name} if peer.job_name else {}
                    total[name].append(entry | {"peer": peer.label} | named)
        if _job and session is _job.session:
            total["listen_address"] = own["listen_address"]
    total["pending"] += _pending_elsewhere()
    for entry in total["pending"]:
        del entry["process_name"]
    return total


def pending() -> list[dict[str, Any]]:
    """For metrics. Each entry has `process_name`, which is what errors call its peer."""
    own = [entry for session in (*sessions, *background) for entry in session.stats()["pending"]]
    return own + _pending_elsewhere()


def _pending_elsewhere() -> list[dict[str, Any]]:
    return [entry for lister in list(listers) for entry in lister()]


def tallies() -> dict[_tallies.Key, _tallies.Tally]:
    """Of all that has ended since `shutdown()`. A session that is closing is counted once."""
    with _tallies.lock:
        total = _tallies.settled.copy()
        unsettled = [session for session in (*sessions, *background) if not session.tallied]
    for session in unsettled:
        _tallies.add_rows(total, session.stats()["tallies"])
    return total


def probe() -> dict[str, Any]:
    """The address that a session would choose, and which transports it could use, with reasons."""
    return dict(json.loads(_native.probe(_settings.current(), _store.coordinator_host())))


# JAX registered its own handler when it was imported, so this one runs first, while the
# coordination service and the devices are still there.
@atexit.register
def _at_exit() -> None:
    try:
        _release(flush=not isinstance(getattr(sys, "last_value", None), KeyboardInterrupt))
    finally:
        _workers.join_all(_EXIT_SECONDS)


def _in_forked_child() -> None:
    """The core has closed the child's descriptors, and will neither use nor free its sessions."""
    global _job, _forked, _lock, _inherited
    _forked = _forked or bool(sessions or closers)
    # Freeing their arrays here could wait for threads that are gone.
    _inherited = [*sessions, *background]
    _job, _lock = None, threading.RLock()
    for session in _inherited:
        session.ending, session.closed = threading.RLock(), True
    sessions.clear()
    background.clear()
    closers.clear()
    waits.clear()
    listers.clear()
    _tallies.lock = threading.RLock()


_inherited: list[Session] = []
os.register_at_fork(after_in_child=_in_forked_child)
