"""What stands in for NVIDIA's driver. As on a stream, work is only queued until someone waits for it."""

import collections
import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
import threading
from pathlib import Path

import numpy as np

from minqat.kernels.cuda.kernel import cache_folder
from tests.support.gpu.translate import instructions, translate

_RUNTIME = Path(__file__).with_name("runtime.c")
_FLAGS = ["-O1", "-w", "-ffp-contract=off", "-fwrapv", "-fno-strict-aliasing", "-shared", "-fPIC"]
_ERRORS = {-1: "a shuffle or a matrix product by part of a warp", -2: "threads that do not meet at a barrier"}
_ALIGNMENT = 256
_running = threading.RLock()  # a compiled kernel keeps its threads in globals


class KernelFault(AssertionError):
    """A kernel did what a GPU does not allow."""


@functools.cache
def _compiled(ptx):
    statements, registers = translate(ptx)
    digest = hashlib.sha256(statements.encode() + _RUNTIME.read_bytes()).hexdigest()[:16]
    library = cache_folder().parent / "emulated" / f"{digest}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            Path(folder, "kernel.inc").write_text(statements)
            built = Path(folder, "kernel.so")
            options = f"-DREGISTERS={registers}", "-I", folder, "-o", built, "-lm"
            subprocess.run(["gcc", *_FLAGS, _RUNTIME, *options], check=True)
            built.replace(library)
    launch = ctypes.CDLL(os.fspath(library)).launch
    launch.argtypes = [ctypes.c_uint64] * 7
    return launch


def _matrices(address, rows, columns, layout, count):
    """A stack of column-major matrices, as cuBLAS's manual defines it."""
    leading, stride = layout
    assert leading >= rows, "cuBLAS refuses this leading dimension"
    first = np.ctypeslib.as_array((ctypes.c_float * 1).from_address(address))
    return np.lib.stride_tricks.as_strided(first, (count, rows, columns), (4 * stride, 4, 4 * leading))


class EmulatedDriver:
    name = "emulated GPU"
    shared_bytes = 64 << 10  # the least of any GPU that minqat runs on
    capacity = 1 << 30
    has_blas = True

    def __init__(self, ordinal):
        self.reversed = False  # the order of blocks, warps and lanes
        self.counts = collections.Counter()  # of launches, graph replays and copies
        self._memory, self._ranges = {}, None
        self._stream = self._work = collections.deque()

    @property
    def used(self):
        return sum(array.nbytes for array in self._memory.values())

    def allocate(self, nbytes):
        self.synchronize()
        if self.used + nbytes > self.capacity:
            raise MemoryError(f"The {self.name} has no room for {nbytes:,} more bytes.")
        block = np.full(nbytes + 2 * _ALIGNMENT, 0xFF, np.uint8)
        array = block[-block.ctypes.data % _ALIGNMENT :][:nbytes]
        with _running:
            self._memory[array.ctypes.data], self._ranges = array, None
        return array.ctypes.data

    def free(self, address):
        def release():
            del self._memory[address]
            self._ranges = None

        self._stream.append(release)

    def pinned(self, nbytes):
        return np.zeros(nbytes, np.uint8)

    def _allocations(self):
        if self._ranges is None:
            self._ranges = np.array(sorted((at, at + array.nbytes) for at, array in self._memory.items()), np.uint64)
        return self._ranges

    def _copy(self, target, source, nbytes, on_device):
        starts, stops = self._allocations().T
        assert ((starts <= on_device) & (on_device + nbytes <= stops)).any(), "a copy outside any allocation"
        ctypes.memmove(target, source, nbytes)

    def upload(self, address, pinned):
        self.counts["upload"] += 1
        self._stream.append(lambda: self._copy(address, pinned.ctypes.data, pinned.nbytes, address))

    def download(self, target, address):
        self.counts["download"] += 1
        self._stream.append(lambda: self._copy(target.ctypes.data, address, target.nbytes, address))
        self.synchronize()

    def synchronize(self):
        with _running:
            while self._stream:
                self._stream.popleft()()

    def load(self, name, ptx):
        return name, ptx, _compiled(ptx)

    def launch(self, function, blocks, threads, shared_bytes, words):
        name, ptx, launch = function
        assert 0 < blocks < 2**31 and threads % 32 == 0 and shared_bytes <= self.shared_bytes
        words = words.copy()

        def run():
            ranges = self._allocations()
            arrays = words.ctypes.data, ranges.ctypes.data, len(ranges)
            if error := launch(blocks, threads, shared_bytes, *arrays, self.reversed):
                raise KernelFault(f"{name}: {_ERRORS.get(error) or 'a bad access at ' + instructions(ptx)[error - 1]}")

        self._queue("launch", run)

    def gemm(self, problem, a, b, c):
        transpose_a, transpose_b, m, n, k, a_layout, b_layout, c_layout, beta, count = problem

        def run():
            left = _matrices(a, k, m, a_layout, count).mT if transpose_a else _matrices(a, m, k, a_layout, count)
            right = _matrices(b, n, k, b_layout, count).mT if transpose_b else _matrices(b, k, n, b_layout, count)
            result = _matrices(c, m, n, c_layout, count)
            result[...] = left @ right + (beta * result if beta else 0)

        self._queue("gemm", run)

    def _queue(self, kind, run):
        with _running:
            self.counts[kind] += self._work is self._stream
            self._work.append(run)

    def record(self, launch_all):
        with _running:
            self._work = recorded = []
            try:
                launch_all()
            finally:
                self._work = self._stream

        def replay():
            self.counts["graph"] += 1
            self._stream.extend(recorded)

        return replay
