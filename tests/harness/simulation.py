"""Runs the rules of publishing under a seeded schedule, with no sockets, threads or clock.

The real `Coordinator`, `FetchLeader` and `Member` are wired together by queues, which keep their
order and nothing else. A schedule has three phases:

1. Anything may happen: messages are delayed, processes stop, jobs die and restart, connections
   break, publishes fail halfway, and fetches are cancelled or time out.
2. The mishaps end, but the trainer publishes faster than any sampler can fetch. Each must finish.
3. Everybody rests. No link, fetch or second snapshot may be left.

In half of the schedules the trainer keeps a history, and each version changes only some cells. In
half of those, a sampler's cells are now and then spoilt between two fetches.
"""

import collections
import functools
import itertools
import random

from harness.simulated_links import CELLS, Array, Destinations, Link, Network, share_of
from jax_xhost._publishing._protocol import _codec
from jax_xhost._publishing._protocol import _messages as m
from jax_xhost._publishing._protocol._bases import Base, Split
from jax_xhost._publishing._protocol._change_log import Finding
from jax_xhost._publishing._protocol._coordinator import Coordinator
from jax_xhost._publishing._protocol._fetch_leader import FetchLeader
from jax_xhost._publishing._protocol._member import Member
from jax_xhost._publishing._protocol._receiver import LocalFetch

PATHS = ("a", "b")
# A changed cell counts as one byte, so a leaf travels whole after four changes.
CONTENTS = m.Contents(tuple(m.LeafSpec(path, "array", (CELLS,), "int16", 4) for path in PATHS))
ROUTE = m.Route("here", "there", encrypt=False)
HUNG_UP = object()  # The last thing in a connection's queue.
STORM_STEPS, CALM_ROUNDS = 150, 400


class Process:
    """What `Loop` does in a real one."""

    def __init__(self, job, rank):
        self.job, self.rank, self.world = job, rank, job.world
        self.member = Member(rank, self._open_link)
        self.orders = collections.deque()
        self.stopped = self.lacks_port = False

    def _open_link(self, order):
        if self.lacks_port:
            raise RuntimeError("no port is free")
        return Link(self.world.network, self, order)

    def run(self):
        """Takes one step, and says whether there was any to take."""
        if self.stopped:
            return False
        if self.orders:
            if isinstance(order := self.orders.popleft(), m.Repairing):
                assert self.world.spoils_cells, "the changes were wrong, and had to be repaired"
                self.world.seen["repaired"] += 1
            self.member.handle(order, self.world.now)
            return True
        return self.member.step() or (self.rank == 0 and self.job.lead())


class Job:
    def __init__(self, world, name):
        self.world = world
        self.processes = [Process(self, rank) for rank in range(world.dice.choice([1, 1, 2]))]
        self.description = m.Job(name, ("host",) * len(self.processes))

    def lead(self):
        """Process 0 sends what is in its outbox, or else takes one message or one step."""
        leader, world = self.leader, self.world
        if leader.outbox:
            while leader.outbox:
                address, message = leader.outbox.popleft()
                if address != m.OWN_JOB:
                    self.send(address, message)
                    continue
                for process in self.processes:
                    process.orders.append(world.carry(message, m.Order))
            return True
        queues = [(p.member.outbox, None) for p in self.processes if p.member.outbox]
        queues += self.incoming()
        if not queues or world.dice.random() < 0.3:
            if leader.step(world.now):
                return True
            if not queues:
                return False
        queue, hear = world.dice.choice(queues)
        if hear:
            hear(queue.popleft())
        else:
            leader.from_member(world.carry(queue.popleft(), m.Report), world.now)
        return True

    def tick(self):
        for process in self.processes:
            if not process.stopped:
                process.member.receiver.tick(self.world.now)
        if not self.processes[0].stopped:
            self.leader.tick(self.world.now)

    def die(self):
        for link in list(self.world.network.open):
            if link.process.job is self:
                link.close()


class Connection:
    def __init__(self):
        self.up, self.down = collections.deque(), collections.deque()
        self.cut = False

    def hang_up(self):
        """What is on its way still arrives."""
        if not self.cut:
            self.cut = True
            self.up.append(HUNG_UP)
            self.down.append(HUNG_UP)


