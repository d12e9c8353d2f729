"""Compile kernels on first use, and chain calls to them into a table that runs without Python.

An op's *launcher* is plain Python. It gets the op's input buffers, output buffers and attributes, and adds
kernel calls to a `Program`. Sizes are arguments, so a new shape never compiles anything.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import inspect
import logging
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from llvmlite import ir
from numba import cfunc, from_dtype, types
from numba.core import event
from numba.extending import intrinsic

from minqat.core.device import NUMPY
from minqat.core.op import Array
from minqat.kernels.cpu.lanes import ARGUMENT_TYPES, Longs, offset
from minqat.runtime.arena import aligned

Launcher = TypeVar("Launcher", bound=Callable[..., None])
LAUNCHERS: dict[str, Callable[..., None]] = {}
_MAX_ARGUMENTS = 24
_ITEMSIZES = {name: kind.dtype.bitwidth // 8 for name, kind in ARGUMENT_TYPES.items() if kind != types.int64}
_compiling = threading.Lock()
if hasattr(os, "register_at_fork"):  # a child would never see another thread finish compiling
    os.register_at_fork(
        before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
    )


def launches(*op_names: str) -> Callable[[Launcher], Launcher]:
    def register(launcher: Launcher) -> Launcher:
        LAUNCHERS.update(dict.fromkeys(op_names, launcher))
        return launcher

    return register


@functools.cache
def _source_digest() -> str:
    """Numba's cache notices changes to a kernel's own file only, and not to the helpers it inlines."""
    kernels = Path(__file__).parents[1]
    sources = sorted([*kernels.glob("*.py"), *kernels.glob("cpu/**/*.py")])
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


class _Notice(event.Listener):
    """Says once why the program seems to stand still."""

    given = False

    def on_start(self, _: object) -> None:
        if not self.given:
            self.given = True
            logging.getLogger("minqat").info("Compiling kernels as they are needed. Later runs reuse them.")

    def on_end(self, _: object) -> None:
        pass


_notice = _Notice()


def _compile(function: Callable[..., None], signature: Any) -> Any:
    with event.install_listener("numba:compile", _notice):
        try:
            return cfunc(signature, cache=True, error_model="numpy")(function)
        except (RuntimeError, OSError):  # no folder can be written to, or the disk is full
            return cfunc(signature, error_model="numpy")(function)


class Kernel:
    """A function of pointers and whole numbers, compiled when first needed and then cached on disk."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self.annotations = [parameter.annotation for parameter in inspect.signature(function).parameters.values()]
        self._compiled: dict[np.dtype[Any] | None, Any] = {}
        assert len(self.annotations) <= _MAX_ARGUMENTS

    def compiled(self, items: np.dtype[Any] | None = None) -> Any:
        if items not in self._compiled:
            # The name picks the cache file. Kernels made by one factory differ in the formula they close over.
            formulas = [cell.cell_contents.__name__ for cell in self.function.__closure__ or ()]
            with _compiling:
                self.function.__qualname__ = "_".join([self.function.__name__, *formulas, str(items), _source_digest()])
                pointer = None if items is None else types.CPointer(from_dtype(items))
                signature = types.void(*[ARGUMENT_TYPES.get(name, pointer) for name in self.annotations])
                self._compiled.setdefault(items, _compile(self.function, signature))
        return self._compiled[items]


@intrinsic
def _call(_: Any, address: Any, count: Any, arguments: Any) -> Any:
    """Call a kernel. Pointers and int64 travel alike, so its signature follows from the count."""

    def generate(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        word, done = ir.IntType(64), builder.append_basic_block()
        switch = builder.switch(values[1], done)
        for arity in range(1, _MAX_ARGUMENTS + 1):
            builder.position_at_end(block := builder.append_basic_block())
            switch.add_case(arity, block)
            function = builder.inttoptr(values[0], ir.FunctionType(ir.VoidType(), [word] * arity).as_pointer())
            builder.call(function, [builder.load(builder.gep(values[2], [word(i)])) for i in range(arity)])
            builder.branch(done)
        builder.position_at_end(done)
        return context.get_dummy_value()

    return types.void(address, count, arguments), generate


@Kernel
def _replay(table: Longs, length: int) -> None:
    """Each row is a kernel's address, its number of arguments, and those arguments."""
    at = 0
    while at < length:
        _call(table[at], table[at + 1], offset(table, at + 2))
        at += 2 + table[at + 1]


class Scratch(NamedTuple):
    offset: int


class Program:
    def __init__(self) -> None:
        self._words: list[int | Scratch] = []
        self._buffers: list[Array] = []  # the table holds only their addresses
        self._scratch_used = self._scratch_needed = 0

    def start_op(self) -> None:
        self._scratch_used = 0

    def scratch(self, size: int, itemsize: int = 4) -> Scratch:
        """Room for `size` values that lasts for this op."""
        place = Scratch(self._scratch_used)
        self._scratch_used += aligned(size * itemsize)
        self._scratch_needed = max(self._scratch_needed, self._scratch_used)
        return place

    def add(self, kernel: Kernel, *arguments: Array | Scratch | float | None) -> None:
        assert len(arguments) == len(kernel.annotations), kernel.function.__name__
        items, words = None, []
        for argument, name in zip(arguments, kernel.annotations):
            if isinstance(argument, np.ndarray):
                items = argument.dtype if items is None and name == "Items" else items
                assert argument.itemsize == (_ITEMSIZES.get(name) or np.dtype(items).itemsize), (argument.dtype, name)
                self._buffers.append(argument)
                argument = argument.ctypes.data
            elif isinstance(argument, float):
                argument = np.float32(argument).view(np.int32).item()
            words.append(argument if isinstance(argument, Scratch) else int(argument or 0))
        self._words += [kernel.compiled(items).address, len(words), *words]

    def link(self) -> Callable[[], None]:
        """A function that makes all the calls, and releases the GIL while it does."""
        base = 0
        if self._scratch_needed:
            self._buffers.append(NUMPY.memory.allocate(self._scratch_needed))
            base = self._buffers[-1].ctypes.data
        table = (ctypes.c_int64 * len(self._words))()
        table[:] = [base + word.offset if isinstance(word, Scratch) else word for word in self._words]
        run = functools.partial(_replay.compiled().ctypes, table, len(table))
        run.keeps_alive = self._buffers  # type: ignore[attr-defined]
        return run
