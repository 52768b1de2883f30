"""With a history, a fetch moves only the elements that have changed, and proves the result."""

import contextlib
import ctypes
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout

import jax_xhost
from conformance.test_values import DTYPES
from harness import (
    ROUTES,
    assert_equal,
    captured_logs,
    compilations,
    eventually,
    increment,
    over,
    pattern,
    pointers,
)
from harness.arrays import bits_of
from harness.changes import changed
from harness.member import SECRET
from harness.publishing import spread
from jax_xhost._publishing._changes import _codec
from jax_xhost._publishing._publisher import history_bytes

BACKENDS = ("link", "link-nccl", "link-staged", "nccl-cpu")
FIRST = {"a": pattern((64, 512), np.float32), "b": pattern((8, 16, 256), jnp.bfloat16, 1)}
SIZE = sum(x.nbytes for x in FIRST.values())
pytestmark = over("link")


class Lockstep:
    """A publisher and a subscriber that take turns. Every rank makes every call.

    Attributes:
        values: The NumPy arrays of the version that is published next, or was last.
        moved: The bytes that the subscriber's processes received in their last fetch.
    """

    def __init__(self, me, values=FIRST, history=8, trainer=0):
        self.me, self.values, self.history, self.trains = me, values, history, me.job == trainer
        self._numbers, self._seeds = itertools.count(1), itertools.count(100)

    def __enter__(self):
        if self.trains:
            self.end = jax_xhost.Publisher("127.0.0.1:0", secret=SECRET, history=self.history)
        self.address = max(self.me.gather(self.end.address if self.trains else "").values())
        if not self.trains:
            self.end = jax_xhost.Subscriber(self.address, secret=SECRET)
        return self

    def __exit__(self, *error):
        self.end.__exit__(*error)

    def change(self, share=0.01):
        self.values = jax.tree.map(lambda x: changed(x, share, next(self._seeds)), self.values)

    def publish(self, make=None, **options):
        self.version = next(self._numbers)
        if self.trains:
            tree = make() if make else self.me.array(self.values, spread(self.me))
            self.end.publish(tree, version=self.version, **options)

    def step(self, share=0.01):
        self.change(share)
        self.publish()

    def blank(self, spec=(None, "x")):
        return None if self.trains else self.me.zeros_like(self.values, spread(self.me, spec))

    def fetch(self, dsts, check=True, repaired=0, **options):
        before, result = jax_xhost.stats(), None
        if not self.trains:
            result = self.end.fetch(dsts, at_least=self.version, **options).result()
            if check:
                assert_equal(result, {path: self.values[path] for path in result})
        after = jax_xhost.stats()
        # A repair would hide every fault in the changes.
        assert self.trains or after["repaired"] - before["repaired"] == repaired
        moved = self.me.gather(after["bytes_received"] - before["bytes_received"])
        self.moved = sum(moved.values())
        return result

    def started(self, spec=(None, "x")):
        """Publishes the first version, and fetches it."""
        self.publish()
        return self.fetch(self.blank(spec))


@over(*BACKENDS)
@pytest.mark.parametrize("trainer", [0, 1], ids=["from two processes", "to two processes"])
def test_only_the_changed_elements_travel_into_another_sharding_in_place(trio, trainer):
    @trio.run
    def _(me):
        with Lockstep(me, trainer=trainer) as both:
            weights = both.started()
            assert both.moved == SIZE
            places = pointers(weights)
            for behind in 1, 2, 8, 0:
                for _ in range(behind):
                    both.step()
                weights = both.fetch(weights)
                assert behind * SIZE / 100 < both.moved < behind * SIZE / 50 + 100
            with compilations() as compiled:
                both.step(0.1)
                weights = both.fetch(weights)
            assert both.moved < SIZE / 5 and pointers(weights) == places and not compiled


