"""Finds races between Python threads, by pausing them at random between the library's lines."""

import contextlib
import pathlib
import random
import sys
import threading
import time

import jax_xhost

# Those whose state several threads share. Pauses in the others would only cost time.
_MODULES = (
    "cpu",
    "cuda",
    "lenders",
    "lifecycle",
    "link",
    "listener",
    "session",
    "start",
    "transfer",
    "turn",
    "vote",
)
_CHANCE = 0.02
_LONGEST_PAUSE = 0.002


@contextlib.contextmanager
def random_pauses():
    """Applies to this thread, and to those that start meanwhile."""
    root = pathlib.Path(jax_xhost.__file__).parent
    files = {str(path) for name in _MODULES for path in root.glob(f"_*/_{name}.py")}
    draw, sleep = random.Random(0).random, time.sleep

    def on_line(frame, event, argument):
        if draw() < _CHANCE:
            sleep(draw() * _LONGEST_PAUSE)
        return on_line

    def on_call(frame, event, argument):
        return on_line if frame.f_code.co_filename in files else None

    previous = sys.gettrace()
    threading.settrace(on_call)
    sys.settrace(on_call)
    try:
        yield
    finally:
        threading.settrace(previous)
        sys.settrace(previous)
