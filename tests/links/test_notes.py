"""Notes name a side by its slot, and both ends must always mean the same side by it."""

import random

from jax_xhost._link._notes import CALL, Note, Reader, Writer
from jax_xhost._tree._leaf import Leaf, Side
from jax_xhost._tree._tiling import Tiling


def test_a_slot_that_is_given_to_another_side_names_that_one():
    tiling = Tiling((1,), ((0,),))
    sides = [Side(("",), (Leaf((n,), 1, "int32", 32, tiling, "cpu"),)) for n in range(100)]
    writer, reader, rng = Writer(), Reader(range(1)), random.Random(0)
    for _ in range(2000):
        side, tag, index = rng.choice(sides), rng.choice("ab"), rng.choice([None, None, [0], [1]])
        note = Note(CALL, rng.random() < 0.5, tag, side, index)
        for _ in range(rng.randrange(1, 4)):
            read = reader.decode(writer.encode(note).encode())
            assert read.side.leaves[0].shape == side.leaves[0].shape
            assert (read.sends, read.tag, read.index) == (note.sends, tag, index)
