"""A listener whose clients stop, or whose process is short of descriptors."""

import contextlib
import resource
import time

import pytest

import jax_xhost
from harness import captured_logs, eventually, over, stopwatch
from harness.member import SECRET

pytestmark = over("link")


@pytest.mark.parametrize("stopped", [1, 2], ids=["process 0", "process 1"])
def test_a_client_that_is_stopped_while_it_waits_holds_up_nobody(shared_group, route, stopped):
    def poll(listener):
        with contextlib.suppress(jax_xhost.TransferTimeout):
            return listener.accept(timeout=0)

    @shared_group(route, 4, 1, jobs=[1, 2, 1]).run
    def _(me):
        if me.job:
            address = me.hear(["", "first", "second"][me.job])
            me.tell(f"connecting {me.rank}")
            with jax_xhost.connect(address, secret=SECRET):
                return me.hear("done")
        with jax_xhost.listen("127.0.0.1:0", secret=SECRET) as listener:
            me.tell("first", listener.address)
            me.hear("connecting 1"), me.hear("connecting 2")
            time.sleep(0.5)
            me.stop(stopped)
            elapsed = stopwatch()
            assert poll(listener) is None
            me.tell("second", listener.address)
            with eventually(lambda: poll(listener)) as healthy:
                assert elapsed() < 10 and "1 process" in repr(healthy)
                me.resume(stopped)
                with listener.accept() as resumed:
                    assert "2 processes" in repr(resumed)
                    return me.tell("done")


def test_a_listener_says_when_it_is_out_of_descriptors(pair):
    @pair.run
    def _(me):
        if me.job == 1:
            with jax_xhost.connect(me.hear("address"), secret=SECRET):
                return me.barrier()
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        with jax_xhost.listen("127.0.0.1:0", secret=SECRET) as listener, captured_logs():
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
            try:
                me.tell("address", listener.address)
                eventually(lambda: listener._room.acceptor.obstacle)
                with pytest.raises(jax_xhost.TransferTimeout) as caught:
                    listener.accept(timeout=0.1)
            finally:
                resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            caught.match("Too many open files.*ulimit -n")
            with listener.accept():
                return me.barrier()
