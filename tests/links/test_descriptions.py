"""What one job tells the other of its side, right and wrong."""

import json

import numpy as np
import pytest

from jax_xhost._tree._description import Description, decode, encode
from jax_xhost._tree._leaf import Leaf, Side
from jax_xhost._tree._tiling import Tiling

RANKS = range(2)
HALVES = Tiling((2, 1), ((0,), (1 << 32,)))
SIDE = Side(("a", "b/ü"), tuple(Leaf((4, n), 2, "int32", 32, HALVES, "cpu") for n in (3, 5)))
TEXT = encode(Description(SIDE, np.array([3, 0]), 1, True))


def test_a_description_arrives_as_it_was():
    side, rows, axis, accumulate = decode(TEXT, RANKS)
    assert (side.paths, rows.tolist(), axis, accumulate) == (SIDE.paths, [3, 0], 1, True)
    assert [(leaf.shape, leaf.dtype) for leaf in side.leaves] == [((4, n), "int32") for n in (3, 5)]
    assert {leaf.tiling.holders for leaf in side.leaves} == {HALVES.holders}


def test_devices_of_processes_outside_the_other_job_are_refused():
    with pytest.raises(ValueError, match="device"):
        decode(TEXT, range(1))


def spoiled(value):
    """Copies of a JSON value, each with one part replaced by something that no part may be."""
    yield from ({"a": None}, 1.5, [[-1, None]])
    for i, part in enumerate(value if type(value) is list else ()):
        yield from ([*value[:i], wrong, *value[i + 1 :]] for wrong in spoiled(part))


def test_any_wrong_part_or_cut_is_a_value_error():
    options, side = TEXT.split(b"\n")
    texts = [json.dumps(x).encode() + b"\n" + side for x in spoiled(json.loads(options))]
    texts += [options + b"\n" + json.dumps(x).encode() for x in spoiled(json.loads(side))]
    for text in *texts, *(TEXT[:n] for n in range(len(TEXT))), b"[" * 100_000:
        with pytest.raises(ValueError):
            decode(text, RANKS)
