"""`link.receive()` with no `dsts`."""

import collections
import concurrent.futures
import dataclasses
import random
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_xhost
from harness import MIB, assert_equal, compilations, over, pattern, random_pauses, resources
from harness.member import SECRET
from jax_xhost._runtime._call_transfer import turn_of
from jax_xhost._tree import _containers

pytestmark = over("link")
VALUES = pattern((4, 8))
Step = collections.namedtuple("Step", ["action", "reward"])


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Episode:
    tokens: object
    score: object = None


def assert_same(got, expected):
    """The containers, and each leaf's type and bits."""
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for leaf, wanted in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert type(leaf) is type(wanted)
        leaf, wanted = np.asarray(leaf), np.asarray(wanted)
        assert (leaf.dtype, leaf.shape) == (wanted.dtype, wanted.shape)
        assert leaf.tobytes() == wanted.tobytes() if leaf.dtype != object else leaf == wanted


@over("link", "link-staged", "link-nccl")
def test_containers_and_host_leaves_arrive_as_they_were_sent(pair):
    @pair.run
    def _(me):
        x = jax.device_put(VALUES, jax.local_devices()[0])
        host = {"step": 2**70, "name": "a\nb", "cursor": np.arange(3), "when": np.float64(0.5)}
        plain = [x, None, (), 7, host, {3: [x, (x, None)], 1: {}}, {"a/b": x, "": [[]]}]
        others = [
            (Step(x, None), {"action": x, "reward": None}),
            ([Episode(x), Episode(x, 1.5)], [{"tokens": x, "score": s} for s in (None, 1.5)]),
            (collections.OrderedDict(b=1, a=x), {"a": x, "b": 1}),
            ({(1, 2): x}, {"(1, 2)": x}),
        ]
        cases = [(tree, tree) for tree in plain] + others
        if me.rank == 0:
            for sent, _ in cases:
                me.link.send(sent)
            return jax_xhost.synchronize()
        transfers = [me.link.receive() for _ in cases]
        for transfer, (_, expected) in zip(transfers, cases, strict=True):
            assert_same(transfer.result(), expected)


@over("link", "link-nccl")
@pytest.mark.parametrize("sender", [0, 1], ids=["from two processes", "to two processes"])
def test_each_kind_of_sharding_says_where_the_arrays_go(trio, sender):
    @trio.run
    def _(me):
        devices = [(rank, index) for rank in me.job_ranks for index in range(2)]
        rows, first = me.sharding(devices, ["x"]), jax.devices()[0]
        asked = []

        def by_path(path, spec):
            asked.append((path, spec.shape, spec.dtype))
            return jax.P(None, "x") if path == "layers/0" else "host"

        choices = [None, rows, first, jax.P("x"), " Host", by_path]
        if me.job == sender:
            tree = {"layers": me.array([VALUES, VALUES + 1], rows)}
            return [me.link.send(tree).wait() for _ in choices]
        with jax.set_mesh(rows.mesh):
            transfers = [me.link.receive(sharding=choice) for choice in choices]
        default, sharded, on_device, by_spec, on_host, chosen = (
            transfer.result()["layers"] for transfer in transfers
        )
        assert_equal([default, sharded, by_spec], [VALUES, VALUES + 1] * 3)
        assert default[0].devices() == {jax.local_devices()[0]} and not default[0].committed
        assert sharded[0].sharding == by_spec[0].sharding == rows
        assert on_device[0].sharding.device_set == {first}
        assert_same([on_host, chosen[1]], [[VALUES, VALUES + 1], VALUES + 1])
        assert_equal(chosen[0], VALUES)
        assert chosen[0].sharding.spec == jax.P(None, "x")
        assert asked == [(f"layers/{n}", VALUES.shape, VALUES.dtype) for n in range(2)]


