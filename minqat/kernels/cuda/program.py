"""Collect the kernel calls of a list of ops, and replay them as one CUDA graph.

An op's *launcher* is plain Python. It gets the op's input arrays, output arrays and attributes, and adds jobs to
a `Program`. Sizes are arguments, so a new shape never compiles anything.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from minqat.core.op import Array, Spec
from minqat.kernels.cuda.kernel import Kernel, Pointer
from minqat.kernels.cuda.memory import Block, DeviceArray
from minqat.kernels.cuda.order import Access, group_jobs
from minqat.kernels.cuda.transfer import as_bytes
from minqat.runtime.arena import aligned

if TYPE_CHECKING:
    from minqat.kernels.cuda.backend import CudaBackend

Launcher = TypeVar("Launcher", bound=Callable[..., None])
Argument: TypeAlias = DeviceArray | float | None
LAUNCHERS: dict[str, Callable[..., None]] = {}
_FILLS_THE_GPU = 2048  # blocks. Such a job gains nothing from company, and is spared looking up its arguments.


def launches(*op_names: str) -> Callable[[Launcher], Launcher]:
    def register(launcher: Launcher) -> Launcher:
        LAUNCHERS.update(dict.fromkeys(op_names, launcher))
        return launcher

    return register


def ceil_divide(size: int, step: int) -> int:
    return -(-size // step)


class Gemm(NamedTuple):
    """C = op(A) op(B) + beta C for `count` triples, in cuBLAS's own column-major terms and order."""

    transpose_a: bool
    transpose_b: bool
    m: int
    n: int
    k: int
    a: tuple[int, int]  # the leading dimension, and the stride from one matrix to the next
    b: tuple[int, int]
    c: tuple[int, int]
    beta: float
    count_: int


class Job(NamedTuple):
    kernel: Kernel | Gemm
    blocks: int
    shared_bytes: int
    arguments: Sequence[Argument]

    def accesses(self) -> list[Access]:
        if isinstance(self.kernel, Gemm):
            written = [False, False, True]
        else:
            written = [isinstance(parameter, Pointer) and parameter.written for parameter in self.kernel.parameters]
        return [
            Access(array.address, array.address + array.nbytes, writes)
            for array, writes in zip(self.arguments, written)
            if isinstance(array, DeviceArray)
        ]

    def words(self) -> list[int]:
        return [_word(argument) for argument in self.arguments]


def _word(argument: Argument) -> int:
    if isinstance(argument, DeviceArray):
        return argument.address
    return int(np.float32(argument).view(np.int32)) if isinstance(argument, float) else int(argument or 0)


