"""A sampler's end: it answers a trainer's requests with a Tunix rollout."""

import contextlib
import logging
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from tunix.rl.rollout.base_rollout import BaseRollout, RolloutConfig

from jax_xhost import Link, MismatchError, Transfer, TransferError, connect
from jax_xhost.tunix import _agreement, _batches
from jax_xhost.tunix import _messages as m
from jax_xhost.tunix._arguments import check_seconds
from jax_xhost.tunix._weights import WeightSink

logger = logging.getLogger("jax_xhost")


def serve(
    rollout: BaseRollout,
    address: str,
    *,
    secret: str | bytes,
    name: str | None = None,
    timeout: float | None = None,
    idle_timeout: float = 600.0,
) -> None:
    """Generates for a trainer that uses `rollout_engine`, and returns when that has closed.

    Every process of this job calls it. If the trainer dies or drops this sampler, it joins again.

    Args:
        rollout: A Tunix rollout, such as a `VanillaRollout`. Its model has the same parameters as
            the trainer's, with any sharding and any values. They are overwritten in place.
        address: The trainer's "host:port".
        secret: The secret that the trainer was given.
        name: What the trainer calls this sampler. By default, process 0's "host:pid".
        timeout: The most seconds to wait to be admitted, and for a transfer to make progress, or
            `math.inf`. By default it is the configured timeout.
        idle_timeout: Seconds without a request after which the sampler joins again, in case the
            trainer's host has vanished.

    Raises:
        TransferTimeout: No trainer has admitted it in time.
        PeerError: The trainer's secret differs.
        MismatchError: The model's parameters differ from the trainer's in path, shape or dtype.
        ValueError: Its pad or eos token differs from the trainer's, or only the trainer uses LoRA.
    """
    check_seconds("idle_timeout", idle_timeout)
    if not isinstance(rollout, BaseRollout) or not isinstance(model := rollout.model(), nnx.Module):
        raise TypeError(
            f"rollout is a {type(rollout).__name__}; pass a Tunix rollout whose model() is an "
            f"nnx.Module, such as a VanillaRollout"
        )
    while True:
        with (
            connect(address, secret=secret, timeout=timeout, name=name) as link,
            contextlib.closing(WeightSink(model, address, secret, name, timeout)) as weights,
        ):
            try:
                return _Server(rollout, model, link, weights, timeout).run(idle_timeout)
            except MismatchError:
                raise
            except (TransferError, TimeoutError) as error:
                logger.warning("lost the trainer at %s, and will join again: %s", address, error)


class _Server:
    """Serves on one link."""

    def __init__(
        self,
        rollout: BaseRollout,
        model: Any,
        link: Link,
        weights: WeightSink,
        timeout: float | None,
    ) -> None:
        self._rollout, self._model, self._link = rollout, model, link
        self._weights, self._timeout = weights, timeout

    def run(self, idle_timeout: float) -> None:
        incoming = self._receive()
        while True:
            request = _wait_for_request(incoming, idle_timeout)
            if isinstance(request, m.Stop):
                return
            # While this request is open, the next receive ends only with Stop or with the link.
            incoming = self._receive()
            if isinstance(request, m.Sync):
                self._sync(request, incoming)
            else:
                with _mesh_of(self._model):
                    answer = self._compute(request)
                self._send(answer)

    def _receive(self) -> Transfer:
        incoming = self._link.receive(sharding="host", timeout=math.inf)
        incoming.future()  # If it is abandoned, its error goes there, and not to the user's log.
        return incoming

    def _send(self, answer: m.Answer) -> None:
        # If the trainer has gone, the next receive tells whether it closed or was lost.
        with contextlib.suppress(TransferError):
            self._link.send(m.encode(answer), timeout=self._timeout).wait()

    def _sync(self, request: m.Sync, incoming: Transfer) -> None:
        try:
            self._check_tokenizer(request)
            try:
                version = self._weights.fetch(request, incoming)
            finally:  # A fetch that fails has also used up the arrays that the rollout holds.
                self._rollout.update_params(nnx.state(self._model, nnx.Param))
        except Exception as error:
            if isinstance(error, MismatchError):
                error.add_note(
                    "Build the sampler's model as the trainer's is built. To sample in another "
                    "dtype, set data_type in the trainer's RolloutConfig."
                )
            self._send(_answer_with(error))
            # After a fetch that only broke off, the trainer says Stop or drops this sampler.
            if isinstance(error, MismatchError) or not isinstance(error, TransferError):
                raise
        else:
            self._send(m.Answer(version))

    def _check_tokenizer(self, request: m.Sync) -> None:
        own = int(self._rollout.pad_id()), int(self._rollout.eos_id())
        if own != (trainers := (request.pad_id, request.eos_id)):
            raise ValueError(
                f"the sampler's pad and eos tokens are {own}, and the trainer's {trainers}; give "
                f"both the same tokenizer"
            )

    def _compute(self, request: m.Generate | m.Score) -> m.Answer:
        try:
            if isinstance(request, m.Score):
                tokens = jnp.asarray(request.prompt_tokens), jnp.asarray(request.completion_tokens)
                return m.Answer(np.asarray(self._rollout.get_per_token_logps(*tokens)))
            ids = request.prompt_token_ids
            output = self._rollout.generate(
                request.prompts,
                RolloutConfig(**request.config),
                **({} if ids is None else {"prompt_token_ids": ids}),
            )
            return m.Answer(_batches.fields_of(output))
        except Exception as error:
            logger.exception("the rollout has failed, and the trainer is told so")
            return _answer_with(error)


def _wait_for_request(incoming: Transfer, seconds: float) -> Any:
    """Returns in all processes or in none, since one that went on alone would hang in the model."""
    failure: Exception | None = None
    try:
        data = incoming.result(timeout=seconds)
    except TransferError as error:
        failure = error
    except TimeoutError:
        failure = TimeoutError(f"it has sent no request for {seconds:g} s")
    if any(_agreement.highest([failure is not None])):
        raise failure or TransferError("another process of this job has lost it")
    return m.decode(data)


def _mesh_of(model: Any) -> contextlib.AbstractContextManager[Any]:
    """Tunix's models shard their activations only inside `with mesh:`, as Tunix runs them."""
    shardings = (leaf.sharding for leaf in jax.tree.leaves(nnx.state(model, nnx.Param)))
    meshes: Iterator[Any] = (s.mesh for s in shardings if isinstance(s, jax.NamedSharding))
    return next(meshes, contextlib.nullcontext())


def _answer_with(error: Exception) -> m.Answer:
    return m.Answer(error=f"{type(error).__name__}: {error}")