@pytest.mark.parametrize("sharding", [None, "host"])
def test_dtypes_keys_weak_types_and_the_senders_index_and_conversion_carry_over(pair, sharding):
    @pair.run
    def _(me):
        names = "int4", "uint2", "float4_e2m1fn", "bool", "bfloat16", "float64"
        values = {name: pattern((3, 3), jnp.dtype(name)) for name in names}
        if me.rank == 0:
            with jax.enable_x64():
                me.link.send(me.array(values, 0))
            me.link.send([jax.random.key(3, impl="rbg"), jnp.asarray(2.0)])
            me.link.send(me.array(VALUES, 0), index=[7, 0], axis=1)
            return me.link.send(me.array(VALUES, 0), convert=lambda x: {"t": (x.T,)}).wait()
        typed, (key, weak), columns, converted = (
            me.link.receive(sharding=sharding).result() for _ in range(4)
        )
        as_numpy = jax.tree.map(np.asarray, [typed, columns, converted])
        assert_same(as_numpy, [values, VALUES[:, [7, 0]], {"t": (VALUES.T,)}])
        assert key == jax.random.key(3, impl="rbg")
        assert weak.weak_type if sharding is None else type(weak) is np.ndarray


def test_it_takes_its_place_among_receives_that_have_destinations(pair):
    @pair.run
    def _(me):
        if me.rank == 0:
            me.hear("posted")
            return [me.link.send(me.array(VALUES + n, 0)) for n in range(100)][-1].wait()
        transfers = [
            me.link.receive(me.zeros_like(VALUES, 1)) if n % 3 else me.link.receive()
            for n in range(100)
        ]
        me.tell("posted")
        assert_equal([each.result() for each in transfers], [VALUES + n for n in range(100)])


def test_other_threads_may_look_at_it_while_it_is_being_prepared(pair):
    @pair.run
    def _(me):
        with random_pauses():
            me.start_afresh()
            for n in range(60):
                if me.rank == 0:
                    me.link.send(me.array(VALUES + n, 0)).wait()
                    continue
                transfer = me.link.receive()
                while not transfer.done():
                    turn_of(transfer).advance()
                    time.sleep(0)
                assert_equal(transfer.result(), VALUES + n)


def test_wrong_arguments_are_refused_at_the_call(pair):
    @pair.run
    def _(me):
        dst = me.zeros_like(VALUES, me.rank)
        for number, (args, options, error, words) in enumerate(
            [
                ([dst], {"sharding": "host"}, TypeError, "not both"),
                ([], {"sharding": "gpu"}, ValueError, "'gpu'; make it a Sharding"),
                ([], {"sharding": 0}, TypeError, "of type int"),
                ([], {"sharding": jax.P()}, ValueError, "no mesh is set"),
                ([], {"index": [0]}, TypeError, "pass dsts too"),
                ([], {"accumulate": True}, TypeError, "pass dsts too"),
            ]
        ):
            with pytest.raises(error if me.rank else jax_xhost.PeerError, match=words):
                if me.rank == 0:
                    me.link.send(dst, tag=str(number)).wait()
                me.link.receive(*args, **options, tag=str(number))
        assert not dst.is_deleted()


def test_what_cannot_be_received_fails_both_ends_with_the_cause(pair):
    @pair.run
    def _(me):
        def broken(path, spec):
            raise KeyError("no rule for " + path)

        deep = np.int32(0)
        for _ in range(_containers.MAX_DEPTH + 1):
            deep = [deep]
        rows = me.sharding([(me.rank, 0), (me.rank, 1)], ["x"])
        for number, (tree, sharding, words) in enumerate(
            [
                ({"w": jnp.zeros(3)}, broken, "no rule for w"),
                ({"w": jnp.zeros(3)}, lambda path, spec: sys.exit("no more"), "no more"),
                ({"w": jnp.zeros(3)}, lambda path, spec: 3, "returned for leaf 'w' is of type int"),
                ({"w": jnp.zeros(3)}, rows, "'w'.*equal shards"),
                (deep, None, "nested more than 64 deep.*pass dsts"),
            ]
        ):
            with pytest.raises(jax_xhost.MismatchError, match=words) as caught:
                if me.rank == 0:
                    me.link.send(tree, tag=str(number)).wait()
                me.link.receive(sharding=sharding, tag=str(number)).result()
            assert caught.value.dsts is None
        if me.rank == 0:
            return me.link.send(deep).wait()
        assert me.link.receive(deep).result() == deep


