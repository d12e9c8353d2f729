"""Kernels of layer norm and softmax."""

from __future__ import annotations

from typing import Any

from minqat.core.op import Array
from minqat.kernels.cpu.kernel import Kernel
from minqat.kernels.cpu.lanes import Floats, as_float, first, greatest, load, offset, splat, store, total
from minqat.kernels.cpu.program import Program, launches
from minqat.kernels.formulas import INFINITY, ONE, ZERO, F, exp
from minqat.kernels.primitives import LANES, fma, inline, maximum, sqrt, where

_BLOCK = 16  # rows that go through each stage together, so that their long chains of latency overlap


@Kernel
def _layer_norm(
    x: Floats, gain: Floats, bias: Floats, y: Floats, moments: Floats, rows: int, groups: int, width: int, epsilon: int
) -> None:
    share, group = ONE / F(width), 0
    for block in range(0, rows, _BLOCK):
        these = range(block, min(rows, block + _BLOCK))
        for row in these:
            sums = splat(ZERO)
            for i in range(0, width, LANES):
                sums += load(x, row * width + i, width - i)
            moments[2 * row] = total(sums) * share
        for row in these:
            squares = splat(ZERO)
            for i in range(0, width, LANES):
                centred = load(x, row * width + i, width - i) - moments[2 * row]
                centred = centred if width - i >= LANES else where(first(width - i), centred, ZERO)
                squares = fma(centred, centred, squares)
            moments[2 * row + 1] = ONE / sqrt(total(squares) * share + as_float(epsilon))
        for row in these:
            mean, inverse = moments[2 * row], moments[2 * row + 1]
            for i in range(0, width, LANES):
                n, at = width - i, group * width + i
                normalised = (load(x, row * width + i, n) - mean) * inverse
                store(y, row * width + i, fma(normalised, load(gain, at, n), load(bias, at, n)), n)
            group = group + 1 if group + 1 < groups else 0


@Kernel
def _layer_norm_backward(
    g: Floats, x: Floats, gain: Floats, moments: Floats, dx: Floats, d_gain: Floats, d_bias: Floats,
    means: Floats, rows: int, groups: int, width: int,
) -> None:  # fmt: skip
    for i in range(groups * width):
        d_gain[i] = d_bias[i] = ZERO
    share, step = ONE / F(width), _BLOCK * groups
    for block in range(0, rows, step):
        stop = min(rows, block + step)
        for start in range(block, stop, groups):
            for row in range(start, start + groups):
                sums, products = splat(ZERO), splat(ZERO)
                for i in range(0, width, LANES):
                    n, at = width - i, (row - start) * width + i
                    arriving = load(g, row * width + i, n)
                    along = arriving * (load(x, row * width + i, n) - moments[2 * row]) * moments[2 * row + 1]
                    store(d_gain, at, load(d_gain, at, n) + along, n)
                    store(d_bias, at, load(d_bias, at, n) + arriving, n)
                    sums, products = fma(arriving, load(gain, at, n), sums), fma(along, load(gain, at, n), products)
                means[2 * (row - block)], means[2 * (row - block) + 1] = total(sums) * share, total(products) * share
        for start in range(block, stop, groups):
            for row in range(start, start + groups):
                mean, inverse = moments[2 * row], moments[2 * row + 1]
                level, tilt = means[2 * (row - block)], means[2 * (row - block) + 1] * inverse
                for i in range(0, width, LANES):
                    n = width - i
                    scaled = fma(load(g, row * width + i, n), load(gain, (row - start) * width + i, n), -level)
                    store(dx, row * width + i, fma(load(x, row * width + i, n) - mean, -tilt, scaled) * inverse, n)


def _row_layout(x: Array, gain: Array) -> tuple[int, int, int]:
    width = x.shape[-1]
    return x.size // width, gain.size // width, width


@launches("layer_norm")
def layer_norm(program: Program, x: Array, gain: Array, *buffers: Array, epsilon: float) -> None:
    program.add(_layer_norm, x, gain, *buffers, *_row_layout(x, gain), float(epsilon))


@launches("layer_norm_backward")
def layer_norm_backward(program: Program, g: Array, x: Array, gain: Array, *buffers: Array) -> None:
    rows, groups, width = _row_layout(x, gain)
    program.add(_layer_norm_backward, g, x, gain, *buffers, program.scratch(2 * _BLOCK * groups), rows, groups, width)


@inline
def softmax_row(x: Floats, y: Floats, width: int, factor: Any) -> tuple[Any, Any]:
    """y = softmax(factor * x). Returns the largest x, and the sum of the exponentials relative to it."""
    peaks, sums = splat(-INFINITY), splat(ZERO)
    for i in range(0, width, LANES):
        peaks = maximum(where(first(width - i), load(x, i, width - i), -INFINITY), peaks)
    peak = greatest(peaks)
    for i in range(0, width, LANES):
        exponent = (load(x, i, width - i) - peak) * factor
        # Flushing what is far below float32's precision keeps slow subnormal numbers out of later products.
        exponential = where(first(width - i), where(exponent < -50, ZERO, exp(exponent)), ZERO)
        sums += exponential
        if width <= LANES:  # reading back a partial store would stall
            store(y, 0, exponential / total(sums), width)
            return peak, total(sums)
        store(y, i, exponential, width - i)
    inverse = ONE / total(sums)
    for i in range(0, width, LANES):
        store(y, i, load(y, i, width - i) * inverse, width - i)
    return peak, total(sums)


@inline
def softmax_backward_row(g: Floats, y: Floats, dx: Floats, width: int, factor: Any) -> None:
    products = splat(ZERO)
    for i in range(0, width, LANES):
        products = fma(load(g, i, width - i), load(y, i, width - i), products)
    mean = total(products)
    for i in range(0, width, LANES):
        store(dx, i, load(y, i, width - i) * (load(g, i, width - i) - mean) * factor, width - i)


@Kernel
def _softmax(x: Floats, y: Floats, size: int, width: int) -> None:
    for start in range(0, size, width):
        softmax_row(offset(x, start), offset(y, start), width, ONE)


@Kernel
def _softmax_backward(g: Floats, y: Floats, dx: Floats, size: int, width: int) -> None:
    for start in range(0, size, width):
        softmax_backward_row(offset(g, start), offset(y, start), offset(dx, start), width, ONE)


launches("softmax")(lambda program, x, y: program.add(_softmax, x, y, x.size, x.shape[-1]))
launches("softmax_backward")(lambda program, g, y, dx: program.add(_softmax_backward, g, y, dx, g.size, g.shape[-1]))
