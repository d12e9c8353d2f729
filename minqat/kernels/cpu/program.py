"""Chain calls of kernels into a table that runs without Python, on one thread or on several.

An op's *launcher* is plain Python. It gets the op's input buffers, output buffers and attributes, and adds
kernel calls to a `Program`.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import ArrayLike, DTypeLike

from minqat.core.device import NUMPY
from minqat.core.errors import MinqatError
from minqat.core.op import Array, Shape
from minqat.kernels.cpu.instructions import pause
from minqat.kernels.cpu.kernel import MAX_ARGUMENTS, Kernel
from minqat.kernels.cpu.lanes import ARGUMENT_TYPES, Longs, Routine, invoke, offset, read
from minqat.runtime.arena import aligned
from minqat.runtime.backend import Call
from minqat.runtime.threads import offer

Launcher = TypeVar("Launcher", bound=Callable[..., None])
Made = TypeVar("Made")
LAUNCHERS: dict[str, Callable[..., None]] = {}
SLACK = 256  # bytes after scratch, for kernels that work in whole vectors
_ITEMSIZES = {name: kind.dtype.bitwidth // 8 for name, kind in ARGUMENT_TYPES.items() if kind != types.int64}
# In products: what repays a part of an op, and what repays waking a thread.
_WORK_A_PART, _WORK_A_THREAD = 1 << 20, 1 << 24
_SPINS = 1 << 12  # before a thread that waits offers its core to others
_TAKEN, _DONE = 0, 16  # counters of tasks, on different lines of the cache


def launches(*op_names: str) -> Callable[[Launcher], Launcher]:
    def register(launcher: Launcher) -> Launcher:
        LAUNCHERS.update(dict.fromkeys(op_names, launcher))
        return launcher

    return register


@intrinsic
def _call(_: Any, address: Any, count: Any, arguments: Any) -> Any:
    """Call a kernel. Pointers and int64 travel alike, so its signature follows from the count."""

    def generate(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        word, done = ir.IntType(64), builder.append_basic_block()
        switch = builder.switch(values[1], done)
        for arity in range(1, MAX_ARGUMENTS + 1):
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


class _Task(NamedTuple):
    """Rows of the table, which may run once so many tasks are done."""

    start: int
    stop: int
    after: int


@intrinsic
def _count(_: Any, counter: Any, more: Any) -> Any:
    """Add to a counter that threads share, and give what it held. Adding the literal 0 only reads it."""

    def generate(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        if more.literal_value:
            return builder.atomic_rmw("add", values[0], ir.IntType(64)(more.literal_value), "acq_rel")
        return builder.load_atomic(values[0], "acquire", 8)

    return (types.int64(counter, more), generate) if isinstance(more, types.Literal) else None


@Kernel
def _share(replay: Routine, give_way: Routine, table: Longs, tasks: Longs, count: int, counters: Longs) -> None:
    """Take tasks in order until none is left. A thread waits only for tasks that another has begun.

    So one that wakes late holds nothing up. The last task is empty, and whoever finds none left waits as it does.
    """
    while True:
        number = _count(offset(counters, _TAKEN), 1)
        task, spins = read(_Task, tasks, min(number, count)), 0
        while _count(offset(counters, _DONE), 0) < task.after:
            pause()
            if give_way and (spins := spins + 1) > _SPINS:
                invoke(give_way, (0,))
        if number >= count:
            return
        invoke(replay, (offset(table, task.start), task.stop - task.start))
        _count(offset(counters, _DONE), 1)


def readable_bytes(array: Array) -> int:
    """From its start to the end of the memory that it is part of."""
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    return whole.ctypes.data + whole.nbytes - array.ctypes.data


class Program:
    """Programs may be given the same `prepared`, to share such things as packed weights."""

    def __init__(self, threads: int = 1, prepared: dict[object, Any] | None = None) -> None:
        self.threads, self._prepared = threads, {} if prepared is None else prepared
        self._words: list[int] = []
        self._kept: list[object] = []  # the table holds only addresses
        self._tasks: list[_Task] = []
        self._room, self._used = np.empty(0, np.uint8), 0
        self._shelf, self._filled = np.empty(0, np.uint8), 0
        self._shared_work = 0

    def launch(self, call: Call) -> None:
        if call.op.name not in LAUNCHERS:
            raise MinqatError(f"The op {call.op.name!r} has no cpu kernel. Add one, or use the numpy device.")
        self._used = 0
        LAUNCHERS[call.op.name](self, *call.inputs, *call.outputs, **call.attrs)

    def once(self, make: Callable[[], Made], *causes: object) -> Made:
        """What any program has made before from these, which must be all that it depends on.

        An array counts by its identity. It is kept, so that no other can take that over.
        """
        key = make.__qualname__, *(id(each) if isinstance(each, np.ndarray) else each for each in causes)
        if key not in self._prepared:
            self._prepared.setdefault(key, (make(), causes))
        return self._prepared[key][0]

    def scratch(self, shape: int | Shape, dtype: DTypeLike = np.float32) -> Array:
        """An array that lasts for this op. Pages that no op reaches take no memory, so the room grows in leaps."""
        nbytes = aligned(math.prod(np.atleast_1d(shape).tolist()) * np.dtype(dtype).itemsize + SLACK)
        if self._used + nbytes > len(self._room):
            self._room, self._used = NUMPY.memory.allocate(max(nbytes, 3 * len(self._room) // 2)), 0
            self._kept.append(self._room)
        self._used += nbytes
        return np.ndarray(shape, dtype, self._room, self._used - nbytes)

    def lasting(self, array: Array) -> Array:
        """A copy that lies just after the last one. They come from ever larger blocks, which get huge pages."""
        if self._filled + array.nbytes > len(self._shelf):
            self._shelf, self._filled = NUMPY.memory.allocate(4 * max(array.nbytes, len(self._shelf))), 0
        copy = np.ndarray(array.shape, array.dtype, self._shelf, self._filled)
        copy[...], self._filled = array, self._filled + aligned(array.nbytes)
        return copy

    def address(self, array: Array) -> int:
        self._kept.append(array)
        return array.ctypes.data

    def table(self, rows: ArrayLike) -> int:
        """The address of these whole numbers, or records of them, as int64."""
        return self.address(np.ascontiguousarray(rows, np.int64))

    def add(self, kernel: Kernel, *arguments: Array | float | None) -> None:
        words = []
        for argument, name in zip(arguments, kernel.annotations, strict=True):
            if isinstance(argument, np.ndarray):
                assert argument.itemsize == _ITEMSIZES.get(name, argument.itemsize), (argument.dtype, name)
                argument = self.address(argument)
            elif isinstance(argument, float):
                argument = np.float32(argument).view(np.int32).item()
            words.append(int(argument or 0))
        dtypes = [np.asarray(arguments[index]).dtype for index in kernel.generic]
        self._words += [kernel.compiled(*dtypes).address, len(words), *words]

    def parts(self, count: int, work: int) -> Iterator[range]:
        """Cut `count` things into ranges. The calls that are added for each may run beside those for the others."""
        parts = min(count, self.threads, work // _WORK_A_PART)
        if parts < 2:
            yield range(count)
            return
        self._shared_work += work
        self._end_task(len(self._tasks))
        before = len(self._tasks)
        for part in range(parts):
            yield range(count * part // parts, count * (part + 1) // parts)
            self._end_task(before)

    def _end_task(self, after: int) -> None:
        if (start := self._tasks[-1].stop if self._tasks else 0) < len(self._words):
            self._tasks.append(_Task(start, len(self._words), after))

    def link(self, helped: bool = True) -> Callable[[], None]:
        """A function that makes all the calls, and releases the GIL while it does. It may be `helped` by threads."""
        table, helpers = self._c_array(self._words), min(self.threads, self._shared_work // _WORK_A_THREAD) - 1
        run = functools.partial(_replay.compiled().ctypes, table, len(table))
        if helped and helpers > 0:
            self._end_task(len(self._tasks))
            tasks = self._c_array([*itertools.chain(*self._tasks), 0, 0, len(self._tasks)])
            give_way = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value if os.name == "posix" else 0
            routines = _replay.compiled().address, give_way
            share = functools.partial(_share.compiled().ctypes, *routines, table, tasks, len(self._tasks))
            share.keeps_alive = self._kept  # type: ignore[attr-defined]
            run = functools.partial(_with_helpers, share, helpers)
        run.keeps_alive = self._kept  # type: ignore[attr-defined]
        return run

    @staticmethod
    def _c_array(words: list[int]) -> Any:
        array = (ctypes.c_int64 * len(words))()
        array[:] = [*words]
        return array


def _with_helpers(share: Callable[[Any], None], helpers: int) -> None:
    counters = (ctypes.c_int64 * (2 * _DONE))()  # this run's own, so that a helper that comes after it finds no task
    offer(*[functools.partial(share, counters)] * helpers)
    share(counters)
