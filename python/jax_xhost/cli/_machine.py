"""The versions, the hardware and the settings that a command runs with."""

import importlib.metadata
import os
import platform
import re
from pathlib import Path
from typing import Any

from jax_xhost._runtime import _lifecycle
from jax_xhost.cli._arguments import GIB, UsageError


def check_settings() -> dict[str, Any]:
    """What the library would choose here. A bad setting is refused before any process starts."""
    try:
        return _lifecycle.probe()
    except ValueError as error:
        raise UsageError(str(error)) from None


def describe(*optional_packages: str) -> dict[str, str]:
    versions = {name: _version(name) for name in ("jax-xhost", "jax", "jaxlib", *optional_packages)}
    packages = [f"{name} {version}" for name, version in versions.items() if version]
    models = re.findall(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return {
        "versions": ", ".join([*packages, f"Python {platform.python_version()}"]),
        "hardware": (
            f"{models[0] if models else 'CPU'} ({platform.machine()}), "
            f"{len(os.sched_getaffinity(0))} cores, {memory / GIB:.0f} GiB, "
            f"{platform.system()} {platform.release()}"
        ),
    }


def busy_ticks() -> tuple[int, int]:
    """Since boot: how long the cores were wanted, and how much of that a hypervisor withheld."""
    fields = Path("/proc/stat").read_text().split(maxsplit=9)[1:9]
    user, nice, system, _, _, irq, softirq, stolen = map(int, fields)
    return user + nice + system + irq + softirq + stolen, stolen


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
