"""Linear layers, and the products of two activations."""

from __future__ import annotations

import math

import numpy as np

from minqat.export.c.layers.by_row import probabilities
from minqat.export.c.matrix import (
    can_stay_bytes,
    layer_matrix,
    over_tiles,
    padded,
    product_code_bytes,
    tile_for,
    widening,
)
from minqat.export.c.program import Program
from minqat.export.c.rounding import Rounding, total_dtype, total_type
from minqat.export.c.tasks import Lines, Task, runs
from minqat.export.c.text import loop, loops
from minqat.integer.ops.normalize import attention_bounds
from minqat.integer.steps import Value
from minqat.ops.conv import groups_of


@runs("linear")
class Linear(Task):
    """It serves a convolution of one tap too."""

    def plan(self) -> None:
        (x,), weight = self.step.inputs, self.step["weight"]
        self.groups, (self.outputs, self.width) = groups_of(weight.shape), weight.shape[-2:]
        self.cut(1 if self.step.layer.op == "conv" else weight.ndim - 1)
        self.read(x)
        self.rows = math.prod(self.shape) // (self.groups * self.outputs)
        self.stays_bytes = self.rows == 1 and can_stay_bytes(self.step, x)
        self.tile = tile_for(self.rows, 2 * padded(self.width), self.pace)
        if not self.stays_bytes:
            self.scratch = {
                "wide": (np.int16, self.tile * padded(self.width)),
                "pair": (np.int16, 2 * padded(self.width)),
            }
        self.code_bytes = 1100 if self.stays_bytes else product_code_bytes(self.tile, padded(self.width))
        self.repeated = weight.size * self.count * -(-self.rows // self.tile)

    def write(self, c: Program) -> Lines:
        (matrix, code), length, first = (
            layer_matrix(c, self.step),
            padded(self.width),
            "" if self.stays_bytes else "first + ",
        )

        def finish(total: str, row: str, output: str) -> str:
            return f"y[(({first}{row}) * {self.groups} + group) * {self.outputs} + {output}] = {code(total, output)};"

        if self.stays_bytes:
            return [
                *self.pointers(c, "x"),
                *loop("group", self.groups, matrix.times_bytes(f"x + group * {length}", finish)),
            ]
        source = f"x + ((first + p) * {self.groups} + group) * {self.width}"
        gather = loop("p", self.tile, widening(self.step.inputs[0], f"wide + p * {length}", "0", source, self.width))
        gaps = [f"memset(wide, 0, {2 * self.tile * length});"] * (length > self.width)
        tiles = over_tiles(self.rows, self.tile, [*gather, *matrix.times_tile(self.tile, length, finish)])
        return [*self.pointers(c, "x"), *gaps, *loop("group", self.groups, tiles)]


def _mixing(c: Program, factor: str, code: str, value: Value, terms: int | str, width: int, bound: float) -> Lines:
    """Add rows of a value to `totals`, each times its factor."""
    adding = loop("i", width, [f"totals[i] += factor * {c.centred(code, value)};"], "MQ_EACH")
    return loop("term", terms, [f"const {total_type(bound)} factor = {factor};", *adding])


@runs("matmul")
class Matmul(Task):
    def plan(self) -> None:
        a, b = self.step.inputs
        self.cut(1)
        self.read(a)
        self.read(b, in_step=self.axis != len(self.shape) - 2)
        self.bound = a.shape[-1] * a.grid.reach * b.grid.reach
        self.scratch["totals"] = total_dtype(self.bound), self.shape[-1]

    def write(self, c: Program) -> Lines:
        (a, b), (rows, width) = self.step.inputs, self.shape[-2:]
        terms, rounding = a.shape[-1], Rounding(c, self.out, self.step["multiplier"], self.step["shift"], self.bound)
        factor, code = c.centred(f"a[row * {terms} + term]", a), f"b[(row / {rows} * {terms} + term) * {width} + i]"
        body = [
            f"memset(totals, 0, {width} * sizeof *totals);",
            *_mixing(c, factor, code, b, terms, width, self.bound),
            *loop("i", width, [f"y[row * {width} + i] = {rounding('totals[i]')};"], "MQ_EACH"),
        ]
        return [*self.pointers(c, "a", "b"), *loop("row", math.prod(self.shape[:-1]), body)]


@runs("attention")
class Attention(Task):
    def plan(self) -> None:
        (query, *others), heads = self.step.inputs, self.step["heads"]
        self.cut(1)
        self.read(query)
        for x in others:
            self.read(x, in_step=self.axis == 0)
        self.code_bytes = 1500
        self.depth, self.keys = query.shape[2] // heads, others[0].shape[1]
        self.bounds = attention_bounds([x.grid for x in self.step.inputs], self.depth, self.keys, heads)
        self.scratch = {"scores": (np.int64, self.keys), "mixed": (total_dtype(self.bounds[1]), self.shape[2])}

    def write(self, c: Program) -> Lines:
        step, (query, key, value), (stacks, queries, width) = self.step, self.step.inputs, self.shape
        heads, depth, keys, (score_bound, mixed_bound) = step["heads"], self.depth, self.keys, self.bounds
        mixing, start = (width, "0") if step["shared_value"] else (width // heads, f"head * {width // heads}")
        position = f"part * {queries} + step" if self.axis == 1 else "step"
        factors = (
            c.centred(f"q[(row * {heads} + head) * {depth} + i]", query),
            c.centred(f"k[((stack * {keys} + term) * {heads} + head) * {depth} + i]", key),
        )
        adding = loop("i", depth, [f"score += ({total_type(score_bound)}){factors[0]} * {factors[1]};"], "MQ_EACH")
        code = f"v[(stack * {keys} + term) * {width} + {start} + i]"
        head = [
            f"{total_type(mixed_bound)} *const totals = mixed + {start};",
            *loop("term", "seen", [f"{total_type(score_bound)} score = 0;", *adding, "scores[term] = score;"]),
            probabilities(c, step, "seen"),
            *_mixing(c, "(int32_t)scores[term]", code, value, "seen", mixing, mixed_bound),
        ]
        seen = f"{keys - query.shape[1] + 1} + {position}" if step["causal"] else keys
        result = Rounding(c, self.out, step["multiplier"], step["shift"], mixed_bound)("mixed[i]")
        body = [
            f"const size_t row = stack * {queries} + step;",
            f"const size_t seen = {seen};",
            f"memset(mixed, 0, {width} * sizeof *mixed);",
            *loop("head", heads, head),
            *loop("i", width, [f"y[row * {width} + i] = {result};"]),
        ]
        return [*self.pointers(c, "q", "k", "v"), *loops([("stack", stacks), ("step", queries)], body)]
