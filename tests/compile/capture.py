"""Writes down, lowered for CUDA, each program that the library has JAX lower in this process.

It listens at JAX's own lowering step and knows none of the library's names, so it also sees
programs that are added later.
"""

import dataclasses
import hashlib
import json
import math
import pathlib
import traceback

import jax
from jax._src.interpreters import pxla

import jax_xhost

VARIABLE = "XHOST_TEST_CAPTURE"  # The folder to write to. A worker captures if this is set.

_LIBRARY = pathlib.Path(jax_xhost.__file__).parent
_TESTS = pathlib.Path(__file__).parents[1]


@dataclasses.dataclass(frozen=True)
class Operand:
    dtype: str
    elements: int
    bits: int
    on_host: bool
    donated: bool = False


@dataclasses.dataclass(frozen=True)
class Program:
    name: str
    origin: str  # The library's line that asked for it.
    text: str  # StableHLO
    devices: int
    arguments: list[Operand]
    results: list[Operand]


def load(folder):
    """The programs that any process has written to this folder."""
    for path in sorted(pathlib.Path(folder).glob("*.json")):
        fields = json.loads(path.read_text())
        for name in "arguments", "results":
            fields[name] = [Operand(**operand) for operand in fields[name]]
        yield Program(**fields)


def install(folder):
    lower = pxla.lower_sharding_computation

    def lower_and_capture(*args, **options):
        lowered = lower(*args, **options)
        if origin := _origin():
            for_cuda = lower(*args, **options | {"lowering_platforms": ("cuda",)})
            record = json.dumps(dataclasses.asdict(_describe(for_cuda, origin)))
            name = hashlib.sha256(record.encode()).hexdigest()
            pathlib.Path(folder, f"{name}.json").write_text(record)
        return lowered

    pxla.lower_sharding_computation = lower_and_capture


def _origin():
    """The library's innermost line on the stack, or None if a test's own code is nearer."""
    for frame, line in traceback.walk_stack(None):
        path = pathlib.Path(frame.f_code.co_filename)
        if path.is_relative_to(_LIBRARY):
            return f"{path.relative_to(_LIBRARY)}:{line}"
        is_test = path.is_relative_to(_TESTS) or path.name == "<dynamic-code>"
        if is_test and frame.f_globals is not globals() and path.parent.name != "sim":
            return None
    return None


def _describe(lowered, origin):
    details = lowered.compile_args

    def operands(side):
        for aval, sharding in zip(
            details[f"global_{side}_avals"], details[f"{side}_shardings"], strict=True
        ):
            is_key = jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key)
            bits = 8 * aval.dtype.itemsize if is_key else jax.dtypes.itemsize_bits(aval.dtype)
            on_host = getattr(sharding, "memory_kind", None) == "pinned_host"
            yield Operand(str(aval.dtype), math.prod(aval.shape), bits, on_host)

    arguments = [
        dataclasses.replace(operand, donated=bool(donated))
        for operand, donated in zip(operands("in"), lowered._donated_invars, strict=True)
    ]
    text = lowered.stablehlo().operation.get_asm(enable_debug_info=False)
    devices = len(lowered._device_list)
    return Program(lowered._name, origin, text, devices, arguments, list(operands("out")))
