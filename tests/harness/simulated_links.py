"""Arrays, transfers and links in name only, on which the rules of publishing can run.

An array is a few cells. A transfer copies one cell at a time from whatever its source holds at that
moment, so a snapshot that is overwritten while it is read gives a mixture, as a real one would. A
transfer of changes is the same, but passes over the cells that its source's history does not list.
"""

from jax_xhost import PeerError
from jax_xhost._publishing._protocol import _messages as m

CELLS = 2


def share_of(cells, numbers=range(CELLS)):
    """What these of an array's cells add to its digest."""
    return sum(hash((number, cells[number])) for number in numbers) % 2**64


class Array:
    def __init__(self, value=None):
        self.cells = [value] * CELLS
        self.writable = False  # Whether a fetch that has not ended owns it.
        self.computing = self.deleted = False
        self.stamp = None  # Of the snapshot that a fetch has filled it from.

    def is_ready(self):
        return not self.computing

    def is_deleted(self):
        return self.deleted

    def block_until_ready(self):
        assert not self.computing, "a loop has waited for a device"


class Destinations:
    def __init__(self, arrays):
        self.arrays = arrays

    def is_ready(self):
        return all(array.is_ready() for array in self.arrays.values())

    def slots(self, paths):
        return {path: self.arrays[path] for path in paths}

    def put_back(self, leaves):
        pass

    def note_origin(self, stamp):
        for array in self.arrays.values():
            array.stamp = stamp

    claimed = to_lend = slots


class Transfer:
    def __init__(self, leaves, steps):
        self.arrays = list(leaves.values())
        self.moved, self.steps, self.failed = 0, steps * len(leaves), False

    def done(self):
        return self.failed or self.moved == self.steps

    def progress(self):
        return self.moved, self.steps

    def result(self):
        assert self.done(), "a loop has waited for a transfer"
        if self.failed:
            raise PeerError("the link has closed")

    def carries(self, leaf, cell):
        return True

    def totals(self):
        return tuple(share_of(array.cells) for array in self.arrays)


class Changes(Transfer):
    """The sending end. `changed` has the numbers of the cells that travel, for each leaf."""

    def __init__(self, leaves, steps, changed):
        super().__init__(leaves, steps)
        self._changed = changed

    def carries(self, leaf, cell):
        return cell in self._changed[leaf]

    def result(self):
        pass


class Link:
    """One process's end. Of each array, source process s sends the cells c with c % n == s."""

    def __init__(self, network, process, order):
        self.process, self.serves = process, order.serves
        self.sources, self.readers = len(order.source.hosts), len(order.reader.hosts)
        self.card = m.Card("an address", f"{order.link} {order.serves} {process.rank}")
        self.transfers, self.introduced, self.closed = [], False, False
        self._network, self._number = network, order.link
        self._ends = network.ends.setdefault(order.link, {})
        self._ends[order.serves, process.rank] = self
        network.open[self] = None

    def introduce(self, cards):
        count = self.readers if self.serves else self.sources
        expected = [f"{self._number} {not self.serves} {rank}" for rank in range(count)]
        assert [card.text for card in cards] == expected
        self.introduced = True

    def send(self, leaves, part, selection):
        if any(array.deleted for array in leaves.values()):
            raise ValueError("it has been deleted")
        self.transfers.append(Transfer(leaves, self._steps_per_leaf()))
        return self.transfers[-1]

    def send_changes(self, leaves, history, patches):
        versions = {path: patch.versions for patch in patches for path in patch.paths}
        assert all(len(history[path]) >= count for path, count in versions.items())
        changed = [set().union(*history[path][:count]) for path, count in versions.items()]
        leaves = {path: leaves[path] for path in versions}
        self.transfers.append(Changes(leaves, self._steps_per_leaf(), changed))
        return self.transfers[-1]

    def _steps_per_leaf(self):
        return len(range(self.process.rank, CELLS, self.sources)) * self.readers

    def receive_changes(self, dsts):
        return self.receive(dsts, None, None)

    def receive(self, dsts, budget, timeout):
        self.transfers.append(Transfer(dsts, CELLS))
        return self.transfers[-1]

    def close(self):
        self.closed = True
        self._network.open.pop(self, None)
        for transfer in self.transfers:
            transfer.failed = transfer.moved < transfer.steps

    def move(self):
        """Brings one cell to a reader, or the news that its source has gone, if either can come."""
        position = next((i for i, each in enumerate(self.transfers) if not each.done()), None)
        if position is None or self.process.stopped:
            return
        receive = self.transfers[position]
        leaf, cell = divmod(receive.moved, CELLS)
        source = self._ends.get((True, cell % self.sources))
        if not source or not (source.introduced or self.introduced):
            return
        if source.closed:
            receive.failed = True
        elif not source.process.stopped and position < len(source.transfers):
            send = source.transfers[position]
            assert receive.arrays[leaf].writable, "an array was written after its fetch had ended"
            if send.carries(leaf, cell):
                receive.arrays[leaf].cells[cell] = send.arrays[leaf].cells[cell]
            receive.moved += 1
            send.moved += 1


class Network:
    def __init__(self):
        self.ends = {}  # By link, and then by whether it serves and its rank.
        self.open = {}

    def readers(self):
        return [link for link in self.open if not link.serves]

    def is_being_sent(self, array):
        sends = (each for link in self.open if link.serves for each in link.transfers)
        return any(array in send.arrays and not send.done() for send in sends)
