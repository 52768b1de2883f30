"""Makes first calls take the short path for repeated ones, which few tests would reach unaided."""

import contextlib
import threading

from jax_xhost._base import _compat
from jax_xhost._memory import _backends
from jax_xhost._runtime import _repeats

_plain_init, _plain_key_of = _repeats.Repeats.__init__, _repeats.key_of
_latest = threading.local()


def _noting_key_of(scope, options):
    _latest.call = scope, options
    return _plain_key_of(scope, options)


def _primed_init(repeats):
    _plain_init(repeats)
    find = repeats.find

    def learn_and_find(key, arrays, dsts):
        scope, options = _latest.call
        with contextlib.suppress(TypeError, ValueError):  # The real call will raise it again.
            if _compat.not_tracing():
                call, sources, leaves, stream = scope.describe(arrays, dsts, options)
                if not stream and not _backends.find_memory(call.src, sources, call.dst, leaves)[2]:
                    repeats.learn(key, call, sources, leaves)
        return find(key, arrays, dsts)

    repeats.find = learn_and_find


def prime(wanted):
    """Applies to the sessions that start from now on."""
    _repeats.key_of = _noting_key_of
    _repeats.Repeats.__init__ = _primed_init if wanted else _plain_init
