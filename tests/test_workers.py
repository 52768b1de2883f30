"""The threads that run a session's background tasks."""

import random
import threading

from jax_xhost._base._workers import Workers


def test_a_paused_task_runs_again_though_its_worker_is_woken_just_as_it_falls_due():
    """Before Python 3.13, a worker that waited in `SimpleQueue.get` would then sleep for ever."""
    workers, done = Workers(), threading.Event()
    dice = random.Random(0)
    pauses = [dice.uniform(0, 50e-6) for _ in range(20_000)]

    def task():
        workers.submit(lambda: None)
        return pauses.pop() if pauses else done.set()

    try:
        workers.submit(lambda: done.wait() and None)  # It keeps the other worker away.
        workers.submit(task)
        left = len(pauses)
        while not done.wait(15):
            assert len(pauses) < left, f"it stopped with {left} pauses to go"
            left = len(pauses)
    finally:
        done.set()
        workers.stop()
    for thread in workers.threads:
        thread.join(10)
        assert not thread.is_alive()
