"""Trains GPT-2, and measures what a history saves a sampler and costs the trainer.

The two are separate jobs, in network namespaces that a link of limited rate joins, so this needs
root. The trainer has its bfloat16 weights split by columns over four devices. The sampler has each
layer's matrices split by rows over two, and the rest on both. Each version is published twice, with
and without a history, and every element that the sampler gets is compared between the two.
"""

import argparse
import collections
import contextlib
import itertools
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gpt2
import gpt2_training
import gpt2_trees
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from gpt2_trees import Tree
from huggingface_hub import hf_hub_download
from tqdm import tqdm

import jax_xhost
from jax_xhost._publishing._publisher import history_bytes
from jax_xhost.cli._arguments import count
from jax_xhost.cli.bench import _network
from jax_xhost.cli.bench._method import Unavailable

HISTORY = 8
DEVICES = {"trainer": 4, "sampler": 2}
LINK_PORT, PLAIN_PORT, HISTORY_PORT = 7000, 7001, 7002  # The namespace has no other users.
WHOLE, ONE_BEHIND, TWO_BEHIND = "whole", "one step behind", "two steps behind"


def sampler(args: argparse.Namespace, secret: str) -> None:
    """Answers each order with the seconds and the bytes that it took."""
    sets = {WHOLE: 1, ONE_BEHIND: 1, TWO_BEHIND: 2}  # Two are fetched into in turn.
    buffers = {
        name: collections.deque(gpt2_trees.zeros_for_sampler(args.weights) for _ in range(number))
        for name, number in sets.items()
    }
    with (
        jax_xhost.connect(f"{args.host}:{LINK_PORT}", secret=secret) as link,
        jax_xhost.Subscriber(f"{args.host}:{PLAIN_PORT}", secret=secret) as plain,
        jax_xhost.Subscriber(f"{args.host}:{HISTORY_PORT}", secret=secret) as patched,
    ):
        while name := link.receive("").result():
            subscriber, before = plain if name == WHOLE else patched, jax_xhost.stats()
            start = time.perf_counter()
            buffers[name].append(subscriber.fetch(buffers[name].popleft()).result())
            seconds, after = time.perf_counter() - start, jax_xhost.stats()
            if after["repaired"] or (
                name != WHOLE and _differ(buffers[name][-1], buffers[WHOLE][0])
            ):
                sys.exit("A fetch of changes has gone wrong")
            link.send((seconds, after["bytes_received"] - before["bytes_received"]))


def _differ(ours: Tree, theirs: Tree) -> int:
    """The number of elements, in all shards, whose bits do."""
    return sum(
        int(np.count_nonzero(np.array(a.data).view(np.uint16) != np.array(b.data).view(np.uint16)))
        for x, y in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True)
        for a, b in zip(x.addressable_shards, y.addressable_shards, strict=True)
    )


def train(args: argparse.Namespace) -> None:
    """Saves the bfloat16 weights after the warm-up, and after each further step."""
    params, total = gpt2_trees.load_for_trainer(args.weights), args.warm_up + args.steps
    steps = itertools.islice(gpt2_training.steps(params, args.vocabulary), total)
    convert = jax.jit(gpt2_trees.to_sampler)
    for step, (params, _) in enumerate(tqdm(steps, total=total, unit="step", disable=None), 1):
        if path := _files(args).get(step):
            leaves = enumerate(jax.tree.leaves(convert(params)))
            safetensors.numpy.save_file({str(i): np.asarray(x) for i, x in leaves}, path)


def _files(args: argparse.Namespace) -> dict[int, Path]:
    """By step, where the versions are that are measured."""
    steps = range(args.warm_up, args.warm_up + args.steps + 1)
    return {step: args.folder / f"step-{step}.safetensors" for step in steps}


def versions(args: argparse.Namespace) -> Iterator[Any]:
    structure = jax.tree.structure(gpt2_trees.zeros_for_sampler(args.weights))
    for path in _files(args).values():
        leaves = safetensors.numpy.load_file(path)
        yield jax.tree.unflatten(structure, [leaves[str(i)] for i in range(len(leaves))])


