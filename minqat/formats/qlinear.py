"""The arithmetic of ONNX's QLinearMatMul on quantized tensors: exact integer sums, which are rounded once."""

from __future__ import annotations

import numpy as np

from minqat.core.op import Array
from minqat.formats.arrays import run_op
from minqat.formats.qparams import QParams
from minqat.formats.tensor import QuantizedTensor

_PRODUCTS_A_VALUE = 256  # NumPy does about this many in the time that it takes to quantize one value


def matmul_sums(a: QuantizedTensor, b: QuantizedTensor) -> tuple[Array, Array]:
    """The integer sums of a @ b, as float32, and what one unit of each is worth. A vector counts as a matrix."""
    ours, theirs = a.qparams, b.qparams
    left, left_scale, left_zero = (np.atleast_2d(x) for x in (a.codes, ours.scale, ours.zero_point))
    right, right_scale, right_zero = (
        x if len(b.shape) > 1 else x[:, None] for x in (b.codes, theirs.scale, theirs.zero_point)
    )
    with np.errstate(over="ignore"):
        unit = left_scale.astype(np.float32) * right_scale.astype(np.float32)
    return _centred_product(left, left_zero, right, right_zero).astype(np.float32), unit


def requantize_sums(sums: Array, unit: Array, out: QParams) -> Array:
    """The codes of the sums on a grid that has one scale, in float32 with ties to even."""
    with np.errstate(over="ignore", invalid="ignore"):
        steps = np.where(sums == 0, 0, sums * (unit / np.float32(out.scale.item())))  # the ratio may be infinite
    return out.place(np.rint(steps))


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
