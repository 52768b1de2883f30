"""XLA programs over the elements of shards that lie in a device's own memory.

Each program uses one device, so any thread may launch it. Its operands have sizes that follow from
the shards' alone, so the number of changes compiles nothing. No function here waits for a result.
"""

import collections
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_xhost._base import _compat
from jax_xhost._memory import _boxes, _packing
from jax_xhost._memory._programs import MAX_PROGRAMS, placement
from jax_xhost._publishing._changes._pacing import Launch
from jax_xhost._tree._leaf import Leaf
from jax_xhost._tree._tiling import Ints

# Shards of one type that one program takes. More fill less of a device's queue, which holds 32
# programs, and take longer to compile.
_MAX_BATCH = 16
# One launch reads or writes this share of a shard's elements. With more changes it is launched
# again, and with fewer it moves padding.
_SHARE, _MIN_CAPACITY = 32, 256
# And at most so many of all its shards together, which bounds the device memory that it takes.
MAX_ELEMENTS = 1 << 21
# A compiler may store the digest's terms, 8 bytes each, before it adds them. So a shard is
# summed in slabs of about this size. Smaller ones take more launches.
SLAB_ELEMENTS = 1 << 22
_GROUP = 1024  # As the digest defines it.

Keep: TypeAlias = Callable[[int, Any], None]  # Takes a shard's number, and a result that is ready.


class Shard(Protocol):
    array: Any
    leaf: Leaf

    @property
    def corner(self) -> tuple[int, ...]: ...


def sum_terms(shards: Sequence[Shard]) -> list[Any]:
    """For each shard, a scalar with the sum of the digest's terms."""
    return _for_each(shards, _sum_program, functools.partial(_launch_sums, shards))


def sums(shards: Sequence[Shard], keep: Keep) -> Iterator[Launch]:
    """The launches that give what `sum_terms` does."""
    for batch, program in _batches(shards, _sum_program):
        run = functools.partial(_launch_sums, shards, batch, program)
        yield _with_results(shards, batch, run, keep)


def compare(shards: Sequence[Shard], before: Sequence[Any]) -> list[Any]:
    """For each shard, a mask of the elements whose bits differ, in an even number of uint32."""

    def launch(batch: list[int], program: Any) -> Any:
        return _run(program, [x for i in batch for x in (shards[i].array, before[i])])

    return _for_each(shards, _compare_program, launch)


def reads(shards: Sequence[Shard], positions: Sequence[Ints], keep: Keep) -> Iterator[Launch]:
    """They give each shard's elements at these positions, in several arrays, and then padding."""
    for batch, program in _batches(shards, _read_program, _most_in_a_round):
        for chunks in _rounds(shards[batch[0]], [positions[i] for i in batch]):
            run = functools.partial(_run, program, [shards[i].array for i in batch], chunks)
            yield _with_results(shards, batch, run, keep)


def writes(
    shards: Sequence[Shard], positions: Sequence[Ints], values: Sequence[Any]
) -> Iterator[Launch]:
    """Each consumes its shards' arrays, and puts others on the same memory in their place.

    It has been compiled by the time that it is yielded.
    """

    def start(program: Any, members: list[Shard], *arguments: Any) -> Callable[[], bool]:
        arrays = _run(program, [shard.array for shard in members], *arguments)
        for shard, array in zip(members, arrays, strict=True):
            shard.array = array
        return lambda: members[0].array.is_ready()  # The next round may consume `arrays`.

    for batch, program in _batches(shards, _write_program, _most_in_a_round):
        first, members = shards[batch[0]], [shards[i] for i in batch]
        for number, chunks in enumerate(_rounds(first, [positions[i] for i in batch])):
            at, padded = number * chunks.shape[1], np.zeros(chunks.shape, values[batch[0]].dtype)
            for row, i in zip(padded, batch, strict=True):
                some = values[i][at : at + len(row)]
                row[: len(some)] = some
            typed = list(padded.view(np.uint8 if first.leaf.bits < 8 else first.array.dtype))
            if len(batch) not in _compiled_batches(program):
                handles = [_compat.new_handle(shard.array) for shard in members]
                _packing.Launch(program, handles, (chunks, typed), wide=True).compile()
                _compiled_batches(program).add(len(batch))
            yield Launch(
                first.array.device, functools.partial(start, program, members, chunks, typed)
            )


@functools.lru_cache(maxsize=MAX_PROGRAMS)
def _compiled_batches(program: Any) -> set[int]:
    """The numbers of shards for which it has been compiled."""
    return set()


