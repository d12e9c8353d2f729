"""The threads that share a batch, or a long eager call."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

from minqat.runtime.interrupts import uninterrupted


@functools.cache
def _threads(process: int) -> ThreadPoolExecutor:
    """One pool for each process, because threads do not survive a fork."""
    return ThreadPoolExecutor(max_workers=256, thread_name_prefix="minqat")


def submit(function: Callable[..., None], *arguments: object) -> Future[None]:
    try:
        return _threads(os.getpid()).submit(function, *arguments)
    except RuntimeError as error:  # there is no room for another thread's stack
        raise MemoryError(error) from None


def finish(running: Sequence[Future[None]]) -> None:
    """Wait for them all, even through Ctrl-C: they write into memory that a later call reuses."""
    if running:
        with uninterrupted():
            wait(running)
        for future in running:
            future.result()
