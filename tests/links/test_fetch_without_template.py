"""`fetch()` with no `dsts`, `strict=True`, and `specs(host=True)`."""

import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_xhost
from harness import MIB, assert_equal, compilations, eventually, over, pattern
from harness.member import SECRET
from harness.publishing import blank, meet, publish, spread, version_of, whole
from jax_xhost._publishing._protocol import _grants, _selecting

pytestmark = over("link")


def meet_in_reverse(me):
    """The job of one process publishes, so that the subscriber has two."""
    if me.job == 1:
        publisher = jax_xhost.Publisher(f"{me.host}:0", secret=SECRET)
        me.gather(publisher.address)
        return publisher
    return jax_xhost.Subscriber(me.gather()[me.size - 1], secret=SECRET)


def state(me):
    return {
        "layers": [me.array(pattern((8, 4), "bfloat16"), spread(me)), (None, jnp.asarray(2.0))],
        "by number": {3: jax.random.key(5)},
        "cursor": np.arange(3, dtype=np.int64),
        "names": np.array(["a", "bc"]),
        "step": 7,
        "run": "first",
        "act": jnp.tanh,
    }


@over("link", "link-nccl", "link-staged", "nccl-cpu")
def test_every_process_of_a_job_gets_the_whole_version_where_it_asks(trio):
    @trio.run
    def _(me):
        with meet_in_reverse(me) as end:
            if me.job == 1:
                end.publish(state(me), version=3)
                return me.barrier()
            columns = spread(me, (None, "x"))
            for sharding in None, lambda path, spec: columns if spec.ndim == 2 else None:
                fetch = end.fetch(sharding=sharding)
                got = fetch.result()
                matrix, (nothing, weak) = got["layers"]
                assert_equal(matrix, pattern((8, 4), "bfloat16"))
                if sharding:
                    assert matrix.sharding == columns
                else:
                    assert matrix.devices() == {jax.local_devices()[0]} and not matrix.committed
                assert fetch.version == 3 and type(got["layers"][1]) is tuple and nothing is None
                assert float(weak) == 2 and weak.weak_type
                assert jax.random.key_data(got["by number"][3]).tolist() == [0, 5]
                assert got["cursor"].dtype == np.int64 and got["cursor"].tolist() == [0, 1, 2]
                assert (got["step"], got["run"], got["names"].tolist()) == (7, "first", ["a", "bc"])
                with pytest.raises(TypeError, match="callables are not sent"):
                    got["act"]()
            return me.barrier()


def test_versions_of_any_shapes_come_to_the_host_without_compiling(pair):
    def tree(number):
        return [pattern((number, 3), seed=number)] * (number % 3)  # Some are empty.

    @pair.run
    def _(me):
        with meet(me) as end:
            for number in range(1, 7):
                if me.job == 0:
                    end.publish(me.array(tree(number), 0), version=number)
                else:
                    with compilations() as compiled:
                        got = end.fetch(sharding="host", at_least=number).result()
                    assert not compiled and all(type(leaf) is np.ndarray for leaf in got)
                    np.testing.assert_equal(got, tree(number))
                me.barrier()


def test_a_fetch_whose_version_is_replaced_by_another_tree_gives_that_tree(trio):
    other = {"a": (4, 4), "c": (8, 2)}

    @trio.run
    def _(me):
        with pytest.MonkeyPatch.context() as patch, meet_in_reverse(me) as end:
            if me.job == 1:
                publish(me, end, 1)
                me.hear("choosing 0"), me.hear("choosing 1")
                # As if two more versions had come, and others were reading those.
                patch.setattr(_grants.Grants, "_readers", lambda *_: [])
                publish(me, end, 2, other)
                me.tell("replaced")
                return me.barrier()
            choosing, replaced, seen = threading.Event(), threading.Event(), []

            def choose(path, spec):
                seen.append((path, spec.shape))
                choosing.set()
                assert replaced.wait(30)
                return spread(me, ())

            fetch = end.fetch(sharding=choose)
            assert choosing.wait(30)
            me.tell(f"choosing {me.rank}")
            me.hear("replaced")
            replaced.set()
            whole(fetch, other)
            assert fetch.version == 2
            eventually(lambda: ("b", (4, 8)) in seen)  # Nothing waits for the first choice.
            return me.barrier()


def test_a_tree_that_changes_faster_than_it_can_be_fetched_is_fetched_whole(pair):
    def tree(number):
        return {f"leaf {number}": np.full(number, number), "version": number}

    @pair.run
    def _(me):
        with meet(me) as end:
            if me.job == 0:
                number, done = 0, me.link.receive()
                while not done.done():
                    number += 1
                    end.publish(tree(number), version=number)
                return done.result()
            version = 0
            for _ in range(5):
                fetch = end.fetch(sharding="host", at_least=version + 1)
                np.testing.assert_equal(fetch.result(), tree(fetch.version))
                version = fetch.version
            return me.link.send("done").wait()


