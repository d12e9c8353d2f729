"""Integer ops that sum products: exactly, and then round once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from minqat.core.errors import MinqatError
from minqat.core.op import OPS, Array, Shape, Spec, define
from minqat.formats.qparams import QParams, by_group
from minqat.integer.fixed_point import (
    CODE,
    code_spec,
    fixed_point,
    multiplier_bits,
    narrowest,
    require_fits,
    require_shapes,
    require_single,
    round_shift,
)
from minqat.ops.batch_axis import by_sample
from minqat.ops.common import require
from minqat.ops.dense import exact_product, table_rows

Constants = dict[str, Any]


def weight_constants(codes: Array, grid: QParams) -> Constants:
    """A weight's grid has an entry for each of its rows."""
    return {"weight": narrowest(codes)} | ({"weight_zero": grid.zero_point} if grid.zero_point.any() else {})


def _fits_16_bits(codes: Array) -> bool:
    return codes.min() >= -(2**15) and codes.max() < 2**15


def _require_weight(weight: Array, weight_zero: Array | None) -> None:
    require(weight.ndim and weight.size and _fits_16_bits(weight), "Its weight is empty, or beyond 16 bits.")
    require_shapes(weight.shape[:-1], weight_zero=weight_zero)
    require(weight_zero is None or _fits_16_bits(weight_zero), "A weight's zero point is beyond 16 bits.")


def centred_weight(weight: Array, weight_zero: Array | None) -> Array:
    _require_weight(weight, weight_zero)
    if weight_zero is None:  # just wide enough for its absolute values
        return weight.astype(np.int16 if weight.itemsize == 1 else np.int32)
    return weight.astype(np.int32) - weight_zero[..., None].astype(np.int32)


def accumulator_bound(source: QParams, centred: Array, bias: Array | None = None) -> Array:
    """The most that each output's sum can be, whatever the input."""
    magnitudes = np.abs(centred).view(f"u{centred.itemsize}")  # unsigned, since int8 has no +128
    return source.reach * magnitudes.sum(-1, np.int64) + (0 if bias is None else np.abs(bias))


def shape_of(float_op: str, *specs: Spec | None, **attrs: Any) -> Shape:
    """The shape of a float op's result, whose checks on shapes serve its integer twin too."""
    floats = [spec._replace(dtype=np.dtype(np.float32)) if spec and spec.dtype == CODE else spec for spec in specs]
    result = OPS[float_op].infer(*floats, **attrs)
    return (result if isinstance(result, Spec) else result[0]).shape


def bias_codes(bias: Array, scale: Array) -> Array:
    codes = np.rint(bias.astype(np.float64) / scale)
    if not (np.abs(codes) < 2**31).all():
        raise MinqatError("Its bias does not fit 32 bits at the scale of its weight and input.")
    return codes.astype(np.int64)


def linear_constants(
    source: QParams, weight: Array, weight_grid: QParams, bias: Array | None, out: QParams
) -> Constants:
    scale = by_group(source.scale) * weight_grid.scale
    codes = None if bias is None else bias_codes(bias, scale)
    bound = accumulator_bound(source, centred_weight(weight, weight_grid.zero_point), codes)
    (multiplier,), shift = fixed_point([scale / by_group(out.scale)], [bound], multiplier_bits(out))
    return (
        weight_constants(weight, weight_grid)
        | ({} if codes is None else {"bias": codes})
        | {"multiplier": multiplier, "shift": shift}
    )


def int_linear(
    x: Array, *, grids: Sequence[QParams], out: QParams, weight: Array, multiplier: Array, shift: Array,
    bias: Array | None = None, weight_zero: Array | None = None,
) -> Array:  # fmt: skip
    total = exact_product(grids[0].centred(x), centred_weight(weight, weight_zero)) + (0 if bias is None else bias)
    return out.place(round_shift(total * multiplier, shift))


def _infer_linear(
    x: Spec, *, grids: Sequence[QParams], out: QParams, weight: Array, multiplier: Array, shift: Array,
    bias: Array | None = None, weight_zero: Array | None = None,
) -> Spec:  # fmt: skip
    shape = shape_of("grouped_linear" if weight.ndim == 3 else "linear", x, code_spec(weight.shape), None)
    require_shapes(weight.shape[:-1], bias=bias, multiplier=multiplier, shift=shift)
    for grid in (grids[0], out):
        grid.require_groups(weight.shape[:-1])
    bound = accumulator_bound(grids[0], centred_weight(weight, weight_zero), bias)
    require(bound.max() < 2**53, "Its accumulator could overflow 53 bits.")
    require_fits(shift, (bound, multiplier))
    return code_spec(shape)


define("int_linear", int_linear, infer=_infer_linear, batch_axis=by_sample(0, rank=2), exact=True)


def embedding_constants(weight: Array, weight_grid: QParams, out: QParams) -> Constants:
    (multiplier,), shift = fixed_point([weight_grid.scale / out.scale], [2**16], multiplier_bits(out))
    return weight_constants(weight, weight_grid) | {"multiplier": multiplier, "shift": shift}


