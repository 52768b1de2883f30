"""An aiohttp server that swaps weights and takes KV pages while it decodes, and never polls.

    python examples/server.py               # sends itself requests, cancels some, checks the rest
    python examples/server.py --port 8000   # serves until Ctrl-C:
    curl localhost:8000/generate --json '{"prompt": [3, 1, 4]}'

The server, a trainer and a prefill job are three separate JAX jobs. Here the server starts the
others; on a cluster a scheduler would. The model is one attention layer, whose head is trained.
"""

import argparse
import asyncio
import contextlib
import functools
import itertools
import math
import os
import random
import secrets
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import aiohttp
import jax
import jax.numpy as jnp
import numpy as np
from aiohttp import web

import jax_xhost

VOCABULARY, WIDTH = 256, 64
CACHE = (4, 16, 2, WIDTH)  # A request's pages, each with the keys and values of 16 tokens.
MAX_PROMPT, NEW_TOKENS = 48, 8
CACHES = 4  # So many requests run at once, and the others wait.
REQUESTS = 120

EMBEDDING = np.random.default_rng(0).normal(size=(VOCABULARY, 2, WIDTH)).astype(np.float32)


def weights_of(version: int) -> dict[str, jax.Array]:
    """Stands in for training."""
    head = np.random.default_rng(version).normal(size=(WIDTH, VOCABULARY))
    return {"head": jnp.asarray(head, jnp.float32)}


def pages_of(prompt: list[int]) -> jax.Array:
    """The keys and values of all tokens but the last, which the first decoding step adds."""
    tokens = np.zeros(CACHE[0] * CACHE[1], int)
    tokens[: len(prompt) - 1] = prompt[:-1]
    return jnp.array(EMBEDDING[tokens].reshape(CACHE))


@functools.partial(jax.jit, donate_argnums=1)
def decode_step(weights: Any, pages: jax.Array, position: int, token: int) -> tuple[Any, Any]:
    cache = pages.reshape(-1, 2, WIDTH).at[position].set(jnp.asarray(EMBEDDING)[token])
    scores = cache[:, 0] @ cache[position, 1] / math.sqrt(WIDTH)
    attention = jax.nn.softmax(scores, where=jnp.arange(len(cache)) <= position)
    return cache.reshape(CACHE), jnp.argmax(attention @ cache[:, 1] @ weights["head"])


class Server:
    def __init__(self, subscriber: jax_xhost.Subscriber, prefill_job: jax_xhost.Link) -> None:
        self.subscriber, self.prefill_job = subscriber, prefill_job
        self.weights, self.version = self.first_weights()
        self.free: asyncio.Queue[jax.Array] = asyncio.Queue()
        for _ in range(CACHES):
            pages, _ = decode_step(self.weights, jnp.zeros(CACHE), 0, 0)  # Which compiles it.
            self.free.put_nowait(pages)

    def first_weights(self) -> tuple[Any, int]:
        fetch = self.subscriber.fetch()  # It needs no template.
        return fetch.result(), fetch.version or 0

    async def swap_weights(self) -> None:
        """Each version arrives in the memory of the one before the last."""
        spare = jax.tree.map(jnp.zeros_like, self.weights)
        while True:
            fetch = self.subscriber.fetch(spare, at_least=self.version + 1, timeout=math.inf)
            newer = await fetch
            spare, self.weights, self.version = self.weights, newer, fetch.version or 0

    async def prefill(self, prompt: list[int]) -> jax.Array:
        """The prefill job answers in order, so the calls for one request need no tag."""

        async def fill(pages: jax.Array) -> Any:
            self.prefill_job.send(prompt)
            return await self.prefill_job.receive(pages)

        def give_back(done: asyncio.Future[jax.Array]) -> None:
            failed = done.cancelled() or done.exception()
            self.free.put_nowait(jnp.zeros(CACHE) if failed else done.result())

        arrival: asyncio.Task[jax.Array] = asyncio.create_task(fill(await self.free.get()))
        try:
            return await asyncio.shield(arrival)
        except BaseException:
            # If the request was cancelled the transfer goes on, and has the pages until it ends.
            arrival.add_done_callback(give_back)
            raise

    async def generate(self, request: web.Request) -> web.Response:
        tokens, versions = await read_prompt(request), []
        pages = await self.prefill(tokens)
        try:
            for _ in range(NEW_TOKENS):
                # Dispatched on the event loop, so that no swap comes between these two lines.
                pages, token = decode_step(self.weights, pages, len(tokens) - 1, tokens[-1])
                versions.append(self.version)
                tokens.append(await asyncio.to_thread(int, token))
        finally:
            self.free.put_nowait(pages)
        return web.json_response({"tokens": tokens[-NEW_TOKENS:], "versions": versions})