def test_relays_without_templates_pass_a_version_on_to_any_reader(pair):
    shapes = {f"layer{n}": (8, MIB // 32) for n in range(4)}

    @pair.run
    def _(me):
        with pytest.MonkeyPatch.context() as patch, meet(me, relay=True) as end:
            patch.setattr(_selecting, "MIN_PART_BYTES", MIB)
            patch.setattr(_grants, "STALL_SECONDS", 30)
            address = me.gather(getattr(end, "address", None))[0]
            if me.job == 0:
                me.hear("asked")
                publish(me, end, 1, shapes)
                me.hear("fetched")
                eventually(lambda: not jax_xhost.stats()["pending"])
                assert jax_xhost.stats()["bytes_sent"] == 4 * MIB
                return me.barrier()
            more = [jax_xhost.Subscriber(address, secret=SECRET, relay=True) for _ in range(3)]
            fetches = [end.fetch(sharding="host")]
            me.tell("asked")
            fetches[0].wait()
            fetches += [more[0].fetch(sharding=spread(me)), more[1].fetch()]
            fetches += [more[2].fetch(blank(me, shapes))]
            for fetch in fetches:
                for name, leaf in fetch.result().items():
                    np.testing.assert_array_equal(leaf, version_of(1, shapes)[name])
            me.tell("fetched")
            return me.barrier()


def test_a_scalar_keeps_its_form_whatever_a_relay_has_made_of_it(pair):
    @pair.run
    def _(me):
        with meet(me, relay=True) as end:
            address = me.gather(getattr(end, "address", None))[0]
            if me.job == 0:
                end.publish({"host": np.float32(3), "device": jnp.zeros(())}, version=1)
                return me.barrier()
            end.fetch({"host": jnp.zeros(()), "device": 0}).wait()
            with jax_xhost.Subscriber(address, secret=SECRET) as reader:
                got = (fetch := reader.fetch(sharding="host")).result()
            assert fetch._local.grant.relayed
            assert (type(got["host"]), type(got["device"])) == (np.float32, np.ndarray)
            return me.barrier()


def test_a_choice_that_fails_in_one_process_fails_all_and_the_next_fetch_works(trio):
    @trio.run
    def _(me):
        with meet_in_reverse(me) as end:
            if me.job == 1:
                publish(me, end, 1)
                return me.barrier()
            fetch = end.fetch(sharding=lambda path, spec: {}[path] if me.rank else None)
            with pytest.raises(
                jax_xhost.MismatchError, match=r"process 1 .* KeyError: 'a'"
            ) as info:
                fetch.wait()
            assert info.value.dsts is None
            with pytest.raises(jax_xhost.MismatchError, match="SystemExit: no rule"):
                end.fetch(sharding=lambda path, spec: sys.exit("no rule"), timeout=10).wait()
            dsts = blank(me)
            with pytest.raises(TypeError, match="not both"):
                end.fetch(dsts, sharding="host")
            with pytest.raises(TypeError, match="pass dsts too"):
                end.fetch(index=[0])
            with pytest.raises(ValueError, match="'disk'; make it"):
                end.fetch(sharding="disk")
            if me.rank == 0:
                assert end.fetch(at_least=2).cancel() == ()
            else:
                with pytest.raises(jax_xhost.TransferError, match="cancelled"):
                    end.fetch(at_least=2).wait()
            whole(end.fetch(dsts))
            whole(end.fetch())
            return me.barrier()


def test_a_strict_fetch_misses_no_path_and_specs_lists_them_all(trio):
    @trio.run
    def _(me):
        with meet_in_reverse(me) as end:
            if me.job == 1:
                end.publish(state(me), version=1)
                return me.barrier()
            specs = end.specs(host=True)
            assert set(end.specs()) == {"layers/0", "layers/1/1", "by number/3"}
            assert {path: specs[path] for path in specs.keys() - end.specs().keys()} == {
                "cursor": jax.ShapeDtypeStruct((3,), np.int64),
                "names": jax.ShapeDtypeStruct((2,), np.dtype("U2")),
                "step": int,
                "run": str,
            }
            everywhere = spread(me, ())
            dsts = {path: me.spec(spec, everywhere) for path, spec in end.specs().items()}
            dsts |= {"cursor": 0, "names": 0}
            with pytest.raises(jax_xhost.MismatchError, match=r"run.* missing .* 1 more") as info:
                end.fetch(dsts, strict=True).wait()
            got = end.fetch(info.value.dsts | {"step": 0, "run": ""}, strict=True).result()
            assert (got["step"], got["run"]) == (7, "first")
            return me.barrier()
