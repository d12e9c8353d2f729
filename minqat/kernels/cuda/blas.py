"""cuBLAS's float32 matrix product, for the sizes at which it beats our own. It is optional."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from ctypes import POINTER, c_float, c_int, c_longlong, c_size_t, c_void_p
from typing import Any

from cuda import pathfinder

from minqat.kernels.cuda.memory import Block
from minqat.kernels.cuda.program import Gemm

_WORKSPACE_BYTES = 32 << 20  # what NVIDIA recommends for Hopper, and more than older GPUs ask for
_ALLOC_FAILED = 3


class Blas:
    def __init__(self, library: ctypes.CDLL, workspace: Block) -> None:
        matrix: list[Any] = [c_void_p, c_int, c_longlong]
        scalar, problem = POINTER(c_float), [c_int] * 5
        library.cublasSetStream_v2.argtypes = [c_void_p, c_void_p]
        library.cublasSetWorkspace_v2.argtypes = [c_void_p, c_void_p, c_size_t]
        library.cublasSgemmStridedBatched.argtypes = [c_void_p, *problem, scalar, *matrix * 2, scalar, *matrix, c_int]
        self._library, self._workspace, self._handle = library, workspace, c_void_p()
        self._call("cublasCreate_v2", ctypes.byref(self._handle))

    @staticmethod
    def open(allocate: Callable[[int], Block]) -> Blas | None:
        try:
            path = pathfinder.load_nvidia_dynamic_lib("cublas").abs_path
        except pathfinder.DynamicLibNotFoundError:
            return None
        return Blas(ctypes.CDLL(path), allocate(_WORKSPACE_BYTES))

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise (MemoryError if status == _ALLOC_FAILED else RuntimeError)(f"{name} failed with status {status}.")

    def gemm(self, stream: int, problem: Gemm, a: int, b: int, c: int) -> None:
        """The default math mode keeps all of float32's bits: it does not use TF32."""
        self._call("cublasSetStream_v2", self._handle, stream)
        # Setting the stream forgets the workspace, and without one cuBLAS allocates inside a graph.
        self._call("cublasSetWorkspace_v2", self._handle, self._workspace.address, _WORKSPACE_BYTES)
        operands = c_float(1), a, *problem.a, b, *problem.b, c_float(problem.beta), c, *problem.c
        self._call("cublasSgemmStridedBatched", self._handle, *problem[:5], *operands, problem.count_)
