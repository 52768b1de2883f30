"""Everything that we use of JAX's internals, for jax 0.10.2 to 0.12. No other module may."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax._src import config, core, distributed, mesh, pjit, xla_bridge
from jax._src.array import ArrayImpl
from jax._src.interpreters import partial_eval
from jax._src.lax import lax
from jax.sharding import Sharding
from jaxlib import _jax

ARRAY_TYPE: type = ArrayImpl
Tracer = core.Tracer

_trace, _axes = core.trace_state_strong_ref, core.axis_env_state


def not_tracing() -> bool:
    """True unless a transformation such as jit, grad or vmap is tracing."""
    # The usual answer, without the four calls that JAX takes to give it.
    usual = _trace.value is core.eval_trace and _axes.value is core.top_axis_env
    return usual or core.trace_state_clean()


# What decides how a plain array lies in memory. Hashable, and cheap to get.
array_signature = operator.attrgetter("aval", "_sharding", "_pjrt_layout", "_committed")

# The same of a ShapeDtypeStruct. Its `format` would build two objects to give the layout.
spec_signature = operator.attrgetter("shape", "dtype", "sharding", "_dll", "weak_type")

# Unbound, so that `map` runs over thousands of leaves without entering the interpreter.
is_deleted: Callable[[Any], bool] = ArrayImpl.is_deleted
address: Callable[[Any], int] = ArrayImpl.unsafe_buffer_pointer
is_ready: Callable[[Any], bool] = operator.attrgetter("is_ready")(ArrayImpl)
block_until_ready: Callable[[Any], Any] = ArrayImpl.block_until_ready
second_handle: Callable[[Any], Any] = operator.attrgetter("_fully_replicated_shard")(ArrayImpl)
borrow_handle: Callable[[Any], object] = _jax.buffer_to_dlpack_managed_tensor

# Of a plain array: its local shards, in the order of `local_devices`.
shards: Callable[[Any], list[Any]] = operator.attrgetter("_arrays")


def local_devices(sharding: Sharding) -> Sequence[Any]:
    return sharding._addressable_device_assignment  # type: ignore[no-any-return,unused-ignore]


def devices_in_order(sharding: Sharding) -> tuple[Any, ...]:
    return tuple(sharding._device_assignment)


def follows_current_mesh(spec: Any) -> bool:
    """Whether a ShapeDtypeStruct was given a PartitionSpec, which `set_mesh` completes."""
    return isinstance(spec._sharding, jax.sharding.PartitionSpec)


def all_shards(arrays: Iterable[Any]) -> list[Any]:
    return list(itertools.chain.from_iterable(map(shards, arrays)))


def addresses(shards: Iterable[Any]) -> list[int]:
    return list(map(address, shards))


def relabelled(array: Any, weak_type: bool, committed: bool) -> Any:
    """A plain array on the same memory, with this weak type and commitment. Nothing is launched."""
    if (array.aval.weak_type, array.committed) == (weak_type, committed):
        return array
    aval = array.aval.update(weak_type=weak_type)
    return ArrayImpl(aval, array.sharding, shards(array), committed=committed, _skip_checks=True)


def new_handle(shard: Any) -> Any:
    """Another array on a shard's memory: committed, with a strong type, and with nothing cached.

    Its type never names host memory, which JAX does for some arrays there and not for others. This
    is `jax.make_array_from_single_device_arrays` without its 50 µs of checks.
    """
    aval = core.ShapedArray(shard.shape, shard.dtype)
    return ArrayImpl(aval, shard.sharding, [shard], committed=True, _skip_checks=True)


def another_without_shards(array: Any) -> Any:
    """A new object for an array of which this process holds nothing, without the public checks."""
    return ArrayImpl(array.aval, array.sharding, [], committed=True, _skip_checks=True)


def key_data(keys: Any) -> Any:
    """The plain array inside an array of typed PRNG keys: the same object, not a copy."""
    return keys._base_array


def wrap_keys(data: Any, dtype: Any) -> Any:
    return jax.random.wrap_key_data(data, dtype=dtype)


def key_name(dtype: Any) -> str:
    """What `jax.random.key_dtype` takes to give this dtype."""
    return str(dtype._impl.name)


def key_shape(dtype: Any) -> tuple[int, ...]:
    """The trailing dimensions, of uint32, that make up one key."""
    return tuple(dtype._impl.key_shape)


def pruned(
    traced: Any, hoisted: Sequence[Any], outputs: Sequence[int]
) -> tuple[Callable[..., list[Any]], list[int]]:
    """A function that makes only these outputs of `jit(f).trace(...)`, and the inputs it takes.

    The results of the `hoisted` equations count as further inputs.
    """
    constants, chosen, gone = traced.jaxpr.consts, set(outputs), set(map(id, hoisted))
    jaxpr = partial_eval.convert_constvars_jaxpr(traced.jaxpr.jaxpr)
    jaxpr = jaxpr.replace(
        invars=[*jaxpr.invars, *(equation.outvars[0] for equation in hoisted)],
        eqns=[equation for equation in jaxpr.eqns if id(equation) not in gone],
        debug_info=jaxpr.debug_info.with_unknown_names(),
    )
    jaxpr, used = partial_eval.dce_jaxpr(jaxpr, [i in chosen for i in range(len(jaxpr.outvars))])
    kept = list(itertools.compress(constants, used))

    def evaluate(*inputs: Any) -> list[Any]:
        made = dict(zip(sorted(chosen), core.eval_jaxpr(jaxpr, [], *kept, *inputs), strict=True))
        return [made[i] for i in outputs]

    return evaluate, [i for i, is_used in enumerate(used[len(constants) :]) if is_used]


@functools.cache
def guard_dispatch() -> None:
    """Keeps `jit` off its fast path in a process that has none of the program's devices, if an
    argument is uncommitted, as the first cotangent of `jax.grad` is.

    That path takes the first local device for granted: on the second such call, jax 0.10 crashes
    and jax 0.12 raises.
    """
    get = pjit._get_fastpath_data

    def guarded(executable: Any, tree: Any, args: Any, outputs: Any, *rest: Any) -> Any:
        remote = any(type(x) is ArrayImpl and not shards(x) for x in (*args, *outputs))
        if remote and not all(getattr(x, "_committed", False) for x in args):
            return None
        return get(executable, tree, args, outputs, *rest)

    pjit._get_fastpath_data = guarded  # type: ignore[assignment,unused-ignore]


@functools.cache
def seed_gradients_on_their_mesh() -> None:
    """Has `jax.grad` make its first cotangent on the loss's mesh, if that has explicit axes.

    JAX expects that mesh to be the current one. It cannot be when each stage has a mesh of its own.
    """
    make_seed: Callable[[Any], Any] = lax._one_vjp

    def on_own_mesh(loss: Any) -> Any:
        own = getattr(loss.sharding, "mesh", None) if type(loss) is ArrayImpl else None
        if not isinstance(own, jax.sharding.Mesh) or not own.explicit_axes:
            return make_seed(loss)
        with jax.set_mesh(own):
            return make_seed(loss)

    lax._one_vjp = on_own_mesh  # type: ignore[assignment,unused-ignore]


def borrow_on_host(shards: Iterable[Any]) -> list[object]:
    """Waits for the shards, and keeps their bytes intact through deletion and donation.

    This is `shard.__dlpack__()` without its 3 µs of Python. The capsule must come from the
    replicated shard, a second handle: `delete()` destroys the buffer behind the first.
    """
    return list(map(borrow_handle, map(second_handle, shards)))


def view_on_host(shard: Any) -> Any:
    """A NumPy array on the memory of a row-major CPU shard whose elements are whole bytes.

    It waits for the shard. This is `np.asarray(shard)` without its 20 µs of Python.
    """
    shard.block_until_ready()  # Or the error of a computation that has failed would be a crash.
    return shard._single_device_array_to_np_array_did_copy()[0]


def platform_of(device: Any) -> str:
    if device.platform == "gpu":
        return "cuda" if "cuda" in device.client.platform_version.lower() else "rocm"
    if device.platform == "cpu" and device.client is not xla_bridge.backends().get("cpu"):
        return "a plugin's cpu"  # Only of jaxlib's own do we know how it keeps its memory.
    return str(device.platform)


def cuda_ordinal(device: Any) -> int:
    return int(device.local_hardware_id)


@functools.partial(jax.jit, keep_unused=True)
def _after(shard: jax.Array) -> jax.Array:
    return jnp.zeros((1,), jnp.uint8)


def borrow_on_stream(shard: Any, stream: int) -> object:
    """Makes a CUDA stream wait for the shard's writer. The result keeps its memory alive."""
    if jax.dtypes.itemsize_bits(shard.dtype) >= 8:
        return shard.__dlpack__(stream=stream)
    # DLPack refuses narrow types. Only arrays that no user holds come here, so a reference will do.
    with plain_context():
        _after(shard).__dlpack__(stream=stream)
    return shard


