"""What one job tells the other of its side, right and wrong."""

import json

import numpy as np
import pytest

from jax_xhost._tree._description import Description, decode, encode
from jax_xhost._tree._flatten import flatten
from jax_xhost._tree._host import make_manifest, read_manifest
from jax_xhost._tree._leaf import Leaf, Side
from jax_xhost._tree._rows import Rows
from jax_xhost._tree._tiling import Tiling

RANKS = range(2)
HALVES = Tiling((2, 1), ((0,), (1 << 32,)))
SIDE = Side(("a", "b/ü"), tuple(Leaf((4, n), 2, "int32", 32, HALVES, "cpu") for n in (3, 5)))
ROWS = Rows((-1, 0), (np.array([3, 0]),))
TEXT = encode(Description(SIDE, ROWS, (0, 1), True, (1, 0), nccl=True), True)


def test_a_description_arrives_as_it_was():
    side, rows, *options = decode(TEXT, RANKS)
    assert (side.paths, rows.of(0), rows.of(1).tolist()) == (SIDE.paths, None, [3, 0])
    assert options == [(0, 1), True, (1, 0), b"", True, b""]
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
    options, side, _, _ = TEXT.split(b"\n")
    texts = [json.dumps(x).encode() + b"\n%s\n\n" % side for x in spoiled(json.loads(options))]
    texts += [options + b"\n" + json.dumps(x).encode() + b"\n\n" for x in spoiled(json.loads(side))]
    assert decode(b"%s\n%s\n\n" % (options, side), RANKS).side.paths == SIDE.paths
    for text in *texts, *(TEXT[:n] for n in range(len(TEXT))), b"[" * 100_000:
        with pytest.raises(ValueError):
            decode(text, RANKS)


def test_an_index_past_its_leaf_is_refused():
    with pytest.raises(ValueError, match="index"):
        decode(encode(Description(SIDE, ROWS._replace(owners=(0, 0)), 1), True), RANKS)


def test_any_wrong_part_or_cut_of_a_manifest_is_a_value_error():
    manifest = make_manifest(*flatten([7, 1.5, "ü", np.ones((2, 3), np.float32)], "arrays"))
    header, data = manifest.split(b"\n", 1)
    rows = [*spoiled(json.loads(header))]
    rows += [[[dtype, [2], False]] for dtype in ("object", "|O8", "|V8", "<f3", "i4,i4", "sum")]
    rows += [[["int8", [1 << 40] * 2, False]], [["int8", [1] * 40, False]], [["float", 3]]]
    texts = [json.dumps(x).encode() + b"\n" + data for x in rows]
    texts += [json.dumps(x).encode() + b"\n" for x in rows]
    texts += [manifest[:n] for n in range(len(manifest))]
    for text in *texts, manifest + b"x", b'[["bytes", 2000000]]\n' + bytes(2_000_000):
        with pytest.raises(ValueError):
            read_manifest(text)
