"""Turns the formulas of a call into a `convert` function, and evaluates them with jax.jit.

The inputs are small whole numbers, on which every operation is exact however XLA fuses it.
"""

import collections
import functools

import jax
import jax.numpy as jnp

LAYERS = 4


def _twice(array):
    return array + array


def _negative(array):
    return -array


# Leaves that jax.jit does not take, and that must reach `convert` as themselves.
TEXTS = {
    "double": "double",
    "keep": "keep",
    "double, in bytes": b"double",
    "keep, in bytes": b"keep",
    "twice": _twice,
    "negative": _negative,
}


def _obey(array, text):
    if callable(text):
        return text(array)
    return array + array if text == "double" or text == b"double" else array


OPERATIONS = {
    "pass": lambda a, b: a,
    "negate": lambda a, b: -a,
    "transpose": lambda a, b: a.T,
    "sum": lambda a, b: a.sum(axis=0),
    "to bfloat16": lambda a, b: a.astype(jnp.bfloat16),
    "to int4": lambda a, b: a.astype(jnp.int4),
    "subtract": lambda a, b: a - b,
    "subtract from": lambda a, b: b - a,
    "multiply": lambda a, b: a * b,
    "obey": _obey,
}
ARITHMETIC = ("subtract", "subtract from", "multiply")

# Which row of an operand each layer takes.
ROWS = {
    "own": lambda layer: layer,
    "mirrored": lambda layer: LAYERS - 1 - layer,
    "first": lambda layer: 0,
    "last": lambda layer: LAYERS - 1,
}


def layers_of(formula):
    """The layers for which a formula makes a leaf each, or (None,) if it makes a single leaf."""
    return range(LAYERS) if formula.row or formula.other_row else (None,)


def join(path, layer):
    return path if layer is None else f"{path}/{layer}".lstrip("/")


def nest(leaves, reordered=False):
    """The tree that has these leaves, which are given by path."""
    if "" in leaves:
        return leaves[""]
    groups = collections.defaultdict(dict)
    for path, leaf in leaves.items():
        first, _, rest = path.partition("/")
        groups[first][rest] = leaf
    children = {key: nest(groups[key], reordered) for key in sorted(groups, reverse=reordered)}
    if reordered:
        return collections.OrderedDict(children)
    is_list = children and list(children) == [str(number) for number in range(len(children))]
    return list(children.values()) if is_list else children


def unnest(tree):
    """The leaves of a tree by path."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _evaluate(formula, layer, own, other):
    if formula.row:
        own = own[ROWS[formula.row](layer)]
    if formula.other is None:
        other = 2 if layer is None else layer
    elif formula.other_row:
        other = other[ROWS[formula.other_row](layer)]
    return OPERATIONS[formula.operation](own, other)


@functools.lru_cache(maxsize=64)
def convert_function(formulas, jitted):
    """For (path, formula) pairs. Equal formulas give the same object, as in a user's loop."""

    def convert(tree):
        inputs, outputs = unnest(tree), {}
        for path, formula in formulas:
            if formula.operation != "drop":
                for layer in layers_of(formula):
                    operands = inputs[path], inputs.get(formula.other)
                    outputs[join(path, layer)] = _evaluate(formula, layer, *operands)
        return nest(outputs)

    return jax.jit(convert) if jitted else convert


@functools.cache
def jitted_formula(formula, text):
    """A function of a formula's two operands that gives the list of its leaves.

    Formulas do not depend on each other, so this is what jax.jit of the whole function gives, and
    far fewer programs are compiled. `text` names the second operand if that is one of TEXTS.
    """

    def leaves(own, other):
        other = other if text is None else TEXTS[text]
        return [_evaluate(formula, layer, own, other) for layer in layers_of(formula)]

    return jax.jit(leaves)
