"""Drives the simulated libraries directly, with no product in between."""

import ctypes
import time
from ctypes import byref, c_int, c_size_t, c_void_p

from . import library

NOT_READY = 600
IN_PROGRESS = 7
_UINT8 = 1
_UNDEFINED = -(2**31)

cuda = library.load()
nccl = ctypes.CDLL("libnccl.so.2")


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


class _Config(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("magic", ctypes.c_uint),
        ("version", ctypes.c_uint),
        ("blocking", c_int),
        ("tuning", c_int * 3),
        ("net_name", c_void_p),
    )


def until(condition, seconds=10.0):
    """Whether `condition` came true in time."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.001)
    return True


def stays(condition):
    """Whether `condition` holds for much longer than any of the simulator's delays."""
    return not until(lambda: not condition(), 0.05)


def _create(function, *arguments):
    handle = c_void_p()
    assert function(byref(handle), *arguments) == 0
    return handle


def push(device=0):
    assert cuda.cuInit(0) == 0
    assert cuda.cuCtxPushCurrent_v2(_create(cuda.cuDevicePrimaryCtxRetain, device)) == 0


def stream():
    return _create(cuda.cuStreamCreateWithPriority, 1, -5)


def event(on=None):
    handle = _create(cuda.cuEventCreate, 2)
    assert on is None or cuda.cuEventRecord(handle, on) == 0
    return handle


def allocate(contents):
    address = _create(cuda.cuMemAlloc_v2, c_size_t(len(contents)))
    ctypes.memmove(address, contents, len(contents))
    return address


def borrow(contents, on):
    array = ctypes.create_string_buffer(contents, len(contents))
    assert cuda.sim_borrow(array, len(array), 0, on)
    return array


def copy(dst, src, size, on):
    return cuda.cuMemcpyAsync(dst, src, c_size_t(size), on)


def busy(on):
    return cuda.cuStreamQuery(on) == NOT_READY


def drain(on):
    assert until(lambda: not busy(on))


def unique_id():
    result = UniqueId()
    assert nccl.ncclGetUniqueId(byref(result)) == 0
    return result


class Rank:
    """One end of a non-blocking communicator, with a stream of its own."""

    def __init__(self, identity, rank):
        self.handle, self.peer, self.stream = c_void_p(), 1 - rank, stream()
        config = _Config(ctypes.sizeof(_Config), 0xCAFEBEEF, 21700, 0, (_UNDEFINED,) * 3)
        self.status = nccl.ncclCommInitRankConfig(
            byref(self.handle), 2, identity, rank, byref(config)
        )

    def state(self):
        result = c_int()
        assert nccl.ncclCommGetAsyncError(self.handle, byref(result)) == 0
        return result.value

    def settle(self):
        assert until(lambda: self.state() != IN_PROGRESS)
        assert self.state() == 0

    def send(self, address, size, on=None):
        return self._post(nccl.ncclSend, address, size, on)

    def receive(self, address, size, on=None):
        return self._post(nccl.ncclRecv, address, size, on)

    def abort(self):
        assert nccl.ncclCommAbort(self.handle) == 0

    def _post(self, function, address, size, on):
        return function(address, c_size_t(size), _UINT8, self.peer, self.handle, on or self.stream)


def connected_pair():
    """A sender and a receiver in this process, past their first exchange."""
    identity = unique_id()
    ranks = sender, receiver = Rank(identity, 0), Rank(identity, 1)
    for rank in ranks:
        rank.settle()
    sender.send(allocate(b"."), 1)
    receiver.receive(allocate(b"."), 1)
    for rank in ranks:
        rank.settle()
    for rank in ranks:
        drain(rank.stream)
    return ranks
