"""Orders of calls that deadlock a careless use of NCCL, and what the transport asks of CUDA."""

import jax
import numpy as np
import pytest

import jax_xhost
import sim
from harness import KIB, MIB, assert_equal, eventually, over, pattern, pointers

pytestmark = over("nccl")


@pytest.fixture
def simulated(pair):
    """`pair`, for tests that look inside the simulator."""
    if not pair.route.simulated:
        pytest.skip("needs the simulator")
    yield pair
    if not pair.closed:
        pair.call(lambda me: sim.reset())


@pytest.mark.parametrize(("forward", "backward"), [(1, 0), (1, 1), (2, 1)])
def test_one_call_with_sends_and_receives(pair, forward, backward):
    @pair.run
    def _(me):
        senders = [0] * forward + [1] * backward
        values = [pattern(256, seed=i) for i in range(len(senders))]
        srcs = [me.array(v, sender) for v, sender in zip(values, senders, strict=True)]
        dsts = [me.zeros_like(v, 1 - sender) for v, sender in zip(values, senders, strict=True)]
        before = pointers(dsts)
        results = me.transfer(srcs, dsts)
        assert pointers(results) == before
        for result, expected, sender in zip(results, values, senders, strict=True):
            if me.rank != sender:
                assert_equal(result, expected)


@pytest.mark.parametrize("first", ["send", "receive"])
@pytest.mark.parametrize("tag", [None, "t"])
def test_both_processes_start_the_same_direction_first(pair, first, tag):
    @pair.run
    def _(me):
        me.greet(tag=tag)
        values = [pattern(MIB, seed=sender) for sender in range(2)]
        order = (me.rank, 1 - me.rank) if first == "send" else (1 - me.rank, me.rank)
        started = {sender: me.move(values[sender], sender, 1 - sender, tag=tag) for sender in order}
        assert_equal(started[1 - me.rank].result(), values[1 - me.rank])


