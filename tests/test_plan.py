"""The plan alone, on made-up devices: carried out with NumPy, it must equal NumPy."""

import collections
import itertools
import math

import numpy as np
import pytest

from jax_xhost._plan import _pieces as p
from jax_xhost._plan._plan import plan_call
from jax_xhost._tree._leaf import Leaf, Side
from jax_xhost._tree._tiling import Place, Tiling


def device(process, index):
    return process << 32 | index


def tiling(grid, devices):
    groups = np.reshape(devices, (math.prod(grid), -1)).tolist()
    return Tiling(tuple(grid), tuple(tuple(sorted(group)) for group in groups))


def leaf(shape, tiles, rank, order=None):
    local = tuple(d & 0xFFFF for held in tiles.holders for d in held if d >> 32 == rank)
    return Leaf(tuple(shape), len(shape), "int64", 64, tiles, "cpu", local, order)


def random_tiling(rng, ndim, everyone):
    while True:
        grid = rng.choice([1, 1, 2, 3, 4], ndim).tolist()
        count = math.prod(grid) * rng.integers(1, 5)
        if count <= len(everyone):
            return tiling(grid, rng.permutation(everyone)[:count])


def shards(values, tiles, order):
    """Each device's shard, flat, as it lies in memory."""
    sizes = [n // parts for n, parts in zip(values.shape, tiles.grid, strict=True)]
    found = {}
    for tile, held in zip(itertools.product(*map(range, tiles.grid)), tiles.holders, strict=True):
        part = values[(..., *(slice(i * n, (i + 1) * n) for i, n in zip(tile, sizes, strict=True)))]
        found.update({d: part.transpose(order).flatten() for d in held})
    return found


def places(offset, extents, strides, axis, pages):
    steps = [np.arange(n) for n in extents]
    if pages is not None:
        steps[axis] = pages
    return np.ravel(offset + sum(g * s for g, s in zip(np.ix_(*steps), strides, strict=True)))


def pieces_of(plan, pages, src, dst):
    """(source device, destination device, is an onward copy, places read, places written)."""
    for row in plan.leaves[0].pieces.rows.tolist():
        extents, axis, read, written = row[p.EXTENTS :], plan.leaves[0].axis, None, None
        if axis is not None:
            extents[axis], read, written = pages.selections[row[p.SELECTION]]
        to = places(row[p.DST_OFFSET], extents, p.strides_of(dst), axis, written)
        at = places(row[p.SRC_OFFSET], extents, p.strides_of(src), axis, read)
        onward = row[p.ORIGIN] >= 0
        for side, buffer, named in (
            (dst if onward else src, p.SRC_BUFFER, p.SRC_DEVICE),
            (dst, p.DST_BUFFER, p.DST_DEVICE),
        ):
            assert row[buffer] < 0 or side.devices[row[buffer]] == row[named] & 0xFFFF
        yield row[p.SRC_DEVICE], row[p.DST_DEVICE], onward, to if onward else at, to


@pytest.mark.parametrize("batch", range(8))
def test_random_plans_equal_numpy(batch):
    for seed in range(batch * 100, batch * 100 + 100):
        check_random_plan(np.random.default_rng(seed))


def check_random_plan(rng):
    count, each, ndim = (int(rng.integers(*r)) for r in ((1, 13), (1, 5), (0, 4)))
    hosts = tuple(rng.integers(0, 3, count).tolist())
    everyone = [device(q, i) for q in range(count) for i in range(each)]
    src_tiles, dst_tiles = (random_tiling(rng, ndim, everyone) for _ in range(2))
    src_order, dst_order = (tuple(rng.permutation(ndim).tolist()) for _ in range(2))
    grids = zip(src_tiles.grid, dst_tiles.grid, strict=True)
    shape = [math.lcm(a, b) * int(rng.integers(1, 3)) for a, b in grids]
    paged, adds = ndim > 0 and rng.random() < 0.5, rng.random() < 0.3
    dst_shape, axis, src_index, dst_index = list(shape), 0, None, None
    if paged:
        axis = int(rng.integers(ndim))
        dst_shape[axis] = dst_tiles.grid[axis] * int(rng.integers(1, 6))
        dst_index = rng.choice(dst_shape[axis], rng.integers(dst_shape[axis] + 1), replace=adds)
        src_index = rng.integers(shape[axis], size=len(dst_index))
    values, old = rng.integers(1, 1 << 40, shape), rng.integers(1, 1 << 40, dst_shape)
    expected = np.array(old)
    where = (slice(None),) * axis + (dst_index,) if paged else ...
    chosen = values.take(src_index, axis) if paged else values
    if not adds:
        expected[where] = chosen
    elif paged:
        np.add.at(expected, where, chosen)
    else:
        expected += chosen

    sources, memory = shards(values, src_tiles, src_order), shards(old, dst_tiles, dst_order)
    pieces = {}
    for rank in range(count):
        src, dst = (
            leaf(shape, src_tiles, rank, src_order),
            leaf(dst_shape, dst_tiles, rank, dst_order),
        )
        sides, owners = (Side(("x",), (src,)), Side(("x",), (dst,))), ((0,) * paged,) * 2
        plan = plan_call(*sides, Place(rank, hosts), axis, owners, paged, adds)
        pages = plan.plain_pages or plan.pager.select([src_index], [dst_index])
        pieces[rank] = list(pieces_of(plan, pages, src, dst))

    wires = collections.defaultdict(collections.deque)
    for rank, own in pieces.items():
        for s, d, _, read, _ in own:
            assert rank in (s >> 32, d >> 32)
            if d >> 32 != rank:
                wires[rank, d >> 32].append((s, d, sources[s][read]))
    received = collections.Counter()
    for rank, own in pieces.items():
        for s, d, onward, read, written in (piece for piece in own if piece[1] >> 32 == rank):
            if s >> 32 == rank:
                data = (memory if onward else sources)[s][read]
            else:
                *devices, data = wires[s >> 32, rank].popleft()
                assert devices == [s, d]
                received[rank] += len(data)
                (replicas,) = (held for held in src_tiles.holders if s in held)
                assert all(r >> 32 != rank for r in replicas)
                assert hosts[s >> 32] == hosts[rank] or all(
                    hosts[r >> 32] != hosts[rank] for r in replicas
                )
            if adds and not onward:
                np.add.at(memory[d], written, data)
            else:
                memory[d][written] = data
    assert not any(wires.values())
    for d, shard in shards(expected, dst_tiles, dst_order).items():
        np.testing.assert_array_equal(memory[d], shard)
    for rank in received if not paged else ():
        distinct = sum(any(d >> 32 == rank for d in held) for held in dst_tiles.holders)
        assert received[rank] <= distinct * old.size // len(dst_tiles.holders)


def bytes_by_sender(src_tiles, dst_tiles, shapes, processes):
    sent = collections.Counter()
    paths = tuple(f"{i:04}" for i in range(len(shapes)))
    for rank in dst_tiles.processes:
        src, dst = (
            Side(paths, tuple(leaf(s, t, rank) for s in shapes)) for t in (src_tiles, dst_tiles)
        )
        plan = plan_call(src, dst, Place(rank, tuple(range(processes))))
        for part in plan.leaves:
            for row in part.pieces.rows:
                sent[row[p.SRC_DEVICE] >> 32] += math.prod(row[p.EXTENTS :])
    return sent


def test_receivers_take_replicas_in_turn():
    src = tiling([1], [device(q, 0) for q in range(4)])
    dst = tiling([4], [device(q, 0) for q in range(4, 12)])
    assert bytes_by_sender(src, dst, [(64,)], 12) == dict.fromkeys(range(4), 32)


def test_leaves_take_replicas_in_turn_whatever_their_order():
    src = tiling([1], [device(q, 0) for q in range(4)])
    sent = bytes_by_sender(src, tiling([1], [device(4, 0)]), [(1000,), (1,)] * 8, 5)
    assert sent == dict.fromkeys(range(4), 2002)


def test_a_process_plans_only_its_own_part_of_a_large_job():
    src = tiling([1024, 1], [device(q, i) for q in range(128) for i in range(8)])
    ids = np.array([device(q, i) for q in range(128, 160) for i in range(8)])
    dst = tiling([8, 1], ids.reshape(32, 8).T)
    for rank, count in ((5, 8 * 32), (130, 1024)):
        sides = (Side(("w",), (leaf((8192, 64), t, rank),)) for t in (src, dst))
        plan = plan_call(*sides, Place(rank, tuple(range(160))))
        assert len(plan.leaves[0].pieces.rows) == count
