"""Small computations that donate, dawdle or fail.

Plain functions reach a worker by name, so what they compile serves every test.
"""

import jax
import jax.numpy as jnp

_increment = jax.jit(lambda x: x + 1, donate_argnums=0)


@jax.jit
def _slow_copy(x, steps):
    spun = jax.lax.fori_loop(0, steps, lambda _, m: jnp.tanh(m @ m), jnp.ones((256, 256)))
    return jnp.where(spun[0, 0] > 0, x, 0)


def increment(x):
    """Donates `x`."""
    return _increment(x)


def slow_copy(x, steps=200):
    """Reads `x` only after `steps` matrix products."""
    return _slow_copy(x, steps)


def out_of_memory(x):
    """An array like `x`, on CPU, whose computation fails after it has been dispatched."""

    def exhaust(x):
        huge = jnp.sort(jnp.broadcast_to(x.ravel()[:2], (2**23, 2**23, 2)))
        return huge[0, : x.size, 0].reshape(x.shape)

    # A CPU program allocates once its input is ready.
    return jax.jit(exhaust, out_shardings=x.sharding).lower(x).compile()(slow_copy(x))