class Trainer(Job):
    def __init__(self, world):
        super().__init__(world, "trainer")
        self.run_number = next(world.numbers)
        self.leader = Coordinator(self.description, 10**6 * self.run_number, world.history)
        self.cells = {path: [None] * CELLS for path in PATHS}  # Of its latest step.
        self.connections = {}
        self.serial, self.call = 0, None

    def incoming(self):
        pairs = self.connections.items()
        return [(c.up, functools.partial(self._hear, number)) for number, c in pairs if c.up]

    def _hear(self, number, message):
        if message is HUNG_UP:
            del self.connections[number]
            self.leader.leave(number)
        elif isinstance(message, m.Hello):
            assert self.leader.admit(number, message.job, "an address", ROUTE)
        else:
            self.leader.from_subscriber(number, message, self.world.now)

    def send(self, number, message):
        if (connection := self.connections.get(number)) and not connection.cut:
            connection.down.append(self.world.carry(message, m.FromPublisher))

    def die(self):
        super().die()
        for connection in self.connections.values():
            connection.hang_up()

    def advance_publish(self, failing=0.0):
        """Takes the next step of a call, which can always be taken, whatever subscribers do."""
        self.call = self.call or self._publish(failing)
        if not next(self.call, False):
            self.call = None

    def publish(self):
        self.advance_publish()
        while self.call:
            self.advance_publish()

    def _publish(self, failing):
        """As `PublishCall`."""
        world, coordinator = self.world, self.leader
        self.serial += 1
        version = (coordinator.version or 0) + 1
        for cells, number in itertools.product(self.cells.values(), range(CELLS)):
            if not world.history or cells[number] is None or world.dice.random() < 0.2:
                cells[number] = self.run_number, self.serial
        reused, kept = coordinator.begin_publish(self.serial, world.now), coordinator.kept
        last, histories, findings = coordinator.newest, [], []
        failed = overwritten = False
        for process in self.processes:
            yield True
            member, arrays = process.member, {path: Array() for path in PATHS}
            member.keep(m.Keep(kept, self.serial - 1))
            assert sorted(member.store.held()) == sorted(kept), "the processes hold different ones"
            if world.dice.random() < failing:
                failed = True
                continue
            history, found = self._compare(process, last)
            histories.append(history)
            findings.append(found)
            if reused:
                arrays, overwritten = member.store.leaves(reused), True
                member.store.take(reused)
            for path, array in arrays.items():
                assert not world.network.is_being_sent(array), "publish would have to wait"
                array.cells = list(self.cells[path])
            if world.dice.random() < failing:
                failed = True
                continue
            world.compute(arrays["a"], failing)
            member.store.put(self.serial, arrays, whole=True, history=history)
            assert len(member.store.held()) <= 2
        yield True
        if failed:
            coordinator.abort_publish(overwritten, "it ran out of memory")
            world.seen["failed publish"] += 1
            assert overwritten or coordinator.kept == kept, "it lost a version needlessly"
        else:
            world.published[version].append({path: list(x) for path, x in self.cells.items()})
            versions = coordinator.commit_publish(version, CONTENTS, world.now, findings)
            for history, path in itertools.product(histories, versions):
                del history[path][versions[path] :]

    def _compare(self, process, last):
        """As `Recorder`: the history of the cells that this process sends, and its findings."""
        if not self.world.history:
            return None, {}
        store, own = process.member.store, range(process.rank, CELLS, len(self.processes))
        history, findings = {}, {}
        for path, cells in self.cells.items():
            history[path], size = [], None
            if last:
                changed = {n for n in own if cells[n] != store.leaves(last)[path].cells[n]}
                history[path], size = [changed, *store.history(last)[path]], len(changed)
            findings[path] = Finding(share_of(cells, own), size)
        return history, findings


