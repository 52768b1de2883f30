"""Which of this host's addresses another job can use."""

import ipaddress
import socket

from jax_xhost import _native
from jax_xhost._base import _settings, _store


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def address_to_dial(address: str, owner: str) -> tuple[str, int]:
    host, port = _settings.split_address(address)
    if not host or not port:
        raise ValueError(f"the address is {address!r}; pass the {owner}'s .address, with its port")
    return host, port


def peer_of(connection: socket.socket) -> tuple[str, int]:
    """A socket that takes both families shows an IPv4 peer in the guise of IPv6."""
    host, port = connection.getpeername()[:2]
    return str(getattr(ipaddress.ip_address(host), "ipv4_mapped", None) or host), port


def own_host(connection: socket.socket) -> str:
    return str(connection.getsockname()[0])


def open_server(host: str, port: int) -> socket.socket:
    """No host, like "::", means every address of both families."""
    both = socket.has_dualstack_ipv6()
    found = socket.getaddrinfo(host or ("::" if both else "0.0.0.0"), port, type=socket.SOCK_STREAM)
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return socket.create_server(
        address, family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both and address[0] == "::"
    )


def host_to_dial(bound: str) -> str:
    """What other jobs should connect to, for a server that is bound to that address."""
    settings = _settings.current()
    if settings.advertise or bound not in ("0.0.0.0", "::"):
        return settings.advertise or bound
    hosts = _native.own_hosts(settings.interface or "", _store.coordinator_host() or "")
    return next((host for host in hosts if bound == "::" or ":" not in host), "127.0.0.1")


def route_towards(peer: str) -> str:
    """The host whose route gives the interface to listen on, for a link that came from `peer`.

    Loopback says only that the two processes 0 share a host. The others may be anywhere on this
    job's own network.
    """
    return (ipaddress.ip_address(peer).is_loopback and _store.coordinator_host()) or peer
