"""`jax.grad` and `jax.vjp` through a transfer: its cotangents travel back the same way."""

from collections.abc import Callable
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from jax_xhost._base import _compat
from jax_xhost._tree import _trees


def differentiable(send: Callable[[Any, Any], Any], arrays: Any, dsts: Any) -> Any:
    """`send(arrays, dsts)`, under a transformation. JAX runs the rules below on plain arrays only
    if that is differentiation; under any other, `send` refuses."""
    if any(_trees.simple_kind(leaf) is not _trees.PLACE for leaf in jax.tree.leaves(dsts)):
        raise _trees.refuse_tracing("transfer")
    _compat.guard_dispatch()
    _compat.seed_gradients_on_their_mesh()
    structure: Any
    entries, structure = jax.tree.flatten_with_path(arrays)
    leaves = {_trees.path_text(path): leaf for path, leaf in entries}
    # The others, host leaves among them, go around JAX.
    traced = {path: x for path, x in leaves.items() if isinstance(x, _compat.Tracer)}
    results: dict[str, Any] = {}
    structures: list[Any] = []
    routes = {}  # For each leaf that is differentiated, the shardings of its way back.

    def forward(values: dict[str, Any]) -> dict[str, Any]:
        result = send(structure.unflatten([*(leaves | values).values()]), dsts)
        arrived, result_structure = jax.tree.flatten_with_path(result)
        structures.append(result_structure)
        results.update((_trees.path_text(path), leaf) for path, leaf in arrived)
        return {path: results[path] for path in values}

    def forward_rule(primals: dict[str, Any]) -> tuple[dict[str, Any], None]:
        arrived = forward({path: primal.value for path, primal in primals.items()})
        for path, primal in primals.items():
            if primal.perturbed:
                routes[path] = _sharding(arrived[path]), _sharding(primal.value)
        return arrived, None

    def backward_rule(_: None, cotangents: dict[str, Any]) -> tuple[dict[str, Any]]:
        live = {
            path: _placed(value, routes[path][0])
            for path, value in cotangents.items()
            if path in routes and not isinstance(value, SymbolicZero)
        }
        returned = send(live, {path: routes[path][1] for path in live})
        return ({path: returned.get(path) for path in cotangents},)

    through = jax.custom_vjp(forward)
    through.defvjp(forward_rule, backward_rule, symbolic_zeros=True)
    results.update(through(traced))
    return structures[0].unflatten([*results.values()])


def _sharding(value: Any) -> Any:
    if isinstance(value, _compat.Tracer):
        raise TypeError(
            "jax_xhost.transfer has first derivatives only; for a second one, write the backward "
            "pass with jax.vjp and transfer, and differentiate that"
        )
    return value.sharding


def _placed(cotangent: Any, sharding: Any) -> Any:
    """One that depends on no committed array, as that of a sum, is made by each process alone."""
    if isinstance(cotangent, _compat.Tracer) or getattr(cotangent, "committed", False):
        return cotangent
    return jax.make_array_from_callback(
        cotangent.shape, sharding, lambda index: cotangent[index], cotangent.dtype
    )
