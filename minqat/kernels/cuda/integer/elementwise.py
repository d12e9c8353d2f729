"""Kernels of the integer ops that work value by value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from minqat.core.op import Array
from minqat.formats.qparams import QParams, by_group
from minqat.integer.fixed_point import table_spacing
from minqat.kernels.cuda.elementwise import repeated
from minqat.kernels.cuda.integer.requantize import (
    own_field,
    padded_table,
    requantize,
    requantizer_at,
    requantizer_table,
    shifted,
)
from minqat.kernels.cuda.intrinsics import QUAD, each, offset, split
from minqat.kernels.cuda.kernel import Ints, Kernel, Longs, Shorts, ShortsOut
from minqat.kernels.cuda.memory import DeviceArray
from minqat.kernels.cuda.program import Program, launches
from minqat.kernels.cuda.rounding import channel_of
from minqat.kernels.cuda.threads import position, read, write
from minqat.kernels.integer_formulas import look_up
from minqat.kernels.primitives import inline


@inline
def _sum_of(a: int, b: int, requantizer: Longs) -> int:
    return shifted(
        (a - own_field(requantizer, 0)) * requantizer[0] + (b - own_field(requantizer, 1)) * own_field(requantizer, 2),
        requantizer,
    )


@inline
def _product_of(a: int, b: int, requantizer: Longs) -> int:
    return requantize((a - own_field(requantizer, 0)) * (b - own_field(requantizer, 1)), requantizer)


@inline
def _quotient_of(a: int, b: int, requantizer: Longs) -> int:
    total, divisor = (a - own_field(requantizer, 0)) * requantizer[0], b - own_field(requantizer, 1)
    quotient = split(abs(total), max(1, abs(divisor)))[0]
    return shifted(-quotient if (total < 0) != (divisor < 0) else quotient, requantizer)


def _define_binary(name: str, formula: Callable[..., Any]) -> Kernel:
    def binary(
        block: int, a: Shorts, b: Shorts, requantizers: Longs, y: ShortsOut, size: int, groups: int, width: int
    ) -> None:
        at = QUAD * position(block)
        if groups == 1 or width % QUAD == 0:
            requantizer, left = requantizer_at(requantizers, channel_of(at, groups, width)), size - at
            write(y, at, each(formula, read(a, at, left), read(b, at, left), requantizer), left)
        else:
            for i in range(at, min(size, at + QUAD)):
                y[i] = formula(a[i], b[i], requantizer_at(requantizers, channel_of(i, groups, width)))

    return Kernel(binary, name=name)


_ADD, _MULTIPLY = _define_binary("int_add", _sum_of), _define_binary("int_multiply", _product_of)
_DIVIDE = _define_binary("int_divide", _quotient_of)


def _groups_and_width(y: DeviceArray, groups: int) -> tuple[int, int]:
    return groups, y.shape[-1] if groups > 1 else 1


def _add_binary(
    program: Program, kernel: Kernel, buffers: Sequence[DeviceArray], grids: Sequence[QParams], out: QParams,
    shift: Array, multipliers: Sequence[Array],
) -> None:  # fmt: skip
    *terms, y = buffers
    first, *others = map(by_group, multipliers)
    requantizers = requantizer_table(
        out, first, by_group(shift), by_group(grids[0].zero_point), by_group(grids[-1].zero_point), *others
    )
    whole, sizes = [repeated(program, term, y) for term in terms], (y.size, *_groups_and_width(y, len(shift)))
    program.spread(kernel, y.size, whole[0], whole[-1], program.constant(requantizers), y, *sizes, each=QUAD)


@launches("int_add")
def add(
    program: Program, *buffers: DeviceArray, grids: Sequence[QParams], out: QParams, multiplier: Array, shift: Array
) -> None:
    _add_binary(program, _ADD, buffers, grids, out, shift, list(multiplier))


@launches("int_multiply")
def multiply(
    program: Program, *buffers: DeviceArray, grids: Sequence[QParams], out: QParams, multiplier: Array, shift: Array
) -> None:
    _add_binary(program, _MULTIPLY, buffers, grids, out, shift, [multiplier])


@launches("int_divide")
def divide(
    program: Program, *buffers: DeviceArray, grids: Sequence[QParams], out: QParams, multiplier: Array, shift: Array
) -> None:
    _add_binary(program, _DIVIDE, buffers, grids, out, shift, [multiplier])


@Kernel
def _int_table(
    block: int, x: Shorts, table: Ints, y: ShortsOut,
    entries: int, qmin: int, spacing: int, size: int, groups: int, width: int,
) -> None:  # fmt: skip
    at = position(block)
    if at < size:
        y[at] = look_up(offset(table, channel_of(at, groups, width) * entries), x[at] - qmin, spacing)


@launches("int_table")
def apply_table(
    program: Program,
    x: DeviceArray,
    y: DeviceArray,
    *,
    grids: Sequence[QParams],
    out: QParams,
    table: Array,
    **named: Any,
) -> None:
    rows, spacing = padded_table(program, table), table_spacing(table, grids[0])
    sizes = rows.shape[1], grids[0].qmin, spacing, y.size, *_groups_and_width(y, len(table))
    program.spread(_int_table, y.size, x, rows, y, *sizes)
