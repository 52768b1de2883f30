"""The trainer's end: a Tunix rollout engine whose work is done by samplers in other jobs."""

import contextlib
import dataclasses
import functools
import itertools
import math
import numbers
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tunix.rl.rollout.base_rollout import BaseRollout, RolloutConfig, RolloutOutput

from jax_xhost import listen
from jax_xhost.tunix import _batches
from jax_xhost.tunix import _messages as m
from jax_xhost.tunix._arguments import check_seconds, with_port
from jax_xhost.tunix._pool import SamplerPool
from jax_xhost.tunix._weights import WeightSource


@dataclasses.dataclass(frozen=True)
class _Settings:
    address: str
    secret: str | bytes = dataclasses.field(repr=False)  # Programs log their ClusterConfig.
    batch_size: int | None
    timeout: float | None
    answer_timeout: float
    weights_port: int
    memory: str


def rollout_engine(
    address: str,
    *,
    secret: str | bytes,
    batch_size: int | None = None,
    timeout: float | None = None,
    answer_timeout: float = 600.0,
    weights_port: int = 0,
    memory: str = "device",
) -> Callable[..., "RemoteRollout"]:
    """Returns a value for Tunix's `ClusterConfig(rollout_engine=...)` that generates in other jobs.

    Those jobs call `serve`, and may join, die and come back during training. Every process of the
    trainer calls this. Nothing listens until Tunix's `RLEngine` is made.

    Args:
        address: "host:port", on which process 0 listens for samplers. Port 0 picks a free one.
        secret: At least 16 random characters, known to the samplers.
        batch_size: The most sequences that a sampler is given at once. By default each call's
            prompts are shared evenly, so the batches' shapes change with the number of samplers.
        timeout: The most seconds to wait for a sampler to join when there is none, or `math.inf`.
            By default it is the configured timeout.
        answer_timeout: The most seconds that a sampler may take over one batch, or over fetching
            the weights, compilation included. After that it counts as lost.
        weights_port: The port on which the weights are published. With LoRA, the next port is used
            too. By default free ones are picked. Samplers are told which.
        memory: Where the published copy of the trained weights is kept: "device" or "host".
    """
    if batch_size is not None and not (isinstance(batch_size, numbers.Integral) and batch_size > 0):
        raise ValueError(f"batch_size is {batch_size!r}; pass an integer above 0, or None")
    if not (isinstance(weights_port, numbers.Integral) and 0 <= weights_port < 65535):
        raise ValueError(f"weights_port is {weights_port!r}; pass a port, or 0 for a free one")
    if timeout is not None:
        check_seconds("timeout", timeout)
    check_seconds("answer_timeout", answer_timeout)
    settings = _Settings(address, secret, batch_size, timeout, answer_timeout, weights_port, memory)
    return functools.partial(RemoteRollout, settings)


