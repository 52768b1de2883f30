"""Checks of the arguments that the trainer and the samplers both take."""

import numbers


def check_seconds(name: str, seconds: object) -> None:
    if not isinstance(seconds, numbers.Real) or not float(seconds) > 0:
        raise ValueError(f"{name} is {seconds!r}; pass a number of seconds above 0, or math.inf")


def with_port(address: str, port: int) -> str:
    """Another port on the host of `address`."""
    return f"{address.rpartition(':')[0]}:{port}"


def port_of(address: str) -> int:
    return int(address.rpartition(":")[2])
