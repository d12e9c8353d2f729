"""The back end: arrays in one GPU's memory, and programs that run on them."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from minqat.core.device import Buffer, Device
from minqat.core.errors import MinqatError
from minqat.core.graph import Graph
from minqat.core.op import Array, Spec
from minqat.kernels.cuda.memory import Block, DeviceArray
from minqat.kernels.cuda.movement import copy_whole
from minqat.kernels.cuda.program import LAUNCHERS, Program
from minqat.kernels.cuda.transfer import Uploader, as_bytes
from minqat.runtime.arena import aligned
from minqat.runtime.backend import Backend, Call
from minqat.runtime.transposes import without_transposes

if TYPE_CHECKING:
    from minqat.kernels.cuda.driver import Driver


def open_driver(ordinal: int) -> Driver:
    if importlib.util.find_spec("numba_cuda") is None:
        raise MinqatError("The cuda device needs numba-cuda. Install it with: pip install 'minqat[cuda]'")
    from minqat.kernels.cuda.driver import CudaError, Driver

    try:
        return Driver(ordinal)
    except CudaError as error:
        raise MinqatError(f"The NVIDIA driver cannot open cuda:{ordinal}: {error} Choose the cpu device.") from None


class CudaBackend(Backend):
    smallest_reused = 4 << 20

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self.driver = open_driver(device.ordinal)
        self.uploader = Uploader(self.driver)
        self.function: Callable[[Any], Any] = functools.cache(lambda kernel: self.driver.load(kernel.name, kernel.ptx))

    def allocate(self, nbytes: int) -> DeviceArray:
        return DeviceArray(Block().allocate(self.driver, nbytes), 0, (nbytes,), np.dtype(np.uint8))

    def view(self, buffer: Buffer, spec: Spec, offset: int = 0) -> Buffer:
        if isinstance(buffer, np.ndarray):  # a State stays on the host
            return super().view(buffer, spec, offset)
        return DeviceArray(buffer.block, buffer.offset + offset, *spec)

    def write(self, buffer: Buffer, values: Array) -> None:
        whole = np.ascontiguousarray(np.broadcast_to(values, buffer.shape), buffer.dtype)
        self.uploader.send(buffer.address, [as_bytes(whole)], whole.nbytes)

    def read(self, buffer: Buffer) -> Array:
        if isinstance(buffer, np.ndarray):
            return super().read(buffer)
        values = np.empty(buffer.shape, buffer.dtype)
        if values.size:
            self.driver.download(values, buffer.address)
        return values

    def reader(self, buffers: Sequence[Buffer]) -> Callable[[], Sequence[Array]]:
        """Each copy to the host waits for the GPU, so one launch first puts the buffers side by side."""
        offsets = np.cumsum([0, *(aligned(buffer.nbytes) for buffer in buffers)]).tolist()
        whole, gather = self.allocate(offsets[-1]), Program(self)
        for buffer, offset in zip(buffers, offsets):
            copy_whole(gather, self._on_device(gather, buffer), whole.part(offset, buffer.nbytes))
        gather.link()

        def read() -> list[Array]:
            gather()
            data = self.read(whole)
            return [np.ndarray(buffer.shape, buffer.dtype, data, offset) for buffer, offset in zip(buffers, offsets)]

        return read

    def rearranged(self, graph: Graph) -> Graph:
        return without_transposes(graph)

    def bind(self, calls: Sequence[Call]) -> Program:
        program = Program(self)
        for op, inputs, outputs, attrs in calls:
            if op.name not in LAUNCHERS:
                raise MinqatError(f"{op.name} has no kernel for {self.device}. Run it on the cpu device.")
            program.start_op()
            LAUNCHERS[op.name](program, *[self._on_device(program, buffer) for buffer in inputs], *outputs, **attrs)
        return program.link()

    def _on_device(self, program: Program, buffer: Buffer | None) -> Any:
        if buffer is not None and buffer.dtype == np.float64:
            raise MinqatError(f"Device {self.device} cannot compute with float64. Only numpy has it.")
        return program.staged(buffer) if isinstance(buffer, np.ndarray) else buffer
