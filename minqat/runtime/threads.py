"""The threads that share a batch, a large sample or a long eager call.

They are not `concurrent.futures`', whose pool stays locked for good if Ctrl-C lands while work is handed to it.
"""

from __future__ import annotations

import contextlib
import functools
import os
import queue
import threading
from collections.abc import Callable
from typing import TypeAlias

from minqat.runtime.interrupts import uninterrupted

Work: TypeAlias = Callable[[], object]


@functools.cache
def _pool(process: int) -> tuple[queue.SimpleQueue[Work], list[threading.Thread]]:
    """One for each process, because threads do not survive a fork."""
    return queue.SimpleQueue(), []


def _serve(waiting: queue.SimpleQueue[Work]) -> None:
    while True:
        waiting.get()()


def offer(*works: Work) -> None:
    """Let threads take these, and do not wait. They may do so late or, if none can be started, never."""
    waiting, threads = _pool(os.getpid())
    with contextlib.suppress(RuntimeError):  # no room for another stack, or Python is shutting down
        while len(threads) < len(works):
            (thread := threading.Thread(target=_serve, args=(waiting,), name="minqat", daemon=True)).start()
            threads.append(thread)
    for work in works if threads else ():
        waiting.put(work)


class _Job:
    """Work that is done once, by whichever thread comes to it first."""

    def __init__(self, work: Work | None) -> None:
        self.work, self.lock, self.errors = work, threading.Lock(), list[BaseException]()

    def __call__(self) -> None:
        with self.lock:
            work, self.work = self.work, None
            try:
                work and work()
            except BaseException as error:
                self.errors.append(error)


def run_together(first: Work, *others: Work) -> None:
    """None is still running on return, even after Ctrl-C: they write into memory that a later call reuses."""
    if not others:
        first()
        return
    jobs = [_Job(work) for work in others]
    try:
        offer(*jobs)
        first()
        for job in reversed(jobs):  # the last is the likeliest to be waiting still
            job()
            if job.errors:
                raise job.errors[0]
    finally:
        with uninterrupted():
            for job in jobs:
                with job.lock:
                    job.work = None
