"""A trainer publishes GPT-2 and never waits. One sampler is fast, one slow, and one is killed.

    python examples/rl_sync.py [model.safetensors]

The four are separate JAX jobs with different meshes. The trainer's tree is scanned and float32; a
sampler's has a list of layers, fused, in bfloat16. Each version comes with the logits from
converting it in one process, which the sampler's must equal. The trainer keeps a history, so after
its first fetch a sampler gets only the elements that have changed. Here the trainer starts the
samplers. On a cluster a scheduler would, each with `--connect`.
"""

import argparse
import itertools
import os
import secrets
import signal
import subprocess
import sys
import time

import gpt2
import gpt2_trees
import jax
import numpy as np

import jax_xhost

TRAINER_DEVICES = 4
SAMPLERS = {"fast": 2, "slow": 1, "killed": 1}  # With their numbers of devices.
HISTORY = 32  # Versions. A sampler that falls further behind gets whole ones.
FETCHES, SLOW_SECONDS = 3, 1.0
PATIENCE = 120.0  # Seconds after which a silent trainer counts as gone.
PROMPT = np.array([464, 3139, 286, 4881, 318])  # "The capital of France is"


def sampler(path: str, address: str, name: str) -> None:
    """Knows its own sharding and the trainer's address, and nothing else about the trainer."""
    weights, version = gpt2_trees.zeros_for_sampler(path), 0
    pointers = gpt2.pointers(weights)
    with jax_xhost.Subscriber(address, secret=os.environ["LINK_SECRET"]) as subscriber:
        for count in range(FETCHES):
            received = jax_xhost.stats()["bytes_received"]
            fetch = subscriber.fetch((weights, np.empty(0)), at_least=version + 1, timeout=PATIENCE)
            if name == "killed" and count == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            (weights, expected), version = fetch.result(), fetch.version or 0

            found = gpt2_trees.logits(weights, PROMPT)  # A real sampler would generate here.
            if not np.array_equal(found, expected) or gpt2.pointers(weights) != pointers:
                sys.exit("The sampler's logits are not the trainer's, or its weights have moved")
            print(
                f"{name} sampler: version {version} has the trainer's logits; token "
                f"{found.argmax()} leads with {found.max():.5f}; "
                f"{jax_xhost.stats()['bytes_received'] - received:,} bytes travelled",
                flush=True,
            )
            time.sleep(SLOW_SECONDS * (name == "slow"))


def convert(state: tuple[gpt2_trees.Tree, object]) -> tuple[gpt2_trees.Tree, object]:
    params, logits = state
    return gpt2_trees.to_sampler(params), logits


def trainer(path: str) -> None:
    params, secret = gpt2_trees.load_for_trainer(path), secrets.token_hex(16)
    # In place of training. Like a step of RL, it changes 1 or 2% of the bfloat16 weights.
    train_step = jax.jit(lambda p: jax.tree.map(lambda w: w * 0.9999, p), donate_argnums=0)
    convert_at_once = jax.jit(gpt2_trees.to_sampler)

    def start(name: str, devices: int) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            [sys.executable, __file__, path, "--connect", publisher.address, "--name", name],
            env=os.environ | {"LINK_SECRET": secret, "JAX_NUM_CPU_DEVICES": str(devices)},
        )

    with jax_xhost.Publisher("127.0.0.1:0", secret=secret, history=HISTORY) as publisher:
        jobs = {name: start(name, devices) for name, devices in SAMPLERS.items()}
        try:
            for step in itertools.count(1):
                params = train_step(params)
                logits = gpt2_trees.logits(convert_at_once(params), PROMPT)
                publisher.publish((params, logits), version=step, convert=convert)

                time.sleep(0.1)  # The rest of a step, which leaves the samplers a core.
                statuses = {name: job.poll() for name, job in jobs.items()}
                if statuses.get("killed") == -signal.SIGKILL:
                    print(f"trainer: a sampler was killed; step {step} goes on", flush=True)
                    del jobs["killed"]
                    jobs["restarted"] = start("restarted", 1)
                elif any(statuses.values()) or None not in statuses.values():
                    break
        finally:
            for job in jobs.values():
                job.kill()
    if any(job.wait() for job in jobs.values()):
        sys.exit("A sampler failed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("weights", nargs="?", help=f"a safetensors file (default: {gpt2.MODEL})")
    parser.add_argument("--connect", metavar="HOST:PORT", help="be a sampler; set LINK_SECRET")
    parser.add_argument("--name", default="fast", help="of the sampler: fast, slow or killed")
    args = parser.parse_args()
    if args.connect and "LINK_SECRET" not in os.environ:
        parser.error("--connect needs the trainer's secret in the variable LINK_SECRET")
    jax.config.update("jax_platforms", "cpu")  # Four jobs on one machine would fight for its GPUs.
    if args.connect:
        sampler(gpt2.find(args.weights), args.connect, args.name)
    else:
        jax.config.update("jax_num_cpu_devices", TRAINER_DEVICES)
        trainer(gpt2.find(args.weights))


if __name__ == "__main__":
    main()