class Sampler(Job):
    """It fetches into two sets of arrays in turn. Its processes make each call when they like."""

    def __init__(self, world):
        super().__init__(world, "sampler")
        self.leader = FetchLeader(len(self.processes), "trainer")
        self.relays, self.connection = world.dice.random() < 0.6, None
        self.wishes, self.results = [], collections.defaultdict(dict)  # By fetch; and then by rank.
        self.successes = 0
        for process in self.processes:
            process.calls, process.fetch = 0, None
            process.buffers = [{path: Array() for path in PATHS} for _ in range(2)]

    def connect(self):
        if not self.connection and not self.processes[0].stopped and not self.leader.outbox:
            self.connection = self.world.trainer.connections[next(self.world.numbers)] = (
                Connection()
            )
            self.connection.up.append(m.Hello(self.description))
            self.leader.connected(ROUTE)

    def incoming(self):
        connection = self.connection
        return [(connection.down, self._hear)] if connection and connection.down else []

    def _hear(self, message):
        if message is HUNG_UP:
            self.connection = None
            self.leader.disconnected(m.Failure("broken", "it has gone"))
        else:
            self.leader.from_publisher(message, self.world.now)

    def send(self, address, message):
        if self.connection and not self.connection.cut:
            self.connection.up.append(self.world.carry(message, m.FromSubscriber))

    def die(self):
        super().die()
        if self.connection:
            self.connection.hang_up()

    def _wish(self, calm):
        dice = self.world.dice
        paths = PATHS if calm or dice.random() < 0.8 else PATHS[:1]
        selection = m.Selection(tuple(m.Part((path,)) for path in paths), (), 1.0)
        at_least = None if calm or dice.random() < 0.5 else (self.leader.newest or 0) + 1
        timeout = 1000.0 if calm else dice.choice([2.0, 10.0, 10.0])
        return m.Wish(selection, at_least, timeout, self.relays, on_gpu=False)

    def fetch(self, process, calm):
        if process.fetch or process.stopped:
            return
        number, receiver = process.calls, process.member.receiver
        process.calls += 1
        if number == len(self.wishes):
            self.wishes.append(self._wish(calm))
        if not calm and self.world.dice.random() < 0.02:
            self.results[number][process.rank] = None
            return receiver.refuse(number, "its call was wrong")
        wish, buffers = self.wishes[number], process.buffers[number % 2]
        arrays = {part.paths[0]: buffers[part.paths[0]] for part in wish.selection.parts}
        receiver.reclaim(arrays.values())
        bases = self._bases(arrays)
        for array in arrays.values():
            assert not self.world.network.is_being_sent(array), "a relay writes what it lends"
            if not array.stamp:
                array.cells = [None] * CELLS
            elif self.world.spoils_cells and self.world.dice.random() < 0.2:
                array.cells[self.world.dice.randrange(CELLS)] = -1
            array.writable, array.stamp = True, None
        process.cells_before = [list(array.cells) for array in arrays.values()]
        self.world.compute(arrays["a"], 0 if calm else 0.1)
        on_end = functools.partial(self._check, process, number, arrays)
        destinations = Destinations(arrays)
        process.fetch = LocalFetch(number, wish, destinations, on_end, self.world.now, bases)
        receiver.begin(process.fetch)

    def _bases(self, arrays):
        """As `Provenance`. Each process has a replica of every array."""
        split, paths = Split((1,), ((0,),) * len(self.processes)), collections.defaultdict(list)
        for path, array in arrays.items():
            paths[array.stamp].append(path)
        return tuple(Base(stamp, split, (*each,), False) for stamp, each in paths.items() if stamp)

    def cancel(self, process):
        if (fetch := process.fetch) and not process.stopped:
            arrays = fetch.destinations.arrays.values()
            if process.member.receiver.cancel(fetch):
                assert [array.cells for array in arrays] == process.cells_before

    def donate(self, process):
        """The arrays that it is not fetching into. Those being read just now would be copied."""
        buffers = process.buffers[process.calls % 2]
        for path, array in buffers.items():
            array.deleted, buffers[path] = True, Array()

    def _check(self, process, number, arrays, version, failure):
        world, value, wish = self.world, None, self.wishes[number]
        relayed = process.fetch.grant and process.fetch.grant.relayed
        world.seen[failure.kind if failure else "relayed" if relayed else "direct"] += 1
        if not failure and process.fetch.patching:
            world.seen["patched"] += 1
        process.fetch = None
        for array in arrays.values():
            array.writable = False
        if failure:
            assert failure.kind in ("cancelled", "refused", "timeout"), failure
            assert wish.timeout < 1000 or failure.kind != "timeout", failure
        else:
            cells = {path: array.cells for path, array in arrays.items()}
            published = any(each | cells == each for each in world.published[version])
            assert published, f"a fetch is not whole: {cells}"
            assert version >= (wish.at_least or 0)
            value = version, str(cells)
        results = self.results[number]
        results[process.rank] = value
        assert len(set(results.values())) == 1, f"the processes have different results: {results}"
        self.successes += value is not None and len(results) == len(self.processes)


