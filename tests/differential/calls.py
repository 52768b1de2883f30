"""A call of the library as plain data, which is equal in every process that draws it."""

import dataclasses

JOB_SIZES = (2, 1)  # The processes of the two jobs. Each process has two devices.

# The (process, device) pairs of each mesh. A job of one process takes every process to be itself.
MESHES = {
    "first device": ((0, 0),),
    "last device": ((1, 1),),
    "first process": ((0, 0), (0, 1)),
    "last process, reversed": ((1, 1), (1, 0)),
    "one of each process": ((0, 0), (1, 0)),
    "all": ((0, 0), (0, 1), (1, 0), (1, 1)),
}

DEVICE_SOURCES = ("array", "uncommitted")
PLACES = ("sharding", "device", "partition spec")  # Destinations that have no shape of their own.
READABLE = ("array", "uncommitted")  # Destinations whose old values count.
IN_PLACE = (*READABLE, "recycled", "reserved")


class Unspecified(Exception):
    """The documentation does not say what this call gives, so it is not drawn."""


@dataclasses.dataclass(frozen=True)
class Source:
    """A leaf of `arrays`."""

    form: str = "array"  # One of DEVICE_SOURCES, "numpy", "numpy scalar", "python" or "text".
    shape: tuple = (4,)
    dtype: str = "float32"  # "key" means typed PRNG keys.
    weak: bool = False
    spec: tuple = ()
    mesh: str | None = None  # By default, the call's source mesh.
    text: str = "double"  # For the form "text", a key of formulas.TEXTS.


@dataclasses.dataclass(frozen=True)
class Destination:
    """A leaf of `dsts`. It takes its shape and dtype from what is sent, unless it has a flaw."""

    form: str = "array"  # One of IN_PLACE or PLACES, "spec", "host" or "absent".
    weak: bool = False
    spec: tuple = ()
    mesh: str | None = None  # By default, the call's destination mesh.
    flaw: str | None = None  # "dtype" or "shape".


@dataclasses.dataclass(frozen=True)
class Rows:
    """The indices of a part. None means the whole axis."""

    read: tuple | None = None
    written: tuple | None = None
    axis: int = 0

    def __bool__(self):
        return self.read is not None or self.written is not None


@dataclasses.dataclass(frozen=True)
class Formula:
    """What `convert` makes of a part's source, and perhaps of another part's."""

    operation: str = "pass"  # "drop", or a key of formulas.OPERATIONS.
    row: str | None = None  # A key of formulas.ROWS, or None for the whole source.
    other: str | None = None  # The part that is the second operand. By default, the layer's number.
    other_row: str | None = None


@dataclasses.dataclass(frozen=True)
class Part:
    """One source, and where it goes. A formula that works layer by layer makes several leaves."""

    path: str
    source: Source = Source()
    destination: Destination = Destination()
    rows: Rows = Rows()
    formula: Formula = Formula()
    source_of: str | None = None  # The part whose source object this one uses instead of its own.
    destination_of: str | None = None  # The same for the destination.


@dataclasses.dataclass(frozen=True)
class Call:
    way: str  # "job", "link" or "fetch".
    sending_job: int
    parts: tuple
    source_mesh: str = "first device"
    destination_mesh: str = "last device"
    explicit_axes: bool = False
    values: int = 0  # The seed of all values.
    accumulate: bool = False
    convert: str | None = None  # "function" or "jitted".
    budget: float | None = None
    staged: tuple = (False, False)  # By process inside a job; otherwise the sender and receiver.
    settings: tuple = ()  # Keys of settings.SETTINGS.
    global_settings: bool = False  # They are set for all threads, not in `with` blocks.
    index_type: str = "list"  # "list", "numpy", or "shortest" for a slice or an integer.
    compact: bool = False  # One index or sharding is passed for the whole tree, where that fits.
    reordered: bool = False  # The containers of `dsts` list their leaves in another order.
    remote_specs: bool = False  # A process passes a spec for a source of which it holds no shard.
    still_computing: bool = False  # The first source array is not ready when the call is made.
    delete_sources: bool = False  # The source arrays are deleted as soon as the call returns.
    snapshot_memory: str = "device"
    tagged: bool = False
    template_free: bool = False  # The receiver passes no `dsts`, but says where each leaf goes.
    awaited: bool = False  # The outcome is taken from a future.
    busy_destinations: bool = False  # The first destination array is still being computed.
    # If set, the publisher has a history, and the destinations are the result of fetching an
    # earlier version, in which about this share of the elements was different.
    changed_share: float | None = None
    is_earlier: bool = False  # It is the call for that earlier version.

    @property
    def receiving_job(self):
        return self.sending_job if self.way == "job" else 1 - self.sending_job

    def part(self, path):
        for part in self.parts:
            if part.path == path:
                return part
        raise Unspecified(f"there is no part {path!r}")

    def source_owner(self, part):
        """The part that describes this part's source: itself, unless it is tied to another."""
        return part if part.source_of is None else self.part(part.source_of)


def devices_of(mesh, job):
    """The (process, device) pairs of a mesh in one of the jobs."""
    pairs = [(process % JOB_SIZES[job], device) for process, device in MESHES[mesh]]
    return tuple(dict.fromkeys(pairs))


def brief(value):
    """Like repr(), without the fields that have their default values."""
    if dataclasses.is_dataclass(value):
        fields = [
            f"{field.name}={brief(getattr(value, field.name))}"
            for field in dataclasses.fields(value)
            if getattr(value, field.name) != field.default
        ]
        return f"{type(value).__name__}({', '.join(fields)})"
    if isinstance(value, tuple) and value and isinstance(value[0], Part):
        return "(" + "".join(f"\n    {brief(part)}," for part in value) + "\n)"
    return repr(value)
