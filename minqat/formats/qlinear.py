"""Matrix product, sum and ReLU of quantized tensors, each giving another."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from minqat.core.errors import MinqatError, require_type
from minqat.core.op import Array
from minqat.formats.format import IntegerFormat, find_format
from minqat.formats.granularity import run_op
from minqat.formats.tensor import QuantizedTensor, with_codes
from minqat.quant.quantize import quantize

_PRODUCTS_A_VALUE = 256  # NumPy does about this many in the time that it takes to quantize one value


def quantized_matmul(
    a: QuantizedTensor,
    b: QuantizedTensor,
    scale: float | None = None,
    zero_point: int | None = None,
    *,
    format: str | None = None,
) -> QuantizedTensor:
    """a @ b with exact integer sums, rounded once by the rule of ONNX's QLinearMatMul.

    `a` may have a scale for each row, and `b` one for each column. The result has one: the given one, or else one
    fitted to it. It has the codes of `a`, unless `format` names other integers.
    """
    _require_integers("quantized_matmul", a, b)
    if not (a.shape and b.shape) or a.shape[-1] != b.shape[max(-2, -len(b.shape))]:
        raise MinqatError(f"Cannot multiply matrices of shapes {a.shape} and {b.shape}.")
    stack = _broadcast(a, b, a.shape[:-2], b.shape[:-2])
    for tensor, summed, side in ((a, len(a.shape) - 1, "left"), (b, max(0, len(b.shape) - 2), "right")):
        if tensor.group_size is not None or tensor.axis == summed:
            raise MinqatError(
                f"The {side} tensor's scales change along the axis that is summed, which an integer sum cannot follow. "
                "Quantize it per tensor, or along another axis."
            )
    left, left_scale, left_zero = (np.atleast_2d(x) for x in _broadcastable(a))
    right, right_scale, right_zero = (x if len(b.shape) > 1 else x[:, None] for x in _broadcastable(b))
    shape = (*stack, *a.shape[-2:-1], *b.shape[1:][-1:])
    sums = _centred_product(left, left_zero, right, right_zero).astype(np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        factor = left_scale * right_scale
        fitted = _like(a, (sums * factor).reshape(shape), scale, zero_point, format)
        steps = np.where(sums == 0, 0, sums * (factor / fitted.scale)).reshape(shape)  # the ratio may be infinite
    return with_codes(fitted, np.clip(np.rint(steps) + fitted.zero_point, fitted.qmin, fitted.qmax))


def quantized_add(
    a: QuantizedTensor,
    b: QuantizedTensor,
    scale: float | None = None,
    zero_point: int | None = None,
    *,
    format: str | None = None,
) -> QuantizedTensor:
    """a + b with broadcasting, summed in float32 and rounded once. The result's grid is as in `quantized_matmul`."""
    _require_integers("quantized_add", a, b)
    _broadcast(a, b, a.shape, b.shape)
    with np.errstate(over="ignore"):
        return _like(a, a.dequantize() + b.dequantize(), scale, zero_point, format)


def quantized_relu(a: QuantizedTensor) -> QuantizedTensor:
    """Codes below the zero point become the zero point. The grid stays, so nothing is rounded."""
    _require_integers("quantized_relu", a)
    codes, _, zero_point = _broadcastable(a)
    return with_codes(a, np.maximum(codes, zero_point))


def _require_integers(function: str, *tensors: QuantizedTensor) -> None:
    for tensor in tensors:
        require_type(tensor, QuantizedTensor, f"{function} takes what quantize() returns")
        if not isinstance(find_format(tensor.format), IntegerFormat):
            raise MinqatError(f"{function} takes integer formats, not {tensor.format}. Dequantize it first.")
        if 0 in tensor.shape:
            raise MinqatError(f"{function} cannot take an empty tensor, of shape {tensor.shape}.")


def _broadcast(a: QuantizedTensor, b: QuantizedTensor, *shapes: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise MinqatError(f"Shapes {a.shape} and {b.shape} do not broadcast.") from None


def _broadcastable(tensor: QuantizedTensor) -> tuple[Array, Array, Array]:
    """The codes, and the scale and zero point in shapes that broadcast against them."""
    if tensor.group_size is not None:
        scale, zero_point = (np.repeat(x, tensor.group_size, -1) for x in (tensor.scale, tensor.zero_point))
        return tensor.codes, scale, zero_point
    shape = [-1 if axis == tensor.axis else 1 for axis in range(len(tensor.shape))]
    return tensor.codes, tensor.scale.reshape(shape), tensor.zero_point.reshape(shape)


def _like(
    a: QuantizedTensor, values: Array, scale: ArrayLike | None, zero_point: ArrayLike | None, format: str | None
) -> QuantizedTensor:
    if format is None:
        return quantize(values, a.bits, a.symmetric, a.qmin < 0, None, scale, zero_point)
    if not isinstance(find_format(format), IntegerFormat):
        raise MinqatError(f"The result's format must be integers, not {format}.")
    return quantize(values, scale=scale, zero_point=zero_point, format=format)


def _centred_product(left: Array, left_zero: Array, right: Array, right_zero: Array) -> Array:
    """(left - left_zero) @ (right - right_zero) in int64, for stacks of matrices with zero points by row and column."""
    down = 2**15 if left.dtype == np.uint16 else 0  # the kernel reads int16
    codes, centred = (left.astype(np.int32) - down).astype(np.int16), right.astype(np.int64) - right_zero
    bound = np.abs(codes.astype(np.int64)).max() * np.abs(centred).sum(-2).max()
    dtype = np.int32 if bound < 2**31 and np.abs(centred).max() < 2**15 else np.int64

    def product(a: Array, b: Array) -> Array:
        rows, work = np.ascontiguousarray(a).reshape(-1, len(b)), a.size * b.shape[1] // _PRODUCTS_A_VALUE
        return run_op("code_product", rows, work=work, weight=b.T, dtype=dtype).reshape(*a.shape[:-1], -1)

    if centred.ndim == 2:
        sums = product(codes, centred)
    else:
        stack = np.broadcast_shapes(codes.shape[:-2], centred.shape[:-2])
        lefts, rights = (np.broadcast_to(x, stack + x.shape[-2:]).reshape(-1, *x.shape[-2:]) for x in (codes, centred))
        sums = np.reshape(list(map(product, lefts, rights)), (*stack, codes.shape[-2], centred.shape[-1]))
    return sums - (left_zero.astype(np.int64) - down) * centred.sum(-2, keepdims=True)
