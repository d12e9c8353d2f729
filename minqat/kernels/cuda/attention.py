"""Kernels of attention: stacked matrix products on each side of a masked, rounded softmax."""

from __future__ import annotations

from minqat.kernels.cuda.intrinsics import offset, split
from minqat.kernels.cuda.kernel import Floats, FloatsOut, Kernel
from minqat.kernels.cuda.matmul import Matrices, matmul
from minqat.kernels.cuda.memory import DeviceArray
from minqat.kernels.cuda.normalize import relative_exp, softmax_terms
from minqat.kernels.cuda.program import Program, launches
from minqat.kernels.cuda.reduction import sum_middle
from minqat.kernels.cuda.rounding import site_grid
from minqat.kernels.cuda.threads import add_rows, my_row, team_sum
from minqat.kernels.formulas import ZERO, fake_quant
from minqat.kernels.primitives import fma, where


@Kernel
def _attend(
    block: int, scores: FloatsOut, site: Floats, rounded: FloatsOut, factor: float, share: float,
    queries: int, causal: int, rows: int, keys: int, team: int,
) -> None:  # fmt: skip
    """Turns the scores into probabilities in place."""
    row, columns, _ = my_row(block, rows, keys, team)
    seen = keys - queries + split(row, queries)[1] + 1 if causal else keys
    scores, grid = offset(scores, row * keys), site_grid(site)
    peak, total = softmax_terms(scores, columns, seen, factor, team)
    for i in columns:
        scores[i] = probability = relative_exp(scores[i], peak, factor) / total if i < seen else ZERO
        rounded[row * keys + i] = fake_quant(probability, grid)[0] * share


@Kernel
def _attend_backward(
    block: int, g: FloatsOut, probabilities: Floats, site: Floats, rounded: FloatsOut, factor: float, share: float,
    rows: int, keys: int, team: int,
) -> None:  # fmt: skip
    """Turns the gradient of the rounded probabilities into that of the scores in place."""
    row, columns, _ = my_row(block, rows, keys, team)
    start, grid, products = row * keys, site_grid(site), ZERO
    for i in columns:
        on_grid, inside = fake_quant(probabilities[start + i], grid)
        g[start + i] = arriving = where(inside, g[start + i], ZERO)
        rounded[start + i], products = on_grid * share, fma(arriving, probabilities[start + i], products)
    mean = team_sum(products, team)
    for i in columns:
        g[start + i] = probabilities[start + i] * (g[start + i] - mean) * (factor * share)


class _Heads:
    """The arrays of one call, as a matrix for each sample and head."""

    def __init__(
        self, program: Program, key: DeviceArray, value: DeviceArray, probabilities: DeviceArray, shared_value: bool
    ) -> None:
        self.program, self.shared_value = program, shared_value
        self.batch, self.heads, self.queries, self.keys = probabilities.shape
        self.rows = self.batch * self.heads * self.queries
        self.depth = key.shape[2] // self.heads
        self.value_depth = value.shape[2] // (1 if shared_value else self.heads)
        self.factors = self.depth**-0.5, 1 / self.heads if shared_value else 1.0

    def split(self, x: DeviceArray) -> Matrices:
        return Matrices(x, x.shape[2], 1, (x.shape[1] * x.shape[2], self.depth))

    def values(self, x: DeviceArray) -> Matrices:
        return Matrices(x, x.shape[2], 1, (x.shape[1] * x.shape[2], 0 if self.shared_value else self.value_depth))

    def own(self, x: DeviceArray, rows: int, columns: int) -> Matrices:
        return Matrices(x, columns, 1, (self.heads * rows * columns, rows * columns))

    def scores(self, x: DeviceArray) -> Matrices:
        return self.own(x, self.queries, self.keys)

    def multiply(self, a: Matrices, b: Matrices, c: Matrices, rows: int, columns: int, terms: int) -> None:
        matmul(self.program, a, b, c, (rows, columns, terms), (self.batch, self.heads))

    def mix(self, weights: Matrices, values: DeviceArray, result: DeviceArray) -> None:
        """weights @ values for each head: side by side or, with a shared value, added up."""
        sizes = rows, columns, _ = result.shape[1], self.value_depth, values.shape[1]
        if not self.shared_value:
            self.multiply(weights, self.values(values), self.values(result), *sizes)
            return
        by_head = self.program.scratch(self.heads * result.size)
        self.multiply(weights, self.values(values), self.own(by_head, rows, columns), *sizes)
        sum_middle(self.program, by_head, result, (self.batch, self.heads, rows * columns))


@launches("attention")
def attention(
    program: Program, query: DeviceArray, key: DeviceArray, value: DeviceArray, grid: DeviceArray | None,
    y: DeviceArray, probabilities: DeviceArray, *, heads: int, causal: bool, shared_value: bool,
) -> None:  # fmt: skip
    h, rounded = _Heads(program, key, value, probabilities, shared_value), program.scratch(probabilities.size)
    h.multiply(h.split(query), h.split(key).transposed, h.scores(probabilities), h.queries, h.keys, h.depth)
    add_rows(program, _attend, h.rows, h.keys, probabilities, grid, rounded, *h.factors, h.queries, causal)
    h.mix(h.scores(rounded), value, y)


@launches("attention_backward")
def attention_backward(
    program: Program, g: DeviceArray, query: DeviceArray, key: DeviceArray, value: DeviceArray,
    grid: DeviceArray | None, probabilities: DeviceArray, d_query: DeviceArray, d_key: DeviceArray,
    d_value: DeviceArray, *, heads: int, shared_value: bool,
) -> None:  # fmt: skip
    h = _Heads(program, key, value, probabilities, shared_value)
    rounded, d_scores = program.scratch(probabilities.size), h.scores(program.scratch(probabilities.size))
    h.multiply(h.values(g), h.values(value).transposed, d_scores, h.queries, h.keys, h.value_depth)
    add_rows(program, _attend_backward, h.rows, h.keys, d_scores.array, probabilities, grid, rounded, *h.factors)
    h.mix(h.scores(rounded).transposed, g, d_value)
    h.multiply(d_scores, h.split(key), h.split(d_query), h.queries, h.depth, h.keys)
    h.multiply(d_scores.transposed, h.split(query), h.split(d_key), h.keys, h.depth, h.queries)
