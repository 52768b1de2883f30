"""Real processes are killed and stopped: at set-up, while unmatched, and in mid-payload."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import distributed

import jax_xhost
import sim
from harness import (
    DEFAULT,
    IN_JOB,
    MIB,
    Group,
    assert_equal,
    eventually,
    in_background,
    over,
    pattern,
    pointers,
    stopwatch,
)
from jax_xhost import PeerError, TransferError, TransferTimeout

PHASES = ["set-up", "unmatched", "mid-payload"]
ROLES = ["sender", "receiver"]

# A killed peer is noticed within a second. The rest is for a loaded machine, and stays far below
# the transfer's timeout.
PROMPTLY = 20
TIMEOUT = 0.5

PAYLOAD = jax.ShapeDtypeStruct((128 * MIB,), np.uint8)
BUFFERED = 48 * MIB  # more than rings and sockets hold, so this much cannot move without the peer
ATTEMPTS = 20


def can_be_found():
    """Whether this process has published its address. Without that, its death goes unnoticed."""
    if not (address := jax_xhost.stats()["listen_address"]):
        return False
    entries = distributed.global_state.client.key_value_dir_get_bytes("jax_xhost")
    return any(card.decode().split()[4:6] == address.rsplit(":", 1) for _, card in entries)


class Duel:
    """Rank 0, which survives, and a victim: the sender or the receiver of one transfer."""

    def __init__(self, me, victim, role):
        if me.route.gpu:
            pytest.skip("a real GPU's kernels do not stop with their process")
        self.me, self.victim = me, victim
        self.ends = (victim, 0) if role == "sender" else (0, victim)
        self.receiving = me.rank == self.ends[1]
        self.old = pattern(8, seed=1)
        self.pointers = None

    def small(self, **options):
        src, dst = self.me.array(pattern(8), self.ends[0]), self.me.array(self.old, self.ends[1])
        self.pointers = pointers(dst)
        self.me.transfer(src, dst, **options)

    def large(self, **options):
        """Starts a long transfer; returns it, and a function that gives the bytes moved so far."""
        sides = [self.me.spec(PAYLOAD, rank) for rank in self.ends]
        sides[self.receiving] = jnp.full(PAYLOAD.shape, 0 if self.receiving else 7, PAYLOAD.dtype)
        self.pointers = pointers(sides[1])
        if self.me.route.transport != "nccl":
            transfer = self.me.start(*sides, **options)
            return transfer, lambda: transfer.progress()[0]
        # NCCL tells of no progress inside an operation, but the simulator can.
        counter = "bytes_received" if self.receiving else "bytes_sent"
        before = sim.counter(counter)
        return self.me.start(*sides, **options), lambda: sim.counter(counter) - before

    def play_victim(self, phase):
        """Reaches the phase, and returns a Future for the victim's own call, if it makes one."""
        me = self.me
        if phase == "set-up":
            call = in_background(self.small)
            eventually(lambda: me.link or can_be_found())
            time.sleep(0.1)
            me.tell("ready")
            return call
        me.greet(0, self.victim)
        if phase == "unmatched":
            me.tell("ready")
            return None
        for attempt in range(ATTEMPTS):
            transfer, _ = self.large()
            me.tell(("ready", attempt))
            if me.hear(("caught", attempt)):
                return in_background(transfer.wait)
            self.finish_missed(transfer, attempt)
        raise AssertionError("never stopped in mid-payload")

    def stop_victim(self, phase, **options):
        """Stops the victim in the phase, and returns a Future for the survivor's call."""
        me = self.me
        if phase != "set-up":
            me.greet(0, self.victim)
        if phase != "mid-payload":
            me.hear("ready")
            me.stop(self.victim)
            self.elapsed = stopwatch()
            return in_background(self.small, **options)
        for attempt in range(ATTEMPTS):
            me.hear(("ready", attempt))
            self.elapsed = stopwatch()
            transfer, moved = self.large(**options)
            eventually(lambda: moved() or transfer.done(), interval=0)  # noqa: B023
            me.stop(self.victim)
            caught = PAYLOAD.size - moved() > BUFFERED
            me.tell(("caught", attempt), caught)
            if caught:
                self.transfer = transfer
                return in_background(transfer.wait)
            me.resume(self.victim)
            self.finish_missed(transfer, attempt, may_time_out="timeout" in options)
        raise AssertionError("the transfer always ended before the victim stopped")

    def finish_missed(self, transfer, attempt, may_time_out=False):
        """Ends an attempt that stopped the victim too late, and perhaps for longer than TIMEOUT."""
        me = self.me
        error = in_background(transfer.wait).exception()
        if me.rank == 0:
            me.tell(("timed out", attempt), may_time_out and isinstance(error, TransferTimeout))
        if me.hear(("timed out", attempt)):
            me.start_afresh()
            me.greet(0, self.victim)
        elif error:
            raise error

    def check(self, error, phase):
        assert ("127.0.0.1" if self.me.link else f"process {self.victim}") in str(error)
        if self.receiving:
            assert pointers(error.dsts) == self.pointers
            if phase != "mid-payload":
                assert_equal(error.dsts, self.old)


