"""A simulated CUDA driver and NCCL, for testing the GPU path where there is no GPU.

Start a process with `environment()` and call `install()` in it. The production GPU path then takes
JAX's CPU arrays for CUDA arrays and moves their bytes on asynchronous streams. Whatever it does
that CUDA, NCCL or XLA forbid is listed by `violations()`. The other functions act on the calling
process alone.

It checks order and ownership, and says nothing about speed. It differs from a GPU in two ways that
tests can see: borrowing an array waits for its producer on the host, and handing a result back
waits for its bytes.
"""

import contextlib
import itertools
import os
import re

from . import build, library

_CUDA_ERROR_UNKNOWN = 999
_NCCL_SYSTEM_ERROR = 2
_breakages = itertools.count(1)


def environment() -> dict[str, str]:
    """Builds the simulator, and returns the variables that make a new process load it.

    `XHOST_SIM_SEED` picks the delays.
    """
    search_path = [str(build.library_dir()), os.environ.get("LD_LIBRARY_PATH")]
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, search_path)),
        "JAX_PLATFORMS": "cpu",
        "XHOST_SIM_SEED": os.environ.get("XHOST_SIM_SEED", "0"),
    }


def install() -> None:
    """Makes jax_xhost treat CPU devices as CUDA devices. Call it before the first transfer."""
    from jax_xhost._base import _compat

    from . import seam

    library.load()
    for name in ("platform_of", "cuda_ordinal", "borrow_on_stream", "register_ffi"):
        assert hasattr(_compat, name), f"jax_xhost._base._compat has no {name}"
        setattr(_compat, name, getattr(seam, name))


def violations() -> list[str]:
    """The rules broken since the last call."""
    return library.load().sim_take_violations().decode().splitlines()


def _counters(prefix: str = "") -> dict[str, int]:
    pairs = (line.split() for line in library.load().sim_counters().decode().splitlines())
    return {name.removeprefix(prefix): int(n) for name, n in pairs if name.startswith(prefix)}


def counter(name: str) -> int:
    """A running total.

    The names are `bytes_sent`, `bytes_received`, `size_mismatches` (receives that met a send of
    another size), `faults_fired`, `hand_backs`, `blocked_launches`, `low_priority_streams`,
    `kernel_loads` and `blocked_calls` (behind one of those). `max_ctas` is the last communicator's.
    """
    return _counters().get(name, 0)


def calls() -> dict[str, int]:
    """How often each driver and NCCL function has been called."""
    return _counters("calls.")


def leaks() -> dict[str, int]:
    """What is alive now, by kind: streams, events, communicators, allocations, borrows, ..."""
    return {kind: count for kind, count in _counters("live.").items() if count}


def functions() -> list[str]:
    """The functions that can fail: all in the product's tables that return a status."""
    return re.findall(r"X\((\w+), (?:Cu|Nccl)Result\b", build.API_HEADER.read_text())


def _plant(function: str, nth: int, result: int, forever: bool) -> None:
    assert function in functions(), function
    library.load().sim_plant(function.encode(), nth, result, forever)


def fail(function: str, nth: int = 1, *, forever: bool = False, code: int | None = None) -> None:
    """Makes the `nth` call from now fail, and with `forever` every later one."""
    usual = _NCCL_SYSTEM_ERROR if function.startswith("nccl") else _CUDA_ERROR_UNKNOWN
    _plant(function, nth, code or usual, forever)


def drop(function: str, nth: int = 1, *, forever: bool = False) -> None:
    """Like `fail`, but the call reports success and does nothing, as if it had been left out."""
    _plant(function, nth, 0, forever)


def _set(name: str, value: int) -> None:
    library.load().sim_set(name.encode(), value)


def break_communicators() -> None:
    """Gives every existing communicator an asynchronous error; its kernels never end."""
    _set("breakages", next(_breakages))


def pause() -> None:
    """Holds every stream before its next producer, copy, send or receive."""
    _set("paused", True)


def resume() -> None:
    _set("paused", False)


def load_kernel(device: int = 0) -> None:
    """Waits for all that is on the device's streams. Every other driver call blocks meanwhile."""
    library.load().sim_load_kernel(device)


@contextlib.contextmanager
def lazy_loading():
    """Loads a kernel on the first device for each program that JAX compiles."""
    import jax.monitoring

    def listen(event, duration, fun_name="", **details):
        # The hand-back is a call on the host, with no kernel.
        if event.endswith("/backend_compile_duration") and "hand_back" not in fun_name:
            load_kernel()

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def cut_network() -> None:
    """Leaves every NCCL call in progress for good, as a wrong NCCL_SOCKET_IFNAME can."""
    _set("unreachable", True)


def slow_down(seconds: float) -> None:
    """Makes every send and receive take this much longer."""
    _set("message_delay_us", round(seconds * 1e6))


def send_eagerly(enabled: bool = True) -> None:
    """Lets small sends end before their receive starts. Aborting then loses them."""
    _set("eager_sends", enabled)


def silence_peers(enabled: bool = True) -> None:
    """Makes every operation on a lost peer hang without an error.

    By default the seed decides whether it hangs, reports an error, or ends without its bytes.
    """
    _set("silent_peers", enabled)


def reverse_groups(enabled: bool = True) -> None:
    """Launches the sends and receives of each group last to first."""
    _set("reverse_groups", enabled)


def reset() -> None:
    """Takes back every planted fault and every setting above."""
    library.load().sim_clear_faults()
    settings = "paused message_delay_us eager_sends silent_peers reverse_groups unreachable"
    for name in settings.split():
        _set(name, 0)
