"""Syncs GPT-2 from a fully sharded trainer to a smaller, tensor-parallel sampler, in place.

    jax-xhost run -n 3 --devices-per-process 2 examples/weight_sync.py [model.safetensors]

The last process is the sampler, and the others are the trainer.
"""

import argparse
import sys
import time

import gpt2
import jax
import numpy as np
from jax.experimental import multihost_utils

import jax_xhost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("weights", nargs="?", help=f"a safetensors file (default: {gpt2.MODEL})")
    path = gpt2.find(parser.parse_args().weights)

    jax.distributed.initialize()
    sampler = jax.process_count() - 1
    if sampler == 0:
        sys.exit("This example needs a trainer and a sampler: run it with -n 2 or more")
    is_sampler = jax.process_index() == sampler
    trainer_devices = [device for device in jax.devices() if device.process_index != sampler]
    sampler_devices = jax.local_devices(process_index=sampler)

    # A process describes the side that it does not hold by shapes and shardings alone.
    shapes = gpt2.shapes(path)
    trainer_specs = gpt2.fully_sharded(shapes, trainer_devices)
    sampler_specs = gpt2.tensor_parallel(shapes, sampler_devices)
    params = {} if is_sampler else gpt2.load(path, trainer_specs)
    weights = gpt2.zeros(sampler_specs)
    before = gpt2.pointers(weights)

    jax_xhost.warm_up(params or trainer_specs, weights)
    multihost_utils.sync_global_devices("loaded")
    start = time.perf_counter()
    weights = jax_xhost.transfer(params or trainer_specs, weights)
    jax_xhost.synchronize()
    elapsed = time.perf_counter() - start

    own_share = np.uint32(gpt2.checksum(weights if is_sampler else params))
    shares = multihost_utils.process_allgather(own_share)
    if is_sampler:
        sent, received = shares[:sampler].sum(dtype=np.uint32), shares[sampler]
        in_place = sum(a == b for a, b in zip(before, gpt2.pointers(weights), strict=True))
        stats = jax_xhost.stats()
        transports = "+".join(sorted(set(stats["transports"].values())))
        print(
            f"{len(shapes)} tensors from {len(trainer_devices)} devices to {len(sampler_devices)}"
        )
        print(f"{stats['bytes_received'] / 1e6:.1f} MB in {elapsed * 1e3:.0f} ms over {transports}")
        print(f"checksums: trainer {sent:08x}, sampler {received:08x}")
        print(f"pointers: {in_place} of {len(before)} shards are where they were")
        if sent != received or in_place != len(before):
            sys.exit("The sampler's weights are wrong, or have moved")


if __name__ == "__main__":
    main()
