"""Compares what a process saw of a call with what the contract and the reference predict."""

import re

import jax
import numpy as np

import jax_xhost
from differential import arguments, formulas, settings, values
from differential.calls import DEVICE_SOURCES, JOB_SIZES, PLACES, READABLE
from differential.contract import fault_of
from differential.leaves import leaves_of
from harness.arrays import assert_equal, holds
from harness.changes import reference_digest


def check(call, outcome):
    fault = fault_of(call)
    # A publisher never hears of a subscriber's mistake.
    if fault and (outcome.receives or call.way != "fetch"):
        _check_error(call, fault, outcome)
    elif outcome.error is not None:
        raise outcome.error
    else:
        if outcome.receives:
            _check_result(call, outcome)
        if call.way == "link":
            _check_staging(call, outcome)
        assert not jax_xhost.stats()["repaired"], "the changes were wrong, and had to be repaired"
    if outcome.sends and not call.delete_sources:
        _check_sources(call, outcome)


def _check_contents(path, array, expected):
    if not holds(array):
        return
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    assert_equal({path: array}, {path: expected})


def _may_miss_a_wrong_tie(call, outcome):
    """On a link, only the processes between which a tied leaf's bytes would move must notice."""
    tied = [leaf for leaf in leaves_of(call).values() if leaf.destination_path != leaf.path]
    if outcome.receives:
        return not any(arguments.destination_sharding(call, x).addressable_devices for x in tied)
    # Where a source spans processes, it may be the other one that sends.
    sources = [call.source_owner(leaf.part).source for leaf in tied]
    return not any(arguments.source_sharding(call, x).is_fully_addressable for x in sources)


def _check_error(call, fault, outcome):
    error = outcome.error
    on_link = call.way == "link" and fault.seen_by == "either"
    if error is None and on_link and _may_miss_a_wrong_tie(call, outcome):
        return
    expected = fault.errors_for(call, "receiver" if outcome.receives else "sender")
    names = " or ".join(kind.__name__ for kind in expected)
    if type(error) not in expected or not re.search(fault.words, str(error)):
        raise AssertionError(f"expected {names} with {fault.words!r}, got {error!r}") from error
    if not outcome.receives or call.template_free:
        return
    # No byte has moved, so the destinations are as they were: unconsumed, or handed back.
    consumed = isinstance(error, jax_xhost.TransferError)
    dsts = formulas.unnest(error.dsts) if consumed else outcome.dsts
    for path, leaf in leaves_of(call).items():
        if leaf.destination.form in READABLE:
            _check_contents(path, dsts[path], values.old_value(call, leaf))


def _check_result(call, outcome):
    leaves = {path: x for path, x in leaves_of(call).items() if x.destination.form != "absent"}
    result = formulas.unnest(outcome.result)
    assert set(result) == set(leaves), f"the result has the paths {list(result)}"
    tree = arguments.destination_tree(call, outcome.dsts)
    if call.template_free:  # The containers are the sender's.
        tree = formulas.nest(result)
    if jax.tree.structure(tree).num_leaves == len(leaves) and not call.compact:
        assert jax.tree.structure(outcome.result) == jax.tree.structure(tree)
    gets_host_leaves = call.way != "job" or jax.process_index() in arguments.receiving_processes(
        call
    )
    for path, leaf in leaves.items():
        if not leaf.arrives_on_host:
            _check_array(call, leaf, result[path])
            if holds(result[path]):
                assert result[path] is result[leaf.destination_path], f"{path} is no longer tied"
        elif call.template_free and leaf.sent.form == "callable":
            assert callable(result[path])
        elif leaf.destination.form == "host" and (
            leaf.sent.form == "callable" or not gets_host_leaves
        ):
            assert result[path] is outcome.dsts[path], f"{path} was replaced by {result[path]!r}"
        elif gets_host_leaves:
            _check_host_leaf(path, result[path], values.new_value(call, leaf))


def _check_array(call, leaf, array):
    path, form = leaf.path, leaf.destination.form
    sharding = arguments.destination_sharding(call, leaf)
    assert array.shape == leaf.shape, f"{path} has the shape {array.shape}"
    assert str(array.dtype).partition("<")[0] == leaf.dtype, f"{path} has the dtype {array.dtype}"
    assert array.sharding.is_equivalent_to(sharding, array.ndim), f"{path} is on {array.sharding}"
    if not sharding.addressable_devices:
        return
    assert holds(array), f"{path} is {array!r}"
    _check_contents(path, array, values.new_value(call, leaf))
    allocated = call.template_free or form in (*PLACES, "spec")
    weak = leaf.sent.weak if allocated else leaf.weak_destination
    assert jax.typeof(array).weak_type == weak, f"{path} should have weak_type={weak}"
    committed = form != "uncommitted" or call.way == "job"
    assert array.committed == committed, f"{path} should have committed={committed}"
    if call.changed_share is not None and leaf.dtype != "key":
        with settings.applied(call):
            digest = jax_xhost.digest(array)
        assert digest == {"": reference_digest(values.new_value(call, leaf))}, f"digest of {path}"


def _check_host_leaf(path, got, expected):
    message = f"{path} is {got!r}, and should be {expected!r}"
    assert type(got) is type(expected), message
    if isinstance(expected, str | bytes) or callable(expected):
        assert got == expected, message
        return
    got, expected = np.asarray(got), np.asarray(expected)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), message
    assert got.tobytes() == expected.tobytes(), message


def _check_staging(call, outcome):
    """On a link, each end stages exactly if its own setting says so."""
    if not call.staged[outcome.receives]:
        assert outcome.staged_bytes == 0, "the call was staged"
        return
    # With several processes, one of them may have no bytes to move.
    job = call.receiving_job if outcome.receives else call.sending_job
    moves_bytes = any(
        leaf.sent.form == "array" and 0 not in leaf.sent.shape and leaf.part.rows.read != ()
        for leaf in leaves_of(call).values()
    )
    if JOB_SIZES[job] == 1 and moves_bytes:
        assert outcome.staged_bytes > 0, "the call was not staged"


def _check_sources(call, outcome):
    for part in call.parts:
        if part.source_of is None and part.source.form in DEVICE_SOURCES:
            expected = arguments.own_source_value(call, part)
            _check_contents(f"source {part.path}", outcome.sources[part.path], expected)
