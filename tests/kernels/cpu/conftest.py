import ctypes
import mmap

import numpy as np
import pytest

from minqat.kernels.cpu import program
from minqat.runtime.backend import ALIGNMENT, Backend


@pytest.fixture
def guarded_memory(monkeypatch):
    """Every allocation starts as garbage, and ends where a page begins that cannot be touched."""

    def allocate(self, nbytes):
        size = nbytes + -nbytes % ALIGNMENT
        usable = size + -size % mmap.PAGESIZE
        block = np.frombuffer(mmap.mmap(-1, usable + mmap.PAGESIZE), np.uint8)
        block[:] = 0xFF
        assert (
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(block.ctypes.data + usable), ctypes.c_size_t(mmap.PAGESIZE), 0)
            == 0
        )
        return np.frombuffer(memoryview(block[usable - size :][:nbytes]), np.uint8)  # so that it shows no more

    monkeypatch.setattr(Backend, "allocate", allocate)


@pytest.fixture
def eager_threads(monkeypatch):
    """Any op is worth cutting into parts, and any program worth waking threads for."""
    monkeypatch.setattr(program, "_WORK_A_PART", 1)
    monkeypatch.setattr(program, "_WORK_A_THREAD", 1)
