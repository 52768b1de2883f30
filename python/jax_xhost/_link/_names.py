"""What jobs call each other in errors, logs and statistics."""

import contextlib
import os
import socket
from pathlib import Path

from jax_xhost._base._errors import printable

MAX_NAME_LENGTH = 100


def parse_name(name: object) -> str:
    if name is None:
        return f"{socket.gethostname()}:{os.getpid()}"
    if not isinstance(name, str):
        raise TypeError(f"name must be a string such as 'sampler-3', not {type(name).__name__}")
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        raise ValueError(f"name must have 1 to {MAX_NAME_LENGTH} characters, not {len(name)}")
    return harmless_name(name)


def harmless_name(name: str) -> str:
    return printable(name, MAX_NAME_LENGTH)


def process_names(job: str, count: int) -> list[str]:
    return [job] if count == 1 else [f"process {rank} of {job}" for rank in range(count)]


def host_id() -> str:
    """Equal for processes on one host."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    return ""
