"""What run.sh runs in its virtual machine, on Soft-RoCE. One pair serves all: starting is slow."""

import ctypes
import dataclasses
import pathlib
import resource

import pytest

import jax_xhost
from conformance import test_resharding, test_values
from faults.test_peer_faults import Duel
from harness import MIB, ROUTES, Group, assert_equal, in_background, pattern, worker
from harness.probes import status_bytes

VERBS = dataclasses.replace(ROUTES["rdma"], variables=(("FI_PROVIDER", "verbs"),))
PATIENCE = 900  # seconds: the emulated processor is slow
PACKET = 1024  # the largest payload that RoCE fits into the interface's 1,500 bytes
CAPABILITY_VERSION = 0x20080522
CAP_IPC_LOCK = 14


class Emulated(Group):
    def call(self, function, *args, deadline=None, last=False):
        return super().call(function, *args, deadline=PATIENCE, last=last)


@pytest.fixture(scope="module")
def pair():
    group = Emulated(VERBS, 2, 2)
    group.call(lambda me: setattr(worker, "TIMEOUT", PATIENCE / 2))
    yield group
    group.close()


def counters():
    names = "infiniband/rxe0/ports/1/hw_counters/rcvd_pkts", "net/lo/statistics/rx_bytes"
    return [int(pathlib.Path("/sys/class", name).read_text()) for name in names]


def test_the_device_carries_the_bytes_and_nothing_stays_pinned(pair):
    size = 20 * MIB

    def body(me):
        me.greet()
        me.barrier()
        pinned, values = status_bytes("VmPin"), pattern(size // 4)
        transfer = me.move(values)
        transfer.wait()
        if me.rank == 1:
            assert_equal(transfer.result(), values)
        assert 0 < status_bytes("VmPin") <= pinned
        return pinned

    before = counters()
    pinned = pair.run(body)
    packets, tcp = (now - then for now, then in zip(counters(), before, strict=True))
    print(f"{size} bytes: {packets} RoCE packets, {tcp} bytes of TCP; pinned when idle: {pinned}")
    assert packets >= size // PACKET
    assert tcp < size // 100


test_sizes = test_values.test_sizes_around_every_threshold
test_large_and_small_leaves = test_values.test_large_and_small_leaves_in_one_call
test_resharding_at_size = test_resharding.test_rows_to_columns_and_back_at_size


def test_fifty_sessions_transfer_and_shut_down_with_failed_calls_among_them(pair):
    """A short session ends while libfabric's own first messages on its connections are unread."""

    def transfer_and_sometimes_fail(me, number):
        values, sender = pattern(8, seed=number), number % 2
        result = me.transfer(me.array(values, sender), me.zeros_like(values, 1 - sender))
        if me.rank != sender:
            assert_equal(result, values)
        if number % 3 == 0:
            me.greet()
        if number % 5 == 1:
            with pytest.raises(jax_xhost.MismatchError):
                me.move(pattern(8 + me.rank)).wait()
        if number % 5 == 3 and me.rank == sender:
            with pytest.raises(jax_xhost.TransferTimeout):
                me.move(values, sender, 1 - sender, tag="unmatched", timeout=0.05).wait()
        me.barrier()

    for number in range(50):
        pair.run(transfer_and_sometimes_fail, number)  # Each run ends with shutdown().


def test_a_low_limit_on_locked_memory_is_named(pair):
    def unprivileged(me):
        """On a thread of its own: the kernel denies an open device to one whose rights changed."""
        libc = ctypes.CDLL(None)
        header, sets = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION), (ctypes.c_uint32 * 6)()
        assert libc.capget(header, sets) == 0
        sets[0] &= ~(1 << CAP_IPC_LOCK)
        assert libc.capset(header, sets) == 0
        me.move(pattern(8)).wait()

    pair.run(lambda me: me.greet())

    @pair.run
    def _(me):
        limits = resource.getrlimit(resource.RLIMIT_MEMLOCK)
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (8 * MIB, limits[1]))
        with pytest.raises(RuntimeError, match="`ulimit -l` allows only 8192 KiB"):
            in_background(unprivileged, me).result()
        resource.setrlimit(resource.RLIMIT_MEMLOCK, limits)


def test_a_sender_killed_in_mid_payload_gives_peer_error(pair):
    @pair.run
    def _(me):
        duel = Duel(me, 1, "sender")
        if me.rank == 1:
            duel.play_victim("mid-payload")
            me.hear("the end")
        call = duel.stop_victim("mid-payload")
        me.kill(1)
        error = call.exception(30)
        assert isinstance(error, jax_xhost.PeerError), repr(error)
        duel.check(error, "mid-payload")
