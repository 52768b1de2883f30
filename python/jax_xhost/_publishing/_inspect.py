"""Asks a publisher how it is doing. This makes no subscriber, and touches no device."""

import socket
import time

from jax_xhost._base import _settings
from jax_xhost._base._errors import PeerError, printable
from jax_xhost._link._addresses import address_to_dial
from jax_xhost._link._handshake import (
    GREETING_SECONDS,
    Credentials,
    authenticate_listener,
    parse_secret,
    secure,
)
from jax_xhost._link._wire import Steps, Wire
from jax_xhost._publishing._protocol import _codec
from jax_xhost._publishing._protocol import _messages as m


def status_of(address: str, secret: str | bytes) -> m.Status:
    """It tries once, and raises `PeerError` if that fails. The texts in the answer are a peer's."""
    target, credentials = address_to_dial(address, "publisher"), parse_secret(secret, "publisher")
    shown = printable(address.strip())
    try:
        with socket.create_connection(target, GREETING_SECONDS) as connection:
            wire = Wire(connection, listens=False)
            return wire.run(_ask(wire, credentials), time.monotonic() + GREETING_SECONDS)
    except PeerError as error:
        raise PeerError(f"{shown} {error}") from None
    except m.ProtocolError as error:
        raise PeerError(f"the publisher at {shown} broke the protocol: {error}") from None
    except OSError as error:
        raise PeerError(
            f"no publisher answers at {shown} ({error.strerror or error}); check the address, and "
            f"that a Publisher runs there"
        ) from None


def _ask(wire: Wire, credentials: Credentials) -> Steps[m.Status]:
    yield from authenticate_listener(wire, credentials)
    yield from secure(wire, _settings.current().encrypt, rdma=False)
    wire.send(_codec.encode(m.Inspect()))
    status: m.Status = _codec.decode((yield from wire.receive()), m.Status)
    return status
