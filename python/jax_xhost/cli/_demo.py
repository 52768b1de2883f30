"""`jax-xhost demo`."""

import argparse
import statistics
import sys
import time

import jax

import jax_xhost
from jax_xhost.cli._arguments import MIB, add_platform, format_size, format_time, size
from jax_xhost.cli._launcher import Job, finish, function, print_results
from jax_xhost.cli._machine import check_settings
from jax_xhost.cli._ranks import Ranks
from jax_xhost.cli.bench import _data
from jax_xhost.cli.bench._cases import Case, model_shapes

SUMMARY = "sync a model-shaped tree between two local processes, in place, and verify it"

_SYNCS = 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--size", type=size, default=256 * MIB, help="of the whole tree (default: 256MiB)"
    )
    add_platform(parser)


def main(args: argparse.Namespace) -> int:
    check_settings()
    env = {"JAX_PLATFORMS": args.platform, "JAX_XHOST_ADVERTISE": ""}  # Both are on this host.
    return finish(Job(function(sync, args.size), 2, env=env, output=print_results))


def sync(nbytes: int) -> None:
    """Process 0 sends new values at each step, and process 1 checks and reports."""
    jax.distributed.initialize()
    ranks = Ranks()
    shapes = model_shapes(nbytes)
    case = Case(tuple(shapes.values()))
    theirs = _data.elsewhere(case.shapes, _data.on_device(1 - ranks.rank))
    receives = ranks.rank == 1

    def tree(leaves: _data.Leaves) -> dict[str, jax.Array]:
        return dict(zip(shapes, leaves, strict=True))

    weights = tree(_data.destinations(case) if receives else theirs)
    if receives:
        print(f"Syncing {len(shapes)} arrays, {format_size(case.nbytes)}, from process 0 to 1")
        pointers = {name: array.unsafe_buffer_pointer() for name, array in weights.items()}

    times, wrong = [], 0
    for step in range(1, _SYNCS + 1):
        params = tree(theirs if receives else _data.sources(case, step))
        ranks.barrier()
        start = time.perf_counter()
        weights = jax_xhost.transfer(params, weights)
        jax_xhost.synchronize()
        times.append(time.perf_counter() - start)
        if receives:
            wrong += _data.wrong_elements(case, [weights[name] for name in shapes], step)
    if not receives:
        return

    in_place = sum(weights[name].unsafe_buffer_pointer() == pointers[name] for name in shapes)
    typical = statistics.median(times[1:])
    print(f"  transport   {jax_xhost.stats()['transports'][0]}, on this machine")
    print(f"  first sync  {format_time(times[0])}, with connecting and compiling")
    print(f"  later syncs {format_time(typical)}, {case.nbytes / typical / 1e9:.1f} GB/s")
    print(f"  verified    {wrong} wrong elements in {_SYNCS} syncs")
    print(f"  in place    {in_place} of {len(shapes)} arrays kept their memory")
    if wrong or in_place != len(shapes):
        sys.exit("The sync went wrong. `jax-xhost doctor` may say why.")
