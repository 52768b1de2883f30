"""How a version's leaves are kept in a safetensors file.

Arrays and NumPy arrays of numbers are tensors, named by their paths. Any other host value is JSON
in the metadata, under its path. The metadata's entry "jax_xhost" is JSON too: it has the version,
and in "types" what each leaf is that is no plain array.
"""

import base64
import json
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

ENTRY = "jax_xhost"

# The types of tensors, by their names in a file's header.
DTYPES: dict[str, np.dtype[Any]] = {
    code: jnp.dtype(name)
    for code, name in {
        "BOOL": "bool",
        "U8": "uint8",
        "U16": "uint16",
        "U32": "uint32",
        "U64": "uint64",
        "I8": "int8",
        "I16": "int16",
        "I32": "int32",
        "I64": "int64",
        "F8_E4M3": "float8_e4m3fn",
        "F8_E4M3FNUZ": "float8_e4m3fnuz",
        "F8_E5M2": "float8_e5m2",
        "F8_E5M2FNUZ": "float8_e5m2fnuz",
        "F8_E8M0": "float8_e8m0fnu",
        "F16": "float16",
        "BF16": "bfloat16",
        "F32": "float32",
        "F64": "float64",
        "C64": "complex64",
    }.items()
}

# In "types", these are followed by the name of the keys' implementation, and by NumPy's dtype.
KEY, NUMPY = "key ", "numpy "
# And these are for tensors that were NumPy values, by their `LeafSpec.kind`.
HOST_TENSORS = {"numpy": "host array", "scalar": "host scalar"}


def _float(value: float) -> float | str:
    return value if math.isfinite(value) else str(value)  # JSON has no infinity or NaN.


def _int(value: int) -> int | str:
    return value if value.bit_length() < 2048 else hex(value)  # Python limits decimal digits.


_PYTHON: dict[str, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    "bool": (bool, bool),
    "int": (_int, lambda value: int(str(value), 0)),
    "float": (_float, float),
    "str": (str, str),
    "complex": (
        lambda value: [_float(value.real), _float(value.imag)],
        lambda pair: complex(*map(float, pair)),
    ),
    "bytes": (lambda value: base64.b64encode(value).decode(), base64.b64decode),
}


def encode_value(value: Any) -> tuple[str, str]:
    """The type and the JSON of a Python value, or of NumPy's strings or times."""
    if not isinstance(value, np.ndarray | np.generic):
        return type(value).__name__, json.dumps(_PYTHON[type(value).__name__][0](value))
    fields = {
        "shape": None if isinstance(value, np.generic) else value.shape,
        "base64": base64.b64encode(np.asarray(value).tobytes()).decode(),
    }
    return NUMPY + np.asarray(value).dtype.str, json.dumps(fields)


def decode_value(kind: str, text: str) -> Any:
    value = json.loads(text)
    if not kind.startswith(NUMPY):
        return _PYTHON[kind][1](value)
    array = np.frombuffer(base64.b64decode(value["base64"]), kind.removeprefix(NUMPY))
    return array[0] if value["shape"] is None else array.reshape(value["shape"])
