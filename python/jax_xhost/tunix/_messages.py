"""What a trainer and a sampler say to each other on their link.

The trainer sends a request, and the sampler sends one answer to each but `Stop`. Weights do not
take this way: `Sync` tells the sampler to fetch them from the trainer's publishers.
"""

import dataclasses
from typing import Any, TypeAlias

import numpy as np
from flax import serialization
from numpy.typing import NDArray

_PROTOCOL = 1


@dataclasses.dataclass(frozen=True)
class Sync:
    """Asks the sampler to fetch weights that are no older than `version`."""

    version: int
    weights_port: int
    base_port: int | None  # With LoRA, where the weights that are not trained are published.
    pad_id: int
    eos_id: int


@dataclasses.dataclass(frozen=True)
class Generate:
    """Asks for completions of either `prompts` or `prompt_token_ids`."""

    prompts: list[str] | None
    prompt_token_ids: list[NDArray[Any]] | None
    config: dict[str, Any]  # Fields of Tunix's RolloutConfig.


@dataclasses.dataclass(frozen=True)
class Score:
    """Asks for the log-probability of each token of the completions."""

    prompt_tokens: NDArray[Any]
    completion_tokens: NDArray[Any]


@dataclasses.dataclass(frozen=True)
class Stop:
    """Says that the trainer has closed."""


@dataclasses.dataclass(frozen=True)
class Answer:
    """The version that was fetched, the fields of a RolloutOutput, or log-probabilities."""

    value: Any = None
    error: str | None = None


Request: TypeAlias = Sync | Generate | Score | Stop
Encoded: TypeAlias = NDArray[np.uint8]
_KINDS = {kind.__name__: kind for kind in (Sync, Generate, Score, Stop, Answer)}


def encode(message: Request | Answer) -> Encoded:
    """Makes one array of a message, since a link takes only 1 MiB of Python values in a call."""
    tree = {"protocol": _PROTOCOL, "kind": type(message).__name__, "fields": vars(message)}
    return np.frombuffer(serialization.msgpack_serialize(tree), np.uint8)


def decode(data: Any) -> Any:
    try:
        tree: Any = serialization.msgpack_restore(data.tobytes())
        if tree["protocol"] == _PROTOCOL:
            return _KINDS[tree["kind"]](**tree["fields"])
    except (AttributeError, LookupError, TypeError, ValueError):
        pass
    raise ValueError(
        "the other job sent a message that this one does not know; the trainer must use "
        "rollout_engine and the sampler serve, both from the same release of jax_xhost.tunix"
    )