class RemoteRollout(BaseRollout):
    """The engine that Tunix makes from `rollout_engine`'s result. It is `RLEngine.rollout`.

    Tunix calls its methods. In a trainer of one process, several threads may generate at once.

    Attributes:
        address: What samplers pass to `serve`, with the real port if 0 was asked for.
    """

    def __init__(
        self,
        settings: _Settings,
        *,
        rollout_actor: Any,
        tokenizer: Any,
        mesh: Any,
        rollout_config: RolloutConfig,
    ) -> None:
        del mesh  # Each sampler has its own.
        self._batch_size, self._tokenizer = settings.batch_size, tokenizer
        self._calls = itertools.count()
        self._updating = threading.Lock()  # Tunix may update from any thread that generates.
        with contextlib.ExitStack() as opened:
            listener = opened.enter_context(listen(settings.address, secret=settings.secret))
            self.address: str = listener.address
            self._weights = WeightSource(
                rollout_actor,
                rollout_config.data_type,
                with_port(settings.address, settings.weights_port),
                settings.secret,
                settings.memory,
            )
            opened.callback(self._weights.close)
            self._pool = SamplerPool(listener, settings.timeout, settings.answer_timeout)
            opened.callback(self._pool.close)
            self._announce()
            self._opened = opened.pop_all()

    def samplers(self) -> list[str]:
        """Returns the names of the samplers that have joined and fetched weights.

        The engine learns of changes only while Tunix generates or updates the weights.
        """
        return self._pool.names()

    def generate(
        self,
        prompts: Sequence[str] | None,
        rollout_config: RolloutConfig,
        *,
        prompt_token_ids: Sequence[Any] | None = None,
    ) -> RolloutOutput:
        """Has the samplers complete the prompts with the latest weights, and keeps their order.

        Args:
            prompts: The prompts as text, or `None` if they are given as tokens.
            rollout_config: How to sample. Each batch gets a seed that is derived from its `seed`.
            prompt_token_ids: The prompts as rows of tokens, without padding.

        Raises:
            TransferTimeout: There was no sampler, and none has joined in time.
            TransferError: Samplers were lost again and again.
            RuntimeError: A sampler's rollout has raised an error, which this one quotes, or has
                not returned one row for each prompt.
        """
        if (prompts is None) == (prompt_token_ids is None):
            raise ValueError("pass either prompts or prompt_token_ids")
        if isinstance(prompts, str):
            prompts = [prompts]
        texts = None if prompts is None else [_as_text(prompt) for prompt in prompts]
        tokens = None if prompt_token_ids is None else [np.asarray(r) for r in prompt_token_ids]
        call, batches = next(self._calls), self._cut(len(texts or tokens or ()))
        requests = [
            m.Generate(
                prompts=texts and texts[rows],
                prompt_token_ids=tokens and tokens[rows],
                config=_batches.config_for_batch(rollout_config, call, rows.start),
            )
            for rows in batches
        ]
        outputs = self._pool.run(requests)
        for rows, fields in zip(batches, outputs, strict=True):
            _batches.check_rows(fields, rows)
        return _batches.join(outputs, self.pad_id())

    def get_per_token_logps(
        self, prompt_tokens: jax.Array, completion_tokens: jax.Array
    ) -> jax.Array:
        """Has the samplers compute the log-probability of each token of the completions.

        Args:
            prompt_tokens: A row for each sequence, padded on the left.
            completion_tokens: A row for each sequence, padded on the right.
        """
        prompts, completions = np.asarray(prompt_tokens), np.asarray(completion_tokens)
        batches = self._cut(len(prompts))
        outputs = self._pool.run([m.Score(prompts[rows], completions[rows]) for rows in batches])
        for rows, logps in zip(batches, outputs, strict=True):
            _batches.check_rows({"log-probabilities": logps}, rows)
        return jnp.asarray(np.concatenate(outputs))

    def update_params(self, params: Any, filter_types: Any = None) -> None:
        """Publishes new weights, and returns without waiting for the samplers to fetch them.

        Args:
            params: The actor's `nnx.LoRAParam` state if it has any, and else its `nnx.Param` state.
            filter_types: Tunix's filter for those, which is not needed.
        """
        self._pool.check_open()
        if jax.tree.leaves(params):  # With offload_to_cpu, Tunix also passes the state of model().
            with self._updating:
                self._weights.publish(params)
                self._announce()

    def pad_id(self) -> int:
        """Returns the tokenizer's padding token."""
        return int(self._tokenizer.pad_id())

    def eos_id(self) -> int:
        """Returns the tokenizer's token for the end of a sequence."""
        return int(self._tokenizer.eos_id())

    def model(self) -> None:
        """Returns `None`, from which Tunix learns that it must pass on every update."""

    def close(self) -> None:
        """Stops listening, and makes `serve` return in the samplers that have joined."""
        self._opened.close()

    def _announce(self) -> None:
        weights = self._weights
        self._pool.announce(
            m.Sync(weights.version, weights.port, weights.base_port, self.pad_id(), self.eos_id())
        )

    def _cut(self, rows: int) -> list[slice]:
        if not rows:
            raise ValueError("there are no prompts; pass at least one")
        size = self._batch_size or math.ceil(rows / max(self._pool.count(), 1))
        return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]


def _as_text(prompt: object) -> str:
    if not isinstance(prompt, str):
        raise TypeError(
            f"a prompt is of type {type(prompt).__name__}; pass a str, so decode bytes and apply "
            f"the chat template to conversations"
        )
    return str(prompt)  # Tunix passes NumPy's subclass.