@over("link", "link-staged")
def test_every_dtype_is_compared_by_its_bits(pair):
    names = [*DTYPES, "int64", "uint64", "float64", "complex128"]
    values = {name: pattern((6, 350), jnp.dtype(name)) for name in names}
    values["zeros"], values["nans"] = (np.full((6, 350), x, np.float32) for x in (0, np.nan))

    @pair.run
    def _(me):
        with jax.enable_x64(True), Lockstep(me, values) as both:
            weights = both.started()
            both.change()
            both.values |= {name: values[name].copy() for name in ("zeros", "nans")}
            both.values["zeros"][1, 2] = -0.0
            both.values["nans"].view(np.uint32)[3, 4] ^= 1
            both.publish()
            for name, x in values.items():
                both.fetch(None if both.trains else {name: weights[name]})
                assert 0 < both.moved < x.size * bits_of(x.dtype) / 8 * 0.75, name


@over("link", "link-nccl")
@pytest.mark.parametrize("memory", ["device", "host"])
def test_changes_are_found_after_convert_beside_every_other_kind_of_leaf(pair, memory):
    def convert(tree):
        return tree | {"w": [layer.T.astype(jnp.bfloat16) for layer in tree["w"]]}

    @pair.run
    def _(me):
        masters = np.random.default_rng(0).normal(size=(2, 64, 512)).astype(np.float32)
        tied, keys = pattern((32, 512)), pattern((512, 2), np.uint32)
        snapshots = set()

        def state():
            one = me.array(tied, spread(me))
            tree = {"w": me.array(masters, spread(me, (None, "x"))), "in": one, "out": one}
            tree |= {"keys": jax.random.wrap_key_data(me.array(keys, spread(me)))}
            return tree | {"step": step, "counts": np.arange(step), "unwanted": one + 1}

        with Lockstep(me) as both:
            if not both.trains:
                one = me.zeros_like(tied, spread(me, (None, "x")))
                tree = {"w": [jnp.zeros((512, 64), jnp.bfloat16) for _ in range(2)], "step": 0}
                tree |= {"in": one, "out": one, "counts": np.empty(0)}
                tree |= {"keys": jax.random.split(jax.random.key(0), 512)}
            for step in range(1, 5):
                masters, tied = masters * np.float32(1 + 1e-4), changed(tied, 0.01, step)
                keys = changed(keys, 0.01, step)
                both.publish(state, convert=convert, memory=memory, budget=1)
                tree = both.fetch(None if both.trains else tree, check=False)
                assert step == 1 or both.moved < 10_000
                if both.trains:
                    # Until it has heard that the fetch has ended, it would spare that snapshot.
                    eventually(lambda: both.end.subscribers()[0].version == both.version)
                    store = both.end._loop.member.store
                    snapshots.add(str(pointers(store.leaves(max(store.held()))["w/0"])))
                    continue
                assert_equal(tree["w"], convert({"w": masters})["w"])
                assert_equal([tree["in"], jax.random.key_data(tree["keys"])], [tied, keys])
                assert tree["in"] is tree["out"] and not tree["w"][0].committed
                assert tree["step"] == step and list(tree["counts"]) == list(range(step))
            assert len(snapshots) <= 2


@over("link", "link-staged")
def test_layouts_that_are_not_row_major_take_changes(pair):
    def by_columns(tree):
        return {"a": jax.device_put(tree["a"], Format(Layout((1, 0)), tree["a"].sharding))}

    @pair.run
    def _(me):
        with Lockstep(me, {"a": FIRST["a"]}) as both:
            weights = None if both.trains else by_columns(both.blank())
            for _ in range(3):
                both.change()
                both.publish(lambda: by_columns(me.array(both.values, spread(me))))
                weights = both.fetch(weights)
            assert both.moved < SIZE / 50
            assert both.trains or weights["a"].format.layout.major_to_minor == (1, 0)


def test_the_result_of_a_fetch_without_a_template_takes_changes(trio):
    @trio.run
    def _(me):
        with Lockstep(me, trainer=1) as both:
            both.publish()
            weights = None if both.trains else both.end.fetch().result()
            me.barrier()
            both.step()
            both.fetch(weights)
            assert both.moved < 2 * SIZE / 50


