"""Destinations that nobody can read."""

from typing import Any

from jax.sharding import Sharding


class Slot:
    """Device memory that can be received into once, and not read. See `recycle` and `reserve`.

    A transfer into a slot waits only for the work that was dispatched before the slot was made, so
    it runs while later computations do.
    """

    __slots__ = ("_array", "_dtype", "_shape", "_sharding", "_signature")

    _array: Any  # None once it is used.
    _signature: tuple[Any, ...]
    _shape: tuple[int, ...]
    _dtype: Any
    _sharding: Sharding

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("make slots with jax_xhost.recycle(arrays) or jax_xhost.reserve(specs)")

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array that it will become."""
        return self._shape

    @property
    def dtype(self) -> Any:
        """The dtype of the array that it will become."""
        return self._dtype

    @property
    def sharding(self) -> Sharding:
        """The sharding of the array that it will become."""
        return self._sharding

    def __repr__(self) -> str:
        used = ", used" if self._array is None else ""
        return f"Slot(shape={self.shape}, dtype={self.dtype}, sharding={self.sharding}{used})"

    def __array__(self, *args: object, **kwargs: object) -> Any:
        raise TypeError("a Slot cannot be read; pass it as dsts, and read the transfer's result")

    def __reduce__(self) -> Any:
        raise TypeError("a Slot stands for device memory and cannot be copied; reserve another")


def make_slot(array: Any, signature: tuple[Any, ...]) -> Slot:
    slot = object.__new__(Slot)
    slot._array, slot._signature = array, signature
    slot._shape, slot._dtype, slot._sharding = array.shape, array.dtype, array.sharding
    return slot
