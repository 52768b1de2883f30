"""A link as a row: two further jobs of one process each play, when process 0 tells them to.

Every process of a job takes part in a link's calls. Were the benchmark's own job one of the ends,
three processes would be at work against the two of the other rows.
"""

import contextlib
import json
import os
import secrets
import socket
from typing import Any

import jax

import jax_xhost
from jax_xhost.cli._launcher import LOOPBACK, Job, function
from jax_xhost.cli.bench import _data
from jax_xhost.cli.bench._cases import Case, flat
from jax_xhost.cli.bench._data import CHECKED_SEED, TIMED_SEED
from jax_xhost.cli.bench._method import Contender, Context, Unavailable, address_of, round_trips
from jax_xhost.cli.bench._ours import SECRET_VARIABLE

_START_SECONDS = 120


class _Line:
    """Carries JSON values between process 0 and one end, outside the timed trips."""

    def __init__(self, connection: socket.socket) -> None:
        with connection:
            self._file = connection.makefile("rw")

    def say(self, value: Any) -> None:
        print(json.dumps(value), file=self._file, flush=True)

    def hear(self) -> Any:
        if not (text := self._file.readline()):
            raise ConnectionError("a process of the link's row has ended")
        return json.loads(text)

    def close(self) -> None:
        self._file.close()


class Link(Contender):
    def __init__(self, context: Context, case: Case) -> None:
        super().__init__(context, case)
        if context.options.distributed or jax.default_backend() != "cpu":
            raise Unavailable("it starts further jobs, so it runs only in a local run on CPU")
        with contextlib.ExitStack() as stack:
            self._ends = self._start(stack) if context.serves else []
            self._cleanup = stack.pop_all()
        self.play(1)

    def _start(self, stack: contextlib.ExitStack) -> list[_Line]:
        env = {SECRET_VARIABLE: secrets.token_hex(16)}
        # The lines close after the jobs have been ended, which would take that for a failure.
        lines = stack.enter_context(contextlib.ExitStack())
        with socket.create_server((LOOPBACK, 0)) as server:
            server.settimeout(_START_SECONDS)
            port = server.getsockname()[1]
            target = function(end, port, self.case.nbytes, self.context.options.transport)
            for _ in range(2):
                stack.enter_context(Job(target, 1, env=env))
            near, far = (
                lines.enter_context(contextlib.closing(_Line(server.accept()[0]))) for _ in range(2)
            )
        near.say(None)
        far.say(near.hear())
        return [near, far]

    def _order(self, order: int | str) -> list[Any]:
        for line in self._ends:
            line.say(order)
        return [line.hear() for line in self._ends]

    def play(self, trips: int) -> list[float]:
        return [seconds for times in self._order(trips) for seconds in times]

    def count_wrong(self, sources: _data.Sources) -> int:
        return sum(self._order("check"))

    def close(self) -> None:
        self._cleanup.close()


def end(port: int, nbytes: int, transport: str) -> None:
    """One of the two jobs. The one that is given no address listens, and serves."""
    jax_xhost.configure(transport=transport)
    case, secret = flat(nbytes), os.environ[SECRET_VARIABLE]
    [source], [dst] = _data.sources(case, TIMED_SEED), _data.destinations(case)
    line = _Line(socket.create_connection((LOOPBACK, port)))
    if serves := (address := line.hear()) is None:
        with jax_xhost.listen(address_of(LOOPBACK), secret=secret) as listener:
            line.say(listener.address)
            link = listener.accept(timeout=_START_SECONDS)
    else:
        link = jax_xhost.connect(address, secret=secret)

    def send() -> None:
        link.send(source)

    def receive() -> None:
        nonlocal dst
        dst = link.receive(dst).result()

    while True:
        if (order := line.hear()) == "check":
            [source] = _data.sources(case, CHECKED_SEED)
            round_trips(send, receive, serves, 1)
            line.say(_data.wrong_elements(case, [dst], CHECKED_SEED))
        else:
            line.say(round_trips(send, receive, serves, order))
