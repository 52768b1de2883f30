"""Does each kind of case with another library, adding the local steps that it lacks."""

import jax

from jax_xhost.cli.bench import _data
from jax_xhost.cli.bench._carriers import Carrier
from jax_xhost.cli.bench._cases import Case
from jax_xhost.cli.bench._data import Leaves
from jax_xhost.cli.bench._method import Context, Method


def over(carrier: type[Carrier], context: Context, case: Case) -> Method:
    if case.kind == "pages":
        return _Pages(context, case, carrier)
    if case.kind == "reshard":
        return _Reshard(context, case, carrier)
    if case.kind == "shuttle":
        return _Shuttle(context, case, carrier)
    return _Whole(context, case, carrier)


class _Whole(Method):
    def __init__(self, context: Context, case: Case, carrier: type[Carrier]) -> None:
        super().__init__(context, case)
        self._carrier = carrier(context, case.shapes, 0)

    def load(self, sources: Leaves) -> None:
        self._sources = self._carrier.wrap(sources)

    def send(self) -> None:
        self._carrier.send(self._sources)

    def receive(self) -> None:
        self._received = self._carrier.receive()

    def received(self) -> Leaves:
        return self._carrier.unwrap(self._received)


class _Shuttle(_Whole):
    """Sends what it last received. The values start at the far end, as they do for this library."""

    def load(self, sources: Leaves) -> None:
        super().load(sources)
        if self.context.serves:
            self.receive()
        else:
            super().send()

    def send(self) -> None:
        self._carrier.send(self._received)


class _Pages(Method):
    """Gathers the pages into a donated buffer, moves that, and scatters into the donated pool."""

    def __init__(self, context: Context, case: Case, carrier: type[Carrier]) -> None:
        super().__init__(context, case)
        here = _data.on_device(context.me)
        self._read, self._written = jax.device_put(case.page_indices(), here)
        shapes = [(len(self._read), case.shapes[0][1])]
        self._carrier = carrier(context, shapes, 0)
        [self._gathered] = _data.blank(shapes, here)
        [self._pool] = _data.destinations(case)
        self._gather = jax.jit(
            lambda pool, index, output: pool.at[index].get(mode="promise_in_bounds"),
            donate_argnums=2,
            keep_unused=True,
        )
        self._scatter = jax.jit(
            lambda pool, index, pages: pool.at[index].set(pages, unique_indices=True),
            donate_argnums=0,
        )

    def load(self, sources: Leaves) -> None:
        [self._source] = sources

    def send(self) -> None:
        self._gathered = self._gather(self._source, self._read, self._gathered)
        self._carrier.send(self._carrier.wrap([self._gathered]))

    def receive(self) -> None:
        [pages] = self._carrier.unwrap(self._carrier.receive())
        self._pool = self._scatter(self._pool, self._written, pages).block_until_ready()

    def received(self) -> Leaves:
        return [self._pool]


class _Reshard(Method):
    """Moves each row shard as it is, then reshards in the receiving process, donated."""

    def __init__(self, context: Context, case: Case, carrier: type[Carrier]) -> None:
        super().__init__(context, case)
        [self._shape] = case.shapes
        self._rows = _data.placement(case, context.me, "source")
        shard = self._rows.shard_shape(self._shape)
        self._carriers = [carrier(context, [shard], slot) for slot in range(2)]
        [self._dst] = _data.destinations(case)
        self._to_columns = jax.jit(
            lambda rows, output: rows,
            out_shardings=self._dst.sharding,
            donate_argnums=1,
            keep_unused=True,
        )

    def load(self, sources: Leaves) -> None:
        [source] = sources
        self._shards = [
            carrier.wrap([source.addressable_data(slot)])
            for slot, carrier in enumerate(self._carriers)
        ]

    def send(self) -> None:
        for carrier, shard in zip(self._carriers, self._shards, strict=True):
            carrier.send(shard)

    def receive(self) -> None:
        shards = [carrier.unwrap(carrier.receive())[0] for carrier in self._carriers]
        rows = jax.make_array_from_single_device_arrays(self._shape, self._rows, shards)
        self._dst = self._to_columns(rows, self._dst).block_until_ready()

    def received(self) -> Leaves:
        return [self._dst]
