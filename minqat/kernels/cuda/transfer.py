"""Copies from the host, through a ring of pinned memory so that none waits for the GPU."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from minqat.core.op import Array
from minqat.runtime.arena import aligned

if TYPE_CHECKING:
    from minqat.kernels.cuda.driver import Driver

RING_BYTES = 16 << 20


def as_bytes(array: Array) -> Array:
    """A live view, if the array is contiguous."""
    return array.reshape(-1).view(np.uint8)


class Uploader:
    def __init__(self, driver: Driver) -> None:
        self._driver, self._ring, self._used = driver, driver.pinned(RING_BYTES), 0
        self._lock = threading.Lock()

    def send(self, address: int, pieces: Sequence[Array], nbytes: int) -> None:
        """Put these arrays of bytes side by side at `address`, with one copy if the ring holds them."""
        if nbytes > len(self._ring):
            whole = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
            for start in range(0, nbytes, len(self._ring)):
                part = whole[start : start + len(self._ring)]
                self.send(address + start, [part], len(part))
        elif nbytes:
            with self._lock:
                if self._used + nbytes > len(self._ring):
                    self._driver.synchronize()  # earlier copies may still be reading the start of the ring
                    self._used = 0
                slot = np.concatenate(pieces, out=self._ring[self._used : self._used + nbytes])
                self._used += aligned(nbytes)
                self._driver.upload(address, slot)
