"""Draws sequences of calls, in which each call differs from an earlier one by a single change."""

import math
import random
from dataclasses import replace

from differential import formulas
from differential.calls import (
    DEVICE_SOURCES,
    MESHES,
    PLACES,
    Call,
    Destination,
    Formula,
    Part,
    Rows,
    Source,
    Unspecified,
)
from differential.contract import fault_of
from differential.leaves import POOL_ROWS, PYTHON_TYPES
from differential.settings import SETTINGS

CALLS_PER_SEQUENCE = 40
_OPENING_CHANGES = 20  # They lead from the simplest call to the first one of a sequence.

# Few shapes, and repeated entries for what is common, so that compiled programs are used again.
# The largest shape is borrowed, where small sources are copied, and is staged in several chunks.
_SHAPES = (*[(4, 8)] * 6, *[(4,)] * 3, *[()] * 3, (0, 4), *[(4, 8192)] * 3)
_DTYPES = (
    *["float32"] * 8,
    *["int32", "bfloat16"] * 2,
    *("key", "int4", "bool", "uint8", "float8_e4m3fn", "complex64", "float64", "int64"),
)
_SPECS = (*[()] * 3, ("x",), (None, "x"), (("x", "y"),), ("y", "x"))
_PATHS = ("a", "b", "layers/1", "layers/10", "")
_SOURCE_FORMS = ("array", "array", "uncommitted", "numpy", "numpy scalar", "python", "text")
_DESTINATION_FORMS = ("array", "uncommitted", "recycled", "reserved", "spec", "host", *PLACES)

# Each way, with the job that sends. Consecutive seeds take them in turn.
_WAYS = (("job", 0), ("link", 0), ("fetch", 1), ("job", 1), ("link", 1), ("job", 0), ("fetch", 0))

CHANGES = {}  # Each function that makes a near miss, and how often it is tried.


def sequence(seed):
    """The calls of one seed, each with the name of the change that made it."""
    rng = random.Random(seed)
    way, sending_job = _WAYS[seed % len(_WAYS)]
    call = Call(way, sending_job, (Part("a", Source(shape=(4, 8))),))
    call = replace(call, convert=rng.choice([None, "function"]), budget=rng.choice([None, 1]))
    for _ in range(_OPENING_CHANGES):
        _, call = _near_miss(rng, call, may_be_wrong=False)
    sound = [call]
    yield "the first call", call
    for _ in range(CALLS_PER_SEQUENCE - 1):
        earlier = sound[-1] if rng.random() < 0.8 else rng.choice(sound)
        name, call = _near_miss(rng, earlier, may_be_wrong=True)
        if rng.random() < 0.7:  # Mostly, so that the values of an earlier call would be noticed.
            call = replace(call, values=rng.randrange(1000))
        if fault_of(call) is None:
            sound.append(call)
        yield name, call


def _near_miss(rng, call, may_be_wrong):
    while True:
        [function] = rng.choices(list(CHANGES), list(CHANGES.values()))
        try:
            changed = function(rng, call, rng.choice(call.parts))
            if isinstance(changed, Part):
                parts = [changed if part.path == changed.path else part for part in call.parts]
                changed = replace(call, parts=tuple(parts))
            if changed == call:
                continue
            if fault_of(changed) is None or may_be_wrong:
                return function.__name__, changed
        except Unspecified:
            pass


def change(weight):
    """Registers a function of a generator, a call and one of its parts, which returns either anew.

    It need not take care: a call whose outcome contract.py cannot predict is drawn again.
    """

    def register(function):
        CHANGES[function] = weight
        return function

    return register


def _with_source(part, **fields):
    return replace(part, source=replace(part.source, **fields))


def _with_destination(part, **fields):
    return replace(part, destination=replace(part.destination, **fields))


def _with_part(call, part):
    if len(call.parts) == 4:
        raise Unspecified("larger trees only take longer to compile")
    return replace(call, parts=(*call.parts, part))


# The tree.


@change(4)
def add_array(rng, call, part):
    source = Source("array", rng.choice(_SHAPES), rng.choice(_DTYPES), spec=rng.choice(_SPECS))
    return _with_part(call, Part(rng.choice(_PATHS), source, Destination(spec=rng.choice(_SPECS))))


@change(4)
def add_host_leaf(rng, call, part):
    form = rng.choice(["numpy", "numpy scalar", "python", "text", "text"])
    source = Source(form, rng.choice(_SHAPES), rng.choice(_DTYPES))
    source = replace(source, text=rng.choice(list(formulas.TEXTS)))
    return _with_part(call, Part(rng.choice(_PATHS), source, Destination("host")))


@change(8)
def add_tied_leaf(rng, call, part):
    twin = replace(part, path=rng.choice(_PATHS), source_of=part.path, destination_of=part.path)
    return _with_part(call, twin)


@change(2)
def remove_leaf(rng, call, part):
    return replace(call, parts=tuple(p for p in call.parts if p is not part) or call.parts)


@change(1)
def rename_leaf(rng, call, part):
    renamed = replace(part, path=rng.choice(_PATHS))
    return replace(call, parts=tuple(renamed if p is part else p for p in call.parts))


@change(4)
def tie(rng, call, part):
    others = [other.path for other in call.parts if other is not part]
    return replace(
        part, **{rng.choice(["source_of", "destination_of"]): rng.choice([None, *others])}
    )


# One source or destination.


@change(5)
def source_form(rng, call, part):
    return _with_source(part, form=rng.choice(_SOURCE_FORMS))


@change(1)
def shape(rng, call, part):
    return _with_source(part, shape=rng.choice(_SHAPES))


