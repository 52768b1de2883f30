"""One scenario for each rule that the simulator enforces: `python -m sim.rules rule_<name>`."""

import ctypes
import os
import signal
import sys
import threading

import sim

from . import raw
from .raw import IN_PROGRESS, allocate, borrow, busy, copy, cuda, drain, nccl, stays, until


def reported(text):
    found = sim.violations()
    assert found and all(text in violation for violation in found), found


def in_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    return thread


def rule_streams_are_asynchronous():
    stream, dst = raw.stream(), allocate(b"old")
    sim.pause()
    copy(dst, allocate(b"new"), 3, stream)
    done = raw.event(stream)
    assert stays(lambda: cuda.cuEventQuery(done) == raw.NOT_READY)
    assert ctypes.string_at(dst, 3) == b"old"
    sim.resume()
    assert until(lambda: cuda.cuEventQuery(done) == 0)
    assert ctypes.string_at(dst, 3) == b"new"


def rule_a_full_launch_queue_blocks():
    stream, dst, src = raw.stream(), allocate(b"."), allocate(b".")
    sim.pause()
    for _ in range(1024):
        copy(dst, src, 1, stream)
    assert sim.counter("blocked_launches") == 0
    in_thread(lambda: until(lambda: sim.counter("blocked_launches")) and sim.resume())
    copy(dst, src, 1, stream)
    assert sim.counter("blocked_launches") == 1


def rule_the_right_context_must_be_current():
    stream, done = raw.stream(), raw.event()
    in_thread(lambda: cuda.cuEventRecord(done, stream)).join()
    reported("no context is current")
    raw.push(1)
    assert cuda.cuEventRecord(done, stream) != 0
    reported("another device's context")
    assert cuda.cuEventRecord(done, raw.stream()) != 0
    reported("the event is another device's")


def rule_a_producer_must_be_waited_for():
    producer, stream = raw.stream(), raw.stream()
    array, dst = borrow(b"abc", producer), allocate(b"...")
    copy(dst, array, 3, stream)
    reported("missing wait")
    cuda.cuStreamWaitEvent(stream, raw.event(producer), 0)
    copy(dst, array, 3, stream)
    drain(stream)


def rule_an_event_must_be_recorded_before_it_is_waited_for():
    cuda.cuStreamWaitEvent(raw.stream(), raw.event(), 0)
    reported("not been recorded")


def rule_a_source_is_held_until_the_stream_has_passed():
    stream, dst = raw.stream(), allocate(b"...")
    early, late = borrow(b"abc", stream), borrow(b"def", stream)
    copy(dst, early, 3, stream)
    copy(dst, late, 3, stream)
    cuda.sim_release(early)
    reported("early release")
    drain(stream)
    cuda.sim_release(late)
    assert sim.violations() == []
    copy(dst, late, 3, stream)
    reported("nobody holds")
    drain(stream)


def rule_an_allocation_is_kept_until_the_stream_has_passed():
    src = allocate(b"abc")
    copy(allocate(b"..."), src, 3, raw.stream())
    cuda.cuMemFree_v2(src)
    reported("early release")


def rule_buffers_have_bounds():
    stream = raw.stream()
    assert copy(allocate(b".."), allocate(b"abc"), 3, stream) != 0
    reported("past the end")
    assert copy(allocate(b".."), ctypes.create_string_buffer(2), 2, stream) != 0
    reported("not device memory")


def rule_leaks_are_counted():
    before = sim.leaks()
    stream, event, memory = raw.stream(), raw.event(), allocate(b".")
    assert sim.leaks() == {**before, "streams": 1, "events": 1, "allocations": 1}
    cuda.cuStreamDestroy_v2(stream)
    cuda.cuEventDestroy_v2(event)
    cuda.cuMemFree_v2(memory)
    assert sim.leaks() == before
    cuda.cuEventQuery(event)
    reported("destroyed event")


def rule_a_fault_fires_at_the_chosen_call():
    sim.fail("cuInit", 2)
    assert [cuda.cuInit(0) != 0 for _ in range(3)] == [False, True, False]
    sim.fail("cuInit", forever=True)
    assert cuda.cuInit(0) != 0 and cuda.cuInit(0) != 0
    sim.reset()
    assert cuda.cuInit(0) == 0
    assert sim.counter("faults_fired") == 3


def rule_init_and_the_first_send_wait_for_both_ranks():
    identity = raw.unique_id()
    sender = raw.Rank(identity, 0)
    assert stays(lambda: sender.state() == IN_PROGRESS)
    receiver = raw.Rank(identity, 1)
    sender.settle()
    receiver.settle()
    assert sender.send(allocate(b"."), 1) == IN_PROGRESS
    assert stays(lambda: sender.state() == IN_PROGRESS)
    receiver.receive(allocate(b"."), 1)
    sender.settle()
    raw.Rank(identity, 0)
    reported("used before")