class Program:
    def __init__(self, backend: CudaBackend) -> None:
        self.backend, self.driver = backend, backend.driver
        self.launches: list[Callable[[], None]] = []
        self._jobs: list[Job] = []
        # The host's arrays, scratch that has one user, scratch that ops take turns with, and the jobs' tables.
        self._states, self._private, self._reused, self._tables = Block(), Block(), Block(), Block()
        self._sizes = dict.fromkeys((self._states, self._private, self._reused), 0)
        self._staged: dict[tuple[int, int], int] = {}
        self._pieces: list[Array] = []
        self._reused_by_op = self._runs = 0
        self._graph: Callable[[], None] | None = None

    def start_op(self) -> None:
        self._reused_by_op = 0

    def _reserve(self, block: Block, nbytes: int) -> int:
        self._sizes[block] += aligned(nbytes)
        return self._sizes[block] - aligned(nbytes)

    def staged(self, array: Array) -> DeviceArray:
        """A host array as the GPU sees it. All of them are copied together before each run."""
        assert array.flags.c_contiguous
        key = array.ctypes.data, array.nbytes
        if key not in self._staged:
            self._staged[key] = self._reserve(self._states, array.nbytes)
            self._pieces += [as_bytes(array), np.zeros(aligned(array.nbytes) - array.nbytes, np.uint8)]
        return DeviceArray(self._states, self._staged[key], array.shape, array.dtype)

    def constant(self, array: Array) -> DeviceArray:
        """A host array that never changes, and so is copied once."""
        placed = self.backend.empty(Spec(array.shape, array.dtype))
        self.backend.write(placed, array)
        return placed

    def scratch(self, size: int, dtype: DTypeLike = np.float32) -> DeviceArray:
        """Room for `size` values that lasts for this op."""
        nbytes = size * np.dtype(dtype).itemsize
        if nbytes < self.backend.smallest_reused:
            return DeviceArray(self._private, self._reserve(self._private, nbytes), (size,), np.dtype(dtype))
        offset, self._reused_by_op = self._reused_by_op, self._reused_by_op + aligned(nbytes)
        self._sizes[self._reused] = max(self._sizes[self._reused], self._reused_by_op)
        return DeviceArray(self._reused, offset, (size,), np.dtype(dtype))

    def add(self, kernel: Kernel, blocks: int, *arguments: Argument, shared_bytes: int = 0) -> None:
        for argument, parameter in zip(arguments, kernel.parameters, strict=True):
            assert isinstance(argument, float) == (parameter is float), f"{kernel}: {argument} is no {parameter}"
            if isinstance(argument, DeviceArray):
                assert parameter.dtype.bitwidth in (8, 8 * argument.dtype.itemsize), f"{kernel}: {argument.dtype}"
        if blocks:
            self._jobs.append(Job(kernel, blocks, shared_bytes, arguments))

    def spread(self, kernel: Kernel, size: int, *arguments: Argument, each: int = 1) -> None:
        """Add a job with a thread for each `each` of `size` things."""
        self.add(kernel, ceil_divide(size, each * kernel.threads), *arguments)

    def add_gemm(self, problem: Gemm, a: DeviceArray, b: DeviceArray, c: DeviceArray) -> None:
        self._jobs.append(Job(problem, _FILLS_THE_GPU, 0, (a, b, c)))

    def link(self) -> Program:
        """Allocate the program's own memory, and turn its jobs into launches."""
        for block, nbytes in self._sizes.items():
            block.allocate(self.driver, nbytes)
        jobs = self._jobs
        kinds = [job.kernel if job.blocks < _FILLS_THE_GPU else number for number, job in enumerate(jobs)]
        groups = [[jobs[n] for n in group] for group in group_jobs(kinds, [job.accesses() for job in jobs])]
        tables = [_table(group) for group in groups]
        nbytes = sum(table.nbytes for table in tables)
        address = self._tables.allocate(self.driver, nbytes).address
        self.backend.uploader.send(address, [as_bytes(table) for table in tables], nbytes)
        for group, table in zip(groups, tables):
            self.launches.append(self._launch(group, address if table.size else 0))
            address += table.nbytes
        return self

    def _launch(self, group: Sequence[Job], table: int) -> Callable[[], None]:
        kernel, words = group[0].kernel, group[0].words()
        if isinstance(kernel, Gemm):
            return functools.partial(self.driver.gemm, kernel, *words)
        shape = sum(job.blocks for job in group), kernel.threads, max(job.shared_bytes for job in group)
        function = self.backend.function(kernel)
        return functools.partial(self.driver.launch, function, *shape, np.array([table, *words], np.int64))

    def _launch_all(self) -> None:
        for launch in self.launches:
            launch()

    def __call__(self) -> None:
        """Queue the work, without waiting for it."""
        self.backend.uploader.send(self._states.address, self._pieces, self._sizes[self._states])
        self._runs += 1
        # An eager op runs only once, which would not repay making a graph.
        if self._runs == 1 or len(self.launches) < 2 or not self.backend.use_graphs:
            self._launch_all()
        else:
            self._graph = self._graph or self.driver.record(self._launch_all)
            self._graph()


def _table(group: Sequence[Job]) -> Any:
    """What a block looks its job up in: see `kernel._job_reader`. A lone job needs none."""
    if len(group) == 1:
        return np.zeros(0, np.int64)
    blocks = np.array([job.blocks for job in group], np.int64)
    rows = np.column_stack([blocks.cumsum() - blocks, [job.words() for job in group]])
    return np.concatenate([np.repeat(blocks.sum() + rows.shape[1] * np.arange(len(group)), blocks), rows.ravel()])
