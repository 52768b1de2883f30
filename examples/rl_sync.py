"""A trainer pushes GPT-2 to two sampler jobs. One is killed, restarts and catches up.

    python examples/rl_sync.py [model.safetensors]

The three are separate JAX jobs with different meshes, joined only by links. The trainer's tree is
scanned and float32; a sampler's has a list of layers, fused, in bfloat16. Each sampler's logits are
compared with those from converting in one process. Here the trainer starts the samplers, and kills
one. On a cluster a scheduler would, each with `--connect`.
"""

import argparse
import contextlib
import os
import secrets
import subprocess
import sys

import gpt2
import gpt2_trees
import jax
import numpy as np

import jax_xhost

TRAINER_DEVICES, SAMPLER_DEVICES = 4, [2, 1]
STEPS, KILL_AT, RESTART_AT = 5, 2, 4
PATIENCE = 120.0  # Seconds after which a silent job counts as gone.
PROMPT = np.array([464, 3139, 286, 4881, 318])  # "The capital of France is"
convert_at_once = jax.jit(gpt2_trees.to_sampler)


def sampler(path: str, address: str) -> None:
    """Knows its own sharding and the trainer's address, and nothing else about the trainer."""
    weights = gpt2_trees.zeros_for_sampler(path)
    step, pointers = 0, gpt2.pointers(weights)
    with jax_xhost.connect(address, secret=os.environ["LINK_SECRET"], timeout=PATIENCE) as link:
        while step < STEPS:
            weights, step = link.receive((weights, step)).result()
            if gpt2.pointers(weights) != pointers:
                sys.exit("The sampler's weights have moved")
            # A real sampler would generate here, and send back its rollouts.
            link.send(gpt2_trees.logits(weights, PROMPT))


def trainer(path: str) -> None:
    params = gpt2_trees.load_for_trainer(path)
    train_step = jax.jit(lambda p: jax.tree.map(lambda w: w * 0.999, p), donate_argnums=0)
    secret = secrets.token_hex(16)
    jobs: dict[int, subprocess.Popen[bytes]] = {}
    links: dict[int, jax_xhost.Link] = {}

    def start_sampler(number: int) -> None:
        devices = str(SAMPLER_DEVICES[number])
        jobs[number] = subprocess.Popen(
            [sys.executable, __file__, path, "--connect", listener.address],
            env=os.environ | {"LINK_SECRET": secret, "JAX_NUM_CPU_DEVICES": devices},
        )
        cleanup.callback(jobs[number].kill)
        links[number] = cleanup.enter_context(listener.accept(timeout=PATIENCE))

    with contextlib.ExitStack() as cleanup:
        listener = cleanup.enter_context(jax_xhost.listen("127.0.0.1:0", secret=secret))
        start_sampler(0)
        start_sampler(1)
        for step in range(1, STEPS + 1):
            params = train_step(params)
            if step == KILL_AT:
                jobs[1].kill()
                jobs[1].wait()
            if step == RESTART_AT:
                start_sampler(1)
            push(params, step, links)
        if len(links) != len(jobs) or any(job.wait(PATIENCE) for job in jobs.values()):
            sys.exit("A sampler failed")


def convert(state: tuple[gpt2_trees.Tree, int]) -> tuple[gpt2_trees.Tree, int]:
    params, step = state
    return gpt2_trees.to_sampler(params), step


def push(params: gpt2_trees.Tree, step: int, links: dict[int, jax_xhost.Link]) -> None:
    """Sends to every sampler, and drops from `links` those that have gone."""

    def drop(number: int, error: jax_xhost.TransferError) -> None:
        print(f"step {step}: sampler {number} is gone ({type(error).__name__})", flush=True)
        links.pop(number).close()

    sends = {}
    for number, link in list(links.items()):
        try:
            sends[number] = link.send((params, step), convert=convert, timeout=PATIENCE)
        except jax_xhost.TransferError as error:
            drop(number, error)
    expected = gpt2_trees.logits(convert_at_once(params), PROMPT)
    for number, send in sends.items():
        try:
            send.wait()
            found = links[number].receive(np.empty_like(expected), timeout=PATIENCE).result()
        except jax_xhost.TransferError as error:
            drop(number, error)
            continue
        if not np.array_equal(found, expected):
            sys.exit(f"The sampler's logits are off by up to {abs(found - expected).max()}")
        best = f"token {found.argmax()} leads with {found.max():.5f}"
        print(f"step {step}: sampler {number} has the trainer's logits; {best}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("weights", nargs="?", help=f"a safetensors file (default: {gpt2.MODEL})")
    parser.add_argument("--connect", metavar="HOST:PORT", help="be a sampler; set LINK_SECRET")
    args = parser.parse_args()
    if args.connect and "LINK_SECRET" not in os.environ:
        parser.error("--connect needs the trainer's secret in the variable LINK_SECRET")
    jax.config.update("jax_platforms", "cpu")  # Three jobs on one machine would fight for its GPUs.
    if args.connect:
        sampler(gpt2.find(args.weights), args.connect)
    else:
        jax.config.update("jax_num_cpu_devices", TRAINER_DEVICES)
        trainer(gpt2.find(args.weights))


if __name__ == "__main__":
    main()
