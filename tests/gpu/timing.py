"""The benchmark's sweep over one of the tests' routes: `python -m gpu.timing ROUTE METHODS`."""

import sys

import jax_xhost
import sim
from harness.routes import ROUTES, gpu_environment
from jax_xhost import cli
from jax_xhost.cli._launcher import Job, finish, print_results, script


def measure(route, methods):
    if route.simulated:
        sim.install()
    jax_xhost.configure(staging="always" if route.staged else "auto")
    sizes = "1KiB,1MiB" if route.simulated else "1KiB,1MiB,16MiB,256MiB"
    options = f"--workloads sweep --methods {methods} --sizes {sizes} --rounds 3"
    return cli.main(["bench", "--distributed", *options.split()])


def launch(route, methods):
    def wrapper(rank):
        own = gpu_environment(rank, 2, 1) | {"JAX_LOCAL_DEVICE_IDS": "0"} if route.gpu else {}
        return ["env", *(f"{name}={value}" for name, value in own.items())]

    target = script(__file__, [route.name, methods, "measure"])
    return finish(Job(target, 2, env=route.environment(), wrapper=wrapper, output=print_results))


if __name__ == "__main__":
    name, methods, *launched = sys.argv[1:]
    sys.exit((measure if launched else launch)(ROUTES[name], methods))
