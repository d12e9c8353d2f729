"""The driver layer over a mock of NVIDIA's bindings, with memory pools and without."""

import contextlib
import gc
import itertools
import shutil
import threading
from unittest import mock

import numpy as np
import pytest

import minqat as mq
from minqat.core.device import backend
from minqat.core.op import OPS, Spec
from minqat.runtime.backend import Call

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("gcc"), reason="The mock needs gcc.")]
MB = 1 << 20
_UNUSED_ORDINALS = itertools.count(1000)  # back ends are kept by device


@pytest.fixture
def open_mock(monkeypatch):
    """A function that puts a mock under the driver layer, and opens a GPU."""
    pytest.importorskip("numba_cuda")
    from minqat.kernels.cuda import driver

    opened = []

    def open_mock(bindings, ordinal=0):
        monkeypatch.setattr(driver, "cuda", bindings)
        opened.append(driver.Driver(ordinal))
        return opened[-1]

    gc.collect()  # a real GPU's memory must not be freed through the mock
    yield open_mock
    for each in opened:  # nor the mock's through a later one
        each._current, each._memory = contextlib.nullcontext, mock.Mock()


def new_bindings(**options):
    from tests.support.gpu.bindings import Bindings

    return Bindings(**options)


@pytest.fixture(params=[True, False], ids=["pools", "no pools"])
def mocked(request, open_mock, monkeypatch):
    """The mock, and a new back end over it."""
    bindings = new_bindings(pools=request.param)
    monkeypatch.setattr("minqat.kernels.cuda.backend.open_driver", lambda _: open_mock(bindings))
    yield bindings, backend(mq.Device("cuda", next(_UNUSED_ORDINALS)))
    assert not any(bindings.contexts.values()), "a context was left current"


def doubling(gpu):
    """A program of one launch that has not run, with its input and its output."""
    x, y = (gpu.empty(Spec((4,), np.dtype(np.float32))) for _ in range(2))
    gpu.write(x, np.arange(4))
    return gpu.bind([Call(OPS["add"], [x, x], [y], {})]), x, y


def test_a_plan_runs_and_gives_everything_back(mocked):
    bindings, gpu = mocked
    plan, x = mq.Plan(lambda x: (x * x + x).sum(1), gpu.device), np.arange(12, dtype=np.float32).reshape(3, 4)
    for shift in range(3):  # plain launches, the capture, and a replay
        np.testing.assert_array_equal(plan(x + shift), ((x + shift) ** 2 + x + shift).sum(1))
    assert bindings.calls["cuGraphLaunch"] == 2
    assert bool(bindings.calls["cuMemAlloc"]) != bindings.pools == bindings.calls["cuMemPoolCreate"]
    del plan
    gc.collect()
    gpu.driver.synchronize()
    assert not bindings.sizes and not bindings.graphs


def test_memory_outlives_the_work_that_is_queued(mocked):
    bindings, gpu = mocked
    program, x, y = doubling(gpu)
    program()
    del program, x
    with pytest.raises(MemoryError, match="mock GPU has no room for"):  # which first gives back all that it can
        gpu.allocate(1 << 40)
    assert bindings.used == y.nbytes and gpu.read(y).tolist() == [0, 2, 4, 6]


def test_memory_freed_during_a_wait_outlives_its_work_too(mocked):
    """As when another thread launches just as the stream has run dry."""
    bindings, gpu = mocked
    pending, wait = [doubling(gpu)], bindings.cuStreamSynchronize
    y = pending[0][2]

    def wait_and_launch(stream):
        status = wait(stream)
        if pending:
            pending.pop()[0]()
        return status

    bindings.cuStreamSynchronize = wait_and_launch
    with pytest.raises(MemoryError):
        gpu.allocate(1 << 40)
    assert gpu.read(y).tolist() == [0, 2, 4, 6]


