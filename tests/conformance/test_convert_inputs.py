"""What `convert` is given, and which of its programs are shared, never changes its result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_xhost
from harness import assert_equal, compilations, over, slow_copy
from harness.member import SECRET

pytestmark = over("shm")
ROWS = np.arange(4, dtype=np.float32)[:, None] * np.ones((4, 8), np.float32)

LOOK_ALIKES = {
    "one slice taken twice": lambda w: [w[i] - w[0] for i in range(4)],
    "slices that cross": lambda w: [w[i] * 2 - w[j] for i in range(3) for j in range(3)],
    "signed zeros": lambda w: [jnp.pad(w[1], 1, constant_values=z) for z in (0.0, -0.0)],
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_programs_that_only_look_alike_are_not_shared(pair, name):
    @pair.run
    def _(me):
        convert = LOOK_ALIKES[name]
        result = jax_xhost.transfer(me.array(ROWS, 0), me.device(1), convert=convert, budget=1)
        if me.rank == 1:
            assert_equal(result, jax.jit(convert)(ROWS))


ONES = np.ones(8, np.float32)


def double_if_asked(tree):
    return tree["w"] * 2 if np.all(tree["mode"] == tree["asked"]) else tree["w"]


@over("shm", "link")
def test_text_reaches_the_function_as_itself_and_a_new_value_traces_again(pair):
    @pair.run
    def _(me):
        for make in str, str.encode, np.str_, lambda text: np.array([text, text]):
            for mode, factor in ("double", 2), ("single", 1), ("double", 2):
                src = {"w": me.array(ONES, 0), "mode": make(mode), "asked": make("double")}
                result = me.transfer(src, me.zeros_like(ONES, 1), convert=double_if_asked)
                if me.rank == 1:
                    assert_equal(result, ONES * factor)


def test_a_callable_reaches_the_function_as_itself(pair):
    def apply(tree):
        return tree["activation"](tree["w"])

    @pair.run
    def _(me):
        for convert in apply, jax.jit(apply):
            for activation in jnp.negative, jnp.square, lambda x: x + 5:
                src = {"w": me.array(ROWS, 0), "activation": activation}
                result = jax_xhost.transfer(src, me.device(1), convert=convert)
                if me.rank == 1:
                    assert_equal(result, activation(ROWS))


def test_text_that_the_function_makes_travels_and_costs_no_compilation(pair):
    def convert(tree):
        return {"w": -tree["w"], "name": tree["name"].upper()}

    @pair.run
    def _(me):
        for name in "first", "second":
            with compilations() as compiled:
                src = {"w": me.array(ONES, 0), "name": name}
                result = jax_xhost.transfer(src, me.device(1), convert=convert)
            if me.rank == 1:
                assert result["name"] == name.upper()
                assert_equal(result["w"], -ONES)
        assert not compiled


def aligned(values):
    """A copy whose memory JAX would share on CPU, and read only when a program runs."""
    raw = np.empty(values.nbytes + 64, np.uint8)
    copy = raw[-raw.ctypes.data % 64 :][: values.nbytes].view(values.dtype)
    copy[:] = values
    return copy


def add_bias(tree):
    return {"w": tree["w"] + tree["bias"]}


def test_numpy_inputs_may_change_as_soon_as_publish_returns():
    ones = np.ones(1 << 16, np.float32)
    with (
        jax_xhost.Publisher("127.0.0.1:0", secret=SECRET) as publisher,
        jax_xhost.Subscriber(publisher.address, secret=SECRET) as subscriber,
    ):
        for version in range(3):  # The first compiles, which gives the sources time to be ready.
            bias = aligned(ones)
            tree = {"w": slow_copy(jnp.asarray(ones), 500), "bias": bias}
            publisher.publish(tree, version=version, convert=add_bias)
            bias[:] = -1
            fetch = subscriber.fetch({"w": jnp.zeros_like(ones)}, at_least=version)
            assert_equal(fetch.result(), [2 * ones])
    jax_xhost.shutdown()
