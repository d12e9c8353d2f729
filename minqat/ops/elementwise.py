"""Activations: functions of one value, and the gated linear unit."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from minqat.core.op import Array, Spec, define
from minqat.core.rules import Role, Site
from minqat.core.tensor import call, call_all
from minqat.ops.batch_axis import by_sample
from minqat.ops.common import like_first, real, require_shape
from minqat.ops.rounding import fake_quant


def sigmoid(x: Array) -> Array:
    small = np.exp(-np.abs(x))  # cannot overflow
    return np.where(x < 0, small, 1) / (1 + small)


def _elu(x: Array) -> Array:
    return np.where(x > 0, x, np.expm1(np.minimum(x, 0)))


def _gelu_gate(x: Array) -> Array:
    """The tanh form of the normal distribution function, written as a sigmoid."""
    return sigmoid(1.5957691216057308 * (x + 0.044715 * x**3))


def _gelu_slope(x: Array) -> Array:
    gate = _gelu_gate(x)
    return gate + x * gate * (1 - gate) * 1.5957691216057308 * (1 + 3 * 0.044715 * x**2)


def erf(x: Array) -> Array:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), x.dtype)


def _normal_share(x: Array) -> Array:
    return (1 + erf(x / math.sqrt(2))) / 2


def _hardsigmoid(x: Array) -> Array:
    return np.clip(x / 6 + 0.5, 0, 1)


def _softplus(x: Array) -> Array:
    return np.logaddexp(x, 0)


def _mish_slope(x: Array) -> Array:
    gate = np.tanh(_softplus(x))
    return gate + x * (1 - gate**2) * sigmoid(x)


Function = Callable[..., Array]

# Each function of one value, beside its derivative.
UNARY: dict[str, tuple[Function, Function]] = {
    "relu": (lambda x: np.maximum(x, 0), lambda x: x > 0),
    "elu": (_elu, lambda x: np.exp(np.minimum(x, 0))),
    "sigmoid": (sigmoid, lambda x: sigmoid(x) * sigmoid(-x)),
    "tanh": (np.tanh, lambda x: 1 - np.tanh(x) ** 2),
    "silu": (lambda x: x * sigmoid(x), lambda x: sigmoid(x) * (1 + x * sigmoid(-x))),
    "gelu": (lambda x: x * _gelu_gate(x), _gelu_slope),
    "abs": (np.abs, np.sign),
    "exp": (np.exp, np.exp),
    "log": (np.log, lambda x: 1 / x),
    "sqrt": (np.sqrt, lambda x: 0.5 / np.sqrt(x)),
    "erf": (erf, lambda x: np.exp(-(x**2)) * (2 / math.sqrt(math.pi))),
    "gelu_erf": (lambda x: x * _normal_share(x), lambda x: _normal_share(x) + x * np.exp(-(x**2) / 2) / math.tau**0.5),
    "hardsigmoid": (_hardsigmoid, lambda x: (np.abs(x) < 3) / 6),
    "hardswish": (lambda x: x * _hardsigmoid(x), lambda x: _hardsigmoid(x) + x * (np.abs(x) < 3) / 6),
    "softplus": (_softplus, sigmoid),
    "mish": (lambda x: x * np.tanh(_softplus(x)), _mish_slope),
}
# The same, for those that take two numbers too, as the attr `arguments`.
PARAMETRIC: dict[str, tuple[Function, Function]] = {
    "clip": (lambda x, low, high: np.clip(x, low, high), lambda x, low, high: (x > low) & (x < high)),
    "leaky_relu": (
        lambda x, below, above: x * np.where(x > 0, above, below),
        lambda x, *slopes: np.take(slopes, x > 0),
    ),
}
FUNCTIONS = UNARY | PARAMETRIC
_ROLES = {"relu": Role("moves", rectifies=True), "clip": Role("moves", clips=True)}


def _define_unary(name: str, function: Function, derivative: Function) -> None:
    define(
        name,
        lambda x, arguments=(): function(x, *arguments),
        infer=like_first,
        gradient=lambda node, g: [call(f"{name}_backward", g, node[0], **node.attrs)],
        batch_axis=by_sample(0),
        role=dataclasses.replace(_ROLES.get(name, Role()), grouped_inputs=(0,), grouped_result="like inputs"),
        overwrites=True,
        any_order=1,
    )
    define(
        f"{name}_backward",
        lambda g, x, arguments=(): g * derivative(x, *arguments),
        infer=like_first,
        overwrites=True,
        any_order=2,
    )


for _name, _functions in FUNCTIONS.items():
    _define_unary(_name, *_functions)


def glu(value: Array, gate: Array, grid: Array | None) -> Array:
    return value * fake_quant(sigmoid(gate), grid)[0]


def glu_backward(g: Array, value: Array, gate: Array, grid: Array | None) -> tuple[Array, Array]:
    opening = sigmoid(gate)
    rounded, inside = fake_quant(opening, grid)
    return g * rounded, g * value * inside * opening * (1 - opening)


def _infer_glu(value: Spec, gate: Spec, grid: Spec | None) -> Spec:
    require_shape("gate", gate, value.shape)
    return Spec(value.shape, real(value, gate))


define(
    "glu",
    glu,
    infer=_infer_glu,
    gradient=lambda node, g: call_all("glu_backward", g, *node.inputs),
    batch_axis=by_sample(0, 1),
    role=Role(sites=(Site("gate", fraction_bits=15),), grouped_inputs=(0, 1), grouped_result="like inputs"),
    overwrites=True,
)
define(
    "glu_backward",
    glu_backward,
    infer=lambda g, *_: [g, g],
    overwrites=True,
)
