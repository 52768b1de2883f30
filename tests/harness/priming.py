"""Makes first calls take the short path for repeated ones, which few tests would reach unaided."""

import contextlib

from jax_xhost._base import _compat
from jax_xhost._memory import _backends
from jax_xhost._runtime import _job_scope, _repeats

_plain_init = _repeats.Repeats.__init__


def _primed_init(repeats):
    _plain_init(repeats)
    take = repeats.take

    def learn_and_take(arrays, dsts, *rest):
        with contextlib.suppress(TypeError, ValueError):  # The real call will raise it again.
            if _compat.not_tracing():
                options = None, None, 0, False, None, None
                call, sources, leaves, stream = _job_scope.JOB.describe(arrays, dsts, options)
                if not stream and not _backends.find_memory(call.src, sources, call.dst, leaves)[2]:
                    repeats.learn(call, sources, leaves)
        return take(arrays, dsts, *rest)

    repeats.take = learn_and_take


def prime(wanted):
    """Applies to the sessions that start from now on."""
    _repeats.Repeats.__init__ = _primed_init if wanted else _plain_init
