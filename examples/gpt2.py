"""GPT-2's weights, and two ways to shard them. `weight_sync.py` and `rl_sync.py` share this."""

import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

try:
    import safetensors
except ImportError:
    sys.exit("This example reads safetensors files: run `pip install safetensors huggingface_hub`")

MODEL = "openai-community/gpt2"

Shape = tuple[int, ...]
Specs = dict[str, jax.ShapeDtypeStruct]
Weights = dict[str, jax.Array]


def find(path: str | None) -> str:
    """The file that the user named, or else GPT-2 from Hugging Face (about 550 MB, cached)."""
    if path is not None:
        if not os.path.isfile(path):
            sys.exit(f"{path} is not a file: name a .safetensors file, or none to download GPT-2")
        return path
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        sys.exit(f"To download {MODEL}, run `pip install huggingface_hub`, or name a file")
    return hf_hub_download(MODEL, "model.safetensors")


def shapes(path: str) -> dict[str, Shape]:
    """Reads only the file's header."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            names = file.keys()
            return {name: tuple(file.get_slice(name).get_shape()) for name in names}
    except safetensors.SafetensorError as error:
        sys.exit(f"{path} is not a safetensors file ({error})")


def load(path: str, specs: Specs) -> Weights:
    """Each process puts its own shards on its devices."""

    def read(name: str, spec: jax.ShapeDtypeStruct) -> jax.Array:
        values = file.get_tensor(name).astype(spec.dtype)
        return jax.make_array_from_callback(
            spec.shape, spec.sharding, values.__getitem__, spec.dtype
        )

    with safetensors.safe_open(path, "numpy") as file:
        return {name: read(name, spec) for name, spec in specs.items()}


def zeros(specs: Specs) -> Weights:
    return {name: jnp.zeros(s.shape, s.dtype, device=s.sharding) for name, s in specs.items()}


def fully_sharded(shapes: dict[str, Shape], devices: list[jax.Device]) -> Specs:
    """As a trainer holds them: every tensor split along its first axis that divides."""
    return {name: split(shape, devices, range(len(shape))) for name, shape in shapes.items()}


def tensor_parallel(shapes: dict[str, Shape], devices: list[jax.Device]) -> Specs:
    """As a sampler holds them: projections split by columns or by rows, the rest replicated."""

    def axes(name: str) -> list[int]:
        if ".c_attn." in name or ".c_fc." in name:
            return [-1]
        return [0] if name.endswith(".c_proj.weight") else []

    return {name: split(shape, devices, axes(name)) for name, shape in shapes.items()}


def split(shape: Shape, devices: list[jax.Device], axes: range | list[int]) -> jax.ShapeDtypeStruct:
    spec: list[str | None] = [None] * len(shape)
    for axis in axes:
        if shape[axis] % len(devices) == 0:
            spec[axis] = "x"
            break
    sharding = NamedSharding(Mesh(np.array(devices), ("x",)), P(*spec))
    return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding)


def checksum(weights: Weights) -> int:
    """This process's share of a sum over every element's bits, weighted by its position.

    The shares add up, modulo 2**32, to the same value however the weights are sharded.
    """
    total = 0
    for number, name in enumerate(sorted(weights)):
        for shard in weights[name].addressable_shards:
            if shard.replica_id == 0:
                corner = [np.uint32(part.start or 0) for part in shard.index]
                total += (2 * number + 1) * int(_weighted_sum(shard.data, corner))
    return total % 2**32


@jax.jit
def _weighted_sum(block: jax.Array, corner: list[jax.Array]) -> jax.Array:
    position = jnp.zeros(block.shape, jnp.uint32)
    for axis, start in enumerate(corner):
        along = jax.lax.broadcasted_iota(jnp.uint32, block.shape, axis) + start
        position = position * 65599 + along
    return jnp.sum(block.view(jnp.uint32) * (2 * position + 1))


def pointers(weights: object) -> list[int]:
    return [
        shard.data.unsafe_buffer_pointer()
        for leaf in jax.tree.leaves(weights)
        for shard in leaf.addressable_shards
    ]
