"""The C of a matrix product, which linear layers, convolutions and recurrent layers share.

A *tile* of the input's rows is widened to 16 bits, and then the weights are, two outputs at a time. So one kernel
serves inputs and weights of any bits, and its inner loop is nothing but loads and multiplications.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from minqat.core.op import Array
from minqat.export.c import text
from minqat.export.c.program import Program
from minqat.export.c.rounding import INT32, Rounding
from minqat.export.c.tasks import Lines, Pace, dtype_of
from minqat.export.c.text import loop
from minqat.formats.qparams import QParams
from minqat.integer.file import stored
from minqat.integer.fixed_point import signed_bits
from minqat.integer.ops.dense import centred_weight
from minqat.integer.steps import Step, Value

Finish: TypeAlias = Callable[[str, str, str], str]  # (total, row of the tile, output) -> a statement
_BLOCK = 3  # rows at a time. With two outputs, that fills the registers of a 32-bit Arm


def padded(size: int, multiple: int = 4) -> int:
    return -(-size // multiple) * multiple


def tile_for(rows: int, row_bytes: int, pace: Pace) -> int:
    """Tiles are equal. Where they do not divide the rows, the last overlaps the one before."""
    tiles = -(-rows // max(pace.tile_bytes // row_bytes, _BLOCK))
    return -(-rows // tiles)


def product_code_bytes(rows: int, length: int) -> int:
    """Roughly. Up to 64 of a row's products are unrolled for each size of block, and then any that are left over."""
    unrolled = length if length < 96 else 48 if length % 48 == 0 else 64 + length % 64
    return 500 + unrolled * (6 + 17 * (rows > 2 and rows != 4) + 12 * (rows % _BLOCK > 0))


