"""Observing a process from the outside of the library: time, logs and kernel resources."""

import concurrent.futures
import contextlib
import ctypes
import gc
import logging
import pathlib
import threading
import time
import types

import jax

KIB = 1024
MIB = 1024 * KIB


def eventually(condition, timeout=30, interval=0.002):
    """Polls until `condition()` is true, and returns its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s: {condition}"
        time.sleep(interval)
    return value


def stopwatch():
    """Returns a function that gives the seconds since this call."""
    start = time.monotonic()
    return lambda: time.monotonic() - start


def in_background(function, *args, **kwargs):
    """Calls a function on a thread that does not keep the process alive; returns its Future."""
    future = concurrent.futures.Future()

    def call():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future


@contextlib.contextmanager
def captured_logs(level=logging.WARNING):
    """Yields the list of the library's log messages at `level` or above, as it grows."""
    messages = []
    handler = logging.Handler(level)
    handler.emit = lambda record: messages.append(record.getMessage())
    logger = logging.getLogger("jax_xhost")
    previous = logger.level
    logger.setLevel(level)
    logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous)


@contextlib.contextmanager
def compilations():
    """Yields a list that gains an entry for each program that JAX compiles."""
    compiled = []

    def listen(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            compiled.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def status_bytes(field):
    """A size from /proc/self/status, such as VmRSS."""
    lines = pathlib.Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * KIB for line in lines if line.startswith(f"{field}:"))


def own_threads():
    """The names of the library's threads. JAX's pools and the simulator's grow under load."""
    names = [thread.name for thread in threading.enumerate() if thread.name.startswith("jax_xhost")]
    for task in pathlib.Path("/proc/self/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # It has just ended.
            if (name := (task / "comm").read_text().strip()).startswith("xhost-"):
                names.append(name)
    return sorted(names)


def lasting_descriptors():
    """Numbers and targets, without those that some thread has open only for a moment."""

    def look():
        for path in pathlib.Path("/proc/self/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                yield int(path.name), str(path.readlink())

    first = set(look())
    time.sleep(0.1)
    return first.intersection(look())


def resources():
    """The process's descriptors, shared mappings and resident bytes, and the library's threads."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    maps = pathlib.Path("/proc/self/maps").read_text().splitlines()
    return types.SimpleNamespace(
        descriptors=lasting_descriptors(),
        threads=own_threads(),
        mappings=sum(line.split()[1] == "rw-s" for line in maps),
        memory=status_bytes("VmRSS"),
    )
