"""Python and NumPy leaves travel by value."""

import enum
import math
import struct

import jax
import ml_dtypes
import numpy as np
import pytest

import jax_xhost
from harness import DEFAULT, MIB, assert_equal, holds, over, pattern, pointers

W = pattern(8)
VALUES = [
    *(True, False, 0, -1, 128, 5_000_000_000, -(10**5000), 0.1, -0.0, math.inf, 1e-320, 1 - 2j),
    struct.unpack("d", struct.pack("Q", 0xFFF8_0000_0000_1234))[0],
    *("", "ü\n\0", "\ud83d\ude00", b"", b"\n\xff\0"),
    *(
        np.int64(2**62 + 1),
        np.float64(0.1),
        np.bool_(True),
        np.str_("é"),
        np.datetime64("2020-01-02"),
    ),
    *(np.array(3, np.uint64), pattern((3, 5), np.float64).T, np.zeros((0, 2), np.float32)),
    *(pattern(5, dtype) for dtype in (ml_dtypes.bfloat16, ml_dtypes.int4, np.bool_, np.complex128)),
    *(np.array(["a", "bcd"]), np.arange(3, dtype=">i2"), np.arange(2, dtype="m8[ms]")),
    pattern(3 * MIB, np.uint8),
]


def assert_same(got, wanted):
    assert type(got) is type(wanted), (got, wanted)
    if isinstance(wanted, float | complex | np.generic | np.ndarray):
        got, wanted = np.asarray(got), np.asarray(wanted)
        assert (got.dtype, got.shape, got.tobytes()) == (
            wanted.dtype,
            wanted.shape,
            wanted.tobytes(),
        )
    else:
        assert got == wanted


@over(*DEFAULT, "link-nccl")
def test_each_arrives_with_its_type_and_exact_value(pair):
    @pair.run
    def _(me):
        own = [np.zeros(2) if i % 2 else "own" for i in range(len(VALUES))]
        src = {"w": me.array(W, 0), "host": VALUES if me.rank == 0 else own, "f": len}
        result = me.transfer(src, {"w": me.zeros_like(W, 1), "host": own, "f": max})
        if me.rank == 1:
            assert_equal(result["w"], W)
            for got, wanted in zip(result["host"], VALUES, strict=True):
                assert_same(got, wanted)
            assert result["f"] is max and not any(array.any() for array in own[1::2])
            assert result["host"][-1].flags.writeable
        elif not me.link:
            assert all(got is kept for got, kept in zip(result["host"], own, strict=True))


@over("shm", "nccl", "link")
def test_they_come_from_the_lowest_sender_and_reach_every_receiver(trio):
    @trio.run
    def _(me):
        cases = [([1, 0], [2]), ([2], [0]), ([2], [0, 1])]
        for senders, receivers in cases + [([2, 1], [0, 2]), ([1], [1, 0]), ([0], [0])] * (
            not me.link
        ):
            host = {"n": me.rank, "a": np.arange(me.rank + 1.0), "s": "x" * me.rank}
            src, dst = (
                me.array(W, me.sharding(senders, ["x"])),
                me.zeros_like(W, me.sharding(receivers)),
            )
            result = me.transfer([src, host], [dst, {"n": -1, "a": -1, "s": -1}])
            if me.rank in receivers or (me.link and result):
                root = min(senders)
                assert (result[1]["n"], result[1]["s"]) == (root, "x" * root)
                assert_same(result[1]["a"], np.arange(root + 1.0))
            elif not me.link:
                assert result[1] == {"n": -1, "a": -1, "s": -1}
            if me.rank in receivers:
                assert_equal(result[0], W)


@over("shm", "nccl", "link")
def test_they_are_read_during_the_call(pair):
    @pair.run
    def _(me):
        me.greet()
        counts = np.ones(MIB, np.int32)
        if me.rank == 1:
            me.hear("changed")
        transfer = me.start([me.array(W, 0), counts], [me.zeros_like(W, 1), 0])
        if me.rank == 0:
            counts += 1
            me.tell("changed")
        transfer.wait()
        if me.rank == 1:
            assert (transfer.result()[1] == 1).all()


@over(*DEFAULT, "link-nccl")
def test_a_numpy_source_is_written_into_an_array_in_place(pair):
    @pair.run
    def _(me):
        table, count = pattern((4, 6), np.float32), np.int32(7)
        columns = me.sharding([(1, 0), (1, 1)], [None, "x"])
        dst = [me.zeros_like(table, columns), me.zeros_like(count, 1), me.zeros_like(W, 1)]
        before = pointers(dst)
        result = me.transfer(
            [np.zeros_like(table) if me.rank else table, count, me.array(W, 0)], dst
        )
        if me.rank == 1:
            assert_equal(result, [table, count, W])
            assert pointers(result) == before


@over("shm", "nccl", "link")
def test_a_counter_that_jit_has_made_an_array_fills_a_python_one(pair):
    @pair.run
    def _(me):
        result = me.transfer(me.array([W, np.int32(9)], 0), [me.zeros_like(W, 1), 0])
        if me.rank == 1:
            assert_same(result[1], np.int32(9))


