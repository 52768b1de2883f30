"""Builds the real arguments of a call, as one process passes them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_xhost
from differential import formulas, values
from differential.calls import DEVICE_SOURCES, PLACES, devices_of
from differential.leaves import leaves_of, source_type
from harness.arrays import holds, place, uncommitted

OWN_HOST_VALUE = "the destination's own value"


def own_callable():
    """The callable in `dsts`, which the result must keep."""


@functools.cache
def mesh_of(name, job, explicit):
    by_process = [jax.local_devices(process_index=p) for p in range(jax.process_count())]
    devices = np.array([by_process[process][index] for process, index in devices_of(name, job)])
    kind = jax.sharding.AxisType.Explicit if explicit else jax.sharding.AxisType.Auto
    grid = devices.reshape(min(2, len(devices)), -1)
    return jax.sharding.Mesh(grid, ("x", "y"), axis_types=(kind, kind))


def destination_mesh(call, name=None):
    return mesh_of(name or call.destination_mesh, call.receiving_job, call.explicit_axes)


def _sharding(mesh, spec, shape):
    if mesh.size == 1:
        return jax.sharding.make_single_device_sharding(mesh.devices.flat[0])
    return jax.NamedSharding(mesh, jax.P(*spec[: len(shape)]))


def source_sharding(call, source):
    """Of the array whose values are sent. For an uncommitted one, that is process 0's."""
    name = "first device" if source.form == "uncommitted" else source.mesh or call.source_mesh
    mesh = mesh_of(name, call.sending_job, call.explicit_axes)
    return _sharding(mesh, source.spec, source.shape)


def destination_sharding(call, leaf):
    """The sharding that a leaf of the result must have, if it is an array."""
    form, mesh = leaf.destination.form, destination_mesh(call, leaf.destination.mesh)
    if form == "uncommitted":
        return jax.sharding.make_single_device_sharding(jax.local_devices()[0])
    if form == "device":
        return jax.sharding.make_single_device_sharding(mesh.devices.flat[0])
    if form == "partition spec":
        return jax.NamedSharding(mesh, jax.P(*leaf.destination.spec[: len(leaf.shape)]))
    return _sharding(mesh, leaf.destination.spec, leaf.shape)


@functools.cache
def _filler(shape, sharding):
    placement = {} if sharding is None else {"out_shardings": sharding}
    return jax.jit(lambda value: jnp.broadcast_to(value, shape), **placement)


def _array(contents, dtype, weak, sharding):
    """With no sharding, the array is uncommitted."""
    if weak:
        value = contents.flat[0] if contents.size else contents.dtype.type()
        return _filler(contents.shape, sharding)(value.item())
    with jax.enable_x64(contents.dtype.itemsize >= 8):
        array = uncommitted(contents) if sharding is None else place(contents, sharding)
    return jax.random.wrap_key_data(array) if dtype == "key" else array


@functools.cache
def _slow_copier(sharding):
    """A program that gives the same array, after a few milliseconds."""

    def copy(array):
        busy = jax.lax.fori_loop(0, 50, lambda _, x: jnp.sin(x), jnp.ones(4096, jnp.float32))
        return jnp.where(busy[0] > 0, array, 0.0)

    return jax.jit(copy, out_shardings=sharding)


def _shareable(array):
    """A copy whose memory device_put would share, as it is aligned to 64 bytes."""
    raw = np.empty(array.nbytes + 64, np.uint8)
    start = -raw.ctypes.data % 64
    copy = raw[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _spec(shape, dtype, weak, sharding):
    dtype = _key_dtype() if dtype == "key" else jnp.dtype(dtype)
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding, weak_type=weak)


@functools.cache
def _key_dtype():
    return jax.eval_shape(jax.random.key, 0).dtype


def sending_processes(call):
    """The processes that hold a shard of what is sent."""
    return {
        device.process_index
        for leaf in leaves_of(call).values()
        if leaf.sent.form == "array"
        for device in source_sharding(call, call.source_owner(leaf.part).source).device_set
    }


def receiving_processes(call):
    """The processes that hold a shard of a destination."""
    return {
        device.process_index
        for leaf in leaves_of(call).values()
        if not leaf.arrives_on_host and leaf.destination.form != "absent"
        for device in destination_sharding(call, leaf).device_set
    }


def own_source_value(call, part):
    """Host leaves and uncommitted arrays come from one process, so the others pass decoys."""
    speaker = min(sending_processes(call)) if call.way == "job" else 0
    decoy = part.source.form != "array" and jax.process_index() != speaker and not call.convert
    return values.source_value(call, part, decoy)


