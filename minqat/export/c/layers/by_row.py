"""Layers that work within each row, or that sum rows: norms, softmax, sums and embeddings."""

from __future__ import annotations

import math

import numpy as np

from minqat.export.c import text
from minqat.export.c.layers.by_value import broadcast_strides, follows
from minqat.export.c.matrix import largest_code, stored_weights
from minqat.export.c.program import Program
from minqat.export.c.rounding import Rounding, placed, total_dtype, total_type
from minqat.export.c.tasks import Lines, Read, Task, dtype_of, runs, strides_of
from minqat.export.c.text import block, loop
from minqat.integer.ops.dense import centred_weight
from minqat.integer.ops.normalize import BIAS_SHIFT, HIDDEN_CODE, INVERSE_BITS, NORMALISED_BITS, norm_bound
from minqat.integer.steps import Step


class _ByRow(Task):
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    def each_row(self, body: Lines) -> Lines:
        return loop("row", self.rows(), body)

    def place(self) -> str:
        return f"row * {self.shape[-1]} + i"


@runs("layer_norm")
class LayerNorm(_ByRow):
    may_overwrite = True

    def plan(self) -> None:
        (x,) = self.step.inputs
        self.is_grouped = max(x.grid.groups, self.out.grid.groups, self.step["gain"].ndim) > 1
        self.cut(1 + self.is_grouped)
        self.read(x)
        self.code_bytes = 1100

    def write(self, c: Program) -> Lines:
        step, width, code = self.step, self.shape[-1], f"(int32_t)x[{self.place()}]"
        group = f"row % {self.shape[-2]}" if self.is_grouped else "0"
        channel = f"{group} * {width} + i" if step["gain"].ndim > 1 else "i"
        epsilon = c.each("epsilon", step["epsilon"], group)
        gain, bias = c.each("gain", step["gain"], channel), c.each("bias", step["bias"] << BIAS_SHIFT, channel)
        rounding = Rounding(
            c, self.out, step["multiplier"], step["shift"], norm_bound(width, step["gain"], step["bias"])
        )
        moments = [f"total += {code};", f"squares += {code} * x[{self.place()}];"]
        normalised = f"mq_round(({width} * {code} - total) * inverse, {INVERSE_BITS - NORMALISED_BITS})"
        results = [
            f"const int32_t normalised = (int32_t){normalised};",
            f"y[{self.place()}] = {rounding(f'(int64_t)normalised * {gain} + {bias}', group, group)};",
        ]
        body = [
            f"int32_t total = 0;\n{total_type(width * largest_code(step.inputs[0].grid) ** 2)} squares = 0;",
            *loop("i", width, moments, "MQ_EACH"),
            f"const int64_t variance = (int64_t){width} * squares - (int64_t)total * total;",
            f"const int64_t root = mq_root((variance << {2 * step['precision']}) + {epsilon});",
            f"const int64_t inverse = ((int64_t)1 << {INVERSE_BITS + step['precision']}) / root;",
            *loop("i", width, results, "MQ_EACH"),
        ]
        return [*self.pointers(c, "x"), *self.each_row(body)]


def probabilities(c: Program, step: Step, count: int | str) -> str:
    """The statement that turns the scratch array `scores` into its softmax."""
    scaling = f"{int(step['score_multiplier'])}, {int(step['score_shift'])}"
    return f"mq_probabilities(scores, {count}, {scaling}, {c.array('exponentials', step['exp_table'], np.int32)});"


@runs("softmax")
class Softmax(_ByRow):
    may_overwrite = True

    def plan(self) -> None:
        self.cut(1)
        for x in self.step.inputs:
            self.read(x, follows(x, self))
        self.scratch["scores"] = np.int64, self.shape[-1]

    def write(self, c: Program) -> Lines:
        width, score, (_, *masks) = self.shape[-1], f"x[{self.place()}]", self.step.inputs
        if masks:
            strides, rows = broadcast_strides(masks[0].shape, len(self.shape)), strides_of(self.shape[:-1])
            terms = [f"row / {by} % {size} * {stride}" for by, size, stride in zip(rows, self.shape, strides) if stride]
            steps = c.centred(f"mask[{' + '.join([*terms, f'i * {strides[-1]}'])}]", masks[0])
            threshold = text.literal(self.step["threshold"])
            score = f"mq_is_hidden({steps}, {threshold}) ? {HIDDEN_CODE} : {score}"
        body = [
            *loop("i", width, [f"scores[i] = {score};"]),
            probabilities(c, self.step, width),
            *loop("i", width, [f"y[{self.place()}] = (int16_t)scores[i];"]),
        ]
        return [*self.pointers(c, "x", "mask"), *self.each_row(body)]