@pytest.mark.parametrize("sharding", [None, "host"])
def test_more_than_the_host_could_hold_is_refused_before_it_is_allocated(pair, sharding):
    @pair.run
    def _(me):
        with pytest.raises(jax_xhost.MismatchError, match=r"would take \d+ bytes.*send less"):
            if me.rank == 0:
                me.link.send([jnp.zeros(64 * MIB)] * 2**13).wait()
            me.link.receive(sharding=sharding).wait()


@pytest.mark.parametrize(
    "text",
    [
        b'["list",[' * 100_000 + b"0" + b"]]" * 100_000,
        b'["list",[' * 65 + b"0" + b"]]" * 65,
        b'["list",[' + b"null," * _containers.MAX_NODES + b"0]]",
        b'["dict",[0,0],["a",1]]',
        b'["dict",[0,0],["a","a"]]',
        b'["dict",[0],[["a"]]]',
        b'["set",[0]]',
        b'{"a":0}',
        b"\xff",
    ],
    ids=lambda text: repr(text[:24]),
)
def test_containers_that_are_malformed_or_past_a_limit_are_refused(text):
    with pytest.raises(ValueError, match=r"malformed|more than 64 deep"):
        _containers.decode(text, lambda path, note: 0)


def test_it_can_be_cancelled_and_can_time_out_with_nothing_to_hand_back(pair):
    @pair.run
    def _(me):
        if me.rank == 1:
            assert me.link.receive(tag="cancelled").cancel() == ()
            with pytest.raises(jax_xhost.TransferTimeout) as caught:
                me.link.receive(timeout=0.05).result()
            assert caught.value.dsts is None
        me.barrier()


def test_a_callable_arrives_as_one_that_says_that_it_was_not_sent(pair):
    @pair.run
    def _(me):
        if me.rank == 0:
            return me.link.send({"f": jnp.tanh, "n": 1}).wait()
        with pytest.raises(TypeError, match="callables are not sent"):
            me.link.receive().result()["f"](0)


def episodes(sampler, number):
    rng = random.Random(f"{sampler} {number}")

    def episode():
        fields = {
            "tokens": np.full(rng.randrange(300), number, np.int32),
            "done": rng.random() < 0.5,
        }
        if rng.random() < 0.5:
            fields["logprobs"] = np.full((rng.randrange(50), 2), sampler, np.float32)
        return fields | {"reward": rng.choice([None, rng.random()])}

    return [episode() for _ in range(rng.randrange(5))]


def from_whichever_is_ready(links):
    """Yields (link, episodes) until each sampler has sent None."""
    waiting = {link.receive(sharding="host").future(): link for link in links}
    while waiting:
        ready = next(concurrent.futures.as_completed(waiting))
        link = waiting.pop(ready)
        if ready.result() is not None:
            waiting[link.receive(sharding="host").future()] = link
            yield link, ready.result()


@pytest.mark.parametrize("messages", [40, pytest.param(10_000, marks=pytest.mark.slow)])
def test_a_trainer_takes_episodes_of_any_shape_from_four_samplers(route, shared_group, messages):
    def sample(me, address):
        links = [jax_xhost.connect(address, secret=SECRET, name=str(n)) for n in range(4)]
        for number in range(messages // 4):
            for sampler, link in enumerate(links):
                sent = episodes(sampler, number)
                for episode in sent[:1]:
                    episode["tokens"] = jax.device_put(episode["tokens"])
                transfer = link.send(sent)
            transfer.wait()
            yield
        for link in links:
            with link:
                link.send(None).wait()

    def train(me, listener):
        counts = collections.Counter()
        for link, got in from_whichever_is_ready([listener.accept() for _ in range(4)]):
            assert_same(got, episodes(int(link.peer_name), counts[link]))
            counts[link] += 1
            if counts.total() % 4 == 0:
                yield
        assert list(counts.values()) == [messages // 4] * 4

    def body(me):
        with jax_xhost.listen("127.0.0.1:0", secret=SECRET) as listener, compilations() as compiled:
            address = me.gather(listener.address)[1]
            memory = [
                resources().memory
                for done, _ in enumerate(train(me, listener) if me.rank else sample(me, address), 1)
                if done in (messages // 10, messages // 4)
            ]
        assert not compiled
        print(f"memory rose by {(memory[1] - memory[0]) / MIB:.1f} MiB")
        assert memory[1] - memory[0] < 16 * MIB

    shared_group(route, 2).run(body, deadline=600)
