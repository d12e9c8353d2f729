"""Matrix product, sum and ReLU of quantized tensors. Each gives another, on a grid that is given or fitted to it."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from minqat.core.errors import MinqatError, require_type
from minqat.core.op import Array
from minqat.formats.integers import IntegerFormat
from minqat.formats.names import find_format
from minqat.formats.qlinear import matmul_sums, requantize_sums
from minqat.formats.tensor import QuantizedTensor, with_codes
from minqat.quant.quantize import quantize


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
    sums, unit = matmul_sums(a, b)
    shape = (*stack, *a.shape[-2:-1], *b.shape[1:][-1:])
    with np.errstate(over="ignore", invalid="ignore"):
        fitted = _like(a, (sums * unit).reshape(shape), scale, zero_point, format)
    return with_codes(fitted, requantize_sums(sums, unit, fitted.qparams).reshape(shape))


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
    return with_codes(a, np.maximum(a.codes, a.qparams.zero_point).reshape(a.shape))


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


def _like(
    a: QuantizedTensor, values: Array, scale: ArrayLike | None, zero_point: ArrayLike | None, format: str | None
) -> QuantizedTensor:
    if format is None:
        return quantize(values, a.bits, a.symmetric, a.qmin < 0, None, scale, zero_point)
    if not isinstance(find_format(format), IntegerFormat):
        raise MinqatError(f"The result's format must be integers, not {format}.")
    return quantize(values, scale=scale, zero_point=zero_point, format=format)
