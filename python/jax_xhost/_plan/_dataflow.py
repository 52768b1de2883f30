"""Which outputs of a traced function share work, and which are made alike from other inputs."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax
from jax.extend.core import Literal

from jax_xhost._tree._leaf import Leaf


class Input(NamedTuple):
    """A leaf, or a slice of one. Slices that differ only in where they start, as the layers of a
    stack do, can share a program."""

    leaf: int
    dims: tuple[int, ...] = ()  # Along which it is sliced,
    starts: tuple[int, ...] = ()  # and from where.
    shape: tuple[int, ...] = ()

    def arguments(self, leaves: Sequence[Any]) -> list[Any]:
        return [leaves[self.leaf], *map(np.int32, self.starts)]

    def value(self, arguments: Iterator[Any]) -> Any:
        """Takes its own off the front."""
        array, starts = next(arguments), dict(zip(self.dims, arguments, strict=False))
        corner = [starts.get(dim, np.int32(0)) for dim in range(len(self.shape))]
        return (
            lax.dynamic_slice(array, corner, self.shape, allow_negative_indices=False)
            if starts
            else array
        )


class Task(NamedTuple):
    """Outputs that are best made together."""

    outputs: list[int]
    # Places in `Dataflow.inputs`. Two of them may hold equal slices and still play different parts,
    # so tasks are paired up by these numbers, never by the slices.
    inputs: list[int]
    form: Hashable  # Equal for tasks that do the same to their inputs.


class Dataflow:
    def __init__(self, jaxpr: Any, leaves: Sequence[Leaf]) -> None:
        self._jaxpr, self._given = jaxpr, list(jaxpr.invars)
        self.inputs = [Input(i) for i in range(len(leaves))]
        self.slicings = []  # The equations that the further inputs stand for.
        self._makers = {}
        leaf_of = {id(var): i for i, var in enumerate(jaxpr.invars)}
        for number, step in enumerate(jaxpr.eqns):
            i = leaf_of.get(id(step.invars[0])) if step.primitive is lax.slice_p else None
            if i is not None and (sliced := _slice(i, leaves[i], step)):
                self.inputs.append(sliced)
                self.slicings.append(step)
                self._given += step.outvars
            else:
                self._makers.update(dict.fromkeys(map(id, step.outvars), number))
        self._inputs = {id(var): i for i, var in enumerate(self._given)}

    def origins(self) -> list[int]:
        """For each output, a number that rises through the program and is equal for one value.

        That of input `i` of `n` is `i - n`.
        """
        made = itertools.chain(self._jaxpr.invars, *(step.outvars for step in self._jaxpr.eqns))
        counter = itertools.count(-len(self._jaxpr.invars))
        numbers = dict(zip(map(id, made), counter, strict=False))
        return [numbers.setdefault(id(var), next(counter)) for var in self._jaxpr.outvars]

    def _steps(self, outputs: Sequence[int]) -> set[int]:
        """The equations that these depend on."""
        steps: set[int] = set()
        wanted = [self._jaxpr.outvars[output] for output in outputs]
        while wanted:
            step = self._makers.get(id(wanted.pop()))
            if step is not None and step not in steps:
                steps.add(step)
                wanted += self._jaxpr.eqns[step].invars
        return steps

    def runs(self, outputs: Sequence[int]) -> list[list[int]]:
        """Cuts them wherever the next shares nothing but scalars with those before it."""
        runs: list[list[int]] = []
        done: set[int] = set()
        for output in outputs:
            steps = self._steps([output])
            made = (var for step in steps & done for var in self._jaxpr.eqns[step].outvars)
            if not any(getattr(var.aval, "shape", ()) for var in made):
                runs.append([])
                done = set()
            runs[-1].append(output)
            done |= steps
        return runs

    def task(self, outputs: list[int]) -> Task:
        steps = [self._jaxpr.eqns[step] for step in sorted(self._steps(outputs))]
        results = [self._jaxpr.outvars[output] for output in outputs]
        read = {id(var) for var in itertools.chain(results, *(step.invars for step in steps))}
        inputs = sorted(self._inputs[var] for var in read if var in self._inputs)
        given = [self._given[i] for i in inputs]
        local = dict(
            zip(map(id, itertools.chain(given, *(s.outvars for s in steps))), itertools.count())
        )

        def name(var: Any) -> Hashable:
            if isinstance(var, Literal):
                return var.aval, np.asarray(var.val).tobytes()
            return local.get(id(var), var)  # A constant is equal only to itself.

        work = tuple((s.primitive, *s.params.items(), s.ctx, *map(name, s.invars)) for s in steps)
        form = *(var.aval for var in given), work, *map(name, results)
        return Task(outputs, inputs, form)


def _slice(i: int, leaf: Leaf, step: Any) -> Input | None:
    """None if a start that is not known would make XLA gather the leaf, or would not fit."""
    if leaf.host or leaf.bits < 8 or set(step.params["strides"] or ()) - {1}:
        return None
    shape = step.outvars[0].aval.shape
    dims = tuple(dim for dim, length in enumerate(shape) if length != leaf.shape[dim])
    if not dims or any(leaf.tiling.grid[dim] > 1 or leaf.shape[dim] >> 31 for dim in dims):
        return None
    return Input(i, dims, tuple(step.params["start_indices"][dim] for dim in dims), shape)
