"""Lets some of a job's processes reach one answer, without the others and without a collective."""

import functools
import hashlib

import numpy as np

from jax_xhost._base import _abi, _settings
from jax_xhost._plan._plan import Plan, plan_call
from jax_xhost._runtime import _lifecycle
from jax_xhost._runtime._turn import Turn
from jax_xhost._tree._leaf import Leaf, Side
from jax_xhost._tree._tiling import Place, Tiling


@functools.lru_cache(maxsize=64)
def _rounds(voters: frozenset[int], here: Place) -> tuple[Plan, Plan]:
    """Two transfers of a byte for each voter: to the first of them, and from there to all."""
    devices = tuple(rank << _abi.PROCESS_SHIFT for rank in sorted(voters))

    def side(*holders: tuple[int, ...]) -> Side:
        tiling = Tiling((len(holders),), holders)
        local = (0,) if here.rank in tiling.processes else ()
        return Side(("",), (Leaf((len(devices),), 1, "uint8", 8, tiling, "cpu", local),))

    each, first, all_ = side(*zip(devices)), side(devices[:1]), side(devices)
    return plan_call(each, first, here), plan_call(first, all_, here)


def unanimous(own: bool, voters: frozenset[int], topic: bytes) -> bool:
    """Whether all voters pass True. They take their votes on one topic in the same order."""
    if len(voters) < 2:
        return own
    session = _lifecycle.job()
    digest = hashlib.blake2b(repr((topic, sorted(voters))).encode(), digest_size=8).hexdigest()
    tag = b"\xffdone(everywhere=True) " + digest.encode()  # No user's tag begins with this byte.
    votes = np.full((3, len(voters)), own, np.uint8)
    rounds = [(Turn(session, tag), plan) for plan in _rounds(voters, session.here)]
    try:
        for (turn, plan), src, dst in zip(rounds, votes, votes[1:], strict=False):
            assert plan.plain_pages is not None
            turn.loans.add(votes, ())
            turn.keep(None)
            addresses = [src.ctypes.data], [dst.ctypes.data]
            timeout = _settings.current().timeout
            turn.event.bind(
                timeout, (0, 0), plan.program, *addresses, *plan.plain_pages, (), (), ()
            )
            turn.reach(_abi.ENDED)
            turn.advance()
    except BaseException as error:
        for turn, plan in rounds:
            turn.refuse(plan.channels, error)
        raise
    return bool(votes[2].all())