def test_a_ring_in_one_call_at_first_contact(trio):
    @trio.run
    def _(me):
        values = [pattern(MIB // 4, seed=rank) for rank in range(3)]
        held = [me.array(v, rank) for rank, v in enumerate(values)]
        for step in range(1, 4):
            held = me.transfer(
                held, [me.zeros_like(v, (rank + step) % 3) for rank, v in enumerate(values)]
            )
            assert_equal(held[(me.rank - step) % 3], values[(me.rank - step) % 3])


def test_a_ring_in_which_everyone_sends_first(trio):
    @trio.run
    def _(me):
        values = [pattern(MIB // 4, seed=rank) for rank in range(3)]
        for rank, v in enumerate(values):
            jax_xhost.warm_up(me.array(v, rank), me.zeros_like(v, (rank + 1) % 3))
        previous = (me.rank - 1) % 3
        me.move(values[me.rank], me.rank, (me.rank + 1) % 3)
        assert_equal(me.move(values[previous], previous, me.rank).result(), values[previous])


def test_one_forward_one_backward_pipeline(trio):
    @trio.run
    def _(me):
        batches, last = 6, 2
        inputs = [pattern(16 * KIB, seed=batch) for batch in range(batches)]
        me.greet(0, 1)
        me.greet(1, 2)

        def receive(source):
            return jax_xhost.transfer(me.spec(inputs[0], source), me.spec(inputs[0], me.rank))

        def send(array, destination):
            jax_xhost.transfer(array, me.spec(inputs[0], destination))

        activations, gradients = [], []

        def forward(batch):
            x = me.array(inputs[batch], 0) if me.rank == 0 else receive(me.rank - 1)
            activations.append(x + 1)
            if me.rank < last:
                send(activations[batch], me.rank + 1)

        def backward(batch):
            gradients.append(2 * (activations[batch] if me.rank == last else receive(me.rank + 1)))
            if me.rank > 0:
                send(gradients[batch], me.rank - 1)

        ahead = last - me.rank
        for step in range(batches + ahead):
            if step < batches:
                forward(step)
            if step >= ahead:
                backward(step - ahead)
        assert_equal(gradients, [(x + 3) * 2 ** (ahead + 1) for x in inputs])


def test_tagged_transfers_in_opposite_orders(pair):
    @pair.run
    def _(me):
        me.greet(tag="first contact")
        values = [pattern(KIB * (1 + i % 3), seed=i) for i in range(12)]
        order = range(12) if me.rank == 0 else reversed(range(12))
        started = {i: me.move(values[i], tag=f"request {i}") for i in order}
        if me.rank == 1:
            assert_equal([started[i].result() for i in range(12)], values)


def test_strided_pieces_larger_than_the_staging_area(pair):
    @pair.run
    def _(me):
        values = pattern((2050, 2 * 1031))
        columns = [me.sharding([(rank, 0), (rank, 1)], [None, "x"]) for rank in range(2)]
        result = me.transfer(me.array(values, 0), me.zeros_like(values, columns[1]))
        back = me.transfer(result, me.zeros_like(values, 0))
        assert_equal([back, result][me.rank], values)


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_meshes_of_one_device(pair, axis_type):
    @pair.run
    def _(me):
        def on(rank, name):
            types = (getattr(jax.sharding.AxisType, axis_type),)
            mesh = jax.sharding.Mesh([me.device(rank)], (name,), axis_types=types)
            return jax.NamedSharding(mesh, jax.P(name, None))

        new, old = pattern((4, 3), seed=1), pattern((4, 3), seed=2)
        srcs = [me.array(new, on(0, name)) for name in "xy"]
        dsts = [me.array(old, on(1, name)) for name in "xy"]
        before = pointers(dsts)
        dsts = me.transfer(srcs, dsts)
        dsts = me.transfer(srcs, dsts, src_index=[3, 2, 1, 0], accumulate=True)
        assert [dst.sharding for dst in dsts] == [on(1, name) for name in "xy"]
        assert pointers(dsts) == before
        if me.rank == 1:
            assert_equal(dsts, [new + new[::-1]] * 2)


def test_starting_only_enqueues(simulated):
    @simulated.run
    def _(me):
        me.greet()
        values = pattern(MIB)
        sim.pause()
        before = sim.counter("bytes_received")
        transfers = [me.move(values) for _ in range(3)]
        me.barrier()
        assert not any(transfer.done() for transfer in transfers)
        assert sim.counter("bytes_received") == before
        sim.resume()
        if me.rank == 1:
            assert_equal([transfer.result() for transfer in transfers], [values] * 3)


def test_steady_state_creates_and_allocates_nothing(simulated):
    @simulated.run
    def _(me):
        values = pattern(KIB)
        src, dst = me.array(values, 0), me.zeros_like(values, 1)
        jax_xhost.warm_up(src, dst)
        costly = ("ncclCommInitRankConfig", "cuMemAlloc_v2")
        before = sim.calls()
        for _ in range(20):
            dst = me.transfer(src, dst)
        after = sim.calls()
        assert [after[name] for name in costly] == [before[name] for name in costly]
        assert after["ncclGroupEnd"] - before["ncclGroupEnd"] == 20
        assert sim.counter("low_priority_streams") == 0
        jax_xhost.shutdown()
        eventually(lambda: not sim.leaks())


def test_one_source_is_sent_again_while_its_earlier_loans_end(pair):
    @pair.run
    def _(me):
        values = pattern(8)
        src, spec = me.array(values, 0), me.spec(values, 1)
        transfers = [jax_xhost.start_transfer(src, spec) for _ in range(300)]
        if me.rank == 1:
            assert_equal([transfer.result() for transfer in transfers], [values] * 300)


def test_many_leaves_share_a_group(simulated):
    @simulated.run
    def _(me):
        me.greet()
        values = [pattern(16, seed=i) for i in range(50)]
        before = sim.calls()["ncclGroupEnd"]
        result = me.transfer(me.array(values, 0), me.zeros_like(values, 1))
        assert sim.calls()["ncclGroupEnd"] - before == 1
        if me.rank == 1:
            assert_equal(result, values)


def test_a_full_launch_queue_holds_up_no_other_channel(simulated):
    @simulated.run
    def _(me):
        me.greet()
        one = np.arange(4, dtype=np.int32)
        src = me.array(one, 0)
        if me.rank == 0:
            # Unanswered, these would overfill their stream's queue.
            for _ in range(400):
                jax_xhost.start_transfer(src, me.spec(one, 1))
        result = me.transfer(me.array(one, 1), me.zeros_like(one, 0), timeout=20)
        if me.rank == 1:
            result = [jax_xhost.transfer(src, me.spec(one, 1)) for _ in range(400)]
        assert_equal(result, jax.tree.map(lambda _: one, result))


@pytest.mark.parametrize("tag", [None, "t"])
def test_a_sender_that_shuts_down_at_once_loses_nothing(simulated, tag):
    @simulated.run
    def _(me):
        me.greet(tag=tag)
        values = pattern(8)
        sim.send_eagerly()
        sim.slow_down(0.2 * me.rank)
        result = me.move(values, tag=tag, timeout=10).result()
        jax_xhost.shutdown()
        if me.rank == 1:
            assert_equal(result, values)
