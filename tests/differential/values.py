"""The values of a call's sources and destinations, and those that NumPy and jax.jit make of them.

Typed PRNG keys are given as their data, which has one more axis.
"""

import functools
import zlib

import jax
import jax.numpy as jnp
import numpy as np

from differential import formulas
from differential.leaves import PYTHON_TYPES, operands, source_type
from harness.arrays import pattern, scattered, small_numbers


def _numbers(call, name, shape, dtype, weak):
    """Any bits, NaNs among them, unless the call computes with them."""
    seed = zlib.crc32(f"{call.values} {name}".encode())
    if dtype == "key":
        return pattern((*shape, 2), np.uint32, seed)
    if weak:  # JAX makes weakly typed arrays only from Python scalars.
        return np.full(shape, seed % 8, dtype)
    if dtype == "float8_e4m3fn" and call.accumulate:  # It holds whole numbers only up to 16.
        return np.asarray(small_numbers(shape, np.int32, seed) // 2).astype(jnp.dtype(dtype))
    if call.accumulate or call.convert:
        return small_numbers(shape, jnp.dtype(dtype), seed)
    return pattern(shape, jnp.dtype(dtype), seed)


def source_value(call, part, decoy=False):
    """The host leaf itself, or the contents of the array. A decoy has other values."""
    kind = source_type(part.source)
    if kind.form in ("text", "callable"):
        return formulas.TEXTS[part.source.text]
    numbers = _numbers(call, f"source {part.path} {decoy}", kind.shape, kind.dtype, kind.weak)
    if call.is_earlier and not kind.weak:
        others = _numbers(call, f"earlier {part.path} {decoy}", kind.shape, kind.dtype, False)
        differs = np.random.default_rng(call.values).random(numbers.shape) < call.changed_share
        numbers = np.where(differs, others, numbers)
    if kind.form == "python":
        return PYTHON_TYPES[kind.dtype](numbers)
    return numbers[()] if kind.form == "numpy scalar" else numbers


def old_value(call, leaf):
    """The contents of a destination before the call."""
    name = f"destination {leaf.destination_path}"
    return _numbers(call, name, leaf.shape, leaf.dtype, leaf.weak_destination)


def _operand(call, part):
    if part is None or part.source.form == "text":
        return None
    value, kind = source_value(call, part), source_type(part.source)
    if not kind.weak:
        return value
    with jax.enable_x64(False):
        return jnp.full(kind.shape, value.flat[0].item() if value.size else value.sum().item())


@functools.lru_cache(maxsize=8)
def _computed(call, part):
    own, other, text = operands(call, part)
    arguments = _operand(call, own), _operand(call, other)
    promotion = "strict" if "strict dtypes" in call.settings else "standard"
    with jax.enable_x64("x64" in call.settings), jax.numpy_dtype_promotion(promotion):
        return [np.asarray(x) for x in formulas.jitted_formula(part.formula, text)(*arguments)]


def new_value(call, leaf):
    """What a leaf of the result must be."""
    if leaf.computed:
        sent = _computed(call, leaf.part)[leaf.layer or 0]
    else:
        sent = source_value(call, call.source_owner(leaf.part))
    if leaf.arrives_on_host and not (call.template_free and leaf.sent.form == "array"):
        return sent[()] if leaf.sent.form == "array" else sent
    rows = leaf.part.rows
    read, written = (None if x is None else list(x) for x in (rows.read, rows.written))
    old = old_value(call, leaf)
    return scattered(np.asarray(sent), old, read, written, rows.axis, call.accumulate)
