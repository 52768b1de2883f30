"""The harness's random pauses reach every thread of the library, and every module that has one."""

import pathlib
import re
import sys
import threading

import pytest

import jax_xhost
from harness import eventually, jitter, over, pattern, random_pauses


def test_pauses_cover_every_module_that_uses_threads():
    threaded = {
        str(path)
        for path in pathlib.Path(jax_xhost.__file__).parent.rglob("*.py")
        if re.search(r"^(from|import) (threading|queue|concurrent)", path.read_text(), re.MULTILINE)
    }
    assert threaded
    assert threaded <= jitter.threaded_files()


@over("link")
def test_pauses_reach_threads_that_started_earlier(pair):
    @pair.run
    def _(me):
        me.greet()
        earlier = set(threading.enumerate()) - {threading.current_thread()}
        paused = set()

        def note_pause(seconds):
            if sys._getframe(2).f_code.co_filename in jitter.threaded_files():
                paused.add(threading.current_thread())

        def one_was_paused_in_each_process():
            me.move(pattern(8))  # Nobody waits for it, so a background thread ends it.
            return all(me.gather(bool(paused & earlier)).values())

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(jitter, "_CHANCE", 1)
            patch.setattr(jitter, "_sleep", note_pause)
            with random_pauses():
                eventually(one_was_paused_in_each_process)
