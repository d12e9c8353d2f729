"""Devices, and the table of back ends that run ops on them."""

from __future__ import annotations

import functools
import importlib
import logging
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from minqat.core.errors import MinqatError

if TYPE_CHECKING:
    from minqat.runtime.backend import Backend

Buffer: TypeAlias = Any  # a C-contiguous array in a device's memory

# Named, not imported: Numba loads only when a kernel first runs.
BACKENDS = {
    "numpy": "minqat.runtime.backend:Backend",
    "cpu": "minqat.kernels.cpu:CpuBackend",
    "cuda": "minqat.kernels.cuda:CudaBackend",
}


@dataclass(frozen=True)
class Device:
    kind: str
    ordinal: int = 0

    @staticmethod
    def parse(name: str | Device) -> Device:
        if isinstance(name, Device):
            return name
        if name == "auto":
            return _best_device()
        if not (match := re.fullmatch(r"(numpy|cpu)|(cuda)(?::([0-9]+))?", str(name))):
            raise MinqatError(f"There is no device {name!r}. Choose from auto, cpu, cuda, cuda:N and numpy.")
        return Device(match[1] or match[2], int(match[3] or 0))

    @property
    def on_host(self) -> bool:
        return self.kind != "cuda"

    @property
    def memory(self) -> Backend:
        """The back end that allocates, copies and takes eager calls. On the host it loads no kernel until one runs."""
        return backend(NUMPY if self.on_host else self)

    def use_graphs(self, on: bool) -> None:
        """Whether this GPU replays a plan as one CUDA graph, or by plain launches. Other devices ignore it."""
        self.memory.use_graphs = on

    def use_tensor_cores(self, on: bool) -> None:
        """Whether integer models loaded from now on use this GPU's tensor cores. Other devices ignore it."""
        self.memory.use_tensor_cores = on

    def __str__(self) -> str:
        return self.kind if self.on_host else f"{self.kind}:{self.ordinal}"


CPU, NUMPY = Device("cpu"), Device("numpy")


@functools.cache
def backend(device: Device) -> Backend:
    module, name = BACKENDS[device.kind].split(":")
    try:
        return getattr(importlib.import_module(module), name)(device)
    except ModuleNotFoundError as error:
        if error.name not in ("numba", "llvmlite"):
            raise
        raise MinqatError(f"The {device} device needs Numba: pip install numba, or use device='numpy'.") from None


@functools.cache
def _best_device() -> Device:
    """The first GPU if it can be used, and otherwise the CPU."""
    try:
        device, reason = backend(Device("cuda")).device, ""
    except (MinqatError, MemoryError) as error:
        device, reason = CPU, f" {error}"
    logging.getLogger("minqat").info("Device auto is %s.%s", device, reason)
    return device
