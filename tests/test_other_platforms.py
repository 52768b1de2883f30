"""Where a TPU differs from a CPU, as far as a CPU can act the part. No TPU has run this."""

import types
from unittest import mock

import jax
import jax.extend.backend
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout

import jax_xhost
from harness import assert_equal, pattern
from jax_xhost._base import _compat
from jax_xhost._memory import _packing, _programs
from jax_xhost._tree import _trees


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_programs_are_told_the_whole_of_a_tiled_layout(order):
    where = Format(
        Layout(order, ((8, 128), (2, 1))), jax.sharding.SingleDeviceSharding(jax.devices()[0])
    )
    spec = jax.ShapeDtypeStruct((24, 256 + order[0]), np.float16, sharding=where)
    with (
        mock.patch.object(_compat, "platform_of", return_value="tpu"),
        mock.patch.object(_trees._placement, "_platform", return_value="tpu"),
    ):
        [leaf] = _trees.describe(spec, "dsts").side.leaves
    assert _programs.placement(spec.sharding, leaf) == where


@pytest.mark.parametrize("platform", ["cpu", "gpu", "tpu"])
def test_only_the_cpu_compiler_is_told_to_skip_passes(platform):
    with mock.patch.object(jax, "jit") as jit:
        _packing.jit_for(abs, types.SimpleNamespace(platform=platform))
    assert bool(jit.call_args.kwargs["compiler_options"]) == (platform == "cpu")


def test_arrays_at_one_address_on_two_chips_do_not_share_memory(spawn):
    @spawn("shm", 1, 2).call
    def _(me):
        _compat.platform_of = lambda device: "tpu"
        _compat.address = lambda shard: 4096  # Each chip's first allocation.
        values = pattern((8, 8))
        src, dst = me.array(values, (0, 0)), me.zeros_like(values, (0, 1))
        assert_equal(me.transfer(src, dst, budget=1), values)
        with pytest.raises(ValueError, match="shares memory"):
            me.transfer(src, me.zeros_like(values, (0, 0)))


def test_cpu_arrays_reach_the_right_process_when_the_default_backend_numbers_them_otherwise(spawn):
    @spawn("shm", 3).call
    def _(me):
        on_cpu = jax.process_index()
        jax.default_backend = lambda: "tpu"
        jax.process_index = lambda backend=None: on_cpu if backend == "cpu" else (on_cpu + 1) % 3
        jax_xhost.configure(timeout=20)
        values = pattern((6, 4))
        src = me.array(values, me.sharding([0, 1, 2], "x"))
        result = me.transfer(src, me.zeros_like(values, me.sharding([1, 2], (None, "x"))))
        if me.rank:
            assert_equal(result, values)
        me.barrier()


def test_a_job_needs_no_cpu_backend(spawn):
    @spawn("shm", 2).call
    def _(me):
        cpu, rank = jax.extend.backend.get_backend(), jax.process_index()

        def process_index(backend=None):
            if backend:
                raise RuntimeError(f"Unknown backend {backend}")
            return rank

        jax.default_backend = lambda: "tpu"
        jax.extend.backend.backends = lambda: {"tpu": cpu}
        jax.process_index = process_index
        values = pattern(8)
        result = me.transfer(me.array(values, 0), me.zeros_like(values, 1))
        if me.rank:
            assert_equal(result, values)
        me.barrier()
