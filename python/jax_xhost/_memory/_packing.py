"""XLA programs that move boxes between shards and flat temporary arrays.

One program serves many shards, of any shapes, as long as they lie on one device. That matters
because JAX lets only 32 programs wait for a device, and each may have to wait for a training step.
Since it uses no other device, any thread may launch it without reordering the user's collectives.

Each function here takes shards, or `jax.ShapeDtypeStruct`s in their place, and returns a `Launch`.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_xhost._base import _compat
from jax_xhost._memory import _boxes, _programs
from jax_xhost._memory._boxes import Box, Form
from jax_xhost._tree._leaf import Leaf

# XLA's CPU backend widens these floats even to move them, which alters NaNs, and takes a copy of
# the whole shard for each box. So there, programs that do no arithmetic go without those passes.
_FLOAT8 = ["e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"]
_WIDENING = ["float-normalization-bf16", *(f"float-normalization-f8{name}" for name in _FLOAT8)]
_MOVES_ONLY_ON_CPU = {"xla_disable_hlo_passes": ",".join(_WIDENING)}


class Source(NamedTuple):
    shard: Any
    box: Box


class Target(NamedTuple):
    """A shard, and the flat arrays that go into boxes of it, in this order."""

    shard: Any
    leaf: Leaf
    writes: list[tuple[Box, Any]]


@dataclasses.dataclass(frozen=True)
class Launch:
    """A program with its arguments."""

    program: Any
    shards: list[Any]
    arguments: tuple[Any, ...]  # After the shards.
    wide: bool  # Whether it has 64-bit values or positions.

    def run(self) -> Any:
        """Dispatches it, and waits for nothing."""
        # New handles have the very types that `compile` assumes, and that `_boxes` relies on.
        shards = list(map(_compat.new_handle, self.shards))
        with _settings(self.wide):
            return self.program(shards, *self.arguments)

    def compile(self) -> None:
        with _settings(self.wide):
            self.program.lower(self.shards, *self.arguments).compile()


def pack(sources: Sequence[Source]) -> Launch:
    """Its result has a flat array for each box, in the device's own memory."""
    return _reading(_pack_program, sources)


def copy(sources: Sequence[Source]) -> Launch:
    """Its result has a copy of each box, which is all of a shard or whole pages of it.

    The shards must be in the same kind of memory, and so are the copies.
    """
    return _reading(_copy_program, sources)


def unpack(targets: Sequence[Target], add: bool) -> Launch:
    """It consumes the shards. Its result is new ones in the same memory, and a receipt.

    The receipt is an array that becomes ready when the program has ended. Unlike the shards, it can
    still be asked once a later program has consumed those.
    """
    shards = [target.shard for target in targets]
    index_type, wide = _widths(shards, [box for target in targets for box, _ in target.writes])
    operands, positions, values = [], [], []
    for shard, leaf, writes in targets:
        forms = tuple(box.form(shard.shape) for box, _ in writes)
        operands.append(_Operand.of(shard, forms, _programs.placement(shard.sharding, leaf)))
        positions.append([box.position(shard.shape, index_type) for box, _ in writes])
        values.append([packed for _, packed in writes])
    return Launch(_unpack_program(tuple(operands), add), shards, (positions, values), wide)


def _reading(make: Callable[[tuple["_Operand", ...]], Any], sources: Sequence[Source]) -> Launch:
    shards = [source.shard for source in sources]
    index_type, wide = _widths(shards, [source.box for source in sources])
    operands = tuple(_Operand.of(shard, (box.form(shard.shape),)) for shard, box in sources)
    positions = [box.position(shard.shape, index_type) for shard, box in sources]
    return Launch(make(operands), shards, (positions,), wide)


def _widths(shards: list[Any], boxes: list[Box]) -> tuple[type, bool]:
    """The type of the positions, and whether the program needs 64-bit types.

    With those off, JAX would silently narrow a position past 2**31, or the shards' values.
    """
    huge = max(*(shard.size for shard in shards), *(box.packed_size() for box in boxes)) >= 2**31
    return np.int64 if huge else np.int32, huge or any(x.dtype.itemsize >= 8 for x in shards)


@contextlib.contextmanager
def _settings(wide: bool) -> Iterator[None]:
    """The same on every thread, so that a worker finds what `warm_up` has compiled."""
    with _compat.plain_context(wide), jax.enable_x64(wide):
        yield


class _Operand(NamedTuple):
    """All that a program's text depends on, for one of its shards."""

    shape: tuple[int, ...]
    dtype: Any
    sharding: Any
    forms: tuple[Form, ...]
    placement: Any  # Of the result, if the shard is written.

    @classmethod
    def of(cls, shard: Any, forms: tuple[Form, ...], placement: Any = None) -> "_Operand":
        return cls(shard.shape, shard.dtype, shard.sharding, forms, placement)

    @property
    def device(self) -> Any:
        return next(iter(self.sharding.device_set))

    @property
    def on_host(self) -> bool:
        return bool(self.sharding.memory_kind != self.device.default_memory().kind)


def jit_for(function: Any, device: Any, add: bool = False, **options: Any) -> Any:
    moves_only = _MOVES_ONLY_ON_CPU if device.platform == "cpu" and not add else None
    return jax.jit(function, compiler_options=moves_only, **options)


# As in `_fence`, each program is a function of its own, so that dropping it frees what JAX keeps.
@functools.lru_cache(maxsize=_programs.MAX_PROGRAMS)
def _pack_program(operands: tuple[_Operand, ...]) -> Any:
    def jax_xhost_pack(shards: list[Any], positions: list[Any]) -> list[Any]:
        return [
            _boxes.read(shard, operand.forms[0], at, operand.on_host)
            for operand, shard, at in zip(operands, shards, positions, strict=True)
        ]

    device = operands[0].device
    own_memory = jax.sharding.make_single_device_sharding(device)
    return jit_for(jax_xhost_pack, device, out_shardings=own_memory)


@functools.lru_cache(maxsize=_programs.MAX_PROGRAMS)
def _copy_program(operands: tuple[_Operand, ...]) -> Any:
    def jax_xhost_keep(shards: list[Any], positions: list[Any]) -> list[Any]:
        return [
            _boxes.copy(shard, operand.forms[0], at, operand.on_host)
            for operand, shard, at in zip(operands, shards, positions, strict=True)
        ]

    return jit_for(jax_xhost_keep, operands[0].device, out_shardings=operands[0].sharding)


@functools.lru_cache(maxsize=_programs.MAX_PROGRAMS)
def _unpack_program(operands: tuple[_Operand, ...], add: bool) -> Any:
    def jax_xhost_unpack(shards: list[Any], positions: list[Any], values: list[Any]) -> Any:
        results = []
        for i, (operand, shard) in enumerate(zip(operands, shards, strict=True)):
            for form, at, packed in zip(operand.forms, positions[i], values[i], strict=True):
                shard = _boxes.write(shard, form, at, packed, add, operand.on_host)
            results.append(shard)
        return results, jnp.zeros((), jnp.bool_)

    device = operands[0].device
    own_memory = jax.sharding.make_single_device_sharding(device)
    return jit_for(
        jax_xhost_unpack,
        device,
        add,
        donate_argnums=0,
        keep_unused=True,  # A shard that is written whole gives only its memory.
        out_shardings=([operand.placement for operand in operands], own_memory),
    )
