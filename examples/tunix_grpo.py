"""Tunix's GRPOLearner trains a small Qwen3, and two other jobs generate its rollouts.

    python examples/tunix_grpo.py [--lora] [--kill]

It needs `pip install '.[tunix]'`, and downloads nothing. The trainer shards the model over four
devices with FSDP. One sampler uses tensor parallelism over two, and the other has one device. The
task is to repeat the prompt's last letter. Lines marked `# Added` are all that Tunix alone would
not need. Here the trainer starts the samplers. On a cluster a scheduler would, with `--connect`.
"""

import argparse
import os
import secrets
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax
import tiny_qwen
import tunix

import jax_xhost.tunix  # Added

TRAINER_DEVICES = 4
SAMPLER_DEVICES = (2, 1)
PROMPTS, GENERATIONS, TOKENS = 4, 8, 6  # In a step, for a prompt, and in a completion.


def sampler(address: str, lora: bool) -> None:
    mesh = tiny_qwen.mesh(fsdp=1, tp=jax.device_count())
    rollout = tiny_qwen.rollout(tiny_qwen.model(mesh, seed=1, lora=lora))  # Any weights will do.
    jax_xhost.tunix.serve(rollout, address, secret=os.environ["JAX_XHOST_SECRET"])  # Added


def make_engine(steps: int, lora: bool) -> Any:
    mesh = tiny_qwen.mesh(fsdp=TRAINER_DEVICES, tp=1)
    secret = os.environ["JAX_XHOST_SECRET"]  # Added
    remote = jax_xhost.tunix.rollout_engine("127.0.0.1:0", secret=secret, batch_size=8)  # Added
    config = tunix.ClusterConfig(
        role_to_mesh={tunix.Role.ACTOR: mesh, tunix.Role.ROLLOUT: mesh},
        rollout_engine=remote,  # Added
        rollout_config=tunix.RolloutConfig(
            max_prompt_length=4, max_tokens_to_generate=TOKENS, return_logprobs=True
        ),
        training_config=tunix.RLTrainingConfig(
            actor_optimizer=optax.adam(0.01), max_steps=steps, eval_every_n_steps=steps
        ),
        gc_collect_after_weight_sync=False,
    )
    actor = tiny_qwen.model(mesh, lora=lora)
    return tunix.RLEngine(actor=actor, tokenizer=tiny_qwen.Tokenizer(), cluster_config=config)


def reward(prompts: list[str], completions: list[str], **_: object) -> list[float]:
    pairs = zip(prompts, completions, strict=True)
    return [completion.count(prompt[-1]) / TOKENS for prompt, completion in pairs]


def trainer(steps: int, lora: bool, kill: bool) -> None:
    engine, random = make_engine(steps, lora), np.random.default_rng(0)
    means: list[float] = []

    def start_sampler(devices: int) -> subprocess.Popen[bytes]:
        command = [sys.executable, __file__, "--connect", engine.rollout.address]
        environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
        return subprocess.Popen(command + ["--lora"] * lora, env=environment)

    def report(rewards: Any, **_: object) -> dict[str, Any]:
        means.append(float(np.mean(rewards)))
        samplers = len(engine.rollout.samplers())
        print(f"step {len(means)}: reward {means[-1]:.2f}, samplers {samplers}", flush=True)
        return {}

    def batches() -> Iterator[dict[str, Any]]:
        for step in range(steps):
            if kill and step == steps // 2:
                print("killing both samplers, and starting a new one", flush=True)
                for job in jobs:
                    job.kill()
                jobs.append(start_sampler(1))
            prompts = [
                f"{random.integers(100)}{random.choice(list('abc'))}" for _ in range(PROMPTS)
            ]
            yield {"prompts": np.array(prompts)}

    algorithm = tunix.GRPOConfig(num_generations=GENERATIONS, beta=0.0)
    learner = tunix.GRPOLearner(engine, algorithm, reward_fns=reward, metric_fns=[report])
    jobs = [start_sampler(devices) for devices in SAMPLER_DEVICES]
    try:
        learner.train(batches())
    finally:
        for job in jobs:
            job.kill()
            job.wait()
    print(f"The mean reward went from {np.mean(means[:5]):.2f} to {np.mean(means[-5:]):.2f}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=40, help="of training (default: 40)")
    parser.add_argument("--lora", action="store_true", help="train only LoRA adapters")
    parser.add_argument("--kill", action="store_true", help="kill the samplers halfway")
    parser.add_argument("--connect", metavar="HOST:PORT", help="be a sampler; set JAX_XHOST_SECRET")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    if args.connect and "JAX_XHOST_SECRET" not in os.environ:
        parser.error("--connect needs the trainer's secret in the variable JAX_XHOST_SECRET")
    jax.config.update("jax_platforms", "cpu")  # Three jobs on one machine would fight for its GPUs.
    if args.connect:
        sampler(args.connect, args.lora)
    else:
        os.environ.setdefault("JAX_XHOST_SECRET", secrets.token_hex(16))
        jax.config.update("jax_num_cpu_devices", TRAINER_DEVICES)
        trainer(args.steps, args.lora, args.kill)


if __name__ == "__main__":
    main()
