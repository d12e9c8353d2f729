"""All that minqat asks of NVIDIA's driver. The tests put a PTX interpreter in its place.

Everything runs in order on one stream of the GPU's primary context. Only `synchronize` and `download` wait for it, and
an allocation that needs freed memory back. The calls are those of the CUDA driver API, through `cuda.bindings`.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from cuda.bindings import driver as cuda

from minqat.core.errors import MinqatError
from minqat.core.op import Array
from minqat.kernels.cuda.blas import Blas
from minqat.kernels.cuda.kernel import CAPABILITY
from minqat.kernels.cuda.memory import Block
from minqat.kernels.cuda.program import Gemm

_DRIVER_VERSION = 13000  # the PTX comes from CUDA 13's compiler
_KEPT_BYTES = 256 << 20  # of freed memory, that need not go back to the driver at once


class CudaError(RuntimeError):
    """The driver refused a call."""


class DeviceMemoryError(MemoryError):
    """The GPU's memory is used up."""


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status == cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise DeviceMemoryError("The GPU is out of memory.")
    if status != cuda.CUresult.CUDA_SUCCESS:
        raise CudaError(f"{function.__name__} failed with {status.name}.")
    return results[0] if results else None


def count_devices() -> int:
    """Raises MinqatError if the driver cannot be used."""
    try:
        _call(cuda.cuInit, 0)
    except CudaError as error:
        raise MinqatError(f"The NVIDIA driver found no GPU that it can use: {error} Choose the cpu device.") from None
    except RuntimeError:  # the bindings could not load libcuda
        raise MinqatError("There is no NVIDIA driver on this machine. Install one, or choose the cpu device.") from None
    if (version := _call(cuda.cuDriverGetVersion)) < _DRIVER_VERSION:
        raise MinqatError(f"The NVIDIA driver is for CUDA {version // 1000}. Update it to 580 or later, for CUDA 13.")
    return _call(cuda.cuDeviceGetCount)


class _PooledMemory:
    """Allocated and freed in the stream's order. A pool of our own leaves the settings of other libraries alone."""

    held_bytes = 0  # the pool limits them itself

    def __init__(self, ordinal: int, stream: Any) -> None:
        properties = cuda.CUmemPoolProps()
        properties.allocType = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = ordinal
        self._pool, self._stream = _call(cuda.cuMemPoolCreate, properties), stream
        threshold = cuda.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        _call(cuda.cuMemPoolSetAttribute, self._pool, threshold, cuda.cuuint64_t(_KEPT_BYTES))

    def allocate(self, nbytes: int) -> int:
        return int(_call(cuda.cuMemAllocFromPoolAsync, nbytes, self._pool, self._stream))

    def free(self, address: int) -> None:
        _call(cuda.cuMemFreeAsync, address, self._stream)

    def give_back(self) -> None:
        _call(cuda.cuStreamSynchronize, self._stream)
        _call(cuda.cuMemPoolTrimTo, self._pool, 0)


class _PlainMemory:
    """For drivers with no pools, such as those of some virtual GPUs, and of Windows in TCC mode.

    cuMemFree need not wait for the work that uses the memory. It may also wait for the whole context, which would
    break a capture. The garbage collector frees at any moment, so `free` only takes note.
    """

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._sizes: dict[int, int] = {}
        self._freed: collections.deque[int] = collections.deque()
        self.held_bytes = 0  # a race between threads can only misjudge when to give them back

    def allocate(self, nbytes: int) -> int:
        address = int(_call(cuda.cuMemAlloc, nbytes))
        self._sizes[address] = nbytes
        return address

    def free(self, address: int) -> None:
        self.held_bytes += self._sizes.pop(address)
        self._freed.append(address)

    def give_back(self) -> None:
        # Another thread may queue work and free its memory during the wait, so count first.
        count, self.held_bytes = len(self._freed), 0
        _call(cuda.cuStreamSynchronize, self._stream)
        for _ in range(count):
            _call(cuda.cuMemFree, self._freed.popleft())


