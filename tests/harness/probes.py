"""Observing a process from the outside of the library: time, logs and kernel resources."""

import contextlib
import ctypes
import gc
import logging
import os
import pathlib
import time
import types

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


def status_bytes(field):
    """A size from /proc/self/status, such as VmRSS."""
    lines = pathlib.Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * KIB for line in lines if line.startswith(f"{field}:"))


def resources():
    """This process's descriptors, threads, shared mappings and resident bytes, without garbage."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    maps = pathlib.Path("/proc/self/maps").read_text().splitlines()
    return types.SimpleNamespace(
        descriptors=len(os.listdir("/proc/self/fd")),
        threads=len(os.listdir("/proc/self/task")),
        mappings=sum(line.split()[1] == "rw-s" for line in maps),
        memory=status_bytes("VmRSS"),
    )
