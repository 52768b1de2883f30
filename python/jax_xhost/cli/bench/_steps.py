"""Makes a CPU device as busy as an accelerator that trains: its queue is never empty.

A step sleeps inside an XLA program, so it holds the device's queue and no processor. A Python
callback would not do, since JAX runs a program that has one on the calling thread.
"""

import collections
import contextlib
import ctypes
import functools
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jax_xhost._base import _compat

STEP_SECONDS = 0.1
QUEUE_DEPTH = 2

_TARGET = "jax_xhost_bench_step"
_METADATA_EXTENSION = 1
_FFI_VERSION = (0, 3)
# XLA runs a program of fewer than 1,000 operations on the calling thread, too.
_STATE_ELEMENTS = 4096

_step_seconds = STEP_SECONDS


class _Metadata(ctypes.Structure):
    """XLA_FFI_Metadata, up to the version that a handler must state."""

    _fields_ = (("_headers", ctypes.c_size_t * 3), ("version", ctypes.c_int * 2))


class _Extension(ctypes.Structure):
    """XLA_FFI_Metadata_Extension."""

    _fields_ = (
        ("size", ctypes.c_size_t),
        ("type", ctypes.c_int),
        ("next", ctypes.c_void_p),
        ("metadata", ctypes.POINTER(_Metadata)),
    )


class _CallFrame(ctypes.Structure):
    """The start of XLA_FFI_CallFrame."""

    _fields_ = (("size", ctypes.c_size_t), ("extension", ctypes.POINTER(_Extension)))


def _handle(frame: Any) -> None:
    extension = frame.contents.extension
    if extension and extension.contents.type == _METADATA_EXTENSION:
        extension.contents.metadata.contents.version[:] = _FFI_VERSION
    else:
        time.sleep(_step_seconds)


_HANDLER = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.POINTER(_CallFrame))(_handle)


@functools.cache
def _step() -> Any:
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(_HANDLER), platform="cpu")

    def step(state: jax.Array) -> Any:
        like = jax.ShapeDtypeStruct(state.shape, state.dtype)
        return jax.ffi.ffi_call(_TARGET, like, input_output_aliases={0: 0})(state * state + state)

    return jax.jit(step)


@contextlib.contextmanager
def one_queue() -> Iterator[None]:
    """Gives this thread, and all that start meanwhile, the same queue on each CPU device.

    An accelerator has one queue. XLA's CPU client has one for each thread, so programs that the
    library launches from its own threads would overtake the steps.
    """

    def join_queue(*_: Any) -> None:
        sys.setprofile(None)  # The hook is only a way to run at the start of each thread.
        _compat.use_cpu_queue(1)

    _compat.use_cpu_queue(1)
    threading.setprofile(join_queue)
    try:
        yield
    finally:
        threading.setprofile(None)
        _compat.use_cpu_queue(0)


@contextlib.contextmanager
def training(step_seconds: float = STEP_SECONDS) -> Iterator[Callable[[], int]]:
    """Keeps the first local device's queue full. Its value gives the steps that have ended."""
    global _step_seconds
    _step_seconds = step_seconds
    first = _step()(jnp.zeros(_STATE_ELEMENTS)).block_until_ready()
    queue = collections.deque([first])
    stop, ended = threading.Event(), 0

    def fill() -> None:
        while len(queue) < QUEUE_DEPTH:
            queue.append(_step()(queue[-1]))

    def train() -> None:
        nonlocal ended
        while not stop.is_set():
            queue[0].block_until_ready()
            queue.popleft()
            ended += 1
            fill()

    queue[0] = _step()(first)
    fill()
    thread = threading.Thread(target=train, name="jax_xhost bench steps")
    thread.start()
    try:
        yield lambda: ended
    finally:
        stop.set()
        thread.join()
        jax.block_until_ready(list(queue))
        _step_seconds = STEP_SECONDS
