"""Publishing's messages, changed a little at random."""

import json
import typing

from jax_xhost._publishing._protocol import _codec, _messages

ODD_NUMBERS = [-1, 0, 1, 2, 2**70, 0.0, -1.5, float("nan")]
ODD_VALUES = [*ODD_NUMBERS, None, True, "", "a", "\ud800", [], [[]], {}]


def spoilt(message, dice):
    """The message's bytes, with one part changed and sometimes under another message's name."""
    name, fields = json.loads(_codec.encode(message))
    if dice.random() < 0.1:
        name = dice.choice(typing.get_args(_messages.Message)).__name__
    return json.dumps([name, _mutated(fields, dice)]).encode()


def _mutated(value, dice):
    """Parsed JSON with one part changed, dropped or repeated."""
    if type(value) is not list or not value or dice.random() < 0.1:
        near = [value + 1, value - 1] if type(value) is int else []
        alike = [odd for odd in ODD_VALUES if type(odd) is type(value)]
        return dice.choice(ODD_VALUES + 8 * near + 8 * alike)
    at = dice.randrange(len(value))
    changed = [_mutated(value[at], dice)]
    return value[:at] + dice.choices([changed, [], [value[at]] * 2], [8, 1, 1])[0] + value[at + 1 :]
