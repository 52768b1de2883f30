"""A clean end: the script's last line, fork, and what a killed process leaves behind."""

import logging
import multiprocessing
import pathlib
import threading
import time
import warnings

import pytest

import jax_xhost
from harness import HOST, MIB, assert_equal, eventually, in_background, over, pattern, stopwatch


def test_sends_are_flushed_and_unmatched_receives_cancelled_at_exit(route, spawn):
    def body(me):
        me.greet()
        me.greet(tag="first contact")
        values = [pattern(8), pattern(3 * MIB)]
        me.move(values[0], 1 - me.rank, me.rank, tag="never sent", timeout=1000)
        if me.rank == 0:
            for leaf in values:
                me.move(leaf)
            me.tell("last line")
        else:
            me.hear("last line")
            time.sleep(0.5)
            for leaf in values:
                assert_equal(me.move(leaf).result(), leaf)

    group = spawn(route)
    assert group.run_and_exit(body) == [0, 0]
    assert not any("Traceback" in text or "leaked" in text for text in group.output.values())


@over("staged", "link-staged")
def test_a_staged_send_is_flushed_at_exit_though_no_thread_can_start(route, spawn):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    def body(me):
        me.greet()
        values = pattern(8 * MIB)
        if me.rank == 0:
            me.move(values)
            threading.Thread.start = refuse  # As Python 3.12.1 does after a script's last line.
            me.tell("last line")
        else:
            me.hear("last line")
            time.sleep(0.5)
            assert_equal(me.move(values, timeout=20).result(), values)

    assert spawn(route).run_and_exit(body) == [0, 0]


@over("shm")
def test_exit_gives_up_on_a_send_at_its_timeout_and_says_so(route, spawn, tmp_path):
    said = tmp_path / "said"

    def body(me):
        if me.rank == 1:
            logging.getLogger("jax_xhost").addFilter(lambda record: said.touch() or True)
            me.move(pattern(8), 1, 0, tag="unwanted", timeout=1)
        else:
            # A thread that is still inside the library must not crash the interpreter's end.
            in_background(me.move(pattern(8), 1, 0, tag="never sent", timeout=1000).wait)
            eventually(said.exists)

    group = spawn(route)
    assert group.run_and_exit(body) == [0, 0]
    assert "unwanted" in group.output[1]


def fork(target):
    """A child as a data loader makes one."""
    child = multiprocessing.get_context("fork").Process(target=target, daemon=True)
    with warnings.catch_warnings(action="ignore"):  # JAX warns of every fork
        child.start()
    return child


@over(*HOST, "link")
def test_a_forked_child_does_not_disturb_its_parent(pair):
    @pair.run
    def _(me):
        me.greet()
        values = pattern(3 * MIB)
        for forking in 0, 1:
            if me.rank == forking:
                transfer = me.move(values)
                child = fork(lambda: None)
                child.join(30)
                assert child.exitcode == 0
            me.barrier()
            if me.rank != forking:
                transfer = me.move(values)
            transfer.wait()
            if me.rank == 1:
                assert_equal(transfer.result(), values)


@over(*HOST, "link")
def test_a_forked_child_does_not_hide_its_parents_death(route, spawn, tmp_path):
    started, finished = tmp_path / "started", tmp_path / "finished"

    def linger():
        started.touch()
        eventually(finished.exists, timeout=60, interval=0.05)

    def body(me):
        me.greet()
        if me.rank == 1:
            fork(linger)
            me.hear("the end")
        eventually(started.exists)
        transfer = me.move(pattern(8), 1, 0)
        me.kill(1)
        elapsed = stopwatch()
        with pytest.raises(jax_xhost.PeerError):
            transfer.wait()
        assert elapsed() < 20

    try:
        spawn(route).run(body)
    finally:
        finished.touch()


@over("shm", "link")
def test_shared_memory_has_no_name_to_outlive_a_killed_process(pair):
    @pair.run
    def _(me):
        me.move(pattern(3 * MIB)).wait()
        maps = [
            line.split(None, 5) for line in pathlib.Path("/proc/self/maps").read_text().splitlines()
        ]
        shared = [fields[5] for fields in maps if fields[1] == "rw-s"]
        # A progress bar leaves a semaphore of tqdm's in a reused process.
        shared = [name for name in shared if not name.startswith("/dev/shm/sem.")]
        assert shared
        assert all(name.startswith("/memfd:") for name in shared), shared
