"""The user's JAX settings change no result, on any kind of call."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_xhost
from harness import assert_equal, over
from harness.member import SECRET

NEW = np.arange(32, dtype=np.float32).reshape(4, 8)
NEW[0, :2] = np.nan, np.inf
OLD = np.ones((4, 8), np.float32)


def own_mesh(axis_type):
    return jax.sharding.Mesh(np.array(jax.local_devices()), ("own",), axis_types=(axis_type,))


@contextlib.contextmanager
def for_every_thread(name, value):
    before = jax.config.values[name]
    jax.config.update(name, value)
    try:
        yield
    finally:
        jax.config.update(name, before)


SETTINGS = {
    "own mesh": lambda: jax.set_mesh(own_mesh(jax.sharding.AxisType.Auto)),
    "own explicit mesh": lambda: jax.set_mesh(own_mesh(jax.sharding.AxisType.Explicit)),
    "default device": lambda: jax.default_device(jax.local_devices()[1]),
    "disable_jit": lambda: for_every_thread("jax_disable_jit", True),
    "debug_nans": lambda: for_every_thread("jax_debug_nans", True),
    "debug_infs": lambda: for_every_thread("jax_debug_infs", True),
    "strict dtypes": lambda: for_every_thread("jax_numpy_dtype_promotion", "strict"),
    "strict ranks": lambda: for_every_thread("jax_numpy_rank_promotion", "raise"),
    "transfer guard": lambda: for_every_thread("jax_transfer_guard", "disallow_explicit"),
    "x64": lambda: for_every_thread("jax_enable_x64", True),
    "no_tracing": lambda: for_every_thread("jax_no_tracing", True),
    "leak checker": lambda: for_every_thread("jax_check_tracer_leaks", True),
    "key reuse checker": lambda: for_every_thread("jax_debug_key_reuse", True),
}


def convert(tree):
    return {"rows": [tree["w"][i] + tree["bias"] for i in range(2)], "step": tree["step"]}


def calls(me):
    """Each kind of call: its sources, its destinations, its options, and what must arrive."""
    here = me.sharding([(0, 0), (0, 1)], [None, "x"])
    there = me.sharding([(1, 0), (1, 1)], ["x"])
    added = OLD.copy()
    added[[3, 0]] += NEW[[1, 2]]
    pages = {"src_index": [1, 2], "dst_index": [3, 0], "accumulate": True}
    narrow, rows = OLD.astype(jnp.int4), [NEW[0] + 1, NEW[1] + 1]
    return [
        (me.array(NEW, here), me.array(OLD, there), {}, NEW),
        (me.array(NEW, here), me.spec(OLD, there), {}, NEW),
        (me.array(NEW, here), me.array(OLD, there), pages, added),
        (me.array(narrow, 0), me.zeros_like(narrow, 1), {}, narrow),
        ([me.array(NEW, 0), NEW], me.array([OLD, OLD], 1), {}, [NEW, NEW]),
        (
            {"w": me.array(NEW, here), "bias": OLD[0], "step": np.int32(3)},
            {"rows": me.zeros_like(rows, 1), "step": me.zeros_like(np.int32(0), 1)},
            {"convert": convert, "budget": 1},
            {"rows": rows, "step": np.int32(3)},
        ),
    ]


@over("shm", "link", "staged", "nccl")
@pytest.mark.parametrize("setting", SETTINGS)
def test_a_setting_changes_no_transfer(pair, setting):
    @pair.run
    def _(me):
        for src, dst, options, expected in calls(me):
            with SETTINGS[setting]():
                result = me.transfer(src, dst, **options)
            if me.rank == 1:
                assert_equal(result, expected)


@over("shm")
@pytest.mark.parametrize("setting", SETTINGS)
def test_a_setting_changes_no_slot_key_or_fetch(pair, setting):
    @pair.run
    def _(me):
        both = me.sharding([0, 1])
        keys = jax.random.wrap_key_data(me.array(np.array([1, 2], np.uint32), both))
        src = {"w": me.array(NEW, both), "bias": OLD[0], "step": 3}
        spent, specs = me.array(OLD, both), me.spec([NEW[0], NEW[1]], both)
        with SETTINGS[setting]():
            jax_xhost.warm_up(src["w"], spent)
            moved = jax_xhost.transfer([src["w"], keys], [jax_xhost.recycle(spent), both])
            with (
                jax_xhost.Publisher("127.0.0.1:0", secret=SECRET) as publisher,
                jax_xhost.Subscriber(publisher.address, secret=SECRET) as subscriber,
            ):
                publisher.publish(src, version=1, convert=convert)
                fetched = subscriber.fetch({"rows": jax_xhost.reserve(specs), "step": 0}).result()
        assert_equal([moved[0], jax.random.key_data(moved[1])], [NEW, np.array([1, 2], np.uint32)])
        assert_equal(fetched["rows"], [NEW[0] + 1, NEW[1] + 1])
        assert fetched["step"] == 3


@over("shm")
def test_convert_ignores_a_mesh_that_is_not_its_sources_on_the_same_devices(pair):
    @pair.run
    def _(me):
        here = me.sharding([(0, 0), (0, 1)], ["x"])
        src, dst = me.array(NEW, here), me.zeros_like(NEW[0], 1)
        with SETTINGS["own explicit mesh"]():
            result = jax_xhost.transfer(src, dst, convert=lambda w: w[1] + w[2])
        if me.rank == 1:
            assert_equal(result, NEW[1] + NEW[2])
