"""What only the rdma transport does. `--transport=rdma` runs the common suites over it."""

import contextlib
import os
import pathlib
import socket
import time

import numpy as np
import pytest

import jax_xhost
from harness import MIB, assert_equal, captured_logs, eventually, over, pattern

pytestmark = over("rdma")


def listening():
    """The hosts and ports, in hexadecimal, on which this process listens for TCP."""
    own = set()
    for path in pathlib.Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            own.add(str(path.readlink()))
    tables = [table.read_text() for table in pathlib.Path("/proc/self/net").glob("tcp*")]
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    return {row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own}


def test_software_listens_on_the_sessions_address_alone_and_only_until_shutdown(pair):
    @pair.run
    def _(me):
        before = listening()
        me.greet()
        loopback = socket.inet_aton("127.0.0.1")[::-1].hex().upper()
        # The session's own socket, and an endpoint for each direction.
        assert [name.split(":")[0] for name in listening() - before] == [loopback] * 3
        jax_xhost.shutdown()
        assert listening() == before


@pytest.mark.parametrize("failing", ["sender", "receiver"])
def test_a_transfer_that_fails_in_mid_read_spares_the_others(pair, failing):
    """Stopping one read closes an endpoint, under the reads of every other tag."""
    survivor = 0 if failing == "sender" else 1

    def fail_in_mid_read(me, tag):
        """Returns False if the doomed transfer ended before its peer could be stopped."""
        values, old = pattern(16 * MIB), pattern(16 * MIB, seed=1)
        src, sums, doomed = me.array(values, 0), me.array(old, 1), me.array(old, 1)
        if me.rank != survivor:
            transfers = [me.start(src, sums, accumulate=True), me.start(src, doomed, tag=tag)]
            me.tell(tag)
        else:
            me.hear(tag)
            transfers = [
                me.start(src, sums, accumulate=True),
                me.start(src, doomed, tag=tag, timeout=1.5),
            ]
            eventually(lambda: transfers[1].progress()[0] or transfers[1].done(), interval=0)
            me.stop(1 - survivor)
            eventually(transfers[1].done)
            me.resume(1 - survivor)
        written = None
        try:
            transfers[1].wait()
        except jax_xhost.TransferError as error:
            written = (error.dsts, np.array(error.dsts)) if me.rank == 1 else ()
        transfers[0].wait()
        failed_at_both_ends = all(me.gather(written is not None).values())
        if me.rank == 1:
            assert_equal(transfers[0].result(), old + values)
            if written:
                time.sleep(0.1)
                assert_equal(*written)
        return failed_at_both_ends

    @pair.run
    def _(me):
        me.greet()
        attempts = (fail_in_mid_read(me, f"doomed {attempt}") for attempt in range(20))
        assert any(attempts), "every transfer ended before its peer could be stopped"


@over("rdma", "link-rdma")
def test_ends_that_disagree_use_tcp_and_say_so(pair):
    @pair.run
    def _(me):
        with captured_logs() as logs:
            if me.link:
                me.link.close()
            jax_xhost.shutdown()
            jax_xhost.configure(transport=("rdma", "auto")[me.rank])
            if me.link:
                me.open_link()
            values = pattern(MIB)
            for sender in 0, 1:
                result = me.transfer(me.array(values, sender), me.zeros_like(values, 1 - sender))
                if me.rank != sender:
                    assert_equal(result, values)
            assert list(jax_xhost.stats()["transports"].values()) == ["tcp"]
            eventually(lambda: any("use tcp, not RDMA" in line for line in logs))
        me.barrier()
        if me.link:
            me.link.close()
        jax_xhost.shutdown()


def test_each_obstacle_is_named_with_its_cure(route, spawn, tmp_path):
    shadow = tmp_path / "libfabric.so.1"
    shadow.write_text("not a library")

    def refused(me, words):
        with pytest.raises((RuntimeError, ValueError), match=words):
            me.move(pattern(8)).wait()

    @spawn(route, env={"LD_LIBRARY_PATH": str(tmp_path), "FI_PROVIDER": "absent"}).run
    def _(me):
        refused(me, "install libfabric, which Debian and Ubuntu call libfabric1")
        me.barrier()
        shadow.unlink(missing_ok=True)
        os.environ["FI_MR_CACHE_MAX_COUNT"] = "100"
        refused(me, "FI_MR_CACHE_MAX_COUNT=0")
        del os.environ["FI_MR_CACHE_MAX_COUNT"]
        refused(me, "no provider .* with FI_PROVIDER=absent")
