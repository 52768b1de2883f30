"""Whichever driver or NCCL call fails, both ends hear of it, and nothing hangs, lies or leaks."""

import os
from unittest import mock

import pytest

import jax_xhost
import sim
from harness import KIB, ROUTES, assert_equal, eventually, pattern

# Far above any honest wait: a transfer that ends by this timeout was never told of the fault.
TIMEOUT = 20
ONCE_PER_PROCESS = ("cuInit", "ncclGetVersion")
ONLY_AFTER_A_FAULT = ("cuGetErrorString",)
# Nothing can be done when these fail, and no transfer should suffer.
RELEASES = (
    "cuCtxPopCurrent_v2",
    "cuDevicePrimaryCtxRelease_v2",
    "cuEventDestroy_v2",
    "cuMemFree_v2",
    "cuStreamDestroy_v2",
    "ncclCommAbort",
)
# Their number depends on timing, and has no bound.
POLLS = ("cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2", "cuEventQuery", "ncclCommGetAsyncError")


def workload(me):
    """Plain, strided, tagged and local transfers. Returns the errors that they ended in."""
    values = pattern((8, KIB))
    columns = me.sharding([(1, 0), (1, 1)], [None, "x"])
    calls = [
        (0, 1, None, 1),
        (0, columns, None, 1),
        (0, 1, "tagged", 1),
        ((me.rank, 0), (me.rank, 1), None, me.rank),
    ]
    errors = []
    for src, dst, tag, receiver in calls:
        try:
            transfer = me.move(values, src, dst, tag=tag, timeout=TIMEOUT)
            result = transfer.result()
            transfer.wait()
        except RuntimeError as error:
            assert not isinstance(error, jax_xhost.TransferTimeout), error
            errors.append(f"{type(error).__name__}: {error}")
        else:
            if me.rank == receiver:
                assert_equal(result, values)
    me.barrier()
    jax_xhost.synchronize()
    assert jax_xhost.stats()["pending"] == []
    jax_xhost.shutdown()
    return errors


def attempt(me, victim, function, nth):
    """Runs the workload with one fault. Returns whether that fired, and all ranks' errors."""
    before = sim.counter("faults_fired")
    if me.rank == victim:
        sim.fail(function, nth)
    errors = workload(me)
    sim.reset()
    context = f"call {nth} of {function} on rank {victim}: {errors}"
    assert not (found := sim.violations() or sim.leaks()), f"{found} after {context}"
    outcomes = me.gather((sim.counter("faults_fired") > before, errors))
    return outcomes[victim][0], outcomes[0][1] + outcomes[1][1]


@pytest.mark.parametrize(
    "function", [f for f in sim.functions() if f not in ONCE_PER_PROCESS + ONLY_AFTER_A_FAULT]
)
def test_a_fault_at_each_call_in_turn(nccl_pair, function):
    def body(me):
        fired = failed = 0
        for victim in range(2):
            nth = 1
            while (outcome := attempt(me, victim, function, nth))[0]:
                fired += 1
                failed += bool(outcome[1])
                assert not outcome[1] or any(function in text for text in outcome[1]), outcome
                nth += 1 + (nth // 2 if function in POLLS else 0)
            assert outcome[1] == []
        assert fired
        assert (failed == 0) == (function in RELEASES)

    nccl_pair.run(body)


@pytest.mark.parametrize("victim", [0, 1], ids=["sender", "receiver"])
def test_an_asynchronous_error_reaches_both_ends(nccl_pair, victim):
    @nccl_pair.run
    def _(me):
        me.greet()
        sim.pause()
        transfer = me.move(pattern(KIB), timeout=TIMEOUT)
        me.barrier()
        if me.rank == victim:
            sim.break_communicators()
        sim.resume()
        with pytest.raises(jax_xhost.TransferError, match="NCCL") as caught:
            transfer.wait()
        assert isinstance(caught.value, jax_xhost.PeerError) == (me.rank != victim)
        me.barrier()
        jax_xhost.shutdown()
        assert sim.leaks() == {}


def test_refused_pitches_are_copied_row_by_row_without_filling_the_queue(nccl_pair):
    @nccl_pair.run
    def _(me):
        values = pattern((3000, 2))
        src = me.array(values, me.sharding([(0, 0), (0, 1)], [None, "x"]))
        jax_xhost.warm_up(src, me.zeros_like(values, 1))
        blocked = sim.counter("blocked_launches")
        sim.fail("cuMemcpy2DAsync_v2", forever=True, code=1)  # CUDA_ERROR_INVALID_VALUE
        if me.rank == 0:
            me.hear("posted")
        transfer = me.start(src, me.zeros_like(values, 1), timeout=TIMEOUT)
        me.tell("posted")
        transfer.wait()
        assert sim.counter("blocked_launches") == blocked
        if me.rank == 1:
            assert_equal(transfer.result(), values)


@pytest.mark.parametrize("when", ["joining", "launching", "running"])
def test_an_error_does_not_wait_for_another_peers_receive(shared_group, when):
    # ncclCommAbort does wait for it.
    @shared_group(ROUTES["nccl"], 3).run
    def _(me):
        values = pattern(KIB)
        me.greet(2, 1)
        if when != "joining":
            me.greet(0, 1)
        if me.rank == 1:
            healthy = me.move(values, 2, 1, timeout=TIMEOUT)
            if when != "running":
                sim.fail("ncclGroupEnd")
            with pytest.raises(jax_xhost.TransferError):
                me.move(values, 1, 0, timeout=0.2 if when == "running" else TIMEOUT).wait()
            eventually(lambda: sim.leaks().get("aborts"))
            assert not healthy.done()
        me.barrier()
        if me.rank == 2:
            me.move(values, 2, 1).wait()
        elif me.rank == 1:
            assert_equal(healthy.result(), values)


@pytest.mark.parametrize("name", ["nccl", "link-nccl"])
def test_a_process_that_only_receives_refuses_a_setting_before_it_consumes(spawn, name):
    @spawn(name).run
    def _(me):
        values = pattern(4)
        src, dst = me.array(values, 0), me.zeros_like(values, 1)
        with (
            mock.patch.dict(os.environ, {"NCCL_COMM_BLOCKING": "1"}),
            pytest.raises(ValueError, match="NCCL_COMM_BLOCKING"),
        ):
            me.transfer(src, dst)
        me.barrier()  # Or the peer's next call could still meet the setting here.
        result = me.transfer(src, dst)
        if me.rank == 1:
            assert_equal(result, values)


def test_a_refused_setting_or_a_fault_while_loading_is_not_for_good(spawn):
    settings = {
        "PJRT_GPU_ENABLE_ASYNC_DISPATCH": "1",
        "NCCL_COMM_BLOCKING": "1",
        "NCCL_COMM_ID": "127.0.0.1:1",
        "NCCL_LAUNCH_ORDER_IMPLICIT": "1",
        "CUDA_LAUNCH_BLOCKING": "1",
    }

    @spawn("nccl", processes=1, devices=2).run
    def _(me):
        values = pattern(4)
        src, dst = me.array(values, (0, 0)), me.zeros_like(values, (0, 1))
        for name, value in settings.items():
            with mock.patch.dict(os.environ, {name: value}), pytest.raises(ValueError, match=name):
                me.transfer(src, dst)
        sim.fail("cuGetErrorString")
        for function in ONCE_PER_PROCESS:
            sim.fail(function)
            with pytest.raises(RuntimeError, match=function):
                me.transfer(src, dst)
        assert sim.counter("faults_fired") == 3
        assert_equal(me.transfer(src, dst), values)
