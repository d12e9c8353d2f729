"""What stands in for `cuda.bindings.driver`, written from the documentation of the CUDA driver API.

The types and constants are NVIDIA's own, and kernels run on the emulator. Where the documentation allows a driver two
behaviours, this takes the one that hurts. What it calls undefined raises AssertionError.
"""

import collections
import ctypes
import functools
import inspect
import re
import threading
from types import SimpleNamespace

import numpy as np
from cuda.bindings import driver as nvidia

from tests.support.gpu.driver import EmulatedDriver


class Refusal(Exception):
    """Its argument is the name of a CUresult, after CUDA_ERROR_."""


def require(condition, error):
    if not condition:
        raise Refusal(error)


def api(function=None, *, context=True):
    """Give results as the bindings do, after a status. Most calls need a context that is current for their thread."""
    if function is None:
        return functools.partial(api, context=context)
    name = function.__name__
    assert len(inspect.signature(function).parameters) - 1 == len(inspect.signature(getattr(nvidia, name)).parameters)

    @functools.wraps(function)
    def call(self, *arguments):
        self.calls[name] += 1
        try:
            require(self.is_initialised or name in ("cuInit", "cuDriverGetVersion"), "NOT_INITIALIZED")
            require(not context or self.contexts[threading.get_ident()], "INVALID_CONTEXT")
            require(name not in self.refusals, self.refusals.pop(name, None))
            result = function(self, *arguments)
        except Refusal as refusal:
            return getattr(nvidia.CUresult, f"CUDA_ERROR_{refusal}"), None
        return (nvidia.CUresult.CUDA_SUCCESS,) if result is None else (nvidia.CUresult.CUDA_SUCCESS, result)

    return call


def _host_bytes(address, nbytes):
    return np.ctypeslib.as_array((ctypes.c_uint8 * nbytes).from_address(address))


class Stream:
    """Work is only queued until someone waits for it."""

    def __init__(self):
        self.work, self.captured, self.is_broken = collections.deque(), None, False

    def add(self, work):
        require(not self.is_broken, "STREAM_CAPTURE_INVALIDATED")
        (self.work if self.captured is None else self.captured).append(work)


