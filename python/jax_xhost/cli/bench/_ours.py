"""This library as a method: inside a job, and over a link."""

import contextlib
import os
import secrets
from typing import Any

import jax

import jax_xhost
from jax_xhost.cli._launcher import Job, function
from jax_xhost.cli.bench import _data
from jax_xhost.cli.bench._cases import Case, flat
from jax_xhost.cli.bench._data import Leaves
from jax_xhost.cli.bench._method import Context, Method, Unavailable, address_of, play

SECRET_VARIABLE = "JAX_XHOST_BENCH_SECRET"


def transport_used(requested: str) -> str:
    """What this process's transfers really went over."""
    return "+".join(sorted(set(jax_xhost.stats()["transports"].values()))) or requested


def _tree(leaves: Leaves) -> Any:
    return leaves[0] if len(leaves) == 1 else leaves


class Xhost(Method):
    """`jax_xhost.transfer`, with all its checks, into the same destinations every time."""

    def __init__(self, context: Context, case: Case) -> None:
        super().__init__(context, case)
        self._their_sources, self._their_dsts = (
            _tree(_data.elsewhere(case.shapes, _data.placement(case, context.peer, side)))
            for side in ("source", "destination")
        )
        self._dsts = _tree(_data.destinations(case))
        indices: Any = case.page_indices() if case.kind == "pages" else (None, None)
        self._read, self._written = indices
        self._only_enqueues = jax.default_backend() != "cpu"

    def load(self, sources: Leaves) -> None:
        self._sources = _tree(sources)

    def send(self) -> None:
        self._their_dsts = jax_xhost.transfer(self._sources, self._their_dsts, src_index=self._read)

    def receive(self) -> None:
        self._dsts = jax_xhost.transfer(self._their_sources, self._dsts, dst_index=self._written)
        if self._only_enqueues:
            jax.block_until_ready(self._dsts)

    def received(self) -> Leaves:
        return jax.tree.leaves(self._dsts)


class Shuttle(Method):
    """Each process has one array, which it sends and then receives into."""

    def __init__(self, context: Context, case: Case) -> None:
        super().__init__(context, case)
        [self._theirs] = _data.elsewhere(case.shapes, _data.on_device(context.peer))

    def load(self, sources: Leaves) -> None:
        """The values start at the far end, so that each direction must work for them to return."""
        [self._own] = _data.destinations(self.case)
        if self.context.serves:
            self.receive()
        else:
            jax_xhost.transfer(sources[0], self._theirs)

    def send(self) -> None:
        jax_xhost.transfer(self._own, self._theirs)

    def receive(self) -> None:
        self._own = jax_xhost.transfer(self._theirs, self._own).block_until_ready()

    def received(self) -> Leaves:
        return [self._own]


class Link(Method):
    """Process 0 plays against a separate job, which sends back what it gets.

    Process 1 holds nothing, but makes every call, as a link requires.
    """

    def __init__(self, context: Context, case: Case) -> None:
        super().__init__(context, case)
        if context.options.distributed or jax.default_backend() != "cpu":
            raise Unavailable("it starts a second job, so it runs only in a local run on CPU")
        secret = context.ranks.gather(secrets.token_hex(16))[0]
        with contextlib.ExitStack() as stack:
            listener = jax_xhost.listen(address_of(context.host), secret=secret)
            stack.enter_context(listener)
            if context.serves:
                target = function(echo, listener.address, case.nbytes, context.options.transport)
                stack.enter_context(Job(target, 1, env={SECRET_VARIABLE: secret}))
            self._link = stack.enter_context(listener.accept(timeout=120))
            self._cleanup = stack.pop_all()
        if context.serves:
            [self._dst] = _data.destinations(case)
        else:
            [self._dst] = _data.elsewhere(case.shapes, _data.on_device(context.peer))

    def load(self, sources: Leaves) -> None:
        self._source = sources[0] if self.context.serves else self._dst
        play(self, 1)  # The far end answers with new values from the second round trip on.

    def send(self) -> None:
        if self.context.serves:
            self._link.send(self._source)
        else:
            self._link.receive(self._dst).result()

    def receive(self) -> None:
        if self.context.serves:
            self._dst = self._link.receive(self._dst).result()
        else:
            self._link.send(self._source)

    def received(self) -> Leaves | None:
        return [self._dst] if self.context.serves else None

    def close(self) -> None:
        self._cleanup.close()


def echo(address: str, nbytes: int, transport: str) -> None:
    """The far end of `Link`. Its two arrays change places only when new values arrive.

    Like every other method, it thus sends from memory that it has not just written.
    """
    jax_xhost.configure(transport=transport)
    [source], [dst] = (_data.destinations(flat(nbytes)) for _ in range(2))
    differ = jax.jit(lambda a, b: a[0] != b[0])
    with (
        contextlib.suppress(jax_xhost.PeerError),
        jax_xhost.connect(address, secret=os.environ[SECRET_VARIABLE]) as link,
    ):
        while True:
            dst = link.receive(dst).result()
            sent = link.send(source)
            if differ(dst, source):
                sent.wait()
                source, dst = dst, source