def over_tiles(rows: int, tile: int, body: Lines) -> Lines:
    """`first` is a tile's first row."""
    first = f"tile * {tile}" if rows % tile == 0 else f"tile < {rows // tile} ? tile * {tile} : {rows - tile}"
    return loop("tile", -(-rows // tile), [f"const size_t first = {first};", *body])


def widening(value: Value, to: str, start: str, source: str, count: int) -> Lines:
    """`count` codes, into the row `to` from place `start`. That is a multiple of 4 if the count is."""
    if count % 4 == 0 and dtype_of(value) == np.int8:
        return [f"mq_widen({to} + {start}, {source}, {count});"]
    if count % 4 == 0:
        four = loop("k", 4, [f"({to} + {start})[4 * n + mq_at(k)] = ({source})[4 * n + k];"], "MQ_UNROLL")
        return loop("n", count // 4, four)
    return loop("k", count, [f"({to})[mq_at({start} + k)] = ({source})[k];"], "MQ_UNROLL" * (count < 16))


def largest_code(*grids: QParams) -> int:
    return max(max(-grid.qmin, grid.qmax) for grid in grids)


def stored_weights(c: Program, codes: Array) -> tuple[str, int]:
    """The name of their array, and their bits. They stay packed if they are in the model's file."""
    array, bits = stored("weight", codes)
    if bits:  # codes are read two bytes at a time
        return c.array("weight_codes", np.append(array, 0), np.uint8), bits
    return c.array("weight_codes", array, aligned=True), 8 * array.itemsize


def can_stay_bytes(step: Step, *sources: Value) -> bool:
    """Whether a single row of these can meet the layer's weights with no widening."""
    weight, bias = step["weight"], np.abs(step["bias"]).max() if step.get("bias") is not None else 0
    is_plain = weight.itemsize == 1 and step.get("weight_zero") is None and weight.shape[-1] % 16 == 0
    fits = is_plain and all(dtype_of(x) == np.int8 for x in sources) and bias + weight.shape[-1] * 2**15 < INT32
    return bool(fits and signed_bits(weight) > 4)


class Matrix:
    """A step's weight. `columns` says where each of a row's values lies in the widened row, which may have gaps.

    The kernels multiply bare codes, so `zero_points`, the input's for each group, go into the bias.
    """

    def __init__(
        self, c: Program, step: Step, largest: int, bias: ArrayLike = 0, zero_points: ArrayLike = 0,
        columns: Array | None = None,
    ) -> None:  # fmt: skip
        weight = step["weight"].reshape(-1, *step["weight"].shape[-2:])  # (groups, outputs, row)
        zero = None if step.get("weight_zero") is None else step["weight_zero"].reshape(weight.shape[:2])
        centred = centred_weight(weight, zero)
        self.c, self.outputs, self.sums = c, weight.shape[1], centred.sum(-1, np.int64)
        self.magnitudes = np.abs(centred).sum(-1, np.int64)
        self._bias = (
            np.reshape(bias, weight.shape[:2] if np.ndim(bias) else ()) - np.reshape(zero_points, (-1, 1)) * self.sums
        )
        fits = (np.abs(self._bias) + largest * self.magnitudes).max() < INT32 and np.abs(centred).max() < 2**15
        self.total_type = "int32_t" if fits else "int64_t"
        self._zero = np.zeros(weight.shape[:2], np.int64) if zero is None else zero
        columns = np.arange(weight.shape[2]) if columns is None else columns
        self.length = padded(int(columns.max()) + 1)
        self._codes = np.zeros((*weight.shape[:2], self.length), weight.dtype)
        self._codes[..., columns] = weight

    def _filled(self, array: Array, block: int) -> Array:
        """With the outputs of each group made up to a multiple of `block`."""
        return np.pad(array, [(0, 0), (0, -self.outputs % block), *[(0, 0)] * (array.ndim - 2)])

    def _over_outputs(self, block: int, body: Lines) -> Lines:
        """`output` counts within the `group`, and `row` through the weights as they are stored."""
        outputs = padded(self.outputs, block)
        row = f"const size_t row = {f'group * {outputs} + ' * (len(self._codes) > 1)}output;"
        return loop("turn", outputs // block, [f"const size_t output = {block} * turn;", row, *body])

    def _starts(self, block: int, rows: int) -> str:
        biases = [self.c.each("bias", self._filled(self._bias, block), f"row + {at}") for at in range(block)]
        return f"{self.total_type} totals[{block * rows}] = {{{', '.join(biases * rows)}}};"

    def _finishes(self, finish: Finish, block: int, rows: Sequence[str]) -> Lines:
        """An output that only fills a block is dropped."""
        return [
            f"if (output + {at} < {self.outputs}) " * (0 < self.outputs % block <= at)
            + finish(f"totals[{block * number + at}]", row, f"output + {at}")
            for at in range(block)
            for number, row in enumerate(rows)
        ]

    def times_bytes(self, x: str, finish: Finish) -> Lines:
        """With one row of bytes."""
        codes = self._filled(self._codes, 4).reshape(-1, 4, self.length // 16, 16).swapaxes(1, 2)
        product = f"mq_dot_bytes(totals, {x}, {stored_weights(self.c, codes)[0]} + row * {self.length}, {self.length});"
        return self._over_outputs(4, [self._starts(4, 1), product, *self._finishes(finish, 4, ["0"])])

    def _widen_pair(self) -> Lines:
        (name, bits), length = stored_weights(self.c, self._filled(self._codes, 2)), self.length
        zero = (
            "0"
            if self.total_type == "int64_t"
            else self.c.each("weight_zero", self._filled(self._zero, 2), "row + half")
        )
        if bits == 8 and zero == "0":
            return [f"mq_widen_pair(pair, {name} + row * {length}, {length});"]
        start = f"(row + half) * {length} + 4 * n"
        read = [f"const uint32_t packed = mq_packed({name}, {start}, {bits});"] if bits < 8 else []
        code = f"mq_unpack(packed, (unsigned)k, {bits})" if read else f"{name}[{start} + k]"
        store = f"pair[mq_pair_at(half, 4 * n, {length}) + mq_at(k)] = (int16_t)({code} - {zero});"
        return loop("half", 2, loop("n", length // 4, [*read, *loop("k", 4, [store], "MQ_UNROLL")], "MQ_EACH"))

    def times_tile(self, rows: int, step: int, finish: Finish) -> Lines:
        """With the rows in the scratch array `wide`, which lie `step` apart. It needs the array `pair` too."""
        body = self._widen_pair()
        if self.total_type == "int64_t":
            zeros = [self.c.each("weight_zero", self._filled(self._zero, 2), f"row + {at}") for at in range(2)]
            product = f"mq_long_dot(totals, wide + p * {step}, pair, zeros, {self.length});"
            body += [f"const int32_t zeros[2] = {{{', '.join(zeros)}}};"]
            body += loop("p", rows, [self._starts(2, 1), product, *self._finishes(finish, 2, ["p"])])
            return self._over_outputs(2, body)
        # A single row that is left over is slow, so 4 run as 2 and 2.
        in_pairs = 0 if rows % _BLOCK == 0 else rows if rows == 1 else 2 if rows % _BLOCK == 2 else 4
        for start, stop, block in ((0, rows - in_pairs, _BLOCK), (rows - in_pairs, rows, min(rows, 2))):
            product = f"mq_dot(totals, {block}, wide + p * {step}, {step}, pair, {self.length});"
            finishes = self._finishes(finish, 2, [f"p + {number}" for number in range(block)])
            header = f"for (size_t p = {start}; p < {stop}; p += {block})"
            body += text.block(header, [self._starts(2, block), product, *finishes]) if start < stop else []
        return self._over_outputs(2, body)


def layer_matrix(c: Program, step: Step, columns: Array | None = None) -> tuple[Matrix, Callable[[str, str], str]]:
    """For a linear layer or a convolution. Also what gives the code of a total, for an output of the `group`."""
    source, bias = step.inputs[0].grid, 0 if step.get("bias") is None else step["bias"]
    matrix = Matrix(c, step, largest_code(source), bias, source.zero_point, columns)
    bound = source.reach * matrix.magnitudes.ravel() + np.abs(np.ravel(bias))
    rounding = Rounding(c, step.out, step["multiplier"].ravel(), step["shift"].ravel(), bound)
    return matrix, lambda total, output: rounding(total, f"group * {matrix.outputs} + {output}", "group")
