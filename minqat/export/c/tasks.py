"""What the memory planner knows of a layer: the parts that it runs in, and what each part reads and writes.

A layer runs a few *lines* at a time: rows of an image, or steps of a sequence. Values are counted flat, so a reshape is
nothing at all.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from minqat.core.op import Shape
from minqat.integer.steps import Step, Value

if TYPE_CHECKING:
    from minqat.export.c.program import Program

Lines: TypeAlias = list[str]  # of C


class Pace(NamedTuple):
    """How finely layers are cut. Finer takes less memory, and more instructions."""

    lines: int  # the most in one part
    whole_bytes: float  # see `paces_for`
    tile_bytes: int  # of the widened rows that a matrix product holds

    def parts(self, lines: int) -> int:
        return (
            1 if lines <= self.lines else lines // max(each for each in range(1, self.lines + 1) if lines % each == 0)
        )


class Read(NamedTuple):
    """A value is read in pieces of `size` that must each be contiguous. `span(part)` says which of them."""

    value: Value
    size: int
    span: Callable[[int], range]


def dtype_of(value: Value) -> np.dtype[Any]:
    """A value is held as narrowly as its grid allows."""
    grid = value.codes_grid
    return np.dtype(np.int32 if grid is None else np.int8 if grid.qmin >= -128 and grid.qmax <= 127 else np.int16)


def nbytes_of(value: Value) -> int:
    return value.size * dtype_of(value).itemsize


def leading_axis(shape: Shape, kept: int) -> int | None:
    """The axis of a value's lines: the first that has several, but none of the last `kept`."""
    return next((axis for axis in range(len(shape) - kept) if shape[axis] > 1), None)


def strides_of(shape: Shape) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


class Task:
    """A subclass sets these from shapes alone, and `write` gives the C of one part, whose number is `part`."""

    may_overwrite = False  # whether its result can take the place of an input of the same size

    def __init__(self, step: Step, pace: Pace) -> None:
        self.step, self.pace, self.out = step, pace, step.out
        self.count = 1  # of parts
        self.reads: list[Read] = []
        self.at_end: list[Value] = []  # results that only the last part writes. Each part writes its share of the rest
        self.scratch: dict[str, tuple[DTypeLike, int]] = {}  # arrays by name, for the length of a part
        self.state: dict[str, tuple[DTypeLike, int]] = {}  # and those that last from the first part to the last
        self.repeated = 0  # instructions that a coarser pace would save, roughly
        self.code_bytes = 180  # on a 32-bit Arm, roughly
        self.plan()

    def plan(self) -> None:
        raise NotImplementedError

    def write(self, c: Program) -> Lines:
        raise NotImplementedError

    def cut(self, kept: int) -> None:
        """Into parts along the result's lines. `shape` is then that of a part."""
        self.axis, self.shape = leading_axis(self.out.shape, kept), self.out.shape
        if self.axis is not None:
            self.count = self.pace.parts(self.shape[self.axis])
            self.shape = (*self.shape[: self.axis], self.shape[self.axis] // self.count, *self.shape[self.axis + 1 :])

    def read(self, value: Value, in_step: bool = True) -> None:
        """Each part reads its own share of the value, or else all of it."""
        if in_step:
            self.reads.append(Read(value, value.size // self.count, lambda part: range(part, part + 1)))
        else:
            self.reads.append(Read(value, value.size, lambda _: range(1)))

    def pointers(self, c: Program, *names: str) -> Lines:
        """Declare these for this part's share of what it `read`, and `y` for that of its result."""
        declared = [c.pointer(name, read.value, read.size, "part") for name, read in zip(names, self.reads)]
        return [*declared, c.pointer("y", self.out, self.out.size // self.count, "part", writable=True)]


TASKS: dict[str, Callable[[Step, Pace], Task]] = {}
Maker = TypeVar("Maker", bound=Callable[[Step, Pace], Task])


def runs(*ops: str) -> Callable[[Maker], Maker]:
    def register(maker: Maker) -> Maker:
        TASKS.update(dict.fromkeys(ops, maker))
        return maker

    return register