@pytest.mark.parametrize("by_another_thread", [False, True])
def test_memory_freed_during_a_capture_is_freed_once_and_afterwards(mocked, by_another_thread):
    bindings, gpu = mocked
    (program, _, y), garbage = doubling(gpu), [gpu.allocate(MB)]

    def free_and_wait():
        garbage.clear()
        gpu.driver.synchronize()

    other = threading.Thread(target=free_and_wait if by_another_thread else None)

    def launch_all():
        other.start()
        other.join(0.1) if by_another_thread else free_and_wait()
        program.launches[0]()

    replay = gpu.driver.record(launch_all)
    other.join()
    replay(), replay()
    assert gpu.read(y).tolist() == [0, 2, 4, 6] and MB not in bindings.sizes.values()


def test_no_code_is_loaded_during_a_capture(mocked):
    _, gpu = mocked
    program, _, y = doubling(gpu)
    kernel = program._jobs[0].kernel
    other = threading.Thread(target=gpu.driver.load, args=(kernel.name, kernel.ptx))
    gpu.driver.record(lambda: (other.start(), other.join(0.1), program.launches[0]()))()
    other.join()
    assert gpu.read(y).tolist() == [0, 2, 4, 6]


@pytest.mark.parametrize("wanted", ["memory", "code", "a graph"])
def test_freed_memory_is_given_back_to_whatever_needs_it(mocked, wanted):
    bindings, gpu = mocked
    program, *_ = doubling(gpu)
    kernel = program._jobs[0].kernel
    bindings.capacity = bindings.used + MB
    gpu.allocate(MB)  # and freed at once
    if wanted == "memory":
        gpu.allocate(MB)
    elif wanted == "code":
        gpu.driver.load(kernel.name, kernel.ptx)
    else:
        gpu.driver.record(program.launches[0])
    assert bindings.used == bindings.capacity - MB * (wanted != "memory")


def test_a_pool_that_is_refused_is_done_without(open_mock):
    bindings = new_bindings()
    bindings.refusals["cuMemPoolCreate"] = "NOT_SUPPORTED"
    open_mock(bindings).allocate(MB)
    assert bindings.calls["cuMemAlloc"] == 1


def test_without_pools_freed_memory_does_not_pile_up(open_mock, monkeypatch):
    bindings = new_bindings(pools=False)
    monkeypatch.setattr("minqat.kernels.cuda.driver._KEPT_BYTES", 4 * MB)
    driver, most = open_mock(bindings), 0
    for _ in range(20):
        driver.free(driver.allocate(MB))
        most = max(most, bindings.used)
    assert most == 5 * MB and bindings.calls["cuStreamSynchronize"] == 3


@pytest.mark.parametrize("breaks_the_capture", [False, True])
def test_a_failure_during_a_capture_keeps_its_cause_and_harms_nothing(mocked, breaks_the_capture):
    bindings, gpu = mocked
    program, _, y = doubling(gpu)

    def launch_all():
        bindings.streams[1].is_broken, bindings.refusals["cuLaunchKernel"] = breaks_the_capture, "OUT_OF_MEMORY"
        program.launches[0]()

    with pytest.raises(MemoryError):  # which a plan recovers from
        gpu.driver.record(launch_all)
    assert not bindings.graphs
    gpu.driver.record(program.launches[0])()
    assert gpu.read(y).tolist() == [0, 2, 4, 6]


@pytest.mark.parametrize(
    ("options", "ordinal", "message"),
    [
        ({}, 1, "There is no cuda:1. This machine has 1 GPU\\."),
        ({"version": 12080}, 0, "is for CUDA 12"),
        ({"capability": (7, 0)}, 0, "is a mock GPU, but minqat needs compute capability 7.5"),
    ],
)
def test_a_gpu_that_will_not_do_is_refused(open_mock, options, ordinal, message):
    with pytest.raises(mq.MinqatError, match=message):
        open_mock(new_bindings(**options), ordinal)
