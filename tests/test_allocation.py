"""How the specs of a tree are shared out among the programs that allocate them."""

import jax
import numpy as np

from jax_xhost._memory._allocation import allocators
from jax_xhost._tree._trees import describe


def test_a_program_allocates_one_leaf_or_at_most_a_gib():
    """`warm_up` runs each, in a process whose memory may already be nearly full."""
    here = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    mibs = [400] * 5 + [2000, 0, 1, 1]
    specs = [jax.ShapeDtypeStruct((n << 20,), np.uint8, sharding=here) for n in mibs]

    parts = [allocator.members for allocator in allocators(describe(specs, "dsts"))]

    assert sorted(i for part in parts for i in part) == list(range(len(mibs)))
    assert all(len(part) == 1 or sum(mibs[i] for i in part) <= 1024 for part in parts)
    assert len(parts) <= 5