def rule_sends_wait_for_their_receives_in_order():
    sender, receiver = raw.connected_pair()
    for word in (b"one", b"two"):
        sender.send(allocate(word), 3)
        sender.settle()
    assert stays(lambda: busy(sender.stream))
    dsts = [allocate(b"..."), allocate(b"...")]
    for dst in dsts:
        receiver.receive(dst, 3)
        receiver.settle()
    drain(sender.stream)
    drain(receiver.stream)
    assert [ctypes.string_at(dst, 3) for dst in dsts] == [b"one", b"two"]


def rule_an_eager_send_is_lost_with_its_sender():
    sender, receiver = raw.connected_pair()
    sim.send_eagerly()
    sim.silence_peers()
    sender.send(allocate(b"abc"), 3)
    sender.settle()
    drain(sender.stream)
    sender.abort()
    receiver.receive(allocate(b"..."), 3)
    receiver.settle()
    assert stays(lambda: busy(receiver.stream))


def rule_launches_on_a_communicator_are_serialised():
    sender, receiver = raw.connected_pair()
    other = raw.stream()
    for rank in (sender, receiver):
        nccl.ncclGroupStart()
        rank.send(allocate(b"."), 1)
        rank.receive(allocate(b"."), 1)
        nccl.ncclGroupEnd()
    for rank in (sender, receiver):
        rank.settle()
    drain(sender.stream)
    # Each rank sends and then receives, on two streams: only side by side could they end.
    for rank, second in ((sender, other), (receiver, raw.stream())):
        rank.send(allocate(b"."), 1)
        rank.settle()
        rank.receive(allocate(b"."), 1, second)
        rank.settle()
    assert stays(lambda: busy(other))


def rule_nothing_is_on_the_stream_while_in_progress():
    sender, _ = raw.connected_pair()
    assert sender.send(allocate(b"."), 1) == IN_PROGRESS
    assert stays(lambda: not busy(sender.stream))
    raw.event(sender.stream)
    reported("may overtake")
    assert sender.send(allocate(b"."), 1) not in (0, IN_PROGRESS)
    reported("still in progress")


def rule_unequal_sizes_end_only_by_abort():
    for count, (sent, errs) in enumerate(((b"long", True), (b"s", False)), 1):
        sender, receiver = raw.connected_pair()
        sender.send(allocate(sent), len(sent))
        receiver.receive(allocate(b".."), 2)
        sender.settle()
        assert until(lambda r=receiver: r.state() != IN_PROGRESS)
        assert until(lambda n=count: sim.counter("size_mismatches") == n)
        assert (receiver.state() != 0) == errs
        assert stays(lambda r=receiver: busy(r.stream))
        receiver.abort()
        assert not busy(receiver.stream)


def rule_one_thread_at_a_time_and_groups_are_closed():
    sender, _ = raw.connected_pair()
    nccl.ncclGroupStart()
    sender.send(allocate(b"."), 1)
    in_thread(sender.state).join()
    reported("another thread")
    assert sim.leaks()["open_groups"] == 1
    nccl.ncclGroupEnd()
    assert "open_groups" not in sim.leaks()


def rule_abort_on_a_thread_without_a_context_makes_one_on_the_first_gpu():
    sender, _ = raw.connected_pair()
    in_thread(sender.abort).join()
    reported("made on GPU 0")


def rule_abort_waits_for_the_other_kernels_of_its_device():
    (idle, _), (_, spinning) = raw.connected_pair(), raw.connected_pair()
    spinning.receive(allocate(b"."), 1)
    spinning.settle()
    aborting = in_thread(lambda: raw.push() or idle.abort())
    assert stays(aborting.is_alive)
    spinning.abort()
    aborting.join()


def rule_loading_a_kernel_blocks_the_driver_until_an_abort():
    _, spinning = raw.connected_pair()
    spinning.receive(allocate(b"."), 1)
    spinning.settle()
    done = raw.event(spinning.stream)
    loading = in_thread(sim.load_kernel)
    assert until(lambda: sim.counter("kernel_loads"))
    asking = in_thread(lambda: cuda.cuEventQuery(done))
    assert stays(lambda: loading.is_alive() and asking.is_alive())
    spinning.abort()
    loading.join()
    asking.join()


def rule_bytes_cross_processes_and_a_killed_peer_may_be_silent():
    sim.silence_peers()
    identity, payload = raw.unique_id(), os.urandom(3 << 20)
    if (child := os.fork()) == 0:
        signal.alarm(30)
        sender = raw.Rank(identity, 0)
        sender.settle()
        sender.send(allocate(payload), len(payload))
        sender.settle()
        signal.pause()
    try:
        receiver, dst = raw.Rank(identity, 1), allocate(bytes(len(payload)))
        receiver.settle()
        receiver.receive(dst, len(payload))
        receiver.settle()
        drain(receiver.stream)
        assert ctypes.string_at(dst, len(payload)) == payload
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    receiver.receive(dst, 1)
    receiver.settle()
    assert stays(lambda: busy(receiver.stream) and receiver.state() == 0)
    receiver.abort()
    assert not busy(receiver.stream)


if __name__ == "__main__":
    raw.push()
    globals()[sys.argv[1]]()
    assert (unexpected := sim.violations()) == [], unexpected