def _by_columns(weights: Any) -> Any:
    places = jax.tree.map(lambda x: gpt2.split(x.shape, jax.devices(), [-1]).sharding, weights)
    return jax.block_until_ready(jax.device_put(weights, places))


def _joined(weights: Tree) -> Any:
    flat = np.concatenate([np.array(x).ravel() for x in jax.tree.leaves(weights)])
    return flat[: flat.size - flat.size % jax.device_count()]


class Trainer:
    def __init__(self, args: argparse.Namespace, secret: str, stack: contextlib.ExitStack) -> None:
        self._args, self._numbers = args, itertools.count()
        self._plain, self._remembering = (
            stack.enter_context(
                jax_xhost.Publisher(f"{args.host}:{port}", secret=secret, history=n)
            )
            for port, n in [(PLAIN_PORT, 0), (HISTORY_PORT, HISTORY)]
        )
        with jax_xhost.listen(f"{args.host}:{LINK_PORT}", secret=secret) as listener:
            self._link = stack.enter_context(listener.accept())

    def run(self) -> None:
        recent: collections.deque[Any] = collections.deque(maxlen=2)

        def trained() -> Iterator[Any]:
            for weights in versions(self._args):
                recent.append(_by_columns(weights))
                yield recent[-1]

        rate = f"at {self._args.link_rate} Mbit/s"
        self._time_fetches(f"Training, {rate}", trained(), ONE_BEHIND, TWO_BEHIND)
        leaves = jax.tree.leaves(recent[0])
        size, elements = sum(x.nbytes for x in leaves), sum(x.size for x in leaves)
        print(f"  the last step changed {_differ(*recent) / elements:.2%} of {elements} elements")
        print(f"  the history takes {history_bytes(self._remembering) / size:.1%} of a snapshot")

        # From here on, two versions take turns.
        inverted = _by_columns(jax.tree.map(lambda x: (~x.view("uint16")).view(x.dtype), recent[1]))
        sparse, dense, rounds = list(recent), [inverted, recent[1]], self._args.steps
        self._time_fetches(f"Every element changes, {rate}", dense * 2, ONE_BEHIND)
        print(f"  the history takes {history_bytes(self._remembering) / size:.1%} of a snapshot")
        _network.lift_limit()
        seconds = self._time_fetches("The last step, with no limit", sparse * rounds, ONE_BEHIND)
        print(f"  a whole fetch would be as fast at {8 * size / seconds / 1e9:.0f} Gbit/s")
        self._time_fetches("Every element changes, with no limit", dense * rounds, ONE_BEHIND)
        self._link.send("")
        self._time_publishing("Publishing the last step", sparse, 2 * rounds)
        joined = [_by_columns({"all": _joined(weights)}) for weights in sparse]
        self._time_publishing("Publishing the same elements as one leaf", joined, 2 * rounds)
        self._time_publishing("Publishing when every element changes", dense, 2 * rounds)
        jax_xhost.digest(inverted)
        start = time.perf_counter()
        for _ in range(rounds):
            jax_xhost.digest(inverted)
        print(f"digest: {rounds * size / (time.perf_counter() - start) / 1e9:.1f} GB/s on one core")

    def _time_fetches(self, title: str, trees: Any, *names: str) -> float:
        """Prints medians, and returns the seconds of the first name."""
        samples = collections.defaultdict(list)
        for weights in trees:
            for publisher in self._plain, self._remembering:
                publisher.publish(weights, version=next(self._numbers))
            _outwait_readers(weights)
            for name in WHOLE, *names:
                self._link.send(name)
                samples[name].append(self._link.receive((0.0, 0)).result())
        print(title)
        medians = {}
        for name, each in samples.items():
            times, sizes = zip(*each[2 if name == TWO_BEHIND else 1 :], strict=True)
            seconds, size = medians[name] = statistics.median(times), statistics.median(sizes)
            whole_seconds, whole_size = medians[WHOLE]
            print(
                f"  {name:<17} {1e3 * seconds:6.0f} ms ({1e3 * min(times):.0f} to "
                f"{1e3 * max(times):.0f}), {whole_seconds / seconds:5.2f} times as fast; "
                f"{size / 1e6:6.2f} MB, 1/{whole_size / size:.1f} "
                f"(at worst 1/{whole_size / max(sizes):.1f})"
            )
        return float(medians[names[0]][0])

    def _time_publishing(self, title: str, pair: list[Any], rounds: int) -> None:
        """Each lasts until the trainer can overwrite its weights."""
        copy = jax.jit(lambda x, _: jax.tree.map(jnp.copy, x), donate_argnums=1, keep_unused=True)
        spare = [jax.tree.map(jnp.copy, pair[0])]
        ways: dict[str, Callable[[Any], object]] = {
            "one copy": lambda x: spare.append(copy(x, spare.pop())),
            "history=0": lambda x: self._plain.publish(x, version=next(self._numbers)),
            f"history={HISTORY}": lambda x: self._remembering.publish(
                x, version=next(self._numbers)
            ),
        }
        times = collections.defaultdict(list)
        for weights in itertools.islice(itertools.cycle(pair), rounds + 1):
            for name, way in ways.items():
                start = time.perf_counter()
                way(weights)
                _outwait_readers(weights)
                times[name].append(time.perf_counter() - start)
        print(title)
        for name, each in times.items():
            seconds, unit = statistics.median(each[1:]), statistics.median(times["one copy"][1:])
            print(f"  {name:<17} {1e3 * seconds:6.1f} ms, {seconds / unit:.2f} copies")


