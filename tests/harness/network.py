"""Sockets and network namespaces for tests. Traffic stays on loopback or inside the namespaces."""

import collections
import contextlib
import os
import select
import socket
import subprocess
import sys
import threading

import pytest

from jax_xhost import _native
from jax_xhost.cli._launcher import reserved_port

_RESERVATIONS_KEPT = 64  # More than any one test needs. Each costs a descriptor.
_reservations = collections.deque()


def _split(address):
    host, port = address.rsplit(":", 1)
    return host.strip("[]"), int(port)


def free_ports(count):
    """Ports that a server can listen on, and that the kernel hands to nobody else for a while.

    A port that was merely found free could be found again, here or by a test that runs beside
    this one, before its server has started.
    """
    ports = []
    for _ in range(count):
        _reservations.append(contextlib.ExitStack())
        ports.append(_reservations[-1].enter_context(reserved_port()))
    while len(_reservations) > _RESERVATIONS_KEPT:
        _reservations.popleft().close()
    return ports


def dial(address, key=None):
    """With a key, the connection speaks TLS as the library does."""
    connection = socket.create_connection(_split(address), timeout=30)
    return _TlsConnection(connection, key) if key else connection


class _TlsConnection(contextlib.AbstractContextManager):
    def __init__(self, connection, key):
        self._connection, self._tls = connection, _native.Tls(key, True)
        self._tls.decrypt(b"")
        while not self._tls.ready:
            self.sendall(b"")
            answer = connection.recv(65536)
            assert answer, "the key was refused"
            self._tls.decrypt(answer)

    def __exit__(self, *details):
        self._connection.close()

    def sendall(self, data):
        self._connection.sendall(self._tls.encrypt(data))

    def recv(self, size):
        """Returns a whole record, whatever the size."""
        while ciphertext := self._connection.recv(65536):
            if data := self._tls.decrypt(ciphertext):
                return data
        return b""


def read_until_closed(connection):
    received = b""
    with contextlib.suppress(ConnectionError):
        while chunk := connection.recv(65536):
            received += chunk
    return received


def answer_to(address, message, key=None):
    """What a server says to `message` before it hangs up, which it must."""
    with dial(address, key) as connection:
        with contextlib.suppress(ConnectionError):
            connection.sendall(message)
        return read_until_closed(connection)


def needs_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError as error:
        pytest.skip(f"no IPv6 loopback: {error}")


class Relay(contextlib.AbstractContextManager):
    """Forwards connections to `target`, records what passes, and may alter what the client says."""

    def __init__(self, target, alter=lambda data: data, address="127.0.0.1:0"):
        self.from_client, self.from_server = bytearray(), bytearray()
        self.connections = 0
        self._target, self._alter = target, alter
        self._server = socket.create_server(_split(address))
        self.address = "{}:{}".format(*self._server.getsockname())
        self._closing = False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def __exit__(self, *details):
        self._closing = True
        self._thread.join()
        self._server.close()

    def _run(self):
        partners, clients = {}, set()
        while not self._closing:
            for ready in select.select([self._server, *partners], [], [], 0.02)[0][:1]:
                if ready is self._server:
                    client, server = ready.accept()[0], dial(self._target)
                    partners |= {client: server, server: client}
                    clients.add(client)
                    self.connections += 1
                elif not self._forward(ready, partners[ready], ready in clients):
                    partners.pop(partner := partners.pop(ready)).close()
                    partner.close()
        for connection in partners:
            connection.close()

    def _forward(self, source, sink, from_client):
        try:
            data = source.recv(65536)
            if from_client:
                self.from_client += data
            else:
                self.from_server += data
            sink.sendall(self._alter(data) if from_client and data else data)
        except ConnectionError:
            return False
        return bool(data)


class TwoHosts:
    """Two network namespaces, joined by a veth pair and to nothing else."""

    interface = "wire0"
    addresses = ("198.51.100.1", "198.51.100.2")

    def __init__(self):
        self.names = [f"jax-xhost-test-{os.getpid()}-{host}" for host in range(2)]

    def __enter__(self):
        try:
            for name in self.names:
                self._run("ip", "netns", "add", name)
            ends = [["name", self.interface, "netns", name] for name in self.names]
            self._run("ip", "link", "add", *ends[0], "type", "veth", "peer", *ends[1])
            for name, address in zip(self.names, self.addresses, strict=True):
                self._run("ip", "-n", name, "addr", "add", f"{address}/30", "dev", self.interface)
                for interface in "lo", self.interface:
                    self._run("ip", "-n", name, "link", "set", interface, "up")
        except OSError as error:
            self.__exit__()
            pytest.skip(f"cannot make network namespaces (needs root and iproute2): {error}")
        return self

    def __exit__(self, *details):
        for name in self.names:
            with contextlib.suppress(OSError):
                self._run("ip", "netns", "delete", name)

    @staticmethod
    def _run(*command, input=None):
        result = subprocess.run(command, input=input, capture_output=True, text=True, timeout=30)
        if result.returncode:
            raise OSError(f"{' '.join(command)}: {result.stderr.strip()}")

    def placement(self, hosts=(0, 1)):
        """Group's arguments for one rank on each of these hosts."""
        commands = [("ip", "netns", "exec", self.names[host], sys.executable) for host in hosts]
        return {"hosts": [self.addresses[host] for host in hosts], "commands": commands}

    def ip(self, host, arguments):
        self._run("ip", "-n", self.names[host], *arguments.split())

    def rules(self, host, **hooks):
        """Replaces a host's nftables rules with one for each hook: input, or those of NAT."""
        lines = ["flush ruleset", "add table inet test"]
        for hook, rule in hooks.items():
            kind = "filter" if hook == "input" else "nat"
            lines.append(f"add chain inet test {hook} {{ type {kind} hook {hook} priority 0; }}")
            lines.append(f"add rule inet test {hook} {rule}")
        self._run("ip", "netns", "exec", self.names[host], "nft", "-f-", input="\n".join(lines))

    def firewall(self, host, allow="1", verdict="drop"):
        """Stops new connections to a host, but for those to some ports, as in "1, 7001-7002"."""
        new = f"iifname {self.interface} tcp flags & (syn|ack) == syn"
        self.rules(host, input=f"{new} tcp dport != {{ {allow} }} {verdict}")

    def limit_rate(self, rate):
        """Limits what leaves host 0 to a rate such as "40mbit", or lifts the limit with None."""
        qdisc = ["tbf", "rate", rate, "burst", "128k", "latency", "100ms"] if rate else ["pfifo"]
        self._run(
            "tc", "-n", self.names[0], "qdisc", "replace", "dev", self.interface, "root", *qdisc
        )

    def cut(self):
        """Drops every packet in both directions, and tells neither host."""
        for name in self.names:
            drop = ["root", "pfifo", "limit", "0"]
            self._run("tc", "-n", name, "qdisc", "replace", "dev", self.interface, *drop)
