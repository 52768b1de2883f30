"""Job 0 publishes, and the other jobs subscribe. Every element of a version tells its number."""

import jax
import numpy as np

import jax_xhost
from harness.arrays import assert_equal
from harness.member import SECRET

SHAPES = {"a": (8, 64), "b": (4, 8)}


def version_of(number, shapes=SHAPES):
    return {
        name: np.arange(np.prod(shape), dtype=np.int32).reshape(shape) % 251 + 1000 * number
        for name, shape in shapes.items()
    }


def spread(me, spec=("x",)):
    """Over all devices of this process's job."""
    return me.sharding(
        [(r, i) for r in me.job_ranks for i in range(jax.local_device_count())], spec
    )


def meet(me, history=0, **options):
    """A Publisher in job 0, and a Subscriber in each other. Every rank calls it."""
    if me.job == 0:
        publisher = jax_xhost.Publisher(f"{me.host}:0", secret=SECRET, history=history)
        me.gather(publisher.address)
        return publisher
    return jax_xhost.Subscriber(me.gather()[0], secret=SECRET, **options)


def publish(me, publisher, number, shapes=SHAPES, **options):
    publisher.publish(me.array(version_of(number, shapes), spread(me)), version=number, **options)


def blank(me, shapes=SHAPES, spec=(None, "x")):
    return me.zeros_like(version_of(0, shapes), spread(me, spec))


def whole(fetch, shapes=SHAPES):
    """The fetch's result, which has been checked against its version."""
    result = fetch.result()
    assert_equal(result, version_of(fetch.version, shapes))
    return result
