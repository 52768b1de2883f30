"""Long runs leak nothing, idle costs nothing, and a crowd on few cores finishes.

JAX_XHOST_TEST_SOAK sets the number of transfers; the slow simulator gets a tenth of them.
"""

import os
import time

import jax
import pytest
from jax._src import distributed

import jax_xhost
import sim
from harness import HOST, MIB, assert_equal, eventually, over, own_threads, pattern, resources

TRANSFERS = int(os.environ.get("JAX_XHOST_TEST_SOAK", "3000"))
WINDOW = 20  # transfers in flight, half in each direction

pytestmark = pytest.mark.slow


def store_keys():
    client = distributed.global_state.client
    keys = client.key_value_dir_get_bytes("jax_xhost") if client else []
    assert keys or not client, "the library's keys have moved"
    return len(keys)


def test_a_new_tag_for_every_transfer_leaks_nothing(pair):
    def body(me):
        values = pattern(8)
        srcs = [me.array(values, rank) for rank in (0, 1)]
        dsts = [me.zeros_like(values, 1 - n % 2) for n in range(WINDOW)]

        def exchange(first, count):
            for start in range(first, first + count, WINDOW):
                # Long tags, so that keeping them would show in a short run too.
                transfers = [
                    me.start(srcs[n % 2], dsts[n], tag=f"{start + n:01000}") for n in range(WINDOW)
                ]
                for n in range(1 - me.rank, WINDOW, 2):
                    dsts[n] = transfers[n].result()
                jax_xhost.synchronize()
            me.barrier()
            return resources(), store_keys()

        before, keys_before = exchange(0, 300)
        arrays_before = len(jax.live_arrays())
        count = TRANSFERS // 10 if me.route.simulated else TRANSFERS
        after, keys_after = exchange(300, count)
        print(f"{count} transfers: {before} to {after}")
        assert keys_after == keys_before
        eventually(lambda: len(jax.live_arrays()) <= arrays_before)
        assert_equal(dsts[1 - me.rank], values)  # Only now, since its shards are live arrays too.
        assert len(after.descriptors) == len(before.descriptors)
        assert after.mappings == before.mappings
        assert after.threads == before.threads != []
        assert after.memory - before.memory < 2 * MIB
        if me.route.simulated:
            # How many calls wait at once depends on the load. Each of them has a stream, and so do
            # the two lanes and the compute stream; one more is spare.
            assert sim.leaks()["streams"] <= WINDOW + 4

    pair.run(body, deadline=120 + TRANSFERS / 50)


@over(*HOST, "tcp-striped")
def test_shutdown_releases_everything(pair):
    @pair.run
    def _(me):
        def cycle():
            me.move(pattern(3 * MIB)).wait()
            me.barrier()
            busy, keys = resources(), store_keys()
            me.barrier()
            jax_xhost.shutdown()
            eventually(lambda: not own_threads())  # The kernel lists a joined thread a bit longer.
            return busy, resources(), keys

        (busy, first, first_keys), *_, (_, last, last_keys) = [cycle() for _ in range(8)]
        print(f"{first} to {last}")
        assert len(last.descriptors) == len(first.descriptors) < len(busy.descriptors)
        assert last.mappings == first.mappings
        assert {"jax_xhost", "xhost-engine"} <= set(busy.threads)
        assert last_keys == first_keys


@over(*HOST, "tcp-striped", "link")
def test_waiting_and_idling_do_not_spin(pair):
    @pair.run
    def _(me):
        values = pattern(3 * MIB)
        me.move(values).wait()
        src, dst = me.array(values, 0), me.zeros_like(values, 1)
        me.barrier()
        start = time.process_time()
        if me.rank == 0:
            time.sleep(1.2)
        me.transfer(src, dst)
        assert time.process_time() - start < 0.3


@over(*HOST)
def test_eight_processes_exchange_all_to_all(route, shared_group):
    @shared_group(route, 8, 1).run
    def _(me):
        everyone = range(me.size)
        for round_ in range(3):
            transfers = {
                peer: me.move(pattern(MIB // 4, seed=[round_, *ends]), *ends)
                for peer in everyone
                if peer != me.rank
                for ends in [(me.rank, peer), (peer, me.rank)]
            }
            for peer, transfer in transfers.items():
                assert_equal(transfer.result(), pattern(MIB // 4, seed=[round_, peer, me.rank]))

        values = pattern((1024, 1024))
        rows, columns = me.sharding(everyone, ["x"]), me.sharding(everyone, [None, "x"])
        assert_equal(me.move(values, rows, columns).result(), values)
        assert len(jax_xhost.stats()["transports"]) == me.size - 1
