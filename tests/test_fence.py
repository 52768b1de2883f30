"""How leaves are grouped into the fence's programs, each of which costs a compilation."""

import math
import random

import pytest

from jax_xhost._memory._programs import BATCH, in_batches


@pytest.mark.parametrize("seed", range(10))
def test_every_leaf_is_fenced_once_in_few_calls(seed):
    rng = random.Random(seed)
    types = rng.choices("abcde", weights=[20, 8, 4, 1, 1], k=rng.randrange(8 * BATCH))
    members = list(range(len(types)))
    batches = in_batches(members, types.__getitem__)
    assert sorted(i for batch in batches for i in batch) == members
    assert len(batches) <= 2 * math.ceil(len(members) / BATCH) + 2
    assert all(0 < len(batch) <= BATCH for batch in batches)


@pytest.mark.parametrize("counts", [[513] * 7, [64] * 11 + [1] * 3, [30] * 100, [2000] + [20] * 90])
def test_batches_share_programs(counts):
    types = [str(kind) for kind, count in enumerate(counts) for _ in range(count)]
    batches = in_batches(list(range(len(types))), types.__getitem__)
    programs = {tuple(types[i] for i in batch) for batch in batches}
    assert sum(map(len, programs)) <= 2 * BATCH
