"""Moves KV-cache pages from a prefill process to a decode process that never stops decoding.

    jax-xhost run -n 2 examples/kv_cache.py

Each request has its own tag, so requests arrive in whatever order prefill finishes them, and one
can be cancelled. `transfer(..., dst_index=pages)` would write straight into the pool, but it holds
the pool until the pages arrive. So the decoder receives into slots, and scatters between steps.
"""

import functools
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import jax_xhost

LAYERS, POOL_PAGES, PAGE = 4, 64, (16, 2, 64)  # A page is 16 tokens of keys and values.
PREFILL, DECODE = 0, 1

# What a scheduler would tell both ends: each request's pages in the prefill and the decode pool.
REQUESTS = {
    "long": ([3, 4, 5, 20, 41, 42], [60, 7, 8, 9, 33, 2]),
    "abandoned": ([10, 11], [50, 51]),
    "short": ([63], [12]),
    "medium": ([30, 0, 17], [21, 22, 40]),
}
PREFILL_ORDER = ["short", "medium", "abandoned", "long"]

Pools = list[jax.Array]


def on(process: int) -> jax.sharding.Sharding:
    device = jax.local_devices(process_index=process)[0]
    sharding: jax.sharding.Sharding = jax.sharding.make_single_device_sharding(device)
    return sharding


def specs(pages: int, process: int) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct((pages, *PAGE), jnp.bfloat16, sharding=on(process))] * LAYERS


def prefilled() -> Pools:
    """Stands in for the model's keys and values."""
    keys = jax.random.split(jax.random.key(0), LAYERS)
    return [jax.random.normal(key, (POOL_PAGES, *PAGE), jnp.bfloat16) for key in keys]


@jax.jit
def decode_step(pools: Pools, query: jax.Array) -> jax.Array:
    for pool in pools:
        keys, values = pool.reshape(-1, *PAGE[1:]).swapaxes(0, 1)
        query += jax.nn.softmax(keys @ query) @ values
    return jnp.tanh(query)


@functools.partial(jax.jit, donate_argnums=0)
def insert(pools: Pools, index: jax.Array, pages: Pools) -> Pools:
    return [pool.at[index].set(new) for pool, new in zip(pools, pages, strict=True)]


def prefill() -> None:
    pools = jax.device_put(prefilled(), on(PREFILL))
    for tag in PREFILL_ORDER:
        time.sleep(0.2)  # Computing this request's pages.
        pages, _ = REQUESTS[tag]
        theirs = specs(len(pages), DECODE)
        try:
            # The pages are gathered at the call, so only this report needs the wait.
            jax_xhost.start_transfer(pools, theirs, src_index=pages, tag=tag).wait()
            print(f"{tag}: delivered")
        except jax_xhost.PeerError as error:
            if not error.cancelled:
                raise
            print(f"{tag}: the decoder no longer wants it")


def decode() -> None:
    pools = [jnp.zeros(s.shape, s.dtype, device=s.sharding) for s in specs(POOL_PAGES, DECODE)]
    pending = {}
    for tag, (_, pages) in REQUESTS.items():
        slots = jax_xhost.reserve(specs(len(pages), DECODE))
        pending[tag] = jax_xhost.start_transfer(specs(POOL_PAGES, PREFILL), slots, tag=tag)
        if tag == "abandoned" and pending.pop(tag).cancel() is not None:
            print(f"{tag}: cancelled before any byte moved")

    query, step = jnp.ones(PAGE[-1], jnp.bfloat16), 0
    while pending:
        query = decode_step(pools, query).block_until_ready()
        step += 1
        for tag in [tag for tag, arriving in pending.items() if arriving.done()]:
            _, pages = REQUESTS[tag]
            pools = insert(pools, np.array(pages), pending.pop(tag).result())
            print(f"{tag}: {len(pages)} pages joined at decode step {step}")

    for pool, source in zip(pools, prefilled(), strict=True):
        expected = np.zeros_like(pool)
        for tag, (read, written) in REQUESTS.items():
            if tag != "abandoned":
                expected[written] = np.asarray(source)[read]
        if not np.array_equal(pool, expected):
            sys.exit("The decode pool is wrong")
    print("every page is right, and the rest of the pool is untouched")


if __name__ == "__main__":
    jax.distributed.initialize()
    if jax.process_count() != 2:
        sys.exit("This example has a prefill and a decode process: run it with -n 2")
    if jax.process_index() == PREFILL:
        prefill()
    else:
        decode()
