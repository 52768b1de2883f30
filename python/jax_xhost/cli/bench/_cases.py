"""The shapes of the ping-pong workloads, and which methods are compared on each."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jax_xhost.cli._arguments import KIB, format_size
from jax_xhost.cli.bench._options import CEILINGS, ENGINES, Options

Shape = tuple[int, ...]

DTYPE = np.dtype(np.uint32)
PAGE_BYTES = 64 * KIB
# The pool from which single pages move. Half of it passes before an index comes again.
_POOL_PAGES = 2048


@dataclasses.dataclass(frozen=True)
class Case:
    """Arrays to move, and how.

    They go `whole`; whole and back again as a `shuttle`; from row shards to column shards as a
    `reshard`; or as half the rows of a pool, all at once as `pages` or one `page` a call.
    """

    shapes: tuple[Shape, ...]
    kind: Literal["whole", "shuttle", "reshard", "pages", "page"] = "whole"

    @property
    def nbytes(self) -> int:
        """What one call moves."""
        total = sum(map(math.prod, self.shapes)) * DTYPE.itemsize
        if self.kind == "page":
            return total // self.shapes[0][0]
        return total // 2 if self.kind == "pages" else total

    def page_indices(self) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """The pages that are read and those that are written, each in random order."""
        pool = self.shapes[0][0]
        random = np.random.default_rng(0)
        read, written = (random.permutation(pool)[: pool // 2] for _ in range(2))
        return read.astype(np.int32), written.astype(np.int32)


class Entry(NamedTuple):
    """One row: `label` names `method` moving `case`."""

    label: str
    method: str
    case: Case


class Group(NamedTuple):
    """Rows that are measured in turns, so that their ratios mean something."""

    workload: str
    title: str
    entries: list[Entry]


def flat(nbytes: int) -> Case:
    return Case(((nbytes // DTYPE.itemsize,),))


def rows_to_columns(nbytes: int) -> Case:
    halves = nbytes // DTYPE.itemsize // 4
    rows = 1 << (halves.bit_length() - 1) // 2
    return Case(((2 * rows, 2 * (halves // rows)),), "reshard")


def model_shapes(nbytes: int, itemsize: int = DTYPE.itemsize) -> dict[str, Shape]:
    """Qwen3-32B's 707 tensors, with all dimensions scaled alike to hold about `nbytes`."""
    hidden, query, key, head, mlp, vocabulary = 5120, 8192, 1024, 128, 25600, 151936
    layer: dict[str, Shape] = {
        "input_norm": (hidden,),
        "q_proj": (query, hidden),
        "k_proj": (key, hidden),
        "v_proj": (key, hidden),
        "o_proj": (hidden, query),
        "q_norm": (head,),
        "k_norm": (head,),
        "mlp_norm": (hidden,),
        "gate_proj": (mlp, hidden),
        "up_proj": (mlp, hidden),
        "down_proj": (hidden, mlp),
    }
    shapes = {f"layers.{i}.{name}": shape for i in range(64) for name, shape in layer.items()}
    shapes |= {"embed": (vocabulary, hidden), "norm": (hidden,), "head": (vocabulary, hidden)}
    scale = math.sqrt(nbytes / itemsize / sum(map(math.prod, shapes.values())))
    return {name: tuple(max(1, round(n * scale)) for n in shape) for name, shape in shapes.items()}


def groups(workload: str, options: Options) -> Iterator[Group]:
    def compared(title: str, case: Case, *extra: Entry) -> Group:
        entries = [
            Entry(method, method, flat(case.nbytes) if method in CEILINGS else case)
            for method in options.methods
        ]
        return Group(workload, title, [*entries, *extra])

    def contiguous(case: Case) -> Entry:
        return Entry("contiguous", "xhost", flat(case.nbytes))

    def shuttled(title: str, case: Case, methods: Sequence[str]) -> Group:
        back = dataclasses.replace(case, kind="shuttle")
        entries = [Entry("xhost", "shuttle", back)]
        entries += [
            Entry(name, name, flat(case.nbytes) if name in CEILINGS else back)
            for name in methods
            if name not in ("xhost", *ENGINES)
        ]
        return Group(workload, f"back and forth, {title}", entries)

    large, small = options.large, Case(flat(16 * KIB).shapes * 256)
    if workload == "sweep":
        for nbytes in options.sizes:
            yield compared(format_size(nbytes), flat(nbytes))
    elif workload == "shuttle":
        yield shuttled("1 KiB", flat(KIB), options.methods)
        yield shuttled("256 x 16 KiB", small, options.methods)
        ceilings = [name for name in options.methods if name in CEILINGS]
        yield shuttled(format_size(large), flat(large), ceilings)
    elif workload == "sharding":
        for title, case in ("1 KiB", flat(KIB)), ("256 x 16 KiB", small):
            entries = [Entry("xhost", "to_sharding", case)]
            entries += [
                Entry(name, name, flat(case.nbytes) if name in CEILINGS else case)
                for name in options.methods
                if name in ("device_put", *CEILINGS)
            ]
            yield Group(workload, f"to a sharding, {title}", entries)
    elif workload == "calls":
        pool = Case(((_POOL_PAGES, KIB // DTYPE.itemsize),), "page")
        entries = [Entry(name, name, flat(KIB)) for name in ("xhost", "slot")]
        yield Group(workload, "kinds of call, 1 KiB", [*entries, Entry("page", "page", pool)])
    elif workload == "small":
        yield compared("256 x 16 KiB", small)
    elif workload == "model":
        case = Case(tuple(model_shapes(large).values()))
        yield compared(f"model, {format_size(case.nbytes)}", case)
    elif workload == "reshard":
        case = rows_to_columns(large)
        yield compared(f"reshard, {format_size(case.nbytes)}", case, contiguous(case))
    elif workload == "pages":
        pages = large // PAGE_BYTES
        case = Case(((2 * pages, PAGE_BYTES // DTYPE.itemsize),), "pages")
        yield compared(f"{pages} pages of 64 KiB", case, contiguous(case))
    elif workload == "leaves":
        # The largest goes first, so that its first call finds nothing compiled.
        counts = sorted(options.leaves, reverse=True)
        entries = [Entry(f"{n} leaves", "xhost", _many_leaves(n)) for n in counts]
        yield Group(workload, "many leaves", entries)
    elif workload == "link":
        for nbytes in KIB, large:
            entries = [Entry(method, method, flat(nbytes)) for method in ("xhost", "link")]
            yield Group(workload, f"link, {format_size(nbytes)}", entries)
    elif workload == "encrypted":
        entries = [Entry(name, name, flat(large)) for name in ("encrypted", "ssl", "ssl_cubic")]
        yield Group(workload, f"encrypted, {format_size(large)}", entries)
    else:
        raise ValueError(f"{workload!r} is not a ping-pong workload")


def _many_leaves(count: int) -> Case:
    """Leaves so small that what is measured is the cost of handling them."""
    shapes: list[Shape] = [(), (16,), (64,), (8, 8), (256,), (4, 32), (2, 3, 5)]
    return Case(tuple(shapes[i % len(shapes)] for i in range(count)))
