"""The LSTM and the GRU. A part is a few steps, and the state lasts from one part to the next.

The first step's state arrives on grids of its own, so it has constants of its own.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from minqat.export.c import text
from minqat.export.c.matrix import Matrix, can_stay_bytes, largest_code, padded
from minqat.export.c.program import Program
from minqat.export.c.rounding import placed
from minqat.export.c.tasks import Lines, Read, Task, dtype_of, runs
from minqat.export.c.text import block, loop
from minqat.integer.fixed_point import MAX_TOTAL, Q12, table_spacing
from minqat.integer.ops.gru import CARRIED_LIMIT, ONE
from minqat.integer.steps import Value


class _Recurrent(Task):
    def plan(self) -> None:
        (projected, *states), (self.gates, self.width) = self.step.inputs, self.step["weight"].shape
        self.cut(1)
        self.read(projected)
        self.code_bytes = 3000
        self.stacks, self.steps = self.shape[:2]
        self.count_in_time = self.count if self.axis == 1 else 1
        for state in filter(None, states):
            self.reads.append(Read(state, state.size, lambda part: range(self.axis != 1 or part == 0)))
        self.hiddens = [states[0] or self.out, self.out]
        self.stays_bytes = can_stay_bytes(self.step, *self.hiddens)
        self.state["hidden"] = np.int8 if self.stays_bytes else np.int16, self.width
        self.scratch["products"] = np.int32 if self.stays_bytes else np.int64, self.gates
        if not self.stays_bytes:
            self.scratch |= {"wide": (np.int16, padded(self.width)), "pair": (np.int16, 2 * padded(self.width))}

    def first_or_later(self, first: ArrayLike, later: ArrayLike) -> str:
        return f"(is_first ? {text.literal(np.ravel(first)[0])} : {text.literal(np.ravel(later)[0])})"

    def steps_from_zero(self, code: str, first: Value | None, later: Value) -> str:
        return f"((int32_t){code} - {self.first_or_later((first or later).grid.zero_point, later.grid.zero_point)})"

    def stack(self) -> str:
        return f"(part * {self.stacks} + stack)" if self.axis == 0 else "stack"

    def starting(self, c: Program, name: str, first: Value | None, later: Value) -> Lines:
        code = (
            f"({c.at(first, first.size, '0')})[{self.stack()} * {self.width} + i]"
            if first
            else later.grid.zero_point[0]
        )
        return loop("i", self.width, [f"{name}[i] = {code};"])

    def squashed(self, c: Program, function: str, total: str, shift: int) -> str:
        table = self.step[f"{function}_table"]
        return f"mq_squash({c.array(function, table, np.int16)}, {table_spacing(table, Q12)}, {total}, {shift})"

    def gate_terms(self, c: Program, matrix: Matrix, gate: int) -> tuple[str, str]:
        """What the input and the state give to entry `i` of a gate."""
        row, step = f"{gate * self.width} + i", self.step
        given = c.centred(f"x[(stack * {self.steps} + step) * {self.gates} + {row}]", step.inputs[0])
        zero = self.first_or_later(*(each.grid.zero_point for each in self.hiddens))
        kind = "int32_t" if self.stays_bytes else "int64_t"
        total = f"products[{row}] - ({kind}){zero} * {c.each('sums', matrix.sums, row)}"
        multiplier = c.each(
            "recurrent_multiplier", step["recurrent_multiplier"], f"(is_first ? 0 : {self.gates}) + {row}"
        )
        return f"(int64_t){given} * {text.literal(step['multiplier'][0])}", f"(int64_t)({total}) * {multiplier}"

    def over_steps(self, c: Program, start: Lines, entry: Callable[[Matrix], Lines], end: Lines) -> Lines:
        """`entry` gives entry `i` of the new hidden state, as `code`."""
        matrix = Matrix(c, self.step, largest_code(*(each.grid for each in self.hiddens)))

        def finish(total: str, _: str, output: str) -> str:
            return f"products[{output}] = {total};"

        if self.stays_bytes:
            product = matrix.times_bytes("hidden", finish)
        else:
            widen = loop("i", matrix.length, [f"wide[mq_at(i)] = i < {self.width} ? hidden[i] : 0;"])
            product = [*widen, *matrix.times_tile(1, 0, finish)]
        store = f"hidden[i] = y[(stack * {self.steps} + step) * {self.width} + i] = code;"
        is_first = f"const int is_first = {'part == 0 && ' * (self.count_in_time > 1)}step == 0;"
        start = [*self.starting(c, "hidden", self.step.inputs[1], self.out), *start]
        steps = loop("step", self.steps, [is_first, *product, *loop("i", self.width, [*entry(matrix), store])])
        body = [*(block("if (part == 0)", start) if self.count_in_time > 1 else start), *steps, *end]
        return [*self.pointers(c, "x"), *loop("stack", self.stacks, body)]

    def code(self, c: Program, value: Value, total: str, shift: ArrayLike) -> str:
        return placed(c, value, total, MAX_TOTAL, shift, "0")


@runs("lstm")
class Lstm(_Recurrent):
    def plan(self) -> None:
        super().plan()
        self.state["cell"] = np.int16, self.width
        self.at_end = [self.step.outputs[1]] if self.axis != 0 else []

    def write(self, c: Program) -> Lines:
        first_cell, cell = self.step.inputs[2], self.step.outputs[1]
        _, kept_first, kept, from_candidate, to_tanh, to_hidden = map(text.literal, self.step["multiplier"])
        gate_shift, cell_shift, tanh_shift, hidden_shift = self.step["shift"]

        def entry(matrix: Matrix) -> Lines:
            names = {"input": "sigmoid", "forget": "sigmoid", "candidate": "tanh", "output": "sigmoid"}
            totals = [" + ".join(self.gate_terms(c, matrix, at)) for at in range(4)]
            gates = [
                f"const int32_t {name}_gate = {self.squashed(c, function, total, gate_shift)};"
                for total, (name, function) in zip(totals, names.items())
            ]
            before = self.steps_from_zero("cell[i]", first_cell, cell)
            remembered = f"(int64_t)forget_gate * {before} * (is_first ? {kept_first} : {kept})"
            total = f"{remembered} + (int64_t)(input_gate * candidate_gate) * {from_candidate}"
            squashed = self.squashed(c, "tanh", f"(int64_t){c.centred('cell[i]', cell)} * {to_tanh}", tanh_shift)
            result = self.code(c, self.out, f"(int64_t)(output_gate * {squashed}) * {to_hidden}", hidden_shift)
            return [
                *gates,
                f"cell[i] = {self.code(c, cell, total, cell_shift)};",
                f"const {text.type_of(dtype_of(self.out))} code = {result};",
            ]

        last = c.at(cell, self.stacks * self.width, "part")
        end = loop("i", self.width, [f"({last})[stack * {self.width} + i] = ({text.type_of(dtype_of(cell))})cell[i];"])
        end = block(f"if (part == {self.count - 1})", end) if self.count_in_time > 1 else end
        return self.over_steps(c, self.starting(c, "cell", first_cell, cell), entry, end)


@runs("gru")
class Gru(_Recurrent):
    def write(self, c: Program) -> Lines:
        _, kept_first, kept, from_candidate = map(text.literal, self.step["multiplier"])
        shift, hidden_shift = self.step["shift"]

        def entry(matrix: Matrix) -> Lines:
            *gates, (given, recurrent) = (self.gate_terms(c, matrix, at) for at in range(3))
            reset, update = (self.squashed(c, "sigmoid", " + ".join(terms), shift) for terms in gates)
            carried = f"mq_round({recurrent}, {shift}) + {c.each('bias', self.step['bias'], 'i')}"
            candidate = self.squashed(c, "tanh", f"mq_round({given}, {shift}) + mq_round(reset * carried, 15)", 0)
            before = self.steps_from_zero("hidden[i]", self.step.inputs[1], self.out)
            total = f"update * {before} * (is_first ? {kept_first} : {kept})"
            total += f" + ({ONE} - update) * {candidate} * {from_candidate}"
            return [
                f"const int64_t reset = {reset};\nconst int64_t update = {update};",
                f"const int64_t carried = mq_place({carried}, 0, 0, {-CARRIED_LIMIT}, {CARRIED_LIMIT});",
                f"const {text.type_of(dtype_of(self.out))} code = {self.code(c, self.out, total, hidden_shift)};",
            ]

        return self.over_steps(c, [], entry, [])
