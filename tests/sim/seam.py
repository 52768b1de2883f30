"""Stand-ins for the functions of `jax_xhost._compat` that tell a GPU from a CPU."""

import ctypes
import os

import jax

from . import library

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Loan:
    """Keeps an array's memory alive, like a DLPack capsule, and tells the simulator of its end."""

    _address = None

    def __init__(self, shard: jax.Array, stream: int):
        bits = jax.dtypes.itemsize_bits(shard.dtype)
        # DLPack refuses packed types, which the product holds by a plain reference.
        self._hold = shard.__dlpack__() if bits >= 8 else shard.block_until_ready()
        self._release = library.load().sim_release
        self._pid = os.getpid()
        address = shard.unsafe_buffer_pointer()
        (device,) = shard.devices()
        size = -(-shard.size * bits // 8)
        if library.load().sim_borrow(address, size, cuda_ordinal(device), stream):
            self._address = address

    def end(self, getpid=os.getpid):
        # A forked child may have inherited the simulator's lock in the locked state.
        if self._address is not None and self._pid == getpid():
            self._release(self._address)
        self._address = None

    __del__ = end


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
