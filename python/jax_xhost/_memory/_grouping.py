"""Gathers a sequence of chunks into groups that need few different programs.

One program serves a whole group, and serves another only if that has the same kinds of chunk in the
same numbers. Cutting the sequence into runs would give a new mixture nearly every time, unless the
order happened to repeat. So a chunk may wait a little, until the chunks that are waiting make up a
mixture that has been seen before.
"""

import collections
from collections.abc import Hashable, Sequence

_MOST_MEMBERS = 64  # Compile time grows faster than the number of operands.
# The chunks that wait may fill this many groups. More finds more repeats, and takes more memory.
_WAITING_GROUPS = 2


def find_groups(kinds: Sequence[Hashable], sizes: Sequence[int], limit: int) -> list[list[int]]:
    """Groups of positions in the sequence. Groups with the same mixture list it in the same order.

    The sizes of a group add up to `limit` at most, unless it has one member. Chunks of one kind
    keep their order, and so do all chunks if no two are of one kind.
    """
    numbers: dict[Hashable, int] = {}
    dealer = _Dealer([numbers.setdefault(kind, len(numbers)) for kind in kinds], sizes, limit)
    for position in range(len(kinds)):
        dealer.add(position)
    return dealer.finish()


class _Dealer:
    def __init__(self, kinds: list[int], sizes: Sequence[int], limit: int) -> None:
        self._kinds, self._sizes, self._limit = kinds, sizes, limit
        self._groups: list[list[int]] = []
        self._waiting: dict[int, None] = {}  # An ordered set of positions.
        self._waiting_size = 0
        self._waiting_by_kind = collections.defaultdict[int, collections.deque[int]](
            collections.deque
        )
        # By kind, the mixtures so far that have it. A mixture counts the chunks of each kind.
        self._mixtures = collections.defaultdict[int, list[collections.Counter[int]]](list)

    def add(self, position: int) -> None:
        kind = self._kinds[position]
        self._waiting[position] = None
        self._waiting_size += self._sizes[position]
        self._waiting_by_kind[kind].append(position)
        for mixture in self._mixtures[kind]:
            if all(len(self._waiting_by_kind[k]) >= count for k, count in mixture.items()):
                self._deal(mixture)
                break
        while len(self._waiting) > _WAITING_GROUPS * _MOST_MEMBERS or (
            self._waiting_size > _WAITING_GROUPS * self._limit
        ):
            self._deal_oldest()

    def finish(self) -> list[list[int]]:
        while self._waiting:
            self._deal_oldest()
        return self._groups

    def _deal_oldest(self) -> None:
        """Makes a group of the chunks that have waited longest, which is a new mixture."""
        mixture = collections.Counter[int]()
        size = 0
        for count, position in enumerate(self._waiting):
            size += self._sizes[position]
            if count == _MOST_MEMBERS or (count and size > self._limit):
                break
            mixture[self._kinds[position]] += 1
        for kind in mixture:
            self._mixtures[kind].append(mixture)
        self._deal(mixture)

    def _deal(self, mixture: collections.Counter[int]) -> None:
        group = [self._waiting_by_kind[kind].popleft() for kind in mixture.elements()]
        for position in group:
            del self._waiting[position]
            self._waiting_size -= self._sizes[position]
        self._groups.append(group)
