"""This library with TLS, and Python's `ssl` sockets with the same cipher."""

import ssl
import subprocess
import tempfile

import jax

import jax_xhost
from jax_xhost._base import _settings
from jax_xhost.cli.bench._cases import Case
from jax_xhost.cli.bench._ceilings import CubicSocket, Socket
from jax_xhost.cli.bench._method import Context, Unavailable
from jax_xhost.cli.bench._ours import Xhost

_CIPHER = "TLS_AES_256_GCM_SHA384"  # The library's only one, and the ssl module's first choice.
_SELF_SIGN = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=bench -keyout key -out certificate"


class Encrypted(Xhost):
    """Always over TCP, since shared memory has nothing to encrypt."""

    def __init__(self, context: Context, case: Case) -> None:
        if jax.default_backend() != "cpu":
            raise Unavailable("it measures host memory only")
        super().__init__(context, case)
        self._before = _settings.current()
        problem = None
        try:
            jax_xhost.configure(transport="tcp", encrypt=True)
        except RuntimeError as error:
            problem = str(error)
        context.require(problem)

    def close(self) -> None:
        jax_xhost.shutdown()
        jax_xhost.configure(transport=self._before.transport, encrypt=self._before.encrypt)


def _give_certificate(tls: ssl.SSLContext) -> str | None:
    """Returns any problem. Before Python 3.13 the module cannot do without one."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            subprocess.run(_SELF_SIGN.split(), cwd=folder, check=True, capture_output=True)
        except (OSError, subprocess.CalledProcessError) as error:
            return f"it needs the openssl command to make a certificate ({error})"
        tls.load_cert_chain(f"{folder}/certificate", f"{folder}/key")
    return None


class SslSocket(Socket):
    """The plain socket, wrapped. It carries only test patterns, so any certificate will do."""

    def __init__(self, context: Context, case: Case) -> None:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if context.serves else ssl.PROTOCOL_TLS_CLIENT)
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        context.require(_give_certificate(tls) if context.serves else None)
        super().__init__(context, case)
        self._socket = wrapped = tls.wrap_socket(self._socket, server_side=context.serves)
        if (cipher := (wrapped.cipher() or ["none"])[0]) != _CIPHER:
            self.close()
            raise Unavailable(f"the ssl module chose {cipher}, not {_CIPHER}")

    def receive(self) -> None:
        rest = self._into
        while rest:
            if not (count := self._socket.recv_into(rest)):
                raise ConnectionError("the peer closed the ssl socket")
            rest = rest[count:]


class CubicSslSocket(SslSocket, CubicSocket):
    pass
