"""A worker's main loop, and the steps that it takes around each test body."""

import ctypes
import faulthandler
import json
import linecache
import os
import signal
import sys
import traceback
from contextlib import nullcontext
from multiprocessing.connection import Connection

import cloudpickle
import jax
import pytest

import jax_xhost
from harness import jitter
from harness.member import Member
from jax_xhost._base import _compat

# Far above any honest wait on a loaded machine, and below the deadline of a body, so that a hang
# shows the library's own diagnosis.
TIMEOUT = int(os.environ.get("XHOST_TEST_TIMEOUT", "60"))

_PR_SET_PDEATHSIG = 1


def begin(me, route):
    me.route = route
    staging = "always" if me.rank in route.staged else "auto"
    jax_xhost.configure(transport=route.setting, timeout=TIMEOUT, staging=staging)
    if route.link and len(me.jobs) == 2:
        me.open_link()


def check(me):
    jax_xhost.synchronize()
    stats = jax_xhost.stats()
    # A link that the body closed leaves its counts behind, but neither its records nor its peers.
    recorded = any(record["moved"] for record in stats["recent"])
    if recorded and (stats["bytes_sent"] or stats["bytes_received"]):
        assert set(stats["transports"].values()) == {me.route.transport}, stats


def end(me):
    if me.link is not None:
        me.link.close()
        me.link = None
    jax_xhost.shutdown()
    if me.route.simulated:
        import sim

        violations = sim.violations()
        assert not violations, f"the simulated driver saw: {violations}"


def _join(job):
    if job["processes"] > 1:
        jax.distributed.initialize(
            job["coordinator"],
            job["processes"],
            job["process"],
            cluster_detection_method="deactivate",
            coordinator_bind_address=job["coordinator"],
            # JAX would otherwise end the survivors of a killed or stopped process.
            heartbeat_timeout_seconds=3600,
        )
    jax.devices()


def main():
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    jitter.prepare()
    setup = json.loads(sys.argv[1])
    connection = Connection(setup["descriptor"])
    if setup["host"] == "127.0.0.1":  # Gloo would need the machine's host name to resolve.
        _compat.bind_gloo(setup["host"])
    _join(setup["job"])
    if setup["simulated"]:
        import sim

        sim.install()
    if folder := os.environ.get("XHOST_TEST_CAPTURE"):
        from compile import capture

        capture.install(folder)
    me = Member(setup["rank"], setup["jobs"], setup["host"], connection)
    with jitter.random_pauses() if os.environ.get("XHOST_TEST_JITTER") else nullcontext():
        _serve(me, connection)


def _serve(me, connection):
    last = False
    while not last:
        paths, file, task, last = connection.recv()
        sys.path += [path for path in paths if path not in sys.path]
        # cloudpickle gives all the code that it carries this name; tracebacks need the lines.
        linecache.cache["<dynamic-code>"] = (0, None, linecache.getlines(file), file)
        try:
            body, args = cloudpickle.loads(task)
            connection.send(("returned", body(me, *args)))
        except pytest.skip.Exception as skip:
            connection.send(("skipped", skip.msg))
        except BaseException:
            connection.send(("raised", traceback.format_exc()))