@over("link", "link-nccl")
def test_destinations_in_host_memory_get_every_version(pair):
    @pair.run
    def _(me):
        with Lockstep(me) as both:
            both.publish()
            if not both.trains:
                first, second = (both.end.fetch(sharding="host").result() for _ in range(2))
                assert all(first[x].tobytes() == second[x].tobytes() for x in FIRST)
            me.barrier()
            pinned = spread(me).with_memory_kind("pinned_host")
            weights = None if both.trains else jax.device_put(both.blank(), pinned)
            for _ in range(3):
                both.step()
                weights = both.fetch(weights)


def test_every_other_destination_travels_whole(pair):
    @pair.run
    def _(me):
        values = {"a": FIRST["a"], "b": changed(FIRST["a"], 1, 0)}
        half = values["a"].nbytes

        def whole_leaves(weights, alter=lambda weights: weights, **options):
            weights = both.fetch(None if both.trains else alter(weights), **options)
            return weights, both.moved // half

        with Lockstep(me, values, history=2) as both:
            weights = both.started()
            for alter, options, expected in [
                (lambda w: w, {}, 0),
                (lambda w: w | {"a": increment(w["a"])}, {}, 1),  # Perhaps on the same memory.
                (lambda w: {"a": w["b"], "b": w["a"]}, {}, 2),
                (lambda w: w, {"index": slice(None)}, 2),
                (lambda w: w, {}, 2),  # It came from a fetch with an index.
                (lambda w: w, {}, 0),
            ]:
                both.step()
                weights, count = whole_leaves(weights, alter, **options)
                assert count == expected
            for behind, expected in (2, 0), (3, 2):
                for _ in range(behind):
                    both.step()
                weights, count = whole_leaves(weights)
                assert count == expected

            both.values = both.values | {"a": changed(both.values["a"], 0.9, 1)}
            both.step()
            weights, count = whole_leaves(weights)
            assert count == 1

            if not both.trains:
                both.end.close()
                both.end = jax_xhost.Subscriber(both.address, secret=SECRET)
            assert whole_leaves(weights)[1] == 2


def test_a_restarted_trainer_with_the_same_version_numbers_sends_everything(pair):
    @pair.run
    def _(me):
        with Lockstep(me) as both:
            weights = both.started()
            if both.trains:
                both.end.close()
                both.end = jax_xhost.Publisher(both.address, secret=SECRET, history=8)
            for version in 1, 2:
                both.change()
                if both.trains:
                    both.end.publish(me.array(both.values, spread(me)), version=version)
            both.version = 2
            both.fetch(weights)
            assert both.moved == SIZE


@pytest.mark.parametrize("retype", [lambda x: x.view(np.int32), lambda x: x.reshape(128, 256)])
def test_a_leaf_that_keeps_its_bytes_but_not_its_type_is_a_mismatch(pair, retype):
    @pair.run
    def _(me):
        with Lockstep(me) as both:
            weights = both.started()
            both.values = FIRST | {"a": retype(FIRST["a"])}
            both.publish()
            if not both.trains:
                with pytest.raises(jax_xhost.MismatchError, match="'a'"):
                    both.end.fetch(weights, at_least=2).wait()
                assert not jax_xhost.stats()["repaired"]
            me.barrier()


def test_a_failed_publish_leaves_the_history_sound(pair):
    def too_large(tree):
        return tree | {"more": jnp.broadcast_to(tree["a"][0, :2], (2**23, 2**23, 2))}

    @pair.run
    def _(me):
        with Lockstep(me) as both:
            weights = both.started()
            both.change()
            with pytest.raises(RuntimeError) if both.trains else contextlib.nullcontext():
                both.publish(convert=too_large)
            both.step()
            both.fetch(weights)
            assert both.moved < SIZE / 20


def flip_a_bit(shard):
    ctypes.c_uint8.from_address(shard.data.unsafe_buffer_pointer() + 77).value ^= 4


