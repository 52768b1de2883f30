"""What logs, `stats()`, `jax-xhost ls` and metrics say of transfers and fetches that are stuck."""

import contextlib
import io
import json
import math
import re
import shutil
import subprocess
import sys
import time
import urllib.parse
import urllib.request

import numpy as np
import prometheus_client
import pytest
from freezing import offer_to_be_stopped, stop_in_mid_fetch
from prometheus_client.parser import text_string_to_metric_families

import jax_xhost
from harness import MIB, captured_logs, eventually, over, pattern, stopwatch
from harness.group import free_address
from harness.member import SECRET
from harness.publishing import blank, meet, publish, whole
from jax_xhost import cli
from jax_xhost._publishing import _stalls

pytestmark = over("link")
LARGE = {"a": (128, MIB // 2)}
ODD_NAME = 'a"b\\ {x="1"} \x1b[2J\n# é'
ODD_NAME_SHOWN = 'a"b\\ {x="1"} \\x1b[2J\\n# é'


def ls(address, *options):
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as output:
        patch.setenv("JAX_XHOST_SECRET", SECRET)
        assert cli.main(["ls", address, *options]) == 0
    return output.getvalue()


def new_registry():
    registry = prometheus_client.CollectorRegistry()
    registry.register(jax_xhost.prometheus.Collector())
    return registry


def metric(name, **labels):
    """The values with these labels, as they are read back from the text that a scrape gives."""
    families = text_string_to_metric_families(
        prometheus_client.generate_latest(new_registry()).decode()
    )
    samples = (sample for family in families for sample in family.samples)
    return [
        sample.value
        for sample in samples
        if sample.name == f"jax_xhost_{name}" and labels.items() <= sample.labels.items()
    ]


def test_warnings_come_at_doubling_intervals_and_start_again_after_progress():
    warnings = _stalls.StallWarnings()
    with captured_logs() as logs:
        for idle in [*range(250), *range(70)]:
            warnings.look_at([_stalls.Stall("key", idle, "a fetch")])
    assert [int(line.split()[3]) for line in logs] == [30, 60, 120, 240, 30, 60]


def test_a_waiting_fetch_says_in_every_process_what_it_waits_for(trio):
    @trio.run
    def _(me):
        with pytest.MonkeyPatch.context() as patch, captured_logs() as logs:
            patch.setattr(_stalls, "FIRST_WARNING_SECONDS", 2)
            dead = me.gather(free_address())[0]
            if me.job == 1:
                with jax_xhost.Publisher(f"{me.host}:0", secret=SECRET, name="trainer") as trainer:
                    publish(me, trainer, 4)
                    me.gather(trainer.address)
                    me.barrier()
                    assert re.search(r"has waited \d+ s for version 6", ls(trainer.address))
                    assert not logs
                    return me.barrier()
            address = me.gather()[me.size - 1]
            with (
                jax_xhost.Subscriber(address, secret=SECRET) as alive,
                jax_xhost.Subscriber(dead, secret=SECRET) as gone,
            ):
                alive.specs()
                alive.fetch(at_least=5, timeout=math.inf)  # This one is meant to wait.
                alive.fetch(at_least=6), gone.fetch(timeout=math.inf)

                def warned_of(what):
                    return re.search(rf"for [2-9] s on a fetch from {what}", "\n".join(logs))

                eventually(lambda: warned_of(f"{dead}: .*refused"))
                eventually(lambda: warned_of(f"trainer at {address}: .*version 6 .*newest is 4"))
                assert "version 5" not in "\n".join(logs)
                pending = jax_xhost.stats()["pending"]
                assert [(x["direction"], x["peer"], x["peer_name"]) for x in pending] == [
                    *[("fetch", address, "trainer")] * 2,
                    ("fetch", dead, dead),
                ]
                assert all(each["idle"] > 1 for each in pending)
                assert metric("pending", peer="trainer", direction="fetch") == [2]
                me.barrier(), me.barrier()
            assert jax_xhost.stats()["pending"] == []
            return None


def test_a_restarted_trainer_is_waited_for_and_not_blamed(pair):
    @pair.run
    def _(me):
        if me.job == 1:
            return
        with jax_xhost.Subscriber(address := free_address(), secret=SECRET) as subscriber:
            with jax_xhost.Publisher(address, secret=SECRET) as first:
                first.publish(1, version=5)
                subscriber.fetch().wait()
            with jax_xhost.Publisher(address, secret=SECRET) as second:
                eventually(second.subscribers)
                fetch = subscriber.fetch(timeout=math.inf)
                eventually(lambda: "its newest is None" in str(jax_xhost.stats()["pending"]), 10)
                fetch.cancel()


def test_a_frozen_sampler_is_named_though_its_version_has_been_overwritten(pair):
    @pair.run
    def _(me):
        with meet(me, name=ODD_NAME) as end:
            if me.job == 1:
                whole(end.fetch(blank(me)))
                me.tell("fetched")
                offer_to_be_stopped(me, end.fetch(sharding="host", at_least=2)).wait()
                return me.barrier()
            assert "nothing is published yet" in ls(end.address)
            publish(me, end, 1)
            me.hear("fetched")
            eventually(lambda: not jax_xhost.stats()["pending"])
            with pytest.MonkeyPatch.context() as patch, captured_logs() as logs:
                stop_in_mid_fetch(me, lambda: publish(me, end, 2, LARGE))
                patch.setattr(_stalls, "FIRST_WARNING_SECONDS", 1.5)
                eventually(lambda: logs and jax_xhost.stats()["pending"][0]["idle"] > 1)
                assert f"the fetch of version 2 by {ODD_NAME_SHOWN} at " in logs[0]
                [send] = jax_xhost.stats()["pending"]
                assert send["outcome"].startswith("stalled") and send["moved"] < send["bytes"]
                assert metric("idle_seconds", peer=ODD_NAME_SHOWN, direction="send")[0] > 1

            eventually(lambda: metric("subscriber_idle_seconds")[0] > 3, interval=0.1)
            for number in 3, 4, 5:
                publish(me, end, number)
            head, _, row = ls(end.address).splitlines()
            assert head.endswith("version 5, 2 leaves, 2.125 KiB")
            assert row.strip().startswith(ODD_NAME_SHOWN)
            assert re.search(r" 1 +fetching version 2.*, idle for \d+ s$", row)
            [listed] = json.loads(ls(end.address, "--json"))["subscribers"]
            assert (listed["name"], listed["version"]) == (ODD_NAME_SHOWN, 1) and listed["idle"] > 3
            assert metric("subscriber_lag_versions", subscriber=ODD_NAME_SHOWN) == [4]
            assert len(end.subscribers()) == 1  # Looking has made none.
            me.resume(1)
            eventually(lambda: metric("subscriber_idle_seconds") == [0], interval=0.05)
            return me.barrier()


@over("shm", "link")
def test_metrics_count_every_transfer_by_peer_and_outcome(pair):
    @pair.run
    def _(me):
        src, dst = me.array(pattern(8), 0), me.spec(pattern(8), 1)
        for _ in range(100):  # More than `stats()` lists.
            me.transfer(src, dst)
        with pytest.raises(jax_xhost.MismatchError):
            me.move(pattern(8, "uint32" if me.rank else "int32"), tag="bad").wait()
        peer = me.link.peer_name if me.link else f"process {1 - me.rank}"
        labels = {"peer": peer, "direction": ["send", "receive"][me.rank]}
        me.barrier()
        if me.link:
            me.link.close()  # Its counts must stay.
        assert metric("transfers_total", outcome="ok", **labels) == [100]
        assert metric("transfers_total", outcome="mismatch", **labels) == [1]
        assert metric("bytes_total", outcome="ok", **labels) == [3200]
        assert metric("duration_seconds_bucket", le="100.0") == [101]
        assert 0 < metric("duration_seconds_sum")[0] < 100


def test_metrics_count_a_fetch_that_never_reached_its_publisher(pair):
    @pair.run
    def _(me):
        subscriber = jax_xhost.Subscriber(dead := free_address(), secret=SECRET)
        with subscriber, pytest.raises(jax_xhost.TransferTimeout):
            subscriber.fetch(timeout=0.2).wait()
        assert metric("transfers_total", peer=dead, direction="fetch", outcome="timeout") == [1]
        assert metric("duration_seconds_bucket", direction="fetch", le="0.1") == [0]


def test_importing_the_library_imports_no_extra():
    script = "import sys, jax_xhost; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "jax_xhost" in loaded and not {"prometheus_client", "safetensors", "tqdm"} & set(loaded)


@contextlib.contextmanager
def prometheus_server(folder, target):
    """A real one, which scrapes `target` every second. Yields a function that queries it."""
    job = {"job_name": "trainer", "static_configs": [{"targets": [target]}]}
    settings = {"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}
    (folder / "prometheus.yml").write_text(json.dumps(settings))
    address, opener = free_address(), urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def query(expression):
        url = f"http://{address}/api/v1/query?query={urllib.parse.quote(expression)}"
        with opener.open(url, timeout=10) as response:
            return json.load(response)["data"]["result"]

    command = ["prometheus", f"--web.listen-address={address}", "--config.file=prometheus.yml"]
    with subprocess.Popen([*command, "--storage.tsdb.path=data"], cwd=folder) as server:
        try:
            yield query
        finally:
            server.kill()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("prometheus"), reason="it needs the package prometheus")
def test_what_an_operator_sees_after_thirty_seconds(pair, tmp_path):
    def body(me):
        jax_xhost.configure(timeout=600)
        with meet(me, name="sampler-3") as end, contextlib.ExitStack() as stack:
            if me.job == 1:
                offer_to_be_stopped(me, end.fetch(sharding="host")).wait()
                return me.barrier()
            exporter, _ = prometheus_client.start_http_server(
                0, "127.0.0.1", registry=new_registry()
            )
            stack.callback(exporter.server_close)
            stack.callback(exporter.shutdown)
            target = f"127.0.0.1:{exporter.server_port}"
            query = stack.enter_context(prometheus_server(tmp_path, target))
            logs = stack.enter_context(captured_logs())
            gone = stack.enter_context(jax_xhost.Subscriber(dead := free_address(), secret=SECRET))
            stop_in_mid_fetch(me, lambda: publish(me, end, 1, LARGE))
            elapsed = stopwatch()
            gone.fetch()
            patient = me.link.receive(tag="patient", timeout=math.inf)
            rollouts = [me.link.receive(np.zeros(1), tag="rollout") for _ in range(3)]

            eventually(lambda: any(dead in line for line in logs), timeout=40)
            assert 29.5 < elapsed() < 35
            eventually(lambda: len(logs) >= 2 + len(rollouts))
            time.sleep(2)  # For the next scrape, and for a warning that should not come.
            print(*logs, sep="\n")
            expected = [
                r"the fetch of version 1 by sampler-3 at .*waiting for it to take more bytes",
                rf"a fetch from {dead}: .*refused",
                *[r"the receive from .* 'rollout' \(waiting for the peer's call"] * len(rollouts),
            ]
            assert len(logs) == len(expected)
            for what in expected:
                assert any(re.match(rf"no progress for 3\d s on {what}", line) for line in logs)

            listing = ls(end.address)
            assert re.search(r"sampler-3 .* fetching version 1.*, idle for 3\d s", listing)
            [series] = query("jax_xhost_subscriber_idle_seconds > 25")
            print(listing, series)
            assert series["metric"]["subscriber"] == "sampler-3" and float(series["value"][1]) < 40
            me.resume(1)
            for transfer in patient, *rollouts:
                transfer.cancel()
            return me.barrier()

    pair.run(body, deadline=90)
