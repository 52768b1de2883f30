"""The benchmark measures what it says and notices wrong bytes. Nothing here asserts a speed."""

import contextlib
import ctypes
import importlib.util
import json
import os
import subprocess
import sys
import time
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_xhost
from harness import eventually, in_background
from jax_xhost.cli import _machine, main
from jax_xhost.cli._arguments import KIB, MIB
from jax_xhost.cli._launcher import reserved_port
from jax_xhost.cli.bench import (
    _cases,
    _data,
    _engine,
    _local,
    _network,
    _ours,
    _pingpong,
    _pipeline,
    _spread,
    _steps,
    _worker,
)
from jax_xhost.cli.bench._method import Unavailable
from jax_xhost.cli.bench._options import ENGINES, JAX_METHODS, Options
from jax_xhost.cli.bench._report import Report
from jax_xhost.cli.bench._results import result as make_result

COMMAND = [sys.executable, "-m", "jax_xhost", "bench", "--quick"]
ENV = os.environ | {"JAX_PLATFORMS": "cpu"}


def bench(folder, *args):
    """The printed report, and the results in the JSON file."""
    path = folder / "bench.json"
    done = subprocess.run(
        [*COMMAND, "--json", path, *args], env=ENV, capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout, json.loads(path.read_text())["results"]


def measured(result):
    return {row["method"]: row for row in result["rows"] if "skipped" not in row}


def only_round(result, name):
    """A quick run has one round, so its ratios are withheld and both quartiles are that round's."""
    spread = result["spreads"][name]
    assert name not in result["ratios"] and spread["withheld"] == "too few"
    assert spread["rounds"] == 1 and spread["low"] == spread["high"]
    return pytest.approx(spread["low"])


@pytest.mark.slow
@pytest.mark.parametrize("workloads", ["sweep,small", "model", "reshard", "pages"])
def test_every_method_on_every_ping_pong_workload(tmp_path, workloads):
    plot = tmp_path / "sweep.png"
    drawing = ["--plot", plot] if "sweep" in workloads else []
    text, results = bench(tmp_path, "--transports=tcp", "--workloads", workloads, *drawing)
    expected = workloads.replace("sweep", "sweep,sweep").split(",")
    assert [result["workload"] for result in results] == expected
    for result in results:
        rows = measured(result)
        assert result["transport"] == "tcp"
        assert rows.keys() >= {"xhost", *JAX_METHODS, "memcpy", "socket"}
        for peer in "mpi4jax", *ENGINES:
            if importlib.util.find_spec(peer) is None:
                assert {"method": peer, "skipped": "it is not installed"} in result["rows"]
            elif peer == "mpi4jax" or os.geteuid() == 0:
                assert only_round(result, peer) == rows[peer]["p50"] / rows["xhost"]["p50"]
        assert len({row["bytes"] for row in rows.values()}) == 1
        assert all(row["wrong"] == 0 and 0 < row["p50"] <= row["p99"] for row in rows.values())
        fastest = min(rows[name]["p50"] for name in JAX_METHODS)
        assert only_round(result, "JAX") == fastest / rows["xhost"]["p50"]
        assert ("contiguous" in result["spreads"]) == (result["workload"] in ("reshard", "pages"))
    assert "jaxlib" in text and "loopback" in text and "too few: " in text
    assert not drawing or plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_workloads_that_put_transfer_in_the_place_of_device_put(tmp_path):
    args = "--transports=shm", "--methods=xhost,device_put", "--workloads=sharding,stages"
    _, [small, many, stages] = bench(tmp_path, *args)
    for result, leaves in (small, 1), (many, 256):
        ours, theirs = result["rows"]
        assert (ours["leaves"], ours["wrong"], theirs["wrong"]) == (leaves, 0, 0)
        assert only_round(result, "device_put") == theirs["p50"] / ours["p50"]
    rows = measured(stages)
    assert [row.get("wrong") for row in rows.values()] == [0, 0, None, 0, 0]
    ratio = rows["device_put"]["step"] / rows["xhost"]["step"]
    assert only_round(stages, "device_put / xhost time") == ratio


@pytest.mark.slow
def test_the_workloads_of_this_library_alone(tmp_path):
    workloads = "--workloads=calls,leaves,link,memory,crowd"
    _, results = bench(tmp_path, "--transports=shm", "--methods=xhost", workloads)
    calls, leaves, small_link, link, memory, *crowds = results
    rows = measured(calls)
    assert [row["bytes"] for row in rows.values()] == [KIB] * 3
    for name in "slot", "page":
        assert only_round(calls, f"{name} / plain rate") == rows["xhost"]["p50"] / rows[name]["p50"]
    assert {result["transport"] for result in results} == {"shm"}
    assert all(row["wrong"] == 0 for result in results for row in result["rows"])
    assert [row["leaves"] for row in leaves["rows"]] == [400, 40]
    for result, nbytes in (small_link, KIB), (link, MIB):
        inside, across = result["rows"]
        assert inside["bytes"] == across["bytes"] == nbytes
        assert only_round(result, "link / in-job rate") == inside["p50"] / across["p50"]
    assert list(measured(memory)) == ["contiguous", "reshard"]
    for row in memory["rows"]:
        assert max(row["sender_growth"], row["receiver_growth"]) < row["bytes"]
    assert [len(crowd["spreads"]) for crowd in crowds] == [2, 2]


@pytest.mark.slow
def test_the_same_arrays_go_back_and_forth_by_every_way(tmp_path):
    _, [tiny, many, large] = bench(tmp_path, "--transports=shm", "--workloads=shuttle")
    for result, nbytes, leaves in (tiny, KIB, 1), (many, 4 * MIB, 256):
        rows = measured(result)
        for name in "xhost", *JAX_METHODS:
            assert (rows[name]["bytes"], rows[name]["leaves"]) == (nbytes, leaves)
        fastest = min(rows[name]["p50"] for name in JAX_METHODS)
        assert only_round(result, "JAX") == fastest / rows["xhost"]["p50"]
    assert measured(large)["xhost"]["reallocated"] == 0 and "memcpy" in large["spreads"]


def test_five_rounds_give_a_slow_row_the_samples_for_a_ratio(tmp_path):
    args = "--transports=shm --workloads=sweep --sizes=1MiB --rounds=5 --seconds=0.000001"
    _, [result] = bench(tmp_path, "--methods=xhost,memcpy,nixl", *args.split())
    assert all(row["samples"] == 5 and row["spread"] >= 0 for row in measured(result).values())
    for name, spread in result["spreads"].items():
        assert spread["rounds"] == 5 and spread["withheld"] in (None, "too wide")
        assert spread["withheld"] or spread["low"] <= result["ratios"][name] <= spread["high"]


def test_each_kind_of_call_is_what_its_row_says(monkeypatch):
    calls = []

    def transfer(arrays, dsts, **index):
        calls.append((dsts, index))
        return dsts

    monkeypatch.setattr(jax_xhost, "transfer", transfer)
    monkeypatch.setattr(jax_xhost, "recycle", lambda array: ("slot", array))
    monkeypatch.setattr(_data, "elsewhere", lambda *_: ["theirs"])
    context = types.SimpleNamespace(peer=0, serves=True)
    paged = _ours.OnePage(context, _cases.Case(((16, 4),), "page"))
    paged.load(["pool"])
    paged.play(paged.trips_to_fill)
    for side in "src_index", "dst_index":
        assert len({page for _, index in calls for page in index.get(side, ())}) == 8
    _ours.IntoSlot(context, _cases.flat(KIB)).receive()
    assert calls[-1][0][0] == "slot"


@pytest.mark.parametrize(
    "case", [_cases.Case(((), (5, 7))), _cases.Case(((8, 16),), "pages")], ids=["whole", "pages"]
)
def test_copying_an_engines_runs_does_the_case(case):
    sources, dsts = _data.sources(case, seed=1), _data.destinations(case)
    read = _engine.runs(case, _engine.buffers(sources), "source").tolist()
    written = _engine.runs(case, _engine.buffers(dsts), "destination").tolist()
    for (source, length), (dst, _) in zip(read, written, strict=True):
        ctypes.memmove(dst, source, length)
    assert _data.wrong_elements(case, dsts, seed=1) == 0


def test_an_engines_runs_turn_rows_into_columns():
    case = _cases.Case(((4, 6),), "reshard")
    whole = np.arange(24, dtype=_cases.DTYPE).reshape(4, 6)
    rows, columns = np.split(whole, 2), [np.zeros((4, 3), whole.dtype) for _ in range(2)]
    read, written = (
        _engine.runs(case, np.array([(x.ctypes.data, x.nbytes) for x in shards]), side).tolist()
        for shards, side in [(rows, "source"), (columns, "destination")]
    )
    for (source, length), (dst, _) in zip(read, written, strict=True):
        ctypes.memmove(dst, source, length)
    np.testing.assert_array_equal(np.hstack(columns), whole)


@pytest.fixture
def launched(monkeypatch, tmp_path):
    """Runs the command with NIXL alone seeming installed. Gives the jobs that it would start."""
    (tmp_path / "nixl.py").write_text("raise ImportError('no libucp')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(_local, "_mpirun", lambda _: [])
    monkeypatch.setattr(_local, "finish", lambda _: 0)

    def launch(*args):
        jobs = []

        def job(target, wrapper=lambda _: [], **_):
            jobs.append((Options(**json.loads(target[2])), wrapper(0)))

        monkeypatch.setattr(_local, "Job", job)
        assert main(["bench", *args]) == 0
        return jobs

    return launch


def test_engines_run_unasked_only_where_there_is_just_loopback(launched, monkeypatch, capsys):
    def refuse():
        raise Unavailable("network namespaces need root")

    def require(problem):
        raise Unavailable(problem)

    args = "--workloads=sweep", "--transports=tcp"
    monkeypatch.setattr(_network, "loopback_only", lambda: contextlib.nullcontext(["enter"]))
    [(inside, wrapper)] = launched(*args)
    assert wrapper == ["enter"]
    monkeypatch.setattr(_network, "loopback_only", refuse)
    [(outside, _)] = launched(*args)
    assert "every interface" not in capsys.readouterr().err
    [(named, _)] = launched(*args, "--methods=nixl")
    assert "nixl will listen on every interface" in capsys.readouterr().err
    for options, reason in (inside, "no libucp"), (outside, "name it in"), (named, "no libucp"):
        with pytest.raises(Unavailable, match=reason):
            _engine.import_engine(
                types.SimpleNamespace(options=options, require=require), "nixl", {}
            )


def test_a_default_run_measures_sockets_and_staging_over_tcp_only(launched, monkeypatch):
    def found(*args):
        jobs = [job for job, _ in launched("--workloads=sweep,staged", *args)]
        return [(*job.workloads, job.transport, "socket" in job.methods) for job in jobs]

    monkeypatch.setattr(_network, "loopback_only", lambda: contextlib.nullcontext([]))
    assert found() == [("sweep", "shm", False), ("sweep", "tcp", True), ("staged", "tcp", False)]
    assert found("--transports=shm") == [("sweep", "shm", True), ("staged", "shm", False)]


@pytest.mark.slow
def test_converting_is_compared_with_converting_first(tmp_path):
    _, [result] = bench(tmp_path, "--transports=shm", "--workloads=convert")
    streamed, all_first = result["rows"]
    assert streamed["wrong"] == all_first["wrong"] == 0
    ratio = only_round(result, "time / that of converting first")
    assert ratio == streamed["p50"] / all_first["p50"]
    assert 0 < all_first["compiling"] < all_first["first"]
    assert result["ratios"] == {"compilations in later calls": 0}


@pytest.mark.slow
def test_staging_and_publishing_are_compared_with_the_direct_ways(tmp_path):
    _, [*staged, published] = bench(tmp_path, "--transports=tcp", "--workloads=staged,publish")
    assert len(staged) == 4
    for result in staged:
        direct, row = result["rows"]
        assert row["wrong"] == row["reallocated"] == 0
        assert only_round(result, "staged / direct rate") == direct["p50"] / row["p50"]
    rows = measured(published)
    assert rows["fetch"]["wrong"] == 0
    assert only_round(published, "fetch / link rate") == rows["link"]["p50"] / rows["fetch"]["p50"]


@pytest.mark.slow
def test_staging_is_measured_in_the_steps_of_a_busy_device(tmp_path):
    printed, [result] = bench(tmp_path, "--workloads=busy")
    assert "steps" in printed and list(measured(result)) == ["tree", "leaf"]
    for row in result["rows"]:
        assert row["wrong"] == 0
        assert row["steps"] >= 1  # Writing the destinations had to wait its turn.


@pytest.mark.slow
def test_a_servers_event_loop_is_measured_during_long_steps(tmp_path):
    printed, [result] = bench(tmp_path, "--workloads=server")
    *transfers, beside, alone, crowd = result["rows"]
    assert "held, p99" in printed and len(transfers) == 4
    for row in transfers:
        assert row["wrong"] == 0 and row["samples"] == 20
        assert 0 < row["hold_p50"] < 0.25  # Half a step.
    assert beside["samples"] > alone["samples"] > 0
    assert crowd["wrong"] == 0 and crowd["added_threads"] < 10  # XLA's pools may grow.


def test_a_program_from_another_thread_queues_behind_the_steps(monkeypatch):
    ended = []  # Noted by the steps themselves, since the thread that counts them may lag.
    clock = types.SimpleNamespace(sleep=lambda seconds: ended.append(time.sleep(seconds)))
    monkeypatch.setattr(_steps, "time", clock)
    x = jnp.arange(8)
    program = jax.jit(lambda x: x[1:]).lower(x).compile()
    with _steps.one_queue(), _steps.training() as steps:
        in_background(lambda: program(x).block_until_ready()).result()
        assert len(ended) >= 1 + _steps.QUEUE_DEPTH  # The first only compiles.
        eventually(lambda: steps() >= 3)


@pytest.mark.slow
def test_encryption_is_compared_with_the_ssl_module(tmp_path):
    _, [result] = bench(tmp_path, "--workloads=encrypted")
    rows = measured(result)
    assert result["transport"] == "tcp" and rows.keys() >= {"encrypted", "ssl"}
    assert all(row["wrong"] == 0 for row in rows.values())
    ours = rows.pop("encrypted")["p50"]
    ratio = only_round(result, "rate / that of the faster ssl socket")
    assert ratio == min(row["p50"] for row in rows.values()) / ours


@pytest.mark.slow
def test_the_pipeline_crosses_a_limited_link(tmp_path):
    try:
        with _network.two_hosts(500):
            pass
    except Unavailable as reason:
        pytest.skip(str(reason))
    _, [result] = bench(tmp_path, "--workloads=pipeline", "--large=256KiB", "--link-rate=100")
    rows = measured(result)
    assert "namespaces at 100 Mbit/s" in result["title"] and result["transport"] == "tcp"
    # No load on the machine can make the link faster than its limit.
    assert rows["transfer"]["step"] > 0.8 * 256 * KIB * 8 / 100e6
    loops = ("slots", "slots_ahead", "plain", "device_put")
    assert [rows[name]["wrong"] for name in loops] == [0] * 4
    serial, transfer = rows["compute"]["step"] + rows["transfer"]["step"], rows["transfer"]["step"]
    for name in loops:
        share = only_round(result, f"{name}, share of the transfer hidden")
        assert share == (serial - rows[name]["step"]) / transfer


def test_the_share_hidden_is_the_median_of_each_rounds_own():
    times = {"compute": [1, 2, 3, 4, 5], "transfer": [2] * 5, "slots": [1, 2.2, 5, 4.4, 5.6]}
    figure = _pipeline.hidden(times, "slots")
    assert figure[:3] == pytest.approx((0.7, 0.8, 0.9)) and not figure.withheld


@pytest.mark.slow
def test_under_another_launcher():
    with reserved_port() as port:
        command = [*COMMAND, f"--coordinator=127.0.0.1:{port}", "--workloads=sweep,link"]
        command += ["--methods=xhost,socket", "--sizes=4KiB"]
        processes = [
            subprocess.Popen([*command, f"--process-id={i}"], env=ENV, stdout=subprocess.PIPE)
            for i in range(2)
        ]
        try:
            first, second = (process.communicate(timeout=200)[0].decode() for process in processes)
        finally:
            for process in processes:
                process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    assert "4 KiB, over shm" in first and "link is skipped" in first and "loopback" in first
    assert "4 KiB" not in second


def test_time_that_a_hypervisor_withheld_is_reported(monkeypatch, capsys):
    ticks = iter([(1000, 500), (1200, 550), (1400, 552)])
    tables = [{"title": t, "transport": "shm", "rows": []} for t in ("noisy", "calm")]
    monkeypatch.setattr(_machine, "busy_ticks", lambda: next(ticks))
    monkeypatch.setattr(_worker, "_measure", lambda *_: tables)
    report = Report({}, len(tables))
    for result in _worker.results(None, "loopback"):
        report.add(result)
    assert [result["stolen"] for result in report.results] == [0.25, 0.01]
    noisy, calm = capsys.readouterr().out.split("calm")
    assert "withheld 25%" in noisy and "withheld" not in calm


def test_wrong_elements_are_counted():
    case = _cases.Case(((), (5, 7), (5, 7)))
    arrays = _data.sources(case, seed=1)
    assert _data.wrong_elements(case, arrays, seed=1) == 0
    assert _data.wrong_elements(case, arrays, seed=2) == 71
    assert _data.wrong_elements(case, _data.destinations(case), seed=1) == 71
    assert _data.wrong_elements(case, [arrays[0], arrays[2], arrays[1]], seed=1) == 70
    assert _data.wrong_elements(case, [*arrays[:2], arrays[2].at[3, 4].add(1)], seed=1) == 1


def test_wrong_pages_are_counted():
    case = _cases.Case(((8, 16),), "pages")
    [source], (read, written) = _data.sources(case, seed=1), case.page_indices()
    right = jnp.zeros_like(source).at[written].set(source[read])
    untouched = min(set(range(8)) - set(written))
    assert _data.wrong_elements(case, [right], seed=1) == 0
    assert _data.wrong_elements(case, [right.at[written[0]].set(0)], seed=1) == 16
    assert _data.wrong_elements(case, [right.at[untouched, 0].set(1)], seed=1) == 1


def test_cases_have_the_sizes_that_they_claim():
    shapes = _cases.model_shapes(256 * MIB)
    assert len(shapes) == 707
    assert _cases.Case(tuple(shapes.values())).nbytes == pytest.approx(256 * MIB, rel=0.02)
    assert _cases.rows_to_columns(256 * MIB).shapes == ((8192, 8192),)
    assert _cases.rows_to_columns(192 * KIB).nbytes == 192 * KIB


def test_ratios_above_one_mean_that_this_library_is_faster():
    times = {"xhost": 2.0, "pull": 10.0, "device_put": 30.0, "memcpy": 1.0}
    rows = [{"method": method, "p50": p50} for method, p50 in times.items()]
    # The machine's speed changes from round to round, for all alike.
    turns = {method: [[p50 * k] for k in (1, 9, 0.2, 3, 0.5)] for method, p50 in times.items()}
    found = make_result("sweep", "", "", rows, _pingpong.ratios("sweep", rows, turns))
    assert found["ratios"] == pytest.approx({"memcpy": 0.5, "JAX": 5.0, "device_put": 15.0})


@pytest.mark.parametrize(
    ("theirs", "shown", "ratios"),
    [
        ([321, 321], "too few", {}),
        ([2, 2, 2, 2], "too few", {}),
        ([1, 2, 4, 8, 16], "too wide  2.00 to 8.00", {}),
        ([1.9, 2, 321, 2.1, 0.1], "2.00x  1.90 to 2.10", {"JAX": 2}),
    ],
)
def test_a_ratio_is_given_only_if_its_rounds_support_it(theirs, shown, ratios, capsys):
    figures = {"JAX": _spread.ratio(theirs, [1] * len(theirs))}
    report = Report({}, 1)
    report.add(make_result("sweep", "1 KiB", "shm", [], figures))
    report.close()
    text = capsys.readouterr().out
    assert shown in text and "321" not in text
    assert report.as_json()["results"][0]["ratios"] == ratios


def test_a_share_near_zero_is_given_and_a_scattered_one_is_not():
    assert not _spread.share([-0.1, -0.05, 0, 0.05, 0.1]).withheld
    assert _spread.share([0, 0.2, 0.5, 0.8, 1]).withheld == "too wide"


def test_a_row_shows_its_spread(capsys):
    rows = [{"method": "many", "bytes": 1, **_spread.timing([1, 9, 10, 11, 50])}]
    assert rows[0]["spread"] == pytest.approx(0.1) and "spread" not in _spread.timing([1])
    Report({}, 1).add(make_result("sweep", "1 KiB", "shm", rows, {}))
    assert "10%" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--workloads sweeps", "choose from sweep"),
        ("--methods xhost,ucx", "'ucx' is unknown"),
        ("--sizes 1KB", "such as 16MiB"),
        ("--sizes 3", "multiples of 4"),
        ("--large 1KiB", "multiples of 64KiB"),
        ("--seconds nan", "not a duration"),
        ("--crowd 5", "even"),
        ("--json no/such/folder.json", "cannot write"),
        ("--plot sweep.txt", ".png"),
        ("--plot sweep.png --workloads pages", "add sweep"),
        ("--process-id 0", "give both"),
        ("--coordinator localhost --process-id 0", "HOST:PORT"),
        ("--distributed --transports shm,tcp", "one transport"),
    ],
)
def test_bad_arguments_are_explained(args, message, capsys):
    with pytest.raises(SystemExit) as stop:
        sys.exit(main(["bench", *args.split()]))
    assert stop.value.code == 2
    assert message in capsys.readouterr().err


def test_plot_without_matplotlib_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["bench", "--plot", "sweep.png"]) == 2
    assert "pip install matplotlib" in capsys.readouterr().err