def _with_results(
    shards: Sequence[Shard], batch: list[int], run: Callable[[], list[Any]], keep: Keep
) -> Launch:
    def has_ended(arrays: list[Any]) -> bool:
        if not all(array.is_ready() for array in arrays):
            return False
        for i, array in zip(batch, arrays, strict=True):
            keep(i, array)
        return True

    device = shards[batch[0]].array.device
    return Launch(device, lambda: functools.partial(has_ended, _bound_for_host(run())))


def _launch_sums(shards: Sequence[Shard], batch: list[int], program: Any) -> Any:
    numberings = np.array([_numbering(shards[i]) for i in batch], np.uint64)
    return _run(program, [shards[i].array for i in batch], numberings)


def _numbering(shard: Shard) -> list[int]:
    """Its first element's position in the leaf, and what a step along each axis adds to that."""
    shape = shard.leaf.shape
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return [sum(at * stride for at, stride in zip(shard.corner, strides, strict=True)), *strides]


def _capacity(shard: Shard) -> int:
    size = math.prod(shard.leaf.shard_shape)
    return min(max(size // _SHARE, _MIN_CAPACITY), size, MAX_ELEMENTS)


def _most_in_a_round(shard: Shard) -> int:
    return min(MAX_ELEMENTS // _capacity(shard), _MAX_BATCH)


def _rounds(shard: Shard, positions: list[Ints]) -> Iterator[Any]:
    """Tables with a row of positions for each shard. The padding lies outside the shard."""
    size, capacity = math.prod(shard.leaf.shard_shape), _capacity(shard)
    for start in range(0, max(map(len, positions)), capacity):
        table = np.full((len(positions), capacity), size, np.int32 if size < 2**31 else np.int64)
        for row, all_of_them in zip(table, positions, strict=True):
            some = all_of_them[start : start + capacity]
            row[: len(some)] = some
        yield table


def _batches(
    shards: Sequence[Shard],
    make: Callable[..., Any],
    most: Callable[[Shard], int] = lambda _: _MAX_BATCH,
) -> Iterator[tuple[list[int], Any]]:
    """Shards that are alike, with their program. Their number is a power of two."""
    alike = collections.defaultdict(list)
    for i, shard in enumerate(shards):
        array = shard.array
        where = placement(array.sharding, shard.leaf)
        alike[array.shape, array.dtype, array.device, where].append(i)
    for kind, members in alike.items():
        while members:
            count = 1 << min(len(members), most(shards[members[0]])).bit_length() - 1
            yield members[:count], make(*kind)
            del members[:count]


def _for_each(
    shards: Sequence[Shard], make: Callable[..., Any], launch: Callable[[list[int], Any], Any]
) -> list[Any]:
    results: list[Any] = [None] * len(shards)
    for batch, program in _batches(shards, make):
        for i, array in zip(batch, _bound_for_host(launch(batch, program)), strict=True):
            results[i] = array
    return results


def _bound_for_host(arrays: list[Any]) -> list[Any]:
    with _compat.plain_context():  # The user's transfer guard is not meant for these.
        for array in arrays:
            array.copy_to_host_async()
    return arrays


def _run(program: Any, arrays: list[Any], *arguments: Any) -> Any:
    return _packing.Launch(program, arrays, arguments, wide=True).run()


def _words(x: Any) -> list[Any]:
    """The elements' bits as unsigned integers. An element of 128 bits gives two."""
    if jnp.iscomplexobj(x):
        [real], [imaginary] = _words(lax.real(x)), _words(lax.imag(x))
        if x.dtype == jnp.complex128:
            return [real, imaginary]
        return [real.astype(jnp.uint64) | imaginary.astype(jnp.uint64) << 32]
    x = x.astype(jnp.uint8) if x.dtype == jnp.bool_ else _boxes.widened(x, False)
    return [lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}"))]


def _mix(x: Any) -> Any:
    x += np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> 31


def _terms(x: Any, numbering: Any) -> Any:
    positions = numbering[0]
    for axis in range(x.ndim):
        positions += lax.broadcasted_iota(jnp.uint64, x.shape, axis) * numbering[1 + axis]
    keys = (_mix(_GROUP + positions // _GROUP) | 1) * (_mix(positions % _GROUP) | 1)
    numbers = jnp.uint64(0)
    for word in _words(x):
        numbers ^= word.astype(jnp.uint64)
        numbers = _mix(numbers) if word.itemsize > 2 else numbers
    return keys * numbers


def _coordinates(positions: Any, shape: tuple[int, ...]) -> tuple[Any, ...]:
    """Unlike `jnp.unravel_index`, it leaves a position that is outside the shard so."""
    coordinates = []
    for length in reversed(shape[1:]):
        positions, coordinate = jnp.divmod(positions, length)
        coordinates.append(coordinate)
    return positions, *reversed(coordinates)


# As in `_packing`, each program is a function of its own, so that dropping it frees what JAX keeps.
@functools.lru_cache(maxsize=MAX_PROGRAMS)
def _sum_program(shape: tuple[int, ...], dtype: Any, device: Any, where: Any) -> Any:
    def of_shard(shard: Any, numbering: Any) -> Any:
        if (slabs := -(-shard.size // SLAB_ELEMENTS)) <= 1:
            return jnp.sum(_terms(shard, numbering))
        axis = max(range(len(shape)), key=lambda axis: min(shape[axis], 8 * slabs))
        thickness, work = max(shape[axis] // slabs, 1), _boxes.widened(shard, False)

        def add_slab(number: Any, total: Any) -> Any:
            """The last is moved back to fit, and its overlap with the one before is left out."""
            start = jnp.minimum(number * thickness, shape[axis] - thickness)
            slab = lax.dynamic_slice_in_dim(work, start, thickness, axis)
            moved = numbering.at[0].add(start.astype(jnp.uint64) * numbering[1 + axis])
            is_new = (
                start + lax.broadcasted_iota(start.dtype, slab.shape, axis) >= number * thickness
            )
            return total + jnp.sum(_terms(slab, moved), where=is_new)

        return lax.fori_loop(0, -(-shape[axis] // thickness), add_slab, jnp.uint64(0))

    def jax_xhost_digest(shards: list[Any], numberings: Any) -> list[Any]:
        sums: list[Any] = []
        for i, shard in enumerate(shards):
            # One after another, or the terms of all might be stored at once.
            numbering, sums = lax.optimization_barrier((numberings[i], sums))
            sums.append(of_shard(shard, numbering))
        return sums

    return _packing.jit_for(jax_xhost_digest, device)


@functools.lru_cache(maxsize=MAX_PROGRAMS)
def _compare_program(shape: tuple[int, ...], dtype: Any, device: Any, where: Any) -> Any:
    def of_pair(after: Any, before: Any) -> Any:
        differs = functools.reduce(lax.bitwise_or, map(lax.ne, _words(after), _words(before)))
        rows = jnp.pad(differs.reshape(-1), (0, -differs.size % 64)).reshape(-1, 32)
        bits = rows.astype(jnp.uint32) << lax.broadcasted_iota(jnp.uint32, rows.shape, 1)
        return bits.sum(axis=1, dtype=jnp.uint32)

    def jax_xhost_compare(pairs: list[Any]) -> list[Any]:
        return list(map(of_pair, pairs[::2], pairs[1::2]))

    return _packing.jit_for(jax_xhost_compare, device)


@functools.lru_cache(maxsize=MAX_PROGRAMS)
def _read_program(shape: tuple[int, ...], dtype: Any, device: Any, where: Any) -> Any:
    def of_shard(shard: Any, positions: Any) -> Any:
        work = jnp.atleast_1d(_boxes.widened(shard, False))
        return work.at[_coordinates(positions, shape)].get(mode="clip")

    def jax_xhost_read_changes(shards: list[Any], positions: Any) -> list[Any]:
        return [of_shard(shard, positions[i]) for i, shard in enumerate(shards)]

    return _packing.jit_for(jax_xhost_read_changes, device)


@functools.lru_cache(maxsize=MAX_PROGRAMS)
def _write_program(shape: tuple[int, ...], dtype: Any, device: Any, where: Any) -> Any:
    def of_shard(shard: Any, positions: Any, values: Any) -> Any:
        work = jnp.atleast_1d(_boxes.widened(shard, False))
        at = work.at[_coordinates(positions, shape)]
        work = at.set(values, mode="drop", unique_indices=True).reshape(shape)
        return _boxes.narrowed(work, dtype, False)

    def jax_xhost_write_changes(shards: list[Any], positions: Any, values: list[Any]) -> list[Any]:
        return [of_shard(shard, positions[i], values[i]) for i, shard in enumerate(shards)]

    return _packing.jit_for(jax_xhost_write_changes, device, donate_argnums=0, out_shardings=where)
