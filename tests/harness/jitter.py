"""Finds races between Python threads, by pausing them at random between the library's lines."""

import contextlib
import functools
import pathlib
import random
import sys
import threading
import time

import jax_xhost

# These folders only compute, so pauses in them would cost time and find nothing.
_PURE_FOLDERS = ("_tree", "_plan")
_CHANCE = 0.02
_LONGEST_PAUSE = 0.002

# From Python 3.12 on, one thread can have all others traced. Before, each had to ask for itself.
_CAN_TRACE_OTHER_THREADS = sys.version_info >= (3, 12)

_draw, _sleep = random.Random(0).random, time.sleep
_paused_files = frozenset()  # Empty outside of random_pauses().


@functools.cache
def threaded_files():
    """Every module of the package, except those in the pure folders that never name `threading`."""
    root = pathlib.Path(jax_xhost.__file__).parent
    return frozenset(
        str(path)
        for path in root.rglob("*.py")
        if path.parent.name not in _PURE_FOLDERS or "threading" in path.read_text()
    )


def _on_line(frame, event, argument):
    if _paused_files and _draw() < _CHANCE:
        _sleep(_draw() * _LONGEST_PAUSE)
    return _on_line


def _on_call(frame, event, argument):
    return _on_line if frame.f_code.co_filename in _paused_files else None


def prepare():
    """Lets random_pauses() reach the threads that start from now on. It pauses nothing itself."""
    if not _CAN_TRACE_OTHER_THREADS:
        threading.settrace(_on_call)


@contextlib.contextmanager
def random_pauses():
    """Applies to this thread, and to all that have started since prepare() or start meanwhile."""
    global _paused_files
    set_trace = threading.settrace_all_threads if _CAN_TRACE_OTHER_THREADS else sys.settrace
    previous_trace, previous_files = sys.gettrace(), _paused_files
    _paused_files = threaded_files()
    set_trace(_on_call)
    # A lasting thread may never leave the function that it is in now.
    for frame in sys._current_frames().values():
        while frame is not None:
            frame.f_trace = _on_call(frame, "call", None)
            frame = frame.f_back
    try:
        yield
    finally:
        _paused_files = previous_files
        set_trace(previous_trace)
