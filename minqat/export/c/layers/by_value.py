"""Layers that work value by value, with broadcasting, and perhaps with constants for each group."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from minqat.core.op import Shape
from minqat.export.c import text
from minqat.export.c.matrix import largest_code
from minqat.export.c.program import Program
from minqat.export.c.rounding import INT32, Rounding, placed, saturated, total_type
from minqat.export.c.tasks import Lines, Task, dtype_of, runs, strides_of
from minqat.export.c.text import sweep
from minqat.integer.fixed_point import table_spacing
from minqat.integer.steps import Value


def broadcast_strides(shape: Shape, rank: int) -> list[int]:
    padded = (1,) * (rank - len(shape)) + shape
    return [stride * (size > 1) for size, stride in zip(padded, strides_of(padded))]


def follows(value: Value, task: Task) -> bool:
    """Whether an input has the lines of a task's result, and is not repeated along them."""
    return task.axis is not None and broadcast_strides(value.shape, len(task.shape))[task.axis] > 0


class _ByValue(Task):
    may_overwrite = True

    def plan(self) -> None:
        self.is_grouped = any(value.grid.groups > 1 for value in (self.out, *self.step.inputs))
        self.cut(1 + self.is_grouped)
        for x in self.step.inputs:
            self.read(x, follows(x, self))

    def code(self, c: Program, codes: Sequence[str], group: str) -> str:
        raise NotImplementedError

    def steps(self, c: Program, codes: Sequence[str], group: str) -> list[str]:
        return [c.centred(code, x, group) for code, x in zip(codes, self.step.inputs)]

    def write(self, c: Program) -> Lines:
        rank, names = len(self.shape), "ab"[: len(self.reads)]
        groups = [int(self.is_grouped and axis == rank - 2) for axis in range(rank)]
        strides = [strides_of(self.shape), groups, *(broadcast_strides(x.shape, rank) for x in self.step.inputs)]

        def statement(to: str, group: str, *indices: str) -> str:
            return f"y[{to}] = {self.code(c, [f'{name}[{index}]' for name, index in zip(names, indices)], group)};"

        return [*self.pointers(c, *names), *sweep(self.shape, strides, statement)]


@runs("add")
class Add(_ByValue):
    def code(self, c: Program, codes: Sequence[str], group: str) -> str:
        multipliers, shift, grids = self.step["multiplier"], self.step["shift"], [x.grid for x in self.step.inputs]
        factors = [c.each("multiplier", row, group) for row in multipliers]
        # The zero points, the half that rounds and the result's zero point make one constant.
        offset = (self.out.grid.zero_point + 0.5 * (shift > 0)) * 2.0**shift
        offset = offset - sum(row * grid.zero_point for row, grid in zip(multipliers, grids))
        if (
            np.abs(offset) + sum(np.abs(row) * largest_code(grid) for row, grid in zip(multipliers, grids))
        ).max() < INT32 and shift.max() < 31:
            terms = [f"(int32_t){code} * {factor}" for code, factor in zip(codes, factors)]
            total = " + ".join([c.each("offset", offset.astype(np.int64), group), *terms])
            return saturated(c, self.out, f"({total}) >> {c.each('shift', shift, group)}", group)
        total = " + ".join(
            f"(int64_t){steps} * {factor}" for steps, factor in zip(self.steps(c, codes, group), factors)
        )
        bound = sum(np.abs(row) * grid.reach for row, grid in zip(multipliers, grids))
        return placed(c, self.out, total, bound, shift, group, group)


@runs("multiply")
class Multiply(_ByValue):
    def code(self, c: Program, codes: Sequence[str], group: str) -> str:
        bound, (a, b) = math.prod(x.grid.reach for x in self.step.inputs), self.steps(c, codes, group)
        rounding = Rounding(c, self.out, self.step["multiplier"], self.step["shift"], bound)
        return rounding(f"({total_type(bound)}){a} * {b}", group, group)


@runs("divide")
class Divide(_ByValue):
    def code(self, c: Program, codes: Sequence[str], group: str) -> str:
        (a, b), multiplier = self.steps(c, codes, group), self.step["multiplier"]
        quotient = f"mq_quotient((int64_t){a} * {c.each('multiplier', multiplier, group)}, {b})"
        bound = np.abs(multiplier) * self.step.inputs[0].grid.reach
        return placed(c, self.out, quotient, bound, self.step["shift"], group, group)


@runs("table")
class Table(_ByValue):
    def code(self, c: Program, codes: Sequence[str], group: str) -> str:
        table, source = self.step["table"], self.step.inputs[0].grid
        spacing, position = table_spacing(table, source), f"(int32_t){codes[0]} + {-source.qmin}"
        row = c.array("table", table, np.int16 if spacing else dtype_of(self.out))
        row += f" + {group} * {table.shape[1]}" * (len(table) > 1)
        kind = text.type_of(dtype_of(self.out))
        return f"({kind})mq_look_up({row}, {spacing}, {position})" if spacing else f"({row})[{position}]"