@pytest.fixture(scope="module")
def stocks():
    groups = {}
    yield groups
    for group, _ in groups.values():
        group.close()


@pytest.fixture
def doomed(route, stocks):
    """A group, and a rank of it to kill. One survivor outlives all of a route's victims."""
    if route.name not in stocks or stocks[route.name][0].closed:
        size = 1 + len(PHASES) * len(ROLES)
        group = Group(route, size, jobs=[1] * size if route.link else None)
        stocks[route.name] = group, list(range(1, size))
    group, victims = stocks[route.name]
    yield group, victims.pop()
    if not victims:
        group.close()


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize("phase", PHASES)
def test_a_killed_peer_gives_peer_error_at_once(doomed, phase, role):
    group, victim = doomed

    @group.run
    def _(me):
        if me.route.link:
            me.open_link(victim)
        duel = Duel(me, victim, role)
        if me.rank == victim:
            duel.play_victim(phase)
            me.hear("the end")
        elif me.rank == 0:
            call = duel.stop_victim(phase)
            time.sleep(0.1)
            assert not call.done()
            me.kill(victim)
            error = call.exception(PROMPTLY)
            assert isinstance(error, PeerError), repr(error)
            duel.check(error, phase)
            with pytest.raises(PeerError):
                duel.small(tag="a channel that was not in use")


@over(*DEFAULT, "tcp-striped")
@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize("phase", PHASES)
def test_a_stopped_peer_gives_a_timeout_and_nothing_more_is_written(pair, phase, role):
    @pair.run
    def _(me):
        duel = Duel(me, 1, role)
        if me.rank == 1:
            call = duel.play_victim(phase)
            me.hear("resumed")
            # The peer has given up on this call, and says so.
            error = (call or in_background(duel.small)).exception(20)
            assert isinstance(error, TransferError), repr(error)
            me.tell("failed")
            return
        error = duel.stop_victim(phase, timeout=TIMEOUT).exception(20)
        assert isinstance(error, TransferTimeout), repr(error)
        assert duel.elapsed() >= TIMEOUT
        duel.check(error, phase)
        written = np.array(error.dsts) if duel.receiving else None
        me.resume(1)
        me.tell("resumed")
        me.hear("failed")
        if duel.receiving:
            time.sleep(0.1)
            assert_equal(error.dsts, written)


@over(*DEFAULT, "tcp-striped")
@pytest.mark.parametrize("phase", ["set-up", "mid-payload"])
def test_a_peer_that_is_resumed_in_time_succeeds(pair, phase):
    @pair.run
    def _(me):
        duel = Duel(me, 1, "sender")
        if me.rank == 1:
            duel.play_victim(phase).result()
            return
        call = duel.stop_victim(phase)
        time.sleep(0.2)
        me.resume(1)
        call.result()
        if phase == "mid-payload":
            assert (np.asarray(duel.transfer.result()) == 7).all()


@over(*IN_JOB)
def test_healthy_peers_carry_on_beside_a_stopped_one(trio):
    @trio.run
    def _(me):
        me.greet(0, 2)
        duel = Duel(me, 1, "receiver")
        if me.rank == 1:
            duel.play_victim("mid-payload").result()
            return
        if me.rank == 0:
            stalled = duel.stop_victim("mid-payload")
        values = pattern(3 * MIB)
        for sender, receiver in (0, 2), (2, 0):
            transfer = me.move(values, sender, receiver)
            transfer.wait()
            if me.rank == receiver:
                assert_equal(transfer.result(), values)
        if me.rank == 0:
            assert not stalled.done()
            me.resume(1)
            stalled.result()
