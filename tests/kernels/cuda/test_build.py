"""What NVIDIA's compiler and assembler make of each kernel, and whether the emulator would notice a fault."""

import re

import numpy as np
import pytest

from minqat.core.op import Spec
from minqat.kernels.cuda.intrinsics import barrier, exchange, load_quad, shared_memory, thread
from minqat.kernels.cuda.kernel import KERNELS, THREADS, FloatsOut, Kernel
from minqat.kernels.cuda.program import Program
from tests.support.gpu.driver import KernelFault

pytestmark = pytest.mark.slow


def assembler_report(ptx, architecture):
    nvjitlink = pytest.importorskip("cuda.bindings.nvjitlink")
    options = [f"-arch={architecture}", "-Xptxas=-v", "-verbose", "-no-cache"]
    linker, source = nvjitlink.create(len(options), options), ptx.encode()
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, source, len(source), "kernel.ptx")
        nvjitlink.complete(linker)
        nvjitlink.get_info_log(linker, log := bytearray(nvjitlink.get_info_log_size(linker)))
    finally:
        nvjitlink.destroy(linker)
    return log.decode()


@pytest.mark.parametrize("name", sorted(KERNELS))
def test_kernel_assembles_with_no_float64_and_no_spills(name):
    pytest.importorskip("numba_cuda")
    ptx = KERNELS[name].ptx
    assert not re.search(r"\.local|\bcall\b", ptx)
    # The one float64 is the first guess at an integer square root, which is then made exact.
    guess = ["cvt.rn.f64.s64", "sqrt.rn.f64", "cvt.rzi.s64.f64"] if name == "int_layer_norm" else []
    assert re.findall(r"\w[\w.]*\.f64\S*", ptx) == guess
    for architecture in ("sm_75", "sm_80", "sm_90"):
        report = assembler_report(ptx, architecture)
        assert set(re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", report)) == {"0"}, report


def _planted_fault(block: int, y: FloatsOut, fault: int) -> None:
    """Without one, it reverses the threads' numbers."""
    numbers = shared_memory(np.float32)
    numbers[thread() + (fault == 1)] = thread()
    if fault != 2 and (fault != 3 or thread() < 64):
        barrier()
    value = numbers[THREADS - 1 - thread()]
    if fault == 4 and thread() < 5:
        value = exchange(value, 1)
    y[thread() + (fault == 5)] = load_quad(y, 1)[0] + load_quad(y, 1)[3] if fault == 6 else value


@pytest.fixture
def run_planted(gpu, emulated):
    kernel = Kernel(_planted_fault)

    def run(fault):
        y, program = gpu.empty(Spec((THREADS,), np.dtype(np.float32))), Program(gpu)
        program.add(kernel, 1, y, fault, shared_bytes=4 * THREADS)
        program.link()()
        return gpu.read(y).tolist()

    yield run
    del KERNELS[kernel.name]


def test_the_emulator_notices_planted_faults(run_planted):
    assert run_planted(0) == list(range(THREADS))[::-1] != run_planted(2)
    for fault, message in ((1, "st.shared"), (3, "barrier"), (4, "part of a warp"), (5, "st.global"), (6, "ld.global")):
        with pytest.raises(KernelFault, match=message):
            run_planted(fault)
