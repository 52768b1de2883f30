"""Versions that differ a little, and the digest as docs/changes.md defines it."""

import hashlib

import numpy as np

from harness.arrays import bits_of, pattern


def changed(values, share, seed):
    """A copy of the array in which about this share of the elements has other bits."""
    chosen = np.random.default_rng(seed).random(values.size) < share
    flips = pattern(values.size, values.dtype, seed).view(np.uint8).reshape(-1, values.itemsize)
    flips[:, 0] |= 1
    data = values.copy().reshape(-1).view(np.uint8).reshape(flips.shape)
    data[chosen] ^= flips[chosen]
    return data.reshape(-1).view(values.dtype).reshape(values.shape)


def _mix(x):
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


def reference_digest(values, type_text=None):
    """Of a NumPy array. It shares no code with the library."""
    text = type_text or " ".join([str(values.dtype), *map(str, values.shape)])
    start = int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "big")
    bits, flat = bits_of(values.dtype), np.ascontiguousarray(values).reshape(-1)
    words = flat.view(f"u{min(values.itemsize, 8)}").astype(np.uint64)
    if bits == 128:
        numbers = _mix(_mix(words[::2]) ^ words[1::2])
    else:
        numbers = _mix(words) if bits > 16 else words & np.uint64(2**bits - 1)
    group, place = np.divmod(np.arange(values.size, dtype=np.uint64), np.uint64(1024))
    keys = (_mix(group + np.uint64(1024)) | np.uint64(1)) * (_mix(place) | np.uint64(1))
    return (start + int(np.sum(keys * numbers, dtype=np.uint64))) % 2**64
