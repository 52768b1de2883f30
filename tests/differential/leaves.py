"""Works out the type of every leaf that a call sends, and of the destination that it goes to."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from differential import formulas
from differential.calls import DEVICE_SOURCES, PLACES, Destination, Part, Unspecified

POOL_ROWS = 8  # The length of a destination along the axis of its index.
WEAK_DTYPES = ("float32", "int32")
PYTHON_TYPES = {"bool": bool, "int32": int, "float32": float, "complex64": complex}
_ARITHMETIC_DTYPES = ("float32", "bfloat16", "int32", "uint8", "complex64", "float64", "int64")


@dataclasses.dataclass(frozen=True)
class Type:
    form: str  # "array", "numpy", "numpy scalar", "python", "text" or "callable".
    shape: tuple = ()
    dtype: str = "float32"
    weak: bool = False


@dataclasses.dataclass(frozen=True)
class Leaf:
    path: str
    part: Part
    layer: int | None
    sent: Type
    computed: bool  # Whether `convert` makes it, rather than passing it on.
    destination: Destination
    destination_path: str  # Its own path, or that of the leaf whose destination it shares.
    shape: tuple  # Of the destination, as is the dtype.
    dtype: str

    @property
    def arrives_on_host(self):
        """Under a sharding, only arrays with an axis become jax.Arrays."""
        stays = self.sent.form != "array" and not self.sent.shape
        return self.destination.form == "host" or (self.destination.form in PLACES and stays)

    @property
    def weak_destination(self):
        return self.destination.weak and self.dtype in WEAK_DTYPES


def source_type(source):
    if source.form == "text":
        return Type("callable" if callable(formulas.TEXTS[source.text]) else "text")
    if source.form in DEVICE_SOURCES:
        return Type(
            "array", source.shape, source.dtype, source.weak and source.dtype in WEAK_DTYPES
        )
    if source.dtype == "key" or (source.form == "python" and source.dtype not in PYTHON_TYPES):
        raise Unspecified("there is no such host value")
    return Type(source.form, source.shape if source.form == "numpy" else (), source.dtype)


def operands(call, part):
    """The parts that describe a formula's two operands, and the second one's text if it is that."""
    own = call.source_owner(part)
    if part.formula.other is None:
        return own, None, None
    other = call.source_owner(call.part(part.formula.other))
    return own, other, other.source.text if other.source.form == "text" else None


def _stand_in(kind):
    if kind is None or kind.form in ("text", "callable"):
        return None
    if kind.form == "python":
        return PYTHON_TYPES[kind.dtype]()
    dtype = jax.dtypes.canonicalize_dtype(jnp.dtype(kind.dtype))
    return jax.ShapeDtypeStruct(kind.shape, dtype, weak_type=kind.weak)


@functools.cache
def _computed_type(formula, own, other, text, x64, strict):
    """None if jax.jit refuses the formula."""
    with (
        jax.enable_x64(x64),
        jax.numpy_dtype_promotion("strict" if strict else "standard"),
        jax.numpy_rank_promotion("raise"),
    ):
        try:
            function = formulas.jitted_formula(formula, text)
            result = function.eval_shape(_stand_in(own), _stand_in(other))[0]
        except (TypeError, ValueError):
            return None
    return Type("array", result.shape, str(result.dtype), result.weak_type)


def _converted_type(call, part):
    formula = part.formula
    own, other, text = operands(call, part)
    own, other = source_type(own.source), other and source_type(other.source)
    if (formula.operation == "obey") != (text is not None):
        raise Unspecified("only the operation 'obey' takes text")
    if own.form != "array" and formula.operation not in formulas.ARITHMETIC:
        raise Unspecified("whether this passes a host leaf on depends on JAX")
    for kind, row in (own, formula.row), (other, formula.other_row):
        if row and (kind is None or kind.shape[:1] != (formulas.LAYERS,)):
            raise Unspecified("the operand has no layers")
        if kind and kind.dtype not in _ARITHMETIC_DTYPES:
            raise Unspecified("the operation might not be exact")
    if own.dtype == "complex64" and formula.operation.startswith("to "):
        raise Unspecified("JAX warns of this cast")
    x64, strict = "x64" in call.settings, "strict dtypes" in call.settings
    result = _computed_type(formula, own, other, text, x64, strict)
    if result is None:
        raise Unspecified("jax.jit refuses the formula")
    return result


def _destination_type(part, sent):
    shape, dtype, rows = list(sent.shape), sent.dtype, part.rows
    if rows:
        if rows.axis >= len(shape):
            raise Unspecified("the leaf has no such axis")
        shape[rows.axis] = len(rows.read) if rows.written is None else POOL_ROWS
    if part.destination.form not in (*PLACES, "host"):
        if part.destination.flaw == "shape":
            shape.append(2)
        elif part.destination.flaw == "dtype":
            dtype = "int32" if dtype == "float32" else "float32"
    return tuple(shape), dtype


def _own_leaves(call, part):
    formula = part.formula
    if call.convert and formula.operation == "drop":
        return
    computed = bool(call.convert) and (formula.operation != "pass" or formula.row is not None)
    source = call.source_owner(part).source
    sent = _converted_type(call, part) if computed else source_type(source)
    shape, dtype = _destination_type(part, sent)
    for layer in formulas.layers_of(formula) if computed else (None,):
        path = formulas.join(part.path, layer)
        yield Leaf(path, part, layer, sent, computed, part.destination, path, shape, dtype)


@functools.lru_cache(maxsize=256)
def leaves_of(call):
    """The leaves that a call sends, by path."""
    leaves = {leaf.path: leaf for part in call.parts for leaf in _own_leaves(call, part)}
    for path, leaf in leaves.items():
        if leaf.part.destination_of is not None:
            owner = leaves.get(leaf.part.destination_of)
            if owner is None or owner.part.destination_of is not None:
                raise Unspecified("the destination to share is not there")
            leaves[path] = dataclasses.replace(
                leaf,
                destination=owner.destination,
                destination_path=owner.path,
                shape=owner.shape,
                dtype=owner.dtype,
            )
    return leaves
