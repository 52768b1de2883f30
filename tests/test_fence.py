"""How leaves are grouped into the fence's programs, each of which costs a compilation."""

import math
import random

import pytest

from jax_xhost._memory._fence import BATCH, in_batches


@pytest.mark.parametrize("seed", range(10))
def test_every_leaf_is_fenced_once_in_the_fewest_calls(seed):
    rng = random.Random(seed)
    types = rng.choices("abcde", weights=[20, 8, 4, 1, 1], k=rng.randrange(8 * BATCH))
    members = list(range(len(types)))
    batches = in_batches(members, types.__getitem__)
    assert sorted(i for batch in batches for i in batch) == members
    assert len(batches) == math.ceil(len(members) / BATCH)
    assert all(len(batch) <= BATCH for batch in batches)


def test_remainders_share_programs():
    types = list("abcdefg") * (4 * BATCH + 1)
    batches = in_batches(list(range(len(types))), types.__getitem__)
    assert len({tuple(types[i] for i in batch) for batch in batches}) == 8