_donate = jax.jit(lambda weights: weights, donate_argnums=0)


def _outwait_readers(weights: Tree) -> None:
    """As a training step would, by donating them."""
    weights.update(jax.block_until_ready(_donate(weights)))


def launch(args: argparse.Namespace) -> None:
    args.weights = gpt2.find(args.weights)
    env = os.environ | {"JAX_XHOST_SECRET": secrets.token_hex(16), "JAX_XHOST_TRANSPORT": "tcp"}
    with _network.two_hosts(args.link_rate) as hosts, contextlib.ExitStack() as stack:
        args.folder = args.folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if not all(path.exists() for path in _files(args).values()):
            args.vocabulary = args.vocabulary or Path(hf_hub_download(gpt2.MODEL, "vocab.json"))
            args.folder.mkdir(parents=True, exist_ok=True)
            train(args)
        common = [*sys.argv, f"--weights={args.weights}", f"--folder={args.folder}"]
        jobs = []
        for host, role in zip(hosts, DEVICES, strict=True):
            own = [f"--role={role}", f"--host={hosts[0].address}"]
            jobs.append(subprocess.Popen([*host.enter, sys.executable, *common, *own], env=env))
            stack.callback(jobs[-1].kill)
        if any(job.wait() for job in jobs):
            sys.exit("The benchmark has failed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--weights", metavar="FILE", help=f"in safetensors (default: those of {gpt2.MODEL})")
    add("--vocabulary", type=Path, metavar="FILE", help="the model's vocab.json")
    add("--folder", type=Path, help="keeps the trained versions, so that the next run trains none")
    add("--link-rate", type=count, default=1000, metavar="MBIT", help="(default: 1000)")
    add("--warm-up", type=count, default=10, metavar="STEPS", help="(default: 10)")
    add("--steps", type=count, default=HISTORY, help=f"that are measured (default: {HISTORY})")
    add("--role", choices=list(DEVICES), help=argparse.SUPPRESS)
    add("--host", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be at least 2, to be two steps behind")
    jax.config.update("jax_platforms", "cpu")
    if not args.role:
        try:
            return launch(args)
        except Unavailable as reason:
            sys.exit(f"The benchmark cannot run here: {reason}")
    jax.config.update("jax_num_cpu_devices", DEVICES[args.role])
    if args.role == "sampler":
        return sampler(args, os.environ["JAX_XHOST_SECRET"])
    with contextlib.ExitStack() as stack:
        Trainer(args, os.environ["JAX_XHOST_SECRET"], stack).run()


if __name__ == "__main__":
    main()