class World:
    def __init__(self, seed):
        self.dice, self.now, self.numbers = random.Random(seed), 100.0, itertools.count(1)
        self.network, self.computing = Network(), []
        self.published = collections.defaultdict(list)  # By version, what each run has published.
        self.history = self.dice.choice([0, 0, 2, 8])
        self.spoils_cells = self.history and self.dice.random() < 0.5
        self.seen = collections.Counter()
        self._encodes = seed % 16 == 0  # It would take most of the time otherwise.
        self.trainer = Trainer(self)
        self.samplers = [Sampler(self) for _ in range(self.dice.randint(1, 4))]

    def carry(self, message, expected):
        return _codec.decode(_codec.encode(message), expected) if self._encodes else message

    def compute(self, array, chance):
        if self.dice.random() < chance:
            array.computing = True
            self.computing.append(array)

    def finish_computing(self):
        while self.computing:
            self.computing.pop().computing = False

    def processes(self):
        return [process for job in (self.trainer, *self.samplers) for process in job.processes]

    def pass_time(self, seconds):
        self.now += seconds
        for job in self.trainer, *self.samplers:
            job.tick()

    def deliver_all(self):
        processes = self.processes()
        for _ in range(1000):
            if not sum(process.run() for process in processes):
                return
        raise AssertionError("the messages never end")

    def _fill_buffers(self):
        """Every sampler fetches into both of its sets, so that the next fetches can get changes."""
        for _ in range(2):
            self.trainer.publish()
            for sampler in self.samplers:
                sampler.connect()
                for process in sampler.processes:
                    sampler.fetch(process, calm=True)
            for _ in range(CALM_ROUNDS):
                if not any(process.fetch for each in self.samplers for process in each.processes):
                    break
                self.deliver_all()
                for link in self.network.readers():
                    link.move()

    def storm(self):
        if self.history:
            self._fill_buffers()
        dice, start, mishaps = self.dice, self.now, self.dice.choice([0.02, 0.05, 0.15])
        for _ in range(STORM_STEPS):
            sampler, chance = dice.choice(self.samplers), dice.random()
            if chance < mishaps:
                self._mishap(sampler, start)
            elif chance < 0.28:
                sampler.connect()
                sampler.fetch(dice.choice(sampler.processes), calm=False)
            elif chance < 0.42:
                self.trainer.advance_publish(failing=0.1)
            elif chance < 0.46:
                self.finish_computing()
                self.pass_time(0.2)
            elif chance < 0.7:
                for link in self.network.readers():
                    if dice.random() < 0.8:
                        link.move()
            else:
                some = [process for process in self.processes() if dice.random() < 0.7]
                for _ in range(dice.randint(1, 12)):
                    some = [process for process in some if process.run()]

    def _mishap(self, sampler, start):
        dice, processes = self.dice, self.processes()
        match dice.randrange(11):
            case 0:
                self.trainer.die()
                self.trainer = Trainer(self)
            case 1:
                sampler.die()
                self.samplers[self.samplers.index(sampler)] = Sampler(self)
            case 2 if sampler.connection:
                sampler.connection.hang_up()
            case 3:
                dice.choice(processes).stopped = True
            case 4:
                dice.choice(processes).lacks_port = True
            case 5 | 6:
                for process in processes:
                    process.stopped = process.lacks_port = False
            case 7:
                sampler.cancel(dice.choice(sampler.processes))
            case 8:
                sampler.donate(dice.choice(sampler.processes))
            # No longer in all than a process waits for a process 0 that is stopped.
            case 9 | 10 if self.now < start + 20:
                self.pass_time(4.0)

    def calm(self):
        for process in self.processes():
            process.stopped = process.lacks_port = False
        while self.trainer.call:  # It began in the storm, so it may still fail.
            self.trainer.advance_publish()
        goals = {sampler: sampler.successes + 1 for sampler in self.samplers}
        for _ in range(CALM_ROUNDS):
            self.finish_computing()
            for sampler in self.samplers:
                sampler.connect()
                # Those who have finished go on competing with those who have not.
                wanted = len(sampler.wishes) + any(s.successes < goals[s] for s in goals)
                for process in sampler.processes:
                    if process.calls < wanted:
                        sampler.fetch(process, calm=True)
            self.trainer.publish()
            self.deliver_all()
            for link in self.network.readers():
                link.move()
            self.pass_time(0.25)
            if all(self._has_finished(sampler, goal) for sampler, goal in goals.items()):
                return
        raise AssertionError("a sampler never finishes")

    def _has_finished(self, sampler, goal):
        idle = all(not p.fetch and p.calls == len(sampler.wishes) for p in sampler.processes)
        return idle and sampler.successes >= goal

    def rest(self):
        for _ in range(2):
            self.deliver_all()
            self.pass_time(10)
        self.deliver_all()
        assert not self.network.open
        assert all(len(process.member.store.held()) == 1 for process in self.trainer.processes)
        for sampler in self.samplers:
            assert not sampler.leader._fetches
            assert all(len(process.member.store.held()) <= 2 for process in sampler.processes)


def run_schedule(seed):
    """Raises if a promise is broken. Returns how often each kind of ending was seen."""
    world = World(seed)
    try:
        world.storm()
        world.calm()
        world.rest()
    except Exception as error:
        error.add_note(f"in the schedule with the seed {seed}")
        raise
    return world.seen
