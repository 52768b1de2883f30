"""Making and checking arrays with no collective, no compilation and no memory shared with NumPy."""

import math

import jax
import ml_dtypes
import numpy as np

from harness.probes import KIB, MIB

# Byte counts on each side of every size at which the engine or a transport changes its method:
# inline copy, ring slice, chunk, whole ring and striping, and NCCL operation.
THRESHOLDS = (16 * KIB, 256 * KIB, MIB, 4 * MIB, 8 * MIB)
SIZES = (0, 1, 63, *(threshold + step for threshold in THRESHOLDS for step in (-1, 0, 1)))


def bits_of(dtype):
    """The width of one element on the device; NumPy gives narrower types a whole byte."""
    dtype = np.dtype(dtype)
    if dtype.itemsize > 1 or dtype == np.bool_:
        return 8 * dtype.itemsize
    return (ml_dtypes.iinfo if "int" in dtype.name else ml_dtypes.finfo)(dtype).bits


def pattern(shape, dtype=np.int32, seed=0):
    """Seeded random bits, the same in every process. Floats include NaNs with payloads."""
    dtype = np.dtype(dtype)
    shape = (shape,) if isinstance(shape, int) else tuple(shape)
    size = math.prod(shape) * dtype.itemsize
    raw = np.random.default_rng(seed).bit_generator.random_raw(-(-size // 8)).view(np.uint8)[:size]
    bits = 1 if dtype == np.bool_ else bits_of(dtype)
    if bits < 8:
        raw &= (1 << bits) - 1
    return raw.view(dtype).reshape(shape)


def _unshareable(values):
    """A copy that device_put must copy again: it adopts only memory aligned to 64 bytes."""
    raw = np.empty(values.nbytes + 64, np.uint8)
    start = (16 - raw.ctypes.data) % 64
    copy = raw[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


def place(values, sharding):
    """The NumPy array `values` under `sharding`, of which this process may hold no shard."""
    values = np.asarray(values)
    shards = [
        jax.device_put(_unshareable(np.asarray(values[index])), device)
        for device, index in sharding.addressable_devices_indices_map(values.shape).items()
    ]
    array = jax.make_array_from_single_device_arrays(
        values.shape, sharding, shards, dtype=values.dtype
    )
    return jax.block_until_ready(array)


def uncommitted(values):
    """An array that JAX has put on this process's default device, as `jnp.zeros` would be."""
    return jax.block_until_ready(jax.device_put(_unshareable(values)))


def holds(array):
    """Whether this process holds a shard of `array`."""
    return isinstance(array, jax.Array) and bool(array.sharding.addressable_devices)


def pointers(tree):
    """The address of every local shard, leaf by leaf. An empty leaf has no memory to keep."""
    return [
        {s.device.id: leaf.size and s.data.unsafe_buffer_pointer() for s in leaf.addressable_shards}
        for leaf in jax.tree.leaves(tree)
        if holds(leaf)
    ]


def _raw(values):
    raw = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    bits = bits_of(values.dtype)
    return raw & ((1 << bits) - 1) if bits < 8 else raw


def assert_equal(tree, expected):
    """Every local shard of every leaf has the bits of `expected`, and there is such a shard."""
    for (path, leaf), values in zip(
        jax.tree.leaves_with_path(tree), jax.tree.leaves(expected), strict=True
    ):
        name, values = jax.tree_util.keystr(path) or "the array", np.asarray(values)
        assert holds(leaf), f"this process holds no shard of {name}: {leaf!r}"
        assert (leaf.shape, leaf.dtype) == (values.shape, values.dtype), name
        for shard in leaf.addressable_shards:
            got, want = _raw(np.array(shard.data)), _raw(np.asarray(values[shard.index]))
            if not np.array_equal(got, want):
                wrong = np.flatnonzero(got != want)
                first = wrong[0]
                raise AssertionError(
                    f"{name}, shard {shard.index} on {shard.device}: {wrong.size} of {got.size} "
                    f"bytes differ, from byte {first} to byte {wrong[-1]}: "
                    f"{got[first : first + 8]} should be {want[first : first + 8]}"
                )


def small_numbers(shape, dtype, seed=0):
    """Whole numbers whose short sums are exact in every numeric dtype."""
    real, imaginary = np.random.default_rng(seed).integers(0, 8, (2, *shape))
    return np.asarray(real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def scattered(new, old, src_index=None, dst_index=None, axis=0, accumulate=False):
    """What a transfer of the tree `new` into the tree `old` must give, computed by NumPy."""

    def leaf(new, old):
        if src_index is None and dst_index is None:
            return old + new if accumulate else new
        result = old.copy()
        source, target = np.moveaxis(new, axis, 0), np.moveaxis(result, axis, 0)
        rows = source[slice(None) if src_index is None else src_index]
        positions = np.arange(len(target))[slice(None) if dst_index is None else dst_index]
        for position, row in zip(positions, rows, strict=True):
            target[position] = target[position] + row if accumulate else row
        return result

    with np.errstate(over="ignore"):
        return jax.tree.map(leaf, new, old)
