"""What the documentation says of a call: that it succeeds, which error it is, or nothing."""

import dataclasses
import functools

from differential.calls import (
    DEVICE_SOURCES,
    IN_PLACE,
    JOB_SIZES,
    PLACES,
    READABLE,
    Unspecified,
    devices_of,
)
from differential.leaves import leaves_of, source_type
from jax_xhost import MismatchError, PeerError


@dataclasses.dataclass(frozen=True)
class Fault:
    """A mistake in a call."""

    error: type  # What a process raises if it can see the mistake, as all can inside a job.
    words: str  # A pattern that the message has, at both ends.
    # Which end of a link or a fetch can see it: the "sender", the "receiver", "both together" once
    # they have traded descriptions, or "either" where the documentation leaves that open.
    seen_by: str

    def errors_for(self, call, role):
        """The types of error that the "sender" or the "receiver" may get."""
        if call.way == "job" or role == self.seen_by:
            return (self.error,)
        if self.seen_by == "either":
            return (MismatchError, PeerError)
        if self.seen_by == "both together" or call.way == "fetch":
            return (MismatchError,)
        return (PeerError,)


@functools.lru_cache(maxsize=256)
def fault_of(call):
    """The call's one mistake, or None. Raises Unspecified if the outcome cannot be predicted."""
    _check_sources(call)
    leaves = leaves_of(call)
    _check_tree(call, leaves.values())
    faults = set()
    for leaf in leaves.values():
        _check_destination(call, leaf)
        faults.update(_pairing_faults(call, leaf))
        faults.update(_index_faults(call, leaf))
        faults.update(_tie_faults(call, leaf, leaves[leaf.destination_path]))
    _require(len(faults) <= 1, "it is open which of several mistakes is reported")
    return faults.pop() if faults else None


def _require(condition, otherwise):
    if not condition:
        raise Unspecified(otherwise)


def _check_sources(call):
    paths = [part.path for part in call.parts]
    _require(len(set(paths)) == len(paths), "two parts have one path")
    _require("" not in paths or len(paths) == 1, "a bare leaf has no siblings")
    owners = [call.source_owner(part) for part in call.parts]
    _require(all(owner.source_of is None for owner in owners), "ties do not form chains")
    sources = [owner.source for owner in owners]
    types = [source_type(source) for source in sources]
    if any(x.form == "uncommitted" for x in sources) and (call.way == "job" or call.convert):
        _require(JOB_SIZES[call.sending_job] == 1, "each process would have an array of its own")
    if call.delete_sources:
        _require(not any(call.staged), "a staged source must stay until the transfer has ended")
    if not call.convert:
        return
    arrays = [source for source in sources if source.form in DEVICE_SOURCES]
    _require(arrays, "nothing says where convert runs")
    _require(not any(source.mesh for source in arrays), "jax.jit needs its inputs on one mesh")
    _require(not call.explicit_axes, "the formulas do not name their outputs' shardings")
    if "x64" not in call.settings:
        _require(
            all(x.dtype not in ("float64", "int64") for x in arrays), "jax.jit would narrow it"
        )
    if call.convert == "jitted":
        _require(all(x.form not in ("text", "callable") for x in types), "jax.jit takes no text")


def _check_tree(call, leaves):
    present = [leaf for leaf in leaves if leaf.destination.form != "absent"]
    _require(present, "nothing is received")
    if call.way == "job":
        _require(any(leaf.sent.form == "array" for leaf in leaves), "no process is the sender")
        _require(not all(leaf.arrives_on_host for leaf in present), "no process is the receiver")
    if call.way == "fetch":
        _require(not call.accumulate, "a fetch cannot accumulate")
        _require(all(leaf.part.rows.written is None for leaf in leaves), "nor write some rows")


def _check_destination(call, leaf):
    form, rows = leaf.destination.form, leaf.part.rows
    if call.template_free:
        _check_without_template(call, leaf)
    if form == "uncommitted" and call.way == "job":
        _require(JOB_SIZES[call.receiving_job] == 1, "each process would have an array of its own")
    if rows.written is not None or (call.accumulate and form != "host"):
        _require(form in READABLE, "the destination has no old values")
    if rows:
        no_array = form == "absent" or (form == "host" and not call.template_free)
        _require(not no_array, "there is no array for the index")
    if form == "host":
        _require(leaf.sent.dtype != "key", "NumPy has no keys")
    if form == "partition spec":
        _require(leaf.destination.mesh is None, "only one mesh is current")
    if call.accumulate and leaf.computed:
        _require(leaf.dtype != "bfloat16" or leaf.sent.shape == leaf.shape, "sums might be rounded")
    devices = devices_of(leaf.destination.mesh or call.destination_mesh, call.receiving_job)
    if leaf.destination.spec and rows.read is not None and rows.written is None:
        _require(len(rows.read) % len(devices) == 0, "the shards would be uneven")
    if leaf.destination.spec and leaf.destination.flaw == "shape":
        _require(len(devices) <= 2, "the shards would be uneven")


