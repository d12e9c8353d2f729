"""Kernels of the products with a stored weight, on the integer model's matrix product."""

from __future__ import annotations

import weakref

import numpy as np

from minqat.core.op import Array
from minqat.kernels.cpu.formats import to_real, to_whole
from minqat.kernels.cpu.integer.dense import needs_int64, packed_weight
from minqat.kernels.cpu.kernel import Kernel
from minqat.kernels.cpu.lanes import Floats, Items, Routine, Shorts, convert, invoke, load, offset, present, store
from minqat.kernels.cpu.movement import copy
from minqat.kernels.cpu.program import Program, launches
from minqat.kernels.cpu.rounding import reach
from minqat.kernels.formulas import INFINITY, NAN, ZERO, F, Real, choose_grid
from minqat.kernels.primitives import LANES, inline, maximum, minimum, rint
from minqat.ops.dynamic import ROW_QMAX, StoredWeight, centred_rows, row_scales

_BLOCK = 48  # rows that are quantized, multiplied and scaled while they are still in cache
# A weight is packed once, however many plans, threads and time steps use it.
_packed: weakref.WeakKeyDictionary[StoredWeight, tuple[int, Array, Array, Array]] = weakref.WeakKeyDictionary()


def _in_pairs(program: Program, x: Array) -> Array:
    """`x` with an even count of values in each row."""
    if x.shape[-1] % 2 == 0:
        return x
    even = np.zeros((*x.shape[:-1], x.shape[-1] + 1), np.int16)
    copy(program, x, even[..., :-1])
    return even


@inline
def _quantize_row(x: Floats, steps: Shorts, size: int) -> Real:
    """Writes the codes less their zero point, and returns the scale."""
    below, above = reach(x, 0, 1, 1, size)
    if not (below < INFINITY and above < INFINITY):
        return NAN  # which hides whatever `steps` holds
    scale, zero_point = choose_grid(-maximum(ZERO, below), maximum(ZERO, above), ZERO, F(ROW_QMAX), 0, ZERO)
    for i in range(0, size, LANES):
        step = minimum(F(ROW_QMAX) - zero_point, maximum(-zero_point, rint(load(x, i, size - i) / scale)))
        store(steps, i, convert(to_whole(step), np.int16), size - i)
    return scale


@Kernel
def _dynamic_linear(
    product: Routine, x: Floats, weight: Items, zeros: Items, weight_scales: Floats, bias: Floats, y: Floats,
    steps: Shorts, scales: Floats, sums: Items, rows: int, groups: int, inputs: int, width: int, weights: int,
) -> None:  # fmt: skip
    pairs = (inputs + 1) // 2  # the odd one out meets a weight of zero
    for start in range(0, rows, _BLOCK):
        count = min(_BLOCK, rows - start)
        for group in range(groups):
            at = start * groups + group
            for row in range(count):
                scales[row] = _quantize_row(
                    offset(x, (at + row * groups) * inputs), offset(steps, 2 * pairs * row), inputs
                )
            invoke(
                product,
                (steps, pairs, 1, offset(weight, group * weights), width, zeros, 0, sums, width, count, width, pairs),
            )
            for row in range(count):
                for i in range(0, width, LANES):
                    n, channel = width - i, group * width + i
                    values = to_real(load(sums, row * width + i, n)) * (load(weight_scales, channel, n) * scales[row])
                    if present(bias):
                        values += load(bias, channel, n)
                    store(y, (at + row * groups) * width + i, values, n)


@launches("dynamic_linear")
def dynamic_linear(
    program: Program, x: Array, bias: Array | None, y: Array, *, weight: StoredWeight, groups: int | None
) -> None:
    inputs, width = x.shape[-1], y.shape[-1]
    if weight not in _packed:
        centred = centred_rows(weight, groups)
        product, packed = packed_weight(centred, needs_int64(centred, ROW_QMAX * np.abs(centred).sum(-1)))
        _packed[weight] = product, packed, np.zeros(width, packed.dtype), row_scales(weight)
    product, packed, zeros, scales = _packed[weight]
    scratch = (
        program.scratch(_BLOCK * (inputs + 1), np.int16),
        program.scratch(_BLOCK),
        program.scratch(_BLOCK * width, packed.dtype),
    )
    sizes = y.size // scales.size, groups or 1, inputs, width, packed.size // (groups or 1)
    program.add(_dynamic_linear, product, x, packed, zeros, scales, bias, y, *scratch, *sizes)


@Kernel
def _code_product(
    product: Routine, codes: Shorts, weight: Items, zeros: Items, y: Items, rows: int, width: int, pairs: int
) -> None:
    invoke(product, (codes, pairs, 1, weight, width, zeros, 0, y, width, rows, width, pairs))


@launches("code_product")
def code_product(program: Program, codes: Array, y: Array, *, weight: Array, dtype: type) -> None:
    (product, packed), codes = packed_weight(weight, dtype is np.int64), _in_pairs(program, codes)
    program.add(_code_product, product, codes, packed, np.zeros(len(weight), dtype), y, *y.shape, codes.shape[1] // 2)
