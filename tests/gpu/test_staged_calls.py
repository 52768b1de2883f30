"""Staging where a GPU differs from a CPU: its host memory, and a queue that is never empty.

`make test-gpu` runs these on hardware. Elsewhere they run on the simulator, which keeps them in
working order and shows nothing about a GPU.
"""

import collections

import pytest

import jax_xhost
from compile.cases import make_call
from gpu.test_first_checks import slowly
from harness import MIB, assert_equal, compilations, over, pattern, pointers
from jax_xhost.cli.bench._cases import model_shapes

pytestmark = over("nccl-staged", "cuda-staged")


@pytest.mark.parametrize("call", ["whole", "pages", "add pages"])
def test_host_memory(pair, call):
    pair.run(make_call, call, "pinned_host", ["bfloat16", "complex128", "int4"], (1024, 32))


def test_a_model_between_busy_devices(pair):
    def body(me):
        nbytes = 256 * MIB if me.route.gpu else 2 * MIB
        shapes = [*list(model_shapes(nbytes).values())[:100], (nbytes // 4,)]
        values = [pattern(shape, seed=i) for i, shape in enumerate(shapes)]
        src, dst = me.array(values, 0), me.zeros_like(values, 1)
        before, budget = pointers(dst), nbytes // 4
        state = slowly(me, slowly(me, me.array(pattern(8), me.rank)))
        jax_xhost.warm_up(src, dst, budget=budget)

        queue, steps = collections.deque([state, slowly(me, state)]), 0
        with compilations() as compiled:
            transfer = me.start(src, dst, budget=budget)
            while not transfer.done():
                queue.popleft().block_until_ready()
                queue.append(slowly(me, queue[-1]))
                steps += 1
        transfer.wait()
        assert compiled == []
        if me.rank == 1:
            assert_equal(transfer.result(), values)
            assert pointers(transfer.result()) == before
        return steps, jax_xhost.stats()["staged"] / budget

    steps, budgets = max(pair.run(body))
    print(f"{budgets:.1f} times the budget arrived in {steps} steps")
    assert budgets >= 4
