"""Layers that only move codes or indices."""

from __future__ import annotations

import itertools
import math

import numpy as np

from minqat.core.op import Array
from minqat.export.c import text
from minqat.export.c.program import Program
from minqat.export.c.tasks import Lines, Read, Task, dtype_of, leading_axis, runs, strides_of
from minqat.export.c.text import loop, loops, sweep


@runs("transpose")
class Transpose(Task):
    def plan(self) -> None:
        (x,) = self.step.inputs
        self.cut(1)
        self.in_step = self.axis is not None and self.step["axes"][self.axis] == leading_axis(x.shape, 0)
        self.read(x, self.in_step)

    def write(self, c: Program) -> Lines:
        strides = [strides_of(self.step.inputs[0].shape)[axis] for axis in self.step["axes"]]
        is_cut = self.axis is not None and self.count > 1 and not self.in_step
        start = f"part * {self.shape[self.axis or 0] * strides[self.axis or 0]} + " * is_cut
        copy = sweep(self.shape, [strides_of(self.shape), strides], lambda to, source: f"y[{to}] = x[{start}{source}];")
        return [*self.pointers(c, "x"), *copy]


class _AlongAxis(Task):
    """It makes each index of an axis from one of an input's. If that is the axis of lines, it goes line by line."""

    def sources(self) -> list[Array]:
        """For each input, the index that it gives to each of the result's, or -1."""
        raise NotImplementedError

    def plan(self) -> None:
        self.cut(1)
        axis = self.step["axis"]
        self.width, self.stacks = math.prod(self.shape[axis + 1 :]), math.prod(self.shape[:axis])
        self.by_lines = math.prod(self.out.shape[:axis]) == 1
        if self.by_lines and self.axis != axis:  # the result has one index there, or that axis is its last
            self.count, self.shape, self.width = 1, self.out.shape, math.prod(self.out.shape[axis + 1 :])
        for x, indices in zip(self.step.inputs, self.sources()):
            if self.by_lines:
                used = [each[each >= 0] for each in indices.reshape(self.count, -1)]
                spans = [range(int(each.min()), int(each.max()) + 1) if each.size else range(0) for each in used]
                self.reads.append(Read(x, self.width, spans.__getitem__))
            else:
                self.read(x)

    def copy(self, c: Program, number: int, index: str, source: str) -> str:
        """One index of the part, from one of an input."""
        x, axis, width = self.step.inputs[number], self.step["axis"], self.width
        start = (
            c.at(x, width, source) if self.by_lines else f"x{number} + (stack * {x.shape[axis]} + {source}) * {width}"
        )
        return f"memcpy({self.place(index)}, {start}, {width} * sizeof *y);"

    def place(self, index: str) -> str:
        stack = "" if self.by_lines else f"stack * {self.shape[self.step['axis']]} + "
        return f"y + ({stack}{index}) * {self.width}"

    def each_index(self, c: Program, statement: str) -> Lines:
        """`i` counts within the part, and `index` within the whole result."""
        size = self.shape[self.step["axis"]]
        body = loop("i", size, [f"const size_t index = {f'part * {size} + ' * self.by_lines}i;", statement])
        if self.by_lines:
            return [*self.pointers(c), *body]
        return [*self.pointers(c, *(f"x{n}" for n in range(len(self.reads)))), *loop("stack", self.stacks, body)]


@runs("slice")
class Slice(_AlongAxis):
    def sources(self) -> list[Array]:
        return [np.arange(self.step["start"], self.step["stop"])]

    def write(self, c: Program) -> Lines:
        return self.each_index(c, self.copy(c, 0, "i", f"index + {self.step['start']}"))


@runs("concat")
class Concat(_AlongAxis):
    def _edges(self) -> list[tuple[int, int]]:
        sizes = (x.shape[self.step["axis"]] for x in self.step.inputs)
        return list(itertools.pairwise(itertools.accumulate(sizes, initial=0)))

    def sources(self) -> list[Array]:
        indices = np.arange(self.out.shape[self.step["axis"]])
        return [np.where((start <= indices) & (indices < stop), indices - start, -1) for start, stop in self._edges()]

    def write(self, c: Program) -> Lines:
        edges = list(enumerate(self._edges()))
        if self.by_lines:
            cases = [f"if (index < {stop}) {self.copy(c, n, 'i', f'index - {start}')}" for n, (start, stop) in edges]
            return self.each_index(c, "\nelse ".join(cases))
        sizes = [(stop - start) * self.width for _, (start, stop) in edges]
        copies = [
            f"memcpy({self.place(str(start))}, x{n} + stack * {sizes[n]}, {sizes[n]} * sizeof *y);"
            for n, (start, _) in edges
        ]
        return [*self.pointers(c, *(f"x{n}" for n, _ in edges)), *loop("stack", self.stacks, copies)]


@runs("take")
class Take(_AlongAxis):
    def sources(self) -> list[Array]:
        return [self.step["indices"]]

    def write(self, c: Program) -> Lines:
        source, zero = f"{c.array('indices', self.step['indices'])}[index]", self.out.grid.zero_point[0]
        fill = f"for (size_t k = 0; k < {self.width}; k++) ({self.place('i')})[k] = {zero};"
        return self.each_index(c, f"if ({source} >= 0) {self.copy(c, 0, 'i', f'(size_t){source}')}\nelse {fill}")


@runs("patches")
class Patches(Task):
    """The windows of a version 1 file, which are values of their own."""

    def plan(self) -> None:
        self.cut(3)
        self.read(self.step.inputs[0], in_step=self.axis == 0)

    def write(self, c: Program) -> Lines:
        (x,), step = self.step.inputs, self.step
        channels, height, width = x.shape[1:]
        starts = [f"part * {size} + " * (self.axis == axis and self.count > 1) for axis, size in enumerate(self.shape)]
        places = [
            f"int32_t {name} = (int32_t)(({start}{window}) * {stride} + {tap}) - {margin};"
            for name, window, tap, start, stride, margin in zip(
                ("row", "column"), ("down", "across"), "ij", starts[1:], step["stride"], step["padding"]
            )
        ]
        pixel = f"x[((stack * {channels} + channel) * {height} + (size_t)row) * {width} + (size_t)column]"
        if step["edge"]:
            body = [
                f"row = mq_clamp(row, 0, {height - 1}), column = mq_clamp(column, 0, {width - 1});",
                f"*to++ = {pixel};",
            ]
        else:
            body = [
                f"*to++ = (uint32_t)row < {height} && (uint32_t)column < {width} ? {pixel} : {x.grid.zero_point[0]};"
            ]
        counts = zip(("stack", "down", "across", "channel", "i", "j"), (*self.shape[:4], *step["kernel"]))
        return [*self.pointers(c, "x"), f"{text.type_of(dtype_of(x))} *to = y;", *loops(counts, [*places, *body])]
