"""Integer ops that work value by value, and `take`. Their constants have one entry for each group."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from minqat.core.op import Array, Spec, define
from minqat.formats.qparams import QParams, by_group
from minqat.integer.fixed_point import (
    build_table,
    code_spec,
    fixed_point,
    interpolate,
    require_fits,
    require_same_grid,
    require_shapes,
    round_shift,
    table_spacing,
)
from minqat.integer.ops.dense import Constants, shape_of
from minqat.ops.batch_axis import broadcasting, by_sample
from minqat.ops.common import require
from minqat.ops.elementwise import FUNCTIONS, PARAMETRIC
from minqat.ops.movement import take


def _groups(*grids: QParams) -> int:
    return max(grid.groups for grid in grids)


def _broadcast_spec(inputs: Sequence[Spec], grids: Sequence[QParams], out: QParams) -> Spec:
    shape = shape_of("add", inputs[0], inputs[-1])
    for grid, each in zip((*grids, out), (*[spec.shape for spec in inputs], shape)):
        grid.require_groups(each)
    return code_spec(shape)


def add_constants(grids: Sequence[QParams], signs: Sequence[int], out: QParams) -> Constants:
    ones = np.ones(_groups(*grids, out))
    factors = [sign * ones * grid.scale / out.scale for sign, grid in zip(signs, grids)]
    reaches = [grid.reach for grid in grids]
    # This shift keeps the multipliers' error below 1/512 of a step, and an 8-bit sum within int32.
    multipliers, shift = fixed_point(factors, reaches, longest=sum(reaches).bit_length() + 8)
    return {"multiplier": np.array(multipliers), "shift": shift}


def int_add(*terms: Array, grids: Sequence[QParams], out: QParams, multiplier: Array, shift: Array) -> Array:
    """One term is a change of grid. A negative multiplier subtracts."""
    total = sum(grid.centred(x) * by_group(factor) for x, grid, factor in zip(terms, grids, multiplier))
    return out.place(round_shift(np.asarray(total), by_group(shift)))


def _infer_add(*terms: Spec, grids: Sequence[QParams], out: QParams, multiplier: Array, shift: Array) -> Spec:
    require(len(terms) in (1, 2), "It takes one input or two.")
    require_shapes((len(terms), _groups(*grids, out)), multiplier=multiplier)
    require_shapes(multiplier.shape[1:], shift=shift)
    require_fits(shift, *[(grid.reach, factor) for grid, factor in zip(grids, multiplier)])
    return _broadcast_spec(terms, grids, out)


def multiply_constants(grids: Sequence[QParams], out: QParams) -> Constants:
    (multiplier,), shift = fixed_point([grids[0].scale * grids[1].scale / out.scale], [grids[0].reach * grids[1].reach])
    return {"multiplier": multiplier, "shift": shift}


def int_multiply(
    a: Array, b: Array, *, grids: Sequence[QParams], out: QParams, multiplier: Array, shift: Array
) -> Array:
    return out.place(round_shift(grids[0].centred(a) * grids[1].centred(b) * by_group(multiplier), by_group(shift)))


def _infer_multiply(
    a: Spec, b: Spec, *, grids: Sequence[QParams], out: QParams, multiplier: Array, shift: Array
) -> Spec:
    require_shapes((_groups(*grids, out),), multiplier=multiplier, shift=shift)
    require_fits(shift, (grids[0].reach * grids[1].reach, multiplier))
    return _broadcast_spec([a, b], grids, out)


define("int_add", int_add, infer=_infer_add, batch_axis=broadcasting(), exact=True, overwrites=True)
define(
    "int_multiply",
    int_multiply,
    infer=_infer_multiply,
    batch_axis=broadcasting(),
    exact=True,
    overwrites=True,
)


def divide_constants(grids: Sequence[QParams], out: QParams) -> Constants:
    (multiplier,), shift = fixed_point([grids[0].scale / grids[1].scale / out.scale], [grids[0].reach])
    return {"multiplier": multiplier, "shift": shift}


def int_divide(a: Array, b: Array, *, grids: Sequence[QParams], out: QParams, multiplier: Array, shift: Array) -> Array:
    """The quotient is cut towards zero, as in C, before it is rounded. A divisor of zero counts as one step."""
    total, divisor = grids[0].centred(a) * by_group(multiplier), grids[1].centred(b)
    quotient = np.abs(total) // np.maximum(np.abs(divisor), 1)
    return out.place(round_shift(np.where((total < 0) != (divisor < 0), -quotient, quotient), by_group(shift)))


def _infer_divide(a: Spec, b: Spec, *, grids: Sequence[QParams], out: QParams, multiplier: Array, shift: Array) -> Spec:
    require_shapes((_groups(*grids, out),), multiplier=multiplier, shift=shift)
    require_fits(shift, (grids[0].reach, multiplier))
    return _broadcast_spec([a, b], grids, out)


define("int_divide", int_divide, infer=_infer_divide, batch_axis=broadcasting(), exact=True, overwrites=True)


def _infer_take(x: Spec, *, grids: Sequence[QParams], out: QParams, axis: int, indices: Array) -> Spec:
    require_same_grid(grids, out)
    require(axis > 0, "It takes indices within a sample.")
    return code_spec(shape_of("take", x, axis=axis, indices=indices))


define(
    "int_take",
    lambda x, grids, out, **attrs: take(x, fill=out.zero_point[0], **attrs),
    infer=_infer_take,
    batch_axis=by_sample(0),
    exact=True,
)


def table_constants(function: str, source: QParams, out: QParams, arguments: tuple[float, ...] = ()) -> Constants:
    table = build_table(lambda x: FUNCTIONS[function][0](x, *arguments), source, out)
    return {"function": function, "table": table} | ({"arguments": arguments} if arguments else {})


def look_up(table: Array, source: QParams, codes: Array) -> Array:
    positions = codes.astype(np.int64) - source.qmin
    return interpolate(table, positions, table_spacing(table, source), by_group(np.arange(len(table))))


def int_table(x: Array, *, grids: Sequence[QParams], out: QParams, table: Array, **named: Any) -> Array:
    """`function` and its `arguments` only tell exporters what the table holds."""
    return look_up(table, grids[0], x)


def require_table(table: Array, source: QParams, out: QParams) -> None:
    table_spacing(table, source)
    require_shapes((_groups(source, out), table.shape[-1]), table=table)
    require(out.holds(table), "Its table holds codes that are off its grid.")


def _infer_table(
    x: Spec, *, grids: Sequence[QParams], out: QParams, table: Array, function: str, arguments: Sequence[float] = ()
) -> Spec:
    require(function in FUNCTIONS, f"There is no function {function!r}.")
    require(len(arguments) == 2 * (function in PARAMETRIC), f"{function} cannot take the arguments {arguments}.")
    require_table(table, grids[0], out)
    return _broadcast_spec([x], grids, out)


define("int_table", int_table, infer=_infer_table, batch_axis=by_sample(0), exact=True, overwrites=True)