def embedding_table(
    out: QParams, weight: Array, multiplier: Array, shift: Array, weight_zero: Array | None = None
) -> Array:
    """Each row's output codes."""
    return out.place(round_shift(centred_weight(weight, weight_zero) * multiplier[:, None], shift[:, None]))


def int_embedding(indices: Array, *, grids: object, sizes: tuple[int, ...], **constants: Any) -> Array:
    """The runtime refuses an index out of range. Here it reads row 0, so that no kernel can stray."""
    return embedding_table(**constants)[table_rows(indices, sizes)[0]]


def _infer_embedding(
    indices: Spec, *, grids: object, out: QParams, sizes: tuple[int, ...], weight: Array, multiplier: Array,
    shift: Array, weight_zero: Array | None = None,
) -> Spec:  # fmt: skip
    require(
        sizes and min(sizes) > 0 and indices.dtype == np.int32,
        "It needs indices, and a count of each one's categories.",
    )
    _require_weight(weight, weight_zero)
    shape = shape_of("embedding", indices, code_spec(weight.shape), sizes=sizes)
    require_shapes(weight.shape[:1], multiplier=multiplier, shift=shift)
    require_single(out)
    require_fits(shift, (2**16, multiplier))
    return code_spec(shape)


define("int_embedding", int_embedding, infer=_infer_embedding, batch_axis=by_sample(0), exact=True)


def weighted_sum_constants(weights: QParams, values: QParams, count: int, out: QParams) -> Constants:
    factors = np.broadcast_to(weights.scale * values.scale / out.scale, count)
    multipliers, shift = fixed_point(list(factors), [weights.reach * values.reach] * count)
    return {"multiplier": np.array(multipliers), "shift": shift}


def int_weighted_sum(
    weights: Array, values: Array, *, grids: Sequence[QParams], out: QParams, multiplier: Array, shift: Array
) -> Array:
    total = ((grids[0].centred(weights) * multiplier)[..., None] * grids[1].centred(values)).sum(-2)
    return out.place(round_shift(total, shift))


def _infer_weighted_sum(
    weights: Spec, values: Spec, *, grids: Sequence[QParams], out: QParams, multiplier: Array, shift: Array
) -> Spec:
    shape = shape_of("weighted_sum", weights, values)
    require_single(grids[0], out)
    grids[1].require_groups(values.shape)
    require_shapes(weights.shape[-1:], multiplier=multiplier)
    require_shapes((), shift=shift)
    require_fits(shift, (grids[0].reach * grids[1].reach, np.abs(multiplier).sum()))
    return code_spec(shape)


define("int_weighted_sum", int_weighted_sum, infer=_infer_weighted_sum, batch_axis=by_sample(0, 1, rank=2), exact=True)


def scaling_constants(factor: Array, bound: float, out: QParams) -> Constants:
    """For an op with one accumulator, whose unit is worth `factor`."""
    (multiplier,), shift = fixed_point([factor.item() / out.scale.item()], [bound])
    return {"multiplier": multiplier, "shift": shift}


def require_scaling(bound: float, grids: Sequence[QParams], out: QParams, multiplier: Array, shift: Array) -> None:
    require_single(*grids, out)
    require_shapes((), multiplier=multiplier, shift=shift)
    require_fits(shift, (bound, multiplier))


def int_matmul(a: Array, b: Array, *, grids: Sequence[QParams], out: QParams, multiplier: Array, shift: Array) -> Array:
    return out.place(round_shift((grids[0].centred(a) @ grids[1].centred(b)) * multiplier, shift))


def _infer_matmul(a: Spec, b: Spec, *, grids: Sequence[QParams], **constants: Any) -> Spec:
    shape = shape_of("matmul", a, b)
    require_scaling(a.shape[-1] * grids[0].reach * grids[1].reach, grids, **constants)
    return code_spec(shape)


define("int_matmul", int_matmul, infer=_infer_matmul, batch_axis=by_sample(0, 1, rank=3), exact=True)


def int_sum(x: Array, *, grids: Sequence[QParams], out: QParams, axis: int, multiplier: Array, shift: Array) -> Array:
    """Over one axis, which is kept with a size of 1. A mean has its divisor in the multiplier."""
    return out.place(round_shift(grids[0].centred(x).sum(axis, keepdims=True) * multiplier, shift))


def _infer_sum(x: Spec, *, grids: Sequence[QParams], axis: int, **constants: Any) -> Spec:
    require(0 < axis < len(x.shape), f"Shape {x.shape} has no axis {axis} to sum within a sample.")
    require_scaling(x.shape[axis] * grids[0].reach, grids, **constants)
    return code_spec((*x.shape[:axis], 1, *x.shape[axis + 1 :]))


define("int_sum", int_sum, infer=_infer_sum, batch_axis=by_sample(0), exact=True)
