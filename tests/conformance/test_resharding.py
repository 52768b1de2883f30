"""Any sharding to any sharding, in place, with each byte crossing between processes once."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_xhost
from harness import EVERY, IN_JOB, assert_equal, holds, over, pattern, pointers
from harness.arrays import scattered, small_numbers

CASES = int(os.environ.get("JAX_XHOST_TEST_RESHARDS", "24"))

MESHES = [(1,), (2,), (3,), (4,), (6,), (2, 2), (2, 3), (3, 2), (1, 2), (2, 1, 2)]
DTYPES = ["bool", "int4", "uint8", "bfloat16", "int32", "float32", "complex64"]


def devices_of(*ranks):
    return [(rank, index) for rank in ranks for index in range(2)]


def check_reshard(me, new, old, sources, destinations, **options):
    """Lists of values, and a sharding for each."""
    srcs = [me.array(v, sharding) for v, sharding in zip(new, sources, strict=True)]
    dsts = [me.array(v, sharding) for v, sharding in zip(old, destinations, strict=True)]
    before = pointers(dsts)
    results = me.transfer(srcs, dsts, **options)
    if not me.link or None not in destinations:
        assert pointers(results) == before
        for result, expected, sharding in zip(
            results, scattered(new, old, **options), destinations, strict=True
        ):
            assert result.sharding == sharding
            if sharding.addressable_devices:
                assert_equal(result, expected)
    for src, values in zip(srcs, new, strict=True):
        if holds(src):
            assert_equal(src, values)


def random_sharding(random, devices, shape):
    """Arguments for Member.sharding: a mesh of some of `devices`, and a spec that fits `shape`."""
    meshes = [mesh for mesh in MESHES if np.prod(mesh) <= len(devices)]
    mesh = meshes[random.integers(len(meshes))]
    chosen = [devices[n] for n in random.permutation(len(devices))[: np.prod(mesh)]]
    spec, left = [() for _ in shape], list(shape)
    for axis in random.permutation(len(mesh)):
        dimension = random.integers(len(shape)) if shape else None
        if shape and random.random() < 0.8 and left[dimension] % mesh[axis] == 0:
            spec[dimension] += ("xyz"[axis],)
            left[dimension] //= mesh[axis]
    return chosen, [names or None for names in spec], mesh


def random_case(seed, source_devices, destination_devices):
    random = np.random.default_rng(seed)
    indexed, accumulate = random.random() < 0.5, bool(random.random() < 0.25)
    options, lengths = {"accumulate": accumulate}, None
    if indexed:
        lengths = random.choice([6, 12, 18], 2)
        count = random.integers(lengths[1] + 1)
        options |= {
            "axis": int(random.integers(2)),
            "src_index": random.integers(lengths[0], size=count),
            "dst_index": random.choice(lengths[1], count, replace=accumulate),
        }
    leaves = []
    for _ in range(random.integers(1, 3)):
        shape = random.choice([1, 3, 4, 6, 12, 18], random.integers(2 if indexed else 0, 4))
        shapes = [shape.tolist(), shape.tolist()]
        if indexed:
            shapes[0][options["axis"]], shapes[1][options["axis"]] = lengths.tolist()
        dtype = jnp.dtype(str(random.choice(DTYPES[2 if accumulate else 0 :])))
        make = small_numbers if accumulate else pattern
        values = [make(s, dtype, random.integers(2**32)) for s in shapes]
        source = random_sharding(random, source_devices, shapes[0])
        leaves.append((*values, source, random_sharding(random, destination_devices, shapes[1])))
    return leaves, options


def test_random_meshes_specs_shapes_dtypes_and_indices(trio):
    def body(me):
        me.device(0, 1)
        for seed in range(CASES):
            sides = [devices_of(0, 1), devices_of(2)] if me.link else [devices_of(0, 1, 2)] * 2
            leaves, options = random_case(seed, *sides[:: 1 if seed % 2 else -1])
            new, old, *shardings = (list(column) for column in zip(*leaves, strict=True))
            try:
                made = [[me.sharding(*arguments) for arguments in side] for side in shardings]
                check_reshard(me, new, old, *made, **options)
            except Exception as error:
                shapes = [(a.dtype.name, a.shape, b.shape) for a, b in zip(new, old, strict=True)]
                error.add_note(f"seed {seed}: {shapes} from, to {shardings} with {options}")
                raise

    trio.run(body, deadline=120 + 2 * CASES)


@over(*EVERY)
def test_rows_to_columns_and_back_at_size(pair):
    @pair.run
    def _(me):
        new, old = pattern((2052, 2564), seed=1), np.zeros((2052, 2564), np.int32)
        rows = me.sharding(devices_of(0), ["x"])
        columns = me.sharding(devices_of(1), [None, "x"])
        check_reshard(me, [new], [old], [rows], [columns])
        check_reshard(me, [new], [old], [columns], [rows])


def test_4_bit_regions_that_start_inside_a_byte(trio):
    @trio.run
    def _(me):
        new, old = (pattern((12, 6), jnp.int4, seed) for seed in (1, 2))
        rows = me.sharding(devices_of(0, 1), ["x"])
        columns = me.sharding(devices_of(2), [None, "x"])
        check_reshard(me, [new], [old], [rows], [columns])
        check_reshard(me, [new], [old], [columns], [rows])


@over(*IN_JOB)
def test_one_call_mixes_disjoint_overlapping_and_equal_device_sets(trio):
    @trio.run
    def _(me):
        everyone = devices_of(0, 1, 2)
        pairs = [
            (me.sharding(devices_of(0), ["x"]), me.sharding(devices_of(1, 2), [None, "x"])),
            (me.sharding(devices_of(0, 1), ["x"]), me.sharding(devices_of(1, 2), ["x"])),
            (me.sharding(everyone, ["x", "y"], (2, 3)), me.sharding(everyone, ["x"], (3, 2))),
            (me.sharding(everyone, ["x"]), me.sharding(everyone)),
            (me.sharding(everyone), me.sharding([2])),
        ]
        new, old = ([pattern((12, 12), seed=[n, s]) for n in range(len(pairs))] for s in (1, 2))
        check_reshard(me, new, old, *zip(*pairs, strict=True))


def traffic(me):
    stats = jax_xhost.stats()
    return list(me.gather((stats["bytes_sent"], stats["bytes_received"])).values())


def test_local_replicas_get_their_bytes_over_the_network_once(pair):
    @pair.run
    def _(me):
        new = pattern((12, 12))
        replicated = [me.sharding(devices_of(rank)) for rank in (0, 1)]
        check_reshard(me, [new], [np.zeros_like(new)], replicated[:1], replicated[1:])
        assert traffic(me) == [(new.nbytes, 0), (0, new.nbytes)]


@over("shm", "nccl")
def test_a_replica_in_the_same_process_is_preferred(pair):
    @pair.run
    def _(me):
        new = pattern((12, 12))
        columns = me.sharding([(1, 1), (0, 1)], [None, "x"])
        check_reshard(me, [new], [np.zeros_like(new)], [me.sharding([0, 1])], [columns])
        assert traffic(me) == [(0, 0), (0, 0)]


@over("shm", "nccl", "link")
def test_the_load_is_spread_over_replicas(trio):
    @trio.run
    def _(me):
        new = [pattern((256, 256), seed=n) for n in range(16)]
        old, total = jax.tree.map(np.zeros_like, new), sum(v.nbytes for v in new)
        check_reshard(me, new, old, [me.sharding([0, 1])] * 16, [me.sharding([2])] * 16)
        (first, _), (second, _), (_, received) = traffic(me)
        assert first + second == received == total
        assert min(first, second) >= total / 4


@over(*IN_JOB)
def test_a_replica_that_sends_nothing_still_takes_its_turn(trio):
    @trio.run
    def _(me):
        # Rank 1 has a replica of its own, so it needs no bytes from rank 0, yet they must agree.
        values = pattern(8, np.uint32 if me.rank else np.int32)
        if me.rank != 2:
            with pytest.raises(jax_xhost.MismatchError):
                me.move(values, me.sharding([0, 1]), 1).wait()