async def read_prompt(request: web.Request) -> list[int]:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        prompt = list((await request.json())["prompt"])
        valid = all(type(token) is int and 0 <= token < VOCABULARY for token in prompt)
        if valid and 0 < len(prompt) <= MAX_PROMPT:
            return prompt
    raise web.HTTPBadRequest(
        text=f'Send {{"prompt": [...]}}, with 1 to {MAX_PROMPT} integers below {VOCABULARY}.\n'
    )


async def try_out(server: Server, url: str) -> None:
    """Sends requests, of which every other hangs up at a random moment."""
    dice, in_flight = random.Random(0), asyncio.Semaphore(2 * CACHES)
    answers: list[tuple[list[int], Any]] = []
    durations: list[float] = []

    async def ask(session: aiohttp.ClientSession, impatient: bool) -> None:
        prompt = dice.choices(range(VOCABULARY), k=dice.randint(1, MAX_PROMPT))
        async with in_flight:
            start = time.monotonic()
            patience = dice.uniform(0, durations[-1]) if impatient else None
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    response = await session.post(url, json={"prompt": prompt})
                    answers.append((prompt, await response.json()))
                    durations.append(time.monotonic() - start)

    async with aiohttp.ClientSession() as session:
        await ask(session, impatient=False)
        await asyncio.gather(*(ask(session, n % 2 == 1) for n in range(1, REQUESTS)))
    caches = [await asyncio.wait_for(server.free.get(), 60) for _ in range(CACHES)]

    for prompt, answer in answers:
        pages, tokens = pages_of(prompt), list(prompt)
        for version in answer["versions"]:
            pages, token = decode_step(weights_of(version), pages, len(tokens) - 1, tokens[-1])
            tokens.append(int(token))
        if tokens != prompt + answer["tokens"]:
            sys.exit(f"The answer to {prompt} is wrong")
    versions = {version for _, answer in answers for version in answer["versions"]}
    print(f"{len(answers)} answers are right, from {len(versions)} versions of the weights")
    print(f"{REQUESTS - len(answers)} requests were cancelled, and {len(caches)} caches are free")


async def serve(server: Server, port: int | None) -> None:
    app = web.Application()
    app.router.add_post("/generate", server.generate)
    runner = web.AppRunner(app, handler_cancellation=True)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", port or 0).start()
        url = f"http://127.0.0.1:{runner.addresses[0][1]}/generate"
        print(f"Serving on {url}", flush=True)
        async with asyncio.TaskGroup() as tasks:
            swapping = tasks.create_task(server.swap_weights())
            if port is None:
                await try_out(server, url)
                swapping.cancel()
    finally:
        await runner.cleanup()


def train(secret: str) -> None:
    parent = os.getppid()
    with jax_xhost.Publisher("127.0.0.1:0", secret=secret, name="trainer") as publisher:
        print(publisher.address, flush=True)
        for version in itertools.takewhile(lambda _: os.getppid() == parent, itertools.count(1)):
            publisher.publish(weights_of(version), version=version)
            time.sleep(0.05)


def prefill(secret: str) -> None:
    with jax_xhost.listen("127.0.0.1:0", secret=secret, name="prefill") as listener:
        print(listener.address, flush=True)
        with listener.accept() as link, contextlib.suppress(jax_xhost.PeerError):
            while True:  # Until the server has gone.
                link.send(pages_of(link.receive(timeout=math.inf).result()))


@contextlib.contextmanager
def job(role: str, secret: str) -> Iterator[subprocess.Popen[str]]:
    command, env = [sys.executable, __file__, "--role", role], {"JAX_XHOST_SECRET": secret}
    with subprocess.Popen(
        command, env=os.environ | env, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        try:
            yield process
        finally:
            process.terminate()


def address_of(process: subprocess.Popen[str]) -> str:
    assert process.stdout
    return process.stdout.readline().strip() or sys.exit("A job has failed to start")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--port", type=int, help="serve on this port of 127.0.0.1, until Ctrl-C")
    parser.add_argument("--role", choices=["train", "prefill"], help="be one of the other jobs")
    args = parser.parse_args()
    secret = os.environ.get("JAX_XHOST_SECRET") or secrets.token_hex(16)
    if args.role:
        return {"train": train, "prefill": prefill}[args.role](secret)
    with (
        job("train", secret) as trainer,
        job("prefill", secret) as prefiller,
        jax_xhost.Subscriber(address_of(trainer), secret=secret, name="server") as subscriber,
        jax_xhost.connect(address_of(prefiller), secret=secret, name="server") as link,
        contextlib.suppress(KeyboardInterrupt),
    ):
        asyncio.run(serve(Server(subscriber, link), args.port))


if __name__ == "__main__":
    main()