def register_ffi(name: str, capsule: object) -> None:
    jax.ffi.register_ffi_target(name, capsule, platform="CUDA")


def current_mesh() -> jax.sharding.Mesh:
    """The one that `jax.set_mesh` has set. It is empty if there is none."""
    return mesh.get_concrete_mesh()


def _runs_plainly(wide: bool) -> bool:
    """Whether the user's settings leave alone a program that does no arithmetic."""
    return not (
        config.disable_jit.value
        or config.debug_nans.value
        or config.debug_infs.value
        or config.no_tracing.value
        or config.transfer_guard_host_to_device.value not in (None, "allow")
        or not mesh.get_abstract_mesh().empty
        or (wide and not config.enable_x64.value)
    )


def plain_context(wide: bool = False) -> contextlib.AbstractContextManager[None]:
    """Turns off the user's settings that would change what our own programs do.

    With `wide`, 64-bit arrays stay so, whatever the user's setting is now.
    """
    plain = (
        _runs_plainly(wide)
        and config.transfer_guard_device_to_host.value in (None, "allow")
        and config.transfer_guard_device_to_device.value in (None, "allow")
        and config.numpy_dtype_promotion.value == "standard"
        and config.numpy_rank_promotion.value == "allow"
    )
    return contextlib.nullcontext() if plain else _override(wide)


