"""Cuts a call of `generate` into batches for the samplers, and joins their outputs again."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tunix.rl.rollout.base_rollout import RolloutConfig, RolloutOutput

# The fields of a RolloutConfig that concern one request. The others set a rollout up.
_REQUEST_FIELDS = (
    "beam_size",
    "eos_tokens",
    "max_prompt_length",
    "max_response_length",
    "max_tokens_to_generate",
    "num_logprobs",
    "return_logits",
    "return_logprobs",
    "return_routed_experts",
    "temperature",
    "top_k",
    "top_p",
)
_PROMPTS, _LENGTHS = "left_padded_prompt_tokens", "prompt_lengths"


def config_for_batch(config: RolloutConfig, call: int, first_row: int) -> dict[str, Any]:
    """Each batch gets its own seed, or copies of a prompt in two batches would complete alike."""
    seed = 0 if config.seed is None else config.seed
    if isinstance(seed, jax.Array) and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
        seed = jax.random.key_data(seed)
    words = [int(word) % 2**64 for word in np.ravel(seed)]
    (drawn,) = np.random.SeedSequence(words, spawn_key=(call, first_row)).generate_state(1)
    # As Python values and lists, whether they were given as NumPy values or as tuples.
    fields = {name: np.asarray(getattr(config, name)).tolist() for name in _REQUEST_FIELDS}
    return fields | {"seed": int(drawn) >> 1}  # JAX takes only a seed that fits into an int32.


def fields_of(output: RolloutOutput) -> dict[str, Any]:
    """An output as text and NumPy arrays, which a message can hold."""
    fields: dict[str, Any] = {}
    for name in (field.name for field in dataclasses.fields(output)):
        if (value := getattr(output, name)) is None:
            fields[name] = None
        elif name == "text":
            fields[name] = [str(text) for text in value]
        elif name in (_PROMPTS, _LENGTHS):
            fields[name] = np.asarray(value)
        else:
            fields[name] = [None if row is None else np.asarray(row) for row in value]
    return fields


def check_rows(fields: dict[str, Any], rows: slice) -> None:
    """A batch with a row too few or too many would shift all later ones to other prompts."""
    asked = rows.stop - rows.start
    for name, value in fields.items():
        unasked = value is None or (name == "logits" and not value)  # Tunix leaves those empty.
        if not unasked and len(value) != asked:
            raise RuntimeError(
                f"a sampler's rollout has returned {len(value)} rows of {name} for {asked} "
                f"prompts; it must return one for each"
            )


def join(batches: Sequence[dict[str, Any]], pad_id: int) -> RolloutOutput:
    """The output of all batches, in their order. It has the fields that all of them have."""
    fields: dict[str, Any] = {}
    for name in batches[0]:
        parts = [batch[name] for batch in batches]
        if any(part is None for part in parts):
            fields[name] = None
        elif name == _PROMPTS:  # A batch with a prompt above max_prompt_length is wider.
            width = max(part.shape[1] for part in parts)
            fields[name] = np.concatenate(
                [
                    np.pad(part, ((0, 0), (width - part.shape[1], 0)), constant_values=pad_id)
                    for part in parts
                ]
            )
        elif name == _LENGTHS:
            fields[name] = np.concatenate(parts)
        else:
            fields[name] = list(itertools.chain.from_iterable(parts))
    return RolloutOutput(**fields)
