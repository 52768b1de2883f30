"""Reads a safetensors file, or a folder of shards, into arrays that take its size once."""

import contextlib
import io
import json
import math
import os
import re
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors

from jax_xhost.cli._arguments import MIB, CommandError, byte_bar
from jax_xhost.cli._checkpoints import _format

_ALIGNMENT = 64  # JAX adopts memory that is aligned so, and copies any other.
_READ_BYTES = 64 * MIB  # Between two updates of the bar.
_MAX_INDEX_BYTES = 64 * MIB


class _Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Checkpoint:
    """Making one checks every file's header and length, and reads no tensor.

    Attributes:
        version: The one that `pull` saved, or else 0.
        size: Of its tensors, in bytes.
    """

    def __init__(self, path: Path) -> None:
        self.version = 0
        self._values: dict[str, Any] = {}
        self._tensor_types: dict[str, str] = {}  # Of those that are no plain arrays.
        self._stamps: dict[Path, tuple[int, ...]] = {}  # From before each header was read.
        with _reading(path):
            shards = _shards(path)
        self._tensors = {file: self._read_header(file) for file in shards}
        self.size = sum(tensor.size for tensors in self._tensors.values() for tensor in tensors)

        homes: dict[str, Path] = {}
        for file, tensors in self._tensors.items():
            for tensor in tensors:
                if (other := homes.setdefault(tensor.name, file)) != file:
                    raise CommandError(f"{tensor.name!r} is in both {other} and {file}; keep one")
            if missing := shards[file] - {tensor.name for tensor in tensors}:
                raise CommandError(
                    f"the index puts {min(missing)!r} in {file}, which lacks it; copy the index "
                    f"and the shards from one checkpoint"
                )

    def _read_header(self, path: Path) -> list[_Tensor]:
        """The file's tensors, in the order of their bytes."""
        tensors = []
        with _reading(path):
            self._stamps[path] = _stamp(path.stat())
        with _reading(path), safetensors.safe_open(path, "numpy") as file:
            for name in file.offset_keys():
                header = file.get_slice(name)
                if (code := header.get_dtype()) not in _format.DTYPES:
                    raise CommandError(
                        f"{name!r} in {path} has dtype {code}, which cannot be served"
                    )
                tensors.append(_Tensor(name, tuple(header.get_shape()), _format.DTYPES[code]))
            metadata = file.metadata() or {}
        if _format.ENTRY in metadata:
            try:
                self._read_metadata(metadata)
            except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
                raise CommandError(
                    f"the host values in {path} are damaged; pull it again"
                ) from None
        return tensors

    def _read_metadata(self, metadata: dict[str, str]) -> None:
        entry = json.loads(metadata[_format.ENTRY])
        self.version = int(entry["version"])
        for name, kind in entry["types"].items():
            if kind.startswith(_format.KEY) or kind in _format.HOST_TENSORS.values():
                self._tensor_types[name] = kind
            else:
                self._values[name] = _format.decode_value(kind, metadata[name])

    def load(self) -> dict[str, Any]:
        """The leaves, by path.

        The library's own readers would keep a file's mapped pages, or a copy of a tensor, beside
        the arrays. It has checked that the tensors follow each other up to the file's end, so they
        are read from there straight into their memory.
        """
        leaves = dict(self._values)
        with byte_bar("reading", self.size) as bar, jax.enable_x64():
            for path, tensors in self._tensors.items():
                with _reading(path), path.open("rb") as file:
                    self._check_unchanged(path, file)
                    file.seek(-sum(tensor.size for tensor in tensors), os.SEEK_END)
                    for tensor in tensors:
                        values = _read_tensor(file, tensor, bar.update)
                        kind = self._tensor_types.get(tensor.name, "")
                        leaves[tensor.name] = _as_leaf(values, kind, path)
                    self._check_unchanged(path, file)
        return leaves

    def _check_unchanged(self, path: Path, file: io.BufferedReader) -> None:
        if _stamp(os.fstat(file.fileno())) != self._stamps[path]:
            raise CommandError(f"{path} has changed while it was being read; try again")


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _as_leaf(values: np.ndarray[Any, Any], kind: str, path: Path) -> Any:
    if kind in _format.HOST_TENSORS.values():
        return values[()] if kind == _format.HOST_TENSORS["scalar"] else values
    array = jax.device_put(values, may_alias=True)
    if not kind:
        return array
    try:
        return jax.random.wrap_key_data(array, impl=kind.removeprefix(_format.KEY))
    except (TypeError, ValueError) as error:
        raise CommandError(f"cannot restore the PRNG keys in {path}: {error}") from None


def _read_tensor(
    file: io.BufferedReader, tensor: _Tensor, count: Callable[[int], object]
) -> np.ndarray[Any, Any]:
    room = np.empty(tensor.size + _ALIGNMENT, np.uint8)
    data = room[-room.ctypes.data % _ALIGNMENT :][: tensor.size]
    for start in range(0, tensor.size, _READ_BYTES):
        piece = data[start : start + _READ_BYTES]
        if file.readinto(piece.data) != len(piece):
            raise OSError("it became shorter while it was being read")
        count(len(piece))
    return data.view(tensor.dtype).reshape(tensor.shape)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror or error}") from None
    except MemoryError:
        raise CommandError(f"there is not enough memory for {path}") from None
    except safetensors.SafetensorError as error:
        raise CommandError(
            f"{path} is truncated, or is no safetensors file ({error}); copy it again"
        ) from None


def _shards(path: Path) -> dict[Path, set[str]]:
    """The checkpoint's files, each with the tensors that an index says it has."""
    if stat.S_ISDIR(path.stat().st_mode):
        indexes = sorted(path.glob("*.safetensors.index.json"))
        found = indexes or sorted(path.glob("*.safetensors"))
        if len(found) != 1:
            kind = "*.safetensors.index.json" if indexes else "*.safetensors"
            raise CommandError(
                f"{path} has {len(found)} files named {kind}{'' if indexes else ', and no index'}; "
                f"name the file or the index to serve"
            )
        [path] = found
        if re.search(r"-\d+-of-(?!0*1\.)\d+\.safetensors$", path.name):
            raise CommandError(f"{path} is one of several shards, and its folder has no index")
    return _read_index(path) if path.suffix.lower() == ".json" else {path: set()}


def _read_index(path: Path) -> dict[Path, set[str]]:
    if path.stat().st_size > _MAX_INDEX_BYTES:
        raise CommandError(f"{path} has over {_MAX_INDEX_BYTES} bytes, too many for an index")
    try:
        index = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CommandError(f"the index {path} is not JSON: {error}") from None
    homes = index.get("weight_map") if isinstance(index, dict) else None
    if not homes or not isinstance(homes, dict) or set(map(type, homes.values())) != {str}:
        raise CommandError(f'the index {path} has no "weight_map" from tensors to their files')

    shards: dict[Path, set[str]] = {}
    for name, home in homes.items():
        shards.setdefault(Path(home), set()).add(name)
    for home in shards:
        if home.is_absolute() or ".." in home.parts:
            raise CommandError(f"the index {path} names {str(home)!r}, outside its folder")
        if not (path.parent / home).is_file():
            raise CommandError(
                f"the shard {str(home)!r} is missing; copy it into the folder of its index, {path}"
            )
    return {path.parent / home: names for home, names in shards.items()}
