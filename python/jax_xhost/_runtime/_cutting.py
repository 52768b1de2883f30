"""Cuts a traced function into batches of outputs that fit a budget, and compiles their programs.

Every process cuts alike, since the programs may hold collectives.
"""

import collections
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from jax_xhost._base import _compat
from jax_xhost._plan._dataflow import Dataflow, Input, Task
from jax_xhost._tree import _placement, _trees
from jax_xhost._tree._flatten import signature
from jax_xhost._tree._leaf import Leaf

# More overlap converting with sending more finely, and may each cost a compilation.
_BATCHES_IN_BUDGET = 4


class Program(NamedTuple):
    """A compiled part of the function. Outputs and inputs count leaves in their pytree's order."""

    outputs: list[int]
    inputs: list[int]  # Places in `Dataflow.inputs`.
    run: Any  # The jitted function. A compiled one would refuse some arrays of 4-bit types.
    formats: list[Any]


class Cut(NamedTuple):
    """The programs that make one batch of outputs. It holds no array."""

    specs: dict[int, Any]  # By output, in the order in which the function makes them.
    programs: list[Program]
    inputs: list[Input]  # All of the function's, from which each program takes some.
    size: int  # The bytes of its outputs on one device.

    def make(self, leaves: list[Any], mesh: jax.sharding.Mesh | None) -> list[Any]:
        """Runs the programs on the function's input leaves, and returns plain arrays."""
        made: dict[int, Any] = {}
        for program in self.programs:
            arguments = _arguments([self.inputs[number] for number in program.inputs], leaves)
            with _compat.running_under(mesh):
                made.update(zip(program.outputs, program.run(*arguments), strict=True))
        arrays = map(made.__getitem__, self.specs)
        return [_compat.key_data(x) if _placement.is_key_dtype(x.dtype) else x for x in arrays]


def _arguments(inputs: list[Input], leaves: list[Any]) -> list[Any]:
    return [argument for each in inputs for argument in each.arguments(leaves)]


def _bytes(shape: tuple[int, ...], dtype: Any) -> int:
    return math.prod(shape) * int(dtype.itemsize)


class Cutter:
    def __init__(
        self, traced: Any, flow: Dataflow, leaves: list[Leaf], inputs: list[Any], budget: float
    ) -> None:
        self._traced, self._flow, self._inputs, self._budget = traced, flow, inputs, budget
        self._types = jax.tree.leaves(traced.out_info)
        arrays = [i for i, x in enumerate(inputs) if not _trees.simple_kind(x)]
        self.committed = [i for i in arrays if getattr(inputs[i], "committed", True)]
        self._anchors = self.committed or arrays
        # Shardings are known only once a program is compiled, so they are guessed from the inputs'.
        whole = sum(math.prod(leaf.shape) for leaf in leaves)
        spread = whole / (sum(math.prod(leaf.shard_shape) for leaf in leaves) or 1) or 1
        self._limit = budget * spread / _BATCHES_IN_BUDGET
        self._repeated: set[Any] = set()
        self._shared: dict[Any, tuple[Task, Program]] = {}

    def cut(self, outputs: list[int]) -> Iterator[Cut]:
        runs = self._flow.runs(outputs)
        tasks = [
            self._flow.task([o for (o,) in part])
            for run in runs
            for part in self._fill([[o] for o in run])
        ]
        by_first = {task.outputs[0]: task for task in tasks}
        batches = list(self._fill([task.outputs for task in tasks]))
        # XLA compiles equal kernels once in a program, but again in each. So a task that recurs, as
        # for each layer, gets a program of its own, which serves all.
        if len(batches) > 1 and not self._traced.jaxpr.effects:
            counts = collections.Counter(task.form for task in tasks)
            self._repeated = {form for form, count in counts.items() if count > 1}
        for batch in batches:
            yield from self._within_budget([by_first[part[0]] for part in batch])

    def _fill(self, parts: list[list[int]]) -> Iterator[list[list[int]]]:
        """Groups these lists of outputs, in order, up to the limit."""
        start = size = 0
        for end, part in enumerate(parts):
            more = sum(_bytes(self._types[o].shape, self._types[o].dtype) for o in part)
            if size + more > self._limit and end > start:
                yield parts[start:end]
                start, size = end, 0
            size += more
        if parts:
            yield parts[start:]

    def _within_budget(self, tasks: list[Task]) -> Iterator[Cut]:
        programs = [self._share(task) for task in tasks if task.form in self._repeated]
        if rest := [o for task in tasks if task.form not in self._repeated for o in task.outputs]:
            programs.append(self._compile(rest))
        formats = {o: f for p in programs for o, f in zip(p.outputs, p.formats, strict=True)}
        specs = {o: self._spec(o, formats[o]) for task in tasks for o in task.outputs}
        size = sum(_bytes(x.sharding.shard_shape(x.shape), x.dtype) for x in specs.values())
        if len(specs) == 1 or size <= self._budget:
            yield Cut(specs, programs, self._flow.inputs, size)
            return
        if len(tasks) == 1:
            tasks = [self._flow.task([output]) for output in specs]
        yield from self._within_budget(tasks[: len(tasks) // 2])
        yield from self._within_budget(tasks[len(tasks) // 2 :])

    def _spec(self, output: int, where: Any) -> jax.ShapeDtypeStruct:
        made = self._types[output]
        return jax.ShapeDtypeStruct(
            made.shape, made.dtype, sharding=where, weak_type=made.weak_type
        )

    def _share(self, task: Task) -> Program:
        inputs = [self._flow.inputs[number] for number in task.inputs]
        key = task.form, *((signature(self._inputs[x.leaf]), x.dims) for x in inputs)
        if key not in self._shared:
            self._shared[key] = task, self._compile(task.outputs)
        first, program = self._shared[key]
        ours = dict(zip(first.inputs, task.inputs, strict=True))
        return program._replace(
            outputs=task.outputs, inputs=[ours.get(i, i) for i in program.inputs]
        )

    def _compile(self, outputs: list[int]) -> Program:
        evaluate, numbers = _compat.pruned(self._traced, self._flow.slicings, outputs)
        used = [self._flow.inputs[number] for number in numbers]
        # An input that it does not use still says on which devices a program runs.
        if set(self._anchors).isdisjoint(each.leaf for each in used):
            numbers = numbers + self._anchors[:1]
        inputs = [self._flow.inputs[number] for number in numbers]

        def jax_xhost_convert(*arguments: Any) -> list[Any]:
            remaining = iter(arguments)
            return evaluate(*(each.value(remaining) for each in used))

        program = jax.jit(jax_xhost_convert, keep_unused=True)
        compiled = program.lower(*_arguments(inputs, self._inputs)).compile()
        return Program(outputs, numbers, program, compiled.output_formats)
