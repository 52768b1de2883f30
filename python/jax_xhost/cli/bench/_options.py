"""What to measure. Every process of a run gets the same options."""

import dataclasses

PING_PONG = (
    "sweep",
    "shuttle",
    "sharding",
    "calls",
    "small",
    "model",
    "reshard",
    "pages",
    "leaves",
    "link",
    "encrypted",
)
WORKLOADS = (
    *PING_PONG,
    "memory",
    "convert",
    "staged",
    "busy",
    "publish",
    "server",
    "crowd",
    "stages",
    "pipeline",
)

JAX_METHODS = ("device_put", "pull", "pull_into", "ppermute")
CEILINGS = ("memcpy", "socket", "socket_cubic")
ENGINES = ("mooncake", "nixl")
METHODS = ("xhost", *JAX_METHODS, "mpi4jax", *ENGINES, *CEILINGS)
# The columns of the table of ratios. "JAX" is the fastest of `JAX_METHODS`.
AGAINST = (*CEILINGS, "JAX", "device_put", "mpi4jax", *ENGINES, "contiguous")


@dataclasses.dataclass(frozen=True)
class Options:
    workloads: list[str]
    methods: list[str]
    transport: str
    sizes: list[int]
    large: int
    huge: int
    leaves: list[int]
    rounds: int
    seconds: float
    crowd: int
    link_rate: int
    # Whether the user's launcher started the processes, perhaps on two hosts.
    distributed: bool
    # `ENGINES` let anyone who reaches their ports write memory, and listen on every interface.
    # They run if the user named them, or where loopback is the only one.
    engines_may_listen: bool