def _check_without_template(call, leaf):
    destination = leaf.destination
    _require(call.way != "job", "only links and fetches receive without a template")
    _require(not call.accumulate and leaf.part.rows.written is None, "there are no old values")
    _require(call.way == "link" or not leaf.part.rows, "a fetch's index is for its dsts")
    _require(leaf.destination_path == leaf.path and not destination.flaw, "there are no dsts")
    if leaf.sent.form == "array":
        _require(destination.form in (*PLACES, "uncommitted", "host"), "it is allocated")
    else:
        _require(destination.form == "host", "a host leaf arrives as it was sent")


def _pairing_faults(call, leaf):
    """The table of host leaves in docs/trees.md, and the rule that the two sides are alike."""
    if call.template_free:
        return
    sent, form = leaf.sent, leaf.destination.form
    if call.accumulate and (form == "host" or leaf.dtype in ("bool", "key")):
        yield Fault(TypeError, "accumulate", "receiver")
    if form == "absent":
        if call.way != "fetch":
            yield Fault(ValueError, "path|nothing at", "both together")
    elif form in PLACES:
        if call.way != "job":
            yield Fault(TypeError, "sharding", "receiver")
    elif form == "host":
        if sent.form == "array" and sent.shape:
            yield Fault(TypeError, "host leaf", "both together")
    elif sent.form in ("python", "text"):
        yield Fault(TypeError, "Python value", "both together")
    elif sent.form == "callable":
        yield Fault(TypeError, "callable", "both together")
    else:
        if sent.dtype != leaf.dtype:
            yield Fault(ValueError, "dtype", "both together")
        if len(sent.shape) != len(leaf.shape):
            _require(not leaf.part.rows, "the index might be blamed instead")
            yield Fault(ValueError, "shape", "both together")


def _index_faults(call, leaf):
    rows = leaf.part.rows
    if not rows:
        return
    if leaf.sent.form != "array":
        _require(rows.read is not None and call.way != "fetch", "it is open who refuses the index")
        yield Fault(ValueError, "travels whole", "sender")
        return
    length = leaf.sent.shape[rows.axis]
    if rows.read and max(rows.read) >= length:
        yield Fault(ValueError, "out of range", "sender")
    if rows.written is None:
        return
    _require(rows.axis < len(leaf.shape), "the shared destination has no such axis")
    if rows.written and max(rows.written) >= leaf.shape[rows.axis]:
        yield Fault(ValueError, "out of range", "receiver")
    if len(set(rows.written)) < len(rows.written) and not call.accumulate:
        yield Fault(ValueError, "more than once", "receiver")
    if len(rows.written) != (length if rows.read is None else len(rows.read)):
        # Inside a job, a process that holds one side cannot know that its peer passes no index.
        _require(call.way != "job" or rows.read is not None, "it is open who notices")
        yield Fault(ValueError, "", "both together")


def _tie_faults(call, leaf, owner):
    """The rules for a destination that `leaf` shares with `owner`."""
    if leaf is owner:
        return
    _require(leaf.destination.form in IN_PLACE, "only memory can be shared")
    _require(0 not in leaf.shape, "an empty array has no memory")
    _require(not leaf.computed and not owner.computed, "JAX decides which outputs are one")
    _require(not (call.convert and leaf.sent.dtype == "int4"), "convert copies each such leaf")
    _require(leaf.sent == owner.sent and leaf.sent.form == "array", "the sources are not alike")
    ours, theirs = leaf.part.rows, owner.part.rows
    _require(ours.axis == theirs.axis and bool(ours) == bool(theirs), "the shapes might differ")
    for one, other in (ours.read, theirs.read), (ours.written, theirs.written):
        _require((one is None) == (other is None), "an index might equal the whole axis")
    if ours.written is None and ours.read is not None:
        _require(len(ours.read) == len(theirs.read), "the shapes differ")
    if call.source_owner(leaf.part) != call.source_owner(owner.part):
        _require(() not in (ours.read, ours.written), "only leaves whose bytes move are compared")
        yield Fault(ValueError, "", "either")
    if ours.written != theirs.written:
        yield Fault(ValueError, "[Tt]ied", "receiver")
    elif ours.read != theirs.read:
        yield Fault(ValueError, "", "receiver" if call.way == "fetch" else "either")
