"""Compiles the programs that staging will launch for a call, from the types of its arrays alone.

Host leaves are left out, since their types may differ from call to call.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jax_xhost._base import _compat
from jax_xhost._memory import _chunks, _packing, _programs
from jax_xhost._memory._chunks import Chunk
from jax_xhost._memory._held import Held
from jax_xhost._memory._outflow import pack_launches
from jax_xhost._memory._shards import copy_launches, whole_box
from jax_xhost._memory._writer import unpack_launches
from jax_xhost._plan._halves import Planned
from jax_xhost._tree._leaf import subset
from jax_xhost._tree._trees import Tree


def compile_programs(
    planned: Planned, src: Tree, batches: Sequence[tuple[int, ...]], dst: Held, budget: float
) -> None:
    """`batches` are the sources' leaves: first those that the user gives, then those we make."""
    batch_of = {leaf: number for number, members in enumerate(batches) for leaf in members}
    given_is_copied = _chunks.is_copied(subset(src.side, batches[0]), budget)
    copied = {
        i
        for i in src.side.held
        if not src.side.leaves[i].borrowable or (given_is_copied and batch_of[i] == 0)
    }
    launches = [launch for members in batches for launch in _copies(src, members, copied)]
    for flow, groups in _chunks.schedule(planned, src.side, budget).groups.items():
        for group in groups:
            if flow.reads:
                for batch in {batch_of[chunk.leaf] for chunk in group}:
                    chunks = [chunk for chunk in group if batch_of[chunk.leaf] == batch]
                    launches += _reads(src, chunks, copied)
            else:
                launches += _writes(dst, group)
    for launch in {launch.program: launch for launch in launches}.values():
        launch.compile()


def _shard_types(tree: Tree, i: int, own_layout: bool = True) -> list[Any]:
    """A ShapeDtypeStruct for each local shard of a leaf. Copies have the default layout."""
    leaf, own = tree.side.leaves[i], tree.types[i]
    dtype = np.uint32 if i in tree.key_dtypes else own.dtype
    types = []
    for device in _compat.local_devices(own.sharding):
        sharding = jax.sharding.make_single_device_sharding(device)
        sharding = sharding.with_memory_kind(own.sharding.memory_kind)
        where = _programs.placement(sharding, leaf) if own_layout else sharding
        types.append(jax.ShapeDtypeStruct(leaf.shard_shape, dtype, sharding=where))
    return types


def _copies(src: Tree, members: tuple[int, ...], copied: set[int]) -> Iterator[_packing.Launch]:
    leaves = [i for i in members if i in copied and i in src.types and not src.side.leaves[i].empty]
    shards = [shard for i in leaves for shard in _shard_types(src, i)]
    for _, launch in copy_launches([_packing.Source(x, whole_box(x)) for x in shards]):
        yield launch


def _reads(src: Tree, chunks: list[Chunk], copied: set[int]) -> Iterator[_packing.Launch]:
    sources = []
    for chunk in chunks:
        if chunk.leaf in src.types:
            shards = _shard_types(src, chunk.leaf, own_layout=chunk.leaf not in copied)
            sources.append(_packing.Source(shards[chunk.places[0]], chunk.box))
    for _, launch in pack_launches(sources):
        yield launch


def _writes(dst: Held, group: list[Chunk]) -> Iterator[_packing.Launch]:
    side, tied = dst.tree.side, {i for i, _ in dst.ties}
    shards_of = functools.cache(functools.partial(_shard_types, dst.tree))
    chunks = [
        (chunk, jax.ShapeDtypeStruct((chunk.box.packed_size(),), shards_of(chunk.leaf)[0].dtype))
        for chunk in group
        if chunk.leaf not in tied and not side.leaves[chunk.leaf].host
    ]
    for _, launch in unpack_launches(side, chunks, shards_of, add=False):
        yield launch