class Bindings:
    """One GPU of `capacity` bytes. `refusals` has the error with which the next call of a function is to fail."""

    def __init__(self, *, pools=True, capability=(7, 5), version=13000):
        self.pools, self.capability, self.version, self.capacity = pools, capability, version, 1 << 30
        self.calls, self.refusals, self.contexts = collections.Counter(), {}, collections.defaultdict(list)
        self.is_initialised, self.streams, self.graphs, self.pinned = False, [], [], []
        self.gpu, self.sizes = EmulatedDriver(0), {}
        self.pooled = self.threshold = 0  # the freed bytes that the pool holds, and those that it may keep

    def __getattr__(self, name):
        assert not re.match("cu[A-Z]", name), f"{name} is not written here yet"
        return getattr(nvidia, name)

    @property
    def used(self):
        return sum(self.sizes.values()) + self.pooled

    def _take(self, nbytes):
        require(nbytes, "INVALID_VALUE")
        require(self.used + nbytes <= self.capacity, "OUT_OF_MEMORY")
        self.sizes[address := self.gpu.allocate(nbytes)] = nbytes
        return nvidia.CUdeviceptr(address)

    def _release(self, address):
        self.gpu.free(address)
        self.gpu.synchronize()
        return self.sizes.pop(address)

    def _break_captures(self):
        """No context may be synchronized while one of its streams is being captured."""
        for stream in self.streams:
            stream.is_broken = stream.captured is not None

    @api(context=False)
    def cuInit(self, flags):
        require(flags == 0, "INVALID_VALUE")
        self.is_initialised = True

    @api(context=False)
    def cuDriverGetVersion(self):
        return self.version

    @api(context=False)
    def cuDeviceGetCount(self):
        return 1

    @api(context=False)
    def cuDeviceGet(self, ordinal):
        require(ordinal == 0, "INVALID_DEVICE")
        return nvidia.CUdevice(0)

    @api(context=False)
    def cuDeviceGetName(self, length, device):
        return b"mock GPU\0".ljust(length, b"\xff")

    @api(context=False)
    def cuDeviceGetAttribute(self, attribute, device):
        return {
            "COMPUTE_CAPABILITY_MAJOR": self.capability[0],
            "COMPUTE_CAPABILITY_MINOR": self.capability[1],
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": self.gpu.shared_bytes,
            "MEMORY_POOLS_SUPPORTED": int(self.pools),
        }[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    @api(context=False)
    def cuDevicePrimaryCtxRetain(self, device):
        return nvidia.CUcontext(1)

    @api(context=False)
    def cuCtxPushCurrent(self, context):
        self.contexts[threading.get_ident()].append(context)

    @api
    def cuCtxPopCurrent(self):
        return self.contexts[threading.get_ident()].pop()

    @api
    def cuStreamCreate(self, flags):
        self.streams.append(Stream())
        return self.streams[-1]

    @api
    def cuStreamSynchronize(self, stream):
        stream.is_broken = stream.captured is not None
        require(not stream.is_broken, "STREAM_CAPTURE_UNSUPPORTED")
        while stream.work:
            stream.work.popleft()()
            self.gpu.synchronize()
        self.pooled = min(self.pooled, self.threshold)

    @api
    def cuMemAlloc(self, nbytes):
        return self._take(nbytes)

    @api
    def cuMemFree(self, address):
        """It "may" synchronize. So it breaks captures, and yet waits for no work."""
        require(address in self.sizes, "INVALID_VALUE")
        self._break_captures()
        self._release(address)

    @api
    def cuMemPoolCreate(self, properties):
        require(self.pools, "NOT_SUPPORTED")
        require(properties.allocType == nvidia.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED, "INVALID_VALUE")
        require(properties.location.type == nvidia.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, "INVALID_VALUE")
        return nvidia.CUmemoryPool(1)

    @api
    def cuMemPoolSetAttribute(self, pool, attribute, value):
        assert attribute.name == "CU_MEMPOOL_ATTR_RELEASE_THRESHOLD" and isinstance(value, nvidia.cuuint64_t)
        self.threshold = int(value)

    @api
    def cuMemPoolTrimTo(self, pool, kept):
        self.pooled = min(self.pooled, kept)

    @api
    def cuMemAllocFromPoolAsync(self, nbytes, pool, stream):
        """A pool is free to reuse memory, and this one never does."""
        assert stream.captured is None, "the graph would allocate at each replay"
        return self._take(nbytes)

    @api
    def cuMemFreeAsync(self, address, stream):
        require(self.pools, "NOT_SUPPORTED")
        assert stream.captured is None, "a graph can free only what it allocated"

        def free():
            self.pooled += self._release(address)

        stream.add(free)

    @api
    def cuMemHostAlloc(self, nbytes, flags):
        self.pinned.append(np.empty(nbytes, np.uint8))
        return self.pinned[-1].ctypes.data

    @api
    def cuMemcpyHtoDAsync(self, target, source, nbytes, stream):
        stream.add(lambda: self.gpu.upload(target, _host_bytes(source, nbytes)))

    @api
    def cuMemcpyDtoHAsync(self, target, source, nbytes, stream):
        stream.add(lambda: self.gpu.download(_host_bytes(target, nbytes), source))

    @api
    def cuModuleLoadData(self, image):
        require(self.used < self.capacity, "OUT_OF_MEMORY")
        self._break_captures()  # loading code may synchronize too
        return image.decode()

    @api
    def cuModuleGetFunction(self, module, name):
        entry = re.search(rf"\.entry {name.decode()}\((.*?)\)", module, re.DOTALL)
        require(entry, "NOT_FOUND")
        code = self.gpu.load(name.decode(), module)
        return SimpleNamespace(code=code, parameters=entry[1].count(".param"), shared_bytes=48 << 10)

    @api
    def cuFuncSetAttribute(self, function, attribute, value):
        assert attribute.name == "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES"
        require(value <= self.gpu.shared_bytes, "INVALID_VALUE")
        function.shared_bytes = value

    @api
    def cuLaunchKernel(self, function, blocks, down, deep, threads, rows, layers, shared, stream, parameters, extra):
        """`parameters` points at a pointer to each value. The values are copied before it returns."""
        require(shared <= function.shared_bytes and down == deep == rows == layers == 1 and not extra, "INVALID_VALUE")
        pointers = (ctypes.c_uint64 * function.parameters).from_address(parameters)
        words = np.array([ctypes.c_int64.from_address(pointer).value for pointer in pointers])
        stream.add(lambda: self.gpu.launch(function.code, blocks, threads, shared, words))

    @api
    def cuStreamBeginCapture(self, stream, mode):
        require(stream.captured is None, "ILLEGAL_STATE")
        assert mode.name == "CU_STREAM_CAPTURE_MODE_RELAXED", "the other modes forbid calls that are not checked here"
        stream.captured = []

    @api
    def cuStreamEndCapture(self, stream):
        work, was_broken, stream.captured, stream.is_broken = stream.captured, stream.is_broken, None, False
        require(work is not None, "ILLEGAL_STATE")
        require(not was_broken, "STREAM_CAPTURE_INVALIDATED")
        self.graphs.append(work)
        return work

    @api
    def cuGraphInstantiate(self, graph, flags):
        require(self.used < self.capacity, "OUT_OF_MEMORY")
        self.graphs.append(list(graph))
        return self.graphs[-1]

    @api
    def cuGraphLaunch(self, executable, stream):
        require(any(graph is executable for graph in self.graphs), "INVALID_VALUE")
        for work in executable:
            stream.add(work)

    @api(context=False)
    def cuGraphDestroy(self, graph):
        self.graphs = [other for other in self.graphs if other is not graph]

    @api(context=False)
    def cuGraphExecDestroy(self, executable):
        """Launches that are queued still run."""
        self.graphs = [other for other in self.graphs if other is not executable]