def _source(call, part):
    source, kind = part.source, source_type(part.source)
    value = own_source_value(call, part)
    if source.form not in DEVICE_SOURCES:
        return _shareable(value) if source.form == "numpy" else value
    sharding = source_sharding(call, source) if source.form == "array" else None
    if call.remote_specs and sharding and not sharding.addressable_devices:
        return _spec(kind.shape, kind.dtype, kind.weak, sharding)
    return _array(value, kind.dtype, kind.weak, sharding)


def _keep_one_computing(leaves):
    for path, leaf in leaves.items():
        if holds(leaf) and leaf.dtype == np.float32 and leaf.committed:
            leaves[path] = _slow_copier(leaf.sharding)(leaf)
            break


def sources(call):
    """The leaves of `arrays`, by path."""
    made = {part.path: _source(call, part) for part in call.parts if part.source_of is None}
    if call.still_computing:
        _keep_one_computing(made)
    return {part.path: made[call.source_owner(part).path] for part in call.parts}


def _destination(call, leaf):
    form = leaf.destination.form
    if call.template_free and form not in PLACES:
        return "host" if form == "host" else None  # What the function for `sharding=` returns.
    if form == "host":
        return own_callable if leaf.sent.form == "callable" else OWN_HOST_VALUE
    sharding = destination_sharding(call, leaf)
    if form == "sharding":
        return sharding
    if form == "device":
        return next(iter(sharding.device_set))
    if form == "partition spec":
        return sharding.spec
    if form == "spec":
        return _spec(leaf.shape, leaf.dtype, leaf.sent.weak, sharding)
    if form == "reserved":
        return jax_xhost.reserve(_spec(leaf.shape, leaf.dtype, leaf.weak_destination, sharding))
    sharding = None if form == "uncommitted" else sharding
    array = _array(values.old_value(call, leaf), leaf.dtype, leaf.weak_destination, sharding)
    return jax_xhost.recycle(array) if form == "recycled" else array


def destinations(call):
    """The leaves of `dsts`, by path."""
    leaves = [leaf for leaf in leaves_of(call).values() if leaf.destination.form != "absent"]
    made = {x.path: _destination(call, x) for x in leaves if x.destination_path == x.path}
    if call.busy_destinations:
        _keep_one_computing(made)
    return {leaf.path: made[leaf.destination_path] for leaf in leaves}


def destination_tree(call, dsts):
    leaves, first = leaves_of(call).values(), next(iter(dsts.values()))
    all_places = all(leaf.destination.form in PLACES for leaf in leaves)
    if (
        call.compact
        and all_places
        and all(type(x) is type(first) and x == first for x in dsts.values())
    ):
        return first
    return formulas.nest(dsts, call.reordered)


def _index(call, positions):
    if positions is None:
        return None
    if call.index_type == "numpy":
        return np.array(positions, np.int32)
    if call.index_type == "shortest" and len(positions) == 1:
        return positions[0]
    if call.index_type == "shortest" and positions:
        run = range(positions[0], positions[-1] + 1)
        if positions == tuple(run):
            return slice(run.start, run.stop)
    return list(positions)


def index_and_axis(call, side):
    """The index of the side "read" or "written", and the axis, for the whole tree or by part."""
    leaves = leaves_of(call).values()
    if call.way == "fetch" or side == "written":
        leaves = [leaf for leaf in leaves if leaf.destination.form != "absent"]
    rows = {leaf.part.path: leaf.part.rows for leaf in leaves}
    if not any(rows.values()):
        return None, 0
    # An index for the whole tree passes over host scalars.
    covered = {
        x.part.rows
        for x in leaves
        if x.sent.shape or x.sent.form == "array" or not x.arrives_on_host
    }
    if call.compact and len(covered) == 1:
        [common] = covered
        return _index(call, getattr(common, side)), common.axis
    index = {path: _index(call, getattr(each, side)) for path, each in rows.items()}
    return index, {path: each.axis for path, each in rows.items()}


def conversion_options(call):
    """The sender's `convert`, if the call has one."""
    if not call.convert:
        return {}
    by_path = tuple((part.path, part.formula) for part in call.parts)
    return {"convert": formulas.convert_function(by_path, call.convert == "jitted")}


def spoil(call, sources, indices):
    """Does what a user may do once the call has returned: changes or deletes what it was given."""
    for leaf in {id(leaf): leaf for leaf in sources.values()}.values():
        if isinstance(leaf, np.ndarray):
            leaf.reshape(-1).view(np.uint8)[:] ^= 1
        elif call.delete_sources and holds(leaf):
            leaf.delete()
    for index in indices:
        for each in index.values() if isinstance(index, dict) else [index]:
            if isinstance(each, list | np.ndarray):
                each[:] = [0] * len(each)