class Driver:
    def __init__(self, ordinal: int) -> None:
        if ordinal >= (count := count_devices()):
            raise MinqatError(f"There is no cuda:{ordinal}. This machine has {count} GPU{'s' * (count != 1)}.")
        device = _call(cuda.cuDeviceGet, ordinal)

        def attribute(name: str) -> int:
            which = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return _call(cuda.cuDeviceGetAttribute, which, device)

        self.name = _call(cuda.cuDeviceGetName, 256, device).partition(b"\0")[0].decode()
        if (attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")) < CAPABILITY:
            raise MinqatError(f"cuda:{ordinal} is a {self.name}, but minqat needs compute capability 7.5 or later.")
        self.shared_bytes = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self._context = _call(cuda.cuDevicePrimaryCtxRetain, device)
        # Held during a capture. Calls that may wait for the whole context take it too, since they would break one.
        self._lock = threading.RLock()
        with self._current():
            self._stream = self._work = _call(cuda.cuStreamCreate, cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)
            # Recording has a stream of its own, so that memory freed meanwhile is not freed by the graph.
            self._recording = _call(cuda.cuStreamCreate, cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)
            self._memory: _PooledMemory | _PlainMemory = _PlainMemory(self._stream)
            if attribute("MEMORY_POOLS_SUPPORTED"):
                with contextlib.suppress(CudaError):  # a driver may still refuse to make one
                    self._memory = _PooledMemory(ordinal, self._stream)

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        """A context is current for one thread, and the caller may be using another GPU."""
        _call(cuda.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            cuda.cuCtxPopCurrent()

    def _ask(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with self._current():
            return _call(function, *arguments)

    def _give_back(self) -> None:
        """Wait for the stream, and return all freed memory to the driver, unless this thread is capturing."""
        with self._lock:
            if self._work is self._stream:
                with self._current():
                    self._memory.give_back()

    def _with_room(self, ask: Callable[[], Any]) -> Any:
        """For a call that takes memory on the GPU, which may be lacking only because we hold on to freed memory."""
        with self._current():
            try:
                return ask()
            except MemoryError:
                self._give_back()
                return ask()

    def allocate(self, nbytes: int) -> int:
        if self._memory.held_bytes > _KEPT_BYTES:
            self._give_back()
        try:
            return self._with_room(lambda: self._memory.allocate(nbytes))
        except DeviceMemoryError:
            raise DeviceMemoryError(f"The {self.name} has no room for {nbytes:,} more bytes.") from None

    def free(self, address: int) -> None:
        """Takes effect after the work that is already queued. It takes no lock: the garbage collector calls it."""
        # After a fault every call fails, and the first failure was raised.
        with contextlib.suppress(CudaError), self._current():
            self._memory.free(address)

    def pinned(self, nbytes: int) -> Array:
        """Host memory that the GPU reads directly. It is never freed."""
        address = int(self._ask(cuda.cuMemHostAlloc, nbytes, 0))
        return np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(address))

    def upload(self, address: int, pinned: Array) -> None:
        """The source must stay as it is until the next `synchronize`."""
        self._ask(cuda.cuMemcpyHtoDAsync, address, pinned.ctypes.data, pinned.nbytes, self._stream)

    def download(self, target: Array, address: int) -> None:
        self._ask(cuda.cuMemcpyDtoHAsync, target.ctypes.data, address, target.nbytes, self._stream)
        self.synchronize()

    def synchronize(self) -> None:
        self._ask(cuda.cuStreamSynchronize, self._stream)
        if self._memory.held_bytes:
            self._give_back()

    def load(self, name: str, ptx: str) -> Any:
        """The driver compiles the PTX for this GPU, and keeps the result in a cache of its own."""
        with self._lock, self._current():
            module = self._with_room(lambda: _call(cuda.cuModuleLoadData, ptx.encode()))
            function = self._with_room(lambda: _call(cuda.cuModuleGetFunction, module, name.encode()))
            limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _call(cuda.cuFuncSetAttribute, function, limit, self.shared_bytes)
        return function

    def launch(self, function: Any, blocks: int, threads: int, shared_bytes: int, words: Array) -> None:
        """`words` holds one int64 for each parameter."""
        pointers = words.ctypes.data + 8 * np.arange(len(words), dtype=np.int64)
        with self._lock:
            shape = blocks, 1, 1, threads, 1, 1, shared_bytes
            self._ask(cuda.cuLaunchKernel, function, *shape, self._work, pointers.ctypes.data, 0)

    @functools.cached_property
    def _blas(self) -> Blas | None:
        with self._lock:
            return self._with_room(lambda: Blas.open(lambda nbytes: Block().allocate(self, nbytes)))

    @property
    def has_blas(self) -> bool:
        return self._blas is not None

    def gemm(self, problem: Gemm, a: int, b: int, c: int) -> None:
        assert self._blas is not None
        with self._lock, self._current():
            self._blas.gemm(int(self._work), problem, a, b, c)

    def record(self, launch_all: Callable[[], None]) -> Callable[[], None]:
        """Capture the launches that a function makes as one CUDA graph. Returns what replays it."""
        with self._lock, self._current():
            _call(cuda.cuStreamBeginCapture, self._recording, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            try:
                self._work = self._recording
                launch_all()
            except BaseException:
                # Ending a broken capture fails too, which must not hide the cause.
                with contextlib.suppress(CudaError):
                    cuda.cuGraphDestroy(_call(cuda.cuStreamEndCapture, self._recording))
                raise
            finally:
                self._work = self._stream
            graph = _call(cuda.cuStreamEndCapture, self._recording)
            try:
                executable = self._with_room(lambda: _call(cuda.cuGraphInstantiate, graph, 0))
            finally:
                cuda.cuGraphDestroy(graph)
        replay = functools.partial(self._ask, cuda.cuGraphLaunch, executable, self._stream)
        weakref.finalize(replay, cuda.cuGraphExecDestroy, executable).atexit = False
        return replay
