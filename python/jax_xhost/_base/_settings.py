"""Settings: what `configure()` was given, else the environment, else the defaults."""

import dataclasses
import functools
import logging
import numbers
import os
from collections.abc import Callable
from typing import Any

from jax_xhost._base import _abi

logger = logging.getLogger("jax_xhost")


@dataclasses.dataclass(frozen=True)
class Settings:
    transport: str = "auto"
    interface: str | None = None
    timeout: float = 600.0
    staging: str = "auto"
    stripes: int = 0  # As in the C ABI: 0 is automatic and -1 is none.


def _text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {value!r}")
    return value.strip()


def _transport(value: object, name: str) -> str:
    transport = _text(value, name).lower()
    if transport not in ("auto", "shm", "tcp", "rdma"):
        raise ValueError(
            f"{name} is {value!r}; use 'auto', 'shm', 'tcp' or 'rdma'. (It is for host memory; "
            f"GPU arrays go over NCCL unless they are staged.)"
        )
    return transport


def _staging(value: object, name: str) -> str:
    if (staging := _text(value, name).lower()) not in ("auto", "always"):
        raise ValueError(f"{name} is {value!r}; use 'auto' or 'always'")
    return staging


def _interface(value: object, name: str) -> str | None:
    interface = _text(value, name).removeprefix("[").removesuffix("]").strip()
    if not interface.isprintable():
        raise ValueError(f"{name} is {value!r}; use an interface's name or address")
    return "127.0.0.1" if interface.lower() == "localhost" else interface or None


def parse_timeout(value: object, name: str = "timeout", polls: bool = False) -> float:
    """With `polls` it is the limit of one wait, which may be 0."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds or math.inf, not {value!r}")
    if not (float(value) > 0 or (polls and value == 0)):
        raise ValueError(f"{name} is {value!r}; use a positive number of seconds, or math.inf")
    return float(value)


def _timeout_text(value: str, name: str) -> float:
    try:
        return parse_timeout(float(value.lower().removesuffix("s")), name)
    except ValueError:
        raise ValueError(f"{name} is {value!r}; use a positive number of seconds, or inf") from None


def _stripes(value: str, name: str) -> int:
    if value.lower() == "auto":
        return 0
    if not value.isdecimal() or int(value) > _abi.MAX_STRIPES:
        raise ValueError(f"{name} is {value!r}; use 'auto' or 0 to {_abi.MAX_STRIPES}")
    return int(value) or -1


def _apply_log_level(value: str) -> None:
    level = int(value) if value.isdecimal() else logging.getLevelNamesMapping().get(value.upper())
    if level is None:
        raise ValueError(f"JAX_XHOST_LOG is {value!r}; use debug, info, warning or error")
    logger.setLevel(level)
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(levelname)s %(name)s: %(message)s"))
        logger.addHandler(handler)


_FROM_ENVIRONMENT: dict[str, Callable[[str, str], Any]] = {
    "transport": _transport,
    "interface": _interface,
    "timeout": _timeout_text,
    "staging": _staging,
    "stripes": _stripes,
}
_configured: dict[str, Any] = {}


@functools.cache
def current() -> Settings:
    """The environment is read at first use, and again after `configure()` or `shutdown()`."""
    values = dict(_configured)
    for field, parse in _FROM_ENVIRONMENT.items():
        name = f"JAX_XHOST_{field.upper()}"
        if field not in values and (text := os.environ.get(name, "").strip()):
            values[field] = parse(text, name)
    if level := os.environ.get("JAX_XHOST_LOG", "").strip():
        _apply_log_level(level)
    return Settings(**values)


def parse(**given: object) -> dict[str, Any]:
    """The arguments of `configure()`."""
    checks: dict[str, Callable[[Any, str], Any]] = _FROM_ENVIRONMENT | {"timeout": parse_timeout}
    return {name: checks[name](value, name) for name, value in given.items() if value is not None}


def update(values: dict[str, Any]) -> None:
    _configured.update(values)
    current.cache_clear()


def timeout_or_default(timeout: object, polls: bool = False) -> float:
    return current().timeout if timeout is None else parse_timeout(timeout, polls=polls)


def parse_tag(tag: object) -> bytes:
    if tag is None:
        return b""
    if not isinstance(tag, str):
        raise TypeError(f"tag must be a string, not {type(tag).__name__}; pass str(tag)")
    try:
        encoded = tag.encode()
    except UnicodeEncodeError:
        raise ValueError(f"the tag {tag[:50]!a} is not valid Unicode; use plain text") from None
    if (size := len(encoded)) > _abi.MAX_TAG_BYTES:
        raise ValueError(f"the tag has {size} bytes; shorten it to at most {_abi.MAX_TAG_BYTES}")
    return encoded


def split_address(address: str) -> tuple[str, int]:
    """The host and port of "host:port" or "[host]:port"."""
    host, colon, port = _text(address, "the address").removeprefix("tcp://").rpartition(":")
    host, port = host.strip(), port.strip()
    bracketed = host.startswith("[") and host.endswith("]")
    if not colon or not port.isdecimal() or int(port) > 65535 or (":" in host and not bracketed):
        raise ValueError(f"the address is {address!r}; write 'host:port' or '[::1]:port'")
    return host[1:-1].strip() if bracketed else host, int(port)
