"""The weights' way from the trainer's model into a sampler's.

What is trained is published after every update. With LoRA, the rest of the model is published
once, by a second publisher, so a sampler needs no checkpoint and each update moves only adapters.
"""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jax_xhost import Publisher, Subscriber, Transfer, TransferError
from jax_xhost.tunix import _messages as m
from jax_xhost.tunix._arguments import port_of, with_port

_BASE = nnx.All(nnx.Param, nnx.Not(nnx.LoRAParam))
# How soon a sampler that waits for weights notices that the trainer has gone.
_POLL_SECONDS = 0.1


class WeightSource:
    """The trainer's end. It publishes the model's present weights as version 1."""

    def __init__(
        self, model: Any, dtype: Any, address: str, secret: str | bytes, memory: str
    ) -> None:
        def cast(params: Any) -> Any:
            return jax.tree.map(
                lambda x: x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x, params
            )

        self.version = 0
        self.base_port: int | None = None
        self._convert, self._memory = None if dtype is None else cast, memory
        adapters = nnx.state(model, nnx.LoRAParam)
        trained = adapters or nnx.state(model, nnx.Param)
        self._paths = _paths_of(trained)
        with contextlib.ExitStack() as opened:
            self._publisher = opened.enter_context(Publisher(address, secret=secret))
            self.port = port_of(self._publisher.address)
            if adapters:
                next_port = port_of(address) and self.port + 1
                base = opened.enter_context(Publisher(with_port(address, next_port), secret=secret))
                base.publish(
                    nnx.state(model, _BASE), version=1, convert=self._convert, memory="host"
                )
                self.base_port = port_of(base.address)
            self.publish(trained)
            self._opened = opened.pop_all()

    def publish(self, params: Any) -> None:
        if differing := _paths_of(params) ^ self._paths:
            raise ValueError(
                f"update_params takes the actor's nnx.LoRAParam state if it has any, and else its "
                f"nnx.Param state; these differ from that at {min(differing)}"
            )
        self._publisher.publish(
            params, version=self.version + 1, convert=self._convert, memory=self._memory
        )
        self.version += 1

    def close(self) -> None:
        """Abandons running fetches, or a frozen sampler would delay Tunix's last checkpoint."""
        # A publisher waits for its fetches unless an exception ends its `with` block.
        with contextlib.suppress(ConnectionAbortedError), self._opened:
            raise ConnectionAbortedError


def _paths_of(state: Any) -> set[str]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in leaves}


class WeightSink:
    """A sampler's end, for one link to one run of the trainer. It writes into `model` in place."""

    def __init__(
        self, model: Any, address: str, secret: str | bytes, name: str | None, timeout: float | None
    ) -> None:
        self._model, self._address, self._secret = model, address, secret
        self._name, self._timeout = name, timeout
        self._subscriber: Subscriber | None = None

    def fetch(self, sync: m.Sync, interruption: Transfer) -> int:
        """Returns the version that the model now has. It gives up once `interruption` has ended."""
        if self._subscriber is None:
            if sync.base_port is not None:
                with self._subscribe(sync.base_port) as base:
                    self._fetch(base, _BASE, 1, interruption)
            self._subscriber = self._subscribe(sync.weights_port)
        trained = nnx.Param if sync.base_port is None else nnx.LoRAParam
        return self._fetch(self._subscriber, trained, sync.version, interruption)

    def _subscribe(self, port: int) -> Subscriber:
        return Subscriber(with_port(self._address, port), secret=self._secret, name=self._name)

    def _fetch(
        self, subscriber: Subscriber, kind: Any, version: int, interruption: Transfer
    ) -> int:
        if not (weights := nnx.state(self._model, kind)):
            raise ValueError(
                "the trainer's model has weights of a kind that the sampler's lacks; if the "
                "trainer uses LoRA, apply the same LoRA to the sampler's model"
            )
        fetch = subscriber.fetch(weights, strict=True, at_least=version, timeout=self._timeout)
        try:
            # A fetch would outwait a dead trainer, and then take the weights of its next run.
            while not fetch.done(everywhere=True):
                if interruption.done(everywhere=True):
                    subscriber.close()
                    break
                with contextlib.suppress(TimeoutError, TransferError):
                    fetch.wait(timeout=_POLL_SECONDS)
            nnx.update(self._model, fetch.result())
        except TransferError as error:
            if error.dsts is not None:
                nnx.update(self._model, error.dsts)  # The next fetch needs memory to write into.
            raise
        assert fetch.version is not None
        return fetch.version

    def close(self) -> None:
        if self._subscriber:
            self._subscriber.close()
