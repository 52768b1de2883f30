"""`jax.distributed`'s key-value store, as the core and links use it."""

import time

import jax

from jax_xhost._base import _compat


class JobStore:
    """It does not keep JAX's client alive, so `jax.distributed.shutdown()` can destroy that."""

    def put(self, key: str, value: str) -> None:
        _compat.store_client().key_value_set(key, value, allow_overwrite=True)

    def try_get(self, key: str) -> str | None:
        try:
            return str(_compat.store_client().key_value_try_get(key))
        except jax.errors.JaxRuntimeError as error:
            if "NOT_FOUND" in str(error):
                return None
            raise

    def get(self, key: str, deadline: float) -> str | None:
        """Waits for the key until `time.monotonic()` passes the deadline. Ctrl-C interrupts it."""
        pause = 0.001
        while (value := self.try_get(key)) is None and time.monotonic() < deadline:
            time.sleep(pause)
            pause = min(2 * pause, 0.02)
        return value

    def delete(self, key: str) -> None:
        _compat.store_client().key_value_delete(key)


class EpochStore(JobStore):
    """Shows a session only the peers that have called `shutdown()` as often as this process has.

    Each process overwrites its one entry, so the store does not grow.
    """

    def __init__(self, epoch: int) -> None:
        self._epoch = epoch

    def put(self, key: str, value: str) -> None:
        super().put(key, f"{self._epoch} {value}")

    def try_get(self, key: str) -> str | None:
        epoch, _, value = (super().try_get(key) or "-1").partition(" ")
        if int(epoch) > self._epoch:
            return (
                f"gone: it has called shutdown() {epoch} times and this process {self._epoch} "
                f"times; processes that go on talking must call it equally often"
            )
        return value if int(epoch) == self._epoch else None


def coordinator_host() -> str | None:
    address = _compat.coordinator_address()
    if address is None:
        return None
    # gRPC allows a scheme in front, as in dns:///host:port.
    return address.rpartition(":")[0].rpartition("/")[2].strip("[] ")
