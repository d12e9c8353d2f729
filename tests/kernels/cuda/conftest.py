"""These tests run on cuda:0 if the machine has one, and otherwise on the same PTX run by the CPU."""

import importlib
import shutil
from unittest import mock

import pytest

import minqat as mq
from minqat.core.device import backend


@pytest.fixture(scope="package")
def gpu():
    """The back end of cuda:0."""
    pytest.importorskip("numba_cuda")
    if mq.Device.parse("auto").kind == "cuda":
        yield backend(mq.Device("cuda"))
        return
    if not shutil.which("gcc"):
        pytest.skip("There is no GPU, and no gcc with which to emulate one.")
    from tests.support.gpu.driver import EmulatedDriver

    with mock.patch.object(importlib.import_module("minqat.kernels.cuda.backend"), "open_driver", EmulatedDriver):
        yield backend(mq.Device("cuda"))
    backend.cache_clear()


@pytest.fixture
def tensor_cores(gpu):
    """The back end, with the switch on."""
    gpu.device.use_tensor_cores(True)
    yield gpu
    gpu.device.use_tensor_cores(False)


@pytest.fixture
def emulated(gpu):
    """The driver, for tests that look inside it."""
    if not hasattr(gpu.driver, "counts"):
        pytest.skip("This looks inside the emulated driver.")
    return gpu.driver
