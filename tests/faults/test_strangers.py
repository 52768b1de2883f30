"""A connection that is not a peer's is dropped, and neither disturbs nor delays the job."""

import contextlib
import pickle
import struct

import pytest
from jax._src import distributed

import jax_xhost
from harness import MIB, assert_equal, captured_logs, eventually, over, pattern, stopwatch
from harness.network import answer_to, dial, read_until_closed
from jax_xhost._native import PROTOCOL_VERSION

pytestmark = over("shm", "tcp")


def hello(token, version=PROTOCOL_VERSION, sender=0, lane=-1, stripes=0):
    """The first bytes of a connection."""
    return struct.pack("=8sIiii32s", b"JAXXHOST", version, sender, lane, stripes, token)


def start_listening(me):
    """Starts the library in rank 1 alone; tells both ranks its address, token and any key."""
    if me.rank == 1:
        me.move(pattern(8), 1, 1).wait()
        address = jax_xhost.stats()["listen_address"]
        host, port = address.rsplit(":", 1)

        def card():
            entries = distributed.global_state.client.key_value_dir_get_bytes("jax_xhost")
            cards = [card.split() for _, card in entries]
            return next((c for c in cards if c[4:6] == [host.encode(), port.encode()]), None)

        token, _, _, key, encrypt = eventually(card)[7:12]
        me.tell("listening", (address, token, key if encrypt == b"1" else None))
    return me.hear("listening")


def check_the_job_works(me):
    values, elapsed = pattern(MIB // 4), stopwatch()
    for sender in 0, 1:
        result = me.move(values, sender, 1 - sender).result()
        if me.rank != sender:
            assert_equal(result, values)
    assert elapsed() < 8  # a silent stranger is given longer than this


def test_only_loopback_is_listened_on_when_the_coordinator_is_there(pair):
    for address, *_ in pair.run(start_listening):
        assert address.startswith("127.0.0.1:")


def test_the_right_greeting_is_answered(pair):
    """So the greetings below are dropped for the one thing that is wrong with each."""

    @pair.run
    def _(me):
        address, token, key = start_listening(me)
        if me.rank == 0:
            with dial(address, key) as connection:
                connection.sendall(hello(token))
                assert connection.recv(8) == b"XHOST OK"


@over("encrypted")
def test_an_encrypting_process_wants_tls_with_its_key_and_not_just_the_token(pair):
    @pair.run
    def _(me):
        address, token, key = start_listening(me)
        if me.rank == 0:
            for lane in -1, 0:
                assert answer_to(address, hello(token, lane=lane)) == b""
            with pytest.raises(AssertionError, match="key was refused"):
                dial(address, token)
            with dial(address, key) as connection:
                connection.sendall(hello(token))
                assert connection.recv(8) == b"XHOST OK"


def test_the_token_is_new_for_every_start(pair):
    assert len({pair.run(start_listening)[0][1] for _ in range(3)}) == 3


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize("greeted", [False, True], ids=["before-contact", "after-contact"])
def test_wrong_greetings_and_garbage_are_dropped_unanswered(pair, greeted, tmp_path):
    @pair.run
    def _(me):
        with captured_logs() as logs:
            address, token, key = start_listening(me)
            if greeted:
                me.greet()
            messages = [
                hello(bytes(32)),
                hello(token[:-1] + bytes([token[-1] ^ 1])),
                *(hello(token, version=PROTOCOL_VERSION + step) for step in (-1, 1)),
                *(hello(token, sender=sender) for sender in (-1, 1, 2, 2**31 - 1)),
                *(hello(token, lane=lane) for lane in (-2, 2**31 - 1)),
                *(hello(token, stripes=stripes) for stripes in (-1, 2**31 - 1)),
                b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n",
                b"\xff" * MIB,
                b"\x16\x03\x01\x00\x40" + bytes(64),
                pickle.dumps(Touch(tmp_path / "unpickled")),
                *(pattern(200, "uint8", seed).tobytes() for seed in range(100)),
            ]
            if me.rank == 0:
                for message in messages:
                    for way in {None, key}:
                        assert answer_to(address, message, way) == b"", message[:60]
            me.barrier()
            check_the_job_works(me)
            if me.rank == 1:
                eventually(lambda: logs)
                assert len(logs) < 20, "a port scan floods the log"
                assert not any(token.decode() in message for message in logs)

    assert not (tmp_path / "unpickled").exists()


def test_silent_connections_delay_nothing_and_cannot_pile_up(pair):
    @pair.run
    def _(me):
        address, token, _ = start_listening(me)
        with contextlib.ExitStack() as stack:
            if me.rank == 0:
                silent = [stack.enter_context(dial(address)) for _ in range(300)]
                for length, connection in enumerate(silent[-len(hello(token)) :]):
                    connection.sendall(hello(token)[:length])
            me.barrier()
            check_the_job_works(me)
            if me.rank == 0:
                assert read_until_closed(silent[0]) == b""


@pytest.mark.parametrize("seed", range(3))
def test_garbage_from_a_peer_with_the_token_fails_that_peer_and_writes_nothing(pair, seed):
    @pair.run
    def _(me):
        address, token, key = start_listening(me)
        old = pattern(8)
        if me.rank == 0:
            with dial(address, key) as connection:
                connection.sendall(hello(token))
                connection.recv(8)
                me.tell("connected")
                me.hear("receiving")
                with contextlib.suppress(ConnectionError):
                    connection.sendall(pattern(4096, "uint8", seed).tobytes())
                me.hear("failed")
        else:
            me.hear("connected")
            transfer = me.start(me.spec(old, 0), me.array(old, 1))
            me.tell("receiving")
            with pytest.raises(jax_xhost.PeerError) as caught:
                transfer.wait()
            me.tell("failed")
            assert_equal(caught.value.dsts, old)
