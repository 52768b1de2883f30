"""The JAX settings that a user might have turned on. Only x64 may change a result, in `convert`."""

import contextlib
import dataclasses
from collections.abc import Callable

import jax


@dataclasses.dataclass(frozen=True)
class Setting:
    name: str  # Both `jax.NAME(value)` and `jax.config.update("jax_NAME", value)` set it.
    value: Callable = lambda: True
    has_option: bool = True  # False if only the first of those does.


def _own_mesh():
    return jax.sharding.Mesh(jax.local_devices(), ("own",))


def _own_explicit_mesh():
    explicit = (jax.sharding.AxisType.Explicit,)
    return jax.sharding.Mesh(jax.local_devices(), ("own",), axis_types=explicit)


SETTINGS = {
    "own mesh": Setting("set_mesh", _own_mesh, has_option=False),
    "own explicit mesh": Setting("set_mesh", _own_explicit_mesh, has_option=False),
    "no jit": Setting("disable_jit"),
    "debug nans": Setting("debug_nans"),
    "debug infs": Setting("debug_infs"),
    "strict dtypes": Setting("numpy_dtype_promotion", lambda: "strict"),
    "strict ranks": Setting("numpy_rank_promotion", lambda: "raise"),
    "transfer guard": Setting("transfer_guard", lambda: "disallow", has_option=False),
    "explicit transfer guard": Setting(
        "transfer_guard", lambda: "disallow_explicit", has_option=False
    ),
    "x64": Setting("enable_x64"),
    "default device": Setting("default_device", lambda: jax.local_devices()[1]),
    "other prng": Setting("default_prng_impl", lambda: "rbg"),
    "matmul precision": Setting("default_matmul_precision", lambda: "bfloat16"),
    "checks": Setting("enable_checks"),
}


@contextlib.contextmanager
def applied(call, current_mesh=None):
    """Turns on the call's settings. `current_mesh` takes the place of any mesh among them."""
    with contextlib.ExitStack() as stack:
        for setting in (SETTINGS[name] for name in call.settings):
            if call.global_settings and setting.has_option:
                option = f"jax_{setting.name}"
                stack.callback(jax.config.update, option, jax.config.values[option])
                jax.config.update(option, setting.value())
            else:
                stack.enter_context(getattr(jax, setting.name)(setting.value()))
        if current_mesh is not None:
            stack.enter_context(jax.set_mesh(current_mesh))
        yield
