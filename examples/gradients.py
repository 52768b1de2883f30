"""A pipeline as `jax.grad` of an ordinary function, with one stage in each process.

    jax-xhost run -n 3 examples/gradients.py

Every process runs the same program. A stage computes only where its weights are.
"""

import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_xhost


@jax.jit
def stage(w: jax.Array, x: dict[str, jax.Array]) -> dict[str, jax.Array]:
    return x | {"hidden": jnp.tanh(x["hidden"] @ w)}


@jax.jit
def cross_entropy(x: dict[str, jax.Array]) -> jax.Array:
    return -jnp.take_along_axis(jax.nn.log_softmax(x["hidden"]), x["labels"], axis=1).mean()


def loss(weights: list[jax.Array], x: Any, move: Callable[[Any, int], Any]) -> Any:
    for number, w in enumerate(weights):
        x = stage(w, move(x, number))
    return cross_entropy(x)


def main() -> None:
    jax.distributed.initialize()
    me, stages = jax.process_index(), range(jax.process_count())
    devices = [jax.local_devices(process_index=number)[0] for number in stages]
    random = np.random.default_rng(0)
    weights = [random.normal(0, 0.5, (8, 8)).astype(np.float32) for _ in stages]
    batch = {
        "hidden": random.random((4, 8), np.float32),
        "labels": random.integers(8, size=(4, 1), dtype=np.int32),
    }

    def place(value: Any, number: int) -> jax.Array:
        where = jax.sharding.make_single_device_sharding(devices[number])
        return jax.make_array_from_callback(value.shape, where, value.__getitem__, value.dtype)

    grads = jax.grad(loss)(
        list(map(place, weights, stages)),
        {name: place(value, 0) for name, value in batch.items()},
        lambda x, number: jax_xhost.transfer(x, devices[number]),
    )
    alone = jax.grad(loss)(weights, batch, lambda x, _: x)
    if not np.allclose(grads[me], alone[me], rtol=1e-5, atol=1e-7):
        sys.exit("This stage's gradient differs from one process's")
    print(f"stage {me} has the gradient of one process, with norm {np.linalg.norm(grads[me]):.5f}")


if __name__ == "__main__":
    main()