@change(3)
def dtype(rng, call, part):
    is_python = part.source.form == "python"
    return _with_source(part, dtype=rng.choice(list(PYTHON_TYPES) if is_python else _DTYPES))


@change(2)
def weak_type(rng, call, part):
    if rng.random() < 0.6:
        return _with_source(part, weak=not part.source.weak)
    return _with_destination(part, weak=not part.destination.weak)


@change(10)
def text(rng, call, part):
    if part.source.form != "text":
        return call
    return _with_source(part, text=rng.choice(list(formulas.TEXTS)))


@change(5)
def destination_form(rng, call, part):
    return _with_destination(part, form=rng.choice([*_DESTINATION_FORMS, "array", "absent"]))


@change(1)
def flaw(rng, call, part):
    return _with_destination(part, flaw=rng.choice(["dtype", "shape"]))


@change(2)
def sharding(rng, call, part):
    with_fields = rng.choice([_with_source, _with_destination])
    if rng.random() < 0.7:
        return with_fields(part, spec=rng.choice(_SPECS))
    return with_fields(part, mesh=rng.choice([None, None, *MESHES]))


@change(3)
def mesh(rng, call, part):
    return replace(call, **{rng.choice(["source_mesh", "destination_mesh"]): rng.choice([*MESHES])})


# Indices.


def _positions(rng, count, length):
    """Now and then one is repeated, or out of range."""
    if rng.random() < 0.15 or count > length:
        return tuple(rng.choices(range(length + 1), k=count))
    return tuple(rng.sample(range(length), count))


@change(5)
def indices(rng, call, part):
    """Gives new indices to a part and to those that share its destination, or to every part."""
    count = rng.choice([0, 1, 2, 2, 2, 4, 4])
    read, written = _positions(rng, count, 4), _positions(rng, count, POOL_ROWS)
    choices = [(None, None), (read, None), (None, written), (read, written), (read, written)]
    rows = Rows(*rng.choice(choices), axis=rng.choice([0, 0, 1]))
    rows, everywhere = rows or Rows(), rng.random() < 0.3
    parts = [
        replace(other, rows=rows)
        if other is part or other.destination_of == part.path or (everywhere and other.source.shape)
        else other
        for other in call.parts
    ]
    return replace(call, parts=tuple(parts))


@change(30)
def one_index(rng, call, part):
    side = rng.choice(["read", "written"])
    if (old := getattr(part.rows, side)) is None:
        return call
    count = len(old) + (rng.random() < 0.1)
    new = _positions(rng, count, 4 if side == "read" else POOL_ROWS)
    return replace(part, rows=replace(part.rows, **{side: new}))


@change(1)
def index_type(rng, call, part):
    return replace(call, index_type=rng.choice(["list", "numpy", "shortest"]))


@change(3)
def accumulate(rng, call, part):
    return replace(call, accumulate=not call.accumulate)


# Conversions.


@change(1)
def convert(rng, call, part):
    return replace(call, convert=rng.choice([None, "function", "jitted"]))


@change(24)
def formula(rng, call, part):
    if not call.convert:  # An old formula might not fit any more, and keep convert from returning.
        return replace(part, formula=Formula())
    texts = [other for other in call.parts if other.source.form == "text"]
    other = rng.choice([part, *call.parts, *texts])
    row = rng.choice([None, None, None, "own", "own", *formulas.ROWS])
    if call.source_owner(other).source.form == "text":
        drawn = Formula("obey", row, other.path)
    elif rng.random() < 0.4:
        drawn = Formula(rng.choice([*formulas.OPERATIONS, "drop"]), row)
    else:
        other_row = rng.choice([None, *formulas.ROWS]) if row else None
        drawn = Formula(rng.choice(formulas.ARITHMETIC), row, other.path, other_row)
    return replace(part, formula=drawn)


@change(2)
def budget(rng, call, part):
    return replace(call, budget=rng.choice([None, 1, 1, 256, math.inf]))


# The circumstances of the call.


@change(3)
def staging(rng, call, part):
    staged = (False, False) if any(call.staged) else (rng.random() < 0.6, rng.random() < 0.6)
    return replace(call, staged=staged)


@change(6)
def setting(rng, call, part):
    name = rng.choice(call.settings if len(call.settings) > 2 else list(SETTINGS))
    return replace(call, settings=tuple(sorted({*call.settings} ^ {name})))


@change(4)
def switch(rng, call, part):
    names = ["global_settings", "compact", "reordered", "remote_specs", "tagged", "delete_sources"]
    name = rng.choice([*names, "explicit_axes", "still_computing", "busy_destinations", "awaited"])
    return replace(call, **{name: not getattr(call, name)})


@change(5)
def template_free(rng, call, part):
    """Destinations that are arrays become places, and the other way round."""
    if call.template_free:
        forms = ["array" if each.destination.form in PLACES else None for each in call.parts]
    else:
        arrays = [call.source_owner(each).source.form in DEVICE_SOURCES for each in call.parts]
        choices = [*PLACES, "sharding", "uncommitted", "host"]
        forms = [rng.choice(choices) if is_array else "host" for is_array in arrays]
    parts = [
        _with_destination(each, form=form or each.destination.form)
        for each, form in zip(call.parts, forms, strict=True)
    ]
    return replace(call, parts=tuple(parts), template_free=not call.template_free)


@change(1)
def snapshot_memory(rng, call, part):
    if call.way != "fetch":
        return call
    return replace(call, snapshot_memory=rng.choice(["device", "host"]))


@change(12)
def changed_share(rng, call, part):
    if call.way != "fetch":
        return call
    return replace(call, changed_share=rng.choice([*[None] * 5, 0, 0.04, 0.04, 0.04, 1]))
