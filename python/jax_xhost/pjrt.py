"""Where C and C++ clients find the PJRT plugin and its header."""

from pathlib import Path

from jax_xhost import _native

__all__ = ["include_dir", "plugin_path"]


def plugin_path() -> Path:
    """The shared library that exports `GetPjrtApi`. It extends `JAX_XHOST_PJRT_PLUGIN`."""
    return Path(_native.__file__).with_name("libjax_xhost_pjrt.so")


def include_dir() -> Path:
    """The folder to pass with `-I`, for `#include <jax_xhost/extension.h>`."""
    return plugin_path().with_name("include")
