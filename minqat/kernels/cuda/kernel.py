"""Compile a kernel to PTX with numba.cuda, on first use and with no driver, and keep the result on disk.

A kernel is written for one *job*: its first parameter is the block's number within that job. The entry point
around it lets one launch run many jobs, so that a hundred small tensors cost one launch and not a hundred.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.metadata
import inspect
import os
import re
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, NamedTuple, TypeAlias
from unittest import mock

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from minqat.core.errors import MinqatError
from minqat.io.files import write_bytes
from minqat.kernels.cuda.intrinsics import INT32, INT64, global_pointer, special_register, unpack
from minqat.kernels.primitives import inline

THREADS = 256  # in a block, unless the kernel says otherwise
CAPABILITY = (7, 5)  # the oldest that CUDA 13 knows. The driver compiles this one PTX for any later GPU.
KERNELS: dict[str, Kernel] = {}
_compiling = threading.Lock()  # numba-cuda is patched meanwhile


class Pointer(NamedTuple):
    dtype: Any
    written: bool  # which decides what a launch must wait for


Floats: TypeAlias = Annotated[Any, Pointer(types.float32, False)]
Longs: TypeAlias = Annotated[Any, Pointer(types.int64, False)]
Ints: TypeAlias = Annotated[Any, Pointer(types.int32, False)]
Shorts: TypeAlias = Annotated[Any, Pointer(types.int16, False)]
Bytes: TypeAlias = Annotated[Any, Pointer(types.uint8, False)]
FloatsOut: TypeAlias = Annotated[Any, Pointer(types.float32, True)]
LongsOut: TypeAlias = Annotated[Any, Pointer(types.int64, True)]
IntsOut: TypeAlias = Annotated[Any, Pointer(types.int32, True)]
ShortsOut: TypeAlias = Annotated[Any, Pointer(types.int16, True)]
BytesOut: TypeAlias = Annotated[Any, Pointer(types.uint8, True)]


def parameters_of(function: Callable[..., Any]) -> list[Any]:
    """A `Pointer`, `int` or `float` for each parameter after the first. A float is a float32."""
    _, *parameters = inspect.signature(function, eval_str=True).parameters.values()
    return [getattr(parameter.annotation, "__metadata__", [parameter.annotation])[0] for parameter in parameters]


def _job_reader(parameters: Sequence[Any]) -> Any:
    """An intrinsic that gives a block its number and its job's arguments.

    Each argument travels as an int64 word. A lone job's words are the launch's parameters. Otherwise `table`
    holds, for each block, the index of its job's row: the job's first block, and then its words.
    """
    kinds = [{int: types.int64, float: types.float32}.get(p) or types.CPointer(p.dtype) for p in parameters]
    result = types.Tuple([types.int64, *kinds])

    def generate(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        block, alone = special_register(builder, "ctaid"), builder.block
        direct = [block, *unpack(builder, values[1], len(kinds))]
        with builder.if_then(builder.icmp_unsigned("!=", values[0], INT64(0))):
            table = global_pointer(builder, values[0], INT64)
            row = builder.gep(table, [builder.load(builder.gep(table, [block]))])
            listed = [builder.load(builder.gep(row, [INT32(index)])) for index in range(len(direct))]
            listed[0], merged = builder.sub(block, listed[0]), builder.block
        words = [builder.phi(INT64) for _ in direct]
        for word, own, looked_up in zip(words, direct, listed):
            word.add_incoming(own, alone)
            word.add_incoming(looked_up, merged)

        def decode(word: Any, kind: Any) -> Any:
            if isinstance(kind, types.CPointer):
                return global_pointer(builder, word, context.get_value_type(kind.dtype))
            return builder.bitcast(builder.trunc(word, INT32), ir.FloatType()) if kind == types.float32 else word

        return context.make_tuple(builder, result, list(map(decode, words, result)))

    return intrinsic(lambda _, table, words: (result(table, words), generate))


@functools.cache
def cache_folder() -> Path:
    """Named after all that the PTX depends on, so nothing in it is ever stale."""
    # Kernels take constants from the ops' records too.
    patterns = "kernels/*.py", "kernels/cuda/**/*.py", "ops/*.py", "integer/ops/*.py"
    sources = [path.read_bytes() for pattern in patterns for path in sorted(Path(__file__).parents[2].glob(pattern))]
    packages = "numpy", "numba", "numba-cuda", "nvidia-nvvm"
    versions = [found.version.encode() for name in packages for found in importlib.metadata.distributions(name=name)]
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return root / "minqat" / f"cuda-{hashlib.sha256(b''.join(sources + versions)).hexdigest()[:12]}"


class Kernel:
    def __init__(
        self, function: Callable[..., None], threads: int = THREADS, name: str = "", parameters: Sequence[Any] = ()
    ) -> None:
        self.function, self.threads, self.name = function, threads, name or function.__name__.lstrip("_")
        self.parameters = list(parameters) or parameters_of(function)
        assert self.name not in KERNELS, "the name picks the cache file"
        KERNELS[self.name] = self

    def on_codes(self) -> Kernel:
        """The same kernel with int16 in place of float32."""
        swapped = {Pointer(types.float32, written): Pointer(types.int16, written) for written in (False, True)}
        parameters = [int if each is float else swapped.get(each, each) for each in self.parameters]
        return Kernel(self.function, self.threads, f"int_{self.name}", parameters)

    @functools.cached_property
    def ptx(self) -> str:
        """Its entry point has the kernel's name, which profilers show."""
        path = cache_folder() / f"{self.name}.ptx"
        if path.exists():
            return path.read_text()
        ptx = self._compile()
        with contextlib.suppress(OSError, MinqatError):  # a read-only home only costs time
            path.parent.mkdir(parents=True, exist_ok=True)
            write_bytes(path, ptx.encode())
        return ptx

    def _compile(self) -> str:
        if not hasattr(np, "row_stack"):  # numba-cuda 0.30 still looks for it in NumPy 2.5
            vars(np)["row_stack"] = np.vstack
        from numba import cuda
        from numba.cuda.cudadrv import nvvm

        body, read_job = inline(self.function), _job_reader(self.parameters)

        def entry(table: int, words: tuple[int, ...]) -> None:
            body(*read_job(table, words))

        signature = types.void(types.int64, types.UniTuple(types.int64, len(self.parameters)))
        # Compiling a called function asks the driver which GPU it is for, and would open GPU 0 to answer.
        target = SimpleNamespace(compute_capability=CAPABILITY)
        # As on the CPU, a multiply and an add are fused only where `fma` says so. compile_ptx lacks that option.
        unfused = functools.partial(nvvm.compile_ir, fma=False)
        with (
            _compiling,
            mock.patch("numba.cuda.dispatcher.get_current_device", lambda: target),
            mock.patch.object(nvvm, "compile_ir", unfused),
        ):
            ptx, _ = cuda.compile_ptx(entry, signature, cc=CAPABILITY, launch_bounds=self.threads)
        return ptx.replace(re.findall(r"\.entry (\w+)", ptx)[0], self.name)

    def __repr__(self) -> str:
        return self.name
