"""The formulas of activations and their gradients, and the table of all ops that work value by value."""

from __future__ import annotations

from minqat.kernels.formulas import (
    HALF,
    ONE,
    TWO,
    ZERO,
    F,
    Real,
    add,
    divide,
    exp,
    larger,
    multiply,
    relu,
    sigmoid,
    subtract,
    tanh,
)
from minqat.kernels.primitives import absolute, exact_exp, exact_log, fma, inline, maximum, minimum, sqrt, where
from minqat.ops.masks import HIDDEN_SCORE

_HIDDEN_SCORE = F(HIDDEN_SCORE)


@inline
def elu(x: Real) -> Real:
    return where(x > ZERO, x, exp(x) - ONE)


@inline
def silu(x: Real) -> Real:
    return x * sigmoid(x)


@inline
def _gelu_gate(x: Real) -> Real:
    return sigmoid(F(1.5957691216) * x * fma(F(0.044715) * x, x, ONE))


@inline
def gelu(x: Real) -> Real:
    return x * _gelu_gate(x)


@inline
def magnitude(x: Real) -> Real:
    return absolute(x)


@inline
def exponential(x: Real) -> Real:
    return exact_exp(x)


@inline
def logarithm(x: Real) -> Real:
    return exact_log(x)


@inline
def root(x: Real) -> Real:
    return sqrt(x)


@inline
def relu_backward(g: Real, x: Real) -> Real:
    return where(x > ZERO, g, ZERO)


@inline
def elu_backward(g: Real, x: Real) -> Real:
    return g * exp(minimum(ZERO, x))


@inline
def sigmoid_backward(g: Real, x: Real) -> Real:
    y = sigmoid(x)
    return g * y * (ONE - y)


@inline
def tanh_backward(g: Real, x: Real) -> Real:
    y = tanh(x)
    return g * (ONE - y * y)


@inline
def silu_backward(g: Real, x: Real) -> Real:
    gate = sigmoid(x)
    return g * gate * fma(x, ONE - gate, ONE)


@inline
def gelu_backward(g: Real, x: Real) -> Real:
    gate = _gelu_gate(x)
    return g * gate * fma(x * (ONE - gate), F(1.5957691216) * fma(F(3 * 0.044715) * x, x, ONE), ONE)


@inline
def abs_backward(g: Real, x: Real) -> Real:
    return where(x > ZERO, g, where(x < ZERO, -g, ZERO))


@inline
def exp_backward(g: Real, x: Real) -> Real:
    return g * exact_exp(x)


@inline
def sqrt_backward(g: Real, x: Real) -> Real:
    return g * HALF / sqrt(x)


@inline
def erf(x: Real) -> Real:
    """Its series near zero, and elsewhere Abramowitz and Stegun's 7.1.26, which is within 1.5e-7."""
    square, t = x * x, ONE / fma(absolute(x), F(0.3275911), ONE)
    series = fma(fma(fma(fma(square, F(1 / 216), F(-1 / 42)), square, F(0.1)), square, F(-1 / 3)), square, ONE)
    fitted = fma(fma(t, F(1.061405429), F(-1.453152027)), t, F(1.421413741))
    far = ONE - fma(fma(fitted, t, F(-0.284496736)), t, F(0.254829592)) * t * exp(-square)
    return where(square < F(0.125), x * series * F(1.1283791671), where(x < ZERO, -far, far))


@inline
def erf_backward(g: Real, x: Real) -> Real:
    return g * exp(maximum(F(-50), -x * x)) * F(1.1283791671)


@inline
def _normal_share(x: Real) -> Real:
    return fma(erf(x * F(0.7071067812)), HALF, HALF)


@inline
def gelu_erf(x: Real) -> Real:
    return x * _normal_share(x)


@inline
def gelu_erf_backward(g: Real, x: Real) -> Real:
    return g * fma(x * F(0.3989422804), exp(maximum(F(-50), -x * x * HALF)), _normal_share(x))


@inline
def hardsigmoid(x: Real) -> Real:
    return clip(x / F(6) + HALF, ZERO, ONE)


@inline
def hardsigmoid_backward(g: Real, x: Real) -> Real:
    return where(absolute(x) < F(3), g / F(6), ZERO)


@inline
def hardswish(x: Real) -> Real:
    return x * hardsigmoid(x)


@inline
def hardswish_backward(g: Real, x: Real) -> Real:
    return fma(g, hardsigmoid(x), x * hardsigmoid_backward(g, x))


@inline
def softplus(x: Real) -> Real:
    small = exp(-absolute(x))
    return relu(x) + where(small < F(0.004), small * fma(small, -HALF, ONE), exact_log(ONE + small))


@inline
def softplus_backward(g: Real, x: Real) -> Real:
    return g * sigmoid(x)


@inline
def _mish_gate(x: Real) -> Real:
    """tanh(softplus(x)), with the logarithm cancelled."""
    grown = exp(minimum(F(20), x))
    return grown * (grown + TWO) / fma(grown, grown + TWO, TWO)


@inline
def mish(x: Real) -> Real:
    return x * _mish_gate(x)


@inline
def mish_backward(g: Real, x: Real) -> Real:
    gate = _mish_gate(x)
    return g * fma(x * (ONE - gate * gate), sigmoid(x), gate)


@inline
def clip(x: Real, low: Real, high: Real) -> Real:
    return minimum(high, maximum(low, x))


@inline
def clip_slope(x: Real, low: Real, high: Real) -> Real:
    return where((x > low) & (x < high), ONE, ZERO)


@inline
def leaky_relu(x: Real, below: Real, above: Real) -> Real:
    return x * leaky_relu_slope(x, below, above)


@inline
def leaky_relu_slope(x: Real, below: Real, above: Real) -> Real:
    return where(x > ZERO, above, below)


@inline
def off_zero(x: Real, step: Real) -> Real:
    return where(x == ZERO, step, x)


@inline
def hide(score: Real, mask: Real) -> Real:
    return where(absolute(mask) > HALF, _HIDDEN_SCORE, score)


@inline
def hide_backward(g: Real, mask: Real) -> Real:
    return where(absolute(mask) > HALF, ZERO, g)


PARAMETRIC = {"clip": (clip, clip_slope), "leaky_relu": (leaky_relu, leaky_relu_slope)}
UNARY = {
    **{formula.__name__: formula for formula in (erf, gelu_erf, hardsigmoid, hardswish, softplus, mish)},
    **{formula.__name__: formula for formula in (relu, elu, sigmoid, tanh, silu, gelu)},
    **{"abs": magnitude, "exp": exponential, "log": logarithm, "sqrt": root},
}
BINARY = {
    **{formula.__name__: formula for formula in (add, subtract, multiply, divide)},
    **{f.__name__: f for f in (relu_backward, elu_backward, sigmoid_backward, tanh_backward, silu_backward)},
    **{f.__name__: f for f in (gelu_backward, abs_backward, exp_backward, sqrt_backward)},
    **{f.__name__: f for f in (erf_backward, gelu_erf_backward, hardsigmoid_backward, hardswish_backward)},
    **{f.__name__: f for f in (softplus_backward, mish_backward, hide, hide_backward, off_zero)},
    **{"maximum": larger, "log_backward": divide},
}
