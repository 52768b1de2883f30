"""A failure explains itself, and a healthy transfer can be seen."""

import logging

import jax
import pytest

import jax_xhost
from harness import MIB, captured_logs, eventually, over, pattern


def peer_of(me):
    (peer,) = jax_xhost.stats()["transports"]
    return peer


@pytest.mark.parametrize("waiting", [0, 1], ids=["sender", "receiver"])
def test_a_timeout_names_peer_tag_phase_bytes_and_other_pending_transfers(pair, waiting):
    @pair.run
    def _(me):
        me.greet(tag="first contact")
        if me.rank == waiting:
            other = me.move(pattern(8), 1, 0, tag="also-pending")
            with pytest.raises(jax_xhost.TransferTimeout) as caught:
                me.move(pattern(25), tag="request-42", timeout=0.2).wait()
            other.cancel()
            caught.match(r"127\.0\.0\.1:\d+" if me.link else f"process {1 - me.rank}")
            for word in "request-42", "waiting", r"0 of 100 bytes", "also-pending":
                caught.match(word)


def test_stats_list_pending_and_recent_transfers(pair):
    @pair.run
    def _(me):
        me.greet(tag="first contact")
        if me.rank == 0:
            me.hear("checked")
        transfer = me.move(pattern(MIB // 4), tag="good")
        if me.rank == 1:
            (pending,) = jax_xhost.stats()["pending"]
            assert "good" in str(pending)
            me.tell("checked")
        transfer.wait()
        with pytest.raises(jax_xhost.MismatchError):
            me.move(pattern(8, "uint32" if me.rank else "int32"), tag="bad").wait()

        # A failed transfer is recorded once NCCL has let go of it, which may follow the error.
        eventually(lambda: jax_xhost.stats()["recent"][-1]["tag"] == "bad", timeout=10)
        stats = jax_xhost.stats()
        assert stats["pending"] == []
        *_, good, bad = stats["recent"]
        assert (good["tag"], good["bytes"], good["moved"]) == ("good", MIB, MIB)
        assert (bad["tag"], bad["bytes"], bad["moved"]) == ("bad", 32, 0)
        assert good["peer"] == bad["peer"] == peer_of(me)
        assert good["direction"] == ["send", "receive"][me.rank]
        assert 0 < good["seconds"] < 60
        assert good["outcome"] != bad["outcome"]


@over("shm")
def test_the_list_of_recent_transfers_is_bounded(pair):
    @pair.run
    def _(me):
        src, dst = me.array(pattern(8), 0), me.spec(pattern(8), 1)
        for n in range(1500):
            me.transfer(src, dst, tag=str(n))
        tags = [record["tag"] for record in jax_xhost.stats()["recent"]]
        assert 16 <= len(tags) < 1500
        assert tags == [str(n) for n in range(1500 - len(tags), 1500)]


def test_a_healthy_job_is_silent(pair):
    @pair.run
    def _(me):
        with captured_logs(logging.WARNING) as logs:
            me.greet()
            me.start_afresh()
            me.greet()
        assert logs == []

    assert pair.output == {0: "", 1: ""}


@over("shm")
def test_transfers_are_named_spans_in_the_profiler(pair, tmp_path):
    @pair.run
    def _(me):
        folder = tmp_path / str(me.rank)
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # or every Python function of the library would be listed
        with jax.profiler.trace(folder, profiler_options=options):
            me.move(pattern(8)).wait()
        (file,) = folder.rglob("*.xplane.pb")
        planes = jax.profiler.ProfileData.from_file(str(file)).planes
        names = {event.name for plane in planes for line in plane.lines for event in line.events}
        assert any(name.startswith("jax_xhost") for name in names), names
