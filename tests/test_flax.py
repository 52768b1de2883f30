"""A Flax NNX model's state moves between differently partitioned copies of the model."""

import jax
import numpy as np
import optax
import pytest

from harness import IN_JOB, assert_equal, over, pointers
from harness.arrays import place
from harness.publishing import meet


def import_nnx():
    """Flax uses JAX's internals, so a new JAX may have no Flax yet. CI's oldest JAX has one."""
    try:
        from flax import nnx
    except ImportError as error:
        if not (error.name or "").startswith("jax.") or jax.__version_info__ < (0, 12):
            raise
        pytest.skip(f"this Flax does not work with jax {jax.__version__}: {error.msg[:80]}")
    return nnx


def build(seed):
    nnx = import_nnx()

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(16, 8, rngs=rngs)
            self.hidden = nnx.Linear(8, 8, rngs=rngs)
            self.dropout = nnx.Dropout(0.5, rngs=rngs)
            self.head = nnx.Embed(16, 8, rngs=rngs)
            self.head.embedding = self.embed.embedding

        def __call__(self, tokens):
            return self.head.attend(self.dropout(self.hidden(self.embed(tokens))))

    return Model(nnx.Rngs(seed))


def is_key(leaf):
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def partition(me, state, rank, matrix_spec):
    """The state on the two devices of `rank`, or its description in the other process."""

    def leaf(value):
        sharding = me.sharding([(rank, 0), (rank, 1)], matrix_spec if value.ndim == 2 else ())
        if rank != me.rank:
            return me.spec(value, sharding)
        if is_key(value):
            return jax.random.wrap_key_data(place(jax.random.key_data(value), sharding))
        return place(value, sharding)

    return jax.tree.map(leaf, state)


@over(*IN_JOB, "link")
def test_a_model_with_tied_weights_and_rng_state_gives_the_same_outputs(pair):
    def body(me):
        nnx = import_nnx()

        def outputs(state):
            # On one device, so that no collective is needed and sums run in one order.
            local = jax.device_put(state, jax.local_devices()[0])
            model = nnx.merge(graph, local)
            assert model.head.embedding is model.embed.embedding
            return np.stack([model(np.arange(6)) for _ in range(2)])

        def weights(state):
            return [leaf for leaf in jax.tree.leaves(state) if not is_key(leaf)]

        model = build(seed=me.rank)
        for _ in range(me.rank + 1):  # so that the RNG counters differ as well as the keys
            model(np.arange(6))
        graph, state = nnx.split(model)
        assert any(is_key(leaf) for leaf in jax.tree.leaves(state))
        own = outputs(state)
        trainer, sampler = partition(me, state, 0, ["x"]), partition(me, state, 1, [None, "x"])
        before = pointers(weights(sampler))
        result = me.transfer(trainer, sampler)
        if me.rank == 0:
            return own
        assert pointers(weights(result)) == before
        assert not np.array_equal(own, outputs(result))
        return outputs(result)

    np.testing.assert_array_equal(*pair.run(body))


@over("shm", "link")
def test_a_state_is_converted_to_a_plain_dict_and_back(pair):
    @pair.run
    def _(me):
        nnx = import_nnx()
        state = nnx.state(build(seed=0), nnx.Param)
        hidden = jax.tree.map(np.array, nnx.to_pure_dict(state)["hidden"])
        plain = {"w": hidden["kernel"].T, "b": hidden["bias"]}

        def to_plain(state):
            return {"w": state["hidden"]["kernel"][...].T, "b": state["hidden"]["bias"][...]}

        def to_state(plain):
            return {"hidden": {"kernel": nnx.Param(plain["w"].T), "bias": nnx.Param(plain["b"])}}

        result = me.transfer(me.array(state, 0), me.zeros_like(plain, 1), convert=to_plain)
        if me.rank == 1:
            assert_equal(result, plain)
        part = nnx.State({"hidden": state["hidden"]})
        result = me.transfer(me.array(plain, 1), me.zeros_like(part, 0), convert=to_state)
        if me.rank == 0:
            assert isinstance(result, nnx.State)
            assert_equal(result, hidden)


@over("link")
@pytest.mark.slow
def test_a_job_that_knows_no_structure_fetches_a_train_state_and_has_the_same_losses(pair):
    def body(me):
        nnx = import_nnx()

        @nnx.jit
        def train_step(model, optimizer, tokens):
            def loss_of(model):
                logits = model(tokens[:-1])
                return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[1:]).mean()

            loss, grads = nnx.value_and_grad(loss_of)(model)
            optimizer.update(model, grads)
            return loss

        def train(model, optimizer, cursor, steps):
            text, losses = np.arange(1000) ** 2 % 13, []
            for _ in range(steps):
                losses.append(float(train_step(model, optimizer, text[cursor[1] :][:9])))
                cursor[1] += 9
            return losses

        def fresh(seed):
            model = build(seed)
            return model, nnx.Optimizer(model, optax.adamw(0.05), wrt=nnx.Param)

        with meet(me) as end:
            if me.job == 0:
                (model, optimizer), cursor = fresh(seed=0), np.array([2, 0])
                train(model, optimizer, cursor, steps=3)
                state = nnx.to_pure_dict(nnx.state((model, optimizer)))
                end.publish({"state": state, "step": 3, "cursor": cursor}, version=3)
            else:
                got = end.fetch().result()  # Before this job has built any model.
                assert got["step"] == 3 and got["cursor"].tolist() == [2, 27]
                (model, optimizer), cursor = fresh(seed=1), got["cursor"]
                nnx.update((model, optimizer), got["state"])
            me.barrier()
        return train(model, optimizer, cursor, steps=4)

    first, second = pair.run(body)
    assert first == second and len(set(first)) == 4
