"""Lets a Tunix trainer generate in other jobs. It needs `pip install 'jax-xhost[tunix]'`.

The trainer passes `rollout_engine(...)` to Tunix's `ClusterConfig`, and each sampler calls `serve`.
"""

import importlib.metadata

# Tunix changes its hooks from one release to the next. pyproject.toml names the same version.
_SUPPORTED = "0.1.8"
_CURE = "pip install 'jax-xhost[tunix]', with Python 3.12 or later"

try:
    _installed = importlib.metadata.version("google-tunix")
except importlib.metadata.PackageNotFoundError:
    raise ModuleNotFoundError(f"jax_xhost.tunix needs Tunix: {_CURE}", name="tunix") from None
if _installed != _SUPPORTED:
    raise ImportError(
        f"jax_xhost.tunix supports google-tunix {_SUPPORTED}, but {_installed} is installed: "
        f"{_CURE}"
    )

from jax_xhost.tunix._engine import RemoteRollout, rollout_engine  # noqa: E402
from jax_xhost.tunix._sampler import serve  # noqa: E402

__all__ = ["RemoteRollout", "rollout_engine", "serve"]