@over("link", "link-staged", "link-nccl")
@pytest.mark.parametrize("share", [0, 0.01], ids=["no changes", "changes"])
def test_a_bit_that_has_flipped_in_one_replica_is_caught_and_repaired(trio, share):
    @trio.run
    def _(me):
        with Lockstep(me, trainer=1) as both, captured_logs() as logs:
            weights = both.started(spec=())
            if me.rank == 1:
                flip_a_bit(weights["b"].addressable_shards[1])
            both.step(share)
            weights = both.fetch(weights, repaired=1)
            assert both.moved // (whole := 2 * FIRST["b"].nbytes) in (1, 2)
            assert both.moved % whole < SIZE / 20
            if not both.trains:
                eventually(lambda: logs)
                [warning] = logs
                assert "'b' differed from version 2" in warning
            both.step()
            both.fetch(weights)
            assert both.moved < SIZE / 10


def test_the_history_stays_small_however_much_changes(pair):
    @pair.run
    def _(me):
        with Lockstep(me, {"w": pattern((512, 512), jnp.bfloat16)}) as both:
            both.publish()
            for share, least, most in (0.02, 0.07, 0.1), (0.2, 0.06, 1 / 3), (1, 0, 0):
                for _ in range(12):
                    both.step(share)
                if both.trains:
                    assert least <= history_bytes(both.end) / both.values["w"].nbytes <= most


def test_a_relay_that_was_patched_lends_the_version_to_a_newcomer(pair):
    @pair.run
    def _(me):
        with Lockstep(me) as both:
            if not both.trains:
                both.end.close()
                both.end = jax_xhost.Subscriber(both.address, secret=SECRET, relay=True)
            weights = both.started()
            both.step()
            weights = both.fetch(weights)
            assert both.moved < SIZE / 50
            if not both.trains:
                with jax_xhost.Subscriber(both.address, secret=SECRET) as newcomer:
                    theirs = newcomer.fetch(both.blank(("x",))).result()
                    assert_equal(theirs, both.values)
                    me.barrier()
                    both.step()
                    before = jax_xhost.stats()["bytes_received"]
                    assert_equal(newcomer.fetch(theirs, at_least=3).result(), both.values)
                    assert jax_xhost.stats()["bytes_received"] - before < SIZE / 50
            else:
                me.barrier()
                both.step()
            me.barrier()
            assert not both.trains or jax_xhost.stats()["bytes_sent"] < 1.1 * SIZE


FORGERIES = {
    "a position outside its piece": lambda piece: piece._replace(extents=(1, 1)),
    "a box outside its array": lambda piece: piece._replace(extents=(64, 512)),
    "a shard that is not here": lambda piece: piece._replace(corner=(64, 0)),
    "more positions than values": lambda piece: piece._replace(values=piece.values[:-1]),
    "changes to no leaf": lambda piece: piece._replace(leaf=1),
}


@over("link", "link-staged")
def test_malformed_changes_are_an_error_and_write_nothing(pair):
    @pair.run
    def _(me):
        encode = _codec.encode
        with Lockstep(me, {"a": FIRST["a"]}) as both:
            weights = both.started()
            for complaint, forge in FORGERIES.items():
                old = both.values
                both.step()
                with pytest.MonkeyPatch.context() as patch:
                    # The sound pieces come first, and are not written either.
                    patch.setattr(_codec, "encode", lambda x, f=forge: encode([*x, f(x[0])]))
                    me.barrier()
                    if not both.trains:
                        with pytest.raises(jax_xhost.PeerError, match=complaint) as caught:
                            both.end.fetch(weights, at_least=both.version).wait()
                        assert_equal(weights := caught.value.dsts, old)
                    me.barrier()
                weights = both.fetch(weights)


@pytest.mark.parametrize("history", [-1, 1025, 1.5, "many", None])
def test_a_wrong_history_is_explained(history):
    with pytest.raises((TypeError, ValueError), match="history must be a number of versions"):
        jax_xhost.Publisher("127.0.0.1:0", secret=SECRET, history=history)


def test_all_processes_must_pass_the_same_history(shared_group):
    @shared_group(ROUTES["shm"]).run
    def _(me):
        with pytest.raises(ValueError, match=r"the histories \[0, 1\]"):
            jax_xhost.Publisher("127.0.0.1:0", secret=SECRET, history=me.rank)
