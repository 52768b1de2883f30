"""What to measure. Every process of a run gets the same options."""

import dataclasses

PING_PONG = (
    "sweep",
    "shuttle",
    "small",
    "model",
    "reshard",
    "pages",
    "leaves",
    "link",
    "encrypted",
)
WORKLOADS = (*PING_PONG, "memory", "convert", "staged", "publish", "crowd", "pipeline")

JAX_METHODS = ("device_put", "pull", "pull_into", "ppermute")
CEILINGS = ("memcpy", "socket", "socket_cubic")
METHODS = ("xhost", *JAX_METHODS, "mpi4jax", *CEILINGS)
# The columns of the table of ratios. "JAX" is the fastest of `JAX_METHODS`.
AGAINST = (*CEILINGS, "JAX", "device_put", "mpi4jax", "contiguous")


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
