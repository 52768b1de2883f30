"""How to declare a message, or a part of one, so that `_codec` can check it."""

import dataclasses
import typing
from typing import TypeVar

_Class = TypeVar("_Class")


class ProtocolError(Exception):
    """A peer has sent what no correct peer would."""


@typing.dataclass_transform(frozen_default=True)
def record(cls: type[_Class]) -> type[_Class]:
    return dataclasses.dataclass(frozen=True, slots=True)(cls)


def require(condition: object, what: str) -> None:
    if not condition:
        raise ProtocolError(what)
