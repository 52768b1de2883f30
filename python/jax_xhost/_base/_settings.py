"""Settings: what `configure()` was given, else the environment, else the defaults."""

import dataclasses
import difflib
import functools
import ipaddress
import logging
import numbers
import operator
import os
import re
from collections.abc import Callable, Iterable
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
    encrypt: bool = False
    ports: tuple[int, ...] = ()  # Empty for any.
    advertise: str | None = None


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


def _switch(value: object, name: str) -> bool:
    word = str(value).strip().lower()
    if word not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError(f"{name} is {value!r}; use 1 or 0, or True or False")
    return word in ("1", "true", "yes", "on")


def _ports(value: object, name: str) -> tuple[int, ...]:
    several = isinstance(value, Iterable) and not isinstance(value, str | bytes)
    text = ",".join(map(str, value)) if several else str(value)  # type: ignore[call-overload]
    ports: dict[int, None] = {}
    for item in re.sub(r"\s*-\s*", "-", text).replace(",", " ").split():
        match = re.fullmatch(r"([0-9]{1,5})(?:[-:]([0-9]{1,5}))?", item)
        first, last = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
        if not 0 < first <= last <= 65535:
            raise ValueError(
                f"{name} is {value!r}; use ports from 1 to 65535, as in '7001-7016' or '7001,7005'"
            )
        ports |= dict.fromkeys(range(first, last + 1))
    return tuple(ports)


def _host(value: object, name: str) -> str | None:
    host = _text(value, name).removeprefix("[").removesuffix("]").strip().lower()
    try:
        usable = not ipaddress.ip_address(host).is_unspecified
    except ValueError:
        usable = bool(re.fullmatch(r"(?![0-9.]+$)[a-z0-9_.-]{0,253}", host))
    if not usable:
        raise ValueError(
            f"{name} is {value!r}; use the host name or address that peers can dial, without a "
            f"port (JAX_XHOST_PORTS sets those)"
        )
    return host or None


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
    "encrypt": _switch,
    "ports": _ports,
    "advertise": _host,
}
_configured: dict[str, Any] = {}

_PREFIX = "JAX_XHOST_"
_KNOWN = [*map(str.upper, _FROM_ENVIRONMENT), "LOG", "PJRT_PLUGIN", "SECRET"]
_KNOWN += ["NCCL_COMMUNICATORS", "NCCL_IDLE_SECONDS", "NCCL_MAX_CTAS"]
_READ_ELSEWHERE = _PREFIX + "BENCH_", _PREFIX + "TEST_"


@functools.cache  # So each name warns once.
def _warn_if_unknown(name: str) -> None:
    if name.removeprefix(_PREFIX) not in _KNOWN and not name.startswith(_READ_ELSEWHERE):
        [nearest] = difflib.get_close_matches(name[len(_PREFIX) :].upper(), _KNOWN, 1, 0)
        logger.warning(
            "%a is not a setting, and is ignored; did you mean %s?", name, _PREFIX + nearest
        )


def _read(configured: dict[str, Any], fields: Iterable[str]) -> Settings:
    values = dict(configured)
    for field in fields:
        name = _PREFIX + field.upper()
        if field not in values and (text := os.environ.get(name, "").strip()):
            values[field] = _FROM_ENVIRONMENT[field](text, name)
    settings = Settings(**values)
    if settings.encrypt and settings.transport == "rdma":
        raise ValueError(
            "the transport 'rdma' cannot be encrypted; set JAX_XHOST_TRANSPORT=tcp, or "
            "JAX_XHOST_ENCRYPT=0 on a network that you trust"
        )
    return settings


@functools.cache
def current() -> Settings:
    """The environment is read at first use, and again after `configure()` or `shutdown()`."""
    if level := os.environ.get("JAX_XHOST_LOG", "").strip():
        _apply_log_level(level)
    for name in list(os.environ):
        if name.upper().startswith(_PREFIX):
            _warn_if_unknown(name)
    return _read(_configured, _FROM_ENVIRONMENT)


def parse(**given: object) -> dict[str, Any]:
    """The arguments of `configure()`."""
    checks: dict[str, Callable[[Any, str], Any]] = _FROM_ENVIRONMENT | {"timeout": parse_timeout}
    return {name: checks[name](value, name) for name, value in given.items() if value is not None}


def update(values: dict[str, Any]) -> None:
    if values.get("encrypt") or values.get("transport") == "rdma":
        _read(_configured | values, ["encrypt", "transport"])  # They exclude each other.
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


def parse_integer(value: Any, rule: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{rule}, not {value!r}")
    return operator.index(value)


def split_address(address: str) -> tuple[str, int]:
    """The host and port of "host:port" or "[host]:port"."""
    host, colon, port = _text(address, "the address").removeprefix("tcp://").rpartition(":")
    host, port = host.strip(), port.strip()
    bracketed = host.startswith("[") and host.endswith("]")
    if not colon or not port.isdecimal() or int(port) > 65535 or (":" in host and not bracketed):
        raise ValueError(f"the address is {address!r}; write 'host:port' or '[::1]:port'")
    return host[1:-1].strip() if bracketed else host, int(port)
