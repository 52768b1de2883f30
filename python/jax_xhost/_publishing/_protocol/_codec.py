"""Turns messages into JSON and back. This is the one place where a peer's message is checked.

A record travels as the list of its fields, and a message as its class's name and that list.
"""

import dataclasses
import functools
import json
import math
import types
import typing
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

from jax_xhost._publishing._protocol._messages import Message, ProtocolError

# What a tree's paths, or a fetch's paths and index, may take. It leaves room for the rest of the
# message within the 32 MiB that a process can pass on to the others of its job.
MAX_CONTENT_BYTES = 31 << 20
MAX_MESSAGE_BYTES = 32 << 20

_Reader: TypeAlias = Callable[[Any], Any]


def _fields(record: Any) -> list[Any]:
    return [getattr(record, name) for name in record.__slots__]


def encoded_size(content: object) -> int:
    """Of a record, or of a tuple of them."""
    return len(json.dumps(content, default=_fields))


def encode(message: Message) -> bytes:
    return json.dumps([type(message).__name__, message], default=_fields).encode()


def decode(data: bytes, expected: Any) -> Any:
    """The message, which is of the class or union `expected`. Raises only `ProtocolError`."""
    try:
        name, fields = json.loads(data)
        message = _readers(expected)[name](fields)
    except (ValueError, TypeError, KeyError, RecursionError):
        raise ProtocolError("a malformed or unexpected message") from None
    # It may be passed on, and our JSON can be several times as long as a peer's.
    if len(data) > MAX_CONTENT_BYTES // 8 and encoded_size(message) > MAX_CONTENT_BYTES + (1 << 16):
        raise ProtocolError("a message that is too large")
    return message


@functools.cache
def _readers(union: Any) -> dict[str, _Reader]:
    return {cls.__name__: _reader(cls) for cls in typing.get_args(union) or [union]}


def _checked(value: Any, valid: bool) -> Any:
    if not valid:
        raise TypeError
    return value


def _reader(kind: Any) -> _Reader:
    """A function that makes a value of this type from parsed JSON, or raises."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:  # Always a type or None.
        read = _reader(arguments[0])
        return lambda value: None if value is None else read(value)
    if origin is Literal:
        return lambda value: _checked(value, value in arguments)
    if origin is tuple:
        return _tuple_reader(arguments[0])
    if kind is float:
        return lambda value: _checked(value, type(value) is float and not math.isnan(value))
    if kind in (int, bool, str):
        return lambda value: _checked(value, type(value) is kind)
    readers = [_reader(field.type) for field in dataclasses.fields(kind)]

    def read_record(value: Any) -> Any:
        pairs = zip(readers, _checked(value, type(value) is list), strict=True)
        return kind(*[read(field) for read, field in pairs])

    return read_record


def _tuple_reader(item: Any) -> _Reader:
    if item in (int, str):  # There may be millions, so they are checked without a call for each.
        return lambda value: tuple(
            _checked(value, type(value) is list and set(map(type, value)) <= {item})
        )
    read = _reader(item)
    return lambda value: tuple(map(read, _checked(value, type(value) is list)))
