"""ONNX's ops on codes. A quantized tensor is held as its real values, on its grid, so each is the float op."""

from __future__ import annotations

from typing import Literal

import numpy as np

from minqat.core.op import Array, Shape
from minqat.core.tensor import State, call
from minqat.formats.qparams import QParams
from minqat.importers.foreign import Quantization
from minqat.importers.ops.activations import apply
from minqat.importers.ops.arithmetic import add, multiply
from minqat.importers.ops.dense import gemm, matmul
from minqat.importers.ops.images import AutoPad, conv, global_average_pool
from minqat.importers.ops.registry import translates
from minqat.importers.values import REAL, Operand, Value, Weight, made_once
from minqat.ops.grid import PER_TENSOR


def pinned(x: Operand, grid: Quantization) -> Operand:
    """Rounded onto a grid, which `prepare` will keep. A bias gets its grid from its layer."""
    if grid.qmax >= 2**16:
        return x
    if not isinstance(x, Value):
        return grid.dequantize(grid.quantize(x))
    x = x.real()
    tensor, axes = x.tensor, PER_TENSOR
    if grid.scale.size > 1:
        x = x.across([axis := range(x.ndim)[grid.axis]])
        tensor = x.arranged(x.order, batch_axis=False)
        axes = (start := x.varies + x.order.index(axis), start + 1)
    rows = QParams(grid.scale, grid.zero_point, grid.qmin, grid.qmax).rows()
    result = made_once((tensor.key, grid.key), lambda: call("pin", tensor, State(rows), axes=axes))
    return x.holding(made_once((result.key, grid.key), lambda: result))  # rounding it again would change nothing


@translates(
    "QuantizeLinear", "DequantizeLinear", ignores="axis saturate block_size output_dtype precision",
    note="to whole numbers, with a scale for each tensor or channel",
)  # fmt: skip
def requantize(x: Operand, scale: Array, zero_point: Array | None = None) -> Operand:
    return x


def _real_bias(codes: Array | None, scale: Array) -> Array | None:
    return None if codes is None else codes.astype(REAL) * np.ravel(scale)


@translates("QLinearConv", ignores="kernel_shape")
def quantized_conv(
    x: Operand, x_scale: Array, x_zero: Array, weight: Weight, weight_scale: Array, weight_zero: Array, scale: Array,
    zero: Array, bias: Array | None = None, *, strides: Shape = (), pads: Shape = (), dilations: Shape = (),
    group: int = 1, auto_pad: AutoPad = "NOTSET",
) -> Operand:  # fmt: skip
    bias = _real_bias(bias, x_scale * weight_scale)
    return conv(x, weight, bias, strides=strides, pads=pads, dilations=dilations, group=group, auto_pad=auto_pad)


@translates("com.microsoft.QGemm")
def quantized_gemm(
    a: Operand, a_scale: Array, a_zero: Array, b: Operand, b_scale: Array, b_zero: Array, bias: Array | None,
    scale: Array, zero: Array, *, alpha: Literal[1] = 1, transA: int = 0, transB: int = 0,
) -> Operand:  # fmt: skip
    return gemm(a, b, _real_bias(bias, a_scale * b_scale), transA=transA, transB=transB)


@translates("QLinearMatMul")
def quantized_matmul(a: Operand, a_scale: Array, a_zero: Array, b: Operand, *grids: Array) -> Operand:
    return matmul(a, b)


@translates("com.microsoft.QLinearAdd")
def quantized_add(a: Operand, a_scale: Array, a_zero: Array, b: Operand, *grids: Array) -> Operand:
    return add(a, b)


@translates("com.microsoft.QLinearMul")
def quantized_multiply(a: Operand, a_scale: Array, a_zero: Array, b: Operand, *grids: Array) -> Operand:
    return multiply(a, b)


@translates("com.microsoft.QLinearSigmoid")
def quantized_sigmoid(x: Operand, *grids: Array) -> Operand:
    return apply("sigmoid", x)


@translates("com.microsoft.QLinearGlobalAveragePool")
def quantized_global_average_pool(x: Operand, *grids: Array, channels_last: Literal[0] = 0) -> Operand:
    return global_average_pool(x)
