"""`jax.grad` and `jax.vjp` through `transfer(arrays, shardings)`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_xhost
from harness import assert_equal, holds, over

pytestmark = over("shm", "nccl")
RANDOM = np.random.default_rng(0)
PARAMS = [RANDOM.normal(size=(4, 4)).astype(np.float32) for _ in range(3)]
X = RANDOM.normal(size=(2, 4)).astype(np.float32)


@jax.jit
def first(w, x):
    h = jnp.tanh(x @ w)
    return {"h": h, "skip": [2 * h], "top": jnp.argmax(h, axis=1), "unused": h + 1}


@jax.jit
def second(w, y):
    return jnp.sin(y["h"] @ w) + y["skip"][0], y["top"]


@jax.jit
def third(w, h, top):
    return jnp.take_along_axis(jax.nn.log_softmax(h @ w), top[:, None], axis=1).sum()


def loss(params, x, send):
    y = send(first(params[0], x) | {"microbatch": 5_000_000_000}, 1)
    assert y.pop("microbatch") == 5_000_000_000
    return third(params[2], *send(second(params[1], y), 2))


def assert_close(array, wanted):
    for shard in array.addressable_shards:
        np.testing.assert_allclose(
            shard.data, np.asarray(wanted)[shard.index], rtol=1e-5, atol=1e-6
        )


def test_three_stages_in_three_processes_give_the_gradient_of_one(trio):
    @trio.run
    def _(me):
        wanted, wanted_grads = jax.value_and_grad(loss)(PARAMS, X, lambda tree, _: tree)
        stages = [me.sharding([0]), me.sharding([(1, 0), (1, 1)]), me.sharding([2])]
        params = [me.array(w, stage) for w, stage in zip(PARAMS, stages, strict=True)]

        def send(tree, stage):
            return jax_xhost.transfer(tree, stages[stage], tag="stages")

        for _ in range(2):
            value, grads = jax.value_and_grad(loss)(params, me.array(X, stages[0]), send)
            assert [holds(grad) for grad in grads] == [rank == me.rank for rank in range(3)]
            assert_close(grads[me.rank], wanted_grads[me.rank])
            assert_close(value, wanted)
        assert {record["tag"] for record in jax_xhost.stats()["recent"]} == {"stages"}


def test_cotangents_return_in_the_sources_shardings(pair):
    @pair.run
    def _(me):
        rows, columns = (
            me.sharding([(0, 0), (0, 1)], ["x"]),
            me.sharding([(1, 0), (1, 1)], [None, "x"]),
        )
        send = functools.partial(jax_xhost.transfer, dsts=columns)
        y, pull_back = jax.vjp(send, me.array(X, rows))
        (dx,) = pull_back(me.array(2 * X, columns))
        assert (y.sharding, dx.sharding) == (columns, rows)
        assert_equal([dx, y][me.rank], [2 * X, X][me.rank])
        # No committed array goes into this cotangent, so each process makes one of its own.
        dx = jax.grad(lambda x: 3 * send(x).sum())(me.array(X, rows))
        if me.rank == 0:
            assert_equal(dx, np.full_like(X, 3))


@over("shm")
def test_arrays_that_are_not_differentiated_travel_one_way(pair):
    @pair.run
    def _(me):
        labels, w = me.array(X, 0), me.array(X, 1)
        grad = jax.grad(lambda w: jnp.vdot(w, jax_xhost.transfer(labels, me.device(1))))(w)
        if me.rank == 1:
            assert_equal(grad, X)
            assert jax_xhost.stats()["bytes_sent"] == 0


@over("shm")
def test_all_else_under_a_transformation_says_what_to_do(pair):
    @pair.run
    def _(me):
        x, dst, there = me.array(X, me.rank), me.zeros_like(X, me.rank), me.device(1 - me.rank)

        def send(x, dsts=there, call=jax_xhost.transfer, **options):
            return call(x, dsts, **options).sum()

        options = {"src_index": [0], "accumulate": True, "convert": jnp.sin, "dsts": dst}
        options["call"] = jax_xhost.start_transfer
        for function in (
            *(jax.jit(send), jax.vmap(send), jax.jit(jax.grad(send)), jax.grad(jax.jit(send))),
            *(jax.jit(lambda _: send(x)), jax.vmap(lambda _: send(x)), jax.vmap(jax.grad(send))),
            *(jax.grad(functools.partial(send, **{key: value})) for key, value in options.items()),
        ):
            with pytest.raises(TypeError, match="outside jit"):
                function(x)
        assert jax_xhost.stats()["transfers"] == 0


@over("shm")
def test_grad_goes_through_meshes_with_explicit_axes(pair):
    def two_stages(params, x, send):
        hidden = jax.jit(lambda w, x: jnp.tanh(x @ w))(params[0], x)
        return jax.jit(lambda w, h: jnp.sin(h @ w).sum())(params[1], send(hidden))

    @pair.run
    def _(me):
        wanted = jax.grad(two_stages)(PARAMS[:2], X, lambda hidden: hidden)
        meshes = [
            jax.sharding.Mesh(
                [me.device(rank, 0), me.device(rank, 1)],
                ("x",),
                axis_types=(jax.sharding.AxisType.Explicit,),
            )
            for rank in range(2)
        ]
        rows = [jax.NamedSharding(mesh, jax.P("x")) for mesh in meshes]
        params = [me.array(PARAMS[i], jax.NamedSharding(meshes[i], jax.P())) for i in range(2)]
        send = functools.partial(jax_xhost.transfer, dsts=rows[1])
        for _ in range(2):
            grads = jax.grad(two_stages)(params, me.array(X, rows[0]), send)
            assert_close(grads[me.rank], wanted[me.rank])