@runs("embedding")
class Embedding(_ByRow):
    """Its indices have been checked."""

    def plan(self) -> None:
        self.cut(1 + (len(self.step["sizes"]) > 1))
        self.read(self.step.inputs[0])

    def write(self, c: Program) -> Lines:
        step, width, sizes = self.step, self.shape[-1], np.array(self.step["sizes"])
        entry = f"(size_t)x[row] + {c.each('first_entry', sizes.cumsum() - sizes, f'row % {len(sizes)}')}"
        name, bits = stored_weights(c, step["weight"])
        code = f"{name}[entry * {width} + i]"
        code = (
            f"mq_unpack(mq_packed({name}, entry * {width} + i, {bits}), 0, {bits})" if bits < 8 else f"(int32_t){code}"
        )
        code += "" if step.get("weight_zero") is None else f" - {c.each('weight_zero', step['weight_zero'], 'entry')}"
        bound = np.abs(centred_weight(step["weight"], step.get("weight_zero"))).max(1).astype(np.int64)
        result = Rounding(c, self.out, step["multiplier"], step["shift"], bound)(code, "entry")
        body = [f"const size_t entry = {entry};", *loop("i", width, [f"y[{self.place()}] = {result};"], "MQ_EACH")]
        return [*self.pointers(c, "x"), *self.each_row(body)]


@runs("weighted_sum")
class WeightedSum(_ByRow):
    def plan(self) -> None:
        self.cut(1)
        for x in self.step.inputs:
            self.read(x)
        self.scratch["totals"] = np.int64, self.shape[-1]

    def write(self, c: Program) -> Lines:
        (weights, values), width, multiplier = self.step.inputs, self.shape[-1], self.step["multiplier"]
        terms, bound = weights.shape[-1], float(np.abs(multiplier).sum()) * weights.grid.reach * values.grid.reach
        factor = (
            f"(int64_t){c.centred(f'a[row * {terms} + term]', weights)} * {c.each('multiplier', multiplier, 'term')}"
        )
        adding = f"totals[i] += factor * {c.centred(f'b[(row * {terms} + term) * {width} + i]', values, 'term')};"
        body = [
            f"memset(totals, 0, {width} * sizeof *totals);",
            *loop("term", terms, [f"const int64_t factor = {factor};", *loop("i", width, [adding], "MQ_EACH")]),
            *loop(
                "i", width, [f"y[{self.place()}] = {placed(c, self.out, 'totals[i]', bound, self.step['shift'], '0')};"]
            ),
        ]
        return [*self.pointers(c, "a", "b"), *self.each_row(body)]


@runs("row_max")
class RowMax(Task):
    def plan(self) -> None:
        self.cut(0)
        self.read(self.step.inputs[0])

    def write(self, c: Program) -> Lines:
        width = self.step.inputs[0].shape[-1]
        larger = f"if (x[row * {width} + i] > y[row]) y[row] = x[row * {width} + i];"
        body = [f"y[row] = x[row * {width}];", *loop("i", width, [larger])]
        return [*self.pointers(c, "x"), *loop("row", math.prod(self.shape), body)]


@runs("sum")
class Sum(Task):
    """A sum over all of a value's lines takes them as they come, so that the value need not be kept."""

    def sizes(self) -> tuple[int, int]:
        """The count of terms, and the values in each."""
        shape, axis = self.step.inputs[0].shape, self.step["axis"]
        return shape[axis], math.prod(shape[axis + 1 :])

    def plan(self) -> None:
        (x,), (terms, width) = self.step.inputs, self.sizes()
        self.stacks, self.bound = x.size // (terms * width), terms * x.grid.reach
        totals = total_dtype(self.bound), width
        if self.stacks == 1:
            self.count, self.at_end = (
                self.pace._replace(lines=8 * self.pace.lines).parts(terms),
                [self.out],
            )
            self.state["totals"], some = totals, terms // self.count
            self.reads.append(Read(x, width, lambda part: range(part * some, (part + 1) * some)))
        else:
            self.cut(len(x.shape) - self.step["axis"])
            self.scratch["totals"] = totals
            self.read(x)

    def write(self, c: Program) -> Lines:
        (x,), (terms, width) = self.step.inputs, self.sizes()
        code = Rounding(c, self.out, self.step["multiplier"], self.step["shift"], self.bound)("totals[i]")
        clearing = f"memset(totals, 0, {width} * sizeof *totals);"
        adding = loop("i", width, [f"totals[i] += {c.centred('line[i]', x)};"], "MQ_EACH")
        if self.stacks == 1:
            line = c.pointer("line", x, width, f"part * {terms // self.count} + term")
            ending = [c.pointer("y", self.out, width, "0", writable=True), *loop("i", width, [f"y[i] = {code};"])]
            return [
                f"if (part == 0) {clearing}",
                *loop("term", terms // self.count, [line, *adding]),
                *block(f"if (part == {self.count - 1})", ending),
            ]
        line = f"const {text.type_of(dtype_of(x))} *const line = x + (stack * {terms} + term) * {width};"
        body = [
            clearing,
            *loop("term", terms, [line, *adding]),
            *loop("i", width, [f"y[stack * {width} + i] = {code};"]),
        ]
        return [*self.pointers(c, "x"), *loop("stack", self.stacks // self.count, body)]
