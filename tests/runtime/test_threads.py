import contextlib
import signal
import threading
import time

import numpy as np
import pytest

from minqat.runtime import threads


def test_every_work_is_done_once_though_no_thread_can_start(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threads, "_pool", threads._pool.__wrapped__)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    done = []
    threads.run_together(*[lambda i=i: done.append(i) for i in range(4)])
    assert sorted(done) == [0, 1, 2, 3]


def test_works_run_at_once_and_an_error_reaches_the_caller():
    meeting = threading.Barrier(3, timeout=30)
    with pytest.raises(ZeroDivisionError):
        threads.run_together(meeting.wait, meeting.wait, lambda: meeting.wait() / 0)


def test_ctrl_c_at_any_moment_leaves_the_threads_working():
    meeting, previous = threading.Barrier(2, timeout=30), signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in np.random.default_rng(0).uniform(1e-5, 3e-4, 1000):
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                for _ in range(20):
                    threads.run_together(int, int)
                time.sleep(1)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    threads.run_together(meeting.wait, meeting.wait)
    assert not meeting.broken
