"""Runs test bodies in real processes, over every transport.

A test asks for the `pair` fixture (two processes) or `trio` (three), each with two devices per
process, and hands it a function. Every process runs that function with its own `Member`::

    def test_bytes_arrive(pair):
        @pair.run
        def _(me):
            values = pattern((4, 8))
            result = me.transfer(me.array(values, on=0), me.zeros_like(values, on=1))
            if me.rank == 1:
                assert_equal(result, values)

The function travels by cloudpickle, so it may close over the test's parameters. `run(body, *args)`
returns the bodies' results, by rank. An exception in any process, or a missed deadline, fails the
test with every process's traceback and output.

Routes (`harness.routes`)
    Such a test runs once for each route: `shm`, `tcp`, `nccl` (on the simulated driver), and
    `link`, where the ranks form two separate jobs and `me.transfer` becomes `Link.send` on one side
    and `Link.receive` on the other.
    `@over(...)` chooses other routes, and `pytest --transport=NAME` selects one; `cuda`, on real
    GPUs, runs only when asked for.

After each body
    The harness checks that no error is left unreported, that the route's transport and no other
    carried the bytes, and that the simulator saw no violation. Then every process calls
    `jax_xhost.shutdown()`, and the processes serve the next test. A body that calls `shutdown()`
    itself must call it equally often on every process.

Processes of a test's own
    `spawn(route, processes=2, devices=1, env={...})` starts a `Group` that ends with the test, for
    bodies that kill (`me.kill`), exit (`Group.run_and_exit`) or change the process for good. Rank 0
    hosts JAX's coordinator and takes the job down with it, so choose another rank as the victim.
    `Group.call` runs a function with no set-up and no checks around it.

`me.barrier`, `me.gather`, `me.tell` and `me.hear` go through the pytest process, never through the
library under test.
"""

from harness.arrays import SIZES, assert_equal, holds, pattern, pointers, uncommitted
from harness.group import Group
from harness.jitter import random_pauses
from harness.member import Member
from harness.probes import (
    KIB,
    MIB,
    captured_logs,
    compilations,
    eventually,
    in_background,
    own_threads,
    resources,
    stopwatch,
)
from harness.programs import increment, out_of_memory, slow_copy
from harness.routes import DEFAULT, EVERY, HOST, IN_JOB, LINKS, ROUTES, Route, over

__all__ = [
    "DEFAULT",
    "EVERY",
    "HOST",
    "IN_JOB",
    "KIB",
    "LINKS",
    "MIB",
    "ROUTES",
    "SIZES",
    "Group",
    "Member",
    "Route",
    "assert_equal",
    "captured_logs",
    "compilations",
    "eventually",
    "holds",
    "in_background",
    "increment",
    "out_of_memory",
    "over",
    "own_threads",
    "pattern",
    "pointers",
    "random_pauses",
    "resources",
    "slow_copy",
    "stopwatch",
    "uncommitted",
]