@over("link")
def test_a_link_needs_no_array(pair):
    @pair.run
    def _(me):
        if me.rank == 0:
            me.link.send({"step": 3, "table": W}).wait()
        else:
            result = me.link.receive({"step": 0, "table": me.zeros_like(W, 1)}).result()
            assert result["step"] == 3
            assert_equal(result["table"], W)


class Colour(enum.IntEnum):
    RED = 1


@over("shm")
def test_what_cannot_travel_is_refused_with_advice_that_works(pair):
    @pair.run
    def _(me):
        src, dst = me.array(W, 0), me.zeros_like(W, 1)
        for error, words, leaf, target in [
            (TypeError, "'1'.*type set", {1}, 0),
            (TypeError, "'1'.*type Colour", Colour.RED, 0),
            (TypeError, "'1'.*object", np.array([None]), 0),
            (TypeError, "'1'.*MaskedArray", np.ma.zeros(2), 0),
            (TypeError, "'1'.*callable", len, 0),
            (TypeError, r"'1'.*np.asarray\(value, 'int32'\)", 5, me.zeros_like(np.int32(0), 1)),
            (
                ValueError,
                "'1'.*int64.*int32",
                np.int64(5_000_000_000),
                me.zeros_like(np.int32(0), 1),
            ),
            (TypeError, "'1'.*jax.Array", me.array(W, 0), W),
            (ValueError, "limit.*np.frombuffer", bytes(MIB + 1), b""),
        ]:
            with pytest.raises(error, match=words):
                jax_xhost.transfer([src, leaf], [dst, target])
        with pytest.raises(TypeError, match="accumulate"):
            jax_xhost.transfer([src, 1], [dst, 1], accumulate=True)
        with pytest.raises(ValueError, match="travels whole"):
            jax_xhost.transfer([src, W], [dst, W], src_index=[0], dst_index=[1])
        with pytest.raises(TypeError, match="only host leaves"):
            jax_xhost.transfer({"n": 1}, {"n": 0})
        result = jax_xhost.transfer([src, bytes(MIB)], [dst, b""], src_index=1, dst_index=2)
        if me.rank == 1:
            assert result[1] == bytes(MIB)
            assert_equal(result[0], np.where(np.arange(8) == 2, W[1], 0))


@over("shm", "link")
@pytest.mark.parametrize("odd_one", [0, 1])
def test_ends_that_differ_in_their_host_leaves_disagree(pair, odd_one):
    @pair.run
    def _(me):
        extra = [7] * (me.rank == odd_one)
        with pytest.raises(jax_xhost.MismatchError) as caught:
            me.transfer([me.array(W, 0), *extra], [me.zeros_like(W, 1), *extra])
        if me.rank == 1:
            assert_equal(caught.value.dsts[0], np.zeros_like(W))


@over("link")
def test_a_peer_cannot_make_us_allocate_without_bound(pair):
    @pair.run
    def _(me):
        with pytest.raises(jax_xhost.TransferError, match="leave room"):
            if me.rank == 0:
                me.link.send(np.zeros(257 * MIB, np.uint8)).wait()
            else:
                me.link.receive(0).wait()


@over("shm", "link")
def test_training_goes_on_from_a_peers_optax_state_with_the_same_losses(pair):
    def body(me):
        import jax.numpy as jnp
        import optax

        optimizer = optax.chain(
            optax.clip_by_global_norm(1.0), optax.adamw(optax.cosine_decay_schedule(0.1, 20))
        )

        def fresh(seed):
            params = {"w": jax.random.normal(jax.random.key(seed), (4, 4)), "b": jnp.zeros(4)}
            arrays = params, optimizer.init(params), jax.random.key(seed + 10)
            return {
                "arrays": jax.device_put(arrays, me.device(me.rank)),
                "step": 5_000_000_000 * (1 - seed),
                "order": np.random.default_rng(seed).permutation(16),
                "best": math.inf,
                "run": f"run {seed}",
                "activation": jnp.tanh,
            }

        @jax.jit
        def update(params, moments, key, x):
            key, noise = jax.random.split(key)
            x += jax.random.normal(noise, (4,))
            loss, grads = jax.value_and_grad(lambda p: jnp.sum((x @ p["w"] + p["b"]) ** 2))(params)
            changes, moments = optimizer.update(grads, moments, params)
            return (optax.apply_updates(params, changes), moments, key), loss

        def train(state):
            for _ in range(4):
                x = state["activation"](np.float32(state["order"][state["step"] % 16] / 8))
                state["arrays"], loss = update(*state["arrays"], x)
                state["step"], state["best"] = state["step"] + 1, min(state["best"], float(loss))
                yield state["run"], state["step"], float(loss), state["best"]

        state = fresh(me.rank)
        if me.rank == 0:
            list(train(state))
        there = state | {"arrays": me.spec(state["arrays"], 1 - me.rank)}
        if me.rank == 0:
            me.transfer(state, there)
        else:
            state = me.transfer(there, state)
        assert all(map(holds, jax.tree.leaves(state["arrays"])))
        return list(train(state))

    original, restored = pair.run(body)
    assert original == restored and restored[0][:2] == ("run 0", 5_000_000_005)
