"""Stand-ins for the functions of `jax_xhost._base._compat` that tell a GPU from a CPU."""

import contextlib
import ctypes
import os
import threading
from typing import ClassVar

import jax

from . import library

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Loan:
    """Keeps an array's memory alive, like a DLPack capsule, and tells the simulator of its end."""

    # Class attributes outlive the module's globals at exit.
    _getpid = os.getpid
    _thread = threading.get_ident
    _busy: ClassVar[dict[int, int]] = {}
    _address = None

    def __init__(self, shard: jax.Array, stream: int):
        self._driver, self._pid = library.load(), self._getpid()
        address, (device,) = shard.unsafe_buffer_pointer(), shard.devices()
        bits = jax.dtypes.itemsize_bits(shard.dtype)
        with self._alone(address):
            # DLPack refuses packed types, which the product holds by a plain reference.
            self._hold = shard.__dlpack__() if bits >= 8 else shard.block_until_ready()
            size = -(-shard.size * bits // 8)
            if self._driver.sim_borrow(address, size, cuda_ordinal(device), stream):
                self._address = address

    def end(self) -> None:
        # A forked child may have inherited the simulator's lock in the locked state.
        if self._address is not None and self._pid == self._getpid():
            with self._alone(self._address):
                self._driver.sim_release(self._address)
        self._address = None

    __del__ = end

    @contextlib.contextmanager
    def _alone(self, address: int):
        """XLA's CUDA plugin counts a buffer's loans without a lock, up to jax 0.11."""
        thread = self._thread()
        if self._busy.setdefault(address, thread) != thread:
            self._driver.sim_report(b"two threads lend or release one buffer at the same time")
        try:
            yield
        finally:
            self._busy.pop(address, None)


def platform_of(device: jax.Device) -> str:
    return "cuda" if device.platform == "cpu" else device.platform


def cuda_ordinal(device: jax.Device) -> int:
    return jax.local_devices(backend="cpu").index(device)


def borrow_on_stream(shard: jax.Array, stream: int) -> Loan:
    return Loan(shard, stream)


def register_ffi(name: str, capsule: object) -> None:
    shim = library.load().sim_wrap_handler(_capsule_pointer(capsule, None))
    assert shim, "the simulator wraps a single FFI handler"
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(ctypes.c_void_p(shim)), platform="cpu")
