"""How two jobs prove to each other that they know the secret, and settle whether to encrypt.

    connector: magic, version, nonce      listener: magic, version, nonce
    connector: its proof                  listener: its proof, or zeros

The connector goes first, so a stranger who connects learns nothing to guess the secret against.
The first messages say whether to encrypt. They are signed like all others, so nobody in between can
change that choice, and if either job makes it the rest travels in TLS.
"""

import dataclasses
import hmac
import secrets
import struct
from typing import Literal, TypeAlias

from jax_xhost import _native
from jax_xhost._base._errors import PeerError
from jax_xhost._link._wire import SIGNATURE_BYTES, Steps, Wire, sign

MIN_SECRET = 16
GREETING_SECONDS = 10.0

_MAGIC = b"XHOSTLNK"
_GREETING = struct.Struct("<8sI32s")

Service: TypeAlias = Literal["link", "publisher"]

_WRONG_SERVICE = {
    "link": "is a Publisher, which takes no links; use jax_xhost.Subscriber to fetch from it",
    "publisher": "is a Listener, which publishes nothing; use jax_xhost.connect to link to it",
}
_WRONG_SECRET = {
    "link": "has another secret; pass the same one to listen and connect",
    "publisher": "has another secret; pass the same one to Publisher and Subscriber",
}


@dataclasses.dataclass(frozen=True)
class Credentials:
    """Each service has a key of its own, so that neither can be mistaken for the other."""

    service: Service
    key: bytes = dataclasses.field(repr=False)
    other_key: bytes = dataclasses.field(repr=False)


def parse_secret(secret: object, service: Service) -> Credentials:
    cure = "use one such as secrets.token_hex(16), the same in both jobs"
    if not isinstance(secret, str | bytes):
        raise TypeError(f"secret must be a string or bytes, not {type(secret).__name__}; {cure}")
    if len(secret) < MIN_SECRET:
        raise ValueError(f"the secret must have at least {MIN_SECRET} characters; {cure}")
    raw = secret.encode(errors="surrogatepass") if isinstance(secret, str) else secret
    other = b"publisher" if service == "link" else b"link"
    return Credentials(service, sign(raw, service.encode()), sign(raw, other))


def _greeting() -> bytes:
    return _GREETING.pack(_MAGIC, _native.PROTOCOL_VERSION, secrets.token_bytes(32))


def _read_greeting(wire: Wire) -> Steps[bytes | None]:
    """None as soon as it is clear that something else is coming."""
    for expected in _MAGIC:
        if (yield from wire.read(1))[0] != expected:
            return None
    return _MAGIC + (yield from wire.read(_GREETING.size - len(_MAGIC)))


def _version_problem(greeting: bytes) -> str | None:
    version = _GREETING.unpack(greeting)[1]
    if version == _native.PROTOCOL_VERSION:
        return None
    return (
        f"speaks protocol version {version} and this job {_native.PROTOCOL_VERSION}; "
        f"install the same jax-xhost in both"
    )


def authenticate_connector(wire: Wire, credentials: Credentials) -> Steps[None]:
    """The listener's half."""
    if not (theirs := (yield from _read_greeting(wire))):
        raise ConnectionError("it does not speak our protocol")
    wire.write(ours := _greeting())
    if problem := _version_problem(theirs):
        raise ConnectionError(f"it {problem}")
    proof = yield from wire.read(SIGNATURE_BYTES)
    if hmac.compare_digest(proof, sign(credentials.other_key, b"connect", theirs, ours)):
        wire.write(sign(credentials.other_key, b"other service", theirs, ours))
        raise ConnectionError(f"it has the secret, but wants no {credentials.service}")
    if not hmac.compare_digest(proof, sign(credentials.key, b"connect", theirs, ours)):
        wire.write(bytes(SIGNATURE_BYTES))
        raise ConnectionError("its secret is wrong")
    wire.write(sign(credentials.key, b"listen", theirs, ours))
    wire.key = sign(credentials.key, b"key", theirs, ours)


def authenticate_listener(wire: Wire, credentials: Credentials) -> Steps[None]:
    """The connector's half. It raises PeerError if trying again will not help.

    That error's text is to follow the listener's address.
    """
    wire.write(ours := _greeting())
    if not (theirs := (yield from _read_greeting(wire))):
        raise PeerError("is not a jax_xhost listener; check the address")
    if wire.socket.getsockname() == wire.socket.getpeername():
        raise ConnectionRefusedError("nothing listens there")  # TCP can connect to itself.
    if problem := _version_problem(theirs):
        raise PeerError(problem)
    wire.write(sign(credentials.key, b"connect", ours, theirs))
    proof = yield from wire.read(SIGNATURE_BYTES)
    if hmac.compare_digest(proof, sign(credentials.key, b"other service", ours, theirs)):
        raise PeerError(_WRONG_SERVICE[credentials.service])
    if not hmac.compare_digest(proof, sign(credentials.key, b"listen", ours, theirs)):
        raise PeerError(_WRONG_SECRET[credentials.service])
    wire.key = sign(credentials.key, b"key", ours, theirs)


def secure(wire: Wire, encrypt: bool, rdma: bool) -> Steps[bool]:
    """Encrypts the wire if either job asks for that, and says whether one does.

    The arguments say whether any of this job's processes is set to encrypt, and whether any is set
    to the transport `rdma`. It raises ValueError if the two jobs' settings cannot both be met.
    """
    theirs = yield from wire.exchange([encrypt, rdma])
    if type(theirs) is not list or list(map(type, theirs)) != [bool, bool]:
        raise ConnectionError("its message is malformed")
    if not (encrypt or theirs[0]):
        return False
    if rdma or theirs[1]:
        raise ValueError(
            "one side of the link is set to encrypt and one to the transport 'rdma', which cannot "
            "be encrypted; give both jobs the same JAX_XHOST_ENCRYPT and JAX_XHOST_TRANSPORT"
        )
    yield from wire.encrypt()
    return True