def call_plainly(program: Callable[..., Any], wide: bool, *args: Any) -> Any:
    """Calls a program that does no arithmetic, at less cost than that of a `plain_context`."""
    if _runs_plainly(wide):
        return program(*args)
    with _override(wide):
        return program(*args)


@contextlib.contextmanager
def _override(wide: bool) -> Iterator[None]:
    with (
        running_under(None),
        jax.enable_x64(wide or bool(config.enable_x64.value)),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


@contextlib.contextmanager
def running_under(chosen: jax.sharding.Mesh | None) -> Iterator[None]:
    """Sets this mesh, and turns off the settings that only say how or whether programs may run."""
    with (
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.no_tracing(False),
        jax.transfer_guard("allow"),
        jax.set_mesh(chosen),
    ):
        yield


def trace_context() -> Hashable:
    """The settings of this thread that `jax.jit` compiles again for."""
    return config.trace_context()  # type: ignore[no-any-return,unused-ignore]


def host_of(device: Any) -> int:
    """Equal for devices on one host, as far as JAX can tell."""
    return int(getattr(device, "partition_index", 0) or 0)


def store_client() -> Any:
    """The client of `jax.distributed`'s key-value store, or None."""
    return distributed.global_state.client


def coordinator_address() -> str | None:
    return distributed.global_state.coordinator_address


def bind_gloo(host: str) -> None:
    """Makes JAX's CPU collectives listen on this host. Call it before the backend starts."""
    make = functools.partial(_jax.make_gloo_tcp_collectives, hostname=host)
    _jax.make_gloo_tcp_collectives = make  # type: ignore[assignment,unused-ignore]


def use_cpu_queue(number: int) -> None:
    """Makes this thread's CPU programs run in order with those of all threads that chose `number`.

    With 0, the default, each thread has a queue of its own.
    """
    _jax.set_execution_stream_id(number)


_new_queues = itertools.count(1 << 40)


def call_out_of_turn(launch: Callable[[Any], Any], argument: Any) -> Any:
    """Lets the CPU programs that `launch` starts pass those that this thread has queued.

    XLA still has each wait for its inputs, and for the readers of any input that it donates.
    """
    if _jax.get_execution_stream_id():  # The user has chosen a queue, and so an order.
        return launch(argument)
    try:
        _jax.set_execution_stream_id(next(_new_queues))
        return launch(argument)
    finally:
        _jax.set_execution_stream_id(0)
