"""Saves a version as a safetensors file, which is whole or not there."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from jax_xhost._base import _compat
from jax_xhost._publishing._protocol._messages import Contents
from jax_xhost.cli._arguments import CommandError
from jax_xhost.cli._checkpoints import _format


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write to. If the block ends well, that file takes the place of `path`.

    A path that cannot be written is refused at once, and so before any long work.
    """
    try:
        target = path.resolve()  # A symbolic link stays one.
        if target.exists() and not target.is_file():
            raise CommandError(f"{path} is not a regular file; name one, as in weights.safetensors")
        with tempfile.TemporaryDirectory(prefix=".jax-xhost-", dir=target.parent) as folder:
            draft, model = Path(folder, "draft"), Path(folder, "model")
            model.touch()  # It has the permissions of any new file.
            yield draft
            shutil.copymode(target if target.exists() else model, draft)
            with draft.open("rb") as file:
                os.fsync(file.fileno())
            draft.replace(target)
    except (OSError, safetensors.SafetensorError) as error:
        why = getattr(error, "strerror", None) or error
        raise CommandError(f"cannot write {path}, which is unchanged: {why}") from None


def write(path: Path, leaves: dict[str, Any], version: int, contents: Contents) -> None:
    """`leaves` are host values and PRNG keys, by path. Callables are left out."""
    tensors, metadata, types = {}, {}, {}
    kinds = {leaf.path: leaf.kind for leaf in contents.leaves}  # As they were published.
    for name, leaf in leaves.items():
        if isinstance(leaf, jax.Array):
            types[name] = _format.KEY + _compat.key_name(leaf.dtype)
            tensors[name] = np.asarray(jax.random.key_data(leaf), order="C")
        elif isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind not in "SUMm":
            tensors[name] = _tensor(name, leaf)
            if kinds[name] in _format.HOST_TENSORS:
                types[name] = _format.HOST_TENSORS[kinds[name]]
        elif not callable(leaf):
            types[name], metadata[name] = _format.encode_value(leaf)

    for name in leaves:
        reserved = name == ("__metadata__" if name in tensors else _format.ENTRY)
        if reserved or name.encode(errors="replace").decode() != name:
            raise CommandError(
                f"a safetensors file cannot have a leaf named {name!r}; rename it, or leave it out "
                f"with --only"
            )
    metadata[_format.ENTRY] = json.dumps({"version": version, "types": types})
    safetensors.numpy.save_file(tensors, path, metadata)


def _tensor(name: str, leaf: Any) -> np.ndarray[Any, Any]:
    if leaf.dtype.newbyteorder("=") not in _format.DTYPES.values():
        raise CommandError(
            f"{name!r} has dtype {leaf.dtype}, which safetensors lacks; publish it as another, or "
            f"leave it out with --only"
        )
    return np.asarray(leaf, order="C")
