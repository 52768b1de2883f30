"""What `convert` is given, and which of its programs are shared, never changes its result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_xhost
from harness import assert_equal, over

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
