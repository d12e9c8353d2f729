"""Products with a weight that is stored as integers, summed exactly. Dynamic quantization is built on them."""

from __future__ import annotations

from typing import Protocol

import numpy as np

from minqat.core.op import Array, Spec, define
from minqat.ops.batch_axis import by_sample
from minqat.ops.common import require, require_shape
from minqat.ops.dense import exact_product
from minqat.ops.grid import choose_grid
from minqat.ops.rounding import codes_of

ROW_QMAX = 255  # an activation's codes are uint8


class StoredWeight(Protocol):
    """A matrix of codes, with one scale and zero point or with one for each row."""

    @property
    def codes(self) -> Array: ...
    @property
    def scale(self) -> Array: ...
    @property
    def zero_point(self) -> Array: ...
    @property
    def shape(self) -> tuple[int, ...]: ...


def centred_rows(weight: StoredWeight, groups: int | None) -> Array:
    """The codes less their zero points, as (outputs, inputs) or (groups, outputs, inputs)."""
    centred = weight.codes.astype(np.int64) - weight.zero_point.reshape(-1, 1)
    return centred if groups is None else centred.reshape(groups, -1, centred.shape[1])


def row_scales(weight: StoredWeight) -> Array:
    return np.full(weight.shape[0], weight.scale, np.float32)


def dynamic_linear(x: Array, bias: Array | None, *, weight: StoredWeight, groups: int | None) -> Array:
    """Each row of `x` is quantized on its own range, by ONNX's DynamicQuantizeLinear. NaN or infinity gives NaN."""
    scale, zero_point = choose_grid(x.min(-1, keepdims=True), x.max(-1, keepdims=True), 0, ROW_QMAX, False)
    finite = np.isfinite(x).all(-1, keepdims=True)
    steps = np.where(finite, np.clip(codes_of(x, scale, zero_point), 0, ROW_QMAX) - zero_point, 0)
    centred = centred_rows(weight, groups)
    factor = np.where(finite, scale, np.nan) * row_scales(weight).reshape(centred.shape[:-1])
    y = exact_product(steps, centred).astype(np.float32) * factor
    return y if bias is None else y + bias


def _infer_dynamic_linear(x: Spec, bias: Spec | None, *, weight: StoredWeight, groups: int | None) -> Spec:
    leading, outputs = () if groups is None else (groups,), weight.shape[0] // (groups or 1)
    ending = (*leading, weight.shape[1])
    require(x.shape[-len(ending) :] == ending, f"The input's shape must end in {ending}, but is {x.shape}.")
    require_shape("bias", bias, (*leading, outputs))
    return Spec((*x.shape[:-1], outputs), np.dtype(np.float32))


def code_product(codes: Array, *, weight: Array, dtype: type) -> Array:
    """codes @ weight.T, for int16 codes. `dtype` is int32 only if the weight fits int16 and no sum can overflow."""
    return exact_product(codes, weight).astype(dtype)


define(
    "dynamic_linear",
    dynamic_linear,
    infer=_infer_dynamic_linear,
    batch_axis=by_sample(0, rank=2),
    exact=True,
    host_only=True,
)
define(
    "code_product",
    code_product,
    infer=lambda codes, weight, dtype: Spec((codes.shape[0], len(weight)), np.dtype(dtype)),
    exact=True,
    host_only=True,
)
