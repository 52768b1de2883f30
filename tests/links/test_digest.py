"""The digest depends on a leaf's type and bits, and on nothing else."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout

import jax_xhost
from conformance.test_values import DTYPES
from harness import holds, out_of_memory, over, pattern
from harness.changes import changed, reference_digest
from jax_xhost._publishing._changes import _programs

WIDE = ["int64", "uint64", "float64", "complex128"]
EVERY_WAY = ("shm", "staged", "nccl")  # By C++, by XLA programs, and on the simulated GPU.


def test_the_values_are_the_same_in_every_release():
    numbers = np.arange(3000).reshape(3, 1000) % 7
    tree = {name: jnp.asarray(numbers, name) for name in ("bfloat16", "float32", "int4", "bool")}
    tree |= {"empty": jnp.zeros((0, 2)), "scalar": jnp.int8(-1), "key": jax.random.key(7)}
    tree |= {"numpy": numbers * (1 + 2j), "step": -5, "rate": 0.5, "on": True, "name": "é"}
    assert jax_xhost.digest(tree) == {
        "bfloat16": 0xFD49138509F41BE8,
        "bool": 0xE730AEDA8A0EC6DD,
        "empty": 0x4C4668E15660B89D,
        "float32": 0xD19FDF95ABE16391,
        "int4": 0x2C36CF253F2C9868,
        "key": 0x62DD83708563E10A,
        "name": 0x1DC346AD5BBDC43F,
        "numpy": 0xABFE84D9F041FD9D,
        "on": 0xC0509AD7E2CB3C89,
        "rate": 0x41229AE7045CEEB5,
        "scalar": 0x9EC3DF2CE4DD8F09,
        "step": 0xFE19E31A0408D183,
    }


def test_keys_and_host_leaves_follow_the_definition_and_callables_are_left_out():
    def of_bytes(data, type_text):
        return reference_digest(np.frombuffer(data, np.uint8), type_text)

    keys, table = jax.random.split(jax.random.key(1), 3), pattern((3, 5), np.float64)
    tree = {"keys": keys, "table": table, "swapped": table.astype(">f8"), "columns": table.T}
    tree |= {"half": np.float16(2), "int": -255, "float": -0.0, "bool": True, "text": "é"}
    tree |= {"letters": np.array([b"a", b"b"])}
    assert jax_xhost.digest(tree | {"bytes": b"\0a", "function": abs}) == {
        "letters": of_bytes(b"ab", "|S1 2"),
        "keys": reference_digest(np.asarray(jax.random.key_data(keys)), "key<fry> 3"),
        "table": reference_digest(table),
        "swapped": reference_digest(table),
        "columns": reference_digest(table.T),
        "half": reference_digest(np.array(2, np.float16)),
        "int": of_bytes(b"-0xff", "python int"),
        "float": of_bytes(bytes(7) + b"\x80", "python float"),
        "bool": of_bytes(b"0x1", "python bool"),
        "text": of_bytes("é".encode(), "python str"),
        "bytes": of_bytes(b"\0a", "python bytes"),
    }


@over("shm", "staged")
def test_every_dtype_follows_the_definition_in_all_processes(pair):
    values = {name: pattern((6, 350), jnp.dtype(name)) for name in DTYPES + WIDE}

    def body(me):
        with jax.enable_x64(True):
            tree = me.array(values, me.sharding([0, 1], (None, "x")))
        return jax_xhost.digest(tree)

    assert pair.run(body) == [{name: reference_digest(x) for name, x in values.items()}] * 2


@over(*EVERY_WAY)
def test_sharding_layout_and_kind_of_memory_make_no_difference(pair):
    values = pattern((4, 6, 700), jnp.bfloat16)

    def body(me):
        everywhere = [(0, 0), (1, 1), (1, 0), (0, 1)]
        specs = [(), ("x",), (None, "y"), ("y", None, "x"), (None, None, ("x", "y"))]
        tree = [me.array(values, me.sharding(everywhere, spec, (2, 2))) for spec in specs]
        tree += [me.array(values, 0), me.array(values, (1, 1)), jnp.asarray(values), values]
        own = me.array(values, me.rank)
        alone = [
            jax.device_put(own, Format(Layout((2, 0, 1)), own.sharding)),
            jax.device_put(own, own.sharding.with_memory_kind("pinned_host")),
        ]
        return [*jax_xhost.digest(tree).values(), *jax_xhost.digest(alone).values()]

    assert pair.run(body) == [[reference_digest(values)] * 11] * 2


@over("staged")
def test_shards_that_are_summed_in_slabs_follow_the_definition(pair):
    values = [pattern((2, 1001), jnp.int4), pattern((2, 23, 30), np.complex64), pattern(2002)]

    def body(me):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_programs, "SLAB_ELEMENTS", 100)
            return list(jax_xhost.digest(me.array(values, me.sharding([0, 1], ("x",)))).values())

    assert pair.run(body) == [list(map(reference_digest, values))] * 2


@pytest.mark.parametrize("dtype", ["int4", "uint8", "bfloat16", "float32", "complex128"])
def test_every_small_difference_shows(dtype):
    values = pattern((4, 1024), jnp.dtype(dtype))
    others = [values[[1, 0, 2, 3]], values[:, ::-1], values.T, values.reshape(-1), values[:3]]
    others += [changed(values, 0.02, seed=1), values.view(f"u{min(values.itemsize, 8)}")[:, :512]]
    others += [np.zeros_like(values), np.zeros_like(values[:2])]
    for bit in range(jax.dtypes.itemsize_bits(values.dtype)):
        for elements in [0], [4095], [0, 1024]:
            others.append(flipped := values.copy())
            flipped.view(np.uint8).reshape(4096, -1)[elements, bit // 8] ^= 1 << bit % 8
    with jax.enable_x64(True):
        digests = jax_xhost.digest(jax.device_put([values, *others]))
    assert len(set(digests.values())) == len(others) + 1


@over("shm")
def test_replicas_that_differ_give_the_digest_of_neither(pair):
    versions = [pattern(64, seed=seed) for seed in (0, 1)]
    digests = pair.run(
        lambda me: jax_xhost.digest(me.array(versions[me.rank], me.sharding([0, 1])))
    )
    assert digests[0] == digests[1]
    assert digests[0][""] not in map(reference_digest, versions)


@over("shm")
def test_wrong_calls_are_explained(pair):
    @pair.run
    def _(me):
        if not holds(array := me.array(pattern(4), 0)):
            with pytest.raises(ValueError, match="holds no shard"):
                jax_xhost.digest(array)
        with pytest.raises(TypeError, match="jit"):
            jax.jit(jax_xhost.digest)(1.0)
        with pytest.raises(TypeError, match="'a'"):
            jax_xhost.digest({"a": object()})
        (deleted := jnp.zeros(3)).delete()
        with pytest.raises(ValueError, match="deleted"):
            jax_xhost.digest(deleted)
        with pytest.raises(RuntimeError, match="memory"):
            jax_xhost.digest(out_of_memory(me.array(pattern(8, np.float32), me.rank)))


@over("shm")
def test_processes_that_pass_different_trees_are_told_so(pair):
    @pair.run
    def _(me):
        with pytest.raises(jax_xhost.MismatchError, match="digests"):
            jax_xhost.digest(me.array(pattern(4 + 4 * me.rank), me.sharding([0, 1], ("x",))))
        me.barrier()
        me.start_afresh()


@over("shm")
@pytest.mark.parametrize("failing", [0, 1])
def test_a_call_that_fails_in_one_process_is_not_paired_with_its_next(pair, failing):
    @pair.run
    def _(me):
        sharding = me.sharding([0, 1], ("x",))
        old, new = (me.array(pattern(8, seed=seed), sharding) for seed in (0, 1))
        if me.rank == failing:
            old.delete()
            with pytest.raises(ValueError, match="deleted"):
                jax_xhost.digest(old)
        with pytest.raises(jax_xhost.TransferError, match="deleted"):
            jax_xhost.digest(new if me.rank == failing else old)
        me.barrier()
        me.start_afresh()


@over("shm")
def test_a_call_that_fails_in_all_processes_spoils_nothing(pair):
    @pair.run
    def _(me):
        array = me.array(pattern(8), me.sharding([0, 1], ("x",)))
        with pytest.raises(TypeError, match="'a'"):
            jax_xhost.digest({"a": object(), "b": array})
        assert jax_xhost.digest(array) == {"": reference_digest(pattern(8))}
