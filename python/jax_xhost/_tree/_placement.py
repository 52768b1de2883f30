"""JAX's devices, shardings and dtypes as the plain data that plans are made from."""

import functools
import math
import time
from typing import Any

import jax
import jax.extend.backend
import jax.numpy as jnp
from jax.sharding import Sharding

from jax_xhost._base import _abi, _compat, _settings
from jax_xhost._base._store import JobStore
from jax_xhost._tree._leaf import Leaf
from jax_xhost._tree._tiling import Place, Tiling

_PROCESS_KEY = "jax_xhost/process_index/{}"


@functools.lru_cache(maxsize=8)
def _indices_in_process(client: Any) -> dict[Any, int]:
    counts: dict[int, int] = {}
    indices = {}
    for device in sorted(client.devices(), key=lambda device: device.id):
        indices[device] = counts[device.process_index] = counts.get(device.process_index, -1) + 1
    return indices


@functools.cache
def device_id(device: Any) -> int:
    return process_of(device) << _abi.PROCESS_SHIFT | _indices_in_process(device.client)[device]


def process_of(device: Any) -> int:
    """The `jax.process_index()` of the process that has this device.

    A TPU slice numbers its processes by where their chips lie, and a CPU device carries the number
    that its process gave to `jax.distributed`. The two need not agree.
    """
    if not _numbers_may_differ() or device.platform != "cpu":
        return int(device.process_index)
    if device.process_index == jax.process_index("cpu"):
        return jax.process_index()
    return _look_up_process(device.process_index)


@functools.cache
def _numbers_may_differ() -> bool:
    """If so, this also tells the job's other processes both of this one's numbers."""
    if jax.default_backend() in ("cpu", "gpu") or "cpu" not in jax.extend.backend.backends():
        return False
    if _compat.store_client():
        JobStore().put(_PROCESS_KEY.format(jax.process_index("cpu")), str(jax.process_index()))
    return True


@functools.cache
def _look_up_process(number: int) -> int:
    seconds = _settings.current().timeout
    found = JobStore().get(_PROCESS_KEY.format(number), time.monotonic() + seconds)
    if found is None:
        raise RuntimeError(
            f"a sharding names a CPU device of the process that has process_id {number}, which has "
            f"not called jax_xhost within {seconds:g} s; it must make the same call"
        )
    return int(found)


def memory_id(shard: Any) -> int:
    """Its address, mixed with its device unless all devices of that kind share their addresses."""
    address, (device,) = _compat.address(shard), shard.sharding.device_set
    if _compat.platform_of(device) in ("cpu", "cuda"):
        return address
    return hash((device, address)) % (1 << 63)


def local_devices(platform: str) -> list[Any]:
    """This process's, by their index."""
    for backend in jax.extend.backend.backends().values():
        devices = sorted(backend.local_devices(), key=device_id)
        if devices and _compat.platform_of(devices[0]) == platform:
            return devices
    return []


def device_for_host_leaves(platform: str) -> Any:
    """Beside arrays that go by NCCL, a GPU. Else a CPU, which keeps all 64 bits of any type."""
    return (local_devices("cuda" if platform == "cuda" else "cpu") or jax.local_devices())[0]


def cuda_ordinals() -> list[int]:
    return list(map(_compat.cuda_ordinal, local_devices("cuda")))


@functools.cache
def place_in_job() -> Place:
    hosts = {process_of(device): _compat.host_of(device) for device in jax.devices()}
    return Place(jax.process_index(), tuple(hosts.get(p, -1) for p in range(jax.process_count())))


@functools.lru_cache(maxsize=1024)
def _tiling(sharding: Sharding, ndim: int, trailing: int) -> Tiling:
    # Any grid divides this shape, so one look serves every shape of this rank.
    size = sharding.num_devices
    tiles: dict[tuple[int, ...], list[int]] = {}
    for device, index in sharding.devices_indices_map((size,) * ndim).items():
        tiles.setdefault(tuple(part.start or 0 for part in index), []).append(device_id(device))
    grid = tuple(len(set(starts)) for starts in zip(*tiles, strict=True))
    assert math.prod(grid) == len(tiles)
    return Tiling(grid + (1,) * trailing, tuple(tuple(sorted(tiles[t])) for t in sorted(tiles)))


def is_key_dtype(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jax.dtypes.prng_key))


def stored_bits(dtype: Any) -> int:
    bits = jax.dtypes.itemsize_bits(dtype)
    return 8 if bits == 6 or dtype == jnp.bool_ else bits  # XLA stores these one to a byte.


@functools.lru_cache(maxsize=1024)
def _platform(sharding: Sharding) -> str:
    platform = _compat.platform_of(next(iter(sharding.device_set)))
    if platform != "cpu" and sharding.memory_kind not in (None, "device"):
        platform += f" {sharding.memory_kind}"
    if getattr(getattr(sharding, "spec", None), "unreduced", None):
        raise ValueError("is an unreduced sum, whose shards differ; reshard it to reduce it first")
    return platform


@functools.lru_cache(maxsize=8192)
def make_leaf(shape: tuple[int, ...], dtype: Any, sharding: Sharding, layout: Any) -> Leaf:
    """Its errors are sentences without their subject, which is the leaf."""
    trailing = _compat.key_shape(dtype) if is_key_dtype(dtype) else ()
    if not trailing and not (dtype == jnp.bool_ or jnp.issubdtype(dtype, jnp.number)):
        raise ValueError(f"has dtype {dtype}, which holds no plain numbers; leave it out")
    if len(shape + trailing) > _abi.MAX_RANK:
        raise ValueError(f"has more than {_abi.MAX_RANK} dimensions; reshape it")
    platform = _platform(sharding)
    try:
        tiling = _tiling(sharding, len(shape), len(trailing))
    except (ValueError, IndexError, AssertionError):
        tiling = None
    if tiling is None or any(n % parts for n, parts in zip(shape, tiling.grid, strict=False)):
        raise ValueError(
            f"has shape {shape}, which {sharding} does not cut into equal shards; change one of "
            f"them"
        )
    order = tuple(layout.major_to_minor) if layout else ()
    return Leaf(
        shape=shape + trailing,
        ndim=len(shape),
        dtype=str(dtype),
        bits=32 if trailing else stored_bits(dtype),
        tiling=tiling,
        platform=platform,
        devices=tuple(device_id(d) & _abi.INDEX_MASK for d in _compat.local_devices(sharding)),
        order=None if list(order) == sorted(order) else order,
        layout=layout,
    )
