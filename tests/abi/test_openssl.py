"""Our own declarations of OpenSSL agree with the system's headers, as in Debian's libssl-dev."""

import pathlib

import pytest

from abi import ROOT, cxx

pytestmark = pytest.mark.abi


def test_declarations_match():
    cxx(
        "-fsyntax-only",
        f"-I{ROOT / 'plugin'}",
        pathlib.Path(__file__).with_name("check_openssl.cc"),
    )
