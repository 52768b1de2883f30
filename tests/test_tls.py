"""The TLS that the core and a link's set-up share, with both ends in memory."""

import contextlib
import ssl
import subprocess
import sys
import textwrap

import pytest

from jax_xhost._native import Tls
from jax_xhost.cli.bench._encrypted import _CIPHER, _give_certificate

KEY = bytes(range(32))


def shake_hands(key=KEY):
    """Returns the dialer, the listener, and the listener's first words."""
    dialer, listener = Tls(KEY, True), Tls(key, False)
    dialer.decrypt(b"")
    listener.decrypt(dialer.encrypt(b""))
    dialer.decrypt(answer := listener.encrypt(b""))
    listener.decrypt(dialer.encrypt(b""))
    assert dialer.ready and listener.ready
    return dialer, listener, answer


def test_the_suite_is_the_one_that_the_benchmark_compares_with():
    suites = {
        suite["id"] & 0xFFFF: suite["name"] for suite in ssl.create_default_context().get_ciphers()
    }
    hello = shake_hands()[2]
    suite = 44 + hello[43]  # RFC 8446, 4.1.3: after the headers, the random and the session's id.
    assert suites[int.from_bytes(hello[suite : suite + 2])] == _CIPHER


def test_another_key_is_refused():
    with pytest.raises(ConnectionError, match="key is wrong"):
        shake_hands(KEY[::-1])


def test_a_listener_with_a_certificate_in_place_of_the_key_is_refused():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    if problem := _give_certificate(context):
        pytest.skip(problem)
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    listener, dialer = context.wrap_bio(incoming, outgoing, server_side=True), Tls(KEY, True)
    dialer.decrypt(b"")
    incoming.write(dialer.encrypt(b""))
    with contextlib.suppress(ssl.SSLWantReadError):
        listener.do_handshake()
    with pytest.raises(ConnectionError, match="certificate verify failed"):
        dialer.decrypt(outgoing.read())
    assert not dialer.ready


def test_no_flipped_byte_yields_data_and_a_failure_sticks():
    for place in range(len(shake_hands()[0].encrypt(b"data"))):
        dialer, listener, _ = shake_hands()
        record = bytearray(dialer.encrypt(b"data"))
        record[place] ^= 1
        with pytest.raises(ConnectionError, match="altered"):
            listener.decrypt(bytes(record) + dialer.encrypt(bytes(300)))
        with pytest.raises(ConnectionError, match="altered"):
            listener.decrypt(dialer.encrypt(b"more"))


def test_keys_are_changed_long_before_they_wear_out():
    dialer, listener, _ = shake_hands()
    records = [dialer.encrypt(b"x") for _ in range(70_000)]
    assert sum(len(record) > len(records[0]) for record in records) == 1  # With its KeyUpdate.
    assert listener.decrypt(b"".join(records)) == b"x" * len(records)


def test_openssl_is_left_alone_once_its_exit_handler_has_freed_it():
    """Stands for a thread that is still encrypting while the process exits."""
    script = """
        import ctypes

        @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
        def after_openssl_has_cleaned_up(_):
            for use in lambda: dialer.decrypt(b""), lambda: Tls(bytes(32), False):
                try:
                    use()
                except Exception as error:
                    print(error, flush=True)

        libc = ctypes.CDLL(None)
        libc.__cxa_atexit(after_openssl_has_cleaned_up, None, None)
        ctypes.CDLL("libssl.so.3").OPENSSL_init_ssl(ctypes.c_uint64(0), None)  # As hashlib does.
        from jax_xhost._native import Tls

        dialer = Tls(bytes(32), True)
        libc.exit(0)
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, "the process is exiting\n" * 2), done.stderr
