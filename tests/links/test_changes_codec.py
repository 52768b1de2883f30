"""How changes are written and read, and what becomes of bytes that no sound peer would send.

JAX_XHOST_TEST_MESSAGES sets the number of spoilt messages, and JAX_XHOST_TEST_SEED how they are.
"""

import collections
import math
import os
import random

import jax.numpy as jnp
import numpy as np
import pytest

from harness import pattern
from harness.changes import changed, reference_digest
from jax_xhost import _native
from jax_xhost._publishing._changes import _codec, _shards
from jax_xhost._publishing._changes._shards import Box
from jax_xhost._publishing._protocol._messages import ProtocolError
from jax_xhost._tree._trees import describe

MESSAGES = int(os.environ.get("JAX_XHOST_TEST_MESSAGES", 5000))
SEED = int(os.environ.get("JAX_XHOST_TEST_SEED", 0))


def mask_of(marked):
    padded = np.append(marked.reshape(-1), np.zeros(-marked.size % 64, bool))
    return np.packbits(padded, bitorder="little").view(np.uint64)


def draw_box(dice, shape):
    corner = [dice.randrange(n) for n in shape]
    extents = [dice.randint(1, n - at) for at, n in zip(corner, shape, strict=True)]
    return dice.choice([Box.whole(shape), Box(shape, tuple(corner), tuple(extents))])


@pytest.mark.parametrize("shape", [(), (1,), (100_000,), (37, 129), (5, 1, 64, 33)], ids=str)
def test_gaps_give_back_the_marked_positions_of_any_box(shape):
    dice, numbers = random.Random(SEED), np.arange(math.prod(shape)).reshape(shape)
    for density in [0, 0.00005, 0.004, 0.02, 0.5, 1] * 10:
        marked = np.asarray(np.random.default_rng(dice.getrandbits(32)).random(shape) < density)
        box = draw_box(dice, shape)
        window = tuple(slice(at, at + n) for at, n in zip(box.corner, box.extents, strict=True))
        gaps, count = _native.encode_gaps(mask_of(marked), box)
        positions = _codec.positions_of(np.frombuffer(gaps, np.uint8), count, box)
        assert positions.tolist() == numbers[window][marked[window]].tolist()


@pytest.mark.parametrize(
    ("gaps", "complaint"),
    [
        ([255, 0xAD, 0x02], "outside its piece"),
        ([255, *[255] * 8, 127], "outside its piece"),
        ([255, *[255] * 9, 1], "malformed"),
        ([255], "malformed"),
        ([255, 128], "malformed"),
        ([0, 0], "more positions"),
        ([], "fewer positions"),
    ],
)
def test_gaps_that_are_wrong_are_refused(gaps, complaint):
    box = Box.whole((556,))
    assert _codec.positions_of(np.array([255, 0xAC, 0x02], np.uint8), 1, box).tolist() == [555]
    with pytest.raises(ValueError, match=complaint):
        _codec.positions_of(np.array(gaps, np.uint8), 1, box)


def test_changes_to_an_empty_leaf_are_refused():
    [leaf] = describe(array := jnp.zeros((0, 3)), "arrays").side.leaves
    piece = _codec.Piece(0, (0, 0), (1, 1), np.zeros(1, np.uint8), np.ones(1, np.uint32))
    with pytest.raises(ProtocolError, match="not here"):
        _codec.locate(piece, _shards.shards_of(leaf, array))


def spoil(data, dice):
    at, size = dice.randrange(len(data)), dice.choice([1, 1, 8])
    odd = dice.choice([0, 1, 255, 2**31, 2**63, 2**64 - 1, data[at] + 1, dice.getrandbits(64)])
    other = odd.to_bytes(8, "little")[:size]
    middle = dice.choice([other, other, other, b"", other + data[at : at + size]])
    return data[:at] + middle + (data[at + size :] if dice.random() < 0.95 else b"")


def test_spoilt_changes_are_refused_or_lie_inside_their_shards():
    arrays = [jnp.zeros((9, 40), jnp.bfloat16), jnp.float32(0), jnp.zeros(700, jnp.int8)]
    arrays.append(jnp.zeros((0, 3)))  # No sound piece is for this one.
    leaves = describe(arrays, "arrays").side.leaves
    shards = list(map(_shards.shards_of, leaves, arrays))
    dice, outcomes = random.Random(SEED), collections.Counter()

    def draw_piece():
        leaf = leaves[number := dice.randrange(3)]
        marked = np.random.default_rng(dice.getrandbits(32)).random(leaf.shape) < 0.01
        box = draw_box(dice, leaf.shape)
        gaps, count = _native.encode_gaps(mask_of(np.asarray(marked)), box)
        values = np.ones(count, _shards.value_type(leaf))
        return _codec.Piece(number, box.corner, box.extents, np.frombuffer(gaps, np.uint8), values)

    for _ in range(MESSAGES):
        data = spoil(_codec.encode([draw_piece(), draw_piece()]).tobytes(), dice)
        try:
            for piece in _codec.decode(np.frombuffer(data, np.uint8), leaves):
                _, positions = _codec.locate(piece, shards[piece.leaf])
                assert len(set(positions)) == len(piece.values)
                assert all(0 <= at < arrays[piece.leaf].size for at in positions)
            outcomes["accepted"] += 1
        except ProtocolError:
            outcomes["refused"] += 1
    print(dict(outcomes))
    assert min(outcomes["accepted"], outcomes["refused"]) > MESSAGES // 20


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "uint64", "complex128"])
def test_the_boxes_of_an_array_are_compared_exactly_and_add_up_to_its_digest(dtype):
    dice, shape = random.Random(SEED), (7, 3, 1500)
    extremes = [np.full(shape, 0, dtype), np.full(shape, -1).astype(dtype)]
    for after in [*extremes, *(pattern(shape, dtype, seed) for seed in range(6))]:
        before, axis = changed(after, dice.choice([0, 0.02, 1]), seed=1), dice.randrange(3)
        cut, total = dice.randint(0, shape[axis]), 0
        for start, stop in (0, cut), (cut, shape[axis]):
            new, old = (x.take(range(start, stop), axis) for x in (after, before))
            box = Box(shape, tuple(start * (each == axis) for each in range(3)), new.shape)
            new, old = _shards.bytes_of(new), _shards.bytes_of(old)
            expected = mask_of((new != old).reshape(-1, after.itemsize).any(axis=1))
            mask = np.ones_like(expected)
            total += _native.sum_terms_and_compare(new, box, old, mask)
            assert np.array_equal(mask, expected)
        start = reference_digest(after[:0], "the same start")
        assert (start + total) % 2**64 == reference_digest(after, "the same start")
